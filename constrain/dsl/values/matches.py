"""Matching a text against a grammar, with no model."""

from collections.abc import Iterator, Mapping

from constrain.decoding import Limit
from constrain.errors import MatchError, UsageError
from constrain.grammar.nodes import Capture, Node
from constrain.matching import Span, text_matcher


class Match(Mapping[str, str | list[str]]):
    """The captures of a matched text, by name. It is true even when there are none."""

    def __init__(self, captures: dict[str, str | list[str]], partial: bool) -> None:
        self.captures = captures
        self.partial = partial

    def __getitem__(self, name: str) -> str | list[str]:
        return self.captures[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.captures)

    def __len__(self) -> int:
        return len(self.captures)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Match({self.captures!r}, partial={self.partial})"


def match_text(node: Node, text: str | bytes, partial: bool, raises: bool, budgets: bool) -> Match | None:
    if not isinstance(text, str | bytes):
        raise UsageError(f"match takes a string or bytes, not {type(text).__name__}")
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    try:
        return _match(node, data, partial, budgets)
    except MatchError:
        if raises:
            raise
        return None


def _match(node: Node, data: bytes, partial: bool, budgets: bool) -> Match:
    matcher = text_matcher(node)
    if not matcher.accept_bytes(data):
        raise _mismatch(data, matcher.viable_length(data))
    if not matcher.can_end and not partial:
        expected = matcher.forced_bytes().decode(errors="ignore")[:30]
        raise MatchError("the text ends too early" + (f": {expected!r} must follow" if expected else ""))
    spans = matcher.spans()
    if budgets:
        _check_budgets(spans)
    captures: dict[str, str | list[str]] = {}
    for marked, start, end in spans:
        if isinstance(label := marked.label, Capture):
            text = data[start:end].decode(errors="replace")
            if label.list_append:
                earlier = captures.get(label.name, [])
                texts = captures[label.name] = [earlier] if isinstance(earlier, str) else earlier
                texts.append(text)
            else:
                captures[label.name] = text
    return Match(captures, not matcher.can_end)


def _check_budgets(spans: list[Span]) -> None:
    for marked, start, end in spans:
        if isinstance(marked.label, Limit) and end - start > marked.label.max_tokens:
            raise MatchError(f"the span at byte {start} is longer than max_tokens={marked.label.max_tokens}")


def _mismatch(data: bytes, offset: int) -> MatchError:
    before = data[:offset].decode(errors="ignore")
    after = data.decode(errors="replace")[len(before) :][:20]
    line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
    return MatchError(f"the text stops matching at line {line}, column {column}, at {after!r}")
