"""`python -m capsule_ops`: what is installed, and which kernels will run."""

import importlib.metadata
import platform

import torch

from . import __version__
from .kernels import backends


def main() -> None:
    cpu = backends.cpu
    threads = torch.get_num_threads() if cpu.module.threaded else 1
    triton = importlib.metadata.version("triton") if backends.HAS_TRITON else "not installed"
    print(f"capsule_ops {__version__}")
    print(f"Python {platform.python_version()}, torch {torch.__version__}, Triton {triton}")
    print(f"CPU: {cpu.target} (of {', '.join(cpu.module.instruction_sets)}), {threads} threads")
    for index in range(max(torch.cuda.device_count(), 1)):
        backend = backends.cuda(index)
        if isinstance(backend, str):
            print(f"CUDA kernels: not usable: {backend}")
        else:
            print(f"CUDA kernels: usable on cuda:{index}, {torch.cuda.get_device_name(index)}")


if __name__ == "__main__":
    main()
