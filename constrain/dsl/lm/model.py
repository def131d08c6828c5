"""The `lm` value: a model and a text. Nothing changes one; `+` and the methods give a new one."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn, Self

from constrain._arguments import check_count, check_path, shown
from constrain.backends.base import Backend
from constrain.chat import ReplyFormat, ReplyParser
from constrain.chat.parsing import parse_reply
from constrain.chat.tools import ToolChoice
from constrain.decoding import Context, Run, Settings, Trace
from constrain.dsl.lm import display, running
from constrain.dsl.lm.batches import map_prompts
from constrain.dsl.lm.blocks import Block, OpenBlock, entered_blocks
from constrain.dsl.lm.captures import (
    Answers,
    Captured,
    Generated,
    RunRecord,
    Stored,
    TextRange,
    check_name,
)
from constrain.dsl.lm.protocol import Messages
from constrain.dsl.lm.running import State, Watcher
from constrain.dsl.lm.steps import read_step_config
from constrain.dsl.lm.streams import ModelStream, listener
from constrain.dsl.tools import replies
from constrain.dsl.tools.definitions import Tools
from constrain.dsl.values.grammars import Addable, Grammar, Program, describe_type, read_string
from constrain.dsl.values.markers import has_markers
from constrain.errors import CaptureError, ConstrainError, ConstrainWarning, UsageError


class Traces(tuple[Trace, ...]):
    """The sampler's record of each pick. It prints as a table for each."""

    def __str__(self) -> str:
        return "\n\n".join(f"pick {index}\n{trace}" for index, trace in enumerate(self, 1))

    __repr__ = __str__


class Model:
    """A language model and the text so far. `constrain.models` has the classes that make one."""

    def __init__(self, context: Context, settings: Settings, *, echo: bool = False) -> None:
        self._state = State(context, settings, {})
        self.echo = echo
        """Whether additions are written to the terminal. It is the one attribute that can be assigned."""

    def _with(self, state: State) -> Self:
        lm = object.__new__(type(self))
        lm.__dict__.update(self.__dict__)
        lm._state = state
        return lm

    def _watcher(self) -> Watcher | None:
        echoes = self.echo and not any(block.silent for block in entered_blocks.get())
        return listener.get() or (display.echo if echoes else None)

    def __add__(self, other: Addable) -> Self:
        watch = self._watcher()
        if isinstance(other, str) and not has_markers(other):
            # Most additions are plain text, which needs no grammar.
            state = running.enter_blocks(self._state, entered_blocks.get(), watch)
            return self._with(running.add_text(state, other, True, watch))
        value = read_string(other) if isinstance(other, str) else other
        if not isinstance(value, Grammar | Program):
            raise UsageError(f"an lm takes a string, a grammar or a program, not {describe_type(other)}")
        state = running.enter_blocks(self._state, entered_blocks.get(), watch)
        if isinstance(value, Grammar):
            return self._with(running.add_grammar(state, value, watch))
        lm = self._with(state)
        for stage in value.stages():
            if isinstance(stage, Grammar):
                lm += stage
            elif not isinstance(lm := stage.run(lm), Model):
                raise UsageError(f"{stage.name} must return its lm, not {type(lm).__name__}")
        return lm

    def chat(
        self,
        messages: Messages,
        tools: Tools | None = None,
        *,
        continue_final_message: bool = False,
        reply_format: ReplyFormat | None = None,
        **template_variables: Any,
    ) -> Self:
        """Add whole messages, in OpenAI's form, and begin the assistant's answer.

        Args:
            tools: Functions, `Tool`s, or definitions of OpenAI or MCP, for the template to describe.
            continue_final_message: Go on with the last message, the assistant's, instead of beginning one.
            reply_format: How calls and reasoning are written, in place of what the template shows.
            template_variables: Such as `enable_thinking`. Like the tools, they hold for later turns too.
        """
        watch = self._watcher()
        template = replies.updated_template(self._state.context, tools, reply_format, template_variables)
        state = running.end_turn(self._state, entered_blocks.get(), watch)
        turn = OpenBlock(Block(role="assistant", detached=True), state.context)
        context = state.context.chat(messages, template, continue_last=bool(continue_final_message))
        return self._with(running.with_context(state._replace(blocks=(*state.blocks, turn)), context, watch))

    def reply_format(self) -> ReplyFormat:
        """How this model writes reasoning and calls. If its template does not show that, it warns."""
        return replies.reply_format(self._state.context)

    def reply_grammar(
        self,
        tools: Tools | None = None,
        tool_choice: ToolChoice = "auto",
        *,
        parallel_tool_calls: bool = True,
    ) -> Grammar:
        """The grammar of the assistant's next turn, without its end token.

        `tools` are by default those given to `chat`. `tool_choice` is `auto`, `required`, `none` or a name.
        """
        return replies.reply_grammar(self._state.context, tools, tool_choice, bool(parallel_tool_calls))

    def reply_parser(self, tools: Tools | None = None) -> ReplyParser:
        """What `parse_reply` does, for a reply that comes piece by piece."""
        return replies.reply_parser(self._state.context, tools)

    def parse_reply(self, text: str, tools: Tools | None = None) -> dict[str, Any]:
        """The `content`, `reasoning` and `tool_calls` of a reply that follows this `lm`.

        Each call has a `name` and a dict of `arguments`. A call that is not valid stays in the content.
        """
        return parse_reply(replies.reply_parser(self._state.context, tools), text)

    def stream(self) -> ModelStream[Self]:
        """Something to add to and then iterate over, for the partial results."""
        return ModelStream(self)

    def map(
        self,
        prompts: Iterable[Addable | Messages],
        grammar: Addable = "",
        *,
        batch_size: int = 16,
        progress: bool | None = None,
    ) -> list[Self | ConstrainError]:
        """`lm + prompt + grammar` for each prompt, decoded in batches and returned in order.

        A prompt may be a list of messages, as for `chat`, or a stateful function with its own arguments. A
        row that fails holds its error, and a warning says so. `progress` shows a bar; by default, only on a
        terminal.
        """
        return map_prompts(self, prompts, grammar, batch_size, progress)

    def __str__(self) -> str:
        return self._state.context.text

    def __repr__(self) -> str:
        text = str(self)
        return f"<{type(self).__name__} {'...' * (len(text) > 60)}{text[-60:]!r}>"

    def _repr_html_(self) -> str:
        return display.to_html(self._state)

    def __len__(self) -> int:
        return len(self._state.context)

    def __bool__(self) -> bool:
        return True

    def endswith(self, suffix: str | tuple[str, ...]) -> bool:
        if not all(isinstance(each, str) for each in (suffix if isinstance(suffix, tuple) else [suffix])):
            raise UsageError(f"endswith takes a string, not {shown(suffix)}")
        return str(self).endswith(suffix)

    def compute_token_ids(self) -> tuple[int, ...]:
        """The ids that spell the text, as the model has them or would get them. This may run the model.

        A run returns once its text is known, as a `select` does after a first token that decides it. The
        passes in which the model splits the rest of that text into tokens are made here.
        """
        return self._state.context.finished().ids

    @property
    def token_ids(self) -> tuple[int, ...]:
        """What `compute_token_ids` gives. If that has to run the model, this warns first."""
        if not self._state.context.is_finished:
            message = "token_ids has to run the model over the end of this text: call lm.compute_token_ids()"
            warnings.warn(message, ConstrainWarning, stacklevel=2)
        return self.compute_token_ids()

    @property
    def engine(self) -> Backend:
        """The backend, with its `vocabulary`, `counters` and cache, shared with every `lm` made from this."""
        return self._state.context.backend

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and key in self._state.captures

    def __getitem__(self, key: str) -> Any:
        return self._each(key, lambda captured: captured.text)

    # Without this, Python would iterate with `__getitem__`.
    __iter__ = None

    def __setitem__(self, key: str, value: object) -> NoReturn:
        raise UsageError(f"an lm cannot be changed: write lm = lm.set({shown(key)}, ...)")

    def get(self, key: str, default: Any = None) -> Any:
        """The text of a capture, or `default`."""
        return self._each(key, lambda captured: captured.text) if key in self else default

    def value(self, key: str) -> Any:
        """The Python value of a capture: the option itself, parsed JSON, a typed object or a parse tree."""
        return self._each(key, lambda captured: captured.value)

    def log_prob(self, key: str, default: Any = None) -> Any:
        """The log-probability that the model gave a capture's tokens, before any mask or temperature."""
        return self._each(key, lambda captured: captured.log_prob) if key in self else default

    def probabilities(self, key: str) -> Any:
        """`{option: probability}` for a `select`. Its `outside` is the probability of none of them.

        The first call may run the model over all the options.
        """

        def read(captured: Captured) -> Any:
            loaded = captured.choice if isinstance(captured, Stored) else None
            return (loaded or _generated(key, captured)).probabilities()

        return self._each(key, read)

    def answers(self, key: str) -> Any:
        """`{text: weight}` from `method="likelihood"` or `particles`, with `proved` and `valid_mass`."""

        def read(captured: Captured) -> Answers:
            if isinstance(captured, TextRange) or (answers := captured.answers) is None:
                raise UsageError(f'{key!r} is not a regex or grammar with method="likelihood" or particles')
            return answers

        return self._each(key, read)

    def margin(self, key: str | None = None) -> Any:
        """By how many nats the closest call of a capture was won or, by default, that of any grammar so far.

        It is infinite where the constraint left no choice.
        """
        from constrain.verify.margins import least_margin

        def of_capture(captured: Captured) -> float:
            generated = _generated(str(key), captured)
            options, text = generated.options, generated.text.encode()
            may_go_on = options is None or any(each != text and each.startswith(text) for each in options)
            return least_margin(*generated.run, generated.span.start, generated.span.end + may_go_on)

        if key is not None:
            return self._each(key, of_capture)
        self._latest(None)
        return min(least_margin(*run) for run in self._state.history or ())

    def cut_short(self, key: str | None = None) -> Any:
        """Whether `max_tokens` ended this capture or, by default, any part of the latest grammar."""
        if key is None:
            return self._state.history is not None and self._latest(None).result.cut_short
        return self._each(key, lambda captured: captured.cut_short)

    def explain(self, key: str) -> Any:
        """The audit of one capture: whether each pick was the top valid token, and if not, why."""
        from constrain.verify.explanation import Explanation, explain

        def explained(captured: Captured) -> Explanation:
            context, node, settings, _, given = _generated(key, captured).run
            if given:
                raise UsageError(f"a step callback put text into {key!r}, so its picks cannot be audited")
            return explain(context, node, settings, name=key, text=captured.text)

        return self._each(key, explained)

    def trace(self, key: str | None = None, top: int = 5) -> Traces:
        """The leading tokens after each stage of the sampler, in the run that made a capture or the latest.

        It repeats the run to show `top` tokens, unless the `trace` parameter recorded a number of its own.
        """
        top = check_count("top", top, 1)
        context, node, settings, result, given = self._latest(key)
        traced = replace(settings, sampling=replace(settings.sampling, trace=top))
        steps = result.steps() if settings.sampling.trace else Run(context, node, traced, given=given)
        return Traces(step.trace for step in steps if step.trace is not None)

    def _entry(self, key: str) -> Captured | tuple[Captured, ...]:
        if key not in self:
            names = ", ".join(map(repr, self._state.captures)) or "none"
            raise CaptureError(f"no capture is named {shown(key)}; the lm has {names:.200}")
        return self._state.captures[key]

    def _each(self, key: str, read: Callable[[Captured], Any]) -> Any:
        entry = self._entry(key)
        return [read(each) for each in entry] if isinstance(entry, tuple) else read(entry)

    def _latest(self, key: str | None) -> RunRecord:
        if key is not None:
            entry = self._entry(key)
            return _generated(key, (entry or (None,))[-1] if isinstance(entry, tuple) else entry).run
        if self._state.history is None:
            raise UsageError("this lm has not generated anything")
        return self._state.history.run

    def set(self, key: str, value: Any) -> Self:
        """An `lm` with this capture. `list_append` adds to a list."""
        entry = tuple(map(Stored, value)) if isinstance(value, list) else Stored(value)
        return self._with(self._state._replace(captures={**self._state.captures, check_name(key): entry}))

    def remove(self, key: str) -> Self:
        """An `lm` without this capture."""
        self._entry(key)
        captures = {name: entry for name, entry in self._state.captures.items() if name != key}
        return self._with(self._state._replace(captures=captures))

    def copy(self) -> Self:
        return self._with(self._state)

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    def reset(self, clear_variables: bool = True) -> Self:
        """An `lm` with the same model and settings, and no text."""
        context, settings, captures = self._state[:3]
        empty = Context(context.backend, context.passes)
        return self._with(
            State(empty, settings, {} if clear_variables else captures, steps=self._state.steps)
        )

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "an lm holds a model, and cannot be pickled: use lm.save(path), and then lm.load(path)"
        )

    @property
    def sampling_params(self) -> dict[str, Any]:
        return self._state.settings.sampling.to_json()

    def with_sampling_params(self, sampling_params: Mapping[str, Any]) -> Self:
        """An `lm` with these sampling parameters changed. A value of None puts back the default."""
        settings = self._state.settings
        settings = replace(settings, sampling=settings.sampling.updated(sampling_params))
        return self._with(self._state._replace(settings=settings))

    def with_step_config(self, step_config: Mapping[str, Any]) -> Self:
        """An `lm` that calls `callback` after each `step_every_k` tokens, and at any of `step_stop_tokens`.

        The callback may return `{"injected_text": ...}`, which the grammar must allow. It replaces a stop.
        """
        return self._with(self._state._replace(steps=read_step_config(step_config)))

    def save(self, path: str | os.PathLike[str], *, cache: bool = False) -> None:
        """Write the text, token ids, captures, open blocks and settings, and with `cache` the KV cache."""
        # Saving imports pydantic, which would slow down `import constrain`.
        from constrain.dsl.saving.states import save_state

        save_state(self._state, check_path("path", path), cache)

    def load(self, path: str | os.PathLike[str]) -> Self:
        """The `lm` that was saved at `path`, on this model. It goes on bit for bit as that one would."""
        from constrain.dsl.saving.states import load_state

        return self._with(load_state(self.engine, check_path("path", path))._replace(steps=self._state.steps))


def _generated(key: str, captured: Captured | None) -> Generated:
    if not isinstance(captured, Generated):
        raise UsageError(f"{key!r} was set, loaded or captured by a block, so no one choice stands behind it")
    return captured
