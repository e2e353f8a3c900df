"""`LoadedModel`: the result of `load_model`."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.settings.output_settings import AssignmentSettings
from ensemble_lib.core.settings.parameter_names import translate_flags_in_errors
from ensemble_lib.core.tables import rebatch_rows
from ensemble_lib.io.model_files import deserialize_model, serialize_model
from ensemble_lib.model.assignment.row_assignments import RESULT_SCHEMA
from ensemble_lib.model.label_model import AnyModel, LabelModel
from ensemble_lib.model.level_mapping import append_level_fields
from ensemble_lib.model.record_assignment import assign_records, map_as_batches
from ensemble_lib.preprocessing.features.records import InputRecord
from ensemble_lib.reporting.explanation.records import get_display_names

ExtraNames = str | Sequence[str]


class LoadedModel:
    """A fitted model that assigns rows exactly as a job does, but measures no drift.

    It is thread-safe, and can be pickled.
    """

    def __init__(self, model: AnyModel, record: Record) -> None:
        self._model = model
        names = {entry["cluster"]: entry.get("name") for entry in record.get("clusters", ())}
        names |= getattr(model, "given_names", {})
        clusters = [{"cluster": n, "name": names.get(n)} for n in sorted(model.numbers.tolist())]
        self._names = get_display_names({"clusters": clusters})

    @property
    def names(self) -> dict[int, str]:
        """Each cluster's name by its number."""
        return dict(self._names)

    @property
    def columns(self) -> list[str]:
        """The input columns that the model reads."""
        return list(self._model.encoder.columns)

    def predict_one(self, record: InputRecord, *, extra_columns: ExtraNames = ()) -> Record:
        """Return the `cluster`, `cluster_name`, `belief`, `core`, `fringe` and levels of a dict.

        A missing key counts as a missing value, and unknown keys are ignored. The cluster and its
        name are None if the row gets no cluster. `extra_columns` may add `runner_up` and `reasons`.
        Raises `InputError` for a value that its feature cannot take.
        """
        return self._predict_records([_to_mapping(record)], extra_columns)[0]

    def predict(self, table: Any, *, extra_columns: ExtraNames = ()) -> Any:
        """Return a pandas, Polars, Arrow or Spark `table` with the four result columns and levels.

        A Spark DataFrame stays lazy, and may be a stream. A list of dicts gives a list of the
        results of `predict_one`. `extra_columns` may add `cluster_name`, `runner_up` and
        `reasons`. Raises `InputError` if a column is absent or holds an invalid value.
        """
        if isinstance(table, list | tuple):
            return self._predict_records(list(map(_to_mapping, table)), extra_columns)
        from ensemble_lib.serving.table_prediction import predict_table

        with translate_flags_in_errors({}):
            return predict_table(self, table, self._build_result_schema(extra_columns))

    def __repr__(self) -> str:
        return f"<LoadedModel: {len(self._names):,} clusters of {len(self.columns):,} columns>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the model in its stored format, which later versions can load too."""
        return restore_model, (serialize_model(self._model), self._names)

    def _predict_records(
        self, records: Sequence[InputRecord], extra_columns: ExtraNames
    ) -> list[Record]:
        """Return the result of `predict_one` for each of `records`."""
        results = [
            {"cluster": result["cluster"], "cluster_name": self._names.get(result["cluster"])}
            | result
            for result in assign_records(self._model, records)
        ]
        if extra_columns and results:
            fields = self._build_result_schema(extra_columns)
            if added := [field for field in fields if field.name not in results[0]]:
                assign = partial(self._assign_batch, schema=pa.schema(added))
                extras = map_as_batches(self._model, records, assign)
                return [result | extra for result, extra in zip(results, extras, strict=True)]
        return results

    def _build_result_schema(self, extra_columns: ExtraNames) -> pa.Schema:
        """Return the fields of the results; raise InputError for an unsupported extra column."""
        schema = append_level_fields(RESULT_SCHEMA, self._model.levels)
        if not extra_columns:
            return schema
        from ensemble_lib.commands.extra_columns import (
            build_extra_schema,
            reject_comparison_columns,
        )

        names = extra_columns.split(",") if isinstance(extra_columns, str) else extra_columns
        if not isinstance(names, Iterable):
            raise InputError(f"`extra_columns` must be a list of names, got {names!r}.")
        with translate_flags_in_errors({}):
            names = AssignmentSettings(extra_columns=tuple(map(str, names))).extra_columns
            if isinstance(self._model, LabelModel):
                reject_comparison_columns(names)
        return pa.schema([*schema, *build_extra_schema(names)])

    def _assign_table(self, rows: pa.Table, schema: pa.Schema) -> pa.Table:
        """Return the columns of `schema`, a result of `_build_result_schema`, for `rows`."""
        for index, column in enumerate(rows.columns):
            if column.null_count == len(column):  # its type is only the library's default
                rows = rows.set_column(index, rows.field(index).name, pa.nulls(len(column)))
        features = rows.select(self._model.encoder.resolve_columns(rows.schema))
        batches = rebatch_rows(features.to_batches())
        assigned = [self._assign_batch(batch, schema) for batch in batches]
        return pa.Table.from_batches(assigned, schema)

    def _assign_batch(self, batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
        """Return the columns of `schema` for a batch of exactly the model's `columns`."""
        assigned = self._model.assign(batch)
        if extra := [field for field in schema if field.name not in assigned.schema.names]:
            from ensemble_lib.commands.extra_columns import ExtraColumns

            extra_columns = ExtraColumns(pa.schema(extra), self._model, self._names)
            assigned = extra_columns.append_to(assigned, batch)
        return assigned.select(schema.names)


def restore_model(files: Mapping[str, bytes], names: Mapping[int, str]) -> LoadedModel:
    """Invert `LoadedModel.__reduce__`. Pickles refer to this function by its path."""
    clusters = [{"cluster": number, "name": name} for number, name in names.items()]
    return LoadedModel(deserialize_model(files, "the pickle"), {"clusters": clusters})


def _to_mapping(record: Any) -> InputRecord:
    """Return a dict, named tuple or library's row as a mapping; else raise InputError."""
    if isinstance(record, Mapping):
        return record
    if hasattr(record, "asDict"):
        return record.asDict(recursive=True)
    if hasattr(record, "_asdict"):
        return record._asdict()
    if hasattr(record, "keys") and getattr(record, "ndim", 1) == 1:
        return dict(record)
    raise InputError(
        f"A record must be a dict of values by column name, got {type(record).__name__}; "
        "`predict` takes a table or a list of dicts."
    )
