"""The models. Making one gives an `lm` with no text."""

import inspect
import os
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Literal

from constrain._arguments import check_choice, check_switch
from constrain.backends.base import Backend
from constrain.decoding import Context, Sampling, Settings
from constrain.dsl.lm.model import Model
from constrain.errors import UsageError

__all__ = ["LlamaCpp", "LlamaCppChat", "Mock", "Model", "Transformers", "TransformersChat", "from_backend"]

_WITHOUT_EFFECT = ("caching", "compute_log_probs", "enable_monitoring")
_GUIDANCE_NAMES = {"enable_backtrack": "heal", "enable_ff_tokens": "jump_forward"}
_SETTINGS = ("heal", "jump_forward", "draft", "on_overflow", "keep_head")


class Transformers(Model):
    """A transformers model, by name or already loaded. It uses the GPU if there is one.

    Args:
        precision: `fp32`, `fp16`, `bf16`, `int8`, `nf4` or `fp4`.
        exact: Make the logits depend on the token ids alone, not on chunking or batch mates.
        options: Those of `from_backend`; `chat_template`, `cache_bytes`, `context_size` and `int8_threshold`;
            and any other goes to `from_pretrained`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        precision: Literal["fp32", "fp16", "bf16", "int8", "nf4", "fp4"] | None = None,
        exact: bool = False,
        **options: Any,
    ) -> None:
        def load(**rest: Any) -> Backend:
            from constrain.backends.transformers import TransformersBackend

            return TransformersBackend(model, tokenizer, precision=precision, exact=exact, **rest)

        _start(self, load, options)


class LlamaCpp(Model):
    """A GGUF file, run by llama-cpp-python.

    Args:
        options: Those of `from_backend`; `n_ctx`, `n_gpu_layers` and `chat_template`; and any other goes to
            `llama_cpp.Llama`.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        from constrain.backends.llamacpp import LlamaCppBackend

        if options.pop("exact", False):
            raise UsageError(
                "exact=True needs a transformers model: llama.cpp's kernels cannot be made exact"
            )
        _start(self, lambda **rest: LlamaCppBackend(model, **rest), options)


class Mock(Model):
    """A scripted model for tests: random logits, seeded by the text, pushed toward `byte_patterns`.

    Args:
        byte_patterns: Texts, each starting with `<s>`, that the model follows while the text is their prefix.
        options: Those of `from_backend`, and of `constrain.backends.mock.MockBackend`, such as `tokens` for a
            toy vocabulary and `script` for chosen probabilities.
    """

    def __init__(
        self,
        byte_patterns: str | bytes | Sequence[str | bytes] | None = None,
        sampling_params: Mapping[str, Any] | None = None,
        echo: bool = False,
        force: bool = False,
        **options: Any,
    ) -> None:
        from constrain.backends.mock import MockBackend

        def load(**rest: Any) -> Backend:
            _refuse_unknown(rest, inspect.signature(MockBackend).parameters)
            return MockBackend(byte_patterns, force, **rest)

        _start(self, load, options | {"sampling_params": sampling_params, "echo": echo})


TransformersChat = Transformers
LlamaCppChat = LlamaCpp


def from_backend(backend: Backend, **options: Any) -> Model:
    """An `lm` on a backend, such as another `lm`'s `engine`. Every model takes these options.

    Args:
        echo: Stream what is added to the terminal.
        sampling_params: As for `with_sampling_params`.
        heal: Let the first token of a grammar begin inside the prompt's last one.
        jump_forward: Feed forced text several tokens to a pass.
        draft: Where the output repeats earlier text, feed the rest of that text ahead and verify it. By
            default only for an exact model, whose output cannot change.
        on_overflow: Past the context's size: `error`; `recompute` the first `keep_head` tokens and the
            latest; or `shift` them in the cache.
        passes: Where a prompt is cut into forward passes: `auto`, `whole`, `appends` or `blocks`.
    """

    if not hasattr(backend, "vocabulary"):
        raise UsageError(f"from_backend takes a backend, such as lm.engine, not {type(backend).__name__}")

    def load(**rest: Any) -> Backend:
        _refuse_unknown(rest, ())
        return backend

    lm = object.__new__(Model)
    _start(lm, load, options)
    return lm


def _start(lm: Model, load: Callable[..., Backend], options: dict[str, Any]) -> None:
    """Check our options, and only then load the model with the others."""
    for name in _WITHOUT_EFFECT:
        options.pop(name, None)
    for theirs, ours in _GUIDANCE_NAMES.items():
        if theirs in options:
            if ours in options:
                raise UsageError(f"{theirs} is another name for {ours}: give only one")
            options[ours] = options.pop(theirs)
    if options.pop("interpreter_cls", None) is not None:
        raise UsageError("interpreter_cls is not supported: only text models are")
    sampling = Sampling().updated({"temperature": options.pop("temperature", None)})
    if (parameters := options.pop("sampling_params", None)) is not None:
        sampling = sampling.updated(parameters)
    settings = Settings(
        sampling=sampling, **{name: options.pop(name) for name in _SETTINGS if name in options}
    )
    passes, echo = options.pop("passes", "auto"), options.pop("echo", False)
    check_switch("echo", echo)
    check_choice("passes", passes, ("auto", "whole", "appends", "blocks"))
    Model.__init__(lm, Context(load(**options), passes), settings, echo=echo)


def _refuse_unknown(options: Mapping[str, Any], known: Container[str]) -> None:
    if unknown := [name for name in options if name not in known]:
        raise UsageError(f"this model has no option {unknown[0]!r}")
