"""The advice that large CPU buffers get."""

import re
from pathlib import Path

import pytest
import torch

import capsule_ops

pytestmark = pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages"
)


def advised(x):
    middle = x.data_ptr() + x.nbytes // 2
    mappings = r"^(\w+)-(\w+) .*?^VmFlags:([^\n]*)"
    for start, end, flags in re.findall(
        mappings, Path("/proc/self/smaps").read_text(), re.M | re.S
    ):
        if int(start, 16) <= middle < int(end, 16):
            return "hg" in flags.split()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_large_results_ask_for_huge_pages(dtype):
    # So large that the allocator maps it afresh, with no advice from an earlier use.
    votes = torch.zeros((40 << 20) // dtype.itemsize // 512, 16, 2, 16, dtype=dtype)
    assert advised(capsule_ops.squash(votes))
    total = capsule_ops.dynamic_routing(votes.requires_grad_()).sum()
    assert advised(torch.autograd.grad(total, votes)[0])
