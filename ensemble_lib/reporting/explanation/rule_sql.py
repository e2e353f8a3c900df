"""Rules as SQL that is equivalent in Spark, DuckDB and PostgreSQL, except for identifier quotes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.arrays import Bools, Floats
from ensemble_lib.core.arrow_values import factorise_column, get_content_kind
from ensemble_lib.core.quoting import quote_identifier
from ensemble_lib.preprocessing.features.candidate_columns import extract_field
from ensemble_lib.preprocessing.features.coders import (
    RARE_LEVEL,
    CategoryCoder,
    NumberCoder,
    VectorCoder,
    format_shortest_number,
)
from ensemble_lib.preprocessing.features.number_parsing import (
    NUMBER,
    cast_to_text,
    match_cells,
    parse_numbers,
)
from ensemble_lib.preprocessing.features.ordinals import OrdinalCoder
from ensemble_lib.preprocessing.features.tags import TagCoder
from ensemble_lib.preprocessing.features.time_of_day import TimeOfDayCoder, format_hours
from ensemble_lib.reporting.explanation.bins import BinnedColumn
from ensemble_lib.reporting.explanation.sql_literals import add_null_test, format_literal
from ensemble_lib.reporting.explanation.tag_sql import TagSql, build_tag_sql

MAX_SENTINELS = 6
"""A numeric column with more distinct missing-value sentinels is not used in rules."""
_SORTABLE_TIME = r"^([01]\d|2[0-3]):\d\d(:[\d.]+)?$"
_DECIMAL_PRECISION = 38
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


@dataclass(frozen=True)
class NumberSql:
    """Formats conditions on a column of numbers, booleans, dates, times or durations."""

    column: BinnedColumn
    expression: str
    """Evaluates to null where the model sees a missing value."""
    type: pa.DataType
    """The column's type in the input."""

    def format_condition(self, allowed: Bools) -> str:
        """Return the predicate that selects the `allowed` bins; the last is for missing values."""
        bins, allows_missing = allowed[: self.column.n_bins], allowed[-1]
        if bins.all() or not bins.any():
            return add_null_test(self.expression, None, allows_missing)
        first_change = np.flatnonzero(bins != bins[0])[0]
        threshold = float(self.column.thresholds[first_change - 1])
        operator = "<=" if bins[0] else ">"
        if isinstance(self.column.coder, TimeOfDayCoder):
            comparison = f"{self.expression} {'<' if bins[0] else '>='} '{format_hours(threshold)}'"
        elif pa.types.is_boolean(self.type):
            comparison = f"{self.expression} = {format_literal(not bins[0])}"
        elif pa.types.is_duration(self.type):
            comparison = _compare_duration(self.expression, operator, threshold, self.type.unit)
        else:
            comparison = f"{self.expression} {operator} {self._format_threshold(threshold)}"
        return add_null_test(self.expression, comparison, allows_missing)

    def _format_threshold(self, threshold: float) -> str:
        """Return `threshold` as a SQL literal: a number or, for dates, a DATE or TIMESTAMP."""
        coder = self.column.coder
        assert isinstance(coder, NumberCoder)
        if not coder.dates:
            return format_literal(threshold)
        iso_text = coder.format_value(threshold)
        if "T" not in iso_text:
            return f"DATE '{iso_text}'"
        return f"TIMESTAMP '{np.datetime64(iso_text, 'us').item()}'"


@dataclass(frozen=True)
class CategorySql:
    """Formats conditions on a categorical column."""

    column: BinnedColumn
    expression: str
    cells_by_level: list[list[Any]]
    """The stored values of each level; empty for the rare levels, which are never listed."""
    sentinels: list[Any]
    """The stored values that mean a missing value."""

    def format_condition(self, allowed: Bools) -> str:
        """Return the predicate that selects the `allowed` bins; the last is for missing values."""
        bins, allows_missing = allowed[: self.column.n_bins], bool(allowed[-1])
        has_rare_level = not self.cells_by_level[-1]
        negated = bool(bins[-1] if has_rare_level else 2 * bins.sum() > len(bins) + 1)
        negated &= bool(self.column.levels) or bool(bins.all())  # ordered levels read best listed
        listed_levels = np.flatnonzero(bins != negated)
        cells = [cell for level in listed_levels for cell in self.cells_by_level[level]]
        if allows_missing != negated:
            cells += self.sentinels
        if not cells:
            return add_null_test(self.expression, None, allows_missing)
        literals = ", ".join(map(format_literal, cells))
        if len(cells) == 1:
            test = f"{'<>' if negated else '='} {literals}"
        else:
            test = f"{'NOT IN' if negated else 'IN'} ({literals})"
        return add_null_test(self.expression, f"{self.expression} {test}", allows_missing)


ColumnSql = NumberSql | CategorySql | TagSql


def build_column_sql(column: BinnedColumn, sample: pa.Table) -> ColumnSql | None:
    """Return a formatter for `column` as stored in `sample`; None if no SQL is portable."""
    coder = column.coder
    if isinstance(coder, VectorCoder) or "${" in coder.name:
        return None
    expression = quote_identifier(coder.column)
    for field in coder.path:
        expression = f"({expression}).{quote_identifier(field)}"
    stored = extract_field(sample[coder.column], coder.column, coder.path)
    if isinstance(coder, TagCoder):
        return build_tag_sql(column, expression, stored)
    cells = factorise_column(stored)[0].drop_null()
    if isinstance(coder, CategoryCoder | OrdinalCoder):
        return _build_category_sql(column, coder, expression, cells)
    if isinstance(coder, TimeOfDayCoder):
        return _build_time_sql(column, coder, expression, cells)
    assert isinstance(coder, NumberCoder)
    return _build_number_sql(column, coder, expression, cells)


def join_conditions(conjunctions: Sequence[Sequence[str]]) -> str:
    """Join the conditions of each conjunction with AND, and the conjunctions with OR."""
    terms = []
    for conditions in conjunctions:
        term = " AND ".join(conditions)
        terms.append(f"({term})" if len(conjunctions) > 1 and len(conditions) > 1 else term)
    return " OR ".join(terms)


def _build_category_sql(
    column: BinnedColumn, coder: CategoryCoder | OrdinalCoder, expression: str, cells: pa.Array
) -> CategorySql | None:
    """Group the distinct `cells` by level; None unless they are text, numbers or date32."""
    if get_content_kind(cells.type) not in ("text", "number") and not pa.types.is_date32(
        cells.type
    ):
        return None
    if isinstance(coder, OrdinalCoder):
        return _build_ordinal_sql(column, coder, expression, cells)
    one_hot = np.empty((len(cells), len(coder.levels)))
    coder.encode_into(cells, one_hot)
    cells_by_level = [_list_distinct_values(cells.filter(flags == 1)) for flags in one_hot.T]
    if coder.levels[-1] == RARE_LEVEL:
        cells_by_level[-1] = []
    sentinels = _list_distinct_values(cells.filter(np.isnan(one_hot[:, 0])))
    return CategorySql(column, expression, cells_by_level, sentinels)


def _build_ordinal_sql(
    column: BinnedColumn, coder: OrdinalCoder, expression: str, cells: pa.Array
) -> CategorySql:
    """Group `cells` by level; in a text column, a level without cells stands for itself."""
    indices, is_unseen = coder.match_levels(cells)
    is_text = get_content_kind(cells.type) == "text"
    cells_by_level = [
        _list_distinct_values(cells.filter(indices == index)) or [level] * is_text
        for index, level in enumerate(coder.levels)
    ]
    sentinels = _list_distinct_values(cells.filter((indices < 0) & ~is_unseen))
    return CategorySql(column, expression, cells_by_level, sentinels)


def _build_time_sql(
    column: BinnedColumn, coder: TimeOfDayCoder, expression: str, cells: pa.Array
) -> NumberSql | None:
    """Return a formatter if `cells` compare correctly with a literal such as '09:30'; else None."""
    is_missing = np.isnan(coder.seconds_coder.read_values(cells))
    text = cells.cast(pa.string())
    sentinels = _list_distinct_values(text.filter(is_missing))
    is_sortable = pc.match_substring_regex(text.filter(~is_missing), _SORTABLE_TIME)
    if len(sentinels) > MAX_SENTINELS or not pc.all(is_sortable).as_py():
        return None
    for sentinel in sentinels:
        expression = f"NULLIF({expression}, {format_literal(sentinel)})"
    return NumberSql(column, expression, cells.type)


def _build_number_sql(
    column: BinnedColumn, coder: NumberCoder, expression: str, cells: pa.Array
) -> NumberSql | None:
    """Return a formatter whose expression nullifies the sentinels in `cells` and casts text.

    Returns None for durations as text or with sentinels, more than `MAX_SENTINELS` sentinels,
    or text that has no portable cast.
    """
    is_missing = ~np.isfinite(coder.read_values(cells))
    sentinels = _list_distinct_values(cells.filter(is_missing))
    content_kind = get_content_kind(cells.type)
    is_time_of_day = coder.durations and not pa.types.is_duration(cells.type)
    has_duration_sentinels = bool(sentinels) and content_kind == "duration"
    if len(sentinels) > MAX_SENTINELS or is_time_of_day or has_duration_sentinels:
        return None
    for sentinel in sentinels:
        if pa.types.is_timestamp(cells.type):
            literal = f"TIMESTAMP '{sentinel}'"
        elif cells.type == pa.float32() and np.isfinite(sentinel):
            literal = f"CAST({format_shortest_number(sentinel)} AS REAL)"
        else:
            literal = format_literal(sentinel)
        expression = f"NULLIF({expression}, {literal})"
    if content_kind != "text":
        return NumberSql(column, expression, cells.type)
    pattern = r"\d{4}-\d\d-\d\d" if coder.dates else NUMBER
    text = cast_to_text(cells.filter(~is_missing))
    if not len(text) or not match_cells(text, pattern).all():
        return None
    if coder.dates:
        return NumberSql(column, f"CAST({expression} AS DATE)", cells.type)
    decimal = _cast_to_decimal(expression, text, column.thresholds)
    return NumberSql(column, decimal, cells.type) if decimal else None


def _list_distinct_values(cells: pa.Array) -> list[Any]:
    """Return the sorted distinct Python values of `cells`, with NaN at most once."""
    return list({repr(cell): cell for cell in cells.sort().to_pylist()}.values())


def _cast_to_decimal(expression: str, text: pa.Array, thresholds: Floats) -> str | None:
    """Cast to a DECIMAL that keeps each cell of `text` on its side of all `thresholds`.

    The dialects share no name for a double. Returns None if no scale is sufficient.
    """
    values = np.unique(parse_numbers(text).values)
    neighbours = np.searchsorted(values, thresholds)[:, None] + [-1, 0, 1]
    nearby_values = values.take(neighbours, mode="clip")
    distances = np.abs(nearby_values - thresholds[:, None])
    magnitude = np.abs(values).max(initial=0) or 1.0
    min_distance = distances[distances > 0].min(initial=magnitude)
    min_scale = -math.floor(np.log10(min_distance))
    max_scale = _DECIMAL_PRECISION - 1 - math.floor(np.log10(magnitude))
    # Spare digits are split evenly, as new rows may be larger or closer to a threshold.
    scale = max((min_scale + max_scale) // 2, 0)
    # DuckDB needs the mantissa to fit the type before it applies the exponent.
    mantissa_digits = pc.binary_length(pc.replace_substring_regex(text, r"^[+-]|[.eE].*", ""))
    scale = min(scale, _DECIMAL_PRECISION - max(pc.max(mantissa_digits).as_py(), 1))
    if not max(min_scale, 0) <= scale <= max_scale:
        return None
    return f"CAST({expression} AS DECIMAL({_DECIMAL_PRECISION}, {scale}))"


def _compare_duration(expression: str, operator: str, seconds: float, unit: str) -> str:
    """Compare a duration that is either an INTERVAL or, as in Parquet, an integer count of `unit`.

    Both branches must pass the type check for both types, so each casts from text.
    """
    interval = f"{seconds:f}"
    ticks = math.floor(Decimal(interval) * _TICKS_PER_SECOND[unit])
    return (
        f"CASE WHEN ({expression} * 0) || '' = '0' "
        f"THEN CAST({expression} || '' AS BIGINT) {operator} {ticks} "
        f"ELSE CAST({expression} || '' AS INTERVAL DAY TO SECOND) {operator} "
        f"INTERVAL '{interval}' SECOND END"
    )
