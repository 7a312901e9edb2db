import os

import pytest
import torch


@pytest.fixture(scope="session")
def device():
    """Where the kernels run: on the CPU under Triton's interpreter, or on a real GPU."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU or TRITON_INTERPRET=1")
    return "cuda"


@pytest.fixture(scope="session")
def kernels():
    pytest.importorskip("triton")
    from capsule_ops import triton_kernels

    return triton_kernels


@pytest.fixture(autouse=True)
def fresh_buffers_hold_nan(monkeypatch):
    """An entry that a kernel fails to write must not pass by holding an earlier result."""
    for owner, name in ((torch, "empty_like"), (torch.Tensor, "new_empty")):
        make = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, make=make, **k: make(*a, **k).fill_(torch.nan))
