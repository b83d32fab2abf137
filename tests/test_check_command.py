"""`simkernels check`."""

import re

import pytest
import torch
import typer
from accuracy import assert_close
from typer.testing import CliRunner

from simkernels import backends
from simkernels.cli import check, check_cases
from simkernels.cli.check_cases import CASES

CLASS_SUMS, SUPCON = (next(c for c in CASES if c.name == n) for n in ("class_sums", "SupConLoss"))


@pytest.fixture
def run_check(monkeypatch):
    monkeypatch.setitem(check.TIMED_ROWS, "cpu", 128)
    monkeypatch.setattr(check, "BUDGET", float("inf"))
    app = typer.Typer()
    app.command()(check.run)
    return lambda: CliRunner().invoke(app, env={"COLUMNS": "80"}, catch_exceptions=False)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_what_is_timed_against_a_call_is_the_same_formula(case):
    z, labels = check.draw(case, 130, torch.float64)
    assert_close(case.ours(z, labels), case.plain(z, labels), 1e-10)


def test_every_call_is_compared_and_timed(run_check, backend, any_order):
    if backend.device == "cpu" and backend.name != "cpu":
        pytest.skip("the command takes the default backend of the device at hand")
    result = run_check()
    assert result.exit_code == 0, result.output
    assert f"{backend.name!r} backend" in result.output
    assert all(case.name in result.output for case in CASES)
    assert len(re.findall(r"\de-\d\d .* ok", result.output)) == 3 * len(CASES)
    assert re.search(r"\dx +ok", result.output)


def test_a_wrong_or_broken_kernel_fails_the_command_and_spares_the_other_calls(
    run_check, monkeypatch
):
    def broken(*arguments):
        raise RuntimeError("no such instruction")

    def wrong(*arguments):
        table = right(*arguments)
        return table._replace(values=1.1 * table.values)

    kernels = backends.backend_for(torch.empty(0))
    right = kernels.class_reduce
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(kernels, "class_reduce", wrong)
    monkeypatch.setattr(kernels, "cholesky_logdet", broken)
    monkeypatch.setattr(check_cases, "CASES", [CLASS_SUMS, CASES[-1], SUPCON])
    monkeypatch.setattr(check, "BUDGET", 0.0)
    result = run_check()
    assert result.exit_code == 1
    for words in (
        "class_sums in float16 disagrees",
        "no such instruction",
        "6 of 9",
        "Time ran out",
    ):
        assert words in result.output
