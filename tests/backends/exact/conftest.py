import pytest
import torch

from constrain.backends.exact import cpu


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def plain_torch(monkeypatch):
    """The code that other devices run."""
    monkeypatch.setattr(cpu, "reads", lambda tensor: False)


@pytest.fixture(params=["own kernels", "plain torch"])
def either_path(request):
    if request.param == "plain torch":
        request.getfixturevalue("plain_torch")
