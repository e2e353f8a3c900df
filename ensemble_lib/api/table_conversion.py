"""Converting the caller's table to rows, and the assignments back to the caller's table type."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrow_values import floor_nanoseconds
from ensemble_lib.core.errors import InputError
from ensemble_lib.engines.base import Engine
from ensemble_lib.engines.rows import Rows
from ensemble_lib.io.arrow_frames import (
    convert_polars_frame,
    get_pandas_index_columns,
    is_from_library,
    read_arrow_frame,
)
from ensemble_lib.model.assignment.row_assignments import RESULT_SCHEMA
from ensemble_lib.preprocessing.features.candidate_columns import find_columns

InputKind = Literal["path", "pandas", "Polars", "Arrow", "Spark"]
_LIBRARIES: dict[str, InputKind] = {"pandas": "pandas", "polars": "Polars", "pyspark": "Spark"}
_ROW_INDEX = "__ensemble_row_index"


@dataclass(frozen=True)
class InputData:
    """The `data` argument of a Python function: a path or a table."""

    kind: InputKind
    value: Any
    table: pa.Table | None = None
    """The rows of an in-memory `value`, with its key columns."""
    key_columns: Mapping[int, str] = field(default_factory=dict)
    """The column of each named index level, by level number."""

    @classmethod
    def from_value(cls, data: Any) -> Self:
        """Detect the kind of `data`, and convert an in-memory table to Arrow.

        Raises InputError if it is neither a path nor a supported table.
        """
        if isinstance(data, str | os.PathLike):
            return cls("path", os.path.expanduser(data))
        kind = next(
            (kind for name, kind in _LIBRARIES.items() if is_from_library(data, name)), None
        )
        if kind == "Polars" and hasattr(data, "collect"):
            data = data.collect()
        if kind and (hasattr(data, "to_frame") or hasattr(data, "columns")):
            return cls._from_frame(
                kind, data if hasattr(type(data), "columns") else data.to_frame()
            )
        if (table := read_arrow_frame(data)) is not None:
            key_columns = dict(enumerate(get_pandas_index_columns(table.schema)))
            return cls("Arrow", data if isinstance(data, pa.Table) else table, table, key_columns)
        raise InputError(
            f"The data must be a path or a pandas, Polars, Arrow or Spark table, not a "
            f"{type(data).__name__}; EnsembleClustering takes matrices."
        )

    @classmethod
    def _from_frame(cls, kind: InputKind, frame: Any) -> Self:
        """Wrap a pandas, Polars or Spark frame; named index levels become key columns.

        Raises InputError if it has no columns.
        """
        if not len(frame.columns):
            raise InputError(f"The {kind} table has no columns.")
        if kind == "Polars":
            return cls(kind, frame, convert_polars_frame(frame))
        if kind == "Spark" and not hasattr(type(frame), "to_spark"):
            return cls(kind, frame)
        from ensemble_lib.io.frames import convert_pandas_on_spark, convert_with_index

        if kind == "pandas":
            return cls(kind, frame, *convert_with_index(frame))
        spark_frame, key_columns = convert_pandas_on_spark(frame)
        return cls(kind, spark_frame, None, key_columns)

    @property
    def name(self) -> str:
        """The path, or a description such as "pandas table", for run.json."""
        return self.value if self.kind == "path" else f"{self.kind} table"

    @property
    def is_in_memory(self) -> bool:
        return self.kind not in ("path", "Spark")

    def to_rows(self, engine: Engine) -> Rows | None:
        """Return the table as the engine's rows, or None for a path, which the job reads.

        Raises InputError if an in-memory table has duplicate column names.
        """
        if self.table is None:
            return _as_spark_engine(engine).from_frame(self.value) if self.kind == "Spark" else None
        if len(set(names := self.table.column_names)) < len(names):
            find_columns(names, names)  # raises for the duplicate name
        return engine.from_arrow(self.table)

    def filter_rows(self, engine: Engine, condition: str) -> Self:
        """Return the rows of an in-memory table that match `condition`.

        Spark returns only their indices, so the index, order and types are preserved.
        """
        assert self.table is not None
        numbered = self.table.append_column(_ROW_INDEX, [np.arange(self.table.num_rows)])
        rows = replace(self, table=numbered).to_rows(engine)
        assert rows is not None
        matching = (
            _as_spark_engine(engine).filter_rows(rows, condition).select({_ROW_INDEX: _ROW_INDEX})
        )
        indices = np.sort(collect_table(matching)[_ROW_INDEX].to_numpy())
        table = self.table.take(indices)
        if self.kind == "Arrow":
            return replace(self, value=table, table=table)
        value = self.value.iloc[indices] if self.kind == "pandas" else self.value[indices]
        return replace(self, value=value, table=table)

    def with_results(self, assigned: Rows, engine: Engine, record: dict[str, Any]) -> Any:
        """Return the kept columns and the results of `assigned`, as the input's table type.

        `assigned` must have this table's rows, in their order.
        """
        if self.kind == "Spark":
            return _as_spark_engine(engine).to_frame(assigned)
        if self.kind == "path":
            return _convert_to_pandas(collect_table(assigned), _list_result_columns(record))
        input_columns = _get_input_columns(assigned.schema, record)
        results = collect_table(
            assigned.select({n: n for n in assigned.schema.names if n not in input_columns})
        )
        return self.append_results(results, input_columns, record["renamed_columns"])

    def append_results(
        self, results: pa.Table, input_columns: Mapping[str, str], renamed: Mapping[str, str]
    ) -> Any:
        """Return an in-memory table's `input_columns`, by output name, and then `results`.

        `renamed` maps an input name to its output name where they differ.
        """
        if self.kind == "Arrow":
            columns = [*(self.value[name] for name in input_columns.values()), *results.columns]
            return pa.table(columns, [*input_columns, *results.column_names])
        if self.kind == "Polars":
            import polars

            kept = [self.value[old].alias(new) for new, old in input_columns.items()]
            return polars.DataFrame([*kept, *polars.DataFrame(results)])
        indices = {str(name): index for index, name in enumerate(self.value.columns)}
        kept = self.value.iloc[:, [indices[n] for n in input_columns.values() if n in indices]]
        converted = _convert_to_pandas(results, results.column_names)
        return (kept.rename(columns=renamed) if renamed else kept).assign(
            **{name: column.array for name, column in converted.items()}
        )

    def convert_published(self, published: Rows, engine: Engine, record: dict[str, Any]) -> Any:
        """Convert the rows of an already published `run_id`, which may be from another table."""
        if self.table is None:
            return self.with_results(published, engine, record)
        table = collect_table(published)
        if _has_same_rows(self.table, table, _get_input_columns(table.schema, record)):
            from ensemble_lib.engines.local.local_engine import LocalEngine

            return self.with_results(LocalEngine().from_arrow(table), engine, record)
        if self.kind == "Arrow":
            return table
        if self.kind == "Polars":
            import polars

            return polars.DataFrame(table)
        frame = _convert_to_pandas(table, _list_result_columns(record))
        keys = [record["renamed_columns"].get(name, name) for name in self.key_columns.values()]
        return frame.set_index(keys) if keys and set(keys) <= set(frame) else frame


def collect_table(rows: Rows) -> pa.Table:
    """Load all `rows` into this process, without field metadata."""
    schema = pa.schema(field.remove_metadata() for field in rows.schema)
    batches = [
        pa.record_batch(batch.columns, schema) for batch in rows.to_engine_rows().iter_batches()
    ]
    return pa.Table.from_batches(batches, schema)


def _as_spark_engine(engine: Engine) -> Any:
    from ensemble_lib.io.reading.input_reader import as_spark_engine  # imports the text parsers

    return as_spark_engine(engine)


def _list_result_columns(record: dict[str, Any]) -> list[str]:
    """Return the names of the columns that the job of `record` appended."""
    levels = [level["column"] for level in record.get("levels", ())]
    return [*RESULT_SCHEMA.names, *levels, *record.get("added_columns", ())]


def _get_input_columns(schema: pa.Schema, record: dict[str, Any]) -> dict[str, str]:
    """Return the input name of each output column that is not a result."""
    input_names = {new: old for old, new in record["renamed_columns"].items()}
    results = _list_result_columns(record)
    return {name: input_names.get(name, name) for name in schema.names if name not in results}


def _convert_to_pandas(table: pa.Table, result_names: Sequence[str]) -> Any:
    """Convert to pandas; cluster columns with missing values become nullable integers."""
    for index, column in enumerate(table.columns):
        if column.type == pa.time64("ns"):  # `datetime.time` cannot hold nanoseconds
            floored = floor_nanoseconds(column.combine_chunks())
            table = table.set_column(index, table.field(index), floored)
    frame = table.to_pandas()
    nullable = [n for n in result_names if n in ("runner_up", "previous_cluster")]
    if table["cluster"].null_count:
        nullable += [n for n in result_names if n == "cluster" or n.startswith("level_")]
    return frame.astype(dict.fromkeys(nullable, "Int32")) if nullable else frame


def _has_same_rows(table: pa.Table, published: pa.Table, input_columns: Mapping[str, str]) -> bool:
    """Return whether the `input_columns` of `published` equal those of `table`, row by row."""
    try:
        return bool(input_columns) and all(
            published[new].equals(table[old].cast(published[new].type))
            for new, old in input_columns.items()
        )
    except (KeyError, pa.ArrowException):  # a missing column, or an incompatible type
        return False
