"""A loss over the rows of all ranks together."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from simkernels.batch import Groups, group
from simkernels.losses.base import Loss, labelled_call
from simkernels.losses.infonce import InfoNCELoss, paired_call
from simkernels.losses.ranks import Ranks, gather, report_bad_input
from simkernels.losses.training import GraphCutLoss, LogDetLoss
from simkernels.objectives.base import Objective
from simkernels.objectives.call import Call, Shard
from simkernels.objectives.compiled import as_one_op
from simkernels.ops.autograd import Grads, Result, differentiable
from simkernels.ops.entry import working_dtype
from simkernels.ops.outside_graph import outside_graph
from simkernels.settings import Configured

#: What a rank needs of the others to take its own rows' share. Each includes those before it.
type _Traffic = Literal["sums", "rows", "gradients"]

# By the bytes of an entry. On a GPU, a shard's products take the time of six float16 passes, where
# a whole loss takes one in half precision and three in float32.
_MOST_RANKS_FOR_WHOLE = {2: 6, 4: 2}


def _check_loss(name: str, value: object) -> object:
    if not isinstance(value, nn.Module) or isinstance(value, DistributedLoss):
        raise TypeError(
            f"{name} must be a single-process loss module, such as sk.GraphCutLoss(), but got "
            f"{value!r}."
        )
    return value


class DistributedLoss(Configured, nn.Module):
    """`loss` of the rows of all ranks, joined in rank order. Every rank must call it.

    Each rank gets the same value. The gradient of its rows is scaled by the world size, so that
    DDP's average is the gradient of one process on the whole batch. Ranks may be uneven or empty,
    and bad input on one raises on all. With no process group it is `loss` itself.
    """

    settings: ClassVar = {"loss": _check_loss}
    loss: Callable[..., Tensor]

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, *arguments: Any, **keywords: Any) -> Tensor:
        """It takes the arguments of `loss`."""
        loss, is_alone = self.loss, not (dist.is_available() and dist.is_initialized())
        try:
            if isinstance(loss, InfoNCELoss):
                call = paired_call(loss, *arguments, **keywords)
            else:
                call = labelled_call(loss, *arguments, **keywords)
        except Exception:
            if not is_alone:
                _report_outside_graph(arguments[0] if arguments else None)
            raise
        if is_alone:
            return self._of_module(call)
        if torch.compiler.is_compiling() and self._objective() is not None:
            return as_one_op(self, call)
        return _run_outside_graph(self, call)

    @property
    def is_by_row(self) -> bool:
        return False

    def _objective(self) -> Objective | None:
        """The loss, if it is a scalar of ours whose forward is the usual one, so can be skipped."""
        loss = self.loss
        is_usual = getattr(type(loss), "forward", None) in (Loss.forward, InfoNCELoss.forward)
        return loss if is_usual and isinstance(loss, Objective) and not loss.is_by_row else None

    def _of_module(self, call: Call) -> Tensor:
        if call.pairing == "paired":
            return self.loss(*call.sets)
        reference = (None, call.sets[1], call.labels[1]) if call.pairing == "across" else ()
        return self.loss(call.sets[0], call.labels[0], *reference)

    def run_eagerly(self, call: Call) -> Tensor:
        ranks, loss = Ranks(call, getattr(self.loss, "learnable", "")), self._objective()
        if loss is None:
            return self._of_module(_joined(ranks))
        dtype = ranks.whole_dtype
        is_plain = loss.unit_length and call.pairing != "across" and not loss._is_overridden
        if is_plain and dtype and ranks.size <= _MOST_RANKS_FOR_WHOLE[dtype.itemsize]:
            joined = _joined(ranks)
            return loss.run_eagerly(joined._replace(sets=[z.to(dtype) for z in joined.sets]))
        if traffic := _traffic(loss, ranks):
            return differentiable(partial(_own_share, loss, ranks, traffic), *ranks.call.inputs)
        return loss.run_eagerly(_joined(ranks))

    @torch.enable_grad()
    def value_and_gradients(
        self, call: Call, wanted: Sequence[bool], upstream: Tensor | None = None
    ) -> tuple[Tensor, Grads]:
        dtype, sets = working_dtype(call.sets[0]), len(call.sets)
        leaves = [
            z.detach().to(dtype if at < sets else z.dtype).requires_grad_() if wanted[at] else z
            for at, z in enumerate(part.detach() for part in call.inputs)
        ]
        temperature = leaves[sets] if len(leaves) > sets else None
        value = self.run_eagerly(call._replace(sets=leaves[:sets], temperature=temperature))
        if any(wanted):
            torch.autograd.backward(value)
        grads = [z.grad if z.grad is None else z.grad.to(value.device, dtype) for z in leaves]
        return value.detach().to(dtype), [g if g is None else g.contiguous() for g in grads]


_run_outside_graph = outside_graph(DistributedLoss.run_eagerly)
_report_outside_graph = outside_graph(report_bad_input)


def _traffic(loss: Objective, ranks: Ranks) -> _Traffic | None:
    """None for a loss that every rank has to take whole."""
    call = ranks.call
    if loss._is_overridden or (isinstance(loss, Loss) and not loss.takes_columns):
        return None
    if isinstance(loss, LogDetLoss):
        shape = call.sets[0].shape
        is_tall = sum(ranks.counts[0]) * shape[1:-1].numel() > shape[-1]
        return "sums" if is_tall and call.pairing == "within" and not loss.lam else None
    return "rows" if isinstance(loss, GraphCutLoss) and call.pairing == "within" else "gradients"


def _joined(ranks: Ranks) -> Call:
    """All ranks' samples and labels. Only this rank's samples are attached to the graph."""

    def forward(at: int, wants_grad: bool, own: Tensor) -> Result:
        mine, size = ranks.own(at), ranks.size
        everything = gather(own, ranks.counts[at]).clone()  # a loss may change it in place
        return everything, lambda upstream: (upstream[mine] * size,), ()

    call = ranks.call
    sets = [differentiable(partial(forward, at), own) for at, own in enumerate(call.sets)]
    labels = [
        torch.from_numpy(ranks.gather_ids(at)) if ranks.has_labels else None
        for at in range(len(sets))
    ]
    return call._replace(sets=sets, labels=labels)


def _own_share(
    loss: Objective, ranks: Ranks, traffic: _Traffic, wants_grad: bool, *inputs: Tensor
) -> Result:
    """This rank's rows against all columns. All traffic is in this pass."""
    call, place, size = ranks.call, ranks.place, ranks.size
    sets, wanted = list(inputs[: len(call.sets)]), ranks.wanted[: len(call.sets)]
    count, ids = len(sets), [ranks.gather_ids(at) for at in range(len(sets))]
    labels = [ids[at][ranks.own(at)] for at in range(count)]
    # The other ranks' rows i matter only where they are columns too.
    is_symmetric = call.pairing == "within" or (isinstance(loss, InfoNCELoss) and loss.symmetric)
    for at in range(0 if traffic == "sums" else count):
        mine, is_needed = ranks.own(at), at > 0 or is_symmetric
        rows = gather(sets[at], ranks.counts[at]) if is_needed else sets[at].detach()[:0]
        sets.append(torch.cat([rows[: mine.start], rows[mine.stop :]]))
        labels.append(np.delete(ids[at], mine) if is_needed else ids[at][:0])
        wanted.append(wanted[at] and is_needed and traffic == "gradients")
    views = sets[0].shape[1:-1].numel()
    classes = group(ids[0])[1]
    classes = Groups.of_sizes(classes.counts * views, classes.labels)
    shard = Shard(place, size, dist.all_reduce, classes, len(sets) > count)
    value, grads = loss.value_and_gradients(
        Call(sets, labels, call.pairing, call.temperature, shard), wanted + ranks.wanted[count:]
    )
    for at, (own_grad, of_peers) in enumerate(zip(grads, grads[count : len(sets)], strict=False)):
        if own_grad is not None and of_peers is not None:
            own_grad += ranks.return_gradient(of_peers, at)

    def pullback(upstream: Tensor, *saved: Tensor | None) -> Grads:
        # DDP averages over the ranks, and each has all of a temperature's gradient already.
        scales = [upstream * size] * count + [upstream]
        return [g if g is None else g * scale for g, scale in zip(saved, scales, strict=False)]

    return value, pullback, [*grads[:count], *grads[len(sets) :]]
