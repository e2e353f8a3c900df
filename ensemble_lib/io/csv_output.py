"""Writing rows as CSV that is safe to open in a spreadsheet."""

import json

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from ensemble_lib.core.arrow_values import get_content_kind, to_decoded_array
from ensemble_lib.engines.rows import EngineRows
from ensemble_lib.engines.store import Location
from ensemble_lib.preprocessing.features.number_parsing import NUMBER_LIKE, match_cells

_FORMULA = r"^([\t\r]|\s*[=+\-@＝＋－＠])"
_BOM = "\ufeff"


def write_csv(rows: EngineRows, directory: Location) -> None:
    """Write UTF-8 CSV: one file named after `directory`, or part files for large data on Spark.

    Text that a spreadsheet would run as a formula is prefixed with an apostrophe.
    """
    header = _escape_formulas(pa.array(rows.schema.names))
    if rows.fits_one_file():
        blocks = rows.sort_by_input_order().map(
            rows.schema.names, _encode_batch, pa.schema({"text": pa.binary()})
        )
        with (directory / f"{directory.name}.csv").create() as file:
            # Excel recognises UTF-8 only by the byte order mark.
            file.write(f"{_BOM}{','.join(_quote_cells(header).to_pylist())}\n".encode())
            for batch in blocks.iter_batches():
                file.write(b"".join(batch[0].to_pylist()))
        return
    names = header.to_pylist()
    if _quote_cells(header)[0] == header[0]:  # the BOM must not end up inside quotes
        names[0] = _BOM + names[0]
    schema = pa.schema(dict.fromkeys(names, pa.string()))

    def format_batch(batch: pa.RecordBatch) -> list[pa.RecordBatch]:
        return [pa.record_batch(list(map(_format_cells, batch.columns)), schema)]

    rows.map(rows.schema.names, format_batch, schema).write_csv(directory)


def format_as_text(column: pa.Array) -> pa.Array:
    """Return `column` as strings: lists and structs as JSON, bytes in hex, durations in seconds."""
    column = to_decoded_array(column)
    data_type = column.type
    if (
        types.is_list(data_type)
        and types.is_integer(data_type.value_type)
        and not column.values.null_count
    ):
        items = pc.binary_join(column.cast(pa.list_(pa.string())), ",")
        return pc.binary_join_element_wise("[", items, "]", "")
    if types.is_timestamp(data_type):
        text = column.cast(pa.timestamp(data_type.unit, data_type.tz and "UTC")).cast(pa.string())
        return pc.replace_substring_regex(text, r"\.0+(Z?)$", r"\1")
    if types.is_duration(data_type):
        return format_as_text(pc.divide(column, pa.scalar(1, pa.duration("s"))))
    if (
        get_content_kind(data_type) in ("number", "text", "empty")
        or types.is_date(data_type)
        or types.is_time(data_type)
    ):
        return column.cast(pa.string())
    return pa.array(
        [None if value is None else _format_value(value) for value in column.to_pylist()],
        pa.string(),
    )


def _format_value(value: object) -> str:
    """Return bytes in upper-case hex, a list or dict as compact JSON, and the rest by `str`."""
    if isinstance(value, bytes):
        return value.hex().upper()
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_format_value)
    return str(value)


def _format_cells(column: pa.Array) -> pa.Array:
    """Return `column` as strings, with formulas escaped unless it is numeric."""
    text = format_as_text(column)
    return text if get_content_kind(column.type) == "number" else _escape_formulas(text)


def _escape_formulas(text: pa.Array) -> pa.Array:
    """Prefix an apostrophe to cells that a spreadsheet would run, except numbers and dashes."""
    is_formula = pc.match_substring_regex(text, _FORMULA)
    if not is_formula.true_count:
        return text
    is_formula = pc.and_(is_formula, ~match_cells(text, f"{NUMBER_LIKE}|-+"))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)


def unescape_formulas(text: pa.Array) -> pa.Array:
    """Remove the apostrophe that `write_csv` puts before a cell that resembles a formula."""
    return pc.replace_substring_regex(text, f"^'{_FORMULA[1:]}", r"\1")


def _quote_cells(text: pa.Array) -> pa.Array:
    """Quote only the cells that need it; Arrow's CSV writer quotes all strings."""
    needs_quotes = pc.match_substring_regex(text, '[,"\r\n]')
    if not needs_quotes.true_count:
        return text
    escaped = pc.replace_substring(text, '"', '""')
    return pc.if_else(needs_quotes, pc.binary_join_element_wise('"', escaped, '"', ""), text)


def _encode_batch(batch: pa.RecordBatch) -> list[pa.RecordBatch]:
    """Return one batch with a single binary cell, which holds the CSV lines of `batch`."""
    cells = [
        _format_cells(column)
        if get_content_kind(column.type) == "number"
        else _quote_cells(_format_cells(column))
        for column in batch.columns
    ]
    lines = pc.binary_join_element_wise(*cells, ",", null_handling="replace")
    text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")
    return [
        pa.record_batch({"text": pc.binary_join_element_wise(text, "", "\n").cast(pa.binary())})
    ]
