"""Fixtures that run a test on every backend, instruction set and thread count."""

import contextlib
from dataclasses import dataclass

import pytest
import torch

import simkernels as sk
from simkernels.backends import cpu

pytest.register_assert_rewrite("accuracy")


@dataclass(frozen=True)
class Backend:
    """The backend in force during a test, and the device that its tensors belong on."""

    name: str
    device: str = "cpu"
    instruction_set: str | None = None

    def __str__(self) -> str:
        return f"{self.name}_{self.instruction_set}" if self.instruction_set else self.name

    @contextlib.contextmanager
    def in_force(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(sk.use_backend(self.name))
            if self.instruction_set:
                stack.enter_context(cpu.use_instruction_set(self.instruction_set))
            yield self


BACKENDS = [Backend("reference"), Backend("cpu")]
TARGETS = [
    *(backend for backend in BACKENDS if backend.name != "cpu"),
    *(Backend("cpu", instruction_set=name) for name in cpu.instruction_sets()),
]


def pytest_configure():
    torch.set_num_threads(1)
    # torch.empty then gives NaN, so an output that a kernel leaves unwritten cannot pass.
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = True


@pytest.fixture(params=BACKENDS, ids=str)
def backend(request):
    """Each backend, as a user gets it."""
    with request.param.in_force() as chosen:
        yield chosen


@pytest.fixture(params=TARGETS, ids=str)
def target(request):
    """Each backend, and `cpu` once for each instruction set that this machine can run."""
    with request.param.in_force() as chosen:
        yield chosen


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone when the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
