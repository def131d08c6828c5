"""A feed's keys and values as numpy arrays, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from constrain.backends.base import Feed
from constrain.backends.transformers.slots import Block, Layout
from constrain.errors import StateError

_VERSION = 1


def _label(feed: Feed, exact: bool) -> NDArray[np.uint8]:
    return np.array([_VERSION, exact, *feed.key], np.uint8)


def to_arrays(
    feed: Feed, exact: bool, layout: Layout, block: Block, moved: torch.Tensor
) -> dict[str, NDArray[Any]]:
    """One array of bytes a layer and side, since numpy has no bfloat16 and devices may be shared out anew."""
    arrays = {"label": _label(feed, exact), "moved": moved.numpy()}
    for name, (kind, member) in layout.named_places():
        arrays[name] = block[kind][member].cpu().view(torch.uint8).numpy()
    return arrays


def from_arrays(
    feed: Feed, exact: bool, layout: Layout, arrays: Mapping[str, NDArray[Any]]
) -> tuple[Block, torch.Tensor]:
    if not np.array_equal(arrays.get("label", ()), _label(feed, exact)):
        raise StateError("the saved cache belongs to other tokens, to another mode or to another version")
    block = [
        torch.empty(members, kind.heads, len(feed), kind.features, dtype=kind.dtype)
        for kind, members in layout.members.items()
    ]
    moved = torch.empty(len(feed), dtype=torch.long)
    targets = {name: block[kind][member].view(torch.uint8) for name, (kind, member) in layout.named_places()}
    for name, target in (targets | {"moved": moved}).items():
        array, destination = arrays.get(name), target.numpy()
        if array is None or (array.shape, array.dtype) != (destination.shape, destination.dtype):
            raise StateError(f"the saved cache does not fit this model: see its {name!r}")
        destination[...] = array
    return [part.to(kind.device) for part, kind in zip(block, layout.members, strict=True)], moved
