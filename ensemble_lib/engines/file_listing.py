"""Lists the data files that an input path refers to. Both engines read exactly this listing."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, singledispatch
from typing import Self

from ensemble_lib.core.errors import InputError
from ensemble_lib.engines.partitions import Partitions
from ensemble_lib.engines.store import FileStatus, Location, is_hidden
from ensemble_lib.engines.stream_log import LOG_DIRECTORY, read_committed_uris
from ensemble_lib.engines.table_formats import (
    detect_table_format,
    reject_hive_acid_file,
    reject_table_root,
)

_NON_DATA_NAME = re.compile(
    r"(readme|licen[cs]e)(\.(txt|rst|html|pdf))?|.*\.md|desktop\.ini|thumbs\.db"
    r"|.*_\$folder\$",  # a directory marker in an object store
    re.I,
)
_TRANSFER_NAME = re.compile(r".*\.(_COPYING_|tmp|inprogress|partial|filepart|crdownload)", re.I)


@singledispatch
def list_file_statuses(
    location: Location, roots: Sequence[Location], include: Callable[[Location], bool]
) -> list[FileStatus]:
    """Return the status of each included file in `roots`. Remote stores register a bulk version."""
    return [file.get_status() for file in location.walk(roots) if include(file)]


@dataclass(frozen=True)
class FileListing:
    """The files that a file name, directory name or glob matches, cached at the first access."""

    location: Location
    matches: Sequence[Location]
    skipped_transfers: set[str] = field(default_factory=set, compare=False)
    """The names of the unfinished transfers that the listing has skipped."""

    @classmethod
    def from_location(cls, location: Location) -> Self:
        """Take `location` literally if it exists, else as a glob; raise if nothing matches."""
        if location.exists():
            return cls(location, [location])
        if not (matches := location.glob()):
            raise InputError(f"There is no file or directory {location}; check the path.")
        return cls(location, [match for match in matches if not _is_hidden_match(match, location)])

    @cached_property
    def is_directory(self) -> bool:
        """Whether `location` is an existing directory; false for a glob."""
        return self.matches == [self.location] and self.location.get_status().is_directory

    @property
    def is_file(self) -> bool:
        """Whether `location` is an existing file; false for a glob."""
        return self.matches == [self.location] and not self.is_directory

    @cached_property
    def statuses(self) -> dict[Location, FileStatus]:
        """The status of each non-empty, committed data file, sorted by URI."""
        if self.is_file:
            return self._listing
        sinks = {
            directory.uri: read_committed_uris(directory)
            for directory in self._ancestors
            if _is_sink(directory)
        }
        if not sinks:
            return self._listing
        committed = {sink: _get_path_suffixes(uris) for sink, uris in sinks.items()}
        # Listed after the logs were read, so that no committed batch is listed in part.
        return {
            file: status
            for file, status in self._list_files().items()
            if all(_is_committed(path.uri, committed) for path in (file, file.resolve_symlinks()))
        }

    @cached_property
    def directory_names(self) -> dict[Location, list[str]]:
        """For each data file, the names of the directories between its match and it."""
        roots, directory_names = {match.uri.rstrip("/") for match in self.matches}, {}
        for file in self.statuses:
            path = file.uri.split("/")
            depth = next(n for n in range(len(path), 0, -1) if "/".join(path[:n]) in roots)
            directory_names[file] = path[depth:-1]
        return directory_names

    def iter_data_files(self) -> Iterator[Location]:
        """Iterate over the data files; raise InputError if there are none."""
        if not self.statuses:
            reason = "is empty" if self.is_file else "holds no data files"
            raise InputError(f"{self.location} {reason}; check the job that writes it.")
        return iter(self.statuses)

    @cached_property
    def is_nested(self) -> bool:
        """Whether there are subdirectories that are not partitions."""
        return any(names and "=" not in names[0] for names in self.directory_names.values())

    @cached_property
    def partitions(self) -> Partitions:
        """The partition keys; none if there are subdirectories that are not partitions."""
        partitions = Partitions.from_directories(
            {file.uri: names for file, names in self.directory_names.items()}
        )
        return Partitions.from_directories({}) if self.is_nested else partitions

    def find_table_format(self) -> str | None:
        """Return 'delta', 'iceberg' or 'hudi' for a table's root, and None for plain files.

        Raises InputError if the files are a part of such a table, or of a Hive ACID table.
        """
        if self.is_directory and (table_format := detect_table_format(self.location)):
            return table_format
        for directory in self._ancestors:
            reject_table_root(directory)
        for file in self._aliases:
            reject_hive_acid_file(file)
        return None

    def find_changed_files(self) -> list[Location]:
        """Return the data files that were deleted or modified since the listing."""
        current: dict[Location, FileStatus] = {}
        with suppress(FileNotFoundError):
            roots = self.matches if self.matches == [self.location] else self.location.glob()
            statuses = list_file_statuses(self.location, roots, self.statuses.__contains__)
            current = {status.location: status for status in statuses}
        return [file for file, status in self.statuses.items() if current.get(file) != status]

    @cached_property
    def _listing(self) -> dict[Location, FileStatus]:
        """The first result of `_list_files`, which may include a sink's uncommitted files."""
        return self._list_files()

    def _list_files(self) -> dict[Location, FileStatus]:
        """List the non-empty data files again, sorted by URI.

        Hidden and non-data files are skipped, unless `location` is that file.
        """

        def is_data_file(file: Location) -> bool:
            if self.is_file:
                return True
            if is_hidden(file.name) or _NON_DATA_NAME.fullmatch(file.name):
                return False
            if is_transfer := _TRANSFER_NAME.fullmatch(file.name):
                self.skipped_transfers.add(file.name)
            return not is_transfer

        statuses = list_file_statuses(self.location, self.matches, is_data_file)
        statuses.sort(key=lambda status: status.location.uri)
        return {status.location: status for status in statuses if status.size}

    @cached_property
    def _aliases(self) -> list[Location]:
        """The listed files, and their targets behind symbolic links."""
        return list(
            dict.fromkeys(p for file in self._listing for p in (file, file.resolve_symlinks()))
        )

    @cached_property
    def _ancestors(self) -> list[Location]:
        """The directories in which a transaction log could govern a listed file."""
        directories: dict[str, Location] = {}
        matches = set(self.matches)
        for index, file in enumerate(self._aliases):
            directory = file.parent
            while directory.uri not in directories:
                # A remote probe is several requests, so the first file's partitions represent all.
                is_partition = "=" in directory.name and directory not in matches
                if not index or file.scheme == "file" or not is_partition:
                    directories[directory.uri] = directory
                directory = directory.parent
        return [directories[uri] for uri in sorted(directories)]


def _is_hidden_match(match: Location, pattern: Location) -> bool:
    """Whether the match is hidden, or a wildcard matched a hidden directory above it."""
    directory_names = match.uri.split("/")[:-1]
    return is_hidden(match.name) or any(
        is_hidden(name) and name not in pattern.uri for name in directory_names
    )


def _is_sink(directory: Location) -> bool:
    """Return whether `directory` has the commit log of a Structured Streaming file sink."""
    with suppress(OSError):  # ancestors of the input may be unreadable
        return (directory / LOG_DIRECTORY).exists()
    return False


def _get_path_suffixes(uris: set[str]) -> set[str]:
    """Return every path suffix of `uris`, as the sink may have been moved or mounted elsewhere."""
    paths = (uri.split("/") for uri in uris)
    return {"/".join(path[index:]) for path in paths for index in range(len(path))}


def _is_committed(uri: str, committed: dict[str, set[str]]) -> bool:
    """False if the file is in a sink, or in its partitions, and the sink's log omits it."""
    directory, _, relative_path = uri.rpartition("/")
    while directory not in committed:
        directory, _, name = directory.rpartition("/")
        if "=" not in name:
            return True
        relative_path = f"{name}/{relative_path}"
    return relative_path in committed[directory]
