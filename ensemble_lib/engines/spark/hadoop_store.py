"""Files on any store that Spark can reach, through Hadoop's FileSystem in the session's JVM."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self
from urllib.parse import unquote

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as sql

from ensemble_lib.core.errors import InputError
from ensemble_lib.engines.local.local_store import LocalLocation
from ensemble_lib.engines.spark import writing
from ensemble_lib.engines.store import URI, BinaryWriter, FileStatus, Location

_MAX_JAVA_ARRAY_LENGTH = 2**31 - 16
# Hadoop cannot name the checksum file of a local file with a colon in its name.
_WITHOUT_CHECKSUMS = {
    "fs.file.impl": "org.apache.hadoop.fs.RawLocalFileSystem",
    "fs.file.impl.disable.cache": "true",
}


def resolve_hadoop_location(spark: SparkSession, path: str) -> Location:
    """Qualify `path` as Spark does: on the default file system unless it has a scheme.

    A `file:` URI gives a `LocalLocation`. Raises InputError if Spark cannot open the store.
    """
    escaped = path if URI.match(path) or ":" not in path.partition("/")[0] else f"./{path}"
    try:
        with _convert_to_os_error():
            parsed = get_java_class(spark, "org.apache.hadoop.fs.Path")(escaped)
            store = parsed.getFileSystem(spark._jsparkSession.sessionState().newHadoopConf())
            uri = store.makeQualified(parsed).toString()
    except OSError as error:
        raise InputError(f"Spark cannot open {path!r}: {error}.") from None
    return LocalLocation(uri) if uri.startswith("file:") else HadoopLocation(uri, store, spark)


def create_literal_path_reader(
    spark: SparkSession, files: Sequence[Location] = ()
) -> DataFrameReader:
    """Return a reader that expands no globs, and can open `files` even with colons in names."""
    has_colon = any(":" in file.name for file in files)
    return spark.read.option("__globPaths__", False).options(
        **_WITHOUT_CHECKSUMS if has_colon else {}
    )


def list_jvm_input_files(frame: DataFrame) -> list[str]:
    """Return the sorted URIs of the files that `frame` reads, in a classic session."""
    return sorted(map(decode_uri, _to_python_strings(frame.sparkSession, frame._jdf.inputFiles())))


def get_file_metadata(frame: DataFrame, field_name: str) -> Column:
    """Return a field of a file source's `_metadata` column, such as the URL-encoded `file_path`.

    A union or a view lacks that column. Unity Catalog rejects `input_file_name()`.
    """
    name, column_names = "_metadata", {name.lower() for name in frame.columns}
    while name in column_names:  # Spark renames the metadata column in this way
        name = f"_{name}"
    return sql.col(f"{name}.{field_name}")


def decode_uri(encoded: str) -> str:
    """Convert a percent-encoded URI from Spark to the form of `Location.uri`."""
    return unquote(encoded).replace(":///", ":/", 1)


@dataclass(frozen=True)
class HadoopLocation(Location):
    """A Hadoop path. Each call takes a few JVM round trips, regardless of the file count."""

    _store: Any = field(repr=False, compare=False)
    _spark: SparkSession = field(repr=False, compare=False)

    @property
    def has_directories(self) -> bool:
        if self.scheme not in ("abfs", "abfss"):
            return super().has_directories
        # An Azure account has ACLs exactly if it has real directories.
        with _convert_to_os_error():
            return self._store.hasPathCapability(self._path, "fs.capability.paths.acls")

    def is_empty_prefix(self) -> bool:
        with suppress(FileNotFoundError), _convert_to_os_error():
            return (
                not self.has_directories and not self._store.listFiles(self._path, True).hasNext()
            )
        return True

    def copy_rows(self, target: Self) -> None:
        with _convert_to_os_error():
            writing.copy_rows(create_literal_path_reader(self._spark), self, target)

    def exists(self) -> bool:
        with _convert_to_os_error():
            return self._store.exists(self._path)

    def get_status(self) -> FileStatus:
        with _convert_to_os_error():
            status = self._store.getFileStatus(self._path)
            return FileStatus(
                self, status.isDirectory(), status.getLen(), status.getModificationTime() / 1e3
            )

    def list_names(self) -> Sequence[str]:
        with suppress(FileNotFoundError), _convert_to_os_error():
            uris = self._list_uris(self._store.listStatus(self._path))
            return [uri.rpartition("/")[2] for uri in uris if uri != self.uri]
        return []

    def get_total_size(self) -> int:
        with _convert_to_os_error():
            return self._store.getContentSummary(self._path).getLength()

    def glob(self) -> Sequence[Self]:
        with _convert_to_os_error():
            return [
                replace(self, uri=uri)
                for uri in self._list_uris(self._store.globStatus(self._path))
            ]

    def walk(self, roots: Sequence[Self]) -> Sequence[Self]:
        reader = create_literal_path_reader(self._spark).options(recursiveFileLookup=True)
        with _convert_to_os_error():
            listed = list_jvm_input_files(reader.load([root.uri for root in roots], "binaryFile"))
        return [replace(self, uri=uri) for uri in listed]

    def read_bytes(self, limit: int | None = None, *, decompress: bool = False) -> bytes:
        """Return the first `limit` bytes, or all; `decompress` applies Hadoop's codec."""
        with _convert_to_os_error(), closing(self._store.open(self._path)) as stream:
            if decompress:
                codecs = "org.apache.hadoop.io.compress.CompressionCodecFactory"
                codec = get_java_class(self._spark, codecs)(self._store.getConf()).getCodec(
                    self._path
                )
                stream = stream if codec is None else codec.createInputStream(stream)
            head = get_java_class(self._spark, "org.apache.commons.io.input.BoundedInputStream")
            tools = get_java_class(self._spark, "org.apache.commons.io.IOUtils")
            return bytes(tools.toByteArray(head(stream, limit or _MAX_JAVA_ARRAY_LENGTH)))

    @contextmanager
    def create(self) -> Iterator[BinaryWriter]:
        with _convert_to_os_error(), closing(self._store.create(self._path)) as stream:
            yield stream

    def make_directory_like(self, other: Self) -> None:
        """Create this directory with the permissions, ACL and, if allowed, group of `other`."""
        with _convert_to_os_error():
            status = self._store.getFileStatus(other._path)
            self._store.mkdirs(self._path)
            with suppress(Py4JJavaError):
                self._store.setOwner(self._path, None, status.getGroup())
            if self._store.getFileStatus(self._path).hasAcl():  # inherited from the parent
                self._store.removeAcl(self._path)
            if status.hasAcl():  # its group bits are then the ACL's mask, and not the group's
                entries = self._store.getAclStatus(other._path).getEntries()
                self._store.modifyAclEntries(self._path, entries)
            self._store.setPermission(self._path, status.getPermission())

    def rename(self, target: Self) -> None:
        """Move to `target`; raise OSError if the store refuses."""
        with _convert_to_os_error():
            if not self._store.rename(self._path, target._path):
                raise OSError(f"cannot rename {self} to {target}")

    def delete(self, *, recursive: bool = True) -> None:
        """Delete this file or directory, if it exists; raise OSError if the store refuses."""
        with _convert_to_os_error():
            if not self._store.delete(self._path, recursive) and self.exists():
                raise OSError(f"cannot delete {self}")

    @property
    def _path(self) -> Any:
        """This location as a Hadoop `Path` object in the JVM."""
        return get_java_class(self._spark, "org.apache.hadoop.fs.Path")(self.uri)

    def _list_uris(self, statuses: Any) -> list[str]:
        """Return the sorted URIs of a Java array of Hadoop file statuses."""
        if not statuses:
            return []
        # S3A gives an array of a subclass, for which Py4J would find no method.
        status_class = get_java_class(
            self._spark, "org.apache.hadoop.fs.FileStatus"
        )._java_lang_class
        array = get_java_class(self._spark, "java.lang.reflect.Array").newInstance(
            status_class, len(statuses)
        )
        get_java_class(self._spark, "java.lang.System").arraycopy(statuses, 0, array, 0, len(array))
        paths = get_java_class(self._spark, "org.apache.hadoop.fs.FileUtil").stat2Paths(array)
        return sorted(_to_python_strings(self._spark, paths))


def get_java_class(spark: SparkSession, name: str) -> Any:
    """Look up a class in one round trip; attribute access takes one for each dot."""
    return getattr(spark._jvm, name)


def _to_python_strings(spark: SparkSession, array: Any) -> list[str]:
    """Convert a Java array to strings in one round trip; a loop takes two for each item."""
    if not array:
        return []
    return get_java_class(spark, "scala.Predef").genericWrapArray(array).mkString("\0").split("\0")


@contextmanager
def _convert_to_os_error() -> Iterator[None]:
    """Convert JVM and Spark exceptions to OSError or FileNotFoundError."""
    try:
        yield
    except Py4JJavaError as error:
        cause = error.java_exception
        is_missing = cause.getClass().getName() == "java.io.FileNotFoundException"
        reason = (cause.getMessage() or cause.toString()).splitlines()[0].rstrip(".")
        raise (FileNotFoundError if is_missing else OSError)(reason) from None
    except (Py4JError, PySparkException) as error:
        raise OSError(str(error).partition("\n")[0].rstrip(".")) from None
