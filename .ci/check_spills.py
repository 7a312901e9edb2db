"""Reads a demangled `-Xptxas -v` log, and fails if a hot float32 kernel leaves its registers."""

import re
import sys

# The sweeps of a fixed shape, on plain numbers. Duals and run-time shapes may spill.
HOT = re.compile(r"(sweep|adjoint)_kernel<.*Shape<[1-9][^>]*>, float, false")
EXPECTED = 2 * 3 * 2  # rules, sweeps and architectures

found = re.findall(r"Function properties for (.*)\n\s*(\d+) bytes stack frame", sys.stdin.read())
hot = [(name, int(size)) for name, size in found if HOT.search(name)]
spilled = [f"{size} bytes of local memory in {name}" for name, size in hot if size]
if spilled or len(hot) != EXPECTED:
    sys.exit("\n".join([*spilled, f"found {len(hot)} of {EXPECTED} hot kernels"]))
print(f"{len(hot)} hot CUDA kernels stay in registers")
