"""The training loop, and running a trained model over many rows."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from simkernels.checks import non_negative, positive
from simkernels.ciml import checks
from simkernels.ciml.model import CIML

ROWS_PER_PREDICTION = 4096


@dataclass(frozen=True)
class Samples:
    """Scaled views with their gaps filled. They stay on the CPU, and batches go to the device."""

    views: list[Tensor]  # [N, d_i]
    present: Tensor  # [V, N]

    def __len__(self) -> int:
        return self.present.shape[1]

    def take(self, rows: Tensor, device: torch.device) -> tuple[list[Tensor], Tensor]:
        views = [view.index_select(0, rows).to(device) for view in self.views]
        return views, self.present.index_select(1, rows).to(device)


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
    model: CIML,
    samples: Samples,
    labels: Tensor,
    *,
    epochs: int,
    batch_size: int,
    learning_rate: float,
    weight_decay: float,
) -> Iterator[dict[str, float]]:
    """Trains with AdamW on a one-cycle schedule, and yields each epoch's mean of every term."""
    epochs = checks.count("epochs", epochs)
    rate = positive("learning_rate", learning_rate)
    decay = non_negative("weight_decay", weight_decay)
    # Batches of even size, so that the last is never a single row.
    batches = math.ceil(len(samples) / checks.count("batch_size", batch_size, least=2))
    batches = min(batches, len(samples) // 2)
    optimiser = torch.optim.AdamW(model.parameters(), rate, weight_decay=decay, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=epochs * batches)
    device = model.train().columns.device
    for epoch in range(1, epochs + 1):
        records = []
        for rows in torch.randperm(len(samples)).tensor_split(batches):
            views, present = samples.take(rows, device)
            truth = labels.index_select(0, rows).to(device)
            output = model(views, truth, present)
            output.loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            with torch.no_grad():
                accuracy = (output.logits.argmax(dim=1) == truth).float().mean()
                records.append(torch.stack([output.loss, accuracy, *output.terms.values()]))
        means = torch.stack(records).mean(dim=0).tolist()
        # The loss does not show what the epoch's last step did to the weights.
        weights = model.state_dict().values()
        if not (math.isfinite(means[0]) and all(w.isfinite().all() for w in weights)):
            raise ValueError(
                f"The loss or a weight is not finite in epoch {epoch}. Lower learning_rate."
            )
        yield dict(zip(["loss", "accuracy", *output.terms], means, strict=True))


@torch.no_grad()
def infer(model: CIML, samples: Samples, field: str) -> Tensor:
    """The "logits" or the "z" of every sample, on the CPU."""
    device = model.columns.device
    # In float32 the last digits would depend on a row's place in its batch. MPS has no float64.
    dtype = torch.float32 if device.type == "mps" else torch.float64
    model = copy.deepcopy(model).to(dtype).eval()
    pieces = []
    for rows in torch.arange(len(samples)).split(ROWS_PER_PREDICTION):
        views, present = samples.take(rows, device)
        output = model([view.to(dtype) for view in views], present=present)
        pieces.append(getattr(output, field).cpu())
    return torch.cat(pieces)
