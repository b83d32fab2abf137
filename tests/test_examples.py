"""Each script under examples/ runs as it is, and learns."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import LOOPBACK, PATIENCE
from tiny_model import save_tiny_model

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a script in this process, which has already paid for the imports."""
    monkeypatch.chdir(tmp_path)

    def run(name: str, *arguments: str) -> str:
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def before_and_after(figure: str, output: str) -> list[float]:
    return [float(number) for number in re.findall(rf"{figure} (?:before|after): (\S+)", output)]


def assert_learns_the_digits(output: str) -> None:
    before, after = before_and_after("accuracy", output)
    assert before < 0.92 < 0.95 < after


@pytest.mark.parametrize("name", ["mixed_precision.py", "metric_learning.py", "memory_bank.py"])
def test_a_single_process_example_learns_the_digits(run, name):
    assert_learns_the_digits(run(name))


def test_the_two_towers_learn_to_match_halves_of_digits(run):
    before, after = before_and_after("recall", run("two_towers.py"))
    assert before < 0.1 < 0.8 < after


def test_the_torchrun_example_learns_the_digits():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [*launcher, *options, str(EXAMPLES / "torchrun_ddp.py")]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | LOOPBACK
    ) as torchrun:
        try:
            output = torchrun.communicate(timeout=PATIENCE)[0]
        finally:
            torchrun.terminate()  # unlike a kill, this lets it stop its ranks
    assert torchrun.returncode == 0
    assert_learns_the_digits(output)


def test_the_sentence_example_lowers_its_test_loss(run, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    output = run("finetune_sentences.py", "--model", save_tiny_model(tmp_path))
    before, after = before_and_after("test loss", output)
    assert after < before
