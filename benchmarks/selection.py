"""Times `select` against other ways to the same picks, and prints the tables of docs/selection.md.

The rows are Fashion-MNIST's 128 principal components, at unit length. Each call runs in a process
of its own, so that its peak memory can be read.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import simkernels as sk
from benchmarks import selection_peers as peers
from benchmarks.accuracy_tasks import read_fashion
from benchmarks.report import table
from benchmarks.selection_peers import Array, Run, timed

RBF = sk.RBF(0.7)
COVER, CUT, VOLUME = sk.FacilityLocation(RBF), sk.GraphCut(RBF), sk.LogDet(RBF, jitter=1.0)
DEFAULT = sk.FacilityLocation(sk.Cosine())
# What a peer is allowed for its imports and its first call.
STARTING_SECONDS = 10
LIBRARIES = ("apricot", "submodlib")
# Each with the argument that gets 100 further rows, and its peers.
CASES: dict[str, tuple[sk.SetFunction, str, tuple[str, ...]]] = {
    "facility location": (COVER, "", (*LIBRARIES, "lazy_cover")),
    "graph cut": (CUT, "", LIBRARIES),
    "LogDet, jitter 1": (VOLUME, "", ("submodlib", "fast_volume")),
    "LogDet, jitter 0.001": (sk.LogDet(RBF), "", ("fast_volume",)),
    "facility location, query": (COVER, "query", ("submodlib",)),
    'the same, "flvmi"': (sk.FacilityLocation(RBF, mi="flvmi"), "query", ("submodlib",)),
    "facility location, given": (COVER, "given", ("submodlib",)),
    "graph cut, query": (CUT, "query", ("submodlib",)),
    "graph cut, given": (CUT, "given", ("submodlib",)),
    "LogDet, query": (VOLUME, "query", ("submodlib",)),
    "LogDet, given": (VOLUME, "given", ("submodlib",)),
}


def components(folder: Path) -> Array:
    pixels = read_fashion(folder, "train", 1).x
    pixels = pixels - pixels.mean(0)
    axes = torch.linalg.eigh(pixels.T @ pixels).eigenvectors[:, -128:]
    return torch.nn.functional.normalize(pixels @ axes).numpy()


def first_rows(path: Path, count: int) -> Array:
    """Past the last row come copies, each a fifth of its length away."""
    source, random = np.load(path, mmap_mode="r"), np.random.default_rng(0)
    rows = np.empty((count, source.shape[1]), np.float32)
    for start in range(0, count, 1000):
        part = source[start % len(source) :][: min(1000, count - start)]
        if start >= len(source):
            part = part + 0.2 / 128**0.5 * random.standard_normal(part.shape)
        rows[start : start + 1000] = part / np.linalg.norm(part, axis=1, keepdims=True)
    return rows


def ours(f: sk.SetFunction, rows: Array, k: int, **arguments: Any) -> Array:
    return sk.select(rows, k, f, **arguments).indices.numpy()


def _run(f: sk.SetFunction, path: Path, count: int, arguments: dict[str, Any]) -> Run:
    rows = first_rows(path, count)
    if store := arguments.pop("store", None):
        torch.set_num_threads(1)
        rank, size = arguments.pop("rank")
        dist.init_process_group("gloo", store, world_size=size, rank=rank)
        rows, arguments["group"] = np.array_split(rows, size)[rank], dist.group.WORLD
    return timed(ours, f, rows, 1000, **arguments)


class Bench:
    def __init__(self, path: Path, patience: float, peer_python: str | None) -> None:
        self.path, self.patience = path, patience
        self.pythons = dict.fromkeys(["lazy_cover", "fast_volume"], sys.executable)
        self.pythons |= dict.fromkeys(LIBRARIES if peer_python else (), peer_python or "")

    def own(self, f: sk.SetFunction, count: int, **arguments: Any) -> Run:
        with get_context("forkserver").Pool(1) as pool:
            return pool.apply(_run, (f, self.path, count, arguments))

    def peer(self, method: str, f: Any, **arguments: Array) -> Run | None:
        """None if it takes too long."""
        inputs = self.path.with_name("inputs.npz")
        np.savez(inputs, rows=first_rows(self.path, 20_000), k=1000, **arguments)
        settings = {name: getattr(f, name, None) for name in ("lam", "jitter", "mi")}
        settings |= {"name": type(f).__name__, "tau": f.similarity.tau}
        command = [self.pythons[method], "-P", peers.__file__, method, json.dumps(settings), inputs]
        try:
            output = subprocess.check_output(command, timeout=self.patience + STARTING_SECONDS)
        except subprocess.TimeoutExpired:
            return None
        return Run(*json.loads(output.splitlines()[-1]))

    def against_peers(self, name: str) -> dict[str, str]:
        f, role, methods = CASES[name]
        arguments = {role: np.load(self.path)[-100:]} if role else {}
        own = self.own(f, 20_000, **arguments)
        row = {"Case": name, "ours": f"{own.seconds:.2f} s, {own.extra_bytes / 1e9:.2f} GB"}
        row |= dict.fromkeys([*LIBRARIES, "NumPy"], "")
        for method in methods:
            if method not in self.pythons:
                continue
            cell = f"over {self.patience:.0f} s"
            if run := self.peer(method, f, **arguments):
                shared = len(np.intersect1d(run.picks, own.picks)) / len(own.picks)
                cell = f"**{run.seconds / own.seconds:.1f}×**, {run.extra_bytes / 1e9:.1f} GB"
                cell += f", {shared:.0%}"
            row[method if method in LIBRARIES else "NumPy"] = cell
        print(row, file=sys.stderr)
        return row

    def large(self, count: int, exact: bool) -> dict[str, str]:
        run = self.own(DEFAULT, count, exact=exact)
        memory = f"{run.extra_bytes / (count * 512):.1f} times the input's memory"
        case = f"N = {count:,}" + ", `exact=False`" * (not exact)
        return {"Case": case, "Result": f"{run.seconds:.1f} s, in {memory}"}

    def kept_lead(self) -> dict[str, str]:
        rows = first_rows(self.path, 60_000)
        exact, rough = (ours(DEFAULT, rows, 1000, exact=exact) for exact in (True, False))
        exact, rough, random = (
            (rows @ rows[p].T).max(1).mean() for p in (exact, rough, range(1000))
        )
        lead = f"{(rough - random) / (exact - random):.2f} of exact greedy's lead over random rows"
        return {"Case": "N = 60,000, `exact=False`", "Result": lead}

    def small(self) -> dict[str, str]:
        rows, times = first_rows(self.path, 200), []
        for _ in range(500):
            start = time.perf_counter()
            sk.select(rows, 10)
            times.append(time.perf_counter() - start)
        return {"Case": "N = 200, k = 10", "Result": f"{statistics.median(times) * 1e3:.2f} ms"}

    def ranks(self, count: int) -> dict[str, str]:
        def world(size: int) -> list[Run]:
            store = self.path.with_name(f"store_{count}_{size}").as_uri()
            jobs = [{"store": store, "rank": (rank, size)} for rank in range(size)]
            with get_context("forkserver").Pool(size) as pool:
                calls = [(DEFAULT, self.path, count, job) for job in jobs]
                return pool.starmap(_run, calls, chunksize=1)

        (one,), four = world(1), world(4)
        share = max(run.cpu_seconds for run in four) / one.cpu_seconds
        picks = "the same" if np.array_equal(four[0].picks, one.picks) else "other"
        result = f"{picks} picks, and {share:.2f} of one process's CPU time on the busiest rank"
        return {"Case": f"N = {count:,} on four gloo ranks", "Result": result}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion-dir", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--only", default="", help="text that a case's name must contain")
    parser.add_argument("--patience", type=float, default=90, help="seconds to wait for a peer")
    parser.add_argument("--peer-python", help="a Python that has benchmarks/selection_peers.txt")
    options = parser.parse_args()
    get_context("forkserver").set_forkserver_preload(["simkernels"])
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder, "rows.npy"), options.patience, options.peer_python)
        np.save(bench.path, components(options.fashion_dir))
        with_peers = {f"peers {name}": (bench.against_peers, name) for name in CASES}
        alone = {
            "small": (bench.small,),
            "large exact": (bench.large, 200_000, True),
            "large rough quarter": (bench.large, 250_000, False),
            "large rough million": (bench.large, 1_000_000, False),
            "lead": (bench.kept_lead,),
            "ranks few": (bench.ranks, 20_000),
            "ranks many": (bench.ranks, 60_000),
        }
        for cases in (with_peers, alone):
            if rows := [
                call(*rest) for name, (call, *rest) in cases.items() if options.only in name
            ]:
                print(table(rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
