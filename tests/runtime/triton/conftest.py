"""These tests run on a GPU if there is one, and else in Triton's interpreter: `make test-triton`."""

import os
from importlib.util import find_spec

import numpy as np
import pytest
import torch

HAS_GPU = torch.cuda.is_available()
# Triton reads the variable when it is imported, so a test cannot set it.
CAN_RUN = find_spec("triton") and (HAS_GPU or os.environ.get("TRITON_INTERPRET") == "1")
collect_ignore_glob = [] if CAN_RUN else ["test_*.py"]


@pytest.fixture(autouse=True)
def card(monkeypatch):
    if not HAS_GPU:
        from tests.runtime.triton.emulation import emulate_a_card

        emulate_a_card(monkeypatch)
    # The interpreter's numpy would warn of every overflow, even in a tile's padding.
    with np.errstate(all="ignore"):
        yield
