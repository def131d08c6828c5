"""The immutable text that a run goes on from. Appending takes constant time, and runs neither tokenizer nor
model."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from typing import Any

from constrain.backends.base import Backend, Feed
from constrain.decoding.prompt.chat import Conversation, Message, read_messages, render_closed, render_opened
from constrain.decoding.prompt.encoding import PASSES, Append, Piece, append_cuts, cut_prompt, encode_pieces
from constrain.decoding.prompt.saving import Chain, dump_chain, load_chain
from constrain.decoding.prompt.token_buffer import State, TokenBuffer
from constrain.decoding.settings import check_choice
from constrain.errors import ChatTemplateError, UsageError


class Context:
    """A chain of appends. A run's output keeps the ids that were picked; other text is tokenised when needed.

    `passes` says where a prompt is cut into forward passes, and so where branches can share work: nowhere
    (`whole`), where a long append ends (`appends`), or also every 64 tokens (`blocks`). `auto` is `whole` for
    an exact model, which can share any prefix, `blocks` in fp32 and `appends` otherwise.
    """

    __slots__ = ("_chat", "_length", "_parent", "_pieces", "_settle", "_state", "backend", "passes")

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
        self._chat = Conversation()
        # Only the output of a run has this.
        self._settle: Callable[[], State] | None = None
        self._state: State | None = None

    def __len__(self) -> int:
        return self._length

    def __bool__(self) -> bool:
        return True

    def append(self, text: str, *, special: bool = False) -> "Context":
        """Add text. Special tokens are read in it only if `special`, and never inside a role."""
        if not text:
            return self
        _check_text(text)
        return self._child((Piece(text, special and self._chat.role is None),))

    def with_output(self, pieces: Append, settle: Callable[[], State]) -> "Context":
        """Add the output of a run. `settle` gives the state after it, and may be the one to finish the
        run."""
        child = self._child(pieces)
        child._settle = settle
        return child

    def _child(self, pieces: Append) -> "Context":
        child = Context.__new__(Context)
        child.backend, child.passes, child._chat = self.backend, self.passes, self._chat
        child._parent, child._pieces, child._settle, child._state = self, pieces, None, None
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
        return _slice([piece for append in reversed(appends) for piece in append], start - context._length)

    def _text_from(self, start: int) -> str:
        return "".join(piece.text for piece in self._pieces_from(start))

    def truncated(self, length: int) -> "Context":
        """The first `length` characters. Output that is cut in two is tokenised again."""
        context = self
        while context._parent is not None and context._length > length:
            pieces, context = context._pieces, context._parent
            if context._length < length:
                return context._child(tuple(_slice(pieces, 0, length - context._length)))
        return context

    @property
    def state(self) -> State:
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

    def _output_state(self) -> State | None:
        if self._settle is None:
            return None
        state = self._settle()
        # This lets go of the run and its grammar.
        self._settle = _constant(state)
        return state

    def _since_output(self) -> tuple["Context", list[Append]]:
        """The latest output of a run, or else the empty context, and the appends after it."""
        appends, context = [], self
        while context._parent is not None and context._settle is None:
            appends.append(context._pieces)
            context = context._parent
        return context, appends[::-1]

    def _encode(self, *, final_cut: bool) -> State:
        base, appends = self._since_output()
        state = base._output_state() or State(TokenBuffer())
        if state.retokenize_count and appends:
            buffer = state.buffer
            spelled = b"".join(
                self.backend.vocabulary.tokens[token] for token in buffer.pending[-state.retokenize_count :]
            )
            appends.insert(0, (Piece(spelled.decode()),))
            state = state._replace(
                buffer=buffer.truncated(len(buffer) - state.retokenize_count), retokenize_count=0
            )
        at_start = base._settle is None
        ids = encode_pieces(self.backend, [piece for each in appends for piece in each], at_start=at_start)
        start_ids = list(self.backend.tokenizer.start_ids)
        # A chat template writes its own BOS, if it wants one.
        if at_start and not self._chat.rendered and ids[: len(start_ids)] != start_ids:
            ids = start_ids + ids
        cuts = [] if self.passes == "whole" else append_cuts(self.backend.vocabulary, ids, appends, final_cut)
        return state._replace(buffer=cut_prompt(state.buffer, ids, cuts, blocks=self.passes == "blocks"))

    @property
    def role(self) -> str | None:
        """The role that is open."""
        return self._chat.role

    def open_role(self, role: str) -> "Context":
        self._check_no_role()
        messages = self._chat.messages
        return self._laid_out(render_opened(self.backend, messages, role), messages, role)

    def close_role(self) -> "Context":
        chat = self._chat
        if chat.role is None:
            raise UsageError("no role is open")
        content = self._text_from(chat.end)
        messages = (*chat.messages, (chat.role, content))
        written = copy(self)
        written._chat = Conversation(
            messages, None, chat.rendered + content, self._length, chat.unbroken + len(content)
        )
        pieces = render_closed(self.backend, messages)
        return written if pieces is None else written._laid_out(pieces, messages, None)

    def chat(self, messages: Sequence[Mapping[str, str]]) -> "Context":
        """Add whole messages as one append, and open the assistant's turn."""
        self._check_no_role()
        conversation = self._chat.messages + read_messages(messages)
        for _, content in conversation:
            _check_text(content)
        return self._laid_out(
            render_opened(self.backend, conversation, "assistant"), conversation, "assistant"
        )

    def _check_no_role(self) -> None:
        if self.role is not None:
            raise UsageError(f"roles cannot be nested: the role {self.role!r} is still open")

    def _laid_out(self, pieces: list[Piece], messages: tuple[Message, ...], role: str | None) -> "Context":
        """This context with the template's text brought up to `pieces`."""
        chat = self._chat
        rendered = "".join(piece.text for piece in pieces)
        shared = _shared_length(rendered, chat.rendered)
        unbroken = chat.unbroken if chat.end == self._length else 0
        kept = self._length - (len(chat.rendered) - shared)
        if self._length - kept > unbroken:
            raise ChatTemplateError(
                "the chat template rewrites earlier turns, so no text can stand between roles"
            )
        context = self.truncated(kept)._child(tuple(_slice(pieces, shared)))
        unbroken += context._length - self._length
        context._chat = Conversation(messages, role, rendered, context._length, unbroken)
        return context

    def to_json(self) -> dict[str, Any]:
        """All that `from_json` needs to go on bit for bit."""
        links, context = [], self
        while context._parent is not None:
            links.append((context._pieces, context._output_state()))
            context = context._parent
        return dump_chain(Chain(self.passes, links[::-1], self._chat))

    @staticmethod
    def from_json(backend: Backend, data: Mapping[str, Any]) -> "Context":
        chain = load_chain(data, backend.vocabulary.size)
        context = Context(backend, chain.passes)
        for pieces, state in chain.links:
            context = (
                context._child(pieces) if state is None else context.with_output(pieces, _constant(state))
            )
        context._chat = chain.chat
        return context


def _check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"the text has a lone surrogate at character {error.start}") from None


def _slice(pieces: Iterable[Piece], start: int, end: int = sys.maxsize) -> list[Piece]:
    """The pieces that hold the characters from `start` to `end` of their joint text."""
    kept = []
    for text, special in pieces:
        if part := text[max(start, 0) : max(end, 0)]:
            kept.append(Piece(part, special))
        start, end = start - len(text), end - len(text)
    return kept


def _shared_length(new: str, old: str) -> int:
    if new.startswith(old):
        return len(old)
    return next(
        (index for index, pair in enumerate(zip(new, old, strict=False)) if pair[0] != pair[1]), len(new)
    )


def _constant(state: State) -> Callable[[], State]:
    return lambda: state
