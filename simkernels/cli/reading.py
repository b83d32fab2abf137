"""The options of the commands that read a file of embeddings."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

#: How these commands spell each argument that the reader's advice may name.
OPTIONS = {
    "id_column": "--id-column",
    "label_column": "--label-column",
    "ignore_columns": "--ignore-column",
    "feature_columns": "--feature-column",
    "views": "--variable",
    "labels": "--label-column",
    "no_labels": "their file with --labels",
}

File = Annotated[Path, Argument(help="Embeddings: a table, arrays or a saved dataset.")]
Labels = Annotated[Path | None, Option(help="A file of labels, if FILE has none.")]
IdColumn = Annotated[str | None, Option(help="The column of ids, on which labels are matched.")]
LabelColumn = Annotated[str | None, Option(help="The column or array of labels.")]
Variable = Annotated[
    str | None, Option(help="The array, column or run of embeddings; '*' for all numbers.")
]
IgnoreColumns = Annotated[list[str] | None, Option(help="A column to leave out.")]
FeatureColumns = Annotated[
    list[str] | None, Option(help="A column that is a feature, though it looks like an id.")
]
