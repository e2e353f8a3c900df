"""Replacing a `file:` OUTPUT, which may be on a disk or on a mounted object store.

s3fs renames a directory file by file, and no probe can detect that. gcsfuse and
Mountpoint may refuse a rename. So no step here relies on a directory rename being atomic.
"""

import errno
import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePosixPath

from ensemble_lib.core.errors import InputError
from ensemble_lib.engines.store import SUCCESS_MARKER, Location
from ensemble_lib.io.attempts import Attempt

Manifest = dict[str, int]
"""The size of each file in a directory tree, by relative path."""
_UNSUPPORTED_ERRNOS = {errno.EPERM, errno.EACCES, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


class JournaledSwap:
    """Moves OUTPUT to `attempt.old` and `attempt.new` to OUTPUT; writes success markers last.

    The manifest of each tree is written before the tree moves. Recovery reads from them which move
    was in progress, and whether OUTPUT is complete.
    """

    def prepare_attempt(self, attempt: Attempt) -> None:
        """Check that the mount supports a swap, and give `attempt.new` OUTPUT's permissions."""
        _check_mount(attempt)
        attempt.inherit_permissions()

    def replace_output(self, attempt: Attempt) -> None:
        """Move any previous OUTPUT aside, move `attempt.new` there, and write success markers.

        Raises OSError if the moved files do not match their manifest.
        """
        output = attempt.output
        if output.exists():
            attempt.old_manifest.write_bytes(json.dumps(_build_manifest(output)).encode())
            _delete_success_markers(output)
            _move_tree(output, attempt.old)
        _delete_success_markers(attempt.new)
        manifest = _build_manifest(attempt.new)
        attempt.new_manifest.write_bytes(json.dumps(manifest).encode())
        _move_tree(attempt.new, output)
        if not _write_markers_if_complete(output, manifest):
            raise OSError(f"the files staged for {output} changed while they were moved")

    def recover_output(self, attempt: Attempt) -> None:
        """Finish an interrupted swap if all new files arrived; else restore the previous OUTPUT."""
        output = attempt.output
        if (output / SUCCESS_MARKER).exists():
            return
        if (new_manifest := _read_manifest(attempt.new_manifest)) is not None:
            if _write_markers_if_complete(output, new_manifest):
                return
            _delete_files(output, new_manifest)
            attempt.new_manifest.delete()
        old_manifest = _read_manifest(attempt.old_manifest)
        # Previous releases wrote no manifest.
        if attempt.old.exists() and (old_manifest is not None or not output.exists()):
            _move_tree(attempt.old, output)
        if old_manifest:
            _write_markers_if_complete(output, old_manifest)


def _check_mount(attempt: Attempt) -> None:
    """Probe the file operations of a swap; raise InputError if the mount does not support one."""
    probe = attempt.directory / "probe"  # deleted with the attempt
    file = probe / "source" / "file"
    file.write_bytes(b"")
    operations = {
        "overwrite": lambda: file.write_bytes(b""),
        "delete": file.delete,
        "create": lambda: file.write_bytes(b""),
        "move": lambda: _move_tree(file.parent, probe / "target"),
    }
    for name, operation in operations.items():
        try:
            operation()
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
            raise InputError(
                f"The file system at {attempt.output.parent} refuses to {name} a file "
                f"({error.strerror}); mount it with overwrites and deletes allowed, or give OUTPUT "
                "as the store's URI."
            ) from None


def _move_tree(source: Location, target: Location) -> None:
    """Move a file or directory. Repeated in either direction, it completes an interrupted move."""
    if not target.exists():
        # Not decided by the probe: gcsfuse refuses only directories above a file count.
        with suppress(OSError):
            source.rename(target)
            return
    if source.get_status().is_directory:
        target.make_directory_like(source)
        for name in source.list_names():
            _move_tree(source / name, target / name)
    elif not target.exists() or target.get_status().size < source.get_status().size:
        # Of two copies, the shorter is the interrupted one.
        shutil.copyfile(str(source), str(target))
    source.delete(recursive=False)


def _build_manifest(directory: Location) -> Manifest:
    """Return the size of each file under `directory`, except for success markers."""
    manifest: Manifest = {}
    for entry in directory.iter_statuses():
        name = entry.location.name
        if entry.is_directory:
            children = _build_manifest(entry.location)
            manifest |= {f"{name}/{path}": size for path, size in children.items()}
        elif name != SUCCESS_MARKER:
            manifest[name] = entry.size
    return manifest


def _read_manifest(file: Location) -> Manifest | None:
    """Parse `file`; None if it is missing or truncated, as its move has then not started."""
    try:
        return json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def _delete_success_markers(directory: Location) -> None:
    """Delete the success marker of `directory`, then those of its direct subdirectories."""
    (directory / SUCCESS_MARKER).delete()
    for entry in directory.iter_statuses():
        if entry.is_directory:
            (entry.location / SUCCESS_MARKER).delete()


def _write_markers_if_complete(output: Location, manifest: Manifest) -> bool:
    """Return whether OUTPUT matches `manifest`; if so, write success markers, its own last."""
    if not manifest.items() <= _build_manifest(output).items():
        return False
    subdirectories = sorted({path.partition("/")[0] for path in manifest if "/" in path})
    for directory in (*(output / name for name in subdirectories), output):
        if not (directory / SUCCESS_MARKER).exists():
            (directory / SUCCESS_MARKER).write_bytes(b"")
    return True


def _delete_files(output: Location, paths: Iterable[str]) -> None:
    """Delete the success markers, `paths`, and directories that become empty; keep other files."""
    _delete_success_markers(output)
    directories: set[PurePosixPath] = set()
    for path in paths:
        (output / path).delete()
        directories.update(PurePosixPath(path).parents[:-1])
    for directory in (*(output / str(path) for path in sorted(directories, reverse=True)), output):
        if not directory.list_names():
            directory.delete(recursive=False)
