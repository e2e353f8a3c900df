"""Capacity offsets give the cheapest assignment that meets the capacity."""

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from ensemble_lib.core.numerics.transport import solve_capacity_offsets


@pytest.mark.parametrize(("group_count", "capacity"), [(2, 120), (6, 40), (6, 55), (40, 6)])
def test_offsets_reach_the_cost_of_the_hungarian_method(group_count, capacity):
    rng = np.random.default_rng(group_count)
    points, centres = rng.exponential(size=(240, 3)), 2 * rng.normal(size=(group_count, 3))
    costs = np.square(points[:, None] - centres).sum(axis=2)
    groups = (costs + solve_capacity_offsets(costs, np.ones(240), capacity)).argmin(axis=1)
    slot_costs = costs.repeat(capacity, axis=1)
    expected_cost = slot_costs[linear_sum_assignment(slot_costs)].sum()
    assert np.bincount(groups).max() <= capacity
    assert costs[np.arange(240), groups].sum() == pytest.approx(expected_cost, rel=1e-3)


def test_groups_within_their_capacity_get_no_offset():
    costs = np.random.default_rng(0).random((100, 4))
    assert not solve_capacity_offsets(costs, np.ones(100), 60).any()
