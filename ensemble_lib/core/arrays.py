"""Array type aliases and small array helpers."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
Amounts = Floats | Ints | np.floating[Any]


def sum_by_group(groups: Ints, weights: Floats | Ints | Bools, n_groups: int = 0) -> Floats:
    """Sum `weights` by group, always as float64: `np.bincount` gives integers for empty input."""
    return np.bincount(groups, weights, n_groups).astype(np.float64, copy=False)


def iter_group_indices(groups: Ints, count: int) -> Iterator[tuple[int, Ints]]:
    """Yield each group below `count` that occurs in `groups`, with the indices of its entries."""
    if len(groups) == 1:
        if (only_group := int(groups[0])) < count:
            yield only_group, np.zeros(1, np.intp)
        return
    order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups, minlength=count)
    ends = np.cumsum(sizes)
    for group in np.flatnonzero(sizes[:count]).tolist():
        yield group, order[ends[group] - sizes[group] : ends[group]]


def divide_or_default(numerator: Amounts, denominator: Amounts, default: float = 0) -> Floats:
    """Return `numerator / denominator` where the denominator is positive, and else `default`."""
    result = np.full(
        np.broadcast_shapes(np.shape(numerator), np.shape(denominator)), float(default)
    )
    return np.divide(numerator, denominator, out=result, where=denominator > 0)


def compute_weighted_quantile(values: Floats, weights: Floats, shares: float | Floats) -> Any:
    """Return, for each share, the smallest value with that share of the weight at or below it."""
    order = np.argsort(values)
    cumulative = np.cumsum(weights[order], dtype=np.float64)
    total_weight = cumulative[-1]
    targets = np.multiply(shares, total_weight)
    ranks = np.searchsorted(cumulative, targets)
    indices = order[ranks]
    return values[indices]


def rank_groups_by_weight(groups: Ints, weights: Floats, n_groups: int) -> Ints:
    """Return each group's rank by descending total weight; ties go by first appearance."""
    first = np.full(n_groups, len(groups))
    np.minimum.at(first, groups, np.arange(len(groups)))
    return np.argsort(np.lexsort((first, -sum_by_group(groups, weights, n_groups).round(6))))
