"""SQL that parses a cell's text with the encoder's patterns, so that any column type works."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow.compute as pc
from sqlglot import exp

from ensemble_lib.core.arrays import Floats
from ensemble_lib.preprocessing.features.coders import NumberCoder
from ensemble_lib.preprocessing.features.number_parsing import (
    INFINITE,
    MISSING,
    NUMBER,
    build_text_array,
    parse_sentinels,
)
from ensemble_lib.preprocessing.features.time_parsing import (
    AMBIGUOUS_DATE,
    DATE_PATTERNS,
    DAY,
    DURATION_PATTERNS,
    MONTHS,
    SECOND,
)
from ensemble_lib.reporting.export.builder import Sql, SqlBuilder

WHITESPACE = "\t\n\v\f\r \u00a0\u2003\u2009\u202f\u3000"
_GROUP_START = re.compile(r"(?<!\\)\((?:\?i?:|\?P<(\w+)>)?")
_WORD_VALUES = {"": 0, "+": 0, "-": 1, "am": 1, "pm": 2}
"""The number for each text of a time pattern's group that is neither digits nor a month."""
GroupReader = Callable[[str], Sql | float]
"""Maps a group's name to its number; 0 if the pattern or the cell lacks the group."""


def trim_text(sql: SqlBuilder, text: Sql) -> Sql:
    return exp.Trim(this=sql.to_node(text), expression=sql.to_node(WHITESPACE))


def lower_texts(texts: Sequence[str]) -> list[str]:
    """Return `texts` trimmed and in lower case, as the encoder compares them."""
    return pc.utf8_lower(build_text_array(texts)).to_pylist()


def match_pattern(sql: SqlBuilder, text: Sql, pattern: str) -> Sql:
    """Return whether the lower-case `text` matches `pattern` as a whole."""
    return sql.fill_template(
        sql.dialect.match_pattern, value=text, regex=_convert_pattern(sql, pattern)[0]
    )


def _convert_pattern(sql: SqlBuilder, pattern: str, group: str = "") -> tuple[str, int]:
    """Return `pattern` for lower-case text in any dialect, and the index of `group` in it.

    PostgreSQL has no inline flags or named groups, and BigQuery allows one capturing group.
    """
    names = _GROUP_START.findall(pattern := f"({pattern})")
    other_start = "(?:" if sql.dialect.has_non_capturing_groups else "("
    pattern = _GROUP_START.sub(lambda start: "(" if start[1] == group else other_start, pattern)
    # \B only rejects an empty duration. An escaped character keeps its case, as \D is not \d.
    pattern = re.sub(r"\\.|([A-Z])", lambda x: x[0].lower() if x[1] else x[0], pattern)
    return "^" + pattern.replace(r"\B", "") + "$", names.index(group) + 1


def is_missing_level(sql: SqlBuilder, text: Sql, missing: Sequence[str]) -> Sql:
    """As `format_levels`: whether the trimmed `text` denotes a missing value; never NULL."""
    lower = sql.fill_template("LOWER(value)", value=text)
    branches: list[tuple[Sql, Sql]] = [(sql.fill_template("value IS NULL", value=text), exp.true())]
    if missing:
        branches.append((_is_listed(sql, lower, lower_texts(missing)), exp.true()))
    if len(sentinels := parse_sentinels(missing)):
        number = sql.fill_template("CAST(value AS DOUBLE)", value=text)
        branches.append((match_pattern(sql, lower, NUMBER), _is_listed(sql, number, sentinels)))
    branches.append((_is_listed(sql, lower, ["none", "nil"]), exp.false()))
    return sql.build_case(branches, match_pattern(sql, lower, MISSING))


def _is_listed(sql: SqlBuilder, value: Sql, listed: Sequence[str] | Floats) -> Sql:
    return sql.fill_template("value IN (listed)", value=value, listed=list(listed))


def raise_error(sql: SqlBuilder, text: Sql, message: str) -> Sql:
    """Return a double whose evaluation fails, with `text` and `message` in the engine's error."""
    return sql.fill_template("CAST(value || message AS DOUBLE)", value=text, message=f" {message}")


def read_numbers(sql: SqlBuilder, coder: NumberCoder, columns: Sequence[Sql]) -> Sql:
    """As `NumberCoder.read_values`: the array of the `columns`, with NULL for missing values."""
    is_time = coder.dates or coder.durations
    template = sql.dialect.format_time if is_time else sql.dialect.format_number
    texts = sql.map_items(
        sql.build_array(sql.fill_template(template, value=column) for column in columns),
        lambda text, _: sql.fill_template("LOWER(value)", value=trim_text(sql, text)),
        is_text=True,
    )
    numbers = sql.map_items(texts, lambda text, _: _parse_cell(sql, coder, text), is_text=True)
    return nullify_sentinels(sql, numbers, coder.sentinels)


def nullify_sentinels(sql: SqlBuilder, numbers: Sql, sentinels: Floats) -> Sql:
    """Return the array `numbers` with NULL in place of `sentinels`."""
    if not len(sentinels := sentinels[np.isfinite(sentinels)]):
        return numbers
    return sql.map_items(
        numbers, lambda x, _: sql.build_case([(_is_listed(sql, x, sentinels), None)], x)
    )


def _parse_cell(sql: SqlBuilder, coder: NumberCoder, text: Sql) -> Sql:
    """Parse trimmed, lower-case `text`. As in `predict`, an invalid cell is an error."""
    branches: list[tuple[Sql, Sql | float | None]] = []
    if coder.missing:
        branches.append((_is_listed(sql, text, lower_texts(coder.missing)), None))
    if not coder.dates:
        number = sql.fill_template("CAST(value AS DOUBLE)", value=text)
        branches.append((match_pattern(sql, text, NUMBER), number))
    if coder.dates:
        for pattern in DATE_PATTERNS:
            branches.append(_parse_date(sql, text, pattern, coder.day_first, DAY))
    elif coder.durations:
        branches += [_parse_duration(sql, text, pattern) for pattern in DURATION_PATTERNS]
        branches.append(_parse_date(sql, text, DATE_PATTERNS[0], False, SECOND))  # a timestamp
    else:
        branches.append((sql.fill_template("value = 'true'", value=text), 1.0))
        branches.append((sql.fill_template("value = 'false'", value=text), 0.0))
    branches.append((match_pattern(sql, text, f"{MISSING}|{INFINITE}"), None))
    expected = "date" if coder.dates else "duration" if coder.durations else "number"
    return sql.build_case(branches, raise_error(sql, text, f"is not a {expected}"))


def _parse_date(
    sql: SqlBuilder, text: Sql, pattern: str, day_first: bool, unit: float
) -> tuple[Sql, Sql]:
    """As `parse_dates`: the test for `pattern`, and the time since 1970 in `unit` microseconds."""

    def compute_time(read_group: GroupReader) -> Sql:
        day_name, month_name = "day", "month"
        if pattern == AMBIGUOUS_DATE:
            day_name, month_name = ("first", "next") if day_first else ("next", "first")
        year = read_group("year")
        if not pattern.startswith("(?P<year>"):
            century = "CASE WHEN y < 69.0 THEN 2000.0 WHEN y < 100.0 THEN 1900.0 ELSE 0.0 END"
            year = sql.fill_template(f"y + {century}", y=year)
        parts = {"y": year, "m": read_group(month_name), "d": read_group(day_name) or 1}
        days = sql.fill_template(
            sql.dialect.count_days,
            **{name: sql.fill_template("CAST(x AS INT)", x=part) for name, part in parts.items()},
        )
        return sql.fill_template(
            "(86400.0 * whole + clock - (1.0 - 2.0 * negative) * (3600.0 * h + 60.0 * m)) / n",
            whole=days,
            clock=_compute_seconds(sql, read_group),
            negative=read_group("sign"),
            h=read_group("zone_hour"),
            m=read_group("zone_minute"),
            n=unit / SECOND,
        )

    return match_pattern(sql, text, pattern), _bind_groups(sql, text, pattern, compute_time)


def _parse_duration(sql: SqlBuilder, text: Sql, pattern: str) -> tuple[Sql, Sql]:
    """As `parse_durations`: the test for `pattern`, and the seconds."""

    def compute_duration(read_group: GroupReader) -> Sql:
        return sql.fill_template(
            "(1.0 - 2.0 * negative) * (86400.0 * d + clock)",
            negative=read_group("sign"),
            d=read_group("day"),
            clock=_compute_seconds(sql, read_group),
        )

    return match_pattern(sql, text, pattern), _bind_groups(sql, text, pattern, compute_duration)


def _compute_seconds(sql: SqlBuilder, read_group: GroupReader) -> Sql:
    """Return the total of the hour, minute and second groups, after am and pm."""
    return sql.fill_template(
        "3600.0 * CASE WHEN half = 0.0 THEN h ELSE h - 12.0 * (FLOOR(h / 12.0) - half + 1.0) END"
        " + 60.0 * m + s",
        half=read_group("half"),
        h=read_group("hour"),
        m=read_group("minute"),
        s=read_group("second"),
    )


def _bind_groups(
    sql: SqlBuilder, text: Sql, pattern: str, build_body: Callable[[GroupReader], Sql]
) -> Sql:
    """Extract the named groups of `pattern` from `text` as numbers, for `build_body`."""
    names = [name for name in _GROUP_START.findall(pattern) if name not in ("", "separator")]
    words = _WORD_VALUES
    if MONTHS[0] in pattern:
        words = words | {month: number for number, month in enumerate(MONTHS, 1)}

    def extract_group(name: str) -> Sql:
        regex, index = _convert_pattern(sql, pattern, name)
        return sql.fill_template(sql.dialect.extract_group, value=text, regex=regex, idx=index)

    def parse_group(group: Sql, _: Sql) -> Sql:
        return sql.build_case(
            [(word, float(number)) for word, number in words.items()],
            sql.fill_template("CAST(REPLACE(value, ',', '.') AS DOUBLE)", value=group),
            subject=sql.fill_template("COALESCE(value, '')", value=group),
        )

    def read_groups() -> Sql:
        texts = sql.build_array(map(extract_group, names))
        groups = sql.define_variable("groups", sql.map_items(texts, parse_group, is_text=True))
        return build_body(
            lambda name: sql.get_item(groups, names.index(name) + 1) if name in names else 0.0
        )

    return sql.build_scope(read_groups)
