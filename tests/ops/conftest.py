"""The back ends that every test of the contract runs on."""

import dataclasses
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from capsule_ops.kernels import backends

from .contract import Backend

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def emulated_module():
    """The CUDA source, built for the CPU against tests/emulator."""
    if os.environ.get("CAPSULE_EMULATED_PREBUILT"):  # by .ci/sanitize
        return importlib.import_module("_capsule_ops_emulated")
    build = ROOT / "build" / "emulated"
    build.mkdir(parents=True, exist_ok=True)
    tools = Path(sys.executable).parent
    with FileLock(build / "lock"):
        options = (
            "-DCAPSULE_CPU=OFF",
            "-DCAPSULE_EMULATED=ON",
            f"-DPython_EXECUTABLE={sys.executable}",
        )
        ninja = "-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={tools / 'ninja'}"
        subprocess.run([tools / "cmake", "-S", ROOT, "-B", build, *ninja, *options], check=True)
        subprocess.run([tools / "cmake", "--build", build], check=True)
    (binary,) = build.glob("_capsule_ops_emulated*.so")
    spec = importlib.util.spec_from_file_location("_capsule_ops_emulated", binary)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(params=["baseline", "avx2", "avx512", "no-room", "emulated", "cuda"])
def backend(request, monkeypatch):
    """`emulated` is the CUDA source on the CPU, with Triton's interpreter beside it.

    Tests are so small that a CPU would keep all their votes; with `no-room` it makes them again.
    """
    name = request.param
    if name == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        real = backends.cuda(0)
        assert not isinstance(real, str), real
        backend = Backend(name, real)
        monkeypatch.setattr(backends, "cuda", lambda index: backend.kernels)
    else:
        if name == "emulated":
            if torch.cuda.is_available() or not backends.HAS_TRITON:
                pytest.skip("stands in for a GPU, on Linux")
            real = backends.Backend(request.getfixturevalue("emulated_module"), "cuda", 2, True)
        elif name == "no-room":
            real = dataclasses.replace(backends.cpu, workers=3, room=0, narrow=None)
        elif name in backends.cpu.module.instruction_sets:
            real = backends.Backend(backends.cpu.module, name, workers=3)
        else:
            pytest.skip(f"this processor has no {name}")
        backend = Backend(name, real)
        monkeypatch.setattr(backends, "cpu", backend.kernels)
    # This fills every fresh buffer with NaN, so a kernel cannot rely on one being zero.
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield backend
    torch.use_deterministic_algorithms(False)
