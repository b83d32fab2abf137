"""A `Predictor` as named arrays, and back."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from simkernels.ciml import training
from simkernels.ciml.linear import Linear
from simkernels.ciml.model import CIML
from simkernels.ciml.predictor import Intake, Predictor, Refinement
from simkernels.ciml.scaling import Scaling, SparseScaling
from simkernels.ciml.separation import Separation
from simkernels.ciml.storage import under
from simkernels.ciml.votes import Exemplars, Votes
from simkernels.files.arrays import Array


def as_arrays(predictor: Predictor) -> dict[str, Array]:
    intake = predictor.intake
    tree = {"never_zero": intake.never_zero, "left_out": intake.left_out}
    tree["offsets"] = predictor.offsets
    tree |= vars(predictor.refinement) if predictor.refinement else {}
    return network_arrays(predictor.module, intake.scalings) | dict(_leaves(tree))


def network_arrays(module: CIML, scalings: Sequence[Scaling | SparseScaling]) -> dict[str, Array]:
    weights = {name: value.cpu().numpy() for name, value in module.state_dict().items()}
    return dict(_leaves({"module": weights, "scaling": dict(enumerate(scalings))}))


def _leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Array]]:
    for name, branch in (tree if isinstance(tree, dict) else vars(tree)).items():
        if isinstance(branch, np.ndarray):
            yield f"{prefix}{name}", branch
        else:
            yield from _leaves(branch, f"{prefix}{name}.")


def from_arrays(
    arrays: dict[str, Array], sizes: Sequence[int], build: Callable[[Intake], CIML]
) -> Predictor:
    """Checks every shape before any memory is spent on the network that a file describes."""
    scalings = [_scaling(under(f"scaling.{index}.", arrays)) for index in range(len(sizes))]
    flags = arrays["never_zero"], arrays["left_out"]
    if not all(scaling.fits(size) for scaling, size in zip(scalings, sizes, strict=True)) or any(
        flag.shape != (len(sizes),) or flag.dtype.kind != "b" for flag in flags
    ):
        raise ValueError("its scaling does not fit its views")
    intake, weights = Intake(scalings, *flags), under("module.", arrays)
    with torch.device("meta"):
        outline = build(intake)
    refinement = None
    if "blend" in arrays:
        separation = Separation(**under("separation.", arrays))
        exemplars = Exemplars(**under("votes.exemplars.", arrays))
        votes = Votes(exemplars, Linear(**under("votes.linear.", arrays)))
        refinement = Refinement(votes, arrays["blend"], separation)
    if not _fits(outline, weights, arrays["offsets"], refinement):
        raise ValueError("its weights do not fit its settings")
    if not all(np.isfinite(v).all() for k, v in arrays.items() if not k.startswith("scaling.")):
        raise ValueError("its weights are not finite")
    with training.isolated(0, torch.device("cpu")):
        module = build(intake)
    module.load_state_dict({name: torch.tensor(v) for name, v in weights.items()})
    return Predictor(intake, module.eval(), arrays["offsets"], refinement)


def _scaling(arrays: dict[str, Array]) -> Scaling | SparseScaling:
    if "columns" not in arrays:
        return Scaling(**arrays)
    own = {name: array for name, array in arrays.items() if "." not in name}
    return SparseScaling(**own, standard=Scaling(**under("standard.", arrays)))


def _fits(
    outline: CIML, weights: dict[str, Array], offsets: Array, refinement: Refinement | None
) -> bool:
    shapes = {name: tuple(v.shape) for name, v in outline.state_dict().items()}
    sizes, classes = outline.view_sizes, outline.n_classes
    if shapes != {name: v.shape for name, v in weights.items()} or offsets.shape != (classes,):
        return False
    return refinement is None or (
        refinement.blend.shape == (3,)
        and refinement.votes.exemplars.fits(len(sizes) * outline.networks.hidden_size, classes)
        and refinement.votes.linear.fits(len(sizes), sum(sizes), classes)
        and refinement.separation.fits(len(sizes), outline.common_dim, outline.unique_dim)
    )
