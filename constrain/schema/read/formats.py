"""The standard formats, as ECMAScript patterns over whole strings.

Where a format is not regular, or validators disagree about it, one pattern takes the texts that all of them
take, and a generous one those that any might. The second is what `not` and `oneOf` must keep clear of.
"""

from functools import cache

from constrain.grammar.nodes import ANY_CHAR, Difference, Length, Node
from constrain.grammar.regex import read_ecmascript

_HEX = "[0-9a-fA-F]"

_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
LOCAL_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?"
UTC_OFFSET = f"([zZ]|[+-]{_MINUTE})"
_TIME = f"{LOCAL_TIME}{UTC_OFFSET}"
LOCAL_DATE_TIME = f"{_DATE}[tT]{LOCAL_TIME}"
_HOURS = "T(#H(#M(#S)?)?|#M(#S)?|#S)"
_DURATION = f"P((#Y(#M(#D)?)?|#M(#D)?|#D)({_HOURS})?|{_HOURS}|#W)".replace("#", "[0-9]+")

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_LONGEST_HOSTNAME = 253
_ESCAPE = f"%{_HEX}{{2}}"
_INTERNATIONAL = "\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef" + "".join(
    f"{chr(plane << 16)}-{chr(plane << 16 | 0xFFFD)}" for plane in range(1, 14)
)
_POINTER = "(/([^/~]|~[01])*)*"


def _ipv6() -> str:
    """Eight groups, of which an IPv4 address may be the last two, and `::` may stand for one or more."""
    group = f"{_HEX}{{1,4}}"

    def groups(most: int) -> str:
        return f"(({group}:){{0,{most - 1}}}{group})?" if most else ""

    last_two = f"({group}:{group}|{_IPV4})"
    shortened = [f"{groups(5 - after)}::({group}:){{{after}}}" for after in range(6)]
    return f"((({group}:){{6}}|{'|'.join(shortened)}){last_two}|{groups(6)}::{group}|{groups(7)}::)"


def _uri(more: str, relative: bool) -> str:
    """RFC 3986, with `more` characters for RFC 3987."""

    def one_of(extra: str) -> str:
        return f"([a-zA-Z0-9._~!$&'()*+,;={more}{extra}-]|{_ESCAPE})"

    host = rf"(\[({_ipv6()}|v{_HEX}+\.[a-zA-Z0-9._~!$&'()*+,;=:-]+)\]|{one_of('')}*)"
    path = f"(/{one_of(':@/')}*)?"
    rooted = f"//({one_of(':')}*@)?{host}(:[0-9]*)?{path}|/({one_of(':@')}{one_of(':@/')}*)?"
    start = f"[a-zA-Z][a-zA-Z0-9+.-]*:({rooted}|{one_of(':@')}{one_of(':@/')}*)?"
    if relative:
        start = f"({start}|{rooted}|{one_of('@')}+{path})?"
    return rf"{start}(\?{one_of(':@/?')}*)?(#{one_of(':@/?')}*)?"


def _email(more: str) -> str:
    atom = f"[a-zA-Z0-9!#$%&'*+/=?^_`{{|}}~{more}-]+"
    quoted = r'"([ !#-\[\]-~]|\\[ -~])*"'
    label = f"[a-zA-Z0-9{more}]([a-zA-Z0-9{more}-]*[a-zA-Z0-9{more}])?"
    return rf"({atom}(\.{atom})*|{quoted})@({label}(\.{label})*|\[({_IPV4}|IPv6:{_ipv6()})\])"


def _uri_template() -> str:
    letter = f"([a-zA-Z0-9_]|{_ESCAPE})"
    variable = rf"{letter}(\.?{letter})*(:[1-9][0-9]{{0,3}}|\*)?"
    return rf"([!#$&(-;=?-\[\]_a-z~{_INTERNATIONAL}]|{_ESCAPE}|\{{[+#./;?&]?{variable}(,{variable})*\}})*"


def _regex() -> str:
    """The syntax that dialects share, with groups three deep, and ranges only within digits or one case."""
    escape = r"\\[dDsSwWfnrtv!-/:-@\[-`{-~]"
    ranges = "|".join(
        f"{chr(code)}-[{chr(code)}-{last}]"
        for first, last in ("09", "AZ", "az")
        for code in range(ord(first), ord(last))
    )
    member = rf"([^\[\]\\^-]|{escape}|{ranges})"
    atom = rf"[^$()*+?\[\\^{{|]|{escape}|\[\^?-?{member}+-?\]"
    counts = "|".join(f"{digit},[{digit}-9]" for digit in range(10))
    quantifier = rf"(([*+?]|\{{([0-9]{{1,4}},?|{counts}|[0-9],[1-9][0-9]{{1,3}})\}})\??)?"
    pattern = rf"([$^|]|\\[bB]|({atom}){quantifier})*"
    for _ in range(3):
        pattern = rf"([$^|]|\\[bB]|({atom}|\((\?[:=!])?{pattern}\)){quantifier})*"
    return pattern


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


@cache
def _patterns() -> dict[str, str]:
    return {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[tT]{_TIME}",
        "duration": _DURATION,
        "email": _email(""),
        "idn-email": _email(_INTERNATIONAL),
        "hostname": _HOSTNAME,
        "idn-hostname": _HOSTNAME,
        "ipv4": _IPV4,
        "ipv6": _ipv6(),
        "uri": _uri("", relative=False),
        "uri-reference": _uri("", relative=True),
        "iri": _uri(_INTERNATIONAL, relative=False),
        "iri-reference": _uri(_INTERNATIONAL, relative=True),
        "uri-template": _uri_template(),
        "json-pointer": _POINTER,
        "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
        "regex": _regex(),
        "uuid": _uuid(),
        # pydantic's own names
        "ipvanyaddress": f"{_IPV4}|{_ipv6()}",
        **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    }


@cache
def _generous_patterns() -> dict[str, str]:
    date = f"({_DATE}|0000-({_DAY}|02-29))"
    time = rf"{_MINUTE}:([0-5][0-9]|60)(\.[0-9]+)?([zZ]|[+-][0-9]{{2}}(:?[0-9]{{2}})?)"
    letter = r"[a-zA-Z0-9\u0080-\u{10ffff}]"
    label = f"{letter}+(-+{letter}+)*"
    scheme, in_uri = "[a-zA-Z][a-zA-Z0-9+.-]*:", r"!#-;=?-\[\]_a-z~"
    in_iri = in_uri + r"\u00a0-\u{10ffff}"
    return {
        "date": date,
        "time": time,
        "date-time": f"{date}[tT ]{time}",
        "duration": "[+-]?[pP][0-9YMWDTHSymwdths.,:+-]+",
        **dict.fromkeys(["email", "idn-email"], "[^@]*@[^]*"),
        **dict.fromkeys(["hostname", "idn-hostname"], rf"{label}(\.{label})*\.?"),
        "uri": f"{scheme}[{in_uri}]*",
        "uri-reference": f"[{in_uri}]*",
        "iri": f"{scheme}[{in_iri}]*",
        "iri-reference": f"[{in_iri}]*",
        "uri-template": r"([^{]|\{[^}]*\})*",
        "relative-json-pointer": f"[0-9]+([+-][0-9]+)?(#|{_POINTER})",
        "regex": "([^*+?)][^]*)?",
        "uuid": f"(urn:uuid:)?{_uuid()}",
    }


def format_patterns(name: str) -> list[Node]:
    """The texts that surely have a format and then, if they are more, those that may have it.

    An unknown format has neither, and is only an annotation.
    """
    sure, generous = _patterns().get(name), _generous_patterns().get(name)
    # Validators that are written in Python take a final line break.
    return [_tree(pattern) for pattern in (sure, generous and rf"({generous})\n?") if pattern]


@cache
def _tree(pattern: str) -> Node:
    node = read_ecmascript(f"^({pattern})$")
    if pattern != _HOSTNAME:
        return node
    # Whether a Punycode label is valid is not a regular question.
    punycode = read_ecmascript(r"^(.*\.)?[xX][nN]--")
    return Difference(Length(node, 1, _LONGEST_HOSTNAME, ANY_CHAR), punycode)
