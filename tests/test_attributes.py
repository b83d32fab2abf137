"""An assignment that would have no effect is refused, and any other goes through."""

import copy

import pytest
import torch
from batches import draw
from calls import LOSSES, RBF
from torch import nn

import simkernels as sk
from simkernels.integrations import SentenceTransformerLoss


class Annealed(sk.GraphCutLoss):
    def __init__(self):
        super().__init__()
        self.margin = 0.1

    def forward(self, z, labels):
        self.temperature = getattr(self, "epoch", 0) + 1.0
        return super().forward(z, labels) / self.temperature


STRAY = [
    (sk.GraphCutLoss(), "temperature", 0.01, "tau"),
    (sk.GraphCutLoss(), "sigma", 0.01, "tau"),
    (sk.SupConLoss(), "temprature", 0.01, "temperature"),
    (sk.SupConLoss(), "unit_length", False, "temperature"),
    (sk.LogDetLoss(), "reducer", nn.Identity(), "jitter"),
    (sk.SIMLoss(sk.GraphCut(RBF)), "tau", 0.5, "f.similarity.tau"),
    (sk.score.GraphCut(), "reduction", "none", "lamda"),
    (sk.DistributedLoss(sk.SupConLoss()), "temperature", 0.5, "loss.temperature"),
    (SentenceTransformerLoss(nn.Identity(), sk.SupConLoss()), "scale", 20, "loss.temperature"),
    (sk.GraphCut(RBF), "lamda", 0.5, "lam"),
    (sk.CovarianceLogDet(), "similarity", RBF, "jitter"),
    (sk.RBF(), "shift", 1.0, "tau"),
    (sk.Cosine(), "tau", 1.0, "none"),
    (Annealed(), "tua", 0.5, "tau"),
    (Annealed(), "reducer", nn.Identity(), "tau"),
]


@pytest.mark.parametrize(("owner", "name", "value", "listed"), STRAY)
def test_a_misspelt_or_foreign_setting_is_refused_with_the_real_ones(owner, name, value, listed):
    with pytest.raises(AttributeError, match=f"no setting '{name}'.*{listed}"):
        setattr(owner, name, value)
    assert name not in vars(owner)


def test_a_compiled_wrapper_passes_on_a_setting_and_the_refusal_of_a_stray():
    loss = sk.GraphCutLoss()
    wrapper = torch.compile(loss, backend="eager")
    wrapper.tau = 0.3
    assert loss.tau == 0.3
    with pytest.raises(AttributeError, match="no setting 'temperature'"):
        wrapper.temperature = 0.3


@pytest.mark.parametrize("compiles", [False, True])
def test_a_subclass_keeps_attributes_of_its_own_whatever_their_names(compiles):
    loss, (z, labels) = Annealed(), draw(LOSSES[0])
    loss.margin, loss.epoch = 0.2, 3
    run = torch.compile(loss, backend="eager", fullgraph=True) if compiles else loss
    assert run(z, labels) == sk.GraphCutLoss()(z, labels) / 4
    assert copy.deepcopy(loss).temperature == 4


def test_libraries_may_mark_and_wrap_a_loss():
    from accelerate import dispatch_model, hooks

    loss, (z, labels) = sk.GraphCutLoss(), draw(LOSSES[0])
    loss.qconfig, loss._device = None, "cpu"
    dispatch_model(loss, {"": "cpu"})
    hooks.add_hook_to_module(loss, hooks.ModelHook())
    assert loss.hf_device_map == {"": "cpu"}
    assert loss.eval()(z, labels) == sk.GraphCutLoss()(z, labels)
