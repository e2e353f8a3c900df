"""The pass over all rows that assigns, counts and writes them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from ensemble_lib.commands.assignment_counts import round_weight
from ensemble_lib.commands.extra_columns import (
    ExtraColumns,
    build_extra_schema,
    reject_comparison_columns,
)
from ensemble_lib.commands.group_counts import GroupCounter
from ensemble_lib.commands.job import Job
from ensemble_lib.commands.migration import JOINED_COLUMN, PREVIOUS_CLUSTER
from ensemble_lib.commands.previous_assignments import (
    ASSIGNMENTS,
    JoinedRows,
    has_previous_cluster,
    join_previous_clusters,
    list_key_columns,
    needs_row_order,
    resolve_id_column,
)
from ensemble_lib.commands.row_statistics import RowStatistics, StatisticsCollector
from ensemble_lib.commands.row_weights import WeightColumn
from ensemble_lib.core.arrays import Ints
from ensemble_lib.core.arrow_values import get_content_kind
from ensemble_lib.core.errors import EnsembleError, InputError
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.settings.column_settings import DescribeSettings
from ensemble_lib.core.settings.fit_settings import CLUSTER_SIZE_TOLERANCE
from ensemble_lib.core.settings.output_settings import (
    AssignmentSettings,
    GateSettings,
    OutputSettings,
)
from ensemble_lib.core.settings.read_settings import ReadSettings
from ensemble_lib.core.tables import BatchFunction
from ensemble_lib.core.tasks import limit_to_one_thread
from ensemble_lib.engines.rows import EngineRows, Rows
from ensemble_lib.io.arrow_frames import make_unique_name
from ensemble_lib.io.csv_output import write_csv
from ensemble_lib.io.reading.input_reader import as_spark_engine
from ensemble_lib.io.reading.source import Source
from ensemble_lib.io.workbook_output import check_cell_lengths, check_sheet_size, write_workbook
from ensemble_lib.model.assignment.row_assignments import RESULT_SCHEMA
from ensemble_lib.model.feature_model import ASSIGNMENT_SCHEMA
from ensemble_lib.model.grouped_model import GroupedModel
from ensemble_lib.model.label_model import AnyModel, LabelModel
from ensemble_lib.model.level_mapping import append_level_fields, build_level_records
from ensemble_lib.preprocessing.features.candidate_columns import find_columns
from ensemble_lib.reporting.explanation.records import (
    apply_given_names,
    apply_keyword_names,
    build_case_expression,
    get_display_names,
    merge_records,
    rename_clusters,
)
from ensemble_lib.reporting.shares import compute_cluster_share, get_cluster_weight

if TYPE_CHECKING:
    from ensemble_lib.fitting.fit_result import PendingSearch

RULES_FILE = "rules.sql"
RESULT_COLUMNS = RESULT_SCHEMA.names


class RareClustersFound(Exception):
    """The model lacks clusters that the assignment pass has found, so its results are void."""


class _PassColumns(NamedTuple):
    features: list[str]
    """The input columns that the model reads."""
    assign_columns: list[str]
    """The columns that a replacement of `model.assign` gets: those, and any weights."""
    kept: dict[str, str]
    """The input name of each column that is copied to the output, by output name."""
    results: pa.Schema
    """The columns that the pass appends."""
    extra: ExtraColumns
    """The last of `results`."""

    @property
    def result_inputs(self) -> list[str]:
        """The columns from which `results` are computed."""
        is_joined = PREVIOUS_CLUSTER in self.extra.schema.names
        return [*self.features, JOINED_COLUMN] if is_joined else self.features

    def compute_results(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the model's columns, its flags included, and the extra ones."""
        return self.extra.append_to(self.extra.model.assign(batch.select(self.features)), batch)


def get_kept_columns(
    job: Job, source: Source, result_names: Sequence[str] = RESULT_COLUMNS
) -> dict[str, str]:
    """Map output name to input name for the input columns that are written.

    A column that collides with one of `result_names` gets the prefix `input_`.
    """
    keep = job.resolve_settings(AssignmentSettings).keep
    keys = list_key_columns(job, source)
    available = {*source.rows.schema.names, *keys}
    names = [name for name in source.rows_with_raw_text.schema.names if name in available]
    selected = names if keep is None else [*keys, *find_columns(keep, names)]
    kept: dict[str, str] = {}
    for name in names:
        if name in selected:
            reserved = [*result_names, *selected, *kept] if name.lower() in result_names else []
            kept[make_unique_name(name, reserved, "input_")] = name
    return kept


def check_output(job: Job, source: Source, has_levels: bool = False) -> None:
    """Raise before the fit if the assignments could not be profiled or written."""
    _create_collector(job, source, np.empty(0, int))
    results = pa.schema([*RESULT_SCHEMA, *_get_extra_schema(job)])
    kept = get_kept_columns(job, source, results.names)
    has_gate = GateSettings.from_mapping(job.request.given).max_migration_share is not None
    if has_gate and resolve_id_column(job, source) is None:
        raise InputError("--max-migration-share follows entities by their key; add --id-column.")
    if job.request.command == "consensus":
        reject_comparison_columns(results.names)
    if job.output_table:
        frame = as_spark_engine(job.engine).to_frame(source.rows_with_raw_text.select(kept))
        job.output_table.dry_run_write(frame, has_levels, results)
    if job.directories and job.resolve_settings(OutputSettings).output_format == "xlsx":
        check_sheet_size(source.rows.count(), len(kept) + len(results))
        check_cell_lengths(source.rows_with_raw_text.select(kept))


def write_assignments(
    job: Job,
    source: Source,
    model: AnyModel,
    n_rows: int = 0,
    get_explanations: Callable[[], Record] = dict,
    assign: BatchFunction | None = None,
    id_columns: Sequence[str] = (),
    search: "PendingSearch | None" = None,
) -> Record:
    """Assign and stage all rows, or cache them without OUTPUT; return their run.json entries.

    `get_explanations` returns further entries, such as cluster names and rules, and is called after
    the pass. `assign` replaces `model.assign` while the rows are staged, and also gets any weight
    column. `id_columns` are tested for repeats. This also sets the job's assignment tables, stages
    rules.sql and warns of renamed columns. Raises InputError without rows, and
    RareClustersFound if `search` finds any among the outliers.
    """
    job.resolve_settings(GateSettings)  # recorded in run.json
    extra_schema = _get_extra_schema(job)
    if isinstance(model, LabelModel):
        reject_comparison_columns(extra_schema.names)
    results = pa.schema([*append_level_fields(RESULT_SCHEMA, model.levels), *extra_schema])
    kept = get_kept_columns(job, source, results.names)
    features = model.encoder.resolve_columns(source.rows.schema)
    collector = _create_collector(job, source, model.numbers, id_columns)
    if isinstance(model, GroupedModel):
        keys = model.encoder.resolve_key_columns(source.rows.schema)
        collector = replace(collector, group_counter=GroupCounter(model, keys))
    if search:
        collector = replace(collector, outlier_sampler=search.sampler)
    weights = [collector.weight_column.name] if assign and collector.weight_column else []
    names = {}
    if "cluster_name" in extra_schema.names:
        names = _resolve_cluster_names(job, source, model, collector, get_explanations())
    extra = ExtraColumns(extra_schema, model, names)
    columns = _PassColumns(features, list(dict.fromkeys(features + weights)), kept, results, extra)
    joined = _join_by_id(job, source, [*kept.values(), *features, *collector.columns], n_rows)
    if PREVIOUS_CLUSTER in results.names:
        source = replace(source, rows_with_raw_text=joined.rows)
        collector = replace(collector, counts_migration=True)
    job.lazy_assignments = source.rows_with_raw_text.extend(
        columns.result_inputs,
        lambda batch: columns.compute_results(batch).select(results.names),
        results,
        kept,
    )
    with job.progress.time_stage("assign"), limit_to_one_thread():
        if job.directories:
            statistics, output_rows = _stage_assignments(
                job, source, model, columns, collector, n_rows, assign or model.assign
            )
        else:
            statistics = _cache_assignments(job, source, model, columns, collector)
        if search and search.find_groups(statistics.outliers):
            raise RareClustersFound
        counts = collector.build_record(statistics)
        profiles = collector.build_profile_record(statistics)
        record = _name_clusters(job, model, merge_records(counts, get_explanations(), profiles))
        if job.directories:
            convert_to_output_format(job, output_rows, ASSIGNMENTS, _build_cluster_sheet(record))
            if sql := build_case_expression(record):
                (job.directories.staged / RULES_FILE).write_bytes(sql.encode())
    if model.levels:
        record["levels"] = _build_level_records(model, record)
    if statistics.migration and joined.previous_record:
        id_column = job.used_settings["id_column"]
        record["migration"] = statistics.migration.to_record(
            id_column, joined.previous_name, joined.previous_record
        )
        if not record["migration"]["matched"]:
            job.progress.warn(f"No id in {id_column!r} occurs in {joined.previous_name}.")
    _warn_of_oversized_clusters(job, record)
    if extra_schema.names:
        record["added_columns"] = extra_schema.names
    renamed = {old: new for new, old in kept.items() if new != old}
    for old, new in renamed.items():
        job.progress.warn(f"The input's column {old!r} is kept as {new!r}.")
    return source.build_record(record) | {"renamed_columns": renamed}


def discard_staged_files(job: Job) -> None:
    """Delete the model and the assignments that the job has written, so that it can start over."""
    if directories := job.directories:
        (directories.scratch / ASSIGNMENTS).delete()
        for name in directories.staged.list_names():
            (directories.staged / name).delete()


def write_parquet_rows(job: Job, rows: Rows, name: str) -> EngineRows:
    """Write `rows` as Parquet and return the written table.

    It is staged as OUTPUT/`name`, or for another output format goes to the scratch directory.
    """
    assert job.directories
    is_final = job.resolve_settings(OutputSettings).output_format == "parquet"
    parent = job.directories.staged if is_final else job.directories.scratch
    return rows.to_engine_rows().write_parquet(parent / name)


def convert_to_output_format(
    job: Job, rows: Rows, name: str, cluster_sheet: Sequence[Record] = ()
) -> None:
    """Stage `rows` as OUTPUT/`name` in CSV or XLSX; do nothing if the format is Parquet."""
    assert job.directories
    output_format = job.resolve_settings(OutputSettings).output_format
    if output_format == "csv":
        write_csv(rows.to_engine_rows(), job.directories.staged / name)
    elif output_format == "xlsx":
        write_workbook(rows.to_engine_rows(), job.directories.staged / name, cluster_sheet)


def resolve_weight_column(job: Job, source: Source) -> WeightColumn | None:
    """Return the job's column of row weights, if it has one."""
    return WeightColumn.resolve(job.given.get("row_weight"), source.rows.schema)


def _get_extra_schema(job: Job) -> pa.Schema:
    """Return the fields that `extra_columns` and `id_column` add to the results."""
    names = job.resolve_settings(AssignmentSettings).extra_columns
    return build_extra_schema([*names, PREVIOUS_CLUSTER] if has_previous_cluster(job) else names)


def _join_by_id(job: Job, source: Source, columns: Sequence[str], n_rows: int) -> JoinedRows:
    """Test any `id_column` for repeats, and join the previous clusters to the input's `columns`."""
    rows = source.rows_with_raw_text
    if (id_column := resolve_id_column(job, source)) is None:
        return JoinedRows(rows)
    raw_columns = [raw for name, raw in source.raw_text_columns.items() if name in columns]
    selected = rows.select({name: name for name in [*columns, *raw_columns]})
    keep_order = needs_row_order(job, job.resolve_settings(OutputSettings).output_format)
    with job.progress.time_stage("join"):
        return join_previous_clusters(job, selected, id_column, keep_order, n_rows)


def _warn_of_oversized_clusters(job: Job, record: Record) -> None:
    """Warn if the exact counts exceed the fit's `max_cluster_size` by more than its tolerance."""
    if not (limit := job.used_settings.get("max_cluster_size")):
        return
    largest = max(record["clusters"], key=get_cluster_weight)
    size = compute_cluster_share(largest, record) if limit < 1 else get_cluster_weight(largest)
    if size > limit * (1 + CLUSTER_SIZE_TOLERANCE):
        job.progress.warn(
            f"Cluster {largest['cluster']} is {size / limit - 1:.1%} above --max-cluster-size; "
            "the gate --max-cluster-share keeps such a result from being published."
        )


def _name_clusters(job: Job, model: AnyModel, record: Record) -> Record:
    """Return `record` with the final names: given ones, or else inherited or generated ones."""
    if job.inherited_names:
        record = rename_clusters(record, job.inherited_names)
    else:
        record = apply_keyword_names(record)
    return apply_given_names(record, {} if isinstance(model, LabelModel) else model.given_names)


def _resolve_cluster_names(
    job: Job, source: Source, model: AnyModel, collector: StatisticsCollector, explanations: Record
) -> dict[int, str]:
    """Return the names before the pass; a described text's keywords take a pass of their own."""
    schema, profiles = source.rows.schema, {}
    described = collector.profiler.columns if collector.profiler and not job.inherited_names else []
    if any(get_content_kind(schema.field(name).type) == "text" for name in described):
        with job.progress.time_stage("explain"), limit_to_one_thread():
            features = model.encoder.resolve_columns(schema)
            statistics = collector.summarise_table(
                source.rows_with_raw_text, features, model.assign
            )
            profiles = collector.build_profile_record(statistics)
    unnamed = {"clusters": [{"cluster": number} for number in collector.numbers.tolist()]}
    record = merge_records(unnamed, explanations, profiles)
    return get_display_names(_name_clusters(job, model, record))


def _create_collector(
    job: Job, source: Source, numbers: Ints, id_columns: Sequence[str] = ()
) -> StatisticsCollector:
    """Return the collector for the job's settings; raise InputError if a column is unsuitable."""
    profiler = None
    if names := job.resolve_settings(DescribeSettings).describe:
        from ensemble_lib.reporting.explanation.profiles import Profiler  # imports SciPy

        missing = ReadSettings.from_mapping(job.given).missing
        profiler = Profiler.from_names(names, source.rows.schema, numbers, missing)
    weight_column = resolve_weight_column(job, source)
    return StatisticsCollector(np.sort(numbers), profiler, weight_column, id_columns)


def _stage_assignments(
    job: Job,
    source: Source,
    model: AnyModel,
    columns: _PassColumns,
    collector: StatisticsCollector,
    n_rows: int,
    assign: BatchFunction,
) -> tuple[RowStatistics, Rows]:
    """Write the assigned rows as Parquet, and set `job.assignments`.

    Return their statistics, and the rows to convert to CSV or XLSX. Raises EnsembleError if the
    written row count differs.
    """
    features, assign_columns, kept, results, extra = columns
    accumulator = job.engine.create_accumulator(collector.create_empty(), RowStatistics.merge)
    read_columns = list(dict.fromkeys([*features, *collector.columns]))

    def assign_and_count(batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the result columns of `batch`, and add its statistics to the accumulator."""
        assigned = assign(batch.select(assign_columns))
        if accumulator:
            accumulator.add(collector.summarise_batch(batch, assigned))
        return extra.append_to(assigned, batch).select(results.names)

    # CSV output repeats each cell's original text. But a feature with a decimal comma is written
    # as a number, so that `evaluate` can read it.
    text_columns = {
        new: source.raw_text_columns[old]
        for new, old in kept.items()
        if old in source.raw_text_columns
        and not (old in features and old in source.formatted_columns)
    }
    typed_columns = kept
    if not job.resolve_settings(AssignmentSettings).output_table:
        typed_columns = {new: old for new, old in kept.items() if new not in text_columns}
    copied_columns = typed_columns | {name: name for name in text_columns.values()}
    rows = source.rows_with_raw_text
    if job.resolve_settings(OutputSettings).output_format == "parquet":
        rows = job.engine.rebalance_rows(rows, n_rows)
    with job.engine.configure_assignment_pass(rows, [*copied_columns.values(), *read_columns]):
        assigned_rows = rows.extend(read_columns, assign_and_count, results, copied_columns)
        written = write_parquet_rows(job, assigned_rows, ASSIGNMENTS)
    if accumulator:
        statistics = accumulator.value
    else:  # Spark Connect has no accumulators, so counting takes a second pass
        statistics = _cache_assignments(job, source, model, columns, collector)
    if (row_count := statistics.counts.row_count) != (staged_count := written.count()):
        raise EnsembleError(
            f"The job assigned {row_count:,} rows, but the staged output holds "
            f"{staged_count:,}; check that no other process writes or deletes there, and run again."
        )
    job.assignments = written.select({name: name for name in [*typed_columns, *results.names]})
    output_columns = {name: text_columns.get(name, name) for name in [*kept, *results.names]}
    return statistics, written.select(output_columns)


def _cache_assignments(
    job: Job, source: Source, model: AnyModel, columns: _PassColumns, collector: StatisticsCollector
) -> RowStatistics:
    """Cache the assigned rows as `job.assignments`, and return their statistics."""
    _, _, kept, results, extra = columns
    schema = pa.schema([*append_level_fields(ASSIGNMENT_SCHEMA, model.levels), *extra.schema])
    assign, names = columns.compute_results, schema.names
    # The prefix avoids collisions with input columns.
    prefixed = pa.schema(field.with_name(f"__{field.name}") for field in schema)
    aliases = {name: f"__collected_{name}" for name in collector.columns}
    assigned = source.rows_with_raw_text.extend(
        columns.result_inputs,
        lambda batch: assign(batch).rename_columns(prefixed.names),
        prefixed,
        kept | {alias: name for name, alias in aliases.items()},
    )
    cached = assigned.to_engine_rows().detach_from_job()
    result_columns = {name: f"__{name}" for name in results.names}
    job.assignments = cached.select({name: name for name in kept} | result_columns)
    rows = cached.select({name: name for name in prefixed.names} | aliases)
    return collector.summarise_table(
        rows, prefixed.names, lambda batch: batch.rename_columns(names)
    )


def _build_level_records(model: AnyModel, record: Record) -> list[Record]:
    """Return the `levels` of run.json, with each group's row count and any weight."""
    clusters = {entry["cluster"]: entry for entry in record["clusters"]}
    sizes = {number: entry["rows"] for number, entry in clusters.items()}
    levels = build_level_records(model.levels, model.numbers, sizes)
    if "weights" in record:
        for group in (group for level in levels for group in level["clusters"]):
            group["weight"] = round_weight(sum(clusters[n]["weight"] for n in group["holds"]))
    return levels


def _build_cluster_sheet(record: Mapping[str, Any]) -> list[Record]:
    """Return a workbook's second sheet, with one row for each cluster."""
    optional_keys = "stability", "rule", "precision", "recall"
    return [
        {
            "cluster": entry["cluster"],
            **{key: entry[key] for key in ("group", "name") if key in entry},
            "rows": entry["rows"],
            **({"weight": entry["weight"]} if "weight" in entry else {}),
            "share": round(compute_cluster_share(entry, record), 4),
            "core rows": entry["core"],
            "fringe rows": entry["fringe"],
            "mean belief": round(entry["belief"], 3),
            **{key: entry[key] for key in optional_keys if key in entry},
        }
        for entry in record["clusters"]
    ]
