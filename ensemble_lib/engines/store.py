"""The file system interface: locations on any store that an engine can access."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

URI = re.compile(r"[a-zA-Z][\w+.-]+:/")
"""Matches a leading scheme, but neither a drive letter nor the 02 of `02:30.csv`."""
SUCCESS_MARKER = "_SUCCESS"
"""The file whose presence means that its directory is complete."""
SPARK_PART_FILE = (
    r"part-\d{5,}-(tid-\d+-)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}[-.\d]*c\d{3,}(\.\w+)?"
)
"""The pattern of a data file's name, without the format's suffix."""
_FILE_SYSTEMS = {"file", "hdfs", "viewfs", "webhdfs", "swebhdfs"}


class FileStatus(NamedTuple):
    """The metadata of a file or directory."""

    location: "Location"
    is_directory: bool
    size: int
    modification_time: float
    """Seconds since 1970, by the store's clock."""


class BinaryWriter(Protocol):
    def write(self, content: bytes, /) -> object: ...


@dataclass(frozen=True)
class Location(ABC):
    """A qualified path, used like `pathlib.Path`. A failure of the store is an OSError."""

    uri: str

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, name: str) -> Self:
        return replace(self, uri=f"{self.uri.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def scheme(self) -> str:
        return self.uri.partition(":")[0]

    @property
    def parent(self) -> Self:
        """The parent directory; a store's root is its own parent."""
        root = re.match(r"[^:]*:(//[^/]*)?/?", self.uri)
        parent_uri = self.uri.rpartition("/")[0]
        return replace(self, uri=max(parent_uri, root[0] if root else "/", key=len))

    @property
    def has_directories(self) -> bool:
        """Whether directories exist apart from their files and have permissions.

        Except under `file:`, which may be a mounted object store, they are also renamed atomically.
        """
        return self.scheme in _FILE_SYSTEMS

    def resolve_symlinks(self) -> Self:
        """Return the location with all symbolic links resolved."""
        return self

    def iter_statuses(self) -> Iterator[FileStatus]:
        """Iterate over the status of each child of this directory."""
        return ((self / name).get_status() for name in self.list_names())

    def write_bytes(self, content: bytes) -> None:
        """Create or overwrite this file, and create its parent directories."""
        with self.create() as file:
            file.write(content)

    def is_empty_prefix(self) -> bool:
        """Return whether this is an object store's directory without files.

        Some stores still list a deleted directory in this state.
        """
        return False

    def copy_rows(self, target: Self) -> None:
        """Copy this directory of part files to `target` in tasks, without `SUCCESS_MARKER`.

        Only Spark's stores implement this; the others raise OSError.
        """
        raise OSError(f"only Spark can copy {self} to {target}")

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def get_status(self) -> FileStatus: ...

    @abstractmethod
    def list_names(self) -> Sequence[str]:
        """Return the names of this directory's children; empty if it does not exist."""

    @abstractmethod
    def get_total_size(self) -> int:
        """Return the size in bytes of all files in this directory, recursively."""

    @abstractmethod
    def glob(self) -> Sequence[Self]:
        """Return the locations that match this path as a glob pattern."""

    @abstractmethod
    def walk(self, roots: Sequence[Self]) -> Sequence[Self]:
        """Return the non-hidden files at any depth in `roots`, which are on this store."""

    @abstractmethod
    def read_bytes(self, limit: int | None = None, *, decompress: bool = False) -> bytes:
        """Return the first `limit` bytes; `decompress` applies the codec of the name's suffix."""

    @abstractmethod
    def create(self) -> AbstractContextManager[BinaryWriter]:
        """Open this file for writing, and create its parent directories."""

    @abstractmethod
    def make_directory_like(self, other: Self) -> None:
        """Create this directory with the permissions and, if allowed, the group of `other`."""

    @abstractmethod
    def rename(self, target: Self) -> None:
        """Move to `target`, which must not exist."""

    @abstractmethod
    def delete(self, *, recursive: bool = True) -> None:
        """Delete this file or directory, if it exists."""


def is_hidden(name: str) -> bool:
    """Return whether Spark skips this name, or it is Excel's lock file for an open workbook."""
    return name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name)
