"""The adapter under the real trainer of sentence-transformers."""

import literal
import pytest
import torch
from accuracy import assert_close
from tiny_model import save_tiny_model

import simkernels as sk
from simkernels.integrations import SentenceTransformerLoss

TEXTS = ["aab", "aba ab", "baa", "xyz", "zyx x", "yzx", "mno", "on m"]
OTHER_TEXTS = ["ab", "bab", "a", "zz", "xy", "y zx", "nom", "mo"]
LABELS = [0, 0, 0, 4, 4, 4, 7, 7]


@pytest.fixture
def model(tmp_path):
    # Imported late, since it takes seconds that a run of other tests should not pay.
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(save_tiny_model(tmp_path), device="cpu", local_files_only=True)


@pytest.fixture
def make_trainer(model, tmp_path):
    from datasets import Dataset
    from sentence_transformers import (
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
    )

    def make(loss, columns, **options):
        arguments = SentenceTransformerTrainingArguments(
            str(tmp_path / "run"),
            per_device_train_batch_size=len(TEXTS),
            save_strategy="no",
            report_to="none",
            use_cpu=True,
            disable_tqdm=True,
            **{"max_steps": 1, **options},
        )
        data = Dataset.from_dict(columns)
        adapter = SentenceTransformerLoss(model, loss)
        return SentenceTransformerTrainer(model, arguments, data, data, loss=adapter)

    return make


def formula(model, texts, labels):
    rows = model.encode(texts, convert_to_tensor=True).double()
    return literal.supcon_loss(rows, torch.tensor(labels))


CASES = {
    "labels": ({"text": TEXTS, "label": LABELS}, TEXTS, LABELS),
    "views": ({"a": TEXTS, "b": OTHER_TEXTS}, TEXTS + OTHER_TEXTS, [*range(8)] * 2),
    "both": ({"a": TEXTS, "b": OTHER_TEXTS, "label": LABELS}, TEXTS + OTHER_TEXTS, LABELS * 2),
}


@pytest.mark.parametrize("case", CASES)
def test_the_trainer_gets_the_loss_of_the_text_columns_as_views(model, make_trainer, case):
    columns, texts, labels = CASES[case]
    want = formula(model, texts, labels)
    trainer = make_trainer(sk.SupConLoss(), columns)
    assert_close(torch.tensor(trainer.evaluate()["eval_loss"]), want, 1e-5)
    assert_close(torch.tensor(trainer.train().training_loss), want, 1e-5)


@pytest.mark.parametrize("bf16", [False, True])
def test_training_separates_the_classes(model, make_trainer, bf16):
    before = formula(model, TEXTS, LABELS)
    loss = sk.DistributedLoss(sk.GraphCutLoss())
    make_trainer(loss, CASES["labels"][0], max_steps=15, learning_rate=0.01, bf16=bf16).train()
    assert formula(model, TEXTS, LABELS) < 0.75 * before


def test_it_runs_the_model_that_the_trainer_put_on_it(model, make_trainer):
    class Wrapper(torch.nn.Module):
        """Stands where DDP or torch.compile would."""

        def __init__(self):
            super().__init__()
            self.module, self.calls = model, 0

        def forward(self, features):
            self.calls += 1
            return self.module(features)

    trainer = make_trainer(sk.SupConLoss(), CASES["views"][0])
    trainer.model_wrapped = wrapper = Wrapper()
    trainer.compute_loss(wrapper, next(iter(trainer.get_train_dataloader())))
    assert trainer.loss.model is wrapper
    assert wrapper.calls == 2


def test_the_model_card_gives_the_settings(model, make_trainer, tmp_path):
    make_trainer(sk.SupConLoss(0.25), CASES["labels"][0]).train()
    model.save(str(tmp_path / "saved"))
    assert "SupConLoss(temperature=0.25," in (tmp_path / "saved" / "README.md").read_text()


def test_one_text_column_without_labels_is_refused(make_trainer):
    with pytest.raises(ValueError, match='"label" column or at least two text columns'):
        make_trainer(sk.SupConLoss(), {"text": TEXTS}).train()


def test_similarity_scores_are_refused_as_labels(make_trainer):
    with pytest.raises(ValueError, match="labels must be integers"):
        make_trainer(sk.SupConLoss(), {"a": TEXTS, "b": OTHER_TEXTS, "score": [0.5] * 8}).train()


def test_arguments_that_are_missing_or_swapped_are_refused(model):
    with pytest.raises(TypeError, match="loss must be a module"):
        SentenceTransformerLoss(model, sk.GraphCutLoss)
    with pytest.raises(TypeError, match="model comes first"):
        SentenceTransformerLoss(sk.GraphCutLoss(), model)
