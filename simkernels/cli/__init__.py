"""The `simkernels` command. Each subcommand is a module, which imports what is heavy when run."""

from __future__ import annotations

import sys

import typer

from simkernels.cli import check, ciml, demo, info, paper, report, select

app = typer.Typer(
    help="Submodular information measures as fast, differentiable PyTorch losses.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(ciml.app, name="ciml")
app.command("check")(check.run)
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
