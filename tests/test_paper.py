"""The paper's experiments show what they claim, and the command reports them."""

import functools
import re

import numpy as np
import pytest
import test_cli
from numpy.testing import assert_allclose

from simkernels.analysis import paper

command = test_cli.command
run = functools.cache(paper.run_experiment)


@pytest.fixture(params=range(3), ids="seed{}".format)
def ours(request):
    """Our columns of one table."""

    def columns(name, number):
        table = run(name, request.param).tables[number]
        return [column.ours for column in table.columns.values()]

    return columns


def test_table_2_three_forms_are_equal_and_the_rbf_form_saturates(ours):
    variance, pairwise, shifted, rbf = ours("variance", 2)
    assert_allclose(pairwise, variance, rtol=1e-10)
    assert_allclose(shifted, variance, rtol=1e-10)
    # A chi-square with 5 * 79 * 10 degrees of freedom has a relative deviation of 2.25%.
    sigmas = np.array([0.05, 0.1, 0.2, 0.4, 0.8, 1.2, 1.6, 2.0])
    assert_allclose(variance, 3950 * sigmas**2, rtol=4 * 0.0225)
    assert (np.diff(rbf) > 0).all()
    assert 0.99 < rbf[0] / variance[0] < 1
    assert 0.99 < rbf[-1] / (2**2 * 5 * 79) < 1


def test_tables_3_and_4_logdet_tracks_generalized_variance_better_than_variance(ours):
    generalized, logdet, variance = ours("volume", 3)
    r = np.corrcoef([logdet, generalized, variance])
    assert r[0, 1] == pytest.approx(0.984, abs=0.005)
    assert r[0, 2] == pytest.approx(0.773, abs=0.02)
    assert_allclose(ours("volume", 4), [[r[0, 1], r[0, 2], r[1, 2]]])


def test_table_5_each_function_weights_its_own_end_of_a_long_tail(ours):
    facility_location, graph_cut, logdet = ours("imbalance", 5)
    assert facility_location[2] > 0.9
    squares = np.array([1000, 300, 50]) ** 2
    assert_allclose(graph_cut, squares / squares.sum(), atol=0.005)
    assert_allclose(logdet, 1 / 3, atol=0.03)


def test_tables_6_and_7_the_two_terms_add_up_to_minus_the_mean_separation(ours):
    negative, ti, mi, total = ours("separation", 6)
    assert_allclose(ti + mi, negative, rtol=1e-12)
    assert_allclose(total, negative, rtol=1e-12)
    assert_allclose(ours("separation", 7), [np.abs(total - negative)])
    # Six pairs of 80 by 80 rows, whose centres are 10 sqrt(2) apart.
    assert negative[-1] == pytest.approx(-6 * 80**2 * 200, rel=0.02)


@pytest.mark.parametrize("number", [8, 9], ids=["distance", "rotation"])
def test_tables_8_and_9_logdet_mi_falls_with_mahalanobis_separation(ours, number):
    mi, separation = ours("mahalanobis", number)
    assert (np.diff(separation) > 0).all() and (np.diff(mi) < 0).all()
    assert np.corrcoef(mi, separation)[0, 1] < -0.96


def test_table_10_only_flqmi_sees_overlap_that_is_spread_over_the_modes(ours):
    gcmi, flqmi, a_by_b, b_by_a = ours("overlap", 10)
    assert gcmi[1] == pytest.approx(gcmi[0], rel=1e-4)
    assert 2.7 < flqmi[1] / flqmi[0] < 3.5
    assert_allclose(a_by_b + b_by_a, flqmi, rtol=1e-10)


def test_the_copy_of_table_3_gives_the_correlations_printed_in_table_4():
    assert_allclose(run("volume", 0).tables[4]["r"].paper, [0.984, 0.773, 0.803], atol=5e-4)


def test_the_command_prints_every_table_and_saves_every_figure(command, tmp_path):
    output = tmp_path / "new" / "[bold]figures"
    code, out, _ = command("paper", "--output", output)
    assert code == 0
    assert re.findall(r"^Table (\d+) *$", out, re.MULTILINE) == list(map(str, range(2, 11)))
    assert re.search(r"\d+\.\d\d +\(439\.35\)", out)
    origins = re.findall(r"^Set-up \((our own|recovered)", out, re.MULTILINE)
    own = [name for name, by in zip(paper.EXPERIMENTS, origins, strict=True) if by == "our own"]
    assert own == ["imbalance", "separation", "overlap"]
    for name in paper.EXPERIMENTS:
        path = output / f"paper-{name}.png"
        assert str(path) in out and path.read_bytes().startswith(b"\x89PNG")


def test_one_experiment_runs_alone_and_keeps_its_digits_in_80_columns(
    command, tmp_path, monkeypatch
):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.chdir(tmp_path)
    code, out, _ = command("paper", "separation", "--seed", 1)
    assert code == 0
    assert [path.name for path in tmp_path.iterdir()] == ["paper-separation.png"]
    assert "(-11,006,376)" in out
    assert f"{run('separation', 1).tables[6]['weighted TI'].ours[-1]:,.0f}" in out


def test_an_unknown_experiment_gets_one_line_that_lists_the_known_ones(command):
    code, out, err = command("paper", "table11")
    assert (code, out) == (1, "")
    (line,) = err.splitlines()
    assert all(word in line for word in ["table11", *paper.EXPERIMENTS])


def test_a_file_given_for_the_directory_gets_one_line_before_any_work(command, tmp_path):
    path = tmp_path / "figure.png"
    path.touch()
    code, out, err = command("paper", "--output", path)
    assert (code, out) == (1, "")
    (line,) = err.splitlines()
    assert str(path) in line and "not a directory" in line
