"""Options of the benchmarks, and the facts about the machine that the report quotes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pytest
import torch

from benchmarks.report import LAST_RUN
from simkernels.cli.info import environment


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("simkernels benchmarks")
    group.addoption("--device", default="cpu", help="where the inputs live (default: cpu)")
    group.addoption("--dtype", default="float32", choices=["float32", "float64"])
    group.addoption("--threads", type=int, default=2, help="torch's CPU threads (default: 2)")
    group.addoption(
        "--seconds", type=float, default=0.12, help="time given to each contender (default: 0.12)"
    )
    group.addoption("--sweep-seed", type=int, default=0, help="which untuned shapes are drawn")
    group.addoption("--sweep-rounds", type=int, default=1, help="how many for each case")
    group.addoption(
        "--compile-only", action="store_true", help="fill the compiler's cache, and time nothing"
    )
    group.addoption("--no-peers", action="store_true", help="time our call alone, for tuning")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.benchmark_json is None and not config.option.compile_only:
        LAST_RUN.parent.mkdir(exist_ok=True)
        config.option.benchmark_json = LAST_RUN
    # pytest-benchmark's own table would show our times without the peers'.
    config.option.benchmark_quiet = True
    for noise in ("`torch.jit.", "`torch._prims_common"):
        config.addinivalue_line("filterwarnings", f"ignore:{noise}")


def pytest_benchmark_update_machine_info(
    config: pytest.Config, machine_info: dict[str, Any]
) -> None:
    options = {name: config.getoption(name) for name in ("device", "dtype", "threads")}
    on_gpu = options["device"] == "cuda"
    hardware = torch.cuda.get_device_name() if on_gpu else machine_info["cpu"].get("brand_raw")
    machine_info["simkernels"] = {**options, "hardware": hardware, "environment": environment()}


@pytest.fixture
def device(pytestconfig: pytest.Config) -> str:
    return str(pytestconfig.getoption("device"))


@pytest.fixture
def dtype(pytestconfig: pytest.Config) -> torch.dtype:
    chosen: torch.dtype = getattr(torch, pytestconfig.getoption("dtype"))
    return chosen


@pytest.fixture(autouse=True)
def threads(pytestconfig: pytest.Config) -> Iterator[int]:
    before = torch.get_num_threads()
    torch.set_num_threads(pytestconfig.getoption("threads"))
    yield torch.get_num_threads()
    torch.set_num_threads(before)
