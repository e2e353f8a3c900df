"""Traits: the features that distinguish each cluster, in the columns' original units."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Bools, Floats, Ints, compute_weighted_quantile
from ensemble_lib.core.numerics.groups import compute_cluster_means
from ensemble_lib.fitting.fit_result import Fit
from ensemble_lib.preprocessing.features.coders import Coder, NumberCoder
from ensemble_lib.preprocessing.features.ordinals import OrdinalCoder
from ensemble_lib.preprocessing.features.time_of_day import centre_hours, decode_hours, format_hours
from ensemble_lib.reporting.explanation.bins import compute_overall_means, is_opaque_vector
from ensemble_lib.reporting.explanation.directions import (
    DATE_DIRECTION_WORDS,
    DIRECTION_WORDS,
    DirectionFinder,
    read_direction,
)
from ensemble_lib.reporting.explanation.records import MIN_DESCRIBED_ROWS
from ensemble_lib.reporting.explanation.row_sampling import (
    draw_stratified_subset,
    get_cluster_indices,
    to_row_counts,
)
from ensemble_lib.reporting.report.charts import MAX_SHOWN_CLUSTERS
from ensemble_lib.reporting.report.formatting import format_number, format_percent, truncate_middle

MAX_TRAITS = 4
"""Per cluster."""
MAX_ROWS, MAX_VALUES = 8_000, 400_000
"""Size of the subset that traits are computed from, in rows and in rows × columns."""
MIN_EFFECT_SIZE = 0.25
"""A trait's difference from all rows, in standard deviations."""
_QUANTILES = np.array([0.02, 0.1, 0.5, 0.9, 0.98])


class Range(NamedTuple):
    """The 10th, 50th and 90th percentiles, as positions in percent of a strip's width."""

    low: float
    median: float
    high: float


class Trait(NamedTuple):
    name: str
    qualifier: str
    """Such as "high", "mid, less varied" or "common"."""
    value: str
    overall_value: str
    range_text: str
    cluster_range: Range
    overall_range: Range


class _Distribution(NamedTuple):
    """A column's `_QUANTILES` and mean."""

    start: float
    low: float
    median: float
    high: float
    end: float
    mean: float


def find_cluster_traits(
    fit: Fit, cluster_names: Mapping[int, str] | None = None
) -> dict[int, list[Trait] | None]:
    """Return the largest clusters' traits by cluster number; None for a tiny cluster.

    Returns {} for a single cluster, or if all features are opaque vectors. A word in one of
    `cluster_names` takes precedence, as a refit may have inherited it from other rows.
    """
    sample, encoder = fit.labelled_sample, fit.model.encoder
    coders = [coder for coder in encoder.coders for _ in coder.names]
    is_opaque = list(map(is_opaque_vector, coders))
    if all(is_opaque) or fit.model.k == 1:
        return {}
    n_shown = min(fit.model.k, MAX_SHOWN_CLUSTERS)
    total_rows = min(MAX_VALUES // sample.values.shape[1], MAX_ROWS)
    max_rows = max(4 * MIN_DESCRIBED_ROWS, total_rows // n_shown)
    all_groups = np.minimum(get_cluster_indices(fit), n_shown)
    rng = np.random.default_rng(0)
    rows, groups, weights = draw_stratified_subset(all_groups, sample.weights, max_rows, rng)
    values, names, row_counts = sample.values[rows], encoder.names, to_row_counts(fit, weights)
    shifts, scores = _compute_effect_sizes(fit, values, weights, groups, n_shown + 1)
    is_level = np.array([coder.kind in ("category", "tags") for coder in coders])
    scores[:, is_level] = shifts[:, is_level]
    ignored = fit.record["features"].get("uninformative", ())
    scores[:, is_opaque] = 0
    scores[:, [coder.name in ignored for coder in coders]] = 0
    for block in encoder.blocks:
        if block.kind == "cycle":  # its two columns give one trait
            scores[:, block.start] = np.hypot(*shifts[:, block.start : block.stop].T)
            scores[:, block.start + 1] = 0
    overall: dict[int, _Distribution] = {}
    directions = DirectionFinder(fit)
    traits_by_number: dict[int, list[Trait] | None] = {}
    for index, number in enumerate(fit.model.numbers[:n_shown].tolist()):
        in_cluster = groups == index
        if row_counts[in_cluster].sum() < MIN_DESCRIBED_ROWS:
            traits_by_number[number] = None
            continue
        traits_by_number[number] = traits = []
        min_score = max(MIN_EFFECT_SIZE, scores[index].max() / 3)
        for column in np.argsort(-scores[index], kind="stable")[:MAX_TRAITS].tolist():
            cluster_values = values[in_cluster, column]
            is_present = ~np.isnan(cluster_values)
            n_values = row_counts[in_cluster][is_present].sum()
            if scores[index, column] < min_score or n_values < MIN_DESCRIBED_ROWS:
                continue
            if coders[column].kind == "cycle":
                hours = decode_hours(values[:, column : column + 2])
                traits.append(_build_time_trait(coders[column], hours, weights, in_cluster))
                continue
            summarise = _summarise_level if is_level[column] else _summarise_numbers
            if column not in overall:
                overall[column] = summarise(values[:, column], weights)
            cluster = summarise(cluster_values, weights[in_cluster])
            direction = read_direction((cluster_names or {}).get(number, ""), names[column])
            if direction is None:
                direction = directions.find_direction(index, column)
            traits.append(
                _build_trait(names[column], coders[column], cluster, overall[column], direction)
            )
    return traits_by_number


def _compute_effect_sizes(
    fit: Fit, values: Floats, weights: Floats, groups: Ints, n_groups: int
) -> tuple[Floats, Floats]:
    """Return the shift of each group's mean, and a score that adds the change of its spread.

    Both are groups × columns, in standard deviations of all rows.
    """
    transformer = fit.model.transformer
    scaled = values if transformer.cosine else transformer.scaling.apply(values)
    with np.errstate(all="ignore"):
        scaled = scaled - compute_overall_means(scaled, weights)
        scaled /= np.sqrt(compute_overall_means(scaled**2, weights))
        shifts = compute_cluster_means(scaled, weights, groups, n_groups)
        variances = compute_cluster_means(scaled**2, weights, groups, n_groups) - shifts**2
        spreads = np.sqrt(np.maximum(variances, 0))
    spread_changes = np.abs(spreads - 1)
    scores = np.abs(shifts) + spread_changes / 2
    return np.nan_to_num(shifts), np.nan_to_num(scores)


def _summarise_numbers(values: Floats, weights: Floats) -> _Distribution:
    """Return the weighted `_QUANTILES` and mean of `values`, ignoring NaN."""
    is_present = ~np.isnan(values)
    values, weights = values[is_present], weights[is_present]
    quantiles = compute_weighted_quantile(values, weights, _QUANTILES)
    shares = weights / weights.sum()
    return _Distribution._make(np.append(quantiles, values @ shares))


def _summarise_level(values: Floats, weights: Floats) -> _Distribution:
    """Return a level's share as a range from 0 to that share, on a strip from 0 to 1."""
    is_present = ~np.isnan(values)
    share = weights[values == 1].sum() / weights[is_present].sum()
    return _Distribution._make(np.array([0, 0, share, share, 1, share]))


def _build_time_trait(coder: Coder, hours: Floats, weights: Floats, in_cluster: Bools) -> Trait:
    """Show a time of day on a strip around the cluster's mean, so that midnight splits nothing."""
    centred = centre_hours(hours, weights * in_cluster)
    cluster = _summarise_numbers(centred[in_cluster], weights[in_cluster])
    trait = _build_trait(coder.name, coder, cluster, _summarise_numbers(centred, weights), 1)
    overall = _summarise_numbers(centre_hours(hours, weights), weights)
    value, overall_value = format_hours(cluster.median), format_hours(overall.median)
    return trait._replace(qualifier="around", value=value, overall_value=overall_value)


def _build_trait(
    name: str, coder: Coder, cluster: _Distribution, overall: _Distribution, direction: int
) -> Trait:
    """Format a column's distribution in a cluster, with its `direction`, beside all rows'."""
    start = min(cluster.start, overall.start)
    width = max(cluster.end, overall.end) - start
    cluster_spread, overall_spread = cluster.high - cluster.low, overall.high - overall.low

    def to_range(distribution: _Distribution) -> Range:
        """Return the low, median and high quantiles in percent of the strip's width."""
        quantiles = distribution.low, distribution.median, distribution.high
        return Range._make(np.round(100 * (q - start) / (width or 1), 1) for q in quantiles)

    def format_value(value: float) -> str:
        """Format `value` as a date, or as a number with a precision that suits the spread."""
        if isinstance(coder, OrdinalCoder):
            return truncate_middle(coder.format_position(value))
        if coder.kind == "cycle":
            return format_hours(value)
        if isinstance(coder, NumberCoder) and coder.dates:
            return str(np.datetime64(int(value), "D"))
        return format_number(float(value), float(cluster_spread) * 5 or float(width))

    ranges = to_range(cluster), to_range(overall)
    if coder.kind in ("category", "tags"):
        shares = format_percent(cluster.mean), format_percent(overall.mean)
        return Trait(name, "common", *shares, "", *ranges)

    def format_range(distribution: _Distribution) -> str:
        """Format the middle 80% of a distribution."""
        return " to ".join(dict.fromkeys(map(format_value, (distribution.low, distribution.high))))

    is_date = isinstance(coder, NumberCoder) and coder.dates
    qualifier = (DATE_DIRECTION_WORDS if is_date else DIRECTION_WORDS)[direction]
    texts = format_value(cluster.median), format_value(overall.median)
    if isinstance(coder, OrdinalCoder) and coder.is_learned:  # its direction is arbitrary
        qualifier = "typically"
    elif not direction and cluster_spread != overall_spread:
        qualifier += ", less varied" if cluster_spread < overall_spread else ", more varied"
        texts = format_range(cluster), format_range(overall)
    elif cluster.median == overall.median:  # as in a column that is mostly zero
        texts = f"average {format_value(cluster.mean)}", format_value(overall.mean)
    return Trait(name, qualifier, *texts, format_range(cluster), *ranges)
