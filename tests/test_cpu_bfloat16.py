"""Rows in bfloat16 are multiplied as they came, and keep the promises of half precision.

Instruction sets without such products emulate them here, so any machine runs this.
"""

from functools import partial

import literal
import pytest
import torch
from accuracy import VALUE_TOLERANCE, assert_close, assert_within_twice_the_rounding
from batches import randn, shuffled_labels
from fuzz import emulating_bfloat16

import simkernels as sk
from simkernels.backends import cpu

WIDTH = 70
SKEWED, PAIRS = [120, 50, 30, 9, 1], [2] * 105
CUT = sk.GraphCut(sk.RBF(8.0), lam=0.3)


def whole(terms, loss):
    return loss, lambda z, labels: terms(loss, z, labels).sum()


# With no variance term, the whole gradient comes from rounded weights.
ONE_SET = {
    "GraphCutLoss": whole(literal.graph_cut_loss_terms, sk.GraphCutLoss(variance_weight=0)),
    "FacilityLocationLoss": whole(
        literal.facility_location_loss_terms, sk.FacilityLocationLoss(variance_weight=0)
    ),
    "SupConLoss": (sk.SupConLoss(), literal.supcon_loss),
    "graph cut": (partial(sk.total_information, CUT), partial(literal.total_information, CUT)),
}


@pytest.fixture(params=cpu.instruction_sets())
def taken(request, monkeypatch):
    """Whether each call of a kernel that multiplies rows took them in bfloat16."""
    taken, sides = [], cpu._sides

    def noting(*arguments, has_products=True):
        found = sides(*arguments, has_products=has_products)
        taken.extend([found[0][-1] is not None] * has_products)
        return found

    monkeypatch.setattr(cpu, "_sides", noting)
    with sk.use_backend("cpu"), cpu.use_instruction_set(request.param), emulating_bfloat16():
        if not cpu.multiplies_bfloat16():
            pytest.skip("this processor has AVX-512 without bfloat16")
        yield taken


def check(ours, formula, *sets):
    sets = [rows.bfloat16().requires_grad_() for rows in sets]
    wide = [rows.detach().double().requires_grad_() for rows in sets]
    value, exact = ours(*sets), formula(*wide)
    assert_close(value, exact, VALUE_TOLERANCE[torch.float32])
    gradients = torch.autograd.grad(value, sets), torch.autograd.grad(exact, wide)
    for got, want in zip(*gradients, strict=True):
        assert_within_twice_the_rounding(got, want)


def classes(sizes, spread: float, seed: int = 0):
    labels = shuffled_labels(sizes, seed)
    centres = randn(int(labels.max()) + 1, WIDTH)
    return centres[labels] + spread * randn(len(labels), WIDTH, seed=seed + 1), labels


@pytest.mark.parametrize(("sizes", "spread"), [(SKEWED, 1.5), (PAIRS, 0.5), ([21] * 10, 0.05)])
@pytest.mark.parametrize("name", ONE_SET)
def test_one_set_keeps_its_value_and_nearly_its_gradient(taken, name, sizes, spread):
    z, labels = classes(sizes, spread)
    check(*(partial(call, labels=labels) for call in ONE_SET[name]), z)
    assert taken == [True]


@pytest.mark.parametrize("name", list(ONE_SET)[:3])
def test_rows_against_reference_embeddings_do_too(taken, name):
    (x, labels), (y, y_labels) = classes([8] * 5, 1.5), classes(SKEWED, 1.5, seed=5)
    loss = ONE_SET[name][0]
    scale = loss.temperature if name == "SupConLoss" else loss.tau
    check(
        lambda x, y: loss(x, labels, ref_emb=y, ref_labels=y_labels),
        lambda x, y: literal.loss_against(loss, x, labels, y, y_labels, scale),
        x,
        y,
    )
    assert set(taken) == {True}


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_key_and_its_hard_negative_nearly_cancel_and_keep_their_digits(taken, symmetric):
    keys = randn(210, WIDTH)
    queries, negatives = keys + randn(210, WIDTH, seed=1), keys + 0.1 * randn(210, WIDTH, seed=2)
    check(
        sk.InfoNCELoss(0.05, symmetric),
        lambda *sets: literal.infonce_terms(*sets, temperature=0.05, symmetric=symmetric).mean(),
        queries,
        keys,
        negatives,
    )
    assert taken == [True]


def test_a_learned_temperature_gets_its_gradient(taken):
    keys = randn(210, WIDTH).bfloat16()
    queries = (keys + 3 * randn(210, WIDTH, seed=1)).bfloat16()
    ours, exact = (torch.tensor(0.1, dtype=d, requires_grad=True) for d in (None, torch.double))
    sk.InfoNCELoss(ours, symmetric=True)(queries, keys).backward()
    wide = queries.double(), keys.double()
    literal.infonce_terms(*wide, temperature=exact, symmetric=True).mean().backward()
    assert_close(ours.grad, exact.grad, 1e-4)
    assert taken == [True]


def test_rows_of_any_length_are_served(taken):
    z, labels = classes(SKEWED, 1.5)
    lengths = 10.0 ** torch.linspace(-25, 25, len(z))[:, None]
    z = (z * lengths).index_fill_(0, torch.tensor([7]), 0).bfloat16().requires_grad_()
    wide = z.detach().double().requires_grad_()
    value, exact = sk.SupConLoss()(z, labels), literal.supcon_loss(wide, labels)
    (value + exact).backward()
    assert_close(value, exact, VALUE_TOLERANCE[torch.float32])
    assert_close(z.grad * lengths, wide.grad * lengths, 2**-8)
    assert taken == [True]


@pytest.mark.parametrize("name", ONE_SET)
def test_rows_far_from_the_origin_take_float32(taken, name):
    z, labels = classes(SKEWED, 1.5)
    check(*(partial(call, labels=labels) for call in ONE_SET[name]), z + 8)
    assert taken == [False]


def test_two_towers_in_narrow_cones_take_float32(taken):
    queries, keys = (randn(1, WIDTH, seed=s) + 0.2 * randn(210, WIDTH, seed=s + 1) for s in (1, 3))
    formula = partial(literal.infonce_terms, temperature=0.05)
    check(sk.InfoNCELoss(0.05), lambda *sets: formula(*sets).mean(), queries, keys)
    assert taken == [False]
