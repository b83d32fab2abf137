"""The `simkernels` command. Each subcommand is a module, which imports what is heavy when run."""

from __future__ import annotations

import sys

import typer

from simkernels.cli import ciml, demo, info, paper, report, select

app = typer.Typer(
    help="Submodular information measures as fast, differentiable PyTorch losses.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command("check")
def run_check() -> None:
    """Compare each loss and op with float64 on this GPU or CPU, and time it against torch."""
    from simkernels.cli import check

    check.run()


app.add_typer(ciml.app, name="ciml")
app.command("demo")(demo.run)
app.command("info")(info.run)
app.command("paper")(paper.run)
app.command("report")(report.run)
app.command("select")(select.run)


def main() -> None:
    """Run a command. Bad input gives one line and exit code 1, not a traceback."""
    try:
        app(prog_name="simkernels")
    except (ValueError, TypeError, OSError, MemoryError, OverflowError) as error:
        typer.echo(f"error: {' '.join(str(error).splitlines())}", err=True)
        sys.exit(1)
