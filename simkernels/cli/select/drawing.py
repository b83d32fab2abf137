"""The picture of `simkernels select`: coverage against k, beside a random pick."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from simkernels.cli.select.coverage import Coverage


def save(curves: Coverage, function: str, title: str, path: Path, format: str) -> None:
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    panel = figure.subplots()
    for name, values, colour, line in (
        (function, curves.picked, "#0072B2", "-"),
        ("random", curves.random, "0.45", "--"),
    ):
        label = f"{name}: {values[-1]:.1%} at k = {curves.counts[-1]:,}"
        panel.plot(curves.counts, values, line, c=colour, label=label, marker="o", markevery=[-1])
    panel.set(title=title, xlabel="k: the first so many picks")
    panel.set_ylabel("coverage (100%: each row is a pick)")
    panel.set_xlim(left=0)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    panel.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(color="0.92")
    panel.legend(frameon=False, loc="lower right")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, format=format, dpi=110)
