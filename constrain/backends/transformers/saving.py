"""A feed's keys and values as numpy arrays, and back."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from constrain.backends.base import Feed
from constrain.errors import StateError

_VERSION = 1

Sides = Iterable[Iterable[torch.Tensor]]
"""The keys of each layer, then the values of each layer. Each is [head, token, feature]."""


def _label(feed: Feed, exact: bool) -> NDArray[np.uint8]:
    return np.array([_VERSION, exact, *feed.key], np.uint8)


def _named(sides: Sides) -> Iterator[tuple[str, torch.Tensor]]:
    for side, layers in zip(("keys", "values"), sides, strict=True):
        for layer, tensor in enumerate(layers):
            yield f"{side}.{layer}", tensor


def to_arrays(feed: Feed, exact: bool, sides: Sides, moved: torch.Tensor) -> dict[str, NDArray[Any]]:
    """One array of bytes a layer and side, since numpy has no bfloat16 and devices may be shared out anew."""
    arrays = {name: tensor.cpu().contiguous().view(torch.uint8).numpy() for name, tensor in _named(sides)}
    return {"label": _label(feed, exact), "moved": moved.numpy(), **arrays}


def from_arrays(feed: Feed, exact: bool, arrays: Mapping[str, NDArray[Any]], sides: Sides) -> torch.Tensor:
    """Fills `sides`, and returns how far each position has been moved by shifts."""
    if not np.array_equal(arrays.get("label", ()), _label(feed, exact)):
        raise StateError("the saved cache belongs to other tokens, to another mode or to another version")
    moved = torch.empty(len(feed), dtype=torch.long)
    targets = {name: tensor.view(torch.uint8) for name, tensor in _named(sides)}
    for name, target in (targets | {"moved": moved}).items():
        array, destination = arrays.get(name), target.numpy()
        if array is None or (array.shape, array.dtype) != (destination.shape, destination.dtype):
            raise StateError(f"the saved cache does not fit this model: see its {name!r}")
        destination[...] = array
    return moved
