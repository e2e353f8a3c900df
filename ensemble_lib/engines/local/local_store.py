"""The local file system. Spark jobs use it too, as Hadoop fails on colons in file names."""

import glob
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self

import pyarrow as pa

from ensemble_lib.engines.store import FileStatus, Location, is_hidden

CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


class LocalLocation(Location):
    @classmethod
    def from_path(cls, path: str) -> Self:
        """Create the location of a path or a `file:` URI."""
        path = re.sub(r"^file:(//localhost)?/+", "" if os.name == "nt" else "/", path)
        absolute = Path(os.path.abspath(path)).as_posix()
        return cls("file:" + (absolute if absolute.startswith("/") else f"/{absolute}"))

    def __str__(self) -> str:
        path = self.uri.removeprefix("file:")
        return re.sub(r"^/(?=[A-Za-z]:)", "", path) if os.name == "nt" else path

    @property
    def path(self) -> Path:
        return Path(str(self))

    def resolve_symlinks(self) -> Self:
        return self.from_path(os.path.realpath(self.path))

    def exists(self) -> bool:
        return self.path.exists()

    def get_status(self) -> FileStatus:
        stat = self.path.stat()
        return FileStatus(self, self.path.is_dir(), stat.st_size, stat.st_mtime)

    def list_names(self) -> Sequence[str]:
        try:
            return sorted(os.listdir(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def get_total_size(self) -> int:
        return sum(file.stat().st_size for file in self.path.rglob("*") if file.is_file())

    def glob(self) -> Sequence[Self]:
        patterns = _expand_braces(str(self).replace("[^", "[!"))
        return [
            self.from_path(path)
            for path in sorted({p for pattern in patterns for p in glob.glob(pattern)})
        ]

    def walk(self, roots: Sequence[Self]) -> Sequence[Self]:
        return [file for root in roots for file in root._iter_files()]

    def open(self, decompress: bool = False) -> pa.NativeFile:
        """Open for reading; `decompress` applies the codec of the name's suffix."""
        codec = CODECS.get(self.path.suffix.lower()) if decompress else None
        return pa.input_stream(self.path.open("rb"), codec)

    def read_bytes(self, limit: int | None = None, *, decompress: bool = False) -> bytes:
        with self.open(decompress) as stream:
            return stream.read(limit)

    def create(self) -> BinaryIO:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return self.path.open("wb")

    def make_directory_like(self, other: Self) -> None:
        """Create this directory with the mode and, if permitted, the group of `other`."""
        self.path.mkdir(parents=True, exist_ok=True)
        # A mounted object store has one group and mode throughout, and may refuse to set them.
        actual, expected = self.path.stat(), other.path.stat()
        if actual.st_gid != expected.st_gid:
            with suppress(PermissionError):
                os.chown(self.path, -1, expected.st_gid)
        if actual.st_mode != expected.st_mode:
            shutil.copymode(other.path, self.path)

    def rename(self, target: Self) -> None:
        self.path.rename(target.path)

    def delete(self, *, recursive: bool = True) -> None:
        """Delete this file, symbolic link or directory; do nothing if it does not exist."""
        with suppress(FileNotFoundError):
            if self.path.is_symlink() or not self.path.is_dir():
                self.path.unlink()
            elif recursive:
                shutil.rmtree(self.path)
            else:
                self.path.rmdir()

    def _iter_files(self) -> Iterator[Self]:
        """Yield this file, or the files at any depth in this directory, skipping hidden names."""
        if not self.path.is_dir():
            yield self
        for name in self.list_names():
            if not is_hidden(name):
                yield from (self / name)._iter_files()


def _expand_braces(pattern: str) -> list[str]:
    """Expand Hadoop's `{a,b}` alternatives into plain glob patterns."""
    if not (choice := re.search(r"\{([^{}]*)\}", pattern)):
        return [pattern]
    before, after = pattern[: choice.start()], pattern[choice.end() :]
    return [
        expanded
        for option in choice[1].split(",")
        for expanded in _expand_braces(before + option + after)
    ]
