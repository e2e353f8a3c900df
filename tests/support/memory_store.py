"""A store in memory, whose client can be killed at any write."""

import time
from dataclasses import dataclass, field, replace

from ensemble_lib.engines.store import FileStatus, Location


class Killed(BaseException):
    pass


@dataclass
class Store:
    """The shared state. As on an object store, a directory exists while it contains a file."""

    files: dict = field(default_factory=dict)
    times: dict = field(default_factory=dict)
    writes_left: float = float("inf")
    fails_once: bool = False
    """If true, raise one OSError instead of `Killed`; later writes succeed."""
    after_write: object = None
    lingering: bool = False
    """Whether a directory is still listed after its last file is deleted."""

    def apply_changes(self, changes):
        """Apply one atomic write; a value of None deletes the file."""
        if self.writes_left <= 0:
            if not self.fails_once:
                raise Killed
            self.writes_left = float("inf")
            raise OSError("No space left on device")
        self.writes_left -= 1
        for uri, content in changes.items():
            self.files[uri], self.times[uri] = content, time.time()
            if content is None:
                del self.files[uri]
        if self.after_write:
            self.after_write()

    def get_location(self, uri):
        return MemoryLocation(uri, self)


@dataclass(frozen=True)
class MemoryLocation(Location):
    """Renames are atomic under hdfs://; otherwise file by file, success markers first."""

    _store: Store = field(compare=False)
    glob = walk = create = None

    @property
    def parent(self):
        return self if self.uri.count("/") < 3 else replace(self, uri=self.uri.rpartition("/")[0])

    def read_files(self):
        files = {
            u: c for u, c in list(self._store.files.items()) if f"{u}/".startswith(f"{self.uri}/")
        }
        order = sorted(files, key=lambda uri: ("_SUCCESS" not in uri, uri))
        return {uri.removeprefix(self.uri): files[uri] for uri in order}

    def exists(self):
        return bool(self.read_files() or self._list_lingering_paths())

    def is_empty_prefix(self):
        return not self.read_files()

    def _list_lingering_paths(self):
        written = list(self._store.times) if self._store.lingering else []
        return [uri.removeprefix(self.uri) for uri in written if uri.startswith(f"{self.uri}/")]

    def get_status(self):
        if not self.exists():
            raise FileNotFoundError(self.uri)
        return FileStatus(
            self, self.uri not in self._store.files, 0, self._store.times.get(self.uri, 0)
        )

    def get_total_size(self):
        return sum(map(len, self.read_files().values()))

    def list_names(self):
        directories = [path for path in self._list_lingering_paths() if path.count("/") > 1]
        return sorted({path.split("/")[1] for path in [*self.read_files(), *directories] if path})

    def read_bytes(self):
        if self.uri not in self._store.files:
            raise FileNotFoundError(self.uri)
        return self._store.files[self.uri]

    def write_bytes(self, content):
        self._store.apply_changes({self.uri: content})

    def make_directory_like(self, other):
        """This store has no permissions."""

    def copy_rows(self, target):
        assert target.is_empty_prefix()
        for path, content in self.read_files().items():
            self._store.apply_changes({target.uri + path: content})

    def rename(self, target):
        assert self.exists() and not target.exists()
        assert self.scheme == "hdfs" or not any("/part-" in self.uri + p for p in self.read_files())
        steps = []
        for path, content in self.read_files().items():
            steps += [{target.uri + path: content}, {self.uri + path: None}]
        if self.scheme == "hdfs":
            steps = [{uri: content for step in steps for uri, content in step.items()}]
        for step in steps:
            self._store.apply_changes(step)

    def delete(self, recursive=True):
        for path in reversed(self.read_files()):
            if recursive or not path:
                self._store.apply_changes({self.uri + path: None})
