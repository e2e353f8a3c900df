"""Assignment of weighted rows to groups of limited capacity, by one offset for each group.

The offsets are the dual variables of the transportation problem: choosing the lowest cost plus
offset gives the cheapest assignment that meets the capacity.
"""

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints, sum_by_group

MAX_DUAL_STEPS = 300
MAX_COLD_START_ROWS, WARM_START_STEP = 100_000, 16
"""More rows start from the offsets of every 16th row."""
MAX_PATHS = 3_000
TIE_MARGIN = 1e-10
"""Separates the cost of a row's group from an equal one; far above the rounding error."""


def solve_capacity_offsets(
    costs: Floats, weights: Floats, capacity: float, tolerance: float = 0.0
) -> Floats:
    """Return offsets under which no group has more weight than `capacity` plus `tolerance`.

    `costs` is rows × groups, without duplicate rows. A group with spare capacity gets offset 0.
    Rows are indivisible, so with unequal `weights` the result may exceed a tight capacity.
    """
    offsets = _maximise_dual(costs, weights, capacity, tolerance)
    assignment = _CapacityAssignment(costs, weights, offsets)
    if not assignment.remove_excess(capacity + tolerance):
        return offsets
    return assignment.compute_strict_offsets()


def _maximise_dual(costs: Floats, weights: Floats, capacity: float, tolerance: float) -> Floats:
    """Return approximate offsets; the dual's gradient is each group's weight minus `capacity`."""
    from scipy.optimize import minimize

    row_indices, group_count = np.arange(len(costs)), costs.shape[1]
    scale, shifted = float(costs.mean()), np.empty_like(costs)

    def compute_loss(scaled_offsets: Floats) -> tuple[float, Floats]:
        groups = np.add(costs, scale * scaled_offsets, out=shifted).argmin(axis=1)
        total_cost = weights @ shifted[row_indices, groups] / scale
        sizes = sum_by_group(groups, weights, group_count)
        return scaled_offsets.sum() - total_cost / capacity, 1 - sizes / capacity

    start: Floats = np.zeros(group_count)
    if len(costs) > MAX_COLD_START_ROWS:
        step = WARM_START_STEP
        share = float(weights[::step].sum() / weights.sum())
        start = _maximise_dual(
            costs[::step].copy(), weights[::step], share * capacity, share * tolerance
        )
    precision = max(tolerance, float(weights.mean())) / capacity
    solution = minimize(
        compute_loss,
        start / scale,
        jac=True,
        method="L-BFGS-B",
        bounds=[(0, None)] * group_count,
        options={"maxfun": MAX_DUAL_STEPS, "ftol": 1e-14, "gtol": precision},
    )
    offsets: Floats = scale * (solution.x - solution.x.min())
    return offsets


class _CapacityAssignment:
    """Successive shortest paths on the graph of groups, whose edges move one row each."""

    def __init__(self, costs: Floats, weights: Floats, offsets: Floats) -> None:
        self.costs, self.weights, self.offsets = costs, weights, offsets.copy()
        self.groups = (costs + offsets).argmin(axis=1)
        self.sizes = sum_by_group(self.groups, weights, len(offsets))
        self._edges: dict[int, tuple[Floats, Ints]] = {}

    def remove_excess(self, capacity: float) -> bool:
        """Move rows until no group exceeds `capacity`; return whether that succeeded."""
        for _ in range(MAX_PATHS):
            if self.sizes.max() <= capacity:
                return True
            if not self._augment_path(int(self.sizes.argmax()), capacity):
                break
        return False

    def compute_strict_offsets(self) -> Floats:
        """Return offsets under which each row prefers its group strictly, by Bellman-Ford."""
        offsets, occupied = self.offsets, np.unique(self.groups)
        lengths = np.array([self._get_edges(group)[0] for group in occupied.tolist()])
        for _ in range(len(offsets)):
            required = (offsets[occupied, None] - lengths).max(axis=0) + TIE_MARGIN
            if np.all(offsets >= required):
                break
            offsets = np.maximum(offsets, required)
        return offsets

    def _get_edges(self, group: int) -> tuple[Floats, Ints]:
        """Return the lowest added cost of moving a row to each other group, and that row."""
        if group not in self._edges:
            rows = np.flatnonzero(self.groups == group)
            added_costs = self.costs[rows] - self.costs[rows, group, None]
            added_costs[:, group] = np.inf
            self._edges[group] = added_costs.min(axis=0), rows[added_costs.argmin(axis=0)]
        return self._edges[group]

    def _augment_path(self, source: int, capacity: float) -> bool:
        """Move a row along each edge from `source` to the nearest group with room, by Dijkstra."""
        distances, carried = np.full(len(self.sizes), np.inf), np.full(len(self.sizes), -1)
        is_visited = np.zeros(len(self.sizes), bool)
        distances[source], group = 0, source
        while group == source or self.sizes[group] + self.weights[carried[group]] > capacity:
            is_visited[group] = True
            if self.sizes[group] > 0:
                lengths, rows = self._get_edges(group)
                candidates = distances[group] + lengths + self.offsets - self.offsets[group]
                is_shorter = ~is_visited & (candidates < distances)
                distances[is_shorter] = candidates[is_shorter]
                carried[is_shorter] = rows[is_shorter]
            if is_visited.all():
                return False
            group = int(np.where(is_visited, np.inf, distances).argmin())
        self.offsets += np.maximum(distances[group] - distances, 0)
        while group != source:
            row = carried[group]
            origin, self.groups[row] = int(self.groups[row]), group
            self.sizes[[origin, group]] += -self.weights[row], self.weights[row]
            self._edges.pop(origin, None)
            self._edges.pop(group, None)
            group = origin
        return True
