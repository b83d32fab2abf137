"""The training loop, and running a trained model over many rows."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import OneCycleLR

from simkernels.checks import non_negative, positive
from simkernels.ciml import checks
from simkernels.ciml.layers import SparseLinear
from simkernels.ciml.model import CIML
from simkernels.ciml.samples import Samples
from simkernels.files.arrays import Array

ROWS_PER_PREDICTION = 1024
# A sparse view's first layer takes plain SGD steps, this many times the learning rate. They touch
# only the batch's columns, and unlike Adam's they leave a rare column's weights small.
SPARSE_RATE_FACTOR = 300


@dataclass(frozen=True)
class Recipe:
    """The settings of `CIMLClassifier` that the training loop takes."""

    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    mixup: float
    view_dropout: float

    def __post_init__(self) -> None:
        checks.count("epochs", self.epochs)
        checks.count("batch_size", self.batch_size, least=2)
        positive("learning_rate", self.learning_rate)
        non_negative("weight_decay", self.weight_decay)
        non_negative("mixup", self.mixup)
        checks.share("view_dropout", self.view_dropout)


class Encoded(NamedTuple):
    """What a trained network makes of n samples, in float64 on the host."""

    logits: Array  # [n, K]
    z: Array  # [n, common_dim + V * unique_dim]
    codes: Array  # [V, n, common_dim + unique_dim]: each view's f_i, and the mean of its Z_u
    linear: Array  # [V, n, hidden_sizes[0]]: a linear image of each view
    hidden: Array  # [V, n, H], and 0 for a missing view
    present: Array  # [V, n]


@contextlib.contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch on the CPU and on `device`, and restores both afterwards."""
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type):
        # torch.manual_seed would also seed the devices that are not restored.
        torch.default_generator.manual_seed(seed)
        if devices:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


@contextlib.contextmanager
def isolated(seed: int, device: torch.device) -> Iterator[None]:
    """Seeded, with autograd and in float32, whatever the caller's mode."""
    try:
        # Autocast around a whole loop would keep using its copy of the first step's weights.
        no_autocast = torch.autocast(device.type, enabled=False)
        with _seeded(seed, device), torch.inference_mode(False), torch.enable_grad(), no_autocast:
            yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "CPUAllocator" not in str(error):
            raise
        raise MemoryError(
            "The network does not fit in memory. Lower hidden_sizes, classifier_size, common_dim, "
            "unique_dim or batch_size."
        ) from error


def reserve(build: Callable[[], CIML], device: torch.device) -> None:
    """Asks for the weights' memory at once. In pieces, Linux would grant it and then kill us."""
    with torch.device("meta"):
        count = sum(weights.numel() for weights in build().parameters())
    torch.empty(4, count, device=device)  # the weights, their gradients and AdamW's two moments


def train(
    model: CIML, samples: Samples, labels: Array, weights: Array, recipe: Recipe
) -> Iterator[dict[str, float]]:
    """Trains with AdamW on a one-cycle schedule, and yields each epoch's mean of every term."""
    # Batches of even size, so that the last is never a single row.
    batches = min(math.ceil(len(samples) / recipe.batch_size), len(samples) // 2)
    schedules = _schedules(model, recipe, int(recipe.epochs) * batches)
    device = model.train().columns.device
    rng = np.random.default_rng(int(torch.randint(2**62, ())))
    for epoch in range(1, recipe.epochs + 1):
        records = []
        for rows in np.array_split(rng.permutation(len(samples)), batches):
            batch, targets = samples.batch(rows), np.zeros((len(rows), model.n_classes), np.float32)
            targets[np.arange(len(rows)), labels[rows]] = weights[rows]
            if recipe.mixup:
                shares = rng.beta(recipe.mixup, recipe.mixup, len(rows))
                batch, targets = batch.mixed(targets, np.minimum(shares, 1 - shares))
            batch = batch.without(rng.random(batch.present.shape) < recipe.view_dropout)
            views, present = batch.tensors(device, torch.float32)
            truth = torch.from_numpy(labels[rows]).to(device)
            output = model(views, truth, present, torch.from_numpy(targets).to(device))
            output.loss.backward()
            for schedule in schedules:
                schedule.optimizer.step()
                schedule.optimizer.zero_grad()
                schedule.step()
            with torch.no_grad():
                accuracy = (output.logits.argmax(dim=1) == truth).float().mean()
                records.append(torch.stack([output.loss, accuracy, *output.terms.values()]))
        means = torch.stack(records).mean(dim=0).tolist()
        # The loss does not show what the epoch's last step did to the weights.
        totals = torch.stack([tensor.sum().float() for tensor in model.state_dict().values()])
        if not (math.isfinite(means[0]) and totals.isfinite().all()):
            raise ValueError(
                f"The loss or a weight is not finite in epoch {epoch}. Lower learning_rate."
            )
        yield dict(zip(["loss", "accuracy", *output.terms], means, strict=True))


def _schedules(model: CIML, recipe: Recipe, steps: int) -> list[OneCycleLR]:
    rate, decay = float(recipe.learning_rate), float(recipe.weight_decay)
    sparse = _sparse_weights(model)
    dense = [tensor for tensor in model.parameters() if id(tensor) not in sparse]
    adam = torch.optim.AdamW(dense, rate, weight_decay=decay, fused=True)
    schedules = [OneCycleLR(adam, rate, steps)]
    if sparse:
        sgd = torch.optim.SGD(sparse.values(), foreach=False)
        schedules.append(OneCycleLR(sgd, SPARSE_RATE_FACTOR * rate, steps, cycle_momentum=False))
    return schedules


def _sparse_weights(model: CIML) -> dict[int, Tensor]:
    """By their ids."""
    layers = (layer for layer in model.modules() if isinstance(layer, SparseLinear))
    return {id(layer.weight): layer.weight for layer in layers}


def _converted(model: CIML, dtype: torch.dtype) -> CIML:
    """A copy in `dtype`. It shares the sparse layers' large weights, which sum row by row."""
    shared = _sparse_weights(model)
    twin = copy.deepcopy(model, dict(shared))
    for tensor in chain(twin.parameters(), twin.buffers()):
        if tensor.is_floating_point() and id(tensor) not in shared:
            tensor.data = tensor.data.to(dtype)
    return twin


def encode_in_pieces(model: CIML, samples: Samples) -> Iterator[tuple[Samples, Encoded]]:
    device = model.columns.device
    # In float32 the last digits would depend on a row's place in its batch. MPS has no float64.
    dtype = torch.float32 if device.type == "mps" else torch.float64
    model = _converted(model, dtype).eval()
    for start in range(0, len(samples), ROWS_PER_PREDICTION):
        piece = samples[start : start + ROWS_PER_PREDICTION]
        views, present = piece.tensors(device, dtype)
        with torch.no_grad():
            layers = model.layers(views, present)
        codes = torch.cat([layers.f, layers.mean[1:, :, : model.unique_dim]], dim=2)
        hidden = layers.hidden * present[..., None]
        tensors = layers.logits, layers.z, codes, layers.linear, hidden
        arrays = [tensor.cpu().double().numpy() for tensor in tensors]
        yield piece, Encoded._make([*arrays, piece.present])


def encode(model: CIML, samples: Samples) -> Encoded:
    logits, z, *by_view = zip(*(part for _, part in encode_in_pieces(model, samples)), strict=True)
    return Encoded(np.vstack(logits), np.vstack(z), *(np.hstack(parts) for parts in by_view))
