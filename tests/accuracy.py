"""A call's value and gradient, held against its literal formula at the promised tolerances."""

from dataclasses import dataclass

import torch
from batches import randn
from calls import Call, Formula
from torch import Tensor

VALUE_TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-10}
GRADIENT_TOLERANCE = {
    torch.float32: 1e-4,
    torch.float64: 1e-10,
    # A float32 gradient, rounded once to the input's dtype.
    torch.float16: 1e-4 + torch.finfo(torch.float16).eps / 2,
    torch.bfloat16: 1e-4 + torch.finfo(torch.bfloat16).eps / 2,
}


def upstream_for(value: Tensor) -> Tensor:
    """A random gradient for `value`: the same numbers for any dtype and device."""
    return randn(*value.shape, seed=99).float().to(value)


def value_and_gradient(function: Formula, z: Tensor, labels) -> tuple[Tensor, Tensor]:
    """The result, and the gradient of the rows under a random upstream gradient."""
    z = z.detach().requires_grad_()
    value = function(z, labels)
    (gradient,) = torch.autograd.grad(value, z, upstream_for(value))
    return value.detach(), gradient


def assert_close(got: Tensor, want: Tensor, tolerance: float, size=None, what="value") -> None:
    """The L2 error is within `tolerance` of `size`, which is the norm of `want` by default."""
    assert got.shape == want.shape, f"{what} has shape {got.shape}, not {want.shape}"
    error = (got.detach().cpu().double() - want.detach().cpu().double()).norm().item()
    size = want.double().norm().item() if size is None else size
    assert error <= tolerance * size, f"{what} is off by {error:.3g} in {size:.3g}"


def assert_within_twice_the_rounding(gradient: Tensor, exact: Tensor) -> None:
    """The promise for a gradient in half precision."""
    rounding = (exact.to(gradient.dtype) - exact).norm().item()
    assert_close(gradient, exact, 2, rounding, "gradient")


@dataclass(frozen=True)
class Expected:
    """What the formula gives on one batch. It is slow, so it can be kept for several backends."""

    value: Tensor
    gradient: Tensor
    value_size: float
    gradient_size: float

    @classmethod
    def of(cls, call: Call, z: Tensor, labels: Tensor) -> "Expected":
        z, labels = z.detach().cpu().double(), labels.cpu()
        value, gradient = value_and_gradient(call.formula, z, labels)
        value_size = call.term_size(z, labels).norm().item()
        # A gradient that cancels to nothing has no relative error. Its terms stand in for it.
        terms = value_size / (z.nan_to_num(0, 0, 0).norm().item() or 1.0)
        norm = gradient.norm().item()
        return cls(value, gradient, value_size, norm if norm > 1e-12 * terms else terms)

    def check_value(self, value: Tensor) -> None:
        assert_close(value, self.value, VALUE_TOLERANCE[value.dtype], self.value_size)

    def check_gradient(self, gradient: Tensor) -> None:
        tolerance = GRADIENT_TOLERANCE[gradient.dtype]
        assert_close(gradient, self.gradient, tolerance, self.gradient_size, "gradient")

    def check(self, function: Formula, z: Tensor, labels) -> None:
        value, gradient = value_and_gradient(function, z, labels)
        assert value.dtype == torch.promote_types(z.dtype, torch.float32)
        assert value.device == z.device
        self.check_value(value)
        self.check_gradient(gradient)


def assert_matches_formula(call: Call, z: Tensor, labels: Tensor) -> None:
    Expected.of(call, z, labels).check(call.run, z, labels)


def assert_sets_match(run, formula, *inputs: Tensor, size: float = 1.0) -> None:
    """For a call of several tensors. Those that require a gradient must get the formula's."""
    exact = [x.detach().cpu().double().requires_grad_(x.requires_grad) for x in inputs]
    got, want = run(*inputs), formula(*exact)
    assert got.dtype == torch.promote_types(inputs[0].dtype, torch.float32)
    assert_close(got, want, VALUE_TOLERANCE[got.dtype], max(size, want.norm().item()))
    gradients = [
        torch.autograd.grad(value, [x for x in leaves if x.requires_grad], upstream_for(value))
        for value, leaves in ((got, inputs), (want, exact))
    ]
    for ours, theirs in zip(*gradients, strict=True):
        tolerance = GRADIENT_TOLERANCE[ours.dtype]
        assert_close(ours, theirs, tolerance, theirs.norm().item() or 1e-2, "gradient")
