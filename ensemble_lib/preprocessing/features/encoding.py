"""The encoder, which converts a table's feature columns to a float64 matrix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Bools, Floats
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.numerics.distances import split_row_blocks
from ensemble_lib.core.serialization import stored
from ensemble_lib.core.tables import rebatch_rows
from ensemble_lib.preprocessing.features.candidate_columns import (
    extract_field,
    find_column,
    resolve_field_path,
)
from ensemble_lib.preprocessing.features.coders import Block, Coder
from ensemble_lib.preprocessing.features.ordinals import OrdinalCoder
from ensemble_lib.preprocessing.features.records import FeatureReader, InputRecord
from ensemble_lib.preprocessing.features.tags import TagCoder
from ensemble_lib.preprocessing.features.texts import TextCoder


class EncodedRows(NamedTuple):
    values: Floats
    """rows × encoded columns, column-major, with NaN for missing values."""
    unseen: Bools
    """True if the row has a level that the fit did not see, which counts as missing."""


@stored("encoder")
@dataclass(frozen=True)
class Encoder:
    """Encodes rows as numbers, each row independently of the others."""

    coders: list[Coder]
    missing: tuple[str, ...] = ()
    """The `missing` setting at the fit. Each coder holds it too, or its detected sentinels."""
    matrix_width: int = 0
    """The number of columns, used or not, if the fit was given a matrix."""

    @property
    def columns(self) -> list[str]:
        """The names, at the fit, of the top-level columns that contain the features."""
        return list(dict.fromkeys(coder.column for coder in self.coders))

    @property
    def features(self) -> list[str]:
        """The feature names: a column's name, or a struct field's path such as address.lat."""
        return [coder.name for coder in self.coders]

    @property
    def names(self) -> list[str]:
        """The name of each column of the encoded matrix."""
        return [name for coder in self.coders for name in coder.names]

    @property
    def declarations(self) -> dict[str, Any]:
        """The column settings under which a new fit reads the features as this encoder does."""
        return {
            "ordinal": {
                coder.name: coder.levels
                for coder in self.coders
                if isinstance(coder, OrdinalCoder) and not coder.is_learned
            },
            "tags": [coder.name for coder in self.coders if isinstance(coder, TagCoder)],
            "text": [coder.name for coder in self.coders if isinstance(coder, TextCoder)],
        }

    @property
    def text_model_setting(self) -> dict[str, str]:
        """The `text_model` of the fit, by its name; empty without a text feature."""
        names = [coder.model_name for coder in self.coders if isinstance(coder, TextCoder)]
        return {"text_model": names[0]} if names else {}

    @cached_property
    def blocks(self) -> list[Block]:
        """Each feature's range of columns in the encoded matrix, with its kind and weight."""
        stops = np.cumsum([len(coder.names) for coder in self.coders]).tolist()
        return [
            Block(coder.name, coder.kind, start, stop, coder.weight)
            for coder, start, stop in zip(self.coders, [0, *stops], stops, strict=False)
        ]

    def resolve_columns(self, schema: pa.Schema) -> list[str]:
        """Return the names of `columns` in `schema`; raise if one is absent or of a wrong type."""
        schema_names, columns = schema.names, self.columns
        resolved = (
            schema_names
            if schema_names == columns
            else [find_column(name, schema_names) for name in columns]
        )
        resolved_names = dict(zip(columns, resolved, strict=True))
        for coder in self.coders:
            name = resolved_names[coder.column]
            data_type = resolve_field_path(schema.field(name).type, name, coder.path)[1]
            if not coder.accepts_type(data_type):
                raise InputError(
                    f"Column {'.'.join((name, *coder.path))!r} is of type {data_type}, but the "
                    f"model needs a {coder.accepted_types[0]}; convert it."
                )
        return resolved

    def encode_blocks(self, batch: pa.RecordBatch) -> Iterator[EncodedRows]:
        """Yield `batch` encoded in row blocks, as categories and sparse vectors expand."""
        for rows in split_row_blocks(batch.num_rows, self.blocks[-1].stop) or [slice(0)]:
            yield self.encode(batch[rows])

    def encode_table(self, rows: pa.Table) -> EncodedRows:
        """Encode all `rows`, one batch at a time, and concatenate the results."""
        parts = map(self.encode, rebatch_rows(rows.to_batches()))
        return EncodedRows(*map(np.concatenate, zip(*parts, strict=True)))

    def encode(self, batch: pa.RecordBatch | pa.Table) -> EncodedRows:
        """Encode the feature columns, which are matched by name. Takes 8 bytes per matrix cell."""
        values = np.empty((batch.num_rows, self.blocks[-1].stop), order="F")
        unseen = np.zeros(batch.num_rows, bool)
        resolved_names = dict(zip(self.columns, self.resolve_columns(batch.schema), strict=True))
        for coder, block in zip(self.coders, self.blocks, strict=True):
            column = extract_field(
                batch.column(resolved_names[coder.column]), coder.column, coder.path
            )
            out = values[:, block.start : block.stop]
            if column.null_count == len(column):
                out[:] = np.nan
            elif (is_unseen := coder.encode_into(column, out)) is not None:
                unseen |= is_unseen
        return EncodedRows(values, unseen)

    def encode_records(self, records: Sequence[InputRecord]) -> EncodedRows:
        """Encode dicts as `encode` does their table; a missing key is a missing value.

        Each value is read by its own type. Raises InputError if a feature cannot take it.
        """
        values = np.empty((len(records), self.blocks[-1].stop), order="F")
        unseen = np.zeros(len(records), bool)
        for index, record in enumerate(records):
            row: list[float] = []
            for reader in self._feature_readers:
                encoded, is_unseen = reader.encode_record(record)
                row += encoded
                if is_unseen:
                    unseen[index] = True
            values[index] = row
        return EncodedRows(values, unseen)

    @cached_property
    def _feature_readers(self) -> list[FeatureReader]:
        return list(map(FeatureReader, self.coders))
