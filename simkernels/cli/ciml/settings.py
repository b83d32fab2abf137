"""From the options to a classifier."""

import ast

import simkernels as sk
from simkernels.ciml import CIMLClassifier, checks
from simkernels.cli.ciml.options import Sim, Training

_LOSSES = {
    Sim.graph_cut: sk.GraphCutLoss,
    Sim.facility_location: sk.FacilityLocationLoss,
    Sim.logdet: sk.LogDetLoss,
}
_WITH_OWN_OPTION = {"view_sizes", "epochs", "random_state", "sim_loss", "device", "verbose"}


def classifier(options: Training) -> CIMLClassifier:
    checks.device(options.device)
    sim_loss = _LOSSES[options.sim]() if options.sim else None
    model = CIMLClassifier(device=options.device, sim_loss=sim_loss)
    model.set_params(epochs=options.epochs or model.epochs)
    known = sorted(model.get_params().keys() - _WITH_OWN_OPTION)
    for setting in options.settings or ():
        name, _, text = setting.partition("=")
        if name not in known:
            raise ValueError(f"--set {setting}: the settings are {', '.join(known)}.")
        try:
            is_word = (name, text) == ("class_weight", "balanced")
            model.set_params(**{name: text if is_word else ast.literal_eval(text)})
        except (ValueError, SyntaxError) as error:
            raise ValueError(f"--set {setting}: write a number, or a list as [64,32].") from error
    return model
