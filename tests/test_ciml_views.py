"""What each view gives a fitted classifier."""

from dataclasses import replace

import numpy as np
import pytest
from ciml_data import blobs, tiny

from simkernels.ciml import ViewReport, view_report
from simkernels.ciml.view_study import shared_bits


@pytest.fixture(scope="module")
def model():
    return tiny().fit(*blobs())


def test_the_figures_are_those_of_predicting_with_views_hidden(model):
    views, labels = blobs(300, seed=1)
    views = [
        view + np.random.default_rng(v).normal(0, 4, view.shape) for v, view in enumerate(views)
    ]
    report = view_report(model, views, labels)

    def accuracy(*shown):
        return 100 * model.score([x if v in shown else None for v, x in enumerate(views)], labels)

    assert report.accuracy == pytest.approx(accuracy(0, 1, 2))
    assert report.alone == pytest.approx([accuracy(view) for view in range(3)])
    without = [accuracy(1, 2), accuracy(0, 2), accuracy(0, 1)]
    assert report.accuracy - report.loss == pytest.approx(without)
    assert report.harmful == report.notes() == []
    assert report.to_frame().loc["view 1", "bits shared with view 3"] == report.shared[2, 0] > 0


def test_a_view_that_misleads_on_new_rows_is_said_to_do_harm(model):
    views, labels = blobs(300, seed=1)
    views[1] = 3 * np.roll(views[1], 1, axis=0)
    report = view_report(model, views, labels)
    assert report.harmful == ["view 2"]
    assert report.notes()[0].startswith("view 2 does harm: without it, accuracy is")


def test_a_view_that_no_row_has_gets_no_figures_and_pooling_skips_them(model):
    views, labels = blobs(seed=1)
    lacking, whole = (view_report(model, [x, *views[1:]], labels) for x in (None, views[0]))
    assert np.isnan([lacking.alone[0], lacking.loss[0], *lacking.shared[0]]).all()
    assert ViewReport.pooled([lacking, whole], 0.2).alone[0] == whole.alone[0]
    four = [replace(whole, error=np.ones(3))] * 4
    assert [ViewReport.pooled(four, overlap).error[0] for overlap in (0, 1)] == [0.5, 1]


@pytest.mark.parametrize("correlation", [0, 0.5, 0.8])
def test_shared_bits_are_the_mutual_information_of_gaussians(correlation):
    a, noise = np.random.default_rng(0).normal(size=(2, 5000, 3))
    b = correlation * a + (1 - correlation**2) ** 0.5 * noise
    expected = -1.5 * np.log2(1 - (correlation / 1.01) ** 2)  # with the jitter of 0.01
    assert shared_bits(a, b @ np.tril(np.ones((3, 3)))) == pytest.approx(expected, abs=0.05)
