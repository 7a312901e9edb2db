"""The kernels compile for an H100, to code that can run at the speed of memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def compiled(kernels):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_for_sm90.py")
    return json.loads(subprocess.check_output([sys.executable, script], env=environment))


def having(compiled, fact):
    return {name for name, facts in compiled.items() if facts[fact]}


def test_no_kernel_spills_registers(compiled):
    assert compiled and not having(compiled, "stack")


def test_common_shapes_move_16_bytes_at_a_time(compiled):
    squashes = {"squash", "squash backward", "squash channels first"}
    assert squashes <= set(compiled) - having(compiled, "narrow_loads")
    votes = {"vector votes", "matrix votes", "long votes"}
    assert squashes | votes <= set(compiled) - having(compiled, "narrow_stores")


def test_common_shapes_need_no_shared_memory(compiled):
    common = {"squash", "squash backward", "vector votes", "matrix votes"}
    assert common <= set(compiled) - having(compiled, "barriers")


def test_only_half_precision_reaches_the_tensor_cores(compiled):
    assert having(compiled, "tensor_cores") == {"long votes bfloat16"}
