"""What crosses between the host and a model's device. Only `download` waits for a pass that is running."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """`array` on the device. On the CPU the two share their memory."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        # A copy from ordinary memory would wait for all the work that is queued.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def upload_indices(indices: Any, device: torch.device) -> torch.Tensor:
    return upload(np.array(indices, np.int64), device)


def download(tensor: torch.Tensor) -> NDArray[Any]:
    array: NDArray[Any] = tensor.cpu().numpy()
    return array


def masked(logits: torch.Tensor, words: torch.Tensor) -> torch.Tensor:
    """A copy of `logits` with -inf where a row's int32 bitmask has no bit, or has ended."""
    width = logits.shape[1]
    if missing := -(-width // 32) - words.shape[1]:
        words = torch.nn.functional.pad(words, (0, missing))
    hidden = (words[:, :, None] & _bits(words.device)) == 0
    return logits.masked_fill(hidden.flatten(1)[:, :width], -math.inf)


@cache
def _bits(device: torch.device) -> torch.Tensor:
    return upload((1 << np.arange(32)).astype(np.int32), device)
