"""Atomic publishing and consistent reading of an OUTPUT directory and its run.json."""

import json
import os
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeVar

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.settings.output_settings import SIGNATURE, OutputSettings
from ensemble_lib.engines.store import SPARK_PART_FILE, SUCCESS_MARKER, Location
from ensemble_lib.io.attempts import Attempt
from ensemble_lib.io.model_files import FILE_NAMES, MODEL_DIRECTORY
from ensemble_lib.io.swap import select_swap

RECORD_FILE = "run.json"
REPORT_FILE = "report.html"
MAX_RUN_IDS = 1_000
"""Number of published run ids that run.json keeps."""
ReadResult = TypeVar("ReadResult")
_SYSTEM_FILE_PATTERN = r"_SUCCESS|_(started|committed)_\w+|__magic[-\w]*|\.DS_Store|Thumbs\.db"


class AlreadyPublished(Exception):
    """Raised if this `--run-id` was already published at OUTPUT; `record` is the current record."""

    def __init__(self, record: Record) -> None:
        self.record = record


@dataclass(frozen=True)
class Staging:
    """A live attempt at OUTPUT. Write into `attempt.new`, then publish."""

    attempt: Attempt
    settings: OutputSettings

    def check_replaceable(self) -> Record | None:
        """Return the record of the run at OUTPUT, or None if OUTPUT is absent or empty.

        Raise `AlreadyPublished` for a repeated run id, and `InputError` if OUTPUT must be kept.
        """
        output = self.attempt.output
        if not output.exists():
            return None
        if not output.get_status().is_directory:
            raise InputError(
                f"{output} is a file, and OUTPUT is a directory; choose another OUTPUT."
            )
        if not output.list_names() or output.is_empty_prefix():
            return None
        record = read_record(output)
        if record is None:
            raise InputError(
                f"{output} exists and is not an ensemble-lib output, so it is never overwritten; "
                "choose another OUTPUT."
            )
        if self.settings.run_id in get_run_ids(record):
            raise AlreadyPublished(record)
        if not self.settings.overwrite:
            raise InputError(f"{output} exists; add --overwrite to replace it.")
        if foreign_files := _find_foreign_files(output, record):
            raise InputError(
                f"{output} holds {foreign_files[0]!r}, which ensemble-lib did not write and "
                "--overwrite would delete; move it away, or choose another OUTPUT."
            )
        return record

    @contextmanager
    def publish_on_exit(self) -> Iterator[Record | None]:
        """Lock OUTPUT and yield its current record; replace OUTPUT if the block succeeds."""
        with _acquire_publish_lock(self.attempt):
            yield self.check_replaceable()
            select_swap(self.attempt.output).replace_output(self.attempt)


@contextmanager
def stage_output(output: Location, settings: OutputSettings) -> Iterator[Staging]:
    """Clean up dead attempts, and yield a new one that leaves no files unless it is published.

    Raises InputError if `output` is a store's root, a mount point or the working directory.
    """
    if output.parent == output:
        raise InputError(f"{output} is the root of its store; choose a subdirectory as OUTPUT.")
    if output.scheme == "file" and (os.path.ismount(str(output)) or str(output) == os.getcwd()):
        raise InputError(f"{output} itself cannot be replaced; choose a subdirectory as OUTPUT.")
    with _open_attempt(output) as attempt:
        select_swap(output).prepare_attempt(attempt)
        yield Staging(attempt, settings)


def recover_output(output: Location) -> None:
    """Restore OUTPUT after an interrupted swap, or wait for a running one. Call before reading."""
    if not (output / SUCCESS_MARKER).exists() and _is_claimed(Attempt.for_output(output)):
        with _open_attempt(output):
            pass


def read_consistent_snapshot(output: Location, read: Callable[[], ReadResult]) -> ReadResult:
    """Call `read` until no swap of OUTPUT overlaps it; return its result or raise its error."""

    def read_marker_time() -> float | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return (output / SUCCESS_MARKER).get_status().modification_time
        return None

    def is_unchanged(marker_time: float | None) -> bool:
        """Return True if no swap has run since the success marker had `marker_time`."""
        is_swapping = marker_time is None and _is_claimed(Attempt.for_output(output))
        return not is_swapping and read_marker_time() == marker_time

    while True:
        marker_time = read_marker_time()
        try:
            result = read()
        except (InputError, OSError):
            if is_unchanged(marker_time):
                raise
        else:
            if is_unchanged(marker_time):
                return result
        recover_output(output)


def find_output(path: Location) -> Location:
    """Return the existing OUTPUT at `path`, after recovering it from any interrupted swap.

    Raises InputError if it does not exist.
    """
    output = path.resolve_symlinks()
    recover_output(output)
    if not output.exists():
        raise InputError(f"{output} does not exist; give the OUTPUT of a previous run.")
    return output


def check_no_overlap(output: Location, locations: Iterable[Location], role: str) -> None:
    """Raise InputError if `output` is, contains or is inside one of `locations` (or globs).

    `role` names the locations in the message.
    """
    for location in locations:
        segment_pairs = zip(
            *(path.uri.rstrip("/").split("/") for path in (output, location.resolve_symlinks())),
            strict=False,
        )
        if all(
            segment == pattern or fnmatchcase(segment, pattern)
            for segment, pattern in segment_pairs
        ):
            raise InputError(
                f"OUTPUT {output} is, contains or lies inside {role} {location}; "
                "choose an OUTPUT outside it."
            )


def load_record(output: Location) -> Record:
    """Return the content of run.json; raise InputError if `output` is not an OUTPUT."""
    if (record := read_record(output)) is None:
        raise InputError(
            f"{output} has no run.json from ensemble-lib; give the OUTPUT of a previous run."
        )
    return record


def read_record(output: Location) -> Record | None:
    """Return the content of run.json, or None unless ensemble-lib wrote one.

    Raise InputError if the file is not valid JSON.
    """
    try:
        record = _read_json(output / RECORD_FILE)
    except ValueError:
        raise InputError(
            f"{output / RECORD_FILE} is damaged (truncated or invalid JSON); restore it, or use "
            "another directory."
        ) from None
    return record if record.get("written_by") == SIGNATURE else None


def get_run_ids(record: Record | None) -> list[str]:
    """Return the latest ids published at an OUTPUT, so that a late retry cannot undo newer runs."""
    ids = [*record.get("earlier_run_ids", ()), record.get("run_id")] if record else []
    return [run_id for run_id in ids if run_id][-MAX_RUN_IDS:]


def normalise_json(content: Record) -> Record:
    """Return `content` after a JSON round trip: plain Python values, None for NaN or infinity."""
    text = json.dumps(content, default=lambda value: value.tolist())
    return json.loads(text, parse_constant=lambda _: None)


def write_json(file: Location, content: Record) -> None:
    """Write `content` as indented UTF-8 JSON, with null for NaN and infinity."""
    text = json.dumps(normalise_json(content), indent=2, ensure_ascii=False) + "\n"
    file.write_bytes(text.encode(errors="backslashreplace"))


def get_failure_file(output: Location) -> Location:
    """Return the location of `NAME.failed.json`, beside OUTPUT."""
    return output.parent / f"{output.name}.failed.json"


def read_failed_run_id(output: Location) -> str | None:
    """Return the run id in OUTPUT's failure file, or None if there is no valid file."""
    with suppress(ValueError):
        return _read_json(get_failure_file(output)).get("run_id")
    return None


def _find_foreign_files(output: Location, record: Record) -> list[str]:
    """Return the paths in OUTPUT and its subdirectories that the run of `record` did not write."""
    # Imported lazily: loading a model needs no Parquet reader.
    from ensemble_lib.engines.local.local_table import PART_FILE_NAME

    own_names = record.get("files", ())
    output_format = record.get("settings", {}).get("output_format", "parquet")
    row_file_pattern = rf"({SPARK_PART_FILE})\.{output_format}(\.\w+)?|" + (
        re.escape(PART_FILE_NAME) if output_format == "parquet" else rf"{{}}\.{output_format}"
    )

    def list_unknown_names(directory: Location, own_pattern: str) -> list[str]:
        """List the entries that are not `own_pattern`, system files or empty prefixes."""
        pattern = re.compile(
            rf"{own_pattern}|{_SYSTEM_FILE_PATTERN}|\.({own_pattern}|_SUCCESS)\.crc"
        )
        unknown = (name for name in directory.list_names() if not pattern.fullmatch(name))
        return [name for name in unknown if not (directory / name).is_empty_prefix()]

    foreign_files = list_unknown_names(output, "|".join(map(re.escape, own_names)))
    for name in own_names:
        own_pattern = (
            "|".join(map(re.escape, FILE_NAMES))
            if name == MODEL_DIRECTORY
            else row_file_pattern.replace("{}", name)
        )
        foreign_files += [
            f"{name}/{child}" for child in list_unknown_names(output / name, own_pattern)
        ]
    return foreign_files


def _read_json(file: Location) -> Record:
    """Return the JSON object in `file`, or {} if there is none. Raise ValueError if invalid."""
    try:
        content = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    return content if isinstance(content, dict) else {}


@contextmanager
def _open_attempt(output: Location) -> Iterator[Attempt]:
    """Yield a live attempt, after recovering OUTPUT; delete the attempt's directory on exit."""
    attempt = Attempt.for_output(output)
    for other in attempt.list_other_attempts():  # first, because these may be filling the disk
        if other.is_dead(time.time()) and not other.claim.exists():
            with suppress(OSError):  # another user's undeletable files need not stop this run
                other.directory.delete()
    created_directories = list(_find_missing_directories(output.parent))
    try:
        with attempt.keep_alive():
            if _is_claimed(attempt):
                with _acquire_publish_lock(attempt):
                    pass
            yield attempt
    finally:
        with suppress(OSError):  # the next attempt deletes what remains
            if attempt.claim.exists():  # the next attempt recovers the unfinished swap
                attempt.heartbeat.delete()
            else:
                attempt.directory.delete()
            for directory in created_directories:
                directory.delete(recursive=False)


@contextmanager
def _acquire_publish_lock(attempt: Attempt) -> Iterator[None]:
    """Wait until no live attempt claims OUTPUT, recover the swaps of dead ones, and hold the lock.

    Each attempt writes its claim before it lists the others, so two can never both see none. That
    needs no atomic operation, and so works on object stores too.
    """
    swap = select_swap(attempt.output)
    while True:
        attempt.claim.write_bytes(b"")
        now = attempt.claim.get_status().modification_time
        claimants = [other for other in attempt.list_other_attempts() if other.claim.exists()]
        if all(claimant.is_dead(now) for claimant in claimants):
            break
        attempt.claim.delete()
        time.sleep(random.SystemRandom().uniform(0.1, 1))
    try:
        for dead_attempt in claimants:
            if dead_attempt.claim.exists():  # otherwise it exited normally after the listing
                swap.recover_output(dead_attempt)
                dead_attempt.claim.delete()
                dead_attempt.directory.delete()
        yield
    finally:
        swap.recover_output(attempt)
        attempt.claim.delete()


def _is_claimed(attempt: Attempt) -> bool:
    """Return True if another attempt, live or dead, claims the same OUTPUT."""
    return any(other.claim.exists() for other in attempt.list_other_attempts())


def _find_missing_directories(directory: Location) -> Iterator[Location]:
    """Yield `directory` and its ancestors that do not exist, deepest first."""
    while directory != directory.parent and not directory.exists():
        yield directory
        directory = directory.parent
