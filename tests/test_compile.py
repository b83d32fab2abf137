"""Calls inside a function that torch.compile has compiled."""

from dataclasses import replace

import calls
import literal
import numpy as np
import pytest
import torch
from accuracy import Expected, assert_close, assert_matches_formula, upstream_for
from batches import draw, randn
from calls import DEFAULT_LOSSES, LOSSES, PAIRWISE, PER_CLASS, PER_ROW, RBF, SCALARS, Call, each
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import simkernels as sk
from simkernels.objectives.compiled import scalar_op
from simkernels.similarity import Kind, Phi

GRAPH_CUT = DEFAULT_LOSSES[0]
# One takes its gradient from a kernel, and the other from autograd inside the op.
BOTH_PATHS = [GRAPH_CUT, calls.score(sk.score.FacilityLocation())]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # torch's caches are keyed by the forward graph, and would hide a change to the op's backward.
    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch._dynamo.config.patch(fail_on_recompile_limit_hit=True),
    ):
        yield


def compiled(function, backend="aot_eager", fullgraph=True, **options):
    return torch.compile(function, backend=backend, fullgraph=fullgraph, **options)


def compiled_call(call: Call, backend="aot_eager", **options) -> Call:
    """`call` between two exact ops, so that the graph holds more than the call."""
    run = compiled(lambda z, labels: -call.run(-z.neg(), labels).neg(), backend, **options)
    return replace(call, run=run)


@each(SCALARS)
def test_a_scalar_compiles_once_for_any_labels(call):
    counter = CompileCounterWithBackend("aot_eager")
    call = compiled_call(call, counter)
    for seed, sizes in enumerate([(7, 1, 12, 2, 5), (13, 14), (3,) * 9]):
        assert_matches_formula(call, *draw(call, sizes, seed=seed))
    assert counter.frame_count == 1


@each([*DEFAULT_LOSSES, calls.supcon()])
def test_a_model_with_the_loss_inside_trains_under_inductor(call):
    class Model(nn.Module):
        def __init__(self, loss):
            super().__init__()
            self.weight, self.loss = nn.Parameter(randn(5, 4)), loss

        def forward(self, x, labels):
            return 3 * self.loss((x @ self.weight).tanh(), labels)

    x, labels = draw(call, dtype=torch.float64)
    ours, exact = Model(call.run), Model(call.formula)
    got, want = compiled(ours, "inductor")(x, labels), exact(x, labels)
    torch.autograd.backward([got, want])
    assert_close(got, want, 1e-10)
    assert_close(ours.weight.grad, exact.weight.grad, 1e-10, what="gradient")


def test_set_mutual_information_compiles():
    f, z = sk.FacilityLocation(RBF), randn(11, 3)
    got = compiled(sk.set_mutual_information)(f, z[:4], z[4:])
    assert_close(got, literal.set_mutual_information(f, z[:4], z[4:]), 1e-10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("wants_grad", [False, True])
def test_the_scalar_op_passes_opcheck(dtype, wants_grad):
    text, numbers = sk.SIMLoss(sk.GraphCut(sk.Dot())).describe()
    numbers = [torch.tensor(number, dtype=torch.float64) for number in numbers]
    z = randn(2, 6, 3).to(dtype).transpose(0, 1).requires_grad_(wants_grad)
    for labels in (None, torch.arange(6) % 2):
        torch.library.opcheck(scalar_op, (z, labels, text, numbers, wants_grad))


def test_an_exported_loss_keeps_its_gradient_and_the_names_that_were_stored():
    z, labels = draw(GRAPH_CUT)
    program = torch.export.export(sk.GraphCutLoss(), (z.requires_grad_(), labels))
    exported = program.run_decompositions().module()
    assert_matches_formula(replace(GRAPH_CUT, run=exported), z, labels)
    names = [argument.name for argument in scalar_op._schema.arguments]
    assert names == ["embeddings", "labels", "text", "numbers", "wants_grad"]


def test_a_program_that_the_first_release_exported_still_runs():
    z, labels = draw(GRAPH_CUT)
    text = "('simkernels.losses.training.GraphCutLoss',...,...,True,) # 2"
    numbers = list(torch.tensor([0.3, 0.2], dtype=torch.float64))
    assert scalar_op(z, labels, text, numbers, False)[0] == sk.GraphCutLoss(0.3, 0.2)(z, labels)


@pytest.mark.parametrize(("dynamic", "graphs"), [(True, 1), (None, 2)])
def test_the_batch_size_may_change(dynamic, graphs):
    counter = CompileCounterWithBackend("aot_eager")
    call = compiled_call(GRAPH_CUT, counter, dynamic=dynamic)
    for size in range(4, 16):
        assert_matches_formula(call, *draw(call, (size, 3, 2)))
    assert counter.frame_count == graphs


@each(BOTH_PATHS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_input_gives_a_float32_value_and_a_gradient_rounded_once(call, dtype):
    z, labels = draw(call, dtype=dtype)
    assert_matches_formula(compiled_call(call), z, labels)


@each(BOTH_PATHS)
def test_autocast_inside_or_around_the_compiled_function_changes_nothing(call):
    inside = compiled_call(replace(call, run=torch.autocast("cpu")(call.run)))
    around = replace(call, run=torch.autocast("cpu")(compiled(call.run)))
    for variant in (inside, around):
        assert_matches_formula(variant, *draw(call))


@each(BOTH_PATHS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_gradient_is_taken_where_none_is_wanted(call, mode):
    z, labels = draw(call)
    with mode():
        value = compiled(call.run)(z.requires_grad_(), labels)
    assert not value.requires_grad
    Expected.of(call, z, labels).check_value(value)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_setting_may_follow_a_schedule(backend):
    loss, counter = sk.SupConLoss(), CompileCounterWithBackend(backend)
    run = compiled(loss, counter)
    z, labels = draw(calls.supcon(), dtype=torch.float64)
    for step in range(1, 13):
        loss.temperature = 0.05 * step
        Expected.of(calls.supcon(0.05 * step), z, labels).check(run, z, labels)
    assert counter.frame_count == 2


def test_a_change_to_any_part_of_a_loss_is_honoured():
    loss = sk.SIMLoss(sk.FacilityLocation(sk.RBF()), mi_weight=0.5)
    run, (z, labels) = compiled(loss), draw(GRAPH_CUT, dtype=torch.float64)
    changes = [
        (loss, "ti_weight", 1.0),
        (loss.f.similarity, "tau", 2.0),
        (loss.f, "mi", "flvmi"),
        (loss.f, "similarity", sk.Cosine()),
        (loss, "f", sk.GraphCut(RBF)),
    ]
    for change in changes:
        setattr(*change)
        assert_close(run(z, labels), literal.sim_loss(loss.f, z, labels, 1.0, 0.5), 1e-10)


def test_set_functions_and_losses_may_be_built_inside():
    @compiled
    def run(z, labels, tau):
        f = sk.GraphCut(sk.RBF(tau), lam=0.3)
        return sk.total_information(f, z, labels) + sk.SupConLoss(tau)(z, labels)

    z, labels = draw(GRAPH_CUT, dtype=torch.float64)
    for tau in (0.5, 0.7, 2):
        want = literal.total_information(sk.GraphCut(sk.RBF(tau), lam=0.3), z, labels)
        assert_close(run(z, labels, tau), want + literal.supcon_loss(z, labels, tau), 1e-10)


def test_a_subclass_may_wrap_forward():
    class Weighted(sk.GraphCutLoss):
        def __init__(self, weight):
            super().__init__()
            self.weight = weight

        def forward(self, z, labels):
            return self.weight * super().forward(z, labels)

    z, labels = draw(GRAPH_CUT)
    Expected.of(GRAPH_CUT, z, labels).check_value(compiled(Weighted(4.0))(z, labels) / 4)


class Lifted(sk.Similarity):
    """ShiftedEuclidean, as a user might write it."""

    phi = Phi(Kind.SQUARED_DISTANCE, -1.0)

    def __init__(self, shift):
        self.shift = shift


class Widened(sk.RBF):
    factor = 1

    @property
    def phi(self):
        return sk.RBF(self.tau * float(self.factor)).phi


class Scaled(sk.SIMLoss):
    scale = 1.0

    def evaluate(self, batch):
        return self.f.total(batch, float(self.scale))


def cut(similarity):
    return lambda z, labels: sk.total_information(sk.GraphCut(similarity), z, labels)


def assert_is_cut_of(similarity, run, weight=1.0):
    call = calls.sim_loss(sk.GraphCut(similarity), weight)
    assert_matches_formula(replace(call, run=run), *draw(call, dtype=torch.float64))


@pytest.mark.parametrize("shifts", [(0.5, 2.0, 3.5), (1, 2, 3)], ids=["floats", "integers"])
def test_the_state_of_a_subclass_reaches_the_graph_and_may_change(shifts):
    similarity = Lifted(0.0)
    run = compiled(cut(similarity))
    for similarity.shift in shifts:
        assert_is_cut_of(sk.ShiftedEuclidean(similarity.shift), run)


def test_state_that_hides_a_default_of_the_class_is_seen_once_it_is_set():
    loss = Scaled(sk.GraphCut(Widened(0.5)))
    run = compiled(loss)
    assert_is_cut_of(sk.RBF(0.5), run)
    loss.f.similarity.factor = 3
    assert_is_cut_of(sk.RBF(1.5), run)
    loss.scale = 2.5
    assert_is_cut_of(sk.RBF(1.5), run, 2.5)


def test_state_that_no_graph_can_carry_breaks_the_graph():
    loss = Scaled(sk.GraphCut(RBF))
    loss.scale = torch.tensor(2.5)
    with pytest.raises(RuntimeError, match=r"holds state.*fullgraph=False"):
        compiled(loss)(*draw(GRAPH_CUT))
    assert_is_cut_of(RBF, compiled(loss, fullgraph=False), 2.5)


def test_a_subclass_that_only_wraps_forward_may_hold_parameters():
    class Learned(sk.SIMLoss):
        def __init__(self):
            super().__init__(sk.GraphCut(RBF))
            self.weight = nn.Parameter(torch.tensor(2.5))

        def forward(self, z, labels):
            return self.weight * super().forward(z, labels)

    assert_is_cut_of(RBF, compiled(Learned()), 2.5)


def test_two_classes_of_one_name_stay_apart():
    def lifted_by(amount):
        class Fixed(sk.Similarity):
            phi, shift = Lifted.phi, amount

        return Fixed()

    for similarity in [lifted_by(1.0), lifted_by(2.0)]:
        assert_is_cut_of(sk.ShiftedEuclidean(similarity.shift), compiled(cut(similarity)))


LABEL_FORMS = {
    "list": lambda labels: labels.tolist(),
    "array": lambda labels: labels.numpy(),
    "column": lambda labels: labels[:, None].int(),
    "floats": lambda labels: labels.float(),
    "floats_too_long_for_float32": lambda labels: (labels.double() + 2**30).tolist(),
}


@pytest.mark.parametrize("form", LABEL_FORMS)
def test_labels_may_come_in_any_form(form):
    z, labels = draw(GRAPH_CUT, (3, 4, 2))
    Expected.of(GRAPH_CUT, z, labels).check(compiled(GRAPH_CUT.run), z, LABEL_FORMS[form](labels))


@pytest.mark.parametrize("form", ["list", "array"])
def test_new_labels_that_are_not_a_tensor_do_not_recompile_without_end(form):
    run, z = compiled(GRAPH_CUT.run), randn(14, 3)
    for classes in range(2, 14):
        labels = torch.arange(14) % classes + classes
        assert_close(run(z, LABEL_FORMS[form](labels)), GRAPH_CUT.formula(z, labels), 1e-10)


def test_views_need_no_labels():
    z, labels = randn(12, 3), torch.arange(6).repeat_interleave(2)
    run = compiled(lambda z, _: GRAPH_CUT.run(z.view(6, 2, 3)))
    Expected.of(GRAPH_CUT, z, labels).check(run, z, None)


@each(LOSSES)
def test_a_row_that_is_not_finite_shows_in_the_value_and_the_gradient(call):
    z, labels = draw(call)
    z[3, 1] = torch.inf
    value = compiled(call.run)(z.requires_grad_(), labels)
    value.backward()
    assert not value.isfinite()
    assert not z.grad.isfinite().all()


@each(PER_CLASS + PER_ROW + PAIRWISE)
def test_a_result_that_is_not_a_scalar_runs_outside_the_graph(call):
    call = compiled_call(call, fullgraph=False)
    for sizes in [(7, 1, 12, 2, 5), (13, 14)]:
        assert_matches_formula(call, *draw(call, sizes))


def test_cholesky_logdet_runs_outside_the_graph():
    rows = randn(3, 4, 6)
    got = compiled(lambda rows: sk.ops.cholesky_logdet(rows @ rows.mT), fullgraph=False)(rows)
    assert_close(got, (rows @ rows.mT).logdet(), 1e-10)


def test_fullgraph_says_which_calls_it_can_take():
    with pytest.raises(RuntimeError, match="Only its losses and scalar measures"):
        compiled(sk.ops.pairwise_distances)(randn(4, 3))


@each(BOTH_PATHS)
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_second_derivative_is_refused(call, backend):
    z, labels = draw(call)
    # The layer in front keeps the gradient attached to the graph even if the call drops its part.
    value = compiled(call.run, backend)(z.requires_grad_() + z**3, labels)
    with pytest.raises(RuntimeError, match=r"second derivative|double backward"):
        (gradient,) = torch.autograd.grad(value, z, create_graph=True)
        gradient.sum().backward()


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_gradient_penalty_is_refused_where_torch_would_drop_it(backend):
    x, labels = draw(GRAPH_CUT)
    run = compiled(lambda x, labels: GRAPH_CUT.run(2 * x + 1, labels), backend)
    value = run(x.requires_grad_(), labels) + x.pow(3).sum()
    with pytest.raises(RuntimeError, match="second derivative"):
        (gradient,) = torch.autograd.grad(value, x, create_graph=True)
        torch.autograd.grad(gradient.square().sum(), x)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_graph_may_be_retained(backend):
    z, labels = draw(GRAPH_CUT)
    value = compiled(GRAPH_CUT.run, backend)(z.requires_grad_(), labels)
    value.backward(3 * upstream_for(value), retain_graph=True)
    value.backward(-2 * upstream_for(value))
    Expected.of(GRAPH_CUT, z, labels).check_gradient(z.grad)


Z, LABELS = randn(12, 3), torch.arange(12) % 3
BAD_ARGUMENTS = {
    "labels has 5 entries": (Z, LABELS[:5]),
    "labels is None": (Z, None),
    "labels must be integers that fit": (Z, LABELS / 2),
    r"embeddings must be \[N, d\]": (Z[0], LABELS),
    "embeddings must be float32": (Z.long(), LABELS),
    "indices_tuple must be None": (Z, LABELS, (LABELS, LABELS, LABELS)),
}


@pytest.mark.parametrize("cause", BAD_ARGUMENTS)
@pytest.mark.parametrize("fullgraph", [False, True])
def test_an_error_names_its_cause(cause, fullgraph):
    # With fullgraph, torch quotes an error from the trace in a RuntimeError of its own.
    with pytest.raises((ValueError, TypeError, *[RuntimeError] * fullgraph), match=cause):
        compiled(GRAPH_CUT.run, fullgraph=fullgraph)(*BAD_ARGUMENTS[cause])


@pytest.mark.parametrize("container", [list, np.array])
def test_class_names_run_outside_the_graph(container):
    got = compiled(GRAPH_CUT.run, fullgraph=False)(Z, container(["cat", "dog", "eel"] * 4))
    assert_close(got, GRAPH_CUT.formula(Z, LABELS), 1e-10)


def test_a_block_that_cannot_be_factored_names_its_class():
    with pytest.raises(ValueError, match=r"class.*jitter"):
        compiled(sk.SIMLoss(sk.LogDet(sk.Dot(), jitter=0.0)))(torch.zeros(12, 3), LABELS)
