"""A name for each cluster, made of phrases about the columns that distinguish it."""

from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from ensemble_lib.core.arrays import Bools, Floats, Ints, compute_weighted_quantile
from ensemble_lib.fitting.fit_result import Fit
from ensemble_lib.preprocessing.features.coders import NumberCoder
from ensemble_lib.preprocessing.features.ordinals import OrdinalCoder
from ensemble_lib.preprocessing.features.tags import TagCoder
from ensemble_lib.preprocessing.features.time_of_day import (
    TimeOfDayCoder,
    centre_hours,
    format_hours,
)
from ensemble_lib.reporting.explanation.bins import BinnedColumn, Bins
from ensemble_lib.reporting.explanation.directions import (
    DATE_DIRECTION_WORDS,
    DIRECTION_WORDS,
    MAX_MID_RANK_SHIFT,
    DirectionFinder,
)
from ensemble_lib.reporting.explanation.records import (
    MAX_EXTRA_PHRASES,
    MIN_DESCRIBED_ROWS,
    PHRASES_PER_NAME,
    TRUE_LEVELS,
    build_unique_names,
)
from ensemble_lib.reporting.explanation.row_sampling import (
    RowSubset,
    find_describable_clusters,
    to_row_counts,
)

TARGET_COVERAGE = 0.85
"""Approximate share of a cluster's rows that a phrase holds for."""
MIN_CONTRAST = 0.25
"""A phrase's coverage of its cluster, minus its coverage of the other rows."""
EXCLUDED_ROW_WEIGHT = 0.15
"""Factor on the weight of another cluster's row for each phrase that excludes it."""
MID_PHRASE_WEIGHT = 0.85
"""Factor on the score of a 'mid' phrase, which is less informative than 'high' or 'low'."""
MAX_NAMED_TAGS = 3
MIN_TAG_CONTRAST = 0.1
"""A named tag's share of its cluster's rows, minus its share of the other rows."""
MAX_LABEL_LENGTH = 40
"""Characters of a column name or a level."""
_FALSE_LEVELS = frozenset({"no", "n", "false", "0", "none"})


def generate_cluster_names(
    fit: Fit, bins: Bins, rows: RowSubset, keywords: dict[int, list[str]], numbers: Ints
) -> list[str]:
    """Return a unique name for each cluster index; a text feature's `keywords` come first.

    `numbers` are those of `fit`, followed by any clusters that only `keywords` can name.
    """
    phrases: list[list[str]] = [[] for _ in numbers]
    if bins.columns and fit.model.k > 1:
        generator = _PhraseGenerator(fit, bins, rows)
        describable = np.flatnonzero(find_describable_clusters(fit))
        max_phrases = PHRASES_PER_NAME + MAX_EXTRA_PHRASES
        for cluster in np.intersect1d(describable, rows.clusters):
            found = chain(generator.iter_tag_phrases(cluster), generator.iter_phrases(cluster))
            phrases[cluster] = list(islice(found, max_phrases))
    for cluster, words in keywords.items():
        leading = PHRASES_PER_NAME - 1  # leaves room for another feature
        phrases[cluster] = words[:leading] + phrases[cluster] + words[leading:]
    return build_unique_names(phrases, numbers.tolist())


def abbreviate_number(value: float, spread: float) -> str:
    """Format `value` to about a tenth of itself or of its column's `spread`: 72k, 1975, 0.35."""
    tolerance = max(min(spread or np.inf, abs(value)), spread / 10) / 20
    if tolerance:
        step = 10.0 ** np.floor(np.log10(2 * tolerance))
        value = float(f"{round(value / step) * step:.15g}")
        for size, suffix in ((1e9, "bn"), (1e6, "M"), (1e3, "k")):
            if 1e12 > abs(value) >= max(size, 1e4) and step >= size / 100:
                return f"{value / size:.6g}{suffix}"
    return f"{value + 0.0:.12g}"


class _PhraseGenerator:
    """Generates the phrases of cluster names from the histograms of `rows` in `bins`."""

    def __init__(self, fit: Fit, bins: Bins, rows: RowSubset) -> None:
        self.bins, self.rows, self.directions = bins, rows, DirectionFinder(fit)
        self.row_counts = to_row_counts(fit, rows.weights)
        values = fit.labelled_sample.values[rows.indices]
        self.cells = bins.find_cells(values)
        self.values = np.column_stack([column.read_numbers(values) for column in bins.columns])
        self.overall_shares = bins.compute_histogram(self.cells, rows.weights / rows.weights.sum())
        present_shares = _normalise_present_bins(self.overall_shares)
        self.bin_ranks = present_shares.cumsum(axis=1) - present_shares / 2
        self._summary_cache: dict[int, tuple[float, bool, float]] = {}
        encoder = fit.model.encoder
        self.tag_columns = [
            (coder, values[:, block.start : block.stop] == 1)
            for coder, block in zip(encoder.coders, encoder.blocks, strict=True)
            if isinstance(coder, TagCoder) and coder.weight
        ]

    def iter_tag_phrases(self, cluster: int) -> Iterator[str]:
        """Yield the most overrepresented tags of each tag column that distinguishes `cluster`.

        Tags are named together, as each alone covers only a part of a cluster.
        """
        in_cluster, weights = self.rows.clusters == cluster, self.rows.weights
        if in_cluster.all():
            return
        totals = np.where(in_cluster, weights @ in_cluster, -weights @ ~in_cluster)
        signed_shares = weights / totals
        for coder, has_tag in self.tag_columns:
            contrasts = (signed_shares @ has_tag).round(9)
            best = np.argsort(-contrasts, kind="stable")[:MAX_NAMED_TAGS]
            best = best[contrasts[best] >= max(MIN_TAG_CONTRAST, contrasts.max() / 3)]
            name, absent = _truncate_label(coder.name), int(contrasts.argmin())
            if signed_shares @ has_tag[:, best].any(axis=1) >= MIN_CONTRAST:
                yield f"{name}: {' / '.join(_truncate_label(coder.levels[i]) for i in best)}"
            elif -contrasts[absent] >= 2 * MIN_CONTRAST:
                yield f"{name} without {_truncate_label(coder.levels[absent])}"

    def iter_phrases(self, cluster: int) -> Iterator[str]:
        """Yield phrases greedily: each best separates `cluster` from the rows not yet excluded."""
        in_cluster, weights = self.rows.clusters == cluster, self.rows.weights
        if in_cluster.all():
            return
        cluster_weights = weights[in_cluster]
        other_weights: Floats = weights * ~in_cluster
        row_shares = cluster_weights / cluster_weights.sum()
        shares = self.bins.compute_histogram(self.cells[in_cluster], row_shares)
        typical_bins, directions = self._find_typical_bins(shares)
        is_covered = typical_bins.ravel()[self.cells]
        is_mid = (directions == 0) & ~self.bins.is_category
        preferences = np.where(is_mid, MID_PHRASE_WEIGHT, 1)
        coverage = (shares * typical_bins).sum(axis=1)

        def compute_contrasts(row_weights: Floats) -> Floats:
            covered_weights: Floats = np.einsum("i,ij->j", row_weights, is_covered)
            return coverage - covered_weights / row_weights.sum()

        is_available = (compute_contrasts(other_weights) >= MIN_CONTRAST) & (coverage > 0.5)
        is_available &= [not isinstance(one.coder, TagCoder) for one in self.bins.columns]
        used_masks: list[Bools] = []
        while is_available.any():
            contrasts = compute_contrasts(other_weights)
            scores = np.where(is_available, contrasts * preferences, -1)
            best = int(scores.round(9).argmax())
            is_available[best] = False
            if contrasts[best] < MIN_CONTRAST / 2:
                return
            mask = is_covered[:, best]
            if any(np.array_equal(mask, used) for used in used_masks):
                continue
            if phrase := self._format_phrase(best, cluster, typical_bins[best]):
                yield phrase
                used_masks.append(mask)
                other_weights[~mask] *= EXCLUDED_ROW_WEIGHT

    def _find_typical_bins(self, shares: Floats) -> tuple[Bools, Ints]:
        """Return the bins that each column's phrase would cover, given a cluster's histogram.

        Also returns each column's direction: -1 for low, 0 for mid and 1 for high.
        """
        present_shares, overall = _normalise_present_bins(shares), self.overall_shares[:, :-1]
        rank_shifts = (present_shares * self.bin_ranks).sum(axis=1) - 0.5
        is_shifted = np.abs(rank_shifts) > MAX_MID_RANK_SHIFT
        directions = np.sign(rank_shifts).astype(int) * is_shifted
        cumulative = present_shares.cumsum(axis=1)
        in_lower_tail = cumulative <= 1 - TARGET_COVERAGE
        in_upper_tail = cumulative - present_shares >= TARGET_COVERAGE
        is_excluded = in_lower_tail & (directions >= 0)[:, None]
        is_excluded |= in_upper_tail & (directions <= 0)[:, None]
        typical = ~is_excluded
        # Where most rows share an extreme value, a cluster in the middle is also at that extreme.
        has_rows_below = (overall * in_lower_tail).any(axis=1)
        has_rows_above = (overall * in_upper_tail).any(axis=1)
        mid_directions = has_rows_below.astype(int) - has_rows_above
        directions = np.where(directions == 0, mid_directions, directions)
        for index in np.flatnonzero(self.bins.is_category).tolist():
            typical[index] = _find_typical_levels(present_shares[index], overall[index])
        for index, column in enumerate(self.bins.columns):
            if isinstance(column.coder, TimeOfDayCoder):
                typical[index] = _find_typical_arc(present_shares[index], overall[index])
                directions[index] = 1  # no arc is a mere middle
        is_mostly_missing = shares[:, -1:] > TARGET_COVERAGE
        typical &= ~is_mostly_missing
        return np.hstack([typical, is_mostly_missing]), directions

    def _summarise_column(self, index: int) -> tuple[float, bool, float]:
        """Return a column's minimum, whether it has only 0 and 1, and its interdecile range."""
        if index not in self._summary_cache:
            values = self.values[:, index]
            values = values[~np.isnan(values)]
            minimum, low, high = np.quantile(values, [0, 0.1, 0.9]).tolist()
            self._summary_cache[index] = minimum, bool(np.isin(values, (0, 1)).all()), high - low
        return self._summary_cache[index]

    def _format_phrase(self, index: int, cluster: int, typical_bins: Bools) -> str | None:
        """Return the phrase about column `index`; None for too few values or a mixed 0/1 flag."""
        column = self.bins.columns[index]
        name, values = _truncate_label(column.name), self.values[:, index]
        if typical_bins[-1]:
            return f"{name} missing"
        if column.levels:
            return _format_category_phrase(column, typical_bins[: column.n_bins])
        rows = (self.rows.clusters == cluster) & ~np.isnan(values)
        if self.row_counts[rows].sum() < MIN_DESCRIBED_ROWS:
            return None
        if isinstance(column.coder, OrdinalCoder):
            return _format_ordinal_phrase(name, column.coder.levels, typical_bins[: column.n_bins])
        quantiles = np.array([1 - TARGET_COVERAGE, 0.5, TARGET_COVERAGE])
        weights = self.rows.weights[rows]
        if isinstance(column.coder, TimeOfDayCoder):
            hours = centre_hours(values[rows], weights)
            arc = compute_weighted_quantile(hours, weights, np.array([0.1, 0.9]))
            return f"{name} {' to '.join(dict.fromkeys(map(format_hours, arc)))}"
        low, median, high = compute_weighted_quantile(values[rows], weights, quantiles)
        minimum, is_flag, spread = self._summarise_column(index)
        if minimum == high == 0:
            return f"no {name}"
        if is_flag:
            return name if low == 1 else None
        direction = self.directions.find_direction(cluster, column.start)
        if isinstance(coder := column.coder, NumberCoder) and coder.dates:
            date = np.datetime64(int(median), "D").astype("M8[M]" if spread > 300 else "M8[D]")
            return f"{DATE_DIRECTION_WORDS[direction]} {name} ({date})"
        unit = " s" if isinstance(coder, NumberCoder) and coder.durations else ""
        amount = abbreviate_number(median, spread) + unit
        if low == high and not direction:
            return f"{name}: {amount}"
        return f"{DIRECTION_WORDS[direction]} {name} ({amount})"


def _normalise_present_bins(histogram: Floats) -> Floats:
    """Drop the bin of missing values, and rescale each column's other bins to sum to 1."""
    present = histogram[:, :-1]
    totals: Floats = present.sum(axis=1, keepdims=True)
    return present / totals.clip(1e-12)


def _find_typical_arc(shares: Floats, overall_shares: Floats) -> Bools:
    """Return the cyclic run of bins that has `TARGET_COVERAGE` and the fewest rows overall."""
    bin_count = len(shares)
    runs = (np.arange(bin_count)[:, None] + np.arange(bin_count)) % bin_count  # by their start
    is_needed = shares[runs].cumsum(axis=1) - shares[runs] < TARGET_COVERAGE
    start = (overall_shares[runs] * is_needed).sum(axis=1).round(9).argmin()
    return np.roll(is_needed[start], start)


def _find_typical_levels(shares: Floats, overall_shares: Floats) -> Bools:
    """Return a mask of one level, two, or all but one: whichever has the highest contrast."""
    first, second = np.argsort(-shares, kind="stable")[:2] if len(shares) > 1 else (0, 0)
    levels, excess = np.arange(len(shares)), shares - overall_shares
    masks = [levels == first, np.isin(levels, (first, second)), levels != excess.argmin()]
    # A phrase of one level is the simplest, so the others must beat it clearly.
    scores = [
        excess[mask].sum() * preference if shares[mask].sum() >= TARGET_COVERAGE - 0.1 else 0
        for mask, preference in zip(masks, (1, 0.8, 0.8), strict=True)
    ]
    return masks[int(np.argmax(scores))] & (max(scores) > 0)


def _format_category_phrase(column: BinnedColumn, is_typical: Bools) -> str:
    """Describe the `is_typical` levels: "x: a or b", "x not c", or for a flag "x" or "no x"."""
    name = _truncate_label(column.name)
    levels = [_truncate_label(level) for level in column.levels]
    if is_typical.sum() > 2:
        return f"{name} not {levels[is_typical.argmin()]}"
    typical = [levels[index] for index in np.flatnonzero(is_typical)]
    # Among more than two numeric codes, 0 and 1 do not mean no and yes.
    if len(typical) == 1 and (len(levels) == 2 or not typical[0].isdigit()):
        level, all_levels = typical[0].lower(), {level.lower() for level in levels}
        if level in TRUE_LEVELS and all_levels & _FALSE_LEVELS:
            return name
        if level in _FALSE_LEVELS and (all_levels & TRUE_LEVELS or len(level) > 1):
            return f"no {name}"
    return f"{name}: {' or '.join(typical)}"


def _format_ordinal_phrase(name: str, levels: list[str], is_typical: Bools) -> str:
    """Describe the adjacent `is_typical` levels: "x: a", "x: a or b", or "x: a to d"."""
    typical = [_truncate_label(levels[index]) for index in np.flatnonzero(is_typical)]
    if len(typical) > 2:
        return f"{name}: {typical[0]} to {typical[-1]}"
    return f"{name}: {' or '.join(typical)}"


def _truncate_label(text: str) -> str:
    """Collapse whitespace, and truncate to `MAX_LABEL_LENGTH` characters."""
    text = " ".join(text.split())
    return text if len(text) <= MAX_LABEL_LENGTH else f"{text[: MAX_LABEL_LENGTH - 1]}…"
