"""Serves a mock that reasons and calls tools: `python -m tests.server.scripted`.

The model writes back the user's last message, with `<` and `>` for `«` and `»`, and then ends its
turn. It never ends after `forever`, and its pass fails after `crash`.
"""

import time

from constrain import models
from constrain.server.app import serve
from constrain.server.command import listen
from constrain.server.options import ServerOptions

KEY = "sesame"
_OPENING = b"<|im_start|>assistant\n"
TEMPLATE = (
    "{% if tools %}<|im_start|>system{{ '\\n' }}{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% if leveled and reasoning_effort %}Effort: {{ reasoning_effort }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}"
    "{% for c in m.tool_calls %}<tool_call>"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{{ '<think>' if opened }}"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)


def mock():
    options = {
        "chat_template": TEMPLATE,
        "special_tokens": ["<|im_start|>", "<think>", "</think>", "<tool_call>", "</tool_call>"],
        "eos": "<|im_end|>",
        "context_size": 100_000,
        "exact": True,
    }
    tokenizer = models.Mock(**options).engine.tokenizer

    def script(context):
        before, _, written = context.data.rpartition(_OPENING)
        asked = before.removesuffix(b"<|im_end|>").rpartition(b"<|im_start|>")[2].partition(b"\n")[2]
        if asked == b"crash" and len(written) > 1:
            raise RuntimeError("a secret of the server")
        if asked == b"forever":
            time.sleep(0.005)
            return {"a": 0.99}
        reply = asked.replace("«".encode(), b"<").replace("»".encode(), b">")
        written = written.removeprefix(b"<think></think>")
        rest = reply.removeprefix(written) if reply.startswith(written) else b""
        return {tokenizer.continuations(rest or b"<|im_end|>", 0)[0]: 0.99}

    return models.Mock(script=script, **options)


if __name__ == "__main__":
    limits = {"batch_size": 3, "max_queue": 1, "max_body": 500_000, "compile_seconds": 3}
    serve(mock().engine, listen("127.0.0.1", 0), ServerOptions(name="m", api_key=KEY, **limits))
