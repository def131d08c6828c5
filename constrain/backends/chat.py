"""Chat templates, rendered as transformers renders them, for backends that have no transformers tokenizer."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

from constrain.errors import ChatTemplateError

if TYPE_CHECKING:
    from jinja2 import Template

NO_TEMPLATE = "this tokenizer has no chat template: pass chat_template=..., or write the prompt without roles"

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def render_template(
    template: str | None, messages: Sequence[Mapping[str, str]], generation_prompt: bool, **variables: str
) -> str:
    """The conversation in a Jinja template. `variables` are such as `bos_token`."""
    if template is None:
        raise ChatTemplateError(NO_TEMPLATE)
    try:
        return _compile(template).render(
            messages=[dict(message) for message in messages],
            add_generation_prompt=generation_prompt,
            tools=None,
            documents=None,
            **variables,
        )
    except Exception as error:  # A template is a program, and can fail in any way.
        raise refusal(error) from error


def refusal(error: Exception) -> ChatTemplateError:
    return ChatTemplateError(f"the chat template refuses this conversation: {str(error)[:200]}")


@lru_cache(maxsize=16)
def _compile(template: str) -> "Template":
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise, strftime_now=lambda spec: datetime.now().strftime(spec)
    )
    return environment.from_string(template)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
