"""Writing rows as an XLSX workbook, in which text is never converted or evaluated."""

import datetime
import io
from collections.abc import Iterable, Sequence
from decimal import Decimal
from operator import or_
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.arrow_values import get_content_kind
from ensemble_lib.core.dependencies import require_modules
from ensemble_lib.core.errors import InputError
from ensemble_lib.engines.rows import Batches, EngineRows, Rows
from ensemble_lib.engines.store import Location
from ensemble_lib.io.csv_output import format_as_text

MAX_SHEET_ROWS = 1_048_575
MAX_SHEET_COLUMNS = 16_384
MAX_CELL_LENGTH = 32_767
_MAX_DIGITS = 15
"""Significant digits that a spreadsheet keeps of a number."""
_MAX_NUMBER = 9.99999999999999e307
_MAX_DATETIME = datetime.datetime(9999, 12, 31, 23, 59, 59)


def check_sheet_size(n_rows: int, n_columns: int) -> None:
    """Raise InputError if the table exceeds one sheet, or XlsxWriter is missing."""
    require_modules("xlsxwriter")
    if n_rows > MAX_SHEET_ROWS or n_columns > MAX_SHEET_COLUMNS:
        raise InputError(
            f"A sheet holds {MAX_SHEET_ROWS:,} rows of {MAX_SHEET_COLUMNS:,} columns, and the "
            f"output has {n_rows:,} of {n_columns:,}; use --output-format csv."
        )


def check_cell_lengths(rows: Rows) -> None:
    """Raise InputError if a cell exceeds `MAX_CELL_LENGTH`. Reads variable-length columns only."""
    names = [f.name for f in rows.schema if get_content_kind(f.type) in ("text", "vector", "other")]

    def find_long_columns(batches: Batches) -> set[str]:
        return {name for batch in batches for name in names if _has_long_cell(batch[name])}

    if names and (long_columns := rows.summarise(names, find_long_columns, or_)):
        raise _build_length_error(min(long_columns, key=names.index))


def _has_long_cell(column: pa.Array) -> bool:
    """Return True if a cell has over `MAX_CELL_LENGTH` UTF-16 code units."""
    text = format_as_text(column)
    # A cell never has more UTF-16 code units than UTF-8 bytes.
    candidates = text.filter(pc.greater(pc.binary_length(text), MAX_CELL_LENGTH))
    return any(len(cell.as_py().encode("utf-16-le")) > 2 * MAX_CELL_LENGTH for cell in candidates)


def _build_length_error(column_name: str) -> InputError:
    return InputError(
        f"Column {column_name!r} has text of over {MAX_CELL_LENGTH:,} characters, "
        "which a sheet would truncate; omit it with --keep, or write CSV."
    )


def write_workbook(
    rows: EngineRows, directory: Location, clusters: Sequence[dict[str, Any]] = ()
) -> None:
    """Write one workbook named after `directory`: a sheet of `rows`, and one of `clusters`.

    Raises InputError if the table or a cell exceeds the limits of a sheet.
    """
    check_sheet_size(rows.count(), len(rows.schema))
    import xlsxwriter

    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"constant_memory": True, "use_zip64": True}) as book:
        _write_sheet(
            book, directory.name, rows.schema.names, rows.sort_by_input_order().iter_batches()
        )
        if clusters:
            summary = pa.RecordBatch.from_pylist(list(clusters))
            _write_sheet(book, "clusters", summary.schema.names, [summary])
    (directory / f"{directory.name}.xlsx").write_bytes(content.getvalue())


def _write_sheet(
    book: Any, title: str, names: list[str], batches: Iterable[pa.RecordBatch]
) -> None:
    """Add a sheet of typed cells, with a bold, frozen, filterable header row of `names`.

    Raises InputError for a cell of more than `MAX_CELL_LENGTH` characters.
    """
    sheet, bold = book.add_worksheet(title), book.add_format({"bold": True})
    date_formats = {
        datetime.date: book.add_format({"num_format": "yyyy-mm-dd"}),
        datetime.datetime: book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"}),
    }
    for column_index, name in enumerate(names):
        sheet.write_string(0, column_index, name, bold)
        sheet.set_column(column_index, column_index, min(max(len(name) + 4, 12), 40))
    row_index = 0
    for batch in batches:
        for cells in zip(*map(_convert_column, batch.columns), strict=True):
            row_index += 1
            for column_index, cell in enumerate(cells):
                if isinstance(cell, bool):
                    sheet.write_boolean(row_index, column_index, cell)
                elif _is_supported_date(cell):
                    sheet.write_datetime(
                        row_index, column_index, _floor_milliseconds(cell), date_formats[type(cell)]
                    )
                elif _is_supported_number(cell):
                    sheet.write_number(row_index, column_index, cell)
                elif cell is None or cell != cell:  # missing values stay blank
                    continue
                elif sheet.write_string(row_index, column_index, str(cell)):  # truncated
                    raise _build_length_error(names[column_index])
    sheet.freeze_panes(1, 0)
    sheet.autofilter(0, 0, row_index, len(names) - 1)


def _convert_column(column: pa.Array) -> list[Any]:
    """Return the Python values to write: numbers, dates and times as such, the rest as strings."""
    data_type = column.type
    if pa.types.is_timestamp(data_type):  # a sheet has no time zones, so these are in UTC
        return column.cast(pa.timestamp("us"), safe=False).to_pylist()
    if pa.types.is_float32(data_type):  # or 0.93 would show as 0.930000007
        return column.cast(pa.string()).cast(pa.float64()).to_pylist()
    if pa.types.is_float64(data_type):
        # An id column with nulls is often stored as doubles, so these are written like integers.
        return [
            int(Decimal(repr(value)))
            if value and value.is_integer() and abs(value) < 2**64
            else value
            for value in column.to_pylist()
        ]
    is_native = get_content_kind(data_type) == "number" or pa.types.is_date(data_type)
    return (column if is_native else format_as_text(column)).to_pylist()


def _is_supported_number(cell: object) -> bool:
    """Return True if `cell` is a number that a sheet stores without loss."""
    if isinstance(cell, int | Decimal):
        return not any(Decimal(cell).as_tuple().digits[_MAX_DIGITS:])
    return isinstance(cell, float) and abs(cell) <= _MAX_NUMBER


def _is_supported_date(cell: object) -> bool:
    """Return True if `cell` is a date or datetime within a sheet's years, 1901 to 9999."""
    if isinstance(cell, datetime.datetime) and cell > _MAX_DATETIME:
        return False
    return isinstance(cell, datetime.date) and cell.year > 1900


def _floor_milliseconds(value: datetime.date) -> datetime.date:
    """Truncate to milliseconds: a spreadsheet would round 23:59:59.999999 to the next day."""
    if isinstance(value, datetime.datetime):
        return value.replace(microsecond=value.microsecond // 1000 * 1000)
    return value
