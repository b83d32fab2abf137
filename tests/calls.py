"""The public calls under test, each beside its literal formula.

A loss or measure added to `SCALARS` is held to every promise that the tests check.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import literal
import pytest
import torch
from torch import Tensor

import simkernels as sk

Formula = Callable[[Tensor, Tensor], Tensor]

DOT, COSINE, RBF, SHIFTED = sk.Dot(), sk.Cosine(), sk.RBF(tau=0.8), sk.ShiftedEuclidean(shift=0.7)
SIMILARITIES = [DOT, COSINE, RBF, SHIFTED]
POSITIVE_DEFINITE = [DOT, COSINE, RBF]


@dataclass(frozen=True, eq=False)
class Call:
    """A public call as a function of rows and labels."""

    name: str
    run: Formula
    formula: Formula
    term_size: Formula  # the size of the terms summed, which a value's error is taken against
    similarity: object = None  # None for a distance
    takes_max: bool = False
    normalizes: bool = False

    def __str__(self) -> str:
        return self.name


def each(calls: list[Call]):
    """Runs a test once for each of `calls`, as its `call` argument."""
    return pytest.mark.parametrize("call", calls, ids=str)


# The size of the terms in each formula


def similarity_size(x: Tensor, y: Tensor, similarity) -> Tensor:
    if literal.kind(similarity) == "ShiftedEuclidean":
        return abs(similarity.shift) + literal.pairwise_distances(x, y, squared=True)
    if literal.kind(similarity) == "RBF":
        return literal.pairwise_similarity(x, y, similarity=similarity)
    return literal.pairwise_similarity(x.abs(), y.abs(), similarity=similarity)


def class_sums_size(z: Tensor, labels: Tensor, similarity) -> Tensor:
    v, _ = literal.ground_set(z, labels)
    return literal.reduce_by_class(similarity_size(v, v, similarity), labels, torch.sum)


def block_sums_size(z: Tensor, labels: Tensor, similarity) -> Tensor:
    return literal.sum_rows_by_class(class_sums_size(z, labels, similarity), labels)


def class_max_size(z: Tensor, labels: Tensor, similarity) -> Tensor:
    return literal.class_max(z, labels, similarity).abs()


def class_logdet_size(z: Tensor, labels: Tensor, similarity, jitter: float) -> Tensor:
    """A block of n rows sums n logarithms, and rounding their arguments moves each by epsilon."""
    counts = labels[labels != literal.IGNORED].unique(return_counts=True)[1]
    return torch.maximum(literal.class_logdet(z, labels, similarity, jitter).abs(), counts)


def per_class_size(f, z: Tensor, labels: Tensor) -> Tensor:
    match literal.kind(f):
        case "GraphCut":
            blocks = block_sums_size(z, labels, f.similarity)
            return f.lam * blocks.sum(1) + blocks.diagonal()
        case "FacilityLocation":
            counts = labels[labels != literal.IGNORED].unique(return_counts=True)[1]
            softening = f.temperature * counts.sum() * counts.double().log()
            return class_max_size(z, labels, f.similarity).sum(0) + softening
        case "SaturatedCoverage":
            return literal.total_information(f, z, labels, per_class=True)
        case "CovarianceLogDet":
            return literal.total_information(f, z, labels, per_class=True).abs().clamp(z.shape[1])
        case "LogDet":
            return class_logdet_size(z, labels, f.similarity, f.jitter)
    raise TypeError(f"no term size for {f!r}")


# Measures and losses


def per_pair_size(f, z: Tensor, labels: Tensor) -> Tensor:
    """I(A; B) is made of the terms of f(A) and f(B), or of as many again."""
    sizes = per_class_size(f, z, labels)
    return (sizes[:, None] + sizes).fill_diagonal_(0)


def name_of(f) -> str:
    if isinstance(f, sk.CovarianceLogDet):
        return "CovarianceLogDet"
    variant = "-soft" * bool(getattr(f, "temperature", 0)) + "-flvmi" * ("flvmi" in repr(f))
    return f"{literal.kind(f)}{variant}-{literal.kind(f.similarity)}"


def per_class(f) -> Call:
    return Call(
        f"per_class-{name_of(f)}",
        partial(sk.total_information, f, per_class=True),
        partial(literal.total_information, f, per_class=True),
        partial(per_class_size, f),
        None if isinstance(f, sk.CovarianceLogDet) else f.similarity,
        takes_max=isinstance(f, sk.FacilityLocation) and not f.temperature,
    )


def measure(name: str, f, run: Formula, formula: Formula, term_size: Formula) -> Call:
    name = f"{name}-{name_of(f)}"
    return replace(per_class(f), name=name, run=run, formula=formula, term_size=term_size)


def total_information(f) -> Call:
    return measure(
        "total_information",
        f,
        partial(sk.total_information, f),
        partial(literal.total_information, f),
        lambda z, labels: per_class_size(f, z, labels).sum(),
    )


def total_correlation(f) -> Call:
    def term_size(z, labels):
        one_class = torch.where(labels == literal.IGNORED, labels, 0)
        return per_class_size(f, z, labels).sum() + per_class_size(f, z, one_class).sum()

    run, formula = partial(sk.total_correlation, f), partial(literal.total_correlation, f)
    return measure("total_correlation", f, run, formula, term_size)


def mutual_information(f, per_pair: bool = False) -> Call:
    def term_size(z, labels):
        sizes = per_pair_size(f, z, labels)
        return sizes if per_pair else sizes.sum() / 2

    return measure(
        "per_pair" if per_pair else "mutual_information",
        f,
        partial(sk.mutual_information, f, per_pair=per_pair),
        partial(literal.mutual_information, f, per_pair=per_pair),
        term_size,
    )


per_pair = partial(mutual_information, per_pair=True)


def sim_loss(f, ti_weight: float, mi_weight: float = 0.0) -> Call:
    def term_size(z, labels):
        alone = abs(ti_weight) * per_class_size(f, z, labels).sum()
        return alone + abs(mi_weight) * per_pair_size(f, z, labels).sum() / 2

    loss = sk.SIMLoss(f, ti_weight=ti_weight, mi_weight=mi_weight)
    formula = partial(literal.sim_loss, f, ti_weight=ti_weight, mi_weight=mi_weight)
    return measure("SIMLoss", f, loss, formula, term_size)


def default_loss(loss) -> Call:
    formula = {
        "GraphCutLoss": literal.graph_cut_loss_terms,
        "FacilityLocationLoss": literal.facility_location_loss_terms,
        "LogDetLoss": literal.logdet_loss_terms,
    }[literal.kind(loss)]
    return Call(
        literal.kind(loss) + ("" if loss.normalize else "-raw"),
        loss,
        lambda z, labels: formula(loss, z, labels).sum(),
        # The variance of one row is 0, but the rows that it is taken from are of size 1.
        lambda z, labels: formula(loss, z, labels).abs().sum() + loss.variance_weight,
        DOT if isinstance(loss, sk.LogDetLoss) else sk.RBF(loss.tau),
        takes_max=isinstance(loss, sk.FacilityLocationLoss),
        normalizes=loss.normalize,
    )


def supcon(temperature: float = 0.1) -> Call:
    formula = partial(literal.supcon_loss, temperature=temperature)
    return Call(
        "SupConLoss",
        sk.SupConLoss(temperature),
        formula,
        # Its logits, and so the two terms that it subtracts, reach 1 / temperature.
        lambda z, labels: formula(z, labels).abs().clamp_min(1 / temperature),
        COSINE,
        normalizes=True,
    )


def infonce() -> Call:
    """A third each of the rows are queries, keys and negatives."""

    def thirds(function):
        return lambda z, labels: function(*z.tensor_split([len(z) // 3, len(z) // 3 * 2]))

    terms = partial(literal.infonce_terms, temperature=0.1, symmetric=True)
    run, formula = sk.InfoNCELoss(0.1, symmetric=True), lambda *sets: terms(*sets).mean()
    return Call("InfoNCELoss", thirds(run), thirds(formula), lambda *_: torch.tensor(10.0), COSINE)


def with_reference(loss) -> Call:
    """The first five rows against the rest."""

    def formula(z, labels):
        sides = z[:5], labels[:5], z[5:], labels[5:]
        return literal.loss_against(loss, *sides, getattr(loss, loss.learnable))

    def run(z, labels):
        return loss(z[:5], labels[:5], None, z[5:], labels[5:])

    return Call(f"{literal.kind(loss)}-ref", run, formula, lambda *_: torch.tensor(10.0), COSINE)


def score(loss) -> Call:
    is_logdet = isinstance(loss, sk.score.LogDet)
    similarity = DOT if is_logdet else COSINE if loss.metric == "cosSim" else None
    terms = partial(literal.score_terms, loss)
    return Call(
        f"score-{literal.kind(loss)}-{loss.metric}" + "-cf" * getattr(loss, "is_cf", False),
        loss,
        lambda z, labels: terms(z, labels).sum(),
        lambda z, labels: terms(z, labels).abs().sum(),
        similarity,
    )


# Ops


def class_op(op: str, term_size, similarity, **parameters) -> Call:
    functions = getattr(sk.ops, op), getattr(literal, op), term_size
    return Call(
        f"{op}-{literal.kind(similarity)}",
        *(partial(function, similarity=similarity, **parameters) for function in functions),
        similarity,
        takes_max=op == "class_max",
    )


class_sums = partial(class_op, "class_sums", class_sums_size)
block_sums = partial(class_op, "block_sums", block_sums_size)
class_max = partial(class_op, "class_max", class_max_size)
class_logdet = partial(class_op, "class_logdet", class_logdet_size)


def pairwise_op(name: str, functions, similarity=None) -> list[Call]:
    """An op on all rows with themselves, and on their first two thirds with the rest."""

    def square(function):
        return lambda z, labels: function(z)

    def oblong(function):
        return lambda z, labels: function(*z.tensor_split([2 * len(z) // 3]))

    return [
        Call(f"{name}-x", *map(square, functions), similarity),
        Call(f"{name}-xy", *map(oblong, functions), similarity),
    ]


def pairwise_distances(squared: bool) -> list[Call]:
    run = partial(sk.ops.pairwise_distances, squared=squared)
    formula = partial(literal.pairwise_distances, squared=squared)
    return pairwise_op("squared_distances" if squared else "distances", [run, formula, formula])


def pairwise_similarity(similarity) -> list[Call]:
    functions = [
        partial(sk.ops.pairwise_similarity, similarity=similarity),
        partial(literal.pairwise_similarity, similarity=similarity),
        lambda x, y=None: similarity_size(x, x if y is None else y, similarity),
    ]
    return pairwise_op(f"similarity-{literal.kind(similarity)}", functions, similarity)


SET_FUNCTIONS = [
    *(sk.GraphCut(s, lam=0.6) for s in SIMILARITIES),
    *(sk.FacilityLocation(s) for s in SIMILARITIES),
    *(sk.LogDet(s, jitter=0.5) for s in POSITIVE_DEFINITE),
]
RBF_FUNCTIONS = [f for f in SET_FUNCTIONS if f.similarity is RBF]
SOFT_COVER, FLVMI = sk.FacilityLocation(RBF, temperature=0.2), sk.FacilityLocation(RBF, mi="flvmi")
COVARIANCE, SATURATED = sk.CovarianceLogDet(jitter=0.01), sk.SaturatedCoverage(RBF, alpha=0.27)
FURTHER_FUNCTIONS = [
    *(sk.FacilityLocation(s, temperature=0.2) for s in SIMILARITIES),
    *(sk.FacilityLocation(s, mi="flvmi") for s in SIMILARITIES),
    COVARIANCE,
    SATURATED,
]
WITH_BOTH_TERMS = [sk.LogDet(RBF, jitter=0.5), SOFT_COVER, FLVMI, COVARIANCE, SATURATED]

DEFAULT_LOSSES = [
    default_loss(sk.GraphCutLoss()),
    default_loss(sk.FacilityLocationLoss()),
    default_loss(sk.LogDetLoss()),
]
LOSSES = [
    *DEFAULT_LOSSES,
    sim_loss(sk.GraphCut(RBF, lam=0.3), ti_weight=-1.5, mi_weight=0.7),
    supcon(),
    *(score(make()) for make in [sk.score.FacilityLocation, sk.score.GraphCut, sk.score.LogDet]),
]
SCALARS = [
    *LOSSES,
    *map(total_information, SET_FUNCTIONS),
    *map(total_correlation, RBF_FUNCTIONS),
    *(sim_loss(f, ti_weight=0.8, mi_weight=0.3) for f in WITH_BOTH_TERMS),
    mutual_information(sk.FacilityLocation(RBF)),
]
# The first must hold a matrix of all rows by all rows. The others factor every pair of classes,
# which test_mutual_information.py shows to take bounded memory.
HEAVY = ["total_correlation-LogDet-RBF", "SIMLoss-LogDet-RBF", "SIMLoss-CovarianceLogDet"]
LEAN_SCALARS = [call for call in SCALARS if call.name not in HEAVY]

# Calls whose result has one entry for each class or pair of classes, and for each row and class.
PER_CLASS = [
    *map(per_class, RBF_FUNCTIONS),
    *map(per_pair, [sk.LogDet(DOT, jitter=0.5), SOFT_COVER, FLVMI, COVARIANCE, SATURATED]),
    *map(block_sums, [COSINE, RBF]),
    *(class_logdet(s, jitter=0.5) for s in [DOT, RBF]),
]
PER_ROW = [*map(class_sums, [SHIFTED, RBF]), *map(class_max, [DOT, RBF])]
PAIRWISE = [*pairwise_distances(squared=False), *pairwise_similarity(RBF)]
LABELLED = [*SCALARS, *PER_CLASS, *PER_ROW]
CALLS = [*LABELLED, *PAIRWISE]

# The lists above take each path through the code once. This one has every similarity in each call.
EVERY_COMBINATION = [
    *LOSSES,
    *(score(sk.score.FacilityLocation(m, 0.8, temperature=0.2)) for m in ["cosSim", "rbf"]),
    *(score(sk.score.GraphCut(m, 2.0)) for m in ["cosSim", "rbf"]),
    *(score(sk.score.GraphCut(m, is_cf=True)) for m in ["cosSim", "rbf", "euclidean"]),
    score(sk.score.LogDet(is_cf=False)),
    default_loss(sk.GraphCutLoss(tau=0.9, variance_weight=0.3, normalize=False, balance=1)),
    default_loss(sk.FacilityLocationLoss(0.7, variance_weight=0.2, normalize=False, balance=0.8)),
    default_loss(
        sk.LogDetLoss(jitter=0.1, lam=0.8, variance_weight=0.6, normalize=False, balance=0)
    ),
    *(
        make(f)
        for make in [total_information, per_class, total_correlation, mutual_information, per_pair]
        for f in SET_FUNCTIONS + FURTHER_FUNCTIONS
    ),
    *(make(s) for make in [class_sums, block_sums, class_max] for s in SIMILARITIES),
    *(class_logdet(s, jitter=0.5) for s in POSITIVE_DEFINITE),
    *(call for squared in [False, True] for call in pairwise_distances(squared)),
    *(call for s in SIMILARITIES for call in pairwise_similarity(s)),
]
