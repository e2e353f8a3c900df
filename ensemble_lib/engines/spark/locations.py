"""Locations in any kind of session. A Spark Connect client has no JVM to access a store with."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import NoReturn, Self

import pyarrow as pa
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from ensemble_lib.core.errors import InputError
from ensemble_lib.engines.file_listing import list_file_statuses
from ensemble_lib.engines.local.local_store import CODECS, LocalLocation
from ensemble_lib.engines.spark import hadoop_store as store
from ensemble_lib.engines.spark.context import analyse_plan, is_classic
from ensemble_lib.engines.spark.spark_errors import get_first_sentence
from ensemble_lib.engines.store import URI, BinaryWriter, FileStatus, Location
from ensemble_lib.engines.stream_log import read_committed_uris

_MAX_CODEC_BLOCK_BYTES = 2 << 20
"""Bounds a codec's compressed block, which must be read whole before any of it is decoded."""
_SHARED_DIRECTORY = "a directory that this process and the server both have at the same path"


def resolve_location(spark: SparkSession, path: str) -> Location:
    """Qualify `path`. Under Connect a path without a scheme is local; the server must share it."""
    if is_classic(spark):
        return store.resolve_hadoop_location(spark, path)
    if URI.match(path) and not path.startswith("file:"):
        return ServerLocation(store.decode_uri(path.replace("%", "%25")).rstrip("/"), spark)
    return LocalLocation.from_path(path)


def list_input_files(frame: DataFrame) -> list[str]:
    """Return the sorted URIs of the files that `frame` reads."""
    if is_classic(frame.sparkSession):
        return store.list_jvm_input_files(frame)
    return sorted(map(store.decode_uri, frame.inputFiles()))


def check_shared_directory(spark: SparkSession, directory: Location) -> None:
    """Raise if the Connect server, which is to write into `directory`, does not see it."""
    if not is_classic(spark) and not ServerLocation(directory.uri, spark).exists():
        raise InputError(
            f"The Spark Connect server does not see {directory.parent}; "
            f"put OUTPUT in {_SHARED_DIRECTORY}."
        )


@dataclass(frozen=True)
class ServerLocation(Location):
    """A read-only path on a Connect server, accessed through Spark's reader; no hidden files."""

    _spark: SparkSession = field(repr=False, compare=False)
    _status_cache: dict[str, FileStatus] = field(default_factory=dict, repr=False, compare=False)
    """Statuses from the last listing, as each separate lookup would take a Spark job."""

    def exists(self) -> bool:
        with suppress(FileNotFoundError):
            _load_listing(self._spark, [self])
            return True
        return False

    def get_status(self) -> FileStatus:
        """Return a file's status, cached; any other existing path is a directory of size 0."""
        if self.uri not in self._status_cache and self._list_file_uris() == [self.uri]:
            self.walk([self])
        return self._status_cache.get(self.uri, FileStatus(self, True, 0, 0))

    def list_names(self) -> Sequence[str]:
        with suppress(FileNotFoundError):
            relative_paths = (uri[len(self.uri) + 1 :] for uri in self._list_file_uris())
            return sorted({path.partition("/")[0] for path in relative_paths} - {""})
        return []

    def get_total_size(self) -> int:
        return sum(file.get_status().size for file in self.walk([self]))

    def glob(self) -> Sequence[Self]:
        with suppress(FileNotFoundError):
            files = self._list_file_uris(glob=True)
            depth = self.uri.count("/") + 1
            matches = {"/".join(uri.split("/")[:depth]) for uri in files}
            return [replace(self, uri=uri) for uri in sorted(matches)]
        return []

    def walk(self, roots: Sequence[Self]) -> Sequence[Self]:
        statuses = list_file_statuses(self, roots, lambda _: True)
        return [replace(self, uri=status.location.uri) for status in statuses]

    def read_bytes(self, limit: int | None = None, *, decompress: bool = False) -> bytes:
        """Return the first `limit` bytes, or all, fetched by a Spark job on the server."""
        codec = CODECS.get(PurePosixPath(self.name).suffix.lower()) if decompress else None
        content = sql.col("content")
        if limit:
            content = sql.substring(content, 1, limit + _MAX_CODEC_BLOCK_BYTES if codec else limit)
        rows = _load_listing(self._spark, [self]).select(content).collect()
        data = b"".join(row[0] for row in rows)
        return pa.input_stream(pa.py_buffer(data), codec).read(limit)

    def create(self) -> AbstractContextManager[BinaryWriter]:
        """Always raise InputError: a Spark Connect client cannot write to this store."""
        self._reject_write()

    def make_directory_like(self, other: Self) -> None:
        """Always raise OSError: a Spark Connect client cannot create directories."""
        raise OSError(f"Spark Connect cannot create the directory {self}")

    def rename(self, target: Self) -> None:
        """Always raise InputError: a Spark Connect client cannot write to this store."""
        self._reject_write()

    def delete(self, *, recursive: bool = True) -> None:
        """Always raise InputError: a Spark Connect client cannot write to this store."""
        self._reject_write()

    def _reject_write(self) -> NoReturn:
        raise InputError(
            f"Under Spark Connect we can read {self.scheme}: but not publish there; put OUTPUT in "
            f"{_SHARED_DIRECTORY}."
        )

    def _list_file_uris(self, glob: bool = False) -> list[str]:
        return list_input_files(_load_listing(self._spark, [self], glob))


def _load_listing(spark: SparkSession, roots: Sequence[Location], glob: bool = False) -> DataFrame:
    """Return a `binaryFile` frame of the files in `roots`, recursively; or raise OSError."""
    reader = spark.read if glob else store.create_literal_path_reader(spark)
    try:
        uris = [root.uri for root in roots]
        return analyse_plan(reader.load(uris, "binaryFile", recursiveFileLookup=True))
    except (Py4JJavaError, PySparkException) as error:
        error_type = FileNotFoundError if "PATH_NOT_FOUND" in str(error) else OSError
        raise error_type(get_first_sentence(error)) from None


@list_file_statuses.register(store.HadoopLocation)
@list_file_statuses.register(ServerLocation)
def _list_remote_statuses(
    location: store.HadoopLocation | ServerLocation,
    roots: Sequence[Location],
    include: Callable[[Location], bool],
) -> list[FileStatus]:
    """Return the status of each included file in `roots`, from one Spark job.

    The job reads no contents. A `ServerLocation` also caches the statuses.
    """
    if not roots:
        return []
    # Given a single path, Spark would list a streaming sink's log and not its directory.
    frame = _load_listing(location._spark, [*roots, roots[0]])
    statuses = {
        store.decode_uri(uri): (size, milliseconds / 1e3)
        for uri, size, milliseconds in frame.select(
            store.get_file_metadata(frame, "file_path"),
            store.get_file_metadata(frame, "file_size"),
            sql.unix_millis(store.get_file_metadata(frame, "file_modification_time")),
        ).collect()
    }
    # An empty file has no row.
    files = (replace(location, uri=uri) for uri in dict.fromkeys(list_input_files(frame)))
    file_statuses = [
        FileStatus(f, False, *statuses.get(f.uri, (0, 0))) for f in files if include(f)
    ]
    if isinstance(location, ServerLocation):
        location._status_cache.update({status.location.uri: status for status in file_statuses})
    return file_statuses


@read_committed_uris.register
def _read_committed_uris_on_server(sink: ServerLocation) -> set[str]:
    """List the sink with Spark's reader, which applies the log but hides the log's own files."""
    return set(
        list_input_files(store.create_literal_path_reader(sink._spark).load(sink.uri, "binaryFile"))
    )
