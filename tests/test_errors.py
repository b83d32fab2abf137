"""Bad input is refused with an error that names the argument and what came."""

from contextlib import contextmanager

import pytest
import torch
from calls import CALLS, LABELLED, LOSSES, RBF, each

import simkernels as sk

Z = torch.arange(33.0).view(11, 3).sin()
LABELS = torch.arange(11) % 3
ROWS_ARGUMENT = r"\b(embeddings|z|x|y)\b"


@contextmanager
def refused(*patterns: str):
    with pytest.raises((ValueError, TypeError)) as caught:
        yield
    for pattern in patterns:
        caught.match(pattern)


@each(CALLS)
def test_rows_of_the_wrong_shape_or_dtype_are_refused(call):
    for rows in (Z[:, 0], Z[:, None, None]):
        with refused(ROWS_ARGUMENT, r"\b(11|7|4)\b"):
            call.run(rows, LABELS)
    for dtype in ("int64", "bool", "complex64"):
        with refused(ROWS_ARGUMENT, dtype):
            call.run(Z.to(getattr(torch, dtype)), LABELS)


@each(LABELLED)
def test_rows_that_are_not_a_tensor_are_refused(call):
    with refused(ROWS_ARGUMENT, "list"):
        call.run(Z.tolist(), LABELS)


@each(LABELLED)
def test_labels_that_do_not_fit_the_rows_are_refused(call):
    with refused("labels", r"\b7\b", r"\b11\b"):
        call.run(Z, LABELS[:7])
    with refused("labels"):
        call.run(Z, None)
    with refused("labels"):
        call.run(torch.stack([Z, Z], 1), LABELS.repeat(2))


@each(LABELLED)
def test_labels_that_are_not_one_integer_for_each_row_are_refused(call):
    one_hot = torch.nn.functional.one_hot(LABELS)
    floats = [LABELS.float().index_fill(0, LABELS[:1], v) for v in (0.5, torch.nan, torch.inf)]
    for labels in (one_hot, [None] * 11, "abcabcabcab", *floats):
        with refused("labels"):
            call.run(Z, labels)


@each(LOSSES)
def test_mined_pairs_are_refused(call):
    with refused("indices_tuple"):
        call.run(Z, LABELS, (LABELS, LABELS, LABELS))


PARAMETERS = {
    "tau": (lambda tau: sk.RBF(tau=tau), [0.0, -1.0]),
    "shift": (lambda shift: sk.ShiftedEuclidean(shift=shift), []),
    "lam": (lambda lam: sk.GraphCut(RBF, lam=lam), []),
    "jitter": (lambda jitter: sk.LogDet(RBF, jitter=jitter), [-1e-3]),
    "jitter-op": (lambda jitter: sk.ops.class_logdet(Z, LABELS, RBF, jitter), [-1e-3]),
    "ti_weight": (lambda weight: sk.SIMLoss(sk.GraphCut(RBF), ti_weight=weight), []),
    "tau-GraphCutLoss": (lambda tau: sk.GraphCutLoss(tau=tau), [0.0]),
    "tau-FacilityLocationLoss": (lambda tau: sk.FacilityLocationLoss(tau=tau), [0.0]),
    "jitter-LogDetLoss": (lambda jitter: sk.LogDetLoss(jitter=jitter), [0.0]),
    "lam-LogDetLoss": (lambda lam: sk.LogDetLoss(lam=lam), []),
    "variance_weight": (lambda weight: sk.GraphCutLoss(variance_weight=weight), []),
}


@pytest.mark.parametrize("parameter", PARAMETERS)
def test_a_parameter_must_be_a_finite_number_in_its_range(parameter):
    make, out_of_range = PARAMETERS[parameter]
    name = parameter.partition("-")[0]
    for value in (*out_of_range, float("nan"), float("inf")):
        with refused(name, str(value)):
            make(value)
    tensor = torch.ones(2) if parameter.startswith("tau-") else torch.tensor(0.5)  # may be learned
    for value in (tensor, torch.nn.Parameter(tensor), "0.5", None):
        with refused(name):
            make(value)


TAKE_A_SIMILARITY = {
    "GraphCut": sk.GraphCut,
    "FacilityLocation": sk.FacilityLocation,
    "LogDet": sk.LogDet,
    "pairwise_similarity": lambda s: sk.ops.pairwise_similarity(Z, similarity=s),
    "class_sums": lambda s: sk.ops.class_sums(Z, LABELS, s),
    "block_sums": lambda s: sk.ops.block_sums(Z, LABELS, s),
    "class_max": lambda s: sk.ops.class_max(Z, LABELS, s),
    "class_logdet": lambda s: sk.ops.class_logdet(Z, LABELS, s, 0.1),
}


@pytest.mark.parametrize("taker", TAKE_A_SIMILARITY)
@pytest.mark.parametrize("similarity", ["rbf", sk.RBF], ids=["name", "class"])
def test_a_similarity_must_be_a_similarity_object(taker, similarity):
    with refused("similarity"):
        TAKE_A_SIMILARITY[taker](similarity)


@pytest.mark.parametrize("taker", ["LogDet", "class_logdet"])
def test_logdet_refuses_shifted_euclidean(taker):
    with refused("ShiftedEuclidean"):
        TAKE_A_SIMILARITY[taker](sk.ShiftedEuclidean())


@pytest.mark.parametrize("f", ["graph_cut", sk.GraphCut, RBF], ids=["name", "class", "similarity"])
def test_a_measure_needs_a_set_function_object(f):
    for measure in (sk.total_information, sk.total_correlation):
        with refused("set function"):
            measure(f, Z, LABELS)
    with refused("set function"):
        sk.SIMLoss(f)


@pytest.mark.parametrize("kind", [sk.GraphCut, sk.FacilityLocation, sk.LogDet])
def test_calling_a_set_function_names_the_loss_to_use(kind):
    with pytest.raises(TypeError, match=f"{kind.__name__}Loss"):
        kind(RBF)(Z, LABELS)


def test_pairwise_ops_refuse_rows_of_different_widths():
    with refused(r"\by\b", r"\b3\b", r"\b2\b"):
        sk.ops.pairwise_distances(Z, Z[:, :2])
    with refused(r"\by\b", r"\b3\b", r"\b2\b"):
        sk.ops.pairwise_similarity(Z, Z[:, :2], similarity=RBF)


@pytest.mark.parametrize("matrices", [Z, Z[0], torch.eye(3).long()], ids=["oblong", "1d", "int"])
def test_cholesky_logdet_needs_square_floating_point_matrices(matrices):
    with refused("matrices"):
        sk.ops.cholesky_logdet(matrices)


@pytest.mark.large
def test_a_dense_result_too_large_for_memory_fails_at_its_allocation(backend):
    x = torch.ones(1, 1, device=backend.device).expand(2**23, 1)  # the result would be 256 TiB
    with pytest.raises(RuntimeError, match="allocate"):
        sk.ops.pairwise_distances(x)
    with pytest.raises(RuntimeError, match="allocate"):
        sk.ops.pairwise_similarity(x, similarity=RBF)
