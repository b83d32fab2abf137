"""The adapter under the real trainer of sentence-transformers."""

import copy
import pickle
import sys
import weakref
from pathlib import Path

import literal
import pytest
import torch
from accuracy import assert_close
from ranks import World
from tiny_model import save_tiny_model
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import simkernels as sk
from simkernels.integrations import SentenceTransformerLoss

TEXTS = ["aab", "aba ab", "baa", "xyz", "zyx x", "yzx", "mno", "on m"]
OTHER_TEXTS = ["ab", "bab", "a", "zz", "xy", "y zx", "nom", "mo"]
NEGATIVES = ["aac", "aba ad", "bae", "xyf", "zyx g", "yzh", "mni", "on j"]  # each near its anchor
LABELS = [0, 0, 0, 4, 4, 4, 7, 7]
TRIPLETS = {"anchor": TEXTS, "positive": OTHER_TEXTS, "negative": NEGATIVES}
TRIPLET_CLASSES = [*range(8), *range(16)]


def load(folder: str):
    # Imported late, since it takes seconds that a run of other tests should not pay.
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(folder, device="cpu", local_files_only=True)


@pytest.fixture
def model(tmp_path):
    return load(save_tiny_model(tmp_path))


@pytest.fixture
def make_trainer(model, tmp_path):
    from datasets import Dataset
    from sentence_transformers import (
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
    )

    def make(loss, columns, mini_batch_size=None, views=False, **options):
        arguments = SentenceTransformerTrainingArguments(
            str(tmp_path / "run"),
            per_device_train_batch_size=len(TEXTS),
            save_strategy="no",
            report_to="none",
            use_cpu=True,
            disable_tqdm=True,
            **{"max_steps": 1, **options},
        )
        data = Dataset.from_dict(columns) if isinstance(columns, dict) else columns
        adapter = SentenceTransformerLoss(model, loss, mini_batch_size, views)
        return SentenceTransformerTrainer(model, arguments, data, data, loss=adapter)

    return make


def encoded(model, texts):
    return model.encode(texts, convert_to_tensor=True).double()


def formula(model, texts, labels):
    return literal.supcon_loss(encoded(model, texts), torch.tensor(labels))


def tokens(model, columns=TRIPLETS, rows=slice(None)):
    return [dict(model.preprocess(texts[rows])) for texts in columns.values()]


def gradient(module, value):
    """Of all the module's parameters, under a loss scale."""
    module.zero_grad()
    (3 * value).backward()
    return torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None])


PAIRS = {"a": TEXTS, "b": OTHER_TEXTS}
CASES = {  # the columns, `views`, and the class of each text
    "labels": ({"text": TEXTS, "label": LABELS}, False, LABELS),
    "pairs": (PAIRS, False, [*range(8)] * 2),
    "negatives": (TRIPLETS, False, TRIPLET_CLASSES),
    "more negatives": (TRIPLETS | {"more": list("pqrstuvw")}, False, [*range(8), *range(24)]),
    "views": (TRIPLETS, True, [*range(8)] * 3),
    "labelled views": (PAIRS | {"label": LABELS}, True, LABELS * 2),
}


@pytest.mark.parametrize("mini_batch_size", [None, 3])
@pytest.mark.parametrize("case", CASES)
def test_the_trainer_gets_the_loss_of_the_columns(model, make_trainer, case, mini_batch_size):
    columns, views, labels = CASES[case]
    texts = [text for name in columns if name != "label" for text in columns[name]]
    want = formula(model, texts, labels)
    trainer = make_trainer(sk.SupConLoss(), columns, mini_batch_size, views)
    assert_close(torch.tensor(trainer.evaluate()["eval_loss"]), want, 1e-5)
    assert_close(torch.tensor(trainer.train().training_loss), want, 1e-5)


@pytest.mark.parametrize(
    "kind", [sk.InfoNCELoss, sk.SupConLoss, sk.GraphCutLoss, sk.FacilityLocationLoss, sk.LogDetLoss]
)
def test_negatives_are_pushed_away(model, make_trainer, kind):
    def cosine(texts):
        return torch.cosine_similarity(encoded(model, TEXTS), encoded(model, texts)).mean()

    before = cosine(NEGATIVES)
    assert cosine(OTHER_TEXTS) < before
    make_trainer(kind(), TRIPLETS, max_steps=30, learning_rate=0.01).train()
    assert cosine(NEGATIVES) < min(before, cosine(OTHER_TEXTS)) - 0.1


@pytest.mark.parametrize("mini_batch_size", [None, 3])
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("case", ["pairs", "more negatives"])
def test_infonce_is_the_librarys_ranking_loss(model, case, is_nested, mini_batch_size):
    from sentence_transformers.sentence_transformer import losses

    results = []
    for loss in (
        SentenceTransformerLoss(model.double(), sk.InfoNCELoss(), mini_batch_size),
        losses.MultipleNegativesRankingLoss(model),
    ):
        whole = losses.MatryoshkaLoss(model, loss, [16, 4], [1, 0.5]) if is_nested else loss
        value = whole(tokens(model, CASES[case][0]), None)
        results.append((value, gradient(model, value)))
    for got, want in zip(*results, strict=True):
        assert_close(got, want, 1e-5)


@pytest.mark.parametrize("is_nested", [False, True])
def test_mini_batches_give_a_learned_temperature_its_gradient(model, is_nested):
    from sentence_transformers.sentence_transformer.losses import MatryoshkaLoss

    temperature = nn.Parameter(torch.tensor(0.2))
    inner = sk.InfoNCELoss(temperature)
    loss, dims = SentenceTransformerLoss(model, inner, 3), {16: 1.0}
    if is_nested:
        dims[4] = 0.5
        loss = MatryoshkaLoss(model, loss, list(dims), list(dims.values()))
    columns = [encoded(model, texts) for texts in TRIPLETS.values()]
    want = sum(
        weight * literal.infonce_terms(*(z[:, :d] for z in columns), temperature=temperature).mean()
        for d, weight in dims.items()
    )
    assert_close(gradient(inner, loss(tokens(model), None)), gradient(inner, want), 1e-4)


def in_threes_with_a_graph(model):
    """The plain loss, with dropout drawn as for mini-batches of three."""
    columns = [
        torch.cat(
            [
                model(dict(model.preprocess(texts[at : at + 3])))["sentence_embedding"]
                for at in range(0, len(texts), 3)
            ]
        )
        for texts in TRIPLETS.values()
    ]
    return literal.infonce_terms(*(z.double() for z in columns), temperature=0.05).mean()


@pytest.mark.parametrize("autocast", ["off", "forward", "both passes"])
def test_mini_batches_give_the_whole_gradient_with_dropout(tmp_path, autocast):
    model = load(save_tiny_model(tmp_path, dropout=0.3)).train()
    adapter = SentenceTransformerLoss(model, sk.InfoNCELoss(), mini_batch_size=3)

    def step(run, **options):
        torch.manual_seed(1)
        with torch.autocast("cpu", enabled=autocast == "both passes", **options):
            with torch.autocast("cpu", enabled=autocast != "off", **options):
                value = run()
            return value, gradient(model, value), torch.rand(4)

    got = step(lambda: adapter(tokens(model), None))
    # With the cache, the mini-batches' gradients would be summed in bfloat16.
    want = step(lambda: in_threes_with_a_graph(model), cache_enabled=False)
    for ours, plain in zip(got, want, strict=True):
        assert_close(ours, plain, 1e-4)


def test_mini_batches_hold_the_activations_of_one_at_a_time(model):
    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()

    def peak(rows, mini_batch_size):
        alive, sizes = weakref.WeakSet(), []

        def pack(tensor):
            alive.add(saved := Saved(tensor))
            # Only activations have a dimension for tokens.
            sizes.append(sum(s.tensor.nbytes for s in alive if s.tensor.dim() > 2))
            return saved

        adapter = SentenceTransformerLoss(model, sk.InfoNCELoss(), mini_batch_size)
        columns = tokens(model, {"a": ["abc de"] * rows, "b": ["fg hij"] * rows})
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.tensor):
            adapter(columns, None).backward()
        return max(sizes)

    assert 0 < peak(32, 4) <= peak(4, None) < peak(32, None) / 7


@pytest.mark.parametrize("mini_batch_size", [None, 3])
def test_a_bank_keeps_each_batchs_classes_apart_and_stores_no_evaluation(
    model, make_trainer, mini_batch_size
):
    rows = encoded(model, TEXTS + OTHER_TEXTS + NEGATIVES)
    labels = torch.tensor(TRIPLET_CLASSES)
    bank = sk.MemoryBank(sk.SupConLoss(), 100)
    trainer = make_trainer(bank, TRIPLETS, mini_batch_size, learning_rate=0.0)
    trainer.train()
    columns = torch.cat([rows, rows]), torch.cat([labels, labels + 16])
    want = literal.loss_against(bank.loss, rows, labels, *columns, 0.1, is_within=True)
    assert_close(torch.tensor(trainer.evaluate()["eval_loss"]), want, 1e-5)
    assert bank.seen == 24
    assert bank.training


def rank_gradients(folder, loss, mini_batch_size, rows):
    """Of two steps, since DDP finds out in the second that the first was left unfinished."""
    model = load(folder).double()
    loss = copy.deepcopy(loss)  # a bank's buffers arrive in memory that the ranks share
    # As the trainer wraps it: BERT's pooler is not used.
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    adapter = SentenceTransformerLoss(wrapped, sk.DistributedLoss(loss), mini_batch_size)
    return [gradient(model, adapter(tokens(model, rows=rows), None)) for _ in range(2)]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    world = World(2, tmp_path_factory.mktemp("world") / "store")
    yield world
    world.close()


@pytest.mark.parametrize("mini_batch_size", [None, 2])
@pytest.mark.parametrize(
    "loss", [sk.InfoNCELoss(), sk.GraphCutLoss(), sk.MemoryBank(sk.SupConLoss(), 100)], ids=repr
)
def test_uneven_ranks_under_ddp_get_the_gradient_of_one_process(
    world, model, tmp_path, loss, mini_batch_size
):
    shares = [(str(tmp_path), loss, mini_batch_size, rows) for rows in (slice(5), slice(5, 8))]
    by_rank = world.run(rank_gradients, shares)
    alone = SentenceTransformerLoss(model.double(), copy.deepcopy(loss))
    for step in range(2):
        want = gradient(model, alone(tokens(model), None))
        for gradients in by_rank:
            assert_close(gradients[step], want, 1e-10)


@pytest.mark.parametrize("mini_batch_size", [None, 3])
@pytest.mark.parametrize("bf16", [False, True])
def test_training_separates_the_classes(model, make_trainer, bf16, mini_batch_size):
    before = formula(model, TEXTS, LABELS)
    loss = sk.DistributedLoss(sk.GraphCutLoss())
    options = {"max_steps": 15, "learning_rate": 0.01, "bf16": bf16}
    make_trainer(loss, CASES["labels"][0], mini_batch_size, **options).train()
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

    trainer = make_trainer(sk.SupConLoss(), PAIRS)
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
        make_trainer(sk.SupConLoss(), PAIRS | {"score": [0.5] * 8}, views=True).train()


@pytest.mark.parametrize("kind", [sk.InfoNCELoss, sk.SupConLoss])
def test_pairs_with_a_flag_are_refused_with_advice_that_works(model, make_trainer, kind):
    trainer = make_trainer(kind(), PAIRS | {"label": [1, 0] * 4})
    with pytest.raises(ValueError, match=r"2 text columns and a label.*views=True") as refusal:
        trainer.train()
    advice = str(refusal.value).partition("train on ")[2].partition(". For")[0]
    matches = eval(advice, {"data": trainer.train_dataset})
    want = formula(model, TEXTS[::2] + OTHER_TEXTS[::2], [*range(4)] * 2)
    got = make_trainer(sk.SupConLoss(), matches).train().training_loss
    assert_close(torch.tensor(got), want, 1e-5)


@pytest.mark.parametrize("case", ["labels", "views", "labelled views"])
def test_infonce_refuses_classes_and_views(make_trainer, case):
    columns, views, _ = CASES[case]
    with pytest.raises(ValueError, match=r"InfoNCELoss takes an anchor.*sk\.SupConLoss"):
        make_trainer(sk.DistributedLoss(sk.InfoNCELoss()), columns, views=views).train()


def test_a_term_for_each_row_is_refused(model):
    with pytest.raises(ValueError, match='reduction="mean"'):
        SentenceTransformerLoss(model, sk.InfoNCELoss(reduction="none"))(tokens(model), None)


def test_mini_batches_of_a_static_embedding_are_refused(model):
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    static = type(model)(modules=[StaticEmbedding(model.tokenizer, embedding_dim=8)], device="cpu")
    with pytest.raises(ValueError, match="StaticEmbedding"):
        SentenceTransformerLoss(static, sk.InfoNCELoss(), 3)(tokens(static), None)
    assert SentenceTransformerLoss(static, sk.InfoNCELoss())(tokens(static), None) > 0


def test_mini_batches_name_the_version_that_they_need(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers.base.losses.gradcache", None)
    monkeypatch.delitem(sys.modules, "simkernels.integrations.two_passes", raising=False)
    with pytest.raises(ImportError, match=r"sentence-transformers>=6\.3"):
        SentenceTransformerLoss(model, sk.InfoNCELoss(), 3)(tokens(model), None)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("mini_batch_size", 0, "must be positive"),
        ("mini_batch_size", True, "must be an integer"),
        ("mini_batch_size", None, "cannot change to or from None"),
        ("views", 2, "must be True or False"),
    ],
)
def test_a_bad_setting_is_refused(name, value, error):
    adapter = SentenceTransformerLoss(nn.Identity(), sk.SupConLoss(), 8)
    with pytest.raises((TypeError, ValueError), match=f"{name} {error}"):
        setattr(adapter, name, value)


def test_an_adapter_that_the_first_release_pickled_still_takes_views(model):
    stored = Path(__file__).parent / "saved_models" / "adapter_0.1.0.pickle"
    adapter = pickle.loads(stored.read_bytes())
    adapter.model = model
    rows = encoded(model, TEXTS + OTHER_TEXTS + NEGATIVES)
    want = literal.supcon_loss(rows, torch.arange(8).repeat(3), 0.25)
    assert_close(adapter(tokens(model), None), want, 1e-5)
    assert not copy.deepcopy(SentenceTransformerLoss(nn.Identity(), sk.SupConLoss())).views


def test_arguments_that_are_missing_or_swapped_are_refused(model):
    with pytest.raises(TypeError, match="loss must be a module"):
        SentenceTransformerLoss(model, sk.GraphCutLoss)
    with pytest.raises(TypeError, match="model comes first"):
        SentenceTransformerLoss(sk.GraphCutLoss(), model)


def test_a_bank_refuses_the_several_widths_of_matryoshka(model):
    from sentence_transformers.sentence_transformer.losses import MatryoshkaLoss

    adapter = SentenceTransformerLoss(model, sk.MemoryBank(sk.SupConLoss(), 100))
    with pytest.raises(ValueError, match="the bank holds rows of width 16"):
        MatryoshkaLoss(model, adapter, [16, 4])(tokens(model), None)
