"""Reading INPUT as a table, from files of any format, a database, a catalog or a connector."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, cast

import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.errors import InputChangedError, InputError
from ensemble_lib.core.quoting import format_truncated_list
from ensemble_lib.core.settings.read_settings import CATALOG_PREFIX, POSTGRES_URL, ReadSettings
from ensemble_lib.engines.base import (
    BLOCK_BYTES,
    BLOCK_SCHEMA,
    BlockSplitter,
    Engine,
    to_block_batches,
)
from ensemble_lib.engines.file_listing import FileListing
from ensemble_lib.engines.local.local_store import LocalLocation
from ensemble_lib.engines.rows import EngineRows, Rows
from ensemble_lib.engines.store import Location
from ensemble_lib.io.reading.cell_cache import ParsedCellCache
from ensemble_lib.io.reading.cells import CsvParser, ParsedBlock
from ensemble_lib.io.reading.consistency import check_on_failure
from ensemble_lib.io.reading.databases.database_reader import read_database
from ensemble_lib.io.reading.delimited import detect_file_layout, detect_layouts, read_delimited
from ensemble_lib.io.reading.formats import (
    DUCKDB,
    FILE_FORMATS,
    POSTGRES,
    SQLITE,
    WORKBOOK,
    detect_format,
    normalise_format_name,
)
from ensemble_lib.io.reading.json_lines import read_json
from ensemble_lib.io.reading.source import ReadHints, Source
from ensemble_lib.io.reading.survey import BatchParser
from ensemble_lib.io.reading.text import UTF_8, Head
from ensemble_lib.io.reading.workbook import read_sheet

if TYPE_CHECKING:
    from ensemble_lib.engines.spark.spark_engine import SparkEngine


def read_source(
    engine: Engine,
    source: str | Location | Rows,
    settings: ReadSettings,
    hints: ReadHints | None = None,
) -> Source:
    """Return the typed rows of `source` that satisfy `settings.where`.

    `source` is a file, directory or glob, a PostgreSQL URL, `table:db.name`, or rows that are
    already loaded. Raises InputError if it is missing, unreadable or malformed.
    """
    reader = _Reader(engine, settings, hints or ReadHints())
    try:
        result = reader.read_input(source)
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error}.") from None
    if not settings.where:
        return result
    return replace(
        result,
        rows_with_raw_text=as_spark_engine(engine).filter_rows(
            result.rows_with_raw_text, settings.where
        ),
    )


def as_spark_engine(engine: Engine) -> "SparkEngine":
    """Narrow the type of `engine`; jobs that need Spark were given that engine at their start."""
    assert engine.name == "spark"
    return cast("SparkEngine", engine)


def _get_database_path(files: FileListing) -> str:
    """Return the path of the only file; raise InputError for several files or a remote one."""
    file, *others = files.iter_data_files()
    if others or file.scheme != "file":
        raise InputError(
            f"A database must be one local file, and {files.location} is not; name or copy it."
        )
    return str(LocalLocation(file.uri))


@dataclass(frozen=True)
class _Reader:
    engine: Engine
    settings: ReadSettings
    hints: ReadHints

    def read_input(self, source: str | Location | Rows) -> Source:
        """Open any kind of `source`; listed files get a check for later changes."""
        format_name, options = (
            normalise_format_name(self.settings.format),
            self.settings.read_option,
        )
        if isinstance(source, Rows):
            self._reject_query()
            return Source(source)
        if isinstance(source, str):
            if POSTGRES_URL.match(source):
                return self._read_database(POSTGRES, source)
            if source.startswith(CATALOG_PREFIX) or (
                format_name and format_name not in FILE_FORMATS
            ):
                self._reject_query()
                return self._wrap_typed_rows(
                    as_spark_engine(self.engine).read_source(source, format_name, options)
                )
            source = self.engine.resolve_location(source)
        files = FileListing.from_location(source)
        if table_format := files.find_table_format():
            self._reject_query()
            return self._wrap_typed_rows(
                as_spark_engine(self.engine).read_table_format(source, table_format, options)
            )
        check_files = partial(self._check_unchanged, files)
        with check_on_failure(check_files):
            format_name = format_name or detect_format(files)
        if format_name in (DUCKDB, SQLITE):
            return self._read_database(format_name, _get_database_path(files))
        self._reject_query()
        with check_on_failure(check_files):
            result = self._read_files(files, format_name)
        warnings = list(result.warnings)
        if files.skipped_transfers:
            names = format_truncated_list(sorted(files.skipped_transfers), 3)
            warnings.append(f"Skipped as unfinished transfers: {names}; rename complete files.")
        return replace(result, warnings=warnings, check_files=check_files)

    def _read_database(self, format_name: str, address: str) -> Source:
        if self.settings.sheet or self.settings.read_option:
            raise InputError("INPUT is a database; omit --sheet and --read-option.")
        return read_database(self.engine, format_name, address, self.settings.query)

    def _reject_query(self) -> None:
        if self.settings.query is not None:
            raise InputError(
                "--query needs a SQLite file, a DuckDB file or a PostgreSQL URL as INPUT; filter "
                "any other input with --where."
            )

    def _check_unchanged(self, files: FileListing) -> None:
        """Raise InputChangedError if a file has changed, unless `where` excludes its partition."""
        changed = files.find_changed_files()
        if changed and (selected := self._prune_files(files, changed)) is not None:
            changed = selected
        if changed:
            raise InputChangedError.from_evidence(f"{changed[0]} was modified or deleted")

    def _read_files(self, files: FileListing, format_name: str) -> Source:
        """Dispatch to the reader of `format_name`, and record that format in the metadata.

        Raises InputError if `settings.sheet` is set for a format other than a workbook.
        """
        options = self.settings.read_option
        if self.settings.sheet and format_name != WORKBOOK:
            raise InputError(f"{files.location} is not a workbook; omit --sheet.")
        if format_name == "csv":
            result = self._read_csv_files(files)
        elif format_name == WORKBOOK:
            result = self._read_workbooks(files)
        elif format_name == "json" and not options:
            result = read_json(
                files,
                self.settings.encoding,
                lambda cutter, is_final: self._read_blocks(
                    files, list(files.iter_data_files()), cutter, is_final
                ),
            )
        else:
            strict = {"mode": "FAILFAST"} if format_name == "json" else {}
            result = self._wrap_typed_rows(
                self.engine.read_columnar(files, format_name, strict | options)
            )
        return replace(result, metadata={"format": format_name, **result.metadata})

    def _wrap_typed_rows(self, rows: EngineRows) -> Source:
        """Return a Source for rows that need no parsing, in input order if requested."""
        return Source(rows.sort_by_input_order() if self.hints.ordered else rows)

    def _read_csv_files(self, files: FileListing) -> Source:
        """Return the typed rows of CSV `files`; parsed cells are cached if they fit in memory."""
        layouts, warnings = detect_layouts(files, self.settings)
        data_files = [file for file in files.directory_names if file.uri in layouts]
        cache = ParsedCellCache(self.engine, data_files)

        def read_blocks(parser: CsvParser, is_final: bool) -> tuple[Rows, BatchParser]:
            if self.settings.read_option:
                return self._parse_with_spark(files, parser)
            if cells := cache.get_cells(parser):
                return cells
            return self._read_blocks(files, data_files, parser, is_final), parser.parse_batch

        result = read_delimited(files, layouts, read_blocks, self.settings, self.hints)
        return replace(result, warnings=warnings + result.warnings)

    def _read_blocks(
        self,
        files: FileListing,
        data_files: Sequence[Location],
        cutter: BlockSplitter,
        is_final: bool,
    ) -> Rows:
        """Return the text blocks of `data_files`; only the final read is pruned and ordered."""
        if is_final:
            data_files = self._prune_files(files, data_files) or data_files
        return self.engine.read_blocks(data_files, cutter, is_final and self.hints.ordered)

    def _prune_files(
        self, files: FileListing, data_files: Sequence[Location]
    ) -> list[Location] | None:
        """Return the files whose partition keys satisfy `where`.

        Returns None if there is no `where` or no partition key, or if `where` uses other columns.
        """
        if not self.settings.where or not (partitions := files.partitions).fields:
            return None
        keys = {
            field.name: pa.concat_arrays(
                [partitions.build_key_column(field, file.uri, 1) for file in data_files]
            )
            for field in partitions.fields
        }
        numbered = self.engine.from_arrow(pa.table({"__file": range(len(data_files)), **keys}))
        try:
            selected = as_spark_engine(self.engine).filter_rows(numbered, self.settings.where)
        except InputError:
            return None
        return [
            data_files[index] for batch in selected.iter_batches() for index in batch[0].to_pylist()
        ]

    def _parse_with_spark(self, files: FileListing, parser: CsvParser) -> tuple[Rows, BatchParser]:
        """Split the files into cells with Spark's CSV reader, to which `--read-option` applies.

        Raises InputError if the files have different headers.
        """
        layout = next(iter(parser.layouts.values()))
        if len(parser.names) > 1:
            raise InputError(f"With --read-option, all files of {files.location} need one header.")
        names, options = (
            parser.names[layout.names],
            layout.build_spark_options() | self.settings.read_option,
        )
        cells = as_spark_engine(self.engine).read_cells(files, len(names), options)

        def parse_batch(batch: pa.RecordBatch) -> Iterator[ParsedBlock]:
            for file in batch[0].unique().to_pylist():
                file_rows = batch.filter(pc.equal(batch[0], file))
                block = ParsedBlock(
                    file, dict(zip(names, file_rows.columns[1:], strict=True)), len(file_rows)
                )
                yield parser.drop_non_data_rows(block)

        return cells, parse_batch

    def _read_workbooks(self, files: FileListing) -> Source:
        """Read one sheet of each workbook by converting it to CSV text in memory."""
        sheets = {file: read_sheet(file, self.settings.sheet) for file in files.iter_data_files()}
        csv_settings = replace(self.settings, delimiter=",", quote='"')
        detected = {
            file.uri: detect_file_layout(file, Head(sheet.text, UTF_8, True), csv_settings)
            for file, sheet in sheets.items()
        }
        layouts = {
            file: layout.with_standard_dialect() for file, layout in detected.items() if layout
        }
        texts = {
            file.uri: sheet.text.encode() for file, sheet in sheets.items() if file.uri in layouts
        }

        def read_blocks(parser: CsvParser, is_final: bool) -> tuple[Rows, BatchParser]:
            batches: list[pa.RecordBatch] = []
            for file, text in texts.items():
                chunks = (
                    text[offset : offset + BLOCK_BYTES]
                    for offset in range(0, len(text), BLOCK_BYTES)
                )
                batches += to_block_batches(file, parser(file, chunks))
            return self.engine.from_arrow(
                pa.Table.from_batches(batches, BLOCK_SCHEMA)
            ), parser.parse_batch

        source = read_delimited(
            files, layouts, read_blocks, self.settings, self.hints, is_sheet=True
        )
        warnings = [
            f"{file.name} has several sheets, and the largest, {sheet.name!r}, was read; choose "
            f"another, such as {sheet.other_names[0]!r}, with --sheet."
            for file, sheet in sheets.items()
            if sheet.other_names
        ]
        metadata = source.metadata | {"sheet": next(iter(sheets.values())).name}
        return replace(source, metadata=metadata, warnings=warnings[:1] + source.warnings)
