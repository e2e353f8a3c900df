"""Attempts to write an OUTPUT: a hidden sibling directory for each, with a heartbeat file."""

import os
import re
import secrets
import socket
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Self

from ensemble_lib.engines.store import Location

HEARTBEAT_SECONDS = 20
PUBLISHING_TIMEOUT_SECONDS = 5 * 60
"""Heartbeat age at which a publishing attempt is dead; short, because other attempts wait."""
WORKING_TIMEOUT_SECONDS = 24 * 60 * 60
"""Heartbeat age at which any other attempt is dead."""
_OWNER_PATTERN = re.compile(r"([0-9a-f]{8})-(\d+)-[0-9a-f]{8}")


@dataclass(frozen=True)
class Attempt:
    """One run's working directory, `.NAME.attempt-MACHINE-PROCESS-RANDOM`, beside OUTPUT."""

    output: Location
    owner: str

    @classmethod
    def for_output(cls, output: Location) -> Self:
        """Return a new attempt owned by this process, without writing anything."""
        return cls(output, f"{_compute_machine_id()}-{os.getpid()}-{secrets.token_hex(4)}")

    @property
    def directory(self) -> Location:
        return self.output.parent / f".{self.output.name}.attempt-{self.owner}"

    @property
    def new(self) -> Location:
        """The staged directory that becomes OUTPUT."""
        return self.directory / "new"

    @property
    def old(self) -> Location:
        """The location of the previous OUTPUT during the swap."""
        return self.directory / "old"

    @property
    def new_manifest(self) -> Location:
        """The file that lists the paths and sizes in `new` before they move."""
        return self.directory / "new.json"

    @property
    def old_manifest(self) -> Location:
        """The file that lists the paths and sizes in the previous OUTPUT before they move."""
        return self.directory / "old.json"

    @property
    def claim(self) -> Location:
        """The lock file; it exists while this attempt holds or requests the publish lock."""
        return self.directory / "publishing"

    @property
    def heartbeat(self) -> Location:
        """The file whose modification time shows that the attempt is alive."""
        return self.directory / "alive"

    def inherit_permissions(self) -> None:
        """Create `new` with the permissions of OUTPUT, if that is a directory."""
        if self.output.exists() and self.output.get_status().is_directory:
            self.new.make_directory_like(self.output)

    def list_other_attempts(self) -> list[Self]:
        """Return the other attempts at the same OUTPUT, live or dead."""
        prefix = replace(self, owner="").directory.name
        owners = (
            name.removeprefix(prefix)
            for name in self.output.parent.list_names()
            if name.startswith(prefix)
        )
        return [
            replace(self, owner=owner)
            for owner in owners
            if _OWNER_PATTERN.fullmatch(owner) and owner != self.owner
        ]

    @contextmanager
    def keep_alive(self) -> Iterator[None]:
        """Create the directory, and keep rewriting the heartbeat file until the block exits."""
        stop_event = threading.Event()

        def write_heartbeats() -> None:
            while not stop_event.wait(HEARTBEAT_SECONDS):
                with suppress(OSError):  # the job's own writes will report the error
                    self.heartbeat.write_bytes(b"")

        self.heartbeat.write_bytes(b"")
        thread = threading.Thread(target=write_heartbeats, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()

    def is_dead(self, now: float) -> bool:
        """Return True if the owning process has exited or its heartbeat has timed out.

        Where minutes matter, take `now` from the store's clock: machines' clocks may differ.
        Without a heartbeat file, it is dead only if it has a claim or its process has exited.
        """
        machine_id, process_id, _ = self.owner.split("-")
        if machine_id == _compute_machine_id() and not _is_running(int(process_id)):
            return True
        is_publishing = self.claim.exists()
        try:
            heartbeat_age = now - self.heartbeat.get_status().modification_time
        except FileNotFoundError:  # abandoned during the swap, or only just started
            return is_publishing
        return heartbeat_age > (
            PUBLISHING_TIMEOUT_SECONDS if is_publishing else WORKING_TIMEOUT_SECONDS
        )


def _compute_machine_id() -> str:
    """Return a hash of the host, boot and container, within which process ids are comparable."""
    identity = socket.gethostname()
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        identity += boot.read() + os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(identity.encode()):08x}"


def _is_running(process_id: int) -> bool:
    """Return False only if the process has certainly exited; always True outside POSIX."""
    if os.name != "posix":  # elsewhere, any signal terminates the process
        return True
    try:
        os.kill(process_id, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
