"""Drafts: the ids that are expected next, and are fed in the same pass as the token before them.

Forced text is a draft (jump-forward), and so is earlier text that the output seems to copy (prompt lookup).
The logits at each place are still read, so the model's own top token wins wherever it is valid.
"""

import codecs
from functools import cached_property

import numpy as np

from constrain.backends.base import Backend
from constrain.decoding.prompt.context import Context
from constrain.decoding.prompt.encoding import spell
from constrain.decoding.settings import Settings
from constrain.decoding.spans.cursor import Cursor
from constrain.decoding.spans.labels import Select
from constrain.decoding.spans.output import Output
from constrain.errors import VocabularyError
from constrain.matching import Matcher

_LONGEST_FORCED = 1024
"""How many bytes of forced text are split at a time."""

_LOOKUP_LENGTHS = (48, 24, 12)
"""If this many bytes at the end have been seen before, twice as many after them are drafted."""

Ids = tuple[int, ...]


class Drafter:
    def __init__(
        self, context: Context, settings: Settings, cursor: Cursor, output: Output, heals_in_one_pass: bool
    ) -> None:
        self._context, self._backend, self._cursor, self._output = context, context.backend, cursor, output
        self._jump_forward, self._heals_in_one_pass = settings.jump_forward, heals_in_one_pass
        by_default = self._backend.exact and settings.jump_forward and settings.on_overflow == "error"
        self._looks_up = by_default if settings.draft is None else settings.draft
        self._forced: Ids = ()
        self._likely: Ids = ()

    def forced_token(self, *, may_end: bool) -> int | None:
        """The tokenizer's choice of the next token, where the grammar leaves only one text."""
        if may_end or self._output.healing_point:
            self.advance(None)
        elif not self._forced:
            self._forced, self._likely = split_forced_text(self._backend, self._cursor.matcher)
        return self._forced[0] if self._forced else None

    def advance(self, token: int | None) -> None:
        """Note the token that was written. With None, the text has changed in some other way."""
        if self._forced[:1] == (token,):
            self._forced = self._forced[1:]
        else:
            self._forced = self._likely = ()

    def draft(self) -> Ids:
        """The ids that may go into the pass that is about to be made."""
        output = self._output
        if point := output.healing_point:
            return point.own if self._heals_in_one_pass else ()
        # The prompt is a pass of its own, and a select makes the passes of a free run.
        in_select = any(label.options for _, label in self._cursor.active(Select))
        if not output.tokens or (in_select and not self._backend.exact):
            return ()
        if decided := self._forced + self._likely:
            return decided if self._jump_forward else ()
        # After a draft that failed, several ids are pending, and those get a pass with no draft.
        if self._looks_up and output.ends_in_a_pick and len(output.buffer.pending) == 1:
            return self._look_up()
        return ()

    def _look_up(self) -> Ids:
        """The ids of what followed the output's end the last time, as far as the grammar allows it."""
        output = self._output.data
        for length in _LOOKUP_LENGTHS:
            if len(output) < length:
                continue
            for text, end in ((output, len(output) - 1), (self._prompt, len(self._prompt))):
                if (at := text.rfind(output[-length:], 0, end)) >= 0:
                    rest = bytes(text[at + length : at + 3 * length])
                    rest = rest[: self._cursor.matcher.viable_length(rest)]
                    # The last token may be only the start of one.
                    return _split(self._backend, codecs.utf_8_decode(rest, "ignore", False)[0].encode())[:-1]
        return ()

    @cached_property
    def _prompt(self) -> bytes:
        return self._context.text.encode()


def split_forced_text(backend: Backend, matcher: Matcher) -> tuple[Ids, Ids]:
    """The tokenizer's split of the text that must come next: the ids that are forced, and then the rest.

    The rest begins where an allowed token could run past the text. The model chooses there.
    """
    text = matcher.forced_bytes()[:_LONGEST_FORCED]
    if not text or not (ids := _split(backend, text)):
        return (), ()
    vocabulary = backend.vocabulary
    after, mask = matcher.fork(), vocabulary.new_mask()
    after.accept_bytes(text)
    for index, token in enumerate(ids):
        if len(text) < vocabulary.longest:
            after.fill_mask_after(text, mask)
            if np.count_nonzero(mask):
                return ids[:index], ids[index:]
        text = text[len(vocabulary.tokens[token]) :]
    return ids, ()


def _split(backend: Backend, text: bytes) -> Ids:
    try:
        return tuple(spell(backend, text))
    except VocabularyError:
        # Only a token that runs past the text can spell it.
        return ()
