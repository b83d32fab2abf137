"""CIML's fit beside a plain loop, and how CIML and the report grow with their input."""

from __future__ import annotations

import math
import statistics
from functools import partial

import numpy as np
import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from sklearn.preprocessing import StandardScaler

from benchmarks.memory import peak_extra_bytes
from benchmarks.shapes import Shape
from benchmarks.timing import Step, seconds
from simkernels.analysis import geometry_report
from simkernels.ciml import CIML, CIMLClassifier
from tests.ciml_plain import PlainCIML

# The shapes of LandUse-21 and of the UCI digits.
THREE_VIEWS, SIX_VIEWS = (20, 59, 40), (240, 76, 216, 47, 64, 6)
CLASSES, ROWS, EPOCHS, TURNS = 21, 1680, 4, 3
# One training of `CIML` as it comes, which is what the plain loop does.
NETWORK_ALONE = {"holdout": 0.0, "mixup": 0.0, "view_dropout": 0.0, "mine_weight": 0.01}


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


@pytest.mark.parametrize("sizes", [THREE_VIEWS, SIX_VIEWS], ids=len)
def test_ciml_loop(benchmark: BenchmarkFixture, sizes: tuple[int, ...]) -> None:
    torch.set_num_threads(1)
    check_same_loss(sizes)
    data = random_data(ROWS, sizes)
    plain: dict[bool, list[float]] = {False: [], True: []}

    def let_the_others_run() -> None:  # in turns, so that a slow spell falls on all alike
        for fused, times in plain.items():
            times.append(seconds(partial(plain_fit, PlainCIML(CIML(sizes, CLASSES)), *data, fused)))

    fit = partial(CIMLClassifier(epochs=EPOCHS, **NETWORK_ALONE).fit, *data)
    benchmark.pedantic(fit, setup=let_the_others_run, rounds=TURNS)
    benchmark.extra_info.update(
        kind="ciml",
        views=len(sizes),
        plain_seconds=statistics.median(plain[False]),
        fused_seconds=statistics.median(plain[True]),
    )


def ciml_epoch(rows: int) -> Step:
    torch.set_num_threads(1)
    return partial(CIMLClassifier(epochs=1, **NETWORK_ALONE).fit, *random_data(rows, THREE_VIEWS))


def report(rows: int) -> Step:
    z, labels = Shape(rows, 128, 100, skewed=True).batch()
    return partial(geometry_report, z.detach(), labels)


@pytest.mark.parametrize(
    ("name", "rows"),
    [("CIML", 20_000), ("CIML", 200_000), ("geometry_report", 5000), ("geometry_report", 50_000)],
)
def test_growth(benchmark: BenchmarkFixture, name: str, rows: int) -> None:
    step_for = ciml_epoch if name == "CIML" else report
    step_for(500)()  # loads what torch imports on first use
    peak = benchmark.pedantic(peak_extra_bytes, (step_for(rows), "cpu"), rounds=1)
    benchmark.extra_info.update(kind="growth", case=name, rows=rows, peak_bytes=peak)
