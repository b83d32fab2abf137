"""The processes that select together. Without a group there is one."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor


class Peers:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not (group is None or isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                "group must be a process group that this process is in, such as "
                f"torch.distributed.group.WORLD, but got {group!r}."
            )
        self.group = group
        self.place, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def share(self, count: int) -> slice:
        return slice(count * self.place // self.size, count * (self.place + 1) // self.size)

    def gather(self, own: NDArray[Any]) -> NDArray[Any]:
        """Each rank's array of one shape, stacked."""
        if self.size == 1:
            return own[None]
        part = self._for_sending(torch.from_numpy(own))
        parts = part.new_empty(self.size, *own.shape)
        dist.all_gather(list(parts), part, self.group)
        return parts.numpy(force=True)

    def gather_objects[Item](self, own: Item) -> list[Item]:
        items = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(items, own, self.group)
        return items

    def join(self, own: Tensor, counts: list[int]) -> Tensor:
        """Each rank's rows, one after another."""
        whole = self._for_sending(own[:0]).new_empty(sum(counts), own.shape[1])
        for place, part in enumerate(whole.split(counts)):
            if place == self.place:
                part.copy_(own)
            dist.broadcast(part, group=self.group, group_src=place)
        return whole.to(own.device)

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """A rank that raised alone would leave the others waiting."""
        try:
            yield
        except (ValueError, TypeError) as error:
            self.gather_objects(f"{error}")
            raise
        for place, text in enumerate(self.gather_objects("")):
            if text:
                raise ValueError(f"On rank {place}: {text}")

    def _for_sending(self, tensor: Tensor) -> Tensor:
        return tensor.cuda() if dist.get_backend(self.group) == "nccl" else tensor.cpu()
