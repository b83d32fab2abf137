"""`simkernels demo`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from simkernels.cli.output import check_outputs, picture_format, plain_console, say


def run(
    output: Annotated[Path, typer.Option(help="Where to save the picture.")] = Path("demo.png"),
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the training rows.")] = 60,
    seed: Annotated[int, typer.Option(min=0, help="Fixes the split and the weights.")] = 0,
    use_compile: Annotated[
        bool, typer.Option("--compile/--no-compile", help="Also time against torch.compile.")
    ] = True,
) -> None:
    """Train on long-tailed digits with each loss, and time the losses against plain torch."""
    from simkernels.cli.demo import picture, speed, training

    check_outputs([], [output])
    picture_format(output)
    console = plain_console()
    data = training.long_tailed_digits(seed)
    console.print(data.describe())
    outcomes = training.train_each(data, epochs, seed, console)
    console.print("", training.accuracy_table(outcomes), "")
    with console.status("Drawing the embeddings"):
        picture.save(data, outcomes, output)
    console.print(speed.speed_table(use_compile, console), "")
    say(f"Saved a picture of the embeddings to {output}")
