"""Fixtures that run a test on every backend, instruction set and thread count.

The `triton` backend runs in Triton's interpreter, on a sample of the tests. SIMKERNELS_TEST changes
that: `everything` runs them all and compiles every variant, and `cuda` runs them on a GPU instead.
"""

import contextlib
import importlib.util
import os
import re
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import tensor_cores
import torch

import simkernels as sk
from simkernels.backends import failures
from simkernels.verify import first_call

pytest.register_assert_rewrite("accuracy")

MODE = os.environ.get("SIMKERNELS_TEST", "")
if MODE not in ("", "everything", "cuda"):
    raise pytest.UsageError(f"SIMKERNELS_TEST must be everything or cuda, but got {MODE!r}.")
# Or each worker compiles and runs a probe for each instruction set, before any of its graphs.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
HAS_TRITON = importlib.util.find_spec("triton") is not None

# How many of each test's cases the interpreter runs, unless the test's name says otherwise.
SAMPLE = 5
IN_FULL = ("test_value_and_gradient_match_the_formula", "dense_torch")
FILES_IN_FULL = (
    "test_triton_paths.py",
    "test_triton_counts.py",
    "test_tf32.py",
    "test_first_call.py",
)
MANY_CALLS = (
    "finite_differences",
    "tile_edge",
    "float64_would_round_away",
    "information_of_float64",
    "that_share_nothing",
)
ASKS_FOR_A_BACKEND = r"(def \w+|usefixtures)\([^)]*\b(\w*backend|target|default_choice)\b"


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


if MODE == "cuda":
    if not (torch.cuda.is_available() and HAS_TRITON):
        raise pytest.UsageError("The tests on cuda need a GPU, a CUDA build of torch, and Triton.")
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic mode
    BACKENDS = TARGETS = [Backend("triton", "cuda")]
    # A file with no test of a backend may import the C++ extension, or a package that is missing.
    collect_ignore = [
        path.name
        for path in Path(__file__).parent.glob("test_*.py")
        if not re.search(ASKS_FOR_A_BACKEND, path.read_text())
    ]
else:
    from simkernels.backends import cpu

    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    INTERPRETED = [Backend("triton")] if HAS_TRITON else []
    BACKENDS = [Backend("reference"), Backend("cpu"), *INTERPRETED]
    TARGETS = [
        *(backend for backend in BACKENDS if backend.name != "cpu"),
        *(Backend("cpu", instruction_set=name) for name in cpu.instruction_sets()),
    ]
    collect_ignore = ["test_triton_gpu.py", "test_cuda_training.py"]
    collect_ignore += [] if INTERPRETED else ["test_triton_compile.py"]


def hasten_interpreter() -> None:
    """Spares it two chores that take nearly half of its time and change no result."""
    from triton.runtime import interpreter

    # It works out every sum again in 64 bits, for an overflow check that is then skipped.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    # It patches triton.language at every call of a function, though that lasts for the launch.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def pytest_configure(config):
    if Backend("triton") in BACKENDS:
        hasten_interpreter()
        tensor_cores.install()
    torch.set_num_threads(1)
    # torch.empty then gives NaN, so an output that a kernel leaves unwritten cannot pass.
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = True
    # The interpreter computes in NumPy, which warns of infinities that a kernel then discards.
    config.addinivalue_line("filterwarnings", "ignore:::triton.runtime.interpreter")
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:numpy._core.fromnumeric")


def backend_of(item) -> Backend | None:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return next((value for value in parameters.values() if isinstance(value, Backend)), None)


def too_slow_to_interpret(items) -> set:
    cases = defaultdict(list)
    for item in items:
        if backend_of(item) == Backend("triton"):
            cases[item.path, item.originalname].append(item)
    left_out = set()
    for (path, name), group in cases.items():
        left_out.update(item for item in group if item.get_closest_marker("large"))
        if MODE or path.name in FILES_IN_FULL or any(part in name for part in IN_FULL):
            continue
        # By a hash of the whole name, so that each test takes different calls, the same every run.
        group.sort(key=lambda item: zlib.crc32(item.name.encode()))
        left_out.update(group[1 if any(part in name for part in MANY_CALLS) else SAMPLE :])
    return left_out


@pytest.hookimpl(trylast=True)  # after -k, so that a narrow choice of tests is not thinned further
def pytest_collection_modifyitems(config, items):
    if MODE == "cuda":
        left_out = {item for item in items if backend_of(item) is None}
    else:
        left_out = too_slow_to_interpret(items)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    # These take minutes, and at the end they would leave the other workers idle.
    items.sort(key=lambda item: item.path.name != "test_triton_compile.py")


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


@pytest.fixture(params=[backend for backend in BACKENDS if backend.name == "triton"], ids=str)
def triton_backend(request):
    """The `triton` backend alone, in the interpreter or on a GPU."""
    with request.param.in_force() as chosen:
        yield chosen


@pytest.fixture
def default_choice(triton_backend, monkeypatch):
    """Triton because of the device, as a user of a GPU gets it, and not by `use_backend`."""
    monkeypatch.setitem(sk.backends._DEFAULT_FOR_DEVICE, triton_backend.device, "triton")
    monkeypatch.setattr(first_call, "_is_trusted", {})
    monkeypatch.setattr(first_call, "_attempts", Counter())
    monkeypatch.setattr(failures, "_reported", set())
    sk.backends._default.cache_clear()
    sk.backends._share_choice(None)
    with sk.backends.on_backend(None):
        yield triton_backend
    sk.backends._default.cache_clear()


@pytest.fixture
def any_order():
    """Leaves torch's deterministic mode, which the other tests run in."""
    torch.use_deterministic_algorithms(False)
    yield
    torch.use_deterministic_algorithms(True)


@pytest.fixture(params=[True, False], ids=["deterministic", "any_order"])
def either_order(request, any_order):
    torch.use_deterministic_algorithms(request.param)


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone when the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
