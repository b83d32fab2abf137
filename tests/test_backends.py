"""Choosing a backend and an instruction set.

Backends agree to rounding, so the one that ran is told from the last bits of a large result.
"""

from concurrent.futures import ThreadPoolExecutor

import calls
import pytest
import torch
from accuracy import Expected, upstream_for
from batches import draw
from calls import RBF, each

import simkernels as sk
from simkernels.backends import cpu

CALL = calls.class_sums(RBF)
Z, LABELS = draw(CALL, (60, 31, 9), width=37)


def result() -> torch.Tensor:
    return CALL.run(Z, LABELS)


def result_on(name: str) -> torch.Tensor:
    with sk.use_backend(name):
        return result()


def test_a_cpu_tensor_runs_on_the_extension_by_default():
    assert torch.equal(result(), result_on("cpu"))
    assert not torch.equal(result(), result_on("reference"))


def test_use_backend_nests_and_is_undone_by_an_exception():
    default, reference = result(), result_on("reference")
    with sk.use_backend("reference"):
        with pytest.raises(ZeroDivisionError), sk.use_backend("cpu"):
            assert torch.equal(result(), default)
            raise ZeroDivisionError
        assert torch.equal(result(), reference)
    assert torch.equal(result(), default)


def test_an_unknown_backend_is_refused_with_the_known_names():
    with pytest.raises(ValueError, match="quantum") as caught, sk.use_backend("quantum"):
        pass
    caught.match("reference")


@each([CALL, calls.class_max(RBF), calls.class_logdet(RBF, jitter=0.5), *calls.PAIRWISE])
def test_backward_stays_on_the_backend_of_its_forward(call):
    def gradient(forward: str, backward: str) -> torch.Tensor:
        z = Z.clone().requires_grad_()
        with sk.use_backend(forward):
            value = call.run(z, LABELS)
        with sk.use_backend(backward):
            value.backward(upstream_for(value))
        return z.grad

    assert torch.equal(gradient("cpu", "reference"), gradient("cpu", "cpu"))
    assert torch.equal(gradient("reference", "cpu"), gradient("reference", "reference"))


def test_the_best_instruction_set_is_the_default_and_comes_back_after_an_override():
    best, *_ = names = cpu.instruction_sets()
    with cpu.use_instruction_set(best):
        want = result()
    with cpu.use_instruction_set(names[-1]):
        Expected.of(CALL, Z, LABELS).check_value(result())
    assert torch.equal(result(), want)


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match="mmx"), cpu.use_instruction_set("mmx"):
        pass


@each([calls.total_information(f) for f in calls.RBF_FUNCTIONS])
def test_python_threads_may_call_the_extension_at_once(call, set_threads):
    set_threads(2)
    batches = [draw(call, (90, 40, seed + 1), width=20, seed=seed) for seed in range(3)]
    expected = [Expected.of(call, *batch) for batch in batches]

    def check_repeatedly(index: int) -> None:
        for _ in range(10):
            expected[index].check(call.run, *batches[index])

    with ThreadPoolExecutor(len(batches)) as pool:
        list(pool.map(check_repeatedly, range(len(batches))))
