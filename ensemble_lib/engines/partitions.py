"""Partition keys from `key=value` directories. Spark's type inference would turn 007 into 7."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self
from urllib.parse import unquote

import pyarrow as pa

from ensemble_lib.core.errors import InputError
from ensemble_lib.preprocessing.features.candidate_columns import PARTITION_KEY

NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
_DATE = r"\d{4}-\d\d-\d\d"
_LOSSLESS_PATTERNS = {
    pa.int32(): r"0|-?[1-9]\d{0,8}",
    pa.int64(): r"0|-?[1-9]\d{0,17}",
    pa.float64(): r"(?=.{1,16}$)-?(0|[1-9]\d*)(\.(0|\d*[1-9]))?",
    pa.date32(): _DATE,
    pa.timestamp("us"): rf"{_DATE} \d\d:\d\d:\d\d(\.\d{{1,6}})?",
}


@dataclass(frozen=True)
class Partitions:
    fields: list[pa.Field]
    """The keys, marked with `PARTITION_KEY`. A key is a string unless another type is lossless."""
    values: dict[str, dict[str, str | None]]
    """The directory's value, by file URI and key."""
    depths: dict[str, tuple[int, ...]]
    """By file, the index of each key's directory from the end of the path; the file has 1."""

    @classmethod
    def from_directories(cls, directory_names: Mapping[str, Sequence[str]]) -> Self:
        """Parse the directory names above each file; raise InputError if files differ in keys."""
        pairs = {
            file: [list(map(unquote, name.split("=", 1))) for name in names if "=" in name]
            for file, names in directory_names.items()
        }
        keys = [key for key, _ in max(pairs.values(), key=len, default=[])]
        values: dict[str, dict[str, str | None]] = {}
        for file, file_pairs in pairs.items() if keys else ():
            if [key.lower() for key, _ in file_pairs] != [key.lower() for key in keys]:
                raise InputError(
                    f"{file.removeprefix('file:')} is not in directories "
                    f"{'/'.join(f'{key}=…' for key in keys)} as other files are; move it into "
                    "such a directory, or choose the files with a glob."
                )
            texts = (None if text == NULL_VALUE else text for _, text in file_pairs)
            values[file] = dict(zip(keys, texts, strict=True))
        key_types = {key: _infer_key_type({row[key] for row in values.values()}) for key in keys}
        fields = [pa.field(k, t, metadata={PARTITION_KEY: ""}) for k, t in key_types.items()]
        depths = {
            file: tuple(len(names) + 1 - index for index, name in enumerate(names) if "=" in name)
            for file, names in directory_names.items()
        }
        return cls(fields, values, depths)

    def find_key(self, column_name: str) -> str | None:
        """Return the key that equals `column_name`, ignoring case; None if there is none."""
        return next((f.name for f in self.fields if f.name.lower() == column_name.lower()), None)

    def extend_schema(self, stored: pa.Schema) -> pa.Schema:
        """Return `stored` with all keys, marked. A stored key keeps its index and type."""
        fields = [
            field.with_metadata((field.metadata or {}) | {PARTITION_KEY.encode(): b""})
            if self.find_key(field.name)
            else field
            for field in stored
        ]
        return pa.schema([*fields, *self.list_unstored_keys(stored.names)])

    def fill_nulls(self, column_name: str, file: str, stored: pa.Array) -> pa.Array:
        """Return `stored`, with the directory's value for its nulls if the column is a key."""
        if stored.null_count and (key := self.find_key(column_name)):
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # as Spark's try_cast
                value = pa.scalar(self.values[file][key], pa.string()).cast(stored.type)
                return stored.fill_null(value)
        return stored

    def list_unstored_keys(self, names: Sequence[str]) -> list[pa.Field]:
        """Return the keys that are not among the stored columns `names`."""
        stored_names = {name.lower() for name in names}
        return [field for field in self.fields if field.name.lower() not in stored_names]

    def build_key_column(self, field: pa.Field, file: str, n_rows: int) -> pa.Array:
        """Return `file`'s value of the key `field`, repeated `n_rows` times."""
        return pa.repeat(
            pa.scalar(self.values[file][field.name], pa.string()).cast(field.type), n_rows
        )


def _infer_key_type(values: set[str | None]) -> pa.DataType:
    """Return the first type that represents all `values` losslessly, or else string."""
    texts = [value for value in values if value is not None]
    for data_type, pattern in _LOSSLESS_PATTERNS.items():
        if all(re.fullmatch(pattern, text, re.ASCII) for text in texts):
            with suppress(pa.ArrowInvalid):  # an invalid date
                return pa.array(texts, pa.string()).cast(data_type).type
    return pa.string()
