"""The one autograd function behind every op."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from simkernels import backends
from simkernels.backends.failures import LaunchError, warn_of_fallback

type Grads = Sequence[Tensor | None]
#: A result, pullback(upstream, *saved) which gives each input's gradient, and those saved tensors.
type Result = tuple[Tensor, Callable[..., Grads], Sequence[Tensor | None]]
#: forward(wants_grad, *inputs)
type Forward = Callable[..., Result]

_NOTHING = contextlib.nullcontext()


def _is_under_autocast(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled("cpu" if tensor.is_cpu else tensor.device.type)


def full_precision(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Turns autocast off, where it is on."""
    return (
        torch.autocast(tensor.device.type, enabled=False)
        if _is_under_autocast(tensor)
        else _NOTHING
    )


def differentiable(forward: Forward, *inputs: Tensor) -> Tensor:
    """Runs `forward` outside autograd and autocast, and attaches its pullback to the graph."""
    if _is_under_autocast(inputs[0]):
        with full_precision(inputs[0]):
            return differentiable(forward, *inputs)
    # These see only torch's own ops, so they would take a kernel's result for a constant.
    if (
        torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or (forward_ad._current_level >= 0 and any(map(_has_tangent, inputs)))
    ):
        raise RuntimeError(
            "simkernels does not run under TorchScript, torch.func transforms or forward-mode "
            "differentiation. Use backward() or torch.autograd.grad, and torch.compile for speed."
        )
    # Decided here, since ctx.needs_input_grad stays true under no_grad.
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs):
        result: Tensor = _WithPullback.apply(forward, *inputs)
        return result
    return forward(False, *inputs)[0]


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


class _WithPullback(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Forward, *inputs: Tensor) -> Tensor:
        result, ctx.pullback, saved = forward(True, *inputs)
        ctx.input_count = len(inputs)
        ctx.again = forward if backends.is_on_trial(inputs[0]) else None
        # Only the way back to `reference` needs a constant input, which may otherwise change.
        kept = inputs if ctx.again else [part if part.requires_grad else None for part in inputs]
        ctx.save_for_backward(*kept, *saved)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        inputs, saved = tensors[: ctx.input_count], tensors[ctx.input_count :]
        wants_graph = torch.is_grad_enabled()
        if not (wants_graph or _is_under_autocast(upstream)):
            return None, *_pull_back(ctx, upstream, inputs, saved)
        with full_precision(upstream), torch.no_grad():
            grads = _pull_back(ctx, upstream, inputs, saved)
        if not wants_graph:
            return None, *grads
        return None, *(g if g is None else first_order_only(g, upstream, *inputs) for g in grads)


def _pull_back(ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Any]) -> Any:
    """A pullback's kernel may be the first that cannot start. Then `reference` takes over."""
    try:
        return ctx.pullback(upstream, *saved)
    except LaunchError as error:
        if ctx.again is None:
            raise
        warn_of_fallback("a backward pass", upstream.device, str(error))
    with backends.on_backend("reference"):
        _, pullback, saved = ctx.again(True, *inputs)
        return pullback(upstream, *saved)


class _FirstOrderOnly(torch.autograd.Function):
    """Ties a gradient to all that it depends on, so that differentiating it fails loudly.

    once_differentiable looks at the upstream gradient alone, and so would drop terms in silence.
    """

    @staticmethod
    def forward(ctx: Any, grad: Tensor, *sources: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> None:
        raise RuntimeError(
            "simkernels does not compute second derivatives. Detach its gradient, or write this "
            "term in plain torch."
        )


first_order_only: Callable[..., Tensor] = _FirstOrderOnly.apply
