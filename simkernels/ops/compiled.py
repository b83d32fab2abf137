"""How calls behave under torch.compile.

Grouping by label gives shapes that depend on the data. So a scalar is one opaque op, which checks,
groups, and returns the value with its gradient, and new labels change nothing in the graph.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from simkernels.batch import Labels
from simkernels.ops.autograd import first_order_only
from simkernels.settings import rebuild

_P = ParamSpec("_P")
_R = TypeVar("_R")

_NOT_IN_ONE_GRAPH = (
    "simkernels runs this call outside the graph. Only its scalar losses and measures, with the "
    "labels as a tensor, an array or a flat list of numbers, compile with fullgraph=True."
)
_NOT_DESCRIBED = (
    "simkernels runs this call outside the graph, because a subclass in it holds state that the "
    "graph cannot carry. Keep that state in numbers, strings and flags, or use fullgraph=False."
)
# torch's caches know an op only by its arguments, so the op's text ends in a version number.
# Increase it whenever `_backward` changes.
_REVISION = " # 3"


class Described(Protocol):
    def describe(self) -> tuple[str, list[float]] | None: ...

    def run_eagerly(self, embeddings: Tensor, labels: Labels | None) -> Tensor: ...

    def value_and_gradient(
        self, embeddings: Tensor, labels: Labels | None
    ) -> tuple[Tensor, Tensor]:
        """Both in the embeddings' `working_dtype`."""


def as_one_op(scalar: Described, embeddings: Tensor, labels: Labels | None) -> Tensor:
    if isinstance(labels, np.ndarray):
        labels = torch.as_tensor(labels, device="cpu")
    elif isinstance(labels, list | tuple):
        labels = _listed_labels(labels)
    if not (isinstance(embeddings, Tensor) and (labels is None or isinstance(labels, Tensor))):
        return _run_outside_graph(scalar, embeddings, labels)
    described = scalar.describe()
    if described is None:
        return _run_with_its_state(scalar, embeddings, labels)
    text, numbers = described
    # As products with a tensor, settings that follow a schedule cause no further recompile.
    one = torch.ones((), dtype=torch.float64, device="cpu")
    settings = [one * number for number in numbers]
    wants_grad = torch.is_grad_enabled() and embeddings.requires_grad
    value: Tensor = scalar_op(embeddings, labels, text + _REVISION, settings, wants_grad)[0]
    return value


def _listed_labels(labels: Any) -> Any:
    """A tensor that holds the labels exactly, or else the labels as they came."""
    if all(isinstance(label, int) for label in labels):
        return torch.tensor(labels, dtype=torch.int64, device="cpu")
    if all(isinstance(label, int | float) for label in labels):
        return torch.tensor(labels, dtype=torch.float64, device="cpu")
    return labels


def outside_graph(function: Callable[_P, _R], reason: str = _NOT_IN_ONE_GRAPH) -> Callable[_P, _R]:
    """Makes torch.compile break its graph around `function`, and not trace it.

    Applying torch.compiler.disable at import would load the compiler for every user.
    """

    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not torch.compiler.is_compiling():
            return function(*args, **kwargs)
        torch._dynamo.graph_break(msg=reason)
        result: _R = torch.compiler.disable(function)(*args, **kwargs)
        return result

    # The compiler counts recompiles by code object, so the wrapped functions must not share one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(call)


def _run_eagerly(scalar: Described, embeddings: Tensor, labels: Labels | None) -> Tensor:
    return scalar.run_eagerly(embeddings, labels)


_run_outside_graph = outside_graph(_run_eagerly)
_run_with_its_state = outside_graph(_run_eagerly, _NOT_DESCRIBED)


def working_dtype(embeddings: Tensor) -> torch.dtype:
    return torch.float64 if embeddings.dtype == torch.float64 else torch.float32


def _run(
    embeddings: Tensor, labels: Tensor | None, text: str, numbers: list[Tensor], wants_grad: bool
) -> tuple[Tensor, Tensor]:
    """The described scalar and its gradient, which stays unrounded until it has been scaled."""
    scalar: Described = rebuild(text, *[number.item() for number in numbers])
    embeddings = embeddings.detach()
    if not wants_grad:
        value = scalar.run_eagerly(embeddings, labels).to(working_dtype(embeddings))
        return value, value.new_empty(0)
    # An op's body runs below autograd, but the closed forms inside this one need it.
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with guard(keys.AutogradFunctionality, False), guard(keys.ADInplaceOrView, False):
        return scalar.value_and_gradient(embeddings, labels)


def _shapes(
    embeddings: Tensor, labels: Tensor | None, text: str, numbers: list[Tensor], wants_grad: bool
) -> tuple[Tensor, Tensor]:
    value = embeddings.new_empty((), dtype=working_dtype(embeddings))
    return value, value.new_empty(embeddings.shape if wants_grad else 0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], inputs[0])
    ctx.number_count = len(inputs[3])


def _backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Any, ...]:
    grad, embeddings = ctx.saved_tensors
    if not torch.is_grad_enabled():
        upstream = _refuse_graph_op(upstream)
    # This is grad * upstream, but the compiler cannot drop `embeddings` from it. Where they are an
    # input of the graph, torch then refuses a second derivative too, even with retain_graph=False.
    scaled = (torch.where(upstream.isnan(), embeddings, grad) * upstream).to(embeddings.dtype)
    if torch.is_grad_enabled():
        scaled = first_order_only(scaled, upstream, embeddings)
    return scaled, None, None, [None] * ctx.number_count, None


def _refuse_graph(upstream: Tensor) -> Tensor:
    """A copy. As an op it runs with the compiled backward pass, and so can see create_graph=True.

    torch may tie that pass to none of the graph's inputs, and a second derivative then lacks its
    term. This is the last chance to say so.
    """
    # With create_graph=True torch runs the pass as it is, or else as the forward of an
    # autograd.Function. That turns both modes of differentiation off.
    is_wrapped = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
    if torch.is_grad_enabled() or (is_wrapped and keeps_graph):
        raise RuntimeError(
            "simkernels does not compute second derivatives, and torch.compile could drop them in "
            "silence, so create_graph=True is refused. For a gradient penalty on this term, write "
            "it in plain torch, outside the compiled function."
        )
    return upstream.clone()


# torch.library.custom_op would add wrappers that show in a small batch's time. Exported programs
# store this name and the names of the arguments.
_NAME = "simkernels::scalar"
# It reads the labels on the host, which a CUDA graph cannot record. Nor can it record a check.
_TAGS = [torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag]
torch.library.define(_NAME, torch.library.infer_schema(_run, mutates_args=()), tags=_TAGS)
torch.library.impl(_NAME, "default", _run)
torch.library.register_fake(_NAME, _shapes)
torch.library.register_autograd(_NAME, _backward, setup_context=_save)
scalar_op = torch.ops.simkernels.scalar.default

_REFUSAL = "simkernels::refuse_graph"
torch.library.define(_REFUSAL, "(Tensor upstream) -> Tensor", tags=_TAGS)
torch.library.impl(_REFUSAL, "default", _refuse_graph)
torch.library.register_fake(_REFUSAL, lambda upstream: torch.empty_like(upstream))
_refuse_graph_op = torch.ops.simkernels.refuse_graph.default
