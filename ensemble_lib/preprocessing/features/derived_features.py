"""Detection of features that are a function of another: bands, coarser categories, logarithms."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.preprocessing.features.coders import MAX_SCALE_STEPS, Block, Coder
from ensemble_lib.preprocessing.features.duplicate_features import MIN_ROWS

MAX_FEATURES = 128
"""Among more features one pair decides nothing, and the search is quadratic in their number."""
MAX_ROWS = 2_000
MAX_ERROR_SHARE = 0.02
"""Tolerated exceptions, as a share of the rows outside the derived feature's commonest value."""
MIN_COVERAGE = 0.8
"""The share of the derived feature's rows in which its source must have a value."""
MIN_EVIDENCE = 15.0
"""The nats by which a function must shorten the description of a feature, to exclude chance."""
MAX_VALLEY_RATIO = 2.0
"""A threshold is in a density valley if values are this much sparser there than on both sides."""
MIN_KEY_ATTRIBUTES = 3


class _Column(NamedTuple):
    """A feature as one value per row, NaN where it is missing."""

    name: str
    values: Floats
    is_category: bool
    distinct: Floats

    @property
    def is_discrete(self) -> bool:
        return self.is_category or len(self.distinct) <= MAX_SCALE_STEPS


def find_derived_features(
    values: Floats, features: Sequence[tuple[Coder, Block]]
) -> dict[str, str]:
    """Map each feature that is a function of a finer one to that source.

    `values` are distinct encoded rows. Of two equally fine features, a category is the source,
    and otherwise the first.
    """
    if len(values) < MIN_ROWS or not 2 <= len(features) <= MAX_FEATURES:
        return {}
    values = values[np.random.default_rng(0).permutation(len(values))[:MAX_ROWS]]
    columns = []
    for coder, block in features:
        scalars = coder.to_scalars(values[:, block.start : block.stop])
        if scalars is not None and len(distinct := np.unique(scalars[~np.isnan(scalars)])) > 1:
            columns.append(_Column(coder.name, scalars, coder.kind == "category", distinct))
    columns.sort(key=lambda column: (-len(column.distinct), not column.is_category))
    dependants = {
        source.name: [target.name for target in targets if _is_function(target, source)]
        for source, targets in _iter_candidates(columns)
    }
    sources: dict[str, str] = {}
    for column in columns:
        if column.name not in sources and not _is_entity_key(column, dependants):
            sources = dict.fromkeys(dependants[column.name], column.name) | sources
    return sources


def _iter_candidates(columns: list[_Column]) -> Iterator[tuple[_Column, list[_Column]]]:
    """Yield each column with the later ones that rarely change, or never turn, in its order."""
    matrix = np.array([column.values for column in columns])
    is_discrete = np.array([column.is_discrete for column in columns])
    level_counts = np.array([len(column.distinct) for column in columns])
    chance_counts = _count_changes(matrix)
    for index, source in enumerate(columns):
        order = np.argsort(source.values, kind="stable")[: np.isfinite(source.values).sum()]
        later = matrix[index + 1 :, order]
        piece_counts = level_counts[index] if source.is_category else level_counts[index + 1 :]
        expected = chance_counts[index + 1 :]
        limits = np.minimum(piece_counts + 5 * MAX_ERROR_SHARE * expected, expected / 2)
        is_candidate = _count_changes(later) < limits
        if not source.is_category:
            is_step = np.diff(source.values[order]) > 0
            before, after = later[:, :-1][:, is_step], later[:, 1:][:, is_step]
            is_monotone = ~((after > before).any(axis=1) & (after < before).any(axis=1))
            is_candidate = np.where(is_discrete[index + 1 :], is_candidate, is_monotone)
        yield source, [columns[index + 1 + offset] for offset in np.flatnonzero(is_candidate)]


def _count_changes(matrix: Floats) -> Ints:
    """Count, in each row of `matrix`, the adjacent non-NaN entries that differ."""
    before, after = matrix[:, :-1], matrix[:, 1:]
    return ((before < after) | (before > after)).sum(axis=1)


def _is_entity_key(column: _Column, dependants: dict[str, list[str]]) -> bool:
    """Return whether `column` names entities, such as products, that have several attributes.

    Unlike the tiers of a hierarchy, the attributes do not determine each other. They alone say
    which entities are similar, so they stay.
    """
    names = set(dependants[column.name])
    attributes = names.difference(*(dependants[name] for name in names))
    has_many_levels = column.is_category and len(column.distinct) > MAX_SCALE_STEPS
    return has_many_levels and len(attributes) >= MIN_KEY_ATTRIBUTES


def _is_function(target: _Column, source: _Column) -> bool:
    """Return whether `target` groups the levels of `source`, cuts it into bands, or rescales it."""
    has_target = ~np.isnan(target.values)
    rows = has_target & ~np.isnan(source.values)
    if rows.sum() < max(MIN_ROWS, MIN_COVERAGE * has_target.sum()):
        return False
    x, y = source.values[rows], target.values[rows]
    if not (source.is_category or target.is_discrete):
        return _is_monotone_function(y, x)
    x_codes, y_codes = (np.unique(side, return_inverse=True)[1] for side in (x, y))
    if not source.is_category:
        return 2 * len(target.distinct) < len(x) and _is_step_function(y_codes, x, x_codes)
    # A measurement per level, such as a country's population, is no code and adds a geometry.
    is_code = len(target.distinct) == len(source.distinct) == np.ptp(target.distinct) + 1
    if not (target.is_discrete or is_code):
        return False
    counts = np.zeros((x_codes.max() + 1, y_codes.max() + 1))
    np.add.at(counts, (x_codes, y_codes), 1)
    return _is_explained(y_codes, counts.argmax(axis=1)[x_codes], len(counts), 0)


def _is_monotone_function(y: Floats, x: Floats) -> bool:
    """Return whether `y` only rises or only falls with `x`, and few values of `x` have two."""
    pair_count = len(np.unique(x + 1j * y))
    if len(np.unique(y)) <= MAX_SCALE_STEPS or pair_count > 1.1 * len(np.unique(x)):
        return False
    return any(np.array_equal(side[np.lexsort((side, x))], np.sort(side)) for side in (y, -y))


def _is_step_function(labels: Ints, x: Floats, x_ranks: Ints) -> bool:
    """Return whether thresholds on `x` give `labels`; one label may recur, as night does."""
    from sklearn.tree import DecisionTreeClassifier

    tree = DecisionTreeClassifier(max_leaf_nodes=int(labels.max()) + 2, random_state=0)
    predicted = tree.fit(x_ranks[:, None], labels).predict(x_ranks[:, None])
    cuts = np.flatnonzero(np.diff(predicted[np.argsort(x_ranks)])) + 1
    is_explained = _is_explained(labels, predicted, len(cuts) + 1, len(cuts))
    return is_explained and not _are_cuts_in_valleys(x, cuts)


def _is_explained(labels: Ints, predicted: Ints, piece_count: int, cut_count: int) -> bool:
    """Return whether a piecewise constant prediction has few errors, and is no coincidence."""
    counts, row_count = np.bincount(labels), len(labels)
    information = counts @ np.log(row_count / counts)
    cost = piece_count * information / row_count + cut_count * np.log(row_count)
    is_accurate = (labels != predicted).sum() <= MAX_ERROR_SHARE * (row_count - counts.max())
    return bool(is_accurate and information - cost >= MIN_EVIDENCE)


def _are_cuts_in_valleys(x: Floats, cuts: Ints) -> bool:
    """Return whether at least half of `cuts`, indices into sorted `x`, lie in density valleys.

    A label that changes there is independent evidence of clusters; bands cut through a continuum.
    """
    x = x / np.abs(x).max()
    step = np.diff(np.unique(x)).min()
    x = np.sort(x + step * np.random.default_rng(0).random(len(x)))  # removes the ties of counts
    starts, stops = np.r_[0, cuts], np.r_[cuts, len(x)]
    sizes = stops - starts
    first, last = starts + sizes // 4, stops - 1 - sizes // 4
    band_spacings = (x[last] - x[first]) / np.maximum(last - first, 1)
    radii = np.minimum(sizes[:-1], sizes[1:]) // 10 + 1
    cut_spacings = (x[cuts + radii - 1] - x[cuts - radii]) / (2 * radii - 1)
    limits = MAX_VALLEY_RATIO * np.maximum(band_spacings[:-1], band_spacings[1:])
    return bool(np.mean(cut_spacings > limits) >= 0.5)
