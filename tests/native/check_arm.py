"""The fuzz, on kernels that are compiled for aarch64 and run by server.cpp under qemu."""

import re
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from fuzz import Case, each_check, each_seed

from simkernels.backends import cpu
from simkernels.backends.contract import Reduction

ROOT = Path(__file__).parents[2]
KERNELS = re.findall(r"\(\*(\w+)\)\(Team", (ROOT / "csrc/problem.h").read_text())
REQUEST_BYTES, SHARED_BYTES = 512, 2**26


class Server:
    def __init__(self, process: subprocess.Popen, memory: np.ndarray):
        self.process, self.memory = process, memory
        (self.address,) = struct.unpack("Q", process.stdout.read(8))

    def call(self, kernel: str, dtype: torch.dtype, *fields) -> float:
        """Each field is one word of the structs in problem.h. A list is a pointer to more words."""
        self.used, self.shared = REQUEST_BYTES, []
        header = KERNELS.index(kernel), dtype == torch.float64, torch.get_num_threads()
        request = self.words([*header, *fields])
        self.memory[: len(request)] = request
        self.process.stdin.write(b"!")
        (result,) = struct.unpack("d", self.process.stdout.read(8))
        for ours, theirs in self.shared:
            ours[:] = theirs
        return result

    def words(self, fields: list) -> np.ndarray:
        return np.frombuffer(bytearray(b"".join(map(self.word, fields))), np.uint8)

    def word(self, field) -> bytes:
        if isinstance(field, list):
            field = self.words(field)
        if isinstance(field, torch.Tensor | np.ndarray):
            field = self.share(np.asarray(field).reshape(-1).view(np.uint8))
        if isinstance(field, bytes):
            return field.ljust(8, b"\0")
        return struct.pack("d", field) if isinstance(field, float) else struct.pack("q", field or 0)

    def share(self, ours: np.ndarray) -> int:
        start = self.used
        self.used += -(-len(ours) // 8) * 8
        self.memory[start : start + len(ours)] = ours
        self.shared.append((ours, self.memory[start : start + len(ours)]))
        return self.address + start


def rows(z, grad=None, scales=None):
    return [z, *z.shape, grad, scales]


def batch(side):
    z, offsets, labels, grad, scales = side
    return [*rows(z, grad, scales), offsets, len(labels), labels]


def phi_of(phi):
    return phi.kind, float(phi.gain), float(phi.decay)


def per_class(weights):
    return (None, weights) if isinstance(weights, float) else (weights, 0.0)


def problem(z, grad, offsets, phi):
    return *rows(z, grad), offsets, len(offsets) - 1, *phi_of(phi)


@dataclass
class Bindings:
    """What csrc/module.cpp does, without its checks."""

    server: Server
    dtype: torch.dtype

    def call(self, kernel, *fields):
        return self.server.call(kernel, self.dtype, *fields)

    def gather(self, z, order, out, inverse_lengths, zeros):
        kernel = "gather_bfloat16" if z.dtype == torch.bfloat16 else "gather"
        z = z.view(torch.int16) if z.dtype == torch.bfloat16 else z
        return self.call(kernel, z, order, out, inverse_lengths, *out.shape, zeros)

    def scatter(self, grad, scale, order, z, inverse_lengths, out):
        scale = scale.numpy().tobytes()
        self.call("scatter", grad, scale, order, z, inverse_lengths, *z.shape, out)

    def pairwise(self, x, y, phi, values):
        self.call("pairwise", *rows(x), None if y is None else rows(y), *phi_of(phi), values)

    def pairwise_grad(self, x, y, phi, values, upstream, x_grad, y_grad):
        second = None if y is None else rows(y, y_grad)
        self.call("pairwise_grad", *rows(x, x_grad), second, *phi_of(phi), values, upstream)

    def row_reduce(self, z, offsets, phi, reduction, memo, values):
        self.call("row_reduce", *problem(z, None, offsets, phi), reduction, *memo, values)

    def row_reduce_grad(self, z, offsets, phi, reduction, memo, values, upstream, grad):
        fields = *problem(z, grad, offsets, phi), reduction, *memo
        self.call("row_reduce_grad", *fields, values, upstream)

    def class_reduce(self, x, y, phi, reduction, memo, start, values, winners, *upstream):
        table = start, start + values.shape[1], values, winners
        sides = *batch(x)[:5], y and batch(y)[:5], *batch(y or x)[5:7]
        kernel = "class_reduce_grad" if upstream else "class_reduce"
        self.call(kernel, *sides, *phi_of(phi), reduction, *memo, *table, *upstream)

    class_reduce_grad = class_reduce

    def weighted_total(self, x, y, phi, reduction, own, row, column, with_self):
        weights = *per_class(own), *per_class(row), *per_class(column), with_self
        if y:
            return self.call("cross_total", *batch(x), *batch(y), *phi_of(phi), *weights)
        kernel = "sum_total" if reduction == Reduction.SUM else "max_total"
        return self.call(kernel, *batch(x)[:7], *phi_of(phi), *weights)

    def contrast(self, x, columns, gain, mirrored, weights, terms):
        sides = [y and batch(y) for y in columns]
        self.call("contrast", *batch(x), sides, len(sides), float(gain), mirrored, weights, terms)

    def ragged_logdet(self, z, offsets, phi, how, logdets, grad):
        self.call("ragged_logdet", *problem(z, grad, offsets, phi), *how, logdets)

    def cholesky_logdet(self, matrices, min_pivot, logdets, inverses):
        self.call("cholesky_logdet", matrices, *matrices.shape[:2], min_pivot, logdets, inverses)


@pytest.fixture(scope="module", autouse=True)
def on_arm(tmp_path_factory):
    path = tmp_path_factory.mktemp("arm") / "memory"
    memory = np.memmap(path, np.uint8, "w+", shape=SHARED_BYTES)
    command = ["qemu-aarch64", ROOT / "build/arm/server", path]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as qemu,
        pytest.MonkeyPatch.context() as patch,
    ):
        server = Server(qemu, memory)
        patch.setattr(cpu, "KERNELS", {dtype: Bindings(server, dtype) for dtype in cpu.KERNELS})
        yield
    assert qemu.returncode == 0


@each_seed()
@each_check
def test_an_arm_kernel_matches_the_reference(check, seed):
    check(Case(f"{check.__name__} {seed}"))
