"""InfoNCELoss through the adapter against MultipleNegativesRankingLoss, on Debian's packages.

apt-cache dumpavail > packages.txt
python -m benchmarks.sentences packages.txt
"""

import argparse
import multiprocessing
import random
import resource
import tempfile
import time
from pathlib import Path

import torch
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import simkernels as sk
from simkernels.integrations import SentenceTransformerLoss

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, BATCH, HELD_OUT = 60, 32, 1000


def read_pairs(path: Path) -> Dataset:
    """Names and descriptions, shuffled. One to a source package, whose binaries are much alike."""
    by_source = {}
    for entry in path.read_text(encoding="utf-8").strip().split("\n\n"):
        fields = dict(line.split(": ", 1) for line in entry.splitlines() if ": " in line)
        source = fields.get("Source", fields["Package"]).split()[0]
        by_source[source] = {"name": fields["Package"], "description": fields["Description"]}
    pairs = [by_source[source] for source in sorted(by_source)]
    random.Random(0).shuffle(pairs)
    return Dataset.from_list(pairs)


def scores(model: SentenceTransformer, test: Dataset) -> str:
    names, texts = (model.encode(list(test[c]), convert_to_tensor=True) for c in test.column_names)
    cosines = model.similarity(names, texts)
    ranks = (cosines >= cosines.diagonal()[:, None]).sum(1).double()
    return f"recall@1 {(ranks == 1).double().mean():.1%}, MRR {ranks.reciprocal().mean():.4f}"


def train(model: SentenceTransformer, loss: torch.nn.Module, data: Dataset) -> float:
    with tempfile.TemporaryDirectory() as folder:
        arguments = SentenceTransformerTrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            learning_rate=5e-5,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
            disable_tqdm=True,
        )
        return SentenceTransformerTrainer(model, arguments, data, loss=loss).train().training_loss


def one_step(model: SentenceTransformer, data: Dataset, mini_batch_size: int | None) -> None:
    """Run it in a process of its own, since a peak never falls."""
    columns = [dict(model.preprocess(list(data[name]))) for name in data.column_names]
    loss = SentenceTransformerLoss(model, sk.InfoNCELoss(), mini_batch_size).train()
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    loss(columns, None).backward()
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    seconds = time.process_time() - start
    print(f"{len(data)} pairs, {mini_batch_size=}: {megabytes:.0f} MiB, {seconds:.1f} CPU s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("packages", type=Path)
    pairs = read_pairs(parser.parse_args().packages)
    test, data = pairs.take(HELD_OUT), pairs.skip(HELD_OUT)
    torch.set_num_threads(1)
    model = SentenceTransformer(MODEL, device="cpu")
    for size, mini_batch_size in [(32, None), (512, None), (512, 32)]:
        arguments = model, data.take(size), mini_batch_size
        process = multiprocessing.get_context("fork").Process(target=one_step, args=arguments)
        process.start()
        process.join()
    print(f"untrained: {scores(model, test)}")
    for name, make_loss in {
        "MultipleNegativesRankingLoss": MultipleNegativesRankingLoss,
        "InfoNCELoss": lambda model: SentenceTransformerLoss(model, sk.InfoNCELoss()),
    }.items():
        model = SentenceTransformer(MODEL, device="cpu")
        mean = train(model, make_loss(model), data)
        print(f"{name}: mean training loss {mean:.5f}, {scores(model, test)}")


if __name__ == "__main__":
    main()
