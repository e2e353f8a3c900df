"""Column drift: which features have changed since the fit, how much, and in what way."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ensemble_lib.core.arrays import Bools, Floats
from ensemble_lib.core.quoting import format_truncated_list
from ensemble_lib.model.monitoring.distributions import Distributions, Histogram
from ensemble_lib.preprocessing.features.coders import CategoryCoder, Coder, NumberCoder
from ensemble_lib.preprocessing.features.encoding import Encoder
from ensemble_lib.preprocessing.features.ordinals import OrdinalCoder
from ensemble_lib.preprocessing.features.tags import TagCoder
from ensemble_lib.preprocessing.features.texts import TextCoder
from ensemble_lib.preprocessing.features.time_of_day import TimeOfDayCoder, format_hours

DRIFT_WARNING_THRESHOLD = 0.25
"""A column's drift above this gives a warning, and is named in the report."""
Z_SCORE_THRESHOLD = 4.5
"""Significance threshold; high because a table has hundreds of bins, each of which is tested."""
FALSE_ALARM_RATE = 0.001
"""Of `has_significant_change`, for all of its shares together."""
MIN_FULL_WEIGHT_SHARE = 0.04
"""The loss of a level with a smaller share of the rows is weighted down."""
POINT_MASS_SHARE = 0.25
"""A value with this share of the rows masks shifts in the others, which are tested separately."""
MIN_SWAP_EXPLAINED_SHARE = 0.7
"""Swapping two columns back must undo this part of the change in their correlations."""
MAX_NAMED_COLUMNS = 5


class ColumnChange(NamedTuple):
    drift: float
    """From 0 to 1; 0 if the difference is not significant."""
    description: str


def compare_columns(
    encoder: Encoder, baseline: Distributions, current: Distributions
) -> dict[str, ColumnChange]:
    """Return each feature's largest change from `baseline` to `current`, by falling drift."""
    coders = {coder.name: coder for coder in encoder.coders}
    starts = {block.name: block.start for block in encoder.blocks}
    largest: dict[str, ColumnChange] = {}
    for baseline_part, current_part in zip(baseline.histograms, current.histograms, strict=True):
        sides = (
            _BinShares.from_counts(baseline_part.counts, baseline.n_rows),
            _BinShares.from_counts(current_part.counts, current.n_rows),
        )
        known = largest.get(baseline_part.feature, ColumnChange(0, ""))
        coder, entry = (
            coders[baseline_part.feature],
            baseline_part.start - starts[baseline_part.feature],
        )
        changes = [known, *_detect_changes(coder, entry, baseline_part, *sides)]
        largest[baseline_part.feature] = max(changes, key=lambda change: round(change.drift, 2))
    for name, other, drift in _detect_swaps(baseline, current):
        if drift > largest[name].drift:
            largest[name] = ColumnChange(
                drift, f"goes with the other columns as {other!r} did at the fit"
            )
    return dict(sorted(largest.items(), key=lambda item: -item[1].drift))


def find_degenerate_columns(baseline: Distributions, current: Distributions) -> list[str]:
    """Return the features that varied at the fit and are now, significantly, empty or constant."""
    degenerate: dict[str, bool] = {}
    for baseline_part, current_part in zip(baseline.histograms, current.histograms, strict=True):
        before, after = (_count_non_modal_rows(one) for one in (baseline_part, current_part))
        sides = (
            _BinShares.from_counts(before, baseline.n_rows),
            _BinShares.from_counts(after, current.n_rows),
        )
        lost = not after[0] and bool(_test_differences(*sides)[0])
        degenerate[baseline_part.feature] = degenerate.get(baseline_part.feature, True) and lost
    return [name for name, is_degenerate in degenerate.items() if is_degenerate]


def has_significant_change(
    baseline_shares: ArrayLike, shares: ArrayLike, baseline_row_count: float, row_count: float
) -> bool:
    """Test whether any of `shares` differs from its counterpart in `baseline_shares`."""
    baseline = _BinShares(np.clip(baseline_shares, 0, 1), baseline_row_count)
    current = _BinShares(np.clip(shares, 0, 1), row_count)
    z_score = -NormalDist().inv_cdf(FALSE_ALARM_RATE / (2 * len(current.shares)))
    return bool(_test_differences(baseline, current, z_score).any())


def select_drifted_columns(changes: Mapping[str, ColumnChange]) -> dict[str, str]:
    """Return the description of each change above `DRIFT_WARNING_THRESHOLD`, by feature."""
    return {
        name: one.description
        for name, one in changes.items()
        if one.drift > DRIFT_WARNING_THRESHOLD
    }


def format_changes(changes: Mapping[str, str]) -> str:
    """Format the result of `select_drifted_columns` for a warning."""
    descriptions = [f"{name!r} {description}" for name, description in changes.items()]
    return format_truncated_list(descriptions, MAX_NAMED_COLUMNS, separator="; ")


def _detect_swaps(
    baseline: Distributions, current: Distributions
) -> Iterator[tuple[str, str, float]]:
    """Yield (feature, other feature, drift) for numbers that have exchanged their correlations."""
    if not current.n_rows:
        return
    names = baseline.pairs.features
    expected, observed = baseline.pairs.correlations, current.pairs.correlations
    # Between rare values a few rows make a correlation, so only the others count.
    shares = np.minimum(
        *(one.pairs.counts[-1] / one.pairs.counts[-1, -1] for one in (baseline, current))
    )
    rarer = np.minimum(shares, 1 - shares)[:-1].clip(1e-9)
    noise_level = Z_SCORE_THRESHOLD * np.sqrt(1 / baseline.n_rows + 1 / current.n_rows)
    thresholds = noise_level / np.sqrt(2 * np.maximum.outer(rarer, rarer))
    is_significant = np.abs(observed - expected) > thresholds
    np.fill_diagonal(is_significant, False)
    for pair in map(list, combinations(np.flatnonzero(is_significant.any(axis=1)), 2)):
        rest = np.delete(np.arange(len(names)), pair)
        before = expected[pair][:, rest]
        change = observed[pair][:, rest] - before
        residual = observed[pair[::-1]][:, rest] - before
        max_residual = (1 - MIN_SWAP_EXPLAINED_SHARE) * (change**2).sum(axis=1)
        explained = (residual**2).sum(axis=1) < max_residual
        if explained.all() and is_significant[pair][:, rest].any(axis=1).all():
            drift = min(float(np.abs(change).max()), 1)
            yield from ((names[one], names[other], drift) for one, other in (pair, pair[::-1]))


class _BinShares(NamedTuple):
    shares: Floats
    n_rows: float

    @classmethod
    def from_counts(cls, counts: Floats, n_rows: float) -> "_BinShares":
        return cls(counts / (counts.sum() or 1), n_rows)

    def drop_bin(self, index: int) -> "_BinShares":
        """Return the shares among the other rows; bin `index` remains, with share 0."""
        rest = self.shares.copy()
        rest[index] = 0
        return _BinShares.from_counts(rest, self.n_rows * float(rest.sum()))

    def drop_missing(self) -> "_BinShares":
        """Return the shares among the non-missing rows, without the last bin."""
        return _BinShares.from_counts(self.shares[:-1], self.n_rows * float(self.shares[:-1].sum()))

    def merge_bins(self, is_merged: Bools) -> "_BinShares":
        """Return the total share of the masked bins, as the only bin."""
        return _BinShares(self.shares[is_merged].sum(keepdims=True).clip(max=1), self.n_rows)

    def to_cumulative(self) -> "_BinShares":
        return _BinShares(self.shares.cumsum().clip(max=1), self.n_rows)


def _test_differences(
    baseline: _BinShares, current: _BinShares, z_score: float = Z_SCORE_THRESHOLD
) -> Floats:
    """Return `current` minus `baseline` shares; 0 where a G-test finds no significance."""
    if not (baseline.n_rows and current.n_rows):
        return np.zeros(len(baseline.shares))
    pooled = (baseline.shares * baseline.n_rows + current.shares * current.n_rows) / (
        baseline.n_rows + current.n_rows
    )
    evidence = sum(
        2 * side.n_rows * own * np.log(np.maximum(own, 1e-12) / np.maximum(both, 1e-12))
        for side in (baseline, current)
        for own, both in ((side.shares, pooled), (1 - side.shares, 1 - pooled))
    )
    return np.where(evidence > z_score**2, current.shares - baseline.shares, 0)


def _count_non_modal_rows(histogram: Histogram) -> Floats:
    """Return the count of rows with a value other than the mode, and the count of the rest."""
    present = histogram.counts[:-1]
    varied = present.sum() - (present if histogram.edges is None else present[1::2]).max()
    varied *= np.count_nonzero(present) > 1
    return np.array([varied, histogram.counts.sum() - varied])


def _detect_changes(
    coder: Coder, entry: int, histogram: Histogram, baseline: _BinShares, current: _BinShares
) -> Iterator[ColumnChange]:
    """Yield one histogram's changes: in its missing values, then in its levels or values.

    `entry` is the index of its column among those of the feature.
    """
    if missing_change := _test_differences(baseline, current)[-1]:
        before, after = baseline.shares[-1], current.shares[-1]
        state = "missing or a new level" if isinstance(coder, OrdinalCoder) else "missing"
        description = f"is {state} in {after:.0%} of the rows ({before:.0%} at the fit)"
        yield ColumnChange(
            missing_change / (1 - before) if missing_change > 0 else -missing_change, description
        )
    baseline, current = baseline.drop_missing(), current.drop_missing()
    if isinstance(coder, CategoryCoder):
        yield from _detect_level_changes(coder.levels, baseline, current)
        return
    assert histogram.edges is not None
    if isinstance(coder, TagCoder):
        yield _measure_tag_change(coder.levels[entry], histogram.edges, baseline, current)
    elif isinstance(coder, TimeOfDayCoder):
        yield _measure_time_change(histogram.edges, baseline, current)
    elif isinstance(coder, TextCoder):
        shift = next(_detect_value_changes(coder, histogram.edges, baseline, current))
        yield shift._replace(description="has another mix of subjects than at the fit")
    else:
        yield from _detect_value_changes(coder, histogram.edges, baseline, current)


def _detect_level_changes(
    levels: list[str], baseline: _BinShares, current: _BinShares
) -> Iterator[ColumnChange]:
    """Yield one change if any category share differs significantly, naming the main level."""
    differences = _test_differences(baseline, current)
    if not differences.any():
        return
    losses = _score_share_loss(baseline.shares, differences)
    level = int((losses if losses.any() else np.abs(differences))[:-1].argmax())
    description = (
        f"is {levels[level]!r} in {_format_shares(baseline.shares[level], current.shares[level])}"
    )
    if differences[-1] > 0:
        description += f" and has new levels in {current.shares[-1]:.0%}"
    moved = float(np.abs(current.shares - baseline.shares).sum()) / 2
    yield ColumnChange(max(moved, float(losses.max())), description)


def _measure_tag_change(
    tag: str, edges: Floats, baseline: _BinShares, current: _BinShares
) -> ColumnChange:
    """Return the change in a tag's share, from the histogram of its 0/1 indicator."""
    is_tagged = np.arange(len(baseline.shares)) > 2 * edges.searchsorted(0) + 1
    before, after = baseline.merge_bins(is_tagged), current.merge_bins(is_tagged)
    difference = _test_differences(before, after)
    drift = max(abs(difference[0]), _score_share_loss(before.shares, difference)[0])
    return ColumnChange(drift, f"has {tag!r} in {_format_shares(*before.shares, *after.shares)}")


def _measure_time_change(edges: Floats, baseline: _BinShares, current: _BinShares) -> ColumnChange:
    """Return the gain of the period that gained most rows: Kuiper's statistic, which is cyclic."""
    differences = (current.shares - baseline.shares).cumsum()
    start, stop, bins = differences.argmin(), differences.argmax(), np.arange(len(differences))
    is_inside = (bins - start - 1) % len(bins) < (stop - start) % len(bins)
    before, after = baseline.merge_bins(is_inside), current.merge_bins(is_inside)
    first, last = (format_hours(np.append(edges, 0)[index // 2]) for index in (start, stop))
    shares = _format_shares(*before.shares, *after.shares)
    return ColumnChange(_test_differences(before, after)[0], f"is {first} to {last} in {shares}")


def _detect_value_changes(
    coder: Coder, edges: Floats, baseline: _BinShares, current: _BinShares
) -> Iterator[ColumnChange]:
    """Yield a number's shift, and the changes at and beside a point mass if it has one."""

    def format_edge(index: int) -> str:
        value = edges[index]
        if isinstance(coder, OrdinalCoder):
            return repr(coder.format_position(value))
        if isinstance(coder, NumberCoder) and coder.dates:
            return coder.format_value(value // 1)
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.3g}"

    def measure_shift(
        baseline_part: _BinShares, current_part: _BinShares, rows: str
    ) -> ColumnChange:
        """Return the Kolmogorov-Smirnov distance with its description."""
        baseline_cdf, current_cdf = baseline_part.to_cumulative(), current_part.to_cumulative()
        differences = np.abs(_test_differences(baseline_cdf, current_cdf))[:-1]
        at = int(differences.argmax())
        before, after = 1 - baseline_cdf.shares[at], 1 - current_cdf.shares[at]
        side = "above" if at % 2 else "at least"
        if isinstance(coder, OrdinalCoder) and coder.is_learned:  # its direction is arbitrary
            changes = np.abs(current_part.shares - baseline_part.shares)
            return ColumnChange(differences[at], describe_point_mass(int(changes.argmax())))
        return ColumnChange(
            differences[at],
            f"is {side} {format_edge(at // 2)} in {_format_shares(before, after, rows)}",
        )

    def describe_point_mass(index: int) -> str:
        shares = _format_shares(baseline.shares[index], current.shares[index])
        return f"is {format_edge(index // 2)} in {shares}"

    shift = measure_shift(baseline, current, "rows")
    differences = _test_differences(baseline, current)
    # The odd bins count the rows that equal an edge.
    grown, mode = (2 * int(shares[1::2].argmax()) + 1 for shares in (differences, baseline.shares))
    if differences[grown] > 0.9 * shift.drift > 0:
        shift = shift._replace(description=describe_point_mass(grown))
    yield shift
    if POINT_MASS_SHARE <= baseline.shares[mode] < 1:
        yield ColumnChange(
            _score_share_loss(1 - baseline.shares, -differences)[mode], describe_point_mass(mode)
        )
        rest = measure_shift(
            baseline.drop_bin(mode),
            current.drop_bin(mode),
            f"rows other than {format_edge(mode // 2)}",
        )
        yield rest._replace(
            drift=rest.drift * min((1 - baseline.shares[mode]) / MIN_FULL_WEIGHT_SHARE, 1)
        )


def _score_share_loss(shares: Floats, differences: Floats) -> Floats:
    """Return the squared fraction of each share that was lost, from 0 to 1; 0 for a gain.

    `differences` are current minus baseline `shares`. The score of a share below
    `MIN_FULL_WEIGHT_SHARE` is scaled down in proportion.
    """
    lost = (-differences).clip(0) / np.maximum(shares, 1e-12)
    capped_loss = np.minimum(lost, 1)
    relative_shares = shares / MIN_FULL_WEIGHT_SHARE
    share_weights = np.minimum(relative_shares, 1)
    return capped_loss**2 * share_weights


def _format_shares(baseline: float, current: float, rows: str = "rows") -> str:
    """Return text such as "30% of the rows (10% at the fit)", with `current` first."""
    return f"{max(current, 0):.0%} of the {rows} ({max(baseline, 0):.0%} at the fit)"
