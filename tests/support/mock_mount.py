"""A local directory that behaves like a mounted object store, and can be killed at any change."""

import errno
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from memory_store import Killed

from ensemble_lib.engines.local.local_store import LocalLocation

MOUNT_TYPES = ("disk", "s3fs", "gcsfuse", "mountpoint")


@dataclass
class MockMount:
    """`disk` renames atomically, `s3fs` per file, `gcsfuse` only files, `mountpoint` never."""

    mount_type: str
    remaining_changes: float = float("inf")
    fails_once: bool = False
    """Raise one OSError instead of `Killed` at every further change."""
    allows_overwrite: bool = True
    allows_delete: bool = True

    def patch_file_operations(self, monkeypatch):
        unlink, rmdir, mkdir = os.unlink, os.rmdir, os.mkdir

        def count_calls(function):
            def call_and_count(*arguments, **options):
                self._count_change()
                return function(*arguments, **options)

            return call_and_count

        def delete_file(*arguments, **options):
            if not self.allows_delete:
                raise OSError(errno.EPERM, "Operation not permitted")
            unlink(*arguments, **options)

        monkeypatch.setattr(os, "unlink", count_calls(delete_file))
        monkeypatch.setattr(os, "rmdir", count_calls(rmdir))
        monkeypatch.setattr(os, "mkdir", count_calls(mkdir))
        monkeypatch.setattr(shutil, "copyfile", self._copy_file)
        monkeypatch.setattr(LocalLocation, "rename", lambda s, t: self._rename(s.path, t.path))
        monkeypatch.setattr(LocalLocation, "write_bytes", lambda f, c: self._write_file(f.path, c))

    def _count_change(self):
        if self.remaining_changes <= 0:
            if not self.fails_once:
                raise Killed
            self.remaining_changes = float("inf")
            raise OSError(errno.EIO, "Input/output error")
        self.remaining_changes -= 1

    def _write_file(self, path, content):
        """Two changes, so that a kill can leave the file truncated."""
        if path.exists() and not self.allows_overwrite:
            raise OSError(errno.EPERM, "Operation not permitted")
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
        for length in sorted({len(content) // 2, len(content)}):
            self._count_change()
            path.write_bytes(content[:length])

    def _copy_file(self, source, target):
        self._write_file(Path(target), Path(source).read_bytes())

    def _rename(self, source, target):
        if self.mount_type == "mountpoint" or (self.mount_type == "gcsfuse" and source.is_dir()):
            raise OSError(errno.ENOSYS, "Function not implemented")
        if self.mount_type != "s3fs":
            self._count_change()
            source.rename(target)
        elif source.is_dir():
            target.mkdir()
            for child in sorted(source.iterdir()):
                self._rename(child, target / child.name)
            source.rmdir()
        else:
            self._copy_file(source, target)
            source.unlink()
