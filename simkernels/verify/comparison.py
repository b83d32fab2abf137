"""A call's value and gradient, held against the `reference` backend's in float64 on the CPU.

How far they may differ depends on the input: maxima tie, terms cancel and blocks are nearly
singular. So the reference also runs in the working dtype on input that is moved by a few roundings,
and what that changes is allowed for.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from simkernels.backends import on_backend
from simkernels.backends.precision import allows_tf32

#: A call's arguments. It is differentiated in the tensors among them, and the first is one.
type Inputs = Sequence[Any]

_MARGIN = 4  # on the change that was seen
_TINY = 1e-30  # a GPU may flush what is near float32's smallest numbers to zero


class Parts(NamedTuple):
    """A number for a call's value, and one for its gradient."""

    value: float
    gradient: float


class Expectation(NamedTuple):
    exact: tuple[Tensor, Tensor]
    sizes: Parts
    noise: Parts  # what rounding alone does to this input's results, as a share of `sizes`
    tolerance: float  # what is allowed besides

    @property
    def is_telling(self) -> bool:
        """False if the results are not finite, or are themselves little more than rounding."""
        return all(noise < 0.5 for noise in self.noise)

    def errors(self, got: tuple[Tensor, Tensor]) -> Parts:
        """Relative, in the L2 norm."""
        parts = zip(got, self.exact, self.sizes, strict=True)
        return Parts(*((_norm(ours - exact) + _TINY) / size for ours, exact, size in parts))

    def allows(self, errors: Parts) -> bool:
        parts = zip(errors, self.noise, strict=True)
        return all(error <= self.tolerance + _MARGIN * noise for error, noise in parts)


def expect(call: Callable[..., Tensor], inputs: Inputs, device: torch.device) -> Expectation:
    """What `outcome` should give on that device, for inputs on the CPU."""
    dtype = inputs[0].dtype
    step, tolerance = _rounding(dtype, device)
    working = torch.promote_types(dtype, torch.float32)
    with on_backend("reference"):
        value, gradient = exact = outcome(call, converted(inputs, torch.float64))
        # A loss may be near 0 though its terms are not.
        sizes = Parts(
            max(_norm(value), 1.0 if value.dim() == 0 else _TINY), _norm(gradient) + _TINY
        )
        expectation = Expectation(exact, sizes, Parts(0.0, 0.0), tolerance)
        changes = []
        for signed_step in (step, -step):  # one of the two tips a maximum that is nearly tied
            value, gradient = outcome(call, shaken(converted(inputs, working), signed_step))
            changes.append(expectation.errors((value, gradient.to(dtype).double())))
    # Unlike Python's max, this keeps a NaN.
    noise = torch.tensor(changes, dtype=torch.float64, device="cpu").amax(0)
    return expectation._replace(noise=Parts(*noise.tolist()))


def outcome(call: Callable[..., Tensor], inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The value, and the flat gradient under a fixed upstream one, in float64 on the CPU."""
    inputs = _each_tensor(inputs, lambda part: part.detach().requires_grad_())
    value = call(*inputs)
    # All of one sign, so that the gradients of neighbouring entries do not cancel.
    upstream = (0.5 + _noise(value.shape).abs()).to(value)
    leaves = [part for part in inputs if isinstance(part, Tensor)]
    gradients = torch.autograd.grad(value, leaves, upstream)
    gradient = torch.cat([part.flatten() for part in gradients])
    return value.detach().cpu().double(), gradient.cpu().double()


def converted(inputs: Inputs, *how: Any) -> Inputs:
    return _each_tensor(inputs, lambda part: part.to(*how))


def shaken(inputs: Inputs, step: float) -> Inputs:
    """Each entry moved by about that share of itself."""
    return _each_tensor(
        inputs, lambda part: (part * (1 + step * _noise(part.shape))).to(part.dtype)
    )


def _rounding(dtype: torch.dtype, device: torch.device) -> tuple[float, float]:
    """A few roundings of a product's operands, and an error that only a fault would exceed."""
    if dtype == torch.float64:
        return 2.0**-48, 1e-8
    if dtype == torch.float32 and not (device.type == "cuda" and allows_tf32()):
        return 2.0**-19, 1e-3
    return 2.0**-10, 2e-2  # TF32 has the digits of float16, in which bfloat16 is multiplied too


def _each_tensor(inputs: Inputs, change: Callable[[Tensor], Tensor]) -> Inputs:
    return [change(part) if isinstance(part, Tensor) else part for part in inputs]


def _noise(shape: torch.Size) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(271828)  # not a seed that users draw rows with
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")


def _norm(values: Tensor) -> float:
    return float(values.norm())
