"""Prints the last run of `pytest benchmarks` as Markdown, and with --write puts it in the docs."""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import geometric_mean
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
LAST_RUN = ROOT / ".benchmarks" / "last.json"
DOCS = ROOT / "docs" / "benchmarks"

METHOD = """\
Times are medians in milliseconds of forward plus backward through the public call, taken in \
turns with the peers. Every contender's value and gradient is first checked against the \
`reference` backend in float64, except a peer's in bfloat16 or on an untuned shape. The strongest \
peer may have its gradient written by hand; "autograd" is the fastest of those that do not. \
Compiled forms have static shapes, and compile time is left out. In bfloat16 the peers run under \
autocast. The floor is the time of the unavoidable multiply-adds at the best of these rates. \
Memory is the peak growth during a call. Skewed class sizes fall as 1 / rank. "Against M" is a \
second set of rows that needs no gradient."""


@dataclass(frozen=True)
class Timing:
    """One case at one shape, in seconds."""

    shape: str
    ours: float
    peers: dict[str, float]
    floor: float | None
    peak_bytes: int | None
    best_peer_peak_bytes: int | None

    def speedups(self) -> dict[str, float]:
        plain = [time for name, time in self.peers.items() if not name.startswith("by hand")]
        rivals = {"strongest peer": self.peers.values(), "autograd": plain}
        return {name: min(times) / self.ours for name, times in rivals.items() if times}


def describe(shape: dict[str, Any]) -> str:
    against = f"against {shape['m']}" * bool(shape["m"])
    notes = [against, "skewed" * shape["skewed"], shape["variant"].replace("_", " ")]
    return ", ".join(["{n}, {d}, {k}".format(**shape), *filter(None, notes)])


def read_timings(run: dict[str, Any], kind: str = "speed") -> dict[str, list[Timing]]:
    timings = defaultdict(list)
    for entry in run["benchmarks"]:
        info = entry["extra_info"]
        if info.get("kind") == kind:
            timing = Timing(
                describe(info["shape"]),
                entry["stats"]["median"],
                info["peer_seconds"],
                info["floor_seconds"],
                info["peak_bytes"],
                info["best_peer_peak_bytes"],
            )
            timings[info["case"]].append(timing)
    return timings


def table(rows: Sequence[dict[str, str]]) -> str:
    """Markdown that also lines up in a terminal. The first column is text, the rest numbers."""
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]}
    first = next(iter(widths))
    header = {name: name for name in widths}
    rule = {name: "-" * (n - 1) + ("-" if name == first else ":") for name, n in widths.items()}

    def line(row: dict[str, str]) -> str:
        cells = (row[c].ljust(n) if c == first else row[c].rjust(n) for c, n in widths.items())
        return f"| {' | '.join(cells)} |"

    return "\n".join(map(line, [header, rule, *rows]))


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"


def mebibytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 2**20:.1f}"


def speed_row(timing: Timing) -> dict[str, str]:
    return {
        "N, d, K": timing.shape,
        "ours": milliseconds(timing.ours),
        **{name: milliseconds(time) for name, time in timing.peers.items()},
        **{f"vs {name}": f"{ratio:.1f}×" for name, ratio in timing.speedups().items()},
        "of floor": f"{timing.floor / timing.ours:.0%}" if timing.floor else "-",
        "our MiB": mebibytes(timing.peak_bytes),
        "fastest peer's MiB": mebibytes(timing.best_peer_peak_bytes),
    }


def summary_rows(timings: dict[str, list[Timing]]) -> list[dict[str, str]]:
    def row(case: str, shapes: list[Timing]) -> dict[str, str]:
        ratios = {timing.shape: timing.speedups() for timing in shapes}
        worst = min(ratios, key=lambda shape: ratios[shape]["strongest peer"])
        means = {
            f"vs {rival}": f"{geometric_mean(each[rival] for each in ratios.values()):.1f}×"
            for rival in ratios[worst]
        }
        least = f"{ratios[worst]['strongest peer']:.1f}×"
        return {"Case": case, **means, "worst": least, "at N, d, K": worst}

    return [row(case, shapes) for case, shapes in timings.items() if shapes[0].peers]


def product_rates(infos: list[dict[str, Any]]) -> str:
    found = (info["product_rates"].items() for info in infos if info.get("kind") == "speed")
    return "; ".join(
        f"{dtype}, " + ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in rates.items())
        for dtype, rates in dict(chain.from_iterable(found)).items()
    )


def sweep_rows(timings: dict[str, list[Timing]]) -> list[dict[str, str]]:
    ranked = sorted(
        (min(timing.peers.values()) / timing.ours, case, timing.shape, timing.ours)
        for case, shapes in timings.items()
        for timing in shapes
        if timing.peers
    )
    return [
        {
            "Case": case,
            "N, d, K": shape,
            "ours": milliseconds(ours),
            "vs best peer": f"{ratio:.1f}×",
        }
        for ratio, case, shape, ours in ranked
    ]


def scaling_row(entry: dict[str, Any]) -> dict[str, str]:
    info, small = entry["extra_info"], entry["stats"]["median"]
    return {
        "Case": info["case"],
        "N = 6,554": milliseconds(small),
        "N = 65,536": milliseconds(info["large_seconds"]),
        "growth": f"{info['large_seconds'] / small:.0f}×",
        "peak memory, of the input": f"{info['large_peak_of_input']:.1f}×",
        "second thread": f"{info['second_thread']:.2f}×",
        "second thread, sgemm": f"{info['second_thread_gemm']:.2f}×",
        **{f"on {name}": milliseconds(time) for name, time in info["instruction_sets"].items()},
    }


def ciml_row(entry: dict[str, Any]) -> dict[str, str]:
    info, ours = entry["extra_info"], entry["stats"]["median"]
    return {
        "Views": str(info["views"]),
        "`fit`": milliseconds(ours),
        "plain loop": milliseconds(info["plain_seconds"]),
        "`fit` / plain": f"{ours / info['plain_seconds']:.2f}",
        "plain with fused AdamW": milliseconds(info["fused_seconds"]),
        "`fit` / that": f"{ours / info['fused_seconds']:.2f}",
    }


def growth_row(entry: dict[str, Any]) -> dict[str, str]:
    info, seconds = entry["extra_info"], entry["stats"]["median"]
    return {
        "Case": info["case"],
        "rows": f"{info['rows']:,}",
        "time": milliseconds(seconds),
        "µs a row": f"{1e6 * seconds / info['rows']:.0f}",
        "peak extra MiB": mebibytes(info["peak_bytes"]),
    }


def memory_row(entry: dict[str, Any]) -> dict[str, str]:
    info = entry["extra_info"]
    peak = info["peak_bytes"]
    return {
        "Case": info["case"],
        "N, d, K": describe(info["shape"]),
        "peak extra MiB": mebibytes(peak),
        "of the input": "-" if peak is None else f"{peak / info['input_bytes']:.1f}×",
    }


# The kind of a run's entries, their heading, their method, and the row that each one makes.
FURTHER_TABLES = (
    (
        "scaling",
        "More rows, threads and instruction sets",
        "At d = 64, with 41 rows in a class. Threads and instruction sets are at N = 6,554.",
        scaling_row,
    ),
    (
        "memory",
        "Memory on large batches",
        "Forward plus backward in a fresh process, the gradient included.",
        memory_row,
    ),
    (
        "ciml",
        "CIML",
        "Four epochs of the network alone, with its critics, on 1,680 random rows and one thread. "
        "The plain loop is the same model in stock modules, one for each view and pair, checked "
        "to give the same loss.",
        ciml_row,
    ),
    (
        "growth",
        "CIML and the report on more rows",
        "One epoch of the network alone on one thread, on three views of 119 columns in all. The "
        "report is of 100 skewed classes at d = 128.",
        growth_row,
    ),
)


def markdown(run: dict[str, Any], picture: str | None = None) -> str:
    setup = run["machine_info"]["simkernels"]
    infos = [entry["extra_info"] for entry in run["benchmarks"]]
    timings = read_timings(run)
    versions = "; ".join(f"{name} {value}" for name, value in setup["environment"].items())
    parts = [
        f"# Speed and memory: {setup['device']}",
        f"Measured by `make bench` on {setup['hardware']} with {setup['threads']} threads, "
        f"in {setup['dtype']} unless a case says otherwise.",
        f"{versions}.",
    ]
    if timings:
        parts.append(f"GFLOP/s of a large matrix product: {product_rates(infos)}. {METHOD}")
    if summary := summary_rows(timings):
        note = "Geometric means over each case's shapes. The worst is against the strongest peer."
        parts += [
            "## Speed-up",
            f"{note} A case `with_mi` is timed against TI alone.",
            table(summary),
        ]
    if picture:
        parts.append(f"![Speed-up at each shape]({picture})")
    for case, shapes in timings.items():
        parts += [f"## {case}", table([speed_row(timing) for timing in shapes])]
    if ranked := sweep_rows(read_timings(run, "sweep")):
        note = "One shape and one kind of input or call for each case, drawn by seed. Worst first."
        parts += ["## Untuned shapes", note, table(ranked)]
    for kind, heading, note, row in FURTHER_TABLES:
        if rows := [row(e) for e in run["benchmarks"] if e["extra_info"].get("kind") == kind]:
            parts += [f"## {heading}", note, table(rows)]
    return "\n\n".join(parts) + "\n"


def plot(timings: dict[str, list[Timing]], path: Path) -> None:
    """A panel for each case, with a bar for each shape and rival."""
    from matplotlib.figure import Figure

    cases = list(timings.items())
    grid = [cases[start : start + 3] for start in range(0, len(cases), 3)]
    heights = [2 + max(len(shapes) for _, shapes in row) for row in grid]
    figure = Figure(figsize=(14, 0.38 * sum(heights) + 0.5), layout="constrained")
    panels = figure.subplots(len(grid), 3, squeeze=False, height_ratios=heights).ravel()
    for panel in panels[len(cases) :]:
        panel.set_axis_off()
    for panel, (case, shapes) in zip(panels, cases, strict=False):
        rivals = list(shapes[0].speedups())
        for place, rival in enumerate(rivals):
            thickness = 0.8 / len(rivals)
            positions = [row - 0.4 + (place + 0.5) * thickness for row in range(len(shapes))]
            ratios = [timing.speedups()[rival] for timing in shapes]
            bars = panel.barh(positions, ratios, thickness, label=f"vs {rival}")
            panel.bar_label(bars, fmt="%.1f×", padding=2, fontsize=8)
        panel.axvline(1, color="0.3", linewidth=0.8, linestyle="--")
        panel.set_yticks(range(len(shapes)), [timing.shape for timing in shapes], fontsize=9)
        panel.invert_yaxis()
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_title(case)
        if len(rivals) > 1:
            panel.legend(fontsize=8, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.06))
    figure.suptitle("Speed-up, by N, d, K")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=LAST_RUN, help="a run's JSON")
    parser.add_argument("--write", action="store_true", help=f"replace the page in {DOCS}")
    arguments = parser.parse_args()
    if not arguments.results.is_file():
        parser.error(f"{arguments.results} does not exist: run `pytest benchmarks` first")
    run = json.loads(arguments.results.read_text())
    print(markdown(run))
    if arguments.write:
        page = DOCS / f"{run['machine_info']['simkernels']['device']}.md"
        picture = page.with_suffix(".png")
        DOCS.mkdir(parents=True, exist_ok=True)
        plot(read_timings(run), picture)
        page.write_text(markdown(run, picture.name), encoding="utf-8")


if __name__ == "__main__":
    main()
