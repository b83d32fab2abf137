"""Fine-tunes a sentence-transformers model to group messages by intent, and not by product.

pip install "sentence-transformers[train]"
python examples/finetune_sentences.py [--model NAME_OR_FOLDER]
"""

import argparse
import tempfile

import torch
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)

import simkernels as sk
from simkernels.integrations import SentenceTransformerLoss

# A toy set, written and labelled by a language model. Each intent's last two phrasings, and the
# last three products, are kept for the test.
INTENTS = [
    [
        "I want my money back for the {}",
        "Please refund the {}",
        "How do I return the {}?",
        "Can I send the {} back?",
        "I changed my mind about the {} and would like to be reimbursed",
        "Take the {} back and credit my card",
    ],
    [
        "Where is my {}?",
        "The {} has not arrived yet",
        "When will the {} be delivered?",
        "Is there a tracking number for the {}?",
        "I have been waiting two weeks for the {}",
        "Has the {} left your warehouse?",
    ],
    [
        "The {} stopped working",
        "My {} is broken",
        "The {} will not turn on",
        "There is a fault with the {}",
        "The {} makes a noise and then dies",
        "Smoke came out of the {} this morning",
    ],
    [
        "How much is the {}?",
        "Is the {} on sale?",
        "What does the {} cost?",
        "Do you have a discount on the {}?",
        "Will the {} be any cheaper next month?",
        "Could you quote me for the {}?",
    ],
]
PRODUCTS = ["laptop", "kettle", "camera", "printer", "blender", "dishwasher", "drill", "projector"]


def messages(phrasings: slice, products: slice) -> Dataset:
    return Dataset.from_list(
        [
            {"text": phrasing.format(product), "label": label}
            for label, intent in enumerate(INTENTS)
            for phrasing in intent[phrasings]
            for product in PRODUCTS[products]
        ]
    )


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
model = SentenceTransformer(parser.parse_args().model)
train, test = messages(slice(4), slice(5)), messages(slice(4, None), slice(5, None))
loss_fn = sk.GraphCutLoss()


def report(when: str) -> None:
    """Accuracy is how often a test message's nearest in another phrasing has its intent."""
    z = torch.from_numpy(model.encode(list(test["text"]), normalize_embeddings=True))
    labels, phrasing = torch.tensor(list(test["label"])), torch.arange(len(test)) // 3
    nearest = (z @ z.T).masked_fill(phrasing[:, None] == phrasing, -1).argmax(1)
    print(f"accuracy {when}: {(labels[nearest] == labels).float().mean():.3f}")
    print(f"test loss {when}: {loss_fn(z, labels):.6f}")


report("before")
with tempfile.TemporaryDirectory() as folder:
    arguments = SentenceTransformerTrainingArguments(
        folder,
        max_steps=20,
        per_device_train_batch_size=16,
        batch_sampler="group_by_label",  # several classes in a batch, with several rows each
        learning_rate=5e-5,
        save_strategy="no",
        report_to="none",
    )
    loss = SentenceTransformerLoss(model, loss_fn)
    SentenceTransformerTrainer(model, arguments, train, loss=loss).train()
report("after")
