"""`simkernels ciml fit | predict | evaluate`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from simkernels.cli.ciml import options
from simkernels.cli.output import STDOUT, check_outputs, make_folder, plain_console, say

app = typer.Typer(help="Classify samples that have several views.", no_args_is_help=True)


@app.command()
@options.grouped
def fit(
    files: options.Files,
    output: Annotated[Path, Option(help="Where to save the model.")] = Path("model.ciml"),
    *,
    training: options.Training,
    reader: options.Reader,
) -> None:
    """Train on every sample, and save the model."""
    from simkernels.cli.ciml import inputs, settings

    check_outputs(files, [output])
    classifier = settings.classifier(training)
    data = inputs.read_labelled(files, reader)
    say(inputs.describe(data))
    classifier.set_params(
        random_state=training.seed, verbose=plain_console(stderr=True).is_terminal
    )
    classifier.fit(data, data.labels).save(output)
    say(f"Saved the model to {output}. For its accuracy, run `simkernels ciml evaluate`.")


@app.command()
@options.grouped
def predict(
    model: Annotated[Path, Argument(help="A file that `fit` saved.")],
    files: options.Files,
    output: Annotated[Path, Option(help="Where to save the CSV; - prints it.")] = Path(
        "predictions.csv"
    ),
    in_order: Annotated[
        bool, Option("--in-order", help="Take views that names cannot place in the order given.")
    ] = False,
    device: options.Device = "cpu",
    *,
    reader: options.Reader,
) -> None:
    """Write each sample's id, its predicted label and the probability of every class."""
    from simkernels.ciml import CIMLClassifier
    from simkernels.cli.ciml import inputs, predictions

    check_outputs([model, *files], [] if output == STDOUT else [output])
    classifier = CIMLClassifier.load(model, device)
    data = inputs.read_like_fit(files, reader, classifier)
    for note in predictions.save(classifier, data, in_order, output):
        say(note, stderr=output == STDOUT)


@app.command()
@options.grouped
def evaluate(
    files: options.FilesOrDigits = None,
    splits: Annotated[int, Option(min=1, help="How many stratified 80/20 splits.")] = 10,
    baselines: Annotated[bool, Option(help="Whether to score standard models too.")] = True,
    ablation: Annotated[
        bool, Option("--ablation", help="Also train without parts of the loss.")
    ] = False,
    sweep: Annotated[
        list[options.Sweep] | None, Option(help="Draw accuracy over a grid of two settings.")
    ] = None,
    sweep_splits: Annotated[int, Option(min=1, help="Splits for each cell of a sweep.")] = 1,
    curves: Annotated[
        bool, Option("--curves", help="Draw the loss and the accuracy by epoch.")
    ] = False,
    tsne: Annotated[bool, Option("--tsne", help="Draw the test samples' Z.")] = False,
    view_picture: Annotated[bool, Option(help="Whether to draw what each view gives.")] = True,
    figures: Annotated[Path, Option(help="The folder for the pictures.")] = Path(),
    *,
    training: options.Training,
    reader: options.Reader,
) -> None:
    """Measure accuracy over repeated splits, beside tuned baselines, and what each view gives."""
    from simkernels.ciml.evaluation import digit_views
    from simkernels.cli.ciml import drawing, inputs, settings
    from simkernels.cli.ciml.study import Study

    wanted = ["views"] * view_picture + ["curves"] * curves + ["tsne"] * tsne
    wanted += [name.value for name in sweep or ()]
    paths = {name: figures / f"ciml-{name}.png" for name in wanted}
    classifier = settings.classifier(training)
    data = inputs.read_labelled(files, reader) if files else digit_views()
    if paths:
        make_folder(figures)
    check_outputs(files or [], list(paths.values()))
    say(("" if files else "scikit-learn's digits: ") + inputs.describe(data))
    study = Study(classifier, data, training.seed)
    study.compare(splits, baselines, ablation, watch=curves)
    for name, path in paths.items():
        drawing.save(study, name, sweep_splits, path)
        say(f"Saved {path}")
