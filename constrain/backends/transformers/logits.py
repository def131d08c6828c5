"""Logits that stay on the model's device, where their pass may still be running.

A step sends the masks of all its rows over in one transfer, and waits once, for a few numbers a row.
A GPU's order of summation depends on the number of rows, so probabilities are summed as whole numbers.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from constrain.backends import device
from constrain.backends.base import Draw, Logits, PickRequest
from constrain.backends.common import ArrayLogits, check_finite
from constrain.backends.transformers.loading import model_errors

_HOST = "cpu"
_TOP_WEIGHT = 2.0**40
"""That of the likeliest token. int64 holds the sum of eight million."""

_GREEDY = Draw(0.0, 1.0, 1, 1.0, 0.0)
_HEADER_WORDS = 2 * (len(_GREEDY) + 1)
"""Before a row's mask stand its draw and the token that it asks about, in float64."""


class DeviceLogits:
    def __init__(self, values: Tensor) -> None:
        self.values = values

    @property
    def for_statistics(self) -> Tensor | None:
        """The values, if the audit's statistics can be taken where they lie."""
        return self.values if _has_float64(self.values) else None

    @staticmethod
    @model_errors("pick a token")
    def bring_to_host(requests: Sequence[PickRequest["DeviceLogits"]]) -> list[Logits]:
        masked = [each for each in requests if each.mask is not None]
        parts = [_choose(masked).flatten()] if masked else []
        for request in requests:
            if request.mask is None:
                parts += request.logits.values, request.logits._log_total
        numbers, count = device.download(torch.cat(parts)), 6 * len(masked)
        choices = iter(numbers[:count].reshape(-1, 6).tolist())
        rows = iter(numbers[count:].reshape(-1, len(requests[0].logits.values) + 1))
        return [
            _whole(next(rows)) if each.mask is None else _Chosen(each, next(choices)) for each in requests
        ]

    @cached_property
    def _log_total(self) -> Tensor:
        return _log_totals(self.values[None])

    def best(self, mask: NDArray[np.int32] | None = None) -> tuple[int, float] | None:
        if mask is None:
            mask = np.full(-(-len(self.values) // 32), -1, np.int32)
        return self.bring_to_host([PickRequest(self, mask)])[0].best(mask)

    @model_errors("read the logits")
    def log_probs(self, tokens: Sequence[int]) -> NDArray[np.float64]:
        chosen = self.values[device.upload_indices(tokens, self.values.device)]
        values = device.download(torch.cat([chosen, self._log_total])).astype(np.float64)
        check_finite(values[-1])
        return values[:-1] - float(values[-1])

    @cached_property
    @model_errors("read the logits")
    def _array(self) -> NDArray[np.float32]:
        array = device.download(self.values)
        array.flags.writeable = False
        return array

    def numpy(self) -> NDArray[np.float32]:
        return self._array


def _whole_weights(values: Tensor) -> Tensor:
    """From rows whose largest value is 0."""
    return (values.exp() * _TOP_WEIGHT).long()


def _log_totals(rows: Tensor) -> Tensor:
    tops = rows.amax(1, keepdim=True)
    return tops[:, 0] + (_whole_weights(rows - tops).sum(1).float() / _TOP_WEIGHT).log()


def _choose(requests: Sequence[PickRequest[DeviceLogits]]) -> Tensor:
    """For each row: the top allowed id, the drawn id, their logits, the asked logit and the log total."""
    values = torch.stack([each.logits.values for each in requests])
    width = values.shape[1]
    packed = np.zeros((len(requests), _HEADER_WORDS + -(-width // 64) * 2), np.int32)
    for row, request in zip(packed, requests, strict=True):
        assert request.mask is not None
        draw = request.draw or _GREEDY
        row[0] = request.token
        row[2:_HEADER_WORDS].view(np.float64)[:] = draw._replace(top_k=min(draw.top_k or width, width))
        row[_HEADER_WORDS:][: len(request.mask)] = request.mask
    words = device.upload(packed, values.device)
    allowed = device.masked(values, words[:, _HEADER_WORDS:][:, : -(-width // 32)])
    tops, best = allowed.max(1, keepdim=True)
    drawn = best
    if any(each.draw for each in requests) and _has_float64(values):
        drawn = _draw(allowed.double() - tops, words[:, 2:_HEADER_WORDS].view(torch.float64))
    others = values.gather(1, torch.cat([drawn, words[:, :1].long()], 1))
    # A float holds every id below 2**24 exactly.
    return torch.cat([best.float(), drawn.float(), tops, others, _log_totals(values)[:, None]], 1)


def _draw(values: Tensor, draws: Tensor) -> Tensor:
    """The stages of `decoding.loop.sampling`, on masked rows whose largest value is 0."""
    number, temperature, top_k, top_p, min_p = draws.T[:, :, None]
    scaled, order = (values / temperature).sort(dim=1, descending=True, stable=True)
    rank = torch.arange(values.shape[1], device=values.device)
    weights = _whole_weights(scaled) * (rank < top_k)
    running = weights.cumsum(1)
    in_nucleus = (running - weights < top_p * running[:, -1:]) | (rank == 0)
    weights *= in_nucleus & (scaled >= min_p.log())
    # The shares lie in the order of the ids, as they do on the host.
    running = torch.zeros_like(weights).scatter_(1, order, weights).cumsum(1)
    target = torch.minimum((number * running[:, -1:]).long(), running[:, -1:] - 1)
    # Only a row of NaN, or one with an empty mask, could run past the end. Its pick raises.
    return (running <= target).sum(1, keepdim=True).clamp(max=values.shape[1] - 1)


def _has_float64(values: Tensor) -> bool:
    return values.device.type != "mps"


class _Chosen:
    """`DeviceLogits` that answer what one request asked for with no further transfer."""

    def __init__(self, request: PickRequest[DeviceLogits], numbers: Sequence[float]) -> None:
        self._request = request
        best, drawn, self._top, of_drawn, of_asked, self._log_total = numbers
        self._best, self._known = int(best), {int(drawn): of_drawn, request.token: of_asked}
        self.drawn = int(drawn) if request.draw and _has_float64(request.logits.values) else None

    def best(self, mask: NDArray[np.int32] | None = None) -> tuple[int, float] | None:
        if mask is not self._request.mask:
            return self._request.logits.best(mask)
        check_finite(self._log_total)
        return None if self._top == -math.inf else (self._best, self._top - self._log_total)

    def log_probs(self, tokens: Sequence[int]) -> NDArray[np.float64]:
        if any(token not in self._known for token in tokens):
            return self._request.logits.log_probs(tokens)
        check_finite(self._log_total)
        return np.array([self._known[token] - self._log_total for token in tokens])

    def numpy(self) -> NDArray[np.float32]:
        return self._request.logits.numpy()


def _whole(row: NDArray[np.float32]) -> Logits:
    return ArrayLogits(row[:-1], log_total=float(row[-1]))


def logits_of(row: Tensor) -> Logits:
    """From float32. On the CPU numpy does the same work in less time."""
    return ArrayLogits(row.numpy()) if row.device.type == _HOST else DeviceLogits(row)


def split_logits(rows: Tensor) -> list[Logits]:
    return list(map(logits_of, rows.float()))
