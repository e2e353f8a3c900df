"""Publishing and recovering an OUTPUT on in-memory HDFS and object stores."""

import itertools
import json
import signal
import threading
import time
import uuid
from itertools import count

import pytest
from memory_store import Killed, MemoryLocation, Store

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.output_settings import OutputSettings
from ensemble_lib.engines.local.local_store import LocalLocation
from ensemble_lib.io import attempts
from ensemble_lib.io.attempts import Attempt
from ensemble_lib.io.output import (
    AlreadyPublished,
    load_record,
    read_consistent_snapshot,
    recover_output,
    stage_output,
)

STORES = pytest.mark.parametrize("uri", ["hdfs://host/out", "s3a://bucket/out"])
OVERWRITE = OutputSettings(overwrite=True)


def build_files(run_id):
    record = {"written_by": "ensemble-lib", "run_id": run_id, "files": ["assignments", "run.json"]}
    job = uuid.uuid5(uuid.NAMESPACE_OID, run_id)
    parts = {
        f"/assignments/part-0000{n}-{job}-c000.snappy.parquet": run_id.encode() for n in range(2)
    }
    marks = {"/assignments/_SUCCESS": b"", "/_SUCCESS": b""}
    return {"/run.json": json.dumps(record).encode(), **parts, **marks}


def stage_files(attempt, run_id):
    for path, content in build_files(run_id).items():
        if path != "/_SUCCESS":
            (attempt.new / path[1:]).write_bytes(content)


def publish_run(output, run_id, settings=OVERWRITE):
    with stage_output(output, settings) as staged:
        staged.check_replaceable()
        stage_files(staged.attempt, run_id)
        with staged.publish_on_exit():
            pass


def assert_marks_are_valid(output):
    contents = output.read_files()
    if "/_SUCCESS" in contents:
        assert contents in [build_files(run_id) for run_id in ("old", "new", "again")]
    if "/assignments/_SUCCESS" in contents:
        runs = [content for path, content in contents.items() if "/part-" in path]
        assert len(runs) == 2 and len(set(runs)) == 1
    if output.scheme == "hdfs":
        assert not contents or "/_SUCCESS" in contents


def iterate_interrupted_outputs(uri, **fault):
    """Yield a store and its OUTPUT for each write at which publishing can stop."""
    for writes in count():
        store = Store(**fault)
        output = store.get_location(uri)
        publish_run(output, "old")
        store.after_write = lambda output=output: assert_marks_are_valid(output)
        store.writes_left = writes
        try:
            publish_run(output, "new")
        except (Killed, OSError):
            store.writes_left = float("inf")
            yield store, output
        else:
            assert writes > 8
            return


@pytest.fixture
def dead_processes(monkeypatch):
    monkeypatch.setattr(attempts, "_is_running", lambda process_id: False)


@STORES
@pytest.mark.parametrize("fails_once", [False, True])
def test_one_complete_output_is_recovered_after_any_interruption(uri, fails_once, dead_processes):
    outcomes = set()
    for store, output in iterate_interrupted_outputs(uri, fails_once=fails_once):
        if not fails_once:
            recover_output(output)
        assert output.read_files() in (build_files("old"), build_files("new"))
        outcomes.add(output.read_files() == build_files("old"))
        publish_run(output, "again")
        assert store.files == {
            uri + path: content for path, content in build_files("again").items()
        }
    assert outcomes == {True, False}


@STORES
def test_the_recovery_can_be_killed_too(uri, dead_processes):
    for store, output in iterate_interrupted_outputs(uri):
        for writes in count(3):
            store.writes_left = writes
            try:
                recover_output(output)
                break
            except Killed:
                continue
        assert output.read_files() in (build_files("old"), build_files("new"))


def test_a_deleted_partial_copy_is_never_marked(dead_processes):
    for store, output in iterate_interrupted_outputs("s3a://bucket/out"):
        store.after_write = None
        if not (output / "_SUCCESS").exists():
            output.delete()
            recover_output(output)
            assert_marks_are_valid(output)
            publish_run(output, "again")
            assert output.read_files() == build_files("again")


def test_deleted_staged_rows_are_never_marked(dead_processes):
    for store, output in iterate_interrupted_outputs("s3a://bucket/out"):
        store.after_write = None
        for uri in [uri for uri in store.files if "/new/assignments/part-00001" in uri]:
            del store.files[uri]
        recover_output(output)
        assert_marks_are_valid(output)


def test_a_run_whose_staged_rows_change_in_the_swap_fails(monkeypatch):
    output, sizes = Store().get_location("s3a://bucket/out"), itertools.count()
    monkeypatch.setattr(MemoryLocation, "get_total_size", lambda _: 1 + next(sizes))
    with pytest.raises(OSError, match="changed while they were moved"):
        publish_run(output, "new")
    assert not (output / "_SUCCESS").exists()


def test_deleted_directories_that_are_still_listed_are_ignored():
    output = Store(lingering=True).get_location("s3a://bucket/out")
    (output / "model" / "model.json").write_bytes(b"")
    output.delete()
    for run_id in ("old", "new"):
        publish_run(output, run_id)
        assert output.read_files() == build_files(run_id)


def test_an_interrupt_waits_for_the_running_copy(monkeypatch):
    copy, copies = MemoryLocation.copy_rows, []

    def copy_with_interrupt(source, target):
        copies.append(target)
        time.sleep(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.2)
        copy(source, target)

    output = Store().get_location("s3a://bucket/out")
    monkeypatch.setattr(MemoryLocation, "copy_rows", copy_with_interrupt)
    with pytest.raises(KeyboardInterrupt):
        publish_run(output, "new")
    assert output.read_files() == build_files("new") and len(copies) == 1


@STORES
def test_a_read_during_a_swap_is_retried(uri, dead_processes):
    for _, output in iterate_interrupted_outputs(uri):
        record = read_consistent_snapshot(output, lambda output=output: load_record(output))
        assert output.read_files() == build_files(record["run_id"])


@STORES
def test_a_read_never_mixes_two_runs(uri):
    output = Store().get_location(uri)
    publish_run(output, "old")

    def read_run_ids():
        if (first := load_record(output)["run_id"]) == "old":
            publish_run(output, "new")
        return first, load_record(output)["run_id"]

    assert read_consistent_snapshot(output, read_run_ids) == ("new", "new")


@STORES
def test_concurrent_runs_are_isolated(uri):
    output = Store().get_location(uri)
    with stage_output(output, OVERWRITE) as slow:
        stage_files(slow.attempt, "new")
        publish_run(output, "old")
        assert output.read_files() == build_files("old")
        with slow.publish_on_exit():
            pass
    assert output.read_files() == build_files("new")


def test_the_slower_of_two_runs_is_refused_without_overwrite():
    output = Store().get_location("hdfs://host/out")
    with stage_output(output, OutputSettings()) as slow:
        stage_files(slow.attempt, "new")
        publish_run(output, "old")
        with pytest.raises(InputError, match="--overwrite"), slow.publish_on_exit():
            pass
    assert output.read_files() == build_files("old")


def test_a_run_waits_for_one_that_is_publishing():
    output = Store().get_location("s3a://bucket/out")
    second = threading.Thread(target=publish_run, args=(output, "again"))
    with stage_output(output, OVERWRITE) as first:
        stage_files(first.attempt, "new")
        with first.publish_on_exit():
            second.start()
            time.sleep(0.2)
            assert not output.exists()
    second.join()
    assert output.read_files() == build_files("again")


@pytest.mark.parametrize(
    ("is_publishing", "heartbeat_age", "is_dead"),
    [(False, 3600, False), (False, 90_000, True), (True, 60, False), (True, 600, True)],
)
def test_an_attempt_on_another_machine_times_out_by_heartbeat_age(
    is_publishing, heartbeat_age, is_dead
):
    attempt = Attempt(Store().get_location("hdfs://host/out"), "00000000-1-00000000")
    attempt.heartbeat.write_bytes(b"")
    if is_publishing:
        attempt.claim.write_bytes(b"")
    assert attempt.is_dead(time.time() + heartbeat_age) == is_dead


def test_a_live_attempt_writes_heartbeats(monkeypatch):
    monkeypatch.setattr(attempts, "HEARTBEAT_SECONDS", 0.01)
    store, heartbeat_event = Store(), threading.Event()
    with Attempt.for_output(store.get_location("hdfs://host/out")).keep_alive():
        store.after_write = heartbeat_event.set
        assert heartbeat_event.wait(10)


def test_a_published_run_id_is_not_repeated():
    output = Store().get_location("hdfs://host/out")
    publish_run(output, "old")
    with pytest.raises(AlreadyPublished):
        publish_run(output, "new", OutputSettings(overwrite=True, run_id="old"))
    assert output.read_files() == build_files("old")


@pytest.mark.parametrize(
    ("uri", "parent_uri"),
    [
        ("file:/a/b", "file:/a"),
        ("file:/a", "file:/"),
        ("file:/", "file:/"),
        ("s3a://bucket/a", "s3a://bucket/"),
        ("s3a://bucket/", "s3a://bucket/"),
        ("hdfs://host:8020", "hdfs://host:8020"),
    ],
)
def test_a_stores_root_is_its_own_parent(uri, parent_uri):
    assert LocalLocation(uri).parent.uri == parent_uri


def test_a_failed_local_rename_copies_and_deletes_nothing(tmp_path):
    for name in ("out", "aside"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    directory = LocalLocation.from_path(str(tmp_path))
    with pytest.raises(OSError):
        (directory / "out").rename(directory / "aside")
    assert sorted(path.read_text() for path in tmp_path.glob("*/*")) == ["aside", "out"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"": b"text"}, "is a file"),
        ({"/thesis.tex": b"text"}, "not an ensemble-lib output"),
        ({"/run.json": b'{"written_by": "another tool"}'}, "not an ensemble-lib output"),
        (build_files("old") | {"/notes.txt": b"text"}, "notes.txt"),
        (build_files("old") | {"/notes.crc": b"text"}, "notes.crc"),
        (build_files("old") | {"/assignments/assignments.xlsx": b"text"}, "assignments.xlsx"),
        (build_files("old") | {"/assignments/part-00001-mine.parquet": b"text"}, "mine.parquet"),
        (build_files("old") | {"/assignments/charts/a.png": b"text"}, "assignments/charts"),
    ],
)
def test_overwrite_never_deletes_foreign_files(files, message):
    uri = "hdfs://host/out"
    before = {uri + path: content for path, content in files.items()}
    store = Store(dict(before))
    with pytest.raises(InputError, match=message):
        publish_run(store.get_location(uri), "new")
    assert store.files == before
