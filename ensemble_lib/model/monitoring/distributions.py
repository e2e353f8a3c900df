"""The features' distributions as histograms, whose counts can be merged in any order."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints, compute_weighted_quantile, divide_or_default
from ensemble_lib.core.serialization import stored
from ensemble_lib.preprocessing.features.coders import Coder
from ensemble_lib.preprocessing.features.encoding import EncodedRows, Encoder
from ensemble_lib.preprocessing.features.tags import TagCoder
from ensemble_lib.preprocessing.features.texts import TextCoder
from ensemble_lib.preprocessing.features.time_of_day import TimeOfDayCoder, decode_hours
from ensemble_lib.preprocessing.sampling.subsample import draw_priority_sample

BINS = 32
MAX_VECTOR_ENTRIES = 16
"""Entries of a vector that get a histogram, evenly spaced."""
MAX_TAGS = 64
"""The commonest tags of a column get a histogram."""
MAX_QUANTILE_ROWS = 4_000
MAX_PAIRED_FEATURES = 64
"""Numeric features whose pairwise correlations are monitored; the first are taken."""


@stored("histogram")
@dataclass(frozen=True)
class Histogram:
    """The counts of a number, a category, a time of day or one entry of a vector."""

    feature: str
    start: int
    stop: int
    """Its columns among the encoded ones."""
    edges: Floats | None
    """Ascending values of a number; None for a category."""
    counts: Floats
    """For a number, the rows below the first edge, on it, between it and the next, and so on.
    For a category, those of each level and then of all others. Last come the missing."""

    def count_rows(self, rows: EncodedRows, weights: Floats | None = None) -> Floats:
        """Return the counts of `rows` in these bins; integers unless there are `weights`."""
        values = rows.values[:, self.start : self.stop]
        if self.edges is None:
            missing = np.isnan(values[:, 0])
            mask = [*(values.T == 1), missing & rows.unseen, missing & ~rows.unseen]
            totals = [
                np.count_nonzero(level_mask) if weights is None else weights @ level_mask
                for level_mask in mask
            ]
            return np.array(totals, np.float64)
        # Sorting float32 values is several times as fast as finding each value's bin.
        column, edges = (
            _to_centred_float32(_to_numbers(values), self.edges),
            _to_centred_float32(self.edges, self.edges),
        )
        order = None if weights is None else np.argsort(column)
        column = np.sort(column) if order is None else column[order]
        ends = np.column_stack([column.searchsorted(edges), column.searchsorted(edges, "right")])
        bounds: Ints = np.r_[0, ends.ravel(), column.searchsorted(np.float32("nan")), len(column)]
        if weights is None:
            return np.diff(bounds).astype(float)
        cumulative = np.cumsum(weights[order])
        return np.diff(np.r_[0, cumulative][bounds])


@stored("pairs", column_indices="places", medians="middles")
@dataclass(frozen=True)
class PairCounts:
    """Joint counts of numeric features, which reveal a swap of two with similar distributions."""

    features: list[str]
    column_indices: Ints
    """Among the encoded columns."""
    medians: Floats
    """For each, a value that about half of its rows were above."""
    counts: Floats
    """The rows above the medians of both of two features. An extra last one is always above."""

    @classmethod
    def from_histograms(cls, histograms: list[Histogram]) -> Self:
        """Build zero counts, with each median taken from its histogram's edges."""
        medians = []
        for part in histograms:
            assert part.edges is not None
            cumulative = part.counts[:-1].cumsum()
            medians.append(part.edges[np.abs(cumulative[1::2] - cumulative[-1] / 2).argmin()])
        indices, counts = [part.start for part in histograms], np.zeros((len(medians) + 1,) * 2)
        return cls(
            [part.feature for part in histograms], np.array(indices, int), np.array(medians), counts
        )

    def count_rows(self, rows: EncodedRows, weights: Floats | None = None) -> Floats:
        """Return the joint counts of `rows`, shaped as `counts`."""
        above = np.ones((len(self.column_indices) + 1, len(rows.values)), np.float32)
        for mask, index, median in zip(above, self.column_indices, self.medians, strict=False):
            mask[:] = rows.values[:, index] > median
        return ((above if weights is None else above * weights) @ above.T).astype(float)

    @property
    def correlations(self) -> Floats:
        """The correlations between the above-median indicators; 0 where one is constant."""
        shares = self.counts / (self.counts[-1, -1] or 1)
        covariances = shares[:-1, :-1] - np.outer(shares[-1, :-1], shares[-1, :-1])
        deviations = np.sqrt(covariances.diagonal().clip(0))
        return divide_or_default(covariances, np.outer(deviations, deviations).round(9))


@stored("distributions")
@dataclass(frozen=True)
class Distributions:
    """Histograms and pair counts of all features. Weights are in units of observed rows."""

    histograms: list[Histogram]
    pairs: PairCounts
    n_rows: float
    """The effective row count for significance tests."""

    @classmethod
    def fit(cls, encoder: Encoder, rows: EncodedRows, weights: Floats) -> Self:
        """Choose the bins from `rows`, and count `rows` in them."""
        drawn, drawn_weights = draw_priority_sample(
            weights, MAX_QUANTILE_ROWS, np.random.default_rng(0)
        )
        histograms, no_counts = [], np.empty(0)
        for coder, block in zip(encoder.coders, encoder.blocks, strict=True):
            if not block.weight:
                continue
            if block.kind == "category":
                histograms.append(Histogram(block.name, block.start, block.stop, None, no_counts))
                continue
            if isinstance(coder, TimeOfDayCoder):
                hours = decode_hours(rows.values[drawn, block.start : block.stop])
                edges = _choose_edges(hours, drawn_weights)
                histograms.append(Histogram(block.name, block.start, block.stop, edges, no_counts))
                continue
            indices = np.arange(block.start, block.stop)
            for index in _select_monitored_columns(coder, indices).tolist():
                edges = _choose_edges(rows.values[drawn, index], drawn_weights)
                histograms.append(Histogram(block.name, index, index + 1, edges, no_counts))
        histograms = [replace(part, counts=part.count_rows(rows, weights)) for part in histograms]
        numbers = {block.name for block in encoder.blocks if block.kind == "number"}
        pairs = PairCounts.from_histograms(
            [h for h in histograms if h.feature in numbers][:MAX_PAIRED_FEATURES]
        )
        pairs = replace(pairs, counts=pairs.count_rows(rows, weights))
        return cls(histograms, pairs, float(weights.sum()))

    def count_rows(self, rows: EncodedRows, weights: Floats | None = None) -> Self:
        """Return the distributions of `rows` in the same bins, without rows that have no value."""
        if np.isnan(rows.values[:, 0]).any():
            usable = ~np.isnan(rows.values).all(axis=1) | rows.unseen
            if not usable.all():
                rows = EncodedRows(rows.values[usable], rows.unseen[usable])
                weights = None if weights is None else weights[usable]
        if not len(rows.values):
            return self.with_zero_counts()
        n_rows = len(rows.values) if weights is None else float(weights.sum())
        return self._with_counts([part.count_rows(rows, weights) for part in self._parts], n_rows)

    def with_zero_counts(self) -> Self:
        return self._with_counts([0 * part.counts for part in self._parts], 0)

    def merge(self, other: Self) -> Self:
        """Return the sum of two distributions with the same bins."""
        parts = zip(self._parts, other._parts, strict=True)
        return self._with_counts(
            [part.counts + other_part.counts for part, other_part in parts],
            self.n_rows + other.n_rows,
        )

    @property
    def _parts(self) -> list[Histogram | PairCounts]:
        """The histograms, then the pair counts."""
        return [*self.histograms, self.pairs]

    def _with_counts(self, counts: list[Floats], n_rows: float) -> Self:
        """Return a copy with `counts`, one array for each of `_parts`."""
        histograms = [replace(h, counts=c) for h, c in zip(self.histograms, counts, strict=False)]
        return type(self)(histograms, replace(self.pairs, counts=counts[-1]), n_rows)


def _select_monitored_columns(coder: Coder, indices: Ints) -> Ints:
    """Return the commonest tags, a text's leading components, or evenly spaced vector entries."""
    if isinstance(coder, TagCoder | TextCoder):
        return indices[: MAX_TAGS if isinstance(coder, TagCoder) else MAX_VECTOR_ENTRIES]
    return indices[:: math.ceil(len(indices) / MAX_VECTOR_ENTRIES)]


def _to_numbers(columns: Floats) -> Floats:
    """Return the only one of `columns`; two are a time of day, which gives its hours."""
    return columns[:, 0] if columns.shape[1] == 1 else decode_hours(columns)


def _choose_edges(column: Floats, weights: Floats) -> Floats:
    """Return distinct bin edges: 0, and quantiles of all values and of the non-median ones."""
    known, shares = ~np.isnan(column), (np.arange(BINS) + 0.5) / BINS
    if not known.any():
        return np.zeros(1)
    edges = compute_weighted_quantile(column[known], weights[known], shares)
    if (rest := known & (column != edges[BINS // 2])).any():
        edges = np.append(
            edges, compute_weighted_quantile(column[rest], weights[rest], shares[2::4])
        )
    edges = np.unique(np.append(edges, 0))  # 0 is the commonest value of a broken column
    while len(kept := np.unique(_to_centred_float32(edges, edges), return_index=True)[1]) < len(
        edges
    ):
        edges = edges[kept]
    return edges


def _to_centred_float32(values: Floats, edges: Floats) -> Floats:
    """Return `values` minus the middle edge as float32, so that large values stay distinct."""
    with np.errstate(over="ignore"):
        return (values - edges[len(edges) // 2]).astype(np.float32)
