"""Detecting the layout of a CSV file: its title rows, header and first data row."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.column_settings import MAX_COLUMNS
from ensemble_lib.core.settings.read_settings import ReadSettings
from ensemble_lib.io.reading.dialect import (
    ONE_COLUMN,
    SPACES,
    Dialect,
    Row,
    detect_dialect,
    parse_rows,
)
from ensemble_lib.io.reading.text import Head, is_splittable
from ensemble_lib.preprocessing.features.number_parsing import (
    INFINITE,
    MISSING,
    NUMBER,
    NUMBER_LIKE,
)

_is_value = re.compile(f"{NUMBER_LIKE}|{INFINITE}|(?i:true|false)").fullmatch
_is_missing = re.compile(MISSING).fullmatch
_is_unit = re.compile(
    r"|-|%|[$€£]|°[CF]?|\(\D.*\)|\[\D.*\]|(?:/?(?:[kcmµ]?[gmlsWV]|h|min|Hz|k?Pa)[23²³]?)+"
).fullmatch
_is_ruler_cell = re.compile(r"|[+:| ]*(?:-|==)[-=+:| ]*").fullmatch
_JAVA_NAMES = {
    "utf-16-le": "utf-16le",
    "utf-16-be": "utf-16be",
    "cp932": "windows-31j",
    "cp949": "x-windows-949",
    "cp950": "x-windows-950",
    "cp874": "x-windows-874",
    "mac-roman": "x-MacRoman",
}
_MAX_TITLE_ROWS = 100
_MAX_ROW_CELLS = 2 * MAX_COLUMNS


@dataclass(frozen=True)
class Layout:
    """The parameters needed to parse one file into cells."""

    encoding: str
    dialect: Dialect
    multiline: bool
    """Whether cells may span lines, so that the file must be read from its start."""
    line_end: bytes
    names: tuple[str | None, ...]
    """One for each cell of a row; None where the header gives none."""
    preamble: str
    """The text above the first row of data."""
    n_titles: int
    """The number of preamble rows that are neither empty nor the header."""
    non_data_rows: tuple[tuple[str, ...], ...]
    """The preamble rows that are skipped wherever they recur."""
    numeric_columns: tuple[int, ...]
    """The indices of the columns that are numeric in the head."""
    warning: str | None = None
    is_quoting_known: bool = False
    """True if the quoting was specified, not detected from the head."""

    def find_data_offset(self, text: bytes) -> int:
        """Return the byte offset of the first data row in `text`, a file's first block."""
        line_count = self.preamble.count(self.line_end.decode())
        match = re.match(rb"(?:[^\n]*\n){0,%d}" % line_count, text)
        return match.end() if match else 0

    def list_quoting_fallbacks(self) -> list["Layout"]:
        """Return the layouts to try, in order, after a parse error; each costs a pass."""
        dialect = self.dialect
        if not dialect.quote:
            return []
        fallbacks = [replace(self, multiline=True)]
        if not self.is_quoting_known:
            fallbacks.append(replace(fallbacks[0], dialect=replace(dialect, escape="\\")))
            # Tabs need no quotes, and most programs that write them use none.
            if dialect.delimiter == "\t":
                fallbacks.append(replace(self, dialect=Dialect("\t", "", "")))
        return [fallback for fallback in fallbacks if fallback != self]

    def contains_rows(self, cell: str, column_index: int) -> bool:
        """Return True if most lines of `cell` would be valid rows without the quotes around it."""
        width, delimiter = len(self.names), self.dialect.parser_delimiter
        first, *others = (line.split(delimiter) for line in cell.splitlines() or [""])
        lines = [[""] * column_index + first, *(line for line in others[:-1] if line != [""])]
        lines += [last + [""] * (width - 1 - column_index) for last in others[-1:]]
        is_valid_row = [
            len(line) >= width
            and not any(_is_label(line[i].strip(' "')) for i in self.numeric_columns)
            for line in lines
        ]
        # Without numeric columns, a two-line address with a comma would look like two rows.
        is_conclusive = self.numeric_columns or delimiter == "\t" or cell.count(delimiter) > 2
        return bool(is_conclusive) and sum(is_valid_row) > max(1, len(lines) / 2)

    def with_standard_dialect(self) -> "Layout":
        """Return this layout with the dialect of `csv.writer`, for text converted from a sheet."""
        return replace(self, dialect=Dialect(",", '"', '"'), multiline=True, is_quoting_known=True)

    def build_spark_options(self) -> dict[str, str]:
        """Return options for Spark's CSV reader, which treats title rows as ragged rows."""
        options = {
            "sep": self.dialect.parser_delimiter.replace("\\", "\\\\"),
            "quote": self.dialect.quote,
            "escape": self.dialect.escape,
            "encoding": _JAVA_NAMES.get(self.encoding, self.encoding),
            "multiLine": self.multiline or not is_splittable(self.encoding),
            "header": any(self.names) and not self.n_titles,
            "mode": "PERMISSIVE" if self.n_titles else "FAILFAST",
        }
        return {name: str(value) for name, value in options.items()}


def detect_layout(
    head: Head, settings: ReadSettings, dialect: Dialect | None = None
) -> Layout | None:
    """Return the layout of the file that starts with `head`, or None if it has no rows.

    The message of an InputError is a clause, which the caller prefixes with the file name.
    """
    if not head.text.strip():
        return None
    dialect = dialect or detect_dialect(head, settings)
    try:
        return _detect_layout_in_dialect(head, settings, dialect)
    except InputError:
        if dialect.delimiter != "\t" or not dialect.quote or settings.quote:
            raise
    return _detect_layout_in_dialect(head, settings, Dialect("\t", "", ""))


def _detect_layout_in_dialect(
    head: Head, settings: ReadSettings, dialect: Dialect
) -> Layout | None:
    """Find the titles, header and first data row; None without rows, InputError if ragged."""
    if not (rows := parse_rows(head, dialect)):
        return None
    if settings.delimiter is None and _is_one_column(rows, dialect):
        dialect = replace(dialect, delimiter=ONE_COLUMN)
        rows = parse_rows(head, dialect)
    while head.complete and len(rows) > 2 and is_footer(rows[-1], len(rows[len(rows) // 2].cells)):
        rows.pop()
    if not (unskipped_rows := rows[settings.skip_rows :]):
        raise InputError("no row is left below --skip-rows")
    head_rows = _HeadRows(
        unskipped_rows, settings.missing, allows_row_names=dialect.delimiter != ","
    )
    if head_rows.width > _MAX_ROW_CELLS:
        raise InputError(
            f"its rows have {head_rows.width:,} cells and the limit is {_MAX_ROW_CELLS:,}; "
            "store them as one array column in Parquet"
        )
    if settings.header is False:
        header = None
    elif settings.skip_rows is not None:
        header = (
            head_rows.rows[0] if settings.header or head_rows.is_header(head_rows.rows[0]) else None
        )
    else:
        header = head_rows.find_header() or (head_rows.rows[0] if settings.header else None)
    body = head_rows.get_rows_below(header) if header else head_rows.drop_title_rows()
    _check_body(
        body, head_rows.width, header, dialect, is_delimiter_detected=settings.delimiter is None
    )
    preamble_rows = rows[: len(rows) - len(body)]
    names = head_rows.parse_header(header) if header else ("",) * head_rows.width
    lines = re.split(r"(?<=\n)|(?<=\r)(?!\n)", head.text, maxsplit=rows[-1].line)
    warning = None
    last_row = next(
        (row for row in reversed(preamble_rows) if row is header or not head_rows.is_ruler(row)),
        None,
    )
    if header and last_row and last_row is not header and not all(map(_is_unit, last_row.cells)):
        warning = (
            f"The row {', '.join(last_row.cells)[:60]!r} was parsed as a second row of the header "
            "and skipped; to name the columns by it, set --skip-rows."
        )
    return Layout(
        head.encoding,
        dialect,
        multiline=any("\n" in cell or "\r" in cell for row in rows for cell in row.cells),
        line_end=head.line_end,
        names=tuple(name or None for name in names),
        preamble="".join(lines[: preamble_rows[-1].line if preamble_rows else 0]),
        n_titles=len(preamble_rows) - bool(header),
        # A row of numbers or missing values may equal a data row, so it is skipped by index only.
        non_data_rows=tuple(
            row.cells
            for row in preamble_rows
            if (not head_rows.find_value_columns(row) or head_rows.find_label_columns(row))
            and not all(map(_is_missing, row.cells))
        ),
        numeric_columns=tuple(head_rows.numeric_columns),
        warning=warning,
        is_quoting_known=settings.quote is not None,
    )


@dataclass(frozen=True)
class _HeadRows:
    """The first rows of a file, with heuristics that distinguish titles, header and data."""

    rows: list[Row]
    missing: tuple[str, ...]
    allows_row_names: bool
    """True if the header may omit the first name, as R's does. Among commas, an extra cell is more
    likely to come from a decimal comma.
    """

    @cached_property
    def width(self) -> int:
        """The most common cell count among the later rows, which are certainly data."""
        later_rows = self.rows[len(self.rows) // 3 :]
        return Counter(len(row.cells) for row in later_rows).most_common(1)[0][0]

    @cached_property
    def columns(self) -> list[list[str]]:
        """The non-missing cells of each column, in a sample of the later rows."""
        later_rows = [row.cells for row in self.rows[len(self.rows) // 2 :]]
        cells = [row for row in later_rows if len(row) == self.width][
            : max(20, 20_000 // self.width)
        ]
        columns = zip(*cells, strict=True)
        return [[cell for cell in column if not self._is_missing_value(cell)] for column in columns]

    @cached_property
    def numeric_columns(self) -> list[int]:
        """The indices of the columns where at least half of the cells are numbers or booleans."""
        return [
            index
            for index, cells in enumerate(self.columns)
            if cells and 2 * sum(bool(_is_value(cell)) for cell in cells) >= len(cells)
        ]

    def find_value_columns(self, row: Row) -> list[int]:
        """Return the indices of the numeric columns in which `row` has a number or boolean."""
        return [i for i in self.numeric_columns if i < len(row.cells) and _is_value(row.cells[i])]

    def find_label_columns(self, row: Row) -> list[int]:
        """Return the indices of the numeric columns in which `row` has non-missing text."""
        cells = ((i, row.cells[i]) for i in self.numeric_columns if i < len(row.cells))
        return [i for i, cell in cells if not _is_value(cell) and not self._is_missing_value(cell)]

    def parse_header(self, row: Row) -> tuple[str, ...]:
        """Return the column names in `row`, without a comment sign or trailing delimiters."""
        cells = list(row.cells)
        if len(cells) == self.width + 1 and cells[0] == "#":
            del cells[0]
        cells[0] = cells[0].removeprefix("# ")
        while len(cells) > self.width and not cells[-1]:
            cells.pop()
        if not any(self.columns[len(cells) :]):
            cells += [""] * (self.width - len(cells))
        if (
            self.allows_row_names
            and row is self.rows[0]
            and len(cells) == self.width - 1 == row.nonempty_count > 1
            and self._has_row_names()
        ):
            cells.insert(0, "")
        return tuple(" ".join(cell.splitlines()).strip() for cell in cells)

    def is_ruler(self, row: Row) -> bool:
        """True for a separator such as `---+---` or `|:--|--:|`, unless its cells are also data."""
        return all(map(_is_ruler_cell, row.cells)) and not self._has_recurring_cells(row)

    def is_header(self, row: Row) -> bool:
        """Return True if `row` has the table's width and looks like column names, not data."""
        if self.is_ruler(row):
            return False
        names = self.parse_header(row)
        if len(names) != self.width or 2 * row.nonempty_count < sum(map(bool, self.columns)):
            return False
        value_columns = [i for i in self.numeric_columns if _is_value(names[i])]
        present_count = sum(not _is_missing(names[i]) for i in self.numeric_columns)
        label_count = present_count - len(value_columns)
        if not self.numeric_columns:
            return not self._has_recurring_cells(row)
        return label_count >= max(1, len(value_columns)) or self._is_numeric_header(
            names, value_columns
        )

    def find_header(self) -> Row | None:
        """Return the header candidate with the most names that has only titles above it, if any."""
        best = None
        for index, row in enumerate(self.rows[:_MAX_TITLE_ROWS]):
            if self.is_header(row):
                follows_comment = (
                    best and best.cells[0].startswith("#") and not self.find_value_columns(row)
                )
                is_better = (
                    not best
                    or row.nonempty_count > best.nonempty_count
                    or row.follows_empty_row
                    or follows_comment
                )
                if is_better and all(self._is_title(other, row) for other in self.rows[:index]):
                    best = row
                if not self.numeric_columns and row.nonempty_count >= self.width - (
                    self.width > 2 and not row.cells[0]
                ):
                    break
        return best

    def get_rows_below(self, header: Row) -> list[Row]:
        """Return the rows below `header`, its ruler, and any second row of units or names."""
        rows = self.rows[self.rows.index(header) + 1 :]
        if rows and self.is_ruler(rows[0]):
            return self._skip_second_header(rows[1:])
        rows = self._skip_second_header(rows)
        return rows[1:] if rows and self.is_ruler(rows[0]) else rows

    def _skip_second_header(self, rows: list[Row]) -> list[Row]:
        """Drop the first of `rows` if it has units or names, and no value, in numeric columns."""
        if rows and not self.find_value_columns(rows[0]):
            labels = {rows[0].cells[i] for i in self.find_label_columns(rows[0])}
            if len(labels) > 1 or (labels and all(map(_is_unit, rows[0].cells))):
                return rows[1:]
        return rows

    def drop_title_rows(self) -> list[Row]:
        """Return the rows of a headerless table below its titles; ambiguous rows are kept."""
        for index, (row, following) in enumerate(pairwise(self.rows)):
            starts_with_label = _is_label(row.cells[0])
            is_separate = (
                row.nonempty_count == 1
                or following.follows_empty_row
                or row.cells[0].startswith("#")
            )
            is_data = len(row.cells) == self.width and (
                self.find_value_columns(row)
                or not (0 in self.numeric_columns or following.follows_empty_row)
            )
            if is_data or not (starts_with_label and is_separate and self.width > 1):
                return self.rows[index:]
        return self.rows[-1:]

    def _has_row_names(self) -> bool:
        """Return True if the second row is data, and the first column's values are unique."""
        is_second_row_data = any(
            len(row.cells) == self.width and self.find_value_columns(row) for row in self.rows[1:2]
        )
        return is_second_row_data and len(set(self.columns[0])) == len(self.columns[0]) > 1

    def _is_missing_value(self, cell: str) -> bool:
        """Return True if `cell` is a standard missing-value marker or one in `missing`."""
        return bool(_is_missing(cell)) or cell in self.missing

    def _has_recurring_cells(self, row: Row) -> bool:
        """Return True if most cells of `row` recur in their columns, ignoring repeated headers."""
        others = [
            other.cells
            for other in self.rows
            if other is not row and len(other.cells) == self.width
        ]
        others = [cells for cells in others if cells != row.cells or self.width == 1]
        columns = zip(row.cells, zip(*others, strict=True), strict=False)
        return (
            2 * sum(bool(cell) and column.count(cell) > 1 for cell, column in columns)
            > row.nonempty_count
        )

    def _is_title(self, row: Row, header: Row) -> bool:
        """Return True if `row`, which precedes `header`, can be a title or comment, not data."""
        if len(row.cells) != self.width or row.cells[0].startswith("#"):
            return not _is_value(row.cells[0]) or row.nonempty_count == 1
        labelled = row.nonempty_count <= min(2, header.nonempty_count - 1) and not _is_value(
            row.cells[0]
        )
        return not self.find_value_columns(row) or (
            labelled and not self.find_value_columns(header)
        )

    def _is_numeric_header(self, names: tuple[str, ...], columns: list[int]) -> bool:
        """Return True if the numeric `names` in `columns` are indices, years or a scale."""
        if len(columns) < 2 or not all(re.fullmatch(NUMBER, names[i]) for i in columns):
            return False
        numbers = [float(names[i]) for i in columns]
        steps = {after - before for before, after in pairwise(numbers)}
        data_columns = [self.columns[i] for i in columns]
        is_labelled = steps == {1} and len(columns) > 2 and _is_label(names[0])
        if is_labelled and not any(names[i] in self.columns[i] for i in columns):
            return True
        if steps == {1} and names[columns[0]] in ("0", "1"):
            integer_share = sum(cell.isdigit() for cells in data_columns for cell in cells) / sum(
                map(len, data_columns)
            )
            return len(columns) > 4 or integer_share < 0.2
        are_years = numbers[0] >= 1900 and numbers[-1] <= 2100
        return (
            min(steps) > 0
            and (are_years or len(columns) > 7)
            and all(map(_is_out_of_range, numbers, data_columns))
        )


def is_footer(row: Row, width: int) -> bool:
    """Return True if a file's last row is a note, such as "Source: …" or "(60 rows affected)"."""
    is_separate = len(row.cells) < width or row.follows_empty_row
    is_phrase = " " in row.cells[0] or not any(map(str.isalnum, row.cells[0]))
    return (
        width > 1
        and is_separate
        and row.nonempty_count == 1
        and is_phrase
        and _is_label(row.cells[0])
    )


def _is_label(cell: str) -> bool:
    """Return True if `cell` is text: not a number, a boolean or a missing value."""
    return not _is_value(cell) and not _is_missing(cell)


def _is_out_of_range(number: float, cells: list[str]) -> bool:
    """Return True if `number` is far outside the range of the numbers in `cells`."""
    values = [float(cell) for cell in cells if re.fullmatch(NUMBER, cell)] or [0.0]
    margin = max(max(values) - min(values), 0.1 * abs(number))
    return not min(values) - margin <= number <= max(values) + margin


def _is_one_column(rows: list[Row], dialect: Dialect) -> bool:
    """Return True if the detected delimiter is really a space in one column, or a decimal comma."""
    if dialect.delimiter == SPACES:
        is_text = len(rows[0].cells) == 1 and not any(_is_value(row.cells[-1]) for row in rows[1:])
        return len(rows) > 1 and (is_text or all(len(row.cells) == 1 for row in rows[1:]))
    number_matches = (
        re.fullmatch(rf"[+-]?[\d.]+(,\d+)?|{MISSING}", ",".join(row.cells)) for row in rows[1:]
    )
    return dialect.delimiter == "," and len(rows[0].cells) == 1 and all(number_matches)


def _check_body(
    body: list[Row], width: int, header: Row | None, dialect: Dialect, is_delimiter_detected: bool
) -> None:
    """Raise InputError for a ragged row, or if a detected comma delimiter may be a decimal mark."""
    if ragged := next((row for row in body if len(row.cells) != width), None):
        raise InputError(
            f"line {ragged.line}, {dialect.delimiter.join(ragged.cells)[:40]!r}, is ragged, with "
            f"{len(ragged.cells)} of {width} cells; fix it, or set --delimiter or --skip-rows"
        )
    if is_delimiter_detected and header is None and dialect.delimiter == ",":
        cells = [cell for row in body for cell in row.cells[1:-1]]
        if cells and all(re.fullmatch(r"\d+[ \t;|]+[+-]?\d+", cell) for cell in cells):
            raise InputError("its commas may be decimal marks; set --delimiter")
