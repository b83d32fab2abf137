"""What a call costs a process: the modules that it loads and the memory that it holds."""

import sys

import pytest
import torch
from batches import randn
from calls import LEAN_SCALARS, each
from fresh_process import run_python
from torch.utils._python_dispatch import TorchDispatchMode

from simkernels.backends import panels

LIST_IMPORTS = """
import json, sys
import numpy, torch

before = set(sys.modules)
import simkernels

print(json.dumps(sorted({name.partition(".")[0] for name in set(sys.modules) - before})))
"""

# The peak only rises, so each call is charged with the calls before it as well.
MEASURE_PEAKS = """
import json, re, sys
from pathlib import Path

import torch

import simkernels as sk
from calls import LEAN_SCALARS

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

def run(call, n, classes):
    call.run(torch.randn(n, 4, requires_grad=True), torch.arange(n) % classes).backward()

torch.manual_seed(0)
torch.set_num_threads(1)
n = int(sys.argv[1])
with sk.use_backend("cpu"):
    for call in LEAN_SCALARS:
        run(call, 64, 8)
    start, growth = peak(), {}
    for call in LEAN_SCALARS:
        for classes in (100, n // 2):
            run(call, n, classes)
            growth[f"{call}, {classes} classes"] = peak() - start
    x, y = (torch.randn(n, 4, requires_grad=True) for _ in range(2))
    for loss in (sk.GraphCutLoss(), sk.FacilityLocationLoss(), sk.SupConLoss()):
        loss(x, torch.arange(n) // 2, ref_emb=y, ref_labels=torch.arange(n) // 2).backward()
        growth[f"{loss} with ref_emb"] = peak() - start
    for loss in (sk.InfoNCELoss(), sk.InfoNCELoss(symmetric=True)):
        loss(x, y).backward()
        growth[str(loss)] = peak() - start
print(json.dumps(growth))
"""


def test_importing_the_package_loads_only_torch_and_numpy():
    loaded = set(run_python(LIST_IMPORTS)) - sys.stdlib_module_names
    assert loaded <= {"simkernels", "torch", "numpy"}


class LargestTensor(TorchDispatchMode):
    """Records the most entries that any torch op returns."""

    entries = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for part in result if isinstance(result, tuple | list) else [result]:
            if isinstance(part, torch.Tensor):
                held = part.untyped_storage().nbytes() // part.element_size()
                self.entries = max(self.entries, held)
        return result


@pytest.mark.large
@each(LEAN_SCALARS)
def test_a_scalar_makes_no_tensor_of_rows_by_rows_or_by_classes(backend, call, monkeypatch):
    monkeypatch.setattr(panels, "GPU_ENTRIES", panels.CPU_ENTRIES)
    n = 1536
    z = randn(n, 4).float().to(backend.device).requires_grad_()
    with LargestTensor() as largest:
        call.run(z, torch.arange(n) // 2).backward()
    assert z.numel() <= largest.entries < n * (n // 2)


@pytest.mark.large
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_the_extension_holds_no_such_matrix_of_its_own():
    n = 8192
    bytes_of_rows_by_classes = 4 * n * (n // 2)
    for call, growth in run_python(MEASURE_PEAKS, str(n)).items():
        assert growth < bytes_of_rows_by_classes / 2, call
