import pickle

import dense_bcesf as dense
import numpy as np
import pytest
from fit_helpers import make_blob_points
from scipy.spatial.distance import cdist

from ensemble_lib.clustering.consensus_functions.ensemble import Ensemble
from ensemble_lib.clustering.methods.method_result import MethodResult
from ensemble_lib.core.numerics.quantization import quantize_values
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.fitting.assigner_building import build_assigner, rank_clusters_by_size
from ensemble_lib.preprocessing.sampling.coreset import build_coreset

RULES = ["discounted", "paper", "votes"]


def build_units(points, n_units=10_000):
    return build_coreset(
        quantize_values(points), np.ones(len(points)), n_units, np.random.default_rng(0)
    )


def build_test_assigner(units, results, fusion="discounted"):
    """A result is the units' labels, or their units × k supports."""
    k = max(result.max() for result in results) + 1
    supports = [np.eye(k)[result] if result.ndim == 1 else result for result in results]
    ensemble = Ensemble(np.zeros((len(units), 1), int), units.weights)
    return build_assigner(MethodResult(units, supports, fusion, ensemble), FitSettings())


def label_stripes(points, shift=0.0):
    return np.digitize(points[:, 0] + shift, [2, 6])


def test_paper_rule_on_units_equals_dense_with_ties():
    units = build_units(np.mgrid[0:9:0.5, 0:9:0.5].reshape(2, -1).T)
    results = [label_stripes(units.points), label_stripes(units.points, 0.5)]
    assigner = build_test_assigner(units, results, "paper")
    assert len(assigner.region_centres) > 1
    expected = dense.fuse_as_in_paper(cdist(units.points, units.points), results, 3, 7)
    assignments = assigner.assign(units.points).assignments
    inner = np.isclose(assigner.isolation, 0.5)
    chosen = expected[np.arange(len(units)), assignments.cluster]
    assert chosen == pytest.approx(expected.max(axis=1), abs=1e-6)
    mixed = inner & (expected.max(axis=1) < 0.9)
    assert mixed.sum() > 20
    assert assignments.belief[mixed] == pytest.approx(chosen[mixed], abs=1e-6)


@pytest.mark.parametrize("fusion", RULES)
def test_all_units_that_tie_for_nearest_vote(fusion):
    units = build_units(np.eye(30))
    support = build_test_assigner(units, [np.arange(30) // 10], fusion).compute_support(
        np.zeros((1, 30))
    )[0]
    assert support.min() == pytest.approx(support.max()) and support.min() > 0


def test_votes_give_a_unit_its_own_support():
    units = build_units(np.mgrid[0:15, 0:15].reshape(2, -1).T / 4)
    shares = np.random.default_rng(0).dirichlet(np.ones(3), len(units))
    found = build_test_assigner(units, [shares], "votes").compute_support(units.points)
    assert found == pytest.approx(shares, abs=1e-5)


@pytest.mark.parametrize("fusion", RULES)
def test_a_row_does_not_depend_on_its_batch(fusion):
    points = make_blob_points(3000, dimensions=5, spread=1.5)[0]
    units = build_units(points, 400)
    assigner = build_test_assigner(
        units, [label_stripes(units.points), label_stripes(units.points, 0.4)], fusion
    )
    whole = assigner.compute_support(points)
    copy = pickle.loads(pickle.dumps(assigner))
    assert np.array_equal(copy.compute_support(points[::-1])[::-1], whole)
    assert np.array_equal(
        np.vstack([copy.compute_support(p[None]) for p in points[:150]]), whole[:150]
    )
    assignments = assigner.assign(points).assignments
    assert np.array_equal(assignments.cluster, whole.argmax(axis=1))
    assert np.array_equal(assignments.belief, whole.max(axis=1).astype(np.float32))


@pytest.mark.parametrize("n_units", [200, 10_000])
def test_belief_is_low_between_clusters_and_far_from_all(n_units):
    units = build_units(np.vstack([make_blob_points(1500, spread=0.9)[0], [[60, 0]]]), n_units)
    labels = cdist(units.points, [[0, 0], [4, 3], [8, 0]]).argmin(axis=1)
    assignments, far, _ = build_test_assigner(units, [labels] * 2).assign(
        np.array([[0, 0], [2, 1.5], [-40, 0], [60, 0]])
    )
    assert assignments.core.tolist() == [True, False, False, False]
    assert far.tolist() == [False, False, True, True]
    assert assignments.cluster[[0, 2, 3]].tolist() == [0, 0, 2]
    assert assignments.belief[0] > 0.99
    assert assignments.belief[2:].max() < 0.01


@pytest.mark.parametrize("k", [2, 100])
@pytest.mark.parametrize("n_results", [1, 5])
def test_unanimous_belief_is_1_whatever_k(k, n_results):
    points = (np.arange(k)[:, None] * 2 + np.linspace(0, 0.5, 12)).reshape(-1, 1)
    units = build_units(points)
    assignments = (
        build_test_assigner(units, [np.arange(len(units)) // 12] * n_results)
        .assign(units.points)
        .assignments
    )
    assert assignments.belief.reshape(k, 12)[:, 1:-1] == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("fusion", RULES)
def test_neighbours_do_not_erase_a_tiny_cluster(fusion):
    units = build_units(np.arange(30.0)[:, None])
    labels = (np.arange(30) >= 28).astype(int)
    found = (
        build_test_assigner(units, [labels, labels], fusion)
        .assign(units.points)
        .assignments.cluster
    )
    assert found[28:].tolist() == [1, 1]
    assert not found[:27].any()


def test_a_cluster_that_other_results_outvote_is_kept():
    units = build_units(np.arange(60.0)[:, None])
    thirds, halves = np.arange(60) // 20, np.arange(60) // 30 * 2
    found = (
        build_test_assigner(units, [thirds, halves, halves])
        .assign(units.points)
        .assignments.cluster
    )
    assert set(found) == {0, 1, 2}


def test_clusters_are_ranked_by_size_and_keep_cores_fills_an_empty_core():
    units = build_units(np.arange(30.0)[:, None])
    shares = np.where(np.arange(30)[:, None] < 10, [0.6, 0.4], [0, 1])
    first = build_test_assigner(units, [shares], "votes")
    assignments = first.assign(units.points).assignments
    assert not assignments.core[:10].any()
    ranked = (
        rank_clusters_by_size(first, assignments, units.weights, keep_cores=True)
        .assign(units.points)
        .assignments
    )
    assert ranked.cluster.tolist() == [1] * 10 + [0] * 20
    assert ranked.core[1:10].all()


@pytest.mark.parametrize("max_count", [9, 500])
def test_copies_of_the_rows_do_not_make_new_rows_outliers(max_count):
    rng = np.random.default_rng(0)
    points, new_points = quantize_values(rng.normal(size=(2, 300, 4)))
    counts = rng.integers(1, max_count + 1, 300).astype(float)
    units = build_coreset(points, counts, 10_000, rng)
    assigner = build_test_assigner(units, [(units.points[:, 0] > 0).astype(int)])
    assert assigner.assign(new_points).outlier.mean() < 0.03
    assert assigner.assign(new_points + 9).outlier.all()
