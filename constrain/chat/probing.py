"""Reads a model's format from its chat template, by rendering sample messages and comparing the results.

The samples hold words that no template does. Texts are compared marker by marker, so that two markers never
share their first characters. A format counts only if it reads back a second, harder set of samples.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from constrain._sequences import common_length
from constrain.chat.format import HERMES, MARKER, PLACEHOLDER, ReplyFormat, trigger
from constrain.chat.grammar import ReplyGrammar
from constrain.chat.messages import Message
from constrain.chat.parsing import ReplyParser, parse_reply
from constrain.chat.styles import Style, restyle
from constrain.chat.tools import Signature
from constrain.errors import ChatTemplateError, ConstrainError, UsageError

Render = Callable[[list[Message], bool, list[dict[str, Any]] | None], str]
"""The template's text for messages, whether to add the generation prompt, and tools."""

_QUESTION, _ANSWER, _THOUGHT, _RESULT = "Zquestion", "Zanswer", "Zthought", "Zresult"
_NAMES, _IDS = ("zfirst", "zsecond"), ("Zcallid01", "Zcallid02")
_KEY, _OTHER_KEY, _STRING_KEY = "zkeya", "zkeyb", "zkeyc"
_STRING, _NUMBER = "Zstring", 7351
_HARD_STRING = 'a "b" c\'s <d> & \\ é\nf'
_HARD_ARGUMENTS = {
    _STRING_KEY: _HARD_STRING,
    "flag": True,
    "ratio": -1.5,
    "items": ["x", "y z"],
    "table": {"on": False, "word": "w", "rows": [{"n": 1}]},
}
_TYPES = {str: "string", bool: "boolean", float: "number", int: "integer", list: "array", dict: "object"}
_PROPERTIES = {
    key: {"type": _TYPES[type(value)], "description": "A value."}
    | ({"items": {"type": "string"}} if isinstance(value, list) else {})
    for key, value in (_HARD_ARGUMENTS | {_KEY: _NUMBER, _OTHER_KEY: _NUMBER}).items()
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
# Some templates cannot describe every schema, so the tools that they are shown have a plain one.
_PLAIN = _PARAMETERS | {"properties": {key: _PROPERTIES[key] for key in (_STRING_KEY, _KEY)}}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PLAIN}}
    for name in _NAMES
]

_ATOM = re.compile(rf"(?s){PLACEHOLDER.pattern[1:-1]}|{MARKER}|</?[^\s<>=$]+|\w+|.")
_REASONING_TAG = re.compile(r"<([\w:]*(?:think|thought|reason)[\w:]*)>")
_CHANNEL = re.compile(r"( to=\S*\$name)(<\|channel\|>\w+) (\w+)(<.*)", re.DOTALL)
_WHOLE_OBJECT = re.compile(r"""\{\s*(["'])\$key\1:\s*\$value\s*\}""")
_NO_SPECIALS = re.compile("(?!)")


@dataclass(frozen=True)
class Findings:
    format: ReplyFormat
    """The format of Hermes, with the template's markers for reasoning, if `failure` is set."""

    failure: str | None
    """Why the format of calls could not be read."""

    style: Style
    opens_reasoning: bool
    """Whether the generation prompt ends inside reasoning."""


def probe(render: Render, ends: Sequence[str]) -> Findings:
    """`ends` are the spellings of the model's end tokens."""
    prober = _Prober(render, ends)
    base = prober.read_text_markers()
    try:
        format, failure = prober.read_calls(base), None
    except ChatTemplateError as error:
        format, failure = base, str(error)
    return Findings(format, failure, prober.read_style(failure is None), prober.opens_reasoning(format))


class _Prober:
    def __init__(self, render: Render, ends: Sequence[str]) -> None:
        self._render, self._ends = render, ends
        self._style = Style()
        self._tools: list[dict[str, Any]] | None = _TOOLS
        self._followed = False
        """Whether a message follows the sample: some templates take a last one as the start of a reply."""

        if not self._text([]):
            self._tools = None
        self._prompt = self._text([]).rpartition(_QUESTION)[2]

    def _text(self, after: list[Message], before: Sequence[Message] = ()) -> str:
        """The conversation around one question, or nothing if the template refuses it."""
        messages = [*before, {"role": "user", "content": _QUESTION}, *after]
        try:
            return self._render(messages, not after, self._tools)
        except Exception:  # A backend of the user's own may fail in any way on what it has never been given.
            return ""

    def _turn(self, content: str = "", calls: Sequence[dict[str, Any]] = (), reasoning: str = "") -> str:
        """What the template writes for a message of the assistant, where the generation prompt ends."""
        message: Message = {"role": "assistant", "content": content}
        message |= {"reasoning_content": reasoning} if reasoning else {}
        listed = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id_, name, arguments in zip(_IDS, _NAMES, calls, strict=False)
        ]
        messages = [message | {"tool_calls": listed} if calls else message]
        if self._followed:
            messages.append({"role": "tool" if calls else "user", "content": _RESULT})
        text = self._text(restyle(messages, self._style, HERMES))
        text = text.rpartition(_QUESTION)[2].partition(_RESULT)[0]
        shared = len(_common_prefix(text, self._prompt))
        text, unshared = text[shared:], re.findall(MARKER, self._prompt[shared:])
        # The prompt's last marker may stand elsewhere in a finished turn.
        lead = re.split("|".join((_ANSWER, _THOUGHT, *_NAMES)), text)[0]
        return text.partition(unshared[-1])[2] if unshared and unshared[-1] in lead else text

    def opens_reasoning(self, format: ReplyFormat) -> bool:
        return self._prompt.rstrip().endswith(format.reasoning_opener.strip() or "<think>")

    def read_text_markers(self) -> ReplyFormat:
        """The format of Hermes, with the template's markers for reasoning."""
        for as_part, count in product((False, True), (0, 1)):
            calls: list[dict[str, Any]] = [{}] * count
            self._style = Style(writes_reasoning=True, reasoning_as_part=as_part)
            before, found, after = self._turn("" if calls else _ANSWER, calls, _THOUGHT).partition(_THOUGHT)
            closer = re.match(rf"\s*(?:{MARKER})\s*", after)
            if found and closer and "'type'" not in before and '"type"' not in before:
                if not before.strip():
                    # The prompt has written the opener.
                    shared = self._prompt.rpartition(closer[0].strip())[0] or self._prompt
                    before = _last_markers(shared, after.partition(_ANSWER)[0])
                with_call = self._turn("", [{}], _THOUGHT).partition(_THOUGHT)[2]
                both = "" if calls else _common_prefix(after, with_call)
                with suppress(UsageError):
                    return ReplyFormat(
                        reasoning_opener=before, reasoning_closer=max(closer[0], both, key=len)
                    )
        self._style = Style()
        if tag := _REASONING_TAG.search(self._prompt + self._turn(_ANSWER)):
            return ReplyFormat(reasoning_opener=tag[0], reasoning_closer=f"</{tag[1]}>")
        # A template that takes `enable_thinking=False` may show no more than the closer.
        if "</think>" in self._prompt:
            return ReplyFormat(reasoning_opener="<think>", reasoning_closer="</think>")
        return HERMES

    def read_calls(self, base: ReplyFormat) -> ReplyFormat:
        """Tries each way to hand the template a call, until what it writes can be read back."""
        start, writes_calls, writes_each_argument = self._style, False, False
        for self._followed, null, as_json in product((False, True), repeat=3):
            self._style = replace(start, null_content=null, arguments_as_json=as_json)
            sample = self._skeleton([{_KEY: _NUMBER}], base)
            # A template that writes out each argument may also pass JSON text on, but its model does not.
            if "$name" not in sample or (as_json and writes_each_argument):
                continue
            writes_calls = True
            writes_each_argument |= "$key" in sample and not _WHOLE_OBJECT.search(sample)
            with suppress(ConstrainError, ValueError):
                for format in self._candidates(base):
                    if self._reads_back(format):
                        # A template that prints arguments as they come is meant to get JSON.
                        self._style = replace(
                            self._style, arguments_as_json=as_json or format.python_arguments
                        )
                        return _with_channels(format)
        self._style, self._followed = start, False
        raise ChatTemplateError(
            "the chat template writes tool calls in a form that cannot be read"
            if writes_calls
            else "the chat template does not write tool calls"
        )

    def _after_reasoning(self, text: str, base: ReplyFormat) -> str:
        """A turn without the empty reasoning that some templates begin it with."""
        before, closer, after = text.partition(base.reasoning_closer.strip() or "</think>")
        return after if closer and before.strip() in ("", base.reasoning_opener.strip()) else text

    def _skeleton(self, calls: Sequence[dict[str, Any]], base: ReplyFormat, content: str = "") -> str:
        """A turn with placeholders for the samples, up to any end token."""
        text = self._after_reasoning(self._turn(content, calls), base)
        holes = {"$name": _NAMES, "$id": _IDS, "$key": (_KEY, _OTHER_KEY, _STRING_KEY)}
        for hole, words in (holes | {"$value": (_STRING, _HARD_STRING, str(_NUMBER))}).items():
            for word in words:
                text = text.replace(word, hole)
        # Some templates number the calls.
        text = "".join("$id" if atom in ("0", "1", "2") else atom for atom in _ATOM.findall(text))
        last = max((found.end() for found in PLACEHOLDER.finditer(text)), default=0)
        return text[:last] + _cut(text[last:], self._ends)

    def _candidates(self, base: ReplyFormat) -> Iterator[ReplyFormat]:
        one, two = (self._skeleton([{_KEY: _NUMBER}] * count, base) for count in (1, 2))
        if whole := _WHOLE_OBJECT.search(one):
            layout = self._layout(
                _WHOLE_OBJECT.sub("$arguments", one), _WHOLE_OBJECT.sub("$arguments", two), base
            )
            yield replace(layout, python_arguments=whole[1] == "'")
            return
        head = _common_prefix(self._skeleton([{}], base), one.partition("$key")[0])
        pair = self._skeleton([{_KEY: _NUMBER, _OTHER_KEY: _NUMBER}], base)
        first, _, after = one.removeprefix(head).partition("$value")
        between = pair.removeprefix(head + first + "$value").partition(first + "$value")[0]
        closer = _common_prefix(between, after)
        argument, tail = first + "$value" + closer, after.removeprefix(closer)
        layout = self._layout(one.replace(argument, "$arguments"), two.replace(argument, "$arguments"), base)
        layout = replace(layout, argument=argument, argument_separator=between.removeprefix(closer))
        # A string that holds markup may be wrapped in another way than a plain one.
        strings = (self._skeleton([{_STRING_KEY: text}], base) for text in (_HARD_STRING, _STRING))
        patterns = tuple(dict.fromkeys(text.removeprefix(head).removesuffix(tail) for text in strings))
        if all("$value" in pattern for pattern in patterns):
            with suppress(UsageError):
                bare = replace(layout, string_argument=patterns[0] if len(patterns) == 1 else patterns)
                yield bare
                yield replace(bare, quote=patterns[-1].partition("$value")[2].removesuffix(closer))
        yield layout

    def _layout(self, one: str, two: str, base: ReplyFormat) -> ReplyFormat:
        """The format, from the skeletons of a turn with one call and of one with two."""
        content_opener, _, content_tail = self._after_reasoning(self._turn(_ANSWER), base).partition(_ANSWER)
        # What follows both content and calls ends the turn, and is no part of either.
        turn_ends = re.findall(MARKER, content_tail) + content_tail.split()[:1]
        lead, *inner, whole_tail = PLACEHOLDER.split(one)
        core, tail = "".join(inner), _cut(whole_tail, turn_ends).rstrip()
        shared_ends = [end for end in turn_ends if end in whole_tail]
        content_closer = _cut(content_tail, [*shared_ends, *self._ends]).rstrip()
        layout = {"call": lead + core + tail, "call_separator": None, "calls_end": ""}
        between, parallel, last_tail = two.removeprefix(lead + core).partition(core)
        last_tail = _cut(last_tail, turn_ends).rstrip()
        if parallel and last_tail != tail:
            layout["calls_end"] = last_tail.removeprefix(tail)
        elif content_closer and not shared_ends and (last := re.search(f"(?:{MARKER})$", tail)):
            # The turn seems to have an end token of its own, unless the model's end tokens say otherwise.
            tail, layout["calls_end"] = tail[: last.start()], last[0]
            layout["call"] = lead + core + tail
        if parallel:
            opener = _common_suffix(lead, between)
            closer = _common_prefix(tail, between.removesuffix(opener))
            layout |= {
                "calls_opener": lead.removesuffix(opener),
                "call": opener + core + closer,
                "call_separator": between.removesuffix(opener).removeprefix(closer),
                "calls_closer": tail.removeprefix(closer),
            }
        content_opener = content_opener if content_opener.strip() else ""
        call_turn = self._turn("", [{}]).partition(_NAMES[0])[0]
        return replace(
            base,
            **layout,  # type: ignore[arg-type]
            reasoning_closer=_without_overlap(base.reasoning_closer, content_opener),
            content_opener=content_opener,
            content_closer=content_closer,
            before_calls=self._before_calls(lead, content_opener, base),
            skips_reasoning=self.opens_reasoning(base) and base.reasoning_closer.strip() not in call_turn,
        )

    def _before_calls(self, lead: str, content_opener: str, base: ReplyFormat) -> str | None:
        before, found, after = self._skeleton([{}], base, _ANSWER).partition(_ANSWER)
        bridge, has_call, _ = after.partition(lead.strip() or "$name")
        if found and has_call and before.strip() == content_opener.strip():
            bridge = bridge.strip()
            # A lone bracket is too common in text to begin a call there.
            return bridge if len(trigger(bridge + lead)) > 1 else None
        return "" if not content_opener and re.match(rf"<|{MARKER}", lead.lstrip()) else None

    def _reads_back(self, format: ReplyFormat) -> bool:
        grammar, tools = ReplyGrammar(format, _NO_SPECIALS), [Signature(name, _PARAMETERS) for name in _NAMES]
        samples: list[list[dict[str, Any]]] = [[_HARD_ARGUMENTS], [{}]]
        samples += [] if format.call_separator is None else [[{_STRING_KEY: "x"}, {"flag": False}]]
        for calls in samples:
            text = self._after_reasoning(self._turn("", calls), format)
            reply = parse_reply(ReplyParser(grammar, tools, in_reasoning=False), text)
            if [tuple(call.values()) for call in reply["tool_calls"]] != list(
                zip(_NAMES, calls, strict=False)
            ):
                return False
        return True

    def read_style(self, writes_calls: bool) -> Style:
        """How the template wants its messages."""
        call = {"id": _IDS[0], "type": "function", "function": {"name": _NAMES[0], "arguments": {}}}

        def shows_result(style: Style, id_: str) -> bool:
            asked = {"role": "assistant", "content": "", "tool_calls": [call | {"id": id_}]}
            return _RESULT in self._text(
                restyle([asked, {"role": "tool", "content": _RESULT}], style, HERMES)
            )

        def shows_role(role: str) -> bool:
            return _ANSWER in self._text([], [{"role": role, "content": _ANSWER}])

        style = replace(self._style, writes_calls=writes_calls)
        takes_long_ids = shows_result(style, "call_" + "0" * 24)
        takes_short_ids = shows_result(style, _IDS[0])
        return replace(
            style,
            lists_tools=self._tools is not None and _NAMES[0] in self._text([]),
            has_tool_role=takes_long_ids or takes_short_ids,
            short_ids=takes_short_ids and not takes_long_ids,
            has_system_role=shows_role("system"),
            has_developer_role=shows_role("developer"),
        )


def _with_channels(format: ReplyFormat) -> ReplyFormat:
    """In the channel format, templates name the recipient before the channel, and models mostly after it."""
    if not (found := _CHANNEL.fullmatch(format.calls[0])):
        return format
    recipient, channel, kind, rest = found.groups()
    orders, kinds = (recipient + channel, channel + recipient), (" ", " <|constrain|>", "<|constrain|>")
    return replace(format, call=tuple(order + lead + kind + rest for order in orders for lead in kinds))


def _last_markers(prompt: str, closer: str) -> str:
    """The shortest end of a prompt that begins with a marker and is not also a part of `closer`."""
    ends = [prompt[found.start() :] for found in re.finditer(MARKER, prompt)]
    return next((end for end in reversed(ends) if end.strip() not in closer), "")


def _without_overlap(closer: str, opener: str) -> str:
    """`closer` without the start of `opener`, which it takes in if content and calls begin alike."""
    atoms = _ATOM.findall(closer)
    heads = ("".join(atoms[:count]) for count in range(1, len(atoms)))
    return next((head for head in heads if head.strip() and opener.startswith(closer[len(head) :])), closer)


def _cut(text: str, markers: Sequence[str]) -> str:
    return text[: min((at for marker in markers if (at := text.find(marker)) >= 0), default=None)]


def _common_prefix(first: str, second: str) -> str:
    return "".join(_shared(_ATOM.findall(first), _ATOM.findall(second)))


def _common_suffix(first: str, second: str) -> str:
    return "".join(_shared(_ATOM.findall(first)[::-1], _ATOM.findall(second)[::-1])[::-1])


def _shared(first: list[str], second: list[str]) -> list[str]:
    return first[: common_length(first, second)]
