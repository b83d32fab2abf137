"""The check of each first call on Triton, and the way back to `reference`.

Without a GPU, the interpreter is made the default for CPU tensors, as Triton is for CUDA's.
"""

import contextvars
import warnings
from collections import Counter
from dataclasses import replace
from functools import partial

import calls
import pytest
import torch
import torch.distributed as dist
from accuracy import Expected, assert_matches_formula, value_and_gradient
from batches import draw, randn
from calls import RBF, each
from ranks import LOOPBACK
from torch.utils.checkpoint import checkpoint

import simkernels as sk
from simkernels import backends
from simkernels.verify import first_call, samples

pytestmark = pytest.mark.filterwarnings("error:simkernels is running")

SUPCON, CUT = calls.supcon(), calls.total_information(sk.GraphCut(RBF, lam=0.6))
SUMS = calls.class_sums(RBF)
# One for each way in.
WAYS_IN = [SUPCON, CUT, SUMS, calls.per_pair(calls.SOFT_COVER), calls.PAIRWISE[-1]]
WAYS_IN += [calls.infonce(), calls.with_reference(sk.SupConLoss(reduction="none"))]


class Kernels:
    """Triton as a user gets it, with faults to plant."""

    def __init__(self, device, monkeypatch):
        from simkernels.backends.triton.launch import Kernel

        self.device, self.launches, self.checks = device, Counter(), 0
        self.error, self.failing, self.gain = None, (), 1.0
        launch, check = Kernel.launch, first_call._check

        def faulty(kernel, programs, like, /, **arguments):
            self.launches[kernel.name] += 1
            if "gain" in arguments:
                arguments["gain"] *= self.gain
            if self.error is None or (self.failing and kernel.name not in self.failing):
                return launch(kernel, programs, like, **arguments)
            with monkeypatch.context() as patch:
                patch.setattr(kernel._jit, "run", self.fail)
                patch.setattr(kernel, "_compiled", {})
                patch.setattr(kernel, "_failures", {})
                return launch(kernel, programs, like, **arguments)

        def counted(*arguments):
            self.checks += 1
            return check(*arguments)

        monkeypatch.setattr(Kernel, "launch", faulty)
        monkeypatch.setattr(first_call, "_check", counted)

    def fail(self, **arguments):
        raise self.error

    def draw(self, call, sizes=(7, 1, 6), **options):
        return draw(call, sizes, device=self.device, **options)

    def are_used_by(self, call, *batch) -> bool:
        self.launches.clear()
        assert_matches_formula(call, *batch)
        return bool(self.launches)


@pytest.fixture
def kernels(default_choice, monkeypatch):
    return Kernels(default_choice.device, monkeypatch)


def one_warning(function, match):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    (message,) = [str(w.message) for w in caught if "simkernels" in str(w.message)]
    assert match in message and "simkernels check" in message


@each(WAYS_IN)
def test_sound_kernels_are_checked_once_and_then_used(kernels, call):
    for _ in range(2):
        assert kernels.are_used_by(call, *kernels.draw(call))
    assert kernels.checks == 1


def test_each_dtype_and_tf32_setting_has_its_own_check(kernels):
    z, labels = kernels.draw(CUT)
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.float32):
        CUT.run(z.to(dtype), labels)
    torch.set_float32_matmul_precision("high")
    try:
        CUT.run(z, labels)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert kernels.checks == len(first_call._is_trusted) == 5


@each(WAYS_IN)
def test_a_wrong_kernel_is_left_for_good_with_one_warning(kernels, call):
    kernels.gain, batch = 1.02, kernels.draw(call)
    one_warning(lambda: assert_matches_formula(call, *batch), "was off by")
    assert not kernels.are_used_by(call, *batch)


@pytest.mark.parametrize("gain", [1.2, float("nan")])
def test_a_wrong_kernel_is_found_in_half_precision(kernels, gain):
    kernels.gain, batch = gain, kernels.draw(CUT, dtype=torch.bfloat16)
    one_warning(lambda: assert_matches_formula(CUT, *batch), "GraphCut in torch.bfloat16")


def test_a_wrong_factorisation_is_found(kernels, monkeypatch):
    def wrong(*arguments):
        return 1.1 * backends.reference.cholesky_logdet(*arguments)

    monkeypatch.setattr("simkernels.backends.triton.cholesky_logdet", wrong)
    matrices = 3 * torch.eye(4, device=kernels.device).expand(2, 4, 4)
    one_warning(lambda: sk.ops.cholesky_logdet(matrices), "cholesky_logdet")
    assert torch.allclose(sk.ops.cholesky_logdet(matrices).exp().cpu(), torch.tensor(3.0**4))


def test_a_machine_that_compiles_nothing_warns_once_for_all_calls(kernels):
    kernels.error = RuntimeError("Failed to find C compiler.")

    def run_all():
        for call in WAYS_IN:
            assert_matches_formula(call, *kernels.draw(call))

    one_warning(run_all, "Failed to find C compiler")
    assert not any(kernels.are_used_by(call, *kernels.draw(call)) for call in WAYS_IN)


@each([SUPCON, SUMS])
def test_a_kernel_that_fails_after_the_check_is_left_too(kernels, call):
    batch = kernels.draw(call)
    assert kernels.are_used_by(call, *batch)
    kernels.error = RuntimeError("out of resource: shared memory")
    one_warning(lambda: assert_matches_formula(call, *batch), "shared memory")
    assert not kernels.are_used_by(call, *batch)


@each(WAYS_IN)
def test_a_kernel_that_first_fails_in_a_backward_pass_leaves_the_right_gradient(kernels, call):
    z, labels = kernels.draw(call)

    def breaks_after_forward(z, labels):
        value = call.run(z, labels)
        kernels.error = RuntimeError("ptxas failed")
        return value

    expected = Expected.of(call, z, labels)
    one_warning(lambda: expected.check(breaks_after_forward, z, labels), "ptxas failed")


def test_triton_is_not_second_guessed_when_asked_for(kernels):
    kernels.gain, (z, labels) = 2.0, kernels.draw(CUT)
    with sk.use_backend("triton"):
        value = CUT.run(z.requires_grad_(), labels)
        assert value.item() == pytest.approx(2 * Expected.of(CUT, z, labels).value.item(), 1e-5)
        kernels.error = RuntimeError("ptxas failed")
        with pytest.raises(RuntimeError, match="ptxas failed"):
            CUT.run(z, labels)
    with pytest.raises(RuntimeError, match="ptxas failed"):
        value.backward()
    assert kernels.checks == 0


def test_errors_that_are_no_kernels_fault_reach_the_caller(kernels):
    z, labels = kernels.draw(CUT)
    with pytest.raises(ValueError, match="labels has 3 entries"):
        CUT.run(z, labels[:3])
    kernels.error = torch.OutOfMemoryError("CUDA out of memory.")
    with pytest.raises(torch.OutOfMemoryError):
        CUT.run(z, labels)
    kernels.error = None
    assert kernels.are_used_by(CUT, z, labels)


def test_a_batch_that_shows_nothing_puts_the_check_off_but_not_for_ever(kernels):
    kernels.gain, (z, labels) = 2.0, kernels.draw(CUT)
    assert CUT.run(z * torch.inf, labels).isnan()
    assert CUT.run(z[:0], labels[:0]) == 0
    one_warning(lambda: assert_matches_formula(CUT, z, labels), "was off by")
    kernels.checks = 0
    for _ in range(first_call.MAX_ATTEMPTS + 2):
        SUPCON.run(z[:1], labels[:1])
    assert kernels.checks == first_call.MAX_ATTEMPTS


HARD_ROWS = {
    "tied": lambda z: z.sign(),
    "collapsed": lambda z: 1 + 1e-3 * z,
    "equal": lambda z: 1 + 0 * z,
    "far_apart": lambda z: 40 * z,
    "tiny": lambda z: 1e-6 * z,
}
DELICATE = [
    SUPCON,
    calls.default_loss(sk.FacilityLocationLoss()),
    calls.total_correlation(sk.GraphCut(RBF)),
    calls.total_correlation(sk.LogDet(RBF, jitter=1e-6)),
    calls.class_max(calls.DOT),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("rows", HARD_ROWS)
@each(DELICATE)
def test_hard_input_raises_no_alarm(kernels, call, rows, dtype):
    for sizes in ((9, 1, 14), (6,)):
        first_call._is_trusted.clear()
        z, labels = kernels.draw(CUT, sizes)
        call.run(HARD_ROWS[rows](z).to(dtype), labels)


def test_the_sample_is_small_and_has_pairs_of_several_classes(triton_backend):
    labels = torch.cat([torch.full((500,), -100), torch.zeros(500), torch.arange(4000) % 2000])
    z = labels[:, None].to(triton_backend.device)
    rows, ids = samples.labelled_rows(z, labels)
    counts = rows.unique(return_counts=True)[1]
    assert rows[:, 0].tolist() == ids.tolist() and ids.min() == 0
    assert len(ids) == samples.ROWS and len(counts) > 100 and counts.median() == 2
    assert samples.labelled_rows(z.view(-1, 4, 1), None)[0].shape == (samples.ROWS // 4, 4, 1)


def test_the_check_leaves_no_trace_on_random_numbers_or_on_the_graph(kernels):
    class Drawing(sk.SupConLoss):
        def evaluate(self, batch):
            torch.rand(1, device=batch.rows.device)
            return super().evaluate(batch)

    z, labels = kernels.draw(SUPCON)
    z.requires_grad_().register_hook(lambda grad: pytest.fail("a gradient reached the caller"))

    def after_a_call():
        torch.manual_seed(0)
        Drawing()(z, labels)
        return torch.rand(3).tolist() + torch.rand(3, device=z.device).tolist()

    assert after_a_call() == after_a_call()
    assert list(first_call._is_trusted.values()) == [True]


def under_autocast(run, z, labels):
    with torch.autocast(z.device.type, torch.bfloat16):
        return run(z, labels)


def after_inference(run, z, labels):
    with torch.inference_mode():
        run(z.clone(), labels)
    return run(z, labels)


def compiled(run, z, labels):
    torch.compiler.reset()
    return torch.compile(lambda *batch: run(*batch), backend="aot_eager", fullgraph=True)(z, labels)


SETTINGS = {
    "autocast": under_autocast,
    "inference": after_inference,
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "compiled": compiled,
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("gain", [1.0, 2.0])
def test_the_check_works_wherever_the_first_call_is_made(kernels, setting, gain):
    kernels.gain, batch = gain, kernels.draw(SUPCON)
    step = partial(
        Expected.of(SUPCON, *batch).check, partial(SETTINGS[setting], SUPCON.run), *batch
    )
    step() if gain == 1 else one_warning(step, "was off by")
    assert kernels.checks == 1
    assert list(first_call._is_trusted.values()) == [gain == 1]


def test_the_check_waits_until_a_capture_is_over(kernels, monkeypatch):
    batch = kernels.draw(SUPCON)
    with monkeypatch.context() as patch:
        patch.setattr(first_call, "is_capturing", lambda tensor: True)
        assert kernels.are_used_by(SUPCON, *batch) and kernels.checks == 0
    assert kernels.are_used_by(SUPCON, *batch) and kernels.checks == 1


def test_checkpointing_runs_the_pass_again_on_the_chosen_backend(kernels):
    def model(z, labels):
        # In an empty context, as CUDA's backward threads are.
        is_again = torch._C._current_graph_task_id() >= 0
        context = contextvars.Context() if is_again else contextvars.copy_context()
        return context.run(SUPCON.run, z, labels)

    z, labels = randn(9, 4).float().to(kernels.device), torch.arange(9) % 3
    with sk.use_backend("reference"):
        with sk.use_backend("triton"):
            pass
        got = value_and_gradient(partial(checkpoint, model, use_reentrant=False), z, labels)
    assert not kernels.launches
    Expected.of(SUPCON, z, labels).check_gradient(got[1])
    value_and_gradient(partial(checkpoint, model, use_reentrant=False), z, labels)
    assert kernels.launches


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
@each([*calls.DEFAULT_LOSSES, SUPCON])
def test_a_shard_is_checked_on_its_own(kernels, call):
    call = replace(call, run=sk.DistributedLoss(call.run))
    assert kernels.are_used_by(call, *kernels.draw(call))
    assert list(first_call._is_trusted.values()) == [True]
