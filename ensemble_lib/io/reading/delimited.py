"""Reading CSV and other delimited text as a typed table."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import count

import pyarrow as pa

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.read_settings import ReadSettings
from ensemble_lib.core.tables import rebatch_rows
from ensemble_lib.engines.file_listing import FileListing
from ensemble_lib.engines.partitions import Partitions
from ensemble_lib.engines.rows import Batches, Rows
from ensemble_lib.engines.store import Location
from ensemble_lib.io.reading.cell_types import (
    TEXT,
    CellConverter,
    infer_decimal_mark,
    select_converters,
)
from ensemble_lib.io.reading.cells import CsvParser, ParsedBlock
from ensemble_lib.io.reading.formats import infer_format_from_name
from ensemble_lib.io.reading.layout import Layout, detect_layout
from ensemble_lib.io.reading.source import ReadHints, Source
from ensemble_lib.io.reading.survey import BatchParser, CellScan, are_totals_consistent, scan_cells
from ensemble_lib.io.reading.text import Head, build_encoding_warnings, is_splittable, read_head
from ensemble_lib.preprocessing.features.candidate_columns import find_columns
from ensemble_lib.preprocessing.features.number_parsing import NUMBER

_SHORT_HEAD_BYTES = 16_384
BlockReader = Callable[[CsvParser, bool], tuple[Rows, BatchParser]]
"""Takes a parser and whether this is the final read; returns the blocks and their batch parser."""


def detect_layouts(
    files: FileListing, settings: ReadSettings
) -> tuple[dict[str, Layout], list[str]]:
    """Return the layout of each non-empty file by URI, and the encoding warnings.

    Only a short head is read of a file that matches the previous file's layout. Raises InputError
    for a malformed file, or, without `settings.format`, for one named like another format.
    """
    layouts: dict[str, Layout] = {}
    warnings: dict[str, list[str]] = {}
    previous = None
    for file in files.iter_data_files():
        if not settings.format and infer_format_from_name(file) not in ("csv", None):
            raise InputError(
                f"{file} lies among CSV files; select those with a glob such as *.csv."
            )
        layout = previous and _match_previous_layout(
            read_head(file, settings.encoding, _SHORT_HEAD_BYTES), previous, settings
        )
        if not layout:
            head = read_head(file, settings.encoding)
            layout = detect_file_layout(file, head, settings)
            if not settings.encoding and not warnings.get(head.encoding):
                warnings[head.encoding] = build_encoding_warnings(file, head)
        if layout:
            layouts[file.uri] = previous = layout
    return layouts, [warning for messages in warnings.values() for warning in messages]


def detect_file_layout(file: Location, head: Head, settings: ReadSettings) -> Layout | None:
    """Return `detect_layout`'s result, None without rows; name `file` in any InputError."""
    try:
        return detect_layout(head, settings)
    except InputError as error:
        raise InputError(f"Cannot read {file}: {str(error).rstrip('.')}.") from None


def read_delimited(
    files: FileListing,
    layouts: dict[str, Layout],
    read_blocks: BlockReader,
    settings: ReadSettings,
    hints: ReadHints,
    is_sheet: bool = False,
) -> Source:
    """Scan all cells to infer the column types, and return rows that are converted lazily.

    Rows of totals are dropped if they match the data. Raises InputError if a file is malformed or
    there is no data row.
    """
    parser = _build_parser(layouts, files.location)
    missing_markers = [marker for marker in settings.missing if not re.fullmatch(NUMBER, marker)]
    parser, scan = _scan_with_quoting_fallbacks(parser, read_blocks, missing_markers)
    if not scan.n_rows:
        raise InputError(
            f"{files.location} has no rows below its header; check the job that writes it."
        )
    explicit_names = {
        name
        for header, names in parser.names.items()
        for header_name, name in zip(header, names, strict=True)
        if header_name
    }
    all_names = list(dict.fromkeys(name for names in parser.names.values() for name in names))
    names = [name for name in all_names if name in explicit_names or scan.formats.get(name)]
    text_columns = _find_present_columns(hints.text_columns, names)
    delimiter = next(iter(layouts.values())).dialect.delimiter

    def choose_converters(scan: CellScan) -> dict[str, CellConverter]:
        formats = {name: scan.formats.get(name, {}) for name in names if name not in text_columns}
        selected = select_converters(
            formats, settings.decimal, delimiter, hints.default_decimal, is_sheet
        )
        return {name: selected.get(name, TEXT) for name in names}

    converters = choose_converters(scan)
    if scan.n_totals and are_totals_consistent(*read_blocks(parser, False), scan, converters):
        parser = replace(parser, drops_totals=True)
        scan = scan_cells(*read_blocks(parser, False), missing_markers)
        converters = choose_converters(scan)
    raw_text_columns = {
        name: f"__text_{index}" for index, name in enumerate(names) if hints.keep_raw_text
    }
    rows = _build_typed_rows(
        *read_blocks(parser, True), converters, raw_text_columns, files.partitions
    )
    title_count = sum(layout.n_titles for layout in parser.layouts.values())
    metadata = {
        "encodings": sorted({layout.encoding for layout in layouts.values()}),
        "categorical": text_columns,
        "decimal": infer_decimal_mark(scan.formats.values()),
        "skipped": dict(sorted((scan.skipped + Counter(titles=title_count)).items())),
    }
    formatted_columns = frozenset(
        name for name, converter in converters.items() if converter.removed_characters
    )
    warnings = list(
        dict.fromkeys(layout.warning for layout in parser.layouts.values() if layout.warning)
    )
    return Source(rows, raw_text_columns, formatted_columns, metadata, warnings)


def _match_previous_layout(head: Head, previous: Layout, settings: ReadSettings) -> Layout | None:
    """Return the file's layout if its encoding and header fit `previous`; otherwise None."""
    if head.encoding != previous.encoding and not (
        head.text.isascii() and is_splittable(previous.encoding) and is_splittable(head.encoding)
    ):
        return None
    if previous.preamble and head.text.startswith(previous.preamble):
        return previous
    try:
        layout = detect_layout(
            head._replace(encoding=previous.encoding), settings, previous.dialect
        )
    except InputError:
        return None
    return layout if layout and layout.names == previous.names else None


def _build_parser(layouts: dict[str, Layout], source: Location) -> CsvParser:
    """Return a parser that matches the files' columns by name, case-insensitively.

    Raises InputError if `layouts` is empty, or only some files have a header.
    """
    if not layouts:
        raise InputError(f"{source} has no rows; check the job that writes it.")
    headers = dict.fromkeys(layout.names for layout in layouts.values())
    if len(set(map(any, headers))) > 1:
        raise InputError(
            f"Only some files of {source} have a header, so columns cannot be matched; "
            "give each one, or set --header or --no-header."
        )
    canonical_names: dict[str, str] = {}
    names = {
        header: [
            canonical_names.setdefault(name.lower(), name) for name in _deduplicate_names(header)
        ]
        for header in headers
    }
    return CsvParser(layouts, names)


def _deduplicate_names(header: Iterable[str | None]) -> list[str]:
    """Return case-insensitively unique names: a repeat gets _2, _3, …, and a blank is _cINDEX."""
    used_names: dict[str, str] = {}
    for name in (header_name or f"_c{index}" for index, header_name in enumerate(header)):
        candidates = (name if n == 1 else f"{name}_{n}" for n in count(1))
        unique_name = next(
            candidate for candidate in candidates if candidate.lower() not in used_names
        )
        used_names[unique_name.lower()] = unique_name
    return list(used_names.values())


def _scan_with_quoting_fallbacks(
    parser: CsvParser, read_blocks: BlockReader, missing_markers: Sequence[str]
) -> tuple[CsvParser, CellScan]:
    """Scan all cells, retrying failed files with other quoting; return the final parser and scan.

    A file's head may not show its quoting. If every fallback fails, raises the file's first error
    as InputError.
    """
    fallbacks = {file: layout.list_quoting_fallbacks() for file, layout in parser.layouts.items()}
    first_errors: dict[str, str] = {}
    while (scan := scan_cells(*read_blocks(parser, False), missing_markers)).errors:
        layouts = dict(parser.layouts)
        for file, error in sorted(scan.errors.items()):
            first_errors.setdefault(file, error)
            if not fallbacks[file]:
                raise InputError(first_errors[file])
            layouts[file] = fallbacks[file].pop(0)
        parser = replace(parser, layouts=layouts)
    return parser, scan


def _build_typed_rows(
    blocks: Rows,
    parse_batch: BatchParser,
    converters: dict[str, CellConverter],
    raw_text_columns: dict[str, str],
    partitions: Partitions,
) -> Rows:
    """Return lazy rows: the converted cells, the partition keys, then the raw text columns."""
    keys = {field.name: field for field in partitions.list_unstored_keys(list(converters))}
    column_by_raw_name = {raw_name: name for name, raw_name in raw_text_columns.items()}
    fields = partitions.extend_schema(
        pa.schema((name, converter.type) for name, converter in converters.items())
    )
    schema = pa.schema([*fields, *((raw_name, pa.string()) for raw_name in column_by_raw_name)])

    def build_column(block: ParsedBlock, name: str) -> pa.Array:
        if name in keys:
            return partitions.build_key_column(keys[name], block.file, block.n_rows)
        cells = block.cells.get(
            column_by_raw_name.get(name, name), pa.nulls(block.n_rows, pa.string())
        )
        if name in column_by_raw_name:
            return partitions.fill_nulls(column_by_raw_name[name], block.file, cells)
        return partitions.fill_nulls(name, block.file, converters[name].convert_cells(cells))

    def convert_batch(batch: pa.RecordBatch, columns: Sequence[str]) -> Batches:
        return rebatch_rows(
            pa.record_batch([build_column(block, name) for name in columns], list(columns))
            for block in map(_check_block, parse_batch(batch))
        )

    return blocks.derive(schema, convert_batch)


def _check_block(block: ParsedBlock) -> ParsedBlock:
    """Return `block`, or raise its parse error: the file may have changed since the scan."""
    if block.error:
        raise InputError(block.error)
    return block


def _find_present_columns(requested: Sequence[str], names: list[str]) -> list[str]:
    """Return the `requested` columns that are in `names`; the fit reports the missing ones."""
    try:
        return find_columns(requested, names)
    except InputError:
        return [name for name in names if name.casefold() in map(str.casefold, requested)]
