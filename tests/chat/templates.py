"""Small chat templates, one for each way of writing calls, and models that follow a script."""

import json
import re

from transformers.utils.chat_template_utils import render_jinja_template

from constrain import models

ASKED = [{"role": "user", "content": "Hi"}]
OPENING = "<|im_start|>assistant\n"

_JSON = "{{ f.arguments | tojson }}"
_HERMES = '<tool_call>\n{"name": "{{ f.name }}", "arguments": ' + _JSON + "}\n</tool_call>"
_TEXT_OR_JSON = "{{ v if v is string else v | tojson }}"
_THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_QUOTED = (
    "{% macro put(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v.items() %}{{ k }}:{{ put(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ put(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def each_argument(body, separator=""):
    between = "{% if not loop.last %}" + separator + "{% endif %}"
    return "{% for k, v in f.arguments.items() %}" + body + between + "{% endfor %}"


def template(call, opener="", separator="", closer="", *, text="{{ m.content or '' }}", prompt="", top=""):
    """ChatML that lists its tools. In `call`, `c` is the call and `f` its function."""
    source = (
        top + "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        + text
        + "{% else %}"
        "{{ m.content }}{% endif %}{% if m.tool_calls %}" + opener + "{% for c in m.tool_calls %}"
        "{% set f = c.function %}" + call + "{% if not loop.last %}" + separator + "{% endif %}{% endfor %}"
    )
    source += closer + "{% endif %}<|im_end|>\n{% endfor %}"
    source += "{% if add_generation_prompt %}" + OPENING + prompt + "{% endif %}"
    # Jinja would drop a line break after a tag.
    return source.replace("%}\n", "%}{{ '\\n' }}")


FAMILIES = {
    "json between markers": template(_HERMES, separator="\n", text=_THINK + "{{ m.content }}"),
    "reasoning opened by the prompt": template(
        _HERMES,
        separator="\n",
        text="<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ m.content }}",
        prompt="<think>\n",
    ),
    "a json array with ids": template(
        '{"arguments": ' + _JSON + ', "name": "{{ f.name }}", "id": "{{ c.id }}"}', "[CALLS][", ", ", "]"
    ),
    "indented json": template("{{ f | tojson(indent=2) }}", "Action:\n```json\n[\n", ",\n", "\n]```"),
    "one bare json object": template(
        "{% if m.tool_calls[1:] %}{{ raise_exception('one call') }}{% endif %}{{ f | tojson }}",
        text="{{ '' if m.tool_calls else m.content }}",
    ),
    "a name with json": template(
        "<|call|>fn.{{ f.name }}:{{ loop.index0 }}<|args|>" + _JSON + "<|/call|>",
        "<|calls|>",
        "",
        "<|/calls|>",
    ),
    "arguments as a string": template("{{ '<function=' + f.name + '>' + f.arguments + '</function>' }}"),
    "arguments as they come": template("<|call|>{{ f.name }}<|args|>{{ f.arguments }}<|/call|>"),
    "a tag for each argument": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + each_argument("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
        + "</function>\n</tool_call>",
        separator="\n",
    ),
    "keys as tags": template(
        '<invoke name="{{ f.name }}">'
        + each_argument("<{{ k }}>" + _TEXT_OR_JSON + "</{{ k }}>")
        + "</invoke>",
        "<calls>\n",
        "\n",
        "\n</calls>",
    ),
    "a special token inside each tag": template(
        '<¦M¦invoke name="{{ f.name }}">'
        + each_argument("<¦M¦arg={{ k }}>{{ v }}</¦M¦arg>")
        + "</¦M¦invoke>",
        "\n<¦M¦calls>",
        "",
        "</¦M¦calls>",
    ),
    "tags with character data": template(
        '<function name="{{ f.name }}">'
        + each_argument(
            "<param name=\"{{ k }}\">{% if v is string and '<' in v %}<![CDATA[{{ v }}]]>{% else %}{{ v }}"
            "{% endif %}</param>"
        )
        + "</function>"
    ),
    "python": template(
        "{{ f.name }}(" + each_argument("{{ k }}={{ v | pprint if v is string else v }}", ", ") + ")",
        "<|calls|>[",
        ", ",
        "]<|/calls|>",
    ),
    "python without escapes": template(
        "{{ f.name }}("
        + each_argument('{{ k }}={% if v is string %}"{{ v }}"{% else %}{{ v }}{% endif %}', ", ")
        + ")",
        "[",
        ", ",
        "]",
    ),
    "a quote token": template("<|call|>call:{{ f.name }}{{ put(f.arguments) }}<|/call|>", top=_QUOTED),
    "channels": template(
        "{% if loop.first %} to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
        + _JSON
        + "{% endif %}",
        text="{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant"
        "{% endif %}{% if not m.tool_calls %}<|channel|>final<|message|>{{ m.content }}{% endif %}",
    ),
}


def markers(source):
    """The tokens that a model with this template would have as special."""
    return sorted(set(re.findall(r"<\|[\w/]+\|>|</?(?:think|tool_call|calls)>|\[CALLS\]|¦M¦", source)))


def model(source, replies=None, special=True, **options):
    """A mock with this template. It writes one of `replies` in each turn of the assistant, and ends it."""
    tokens = markers(source) if special else ["<|im_start|>"]
    options |= {"chat_template": source, "special_tokens": tokens, "eos": "<|im_end|>"}
    if replies is None:
        return models.Mock(**options)
    tokenizer = models.Mock(**options).engine.tokenizer

    def script(context):
        _, *turns = context.text.split(OPENING)
        reply = replies[len(turns) - 1] if 0 < len(turns) <= len(replies) else ""
        written, data = context.data.rpartition(OPENING.encode())[2], reply.encode()
        rest = data.removeprefix(written) if data.startswith(written) else b""
        return {tokenizer.continuations(rest or b"<|im_end|>", 0)[0]: 0.99}

    return models.Mock(script=script, **options)


def rendered(source, messages, tools=None, generation_prompt=False):
    """What transformers makes of the messages."""
    options = {"chat_template": source, "add_generation_prompt": generation_prompt}
    return render_jinja_template([messages], tools=tools, **options)[0][0]


def reply(calls=(), content="", reasoning="", as_text=False):
    """A message of the assistant, with calls given as (name, arguments)."""
    listed = [
        {
            "id": f"c00001{index:03}",
            "type": "function",
            "function": {
                "name": name,
                "arguments": json.dumps(arguments, ensure_ascii=False) if as_text else arguments,
            },
        }
        for index, (name, arguments) in enumerate(calls)
    ]
    extras = {"tool_calls": listed, "reasoning_content": reasoning, "thinking": reasoning}
    return {"role": "assistant", "content": content} | {key: value for key, value in extras.items() if value}


def turn(family, *arguments, **keywords):
    """The whole of such a message as the family's template writes it, without its end token."""
    message = reply(*arguments, **keywords, as_text=family == "arguments as a string")
    return rendered(FAMILIES[family], [*ASKED, message]).rpartition(OPENING)[2].removesuffix("<|im_end|>\n")


def after_prompt(lm, text):
    """The part of a turn that the generation prompt has not written."""
    return text.removeprefix(str(lm).rpartition(OPENING)[2])
