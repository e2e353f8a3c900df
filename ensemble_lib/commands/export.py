"""`ensemble export`: write a run's model as one SQL query."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path, PurePosixPath

import numpy as np
import pyarrow as pa

from ensemble_lib import __version__
from ensemble_lib.commands.previous_assignments import read_assignments
from ensemble_lib.commands.previous_run import PreviousRun
from ensemble_lib.core.arrow_values import factorise_column
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.export_settings import ExportSettings
from ensemble_lib.core.settings.read_settings import CATALOG_PREFIX
from ensemble_lib.core.tables import concatenate_batches
from ensemble_lib.core.tasks import limit_to_one_thread
from ensemble_lib.engines.base import Engine
from ensemble_lib.engines.local.local_store import LocalLocation
from ensemble_lib.engines.rows import Batches, Rows
from ensemble_lib.engines.store import URI, Location
from ensemble_lib.io.output import find_output
from ensemble_lib.model.grouped_model import FeatureModel
from ensemble_lib.model.label_model import LabelModel
from ensemble_lib.preprocessing.features.candidate_columns import extract_field, resolve_field_path
from ensemble_lib.preprocessing.features.coders import Coder, format_levels
from ensemble_lib.preprocessing.sampling.hashing import Hashes, hash_strings
from ensemble_lib.preprocessing.sampling.sample import draw_sample
from ensemble_lib.reporting.export.dialects import DIALECTS, Dialect
from ensemble_lib.reporting.export.encoder_sql import ColumnMetadata, fold_name, get_rare_hashes
from ensemble_lib.reporting.export.model_export import export_model, load_models
from ensemble_lib.reporting.export.query import parse_table_name

MAX_SAMPLE_ROWS = 5_000
"""Rows among which held-out ones are sought."""
MAX_RARE_LEVELS = 10_000
"""Bounds the rare levels of one category that a query lists."""
DEFAULT_TABLE = "input"


def export_output(
    engine: Engine, progress: Progress, path: str, file_name: str, settings: ExportSettings
) -> Record:
    """Write the model of the OUTPUT at `path` to the local file `file_name`; return a summary.

    Raises InputError or GateError as `export_model` does, and then leaves the file unchanged.
    """
    output = find_output(engine.resolve_location(path))
    dialect = replace(DIALECTS[settings.dialect], folds_names=settings.fold_names)
    file = _locate_file(file_name, output)
    run = PreviousRun.load(output)
    if isinstance(model := run.model, LabelModel):
        raise InputError(f"{run.name} holds a consensus of labels, which has no SQL form.")
    table = parse_table_name(settings.table or _guess_table_name(run.record), dialect)
    with limit_to_one_thread():
        rows = _open_feature_rows(engine, output, run.record, model)
        metadata, level_warnings = _collect_metadata(model, rows)
        exported = export_model(model, dialect, table, metadata, lambda: rows and _draw_rows(rows))
    accuracy = exported.describe_accuracy(bool(level_warnings))
    # The comments hold none of the user's text.
    title = f"Written by ensemble export {__version__}: each row and its cluster, or NULL for none."
    header = "".join(f"-- {line}\n" for line in (title, accuracy, dialect.note) if line)
    _replace_file(file, header + exported.query)
    for warning in (*level_warnings, *_list_name_warnings(model, run.record, dialect)):
        progress.warn(warning)
    return {
        "file": file_name,
        "dialect": dialect.name,
        "table": table.sql(dialect.name),
        "characters": len(header + exported.query),
        "prototypes": exported.prototype_count,
        "agreement": exported.agreement.share,
        "held_out_rows": exported.agreement.row_count,
        "synthetic_points": exported.agreement.synthetic_count,
        "accuracy": accuracy,
        "warnings": progress.warnings,
    }


def _list_name_warnings(model: FeatureModel, record: Record, dialect: Dialect) -> Iterator[str]:
    """Yield a warning for each way in which the table's column names may not suit the query."""
    if any(name.lower() == "cluster" for name in record.get("renamed_columns", ())):
        yield "The fit's input has a column `cluster`, so the query returns two."
    changed = [name for name in model.encoder.columns if fold_name(name, dialect) != name]
    is_same_database = record.get("read", {}).get("format") == dialect.name
    if changed and not (dialect.folds_names or is_same_database):
        yield (
            f"The query reads the column {changed[0]!r} in exactly that letter case; if the table "
            "was created without quotes, add --fold-names."
        )


def _locate_file(file_name: str, output: Location) -> Path:
    """Raise InputError unless `file_name` is a local .sql file outside `output`."""
    if URI.match(file_name) or not file_name.lower().endswith(".sql"):
        raise InputError(f"FILE must be a local path that ends in .sql, not {file_name!r}.")
    file = LocalLocation.from_path(file_name).resolve_symlinks()
    if file.uri.startswith(f"{output.uri}/"):
        raise InputError(
            f"{file} is inside OUTPUT, which only a job may change; name another path."
        )
    return file.path


def _guess_table_name(record: Record) -> str:
    """Return the name of the table or file that the fit read, if it is a plain identifier."""
    source, read = record.get("input", ""), record.get("read", {})
    if source.startswith(CATALOG_PREFIX):
        name = source.removeprefix(CATALOG_PREFIX)
    elif record.get("settings", {}).get("query"):
        return DEFAULT_TABLE
    else:
        name = read.get("table") or PurePosixPath(source).name.partition(".")[0]
    return name if re.fullmatch(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", name) else DEFAULT_TABLE


def _open_feature_rows(
    engine: Engine, output: Location, record: Record, model: FeatureModel
) -> Rows | None:
    """Return the feature columns of the run's assignments; None unless it wrote all of them."""
    renamed = record.get("renamed_columns", {})
    names = {name: renamed.get(name, name) for name in model.encoder.columns}
    try:
        rows = read_assignments(engine, output, record)
    except InputError:  # a saved estimator, or assignments that were deleted
        return None
    if not set(names.values()) <= set(rows.schema.names):
        return None
    engine.prepare_workers()
    return rows.select(names)


def _draw_rows(rows: Rows) -> pa.RecordBatch:
    sample = draw_sample(rows, rows.schema.names, MAX_SAMPLE_ROWS, seed=1, keep_full_text=True)
    return concatenate_batches(sample.rows.to_batches())


def _collect_metadata(model: FeatureModel, rows: Rows | None) -> tuple[ColumnMetadata, list[str]]:
    """Return the types and rare levels in `rows`, and warnings of levels that stay unknown."""
    coders: dict[str, Coder] = {}
    hashes: dict[str, Hashes] = {}
    warnings = []
    for coder in (coder for each in load_models(model).values() for coder in each.encoder.coders):
        coders[coder.name] = coder
        if len(rare := get_rare_hashes(coder)):
            hashes[coder.name] = np.union1d(hashes.get(coder.name, rare), rare)
    listed = {name: each for name, each in hashes.items() if len(each) <= MAX_RARE_LEVELS}
    levels = _find_levels(rows, coders, listed) if rows and listed else {}
    for name, expected in hashes.items():
        if name not in levels:
            reason = "OUTPUT lacks the features" if name in listed else "it has too many to list"
            warnings.append(
                f"The query takes an unseen level of {name!r} for a rare one, as {reason}; predict "
                "takes it for a missing value."
            )
        elif absent_count := len(expected) - len(levels[name]):
            warnings.append(
                f"The query takes {absent_count:,} rare levels of {name!r} for missing values, as "
                "no row of OUTPUT has them."
            )
    types = {
        name: resolve_field_path(rows.schema.field(each.column).type, each.column, each.path)[1]
        for name, each in coders.items()
        if rows
    }
    return ColumnMetadata(types, {name: sorted(each) for name, each in levels.items()}), warnings


def _find_levels(
    rows: Rows, coders: Mapping[str, Coder], hashes: Mapping[str, Hashes]
) -> dict[str, set[str]]:
    """Return each feature's levels in `rows` that have one of its `hashes`, in one pass."""
    fields = {name: (coders[name].column, coders[name].path) for name in hashes}

    def find_in_batch(batch: pa.RecordBatch, name: str) -> set[str]:
        column, path = fields[name]
        text, _ = format_levels(factorise_column(extract_field(batch[column], column, path))[0], ())
        return set(text.filter(np.isin(hash_strings(text), hashes[name])).to_pylist())

    def merge_levels(left: dict[str, set[str]], right: dict[str, set[str]]) -> dict[str, set[str]]:
        return {name: left[name] | right[name] for name in fields}

    def find_in_partition(batches: Batches) -> dict[str, set[str]]:
        parts = ({name: find_in_batch(batch, name) for name in fields} for batch in batches)
        return reduce(merge_levels, parts)

    columns = sorted({column for column, _ in fields.values()})
    return rows.summarise(columns, find_in_partition, merge_levels) or {}


def _replace_file(file: Path, text: str) -> None:
    """Write `file` atomically, so that a reader never gets a partial query."""
    file.parent.mkdir(parents=True, exist_ok=True)
    staged = file.with_name(f".{file.name}.{os.getpid()}.tmp")
    try:
        staged.write_bytes(text.encode())
        staged.replace(file)
    finally:
        staged.unlink(missing_ok=True)
