"""Class names as text, and advice on labels of the wrong shape that gives the right number."""

import re

import literal
import numpy as np
import pytest
import torch
from accuracy import Expected, assert_close
from batches import draw, randn
from calls import LABELLED, each

import simkernels as sk
from simkernels.batch import sample_labels

NAMES = np.array(["ant", "bee", "cat", "dog", "émeu"])


@each(LABELLED)
def test_names_are_classes_in_ascending_order(call):
    z, labels = draw(call)
    names = NAMES[labels.unique(return_inverse=True)[1].numpy()]
    Expected.of(call, z, labels).check(call.run, z, names.tolist())


def test_names_may_come_in_any_container_and_minus_100_still_drops_a_row():
    names, z = ["bee", "émeu", -100, "bee", "émeu", "ant"], randn(6, 3)
    want = literal.supcon_loss(z, torch.tensor([1, 2, -100, 1, 2, 0]))
    array = np.array(names)
    forms = names, tuple(names), array, array[:, None], np.array(names, object), array.astype("T")
    for form in (*forms, np.char.encode(array, "utf-8")):
        assert_close(sk.SupConLoss()(z, form), want, 1e-10)


@pytest.mark.parametrize("missing", [None, float("nan"), 3])
def test_a_missing_name_is_not_a_class(missing):
    with pytest.raises(TypeError, match=f"entry 1 is {missing}.*-100"):
        sk.SupConLoss()(randn(3, 2), ["cat", missing, "cat"])


def test_the_number_that_a_checkpoint_holds_for_a_name_never_changes():
    # printf cat | b2sum -l 64, read as a little-endian number and halved
    assert sample_labels((1, 2), ["cat"], lasting=True).tolist() == [1714832134300930969]


def advised(embeddings, labels, topic: str):
    """The arguments that the error's sentence about `topic` says to pass."""
    with pytest.raises(ValueError, match=topic) as caught:
        sk.SupConLoss()(embeddings, labels)
    code = re.search(rf"{topic}.*?, pass (.*?)\.(?: |$)", str(caught.value))[1].split(" and ")
    scope = {"embeddings": embeddings, "labels": labels, "torch": torch}
    return [embeddings, *(eval(part, scope) for part in code)][-2:]


Z, LABELS = randn(24, 5), torch.arange(24) * 7 % 11 % 3
SHAPES = {
    "token": (Z.view(4, 6, 5), LABELS.view(4, 6)),
    "step": (Z.view(4, 6, 5).mT, LABELS.view(4, 6)),
    "pixel": (Z.view(2, 3, 4, 5).permute(0, 3, 1, 2), LABELS.view(2, 3, 4)),
    "one-hot": (Z, torch.eye(5)[LABELS]),
    "combination": (Z, torch.tensor([[1, 1, 0], [0, 1, 0], [0, 1, 1]])[LABELS]),
    "each combination": (Z, [[[0, 1], [1], [2, 1]][label] for label in LABELS]),
}


@pytest.mark.parametrize("topic", SHAPES)
def test_the_advice_on_a_shape_gives_the_right_number(topic):
    got = sk.SupConLoss()(*advised(*SHAPES[topic], topic))
    assert_close(got, literal.supcon_loss(Z, LABELS), 1e-10)


def test_the_advice_on_combinations_names_them_alike_in_every_batch():
    z, labels = SHAPES["combination"]
    rest = LABELS != 1
    names = advised(z, labels, "combination")[1]
    assert advised(z[rest], labels[rest], "combination")[1] == np.array(names)[rest].tolist()


def test_embeddings_in_place_of_labels_are_sent_to_info_nce():
    with pytest.raises(ValueError, match=r"InfoNCELoss\(symmetric=True\)\(images, texts\)"):
        sk.SupConLoss()(Z, Z.flip(0).requires_grad_())
