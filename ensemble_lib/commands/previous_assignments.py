"""Reading the assignments of a run, and joining them to a later input by `--id-column`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.commands.job import Job
from ensemble_lib.commands.key_columns import hide_key_columns
from ensemble_lib.commands.migration import JOINED_COLUMN
from ensemble_lib.commands.previous_run import PreviousRun
from ensemble_lib.commands.reserved_columns import (
    find_reserved_field,
    inherit_reserved_column,
    remove_column_name,
    require_not_feature,
)
from ensemble_lib.core.arrow_values import get_content_kind, to_decoded_array
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.redaction import redact_text
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.settings.output_settings import AssignmentSettings
from ensemble_lib.core.settings.read_settings import ReadSettings
from ensemble_lib.engines.base import Engine, JoinOptions, RepeatedKeyError
from ensemble_lib.engines.rows import EngineRows, Rows
from ensemble_lib.engines.store import Location
from ensemble_lib.io.csv_output import unescape_formulas
from ensemble_lib.io.output import read_record
from ensemble_lib.io.reading.input_reader import read_source
from ensemble_lib.io.reading.source import ReadHints, Source
from ensemble_lib.preprocessing.features.candidate_columns import find_column

ASSIGNMENTS = "assignments"
_READ_OPTIONS_BY_FORMAT: dict[str, dict[str, Any]] = {
    "csv": {"delimiter": ",", "quote": '"', "encoding": "utf-8"},
    "xlsx": {"sheet": ASSIGNMENTS},
}
_KEY = "__key"


@dataclass(frozen=True)
class RunWithAssignments(PreviousRun):
    """A run that the caller passed as an object; it may have no OUTPUT to read."""

    get_assignments: Callable[[Engine], Rows]


class JoinedRows(NamedTuple):
    rows: Rows
    """With `JOINED_COLUMN`."""
    previous_name: str = ""
    previous_record: Record | None = None
    """None if no assignments were joined, so that the column is null."""


class _PreviousAssignments(NamedTuple):
    name: str
    record: Record
    rows: Rows

    @property
    def is_csv(self) -> bool:
        return bool(self.record["settings"]["output_format"] == "csv")


def read_assignments(
    engine: Engine, output: Location, record: Record, text_columns: tuple[str, ...] = ()
) -> Rows:
    """Open the published assignments in `output`, whose run.json is `record`.

    `text_columns` are as in `ReadHints`. Raises InputError if that run wrote no assignments.
    """
    if "clusters" not in record:
        raise InputError(f"{output} holds no assignments; give the OUTPUT of a clustering.")
    output_format = record["settings"]["output_format"]
    options = _READ_OPTIONS_BY_FORMAT.get(output_format, {})
    settings = ReadSettings(
        format=output_format, header=True, skip_rows=0, decimal="point", **options
    )
    hints = ReadHints((*record.get("read", {}).get("categorical", ()), *text_columns))
    return read_source(engine, output / ASSIGNMENTS, settings, hints).rows


def resolve_id_column(job: Job, source: Source) -> str | None:
    """Return the `id_column` as `source` spells it; raise InputError if it cannot hold ids."""
    if not (name := job.resolve_settings(AssignmentSettings).id_column):
        return None
    field = find_reserved_field(name, "--id-column", source.rows_with_raw_text.schema)
    if get_content_kind(field.type) not in ("number", "text") or field.type == pa.bool_():
        raise InputError(
            f"Column {field.name!r} is of type {field.type}; --id-column needs integers or text."
        )
    return field.name


def list_key_columns(job: Job, source: Source) -> list[str]:
    """Return the columns that are always written: a frame's index, and the `id_column`."""
    return [*job.request.key_columns, *filter(None, [resolve_id_column(job, source)])]


def hide_id_column(job: Job, source: Source) -> Source:
    """Keep the `id_column` from becoming a feature; raise InputError if the user made it one."""
    if (column := resolve_id_column(job, source)) is None:
        return source
    requested = ColumnSettings.from_mapping(job.request.given)
    require_not_feature(column, "--id-column", "ids", requested)
    given = inherit_reserved_column("id_column", job.given, job.request.given, column)
    if "members" in given:
        given["members"] = remove_column_name(given["members"], column)
    job.given = given
    return hide_key_columns(source, [column], given)


def has_previous_cluster(job: Job) -> bool:
    """Return whether the job writes `previous_cluster`; it does on a chain's first run too."""
    has_previous = job.request.previous is not None or job.request.fitted is not None
    return has_previous and bool(job.resolve_settings(AssignmentSettings).id_column)


def join_previous_clusters(
    job: Job, rows: Rows, id_column: str, keep_order: bool, row_count: int
) -> JoinedRows:
    """Append each entity's previous cluster to `rows`; raise InputError if an id repeats.

    `row_count` is the number of rows, or 0 if that is unknown.
    """
    key_type = rows.schema.field(id_column).type
    previous = _open_previous_assignments(job, id_column, get_content_kind(key_type) == "text")
    lookup, is_lookup_unique, name = None, False, previous.name if previous else ""
    if previous and (previous_id := _find_previous_id(job, previous, id_column)):
        key_type = _choose_key_type(key_type, previous.rows.schema.field(previous_id).type)
        lookup = _build_lookup(previous, previous_id, key_type)
        row_count = max(row_count, previous.record["rows"]["total"])
        is_lookup_unique = previous.record["settings"].get("id_column") == id_column
    else:
        key_type = _choose_key_type(key_type, key_type)
    key = id_column
    is_csv = previous is not None and previous.is_csv and key_type == pa.string()
    if is_csv or rows.schema.field(id_column).type != key_type:
        key, schema = _KEY, pa.schema({_KEY: key_type})
        convert = partial(_convert_keys, id_column, schema, is_csv)
        rows = rows.extend([id_column], convert, schema, {n: n for n in rows.schema.names})
    options = JoinOptions(row_count, keep_order, is_lookup_unique)
    try:
        joined = job.engine.join_by_key(rows, key, lookup, JOINED_COLUMN, options)
    except RepeatedKeyError as error:
        table = f"the assignments of {name}" if error.is_in_lookup else "the input"
        raise InputError(
            f"The --id-column {id_column!r} repeats the id {error.key!r} in {table}; each entity "
            "needs exactly one row, so remove the duplicates or aggregate them."
        ) from None
    return JoinedRows(joined, name, previous.record if previous and lookup else None)


def needs_row_order(job: Job, output_format: str) -> bool:
    """Return whether the rows must stay in order: for a spreadsheet, or to align with a frame."""
    is_in_memory = job.request.rows is not None and not isinstance(job.request.rows, EngineRows)
    return is_in_memory or output_format != "parquet"


def _open_previous_assignments(
    job: Job, id_column: str, is_text: bool
) -> _PreviousAssignments | None:
    """Open the assignments of `--previous` or, if it has none, of the fit that `predict` uses."""
    for run in (job.request.previous, job.request.fitted):
        if isinstance(run, RunWithAssignments):
            return _PreviousAssignments(run.name, run.record, run.get_assignments(job.engine))
        if isinstance(run, str):
            output = job.engine.resolve_location(run).resolve_symlinks()
            record = read_record(output) if output.exists() else None
            if record and not (output / ASSIGNMENTS).exists():
                job.progress.warn(f"{output} has no {ASSIGNMENTS}/, so migration is not measured.")
                return None
            if record:
                column = record.get("renamed_columns", {}).get(id_column, id_column)
                rows = read_assignments(job.engine, output, record)
                if is_text and column in rows.schema.names:
                    rows = read_assignments(job.engine, output, record, (column,))
                return _PreviousAssignments(redact_text(str(output)), record, rows)
    return None


def _find_previous_id(job: Job, previous: _PreviousAssignments, id_column: str) -> str | None:
    """Return the id column of the `previous` assignments; warn and return None without one."""
    name = previous.record.get("renamed_columns", {}).get(id_column, id_column)
    try:
        return find_column(name, previous.rows.schema.names)
    except InputError:
        job.progress.warn(
            f"The assignments of {previous.name} have no column {id_column!r}, so "
            "previous_cluster is null and migration is measured from the next run on."
        )
        return None


def _choose_key_type(current: pa.DataType, previous: pa.DataType) -> pa.DataType:
    """Return a type that holds the ids of both runs: their own, int64, or else text."""
    if current == previous and (pa.types.is_signed_integer(current) or current == pa.string()):
        return current
    are_integers = all(
        pa.types.is_signed_integer(each) or pa.types.is_floating(each)
        for each in (current, previous)
    )
    return pa.int64() if are_integers else pa.string()


def _build_lookup(previous: _PreviousAssignments, id_column: str, key_type: pa.DataType) -> Rows:
    """Return the `previous` ids as `key_type`, and their clusters."""
    rows = previous.rows.select({_KEY: id_column, "cluster": "cluster"})
    schema = pa.schema({_KEY: key_type, "cluster": pa.int32()})
    is_csv = previous.is_csv and key_type == pa.string()
    if rows.schema.types == schema.types and not is_csv:
        return rows

    def convert_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
        keys = _cast_ids(batch[_KEY], id_column, key_type, is_csv)
        return pa.record_batch([keys, batch["cluster"].cast(pa.int32())], schema)

    return rows.extend(schema.names, convert_batch, schema, {})


def _convert_keys(
    id_column: str, schema: pa.Schema, is_csv: bool, batch: pa.RecordBatch
) -> pa.RecordBatch:
    """Return the `id_column` of `batch` as the one field of `schema`."""
    return pa.record_batch(
        [_cast_ids(batch[id_column], id_column, schema.types[0], is_csv)], schema
    )


def _cast_ids(ids: pa.Array, name: str, key_type: pa.DataType, is_csv: bool) -> pa.Array:
    """Cast `ids` to `key_type`; floats, as pandas makes of integers with nulls, must be whole.

    With `is_csv`, text loses what a CSV output does not keep: padding and a leading apostrophe.
    """
    ids = to_decoded_array(ids)
    if pa.types.is_floating(ids.type):
        try:
            ids = pc.if_else(pc.is_nan(ids), None, ids).cast(pa.int64())
        except pa.ArrowInvalid:
            raise InputError(
                f"Column {name!r} holds fractions; --id-column needs integers or text."
            ) from None
    ids = ids.cast(key_type)
    return unescape_formulas(pc.utf8_trim_whitespace(ids)) if is_csv else ids
