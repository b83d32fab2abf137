"""Reference embeddings, a learned temperature, and a term for each row."""

import copy

import literal
import pytest
import torch
from accuracy import assert_close, assert_sets_match
from batches import randn, shuffled_labels
from calls import LOSSES, each
from torch import nn

import simkernels as sk

FOUR = [sk.SupConLoss(), sk.GraphCutLoss(), sk.FacilityLocationLoss(), sk.LogDetLoss(lam=0.5)]
BY_ROW = sk.SupConLoss(reduction="none")
# Every similarity between classes underflows, even in float64.
SHARP = [sk.GraphCutLoss(0.004), sk.FacilityLocationLoss(0.004)]
# Each side has a class that the other lacks.
LABELS, REF_LABELS = shuffled_labels((5, 1, 4, 2)), shuffled_labels((6, 1, 3, 4)) + 3


def each_loss(losses):
    return pytest.mark.parametrize("loss", losses, ids=repr)


def sets(dtype=torch.float32, device="cpu") -> list[torch.Tensor]:
    rows = randn(len(LABELS), 5), randn(len(REF_LABELS), 5, seed=1)
    return [z.to(device, dtype).requires_grad_() for z in rows]


def check(loss, x, y, *temperature, labels=(LABELS, REF_LABELS), wrap=lambda run: run) -> None:
    loss = copy.deepcopy(loss)
    usual = getattr(loss, loss.learnable or "jitter")

    def run(x, y, *temperature):
        if temperature:
            setattr(loss, loss.learnable, *temperature)
        return loss(x, labels[0], ref_emb=y, ref_labels=labels[1])

    def formula(x, y, temperature=usual):
        return literal.loss_against(loss, x, labels[0], y, labels[1], temperature)

    assert_sets_match(wrap(run), formula, x, y, *temperature, size=10)


@each_loss([*FOUR, BY_ROW, *SHARP, sk.GraphCutLoss(0.9, normalize=False, balance=1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_rows_against_reference_rows_match_the_formula(backend, loss, dtype):
    check(loss, *sets(dtype, backend.device))


@each_loss([*FOUR, BY_ROW])
@pytest.mark.parametrize("frozen", [0, 1])
def test_either_set_may_be_frozen(backend, loss, frozen):
    both = sets(device=backend.device)
    both[frozen].requires_grad_(False)
    check(loss, *both)


@each_loss(FOUR[:3])
@pytest.mark.parametrize("classes", [(0, 0), (0, 1), (0, None), (None, 2)], ids=str)
def test_a_side_may_have_one_class(loss, classes):
    pairs = zip((LABELS, REF_LABELS), classes, strict=True)
    labels = [own if c is None else torch.full_like(own, 5 + 3 * c) for own, c in pairs]
    check(loss, *sets(), labels=labels)


@each_loss([FOUR[2], SHARP[1]])
def test_facility_location_shrinks_with_the_classes_of_the_columns(backend, loss):
    x, many = sets(device=backend.device)[0], shuffled_labels((300, 60))
    y = randn(len(many), 5, seed=1).float().to(backend.device).requires_grad_()
    check(loss, x, y, labels=(LABELS, many))
    check(loss, y, x, labels=(many, LABELS))


@each_loss(FOUR[1:3])
def test_a_copy_of_the_batch_as_reference_gives_the_loss_of_one_set(backend, loss):
    x = sets(device=backend.device)[0]
    one_set = lambda x: loss(x, LABELS)  # noqa: E731
    assert_sets_match(lambda x: loss(x, LABELS, None, x.clone(), LABELS), one_set, x, size=10)


@each_loss(FOUR)
def test_names_views_and_dropped_rows_work_on_both_sides(loss):
    x, y = randn(4, 2, 5).requires_grad_(), randn(6, 5, seed=1).requires_grad_()
    y.detach()[1] = torch.nan
    names, ref_names = ["b", "c", -100, "b"], ["a", -100, "b", "c", "c", "b"]

    def formula(x, y):
        kept = x[[0, 1, 3]].flatten(0, 1), torch.tensor([1, 1, 2, 2, 1, 1])
        columns = y[[0, 2, 3, 4, 5]], torch.tensor([0, 1, 2, 2, 1])
        return literal.loss_against(loss, *kept, *columns, getattr(loss, loss.learnable or "lam"))

    assert_sets_match(lambda x, y: loss(x, names, None, y, ref_names), formula, x, y)


@each_loss([*FOUR[:3], BY_ROW])
@pytest.mark.parametrize("empty", [0, 1])
def test_an_empty_side_gives_zero(backend, loss, empty):
    both, labels = sets(device=backend.device), [LABELS, REF_LABELS]
    labels[empty] = torch.full_like(labels[empty], -100)
    value = loss(both[0], labels[0], None, both[1], labels[1])
    assert not any(part.any() for part in (value, *torch.autograd.grad(value.sum(), both)))


@each_loss([*FOUR, BY_ROW])
def test_a_reference_row_that_is_not_finite_reaches_everything(backend, loss):
    x, y = sets(device=backend.device)
    y.detach()[3, 1] = torch.inf
    value = loss(x, LABELS, None, y, REF_LABELS)
    assert all(part.isnan().all() for part in (value, *torch.autograd.grad(value.sum(), [x, y])))


@each_loss([*FOUR[:3], BY_ROW, *SHARP])
@pytest.mark.parametrize("rows_are_frozen", [False, True])
def test_a_temperature_gets_its_gradient(backend, loss, rows_are_frozen):
    both = [z.requires_grad_(not rows_are_frozen) for z in sets(device=backend.device)]
    check(loss, *both, torch.tensor([getattr(loss, loss.learnable)], requires_grad=True))


def test_tau_keeps_its_gradient_far_from_the_origin():
    far = [(z.detach() + 3000).requires_grad_() for z in sets()]
    check(sk.GraphCutLoss(normalize=False), *far, torch.tensor(1.5, requires_grad=True))


@each_loss([*FOUR[:3], BY_ROW])
def test_a_parameter_is_learned_on_one_set_and_saved(backend, loss):
    loss, x = copy.deepcopy(loss), sets(device=backend.device)[0]
    setattr(loss, loss.learnable, parameter := nn.Parameter(torch.tensor(0.3)))
    assert list(loss.parameters()) == [parameter] and list(loss.state_dict()) == [loss.learnable]

    def formula(x, temperature):
        return literal.loss_against(loss, x, LABELS, x, LABELS, temperature, is_within=True)

    assert_sets_match(lambda x, _: loss(x, LABELS), formula, x, parameter, size=10)
    setattr(loss, loss.learnable, 0.2)
    assert not loss.state_dict()


@each_loss([*FOUR, BY_ROW])
def test_everything_compiles_into_one_graph(loss):
    torch.compiler.reset()
    temperature = [torch.tensor(0.3, requires_grad=True)] if loss.learnable else []
    compiled = torch.compile(backend="aot_eager", fullgraph=True)
    check(loss, *sets(), *temperature, wrap=compiled)


def test_terms_by_row_list_one_view_after_another_with_zeros_for_dropped_rows(backend):
    z, labels = randn(5, 2, 4).float().to(backend.device), torch.tensor([3, -100, 1, 3, 0])
    kept, ids = labels.repeat(2) != -100, labels.repeat(2)

    def formula(z):
        rows = z.transpose(0, 1).flatten(0, 1)[kept]
        terms, _ = literal.supcon_terms(rows, ids[kept], rows, ids[kept], 0.1, is_within=True)
        return z.new_zeros(10).index_put([kept], terms)

    assert_sets_match(lambda z: BY_ROW(z, labels), formula, z.requires_grad_())


def test_a_schedule_does_not_reach_the_backward_pass_of_earlier_terms():
    loss, x = sk.SupConLoss(0.1, "none"), sets(torch.float64)[0]
    terms = loss(x, LABELS)
    loss.temperature = 0.5
    anchors = len(LABELS) - 1
    (want,) = torch.autograd.grad(anchors * literal.supcon_loss(x, LABELS, 0.1), x)
    assert_close(torch.autograd.grad(terms.sum(), x)[0], want, 1e-10)


@pytest.mark.parametrize("value", [0.0, -0.1, float("nan")])
def test_a_learned_temperature_that_is_not_positive_is_refused(value):
    with pytest.raises(ValueError, match=r"temperature must be positive.*logarithm"):
        sk.SupConLoss(nn.Parameter(torch.tensor(value)))(sets()[0], LABELS)


X, Y = sets()
BAD_ARGUMENTS = {
    "ref_labels is None": (X, LABELS, None, Y),
    "ref_labels needs ref_emb": (X, LABELS, None, None, REF_LABELS),
    "ref_labels has 12 entries but ref_emb has 14": (X, LABELS, None, Y, LABELS),
    "embeddings and ref_emb must have one width": (X, LABELS, None, Y[:, :3], REF_LABELS),
    "both be numbers or both be names": (X, LABELS, None, Y, ["a"] * len(Y)),
    "partner of sample i": (X[:, None], None, None, Y[:, None]),
}


@pytest.mark.parametrize("cause", BAD_ARGUMENTS)
def test_an_error_names_its_cause(cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        sk.GraphCutLoss()(*BAD_ARGUMENTS[cause])


@each([call for call in LOSSES if not call.run.takes_columns])
def test_a_measure_of_one_set_refuses_reference_rows(call):
    with pytest.raises(ValueError, match="cannot use reference embeddings"):
        call.run(X, LABELS, None, Y, REF_LABELS)


def test_a_side_whose_rows_are_all_dropped_may_meet_names():
    x = torch.eye(2)
    assert sk.SupConLoss()(x, [-100, -100], ref_emb=x, ref_labels=["cat", "dog"]) == 0
