"""Makes bitsandbytes' int8 layers usable on any CPU, without changing a bit of what they compute."""

import logging
import warnings
from functools import cache

import torch

from constrain.backends.exact.quantized import multiply


@cache
def prepare_int8() -> torch.library.Library:
    """Holds for the whole process, which the cache ensures by keeping the library object alive."""
    # Unless the model is fp16, each layer would otherwise log this notice at each pass.
    logging.getLogger("bitsandbytes.autograd._functions").addFilter(
        lambda record: "inputs will be cast" not in str(record.msg)
    )
    library = torch.library.Library("bitsandbytes", "IMPL")  # type: ignore[no-untyped-call]
    # With AVX-512 bitsandbytes calls torch's int8 product, which without VNNI is a slow, plain loop.
    if torch.backends.cpu.get_cpu_capability() == "AVX512" and not torch.cpu.get_capabilities().get(
        "avx512_vnni"
    ):
        with warnings.catch_warnings(action="ignore"):
            library.impl("int8_linear_matmul", multiply, "CPU", allow_override=True)  # type: ignore[no-untyped-call]
    return library
