"""Parsing of dates, times and durations in text."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.arrays import Bools, Floats, Ints
from ensemble_lib.preprocessing.features.number_parsing import ParsedValues, flag_invalid_cells

SECOND, DAY = 1e6, 86_400e6
"""In microseconds."""
MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH_NUMBERS = {name: index + 1.0 for index, name in enumerate(MONTHS)}
_MONTH = rf"(?P<month>{'|'.join(MONTHS)})[a-z]*\.?"
_MINUTES = r":(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?"
_CLOCK = rf"(?P<hour>\d\d?){_MINUTES} ?(?P<half>[ap]m)?"
_ZONE = r" ?(?:z|utc|gmt)? ?(?:(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"
_TIME = rf"(?:(?:t|,? +){_CLOCK}{_ZONE})?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
AMBIGUOUS_DATE = rf"(?P<first>\d\d?)(?P<separator>[-/.])(?P<next>\d\d?)[-/.]{_YEAR}{_TIME}"
DATE_PATTERNS = (
    rf"(?P<year>\d{{4}})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?){_TIME}",
    AMBIGUOUS_DATE,
    rf"{_WEEKDAY}(?P<day>\d\d?)[- ]{_MONTH}[- ]{_YEAR}{_TIME}",
    rf"{_WEEKDAY}{_MONTH} (?P<day>\d\d?),? {_YEAR}{_TIME}",
    r"(?P<year>\d{4})-(?P<month>0[1-9]|1[0-2])",
)
_AMOUNT = r"\d+(?:\.\d+)?"
DURATION_PATTERNS = (
    _CLOCK,
    rf"(?P<sign>-)?(?P<hour>\d+){_MINUTES}",
    rf"(?P<day>-?\d+) days?(?:,? \+?(?P<hour>\d+){_MINUTES})?",
    rf"(?P<sign>-)?p(?:(?P<day>{_AMOUNT})d)?t\B(?:(?P<hour>{_AMOUNT})h)?"
    rf"(?:(?P<minute>{_AMOUNT})m)?(?:(?P<second>{_AMOUNT})s)?",
    rf"(?P<sign>-)?p(?P<day>{_AMOUNT})d",
)


def _join_patterns(patterns: tuple[str, ...]) -> str:
    """Return a case-insensitive alternation of `patterns`, without their named groups."""
    return "(?i:" + "|".join(re.sub(r"\?P<\w+>", "?:", pattern) for pattern in patterns) + ")"


DATE, CLOCK = _join_patterns(DATE_PATTERNS), _join_patterns((_CLOCK,))
DURATION = _join_patterns(DURATION_PATTERNS)


class _RegexGroups:
    """The named groups of a pattern in the cells that fully match it, whose indices are `rows`."""

    def __init__(self, text: pa.Array, pattern: str) -> None:
        found = pc.extract_regex(pc.utf8_lower(text), f"^{pattern}$")
        self.rows = np.flatnonzero(found.is_valid().to_numpy(zero_copy_only=False))
        self._groups = dict(
            zip((f.name for f in found.type), found.take(self.rows).flatten(), strict=True)
        )

    def parse_number(self, name: str, default: float = 0) -> Floats:
        """Return group `name` as numbers, `default` where absent; month names give 1-12."""
        if name not in self._groups:
            return np.full(len(self.rows), float(default))
        text = self._groups[name]
        if (
            name == "month"
            and (month_indices := pc.index_in(text, pa.array(MONTHS, text.type))).null_count == 0
        ):
            return month_indices.to_numpy() + 1.0
        digits = pc.if_else(pc.equal(text, ""), None, pc.replace_substring(text, ",", "."))
        return digits.cast(pa.float64()).fill_null(default).to_numpy()

    def match_group(self, name: str, word: str) -> Bools:
        """Return the mask of the matched cells in which group `name` equals `word`."""
        if name not in self._groups:
            return np.zeros(len(self.rows), bool)
        return pc.equal(self._groups[name], word).to_numpy(zero_copy_only=False)

    def compute_microseconds(self) -> Floats:
        """Return the total of the hour, minute and second groups in microseconds, after am/pm."""
        hours, after_noon = self.parse_number("hour"), self.match_group("half", "pm")
        is_12_hour = after_noon | self.match_group("half", "am")
        converted = hours % 12 + 12 * after_noon
        hours = np.where(is_12_hour, converted, hours)
        seconds = 3600 * hours + 60 * self.parse_number("minute")
        seconds += self.parse_number("second")
        return np.rint(seconds * SECOND)

    def parse_sign(self) -> Floats:
        """Return -1 for each matched cell whose sign group is a minus, and 1 for the others."""
        return np.where(self.match_group("sign", "-"), -1.0, 1.0)


class _StringGroups(_RegexGroups):
    """The same for ASCII strings, by Python's `re`: Arrow compiles its pattern on every call."""

    def __init__(self, strings: list[str], pattern: str) -> None:
        matches = [re.fullmatch(pattern, string.lower(), re.ASCII) for string in strings]
        self.rows = np.array([row for row, match in enumerate(matches) if match], np.intp)
        self._matches = [match.groupdict() for match in matches if match]

    def parse_number(self, name: str, default: float = 0) -> Floats:
        texts = (groups.get(name) or str(default) for groups in self._matches)
        return np.array(
            [_MONTH_NUMBERS.get(text) or float(text.replace(",", ".")) for text in texts]
        )

    def match_group(self, name: str, word: str) -> Bools:
        return np.array([groups.get(name) == word for groups in self._matches], bool)


def _match_groups(text: pa.Array | list[str], rows: Ints, pattern: str) -> _RegexGroups:
    """Match `pattern` against the `rows` of `text`."""
    if isinstance(text, list):
        return _StringGroups([text[row] for row in rows], pattern)
    return _RegexGroups(text.take(rows), pattern)


def infer_day_first(text: pa.Array) -> tuple[bool, bool]:
    """Return whether dates such as 03/04/2024 start with the day, and whether that is certain."""
    groups = _RegexGroups(text, AMBIGUOUS_DATE)
    day_first_count, month_first_count = (
        (groups.parse_number(name) > 12).sum() for name in ("first", "next")
    )
    if day_first_count or month_first_count:
        return bool(day_first_count > month_first_count), True
    dotted = groups.match_group("separator", ".")  # no locale has dots and the month first
    return bool(dotted.any()), bool(dotted.all())


def parse_dates(text: pa.Array, day_first: bool) -> ParsedValues:
    """Parse `text` as days since 1970; a time without a zone is taken as UTC."""
    return flag_invalid_cells(text, compute_dates(text, day_first))


def compute_dates(text: pa.Array | list[str], day_first: bool) -> Floats:
    """Return the values of `parse_dates`, NaN where `text` is no date; a list must be ASCII."""
    values = np.full(len(text), np.nan)
    unparsed = np.arange(len(text))
    for pattern in DATE_PATTERNS:
        if not len(unparsed):
            break
        if not len((groups := _match_groups(text, unparsed, pattern)).rows):
            continue
        if pattern == AMBIGUOUS_DATE:
            day, month = map(
                groups.parse_number, ("first", "next") if day_first else ("next", "first")
            )
        else:
            day, month = groups.parse_number("day", 1), groups.parse_number("month")
        year = groups.parse_number("year")
        if not pattern.startswith("(?P<year>"):
            year = year + 1900 * (year < 100) + 100 * (year < 69)
        year_offsets = (year - 1970) * 12
        month_offsets = year_offsets + month - 1
        months = month_offsets.astype(np.int64).astype("M8[M]")
        start, end = (
            month_start.astype("M8[D]").astype(np.int64)
            for month_start in (months, months + np.timedelta64(1, "M"))
        )
        utc_offset = groups.parse_sign() * (
            3600 * groups.parse_number("zone_hour") + 60 * groups.parse_number("zone_minute")
        )
        days = start + day - 1
        local_times = days * DAY + groups.compute_microseconds()
        timestamps = local_times - utc_offset * SECOND
        valid = (month >= 1) & (month <= 12) & (day >= 1) & (day <= end - start)
        values[unparsed[groups.rows[valid]]] = timestamps[valid] / DAY
        unparsed = np.delete(unparsed, groups.rows)
    return values


def parse_durations(text: pa.Array) -> ParsedValues:
    """Parse 1:30:00, 2 days 01:30:00 or PT1H30M as seconds; 1:30 is hours and minutes."""
    return flag_invalid_cells(text, compute_durations(text))


def compute_durations(text: pa.Array | list[str]) -> Floats:
    """Return the values of `parse_durations`, NaN where `text` is none; a list must be ASCII."""
    values = np.full(len(text), np.nan)
    unparsed = np.arange(len(text))
    for pattern in DURATION_PATTERNS:
        if not len(unparsed):
            break
        if not len((groups := _match_groups(text, unparsed, pattern)).rows):
            continue
        values[unparsed[groups.rows]] = (
            groups.parse_sign()
            * (groups.parse_number("day") * DAY + groups.compute_microseconds())
            / SECOND
        )
        unparsed = np.delete(unparsed, groups.rows)
    return values
