"""How DistributedLoss's time grows with the world size, on gloo processes of one thread each.

python -m benchmarks.distributed
"""

import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.multiprocessing.spawn import start_processes

import simkernels as sk

WORLD_SIZES = (1, 2, 3, 4)
ROWS_PER_RANK = (256, 1024)
WIDTH, CLASSES = 128, 100
ROUNDS = 21


class Sum(nn.Module):
    """A loss that costs next to nothing, which leaves the cost of the gather."""

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        return z.sum()


def median_ms(step: Callable[[], object], rounds: int = ROUNDS) -> tuple[float, float]:
    """Wall time, and this process's CPU time, which leaves out waiting for a core."""
    samples = []
    for _ in range(rounds + 1):
        if dist.is_initialized():
            dist.barrier()
        wall, cpu = time.perf_counter(), time.process_time()
        step()
        samples.append((time.perf_counter() - wall, time.process_time() - cpu))
    walls, cpus = zip(*samples[1:], strict=True)
    return 1e3 * statistics.median(walls), 1e3 * statistics.median(cpus)


def loss_ms(loss: nn.Module, rows: int) -> tuple[float, float]:
    z, labels = torch.randn(rows, WIDTH, requires_grad=True), torch.randint(CLASSES, (rows,))
    return median_ms(lambda: torch.autograd.grad(loss(z, labels), z))


def run_rank(rank: int, size: int, store: Path) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", store.as_uri(), timedelta(minutes=2), size, rank)
    for rows in ROWS_PER_RANK:
        gather = loss_ms(sk.DistributedLoss(Sum()), rows)
        whole = loss_ms(sk.DistributedLoss(sk.GraphCutLoss()), rows)
        bare = loss_ms(sk.GraphCutLoss(), size * rows)
        if rank == 0:
            times = " | ".join(f"{wall:.2f} ({cpu:.2f})" for wall, cpu in (gather, bare, whole))
            print(f"| {size} | {rows} | {times} |", flush=True)
    dist.destroy_process_group()


def encoder_ms(model: nn.Module, x: Tensor) -> float:
    """Forward and backward, for each sample."""
    return median_ms(lambda: model(x).sum().backward(), rounds=3)[0] / len(x)


def report_limits() -> None:
    """A step takes e + c N^2 for an encoder's time e, so throughput peaks at N = sqrt(e / c)."""
    rows, batch = 8192, ROWS_PER_RANK[0]
    per_pair = loss_ms(sk.GraphCutLoss(), rows)[0] / rows**2
    print(f"\nc = {1e6 * per_pair:.2f} ns, from {rows} rows\n")
    mlp = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, WIDTH))
    layers = [nn.TransformerEncoderLayer(384, 12, 1536, batch_first=True) for _ in range(6)]
    encoders = {
        "MLP, 784-1024-128": encoder_ms(mlp, torch.randn(batch, 784)),
        "transformer, 6 layers of 384, 32 tokens": encoder_ms(
            nn.Sequential(*layers), torch.randn(16, 32, 384)
        ),
    }
    print(f"| Encoder | e for {batch} rows, ms | Peak at N | Ranks |\n| --- | --- | --- | --- |")
    for name, each in encoders.items():
        peak = math.sqrt(each * batch / per_pair)
        print(f"| {name} | {each * batch:.0f} | {peak:.0f} | {peak / batch:.0f} |")


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    print(f"{os.cpu_count()} cores, torch {torch.__version__}. Wall ms (CPU ms of one rank).\n")
    print("| Ranks | Rows a rank | Gather | Bare loss on all rows | DistributedLoss |")
    print("| --- | --- | --- | --- | --- |", flush=True)
    multiprocessing.set_forkserver_preload(["simkernels"])
    for size in WORLD_SIZES:
        with tempfile.TemporaryDirectory() as folder:
            arguments = size, Path(folder) / "store"
            start_processes(run_rank, arguments, size, start_method="forkserver")
    report_limits()


if __name__ == "__main__":
    main()
