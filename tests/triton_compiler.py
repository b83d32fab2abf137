"""Compiles the kernels for a GPU that is not there, and prints what each needs as JSON.

    python tests/triton_compiler.py 90 float32

The backend runs as it would on that GPU, on CPU tensors. Only the start of each kernel is left out,
so Triton sees the arguments of a real call. TRITON_INTERPRET must not be set.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from simkernels.backends import triton as backend
from simkernels.backends.contract import (
    Contrast,
    Factoring,
    LogMean,
    PairWeights,
    Reduction,
    Volume,
)
from simkernels.backends.triton import device
from simkernels.batch import Batch, Groups
from simkernels.similarity import Kind, Phi, rbf

MODES = {
    "float32": (torch.float32, "highest"),
    "tf32": (torch.float32, "high"),
    "float64": (torch.float64, "highest"),
}


class AbsentGpu:
    def __init__(self, capability: int) -> None:
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def compile_instead_of_running(capability: int) -> dict:
    """Gives a dict that fills with each compiled kernel and its name."""
    triton.runtime.driver.set_active(AbsentGpu(capability))
    device.STAND_IN = device.Device(capability, processors=132)
    compiled, run = {}, triton.JITFunction.run

    def warm_up(kernel, *, grid, warmup, **arguments):
        result = run(kernel, grid=grid, warmup=True, **arguments)
        name = kernel.__name__
        if "weigh" in arguments:
            name += f" {arguments['weigh'].__name__}" + " without_grad" * (
                arguments["grad"] is None
            )
            name += " in_registers" * arguments["IN_REGISTERS"]
        if "DEPTH" in arguments and "SPLIT" in arguments:
            name += f" task={arguments.get('TASK')} split={arguments['SPLIT']}"
            name += f" depth={arguments['DEPTH']} resident={arguments.get('RESIDENT')}"
            name += " sharp" * arguments.get("SHARP", False)
        if "REDUCTION" in arguments:
            name += f" {Reduction(arguments['REDUCTION']).name}"
        compiled[result.hash] = name, result

    triton.JITFunction.run = warm_up
    return compiled


def call_everything(dtype: torch.dtype, sizes: list[int], width: int, phi: Phi) -> None:
    """Each function of the contract, in each form that is compiled apart."""
    groups = Groups.of_sizes(np.array(sizes))
    count, ones = sum(sizes), np.ones(len(sizes))
    rows = torch.ones(count, width, dtype=dtype)
    grad = torch.zeros_like(rows)
    x = Batch(rows, groups, grad)
    for source in (torch.float16, torch.bfloat16, dtype) if dtype == torch.float32 else (dtype,):
        for order, unit_length in ((None, False), (np.arange(count), True)):
            gathered = backend.gather(rows.to(source), order, unit_length)
            backend.scatter(grad, rows.new_ones(()), gathered, order, count)
    for y in (None, rows[:1]):
        values = backend.pairwise(rows, y, phi)
        backend.pairwise_grad(rows, y, phi, values, values)
    for reduction in (Reduction.SUM, Reduction.LOGSUMEXP):
        values = backend.row_reduce(x, phi, reduction)
        backend.row_reduce_grad(x, phi, reduction, values, values)
    for reduction in Reduction:
        for panel in (range(count), range(count // 3, count // 3 + 1)):
            table = backend.class_reduce(x, x, phi, reduction, panel)
            backend.class_reduce_grad(x, x, phi, reduction, panel, table, table.values)
    for batch in (x, Batch(rows, groups)):
        for reduction in (Reduction.SUM, Reduction.MAX):
            backend.weighted_total(batch, batch, phi, reduction, PairWeights(ones, ones, ones))
        backend.ragged_logdet(batch, phi, Factoring(1.0, 1.0, 0.1))
    y = Batch(rows.clone(), groups, grad)
    backend.weighted_total(x, y, phi, Reduction.SUM, PairWeights(ones, ones, ones))
    backend.contrast(x, [x], 1.0, rows.new_ones(count))
    backend.cholesky_logdet(torch.ones(len(sizes), 3, 3, dtype=dtype), 0.1, None)


def call_losses(dtype: torch.dtype, samples: int, width: int, decay: float) -> None:
    """Each whole loss, with its gradient and without."""
    z, labels = torch.ones(samples, width, dtype=dtype), torch.arange(samples)
    means = [LogMean(r, decay, 1.0, -0.5, -0.5, 1.0) for r in (Reduction.SUM, Reduction.MAX)]
    for recipe in (*means, Contrast(decay), Volume(8.0, -1.0, -0.5, 1.0)):
        if whole := backend.whole_loss(z, recipe):
            whole(labels, dtype, False, z)
            value, pullback, saved = whole(labels, dtype, True, z)
            pullback(value, *saved)
    if whole := backend.whole_loss(z, Contrast(1.0)):
        value, pullback, saved = whole(labels, dtype, True, z, torch.tensor(0.1))
        pullback(value, *saved)


def registers_and_spills(cubin: bytes) -> tuple[int, int]:
    """The registers of a thread, and the bytes that it keeps in local memory for want of more."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return int(registers), int(stack)


def narrow_products(ttir: str) -> int:
    """How often two variable arrays are multiplied in 32 bits, as a careless offset would be."""
    constants = set(re.findall(r"(%\w+) = arith\.constant", ttir))
    operands = re.findall(r"arith\.muli (%[\w#]+), (%[\w#]+) : tensor<[\dx]*xi32>", ttir)
    return sum(constants.isdisjoint(pair) for pair in operands)


def needs(name: str, kernel) -> dict:
    registers, spilled = registers_and_spills(kernel.asm["cubin"])
    return {
        "name": name,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": spilled,
        "products": len(re.findall(r"\btt\.dot\b", kernel.asm["ttir"])),
        "products_without_tensor_cores": len(
            re.findall(r"\btt\.dot\b.*-> tensor<[^>]*#blocked", kernel.asm["ttgir"])
        ),
        "narrow_products": narrow_products(kernel.asm["ttir"]),
        "single_halves": len(re.findall(r"(?:ld|st)\.global\S*\.b16", kernel.asm["ptx"])),
        "instructions": sorted(set(re.findall(r"\b(wgmma|mma\.sync)\.", kernel.asm["ptx"]))),
    }


def main(capability: int, mode: str) -> dict:
    dtype, precision = MODES[mode]
    torch.set_float32_matmul_precision(precision)
    compiled = compile_instead_of_running(capability)
    # The gradient of maxima takes one kernel for large classes and another for small ones.
    for sizes, width in itertools.product(([70, 90], [3, 2]), (24, 200)):
        call_everything(dtype, sizes, width, rbf(1.0))
    for source, width in itertools.product((dtype, torch.bfloat16), (64, 128, 256, 768)):
        call_losses(source, 200, width, decay=20.0)
    first = len(compiled)
    for samples, width in ((1, 8), (16, 104), (1000, 4096)):
        call_losses(dtype, samples, width, decay=1.0)
    for sizes, width, kind in [
        ([1], 1, Kind.DOT),
        ([16] * 16, 128, Kind.DISTANCE),
        ([1] * 33, 4096, Kind.SQUARED_DISTANCE),
        ([300, 1, 140], 64, Kind.DOT),
    ]:
        call_everything(dtype, sizes, width, Phi(kind, -1))
    kernels = [needs(*entry) for entry in compiled.values()]
    return {"kernels": kernels, "compiled_for_new_sizes": [k["name"] for k in kernels[first:]]}


if __name__ == "__main__":
    print(json.dumps(main(int(sys.argv[1]), sys.argv[2]), indent=1))
