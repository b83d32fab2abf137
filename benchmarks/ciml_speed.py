"""The timings of docs/ciml.md: python -m benchmarks.ciml_speed {loop,growth}"""

from __future__ import annotations

import argparse
import functools
import math
import statistics

import numpy as np
import torch
from sklearn.preprocessing import StandardScaler

from benchmarks.memory import peak_extra_bytes
from benchmarks.timing import seconds
from simkernels.ciml import CIML, CIMLClassifier
from tests.ciml_plain import PlainCIML

# The shapes of LandUse-21 and of the UCI digits.
THREE_VIEWS, SIX_VIEWS = (20, 59, 40), (240, 76, 216, 47, 64, 6)
CLASSES, ROWS, EPOCHS, TURNS = 21, 1680, 8, 3


def random_data(rows: int, sizes: tuple[int, ...]) -> tuple[list[np.ndarray], np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.random((rows, size), np.float32) for size in sizes], np.arange(rows) % CLASSES


def check_same_loss(sizes: tuple[int, ...]) -> None:
    views, labels = random_data(128, sizes)
    batch = [torch.from_numpy(view) for view in views], torch.from_numpy(labels)
    ours = CIML(sizes, CLASSES, dropout=0)  # The two draw their dropout masks differently.
    plain = PlainCIML(ours)
    torch.manual_seed(0)
    got = ours(*batch).loss
    torch.manual_seed(0)
    torch.testing.assert_close(got, plain(*batch))


def plain_fit(model: PlainCIML, views: list[np.ndarray], labels: np.ndarray, fused: bool) -> None:
    """The same steps as `CIMLClassifier.fit`, but for building the model and keeping a history."""
    defaults = CIMLClassifier()
    scaled = [torch.from_numpy(StandardScaler().fit_transform(np.cbrt(view))) for view in views]
    targets, batches = torch.from_numpy(labels), math.ceil(len(labels) / defaults.batch_size)
    rate, decay = defaults.learning_rate, defaults.weight_decay
    optimiser = torch.optim.AdamW(model.parameters(), rate, weight_decay=decay, fused=fused)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=EPOCHS * batches)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(labels)).tensor_split(batches):
            optimiser.zero_grad()
            model([view[rows] for view in scaled], targets[rows]).backward()
            optimiser.step()
            schedule.step()


def loop() -> None:
    print("| Views | fit, s | plain loop, s | ratio | with fused AdamW, s | ratio |")
    for sizes in (THREE_VIEWS, SIX_VIEWS):
        check_same_loss(sizes)
        data = random_data(ROWS, sizes)
        turns = []
        for _ in range(TURNS):  # In turns, so that a slow spell falls on all alike.
            fits = [functools.partial(CIMLClassifier(epochs=EPOCHS).fit, *data)]
            for fused in (False, True):
                model = PlainCIML(CIML(sizes, CLASSES))
                fits.append(functools.partial(plain_fit, model, *data, fused))
            turns.append([seconds(fit) for fit in fits])
        ours, *plains = map(statistics.median, zip(*turns, strict=True))
        cells = " | ".join(f"{plain:.2f} | {ours / plain:.2f}" for plain in plains)
        print(f"| {len(sizes)} | {ours:.2f} | {cells} |")


def one_epoch(rows: int) -> tuple[float, float]:
    """The seconds and the peak extra MB of a fit."""
    fit = functools.partial(CIMLClassifier(epochs=1).fit, *random_data(rows, THREE_VIEWS))
    times = []
    peak = peak_extra_bytes(lambda: times.append(seconds(fit)), "cpu")
    return times[0], math.nan if peak is None else peak / 1e6


def growth() -> None:
    one_epoch(ROWS)  # loads what torch imports on first use
    print("| Samples | one epoch, s | µs a sample | peak extra memory, MB |")
    for rows in (12_500, 50_000, 200_000):
        time, megabytes = one_epoch(rows)
        print(f"| {rows:,} | {time:.2f} | {1e6 * time / rows:.0f} | {megabytes:.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["loop", "growth"])
    torch.set_num_threads(1)
    {"loop": loop, "growth": growth}[parser.parse_args().table]()
