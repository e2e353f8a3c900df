import dense_bcesf as dense
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ensemble_lib.core.numerics.dempster import combine_masses
from ensemble_lib.model.assignment import fusion_rules as rules
from ensemble_lib.model.assignment.row_assignments import assign_by_support, merge_assignments


def test_dempster_matches_a_worked_example():
    fused = combine_masses(np.array([[[0.6, 0.0]], [[0.0, 0.5]]]))
    # The conflict is 0.3, so the masses 0.3 and 0.2 are divided by 0.7; the rest is ignorance.
    assert fused[0] == pytest.approx([3 / 7, 2 / 7])


@given(st.integers(1, 4), st.integers(2, 4), st.integers(0, 1000))
def test_dempster_equals_enumeration(n_results, k, seed):
    masses = np.random.default_rng(seed).dirichlet(np.ones(k + 1), n_results)[:, :k]
    expected = dense.combine_masses(masses)
    assert combine_masses(masses[:, None])[0] == pytest.approx(expected, abs=1e-12)


def test_dempster_without_evidence_with_much_and_in_total_conflict():
    assert combine_masses(np.zeros((2, 1, 3))).tolist() == [[0, 0, 0]]
    assert combine_masses(np.tile([0.5, 0.4], (5000, 1, 1)))[0] == pytest.approx([1, 0])
    assert combine_masses(np.eye(2)[:, None])[0] == pytest.approx([0.5, 0.5])


def test_paper_rule_matches_a_worked_example():
    # 3 + 1 and 4 + 0 of four neighbours: m = (4, 2)/6 and (5, 1)/6, so w = 1/3 and 2/3.
    shares = np.array([[[0.75, 0.25]], [[1.0, 0.0]]])
    p = 2 / 9 * np.array([20, 2]) / 36
    expected = p / (1 - p) / np.sum(p / (1 - p))
    assert rules.fuse_bcesf(shares, np.array([4]), 2, np.ones(2))[0] == pytest.approx(expected)


def test_paper_rule_survives_an_undecided_result():
    shares = np.array([[[0.5, 0.5]], [[1.0, 0.0]]])
    assert rules.fuse_bcesf(shares, np.array([4]), 2, np.ones(2))[0] == pytest.approx(
        [5 / 6, 1 / 6]
    )


def test_discounted_rule_matches_a_worked_example():
    # m = (7.5, 0.5)/8 lies 7/8 of the way from even to certain. The undecided result adds nothing.
    shares = np.array([[[1.0, 0.0]], [[0.5, 0.5]]])
    found = rules.fuse_discounted(shares, np.array([7]), 2, np.ones(2))[0]
    assert found == pytest.approx(0.99 * 7 / 8 * np.array([7.5, 0.5]) / 8)


@pytest.mark.parametrize("rule", rules.FUSION_RULES.values())
def test_clusters_without_a_column_count_as_without_a_vote(rule):
    shares = np.random.default_rng(0).dirichlet(np.ones(3), (2, 5))
    padded = np.pad(shares, [(0, 0), (0, 0), (0, 9)])
    arguments = np.full(5, 7), 12, np.ones(2)
    assert np.allclose(rule(shares, *arguments), rule(padded, *arguments)[:, :3])


def test_assignments_match_a_worked_example():
    support = np.array([[0.8, 0.2, 0], [0.3, 0.66, 0.04], [0, 0, 0], [0.01, 0, 0.02], [0, 1, 0]])
    assignments = assign_by_support(support, 0.8, 0.05, outlier=np.array([False] * 4 + [True]))
    found = assignments.to_arrow().to_pydict()
    assert found["cluster"] == [0, 1, None, 2, 1]
    assert found["core"] == [True, False, False, False, False]
    assert found["fringe"] == [[], [1, 0], [], [2], [1]]
    assert found["belief"] == pytest.approx([0.8, 0.66, 0, 0.02, 1])


def test_merged_assignments_keep_their_rows():
    first = assign_by_support(np.array([[0.4, 0.6]]), 0.8, 0.05).map_clusters(np.array([5, 7]))
    second = assign_by_support(np.array([[0.7, 0.3]]), 0.8, 0.05)
    found = (
        merge_assignments([(np.array([2]), first), (np.array([0]), second)], 3)
        .to_arrow()
        .to_pydict()
    )
    assert found["cluster"] == [0, None, 7]
    assert found["fringe"] == [[0, 1], [], [7, 5]]
