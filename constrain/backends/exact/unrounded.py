"""Attention in plain torch, for any device. Its two sums are free of rounding, so their order cannot matter.

Queries, keys, weights and values are each rounded to 20 bits or more, on a grid that only their own token
decides. Their products then add up exactly in float64, and a masked key adds an exact zero.
"""

import torch
from torch import Tensor

from constrain.backends.exact.rowwise import tanh

_BLOCK = 512
_MASKED = -1e30
_SMALLEST_SCALE = 2.0**-4
_LARGEST_SCALE = 2.0**16
"""Past this, far beyond any trained model's values, the softmax's denominator could round."""
# Tensors, since torch would convert a Python number on every use.
_EXPONENT_BITS = torch.tensor(0x7F800000, dtype=torch.int32, device="cpu")
_GRID_SHIFT = torch.tensor(24.0, dtype=torch.float32, device="cpu")
"""Between 16 and 32, float32 has steps of 2**-19."""
_LOG_TOP_WEIGHT = torch.tensor(15.9, dtype=torch.float32, device="cpu")
"""The largest weight is a little under 2**23."""
_KEYS_PER_SUM = 1024
"""Weights of 23 bits times values of 20 bits leave 10 of float64's 53 bits for the count."""


def unrounded_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    causal: bool,
    scaling: float,
    softcap: float | None,
) -> Tensor:
    batch, heads, queries, width = query.shape
    groups = batch * key.shape[1]
    grouped = query.reshape(batch, key.shape[1], -1, width)
    lengths = (grouped.shape[2], key.shape[2], key.shape[2])
    # Decoding is bound by the number of operations, so all three are rounded at once.
    rounded, scales = _rounded(torch.cat((grouped, key, value), 2).view(groups, -1, width))
    grouped, keys, values = rounded.split_with_sizes(lengths, 1)
    scales = scales[:, -lengths[2] :].mT

    # Blocks bound the memory and skip keys that no query of the block sees. They do not change the result.
    outputs = []
    for start in range(0, queries, _BLOCK):
        rows = range(start, min(start + _BLOCK, queries))
        seen, mask = _mask_block(attention_mask, rows, causal, key)
        part = grouped if queries <= _BLOCK else _block_of(grouped, queries, rows)
        scores = torch.bmm(part, _narrow(keys, 1, seen).mT).float().mul_(scaling)
        if softcap is not None:
            scores = tanh(scores.div_(softcap)).mul_(softcap)
        if mask is not None:
            scores.view(batch, heads, len(rows), -1).add_(mask)
        mixed = _mix(scores, _narrow(values, 1, seen), _narrow(scales, 2, seen)).to(query.dtype)
        outputs.append(mixed.view(batch, heads, len(rows), width).transpose(1, 2))
    return torch.cat(outputs, 1) if queries > 1 else outputs[0]


def _rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in float64, and their scales: powers of two. A row is rounded to 2**-19 of its scale."""
    rows = rows.float()
    largest = rows.abs().amax(-1, keepdim=True).clamp_min_(_SMALLEST_SCALE)
    scales = largest.view(torch.int32).bitwise_and_(_EXPONENT_BITS).view(torch.float32)
    shift = scales * _GRID_SHIFT
    return rows.add_(shift).sub_(shift).double(), scales


def _block_of(grouped: Tensor, queries: int, rows: range) -> Tensor:
    return torch.unflatten(grouped, 1, (-1, queries))[:, :, rows.start : rows.stop].flatten(1, 2)


def _narrow(tensor: Tensor, dimension: int, span: range | None) -> Tensor:
    return tensor if span is None else tensor.narrow(dimension, span.start, len(span))


def _mask_block(
    mask: Tensor | None, rows: range, causal: bool, key: Tensor
) -> tuple[range | None, Tensor | None]:
    """The keys that a block of queries may see (None for all), and the additive mask over them."""
    if mask is None:
        if not causal:
            return None, None
        future = torch.full((len(rows), rows.stop), _MASKED, dtype=torch.float32, device=key.device)
        return range(rows.stop), future.triu_(rows.start + 1)
    if mask.shape[2] > 1:
        mask = mask[:, :, rows.start : rows.stop]
    mask = mask[..., : key.shape[2]]
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, _MASKED).float()
    else:
        mask = torch.where(mask > torch.finfo(mask.dtype).min, mask.float(), _MASKED)
    if len(rows) > 1 and len(columns := (mask.amax((0, 1, 2)) > _MASKED).nonzero()):
        seen = range(int(columns[0]), int(columns[-1]) + 1)
        return seen, _narrow(mask, 3, seen)
    return None, mask


def _mix(scores: Tensor, values: Tensor, scales: Tensor) -> Tensor:
    """softmax(scores) @ values.

    The terms of a sum need one grid, yet no value's rounding may depend on another token. So each weight is
    rounded as a whole number over its value's scale, which puts every product on the grid 2**-19.
    """
    scores.add_(scales.log())
    scores.sub_(scores.amax(-1, keepdim=True).sub_(_LOG_TOP_WEIGHT))
    # Anything under -1 rounds to zero, and the clamp keeps exp off its slow path.
    weights = scores.clamp_(-1.0, 15.94).exp_().round_().div_(scales).double()
    if weights.shape[-1] <= _KEYS_PER_SUM:
        return torch.bmm(weights, values).div_(weights.sum(-1, keepdim=True))
    parts = torch.split(weights, _KEYS_PER_SUM, -1)
    products = [torch.bmm(*pair) for pair in zip(parts, torch.split(values, _KEYS_PER_SUM, 1), strict=True)]
    totals = [part.sum(-1, keepdim=True) for part in parts]
    return _add_up(products, 2.0**19).div_(_add_up(totals, _LARGEST_SCALE))


def _add_up(parts: list[Tensor], steps_per_unit: float) -> Tensor:
    """The sum in int64, which is exact for a million keys."""
    return torch.stack(parts).mul_(steps_per_unit).long().sum(0).double().div_(steps_per_unit)
