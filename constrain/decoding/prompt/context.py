"""The immutable text that a run goes on from. Appending takes constant time, and tokenises nothing."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any, Protocol

from constrain._arguments import check_choice, encode
from constrain._sequences import common_length
from constrain.backends.base import Backend, Feed
from constrain.chat.escaping import escape, special_spellings
from constrain.chat.format import ReplyFormat
from constrain.chat.messages import Message, read_messages
from constrain.chat.template import Template, is_in_reasoning, may_wait
from constrain.decoding.prompt.chat import Conversation, slice_pieces
from constrain.decoding.prompt.encoding import PASSES, Append, Piece, append_cuts, cut_prompt, encode_pieces
from constrain.decoding.prompt.token_buffer import TokenBuffer, TokenState
from constrain.errors import ChatTemplateError, UsageError

_LONGEST_MARKER = 200


class PendingRun(Protocol):
    """A run whose text is known, though it may have passes left that decide its last tokens."""

    is_finished: bool

    def finish(self) -> object: ...

    @property
    def state(self) -> TokenState: ...


class Context:
    """A chain of appends. A run's output keeps the ids that were picked; other text is tokenised when needed.

    `passes` says where a prompt is cut into forward passes, and so where branches can share work: nowhere
    (`whole`), where a long append ends (`appends`), or also every 64 tokens (`blocks`). `auto` is `whole` for
    an exact model, which can share any prefix, `blocks` in fp32 and `appends` otherwise.
    """

    __slots__ = ("_chat", "_length", "_output", "_parent", "_pieces", "_state", "backend", "passes")

    def __init__(self, backend: Backend, passes: str = "auto") -> None:
        check_choice("passes", passes, ("auto", *PASSES))
        if passes == "auto":
            passes = (
                "whole" if backend.exact else "blocks" if backend.identity.precision == "fp32" else "appends"
            )
        self.backend = backend
        self.passes = passes
        self._parent: Context | None = None
        self._pieces: Append = ()
        self._length = 0
        self._chat = Conversation(Template(backend))
        # Set if the last append is the output of a run: the state after it, or the run that will know it.
        self._output: TokenState | PendingRun | None = None
        self._state: TokenState | None = None

    def __len__(self) -> int:
        return self._length

    def __bool__(self) -> bool:
        return True

    def append(self, text: str, *, special: bool = False) -> "Context":
        """Add text. Special tokens are read in it only if `special`, and never inside a role."""
        if not text:
            return self
        encode(text)
        return self._child((Piece(text, special and self._chat.opened is None),))

    def with_output(self, pieces: Append, output: TokenState | PendingRun) -> "Context":
        """Add the output of a run."""
        child = self._child(pieces)
        child._output = output
        return child

    def _child(self, pieces: Append) -> "Context":
        child = Context.__new__(Context)
        child.backend, child.passes, child._chat = self.backend, self.passes, self._chat
        child._parent, child._pieces, child._output, child._state = self, pieces, None, None
        child._length = self._length + sum(len(piece.text) for piece in pieces)
        return child

    @property
    def text(self) -> str:
        return self._text_from(0)

    def _pieces_from(self, start: int) -> list[Piece]:
        appends, context = [], self
        while context._parent is not None and context._length > start:
            appends.append(context._pieces)
            context = context._parent
        return slice_pieces([piece for each in reversed(appends) for piece in each], start - context._length)

    def _text_from(self, start: int) -> str:
        return "".join(piece.text for piece in self._pieces_from(start))

    def truncated(self, length: int) -> "Context":
        """The first `length` characters. Output that is cut in two is tokenised again."""
        context = self
        while context._parent is not None and context._length > length:
            pieces, context = context._pieces, context._parent
            if context._length < length:
                return context._child(tuple(slice_pieces(pieces, 0, length - context._length)))
        return context

    @property
    def is_finished(self) -> bool:
        """Whether the ids are known. `state`, `feed`, `ids` and `reusable` need them, and run no model."""
        output = self._since_output()[0]._output
        return isinstance(output, TokenState | None) or output.is_finished

    def finished(self) -> "Context":
        """This context, once the model has made any passes that the latest run left."""
        if not isinstance(output := self._since_output()[0]._output, TokenState | None):
            output.finish()
        return self

    @property
    def state(self) -> TokenState:
        if self._state is None:
            self._state = self._encode(final_cut=False)
        return self._state

    @property
    def feed(self) -> Feed:
        """The ids and their passes, before any healing."""
        return self.state.buffer.feed

    @property
    def ids(self) -> tuple[int, ...]:
        return self.feed.ids

    @property
    def reusable(self) -> Feed:
        """The passes that runs from here and from later appends can be expected to share."""
        return self._encode(final_cut=True).buffer.closed

    def _output_state(self) -> TokenState | None:
        if not isinstance(output := self._output, TokenState | None):
            assert output.is_finished, "the ids are known only after finished()"
            # This lets go of the run and its grammar.
            output = self._output = output.state
        return output

    def _since_output(self) -> tuple["Context", list[Append]]:
        """The latest output of a run, or else the empty context, and the appends after it."""
        appends, context = [], self
        while context._parent is not None and context._output is None:
            appends.append(context._pieces)
            context = context._parent
        return context, appends[::-1]

    def _encode(self, *, final_cut: bool) -> TokenState:
        base, appends = self._since_output()
        state = base._output_state() or TokenState(TokenBuffer())
        if state.retokenize_count and appends:
            buffer = state.buffer
            spelled = b"".join(
                self.backend.vocabulary.tokens[token] for token in buffer.pending[-state.retokenize_count :]
            )
            appends.insert(0, (Piece(spelled.decode()),))
            state = state._replace(
                buffer=buffer.truncated(len(buffer) - state.retokenize_count), retokenize_count=0
            )
        at_start = base._output is None
        ids = encode_pieces(self.backend, [piece for each in appends for piece in each], at_start=at_start)
        start_ids = list(self.backend.tokenizer.start_ids)
        # A chat template writes its own BOS, if it wants one.
        if at_start and not self._chat.length and ids[: len(start_ids)] != start_ids:
            ids = start_ids + ids
        cuts = [] if self.passes == "whole" else append_cuts(self.backend.vocabulary, ids, appends, final_cut)
        return state._replace(buffer=cut_prompt(state.buffer, ids, cuts, blocks=self.passes == "blocks"))

    @property
    def role(self) -> str | None:
        """The role that is open."""
        return None if self._chat.opened is None else str(self._chat.opened["role"])

    @property
    def template(self) -> Template:
        """The chat template, with the tools and variables of this conversation."""
        return self._chat.template

    @property
    def first_messages(self) -> tuple[Message, ...]:
        """The messages up to the user's first."""
        return self._chat.head

    @property
    def at_turn_start(self) -> bool:
        """Whether the assistant's turn is open, and nothing is in it."""
        return self._chat.opened == {"role": "assistant"} and self._chat.end == self._length

    def in_reasoning(self, format: ReplyFormat) -> bool:
        """Whether the assistant's open turn is inside its reasoning."""
        return self.role == "assistant" and is_in_reasoning(format, self._prompt_end(), self._written())

    def in_content(self, format: ReplyFormat) -> bool:
        """Whether the assistant's open turn is past the marker that its content begins with."""
        continued = "content" in (self._chat.opened or ())
        return self.role == "assistant" and (continued or format.content_opener.strip() in self._written())

    def _written(self) -> str:
        return str((self._chat.opened or {}).get("content", "")) + self._text_from(self._chat.end)

    def _prompt_end(self) -> str:
        return self._chat.rendered(max(self._chat.length - _LONGEST_MARKER, 0))

    def open_role(self, role: str) -> "Context":
        self._check_no_role()
        return self._laid_out(self._chat.then((), {"role": escape(role, self.backend.vocabulary)}))

    def close_role(self, tools: Iterable[dict[str, Any]] | None = None) -> "Context":
        """End the open message. The assistant's calls to `tools`, by default the conversation's, are read."""
        chat = self._chat
        if chat.opened is None:
            raise UsageError("no role is open")
        pieces = self._pieces_from(chat.end)
        content = chat.opened.get("content", "") + self._escaped(pieces)
        message = chat.opened | {"content": content}
        if self.role == "assistant":
            template = chat.template if tools is None else replace(chat.template, tools=list(tools))
            message |= template.read_turn(self._prompt_end(), content, any(piece.special for piece in pieces))
        step, written = chat.then([message], None), "".join(piece.text for piece in pieces)
        if not (may_wait(chat.head, message["role"]) and chat.template.waits_for_user(step.messages())):
            return self._laid_out(step, written)
        context = self._child(())
        context._chat = replace(step, text=written, end=self._length, unbroken=chat.unbroken + len(written))
        return context

    def _escaped(self, pieces: list[Piece]) -> str:
        """Content for the template, which sees a special token only where the context has one."""
        runs = (
            (special, "".join(piece.text for piece in run)) for special, run in groupby(pieces, itemgetter(1))
        )
        return "".join(text if special else escape(text, self.backend.vocabulary) for special, text in runs)

    def chat(
        self, messages: Iterable[Any], template: Template | None = None, *, continue_last: bool = False
    ) -> "Context":
        """Add whole messages as one append, and open the assistant's turn or leave the last one open."""
        self._check_no_role()
        added, opened = escape(read_messages(messages), self.backend.vocabulary), {"role": "assistant"}
        if continue_last:
            opened = added.pop()
            if opened["role"] != "assistant" or "tool_calls" in opened:
                raise UsageError("only a message of the assistant without tool calls can be continued")
        return self._laid_out(replace(self._chat.then(added, opened), template=template or self.template))

    def _check_no_role(self) -> None:
        if self.role is not None:
            raise UsageError(f"roles cannot be nested: the role {self.role!r} is still open")

    def _laid_out(self, step: Conversation, written: str = "") -> "Context":
        """This context with the text of the conversation's next `step`. `written` is the open role's text."""
        chat = self._chat
        start, pieces = step.layout()
        old, new = chat.rendered(start) + written, "".join(piece.text for piece in pieces)
        shared = self._shared_length(old, new)
        unbroken = chat.unbroken + len(written) if chat.end + len(written) == self._length else 0
        kept = self._length - (len(old) - shared)
        if self._length - kept > unbroken:
            raise ChatTemplateError(
                "the chat template rewrites earlier turns, so no text can stand between roles"
            )
        context = self.truncated(kept)._child(tuple(slice_pieces(pieces, shared)))
        unbroken += context._length - self._length
        same = min(shared, chat.length - start)
        context._chat = replace(step, kept=start + same, text=new[same:], end=len(context), unbroken=unbroken)
        return context

    def _shared_length(self, old: str, new: str) -> int:
        """How much of the old text can stay. It never ends inside the spelling of a special token."""
        if (shared := common_length(old, new)) == len(old):
            return shared
        near = special_spellings(self.backend.vocabulary).finditer(new, max(shared - _LONGEST_MARKER, 0))
        return min(next((match.start() for match in near if match.end() > shared), shared), shared)

    def to_json(self) -> dict[str, Any]:
        """All that `from_json` needs to go on bit for bit."""
        from constrain.decoding.prompt.saving import Chain, dump_chain

        links, context = [], self.finished()
        while context._parent is not None:
            links.append((context._pieces, context._output_state()))
            context = context._parent
        return dump_chain(Chain(self.passes, links[::-1], self._chat))

    @staticmethod
    def from_json(backend: Backend, data: Mapping[str, Any]) -> "Context":
        from constrain.decoding.prompt.saving import load_chain

        chain = load_chain(data, backend)
        context = Context(backend, chain.passes)
        for pieces, state in chain.links:
            context = context._child(pieces) if state is None else context.with_output(pieces, state)
        context._chat = chain.chat
        return context
