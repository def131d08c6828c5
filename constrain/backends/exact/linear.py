"""Linear layers whose result for a row does not depend on the other rows.

On the CPU our own kernel sums. Elsewhere the matrix library is only ever given tiles of one shape, since a
library picks its order of summation by the shapes of a call.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from constrain.backends.exact import cpu

TILE_ROWS = 64


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Stands in for `torch.nn.functional.linear`."""
    if cpu.reads(weight) and cpu.reads(x):
        result = cpu.linear(x, weight)
    else:
        result = in_tiles(lambda tile: functional.linear(tile, weight), x, TILE_ROWS)
    return (result if bias is None else result.add_(bias)).to(x.dtype)


def in_tiles(function: Callable[[Tensor], Tensor], x: Tensor, height: int) -> Tensor:
    """`function` of the rows of `x`, called on tiles of one shape, one layout and one alignment."""
    rows = x.reshape(-1, x.shape[-1])
    results = []
    for part in torch.split(rows, height):
        tile = part.new_zeros(height, rows.shape[1])
        tile[: len(part)] = part
        results.append(function(tile)[: len(part)])
    return torch.cat(results).view(*x.shape[:-1], results[0].shape[1])
