"""Each call behaves as an ordinary torch op does under autograd."""

import re

import pytest
import torch
from accuracy import Expected, assert_close, upstream_for, value_and_gradient
from batches import draw, randn
from calls import CALLS, PAIRWISE, PER_CLASS, PER_ROW, each


@each(CALLS)
def test_backward_twice_gives_the_gradient_twice(backend, call):
    z, labels = draw(call, device=backend.device)
    value = call.run(z.requires_grad_(), labels)
    value.backward(3 * upstream_for(value), retain_graph=True)
    value.backward(-2 * upstream_for(value))
    Expected.of(call, z, labels).check_gradient(z.grad)


@each(CALLS)
def test_inputs_and_the_upstream_gradient_are_left_untouched(backend, call):
    z, labels = draw(call, device=backend.device)
    # Rows that are already sorted by class need no copy, which is when a kernel could reach them.
    for given in (labels, labels.sort().values):
        rows, names = z.clone().requires_grad_(), given.clone()
        value = call.run(rows, names)
        result, upstream = value.detach().clone(), upstream_for(value)
        value.backward(upstream)
        assert torch.equal(rows, z)
        assert torch.equal(names, given)
        assert torch.equal(value, result)
        assert torch.equal(upstream, upstream_for(value))


@each(CALLS)
def test_labels_that_are_already_sorted_give_the_same_result(backend, call):
    z, labels = draw(call, device=backend.device)
    labels, order = labels.sort()
    Expected.of(call, z[order], labels).check(call.run, z[order], labels)


@each(PER_CLASS + PER_ROW + PAIRWISE)
def test_the_upstream_gradient_may_be_expanded_or_strided(backend, call):
    z, labels = draw(call, device=backend.device)
    exact = z.double().requires_grad_()
    got, want = call.run(z.requires_grad_(), labels), call.formula(exact, labels)
    upstream = upstream_for(got)
    layouts = [
        upstream.new_ones(()).expand_as(got),
        upstream[:1].expand_as(got),
        upstream.t().contiguous().t(),
        upstream.repeat_interleave(2, -1)[..., ::2],
    ]
    for layout in layouts:
        (gradient,) = torch.autograd.grad(got, z, layout, retain_graph=True)
        (expected,) = torch.autograd.grad(want, exact, layout.double(), retain_graph=True)
        assert_close(gradient, expected, 1e-4, what="gradient")


@each(CALLS)
def test_two_calls_in_one_graph_keep_their_own_state(backend, call):
    z, labels = draw(call, device=backend.device)
    other, other_labels = draw(call, (3, 20, 9), device=backend.device, seed=1)
    first = call.run(z.requires_grad_(), labels)
    second = call.run(other.requires_grad_(), other_labels)
    torch.autograd.backward([first, second], [upstream_for(first), upstream_for(second)])
    Expected.of(call, z, labels).check_gradient(z.grad)
    Expected.of(call, other, other_labels).check_gradient(other.grad)


@each(CALLS)
def test_the_value_is_the_same_when_no_gradient_is_wanted(backend, call):
    z, labels = draw(call, device=backend.device)
    expected = Expected.of(call, z, labels)
    values = [call.run(z, labels)]
    z.requires_grad_()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            values.append(call.run(z, labels))
    for value in values:
        assert not value.requires_grad
        expected.check_value(value)


@each(CALLS)
def test_a_second_derivative_is_correct_or_clearly_refused(backend, call):
    z, labels = draw(call, dtype=torch.float64, device=backend.device)
    direction = randn(*z.shape, seed=3).to(z)

    # The layer in front keeps the gradient attached to the graph even if the call drops its part.
    def formula(x, labels):
        return call.formula(x + x**3, labels)

    x = z.clone().requires_grad_()
    value = call.run(x + x**3, labels)
    try:
        (gradient,) = torch.autograd.grad(value, x, upstream_for(value), create_graph=True)
        (got,) = torch.autograd.grad(gradient, x, direction)
    except RuntimeError as error:
        assert re.search("second|twice|double", str(error))
    else:
        step = 1e-6
        ahead = value_and_gradient(formula, z + step * direction, labels)[1]
        behind = value_and_gradient(formula, z - step * direction, labels)[1]
        assert_close(got, (ahead - behind) / (2 * step), 1e-6, what="second derivative")


@pytest.fixture
def default_algorithms(backend):
    """On the CPU, repeat runs must agree without torch's deterministic mode."""
    torch.use_deterministic_algorithms(backend.device != "cpu")
    yield
    torch.use_deterministic_algorithms(True)


@pytest.mark.large
@pytest.mark.usefixtures("default_algorithms")
@each(CALLS)
def test_repeat_runs_are_bit_identical_even_with_ties(backend, call, set_threads):
    set_threads(3)
    z = (randn(200, 24) / 5).float().repeat(2, 1).to(backend.device)
    labels = torch.arange(400) % 40 // 3
    first, *others = (value_and_gradient(call.run, z, labels) for _ in range(3))
    for value, gradient in others:
        assert torch.equal(value, first[0])
        assert torch.equal(gradient, first[1])
