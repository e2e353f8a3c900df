"""Parsing of numbers and missing-value markers in text. Patterns are valid in RE2 and Java."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.arrays import Bools, Floats
from ensemble_lib.core.arrow_values import (
    MAX_TEXT_LENGTH,
    floor_nanoseconds,
    to_microsecond_type,
    truncate_text,
)

BLANK = "[ \t\u00a0\u202f]"
MISSING = (
    r"(?i:|n/?a|n\.a\.|nan|null|none|nil|<na>|\\N|\?|\.|--?|–|—"
    r"|#n/a|#nv|#div/0!|#value!|#num!|#null!)"
)
INFINITE = r"(?i:[+-]?inf(?:inity)?)"
TRUE, FALSE = "(?i:true)", "(?i:false)"
EXPONENT = r"(?:[eE][+-]?\d+)?"
NUMBER = rf"[+-]?(?:\d+\.?\d*|\.\d+){EXPONENT}"
PADDED = r"0\d+"
"""Digits with a leading zero, which a number would lose, as in the id 007."""
_AFFIX = rf"(?:[-+−($€£¥%)<>~']|{BLANK})*"
_GROUPED = rf"\d{{1,3}}(?:(?:[.,'’]|{BLANK})\d{{2,3}})*(?:[.,'’]|{BLANK})\d{{3}}"
NUMBER_LIKE = rf"{_AFFIX}(?:(?:{_GROUPED}|\d+)(?:[.,]\d*)?|[.,]\d+){EXPONENT}{_AFFIX}"
"""A number in any locale, with optional digit grouping, currency symbol or percent sign."""
_PLAIN_NUMBER = re.compile(NUMBER, re.ASCII)


def anchor_pattern(pattern: str) -> str:
    """Return a regular expression that matches `pattern` as a whole cell, ignoring outer blanks."""
    return f"^{BLANK}*(?:{pattern}){BLANK}*$"


def match_cells(text: pa.Array, pattern: str) -> Bools:
    """Return the mask of the cells that fully match `pattern`, ignoring outer blanks.

    A null counts as an empty string.
    """
    if not len(text):  # compiling the pattern is most of the cost for a few cells
        return np.zeros(0, bool)
    found = pc.match_substring_regex(text.fill_null(""), anchor_pattern(pattern))
    return found.to_numpy(zero_copy_only=False)


def cast_to_text(column: pa.Array) -> pa.Array:
    """Return the cells as trimmed, truncated strings; equal numbers of any type give equal text."""
    # Spark represents uint64 as a decimal, and has no nanoseconds.
    if pa.types.is_decimal(column.type) or column.type == pa.uint64():
        column = column.cast(pa.string()).cast(pa.float64())
    else:
        column = floor_nanoseconds(column).cast(to_microsecond_type(column.type))
    return pc.utf8_trim_whitespace(truncate_text(column.cast(pa.large_string())))


class ParsedValues(NamedTuple):
    values: Floats
    """NaN where the cell is missing or invalid."""
    invalid: Bools
    """True if the cell is neither a value nor a missing-value marker."""


def flag_invalid_cells(text: pa.Array, values: Floats) -> ParsedValues:
    """Return the `values` parsed from `text`, with the mask of the NaNs that are not missing."""
    invalid = np.isnan(values)
    invalid[invalid] = ~match_cells(text.filter(invalid), f"{MISSING}|{INFINITE}")
    return ParsedValues(values, invalid)


def parse_numbers(text: pa.Array) -> ParsedValues:
    """Parse the result of `cast_to_text` as numbers with a decimal point; true is 1 and false 0."""
    is_number = match_cells(text, NUMBER)
    values = np.full(len(text), np.nan)
    digits = pc.utf8_ltrim(text.filter(is_number), "+")
    values[is_number] = digits.cast(pa.float64()).to_numpy()
    if len(others := np.flatnonzero(~is_number)):
        words = text.take(others)
        values[others[match_cells(words, TRUE)]] = 1
        values[others[match_cells(words, FALSE)]] = 0
    return flag_invalid_cells(text, values)


def build_text_array(strings: Sequence[str]) -> pa.Array:
    """Return `strings` as an Arrow array, normalised by `cast_to_text`."""
    return cast_to_text(pa.array(strings, pa.large_string()))


def parse_plain_number(text: str) -> float | None:
    """Return the value of `text` if it matches `NUMBER` and is not truncated, and else None."""
    return float(text) if len(text) <= MAX_TEXT_LENGTH and _PLAIN_NUMBER.fullmatch(text) else None


def parse_sentinels(missing: Sequence[str]) -> Floats:
    """Return the values of those missing-value markers in `missing` that are numbers."""
    values = (parse_plain_number(marker.strip()) for marker in missing)
    return np.array([value for value in values if value is not None], np.float64)


def match_sentinels(values: Floats, sentinels: Floats) -> Bools:
    """Return the mask of the `values` that are in `sentinels`.

    They are compared at the precision of `values`, as -999.9 differs between 32 and 64 bits.
    """
    with np.errstate(over="ignore"):
        return np.isin(values, sentinels.astype(values.dtype))


def nullify_missing_markers(text: pa.Array, missing: Sequence[str]) -> pa.Array:
    """Replace the `missing` markers, in any letter case or numeric form, with null.

    `text` is a result of `cast_to_text`.
    """
    if not missing:
        return text
    marked = pc.is_in(pc.utf8_lower(text), pc.utf8_lower(build_text_array(missing)))
    marked = marked.to_numpy(zero_copy_only=False)
    if len(sentinels := parse_sentinels(missing)):
        marked = marked | (
            match_sentinels(parse_numbers(text).values, sentinels) & match_cells(text, NUMBER)
        )
    return pc.if_else(marked, None, text)
