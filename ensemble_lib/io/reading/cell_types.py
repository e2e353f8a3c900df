"""Inferring the type of each CSV column from the formats of all its cells."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.arrays import Bools
from ensemble_lib.core.errors import InputError
from ensemble_lib.preprocessing.features.number_parsing import (
    BLANK,
    EXPONENT,
    INFINITE,
    MISSING,
    NUMBER,
    match_cells,
)

CellFormats = dict[str, str]
"""An example cell for each format that occurs in a column."""

_FIRST_CELLS = 100
_UNITS = "$€£¥%"
_GROUP_SEPARATORS = " \t\u00a0\u202f'’"
_SIGN = "[+−-]?"
_LEADING_DIGITS = r"[1-9]\d{0,2}"
_SPACED = rf"{_LEADING_DIGITS}(?:[{_GROUP_SEPARATORS}]\d{{3}})+"


def _build_grouped_pattern(group: str) -> str:
    """Return a regex for an integer with the separator `group`, as in 1,234 or 1,23,456."""
    return rf"{_LEADING_DIGITS}(?:{group}\d\d)*(?:{group}\d{{3}})+"


def _build_decimal_pattern(mark: str, group: str) -> str:
    """Return a regex for a signed number with the decimal `mark`, optionally grouped."""
    plain = rf"(?:\d+{mark}\d*|{mark}\d+){EXPONENT}"
    return rf"{_SIGN}(?:{plain}|(?:{_build_grouped_pattern(group)}|{_SPACED}){mark}\d*)"


# A cell has the first format that it matches. The last word names the decimal mark that the
# format implies, unless it is ambiguous.
_NUMBER_FORMATS = {
    "ambiguous point": rf"{_SIGN}{_LEADING_DIGITS}\.\d{{3}}",
    "point": r"[+-]?(?:\d+\.\d*|\.\d+)" + EXPONENT,
    "code": r"0\d+|\+\d{8,}",
    "whole": r"[+-]?\d{1,18}",
    "long": r"[+-]?\d+",
    "ambiguous comma": rf"{_SIGN}{_LEADING_DIGITS},\d{{3}}",
    "comma": _build_decimal_pattern(",", r"\."),
    "formatted point": _build_decimal_pattern(r"\.", ","),
    "grouped, implies point": _SIGN + _build_grouped_pattern(","),
    "grouped, implies comma": _SIGN + _build_grouped_pattern(r"\."),
    "formatted whole": rf"{_SIGN}(?:{_SPACED}|\d{{1,18}})",
    "exponent": rf"{_SIGN}\d+[eE][+-]?\d+|{INFINITE}",
}
_DATE = r"[12]\d{3}-\d\d-\d\d"
_TIME = rf"{_DATE} \d\d:\d\d:\d\d(?:\.\d{{1,6}})?"
_OTHER_FORMATS = {"missing": MISSING, "boolean": "(?i:true|false)", "date": _DATE, "time": _TIME}
_PATTERN_BY_TYPE = {
    pa.int64(): NUMBER,
    pa.float64(): f"{NUMBER}|{INFINITE}",
    pa.bool_(): _OTHER_FORMATS["boolean"],
    pa.date32(): _DATE,
    pa.timestamp("us"): f"{_DATE}|{_TIME}",
}
_ACCOUNTING = "accounting"
_UNIT_FORMATS = {"unitless", _ACCOUNTING, *_UNITS}


class CellConverter(NamedTuple):
    """The conversion of a column's text to values of `type`."""

    type: pa.DataType
    removed_characters: str = ""
    """Group separators and unit signs to remove before parsing."""

    @property
    def is_number(self) -> bool:
        return self.type in (pa.int64(), pa.float64())

    def convert_cells(self, cells: pa.Array) -> pa.Array:
        """Return `cells` as `type`, with null for unparsable cells and NaN; text is trimmed.

        Blank text becomes null too. The scan has shown that any unparsable cell is a missing value.
        """
        if self.type == pa.string():
            return _mask_values(trimmed := pc.ascii_trim(cells, " \t"), pc.not_equal(trimmed, ""))
        if self.removed_characters:
            cells = pc.replace_substring_regex(
                _normalise_accounting_signs(cells), f"[{self.removed_characters}]", ""
            )
            cells = pc.replace_substring(pc.replace_substring(cells, "−", "-"), ",", ".")
        try:
            values = cells.cast(self.type)
        except pa.ArrowInvalid:
            cells = pc.utf8_ltrim(pc.utf8_trim(cells, _GROUP_SEPARATORS), "+")
            values = _mask_values(cells, match_cells(cells, _PATTERN_BY_TYPE[self.type])).cast(
                self.type
            )
        return (
            _mask_values(values, pc.invert(pc.is_nan(values)))
            if self.type == pa.float64()
            else values
        )


TEXT = CellConverter(pa.string())


def drop_cells(cells: pa.Array, markers: Collection[str]) -> pa.Array:
    """Return the cells whose trimmed text is not in `markers`."""
    if not markers:
        return cells
    return cells.filter(pc.invert(pc.is_in(pc.ascii_trim(cells, " \t"), pa.array(markers))))


def infer_decimal_mark(columns: Iterable[CellFormats]) -> str | None:
    """Return "point" or "comma" if the numeric columns imply exactly one mark; otherwise None."""
    marks = _collect_decimal_marks(columns)
    return marks.pop() if len(marks) == 1 else None


def _collect_decimal_marks(columns: Iterable[CellFormats]) -> set[str]:
    """Return the decimal marks of the numeric columns that imply exactly one."""
    column_marks = (_get_decimal_marks(formats) for formats in columns if _is_numeric(formats))
    return {mark for marks in column_marks if len(marks) == 1 for mark in marks}


def _mask_values(values: pa.Array, is_valid: pa.Array | Bools) -> pa.Array:
    """Return `values` with null where `is_valid` is false."""
    return values if pc.all(is_valid).as_py() else pc.if_else(is_valid, values, None)


def detect_cell_formats(cells: pa.Array, known_formats: CellFormats | None = None) -> CellFormats:
    """Return `known_formats` plus those of `cells`, as far as they affect the column's type."""
    cells = cells.drop_null()
    if not known_formats:
        known_formats, cells = _match_formats(cells[:_FIRST_CELLS]), cells[_FIRST_CELLS:]
    if "text" in known_formats or not len(cells):
        return known_formats
    return _match_formats(_drop_known_formats(cells, known_formats)) | known_formats


def _drop_known_formats(cells: pa.Array, known_formats: CellFormats) -> pa.Array:
    """Return the cells that might have a new format; casting is much faster than regex matching."""
    if "missing" in known_formats:
        cells = drop_cells(cells, [known_formats["missing"].strip()])
    with suppress(pa.ArrowInvalid):
        if known_formats.keys() >= {"point", "unitless"}:
            values = cells.cast(pa.float64()).to_numpy()
            cells = cells.filter(values == np.rint(values))
        if known_formats.keys() >= {"whole", "unitless"}:
            cells = cells.filter(pc.invert(_are_plain_integers(cells)))
            is_noncanonical = pc.not_equal(cells.cast(pa.int64()).cast(cells.type), cells)
            cells = cells.filter(pc.or_(is_noncanonical, pc.greater(pc.binary_length(cells), 18)))
    return cells


def _are_plain_integers(cells: pa.Array) -> pa.Array:
    """Return a mask of the cells with 1 to 18 digits, no sign and no leading zero."""
    lengths = pc.binary_length(cells)
    padded = pc.and_(pc.starts_with(cells, "0"), pc.greater(lengths, 1))
    return pc.and_not(pc.and_(pc.ascii_is_decimal(cells), pc.less_equal(lengths, 18)), padded)


def _match_formats(cells: pa.Array) -> CellFormats:
    """Return the formats of `cells`, or only "text" if one matches no pattern."""
    formats: CellFormats = {}
    unmatched = _consume_matches(cells, _NUMBER_FORMATS, formats)
    if formats:
        formats["unitless"] = ""
    if not len(unmatched):
        return formats
    if not _are_dates(unmatched.filter(match_cells(unmatched, f"{_DATE}|{_TIME}"))):
        return {"text": ""}
    unmatched = _consume_matches(unmatched, _OTHER_FORMATS, formats)
    if len(unmatched) and not (signed := _normalise_accounting_signs(unmatched)).equals(unmatched):
        signed_formats = _match_formats(signed)
        return (
            signed_formats
            if "text" in signed_formats
            else formats | signed_formats | {_ACCOUNTING: ""}
        )
    for unit in _UNITS if len(unmatched) else "":
        has_unit = match_cells(unmatched, rf"{_SIGN}[{unit}][^{unit}]+|[^{unit}]+[{unit}]")
        if has_unit.any():
            formats[unit] = ""
            amounts = pc.replace_substring_regex(
                unmatched.filter(has_unit), f"{BLANK}*[{unit}]{BLANK}*", ""
            )
            if len(_consume_matches(amounts, _NUMBER_FORMATS, formats)):
                return {"text": ""}
            unmatched = unmatched.filter(~has_unit)
    return {"text": ""} if len(unmatched) else formats


def select_converters(
    columns: Mapping[str, CellFormats],
    decimal: str | None,
    delimiter: str,
    default_decimal: str | None = None,
    is_sheet: bool = False,
) -> dict[str, CellConverter]:
    """Return a converter for each column: text unless every cell fits one type.

    `default_decimal` applies if the file implies no mark. A sheet can also have timestamps, and its
    numeric cells use a point even if `decimal` sets a comma for its text. Raises InputError if a
    column's decimal mark remains ambiguous.
    """
    file_marks = _collect_decimal_marks(columns.values())
    converters = {}
    for name, formats in columns.items():
        format_names = formats.keys() - {"missing"}
        marks = _get_decimal_marks(formats)
        if decimal and not (is_sheet and marks):
            marks.add(decimal)
        if format_names in ({"boolean"}, {"date"}):
            converters[name] = CellConverter(
                pa.bool_() if "boolean" in format_names else pa.date32()
            )
        elif is_sheet and format_names - {"date"} == {"time"}:
            converters[name] = CellConverter(pa.timestamp("us"))
        elif not _is_numeric(formats) or len(marks) > 1:
            converters[name] = TEXT
        else:
            fallback_mark = None if file_marks else default_decimal
            mark = marks.pop() if marks else fallback_mark
            mark = mark or _resolve_ambiguous_mark(name, formats, file_marks, delimiter)
            converters[name] = _build_number_converter(format_names, mark == "comma")
    return converters


def _normalise_accounting_signs(cells: pa.Array) -> pa.Array:
    """Rewrite the accounting formats ($5) and (5.00) as negative amounts, and $- as zero."""
    cells = pc.replace_substring_regex(
        cells, r"^\s*([$€£¥]?)\s*\(([^()]*[$€£¥.,][^()]*)\)\s*$", r"-\1\2"
    )
    return pc.replace_substring_regex(cells, r"^\s*([$€£¥])\s*-+\s*$", r"0\1")


def _consume_matches(
    cells: pa.Array, patterns: Mapping[str, str], formats: CellFormats
) -> pa.Array:
    """Add an example to `formats` for each pattern that matches; return the unmatched cells."""
    for cell_format, pattern in patterns.items():
        if len(cells) and (is_match := match_cells(cells, pattern)).any():
            formats[cell_format] = cells[int(is_match.argmax())].as_py()
            cells = cells.filter(~is_match)
    return cells


def _are_dates(cells: pa.Array) -> bool:
    """Return True if every trimmed cell is a valid ISO date or timestamp."""
    try:
        pc.utf8_trim_whitespace(cells).cast(pa.timestamp("us"))
    except pa.ArrowInvalid:
        return False
    return True


def _get_decimal_marks(formats: CellFormats) -> set[str]:
    """Return the decimal marks that the column's unambiguous formats imply."""
    last_words = {
        cell_format.split()[-1]
        for cell_format in formats
        if not cell_format.startswith("ambiguous")
    }
    return last_words & {"point", "comma"}


def _is_numeric(formats: CellFormats) -> bool:
    """Return True if every cell is a number in one unit, and parsing would lose no digits."""
    format_names = formats.keys() - {"missing"} - _UNIT_FORMATS
    # An amount may lack its currency's sign, but 0.05 beside 5% is on another scale.
    units = formats.keys() & set(_UNITS)
    has_one_unit = (
        bool(format_names) and len(units) <= 1 and not ("%" in units and "unitless" in formats)
    )
    # Integers with a leading zero or too many digits are ids.
    keeps_digits = "code" not in format_names and (
        "long" not in format_names or bool(_get_decimal_marks(formats))
    )
    return has_one_unit and format_names <= _NUMBER_FORMATS.keys() and keeps_digits


def _resolve_ambiguous_mark(
    name: str, formats: CellFormats, file_marks: set[str], delimiter: str
) -> str:
    """Return the decimal mark of a column such as 1,250 and 2,500, or raise InputError."""
    point, comma = formats.get("ambiguous point"), formats.get("ambiguous comma")
    if not point and not comma:
        return "point"
    if file_marks == {"point"} or (file_marks == {"comma"} and (delimiter != "," or not point)):
        return next(iter(file_marks))
    if not file_marks and delimiter == "," and not (point and comma):
        return "point"
    # Where semicolons separate cells, 1.200 beside 950 is as likely to be 1200 as 1.2.
    if not comma and "comma" not in file_marks and (delimiter != ";" or "whole" not in formats):
        return "point"
    raise InputError(
        f"In column {name!r}, {comma or point} may have a decimal mark or a thousands mark; "
        "set --decimal point or --decimal comma."
    )


def _build_number_converter(format_names: set[str], has_decimal_comma: bool) -> CellConverter:
    """Return an int64 or float64 converter, which strips separators and units if needed."""
    grouped = "ambiguous point" if has_decimal_comma else "ambiguous comma"
    is_integer = format_names - _UNIT_FORMATS <= {
        "whole",
        "formatted whole",
        "grouped, implies point",
        "grouped, implies comma",
        grouped,
    }
    plain_formats = {"unitless", "whole", "point", "exponent"}
    if not has_decimal_comma:
        plain_formats.add("ambiguous point")
    is_plain = format_names <= plain_formats
    removed_characters = (
        "" if is_plain else _GROUP_SEPARATORS + _UNITS + ("." if has_decimal_comma else ",")
    )
    return CellConverter(pa.int64() if is_integer else pa.float64(), removed_characters)
