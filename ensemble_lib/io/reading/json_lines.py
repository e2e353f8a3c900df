"""Reading JSON Lines, and JSON whose objects are in arrays or span several lines."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json as arrow_json

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.tables import rebatch_rows
from ensemble_lib.engines.base import BLOCK_BYTES
from ensemble_lib.engines.file_listing import FileListing
from ensemble_lib.engines.rows import Batches, Rows
from ensemble_lib.io.reading.source import Source
from ensemble_lib.io.reading.text import (
    MAX_ROW_BYTES,
    Head,
    build_encoding_warnings,
    cut_blocks,
    decode_chunks,
    format_uri,
    is_splittable,
    read_head,
)

_DECODER = json.JSONDecoder(strict=False)
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]\ufeff]*")


@dataclass(frozen=True)
class JsonCutter:
    """Cuts a JSON file into UTF-8 blocks of complete objects."""

    encoding: str
    line_end: bytes
    is_line_delimited: bool
    """True if each line contains complete objects."""

    @property
    def splittable(self) -> bool:
        """True if the file can be parsed starting from any line."""
        return self.is_line_delimited and is_splittable(self.encoding)

    def __call__(self, file: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Yield the file's content as UTF-8 blocks of complete objects."""
        if self.is_line_delimited:
            yield from cut_blocks(file, chunks, self.encoding, self.line_end)
            return
        block = bytearray()
        for _, text in _iterate_objects(file, decode_chunks(file, chunks, self.encoding)):
            block += text.encode(errors="replace") + b"\n"
            if len(block) > BLOCK_BYTES:
                yield bytes(block)
                block.clear()
        yield bytes(block)


def read_json(
    files: FileListing, encoding: str | None, read_blocks: Callable[[JsonCutter, bool], Rows]
) -> Source:
    """Infer the types in one pass, and return lazy rows whose columns are the sorted keys.

    Raises InputError for invalid JSON, no rows, or keys that differ only in letter case.
    """
    first_file = next(files.iter_data_files())
    head = read_head(first_file, encoding)
    cutter = JsonCutter(head.encoding, head.line_end, _is_line_delimited(head))
    data_type = read_blocks(cutter, False).summarise(
        ["file", "text"], _infer_row_type, _merge_types
    )
    file_schema = pa.schema(_finalise_type(data_type or pa.struct([])))
    if not file_schema.names:
        raise InputError(f"{files.location} has no rows; check the job that writes it.")
    name_counts = Counter(map(str.lower, file_schema.names))
    if duplicates := [name for name in file_schema.names if name_counts[name.lower()] > 1]:
        raise InputError(
            f"{files.location} has keys that differ only in letter case "
            f"({', '.join(duplicates[:4])}); use one spelling for each."
        )
    partitions = files.partitions
    keys = {field.name: field for field in partitions.list_unstored_keys(file_schema.names)}

    def parse_block(file: str, text: bytes, columns: Sequence[str]) -> list[pa.RecordBatch]:
        """Return `columns` of one block, taking partition keys from the file's path."""
        rows = _parse_block(
            file,
            text,
            pa.schema(
                field for field in file_schema if field.name in (*columns, file_schema.names[0])
            ),
        )
        arrays = [
            partitions.build_key_column(keys[name], file, len(rows))
            if name in keys
            else partitions.fill_nulls(name, file, rows[name])
            for name in columns
        ]
        return pa.table(arrays, list(columns)).to_batches()

    def convert_batch(batch: pa.RecordBatch, columns: Sequence[str]) -> Batches:
        return rebatch_rows(
            parsed_batch
            for block in _iterate_blocks([batch])
            for parsed_batch in parse_block(*block, columns)
        )

    rows = read_blocks(cutter, True).derive(partitions.extend_schema(file_schema), convert_batch)
    warnings = [] if encoding else build_encoding_warnings(first_file, head)
    return Source(rows, metadata={"encodings": [head.encoding]}, warnings=warnings)


def _is_line_delimited(head: Head) -> bool:
    """Return True if the first line is a complete object.

    An array never counts, because it may be on one line in one file and on many in the next.
    """
    line = head.text.lstrip().partition(head.line_end.decode())[0].strip()
    return line.startswith("{") and line.rstrip(",").endswith("}")


def _iterate_blocks(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[str, bytes]]:
    """Yield the file and text of each block that is not blank."""
    for batch in batches:
        pairs = zip(batch["file"].to_pylist(), batch["text"].to_pylist(), strict=True)
        yield from ((file, text) for file, text in pairs if text and not text.isspace())


def _iterate_objects(file: str, texts: Iterable[str]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each top-level object or array element, parsed and as text.

    Raises InputError for invalid JSON, or for a value that is not an object.
    """
    remainder, depth = "", 0
    for text in texts:
        remainder, offset = remainder + text, 0
        while separator := _BETWEEN_OBJECTS.match(remainder, offset):
            depth, offset = (
                depth + separator[0].count("[") - separator[0].count("]"),
                separator.end(),
            )
            try:
                value, end = _DECODER.raw_decode(remainder, offset)
            except ValueError:  # the next text may complete it
                break
            if not isinstance(value, dict):
                raise _build_syntax_error(file, remainder[offset:])
            yield value, remainder[offset:end]
            offset = end
        if len(remainder := remainder[offset:]) > MAX_ROW_BYTES or remainder[:1] not in ("", "{"):
            raise _build_syntax_error(file, remainder)
    if remainder or depth:
        raise _build_syntax_error(file, remainder or "its end")


def _build_syntax_error(file: str, text: str) -> InputError:
    return InputError(
        f"{format_uri(file)} is not valid JSON at {text[:60].partition(chr(10))[0]!r}; "
        "each row must be one whole object, on a line of its own or in an array."
    )


def _parse_with_arrow(text: bytes, schema: pa.Schema | None = None) -> pa.Table:
    """Parse JSON objects on one thread; with `schema`, keys outside it are ignored."""
    return arrow_json.read_json(
        pa.py_buffer(text),
        arrow_json.ReadOptions(use_threads=False, block_size=len(text) + 1),
        arrow_json.ParseOptions(
            explicit_schema=schema, unexpected_field_behavior="ignore" if schema else "infer"
        ),
    )


def _parse_block(file: str, text: bytes, schema: pa.Schema) -> pa.Table:
    """Parse `text` into `schema`; if Arrow rejects a key's mixed types, cast them in Python."""
    try:
        return _parse_with_arrow(text, schema)
    except pa.ArrowInvalid:
        data_type = pa.struct(schema)
        rows = (
            _cast_value(value, data_type) for value, _ in _iterate_objects(file, [text.decode()])
        )
        return pa.Table.from_pylist(list(rows), schema)


def _infer_row_type(batches: Batches) -> pa.DataType:
    """Return the struct type that can represent every object in `batches`."""
    data_type = pa.struct([])
    for file, text in _iterate_blocks(batches):
        try:
            rows = _parse_with_arrow(text)
        except pa.ArrowInvalid:
            rows = None
        if rows is not None and not any(map(_may_contain_long_ids, rows.columns)):
            data_type = _merge_types(data_type, pa.struct(rows.schema))
        else:
            data_types = {
                _infer_value_type(value) for value, _ in _iterate_objects(file, [text.decode()])
            }
            data_type = reduce(_merge_types, data_types, data_type)
    return data_type


def _may_contain_long_ids(column: pa.ChunkedArray) -> bool:
    """Return True if Arrow may have parsed integers beyond 64 bits as doubles, losing digits."""
    return column.type == pa.float64() and (pc.max(pc.abs(column)).as_py() or 0) >= 2**63


def _infer_value_type(value: Any) -> pa.DataType:
    """Return the Arrow type of a parsed JSON value; integers beyond 64 bits are strings."""
    if isinstance(value, dict):
        return pa.struct([(key, _infer_value_type(item)) for key, item in value.items()])
    if isinstance(value, list):
        return pa.list_(reduce(_merge_types, set(map(_infer_value_type, value)), pa.null()))
    integer_type = pa.int64() if type(value) is int and abs(value) < 2**63 else pa.string()
    return {type(None): pa.null(), bool: pa.bool_(), int: integer_type, float: pa.float64()}.get(
        type(value), pa.string()
    )


def _merge_types(left: pa.DataType, right: pa.DataType) -> pa.DataType:
    """Return a type that can represent the values of both; string is the fallback."""
    if left == right or pa.null() in (left, right):
        return right if left == pa.null() else left
    if pa.types.is_struct(left) and pa.types.is_struct(right):
        data_types = {field.name: field.type for field in left}
        return pa.struct(
            data_types
            | {f.name: _merge_types(data_types.get(f.name, f.type), f.type) for f in right}
        )
    if pa.types.is_list(left) and pa.types.is_list(right):
        return pa.list_(_merge_types(left.value_type, right.value_type))
    return pa.float64() if {left, right} == {pa.int64(), pa.float64()} else pa.string()


def _finalise_type(data_type: pa.DataType, is_root: bool = True) -> pa.DataType:
    """Sort struct fields by name; replace null, empty struct and inferred time types by string."""
    if pa.types.is_struct(data_type) and (is_root or data_type.num_fields):
        return pa.struct(
            sorted((field.name, _finalise_type(field.type, False)) for field in data_type)
        )
    if pa.types.is_list(data_type):
        return pa.list_(_finalise_type(data_type.value_type, False))
    return data_type if data_type in (pa.bool_(), pa.int64(), pa.float64()) else pa.string()


def _cast_value(value: Any, data_type: pa.DataType) -> Any:
    """Convert a JSON value to fit `data_type`; a non-string becomes a string as JSON text."""
    if value is None:
        return None
    if pa.types.is_struct(data_type):
        return {field.name: _cast_value(value.get(field.name), field.type) for field in data_type}
    if pa.types.is_list(data_type):
        return [_cast_value(item, data_type.value_type) for item in value]
    if data_type == pa.string() and not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    if isinstance(value, str):  # a lone surrogate is valid JSON, but not valid UTF-8
        return value.encode(errors="replace").decode()
    return float(value) if data_type == pa.float64() else value
