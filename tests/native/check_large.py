"""The paths that only thousands of rows reach, for `make sanitize`."""

import numpy as np
import pytest
import torch
from accuracy import assert_close
from batches import randn

from simkernels.backends import cpu, reference
from simkernels.backends.contract import PairWeights, Reduction
from simkernels.batch import Batch, Groups
from simkernels.similarity import Kind, Phi


def test_a_maximum_over_several_chapters_and_plans_matches_the_reference(set_threads):
    # In float64 a chapter closes at 8,192 rows, and a plan of 4,096 tiles covers 11,600.
    groups = Groups.of_sizes(np.array([3, 250, 130] * 21 + [3900, 1, 140, 300]))
    rows = randn(groups.offsets[-1], 8)
    problem = Phi(Kind.SQUARED_DISTANCE, -1), Reduction.MAX
    weights = PairWeights(*randn(3, len(groups), seed=1).abs().numpy())
    got, want = (Batch(rows, groups, torch.zeros_like(rows)) for _ in range(2))
    want_total = reference.weighted_total(want, want, *problem, weights)
    set_threads(3)
    with cpu.use_instruction_set("baseline"):
        assert cpu.weighted_total(got, got, *problem, weights) == pytest.approx(
            want_total, rel=1e-10
        )
    assert_close(got.grad, want.grad, 1e-10, what="gradient")
