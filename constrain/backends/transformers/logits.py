"""Logits that stay on the model's device, where their pass may still be running.

A step sends the masks of all its rows over in one transfer, and waits once, for four numbers a row.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from constrain.backends import device
from constrain.backends.base import Logits, PickRequest
from constrain.backends.common import ArrayLogits, check_finite

_HOST = "cpu"


class DeviceLogits:
    def __init__(self, values: torch.Tensor) -> None:
        self._values = values

    @cached_property
    def _log_total(self) -> torch.Tensor:
        # Row by row, since a GPU sums in an order that depends on the number of rows.
        return self._values.logsumexp(0, keepdim=True)

    @staticmethod
    def bring_to_host(looks: Sequence[PickRequest["DeviceLogits"]]) -> list[Logits]:
        greedy = [look for look in looks if look.mask is not None]
        parts = [DeviceLogits._choose(greedy).flatten()] if greedy else []
        for look in looks:
            if look.mask is None:
                parts += look.logits._values, look.logits._log_total
        numbers, count = device.download(torch.cat(parts)), 4 * len(greedy)
        choices = iter(numbers[:count].reshape(-1, 4).tolist())
        rows = iter(numbers[count:].reshape(-1, len(looks[0].logits._values) + 1))
        return [_whole(next(rows)) if look.mask is None else _Chosen(look, next(choices)) for look in looks]

    @staticmethod
    def _choose(looks: Sequence[PickRequest["DeviceLogits"]]) -> torch.Tensor:
        """For each row: the top allowed id, its logit, the logit of the look's token, and the log total."""
        values = torch.stack([look.logits._values for look in looks])
        packed = np.empty((len(looks), -(-values.shape[1] // 32) + 1), np.int32)
        for row, look in zip(packed, looks, strict=True):
            assert look.mask is not None
            row[0], row[1:] = look.token, look.mask
        words = device.upload(packed, values.device)
        tops, tokens = device.masked(values, words[:, 1:]).max(1)
        asked = values.gather(1, words[:, :1].long())[:, 0]
        # A float holds every id below 2**24 exactly.
        return torch.stack(
            [tokens.float(), tops, asked, torch.cat([look.logits._log_total for look in looks])], 1
        )

    def best(self, mask: NDArray[np.int32] | None = None) -> tuple[int, float] | None:
        if mask is None:
            mask = np.full(-(-len(self._values) // 32), -1, np.int32)
        return self.bring_to_host([PickRequest(self, mask)])[0].best(mask)

    def log_probs(self, tokens: Sequence[int]) -> NDArray[np.float64]:
        chosen = self._values[device.upload_indices(tokens, self._values.device)]
        values = device.download(torch.cat([chosen, self._log_total])).astype(np.float64)
        check_finite(values[-1])
        return values[:-1] - float(values[-1])

    @cached_property
    def _array(self) -> NDArray[np.float32]:
        array = device.download(self._values)
        array.flags.writeable = False
        return array

    def numpy(self) -> NDArray[np.float32]:
        return self._array


class _Chosen:
    """`DeviceLogits` that answer what one look asked for with no further transfer."""

    def __init__(self, look: PickRequest[DeviceLogits], numbers: Sequence[float]) -> None:
        self._look = look
        self._best, self._top, self._asked, self._log_total = numbers

    def best(self, mask: NDArray[np.int32] | None = None) -> tuple[int, float] | None:
        if mask is not self._look.mask:
            return self._look.logits.best(mask)
        check_finite(self._log_total)
        return None if self._top == -math.inf else (int(self._best), self._top - self._log_total)

    def log_probs(self, tokens: Sequence[int]) -> NDArray[np.float64]:
        if list(tokens) != [self._look.token]:
            return self._look.logits.log_probs(tokens)
        check_finite(self._log_total)
        return np.array([self._asked - self._log_total])

    def numpy(self) -> NDArray[np.float32]:
        return self._look.logits.numpy()


def _whole(row: NDArray[np.float32]) -> Logits:
    return ArrayLogits(row[:-1], log_total=float(row[-1]))


def split_logits(rows: torch.Tensor) -> list[Logits]:
    """The `Logits` of each row. On the CPU numpy does the same work in less time."""
    if rows.device.type == _HOST:
        return [ArrayLogits(row) for row in rows.float().numpy()]
    return [DeviceLogits(row) for row in rows.float()]
