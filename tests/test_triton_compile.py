"""Every kernel compiles for real GPUs, fits them, and uses their tensor cores."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import MODE

import simkernels

# Code for sm_80 also runs on sm_86, which has no more than sm_89.
SHARED_MEMORY = {75: 64 * 1024, 80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}
TENSOR_CORES = {80: "mma.sync", 89: "mma.sync", 90: "wgmma"}
# Their narrow offsets stay within a tile, and `MAX_SIDE` or the registers bound its size.
BOUNDED = ("_factor", "invert_gram", "pack", "walk_pairs", "walk_nearest", "add_panel")

# Each takes minutes until Triton has cached it. These have both configurations of tiles.
TARGETS = [(90, "float32"), (90, "float64")]
if MODE == "everything":
    TARGETS += [
        (capability, mode) for capability in (75, 80, 89) for mode in ("float32", "float64")
    ]
    TARGETS += [(capability, "tf32") for capability in TENSOR_CORES]


def compile_for(capability: int, mode: str) -> dict:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    del environment["TRITON_INTERPRET"]
    command = [
        sys.executable,
        Path(__file__).with_name("triton_compiler.py"),
        str(capability),
        mode,
    ]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def declared_kernels() -> set[str]:
    """The kernels in the source, and the functions that the gradient kernel is compiled with."""
    folder = Path(simkernels.__file__).parent / "backends" / "triton"
    source = "".join(path.read_text() for path in folder.rglob("*.py"))
    return {*re.findall(r"@Kernel\ndef (\w+)", source), *re.findall(r"def (_weigh_\w+)", source)}


@pytest.mark.parametrize(("capability", "mode"), TARGETS)
def test_every_kernel_compiles_and_suits_the_gpu(capability, mode):
    report = compile_for(capability, mode)
    kernels = report["kernels"]
    assert {part for kernel in kernels for part in kernel["name"].split()} >= declared_kernels()
    assert report["compiled_for_new_sizes"] == []
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY[capability], kernel
        assert kernel["narrow_products"] == 0 or kernel["name"].startswith(BOUNDED), kernel
        if kernel["name"].startswith(("walk_pairs", "add_panel")):
            assert kernel["single_halves"] == 0, f"the compiler has lost an alignment in {kernel}"
        if capability in TENSOR_CORES and mode != "float64" and kernel["products"]:
            assert kernel["instructions"] == [TENSOR_CORES[capability]], kernel
            assert kernel["products_without_tensor_cores"] == 0, kernel
        if capability in TENSOR_CORES and mode == "float32":
            assert kernel["spilled"] == 0, kernel
