"""Experiments 4 to 6: what mutual information sees between classes."""

import numpy as np
from numpy.random import Generator
from torch import Tensor

import simkernels as sk
from simkernels.analysis.classical import (
    mahalanobis_separation,
    mean_separation,
    nearest_mode_coverage,
)
from simkernels.analysis.paper import published
from simkernels.analysis.paper.results import Result, Sample, correlation, derived
from simkernels.analysis.paper.samples import gaussian_classes, tensors, two_classes


def separation(rng: Generator) -> Result:
    def measure(z: Tensor, labels: Tensor) -> list[Tensor]:
        shift = float(sk.ops.pairwise_distances(z, squared=True).max())
        f = sk.GraphCut(sk.ShiftedEuclidean(shift), lam=0.0)
        counts = labels.bincount().double()
        weights = (len(z) - counts) / (2 * counts)  # Eq. 49
        ti = weights @ sk.total_information(f, z, labels, per_class=True)
        mi = sk.mutual_information(f, z, labels)
        return [-mean_separation(z, labels, weighted=True), ti, mi, ti + mi]

    rows = [
        measure(*tensors(gaussian_classes(rng, distance * np.eye(4, 10), 80, 0.5)))
        for distance in published.SEPARATIONS
    ]
    table = published.TABLE_6.beside(rows)
    errors = published.TABLE_7.beside([[(row[0] - row[-1]).abs()] for row in rows])
    return Result(
        claim="Graph-cut TI plus GCMI is minus the mean separation",
        setup="4 Gaussian classes of 80 rows and width 10, with sigma 0.5, each centred on its own "
        "axis at the given separation from the origin. The shift is the largest squared distance. "
        "We chose these to match the size of the paper's numbers; the identity holds on any data.",
        own_setup=True,
        tables={6: table, 7: errors},
        findings={
            "largest error, relative to the mean separation": derived(
                lambda error, value: np.abs(error / value).max(),
                errors["error"],
                table["-mean separation"],
                spec=".1e",
            )
        },
    )


def mahalanobis(rng: Generator) -> Result:
    # One draw serves every row, so that only the distance or the angle changes.
    a, b = rng.standard_normal((2, 2000, 2)) * np.sqrt([4.0, 0.2])

    def placed(distance: float, degrees: float) -> Sample:
        cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
        return two_classes(a, b @ np.array([[cos, sin], [-sin, cos]]) + [distance, 0.0])

    def measure(sample: Sample) -> list[Tensor]:
        mi = sk.mutual_information(sk.CovarianceLogDet(), *tensors(sample))
        return [mi, mahalanobis_separation(*sample)]

    moved = published.TABLE_8.beside([measure(placed(delta, 0)) for delta in published.DISTANCES])
    turned = published.TABLE_9.beside([measure(placed(3, angle)) for angle in published.ANGLES])
    return Result(
        claim="LogDetMI falls as Mahalanobis separation grows",
        setup="Two Gaussian classes with covariance diag(4, 0.2), apart along x, measured with "
        "CovarianceLogDet. Table 9 keeps them 3 apart and rotates one. The 2000 rows of each class "
        "are our choice.",
        own_setup=False,
        tables={8: moved, 9: turned},
        findings={
            "correlation, by distance": correlation(*moved.columns.values()),
            "correlation, by rotation": correlation(*turned.columns.values()),
        },
        samples={"Distance 8": placed(8, 0), "Distance 3, angle 60°": placed(3, 60)},
        note="The paper's correlations are computed here from its tables. Its text gives -0.968 "
        "and -0.906.",
    )


def overlap(rng: Generator) -> Result:
    modes = 4.0 * np.array([[-1, 1], [1, 1], [-1, -1], [1, -1]])
    # With one shape for all of A's modes, a row of B adds the same to GCMI in any of them.
    shape, b = 0.5 * rng.standard_normal((100, 2)), 0.5 * rng.standard_normal((50, 2))
    a = (modes[:, None] + shape).reshape(-1, 2)
    samples = [two_classes(a, b + modes[np.arange(len(b)) % used]) for used in (1, 4)]
    rbf = sk.RBF(1.0)

    def measure(z: Tensor, labels: Tensor) -> list[Tensor]:
        coverage = nearest_mode_coverage(z, labels, rbf)
        return [
            sk.mutual_information(sk.GraphCut(rbf), z, labels),
            sk.mutual_information(sk.FacilityLocation(rbf), z, labels),
            coverage[0, 1],
            coverage[1, 0],
        ]

    table = published.TABLE_10.beside([measure(*tensors(sample)) for sample in samples])
    return Result(
        claim="FLQMI sees how overlap is spread over modes, and GCMI does not",
        setup="A is 4 copies of one mode of 100 rows, on a square of side 8. B is 50 rows, all in "
        "one mode or dealt among the four. Sigma is 0.5, with RBF(tau=1). This gives the paper's "
        "pattern, not its digits.",
        own_setup=True,
        tables={10: table},
        findings={
            f"{name}, distributed over concentrated": derived(
                lambda values: values[1] / values[0], table[name], spec=".2f"
            )
            for name in ("GCMI", "FLQMI")
        },
        samples=dict(zip(published.OVERLAPS, samples, strict=True)),
    )
