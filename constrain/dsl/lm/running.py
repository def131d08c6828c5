"""What `+` does: pure functions from one state of an `lm` to the next."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from constrain._sequences import common_length
from constrain.chat.escaping import special_spellings
from constrain.decoding import Context, Gen, Run, Settings, generate
from constrain.dsl.lm.blocks import Block, OpenBlock, plan
from constrain.dsl.lm.captures import Captured, Captures, Generated, History, RunRecord, TextRange
from constrain.dsl.lm.specials import resolve
from constrain.dsl.lm.steps import StepConfig, Stepper
from constrain.dsl.values.grammars import Grammar
from constrain.errors import UsageError
from constrain.grammar.nodes import Capture, Node


class State(NamedTuple):
    """All that an `lm` is."""

    context: Context
    settings: Settings
    captures: Captures
    blocks: tuple[OpenBlock, ...] = ()
    history: History | None = None
    steps: StepConfig | None = None

    def with_captures(self, new: Iterable[tuple[str, Captured, bool]]) -> "State":
        """This state with each new (name, capture, whether to append it to a list)."""
        captures = dict(self.captures)
        lists: dict[str, list[Captured]] = {}
        for name, captured, append in new:
            if not append:
                lists.pop(name, None)
            elif name in lists:
                lists[name].append(captured)
            else:
                earlier = captures.get(name, ())
                lists[name] = [*earlier, captured] if isinstance(earlier, tuple) else [earlier, captured]
            captures[name] = captured
        return self._replace(captures=captures | {name: tuple(items) for name, items in lists.items()})


Source = Literal["prompt", "generated", "forced"]
Watcher = Callable[[State, int, str, Source], None]
"""Told of new text: the state with it, how many characters were first taken back, the text, its source."""


def enter_blocks(state: State, entered: tuple[Block, ...], watch: Watcher | None) -> State:
    """Close the blocks that have ended, and open those that are new."""
    kept, wanted = plan(state.blocks, entered)
    while len(state.blocks) > len(kept):
        block = state.blocks[-1].block
        if block.role:
            state = with_context(state, state.context.close_role(), watch)
        elif block.closer.parts:
            state = add_grammar(state, block.closer, watch)
        state = state._replace(blocks=state.blocks[:-1])
    if kept != state.blocks:
        state = state._replace(blocks=kept)
    for block in wanted:
        state = state._replace(blocks=(*state.blocks, OpenBlock(block, state.context)))
        if block.role:
            state = with_context(state, state.context.open_role(block.role), watch)
        else:
            state = add_grammar(state, block.opener, watch)
    return state


def end_turn(state: State, entered: tuple[Block, ...], watch: Watcher | None) -> State:
    """Like `enter_blocks`, and close an open role as a new one would."""
    if any(block.role for block in entered):
        raise UsageError("messages cannot be added inside a role")
    blocks = state.blocks
    for index, (block, start) in enumerate(blocks):
        if block.role:
            blocks = (*blocks[:index], OpenBlock(replace(block, left=True), start), *blocks[index + 1 :])
    return enter_blocks(state._replace(blocks=blocks), entered, watch)


def add_text(state: State, text: str, special: bool, watch: Watcher | None) -> State:
    state = _with_blocks_captured(State(state.context.append(text, special=special), *state[1:]))
    if watch is not None and text:
        watch(state, 0, text, "prompt")
    return state


def add_grammar(state: State, grammar: Grammar, watch: Watcher | None) -> State:
    state, node = add_prompt(state, grammar, watch)
    if node is None:
        return state
    if watch is not None or state.steps is not None:
        return add_run(state, _step_by_step(state, node, watch))
    context, settings = state.context, state.settings
    return add_run(state, RunRecord(context, node, settings, generate(context, node, settings)))


def add_prompt(state: State, grammar: Grammar, watch: Watcher | None) -> tuple[State, Node | None]:
    """Add the fixed text at the start of `grammar`, and give the node that is left to run, if any."""
    texts, rest = grammar.split()
    for index, (text, kind) in enumerate(texts):
        if kind == "markup" and special_spellings(state.context.backend.vocabulary).search(text):
            # Inside a role, only a grammar can add a special token.
            return state, resolve(Grammar(*grammar.parts[index:]), state.context)
        state = add_text(state, text, kind == "bare", watch)
    if not texts and rest is None:
        state = _with_blocks_captured(state)
    return state, None if rest is None else resolve(rest, state.context)


def add_run(state: State, run: RunRecord) -> State:
    state = state._replace(context=run.result.context, history=History(run, state.history))
    return _with_blocks_captured(state.with_captures(_captures_of(run)))


def with_context(state: State, context: Context, watch: Watcher | None) -> State:
    """`state` after the chat template has had its say."""
    after = _with_blocks_captured(state._replace(context=context))
    if watch is not None:
        _report_change(watch, after, state.context.text, context.text, "prompt")
    return after


def _with_blocks_captured(state: State) -> State:
    for block, start in state.blocks:
        if block.name is not None:
            state = state.with_captures([(block.name, TextRange(start, state.context, state.history), False)])
    return state


def _captures_of(run: RunRecord) -> Iterator[tuple[str, Captured, bool]]:
    for span in run.result.spans:
        label = span.label
        if isinstance(label, Capture):
            yield label.name, Generated(run, span, label), label.list_append
        elif isinstance(label, Gen) and label.stop_name is not None:
            end = span.before().append(span.text)
            yield label.stop_name, TextRange(end, end.append(span.stop_text or ""), None), False


def _step_by_step(state: State, node: Node, watch: Watcher | None) -> RunRecord:
    """Run `node` for a watcher or a step callback. An injection starts a run that begins with it."""
    context, settings = state.context, state.settings
    stepper = None if state.steps is None else Stepper(state.steps, _texts(state.captures))
    shown, given = "", b""

    def show(text: str, source: Source) -> None:
        nonlocal shown
        if watch is not None:
            _report_change(watch, state._replace(context=context.append(text)), shown, text, source)
        shown = text

    while True:
        run = Run(context, node, settings, given=given)
        for step in run:
            text = run.visible
            if given and len(text.encode()) <= len(given):
                continue
            show(text, "forced" if step.kind in ("forced", "closing", "kept") else "generated")
            if stepper is not None and step.data and (beginning := stepper.take(step.token, text)):
                given = beginning
                show(given.decode(errors="ignore"), "forced")
                break
        else:
            result = run.result
            show(result.text, "generated")
            return RunRecord(context, node, settings, result, given)


def _texts(captures: Captures) -> dict[str, object]:
    return {
        name: [each.text for each in entry] if isinstance(entry, tuple) else entry.text
        for name, entry in captures.items()
    }


def _report_change(watch: Watcher, state: State, old: str, new: str, source: Source) -> None:
    if old != new:
        shared = common_length(old, new)
        watch(state, len(old) - shared, new[shared:], source)
