"""Log-determinants of given matrices, and of blocks that are nearly singular or too large."""

import math
from functools import partial

import calls
import literal
import pytest
import torch
from accuracy import assert_close, assert_matches_formula, value_and_gradient
from batches import draw, randn
from calls import COSINE, DOT, POSITIVE_DEFINITE, RBF, Call

import simkernels as sk
from simkernels.similarity import Kind, Phi

BLOCK_LIMIT = 16_384
NOT_POSITIVE_DEFINITE = (ValueError, torch.linalg.LinAlgError)
UNUSED = torch.zeros(0)

CHOLESKY = Call(
    "cholesky_logdet",
    lambda matrices, _: sk.ops.cholesky_logdet(matrices),
    lambda matrices, _: literal.cholesky_logdet(matrices),
    lambda matrices, _: literal.cholesky_logdet(matrices).abs().clamp(min=matrices.shape[-1]),
)


def matrices(*batch: int, n: int) -> torch.Tensor:
    """Well-conditioned symmetric matrices plus an antisymmetric part, which must be ignored."""
    a = randn(*batch, n, n, seed=n) / max(n, 1) ** 0.5
    return a @ a.mT + 0.5 * torch.eye(n) + (a - a.mT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_cholesky_logdet_matches_the_formula_at_every_tile_edge(target, dtype):
    for n in (1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 97, 129):
        assert_matches_formula(CHOLESKY, matrices(3, n=n).to(target.device, dtype), UNUSED)


@pytest.mark.large
@pytest.mark.parametrize(("count", "n"), [(1, 257), (2, 400), (1000, 3), (67, 20)])
def test_cholesky_logdet_takes_large_and_many_matrices(backend, count, n, set_threads):
    set_threads(3)
    assert_matches_formula(CHOLESKY, matrices(count, n=n).float().to(backend.device), UNUSED)


@pytest.mark.parametrize(
    ("batch", "n"), [((), 4), ((2, 1, 3), 4), ((0,), 4), ((2, 0), 4), ((3,), 0), ((), 0)], ids=str
)
def test_cholesky_logdet_takes_any_batch_shape(backend, batch, n):
    assert_matches_formula(CHOLESKY, matrices(*batch, n=n).float().to(backend.device), UNUSED)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_cholesky_logdet_takes_half_precision(backend, dtype):
    assert_matches_formula(CHOLESKY, matrices(3, n=9).to(backend.device, dtype), UNUSED)


def test_cholesky_logdet_takes_strided_matrices_and_leaves_them_untouched(backend):
    given = matrices(4, n=6).float().to(backend.device)
    for layout in (given, given.mT, given[::2, :5, :5], given[:1].expand(3, 6, 6)):
        assert_matches_formula(CHOLESKY, layout, UNUSED)
    assert torch.equal(given.cpu(), matrices(4, n=6).float())


def test_cholesky_logdet_matches_finite_differences(backend):
    given = matrices(2, n=4).to(backend.device).requires_grad_()
    assert torch.autograd.gradcheck(sk.ops.cholesky_logdet, given)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_cholesky_logdet_holds_where_the_determinant_would_leave_float32(target, scale):
    assert_matches_formula(CHOLESKY, (scale * matrices(2, n=40)).float().to(target.device), UNUSED)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("entry", [(2, 2), (0, 3), (3, 0)], ids=str)
def test_a_non_finite_matrix_has_a_non_finite_logdet_and_gradient(backend, poison, entry):
    given = matrices(3, n=4).float().to(backend.device)
    given[1][entry] = poison
    value = sk.ops.cholesky_logdet(given.requires_grad_())
    value.sum().backward()
    assert value[1].isnan()
    assert not given.grad.isfinite().all()


def test_an_indefinite_matrix_is_refused_even_if_its_determinant_is_positive(backend):
    given = torch.stack([torch.eye(2), -torch.eye(2)]).to(backend.device)
    with pytest.raises(NOT_POSITIVE_DEFINITE, match="positive definite"):
        sk.ops.cholesky_logdet(given)


def test_a_nearly_singular_matrix_is_factored_in_float64(target):
    rows = randn(3, 12, 11)
    given = rows @ rows.mT + 1e-4 * torch.eye(12)
    assert_matches_formula(CHOLESKY, given.float().to(target.device), UNUSED)


@pytest.mark.parametrize("jitter", [1e-5, 1e-8], ids=["tiny_pivot", "fails_in_float32"])
@pytest.mark.parametrize("similarity", POSITIVE_DEFINITE, ids=literal.kind)
def test_a_nearly_singular_block_is_rebuilt_in_float64(backend, similarity, jitter):
    f = sk.LogDet(similarity, jitter=jitter)
    z, labels = draw(calls.per_class(f), (6, 9, 1, 4), width=16, device=backend.device)
    first, second = torch.where(labels == labels.unique()[1])[0][:2]
    z[second] = z[first] + 1e-4 * randn(16).to(z)
    for call in (calls.total_information(f), calls.per_class(f), calls.total_correlation(f)):
        assert_matches_formula(call, z, labels)


@pytest.mark.parametrize("similarity", [DOT, COSINE], ids=literal.kind)
def test_a_tall_block_of_low_rank_stays_accurate(backend, similarity):
    z = (randn(40, 3) @ randn(3, 8, seed=1)).float().to(backend.device)
    call = calls.class_logdet(similarity, jitter=1e-5)
    assert_matches_formula(call, z, torch.arange(40) % 2)


class TripleDot(sk.Similarity):
    phi = Phi(Kind.DOT, gain=3.0)


@pytest.mark.parametrize("size", [3, 30], ids=["wide", "tall"])
def test_a_multiple_of_the_dot_product_keeps_its_factor(backend, size):
    def formula(z, _):
        return torch.logdet(3 * z @ z.T + 0.5 * torch.eye(size).to(z))

    z, labels = randn(size, 5).to(backend.device), [0] * size
    got = value_and_gradient(partial(sk.total_information, sk.LogDet(TripleDot(), 0.5)), z, labels)
    for pair in zip(got, value_and_gradient(formula, z, labels), strict=True):
        assert_close(*pair, 1e-10)


@pytest.mark.large
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("sizes", "width"), [((700,), 45), ((450,), 401), ((230, 500, 3), 200)])
def test_tall_blocks_hold_across_the_edges_of_their_chunks(
    target, set_threads, threads, sizes, width
):
    set_threads(threads)
    call = calls.class_logdet(COSINE, jitter=0.5)
    assert_matches_formula(call, *draw(call, sizes, width, device=target.device))


@pytest.mark.parametrize("width", [4, 16, 64])
@pytest.mark.parametrize("similarity", POSITIVE_DEFINITE, ids=literal.kind)
def test_the_default_jitter_is_accurate_in_float32(backend, similarity, width):
    call = calls.total_information(sk.LogDet(similarity))
    assert_matches_formula(call, *draw(call, (60, 16, 4), width, device=backend.device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("similarity", POSITIVE_DEFINITE, ids=literal.kind)
def test_a_singular_block_raises_an_error_that_names_its_class(backend, similarity, dtype):
    z = torch.eye(4, dtype=dtype, device=backend.device)[[0, 1, 2, 2, 3]]
    with pytest.raises(NOT_POSITIVE_DEFINITE, match=r"\b417\b") as caught:
        sk.total_information(sk.LogDet(similarity, jitter=0), z, [5, 5, 417, 417, 900])
    caught.match("jitter")


@pytest.mark.parametrize("similarity", [DOT, COSINE], ids=literal.kind)
def test_more_rows_than_columns_are_singular_without_jitter(backend, similarity):
    z = randn(7, 2).to(backend.device)
    with pytest.raises(NOT_POSITIVE_DEFINITE, match=r"\b417\b") as caught:
        sk.ops.class_logdet(z, [5, 5] + 5 * [417], similarity, 0.0)
    caught.match("jitter")


@pytest.mark.large
def test_a_block_over_the_limit_is_refused_with_a_cheaper_choice(backend):
    z = randn(BLOCK_LIMIT + 1, 2).float().to(backend.device)
    one_class, pairs = torch.zeros(len(z), dtype=torch.long), torch.arange(len(z)) // 2
    with pytest.raises(ValueError, match=r"Cosine|Dot"):
        sk.total_information(sk.LogDet(RBF), z, one_class)
    with pytest.raises(ValueError, match=r"Cosine|Dot"):
        sk.total_correlation(sk.LogDet(RBF), z, pairs)


@pytest.mark.large
def test_the_cheaper_choice_takes_a_block_over_the_limit(backend):
    n = BLOCK_LIMIT + 2
    z = torch.eye(2, device=backend.device).repeat(n // 2, 1)
    got = sk.ops.class_logdet(z, torch.zeros(n, dtype=torch.long), COSINE, 0.5)
    # The similarities have the eigenvalue n / 2 twice, and zero otherwise.
    want = 2 * math.log(n / 2 + 0.5) + (n - 2) * math.log(0.5)
    assert_close(got, torch.tensor([want], dtype=torch.float64), 1e-5)
