"""Logits that stay on the model's device. A choice sends the mask over and brings three numbers back."""

import math
from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from constrain.backends.base import Logits
from constrain.backends.common import ArrayLogits, check_finite


class DeviceLogits:
    def __init__(self, values: torch.Tensor) -> None:
        self._values = values

    @cached_property
    def _log_total(self) -> torch.Tensor:
        return self._values.logsumexp(0)

    def best(self, mask: NDArray[np.int32] | None = None) -> tuple[int, float] | None:
        values = self._values
        if mask is not None:
            words = torch.tensor(mask, device=values.device)
            hidden = (words[:, None] & _bits(values.device)) == 0
            values = values.masked_fill(hidden.view(-1)[: len(values)], -math.inf)
        top, token = values.max(0)
        # A float holds every id below 2**24 exactly, so one transfer carries all three.
        value, id_, log_total = torch.stack([top, token.float(), self._log_total]).tolist()
        check_finite(log_total)
        return None if value == -math.inf else (int(id_), value - log_total)

    def log_probs(self, tokens: Sequence[int]) -> NDArray[np.float64]:
        index = torch.tensor(list(tokens), dtype=torch.long, device=self._values.device)
        values = np.array(torch.cat([self._values[index], self._log_total[None]]).tolist(), np.float64)
        check_finite(values[-1])
        return values[:-1] - float(values[-1])

    @cached_property
    def _array(self) -> NDArray[np.float32]:
        array: NDArray[np.float32] = self._values.cpu().numpy()
        array.flags.writeable = False
        return array

    def numpy(self) -> NDArray[np.float32]:
        return self._array


@cache
def _bits(device: torch.device) -> torch.Tensor:
    return torch.tensor((1 << np.arange(32)).astype(np.int32), device=device)


def split_logits(rows: torch.Tensor) -> list[Logits]:
    """The `Logits` of each row. On the CPU numpy does the same work in less time."""
    if rows.device.type == "cpu":
        return [ArrayLogits(row) for row in rows.float().numpy()]
    return [DeviceLogits(row) for row in rows.float()]
