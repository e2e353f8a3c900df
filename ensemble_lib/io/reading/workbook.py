"""Reading a workbook's sheet as CSV text, so that CSV's layout and type detection apply."""

import csv
import datetime
import io
from typing import Any, NamedTuple

from ensemble_lib.core.dependencies import require_modules
from ensemble_lib.core.errors import InputError, build_unknown_name_error
from ensemble_lib.engines.store import Location

MAX_WORKBOOK_BYTES = 256 << 20
"""Largest file size: a workbook is loaded whole, and takes many times its size in memory."""


class Sheet(NamedTuple):
    name: str
    text: str
    other_names: list[str]
    """The other non-empty sheets, if no sheet was requested by name."""


def read_sheet(file: Location, requested_name: str | None) -> Sheet:
    """Return as CSV text the sheet `requested_name` (any case), or else the largest visible one.

    Raises InputError if there is no such sheet, or the file is too large, encrypted or damaged.
    """
    require_modules("python_calamine")
    import python_calamine as calamine

    if file.get_status().size > MAX_WORKBOOK_BYTES:
        raise InputError(
            f"{file} is larger than {MAX_WORKBOOK_BYTES >> 20} MB; save its sheet as CSV."
        )
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(file.read_bytes()))
        names = [
            sheet.name
            for sheet in book.sheets_metadata
            if sheet.typ == calamine.SheetTypeEnum.WorkSheet
            and (
                sheet.name.casefold() == requested_name.casefold()
                if requested_name
                else sheet.visible == calamine.SheetVisibleEnum.Visible
            )
        ]
        supports_merges = not file.name.lower().endswith(".ods")
        sheets = {
            sheet_name: _read_cells(
                book.get_sheet_by_name(sheet_name, load_merged_cells=supports_merges)
            )
            for sheet_name in names
        }
    except calamine.PasswordError:
        raise InputError(f"{file} is locked by a password; save a copy without one.") from None
    except calamine.CalamineError as error:
        raise InputError(f"{file} is damaged or is not a workbook ({error}); replace it.") from None
    if not sheets:
        raise build_unknown_name_error("sheet", str(requested_name), book.sheet_names)
    cell_counts = {
        name: sum(len(row) - row.count("") for row in rows) for name, rows in sheets.items()
    }
    name, text = max(cell_counts, key=cell_counts.__getitem__), io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_format_cell, row) for row in sheets[name])
    return Sheet(
        name,
        text.getvalue(),
        [sheet_name for sheet_name in sheets if sheet_name != name and cell_counts[sheet_name]],
    )


def _read_cells(sheet: Any) -> list[list[Any]]:
    """Return the sheet's rows; a vertically merged cell's value is repeated in each of its rows."""
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1] if left == right else ():
            row[left : left + 1] = rows[top][left : left + 1]
    first_column = sheet.start[1] if sheet.start else 0
    return [row[first_column:] for row in rows]


def _format_cell(cell: Any) -> Any:
    """Return the value for CSV: whole floats as integers, durations in seconds, LF line breaks."""
    if isinstance(cell, str):
        return cell.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(cell, float):
        if cell.is_integer() and abs(cell) < 2**53:
            return int(cell)
        # With three decimals, the point could be parsed as a thousands separator.
        return f"{cell}0" if len(str(cell).partition(".")[2]) == 3 else cell
    return cell.total_seconds() if isinstance(cell, datetime.timedelta) else cell
