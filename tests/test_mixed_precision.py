"""Training steps under autocast with a real GradScaler."""

import pytest
import torch
from accuracy import Expected
from batches import draw, randn
from calls import LOSSES, each
from torch import nn

SCALE = 65_536.0


@pytest.fixture(params=[False, True], ids=["eager", "compiled"])
def prepare(request):
    """Compiles a loss, or leaves it as it is."""
    torch.compiler.reset()
    return torch.compile(backend="aot_eager", fullgraph=True, disable=not request.param)


class Training:
    """A linear layer under autocast, with its optimiser and scaler."""

    def __init__(self, loss, dtype=torch.float16, weight=1.0, length=1.0):
        self.loss, self.dtype, self.weight = loss, dtype, weight
        self.matrix = nn.Parameter(length * (torch.eye(5) + randn(5, 5) / 8).float())
        self.optimizer = torch.optim.SGD([self.matrix], lr=0.1)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=SCALE)

    def step(self, x, labels):
        """The embeddings, with their scaled gradient, and the loss."""
        self.optimizer.zero_grad()
        with torch.autocast("cpu", self.dtype):
            z = x @ self.matrix
            z.retain_grad()
            value = self.loss(z, labels)
        self.scaler.scale(self.weight * value).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return z, value


def expected_with_scale(call, z, labels, scale: float) -> Expected:
    exact = z.detach().double().requires_grad_()
    (gradient,) = torch.autograd.grad(scale * call.formula(exact, labels), exact)
    plain = Expected.of(call, z, labels)
    return Expected(plain.value, gradient, plain.value_size, gradient.norm().item())


# The scale is past float16's range, so it must be applied in float32. The weight keeps the
# gradients of the losses that sum over the batch within that range, and long rows the others'.
@each(LOSSES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_scaler_gets_the_scaled_gradient_and_takes_its_step(call, dtype, prepare):
    x, labels = draw(call)
    length, weight = (8.0, 1.0) if call.normalizes else (1.0, 2.0**-8)
    training = Training(prepare(call.run), dtype, weight, length)
    before = training.matrix.detach().clone()
    z, value = training.step(x, labels)
    assert (z.dtype, z.grad.dtype, value.dtype) == (dtype, dtype, torch.float32)
    expected = expected_with_scale(call, z, labels, weight * SCALE)
    expected.check_value(value)
    expected.check_gradient(z.grad)
    assert training.scaler.get_scale() == SCALE
    assert not torch.equal(training.matrix, before)


def test_the_scale_saves_a_gradient_that_float16_would_round_to_zero(prepare):
    call = LOSSES[0]
    z, labels = draw(call, dtype=torch.float16)
    z = (z * 2**14).requires_grad_()  # on unit rows, a long input has a small gradient
    weight = 2.0**-6
    (SCALE * weight * prepare(call.run)(z, labels)).backward()
    assert (z.grad.float() / SCALE).half().eq(0).any()
    expected_with_scale(call, z, labels, SCALE * weight).check_gradient(z.grad)


@each(LOSSES)
def test_a_batch_that_is_not_finite_makes_the_scaler_skip_the_step(call, prepare):
    x, labels = draw(call)
    # Added after the layer, so that only the loss can carry the fault to the weights.
    fault = torch.zeros_like(x, dtype=torch.float16)
    loss = prepare(call.run)
    training = Training(lambda z, labels: loss(z + fault, labels), weight=2.0**-8)
    before = training.matrix.detach().clone()
    for skipped, entry in enumerate([torch.inf, -torch.inf, torch.nan], 1):
        fault[3, 1] = entry
        training.step(x, labels)
        assert torch.equal(training.matrix, before)
        assert training.scaler.get_scale() == SCALE / 2**skipped
    fault.zero_()
    training.step(x, labels)
    assert training.matrix.isfinite().all()
    assert not torch.equal(training.matrix, before)
