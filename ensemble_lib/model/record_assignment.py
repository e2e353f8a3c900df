"""Assignment of records, which are dicts of Python values, with Python values as results."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from ensemble_lib.core.json_types import Record
from ensemble_lib.core.numerics.distances import split_row_blocks
from ensemble_lib.core.tables import BatchFunction, concatenate_batches
from ensemble_lib.model.assignment.row_assignments import (
    RESULT_SCHEMA,
    Assignments,
    assign_unambiguous,
)
from ensemble_lib.model.feature_model import Model
from ensemble_lib.model.group_keys import KeyType, format_key_value
from ensemble_lib.model.grouped_model import FeatureModel, GroupedModel
from ensemble_lib.model.label_model import AnyModel, LabelModel
from ensemble_lib.model.level_mapping import list_level_names
from ensemble_lib.preprocessing.features.records import (
    InputRecord,
    convert_feature,
    convert_scalar,
    get_record_value,
)


def assign_records(model: AnyModel, records: Sequence[InputRecord]) -> list[Record]:
    """Return each record's result columns and levels, with the values that `model.assign` gives.

    Raises InputError for a value that its column cannot take.
    """
    if isinstance(model, LabelModel):
        names = RESULT_SCHEMA.names
        return map_as_batches(model, records, lambda batch: model.assign(batch).select(names))
    if isinstance(model, Model):
        blocks = _assign_blocks(model, records)
        return [result for block in blocks for result in _format_assignments(model, block)]
    rows_by_group = defaultdict(list)
    for row, record in enumerate(records):
        rows_by_group[model.indices_by_key.get(_read_group_key(model, record))].append(row)
    results: dict[int, Record] = {}
    for group, rows in rows_by_group.items():
        blocks = _assign_group(model, group, [records[row] for row in rows])
        formatted = (result for block in blocks for result in _format_assignments(model, block))
        results.update(zip(rows, formatted, strict=True))
    return [results[row] for row in range(len(records))]


def map_as_batches(
    model: AnyModel, records: Sequence[InputRecord], function: BatchFunction
) -> list[Record]:
    """Apply `function` to the model's columns of `records`; return its rows in their order.

    Only records with the same types share a batch, so that none affects how another is read.
    """
    batches = [_convert_record(model, record) for record in records]
    rows_by_types = defaultdict(list)
    for row, batch in enumerate(batches):
        rows_by_types[tuple(batch.schema.types)].append(row)
    results: dict[int, Record] = {}
    for rows in rows_by_types.values():
        mapped = function(concatenate_batches([batches[row] for row in rows]))
        results.update(zip(rows, mapped.to_pylist(), strict=True))
    return [results[row] for row in range(len(records))]


def _convert_record(model: AnyModel, record: InputRecord) -> pa.RecordBatch:
    """Return the model's columns of `record` as a batch of one row."""
    if isinstance(model, LabelModel):
        names = model.encoder.columns
        return pa.record_batch([convert_scalar(record, name) for name in names], names)
    columns: dict[str, Any] = {}
    if isinstance(model, GroupedModel):
        key = zip(model.encoder.key_columns, _read_group_key(model, record), strict=True)
        columns = {name: convert_scalar({name: text}, name) for name, text in key}
    for coder in model.encoder.coders:
        fields, (*parents, leaf) = columns, (coder.column, *coder.path)
        for parent in parents:
            fields = fields.setdefault(parent, {})
        fields[leaf] = convert_feature(record, coder)
    return pa.record_batch(list(map(_build_column, columns.values())), list(columns))


def _build_column(fields: pa.Array | Mapping[str, Any]) -> pa.Array:
    """Return nested dicts of arrays as a struct array; an array stays as it is."""
    if isinstance(fields, pa.Array):
        return fields
    return pa.StructArray.from_arrays(list(map(_build_column, fields.values())), list(fields))


def _assign_blocks(model: Model, records: Sequence[InputRecord]) -> Iterator[Assignments]:
    """Yield the assignments of consecutive blocks of `records`, as indices into `numbers`."""
    for rows in split_row_blocks(len(records), model.encoder.blocks[-1].stop):
        values = model.encoder.encode_records(records[rows]).values
        yield model.assign_points(model.transformer.transform(values, "F")).assignments


def _assign_group(
    model: GroupedModel, group: int | None, records: Sequence[InputRecord]
) -> Iterator[Assignments]:
    """Apply `_assign_blocks` to the records of `model.groups[group]`, or of an unseen group."""
    clusters = np.arange(*model.cluster_groups.searchsorted([group or 0, (group or 0) + 1]))
    if group is not None and (group_model := model.get_group_model(group)):
        for block in _assign_blocks(group_model, records):
            yield block.map_clusters(clusters)
    else:
        support = np.full(len(records), float(group is not None))
        yield assign_unambiguous(clusters[:1].repeat(len(records)), support, 1)


def _read_group_key(model: GroupedModel, record: InputRecord) -> tuple[str | None, ...]:
    columns = zip(model.encoder.key_columns, model.encoder.key_types, strict=True)
    return tuple(_read_key_value(record, name, key_type) for name, key_type in columns)


def _read_key_value(record: InputRecord, column: str, key_type: KeyType) -> str | None:
    """Return the canonical text of a key column's value; raise InputError unless it is a scalar."""
    value = get_record_value(record, column)
    if not isinstance(value, str | int | float | Decimal | date | None):
        value = convert_scalar(record, column)[0].as_py()
    if isinstance(value, str) and key_type in ("date", "timestamp"):
        with suppress(ValueError):
            value = datetime.fromisoformat(value)
    return str(value) if type(value) is int else format_key_value(value)


def _format_assignments(model: FeatureModel, assignments: Assignments) -> list[Record]:
    """Return a dict for each row of `assignments`, whose clusters index `model.numbers`."""
    numbers, indices = model.numbers, assignments.cluster.tolist()
    results: list[Record] = [
        {
            "cluster": None if index < 0 else numbers.item(index),
            "belief": belief,
            "core": core,
            "fringe": [],
        }
        for index, belief, core in zip(
            indices, assignments.belief.tolist(), assignments.core.tolist(), strict=True
        )
    ]
    fringe = assignments.fringe_rows.tolist(), assignments.fringe_clusters.tolist()
    for row, index in zip(*fringe, strict=True):
        results[row]["fringe"].append(numbers.item(index))
    for name, level in zip(list_level_names(len(model.levels)), model.levels, strict=True):
        groups = level.get_group_numbers(numbers)
        for result, index in zip(results, indices, strict=True):
            result[name] = None if index < 0 else groups.item(index)
    return results
