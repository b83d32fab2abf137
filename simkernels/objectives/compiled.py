"""How calls behave under torch.compile.

Grouping by label gives shapes that depend on the data. So a scalar is one opaque op, which checks,
groups, and returns the value with its gradient, and new labels change nothing in the graph.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from simkernels.batch import is_text
from simkernels.objectives.call import Call, Pairing
from simkernels.ops.autograd import Grads, first_order_only
from simkernels.ops.entry import working_dtype
from simkernels.ops.outside_graph import outside_graph
from simkernels.settings import rebuild

_NOT_DESCRIBED = (
    "simkernels runs this call outside the graph, because a subclass in it holds state that the "
    "graph cannot carry. Keep that state in numbers, strings and flags, or use fullgraph=False."
)
# torch's caches know an op only by its arguments, so the op's text ends in a version number.
# Increase it whenever `_backward` changes.
_REVISION = " # 4"


class Described(Protocol):
    """`Objective` says what these do."""

    @property
    def is_by_row(self) -> bool: ...

    def describe(self) -> tuple[str, list[float]] | None: ...

    def run_eagerly(self, call: Call) -> Tensor: ...

    def value_and_gradients(
        self, call: Call, wanted: Sequence[bool], upstream: Tensor | None = None
    ) -> tuple[Tensor, Grads]: ...


def as_one_op(loss: Described, call: Call) -> Tensor:
    labels = [traceable(each) for each in call.labels]
    if not all(isinstance(z, Tensor) for z in call.sets) or not all(
        each is None or isinstance(each, Tensor) for each in labels
    ):
        return _run_outside_graph(loss, call._replace(labels=labels))
    described = loss.describe()
    if described is None:
        return _run_with_its_state(loss, call)
    text, numbers = described
    # As products with a tensor, settings that follow a schedule cause no further recompile.
    one = torch.ones((), dtype=torch.float64, device="cpu")
    settings = [one * number for number in numbers]
    inputs = list(call.inputs)
    wanted = [torch.is_grad_enabled() and part.requires_grad for part in inputs]
    how = text + _REVISION, wanted, call.pairing, loss.is_by_row
    value: Tensor = loss_op(inputs, labels, settings, None, *how)[0]
    return value


def traceable(labels: Any) -> Any:
    """A tensor that holds the labels exactly, or else the labels as they came."""
    if isinstance(labels, np.ndarray):
        # The compiler cannot read a dtype, but it leaves a frame with an array of names to Python.
        is_numeric = torch.compiler.is_compiling() or not is_text(labels)
        return torch.as_tensor(labels, device="cpu") if is_numeric else labels.tolist()
    if isinstance(labels, list | tuple):
        if all(isinstance(label, int) for label in labels):
            return torch.tensor(labels, dtype=torch.int64, device="cpu")
        if all(isinstance(label, int | float) for label in labels):
            return torch.tensor(labels, dtype=torch.float64, device="cpu")
    return labels


def _run_eagerly(loss: Described, call: Call) -> Tensor:
    return loss.run_eagerly(call)


_run_outside_graph = outside_graph(_run_eagerly)
_run_with_its_state = outside_graph(_run_eagerly, _NOT_DESCRIBED)


def _run(
    inputs: list[Tensor],
    labels: list[Tensor | None],
    numbers: list[Tensor],
    upstream: Tensor | None,
    text: str,
    wanted: list[bool],
    pairing: str,
    by_row: bool,
) -> list[Tensor]:
    """The described value and each input's gradient, which stays unrounded until it is scaled.

    Terms by row have gradients only with `upstream`.
    """
    loss: Described = rebuild(text, *[number.item() for number in numbers])
    temperature = inputs[-1] if len(inputs) > len(labels) else None
    call = Call(inputs[: len(labels)], labels, cast(Pairing, pairing), temperature)
    wanted = [False] * len(inputs) if by_row and upstream is None else wanted
    # An op's body runs below autograd, but the closed forms inside this one need it.
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with guard(keys.AutogradFunctionality, False), guard(keys.ADInplaceOrView, False):
        value, grads = loss.value_and_gradients(call, wanted, upstream)
    return [value, *(value.new_empty(0) if grad is None else grad for grad in grads)]


def _shapes(inputs: list[Tensor], *arguments: Any) -> list[Tensor]:
    *_, upstream, _, wanted, _, by_row = arguments
    z, has_grads = inputs[0], not by_row or upstream is not None
    value = z.new_empty([math.prod(z.shape[:-1])] if by_row else [], dtype=working_dtype(z))
    parts = zip(inputs, wanted, strict=True)
    return [value, *(value.new_empty(x.shape if has_grads and is_ else 0) for x, is_ in parts)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    sources, labels, numbers, _, *ctx.how = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.counts = len(sources), len(labels), len(numbers)
    ctx.no_labels = None if any(each is None for each in labels) else [None] * len(labels)
    _, wanted, _, by_row = ctx.how
    if by_row:
        ctx.save_for_backward(*sources, *labels, *numbers)
    else:  # not a memory bank's rows, which change before the backward pass
        kept = [z if is_wanted else None for z, is_wanted in zip(sources, wanted, strict=True)]
        ctx.save_for_backward(*kept, *output[1:])


def _backward(ctx: Any, upstreams: list[Tensor]) -> tuple[Any, ...]:
    (count, sets, numbers), (_, wanted, _, by_row) = ctx.counts, ctx.how
    saved = list(ctx.saved_tensors)
    sources, grads = saved[:count], saved[count:]
    upstream = upstreams[0] if torch.is_grad_enabled() else _refuse_graph_op(upstreams[0])
    factor = upstream.new_ones(()) if by_row else upstream
    if by_row:
        with torch.no_grad():
            grads = loss_op(sources, grads[:sets], grads[sets:], upstream, *ctx.how)[1:]

    def scaled(grad: Tensor, z: Tensor) -> Tensor:
        # This is grad * factor, but the compiler cannot drop `z` from it. Where that is an input
        # of the graph, torch then refuses a second derivative too, even with retain_graph=False.
        grad = (torch.where(factor.isnan(), z, grad) * factor).to(z)
        return first_order_only(grad, upstream, *sources) if torch.is_grad_enabled() else grad

    results = [scaled(grads[at], sources[at]) if wanted[at] else None for at in range(count)]
    return results, ctx.no_labels, [None] * numbers, *[None] * 5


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


def _scalar(
    embeddings: Tensor, labels: Tensor | None, text: str, numbers: list[Tensor], wants_grad: bool
) -> tuple[Tensor, Tensor]:
    value, grad = loss_op(
        [embeddings], [labels], numbers, None, text, [wants_grad], "within", False
    )
    return value, grad


def _define(name: str, run: Callable[..., object], key: str = "default") -> Any:
    """torch.library.custom_op would add wrappers that show in a small batch's time."""
    # These read labels on the host, which a CUDA graph cannot record. Nor can it record a check.
    tags = [torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag]
    schema = torch.library.infer_schema(run, mutates_args=())
    torch.library.define(f"simkernels::{name}", schema, tags=tags)
    torch.library.impl(f"simkernels::{name}", key, run)
    return getattr(torch.ops.simkernels, name).default


# Exported programs store the names of an op and its arguments. Release 0.1.0's hold `scalar`.
loss_op, _refuse_graph_op = _define("loss", _run), _define("refuse_graph", _refuse_graph)
scalar_op = _define("scalar", _scalar, "CompositeImplicitAutograd")
torch.library.register_fake(loss_op, _shapes)
torch.library.register_autograd(loss_op, _backward, setup_context=_save)
torch.library.register_fake(_refuse_graph_op, lambda upstream: torch.empty_like(upstream))
