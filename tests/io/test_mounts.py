"""Publishing to a `file:` OUTPUT on mounts that do not rename directories atomically."""

import itertools
import json
import os
from contextlib import suppress

import pytest
from memory_store import Killed
from mock_mount import MOUNT_TYPES, MockMount

from ensemble_lib.cli.main import main
from ensemble_lib.core.settings.output_settings import OutputSettings
from ensemble_lib.engines.local.local_store import LocalLocation
from ensemble_lib.engines.local.local_table import PART_FILE_NAME
from ensemble_lib.io import attempts
from ensemble_lib.io.attempts import Attempt
from ensemble_lib.io.output import recover_output, stage_output

pytestmark = pytest.mark.slow

UNLIMITED = float("inf")


@pytest.fixture(autouse=True)
def dead_processes(monkeypatch):
    monkeypatch.setattr(attempts, "_is_running", lambda process: False)


def build_files(run_id):
    """Runs `old` and `new` have files of equal names and sizes."""
    record = {"written_by": "ensemble-lib", "run_id": run_id, "files": ["assignments", "run.json"]}
    return {
        "run.json": json.dumps(record).encode(),
        f"assignments/{PART_FILE_NAME}": run_id.encode(),
        "assignments/_SUCCESS": b"",
        "_SUCCESS": b"",
    }


def read_files(directory):
    files = (path for path in directory.path.rglob("*") if path.is_file())
    return {path.relative_to(directory.path).as_posix(): path.read_bytes() for path in files}


def write_files(directory, files):
    for path, content in files.items():
        (directory / path).write_bytes(content)


def publish_run(output, run_id):
    with stage_output(output, OutputSettings(overwrite=True)) as staged:
        staged.check_replaceable()
        write_files(staged.attempt.new, build_files(run_id))
        with staged.publish_on_exit():
            pass


def assert_marks_are_valid(output):
    if (output / "_SUCCESS").exists():
        assert read_files(output) in map(build_files, ("old", "new"))
    if (output / "assignments" / "_SUCCESS").exists():
        assert (output / "assignments" / PART_FILE_NAME).read_bytes() in (b"old", b"new")


def iterate_interrupted_outputs(mount, tmp_path, has_old_run=True):
    """Yield an OUTPUT for each change at which publishing can stop."""
    for change_count in itertools.count():
        output = LocalLocation.from_path(str(tmp_path / str(change_count) / "out"))
        write_files(output, build_files("old") if has_old_run else {})
        mount.remaining_changes = change_count
        with suppress(Killed, OSError):
            publish_run(output, "new")
        if 0 < mount.remaining_changes < UNLIMITED:
            assert change_count > 20
            mount.remaining_changes = UNLIMITED
            return
        mount.remaining_changes = UNLIMITED
        assert_marks_are_valid(output)
        yield output


def install_mount(monkeypatch, mount_type, **options):
    mount = MockMount(mount_type, **options)
    mount.patch_file_operations(monkeypatch)
    return mount


@pytest.mark.parametrize("fails_once", [False, True])
@pytest.mark.parametrize("mount_type", MOUNT_TYPES)
def test_one_complete_output_remains_after_any_interruption(
    tmp_path, monkeypatch, mount_type, fails_once
):
    mount, run_ids = install_mount(monkeypatch, mount_type, fails_once=fails_once), set()
    for output in iterate_interrupted_outputs(mount, tmp_path):
        if not fails_once:
            recover_output(output)
        run_id = json.loads((output / "run.json").read_bytes())["run_id"]
        assert read_files(output) == build_files(run_id)
        run_ids.add(run_id)
        with stage_output(output, OutputSettings()):
            pass
        assert read_files(output) == build_files(run_id) and output.parent.list_names() == ["out"]
    assert run_ids == {"old", "new"}


@pytest.mark.parametrize("mount_type", MOUNT_TYPES)
def test_recovery_can_be_killed_after_each_change(tmp_path, monkeypatch, mount_type):
    mount = install_mount(monkeypatch, mount_type)
    for output in iterate_interrupted_outputs(mount, tmp_path):
        # Each recovery is killed one change later than the one before, whose state it inherits.
        for change_count in itertools.count():
            mount.remaining_changes = change_count
            with suppress(Killed):
                recover_output(output)
                break
            assert_marks_are_valid(output)
        mount.remaining_changes = UNLIMITED
        assert read_files(output) in map(build_files, ("old", "new"))


def test_killed_first_run_does_not_block_the_next(tmp_path, monkeypatch):
    mount = install_mount(monkeypatch, "s3fs")
    for output in iterate_interrupted_outputs(mount, tmp_path, has_old_run=False):
        publish_run(output, "new")
        assert read_files(output) == build_files("new")


def test_recovery_keeps_a_file_that_the_user_added_after_the_kill(tmp_path, monkeypatch):
    mount = install_mount(monkeypatch, "s3fs")
    for output in iterate_interrupted_outputs(mount, tmp_path):
        write_files(output, {"notes.txt": b"notes"})
        recover_output(output)
        expected = [build_files(run_id) | {"notes.txt": b"notes"} for run_id in ("old", "new")]
        assert read_files(output) in expected


def test_swap_interrupted_in_a_previous_release_is_rolled_back(tmp_path):
    attempt = Attempt.for_output(output := LocalLocation.from_path(str(tmp_path / "out")))
    write_files(attempt.old, build_files("old"))
    write_files(attempt.new, build_files("new"))
    attempt.claim.write_bytes(b"")
    recover_output(output)
    assert read_files(output) == build_files("old")


@pytest.mark.parametrize("operation", ["overwrite", "delete"])
def test_unusable_mount_is_rejected_before_the_fit(tmp_path, monkeypatch, capsys, operation):
    (source := tmp_path / "input.csv").write_text("x\n1\n2\n")
    monkeypatch.setattr("ensemble_lib.commands.execution._run_with_gates", pytest.fail)
    install_mount(monkeypatch, "mountpoint", **{f"allows_{operation}": False})
    assert main(["cluster", str(source), str(tmp_path / "out")]) == 2
    assert f"refuses to {operation} a file" in capsys.readouterr().err


def test_mount_that_refuses_chmod_is_usable(tmp_path, monkeypatch):
    def refuse_call(*_, **__):
        raise OSError("Operation not supported")

    install_mount(monkeypatch, "mountpoint")
    monkeypatch.setattr(os, "chmod", refuse_call)
    monkeypatch.setattr(os, "chown", refuse_call)
    output = LocalLocation.from_path(str(tmp_path / "out"))
    for run_id in ("old", "new"):
        publish_run(output, run_id)
        assert read_files(output) == build_files(run_id)
