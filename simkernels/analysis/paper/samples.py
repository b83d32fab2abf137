"""The synthetic data that the experiments share."""

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import ArrayLike
from torch import Tensor

from simkernels.analysis.paper.results import Sample
from simkernels.batch import Floats


def gaussian_classes(rng: Generator, centres: Floats, sizes: ArrayLike, sigma: ArrayLike) -> Sample:
    """A class around each centre, with `sigma` as the deviation of every axis or of each."""
    labels = np.arange(len(centres)).repeat(np.asarray(sizes))
    noise = rng.standard_normal((len(labels), centres.shape[1]))
    return Sample(centres[labels] + noise * np.asarray(sigma), labels)


def two_classes(a: Floats, b: Floats) -> Sample:
    return Sample(np.concatenate([a, b]), np.arange(2).repeat([len(a), len(b)]))


def tensors(sample: Sample) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(sample.rows), torch.from_numpy(sample.labels)
