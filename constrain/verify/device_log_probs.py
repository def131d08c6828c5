"""The scorer's log-probabilities on the model's device. Masks go there, and only answers come back."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from constrain.backends import device
from constrain.backends.common import check_finite


class DeviceLogProbs:
    """Its length and its items are those of the array on the host. Each call waits for the device once."""

    def __init__(self, logits: Tensor, floor: float) -> None:
        check_finite(logits.max().item())
        self._values = logits.double().log_softmax(0).clamp(min=floor)

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, tokens: Any) -> Any:
        chosen = self._values[device.upload_indices(np.atleast_1d(tokens), self._values.device)]
        return device.download(chosen).reshape(np.shape(tokens))[()]

    def _among(self, among: NDArray[np.bool_] | None) -> Tensor:
        if among is None:
            return self._values
        return torch.where(device.upload(among, self._values.device), self._values, -math.inf)

    def top(self, count: int, among: NDArray[np.bool_] | None) -> NDArray[np.intp]:
        count = count if among is None else min(count, int(np.count_nonzero(among)))
        return device.download(self._among(among).argsort(descending=True, stable=True)[:count])

    def largest(self, among: NDArray[np.bool_]) -> float:
        return self._among(among).max().item()

    def mass(self, among: NDArray[np.bool_], shift: float = 0.0) -> float:
        return (self._among(among) - shift).exp().sum().item()
