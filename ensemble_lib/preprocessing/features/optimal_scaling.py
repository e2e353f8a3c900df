"""Optimal scaling: the positions of a category's levels, learned from the other features.

Each level has a profile, the mean of the other features over its rows. The profiles of ordered
answers lie along a curve in small steps. Those of nominal levels coincide, or form separate groups
or a cloud, and such a category keeps its indicators.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints, divide_or_default
from ensemble_lib.preprocessing.features.coders import MAX_SCALE_STEPS, Block, CategoryCoder, Coder
from ensemble_lib.preprocessing.features.duplicate_features import MIN_ROWS
from ensemble_lib.preprocessing.sampling.subsample import draw_priority_sample

MIN_LEVELS = 3
MAX_ROWS, MAX_CELLS = 5_000, 1 << 21
COMPONENT_COUNT = 8
"""Profiles are compared in this many principal components, which removes most sampling noise."""
MIN_ASSOCIATION = 0.1
"""The variance of the profiles, in standardised columns: about a sum of squared correlations."""
MIN_CONCLUSIVE_ASSOCIATION = 0.4
MIN_SIGNAL_TO_NOISE = 1.5
MAX_STEP_SHARE = 0.75
"""The longest step between adjacent profiles, as a share of the largest distance of all."""
MIN_CURVE_CORRELATION = 0.8
"""Between the profiles' direct distances and their distances along the curve."""
MAX_BEND = 0.1
"""A curve is straight up to this ratio of its second axis' variance, less noise, to its first's."""
MIN_ORDER_AGREEMENT = 0.85
"""The saving of a shared order over a random one, relative to that of each column's best order."""
MAX_COMPARED_COLUMNS = 16
MAX_POOLED_SHARE = 0.02
"""Rare levels have no position and become missing values, so they must cover few rows."""
MIN_SCALE_COLUMNS = 3
"""So many columns with the same levels confirm each other's order."""
MIN_CONCLUSIVE_SHARE = 2 / 3


class _Scale(NamedTuple):
    """The levels along the shortest path through their profiles."""

    positions: dict[str, float]
    is_curve: bool
    is_conclusive: bool
    """True if the curve is straight and strongly associated, so that one column suffices."""


class _Distances(NamedTuple):
    """The squared distances between one column's profiles, in a form that columns can average."""

    squares: Floats
    """levels × levels, multiplied by `precisions`."""
    noise: Floats
    """The part of `squares` that is expected from sampling alone."""
    precisions: Floats
    shares: Floats
    """Each level's share of the rows."""

    @property
    def signal(self) -> Floats:
        """The squared distances without their noise."""
        return divide_or_default(self.squares - self.noise, self.precisions).clip(0)


def learn_level_positions(
    values: Floats, weights: Floats, features: Sequence[tuple[Coder, Block]], names: set[str]
) -> dict[str, dict[str, float]]:
    """Return the levels' positions, ascending, of each category among `names` that is ordered.

    `values` are distinct encoded rows. Columns with the same levels are tested as one scale.
    """
    categories = [
        coder
        for coder, block in features
        if isinstance(coder, CategoryCoder)
        and coder.name in names
        and MIN_LEVELS <= len(coder.common_levels) <= MAX_SCALE_STEPS
        and _measure_pooled_share(coder, values[:, block.stop - 1], weights) <= MAX_POOLED_SHARE
    ]
    if not categories or len(features) < 2 or len(values) < MIN_ROWS:
        return {}
    profiler = _LevelProfiler(values, weights, features)
    positions: dict[str, dict[str, float]] = {}
    separate: dict[str, _Scale | None] = {}
    for levels, group in _group_by_scale(categories):
        parts = {coder.name: profiler.measure_distances(coder, levels) for coder in group}
        if len(parts) < MIN_SCALE_COLUMNS:
            separate |= {name: _fit_scale(levels, [part]) for name, part in parts.items()}
        elif (shared := _fit_scale(levels, list(parts.values()))) and shared.is_curve:
            positions |= dict.fromkeys(parts, shared.positions)
        else:
            separate |= dict.fromkeys(parts, shared)
    level_counts = {coder.name: len(coder.common_levels) for coder in categories}
    return positions | _select_separate_scales(separate, level_counts)


def _select_separate_scales(
    scales: dict[str, _Scale | None], level_counts: dict[str, int]
) -> dict[str, dict[str, float]]:
    """Return the positions of the curves among `scales`, if most of their like are conclusive.

    A few nominal profiles often form a curve by chance, and the indicators of the columns that
    stayed nominal would then outweigh the others.
    """
    conclusive = [name for name, scale in scales.items() if scale and scale.is_conclusive]
    conclusive_counts = {level_counts[name] for name in conclusive}
    compared = [name for name in scales if scales[name] or level_counts[name] in conclusive_counts]
    if len(conclusive) <= MIN_CONCLUSIVE_SHARE * len(compared):
        return {}
    return {name: scale.positions for name, scale in scales.items() if scale and scale.is_curve}


def _measure_pooled_share(coder: CategoryCoder, last_indicator: Floats, weights: Floats) -> float:
    """Return the share of the rows with a rare level."""
    has_pool = coder.levels != coder.common_levels
    return float(np.average(last_indicator == 1, weights=weights)) if has_pool else 0


def _group_by_scale(categories: list[CategoryCoder]) -> list[tuple[list[str], list[CategoryCoder]]]:
    """Group the categories that share most levels; return each group with all its levels."""
    groups: list[tuple[set[str], list[CategoryCoder]]] = []
    for coder in sorted(categories, key=lambda coder: -len(coder.common_levels)):
        own = set(coder.common_levels)
        for levels, group in groups:
            if own <= levels or len(own | levels) <= min(MAX_SCALE_STEPS, 1.5 * len(own & levels)):
                levels |= own
                group.append(coder)
                break
        else:
            groups.append((own, [coder]))
    return [(sorted(levels), group) for levels, group in groups]


class _LevelProfiler:
    """Measures the distances between the profiles of a category's levels."""

    def __init__(
        self, values: Floats, weights: Floats, features: Sequence[tuple[Coder, Block]]
    ) -> None:
        from scipy.stats import rankdata
        from sklearn.utils.extmath import randomized_svd

        row_weight = np.quantile(weights, 0.01)
        max_rows = min(MAX_ROWS, MAX_CELLS // values.shape[1])
        rows, drawn = draw_priority_sample(weights, max_rows, np.random.default_rng(0))
        self.values, self.weights = values[rows], drawn
        # A row that the subsample has reweighted is still one observation.
        self.counts = np.maximum(weights[rows] / row_weight, 1)
        self.blocks = {block.name: block for _, block in features}
        shares = drawn / drawn.sum()
        self.standardised = np.zeros(self.values.shape)
        for block in self.blocks.values():
            columns = self.values[:, block.start : block.stop]
            if block.kind == "number":
                columns = rankdata(columns, axis=0, nan_policy="omit")
            present = ~np.isnan(columns)
            means = divide_or_default(shares @ np.nan_to_num(columns), shares @ present)
            offsets = np.where(present, columns - means, 0)
            variances = means if block.kind == "category" else (shares @ offsets**2).sum()
            scaled = divide_or_default(offsets, np.sqrt(variances))
            self.standardised[:, block.start : block.stop] = scaled
        weighted = self.standardised * np.sqrt(shares)[:, None]
        rank = min(COMPONENT_COUNT, *weighted.shape)
        self.axes = randomized_svd(weighted, rank, random_state=0)[2].T
        self.scores = self.standardised @ self.axes

    def measure_distances(self, coder: CategoryCoder, levels: list[str]) -> _Distances:
        """Compare the profiles of `levels`, which include the coder's common ones."""
        own = slice(self.blocks[coder.name].start, self.blocks[coder.name].stop)
        scores = self.scores - self.standardised[:, own] @ self.axes[own]
        indicators = np.zeros((len(scores), len(levels)))
        for index, level in enumerate(coder.common_levels):
            indicators[:, levels.index(level)] = self.values[:, own.start + index] == 1
        totals, counts = self.weights @ indicators, self.counts @ indicators
        profiles = divide_or_default((indicators.T * self.weights) @ scores, totals[:, None])
        residuals = (scores - indicators @ profiles) * indicators.any(axis=1)[:, None]
        variance = self.weights @ (residuals**2).sum(axis=1) / max(totals.sum(), 1e-300)
        precisions = divide_or_default(np.outer(counts, counts), np.add.outer(counts, counts))
        np.fill_diagonal(precisions, 0)
        squares = ((profiles[:, None] - profiles) ** 2).sum(axis=2)
        return _Distances(
            squares * precisions,
            variance * (precisions > 0),
            precisions,
            divide_or_default(totals, totals.sum()),
        )


def _fit_scale(levels: list[str], parts: list[_Distances]) -> _Scale | None:
    """Order `levels` by the mean of `parts`; None if they are not associated with any feature."""
    mean = _Distances._make(np.mean(side, axis=0) for side in zip(*parts, strict=True))
    (squares, noise, precisions, shares), signal = mean, mean.signal
    indices = np.flatnonzero(precisions.any(axis=0))
    signal_total = (squares.sum() - noise.sum()) * np.sqrt(len(parts))
    is_significant = signal_total >= MIN_SIGNAL_TO_NOISE * noise.sum()
    association = shares @ signal @ shares / 2
    if len(indices) < MIN_LEVELS or not is_significant or association < MIN_ASSOCIATION:
        return None
    order = indices[_find_shortest_path(signal[np.ix_(indices, indices)])]
    noise_variance = shares @ divide_or_default(noise, precisions) @ shares / 2
    distances, shares = np.sqrt(signal[np.ix_(order, order)]), shares[order]
    steps = distances.diagonal(1)
    path_lengths = np.append(0, steps.cumsum())
    is_curve = (
        0 < steps.max() <= MAX_STEP_SHARE * distances.max()
        and _correlate_distances(distances, path_lengths, shares) >= MIN_CURVE_CORRELATION
        and (len(parts) == 1 or _measure_agreement(order, parts) >= MIN_ORDER_AGREEMENT)
    )
    if not is_curve:
        return _Scale({}, False, False)
    # The mean with even spacing keeps apart the levels that the other features cannot tell apart.
    ranks = np.arange(len(order))
    positions = (ranks + path_lengths * ranks[-1] / path_lengths[-1]) / 2
    by_level = dict(zip((levels[i] for i in order), positions.round(3).tolist(), strict=True))
    second, first = _compute_axis_variances(distances, shares)[-2:]
    is_straight = second - noise_variance / 2 <= MAX_BEND * first
    return _Scale(by_level, True, is_straight and association >= MIN_CONCLUSIVE_ASSOCIATION)


def _measure_agreement(order: Ints, parts: list[_Distances]) -> float:
    """Return how nearly `order` is the shortest path of each of `parts`; 0 by chance, at most 1."""
    savings = np.zeros(2)
    for part in parts[:: -(-len(parts) // MAX_COMPARED_COLUMNS)]:
        present = order[part.shares[order] > 0]
        costs = part.signal[np.ix_(present, present)]
        paths = np.arange(len(present)), _find_shortest_path(costs)
        savings += [costs.sum() / len(costs) - costs[path[:-1], path[1:]].sum() for path in paths]
    return float(divide_or_default(savings[0], savings[1]))


def _find_shortest_path(costs: Floats) -> Ints:
    """Return the cheapest order in which to visit all nodes, by the Held-Karp algorithm."""
    node_count = len(costs)
    nodes, subsets = np.arange(node_count), np.arange(1 << node_count)
    is_member = (subsets[:, None] >> nodes) % 2 == 1
    totals = np.full(is_member.shape, np.inf)  # by the set of visited nodes and the last of them
    totals[1 << nodes, nodes] = 0
    for size in range(2, node_count + 1):
        visited, last = np.nonzero(is_member & (is_member.sum(axis=1) == size)[:, None])
        totals[visited, last] = (totals[visited - (1 << last)] + costs[last]).min(axis=1)
    path, remaining = [int(totals[-1].argmin())], len(subsets) - 1
    while remaining := remaining - (1 << path[-1]):
        path.append(int((totals[remaining] + costs[path[-1]]).argmin()))
    return np.array(min(path, path[::-1]))


def _correlate_distances(distances: Floats, positions: Floats, shares: Floats) -> float:
    """Return the correlation of `distances` with those between `positions`, over level pairs."""
    first, second = np.triu_indices(len(positions), 1)
    sides = distances[first, second], positions[second] - positions[first]
    covariance = np.cov(*sides, aweights=shares[first] * shares[second], ddof=0)
    return float(divide_or_default(covariance[0, 1], np.sqrt(covariance.diagonal().prod())))


def _compute_axis_variances(distances: Floats, shares: Floats) -> Floats:
    """Return the ascending variances along the axes of classical multidimensional scaling."""
    centring = (np.eye(len(shares)) - shares) * np.sqrt(shares)[:, None]
    return np.linalg.eigvalsh(-centring @ distances**2 @ centring.T / 2)
