"""`simkernels select`."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Option

from simkernels.cli import reading
from simkernels.cli.output import STDOUT, check_outputs, picture_format, say
from simkernels.cli.select.functions import Function, set_function
from simkernels.cli.spreadsheet import writing_csv
from simkernels.files.atomic import replacing
from simkernels.files.source import naming


def run(
    file: reading.File,
    k: Annotated[str, Option("-k", metavar="K", help="How many rows to pick: 500, or 5%.")],
    query: Annotated[Path | None, Option(help="A file of rows. Picks rows like them.")] = None,
    given: Annotated[
        Path | None, Option(help="A file of rows that you have. Picks what they lack.")
    ] = None,
    function: Annotated[
        Function, Option(metavar="NAME", help=f"What to maximise: {', '.join(Function)}.")
    ] = Function.FACILITY_LOCATION,
    by_class: Annotated[bool, Option("--by-class", help="Give each class its share.")] = False,
    approximate: Annotated[
        bool, Option("--approximate", help="Pick from a shortlist, in time linear in the rows.")
    ] = False,
    seed: Annotated[int, Option(min=0, help="Fixes the shortlist and the random pick.")] = 0,
    normalize: Annotated[bool, Option(help="Scale each row to unit length first.")] = True,
    tau: Annotated[
        float | None, Option(help="The distance at which rows are still alike.", show_default=False)
    ] = None,
    output: Annotated[
        Path | None, Option(help="The CSV of picks; - prints it.", show_default="NAME.picks.csv")
    ] = None,
    picture: Annotated[
        Path | None, Option(help="The picture of coverage.", show_default="the CSV's, as .png")
    ] = None,
    no_picture: Annotated[bool, Option("--no-picture", help="Save no picture.")] = False,
    labels: reading.Labels = None,
    id_column: reading.IdColumn = None,
    label_column: reading.LabelColumn = None,
    variable: reading.Variable = None,
    ignore_column: reading.IgnoreColumns = None,
    feature_column: reading.FeatureColumns = None,
) -> None:
    """Pick the rows that best stand for the rest, or are most like a query."""
    from simkernels import checks
    from simkernels.cli.select import drawing, inputs
    from simkernels.cli.select.coverage import coverage
    from simkernels.cli.select.picking import pick
    from simkernels.files.samples import Choices

    size = inputs.Size.parse(k)
    tau = None if tau is None else checks.positive("--tau", tau)
    if query and function == Function.SATURATED_COVERAGE:
        raise ValueError(
            "saturated-coverage cannot search: with a small --query, every first pick gains 0. "
            "Pass --function graph-cut."
        )
    output, picture = _destinations(file, output, picture, no_picture)
    check_outputs([file, labels, query, given], [None if output == STDOUT else output, picture])
    suffix = picture_format(picture) if picture else ""
    choices = Choices(id_column, label_column, ignore_column or (), feature_column or ())
    # Opened first, so that a bad path fails before the work, and neither is replaced alone.
    with writing_csv(output) as write, replacing(picture) if picture else nullcontext() as draft:
        data = inputs.read(file, labels, (query, given), variable, choices, by_class, normalize)
        total, known = len(data.rows), 0 if data.given is None else len(data.given)
        with naming(file):
            count = size.of(total)
            f = set_function(function, data.distance, (count + known) / total, normalize, tau)
            picks = pick(data, count, f, not approximate, seed)
        scaled = ", at unit length," * normalize
        notes = [data.origin, f"Picked {count:,} of {total:,} rows{scaled} by {f!r}."]
        if idle := int((picks.gains == 0).sum()):
            notes.append(f"{idle:,} of them gained nothing, and were taken in the file's order.")
        if draft:
            covered = data.rows if data.query is None else data.query
            curves = coverage(data.rows, picks.indices, covered, data.given, data.distance, seed)
            title = f"Coverage of the {len(covered):,} {'query ' * bool(query)}rows"
            title += f", with {known:,} given" * bool(given)
            drawing.save(curves, function, title, draft, suffix)
            notes.append(f"{title}: {curves.picked[-1]:.1%}. At random: {curves.random[-1]:.1%}.")
            notes.append(f"Saved the picture to {picture}")
        for line in picks.lines(data.ids):
            write(line)
    for note in notes + [f"Saved the picks to {output}"] * (output != STDOUT):
        say(note, stderr=output == STDOUT)


def _destinations(
    file: Path, output: Path | None, picture: Path | None, no_picture: bool
) -> tuple[Path, Path | None]:
    default = Path(f"{file.stem}.picks.csv")
    output = output or default
    if output.suffix.lower() not in ("", ".csv", ".txt"):
        raise ValueError(
            f"{output}: --output is the CSV of picks, so end its name in .csv. The picture goes to "
            "--picture."
        )
    if no_picture:
        if picture:
            raise ValueError("--picture and --no-picture contradict each other. Pass only one.")
        return output, None
    return output, picture or (output if output.suffix else default).with_suffix(".png")
