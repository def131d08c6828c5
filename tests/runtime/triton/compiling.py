"""Compiles the kernels that a layer of a 7B launches, for a card that need not be there. It prints JSON.

It has a process of its own, since Triton cannot compile where its interpreter is on.
"""

import json
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import KernelInterface

from constrain.runtime.kernels.interface import Batch, FloatWeight, FourBitWeight, Int8Weight, PageShape
from constrain.runtime.kernels.triton.kernels import TritonKernels

HIDDEN, INTERMEDIATE, KEY_HEADS = 4096, 14336, 8
# The last three have Gemma's heads, soft cap and activation.
MODELS = [
    ("float", torch.float16, 128),
    ("int8", torch.float16, 128),
    ("4bit", torch.float16, 128),
    ("float", torch.float32, 128),
    ("int8", torch.bfloat16, 256),
    ("4bit", torch.bfloat16, 256),
    ("float", torch.bfloat16, 256),
]


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def weight(kind, outputs, inputs):
    if kind == "int8":
        return Int8Weight(empty(outputs, inputs, dtype=torch.int8), empty(outputs), 6.0)
    if kind == "4bit":
        values = empty(outputs, inputs // 2, dtype=torch.uint8)
        return FourBitWeight(values, empty(outputs * inputs // 64), 64, torch.zeros(16))
    return FloatWeight(empty(outputs, inputs))


def launch_a_layer(kind, dtype, size, rows, layer):
    kernels = TritonKernels(PageShape(32, KEY_HEADS, size, dtype), HIDDEN // size, torch.device("meta"))
    is_gemma, widths = size == 256, [HIDDEN, KEY_HEADS * size, KEY_HEADS * size]

    def forward():
        x = kernels.rms_norm(empty(rows, HIDDEN, dtype=dtype), empty(HIDDEN), 1e-5)
        query, key, value = x.new_empty(rows, sum(widths)).split(widths, 1)
        query = kernels.rotate(kernels.rms_norm(query, empty(size), 1e-5), empty(rows, size, dtype=dtype))
        kernels.attend(query, key, value, layer, 4096, 0.1, 50.0 if is_gemma else 0.0)
        gate, up = empty(rows, 2 * INTERMEDIATE, dtype=dtype).chunk(2, 1)
        x = kernels.activate(gate, up, "gelu_tanh" if is_gemma else "silu")
        return kernels.linear(x, [kernels.pack(weight(kind, HIDDEN, INTERMEDIATE))])[0]

    kernels.compile(forward, HIDDEN)(
        Batch([0] * rows, range(rows), [0] * rows, [kernels.new_page()], [], [0])
    )


def main(capability):
    target, found = GPUTarget("cuda", capability, 32), {}
    card = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    driver.set_active(SimpleNamespace(get_current_target=lambda: target, **card))

    def compile_only(kernel, grid):
        def note(*arguments, **constants):
            binary = kernel.warmup(*arguments, grid=grid, **constants)
            entry = {
                "name": binary.name,
                "shared": binary.metadata.shared,
                "has_cubin": bool(binary.asm["cubin"]),
                "uses_tf32": ".tf32" in binary.asm["ptx"],
                "uses_tensor_cores": "mma" in binary.asm["ptx"],
                "dtype": str(dtype),
                "rows": [],
            }
            found.setdefault(binary.hash, entry)["rows"].append(rows)

        return note

    KernelInterface.__getitem__ = compile_only
    for kind, dtype, size in MODELS:
        for layer, rows in enumerate((1, 3, 64, 1001)):
            launch_a_layer(kind, dtype, size, rows, layer)
    json.dump(list(found.values()), sys.stdout)


if __name__ == "__main__":
    main(int(sys.argv[1]))
