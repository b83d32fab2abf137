"""Every form of rows and labels that a call accepts, down to the degenerate ones."""

import literal
import numpy as np
import pytest
import torch
from accuracy import Expected, assert_matches_formula, value_and_gradient
from batches import draw, randn
from calls import CALLS, COSINE, EVERY_COMBINATION, LABELLED, LOSSES, PER_CLASS, SCALARS, each

import simkernels as sk

NON_FINITE = [float("nan"), float("inf"), -float("inf")]


@each(LABELLED)
def test_labels_may_come_in_any_container_and_dtype(backend, call):
    z, labels = draw(call, device=backend.device)
    expected = Expected.of(call, z, labels)
    forms = [
        labels.cpu(),
        labels.tolist(),
        labels.cpu().numpy(),
        labels.cpu().numpy().astype(np.float32),
        labels[:, None],
        labels.repeat_interleave(2)[::2],
        *(labels.to(dtype) for dtype in (torch.uint8, torch.int16, torch.int32, torch.float64)),
    ]
    for form in forms:
        expected.check(call.run, z, form)


@each(LABELLED)
def test_labels_may_be_any_integers(backend, call):
    z, labels = draw(call, device=backend.device)
    names = torch.tensor([2**63 - 1, -1, -(2**63), 2**63 - 2, -101], device=backend.device)
    assert_matches_formula(call, z, names[labels.unique(return_inverse=True)[1]])


@each(LABELLED)
def test_rows_labelled_minus_100_are_dropped_whatever_they_hold(backend, call):
    z, labels = draw(call, device=backend.device)
    labels[labels == labels.min()] = -300
    dropped = [0, 5, 6, len(z) - 1]
    labels[dropped] = literal.IGNORED
    z[dropped[:3], 1] = torch.tensor(NON_FINITE).to(z)
    assert_matches_formula(call, z, labels)
    assert not value_and_gradient(call.run, z, labels)[1][dropped].any()


@each(SCALARS + PER_CLASS)
def test_views_are_the_same_as_stacked_rows_with_repeated_labels(backend, call):
    def on_views(labels):
        return lambda z, _: call.run(z.unflatten(0, (3, 9)).transpose(0, 1), labels)

    z, _ = draw(call, [27], device=backend.device)
    labels = torch.tensor([4, 1, 4, -100, 0, 1, 1, 7, 4])
    Expected.of(call, z, labels.repeat(3)).check(on_views(labels), z, None)
    Expected.of(call, z, torch.arange(9).repeat(3)).check(on_views(None), z, None)


@each(LOSSES)
def test_a_loss_takes_its_arguments_as_pytorch_metric_learning_passes_them(backend, call):
    z, labels = draw(call, device=backend.device)
    expected = Expected.of(call, z, labels)
    expected.check_value(call.run(z, labels, None))
    expected.check_value(call.run(embeddings=z, labels=labels, indices_tuple=None))


@each(LOSSES)
def test_a_loss_needs_no_labels_for_views(backend, call):
    z, _ = draw(call, [12], device=backend.device)
    expected = Expected.of(call, z, torch.arange(6).repeat_interleave(2))
    expected.check_value(call.run(z.view(6, 2, -1)))


@each(CALLS)
def test_strided_rows_give_the_same_result(backend, call):
    z, labels = draw(call, device=backend.device)
    expected = Expected.of(call, z, labels)
    padded = torch.full((2 * len(z) + 1, 3 * z.shape[1]), torch.nan).to(z)
    padded[1::2, 2::3] = z
    unaligned = torch.cat([z.new_zeros(1), z.flatten()])[1:].view_as(z)
    for layout in (z.T.contiguous().T, padded[1::2, 2::3], unaligned):
        expected.check(call.run, layout, labels)


@each(CALLS)
def test_expanded_rows_give_the_same_value(backend, call):
    z, labels = draw(call, device=backend.device)
    for layout in (z[:1].expand_as(z), z[:, :1].expand_as(z)):
        Expected.of(call, layout, labels).check_value(call.run(layout, labels))


DEGENERATE = {
    "one_class": lambda z, labels: (z, torch.zeros_like(labels)),
    "singletons": lambda z, labels: (z, torch.arange(len(z))),
    "duplicates": lambda z, labels: (z[:3].repeat(9, 1), labels),
    "equal_rows": lambda z, labels: (z[:1].repeat(len(z), 1), labels),
    "a_zero_row": lambda z, labels: (torch.cat([0 * z[:1], z[1:]]), labels),
    "all_zero": lambda z, labels: (0 * z, labels),
    "one_row": lambda z, labels: (z[:1], labels[:1]),
}


@pytest.mark.parametrize("batch", DEGENERATE)
@each(CALLS)
def test_a_degenerate_batch_has_the_right_value_and_a_finite_gradient(backend, call, batch):
    z, labels = DEGENERATE[batch](*draw(call, device=backend.device))
    value, gradient = value_and_gradient(call.run, z, labels)
    Expected.of(call, z, labels).check_value(value)
    assert gradient.isfinite().all()


@each(CALLS)
def test_no_rows_give_zeros_attached_to_the_graph(backend, call):
    z, labels = draw(call, [], device=backend.device)
    value, gradient = value_and_gradient(call.run, z, labels)
    assert value.shape == call.formula(z, labels).shape
    assert not value.any()
    assert gradient.shape == z.shape


@each(LABELLED)
def test_dropping_every_row_gives_zeros_attached_to_the_graph(backend, call):
    z, labels = draw(call, device=backend.device)
    labels[:] = literal.IGNORED
    z[0] = torch.nan
    value, gradient = value_and_gradient(call.run, z, labels)
    assert value.shape == call.formula(z, labels).shape
    assert not value.any()
    assert not gradient.any()


@each([call for call in EVERY_COMBINATION if call.similarity is COSINE or call.normalizes])
def test_a_zero_row_has_no_direction_and_no_gradient(backend, call):
    z, labels = draw(call, device=backend.device)
    z[3] = 0
    value, gradient = value_and_gradient(call.run, z, labels)
    Expected.of(call, z, labels).check_value(value)
    assert not gradient[3].any()


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_cosine_ignores_the_length_of_a_row(backend, scale):
    x = randn(9, 5).float().to(backend.device)
    got = sk.ops.pairwise_similarity(scale * x, x, similarity=sk.Cosine())
    want = literal.pairwise_similarity(x, similarity=sk.Cosine())
    torch.testing.assert_close(got.double(), want, rtol=0, atol=1e-6)


@each(CALLS)
def test_a_non_finite_row_makes_the_result_nan_and_the_gradient_non_finite(backend, call):
    clean, labels = draw(call, device=backend.device)
    singleton = labels.tolist().index(labels.unique()[1])
    for poison in NON_FINITE:
        for row in (0, singleton, -1):
            z = clean.clone()
            z[row, 2] = poison
            value, gradient = value_and_gradient(call.run, z, labels)
            assert value.isnan().all(), (poison, row)
            assert not gradient.isfinite().all(), (poison, row)


@each(SCALARS)
def test_a_lone_non_finite_row_is_not_hidden(backend, call):
    z = torch.tensor([[1.0, torch.inf]], device=backend.device)
    value, gradient = value_and_gradient(call.run, z, [0])
    assert value.isnan()
    assert not gradient.isfinite().all()
