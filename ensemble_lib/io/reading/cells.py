"""Parsing blocks of CSV into text cells, and dropping the rows that are not data."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ensemble_lib.core.arrays import Bools
from ensemble_lib.io.reading.dialect import NO_DELIMITER, SPACES, Dialect, Row
from ensemble_lib.io.reading.layout import Layout, is_footer
from ensemble_lib.io.reading.text import cut_blocks, format_uri, is_splittable
from ensemble_lib.preprocessing.features.number_parsing import match_cells

TOTAL_LABEL_PATTERN = (
    r"(?i:(?:.* )?(?:sub-?)?totals?|sum|summe|gesamt|totale|totaal|somme|suma|average|mean):?"
)
_MAX_FOOTER_LINES = 20
_END_SENTINEL = b"\x03"
"""The cell of an appended last row, which is parsed as a row only if all quotes are closed."""


@dataclass
class ParsedBlock:
    """The data rows of one block, as columns of text."""

    file: str
    cells: dict[str, pa.Array]
    """The text by column name; null where a cell is empty."""
    n_rows: int
    skipped: Counter[str] = field(default_factory=Counter)
    error: str | None = None
    """The error message if the block is malformed in the dialect that it was parsed with."""

    def filter_rows(self, mask: Bools, skip_reason: str) -> None:
        """Keep the rows in `mask`, in place, and count the others under `skip_reason`."""
        if dropped := self.n_rows - int(mask.sum()):
            self.cells = {name: cells.filter(mask) for name, cells in self.cells.items()}
            self.n_rows -= dropped
            self.skipped[skip_reason] += dropped

    def find_total_rows(self) -> Bools:
        """Return a mask of the rows with a label such as "Total" in the first two columns."""
        labels = [
            match_cells(cells, TOTAL_LABEL_PATTERN) for cells in list(self.cells.values())[:2]
        ]
        return reduce(np.logical_or, labels)


@dataclass(frozen=True)
class CsvParser:
    """Cuts the files of one input into blocks and parses them, each file by its own layout."""

    layouts: dict[str, Layout]
    names: dict[tuple[str | None, ...], list[str]]
    """The table's column names for each layout's header."""
    drops_totals: bool = False

    @property
    def line_end(self) -> bytes:
        """The terminator at which to split the files: LF, unless every file uses CR."""
        return max((layout.line_end for layout in self.layouts.values()), key=b"\n".__eq__)

    @property
    def splittable(self) -> bool:
        """True if every file can be parsed starting from any line."""
        return all(
            is_splittable(layout.encoding) and not layout.multiline
            for layout in self.layouts.values()
        )

    def __call__(self, file: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Yield the file's content as UTF-8 blocks of complete rows."""
        layout = self.layouts[file]
        rows_pattern = re.compile(layout.dialect.build_rows_pattern().encode())

        def find_last_row_end(text: bytes) -> int:
            return match.end() if (match := rows_pattern.match(text)) else 0

        finder = find_last_row_end if layout.multiline else None
        return cut_blocks(file, chunks, layout.encoding, layout.line_end, finder)

    def parse_batch(self, blocks: pa.RecordBatch) -> Iterator[ParsedBlock]:
        """Parse a batch of (file, is first block, text) rows, and yield each block's data rows."""
        for row in zip(*blocks.columns, strict=True):
            file, is_first, text = (cell.as_py() for cell in row)
            layout = self.layouts[file]
            body = text[layout.find_data_offset(text) :] if is_first else text
            block = _parse_block(file, body, layout, self.names[layout.names], self._non_data_rows)
            yield self.drop_non_data_rows(block)

    def drop_non_data_rows(self, block: ParsedBlock) -> ParsedBlock:
        """Drop empty rows, repeated headers and titles, and totals if `drops_totals`, in place."""
        if not block.n_rows:
            return block
        first_cells = pc.utf8_trim(next(iter(block.cells.values())).fill_null(""), " \t\ufeff")
        non_data_starts = pa.array(
            {"", *(row[0] for row in self._non_data_rows if row)}, pa.string()
        )
        if (is_candidate := pc.is_in(first_cells, non_data_starts)).true_count:
            texts = (
                pc.utf8_trim(cells.filter(is_candidate).fill_null(""), " \t\ufeff")
                for cells in block.cells.values()
            )
            joined = pc.utf8_rtrim(pc.binary_join_element_wise(*texts, NO_DELIMITER), NO_DELIMITER)
            non_data_texts = pa.array(
                {NO_DELIMITER.join(row) for row in self._non_data_rows}, pa.string()
            )
            indices = np.flatnonzero(np.asarray(is_candidate))
            is_empty, is_repeat = np.zeros((2, block.n_rows), bool)
            is_empty[indices] = np.asarray(pc.equal(joined, ""))
            is_repeat[indices] = np.asarray(pc.is_in(joined, non_data_texts))
            block.filter_rows(~is_empty, "empty")
            block.filter_rows(~is_repeat[~is_empty], "titles")
        if self.drops_totals:
            block.filter_rows(~block.find_total_rows(), "totals")
        return block

    @cached_property
    def _non_data_rows(self) -> set[tuple[str, ...]]:
        """The title and header rows of all files, without trailing empty cells."""
        return {
            _strip_trailing_cells(row)
            for layout in self.layouts.values()
            for row in layout.non_data_rows
        }


def _parse_block(
    file: str, text: bytes, layout: Layout, names: list[str], non_data_rows: set[tuple[str, ...]]
) -> ParsedBlock:
    """Parse `text`, minus its footer, into `names`; a ragged row or stray quote sets `error`."""
    dialect, width = layout.dialect, len(names)
    delimiter = NO_DELIMITER if dialect.delimiter == SPACES else dialect.parser_delimiter
    text, skipped = _strip_footer(text, layout)
    block, invalid_rows = ParsedBlock(file, {}, 0, skipped), []

    def collect_invalid_row(row: csv.InvalidRow) -> str:
        invalid_rows.append(row.text)
        return "skip"

    text = (
        _normalise_dialect(text, dialect) + delimiter.encode().join([_END_SENTINEL] * width) + b"\n"
    )
    table = csv.read_csv(
        pa.py_buffer(text),
        csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 1),
        csv.ParseOptions(
            delimiter=delimiter,
            quote_char=dialect.quote or False,
            escape_char=False,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=collect_invalid_row,
        ),
        csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            check_utf8=False,
        ),
    )
    quotes_closed = len(table) > 0 and table[0][-1].as_py() == _END_SENTINEL.decode()
    block.n_rows = len(table) - quotes_closed
    block.cells = {name: table[name].combine_chunks()[: block.n_rows] for name in names}
    for row in invalid_rows:
        original_row = row.replace(NO_DELIMITER, dialect.delimiter)
        cells = _strip_trailing_cells(dialect.split_row(original_row))
        if cells in non_data_rows or not cells:
            block.skipped["titles" if cells else "empty"] += 1
        elif not block.error:
            line = row.partition("\n")[0].replace(NO_DELIMITER, " ").strip()
            block.error = (
                f"In {format_uri(file)}, the row {line[:80]!r} is ragged, with more or fewer "
                "cells than the others; fix it, or set --delimiter or --quote."
            )
    if not block.error and (
        not quotes_closed
        or len(table) + len(invalid_rows) < np.count_nonzero(_match_first_byte(text, "\n"))
    ):
        block.error = _describe_stray_quote(block, layout, quotes_closed)
    return block


def _normalise_dialect(text: bytes, dialect: Dialect) -> bytes:
    """Rewrite `text` for Arrow's parser: one-character delimiter, quotes doubled and unpadded."""
    quote = dialect.quote
    if dialect.escape != quote:
        text = text.replace(f"{dialect.escape}{quote}".encode(), 2 * quote.encode())
    quoted = Dialect(dialect.delimiter, quote, quote).build_quoted_cell_pattern().replace("+", "")
    if dialect.delimiter == SPACES:
        unquoted = r"[^ \t\r\n]+"
        cell = f"{quoted}|{unquoted}" if quote else unquoted
        text = _replace_pattern(text, rf"[ \t]*({cell})[ \t]*", rf"\1{NO_DELIMITER}")
        for end in (b"\r", b"\n"):
            text = text.replace(NO_DELIMITER.encode() + end, end)
    elif quote and dialect.delimiter and _has_padded_quote(text, dialect):
        text = _replace_pattern(
            text, rf"(?m)(^|\x{{{ord(dialect.delimiter):x}}}) *({quoted})", r"\1\2"
        )
    return text


def _has_padded_quote(text: bytes, dialect: Dialect) -> bool:
    """Return True if `text` has a delimiter, a space and a quote in sequence."""
    is_space = _match_first_byte(text, " ")[:-1]
    is_quote = _match_first_byte(text, dialect.quote)[1:]
    after_space = (is_space & is_quote).any()
    return bool(after_space) and f"{dialect.delimiter} {dialect.quote}".encode() in text


def _match_first_byte(text: bytes, character: str) -> Bools:
    """Return a mask of where `character` may start in `text`. Unlike `in`, releases the GIL."""
    return np.frombuffer(text, np.uint8) == character.encode()[0]


def _replace_pattern(text: bytes, pattern: str, replacement: str) -> bytes:
    """Replace every match of the RE2 `pattern` in `text`."""
    return pc.replace_substring_regex(pa.array([text]), pattern, replacement)[0].as_py()


def _describe_stray_quote(block: ParsedBlock, layout: Layout, quotes_closed: bool) -> str | None:
    """Return the error message for a stray quote in `block`, or None if there is none.

    The evidence is an unclosed quote, or a multi-line cell that is not allowed or looks like rows.
    """
    allows_multiline = quotes_closed and layout.multiline
    if allows_multiline and layout.is_quoting_known:
        return None
    delimiter = layout.dialect.parser_delimiter
    for column_index, cells in enumerate(block.cells.values()):
        multiline_cells = cells.filter(pc.match_substring(cells, "\n"))
        if allows_multiline:
            delimiter_counts = pc.count_substring(multiline_cells, delimiter)
            multiline_cells = multiline_cells.filter(
                pc.greater_equal(delimiter_counts, max(len(block.cells) - 1, 1))
            )
        for cell in multiline_cells.to_pylist():
            if not allows_multiline or layout.contains_rows(cell, column_index):
                return (
                    f"In {format_uri(block.file)}, a stray quote before {cell[:60]!r} would merge "
                    "the rows below it; fix it, or set the file's --quote, or '' for none."
                )
    return (
        None
        if allows_multiline
        else f"{format_uri(block.file)} has a quote that is never closed; fix it."
    )


def _strip_footer(text: bytes, layout: Layout) -> tuple[bytes, Counter[str]]:
    """Return `text` without trailing footer notes, and the counts of the rows removed.

    A footer can only be at the end of a file's last block.
    """
    lines, dialect = text.rsplit(b"\n", _MAX_FOOTER_LINES), layout.dialect
    skipped: Counter[str] = Counter()
    empty_count, end = 0, len(text)
    for index in reversed(range(len(lines) > _MAX_FOOTER_LINES, len(lines) - 1)):
        cells = dialect.split_row(lines[index].decode())
        follows_empty_row = index > 0 and not lines[index - 1].strip(
            f" \t\r{dialect.delimiter}".encode()
        )
        if not any(cells):
            empty_count += 1
        elif (
            is_footer(Row(index, cells, follows_empty_row), len(layout.names))
            and lines[index].count(b'"') % 2 == 0
        ):
            skipped += Counter(empty=empty_count, titles=1)
            empty_count, end = 0, len(text) - len(b"\n".join(lines[index:]))
        else:
            break
    return text[:end], skipped


def _strip_trailing_cells(cells: tuple[str, ...]) -> tuple[str, ...]:
    """Return `cells` without the empty cells at the end."""
    nonempty = [index for index, cell in enumerate(cells) if cell]
    return cells[: nonempty[-1] + 1] if nonempty else ()
