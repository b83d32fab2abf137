"""Losses behave as any torch module does."""

import copy
import io
import pickle

import pytest
import torch
from accuracy import Expected
from batches import draw
from calls import LOSSES, RBF
from torch import nn

import simkernels as sk

CHANGED = [
    sk.GraphCutLoss(tau=0.3, variance_weight=0.2, normalize=False),
    sk.FacilityLocationLoss(tau=0.7),
    sk.LogDetLoss(jitter=0.25, lam=1),
    sk.SupConLoss(0.07),
    sk.SIMLoss(sk.FacilityLocation(sk.ShiftedEuclidean(2), mi="flvmi"), mi_weight=-0.5),
    sk.SIMLoss(sk.SaturatedCoverage(RBF, alpha=0.1)),
    sk.SIMLoss(sk.CovarianceLogDet(0.1)),
    sk.score.FacilityLocation("rbf", 0.8, device="cuda", temperature=0.2),
    sk.score.GraphCut("cosSim", is_cf=True, device="cuda"),
    sk.score.LogDet(device="cuda", is_cf=False),
    sk.DistributedLoss(sk.SupConLoss(0.2)),
]
each_module = pytest.mark.parametrize("loss", CHANGED, ids=lambda loss: type(loss).__name__)


def through_torch_save(loss):
    file = io.BytesIO()
    torch.save(loss, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIERS = {
    "pickle": lambda loss: pickle.loads(pickle.dumps(loss)),
    "torch.save": through_torch_save,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
}


@each_module
@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_of_a_used_loss_has_its_settings_and_its_value(loss, copier):
    z, labels = draw(LOSSES[0])
    value = loss(z.requires_grad_(), labels)
    twin = COPIERS[copier](loss)
    assert type(twin) is type(loss)
    assert repr(twin) == repr(loss)
    assert torch.equal(twin(z, labels), value)


def test_a_deep_copy_shares_no_settings():
    loss = sk.SIMLoss(sk.GraphCut(sk.RBF(tau=2.0)))
    copy.deepcopy(loss).f.similarity.tau = 3.0
    assert loss.f.similarity.tau == 2.0


@each_module
def test_a_loss_prints_as_the_call_that_builds_it(loss):
    names = vars(sk.score) if type(loss).__module__ == sk.score.__name__ else vars(sk)
    z, labels = draw(LOSSES[0])
    assert torch.equal(eval(repr(loss), dict(names))(z, labels), loss(z, labels))


def test_the_settings_show_in_the_print_of_a_model():
    model = nn.ModuleDict({"loss": sk.DistributedLoss(sk.SIMLoss(sk.GraphCut(sk.RBF(2), 0.5)))})
    assert (
        "(loss): DistributedLoss(loss=SIMLoss(f=GraphCut(similarity=RBF(tau=2.0), lam=0.5), "
        "ti_weight=1.0, mi_weight=0.0))"
    ) in str(model)


@each_module
def test_a_loss_holds_no_tensor_and_no_device_and_a_call_leaves_nothing_behind(loss):
    loss = copy.deepcopy(loss)
    before = pickle.dumps(loss)
    loss(*draw(LOSSES[0]))
    assert pickle.dumps(loss) == before
    assert not loss.state_dict()
    assert not any(word in before for word in (b"cuda", b"cpu", b"Tensor", b"_rebuild"))


@pytest.mark.parametrize("call", LOSSES, ids=str)
def test_moving_or_casting_a_loss_changes_nothing(call):
    z, labels = draw(call)
    moved = copy.deepcopy(call.run).to("meta").half().eval()
    Expected.of(call, z, labels).check(moved, z, labels)


def test_hooks_run_and_losses_can_be_told_apart_in_a_set():
    first, second, seen = sk.SupConLoss(), sk.SupConLoss(), []
    first.register_forward_hook(lambda module, arguments, value: seen.append(value))
    assert [first(*draw(LOSSES[0]))] == seen
    assert len(list(nn.ModuleList([first, second]).children())) == 2


BAD_ASSIGNMENTS = [
    (sk.SupConLoss(), "temperature", 0.0),
    (sk.SupConLoss(), "temperature", nn.Parameter(torch.ones(2))),
    (sk.SupConLoss(), "reduction", "sum"),
    (sk.RBF(), "tau", torch.tensor(0.1)),
    (sk.GraphCutLoss(), "tau", float("nan")),
    (sk.GraphCutLoss(), "normalize", "no"),
    (sk.LogDetLoss(), "jitter", -1),
    (sk.SIMLoss(sk.GraphCut(RBF)), "f", RBF),
    (sk.score.GraphCut(), "metric", "cosine"),
    (sk.DistributedLoss(sk.SupConLoss()), "loss", sk.GraphCut(RBF)),
    (sk.DistributedLoss(sk.SupConLoss()), "loss", sk.DistributedLoss(sk.SupConLoss())),
    (sk.LogDet(RBF), "similarity", sk.ShiftedEuclidean()),
    (sk.FacilityLocation(RBF, mi="flvmi"), "temperature", 0.5),
    (sk.RBF(), "tau", 0),
]


@pytest.mark.parametrize(("owner", "name", "value"), BAD_ASSIGNMENTS)
def test_a_bad_assignment_is_refused_and_changes_nothing(owner, name, value):
    before = repr(owner)
    with pytest.raises((ValueError, TypeError), match=name):
        setattr(owner, name, value)
    assert repr(owner) == before


def test_an_assignment_takes_effect_on_the_next_call():
    loss, (z, labels) = sk.SupConLoss(), draw(LOSSES[0])
    loss(z, labels)
    loss.temperature = 0.5
    assert torch.equal(loss(z, labels), sk.SupConLoss(0.5)(z, labels))


def test_a_loss_is_copied_with_a_temperature_that_was_computed():
    logarithm, loss = torch.tensor(-2.0, requires_grad=True), sk.SupConLoss()
    loss.temperature = logarithm.exp()
    assert copy.deepcopy(loss).temperature == logarithm.exp()
    assert loss.temperature.grad_fn is not None
