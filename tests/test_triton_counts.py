"""What a training step asks of an H100, counted without one.

The tensors are on the meta device, which has no values, so a wait for the device would raise.
"""

import copy
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import simkernels as sk

# These only allocate memory, give another view of it, or compare dtypes.
WITHOUT_LAUNCH = {"new_empty", "empty_like", "detach", "view", "split_with_sizes", "promote_types"}


class Launch(NamedTuple):
    name: str
    programs: int
    arguments: dict


class Step(TorchDispatchMode):
    """The launches and the torch ops of a loss, forward and backward."""

    def __init__(self):
        super().__init__()
        self.launches, self.ops = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert all(arg.is_meta for arg in args if isinstance(arg, torch.Tensor)), "an upload"
        if (name := op.overloadpacket.__name__) not in WITHOUT_LAUNCH:
            self.ops.append(name)
        return op(*args, **(kwargs or {}))


@pytest.fixture
def count(triton_backend, any_order, monkeypatch):
    from simkernels.backends import triton
    from simkernels.backends.triton import device
    from simkernels.backends.triton.launch import Kernel
    from simkernels.backends.triton.losses.plan import plan_for

    step = Step()
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)  # it refuses "meta"
    monkeypatch.setattr(triton, "takes", lambda tensor: True)
    monkeypatch.setattr(device, "INTERPRETED", False)
    monkeypatch.setattr(device, "describe", lambda _: device.Device(90, processors=132))
    monkeypatch.setattr(
        Kernel,
        "launch",
        lambda kernel, programs, _, /, **arguments: step.launches.append(
            Launch(kernel.name, programs, arguments)
        ),
    )

    def run(loss, n=4096, width=128, dtype=torch.bfloat16):
        is_paired = isinstance(loss, sk.InfoNCELoss)
        with torch.device("meta"):
            sets = [torch.empty(n, width, dtype=dtype).requires_grad_() for _ in range(2)]
            labels, upstream = torch.empty(n, dtype=torch.long), torch.empty(())
        loss = copy.deepcopy(loss).to("meta")
        with step:
            value = loss(sets[0], sets[1] if is_paired else labels)
            torch.autograd.grad(value, [*sets[: 1 + is_paired], *loss.parameters()], upstream)
        return step

    yield run
    plan_for.cache_clear()


FUSED = pytest.mark.parametrize(
    "loss", [sk.GraphCutLoss(), sk.SupConLoss()], ids=lambda loss: type(loss).__name__
)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("n", [256, 4096])
@FUSED
def test_a_step_is_four_launches_and_no_other_work(count, loss, n, dtype):
    step = count(loss, n, dtype=dtype)
    assert len(step.launches) <= 4
    assert step.ops == []


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("temperature", [0.05, 0.01])
def test_a_step_of_two_towers_adds_only_a_copy(count, temperature, symmetric):
    step = count(sk.InfoNCELoss(temperature, symmetric))
    assert len(step.launches) <= 4
    assert step.ops == ["cat"]


@pytest.mark.parametrize("make", [sk.SupConLoss, sk.InfoNCELoss])
def test_a_learned_temperature_stays_on_the_device(count, make):
    step = count(make(torch.nn.Parameter(torch.tensor(0.05))))
    assert len(step.launches) <= 4
    assert set(step.ops) <= {"cat"}


@pytest.mark.parametrize(("n", "width"), [(256, 128), (4096, 768), (65_536, 128)])
@pytest.mark.parametrize(
    "loss",
    [sk.GraphCutLoss(), sk.FacilityLocationLoss(), sk.LogDetLoss(), sk.SupConLoss(0.01)],
    ids=lambda loss: type(loss).__name__,
)
def test_no_loss_waits_for_the_device_or_uploads(count, loss, n, width):
    names = [launch.name for launch in count(loss, n, width).launches]
    assert (names[0], names[-1]) == ("pack", "unpack")


@FUSED
def test_wide_rows_make_few_atomic_additions(count, loss):
    adding = [launch for launch in count(loss, width=768).launches if "DEPTH" in launch.arguments]
    atomics = sum(
        programs * arguments["ROWS"] * arguments["DEPTH"]
        for _, programs, arguments in adding
        if arguments["grad"] is not None
    )
    assert 4096 * 768 <= atomics < 10_000_000


@FUSED
def test_half_precision_rows_take_one_pass_for_each_product(count, loss):
    assert not any(launch.arguments["SPLIT"] for launch in count(loss).launches)


@FUSED
def test_a_small_batch_has_a_program_for_each_tile(count, loss):
    for name, programs, arguments in count(loss, 256).launches:
        if name == "walk_pairs":
            assert programs * arguments["ROWS"] * arguments["COLUMNS"] == 256**2
            assert arguments["RESIDENT"]
