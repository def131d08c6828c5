"""Every kernel compiles at a 7B's shapes, fits a card's shared memory, and is one binary for all batches."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.triton

KERNELS = {
    "_rms_norm",
    "_rotate",
    "_activate",
    "_quantize",
    "_linear",
    "_store",
    "_copy",
    "_attend",
    "_merge",
}


# An A100 gives a block 163 KB, but the cards of its generation for desktops only 99 KB.
@pytest.mark.parametrize(("capability", "shared_memory"), [(80, 99 << 10), (90, 227 << 10)])
def test_a_layer_compiles(capability, shared_memory):
    command = [sys.executable, "-m", "tests.runtime.triton.compiling", str(capability)]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    binaries = json.loads(done.stdout)
    assert {each["name"] for each in binaries} == KERNELS
    for each in binaries:
        assert each["has_cubin"], each
        assert each["shared"] <= shared_memory, each
        assert not each["uses_tf32"], each
        assert set(each["rows"]) == {1, 3, 64, 1001}, each
        if each["name"] in ("_linear", "_attend") and each["dtype"] != "torch.float32":
            assert each["uses_tensor_cores"], each
