"""The `row_weight` column: finding it, reading it, and keeping it out of the features."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from ensemble_lib.commands.reserved_columns import (
    find_reserved_field,
    remove_column_name,
    require_not_feature,
)
from ensemble_lib.core.arrays import Floats
from ensemble_lib.core.arrow_values import factorise_column, get_content_kind
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.shuffle import Shuffle, run_shuffle
from ensemble_lib.core.tables import Summary, Table
from ensemble_lib.preprocessing.features.number_parsing import (
    INFINITE,
    NUMBER_LIKE,
    cast_to_text,
    match_cells,
    parse_numbers,
)
from ensemble_lib.preprocessing.sampling.weights import read_weights

LEFT_OUT_REASON = "the row weights"


@dataclass(frozen=True)
class WeightColumn:
    name: str
    """As in the table's schema."""

    @classmethod
    def resolve(cls, name: str | None, schema: pa.Schema) -> Self | None:
        """Find the column `name`, or return None without one; raise if it cannot hold numbers."""
        if not name:
            return None
        field = find_reserved_field(name, "--row-weight", schema)
        if get_content_kind(field.type) not in ("number", "text", "empty"):
            raise InputError(
                f"Column {field.name!r} is of type {field.type}; --row-weight needs numbers."
            )
        return cls(field.name)

    def read(self, rows: pa.RecordBatch | pa.Table) -> Floats:
        """Return the weight of each row; raise InputError for an invalid one."""
        return read_weights(self._parse_text(rows[self.name]), self.name)

    def convert_table(self, table: Table) -> Table:
        """Return `table`, whose batches hold this column as numbers even if it stores text."""
        is_text = get_content_kind(table.schema.field(self.name).type) == "text"
        return _ParsedWeightTable(table, self) if is_text else table

    def remove_from_settings(self, columns: ColumnSettings) -> ColumnSettings:
        """Return `columns` for the table without this column; raise if it is named as a feature."""
        require_not_feature(self.name, "--row-weight", "row weights", columns)
        return replace(
            columns,
            exclude=remove_column_name(columns.exclude, self.name),
            describe=remove_column_name(columns.describe, self.name),
        )

    def _parse_text(self, column: pa.Array) -> pa.Array:
        """Parse a text column as numbers, or raise InputError; return other columns unchanged."""
        if get_content_kind(column.type) != "text":
            return column
        cells, indices = factorise_column(column)
        text = cast_to_text(cells)
        values, is_invalid = parse_numbers(text)
        if len(invalid := text.take(indices[is_invalid[indices]])):
            # One word in a CSV column also leaves its numbers with a decimal comma as text.
            value = invalid[int(match_cells(invalid, NUMBER_LIKE).argmin())].as_py()
            raise InputError(
                f"Column {self.name!r} holds {value[:60]!r}; --row-weight needs numbers, such as "
                "1250 or 0.85."
            )
        return pa.array(np.where(match_cells(text, INFINITE), np.inf, values)[indices])


@dataclass(frozen=True)
class _ParsedWeightTable:
    """A table whose text column of weights is parsed in each batch."""

    table: Table
    weights: WeightColumn

    @property
    def schema(self) -> pa.Schema:
        schema, name = self.table.schema, self.weights.name
        return schema.set(schema.get_field_index(name), pa.field(name, pa.float64()))

    def summarise(
        self,
        columns: Sequence[str],
        summarise: Callable[[Iterator[pa.RecordBatch]], Summary],
        merge: Callable[[Summary, Summary], Summary],
    ) -> Summary | None:
        parse_batch = partial(_parse_weights, self.weights)  # the tasks must not capture the table
        return self.table.summarise(columns, lambda part: summarise(map(parse_batch, part)), merge)

    def run_shuffle(self, shuffle: Shuffle) -> dict[Any, Any]:
        parse_batch = partial(_parse_weights, self.weights)
        return run_shuffle(self.table, shuffle.with_batch_function(parse_batch))


def _parse_weights(weights: WeightColumn, batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return `batch` with its column of `weights`, if it has it, as numbers."""
    names = batch.schema.names
    arrays = [weights.read(batch) if name == weights.name else batch[name] for name in names]
    return pa.record_batch(arrays, names)
