"""The commands, run as a user runs them."""

from __future__ import annotations

import importlib.util
import io
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from ciml_data import blobs, tiny
from rich.console import Console

import simkernels as sk
from simkernels import cli
from simkernels.analysis.paper import EXPERIMENTS
from simkernels.ciml import load_views
from simkernels.cli.demo import speed, training
from simkernels.cli.dense import DenseForm
from simkernels.cli.dense_losses import DEFAULT_LOSSES

LOSS_NAMES = ["GraphCutLoss", "FacilityLocationLoss", "LogDetLoss"]


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `simkernels ARGUMENTS`, and gives its exit code, stdout and stderr."""
    monkeypatch.setenv("COLUMNS", "100")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["simkernels", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_help_lists_the_commands_without_loading_the_heavy_libraries():
    arguments = [sys.executable, "-X", "importtime", "-m", "simkernels", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "demo" in done.stdout and "info" in done.stdout
    assert not re.search(r"\| +(torch|numpy|pandas)$", done.stderr, re.MULTILINE)


def test_a_command_loads_the_package_s_names_as_it_needs_them(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/usr/bin/simkernels", "info"])
    package = importlib.util.module_from_spec(sk.__spec__)
    sk.__spec__.loader.exec_module(package)
    assert "select" not in vars(package)
    assert package.select is sk.select and package.backends is sk.backends


def test_the_help_names_each_experiment(command):
    assert all(name in command("paper", "--help")[1] for name in EXPERIMENTS)


def test_info_names_the_versions_backends_and_instruction_set(command):
    from simkernels.backends import cpu

    code, out, _ = command("info")
    assert code == 0
    for fact in (sk.__version__, torch.__version__, "reference", cpu.instruction_set()):
        assert fact in out


def test_info_says_when_the_extension_is_missing(command, monkeypatch):
    monkeypatch.delattr(sk.backends, "cpu", raising=False)
    monkeypatch.setitem(sys.modules, "simkernels.backends.cpu", None)
    code, out, _ = command("info")
    assert code == 0
    assert "C++ compiler" in out


def test_demo_learns_times_each_loss_and_saves_a_picture(command, tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "ROWS", 128)
    monkeypatch.setattr(training, "TEST_ROWS_PER_CLASS", 10)
    output = tmp_path / "[bold]digits.png"
    code, out, _ = command("demo", "--epochs", 5, "--no-compile", "--output", output)
    assert code == 0
    for name in ["cross-entropy", *LOSS_NAMES]:
        (accuracy,) = re.findall(rf"{name}\W+([\d.]+)%", out)
        assert float(accuracy) > 60
    for name in LOSS_NAMES:
        assert re.search(rf"{name}\W+[\d.]+ ms\W+[\d.]+ ms", out)
    assert str(output) in out
    assert output.read_bytes().startswith(b"\x89PNG")


def test_demo_goes_on_when_torch_compile_fails(monkeypatch):
    def no_compiler(graph, inputs):
        raise RuntimeError("no C++ compiler")

    def compiled(form):
        return DenseForm(torch.compile(form.formula, backend=no_compiler), form.layout)

    monkeypatch.setattr(DenseForm, "compiled", compiled)
    monkeypatch.setattr(speed, "ROWS", 128)
    table = speed.speed_table(True, Console(quiet=True))
    assert table.row_count == 3
    assert "C++ compiler" in table.caption


@pytest.mark.parametrize(
    ("name", "cause"),
    [("missing/demo.png", "does not exist"), ("demo.txt", "suffix"), (".", "is a folder")],
)
def test_a_bad_output_path_gives_one_line_before_any_training(command, tmp_path, name, cause):
    code, out, err = command("demo", "--output", tmp_path / name)
    assert (code, out) == (1, "")
    (line,) = err.splitlines()
    assert cause in line and str(tmp_path / name) in line


@pytest.mark.parametrize("arguments", ["demo", "paper", "report z.npy"])
def test_a_picture_is_not_saved_under_the_name_of_a_dash(command, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    code, _, err = command(*arguments.split(), "--output", "-")
    assert code == 1 and "standard output" in err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("prefixes", [("", ""), ("a", "b")])
def test_predict_reads_pandas_exports_in_any_letter_case_and_keeps_their_index(
    command, tmp_path, prefixes
):
    views, labels = blobs(sizes=(3, 3))
    files = [tmp_path / "left.csv", tmp_path / "right.csv"]
    frames = [pd.DataFrame(view).add_prefix(p) for view, p in zip(views, prefixes, strict=True)]
    frames[0].assign(label=labels).to_csv(files[0])
    frames[1].to_csv(files[1])
    model = tiny(epochs=1).fit(load_views(files), labels)
    model.save(tmp_path / "model.ciml")
    frames[1].rename(columns=str.upper).iloc[:, ::-1].to_csv(files[1])
    code, out, err = command("ciml", "predict", tmp_path / "model.ciml", *files, "--output", "-")
    assert code == 0, err
    table = pd.read_csv(io.StringIO(out))
    assert table["id"].tolist() == list(range(60))
    np.testing.assert_allclose(table.iloc[:, 2:], model.predict_proba(views), atol=1e-6)


def test_the_demo_trains_on_a_long_tail_and_tests_on_other_images():
    data = training.long_tailed_digits(seed=0)
    sizes = data.train_y.bincount().tolist()
    assert sizes == sorted(sizes, reverse=True) and (sizes[0], sizes[-1]) == (120, 4)
    assert data.test_y.bincount().tolist() == [50] * 10
    assert torch.cdist(data.train_x.double(), data.test_x.double()).min() > 0.01


@pytest.mark.parametrize("sizes", [[6, 6, 5], [30, 7, 2, 1]], ids=["even", "skewed"])
@pytest.mark.parametrize("width", [3, 48])
@pytest.mark.parametrize(("ours", "form"), DEFAULT_LOSSES, ids=LOSS_NAMES)
def test_the_timed_plain_forms_equal_the_losses(ours, form, width, sizes):
    generator = torch.Generator().manual_seed(0)
    labels = torch.repeat_interleave(torch.tensor(sizes))
    labels = labels[torch.randperm(len(labels), generator=generator)]
    z = torch.randn(len(labels), width, dtype=torch.float64, generator=generator).requires_grad_()
    got, expected = form(z, labels), ours(z, labels)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(torch.autograd.grad(got, z), torch.autograd.grad(expected, z))
