"""Discretisation of the features at round thresholds, shared by rules and cluster names."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Bools, Floats, Ints, sum_by_group
from ensemble_lib.core.numerics.groups import compute_cluster_means
from ensemble_lib.fitting.fit_result import Fit
from ensemble_lib.preprocessing.features.coders import CategoryCoder, Coder, VectorCoder
from ensemble_lib.preprocessing.features.ordinals import OrdinalCoder
from ensemble_lib.preprocessing.features.tags import TagCoder
from ensemble_lib.preprocessing.features.texts import TextCoder
from ensemble_lib.preprocessing.features.time_of_day import (
    HOURS_PER_DAY,
    TimeOfDayCoder,
    decode_hours,
)
from ensemble_lib.reporting.explanation.row_sampling import RowSubset

N_QUANTILES = 32
MAX_COLUMNS = 40
"""Columns that names and rules can choose from."""
MAX_VECTOR_LENGTH = 16
"""The entries of a longer vector, such as an embedding, are not individually interpretable."""
_STEP_FACTORS = np.array([1000, 500, 100, 50, 10, 5, 1, 0.5, 0.1])
"""Rounding steps, coarsest first, as multiples of an interval's order of magnitude."""


class BinnedColumn(NamedTuple):
    """A numeric or categorical column, one entry of a short vector, or one tag."""

    coder: Coder
    name: str
    start: int
    """Index of its first column in the labelled sample's `values`."""
    thresholds: Floats = np.empty(0)
    """Bin i of a numeric column is the interval (thresholds[i - 1], thresholds[i]].

    A time of day's bins are closed on the left instead, so that 09:00 goes with 09:00:30.
    """
    steps: Floats = np.empty(0)
    """The rounding step of which each threshold is a multiple."""
    entry: int = 0
    """Its index among the entries of a vector, or among the tags."""

    @property
    def levels(self) -> list[str]:
        """A category's levels; empty for a numeric column."""
        return self.coder.levels if isinstance(self.coder, CategoryCoder) else []

    @property
    def n_bins(self) -> int:
        """The number of bins, without that for missing values."""
        return len(self.levels) or len(self.thresholds) + 1

    @property
    def value_slice(self) -> slice:
        """Its columns in the labelled sample's `values`."""
        return slice(
            self.start, self.start + (1 if _has_entries(self.coder) else len(self.coder.names))
        )

    def read_numbers(self, values: Floats) -> Floats:
        """Return one number for each row of the sample's `values`; hours for a time of day."""
        columns = values[:, self.value_slice]
        return decode_hours(columns) if isinstance(self.coder, TimeOfDayCoder) else columns[:, 0]


@dataclass(frozen=True)
class Bins:
    columns: list[BinnedColumn]

    @cached_property
    def width(self) -> int:
        """The largest bin count of a column, plus a last bin for missing values."""
        return max(column.n_bins for column in self.columns) + 1

    @cached_property
    def is_category(self) -> Bools:
        """A mask of the categorical columns."""
        return np.array([bool(column.levels) for column in self.columns])

    def find_cells(self, values: Floats) -> Ints:
        """Return rows × columns: each value's flat index in a histogram of columns × `width`."""
        cells = np.empty((len(values), len(self.columns)), np.intp)
        for index, column in enumerate(self.columns):
            block = values[:, column.value_slice]
            if column.levels:
                bins = block.argmax(axis=1)
            else:
                is_time = isinstance(column.coder, TimeOfDayCoder)
                numbers = column.read_numbers(values)
                bins = np.searchsorted(column.thresholds, numbers, "right" if is_time else "left")
            bins[np.isnan(block[:, 0])] = self.width - 1
            cells[:, index] = bins
        offsets = self.width * np.arange(len(self.columns))
        return cells + offsets

    def to_bin_indices(self, cells: Ints) -> Ints:
        """Convert the result of `find_cells` to bin indices, columns × rows."""
        return np.ascontiguousarray(cells.T % self.width)

    def compute_histogram(self, cells: Ints, weights: Floats) -> Floats:
        """Return the total row weight in each bin, columns × `width`."""
        n_columns = len(self.columns)
        totals = sum_by_group(cells.ravel(), weights.repeat(n_columns), n_columns * self.width)
        return totals.reshape(n_columns, self.width)


def is_opaque_vector(coder: Coder) -> bool:
    """Return True for a text, or a reduced or long vector: their entries are not interpretable."""
    if isinstance(coder, TextCoder):
        return True
    return isinstance(coder, VectorCoder) and (coder.reduced or coder.size > MAX_VECTOR_LENGTH)


def _has_entries(coder: Coder) -> bool:
    """Return whether each encoded column is binned separately."""
    return isinstance(coder, VectorCoder | TagCoder)


def fit_bins(fit: Fit, rows: RowSubset) -> Bins:
    """Discretise the interpretable features of nonzero weight, at most `MAX_COLUMNS` of them."""
    encoder, columns = fit.model.encoder, []
    for coder, block in zip(encoder.coders, encoder.blocks, strict=True):
        if coder.weight and not is_opaque_vector(coder):
            names = coder.names if _has_entries(coder) else [coder.name]
            columns += [
                BinnedColumn(coder, name, block.start + i, entry=i) for i, name in enumerate(names)
            ]
    if len(columns) > MAX_COLUMNS:
        columns = _select_informative_columns(fit, rows, columns)
    sample_values = fit.labelled_sample.values[rows.indices] if columns else np.empty(0)
    for index, column in enumerate(columns):
        if isinstance(coder := column.coder, OrdinalCoder):
            midpoints = (coder.positions[:-1] + coder.positions[1:]) / 2
            columns[index] = column._replace(
                thresholds=midpoints, steps=np.full_like(midpoints, np.inf)
            )
        elif not column.levels:
            values = column.read_numbers(sample_values)
            thresholds, steps = _choose_thresholds(values, rows.clusters)
            if isinstance(coder, TimeOfDayCoder):
                minutes, firsts = np.unique(np.ceil((thresholds * 60).round(6)), return_index=True)
                is_inside = (minutes > 0) & (minutes < HOURS_PER_DAY * 60)
                thresholds, steps = minutes[is_inside] / 60, steps[firsts[is_inside]]
            columns[index] = column._replace(thresholds=thresholds, steps=steps)
    return Bins(columns)


def compute_overall_means(values: Floats, weights: Floats) -> Floats:
    """Return the weighted mean of each column, 1 × columns, ignoring NaN."""
    return compute_cluster_means(values, weights, np.zeros(len(values), int), 1)


def _select_informative_columns(
    fit: Fit, rows: RowSubset, columns: list[BinnedColumn]
) -> list[BinnedColumn]:
    """Return `MAX_COLUMNS` columns: each cluster's most shifted one, then its second, and so on."""
    values, weights = fit.labelled_sample.values[rows.indices], rows.weights
    with np.errstate(all="ignore"):
        values = values - compute_overall_means(values, weights)
        values /= compute_overall_means(np.abs(values), weights)
    means = compute_cluster_means(values, weights, rows.clusters, fit.model.k + 1)
    shifts = np.nan_to_num(np.abs(means[:-1]))
    scores = np.column_stack([shifts[:, column.value_slice].max(axis=1) for column in columns])
    order = np.argsort(-scores, axis=1, kind="stable")
    best_ranks = np.argsort(order, axis=1).min(axis=0)
    totals = scores.sum(axis=0)
    selected = np.lexsort((-totals, best_ranks))[:MAX_COLUMNS]
    return [columns[index] for index in np.sort(selected)]


def _choose_thresholds(values: Floats, clusters: Ints) -> tuple[Floats, Floats]:
    """Return round thresholds between adjacent quantiles and cluster extremes, and their steps."""
    n_present = np.count_nonzero(~np.isnan(values))
    order = np.argsort(values, kind="stable")[:n_present]
    values, clusters = values[order], clusters[order]
    edges = distinct = np.unique(values)
    if len(distinct) > 2 * N_QUANTILES:
        firsts = np.unique(clusters, return_index=True)[1]
        lasts = len(values) - 1 - np.unique(clusters[::-1], return_index=True)[1]
        extremes = np.unique(values[np.append(firsts, lasts)])
        parts = [_select_quantiles(values), _select_quantiles(extremes), distinct[:2]]
        edges = np.unique(np.concatenate(parts))
    low, high = edges[:-1], edges[1:]
    # In an interval that contains no value, the threshold keeps a margin from both ends.
    is_empty = np.diff(np.searchsorted(distinct, edges)) == 1
    margin = high / 5 - low / 5
    margin *= is_empty
    thresholds, steps = _find_roundest_numbers(low + margin, high - margin)
    if np.array_equal(distinct, np.floor(distinct)):
        thresholds, steps = np.floor(thresholds), np.maximum(steps, 1)
    if len(thresholds) and values[0] == values[1] == 0:  # zero or not is the simplest condition
        thresholds[0], steps[0] = 0, np.inf
    # A float32 column's 0.1 differs from the literal 0.1, and engines compare the two differently.
    as_float32 = thresholds.clip(-1e38, 1e38).astype(np.float32)
    is_ambiguous = (as_float32 != thresholds) & np.isin(as_float32, distinct)
    is_inside = (thresholds >= low) & (thresholds < high)
    is_valid = is_inside & ~is_ambiguous
    return thresholds[is_valid], steps[is_valid]


def _select_quantiles(sorted_values: Floats) -> Floats:
    """Return `N_QUANTILES` + 1 evenly spaced elements, including the first and the last."""
    positions = np.linspace(0, len(sorted_values) - 1, N_QUANTILES + 1)
    return sorted_values[positions.round().astype(int)]


def _find_roundest_numbers(low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """Return the roundest number in each interval [`low`, `high`], and its rounding step."""
    widths = np.maximum(high - low, 1e-300)
    exponents = np.floor(np.log10(widths))
    steps = 10.0 ** exponents[:, None] * _STEP_FACTORS
    with np.errstate(over="ignore", invalid="ignore"):
        midpoints = low / 2 + high / 2
        multiples = np.rint(midpoints[:, None] / steps)
        rounded = multiples * steps
    is_inside = (rounded >= low[:, None]) & (rounded <= high[:, None])
    coarsest = np.arange(len(low)), is_inside.argmax(axis=1)
    has_multiple, roundest = is_inside[coarsest], rounded[coarsest]
    numbers = np.where(has_multiple, roundest, low)
    # 3 × 0.1 is not the double nearest to 0.3.
    exact = [float(f"{number:.15g}") + 0.0 for number in numbers.tolist()]
    return np.array(exact), steps[coarsest]
