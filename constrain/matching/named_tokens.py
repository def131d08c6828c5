"""Finds the tokens that a grammar names, in one vocabulary."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from constrain._arguments import shown
from constrain.errors import VocabularyError
from constrain.grammar.build import choice, repeat, sequence
from constrain.grammar.nodes import (
    ANY_CHAR,
    ANY_TEXT,
    Difference,
    Literal,
    Node,
    Options,
    Special,
    Terminal,
    Tokens,
)


@dataclass(frozen=True, eq=False, slots=True)
class SpecialId(Node):
    """The special token with this id."""

    token: int


class TokenTable:
    def __init__(self, tokens: Sequence[bytes], special_ids: Collection[int]) -> None:
        self._tokens = tokens
        self._special_ids = special_ids
        spelled = sorted((token for token in special_ids if token < len(tokens)), reverse=True)
        self._specials = {tokens[token]: token for token in spelled}

    def resolve(self, node: Special | Tokens) -> Node:
        """The same in texts and ids."""
        if isinstance(node, Special):
            if node.spelling not in self._specials:
                raise VocabularyError(f"{_quoted(node.spelling)} is not a special token of this model")
            return SpecialId(self._specials[node.spelling])
        ids = [token for entry in node.listed for token in self._ids(entry)]
        texts = [
            self._tokens[token] for token in ids if token not in self._special_ids and self._tokens[token]
        ]
        specials = [SpecialId(token) for token in ids if token in self._special_ids]
        return _tree(node, texts, specials)

    def _ids(self, entry: bytes | range) -> Sequence[int]:
        if isinstance(entry, range):
            if entry.stop > len(self._tokens):
                raise VocabularyError(
                    f"token id {entry[-1]} is outside the vocabulary of {len(self._tokens):,}"
                )
            return entry
        if entry not in self._specials and entry not in self._tokens:
            raise VocabularyError(
                f"{_quoted(entry)} is not a special token of this model, nor an ordinary one"
            )
        return [self._specials[entry] if entry in self._specials else self._tokens.index(entry)]


def as_text(node: Special | Tokens) -> Node:
    """With no model, a token matches its spelling."""
    if isinstance(node, Special):
        return Literal(node.spelling)
    if any(isinstance(entry, range) for entry in node.listed):
        raise VocabularyError(f"{node.written[:40]} has token ids, which mean nothing without a model")
    return _tree(node, [entry for entry in node.listed if isinstance(entry, bytes)], [])


def _tree(node: Tokens, texts: list[bytes], specials: Sequence[Node]) -> Node:
    if node.outside is None:
        return choice([Options(tuple(texts)), *specials])
    free = repeat(ANY_CHAR, node.outside)
    return Terminal(Difference(free, sequence([ANY_TEXT, Options(tuple(texts)), ANY_TEXT])))


def _quoted(spelling: bytes) -> str:
    return shown(spelling.decode(errors="replace"))
