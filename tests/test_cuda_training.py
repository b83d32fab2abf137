"""The losses in a training step on CUDA: compiled, captured, checkpointed and under NCCL.

Only `make test-gpu` collects these. The backend is left to the device, as users leave it.
"""

from dataclasses import replace
from functools import partial

import calls
import pytest
import torch
import torch.distributed as dist
from accuracy import Expected, assert_matches_formula
from batches import draw
from calls import DEFAULT_LOSSES, each
from torch.utils.checkpoint import checkpoint

import simkernels as sk
from simkernels.verify import first_call

pytestmark = [
    pytest.mark.usefixtures("default_choice"),
    pytest.mark.filterwarnings("error:simkernels is running"),
]

SUPCON = calls.supcon()
LOSSES = [*DEFAULT_LOSSES, SUPCON]
# As many rows in each, so that a compiled graph meets new labels and no new shape.
SIZES = [(7, 1, 12, 2, 5), (13, 14), (3,) * 9, (20, 7)]


def compiled(run, **options):
    """`run` between exact ops, so that the graph holds more than the call."""
    torch.compiler.reset()
    return torch.compile(
        lambda z, labels: 2 * run(2 * z / 2, labels) / 2, fullgraph=True, **options
    )


def assert_right_on_new_labels(call, run):
    for seed, sizes in enumerate(SIZES):
        torch.compiler.cudagraph_mark_step_begin()
        assert_matches_formula(replace(call, run=run), *draw(call, sizes, device="cuda", seed=seed))
    assert set(first_call._is_trusted.values()) == {True}


@pytest.mark.usefixtures("any_order")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@each(LOSSES)
def test_a_loss_under_torch_compile_follows_its_labels(call, mode):
    assert_right_on_new_labels(call, compiled(call.run, mode=mode))


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    if not dist.is_nccl_available():
        pytest.skip("needs NCCL")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_distributed_loss_runs_over_nccl(is_compiled):
    for call in LOSSES:
        loss = sk.DistributedLoss(call.run)
        assert_right_on_new_labels(call, compiled(loss) if is_compiled else loss)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_backward_thread_runs_the_pass_again_on_the_chosen_backend(use_reentrant):
    seen = []

    def model(z, labels):
        seen.append(sk.backends.backend_for(z).__name__)
        return SUPCON.run(z, labels)

    z, labels = draw(SUPCON, device="cuda")
    step = partial(checkpoint, model, z.requires_grad_(), labels, use_reentrant=use_reentrant)
    with sk.use_backend("reference"):
        step().backward()
    step().backward()
    assert seen == 2 * ["simkernels.backends.reference"] + 2 * ["simkernels.backends.triton"]


def test_a_first_call_may_be_captured():
    z, labels = draw(SUPCON, device="cuda")
    with sk.use_backend("triton"):  # compiles the kernels, and checks nothing
        SUPCON.run(z, labels)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        value = SUPCON.run(z, labels)
    graph.replay()
    Expected.of(SUPCON, z, labels).check_value(value)
    assert not first_call._attempts
    SUPCON.run(z, labels)
    assert list(first_call._is_trusted.values()) == [True]
