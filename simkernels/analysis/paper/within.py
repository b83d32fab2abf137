"""Experiments 1 to 3: what total information sees in each class."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

import simkernels as sk
from simkernels.analysis.classical import generalized_variance, within_class_variance
from simkernels.analysis.paper import published
from simkernels.analysis.paper.results import Result, Table, compared, correlation, derived
from simkernels.analysis.paper.samples import gaussian_classes, tensors

CLASSES, SIZE, WIDTH, TAU = 5, 80, 10, 2.0
SWEEP = f"{CLASSES} Gaussian classes of {SIZE} rows and width {WIDTH}, with RBF(tau={TAU:g})."


def _sweep(rng: Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """Wider and wider classes. Their centres affect none of the values."""
    centres = 5 * np.eye(CLASSES, WIDTH)
    for sigma in published.SIGMAS:
        yield tensors(gaussian_classes(rng, centres, SIZE, sigma))


def variance(rng: Generator) -> Result:
    def measure(z: Tensor, labels: Tensor) -> list[Tensor]:
        def shortfall(similarity: sk.Similarity, peak: float) -> Tensor:
            """The sum of peak - s within the classes, per row of a class."""
            total = sk.total_information(sk.GraphCut(similarity, lam=0.0), z, labels)
            return (total + peak * CLASSES * SIZE**2) / SIZE

        squares = sk.ops.pairwise_distances(z, squared=True)
        shift = float(squares.max())
        return [
            within_class_variance(z, labels),
            squares[labels[:, None] == labels].sum() / (2 * SIZE),
            shortfall(sk.ShiftedEuclidean(shift), shift) / 2,
            shortfall(sk.RBF(TAU), 1.0) * TAU**2,
        ]

    table = published.TABLE_2.beside([measure(*batch) for batch in _sweep(rng)])
    classical, pairwise, shifted, rbf = table.columns.values()
    ceiling = TAU**2 * CLASSES * (SIZE - 1)  # only the pairs (i, i) stay similar
    return Result(
        claim="Graph-cut TI is within-class variance",
        setup=f"{SWEEP} Each graph cut has lam=0, and is rescaled to the units of variance.",
        own_setup=False,
        tables={2: table},
        findings={
            "largest relative gap among the first three columns": derived(
                lambda *forms: (np.ptp(forms, axis=0) / forms[0]).max(),
                classical,
                pairwise,
                shifted,
                spec=".1e",
            ),
            f"last RBF value, as a share of its ceiling of {ceiling:g}": derived(
                lambda values: values[-1] / ceiling, rbf, spec=".1%"
            ),
        },
    )


def volume(rng: Generator) -> Result:
    f = sk.LogDet(sk.RBF(TAU), jitter=1e-3)
    rows = [
        [
            generalized_variance(*batch),
            sk.total_information(f, *batch),
            within_class_variance(*batch),
        ]
        for batch in _sweep(rng)
    ]
    table = published.TABLE_3.beside(rows)
    generalized, logdet, classical = table.columns.values()
    pairs = {
        "LogDet TI and generalised variance": correlation(logdet, generalized),
        "LogDet TI and variance": correlation(logdet, classical),
        "generalised variance and variance": correlation(generalized, classical),
    }
    ours, paper, _ = zip(*pairs.values(), strict=True)
    return Result(
        claim="LogDet TI tracks generalised variance",
        setup=f"{SWEEP} LogDet has jitter={f.jitter:g}.",
        own_setup=False,
        tables={3: table, 4: Table("between", list(pairs), {"r": compared(ours, paper, ".3f")})},
        findings={},
        note="We divide a covariance by n, as Eq. 26 does. The paper's table seems to use n - 1, "
        "which adds 0.63 to the generalised variance.",
    )


def imbalance(rng: Generator) -> Result:
    sizes = [1000, 300, 50]
    sample = gaussian_classes(rng, np.array([[0.0, 0.0], [-3.5, 0.0], [1.2, 0.0]]), sizes, 0.2)
    z, labels = tensors(sample)
    rbf = sk.RBF(1.0)
    functions = sk.FacilityLocation(rbf), sk.GraphCut(rbf, lam=0.0), sk.CovarianceLogDet()
    terms = torch.stack([sk.total_information(f, z, labels, per_class=True) for f in functions])
    terms[0] -= torch.tensor(sizes)  # each row covers itself, wherever it lies
    return Result(
        claim="Facility location weights the rare class",
        setup="Classes of 1000, 300 and 50 rows in the plane, with sigma 0.2 and RBF(tau=1). The "
        "tail is 1.2 from the head, and the medium class 3.5 from it on the other side. The sizes "
        "are the paper's. Facility location counts only rows outside the class, graph cut has "
        "lam=0, and LogDet is CovarianceLogDet.",
        own_setup=True,
        tables={5: published.TABLE_5.beside((terms / terms.sum(1, keepdim=True)).T.tolist())},
        findings={},
        samples={"A rare class beside a common one": sample},
    )
