"""Cases, shapes and ways of calling drawn by seed, so that nobody has tuned to them."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.cases import FLOAT32_CASES, Case
from benchmarks.shapes import Shape

VARIANTS = (
    "no_grad",
    "compiled",
    "views",
    "bfloat16",
    "float64",
    "one_thread",
    "clustered",
    "trained",
    "large_norms",
    "giant_class",
    "singletons",
    "one_class",
)
SCALAR_ONLY = ("compiled", "views")
# The peers of these cases are written for more than one class, or for classes of several rows.
NEED_CLASSES = ("Loss", "score.", "mi", "covariance")
MAX_MULTIPLY_ADDS = 2**33
MAX_PADDED_ENTRIES = 2**24


def log_uniform(draw: random.Random, low: int, high: int) -> int:
    return round(math.exp(draw.uniform(math.log(low), math.log(high))))


def suits(case: Case, shape: Shape) -> bool:
    """Whether the case and its peers can run this shape in a moment."""
    is_op = "class_" in case.name or "block_" in case.name or "pairwise" in case.name
    if case.name == "cholesky_logdet":
        return 4 <= shape.d <= min(shape.n, 512) and shape.variant in ("float64", "no_grad")
    if (is_op or case.inputs is not Shape.batch) and shape.variant in SCALAR_ONLY:
        return False
    if "MemoryBank" in case.name and shape.variant == "large_norms":  # its peer's rows are unit
        return False
    if shape.variant in ("singletons", "one_class") and any(x in case.name for x in NEED_CLASSES):
        return False
    # With two classes, the compiled peer corrupts the heap (torch 2.13). With large norms, the
    # value is far below the rounding of its terms, so there is nothing to check.
    if case.name == "logdet_mi" and (shape.k == 2 or shape.variant == "large_norms"):
        return False
    largest = int(shape.class_sizes().max())
    if "logdet" in case.name.lower():
        blocks = 2 * shape.k**2 if case.name == "logdet_mi" else shape.k
        if blocks * largest * max(largest, shape.d) > MAX_PADDED_ENTRIES:
            return False
        if case.name != "logdet_mi":  # no other visits all pairs
            return shape.n * (shape.d + largest) ** 2 <= MAX_MULTIPLY_ADDS and shape.k <= 2048
    return shape.n * (shape.n + shape.m) * (shape.d + 192) <= MAX_MULTIPLY_ADDS


def draw_shape(draw: random.Random, case: Case, variant: str) -> Shape:
    n = 2 * log_uniform(draw, 16, 32_768)
    k = {"singletons": n, "one_class": 1, "giant_class": n // 8}.get(variant)
    k = k or log_uniform(draw, 2, n // 4)
    m = log_uniform(draw, 2 * k, 131_072) if case.shapes[-1].m else 0
    return Shape(n, log_uniform(draw, 2, 4096), k, draw.random() < 0.3, variant, m)


def sweep(seed: int, rounds: int) -> Iterator[tuple[Case, Shape]]:
    """One shape for each case that has peers, in each round."""
    draw = random.Random(seed)
    for _ in range(rounds):
        for case in (case for case in FLOAT32_CASES if case.peers):
            while not suits(case, shape := draw_shape(draw, case, draw.choice(VARIANTS))):
                pass
            yield replace(case, floor=None), shape
