"""What only a GPU can show. Only `make test-gpu` collects these."""

from concurrent.futures import ThreadPoolExecutor

import calls
import pytest
import torch
from accuracy import assert_close, value_and_gradient
from batches import draw, randn
from calls import DEFAULT_LOSSES, RBF, each

import simkernels as sk
from benchmarks.gpu_syncs import count_syncs
from simkernels.backends import backend_for
from simkernels.backends.contract import Reduction
from simkernels.batch import Batch, Groups

pytestmark = pytest.mark.usefixtures("triton_backend")

FUNCTIONS = [sk.GraphCut(RBF, lam=0.6), sk.FacilityLocation(RBF), sk.LogDet(RBF, jitter=0.5)]
WHOLE = [*DEFAULT_LOSSES, calls.supcon()]
MAIN = [*WHOLE, *map(calls.total_information, FUNCTIONS)]
PAST_32_BITS = 46_400  # its square is above 2^31


def test_a_cuda_tensor_chooses_triton_by_itself():
    # A new thread is outside the use_backend of this test's fixture.
    with ThreadPoolExecutor(1) as pool:
        chosen = pool.submit(backend_for, torch.ones(1, device="cuda")).result()
    assert chosen.__name__ == "simkernels.backends.triton"


@pytest.mark.usefixtures("either_order")
@pytest.mark.parametrize(
    ("n", "width", "classes"), [(4099, 128, 100), (3000, 72, 1500), (1031, 4096, 7)]
)
@each(MAIN)
def test_training_sizes_match_the_reference_in_float64(call, n, width, classes):
    labels = torch.arange(n) % classes
    z = ((randn(n, width) + randn(classes, width, seed=1)[labels]) / width**0.5 / 2).float().cuda()
    with sk.use_backend("reference"):
        want = value_and_gradient(call.run, z.double(), labels)
    # A value may cancel. Its terms are of size 1 in a loss, and 1 for each row in a measure.
    size = max(1 if call in WHOLE else n, want[0].abs().item())
    # Among so many maxima some are tied in float32, so only float64 has one right gradient.
    for rows, tolerances in ((z, (1e-5, 1e-4)), (z.double(), (1e-10, 1e-10))):
        value, gradient = value_and_gradient(call.run, rows, labels)
        assert_close(value, want[0], tolerances[0], size)
        if rows.dtype == torch.float64 or not call.takes_max:
            assert_close(gradient, want[1], tolerances[1], what="gradient")


@pytest.mark.usefixtures("any_order")
@each(MAIN)
def test_a_call_waits_for_the_gpu_only_to_read_labels_and_failures(call):
    z, labels = draw(call, (70, 3, 150, 33), 64, device="cuda")
    host_labels, factors = labels.cpu(), "-LogDet" in call.name

    def step(labels):
        call.run(z.detach().requires_grad_(), labels).backward()

    step(labels)
    assert count_syncs(lambda: step(host_labels)) <= factors
    assert count_syncs(lambda: step(labels)) <= factors + (call not in WHOLE)


@pytest.mark.usefixtures("any_order")
@pytest.mark.parametrize(("n", "width"), [(300, 128), (9000, 384)])
@each(WHOLE)
def test_a_captured_graph_gives_the_loss_of_new_rows_and_labels(call, n, width):
    z, labels = randn(n, width).bfloat16().cuda().requires_grad_(), torch.arange(n).cuda() % 7
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.autograd.grad(call.run(z, labels), z)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        value = call.run(z, labels)
        (gradient,) = torch.autograd.grad(value, z)
    z.detach().copy_(randn(n, width, seed=1))
    labels.copy_(torch.arange(n) ** 2 % 101 - 100)
    graph.replay()
    with sk.use_backend("reference"):
        exact = z.detach().double().requires_grad_()
        want = call.run(exact, labels)
    assert_close(value, want, 1e-5, 10)
    assert_close(gradient, torch.autograd.grad(want, exact)[0], 2**-8, what="gradient")


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("call", [MAIN[-1], calls.supcon()], ids=str)
def test_a_graph_that_would_replay_old_labels_is_refused(call):
    z, labels = draw(call, device="cuda")
    labels = labels.cpu()
    call.run(z, labels)
    with pytest.raises(RuntimeError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        call.run(z, labels)


@pytest.mark.usefixtures("either_order")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("n", "width", "classes"), [(4099, 128, 100), (9001, 768, 3), (40_000, 256, 20_000)]
)
@each([call for call in WHOLE if not call.takes_max])
def test_half_precision_at_training_sizes_is_within_twice_its_rounding(
    call, n, width, classes, dtype
):
    labels = torch.arange(n).cuda() % classes
    z = (randn(n, width).cuda() + randn(classes, width, seed=1).cuda()[labels]).to(dtype)

    def scaled(z, labels):
        return 2**12 * call.run(z, labels)

    with sk.use_backend("reference"):
        want = value_and_gradient(scaled, z.double(), labels)
    value, gradient = value_and_gradient(scaled, z, labels)
    assert_close(value, want[0], 1e-5)
    assert_close(gradient, want[1], 2, (want[1].to(dtype) - want[1]).norm().item(), "gradient")


@each(MAIN)
def test_a_call_runs_in_the_current_stream(call):
    z, labels = draw(call, device="cuda")
    labels, late = labels.cpu(), torch.full_like(z, torch.nan)
    want = value_and_gradient(call.run, z, labels)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel in another stream would overtake this, and read NaN
        got = value_and_gradient(call.run, late.copy_(z), labels)
    torch.cuda.synchronize()
    assert all(map(torch.equal, got, want))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each(MAIN)
def test_a_call_runs_on_the_device_of_its_tensor(call):
    z, labels = draw(call, device="cuda:0")
    want = value_and_gradient(call.run, z, labels)
    value, gradient = value_and_gradient(call.run, z.to("cuda:1"), labels)
    assert value.device == gradient.device == torch.device("cuda:1")
    assert_close(gradient, want[1], 1e-4, what="gradient")


def test_offsets_past_32_bits_reach_the_last_rows():
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GB of free GPU memory")
    n, phi = PAST_32_BITS, RBF.phi
    rows = (randn(n, 8) / 3).float().cuda()
    kernels = backend_for(rows)
    tail = rows[-3:].double().requires_grad_()
    want = torch.exp(-phi.decay * (tail[:, None] - rows.double()).square().sum(2))  # [3, n]
    # Under an upstream gradient equal to the values, each pair counts once in each direction.
    (want_gradient,) = torch.autograd.grad(want, tail, 2 * want.detach())

    values = kernels.pairwise(rows, None, phi)
    assert_close(values[-3:], want, 1e-5)
    assert_close(
        kernels.pairwise_grad(rows, None, phi, values, values)[0][-3:], want_gradient, 1e-4
    )
    del values

    # With one class for each row, the table of maxima is that same matrix.
    groups, grad = Groups.of_sizes(torch.ones(n, dtype=torch.long).numpy()), torch.zeros_like(rows)
    x = Batch(rows, groups, grad)
    table = kernels.class_reduce(x, x, phi, Reduction.MAX, range(n))
    assert_close(table.values[-3:], want, 1e-5)
    kernels.class_reduce_grad(x, x, phi, Reduction.MAX, range(n), table, table.values)
    assert_close(grad[-3:], want_gradient, 1e-4)
    del table
    torch.cuda.empty_cache()


def test_more_classes_than_a_second_grid_axis_could_hold():
    z = randn(2 * 70_000, 4).float().cuda()
    similarities = torch.exp(-RBF.phi.decay * (z[::2] - z[1::2]).double().square().sum(1))
    got = sk.ops.class_logdet(z, torch.arange(len(z)) // 2, RBF, 0.5)
    assert_close(got, (1.5**2 - similarities**2).log(), 1e-5)
