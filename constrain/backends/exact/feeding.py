"""Ways to feed the same token ids to a transformers model, for comparing the logits that come back."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_CACHE_NAMES = ("cache", "past_key_values")


def same_bits(left: Tensor, right: Tensor) -> bool:
    """Whether two tensors hold the same numbers, counting NaN as equal to itself."""
    return left.shape == right.shape and bool(((left == right) | (left.isnan() & right.isnan())).all())


def input_device(model: Any) -> torch.device:
    """Weights that accelerate has put on the disk have no device until they are used."""
    device: torch.device = model.device
    return torch.device("cpu") if device.type == "meta" else device


class CachedRun:
    """Forward passes that share one cache."""

    def __init__(self, model: Any, **options: Any) -> None:
        self._model = model
        self._options = options

    @torch.no_grad()
    def feed(self, ids: Sequence[int]) -> Tensor:
        """The logits at each of `ids`, which follow those fed before."""
        tokens = torch.tensor([ids], device=input_device(self._model))
        output = self._model(input_ids=tokens, use_cache=True, **self._options)
        # The cache's name differs between releases of transformers.
        self._options |= {name: value for name, value in output.items() if name in _CACHE_NAMES}
        logits: Tensor = output[0][0]
        return logits


def feed_chunks(model: Any, ids: Sequence[int], cuts: Sequence[int]) -> Tensor:
    """The logits at every position, from passes that end at `cuts`."""
    run = CachedRun(model)
    return torch.cat([run.feed(ids[start:stop]) for start, stop in itertools.pairwise((0, *cuts))])


@torch.no_grad()
def feed_batch(model: Any, rows: Sequence[Sequence[int]], *, pad_left: bool) -> list[Tensor]:
    """The logits at every position of each row, from one padded pass."""
    width = max(map(len, rows))
    places = [slice(width - len(row), width) if pad_left else slice(len(row)) for row in rows]
    tokens, mask = torch.zeros(2, len(rows), width, dtype=torch.long, device=input_device(model))
    for index, (row, place) in enumerate(zip(rows, places, strict=True)):
        tokens[index, place], mask[index, place] = torch.tensor(row), 1
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = model(input_ids=tokens, attention_mask=mask, position_ids=positions, use_cache=False)[0]
    return [logits[index, place] for index, place in enumerate(places)]
