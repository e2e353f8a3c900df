"""The interface that each database's reader implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import pyarrow as pa

from ensemble_lib.core.errors import EnsembleError, InputError

FETCH_ROWS = 16_384
"""The row count of one batch from a database file."""


class Connection(ABC):
    """A read-only connection. It is opened by the constructor."""

    product_name: ClassVar[str]
    driver_errors: tuple[type[BaseException], ...]
    """The exceptions that `translate_error` takes."""

    def __init__(self, display_name: str) -> None:
        self.display_name = display_name
        """The path or URL for messages, without a password."""

    @abstractmethod
    def list_tables(self) -> list[tuple[str, ...]]:
        """Return the sorted names of the user's tables and views, with any non-default schema."""

    @abstractmethod
    def run_query(self, query: str) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        """Run one SELECT statement, and return the schema and a stream of its result."""

    @abstractmethod
    def close(self) -> None: ...

    def get_final_schema(self, schema: pa.Schema) -> pa.Schema:
        """Return the types to cast the streamed `schema` to, once all batches have been read."""
        return schema

    def translate_error(self, error: BaseException) -> EnsembleError:
        """Return the user-facing error for a driver's `error` in `run_query` or its stream."""
        return InputError(
            f"{self.product_name} rejected the read-only SELECT ({summarise_error(error)})."
        )

    def build_open_error(self, error: BaseException) -> InputError:
        return InputError(f"Cannot open {self.display_name} ({summarise_error(error)}).")


def summarise_error(error: BaseException | str) -> str:
    """Return the first line of a driver's message; later lines repeat the query."""
    return " ".join(str(error).strip().partition("\n")[0].split()).rstrip(".!")


def quote_name(name: str) -> str:
    """Quote `name` as a standard SQL identifier."""
    return '"' + name.replace('"', '""') + '"'
