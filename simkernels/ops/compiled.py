"""How calls behave under torch.compile.

Grouping by label gives shapes that depend on the data. So a scalar is one opaque op, which checks,
groups, and returns the value with its gradient, and new labels change nothing in the graph.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from simkernels.batch import Labels
from simkernels.ops.autograd import NO_SECOND_DERIVATIVE
from simkernels.settings import rebuild

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Scalar(Protocol):
    def describe(self) -> str: ...

    def run_eagerly(self, embeddings: Tensor, labels: Labels | None) -> Tensor: ...


def as_one_op(scalar: Scalar, embeddings: Tensor, labels: Labels | None) -> Tensor:
    wants_grad = torch.is_grad_enabled() and embeddings.requires_grad
    label_tensor = None if labels is None else torch.as_tensor(labels).detach()
    value: Tensor = scalar_op(embeddings, label_tensor, scalar.describe(), wants_grad)[0]
    return value


def outside_graph(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Makes torch.compile break its graph around `function`, and not trace it.

    Applying torch.compiler.disable at import would load the compiler for every user.
    """

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        run = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return run(*args, **kwargs)

    return call


def _working_dtype(embeddings: Tensor) -> torch.dtype:
    return torch.promote_types(embeddings.dtype, torch.float32)


# It reads the labels on the host, which a CUDA graph cannot record.
@torch.library.custom_op("simkernels::scalar", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def scalar_op(
    embeddings: Tensor, labels: Tensor | None, description: str, wants_grad: bool
) -> tuple[Tensor, Tensor]:
    """The described scalar and its gradient, which stays unrounded until it has been scaled."""
    scalar: Scalar = rebuild(description)
    if not wants_grad:
        value = scalar.run_eagerly(embeddings.detach(), labels)
        return value, value.new_empty(0)
    # An op's body runs below autograd, but the closed forms inside this one need it.
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        guard(keys.AutogradFunctionality, False),
        guard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        leaf = embeddings.detach().to(_working_dtype(embeddings)).requires_grad_()
        value = scalar.run_eagerly(leaf, labels)
        (grad,) = torch.autograd.grad(value, leaf)
    return value.detach(), grad.contiguous()


@scalar_op.register_fake
def _shapes(
    embeddings: Tensor, labels: Tensor | None, description: str, wants_grad: bool
) -> tuple[Tensor, Tensor]:
    value = embeddings.new_empty((), dtype=_working_dtype(embeddings))
    return value, value.new_empty(embeddings.shape if wants_grad else 0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1])
    ctx.dtype = inputs[0].dtype


def _backward(ctx: Any, upstream: Tensor, of_gradient: Tensor | None) -> tuple[Tensor | None, ...]:
    if of_gradient is not None:
        raise RuntimeError(NO_SECOND_DERIVATIVE)
    return (ctx.saved_tensors[0] * upstream).to(ctx.dtype), None, None, None


scalar_op.register_autograd(_backward, setup_context=_save)
