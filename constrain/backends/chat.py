"""Chat templates, rendered by transformers, for backends that have no transformers tokenizer."""

from collections.abc import Mapping, Sequence
from typing import Any

from constrain.errors import ChatTemplateError

NO_TEMPLATE = "this tokenizer has no chat template: pass chat_template=..., or write the prompt without roles"

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def render_template(
    template: str | None,
    messages: Sequence[Mapping[str, Any]],
    generation_prompt: bool,
    /,
    **variables: Any,
) -> str:
    """The conversation in a Jinja template. `variables` are such as `tools` and `bos_token`."""
    if template is None:
        raise ChatTemplateError(NO_TEMPLATE)
    # This part of transformers loads no torch.
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        rendered, _ = render_jinja_template(
            [[dict(message) for message in messages]],
            chat_template=template,
            add_generation_prompt=generation_prompt,
            **variables,
        )
    except Exception as error:  # A template is a program, and can fail in any way.
        raise refusal(error) from error
    return str(rendered[0])


def refusal(error: Exception) -> ChatTemplateError:
    return ChatTemplateError(f"the chat template refuses this conversation: {str(error)[:200]}")
