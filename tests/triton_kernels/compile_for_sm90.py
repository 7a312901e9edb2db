"""Compile the launches that real calls make, with no GPU, and print facts about each as JSON.

Run as a script with TRITON_INTERPRET unset, since Triton reads it on import.
"""

import json
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from capsule_ops import triton_kernels


class Sm90Driver:
    """As much of a driver as Triton needs to specialise a call and compile it."""

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_call(function, *args):
    compiled, run = [], triton.JITFunction.run

    def compile_only(kernel, *args, **options):
        compiled.append(run(kernel, *args, **options | {"warmup": True}))

    triton.JITFunction.run = compile_only
    try:
        function(*args)
    finally:
        triton.JITFunction.run = run
    (kernel,) = compiled
    return kernel


def facts(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    ptx = kernel.asm["ptx"]
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "narrow_loads": bool(re.search(r"ld\.global(?!\S*\.v4)", ptx)),
        "narrow_stores": bool(re.search(r"st\.global(?!\S*\.v4)", ptx)),
        "barriers": ptx.count("bar.sync"),
        "tensor_cores": bool(re.search(r"mma[._]", ptx)),
    }


def calls():
    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype)

    forward, backward = triton_kernels.squash_forward, triton_kernels.squash_backward
    votes, half, double = triton_kernels.votes_forward, torch.bfloat16, torch.float64
    x, planes, long = empty(999, 8), empty(3, 16, 1024, dtype=half), empty(3, 9001, dtype=double)
    return {
        "squash": (forward, x, 1, 1.0, 0.0),
        "squash backward": (backward, x, x, 1, 1.0, 0.0),
        "squash channels first": (backward, planes, planes, 1, 0.0, 1e-7),
        "squash long strided float64": (backward, long[:, ::2], long[:, ::2], 1, 0.5, 1e-7),
        "squash one number": (forward, empty(1, dtype=torch.float16), 0, 1.0, 0.0),
        "vector votes": (votes, empty(9, 32, 1, 8), empty(32, 10, 8, 16)),
        "matrix votes": (votes, empty(9, 64, 4, 4), empty(32, 32, 4, 4)),
        "long votes": (votes, empty(9, 50, 1, 64), empty(1, 4, 64, 64)),
        "long votes bfloat16": (votes, *[empty(8, 8, 64, 64, dtype=half)] * 2),
        "odd votes float64": (votes, *[empty(3, 3, 17, 17, dtype=double)] * 2),
        "one vote": (votes, *[empty(1, 1, 1, 1, dtype=torch.float16)] * 2),
    }


if __name__ == "__main__":
    triton.runtime.driver.set_active(Sm90Driver())
    print(json.dumps({name: facts(compile_call(*call)) for name, call in calls().items()}))
