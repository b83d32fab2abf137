"""What one rank of DistributedLoss costs, on gloo processes of one thread each.

python -m benchmarks.distributed
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.spawn import start_processes

import simkernels as sk

SHAPES = {4: (3000, 256)}  # ranks: the rows of each
WIDTH, CLASSES = 128, 100
ROUNDS = 3
LOSSES = {
    "GraphCutLoss": sk.GraphCutLoss(),
    "FacilityLocationLoss": sk.FacilityLocationLoss(),
    "LogDetLoss": sk.LogDetLoss(),
    "SupConLoss": sk.SupConLoss(),
    "InfoNCELoss": sk.InfoNCELoss(),
    "InfoNCELoss, symmetric": sk.InfoNCELoss(symmetric=True),
}


def step_ms(loss: nn.Module, rows: int, is_paired: bool) -> float:
    """This process's CPU time, forward and backward. It leaves out waiting for a core."""
    sets = [torch.randn(rows, WIDTH, requires_grad=True) for _ in range(1 + is_paired)]
    labels = [] if is_paired else [torch.randint(CLASSES, (rows,))]
    dist.barrier()
    start = time.process_time()
    torch.autograd.grad(loss(*sets, *labels), sets)
    return 1e3 * (time.process_time() - start)


def run_rank(rank: int, size: int, store: Path) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", store.as_uri(), timedelta(minutes=2), size, rank)
    for rows in SHAPES[size]:
        for name, loss in LOSSES.items():
            is_paired, shared = isinstance(loss, sk.InfoNCELoss), sk.DistributedLoss(loss)
            # In turn and on every rank, so that both meet the same load.
            rounds = [
                (step_ms(loss, size * rows, is_paired), step_ms(shared, rows, is_paired))
                for _ in range(ROUNDS + 1)
            ]
            times = torch.tensor([statistics.median(ms) for ms in zip(*rounds[1:], strict=True)])
            dist.all_reduce(times)
            bare, own = (times / size).tolist()
            if rank == 0:
                figures = f"{bare:.1f} | {own:.1f} | {own / bare:.2f}"
                print(f"| {size} × {rows} | {name} | {figures} |", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    print(f"{os.cpu_count()} cores, torch {torch.__version__}. CPU ms, as a mean over ranks.\n")
    print("| Ranks × rows | Loss | Bare loss on all rows | One rank | Ratio |")
    print("| --- | --- | --- | --- | --- |", flush=True)
    multiprocessing.set_forkserver_preload(["simkernels"])
    for size in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            arguments = size, Path(folder) / "store"
            start_processes(run_rank, arguments, size, start_method="forkserver")


if __name__ == "__main__":
    main()
