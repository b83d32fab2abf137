"""What the ranks of the default process group send each other for one call of a loss."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from simkernels import checks
from simkernels.backends import backend_for
from simkernels.backends.contract import Contrast
from simkernels.batch import IGNORED_LABEL, Integers, is_text, upload
from simkernels.objectives.call import Call
from simkernels.ops.entry import flat, working_dtype

_MAX_SETS = 3


class _Header(NamedTuple):
    """What a rank tells the others before any rows are sent."""

    is_valid: int = 0
    on_cpu: int = 0
    wanted: int = 0  # bit i for set i, and then one for the temperature
    sets: int = 0
    width: int = 0
    dtype: int = 0  # of the working rows
    has_labels: int = 0
    has_names: int = -1  # -1 if it has no class to tell by
    whole_dtype: int = -1  # of the rows as they came, if its backend can take a loss of them whole
    views: Sequence[int] = (0,) * _MAX_SETS  # 0 for [N, d]
    samples: Sequence[int] = (0,) * _MAX_SETS

    def sample_shape(self, at: int) -> tuple[int, ...]:
        return (self.views[at], self.width) if self.views[at] else (self.width,)

    @property
    def layout(self) -> tuple[object, ...]:
        return self.width, self.dtype, self.has_labels, self.views

    def __str__(self) -> str:
        shapes = (", ".join(map(str, ("N", *self.sample_shape(at)))) for at in range(self.sets))
        labels = "with" if self.has_labels else "without"
        return f"[{'], ['.join(shapes)}] of {checks.FLOAT_DTYPES[self.dtype]} {labels} labels"


def report_bad_input(embeddings: object) -> None:
    """Stands in for `Ranks`, which the others are waiting in."""
    _exchange(_Header(), _messenger(embeddings))


class Ranks:
    """Checks a call on all ranks together. `call` then has it in the layout that they share."""

    def __init__(self, call: Call, learnable: str) -> None:
        try:
            call, ids = _checked(call)
            if call.temperature is not None:
                checks.current_value(learnable, call.temperature)
        except Exception:
            report_bad_input(call.sets[0])
            raise
        self.place, self.size = dist.get_rank(), dist.get_world_size()
        self._messenger = _messenger(call.sets[0])
        headers = _exchange(_header(call, ids), self._messenger)
        common, places = _common_layout(headers), range(len(call.sets))
        self.has_labels = bool(common.has_labels)
        kinds = {header.whole_dtype for header in headers}
        #: The dtype in which every rank's backend can take a loss whole, if there is one.
        self.whole_dtype = None if kinds != {max(*kinds, 0)} else checks.FLOAT_DTYPES[max(kinds)]
        #: For each set, the number of samples on each rank.
        self.counts = [[header.samples[at] for header in headers] for at in places]
        #: Whether any rank needs the gradient of each of `call.inputs`.
        self.wanted = [
            any(header.wanted >> at & 1 for header in headers) for at in range(len(call.inputs))
        ]
        sets, self._ids = [], []
        for at in places:
            count = self.counts[at][self.place]
            # Half precision is widened first, so that its gradient is rounded once, at the end.
            rows = call.sets[at].reshape(count, *common.sample_shape(at))
            sets.append(rows.to(checks.FLOAT_DTYPES[common.dtype]))
            self._ids.append(ids[at][:count])
        self.call = call._replace(sets=sets)

    def own(self, at: int) -> slice:
        """This rank's place among all samples of set `at`."""
        start = sum(self.counts[at][: self.place])
        return slice(start, start + self.counts[at][self.place])

    def gather_ids(self, at: int) -> Integers:
        """All ranks' class numbers for set `at`. Without labels, each sample is a class."""
        if not self.has_labels:
            return np.arange(sum(self.counts[at]))
        own = torch.tensor(self._ids[at], device=self._messenger)
        return gather(own, self.counts[at]).numpy(force=True)

    def return_gradient(self, of_peers: Tensor, at: int) -> Tensor:
        """Sends each rank its part of a gradient, and gives the sum of those sent to this one."""
        own, is_peer = self.counts[at][self.place], np.arange(self.size) != self.place
        received = of_peers.new_empty(self.size - 1, own, *of_peers.shape[1:])
        # On gloo this takes a third of the time of reduce_scatter, and it needs no padding.
        sizes = (is_peer * own).tolist(), (is_peer * self.counts[at]).tolist()
        if self.size > 1 and any(self.counts[at]):
            dist.all_to_all_single(received.flatten(0, 1), of_peers, *sizes)
        return received.sum(0)


def _checked(call: Call) -> tuple[Call, list[Integers]]:
    call.check()
    z = call.sets[0]
    if call.pairing == "paired":  # some ranks may have negatives, and some none
        negatives = flat(call.sets[2]) if len(call.sets) == 3 else z.detach()[:0]
        call = call._replace(sets=[*call.sets[:2], negatives], labels=[None] * 3)
    # An empty rank takes its layout from the others, so it may leave the labels out.
    if not z.shape[0] and len(call.sets) == 1 and call.labels[0] is None:
        call = call._replace(labels=[[]])
    return call, call.ids(call.sets, lasting=True)


def _header(call: Call, ids: list[Integers]) -> _Header:
    z, absent = call.sets[0], [0] * (_MAX_SETS - len(call.sets))
    wanted = [torch.is_grad_enabled() and part.requires_grad for part in call.inputs]
    used = [y for y, own in zip(call.labels, ids, strict=True) if (own != IGNORED_LABEL).any()]
    # It asks with one row, since this rank may have none.
    is_whole = backend_for(z).whole_loss(z.new_empty(1, z.shape[-1]), Contrast(1.0)) is not None
    is_whole = is_whole and all(rows.dtype == z.dtype for rows in call.sets)
    return _Header(
        is_valid=True,
        on_cpu=z.is_cpu,
        wanted=sum(is_wanted << at for at, is_wanted in enumerate(wanted)),
        sets=len(call.sets),
        width=z.shape[-1],
        dtype=checks.FLOAT_DTYPES.index(working_dtype(z)),
        has_labels=call.labels[0] is not None,
        has_names=is_text(used[0]) if used else -1,
        whole_dtype=checks.FLOAT_DTYPES.index(z.dtype) if is_whole else -1,
        views=[rows.shape[1] if rows.dim() == 3 else 0 for rows in call.sets] + absent,
        samples=[rows.shape[0] if rows.numel() else 0 for rows in call.sets] + absent,
    )


def _messenger(embeddings: object) -> torch.device | None:
    """The device for small messages: the host, where the backend can send them from there."""
    if "cpu" in dist.get_backend_config():
        return torch.device("cpu")
    if isinstance(embeddings, Tensor) and not embeddings.is_cpu:
        return embeddings.device
    return torch.accelerator.current_accelerator()


def _exchange(header: _Header, device: torch.device | None) -> list[_Header]:
    numbers = [*header[:-2], *header.views, *header.samples]
    own = torch.tensor([numbers], dtype=torch.int64, device=device)
    rows = gather(own, [1] * dist.get_world_size()).tolist()
    views, samples = -2 * _MAX_SETS, -_MAX_SETS
    return [_Header._make([*row[:views], row[views:samples], row[samples:]]) for row in rows]


def _common_layout(headers: list[_Header]) -> _Header:
    """The header of a rank with samples, if any has some, once all are seen to agree with it."""
    if invalid := [rank for rank, header in enumerate(headers) if not header.is_valid]:
        raise ValueError(f"rank {invalid[0]} got bad input, and its own error gives the cause.")
    on_cpu = [rank for rank, header in enumerate(headers) if header.on_cpu]
    if 0 < len(on_cpu) < len(headers):
        raise ValueError(
            f"embeddings must be on the CPU on all ranks or on none, but only ranks {on_cpu} have "
            "them there."
        )
    if {0, 1} <= {header.has_names for header in headers}:
        named = [rank for rank, header in enumerate(headers) if header.has_names == 1]
        raise TypeError(
            f"labels must be numbers on all ranks or names on all, but only ranks {named} have "
            "names. No class would be on both kinds of rank."
        )
    first = next((rank for rank, header in enumerate(headers) if any(header.samples)), 0)
    common = headers[first]
    for rank, header in enumerate(headers):
        if header.sets != common.sets or (any(header.samples) and header.layout != common.layout):
            raise ValueError(
                f"embeddings must have one layout on all ranks, but rank {first} has {common} and "
                f"rank {rank} has {header}."
            )
    return common


def gather(own: Tensor, counts: list[int]) -> Tensor:
    """All ranks' samples in rank order, given how many each has."""
    most = max(counts)
    padded = own.new_zeros(most, *own.shape[1:])
    padded[: len(own)] = own
    received = own.new_empty(len(counts), *padded.shape)
    if padded.numel():
        dist.all_gather(list(received), padded)
    if min(counts) == most:
        return received.flatten(0, 1)
    is_real = np.arange(most) < np.array(counts)[:, None]
    return received.flatten(0, 1).index_select(0, upload(np.flatnonzero(is_real), own))
