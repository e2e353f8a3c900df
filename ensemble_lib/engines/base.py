"""The interface between a job and its execution engine, and helpers that both engines share."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol, TypeVar

import pyarrow as pa

from ensemble_lib.core.errors import EnsembleError, InputError
from ensemble_lib.core.nested import iter_leaf_types, map_leaf_types
from ensemble_lib.core.tasks import TaskRunner
from ensemble_lib.engines.file_listing import FileListing
from ensemble_lib.engines.rows import EngineRows, Rows
from ensemble_lib.engines.store import Location

Value = TypeVar("Value")

_INTEGER_PRECISIONS = {8: 3, 16: 5, 32: 10, 64: 20}
"""Decimal precision by integer bit width, as in Spark."""
BLOCK_BYTES = 5 << 20
"""Size of a text block. Smaller blocks need more calls; larger ones defeat memory reuse."""
BLOCK_SCHEMA = pa.schema({"file": pa.string(), "first": pa.bool_(), "text": pa.binary()})
"""A block holds whole rows of a text file in UTF-8; `first` is true for a file's first block."""


class BlockSplitter(Protocol):
    """Splits text files into blocks of whole rows."""

    @property
    def line_end(self) -> bytes: ...

    @property
    def splittable(self) -> bool:
        """Whether the files can be read from the start of any line."""

    def __call__(self, file: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Yield the blocks in consecutive `chunks` of `file`, which start at a row boundary."""


class Accumulator(Protocol[Value]):
    """A value that tasks add to, and that the driver reads after they have finished."""

    def add(self, term: Value) -> None: ...

    @property
    def value(self) -> Value: ...


class JoinOptions(NamedTuple):
    expected_rows: int
    """The approximate row count of the larger side; 0 if it is unknown."""
    keep_order: bool
    is_lookup_unique: bool
    """True if the lookup's keys were tested before, so that an engine may skip that."""


class RepeatedKeyError(Exception):
    """Two rows on one side of a join have the same key."""

    def __init__(self, key: object, is_in_lookup: bool) -> None:
        super().__init__(key, is_in_lookup)
        self.key, self.is_in_lookup = key, is_in_lookup


class Engine(ABC):
    """Provides tables, tasks and file access. The default methods are hooks for Spark."""

    name: str
    is_distributed = False
    """Whether tasks run in other processes, while this one waits as their driver."""
    runner: TaskRunner

    @abstractmethod
    def resolve_location(self, path: str) -> Location:
        """Return the qualified location of a path or URI."""

    @abstractmethod
    def from_arrow(self, table: pa.Table) -> Rows:
        """Return the in-memory `table` as this engine's rows."""

    @abstractmethod
    def create_task_indices(self, count: int) -> Rows:
        """Return a one-column table of `range(count)`, with each row in a separate task."""

    @abstractmethod
    def read_columnar(
        self, files: FileListing, file_format: str, options: Mapping[str, str]
    ) -> EngineRows:
        """Read Parquet or ORC files, matching columns by name, and append their partition keys."""

    @abstractmethod
    def read_blocks(
        self, files: Sequence[Location], split: BlockSplitter, ordered: bool
    ) -> EngineRows:
        """Read text files as a table of `BLOCK_SCHEMA`.

        `ordered` requests the row order of `EngineRows.sort_by_input_order`.
        """

    @abstractmethod
    def create_accumulator(
        self, zero: Value, merge: Callable[[Value, Value], Value]
    ) -> Accumulator[Value] | None:
        """Return an accumulator that counts each task of a write once; None under Spark Connect."""

    @abstractmethod
    def join_by_key(
        self, rows: Rows, key: str, lookup: Rows | None, name: str, options: JoinOptions
    ) -> EngineRows:
        """Append the column `name`: the value of each row's `key` in `lookup`, or else null.

        `lookup` has two columns: keys of the type of `key`, integers or text, and int32 values,
        of which a null becomes -1. A null key matches nothing. Raises RepeatedKeyError.
        """

    def prepare_workers(self, directory: Location | None = None) -> list[str]:
        """Ensure that the workers can run this package and reach `directory`; return warnings."""
        return []

    def configure_assignment_pass(
        self, rows: Rows, columns: Sequence[str]
    ) -> AbstractContextManager[Any]:
        """Return a context manager around the pass that reads `columns` to assign `rows`."""
        return nullcontext()

    def rebalance_rows(self, rows: Rows, n_rows: int) -> Rows:
        """Return `rows`, repartitioned if most workers would otherwise be idle."""
        return rows

    def cancel_tasks(self) -> None:  # noqa: B027
        """Cancel the tasks that are still running after an interrupt."""

    def translate_error(self, error: BaseException) -> EnsembleError | None:
        """Return the user-facing error for an engine-specific exception, or else None."""
        return None

    def collect_secrets(self) -> set[str]:
        """Return the secret values in the engine's configuration, for redaction."""
        return set()

    def get_versions(self) -> dict[str, str]:
        """Return the versions of the engine's components, by name."""
        return {}

    def hides_exit_code(self) -> bool:
        """Return whether the driver runs inside a cluster, which does not report its exit code."""
        return False


def to_block_batches(
    file: str, blocks: Iterator[bytes], starts_file: bool = True
) -> Iterator[pa.RecordBatch]:
    """Yield a batch of `BLOCK_SCHEMA` per block; `starts_file` if `blocks` start at offset 0."""
    for index, block in enumerate(blocks):
        yield pa.record_batch([[file], [starts_file and index == 0], [block]], BLOCK_SCHEMA)


def unify_schemas(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Return the union of the columns, matched ignoring case, in types that hold all values.

    Raises InputError if a schema has duplicate names, or a column's types are incompatible.
    """
    canonical_names: dict[str, str] = {}
    for schema in schemas:
        counts = Counter(canonical_names.setdefault(name.lower(), name) for name in schema.names)
        if duplicates := [name for name, count in counts.items() if count > 1]:
            raise InputError(
                f"The input has two columns called {duplicates[0]!r} (ignoring case); rename one."
            )
    renamed = [
        pa.schema(f.with_name(canonical_names[f.name.lower()]) for f in schema)
        for schema in schemas
    ]
    try:
        return pa.unify_schemas(_promote_numbers(renamed), promote_options="permissive")
    except pa.ArrowException as error:
        conflict = str(error).rpartition(": Field ")[2]
        raise InputError(
            f"The input's files give one column different types ({conflict}); "
            "rewrite them with one type."
        ) from None


def _promote_numbers(schemas: list[pa.Schema]) -> list[pa.Schema]:
    """Widen the numeric columns that Arrow would unify with loss.

    It unifies uint64 and int64 to int64, and a decimal and float32 to float32.
    """
    if len(schemas) == 1:
        return schemas
    leaf_types: dict[str, set[pa.DataType]] = defaultdict(set)
    for field in (field for schema in schemas for field in schema):
        if len(leaves := list(iter_leaf_types(field.type))) == 1:
            leaf_types[field.name].update(leaves)
    names = {
        name
        for name, leaves in leaf_types.items()
        if any(map(pa.types.is_decimal, leaves))
        or (pa.uint64() in leaves and any(map(pa.types.is_signed_integer, leaves)))
    }

    def promote(leaf: pa.DataType) -> pa.DataType:
        if pa.types.is_integer(leaf):
            return pa.decimal128(_INTEGER_PRECISIONS[leaf.bit_width])
        return pa.float64() if pa.types.is_floating(leaf) else leaf

    return [
        pa.schema(f.with_type(map_leaf_types(f.type, promote)) if f.name in names else f for f in s)
        for s in schemas
    ]


def build_unsupported_type_error(file: object, cause: pa.ArrowNotImplementedError) -> InputError:
    """Return the error for a `file` with a column type that Arrow cannot read."""
    return InputError(
        f"{file} has a column type that Arrow cannot read ({cause}); rewrite the column with "
        "another type, such as Decimal(38, 0) in place of Polars' Int128."
    )
