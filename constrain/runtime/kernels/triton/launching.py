"""How every kernel is launched, and how the row-wise ones share out their rows."""

from typing import Any

import triton

_NUMBERS_IN_A_TILE = 4096


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    # Whether a product and a sum are fused into one rounding is a default that differs between releases.
    kernel[grid](*arguments, **constants, enable_fp_fusion=False)


def launch_by_rows(kernel: Any, count: int, size: int, *arguments: Any, **constants: Any) -> None:
    """For `count` rows of `size` numbers. A program takes `HEIGHT` whole rows, each padded to `WIDTH`."""
    width = triton.next_power_of_2(size)
    height = max(_NUMBERS_IN_A_TILE // width, 1)
    shape = {"SIZE": size, "HEIGHT": height, "WIDTH": width, "num_warps": 16}
    launch(kernel, (triton.cdiv(count, height),), *arguments, count, **constants, **shape)
