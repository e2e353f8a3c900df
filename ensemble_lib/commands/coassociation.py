"""`ensemble coassociation`: broadcast the label matrix, and write the row pairs that agree."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.commands.assignment_pass import convert_to_output_format, write_parquet_rows
from ensemble_lib.commands.input_guard import get_checked_rows
from ensemble_lib.commands.job import CommandResult, Job
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.numerics.distances import split_row_blocks
from ensemble_lib.core.settings.label_settings import MemberSettings, PairSettings
from ensemble_lib.engines.rows import Batches, Rows
from ensemble_lib.fitting.labels.member_columns import count_member_labels, select_member_columns
from ensemble_lib.fitting.labels.pairs import MAX_ROWS, PairFinder, check_job_size, encode_batches
from ensemble_lib.io.reading.consistency import require_unchanged
from ensemble_lib.model.codebook import Codebook
from ensemble_lib.preprocessing.features.candidate_columns import find_column

PAIRS = "pairs"
MAX_COMPARISONS_PER_TASK = 250_000_000
"""Bounds the row pairs that one task compares."""
MAX_PAIRS_PER_TASK = 2_000_000
"""Bounds the row pairs that one task returns."""


def run_coassociation(job: Job) -> CommandResult:
    """Stage each row's closest partners, by the share of members that cluster them together."""
    settings, members = job.resolve_settings(PairSettings), job.resolve_settings(MemberSettings)
    source = job.read_input()
    table = get_checked_rows(job, source)
    id_column = find_column(str(settings.id), table.schema.names)
    members = replace(members, exclude=(*members.exclude, id_column))
    with job.progress.time_stage("summarise"), require_unchanged(source.check_unchanged):
        if (row_count := table.count()) > MAX_ROWS:
            member_columns = select_member_columns(table.schema, members)[0]
            check_job_size(row_count, len(member_columns), settings.top)
        label_counts = count_member_labels(table, members, job.progress)
        check_job_size(label_counts.n_rows, len(label_counts.sizes), settings.top)
        codebook = Codebook.from_label_counts(label_counts.sizes)
        ids, labels = _collect_label_matrix(table, id_column, codebook)
    finder = PairFinder(ids, labels, settings.min, settings.top)
    pairs_per_row = min(settings.top, len(ids))
    max_comparisons = min(MAX_COMPARISONS_PER_TASK, MAX_PAIRS_PER_TASK * len(ids) // pairs_per_row)
    blocks = split_row_blocks(len(ids), len(ids), max_comparisons)

    def iter_pairs(block_indices: pa.RecordBatch, columns: Sequence[str]) -> Batches:
        batches = finder.iter_block_pairs(blocks, [block_indices])
        return (batch.select(list(columns)) for batch in batches)

    schema = pa.schema({"left": ids.type, "right": ids.type, "share": pa.float64()})
    with job.progress.time_stage("pair"):
        pairs = job.engine.create_task_indices(len(blocks)).derive(schema, iter_pairs)
        written = write_parquet_rows(job, pairs, PAIRS)
        pair_count = written.count()
        convert_to_output_format(job, written, PAIRS)
    return CommandResult(
        source.build_record({"rows": {"total": len(ids)}})
        | {
            "pairs": pair_count,
            "features": {"used": codebook.columns, "left_out": label_counts.left_out},
            "summary": [f"{pair_count:,} pairs among {len(ids):,} rows"],
        }
    )


def _collect_label_matrix(
    table: Rows, id_column: str, codebook: Codebook
) -> tuple[pa.Array, np.ndarray]:
    """Return the sorted ids, and the label codes, members × rows, in that order.

    The tasks encode the labels, so that only codes reach the driver. Raises InputError without
    rows, or if the ids are nested, missing or repeated.
    """
    if pa.types.is_nested(table.schema.field(id_column).type):
        raise InputError(f"Column {id_column!r} holds lists or records; give --id a scalar column.")
    encode = partial(encode_batches, codebook)
    parts = table.summarise([id_column, *codebook.columns], encode, list.__add__)
    if parts is None:
        raise InputError("The input has no rows.")
    ids = pa.concat_arrays([ids for ids, _ in parts])
    if pc.any(ids.is_null(nan_is_null=True)).as_py() or len(ids.unique()) < len(ids):
        raise InputError(
            f"Column {id_column!r} has empty or repeated values; --id must identify each row."
        )
    order = pc.sort_indices(ids).to_numpy().astype(np.intp)
    labels = np.hstack([codes for _, codes in parts])
    return ids.take(order), labels.take(order, axis=1)
