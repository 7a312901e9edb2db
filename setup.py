"""Drives CMake, and decides whether and how to build the CUDA module.

CAPSULE_OPS_CUDA is "auto" (build it where there is a GPU, or TORCH_CUDA_ARCH_LIST is set), "0",
or "pip" (build it with NVIDIA's compiler from PyPI, even if another is installed).
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
PIP_TOOLKIT = "cuda-toolkit[nvcc,cccl]==13.0.3"
MODE = os.environ.get("CAPSULE_OPS_CUDA", "auto")
if MODE not in ("auto", "0", "pip"):
    sys.exit(f"CAPSULE_OPS_CUDA must be auto, 0 or pip, got {MODE!r}")


def cuda_architectures() -> list[str]:
    """In CMake's form: machine code for each, and PTX too for the newest."""
    if MODE == "0":
        return []
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    found = re.findall(r"(\d+)\.(\d)", listed)
    if (listed or MODE == "pip") and not found:
        sys.exit(f'TORCH_CUDA_ARCH_LIST must list versions such as "8.0;9.0", got {listed!r}')
    if not listed and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        visible = subprocess.run(query, capture_output=True, text=True)
        found = re.findall(r"^(\d+)\.(\d)$", visible.stdout, re.MULTILINE)
        # CUDA 13 compiles for nothing older, and the CPU module should still install.
        found = [version for version in found if tuple(map(int, version)) >= (7, 5)]
    numbers = sorted({int(major + minor) for major, minor in found})
    return [f"{n}-real" for n in numbers[:-1]] + [str(n) for n in numbers[-1:]]


def installed_nvcc() -> str | None:
    """The system's compiler, if it is new enough for C++20."""
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    for nvcc in shutil.which("nvcc", path=home), shutil.which("nvcc"):
        if nvcc and MODE != "pip":
            version = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
            if re.search(r"release (1[2-9]|[2-9]\d)\.", version):
                return nvcc
    return None


ARCHITECTURES = cuda_architectures()
NVCC = installed_nvcc() if ARCHITECTURES else None


def cuda_options() -> list[str]:
    if not ARCHITECTURES:
        return ["-DCAPSULE_CUDA=OFF"]
    options = ["-DCAPSULE_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES=" + ";".join(ARCHITECTURES)]
    if NVCC:
        return [*options, f"-DCMAKE_CUDA_COMPILER={NVCC}"]
    spec = importlib.util.find_spec("nvidia")
    for folder in (spec and spec.submodule_search_locations) or []:
        home = Path(folder, "cu13")
        if (home / "bin/nvcc").exists():
            return [
                *options,
                f"-DCMAKE_CUDA_COMPILER={home}/bin/nvcc",
                f"-DCMAKE_CUDA_FLAGS=-L{home}/lib",
            ]
    sys.exit(f"found no nvcc: `pip install '{PIP_TOOLKIT}'`, or set CAPSULE_OPS_CUDA=0")


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        output = Path(self.get_ext_fullpath("_capsule_ops_cpu")).parent.resolve()
        # --fresh, since the cache would name an earlier install's temporary tools.
        configure = [
            *("cmake", "--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", self.build_temp),
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
        ]
        subprocess.run(configure + cuda_options(), check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


modules = ["_capsule_ops_cpu", *(["_capsule_ops_cuda"] if ARCHITECTURES else [])]
setup(
    packages=[
        *find_packages(include=["capsule_ops", "capsule_ops.*"]),
        "capsule_models",
        *(f"capsule_models.{name}" for name in find_packages("models")),
    ],
    package_dir={"capsule_ops": "capsule_ops", "capsule_models": "models"},
    package_data={"capsule_ops": ["py.typed"]},
    include_package_data=False,
    ext_modules=[Extension(name, sources=[]) for name in modules],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=[PIP_TOOLKIT] if ARCHITECTURES and not NVCC else [],
)
