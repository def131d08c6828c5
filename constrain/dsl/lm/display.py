"""Showing an `lm`: streamed to the terminal, or as HTML. Prompt, generated and forced text look different."""

import math
import re
from collections.abc import Iterator
from functools import cache
from html import escape
from typing import TYPE_CHECKING

from constrain.decoding import Token
from constrain.dsl.lm.running import Source, State

if TYPE_CHECKING:
    from rich.console import Console

_STYLES = {"prompt": "dim", "generated": "bold green", "forced": "cyan"}
# A terminal would obey these, and a browser would hide them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def echo(state: State, taken_back: int, text: str, source: Source) -> None:
    """The watcher that writes to standard output."""
    console = _console()
    if taken_back:
        console.out(f"[{taken_back} taken back]", style="red", end="")
    console.out(_printable(text), style=_STYLES[source], end="")


@cache
def _console() -> "Console":
    from rich.console import Console

    return Console(force_jupyter=False, highlight=False)


def to_html(state: State) -> str:
    """The text, with each generated token shaded by its probability, which shows on hovering."""
    text, position = state.context.text, 0
    pieces: list[str] = []
    for run in reversed(list(state.history or ())):
        start = len(run.context)
        # A chat template may have rewritten an earlier turn, which is then shown as prompt.
        if start >= position and text.startswith(run.result.text, start):
            pieces += (
                _escaped(text[position:start]),
                *_token_spans(run.result.tokens(), run.result.text),
            )
            position = start + len(run.result.text)
    pieces.append(_escaped(text[position:]))
    # A browser drops one newline straight after <pre>.
    return f'<pre style="white-space:pre-wrap;overflow-wrap:anywhere">\n{"".join(pieces)}</pre>'


def _token_spans(tokens: tuple[Token, ...], text: str) -> Iterator[str]:
    """A span for each token. Tokens that split a character share one."""
    data, start, end = text.encode(), 0, 0
    group: list[Token] = []
    for token in tokens:
        group.append(token)
        end = min(end + len(token.data), len(data))
        if end > start and (end == len(data) or data[end] & 0xC0 != 0x80):
            yield _span(data[start:end].decode(), group)
            start, group = end, []
    yield _escaped(data[start:].decode())


def _span(text: str, tokens: list[Token]) -> str:
    known = [token.log_prob for token in tokens if token.log_prob is not None]
    probability = math.exp(sum(known))
    if all(token.forced for token in tokens):
        source, colour = "forced", "rgba(70,130,255,.2)"
    else:
        source, colour = "generated", f"hsla({120 * probability:.0f},75%,45%,.3)"
    title = f"{source}, probability {probability:.3g}" if len(known) == len(tokens) else source
    return f'<span title="{title}" style="background:{colour};border-radius:3px">{_escaped(text)}</span>'


def _escaped(text: str) -> str:
    return escape(_printable(text))


def _printable(text: str) -> str:
    return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text.replace("\r\n", "\n"))
