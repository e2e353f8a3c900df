"""Detecting the delimiter and quoting of a CSV file."""

import csv
import io
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from ensemble_lib.core.dependencies import require_modules
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.read_settings import ReadSettings
from ensemble_lib.io.reading.text import Head

SPACES = " "
"""As a delimiter: any run of spaces and tabs."""
ONE_COLUMN = ""
NO_DELIMITER = "\x1f"
_DELIMITER_ALIASES = {
    "tab": "\t",
    "\\t": "\t",
    "space": SPACES,
    "spaces": SPACES,
    "none": ONE_COLUMN,
}
_SINGLE_QUOTED = r"(?m)(^|[,;\t| ])'[^']*'($|[,;\t| ])"
_QUOTED_CELL = r'(?<![^,;\t|\n])"[^"\n]*"(?![^,;\t|\n])'
"""Spaces that occur only inside such cells are not a candidate delimiter."""
_SNIFFED_LINES = 150
_SNIFFED_CHARACTERS = 100_000
_MAX_PARSED_ROWS = 400
_END_SENTINEL = "\x03"


class Row(NamedTuple):
    """A non-empty row of a file's head."""

    line: int
    """The number of the line on which the row ends, from 1."""
    cells: tuple[str, ...]
    """The cells, without surrounding whitespace."""
    follows_empty_row: bool

    @property
    def nonempty_count(self) -> int:
        return sum(map(bool, self.cells))


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str
    escape: str
    """The character that escapes a quote in a quoted cell: a second quote, or a backslash."""

    @property
    def parser_delimiter(self) -> str:
        """`delimiter`, or for a one-column file a control character that splits nothing."""
        return self.delimiter or NO_DELIMITER

    def create_reader(self, text: str) -> Any:
        """Return a `csv.reader` over `text`; used only for a file's head and for single rows.

        This increases the process-wide `csv.field_size_limit` to the length of `text` if it is
        lower.
        """
        if self.delimiter == SPACES:
            text = re.sub(r"(?m) +(?=\r|$)", "", text.replace("\t", " "))
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        return csv.reader(
            io.StringIO(text, newline=""),
            delimiter=self.parser_delimiter,
            quotechar=self.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar=None if self.escape == self.quote else self.escape,
            skipinitialspace=True,
        )

    def split_row(self, row: str) -> tuple[str, ...]:
        """Parse the text of one row into cells, trimmed of blanks and byte order marks."""
        return tuple(cell.strip(" \t\ufeff") for cell in next(self.create_reader(row), []))

    def build_quoted_cell_pattern(self) -> str:
        """Return a regex for one quoted cell, including its quotes and any escaped ones."""
        quote, escaped = re.escape(self.quote), re.escape(self.escape + self.quote)
        return f"{quote}(?:{escaped}|[^{quote}])*+{quote}"

    def build_rows_pattern(self) -> str:
        """Return a regex for any number of complete rows, whose quoted cells may span lines."""
        if not self.quote:
            return r"(?s).*\n"
        quote = re.escape(self.quote)
        quoted_cell = self.build_quoted_cell_pattern()
        cell = rf" *+(?:{quoted_cell}|(?!{quote}))[^\n{re.escape(self.delimiter)}]*+"
        return rf"(?:{cell}(?:{re.escape(self.parser_delimiter)}{cell})*+\n)*+"


def detect_dialect(head: Head, settings: ReadSettings) -> Dialect:
    """Return the dialect that `settings` allow and that CleverCSV scores as most consistent."""
    lines = head.text[:_SNIFFED_CHARACTERS].replace("\0", "").splitlines()[:_SNIFFED_LINES]
    sample = "\n".join(line for line in lines if line.strip())
    if len(candidates := _list_candidate_dialects(sample, settings)) == 1:
        return candidates[0]
    require_modules("clevercsv")
    # Only CSV input needs the package, and it is slow to import.
    from clevercsv.consistency import ConsistencyDetector
    from clevercsv.dialect import SimpleDialect

    by_simple_dialect = {
        SimpleDialect(
            candidate.delimiter,
            candidate.quote,
            "" if candidate.escape == candidate.quote else candidate.escape,
        ): candidate
        for candidate in candidates
    }
    detector = ConsistencyDetector(skip=False)
    scores = detector.compute_consistency_scores(sample, list(by_simple_dialect))
    # Spaces also occur within cells, so their score is halved. Ties go to the first candidate.
    best = max(
        by_simple_dialect,
        key=lambda dialect: (scores[dialect].Q or 0) / (2 if dialect.delimiter == SPACES else 1),
    )
    return by_simple_dialect[best]


def _list_candidate_dialects(sample: str, settings: ReadSettings) -> list[Dialect]:
    """Return the dialects that `settings` allow and whose characters occur in `sample`.

    Raises InputError if the requested delimiter or quote is not one character.
    """
    requested = settings.delimiter and _DELIMITER_ALIASES.get(
        settings.delimiter.lower(), settings.delimiter
    )
    for name, value in (("delimiter", requested), ("quote", settings.quote)):
        if value and (len(value) > 1 or value in "\r\n"):
            raise InputError(f"{name} must be one character, not {value!r}.")
    delimiters = [candidate for candidate in "\t;|, " if candidate in sample] or [ONE_COLUMN]
    if len(delimiters) > 1 and SPACES not in re.sub(_QUOTED_CELL, "", sample):
        delimiters = [candidate for candidate in delimiters if candidate != SPACES]
    quotes = ['"', "'"] if re.search(_SINGLE_QUOTED, sample) else ['"']
    return [
        Dialect(delimiter, quote, escape)
        for delimiter in (delimiters if requested is None else [requested])
        for quote in (quotes if settings.quote is None else [settings.quote])
        for escape in (["\\", quote] if quote and f"\\{quote}" in sample else [quote])
    ]


def parse_rows(head: Head, dialect: Dialect) -> list[Row]:
    """Return the first non-empty rows of `head`, at most `_MAX_PARSED_ROWS`.

    Raises InputError if `head` is the whole file and ends inside a quoted cell.
    """
    reader = dialect.create_reader(f"{head.text}\n{_END_SENTINEL}")
    rows: list[Row] = []
    follows_empty_row = False
    for cells in reader:
        row = Row(reader.line_num, tuple(cell.strip(" \t") for cell in cells), follows_empty_row)
        follows_empty_row = not row.nonempty_count
        if row.nonempty_count:
            rows.append(row)
        if len(rows) > _MAX_PARSED_ROWS:
            return rows[:-1]
    # After an unclosed quote, the sentinel is not parsed as a separate row.
    if head.complete and rows[-1].cells != (_END_SENTINEL,):
        line = rows[-2].line + 1 if len(rows) > 1 else 1
        raise InputError(f"a quote on line {line} is never closed; close it, or set --quote")
    return rows[:-1]
