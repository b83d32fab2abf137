"""A world of real gloo processes on the loopback, which run the functions that a test sends."""

import multiprocessing
import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
PATIENCE = 300  # seconds; long enough for a busy machine, and only a hang ever waits for it


def _join_group(store: Path, rank: int, size: int) -> None:
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    timeout = timedelta(seconds=2 * PATIENCE)
    dist.init_process_group("gloo", store.as_uri(), timeout, size, rank)


class World:
    def __init__(self, size: int, store: Path) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "simkernels", "pytest"])  # load them once
        self.size, self.is_stuck = size, False
        self.ranks = [context.Pool(1) for _ in range(size)]
        self.run(_join_group, [(store, rank, size) for rank in range(size)])

    def attempt(self, function, arguments: list[tuple]) -> list:
        """What function(*arguments[rank]) returned or raised on each rank."""
        if self.is_stuck:
            pytest.fail("an earlier test left a rank hanging")
        pairs = zip(self.ranks, arguments, strict=True)
        outcomes = []
        for job in [rank.apply_async(function, own) for rank, own in pairs]:
            try:
                outcomes.append(job.get(PATIENCE))
            except multiprocessing.TimeoutError:
                self.is_stuck = True
                pytest.fail(f"rank {len(outcomes)} hangs; the ranks before it gave {outcomes}")
            except Exception as error:
                outcomes.append(error)
        return outcomes

    def run(self, function, arguments: list[tuple]) -> list:
        outcomes = self.attempt(function, arguments)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def close(self) -> None:
        for rank in self.ranks:
            rank.terminate()
