"""The C++ behaves inside a real process: threads, forks, Ctrl-C, exit, and long runs."""

import functools
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from accuracy import value_and_gradient
from batches import randn
from fresh_process import run_python
from torch.utils.data import DataLoader

import simkernels as sk

LOSSES = [sk.GraphCutLoss(), sk.FacilityLocationLoss(), sk.LogDetLoss(), sk.SupConLoss()]
HANG_SECONDS = 60

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGINT")


def step(index: int, with_gradient: bool = True) -> list[torch.Tensor]:
    """Large enough for several of torch's threads, and of a new size each time."""
    rows = 150 + 17 * index
    z, labels = randn(rows, 40, seed=index).float(), torch.arange(rows) % 7
    loss = LOSSES[index % len(LOSSES)]
    return list(value_and_gradient(loss, z, labels)) if with_gradient else [loss(z, labels)]


def assert_identical(got, want) -> None:
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("threads", [1, 2])
def test_python_threads_get_the_bits_of_a_lone_caller(threads, set_threads):
    set_threads(threads)
    want = [step(index) for index in range(12)]
    with ThreadPoolExecutor(4, initializer=set_threads, initargs=[threads]) as pool:
        got = list(pool.map(step, [*range(12)] * 4, timeout=HANG_SECONDS))
    assert_identical(got, want * 4)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_data_loader_workers_compute_losses_after_a_fork(set_threads):
    """Once a process has compiled, torch refuses its children any gradient. FORK tests those."""
    value = functools.partial(step, with_gradient=False)
    set_threads(1)  # as in a worker
    want = [value(index) for index in range(8)]
    set_threads(2)
    step(8)  # starts the threads, which a fork does not copy
    loader = DataLoader(
        range(8),
        batch_size=None,
        collate_fn=value,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=HANG_SECONDS,
    )
    assert_identical(list(loader), want)


FORK = """
import json, multiprocessing, sys
import torch
import simkernels as sk

def steps():
    # Half precision is widened by torch, so that its threads run as well as ours.
    z = torch.randn(600, 128, generator=torch.Generator().manual_seed(0)).half().requires_grad_()
    losses = [sk.GraphCutLoss(), sk.FacilityLocationLoss(), sk.LogDetLoss(), sk.SupConLoss()]
    values = torch.stack([loss(z, torch.arange(600) % 7) for loss in losses])
    (gradient,) = torch.autograd.grad(values.sum(), z)
    return [torch.get_num_threads(), values.tolist(), gradient[0].tolist()]

torch.set_num_threads(2)
results = [steps()]
for _ in range(2):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        results += [pool.apply_async(steps).get(int(sys.argv[1])), steps()]
print(json.dumps(results))
"""


def test_a_child_that_is_forked_after_threads_have_run_has_threads_of_its_own():
    first, *others = run_python(FORK, str(HANG_SECONDS))
    assert others == 4 * [first]


CHILD = """
import signal, sys, threading, time
import torch
import simkernels as sk
from simkernels.backends import cpu

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
started = threading.Event()

def announced(kernel):
    def call(batch, *arguments):
        if len(batch.rows) > 1000:
            print("started", flush=True)
            started.set()
        return kernel(batch, *arguments)
    return call

cpu.weighted_total, cpu.ragged_logdet = announced(cpu.weighted_total), announced(cpu.ragged_logdet)

def run(name, rows):
    z = torch.randn(rows, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    # A large jitter spares the one block a second try in float64.
    classes, options = (1, {"jitter": 1.0}) if name == "LogDet" else (100, {})
    f = getattr(sk, name)(sk.RBF(1.0), **options)
    value = sk.total_information(f, z, torch.arange(rows) % classes)
    return value, *torch.autograd.grad(value, z)

class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)

for line in sys.stdin:
    name, rows, threads = line.split()
    torch.set_num_threads(int(threads))
    before = run(name, 400)
    try:
        run(name, int(rows))
    except KeyboardInterrupt:
        print("interrupted", flush=True)
    print("same", all(map(torch.equal, run(name, 400), before)), flush=True)

started.clear()
threading.Thread(target=run, args=("GraphCut", 2**20), daemon=True).start()
started.wait()
time.sleep(0.3)
sys.modules["slow_exit"] = SlowExit()  # so that the thread asks for the GIL while Python exits
"""


@pytest.mark.large
def test_ctrl_c_and_exit_end_a_long_call_cleanly():
    """One child serves every case, since starting it takes longer than all of them."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-P", "-c", CHILD], **pipes) as child:
        guard = threading.Timer(2 * HANG_SECONDS, child.kill)
        guard.start()
        try:
            for name, rows in [("GraphCut", 2**20), ("FacilityLocation", 2**20), ("LogDet", 2**14)]:
                for threads in (1, 2):
                    print(name, rows, threads, file=child.stdin, flush=True)
                    assert child.stdout.readline() == "started\n"
                    time.sleep(0.3)
                    before = cpu_seconds(child)
                    child.send_signal(signal.SIGINT)
                    assert child.stdout.readline() == "interrupted\n"
                    # Python would raise even if the kernel ran to its end, after far more work.
                    assert cpu_seconds(child) - before < 10
                    assert child.stdout.readline() == "same True\n"
            child.stdin.close()
            assert child.wait() == 0
        finally:
            guard.cancel()
            child.kill()


def cpu_seconds(child: subprocess.Popen) -> float:
    return sum(psutil.Process(child.pid).cpu_times()[:2])


# What a worker holds after other tests moves by megabytes, whatever these steps do.
TRAIN = """
import gc, json, sys
import psutil, torch
from batches import randn
from test_process import LOSSES

torch.set_num_threads(1)
batches = [(randn(n, 16).float().requires_grad_(), torch.arange(n) % 5) for n in range(20, 45)]

def train(steps):
    for index in range(steps):
        z, labels = batches[index % len(batches)]
        LOSSES[index % len(LOSSES)](z, labels).backward()
    objects = len(gc.get_objects())  # first, since its list leaves megabytes resident
    return psutil.Process().memory_info().rss, objects

if sys.argv[1] == "False":
    gc.disable()
print(json.dumps([train(500), train(10_000)]))
"""


@pytest.mark.large
@pytest.mark.parametrize("collects_cycles", [True, False])
def test_memory_stays_flat_over_ten_thousand_steps(collects_cycles):
    (resident, objects), (resident_after, objects_after) = run_python(TRAIN, str(collects_cycles))
    # One copy of the rows left by each step of a single loss would be 5 MB, and 2,500 objects.
    assert resident_after - resident < 2**21
    assert objects_after - objects < 1000
