"""Bounded per-cluster summaries of a described column. Merging them is order-independent."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.arrays import Floats, Ints, sum_by_group
from ensemble_lib.core.arrow_values import (
    factorise_column,
    get_content_kind,
    is_text_list,
    to_contiguous_array,
)
from ensemble_lib.preprocessing.features.coders import NumberCoder, format_levels
from ensemble_lib.preprocessing.features.number_parsing import (
    ParsedValues,
    cast_to_text,
    parse_numbers,
)
from ensemble_lib.preprocessing.features.tags import TagEntries, split_tags
from ensemble_lib.preprocessing.features.time_parsing import parse_dates
from ensemble_lib.preprocessing.sampling.hashing import Hashes, hash_strings

MAX_TEXT_LEVELS, MAX_NUMBER_LEVELS = 1_000, 12
"""Distinct values up to which a column's rows are counted by value."""
TOTAL_TEXTS, MIN_TEXTS_PER_GROUP, MAX_TEXTS_PER_GROUP = 30_000, 60, 2_000
"""Size of the sample of distinct texts."""
TEXT_PARSERS: dict[str, Callable[[pa.Array], ParsedValues]] = {
    "number": parse_numbers,
    "date": partial(parse_dates, day_first=False),
    "date, day first": partial(parse_dates, day_first=True),
}
"""Interpretations of a text column, the likeliest first."""
_MANTISSA_BITS = 32
"""Precision to which each value is rounded before it is summed."""
_MIN_EXPONENT = -2 * 1_074
"""Of the product of a value and a weight."""


@dataclass(frozen=True)
class FixedPointSums:
    """Per-group sums as integers, so that the result does not depend on the order of addition."""

    totals: list[int]

    @classmethod
    def from_values(
        cls, values: Floats, groups: Ints, n_groups: int, weights: Floats | None = None
    ) -> Self:
        """Sum finite `values` times `weights` by group, each rounded to `_MANTISSA_BITS` bits."""
        totals = [0] * n_groups
        block_size = 1 << (52 - _MANTISSA_BITS)  # keeps the float64 sums exact
        for start in range(0, len(values), block_size):
            block = slice(start, start + block_size)
            fractions, exponents = np.frexp(values[block].astype(np.float64))
            if weights is not None:  # the product itself could overflow
                weight_fractions, weight_exponents = np.frexp(weights[block])
                fractions, exponents = fractions * weight_fractions, exponents + weight_exponents
            mantissas = np.rint(fractions * 2.0**_MANTISSA_BITS)
            min_exponent = int(exponents.min())
            offsets = (exponents - min_exponent) * n_groups
            sums = np.bincount(offsets + groups[block], mantissas)
            for cell in np.flatnonzero(sums).tolist():
                exponent, group = divmod(cell, n_groups)
                totals[group] += int(sums[cell]) << (exponent + min_exponent - _MIN_EXPONENT)
        return cls(totals)

    def merge(self, other: Self) -> Self:
        return type(self)([a + b for a, b in zip(self.totals, other.totals, strict=True)])

    def compute_mean(self, groups: slice, weight: float) -> float:
        """Return the sum over `groups`, divided by their `weight`."""
        total = Fraction(sum(self.totals[groups]), 1 << (_MANTISSA_BITS - _MIN_EXPONENT))
        return float(total / Fraction(weight))


@dataclass(frozen=True)
class GroupSizes:
    """Each group's row count, which limits disclosure, and its weight, which gives its shares."""

    rows: Ints
    weights: Floats | Ints
    """The same array as `rows` if the rows have no weights."""

    @classmethod
    def from_groups(cls, groups: Ints, n_groups: int, weights: Floats | None = None) -> Self:
        rows = np.bincount(groups, minlength=n_groups)
        return cls(rows, rows if weights is None else sum_by_group(groups, weights, n_groups))

    def merge(self, other: Self) -> Self:
        rows = self.rows + other.rows
        is_unweighted = self.weights is self.rows and other.weights is other.rows
        return type(self)(rows, rows if is_unweighted else self.weights + other.weights)

    def select(self, groups: slice) -> Self:
        rows = self.rows[groups]
        return type(self)(rows, rows if self.weights is self.rows else self.weights[groups])

    def sum_weights(self, groups: slice = slice(None)) -> float:
        return float(self.weights[groups].sum())


@dataclass(frozen=True)
class TextSample:
    """A random sample of each group's distinct texts: those with the smallest hashes."""

    texts: pa.Array
    groups: Ints
    hashes: Hashes
    counts: Floats | Ints
    """The row count of each text, or its weight."""
    core_counts: Ints
    max_per_group: int

    def merge(self, other: Self) -> Self:
        """Combine two samples, adding the counts of equal texts, up to `max_per_group` texts."""
        return type(self)(
            pa.concat_arrays([self.texts, other.texts]),
            np.append(self.groups, other.groups),
            np.append(self.hashes, other.hashes),
            np.append(self.counts, other.counts),
            np.append(self.core_counts, other.core_counts),
            self.max_per_group,
        ).keep_smallest_hashes()

    def keep_smallest_hashes(self) -> Self:
        """Return the sample sorted by group, deduplicated and truncated to `max_per_group`."""
        if not len(self.groups):
            return self
        order = np.lexsort((self.hashes, self.groups))
        groups, hashes = self.groups[order], self.hashes[order]
        is_new = np.diff(groups) != 0
        is_new |= np.diff(hashes) != 0
        firsts = np.flatnonzero(np.append(True, is_new))
        counts = np.add.reduceat(self.counts[order], firsts)
        core_counts = np.add.reduceat(self.core_counts[order], firsts)
        groups = groups[firsts]
        ranks = np.arange(len(groups)) - np.searchsorted(groups, groups)
        kept = ranks < self.max_per_group
        return type(self)(
            self.texts.take(order[firsts[kept]]),
            groups[kept],
            hashes[firsts[kept]],
            counts[kept],
            core_counts[kept],
            self.max_per_group,
        )


@dataclass(frozen=True)
class ColumnSummary:
    """One column by group. The groups are the clusters and, last, the rows without a cluster."""

    value_sizes: GroupSizes
    """Of the rows whose value is not missing."""
    sums: dict[str, FixedPointSums]
    """For each of the `TEXT_PARSERS` that accepts every value, or for the column's own type."""
    level_counts: dict[str, GroupSizes] | None
    """By distinct value; None above `max_levels` values."""
    max_levels: int
    text_sample: TextSample | None = None

    @classmethod
    def from_column(
        cls,
        column: pa.Array,
        groups: Ints,
        core: Ints,
        n_groups: int,
        missing: tuple[str, ...],
        weights: Floats | None = None,
    ) -> Self:
        """Summarise one batch; `groups`, `core` and `weights` are per row, `missing` sentinels."""
        column = to_contiguous_array(column)
        content_kind = get_content_kind(column.type)
        if content_kind in ("text", "empty"):
            return cls._from_text(column, groups, core, n_groups, missing, weights)
        if is_text_list(column.type):
            return cls._from_tags(split_tags(column, missing), groups, n_groups, weights)
        dates = pa.types.is_date(column.type) or pa.types.is_timestamp(column.type)
        values = NumberCoder("", dates=dates, missing=missing).read_values(column)
        is_present = np.isfinite(values)
        if not is_present.all():
            values, groups = values[is_present], groups[is_present]
            weights = None if weights is None else weights[is_present]
        level_counts = None
        if content_kind == "number" and len(np.unique(values[:200])) <= MAX_NUMBER_LEVELS:
            cells, codes = factorise_column(pa.array(values + 0))  # adding 0 turns -0.0 into 0.0
            if len(cells) - 1 <= MAX_NUMBER_LEVELS:
                cells = cells[:-1].cast(pa.bool_()) if column.type == pa.bool_() else cells[:-1]
                level_counts = _count_levels(cast_to_text(cells), codes, groups, n_groups, weights)
        sums = FixedPointSums.from_values(values, groups, n_groups, weights)
        sizes = GroupSizes.from_groups(groups, n_groups, weights)
        return cls(sizes, {"date" if dates else "number": sums}, level_counts, MAX_NUMBER_LEVELS)

    @classmethod
    def _from_tags(
        cls, entries: TagEntries, groups: Ints, n_groups: int, weights: Floats | None
    ) -> Self:
        """Count the rows that have each tag, in lower case."""
        tags, codes = factorise_column(pc.utf8_lower(entries.tags.dictionary_decode()))
        rows, codes = np.divmod(np.unique(entries.rows * len(tags) + codes), len(tags))
        level_counts = None
        if len(tags) - 1 <= MAX_TEXT_LEVELS:
            entry_weights = None if weights is None else weights[rows]
            level_counts = _count_levels(tags[:-1], codes, groups[rows], n_groups, entry_weights)
        weights = None if weights is None else weights[~entries.is_missing]
        sizes = GroupSizes.from_groups(groups[~entries.is_missing], n_groups, weights)
        return cls(sizes, {}, level_counts, MAX_TEXT_LEVELS)

    @classmethod
    def _from_text(
        cls,
        column: pa.Array,
        groups: Ints,
        core: Ints,
        n_groups: int,
        missing: tuple[str, ...],
        weights: Floats | None,
    ) -> Self:
        """Summarise text: level counts, a text sample, and sums if all are numbers or dates."""
        if column.type == pa.null():
            column = column.cast(pa.string())
        cells, codes = factorise_column(column)
        text, is_missing = format_levels(cells, missing)
        is_present = ~is_missing[codes]
        groups, core = groups[is_present], core[is_present].astype(np.int64)
        weights = None if weights is None else weights[is_present]
        used_codes, codes = _factorise_codes(codes[is_present])
        text = text.take(used_codes)

        sums = {}
        for name, parse in TEXT_PARSERS.items():
            # Trying a few values first rejects most text cheaply.
            if not parse(text[:9]).invalid.any() and not (parsed := parse(text)).invalid.any():
                values = np.nan_to_num(parsed.values[codes])
                sums[name] = FixedPointSums.from_values(values, groups, n_groups, weights)

        level_counts = None
        if pc.count_distinct(text[: 2 * MAX_TEXT_LEVELS]).as_py() <= MAX_TEXT_LEVELS:
            counts = _count_levels(text, codes, groups, n_groups, weights)
            level_counts = counts if len(counts) <= MAX_TEXT_LEVELS else None

        pairs, pair_indices = _factorise_codes(codes * n_groups + groups)
        pair_codes, pair_groups = np.divmod(pairs, n_groups)
        text_sample = TextSample(
            text.take(pair_codes),
            pair_groups,
            hash_strings(text)[pair_codes],
            np.bincount(pair_indices, weights),
            np.bincount(pair_indices, core).astype(np.int64),
            int(np.clip(TOTAL_TEXTS // n_groups, MIN_TEXTS_PER_GROUP, MAX_TEXTS_PER_GROUP)),
        ).keep_smallest_hashes()
        sizes = GroupSizes.from_groups(groups, n_groups, weights)
        return cls(sizes, sums, level_counts, MAX_TEXT_LEVELS, text_sample)

    def merge(self, other: Self) -> Self:
        """Add two summaries; drop sums that either lacks, and levels above `max_levels`."""
        level_counts = None
        if self.level_counts is not None and other.level_counts is not None:
            merged = dict(self.level_counts)
            for level, counts in other.level_counts.items():
                merged[level] = counts.merge(merged[level]) if level in merged else counts
            level_counts = merged if len(merged) <= self.max_levels else None
        shared_parsers = [name for name in self.sums if name in other.sums]
        return type(self)(
            self.value_sizes.merge(other.value_sizes),
            {name: self.sums[name].merge(other.sums[name]) for name in shared_parsers},
            level_counts,
            self.max_levels,
            self.text_sample and other.text_sample and self.text_sample.merge(other.text_sample),
        )


def _factorise_codes(codes: Ints) -> tuple[Ints, Ints]:
    """Return `np.unique(codes, return_inverse=True)`, without a sort if the codes are small."""
    if codes.max(initial=0) > 4 * len(codes):
        return np.unique(codes, return_inverse=True)
    occurs = np.bincount(codes) > 0
    indices = np.cumsum(occurs) - 1
    return np.flatnonzero(occurs), indices[codes]


def _count_levels(
    names: pa.Array, codes: Ints, groups: Ints, n_groups: int, weights: Floats | None
) -> dict[str, GroupSizes]:
    """Return each level's size by group. `codes` index `names`, which may have duplicates."""
    encoded = names.dictionary_encode()
    levels = encoded.indices.to_numpy().astype(np.intp)[codes]
    cell_count = len(encoded.dictionary) * n_groups
    cells = GroupSizes.from_groups(levels * n_groups + groups, cell_count, weights)
    return {
        name: cells.select(slice(index * n_groups, (index + 1) * n_groups))
        for index, name in enumerate(encoded.dictionary.to_pylist())
    }
