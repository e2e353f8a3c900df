"""Detection of numeric columns that hold ids, counters, codes or dates, not measurements.

The values decide, and the name only resolves ambiguous cases. A column that remains ambiguous is
used: dropping a measurement is the worse error.
"""

import re
from typing import NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Floats

_ID_WORDS = {"id", "uuid", "guid", "rowid", "userid"}
_ADDRESS_WORDS = {"zip", "zipcode", "postcode", "phone"}
_CODE_WORDS = {"code", "cod", "codigo", "código"}
_COUNTER_WORDS = {"idx", "key", "no", "nr", "num", "number", "row", "rownames", *_CODE_WORDS}
_DATE_WORDS = {"date", "datetime", "dob", "dt", "timestamp", "datum", "fecha"}
_EVENT_WORDS = {"at", "on", "created", "joined", "modified", "registered", "updated"}
_TIME_WORDS = {"day", "epoch", "time", "ts", *_EVENT_WORDS}
_LINKING_WORDS = {"by", "has", "in", "is", "of", "on", "per", "since", "to", "with", "without"}
"""The word after one of these does not describe the column's content, as in minutes_on_phone."""
_QUANTITY_WORDS = {
    *("age", "amount", "balance", "bytes", "cost", "count", "income", "population", "price"),
    *("rank", "ranking", "revenue", "salary", "sales", "score", "size", "total", "value", "wage"),
}
_SPREADSHEET_EPOCH = 25_569
"""The spreadsheet serial number of 1970-01-01."""
_MIN_ROWS = 10
"""With fewer rows, measurements may be distinct and close together by chance."""
_MIN_SEQUENCE_LENGTH = 100
"""Ages or years may also be unique and consecutive, but not this many of them."""
_MAX_EXPECTED_TIES = 30
"""If chance would give more ties than this and there is none, the values were generated unique."""
ID, COUNTER, CODE, TIME = "an id", "a counter or id", "a code", "a date or time"


class NonFeatureMatch(NamedTuple):
    """The kind of non-feature that a column is or, unless `certain`, may be."""

    kind: str
    certain: bool


def is_id_name(name: str) -> bool:
    """Return whether `name` clearly denotes an id: customer_id, orderId, ID_CLIENT, Unnamed: 0."""
    if re.fullmatch(r"unnamed: \d+|__index_level_\d+__", name.lower()):
        return True
    words = _split_words(name)
    return _find_head_word(words) in _ID_WORDS or words[:1] == ["id"]


def is_id_or_address_name(name: str) -> bool:
    """Return whether `name` suggests an id, a postal code or a telephone number."""
    words = _split_words(name)
    postal = words[-2:] in (["zip", "code"], ["postal", "code"])
    return is_id_name(name) or postal or _find_head_word(words) in _ADDRESS_WORDS


def detect_non_feature_column(
    name: str, values: Floats, n_rows: float, present_share: float
) -> NonFeatureMatch | None:
    """Classify a numeric column as an id, counter, code or date; return None for a measurement.

    `values` are the column's finite values in a sample of the distinct rows. They represent
    `n_rows` rows, which are `present_share` of the table.
    """
    match = _detect_non_feature_kind(name, values, n_rows, present_share)
    if match and _find_head_word(_split_words(name)) in _QUANTITY_WORDS:
        return NonFeatureMatch(match.kind, False) if match.certain else None
    return match


def _detect_non_feature_kind(
    name: str, values: Floats, n_rows: float, present_share: float
) -> NonFeatureMatch | None:
    """Classify as `detect_non_feature_column` does, without its exemption for quantity names.

    Returns None for a measurement.
    """
    words, distinct = _split_words(name), np.unique(values)
    head_word, integral = _find_head_word(words), np.array_equal(distinct, np.rint(distinct))
    match = _detect_numeric_date(words, distinct, integral)
    if not integral:
        return match
    if is_id_name(name):
        # A leading word may be an adjective, as in id_checks.
        return NonFeatureMatch(
            ID,
            head_word in _ID_WORDS
            or len(distinct) > min(_MIN_ROWS * 3, len(values) / 2)
            or words[0] != "id",
        )
    if is_id_or_address_name(name) and np.median(distinct) >= (
        100_000 if "phone" in words else 1_000
    ):
        return NonFeatureMatch(ID, True)
    if match and match.certain:
        return match
    has_counter_name = head_word in _COUNTER_WORDS or words in (["index"], ["row", "index"])
    if has_counter_name and _are_row_numbers(distinct, len(values)):
        return NonFeatureMatch(COUNTER, True)
    if (has_counter_name or _CODE_WORDS & {*words[:1]}) and _have_equal_digit_count(distinct):
        return NonFeatureMatch(CODE, True)
    if _are_prefixed_counters(distinct):
        match = NonFeatureMatch(CODE, True)
    elif (
        len(distinct) == len(values)
        and present_share > 0.9
        and _are_generated_ids(distinct, n_rows)
    ):
        certain = (
            len(distinct) >= _MIN_SEQUENCE_LENGTH or distinct[0] in (0, 1) or distinct[0] > 10_000
        )
        match = NonFeatureMatch(COUNTER, bool(certain))
    elif head_word in ("", "c") and _are_serial_numbers(distinct, len(values)):
        match = match or NonFeatureMatch(ID, False)
    elif (
        len(distinct) == len(values) >= 2 * _MIN_SEQUENCE_LENGTH
        and distinct[0] in (0, 1)
        and _are_dense(distinct)
    ):
        # Under integer row weights, a row number repeats as a measurement does.
        match = match or NonFeatureMatch(COUNTER, False)
    return match


def _split_words(name: str) -> list[str]:
    """Split a snake_case or camelCase name into lower-case words and digit groups."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+", name)]


def _find_head_word(words: list[str]) -> str:
    """Return the word that describes a column's content: the last, or the last before a link.

    A link is one of `_LINKING_WORDS`. Digits are ignored, and a name such as has_x or number_of_x
    gives "count".
    """
    words = [word for word in words if not word.isdigit()]
    if words[:1] in (["has"], ["is"], ["with"]) or words[:2] in (["number", "of"], ["no", "of"]):
        return "count"
    link_index = next(
        (index for index in range(1, len(words) - 1) if words[index] in _LINKING_WORDS), None
    )
    return "".join(words[:link_index][-1:])


def _detect_numeric_date(
    words: list[str], distinct: Floats, integral: bool
) -> NonFeatureMatch | None:
    """Detect dates stored as yyyymmdd, spreadsheet serial days, or Unix time in s, ms, µs or ns.

    `distinct` are the column's sorted distinct values, here and in the functions below; `integral`
    is true if all are integers. Returns None if the values are no dates.
    """
    head_word, extremes = _find_head_word(words), distinct[[0, -1]]
    has_date_name = bool(_DATE_WORDS & {head_word, *words[:1]})
    has_time_name = has_date_name or head_word in _TIME_WORDS
    if _are_yyyymmdd_dates(distinct) and (has_time_name or len(distinct) >= _MIN_ROWS):
        return NonFeatureMatch(TIME, True)
    days = extremes - _SPREADSHEET_EPOCH
    if has_date_name and _is_within_years(days, 1920, 2050):
        return NonFeatureMatch(TIME, True)
    day_ranges = [days, *(extremes / (86_400 * 1000**n) for n in range(4))]
    # A "time" or "day" in the ten thousands may equally be milliseconds or steps, unless the values
    # are uniform, as the days of a period are.
    is_period = integral and len(distinct) > 1 and _are_uniform(distinct)
    named_ranges = day_ranges if is_period or head_word in _EVENT_WORDS else day_ranges[1:]
    if has_time_name and any(_is_within_years(day_range, 1990, 2050) for day_range in named_ranges):
        return NonFeatureMatch(TIME, True)
    if (
        integral
        and len(distinct) >= _MIN_ROWS
        and any(_is_within_years(day_range, 2005, 2035) for day_range in day_ranges)
    ):
        # A period is uniform with steps of a day or a week; a measurement has a mode and tails.
        steps = np.diff(distinct)
        resembles_period = is_period and np.gcd.reduce(steps.astype(np.int64)) in (1, 7)
        return NonFeatureMatch(
            TIME, bool(resembles_period and len(distinct) >= _MIN_SEQUENCE_LENGTH)
        )
    return None


def _is_within_years(day_range: Floats, first_year: int, last_year: int) -> bool:
    """Return whether a (minimum, maximum) pair of days since 1970 is within the given years."""
    years = 1970 + day_range / 365.25
    return bool(first_year <= years[0] and years[1] <= last_year)


def _are_yyyymmdd_dates(distinct: Floats) -> bool:
    """Return whether all values have a year from 1900 to 2100, a month and a day up to 31."""
    if distinct[0] < 19_000_000:
        return False
    year, month, day = distinct // 10_000, distinct // 100 % 100, distinct % 100
    valid_years = year.max() <= 2100
    valid_months = month.min() >= 1 and month.max() <= 12
    return bool(valid_years and valid_months and day.min() >= 1 and day.max() < 32)


def _have_equal_digit_count(distinct: Floats) -> bool:
    """Return whether all values have the same number of digits, at least 4, as account numbers."""
    return bool(distinct[0] >= 1_000 and len(f"{distinct[0]:.0f}") == len(f"{distinct[-1]:.0f}"))


def _are_serial_numbers(distinct: Floats, n_values: int) -> bool:
    """Return whether the values are large and nearly unique: suspect in an unnamed column (_c0)."""
    return bool(
        len(distinct) >= max(0.9 * n_values, _MIN_SEQUENCE_LENGTH) and np.median(distinct) >= 1e5
    )


def _are_prefixed_counters(distinct: Floats) -> bool:
    """Return whether the values are a prefix, such as a region, followed by a restarting counter.

    Within a prefix, a measurement fills the range or is anywhere in it. A counter starts at the
    bottom and ends well below the top.
    """
    if distinct[0] < 1_000 or distinct[-1] > 100 * distinct[0]:
        return False
    for modulus in 10.0 ** np.arange(2, int(np.log10(distinct[-1])) + 1):
        _, first, sizes = np.unique(distinct // modulus, return_index=True, return_counts=True)
        first, last = first[sizes >= 4], (first + sizes - 1)[sizes >= 4]
        if len(first) >= 5 and (last - first + 1).sum() >= 0.8 * len(distinct):
            low, high = distinct[first] % modulus / modulus, distinct[last] % modulus / modulus
            if np.mean(low < 0.15) >= 0.8 and np.mean(high < 0.65) >= 0.7:
                return True
    return False


def _are_uniform(distinct: Floats) -> bool:
    """Return whether the values are uniform over their range, by a Kolmogorov-Smirnov-like test."""
    positions = (distinct - distinct[0]) / (distinct[-1] - distinct[0])
    max_deviation = np.abs(positions - np.linspace(0, 1, len(distinct))).max()
    return bool(max_deviation < min(0.1, 0.02 + 2 / np.sqrt(len(distinct))))


def _are_row_numbers(distinct: Floats, n_values: int) -> bool:
    """Return whether the values are nearly unique and regular, or count up within a few groups."""
    counts_up = distinct[0] in (0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1
    restarts = counts_up and len(distinct) >= max(30, 0.2 * n_values)
    nearly_unique = len(distinct) >= 0.9 * n_values
    return restarts or (
        nearly_unique
        and (len(distinct) < 3 * _MIN_ROWS or _are_uniform(distinct) or _are_dense(distinct))
    )


def _are_dense(distinct: Floats) -> bool:
    """Return whether the median step between the values is 1."""
    return bool(np.median(np.diff(distinct)) == 1)


def _are_generated_ids(distinct: Floats, n_rows: float) -> bool:
    """Return whether unique integers are too regular to be measurements."""
    count, span, steps = len(distinct), distinct[-1] - distinct[0], np.diff(distinct)
    # A sample of distinct rows shows each age once, though the table has it many times.
    if span / steps.min() + 1 < n_rows / 3 and count < 10 * _MIN_SEQUENCE_LENGTH:
        return False
    if count < _MIN_ROWS:
        return bool(count > 3 and distinct[0] in (0, 1) and span == count - 1)
    if np.median(np.abs(distinct)) > 2**53:
        return True
    fills_range = span < 1.25 * n_rows or steps.min() == steps.max()
    expected_ties = (4 / (distinct[8:] - distinct[:-8])).sum()
    # Spark's monotonically_increasing_id stores the partition index above bit 33.
    by_partition = distinct[-1] >= 2**33 and (distinct % 2**33).max() < n_rows
    uniform = _are_uniform(distinct)
    return bool(by_partition or (uniform and (fills_range or expected_ties > _MAX_EXPECTED_TIES)))
