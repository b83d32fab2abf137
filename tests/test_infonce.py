"""InfoNCELoss against its formula and against the libraries that it stands in for."""

import json
from functools import partial
from pathlib import Path

import literal
import pytest
import torch
from accuracy import assert_close, assert_sets_match
from batches import randn

import simkernels as sk

each_form = pytest.mark.parametrize("symmetric", [False, True], ids=["one_way", "symmetric"])


def towers(*negatives: int, pairs=9, dtype=torch.float32, device="cpu") -> list[torch.Tensor]:
    shapes = [(pairs,), (pairs,), negatives][: 2 + bool(negatives)]
    sets = [randn(*shape, 6, seed=seed) for seed, shape in enumerate(shapes)]
    return [z.to(device, dtype).requires_grad_() for z in sets]


def check(loss, *sets, run=None) -> None:
    def formula(*sets):
        terms = literal.infonce_terms(*sets, temperature=loss.temperature, symmetric=loss.symmetric)
        return terms if loss.reduction == "none" else terms.mean()

    assert_sets_match(run or loss, formula, *sets, size=1 / loss.temperature)


@each_form
@pytest.mark.parametrize("negatives", [(), (4,), (9, 2), (0,)], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_is_cross_entropy_over_keys_and_negatives(backend, symmetric, negatives, reduction):
    check(sk.InfoNCELoss(0.07, symmetric, reduction), *towers(*negatives, device=backend.device))


@pytest.mark.parametrize("frozen", [0, 1, 2])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_any_set_may_be_frozen_in_any_dtype(backend, frozen, dtype):
    sets = towers(5, dtype=dtype, device=backend.device)
    sets[frozen].requires_grad_(False)
    check(sk.InfoNCELoss(symmetric=True), *sets)


def test_the_towers_may_differ_in_dtype_and_strides(backend):
    queries, keys = towers(device=backend.device)
    check(sk.InfoNCELoss(), queries.detach().bfloat16().requires_grad_(), keys.T.contiguous().T)


def test_keys_that_all_point_one_way_keep_their_gradient():
    queries, keys = towers(pairs=30)
    check(sk.InfoNCELoss(), queries, (1 + 1e-4 * keys.detach()).requires_grad_())


@each_form
@pytest.mark.parametrize("pairs", [0, 1])
def test_a_batch_with_nothing_to_choose_from_gives_zero(backend, symmetric, pairs):
    sets = towers(pairs=pairs, device=backend.device)
    value = sk.InfoNCELoss(symmetric=symmetric)(*sets)
    assert abs(value) < 20 * 1e-5
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(value, sets))


@pytest.mark.parametrize("faulty", [0, 1, 2])
def test_a_row_that_is_not_finite_reaches_the_value_and_every_gradient(backend, faulty):
    sets = towers(3, device=backend.device)
    sets[faulty].detach()[1, 2] = torch.inf
    value = sk.InfoNCELoss()(*sets)
    assert all(part.isnan().all() for part in (value, *torch.autograd.grad(value, sets)))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_it_compiles_into_one_graph(reduction, compiler):
    loss = sk.InfoNCELoss(symmetric=True, reduction=reduction)
    torch.compiler.reset()
    run = torch.compile(lambda q, *rest: loss(2 * q, *rest), backend=compiler, fullgraph=True)
    check(loss, *towers(9, 2), run=run)


def test_value_and_gradient_equal_those_of_sentence_transformers():
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    theirs = MultipleNegativesRankingLoss(torch.nn.Identity()).compute_loss_from_embeddings
    sets = towers(9, 2, dtype=torch.float64)
    assert_sets_match(sk.InfoNCELoss(), lambda q, k, n: theirs([q, k, *n.unbind(1)], None), *sets)


def test_value_and_gradients_equal_those_recorded_from_open_clip():
    record = json.loads((Path(__file__).parent / "peer_values/open_clip.json").read_text())
    wide = partial(torch.tensor, dtype=torch.float64)
    leaves = [wide(record[name], requires_grad=True) for name in ("images", "texts", "logit_scale")]
    value = sk.InfoNCELoss(1 / leaves[2].exp(), symmetric=True)(*leaves[:2])
    assert_close(value, wide(record["value"]), 1e-10)
    for got, want in zip(torch.autograd.grad(value, leaves), record["gradients"], strict=True):
        assert_close(got, wide(want), 1e-10)


Z = randn(4, 3).float()
BAD_ARGUMENTS = {
    "one row for each query": (Z, Z[:3]),
    "queries and keys must have one width": (Z, Z[:, :2]),
    "queries and negatives must both be float64 or neither": (Z, Z, Z.double()),
    "use sk.SupConLoss": (Z, torch.arange(4)),
    r"queries must be \[N, d\]": (Z[None], Z),
    r"negatives must be \[M, d\]": (Z, Z, Z[0]),
    "negatives must be a torch.Tensor": (Z, Z, [Z]),
}


@pytest.mark.parametrize("cause", BAD_ARGUMENTS)
def test_an_error_names_its_cause(cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        sk.InfoNCELoss()(*BAD_ARGUMENTS[cause])
