"""A loss over the rows of all ranks together."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from simkernels import checks
from simkernels.batch import Integers, Labels, sample_labels
from simkernels.losses.base import Loss, labelled_call
from simkernels.ops.autograd import differentiable
from simkernels.ops.call import Call, working_dtype
from simkernels.ops.compiled import as_one_op, outside_graph
from simkernels.settings import Configured


def _check_loss(name: str, value: object) -> object:
    if not isinstance(value, nn.Module) or isinstance(value, DistributedLoss):
        raise TypeError(
            f"{name} must be a single-process loss module, such as sk.GraphCutLoss(), but got "
            f"{value!r}."
        )
    return value


class _Header(NamedTuple):
    """What the ranks tell each other before any rows are sent."""

    is_valid: int = 0
    samples: int = 0
    views: int = 0  # 0 for [N, d]
    width: int = 0
    dtype: int = 0  # of the working rows
    has_labels: int = 0
    on_cpu: int = 0

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return (self.views, self.width) if self.views else (self.width,)

    def layout(self) -> str:
        shape = ", ".join(map(str, ("N", *self.sample_shape)))
        labels = "with" if self.has_labels else "without"
        return f"[{shape}] of {checks.FLOAT_DTYPES[self.dtype]} {labels} labels"


class DistributedLoss(Configured, nn.Module):
    """`loss` of the rows of all ranks, joined in rank order. Every rank must call it.

    Each rank gets the same value. Its gradient is scaled by the world size, so that DDP's average
    is the gradient of one process on the whole batch. Ranks may be uneven or empty, and bad input
    on one raises on all. With no process group it is `loss` itself.
    """

    settings: ClassVar = {"loss": _check_loss}
    loss: Callable[..., Tensor]

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss = loss

    def forward(
        self,
        embeddings: Tensor,
        labels: Labels | None = None,
        indices_tuple: None = None,
        ref_emb: None = None,
        ref_labels: None = None,
    ) -> Tensor:
        selections = (indices_tuple, ref_emb, ref_labels)
        if not (dist.is_available() and dist.is_initialized()):
            labelled_call(None, embeddings, labels, *selections)
            return self.loss(embeddings, labels)
        is_plain = all(selection is None for selection in selections)
        # The op goes round the inner loss's forward, so that must be the usual one.
        if torch.compiler.is_compiling() and is_plain and self._inner_forward is Loss.forward:
            return as_one_op(self, Call([embeddings], [labels]))
        return self.loss(*_join(embeddings, labels, selections))

    @property
    def _inner_forward(self) -> object:
        return getattr(type(self.loss), "forward", None)

    is_by_row = False

    def run_eagerly(self, call: Call) -> Tensor:
        assert isinstance(self.loss, Loss)
        rows, labels = _join(call.sets[0], call.labels[0], (None, None, None))
        return self.loss.run_eagerly(Call([rows], [labels]))

    @torch.enable_grad()
    def value_and_gradients(
        self, call: Call, wanted: Any, upstream: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        leaf = call.sets[0].detach()
        if wanted[0]:
            leaf = leaf.to(working_dtype(leaf)).requires_grad_()
        value = self.run_eagerly(call._replace(sets=[leaf]))
        grad = torch.autograd.grad(value, leaf)[0].contiguous() if wanted[0] else None
        return value.detach().to(working_dtype(leaf)), [grad]


@outside_graph
def _join(
    embeddings: Tensor, labels: Labels | None, selections: tuple[Any, ...]
) -> tuple[Tensor, Tensor | None]:
    """All ranks' samples and labels. Only this rank's samples are attached to the graph."""
    messenger = _messenger(embeddings)
    try:
        labelled_call(None, embeddings, labels, *selections)
        header, ids = _inspect(embeddings, labels)
    except Exception:
        _exchange(_Header(), messenger)  # the others are waiting for it
        raise
    headers = _exchange(header, messenger)
    common = _common_layout(headers)
    if common is None:
        return embeddings, torch.from_numpy(ids)

    counts = [header.samples for header in headers]
    # Half precision is widened first, so that its gradient is rounded once, after the scaling.
    own = embeddings.reshape(header.samples, *common.sample_shape)
    joined = _join_rows(own.to(checks.FLOAT_DTYPES[common.dtype]), counts)
    if not common.has_labels:
        return joined, None
    return joined, _gather_uneven(torch.tensor(ids[: header.samples], device=messenger), counts)


def _messenger(embeddings: object) -> torch.device | None:
    """The device for small messages: the host, where the backend can send them from there."""
    if "cpu" in dist.get_backend_config():
        return torch.device("cpu")
    if isinstance(embeddings, Tensor) and not embeddings.is_cpu:
        return embeddings.device
    return torch.accelerator.current_accelerator()


def _inspect(embeddings: Tensor, labels: Labels | None) -> tuple[_Header, Integers]:
    shape = checks.embeddings(embeddings).shape
    # An empty rank takes its layout from the others, so it may leave the labels out.
    ids = sample_labels(shape, labels if shape[0] or labels is not None else [], lasting=True)
    header = _Header(
        is_valid=True,
        samples=shape[0] if embeddings.numel() else 0,
        views=shape[1] if len(shape) == 3 else 0,
        width=shape[-1],
        dtype=checks.FLOAT_DTYPES.index(working_dtype(embeddings)),
        has_labels=labels is not None,
        on_cpu=embeddings.is_cpu,
    )
    return header, ids


def _join_rows(own: Tensor, counts: list[int]) -> Tensor:
    start = sum(counts[: dist.get_rank()])
    mine = slice(start, start + len(own))

    def pullback(upstream: Tensor) -> tuple[Tensor]:
        return (upstream[mine] * len(counts),)

    return differentiable(lambda _, own: (_gather_uneven(own, counts), pullback, ()), own)


def _exchange(header: _Header, device: torch.device | None) -> list[_Header]:
    own = torch.tensor([header], dtype=torch.int64, device=device)
    everyone = _gather_uneven(own, [1] * dist.get_world_size())
    return [_Header(*row) for row in everyone.tolist()]


def _common_layout(headers: list[_Header]) -> _Header | None:
    """The header of a rank with samples, once all such ranks are seen to agree with it."""
    if invalid := [rank for rank, header in enumerate(headers) if not header.is_valid]:
        raise ValueError(f"rank {invalid[0]} got bad input, and its own error gives the cause.")
    on_cpu = [rank for rank, header in enumerate(headers) if header.on_cpu]
    if 0 < len(on_cpu) < len(headers):
        raise ValueError(
            f"embeddings must be on the CPU on all ranks or on none, but only ranks {on_cpu} have "
            "them there."
        )
    filled = [(rank, header) for rank, header in enumerate(headers) if header.samples]
    for rank, header in filled[1:]:
        if header.layout() != filled[0][1].layout():
            raise ValueError(
                f"embeddings must have one layout on all ranks, but rank {filled[0][0]} has "
                f"{filled[0][1].layout()} and rank {rank} has {header.layout()}."
            )
    return filled[0][1] if filled else None


def _gather_uneven(own: Tensor, counts: list[int]) -> Tensor:
    padded = own.new_zeros(max(counts), *own.shape[1:])
    padded[: len(own)] = own
    received = own.new_empty(len(counts), *padded.shape)
    dist.all_gather(list(received), padded)
    return torch.cat([part[:count] for part, count in zip(received, counts, strict=True)])
