"""MemoryBank, against the formula on a plain list of the rows that came before."""

import copy
import io

import literal
import pytest
import torch
from accuracy import assert_close, assert_sets_match
from batches import generator, randn
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import simkernels as sk

FOUR = [sk.SupConLoss(), sk.GraphCutLoss(), sk.FacilityLocationLoss(), sk.LogDetLoss()]
BY_ROW = sk.SupConLoss(reduction="none")
SIZE = 13


def batch(step: int, rows: int = 6, dtype=torch.float32, device="cpu"):
    labels = torch.randint(step % 3, 5, (rows,), generator=generator(step))
    return randn(rows, 4, seed=step).to(device, dtype).requires_grad_(), labels.to(device)


def follow(bank, batches, run=None) -> None:
    past, loss = [], bank.loss
    for z, labels in batches:
        ids = labels.cpu()

        def formula(z, temperature=None, ids=ids):
            columns, classes = zip(*zip(z, ids, strict=True), *past[-bank.size :], strict=True)
            sides = z, ids, torch.stack(columns), torch.stack(classes)
            temperature = temperature or getattr(loss, loss.learnable or "lam")
            return literal.loss_against(loss, *sides, temperature, is_within=True)

        def ours(z, *_, labels=labels):
            return (bank if run is None else run)(z, labels)

        assert_sets_match(ours, formula, z, *bank.parameters(), size=10)
        past.extend(zip(z.detach().cpu().double(), ids, strict=True))


def stored(bank) -> list[int]:
    return sorted(label for label in bank.labels.tolist() if label != -100)


@pytest.mark.parametrize("loss", [*FOUR, BY_ROW, sk.GraphCutLoss(0.004)], ids=repr)
def test_a_batch_meets_itself_and_the_last_rows(backend, loss):
    sizes = enumerate([6, 5, 7, 20, 3])
    follow(sk.MemoryBank(loss, SIZE), [batch(*size, device=backend.device) for size in sizes])


def test_it_works_where_the_device_chooses_the_backend(default_choice):
    follow(sk.MemoryBank(FOUR[0], SIZE), [batch(n, device=default_choice.device) for n in range(3)])


@pytest.mark.parametrize("make", [sk.SupConLoss, sk.GraphCutLoss, sk.FacilityLocationLoss])
def test_a_temperature_is_learned_through_it(make):
    follow(sk.MemoryBank(make(nn.Parameter(torch.tensor(0.4))), SIZE), map(batch, range(3)))


def test_rows_of_any_dtype_are_kept_unrounded():
    dtypes = [torch.bfloat16, torch.float32, torch.float16, torch.float64, torch.float32]
    follow(sk.MemoryBank(FOUR[0], SIZE), [batch(n, dtype=dtype) for n, dtype in enumerate(dtypes)])


@pytest.mark.parametrize("loss", [FOUR[1], BY_ROW], ids=repr)
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_it_compiles_into_one_graph_when_empty_and_one_more(loss, compiler):
    torch.compiler.reset()
    bank, counter = sk.MemoryBank(loss, SIZE), CompileCounterWithBackend(compiler)
    follow(bank, map(batch, range(5)), torch.compile(bank, backend=counter, fullgraph=True))
    assert counter.frame_count == 2


def test_dropped_rows_and_batches_that_are_not_finite_are_not_stored():
    bank, z = sk.MemoryBank(FOUR[0], 4), randn(3, 2)
    z[1] = torch.nan
    assert bank(z, [1, -100, 2]).isfinite()
    assert bank(z, [3, 3, 3]).isnan()
    assert bank(z[:0], []) == 0
    assert stored(bank) == [1, 2] and bank.rows.isfinite().all()
    bank(randn(4, 2), [4, -100, 5, 6])
    assert stored(bank) == [2, 4, 5, 6]


def test_evaluation_reads_the_bank_and_leaves_it_as_it_is():
    bank = sk.MemoryBank(FOUR[0], SIZE)
    assert torch.equal(bank.eval()(*batch(0)), FOUR[0](*batch(0)))
    bank.train()(*batch(0))
    assert torch.equal(bank.eval()(*batch(1)), bank.train()(*batch(1)))
    assert len(stored(bank)) == 12


def test_a_bank_that_was_first_filled_in_inference_mode_still_trains():
    bank = sk.MemoryBank(FOUR[0], SIZE)
    with torch.inference_mode():
        bank(*batch(0))
    bank(*batch(1)).backward()
    assert len(stored(bank)) == 12


def test_a_name_means_one_class_in_all_calls():
    by_name, by_number = sk.MemoryBank(FOUR[0]), sk.MemoryBank(FOUR[0])
    for z, labels in map(batch, range(3)):
        assert_close(by_name(z, [f"class {c}" for c in labels]), by_number(z, labels), 1e-5)


def test_without_labels_earlier_samples_are_other_classes():
    unlabelled, labelled = sk.MemoryBank(FOUR[0], SIZE), sk.MemoryBank(FOUR[0], SIZE)
    for step in range(3):
        z = randn(4, 2, 5, seed=step)
        assert_close(unlabelled(z), labelled(z, 4 * step + torch.arange(4)), 1e-10)


@pytest.mark.parametrize("steps", [0, 3])
def test_a_checkpoint_goes_on_where_it_stopped(steps):
    bank, fresh, file = sk.MemoryBank(FOUR[1], SIZE), sk.MemoryBank(FOUR[1], SIZE), io.BytesIO()
    for step in range(steps):
        bank(*batch(step))
    torch.save(nn.ModuleList([bank]).state_dict(), file)
    nn.ModuleList([fresh]).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    twin = copy.deepcopy(bank)
    for step in range(3, 6):
        assert fresh(*batch(step)) == twin(*batch(step)) == bank(*batch(step))


def test_a_refused_checkpoint_leaves_it_as_it_was():
    bank = sk.MemoryBank(FOUR[0], SIZE)
    bank(*batch(0))
    twin = copy.deepcopy(bank)
    with pytest.raises(RuntimeError, match="size mismatch"):
        bank.load_state_dict(sk.MemoryBank(FOUR[0], SIZE + 1).state_dict())
    assert bank(*batch(1)) == twin(*batch(1))


def test_a_new_size_empties_it():
    bank = sk.MemoryBank(FOUR[0], SIZE)
    bank(*batch(0))
    bank.size = 5
    assert repr(bank).endswith("size=5)") and not stored(bank)
    follow(bank, map(batch, range(2)))


def test_misuse_is_refused_with_its_cause():
    class Doubled(sk.SupConLoss):
        def forward(self, z, labels):
            return 2 * super().forward(z, labels)

    bank, (z, labels) = sk.MemoryBank(FOUR[0], SIZE), batch(0)
    bank(z, labels)
    causes = {
        "holds rows of width 4": lambda: bank(z[:, :3], labels),
        "labels has 2 entries": lambda: bank(z, labels[:2]),
        "labels is None": lambda: bank(z),
        "cannot use reference embeddings": lambda: bank(z, labels, None, z, labels),
        "size must be positive": lambda: sk.MemoryBank(FOUR[0], 0),
        "size must be an integer": lambda: sk.MemoryBank(FOUR[0], 1e4),
        r"DistributedLoss\(MemoryBank": lambda: sk.MemoryBank(sk.DistributedLoss(FOUR[0])),
        "forward of its own": lambda: sk.MemoryBank(Doubled()),
    }
    for cause, misuse in causes.items():
        with pytest.raises((ValueError, TypeError), match=cause):
            misuse()
    assert len(stored(bank)) == 6
    with pytest.raises(RuntimeError, match="Checkpoint the encoder alone"):
        checkpoint(bank, z, labels, use_reentrant=False).backward()
