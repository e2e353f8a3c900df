"""`--describe`: per-cluster statistics, over all rows, of columns that are not features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.arrow_values import get_content_kind, is_text_list
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.json_types import Record
from ensemble_lib.preprocessing.features.candidate_columns import (
    ColumnSource,
    extract_field,
    find_columns,
    list_column_sources,
)
from ensemble_lib.preprocessing.features.contacts import match_contacts
from ensemble_lib.reporting.explanation.column_summaries import (
    MAX_NUMBER_LEVELS,
    ColumnSummary,
    GroupSizes,
)
from ensemble_lib.reporting.explanation.keywords import extract_topics
from ensemble_lib.reporting.explanation.records import MIN_DESCRIBED_ROWS

MAX_DESCRIBED_COLUMNS = 50
MAX_LISTED_LEVELS = 12
MIN_TEXT_WORDS, MANY_LEVELS = 4, 30
"""Mean word count from which a column is free text; above `MANY_LEVELS` values, 2 suffices."""
_NO_GROUPS = GroupSizes.from_groups(np.empty(0, int), 0)


@dataclass(frozen=True)
class Profiles:
    """A mergeable summary of each described column; empty before the first batch."""

    summaries: tuple[ColumnSummary, ...] = ()
    sizes: GroupSizes = _NO_GROUPS
    """Of each cluster and, last, of the rows without one."""

    def merge(self, other: Self) -> Self:
        if not (self.summaries and other.summaries):
            return self if self.summaries else other
        merged = tuple(map(ColumnSummary.merge, self.summaries, other.summaries))
        return type(self)(merged, self.sizes.merge(other.sizes))


@dataclass(frozen=True)
class Profiler:
    """Summarises the described columns by cluster, one batch at a time."""

    described: list[ColumnSource]
    numbers: Ints
    """Cluster numbers, ascending."""
    missing: tuple[str, ...] = ()

    @classmethod
    def from_names(
        cls, names: Sequence[str], schema: pa.Schema, numbers: Ints, missing: tuple[str, ...] = ()
    ) -> Self:
        """Create a profiler for the columns `names` of `schema` and the clusters `numbers`."""
        return cls(resolve_described_columns(names, schema), np.sort(numbers), missing)

    @property
    def columns(self) -> list[str]:
        """The top-level columns that the profiler reads."""
        return list(dict.fromkeys(source.column for source in self.described))

    def summarise_batch(
        self, batch: pa.RecordBatch, assignments: pa.RecordBatch, weights: Floats | None = None
    ) -> Profiles:
        """Summarise `batch`, whose rows have the `cluster` and `core` in `assignments`."""
        if weights is not None and not (is_counted := weights > 0).all():
            batch, assignments = batch.filter(is_counted), assignments.filter(is_counted)
            weights = weights[is_counted]
        if not (self.described and batch.num_rows):
            return Profiles()
        n_groups = len(self.numbers) + 1
        indices = pc.index_in(assignments["cluster"], pa.array(self.numbers, pa.int32()))
        groups = indices.fill_null(n_groups - 1).to_numpy().astype(np.intp)
        core = assignments["core"].to_numpy(zero_copy_only=False)
        summaries = []
        for source in self.described:
            column = extract_field(batch[source.column], source.column, source.path)
            summaries.append(
                ColumnSummary.from_column(column, groups, core, n_groups, self.missing, weights)
            )
        return Profiles(tuple(summaries), GroupSizes.from_groups(groups, n_groups, weights))

    def build_record(self, profiles: Profiles, weight_unit: float = 1.0) -> Record:
        """Return run.json's `described` and `clusters`; one observation has `weight_unit`."""
        sizes = profiles.sizes
        clusters: list[Record] = [{"cluster": n, "profile": {}} for n in self.numbers.tolist()]
        described = {}
        for source, summary in zip(self.described, profiles.summaries, strict=True):
            kind = _infer_kind(summary)
            overall = _compute_statistics(kind, summary, slice(None), sizes)
            described[source.name] = {"kind": kind} | overall
            topics = []
            if kind in ("text", "id") and (texts := summary.text_sample):
                texts = replace(texts, counts=texts.counts / weight_unit)
                text_counts = np.ceil(summary.value_sizes.weights / weight_unit).astype(np.int64)
                topics = extract_topics(texts, text_counts)
            for group, cluster in enumerate(clusters):
                if sizes.rows[group] < MIN_DESCRIBED_ROWS:
                    continue
                if summary.value_sizes.rows[group] < MIN_DESCRIBED_ROWS:
                    missing = 1 - summary.value_sizes.weights[group] / sizes.weights[group]
                    cluster["profile"][source.name] = {"missing": _round_ratio(missing)}
                    continue
                profile = _compute_statistics(kind, summary, slice(group, group + 1), sizes)
                profile |= _compute_lift(kind, profile, overall, summary)
                if topics:
                    profile |= topics[group]._asdict()
                if kind == "text" and "keywords" not in cluster:
                    cluster |= topics[group]._asdict()
                cluster["profile"][source.name] = profile
        return {"described": described, "clusters": clusters}


def resolve_described_columns(names: Sequence[str], schema: pa.Schema) -> list[ColumnSource]:
    """Return the columns or struct fields `names`; raise InputError if one cannot be described."""
    if not names:
        return []
    available = {source.name: source for source in list_column_sources(schema)}
    described = [available[name] for name in find_columns(names, list(available))]
    if len(described) > MAX_DESCRIBED_COLUMNS:
        raise InputError(f"--describe takes up to {MAX_DESCRIBED_COLUMNS} columns; name fewer.")
    for source in described:
        if get_content_kind(source.type) in ("vector", "other") and not is_text_list(source.type):
            raise InputError(
                f"Column {source.name!r} is of type {source.type}; --describe takes numbers, "
                "dates, categories, text and lists of strings."
            )
    return described


def _infer_kind(summary: ColumnSummary) -> str:
    """Return "number" or "date" if all values are such, else "text", "category" or "id".

    Those depend on the mean word count and the number of distinct values.
    """
    if summary.sums:
        return "number" if "number" in summary.sums else "date"
    if summary.text_sample is None:  # lists of tags
        return "category"
    word_break = r"\s+|[\p{Han}\p{Hiragana}]{2}"
    mean_words = (
        1 + pc.mean(pc.count_substring_regex(summary.text_sample.texts, word_break)).as_py()
    )
    if summary.level_counts is None:
        return "text" if mean_words >= 2 else "id"
    min_words = 2 if len(summary.level_counts) > MANY_LEVELS else MIN_TEXT_WORDS
    return "text" if mean_words >= min_words else "category"


def _compute_statistics(
    kind: str, summary: ColumnSummary, groups: slice, sizes: GroupSizes
) -> Record:
    """Return `missing` for `groups`, and the `mean` and `shares` of their non-missing values."""
    value_weight = summary.value_sizes.sum_weights(groups)
    statistics: Record = {"missing": _round_ratio(1 - value_weight / sizes.sum_weights(groups))}
    if value_weight and summary.sums:
        mean = next(iter(summary.sums.values())).compute_mean(groups, value_weight)
        if kind == "date":
            statistics["mean"] = str(np.datetime64(int(np.floor(mean)), "D"))
        else:
            statistics["mean"] = float(f"{mean:.8g}")
    levels = summary.level_counts or {}
    if kind == "category" or (kind == "number" and 0 < len(levels) <= MAX_NUMBER_LEVELS):
        # A value of very few rows, such as a person's name, would disclose those rows.
        level_weights = {
            level: level_sizes.sum_weights(groups)
            for level, level_sizes in levels.items()
            if level_sizes.rows.sum() >= MIN_DESCRIBED_ROWS
        }
        names = pa.array(list(level_weights), pa.string())
        listable = names.filter(~match_contacts(names)).to_pylist()
        ranked = sorted(listable, key=lambda level: (-level_weights[level], level))
        statistics["shares"] = {
            level: _round_ratio(level_weights[level] / value_weight)
            for level in ranked[:MAX_LISTED_LEVELS]
        }
    return statistics


def _compute_lift(kind: str, profile: Record, overall: Record, summary: ColumnSummary) -> Record:
    """Return `lift`: a cluster's mean, or its share of each level, divided by that of all rows."""
    if kind == "number":
        is_defined = overall["mean"] > 0 and profile["mean"] >= 0
        return {"lift": _round_ratio(profile["mean"] / overall["mean"]) if is_defined else None}
    if kind == "category" and summary.level_counts:
        value_weight = summary.value_sizes.sum_weights()
        lifts = {
            level: _round_ratio(share * value_weight / summary.level_counts[level].sum_weights())
            for level, share in profile["shares"].items()
        }
        return {"lift": lifts}
    return {}


def _round_ratio(value: float) -> float:
    """Round to four significant digits."""
    return float(f"{value:.4g}")
