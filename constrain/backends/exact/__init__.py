"""Exact mode: a model's logits depend on the token ids alone. Importing this does not import torch."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch.nn import Module

__all__ = ["exact", "is_exact"]

Model = TypeVar("Model", bound="Module")


def exact(model: Model, *, all_threads: bool = True) -> AbstractContextManager[Model]:
    """A context in which a transformers model gives the same bits however ids are chunked, batched or padded.

    The first entry tests the model, and raises `ExactnessError` if it cannot be made exact. The returned
    object can be entered again at almost no cost, nested, and from several threads. With
    `all_threads=False`, only the threads that entered it see the change. No gradients are recorded.
    """
    from constrain.backends.exact.context import ExactContext

    return ExactContext(model, all_threads)


def is_exact(model: "Module") -> bool:
    """Whether a forward pass that this thread started now would be exact."""
    from constrain.backends.exact.patches import is_requested

    return is_requested(model)
