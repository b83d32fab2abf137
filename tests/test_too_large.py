"""A result that no memory can hold is refused with its size and a cheaper call."""

from functools import partial

import pytest
import torch
from calls import COSINE, DOT, RBF

import simkernels as sk

# Its square in bytes is past the address space of a process, so no system can promise it.
ROWS = 7_000_000
pytestmark = pytest.mark.large


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda z, _: sk.ops.pairwise_distances(z), "class_max"),
        (lambda z, _: sk.ops.pairwise_similarity(z, z + 1, similarity=RBF), "a few rows at a time"),
        (partial(sk.ops.class_sums, similarity=RBF), "total_information"),
        (partial(sk.ops.class_max, similarity=COSINE), "total_information"),
        (partial(sk.ops.block_sums, similarity=DOT), "mutual_information"),
        (partial(sk.mutual_information, sk.GraphCut(RBF), per_pair=True), "without per_pair"),
    ],
)
def test_the_error_gives_the_size_and_a_cheaper_call(call, advice):
    z = torch.linspace(-1, 1, ROWS)[:, None]
    size = r"out of memory\. .* 7,000,000 × 7,000,000, which takes 178\.3 TiB"
    with pytest.raises(torch.OutOfMemoryError, match=f"{size}.*{advice}"):
        call(z, torch.arange(ROWS))
