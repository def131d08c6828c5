"""Grammars against tokens: the vocabulary, the matcher and its masks."""

from constrain.matching.matcher import Boundary, Matcher, Span, text_matcher
from constrain.matching.vocabulary import Vocabulary

__all__ = ["Boundary", "Matcher", "Span", "Vocabulary", "text_matcher"]
