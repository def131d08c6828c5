"""Linear layers whose result for a row does not depend on the other rows."""

from torch import Tensor

from constrain.backends.exact import cpu
from constrain.backends.exact.tiles import tiled_linear


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Stands in for `torch.nn.functional.linear`."""
    result = cpu.linear(x, weight) if cpu.reads(weight) and cpu.reads(x) else tiled_linear(x, weight)
    return (result if bias is None else result.add_(bias)).to(x.dtype)
