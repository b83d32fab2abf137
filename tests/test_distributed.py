"""DistributedLoss on real processes, held against the formula on the ranks' rows joined."""

import copy
from dataclasses import replace
from functools import partial

import calls
import literal
import pytest
import torch
from accuracy import (
    GRADIENT_TOLERANCE,
    VALUE_TOLERANCE,
    Expected,
    assert_close,
    assert_matches_formula,
    value_and_gradient,
)
from batches import draw, randn, shuffled_labels
from calls import DEFAULT_LOSSES, LOSSES, each
from ranks import World
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.parallel import DistributedDataParallel

import simkernels as sk
from simkernels.backends import cpu

CALL = calls.supcon()
each_mode = pytest.mark.parametrize("mode", ["eager", "fullgraph"])


@pytest.fixture(scope="module", params=[1, 2, 3], ids="world{}".format)
def world(request, tmp_path_factory):
    world = World(request.param, tmp_path_factory.mktemp("world") / "store")
    yield world
    world.close()


# What the ranks run


def prepared(function, mode: str):
    if mode == "eager":
        return function
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=mode == "fullgraph")


def rank_value(loss, mode, *arguments):
    return prepared(sk.DistributedLoss(loss), mode)(*arguments).detach()


def rank_gradient(loss, mode, z, labels):
    return value_and_gradient(prepared(sk.DistributedLoss(loss), mode), z, labels)


def encoder() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 4)).double()


def trained(model, loss, x, labels):
    """The parameters after two steps."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        optimizer.zero_grad()
        loss(model(x), labels).backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def rank_training(loss, mode, x, labels):
    model = DistributedDataParallel(encoder())
    return trained(model, prepared(sk.DistributedLoss(loss), mode), x, labels)


def rank_graph_count(z, labellings):
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    run = torch.compile(sk.DistributedLoss(CALL.run), backend=counter, fullgraph=True)
    for labels in labellings:
        value_and_gradient(run, z, labels)
    return counter.frame_count


def rank_second_derivative(z, labels):
    value = sk.DistributedLoss(PlainTorchLoss())(z.requires_grad_() + z**3, labels)
    (gradient,) = torch.autograd.grad(value, z, create_graph=True)
    gradient.sum().backward()


def rank_sets(loss, mode, sets, labels):
    """The value, and the gradient of each set and of each parameter."""
    sets = [z.requires_grad_() for z in sets]
    arguments = sets if labels is None else [sets[0], labels[0], None, *sets[1:], *labels[1:]]
    value = prepared(sk.DistributedLoss(loss), mode)(*arguments)
    return value.detach(), torch.autograd.grad(value, [*sets, *loss.parameters()])


def rank_pairs_visited(loss, z, labels):
    """The most pairs of rows that one primitive was given."""
    sizes = [0]

    def counted(primitive, x, y, *arguments):
        columns = y if isinstance(y, list) else [y]
        sizes.append(len(x.rows) * sum(len(side.rows) for side in columns))
        return primitive(x, y, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("contrast", "weighted_total"):
            patch.setattr(cpu, name, partial(counted, getattr(cpu, name)))
        sk.DistributedLoss(loss)(z, labels)
    return max(sizes)


class WithBank(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.encoder, self.loss = encoder(), loss

    def forward(self, x, labels):
        return self.loss(self.encoder(x), labels)


def values_in_training(model, x, labels):
    optimizer, values = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(3):
        optimizer.zero_grad()
        values.append(model(x, labels))
        values[-1].backward()
        optimizer.step()
    return torch.stack(values).detach()


def rank_bank(loss, x, labels):
    loss = copy.deepcopy(loss)  # its buffers came in memory that the ranks share
    return values_in_training(DistributedDataParallel(WithBank(loss)), x, labels)


class PlainTorchLoss(nn.Module):
    def forward(self, z, labels):
        return literal.supcon_loss(z, labels)


class DoubledLoss(sk.SupConLoss):
    def forward(self, z, labels):
        return 2 * super().forward(z, labels)


# What the tests expect


def shares(world, z, labels, empty: int | None = None) -> list[tuple]:
    """Each rank's rows and labels, in uneven shares."""
    sizes = [0 if rank == empty else 2 + 3 * rank for rank in range(world.size)]
    sizes[-1 if empty == 0 else 0] += len(z) - sum(sizes)
    parts = [None] * world.size if labels is None else labels.split(sizes)
    return [(rows.clone(), own) for rows, own in zip(z.split(sizes), parts, strict=True)]


def check(world, call, mode, parts, z, labels) -> None:
    """Every rank has the formula's value, and its rows' gradient times the world size."""
    results = world.run(rank_gradient, [(call.run, mode, *part) for part in parts])
    expected = Expected.of(call, z, labels)
    filled = [result for result in results if len(result[1])]
    for value, _ in results:
        expected.check_value(value)
    assert all(torch.equal(value, filled[0][0]) for value, _ in filled)
    gradient = torch.cat([gradient for _, gradient in filled])
    assert gradient.dtype == z.dtype
    size = world.size * expected.gradient_size
    scaled = replace(expected, gradient=world.size * expected.gradient, gradient_size=size)
    scaled.check_gradient(gradient.view_as(z))


def needs_company(world) -> None:
    if world.size == 1:
        pytest.skip("takes two ranks")


@each(LOSSES)
def test_with_no_process_group_it_is_the_bare_loss(call):
    assert_matches_formula(replace(call, run=sk.DistributedLoss(call.run)), *draw(call))


@each(LOSSES)
def test_uneven_ranks_get_the_loss_of_all_rows(world, call):
    batch = draw(call)
    check(world, call, "eager", shares(world, *batch), *batch)


@pytest.mark.parametrize(
    ("call", "mode"), [*((call, "eager") for call in LOSSES), (CALL, "fullgraph")], ids=str
)
def test_ddp_takes_the_steps_of_one_process(world, call, mode):
    x, labels = draw(call, dtype=torch.float64)
    want = trained(encoder(), call.formula, x, labels)
    parts = shares(world, x, labels, empty=1 if world.size == 3 else None)
    for got in world.run(rank_training, [(call.run, mode, *part) for part in parts]):
        assert_close(got, want, 1e-10)


def check_sets(world, loss, mode, formula, sets, labels=None, absent=()) -> None:
    """`formula` takes the sets, and then any parameter. Rank 1 has no rows in the `absent` sets."""
    leaves = [z.detach().double().requires_grad_() for z in (*sets, *loss.parameters())]
    want = formula(*leaves)
    split = [
        shares(world, z, labels and labels[at], 1 if at in absent else None)
        for at, z in enumerate(sets)
    ]
    jobs = [tuple(map(list, zip(*own, strict=True))) for own in zip(*split, strict=True)]
    results = world.run(rank_sets, [(loss, mode, own, labels and ids) for own, ids in jobs])
    tolerance = GRADIENT_TOLERANCE[sets[0].dtype]
    for value, _ in results:
        assert_close(value, want, VALUE_TOLERANCE[value.dtype], max(10, abs(want.item())))
    for at, gradient in enumerate(torch.autograd.grad(want, leaves)):
        parts = [gradients[at] for _, gradients in results]
        for got in [torch.cat(parts) / world.size] if at < len(sets) else parts:
            assert_close(got, gradient, tolerance, what="gradient")


def learned(value: float) -> nn.Parameter:
    return nn.Parameter(torch.tensor(value, dtype=torch.float64))


@each_mode
@pytest.mark.parametrize("symmetric", [False, True])
def test_two_towers_meet_the_keys_and_negatives_of_all_ranks(world, mode, symmetric):
    def formula(*inputs):
        return literal.infonce_terms(*inputs[:3], temperature=inputs[3], symmetric=symmetric).mean()

    sets = [randn(19, 5).float(), randn(19, 5, seed=1).float(), randn(15, 2, 5).float()]
    loss = sk.InfoNCELoss(learned(0.1), symmetric)
    check_sets(world, loss, mode, formula, sets, absent=[0, 1] if symmetric else [2])


LEARNED = [
    sk.SupConLoss(learned(0.1)),
    *(
        make(learned(tau))
        for make in (sk.GraphCutLoss, sk.FacilityLocationLoss)
        for tau in (0.5, 0.004)
    ),
]


@pytest.mark.parametrize("loss", [*LEARNED, sk.LogDetLoss(), sk.LogDetLoss(lam=0.5)])
@pytest.mark.parametrize("count", [1, 2], ids=["one_set", "with_reference"])
def test_shards_add_up_with_a_learned_temperature_and_with_reference_rows(world, loss, count):
    labels = [shuffled_labels((7, 1, 12, 2)), shuffled_labels((9, 3, 1, 6)) + 3][:count]
    sets = [randn(len(own), 5, seed=len(own)).float() for own in labels]

    def formula(*inputs):
        sides = inputs[0], labels[0], inputs[count - 1], labels[-1]
        return literal.loss_against(loss, *sides, inputs[-1], is_within=count == 1)

    check_sets(world, loss, "eager", formula, sets, labels, absent=[0] * (world.size == 3))


@each([*DEFAULT_LOSSES, CALL])
def test_all_ranks_turn_to_float64_if_the_rows_of_one_are_parallel(world, call):
    z, labels = draw(call)
    z[-5:] = 1 + 1e-3 * z[-5:]
    check(world, call, "eager", shares(world, z, labels), z, labels)


@each([*DEFAULT_LOSSES, CALL])
def test_a_rank_visits_only_the_pairs_of_its_own_rows(world, call):
    jobs = [(call.run, randn(20, 5, seed=rank), torch.arange(20) % 4) for rank in range(world.size)]
    for pairs in world.run(rank_pairs_visited, jobs):
        assert 0 < pairs <= 20 * 20 * world.size


def test_a_bank_of_all_ranks_rows_trains_as_in_one_process(world):
    bank, (x, labels) = sk.MemoryBank(sk.GraphCutLoss(), 40), draw(CALL, dtype=torch.float64)
    want = values_in_training(WithBank(copy.deepcopy(bank)), x, labels)
    jobs = [(sk.DistributedLoss(bank), *part) for part in shares(world, x, labels)]
    for got in world.run(rank_bank, jobs):
        assert_close(got, want, 1e-10)


def test_a_bank_inside_ddp_survives_the_broadcast_of_its_buffers(world):
    bank, batch = sk.MemoryBank(sk.SupConLoss(), 40), draw(CALL, dtype=torch.float64)
    want = values_in_training(WithBank(copy.deepcopy(bank)), *batch)
    for got in world.run(rank_bank, [(bank, *batch)] * world.size):
        assert_close(got, want, 1e-10)


@each_mode
def test_an_empty_rank_needs_no_labels_and_no_particular_layout(world, mode):
    needs_company(world)
    batch = draw(CALL, dtype=torch.float64)
    parts = shares(world, *batch, empty=0)
    parts[0] = torch.empty(0, 1), None
    check(world, CALL, mode, parts, *batch)


def test_all_ranks_may_be_empty(world):
    for value, gradient in world.run(
        rank_gradient, [(CALL.run, "eager", torch.empty(0, 5), [])] * world.size
    ):
        assert value == 0
        assert gradient.shape == (0, 5)


@each_mode
def test_without_labels_samples_on_different_ranks_are_different_classes(world, mode):
    z = randn(20, 2, 5)
    labels = torch.arange(20).repeat_interleave(2)
    check(world, CALL, mode, shares(world, z, None), z.flatten(0, 1), labels)


def test_ignored_rows_are_dropped_even_if_they_fill_a_rank(world):
    z, labels = draw(CALL)
    labels[-9:] = -100
    z[-1] = torch.nan
    parts = [(rows, own.tolist()) for rows, own in shares(world, z, labels)]
    check(world, CALL, "eager", parts, z, labels)


def test_a_name_means_one_class_on_all_ranks(world):
    z, labels = draw(CALL)
    labels = labels.sort().values  # so that the ranks see different names
    parts = [(rows, [f"class {c}" for c in own]) for rows, own in shares(world, z, labels)]
    check(world, CALL, "eager", parts, z, labels)


@each_mode
def test_a_bfloat16_gradient_is_rounded_once(world, mode):
    z, labels = draw(CALL, dtype=torch.bfloat16)
    parts = shares(world, z, labels)
    check(world, CALL, mode, parts, z, labels)
    narrow = world.run(rank_gradient, [(CALL.run, "eager", *part) for part in parts])
    wide = world.run(rank_gradient, [(CALL.run, "eager", z.float(), own) for z, own in parts])
    for (_, got), (_, unrounded) in zip(narrow, wide, strict=True):
        assert torch.equal(got, unrounded.bfloat16())


def test_compiled_and_eager_ranks_work_together(world):
    z, labels = draw(CALL, dtype=torch.bfloat16)
    parts = shares(world, z, labels)
    jobs = [(CALL.run, "eager", *part) for part in parts]
    jobs[0] = CALL.run, "fullgraph", parts[0][0].requires_grad_(), parts[0][1]
    for value in world.run(rank_value, jobs):
        Expected.of(CALL, z, labels).check_value(value)


def test_new_labels_cause_no_recompile(world):
    labellings = [torch.arange(8) % classes for classes in (2, 3, 5)]
    assert set(world.run(rank_graph_count, [(randn(8, 3), labellings)] * world.size)) == {1}


@each([*DEFAULT_LOSSES, CALL])
def test_a_row_that_is_not_finite_reaches_every_ranks_value_and_gradient(world, call):
    z, labels = draw(call)
    z[0, 0] = torch.inf
    jobs = [(call.run, "eager", *part) for part in shares(world, z, labels)]
    for value, gradient in world.run(rank_gradient, jobs):
        assert not value.isfinite()
        assert not gradient.isfinite().all()


def test_a_loss_in_plain_torch_may_be_wrapped(world):
    batch = draw(CALL)
    check(world, replace(CALL, run=PlainTorchLoss()), "eager", shares(world, *batch), *batch)


def test_a_second_derivative_is_refused_since_it_would_miss_the_other_ranks(world):
    for outcome in world.attempt(rank_second_derivative, shares(world, *draw(CALL))):
        assert "second derivative" in str(outcome)


def test_compiling_does_not_bypass_the_forward_of_a_subclass(world):
    batch = draw(CALL)
    jobs = [(DoubledLoss(), "with_breaks", *part) for part in shares(world, *batch)]
    for value in world.run(rank_value, jobs):
        Expected.of(CALL, *batch).check_value(value / 2)


Z, LABELS = randn(6, 5).float(), torch.arange(6) % 2
BAD_INPUT = {
    "labels has 4 entries": (Z, LABELS[:4]),
    "embeddings must be float32": (Z.long(), LABELS),
    "embeddings must be [N, d]": (Z[0], LABELS),
    "labels is None": (Z, None),
    "embeddings must be a torch.Tensor": (None, LABELS),
    "labels must be integers": (Z, [None] * 6),
    "indices_tuple must be None": (Z, LABELS, (LABELS, LABELS, LABELS)),
}
# An op cannot take the last three as arguments, so they need a graph break.
BAD_CASES = [
    *((cause, "eager") for cause in BAD_INPUT),
    *((cause, "fullgraph") for cause in list(BAD_INPUT)[:2]),
    *((cause, "with_breaks") for cause in list(BAD_INPUT)[-3:]),
]


def assert_group_still_works(world) -> None:
    batch = draw(CALL)
    check(world, CALL, "eager", shares(world, *batch), *batch)


@pytest.mark.parametrize(("cause", "mode"), BAD_CASES)
def test_bad_input_on_one_rank_raises_on_all(world, cause, mode):
    jobs = [(CALL.run, "eager", Z, LABELS)] * (world.size - 1)
    *others, own = world.attempt(rank_value, [*jobs, (CALL.run, mode, *BAD_INPUT[cause])])
    assert isinstance(own, ValueError | TypeError)
    assert cause in str(own)
    for error in others:
        assert isinstance(error, ValueError)
        assert f"rank {world.size - 1} got bad input" in str(error)
    assert_group_still_works(world)


def test_a_bad_learned_tau_on_one_rank_raises_on_all(world):
    taus = [0.5] * (world.size - 1) + [-1.0]
    jobs = [(sk.GraphCutLoss(torch.tensor(tau)), "eager", Z, LABELS) for tau in taus]
    *others, own = world.attempt(rank_value, jobs)
    assert "tau must be positive" in str(own)
    assert all("got bad input" in str(error) for error in others)
    assert_group_still_works(world)


DISAGREEMENTS = {
    "[N, 4]": (Z[:, :4], LABELS),
    "[N, 1, 5]": (Z[:, None], LABELS),
    "float64": (Z.double(), LABELS),
    "without labels": (Z[:, None], None),
    "on the CPU on all ranks or on none": (Z.to("meta"), LABELS),
}


@pytest.mark.parametrize("cause", DISAGREEMENTS)
def test_ranks_that_disagree_all_raise(world, cause):
    needs_company(world)
    jobs = [(CALL.run, "eager", Z, LABELS)] * (world.size - 1)
    for error in world.attempt(rank_value, [*jobs, (CALL.run, "eager", *DISAGREEMENTS[cause])]):
        assert isinstance(error, ValueError)
        assert cause in str(error)
    assert_group_still_works(world)


def rank_whole_gradient(loss, z, labels):
    """Also gives the dtypes that Triton's whole losses were asked to take all the rows in."""
    from simkernels.backends import triton

    seen, whole_loss = set(), triton.whole_loss
    with pytest.MonkeyPatch.context() as patch, sk.use_backend("triton"):
        patch.setattr(
            triton,
            "whole_loss",
            lambda z, recipe: seen.add((len(z), z.dtype)) or whole_loss(z, recipe),
        )
        return *rank_gradient(loss, "eager", z, labels), seen


def test_a_few_gpus_each_take_the_whole_loss_in_half_precision(world):
    pytest.importorskip("triton")
    z, labels = draw(CALL, dtype=torch.float16)
    cuts = [0, 9][: world.size - 1]
    parts = zip(z.tensor_split(cuts), labels.tensor_split(cuts), strict=True)
    values, gradients, seen = zip(
        *world.run(rank_whole_gradient, [(CALL.run, *part) for part in parts]), strict=True
    )
    want = Expected.of(CALL, z, labels)
    want.check_value(values[-1])
    assert_close(torch.cat(gradients), world.size * want.gradient, GRADIENT_TOLERANCE[z.dtype])
    assert all((len(z), z.dtype) in own for own in seen)


def test_names_on_one_rank_and_numbers_on_another_are_refused(world):
    labels = [["0", "0"], [0, 0], [-100, -100]]
    outcomes = world.attempt(
        rank_value, [(CALL.run, "eager", randn(2, 3), y) for y in labels[: world.size]]
    )
    assert {"only ranks [0] have names" in str(each) for each in outcomes} == {world.size > 1}
    if world.size == 3:
        world.run(rank_value, [(CALL.run, "eager", randn(2, 3), labels[at]) for at in (0, 2, 0)])
