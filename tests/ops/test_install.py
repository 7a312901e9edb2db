"""What happens when a compiled module is missing, stale or unusable."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from capsule_ops.kernels import backends


def test_the_report_names_the_instruction_set_in_use():
    environment = os.environ | {"CAPSULE_OPS_ISA": "baseline"}
    report = subprocess.check_output(
        [sys.executable, "-m", "capsule_ops"], env=environment, text=True
    )
    assert "CPU: baseline (of baseline" in report
    assert "CUDA kernels: " in report


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("CAPSULE_OPS_ISA", "sse9")
    with pytest.raises(ValueError, match=r"CAPSULE_OPS_ISA must be one of .* got 'sse9'"):
        backends._cpu_backend()


@pytest.mark.parametrize(
    ("module", "message"),
    [(None, "not installed"), (SimpleNamespace(interface=0, __file__="x.so"), "another version")],
)
def test_no_usable_cpu_module_is_an_error(monkeypatch, module, message):
    monkeypatch.setitem(sys.modules, "_capsule_ops_cpu", module)
    with pytest.raises(ImportError, match=rf"{message}.*pip install"):
        backends._cpu_backend()


def test_no_cuda_module_warns_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "_capsule_ops_cuda", None)
    gpu_tensor = SimpleNamespace(is_cpu=False, is_cuda=True, device=SimpleNamespace(index=99))
    with pytest.warns(UserWarning, match="no CUDA kernels.*pip install") as warned:
        assert not backends.fused(gpu_tensor, routing=True)
        assert not backends.fused(gpu_tensor, routing=True)
    assert len(warned) == 1
    assert backends.fused(gpu_tensor) == backends.HAS_TRITON
