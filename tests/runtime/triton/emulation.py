"""Makes Triton's interpreter stand in for a card: with bfloat16, a check of every address, and graphs."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import KernelInterface

from constrain.backends.transformers import backend, logits
from constrain.runtime import runner
from constrain.runtime.kernels.triton.cuda import Card


def emulate_a_card(monkeypatch):
    monkeypatch.setattr(InterpreterBuilder, "create_dot", _dot)
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", _cast)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", _call)
    # Only a debugging build acts on these checks, which would triple the cost of each integer operation.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    _check_addresses(monkeypatch)
    monkeypatch.setattr(Card, "capture", staticmethod(partial(_capture, monkeypatch)))
    for module in (runner, backend):
        monkeypatch.setattr(module, "runs_on_triton", lambda _: True)
    monkeypatch.setattr(logits, "_HOST", None)


@cache
def _prepared(function):
    interpreter._patch_lang(function.fn)
    return function.rewrite()


def _call(function, *arguments, **keywords):
    """The interpreter would spend most of its time patching the language again at every inner call."""
    return _prepared(function)(*arguments, **keywords)


def _numbers(handle):
    """The interpreter keeps a bfloat16 as its bits, and would compute with them as an integer."""
    is_bits = handle.dtype.scalar == tl.bfloat16
    return (handle.data.astype(np.uint32) << 16).view(np.float32) if is_bits else handle.data


def _cast(_, source, target):
    if target.scalar != tl.bfloat16:
        return TensorHandle(_numbers(source).astype(interpreter._get_np_dtype(target)), target.scalar)
    rounded = torch.from_numpy(_numbers(source).astype(np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _dot(_, left, right, total, *options):
    """In float64, since a processor's matrix library may sum the rows of one product in different orders."""
    product = _numbers(left).astype(np.float64) @ _numbers(right).astype(np.float64)
    return TensorHandle((product + total.data).astype(total.data.dtype), total.dtype.scalar)


def _check_addresses(monkeypatch):
    """A kernel may touch only the storage of tensors whose address was taken. On a card it would crash."""
    storages, data_ptr = {}, torch.Tensor.data_ptr
    starts = ends = np.zeros(0, np.uint64)

    def noted(tensor):
        nonlocal starts, ends
        storage = tensor.untyped_storage()
        if (start := storage.data_ptr()) not in storages:
            storages[start], at = storage, np.searchsorted(starts, start)
            starts, ends = np.insert(starts, at, start), np.insert(ends, at, start + storage.nbytes())
        return data_ptr(tensor)

    def check(pointers, mask):
        used = pointers.data[mask.data.astype(bool)]
        index = np.searchsorted(starts, used, "right") - 1
        assert ((index >= 0) & (used < ends[index])).all(), "an address lies outside every tensor"

    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
    monkeypatch.setattr(torch.Tensor, "data_ptr", noted)
    monkeypatch.setattr(
        InterpreterBuilder,
        "create_masked_load",
        lambda self, pointers, mask, *rest: check(pointers, mask) or load(self, pointers, mask, *rest),
    )
    monkeypatch.setattr(
        InterpreterBuilder,
        "create_masked_store",
        lambda self, to, value, mask, *rest: check(to, mask) or store(self, to, value, mask, *rest),
    )


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, function, _types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        assert torch.is_tensor(result), f"{function} would wait for the card during a capture"
        assert any(map(torch.is_tensor, arguments)) or function.overloadpacket is torch.ops.aten.cat, function
        assert "lift_fresh" not in str(function), "a capture cannot copy from the host"
        storages = [each.untyped_storage().data_ptr() for each in arguments if torch.is_tensor(each)]
        if result.untyped_storage().data_ptr() not in storages:
            self.steps.append(lambda: result.copy_(function(*arguments, **keywords or {})))
        return result


def _capture(monkeypatch, run):
    """As in a CUDA graph, a replay runs none of our Python, and uses the same tensors and numbers."""
    recorder = _Recorder()

    def record(kernel, grid):
        launch = partial(kernel.run, grid=grid, warmup=False)
        return lambda *arguments, **constants: recorder.steps.append(partial(launch, *arguments, **constants))

    with monkeypatch.context() as patched, recorder:
        patched.setattr(KernelInterface, "__getitem__", record)
        result = run()

    def replay():
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for step in recorder.steps:
                step()

    return replay, result
