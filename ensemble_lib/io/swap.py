"""Replacing OUTPUT with an attempt's staged directory, and recovering an interrupted swap.

A success marker is a `_SUCCESS` file, which declares its directory complete.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from ensemble_lib.engines.store import SUCCESS_MARKER, Location
from ensemble_lib.io.attempts import Attempt
from ensemble_lib.io.journaled_swap import JournaledSwap


class Swap(Protocol):
    """A store-specific way to replace OUTPUT. Replacing and recovering need the publish lock."""

    def prepare_attempt(self, attempt: Attempt) -> None:
        """Before the fit: reject an unusable store, and give `attempt.new` OUTPUT's permissions."""

    def replace_output(self, attempt: Attempt) -> None:
        """Replace OUTPUT, if there is one, with `attempt.new`, and write its success markers."""

    def recover_output(self, attempt: Attempt) -> None:
        """Complete or roll back an interrupted `replace_output`. Safe to interrupt and repeat."""


def select_swap(output: Location) -> Swap:
    """Return the swap implementation that is safe on the store of `output`."""
    if output.scheme == "file":
        return JournaledSwap()
    return RenamingSwap() if output.has_directories else CopyingSwap()


class RenamingSwap:
    """Two atomic renames. Between them OUTPUT is absent; it is never incomplete."""

    def prepare_attempt(self, attempt: Attempt) -> None:
        attempt.inherit_permissions()

    def replace_output(self, attempt: Attempt) -> None:
        _write_success_markers(attempt.new)
        if attempt.output.exists():
            attempt.output.rename(attempt.old)
        attempt.new.rename(attempt.output)

    def recover_output(self, attempt: Attempt) -> None:
        """Restore the previous OUTPUT if the swap stopped between its two renames."""
        # Once `new` is gone the swap is complete, and `old` may be half deleted.
        if attempt.new.exists() and attempt.old.exists() and not attempt.output.exists():
            attempt.old.rename(attempt.output)


class CopyingSwap:
    """For stores that rename file by file: success markers are deleted first and written last.

    A rename would make the driver copy all rows, so the engine's tasks rewrite them. The claim file
    records the current step, because writing one small object is atomic on these stores.
    """

    CLEARING, MOVING = b"clearing", b"moving"

    def prepare_attempt(self, attempt: Attempt) -> None:
        """Do nothing: these stores grant access by policy, not by directory."""

    def replace_output(self, attempt: Attempt) -> None:
        """Delete OUTPUT, transfer the staged files there, and write the success markers.

        Raises OSError if the staged size changed during the transfer.
        """
        for marker in _list_success_markers(attempt.new):
            marker.delete()
        attempt.claim.write_bytes(b"%b %d" % (self.CLEARING, attempt.new.get_total_size()))
        (attempt.output / SUCCESS_MARKER).delete()
        self.recover_output(attempt)
        if not (attempt.output / SUCCESS_MARKER).exists():
            raise OSError(f"the files staged for {attempt.output} changed while they were moved")

    def recover_output(self, attempt: Attempt) -> None:
        """Complete the swap from the step in the claim file; it is never rolled back."""
        output = attempt.output
        step, _, expected_size = attempt.claim.read_bytes().partition(b" ")
        if not step or (output / SUCCESS_MARKER).exists():
            return
        if step == self.CLEARING:
            for marker in _list_success_markers(output):
                marker.delete()
            output.delete()
            attempt.claim.write_bytes(b"%b %b" % (self.MOVING, expected_size))
        staged_names = _list_nonempty_names(attempt.new)
        row_directories = [name for name in staged_names if _has_part_files(attempt.new / name)]
        for name in staged_names:
            if name not in row_directories:
                _merge_tree(attempt.new / name, output / name)
        # A user may have deleted the moved files or the staged ones.
        moved = [
            output / name for name in _list_nonempty_names(output) if name not in row_directories
        ]
        pending = [attempt.new / name for name in row_directories]
        if sum(location.get_total_size() for location in moved + pending) == int(expected_size):
            # An interrupt must wait for the tasks, or they would keep writing into the next copy.
            with ThreadPoolExecutor(1) as executor:
                for name in row_directories:
                    executor.submit(_copy_rows, attempt.new / name, output / name).result()
            _write_success_markers(output)


def _list_nonempty_names(directory: Location) -> list[str]:
    """List the entries of `directory`, except an object store's empty prefixes."""
    return [name for name in directory.list_names() if not (directory / name).is_empty_prefix()]


def _has_part_files(directory: Location) -> bool:
    return any(name.startswith("part-") for name in directory.list_names())


def _copy_rows(source: Location, target: Location) -> None:
    """Replace `target` with a copy of the part files, unless it has a success marker; add one."""
    if not (target / SUCCESS_MARKER).exists():
        target.delete()
        source.copy_rows(target)
        (target / SUCCESS_MARKER).write_bytes(b"")


def _list_success_markers(directory: Location) -> list[Location]:
    """Return the success marker locations of non-empty subdirectories, then of `directory`."""
    subdirectories = [
        directory / name
        for name in _list_nonempty_names(directory)
        if (directory / name).get_status().is_directory
    ]
    return [parent / SUCCESS_MARKER for parent in (*subdirectories, directory)]


def _write_success_markers(directory: Location) -> None:
    """Write a success marker in each non-empty direct subdirectory, and last in `directory`."""
    for marker in _list_success_markers(directory):
        marker.write_bytes(b"")


def _merge_tree(source: Location, target: Location) -> None:
    """Rename `source` to `target`, which an interrupted rename may have partly filled."""
    if not target.exists():
        source.rename(target)
    elif source.get_status().is_directory:
        for entry in source.iter_statuses():
            _merge_tree(entry.location, target / entry.location.name)
    else:
        target.delete()
        source.rename(target)
