"""The steps of every job: check the output, run the command, apply the gates, and publish."""

import platform
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from importlib import import_module
from typing import NamedTuple

from ensemble_lib import __version__
from ensemble_lib.commands.failures import to_user_error
from ensemble_lib.commands.gates import enforce_gates, evaluate_gates
from ensemble_lib.commands.job import Command, CommandResult, Job, JobDirectories, Request
from ensemble_lib.core.dependencies import get_distribution_name, get_installed_version
from ensemble_lib.core.errors import EnsembleError, InputError
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.redaction import redact_settings, redact_text
from ensemble_lib.core.settings.output_settings import (
    SIGNATURE,
    AssignmentSettings,
    GateSettings,
    OutputSettings,
)
from ensemble_lib.core.settings.read_settings import CATALOG_PREFIX
from ensemble_lib.engines.base import Engine
from ensemble_lib.engines.rows import Rows
from ensemble_lib.engines.store import Location
from ensemble_lib.io import output as outputs
from ensemble_lib.io.output import REPORT_FILE, check_no_overlap
from ensemble_lib.io.reading.input_reader import as_spark_engine
from ensemble_lib.model.label_model import AnyModel

RECORD_FORMAT = 1
_LIBRARIES = ("numpy", "scipy", "sklearn", "pyarrow")


class Outcome(NamedTuple):
    """A finished job. Only `record` and `output` are set if its `--run-id` was published before."""

    record: Record
    output: Location | None = None
    model: AnyModel | None = None
    render_report: Callable[[], str] | None = None
    assignments: Rows | None = None


def load_command(name: str) -> Command:
    """Import the module `name` of this package, and return its function `run_<name>`."""
    return getattr(import_module(f"{__package__}.{name}"), f"run_{name}")


def execute_request(engine: Engine, progress: Progress, request: Request) -> Outcome:
    """Run the command and publish what it stages; on failure leave OUTPUT unchanged.

    A failure is re-raised and written to the failure file beside OUTPUT, which a success deletes;
    an input error is written only if the run has an id, replaces a run or hides its exit code. A
    repeated run id only warns and returns the published record. Without OUTPUT, nothing is written.
    """
    job = Job(engine, progress, request, request.given)
    settings = OutputSettings.from_mapping(request.given)
    status: Record = {"command": request.command, "run_id": settings.run_id}
    if request.output is None:
        return _run_in_memory(job, status)
    inputs = _list_input_locations(engine, request)
    output = _locate_output(engine, request, request.output, inputs)
    is_replacing = False
    try:
        with outputs.stage_output(output, settings) as staging:
            job.previous_record = outputs.read_consistent_snapshot(
                output, staging.check_replaceable
            )
            attempt = staging.attempt
            job.directories = JobDirectories(output, attempt.new, attempt.directory / "scratch")
            is_replacing = job.previous_record is not None
            try:
                outcome = _stage_and_publish(job, staging, status, inputs)
            except KeyboardInterrupt:
                engine.cancel_tasks()  # or its tasks would keep writing during the clean-up
                raise
    except outputs.AlreadyPublished as published:
        progress.warn(f"Run {settings.run_id!r} was published before, so nothing has changed.")
        outcome = Outcome(published.record, output)
        if outputs.read_failed_run_id(output) != settings.run_id:  # keep another run's failure file
            return outcome
    except BaseException as error:
        failure = to_user_error(error, engine, request.given)
        # An input error writes no failure file, unless a scheduler could then assume success.
        if failure.exit_code != 2 or is_replacing or settings.run_id or engine.hides_exit_code():
            cause = {"exit_code": failure.exit_code, "reason": str(failure)}
            with suppress(OSError):
                outputs.write_json(
                    outputs.get_failure_file(output), cause | {"time": _get_timestamp()} | status
                )
        raise
    outputs.get_failure_file(output).delete(recursive=False)
    return outcome


def _locate_output(engine: Engine, request: Request, path: str, inputs: list[Location]) -> Location:
    """Resolve OUTPUT; raise InputError if it is a catalog table or overlaps what the job reads."""
    if path.startswith(CATALOG_PREFIX):
        raise InputError("OUTPUT is a directory; name a catalog table with --output-table as well.")
    output = engine.resolve_location(path).resolve_symlinks()
    check_no_overlap(output, inputs, "the input")
    if isinstance(request.fitted, str):
        check_no_overlap(output, [engine.resolve_location(request.fitted)], "the fitted output")
    return output


def _list_input_locations(engine: Engine, request: Request) -> list[Location]:
    """Return the locations of INPUT. A glob is included too, as it may match more files later."""
    if request.rows is not None or request.command == "demo":
        return []
    if (source := request.source).startswith(CATALOG_PREFIX):
        return as_spark_engine(engine).list_table_directories(source)
    try:
        pattern = engine.resolve_location(source)
    except InputError:  # not a file system: a database, or an error that the reader reports
        return []
    return [pattern] if pattern.exists() else [pattern, *pattern.glob()]


def _run_in_memory(job: Job, status: Record) -> Outcome:
    """Run a job that has no OUTPUT; its report is rendered on demand.

    Raises InputError if `output_table` is set.
    """
    if AssignmentSettings.from_mapping(job.given).output_table:
        raise InputError("--output-table is written from the rows staged for OUTPUT; name one too.")
    result = _run_with_gates(job, status)
    record = _build_record(job, result.record, status, None, [])
    render_report = partial(_render_report, record, result)
    return Outcome(record, None, result.model, render_report, job.assignments)


def _run_with_gates(job: Job, status: Record) -> CommandResult:
    """Run the command, and raise GateError if a gate fails.

    The gate results and their inputs are added to `status`, for the failure file.
    """
    job.resolve_settings(OutputSettings)  # recorded in run.json
    for warning in job.engine.prepare_workers(job.directories and job.directories.scratch.parent):
        job.progress.warn(warning)
    result = load_command(job.request.command)(job)
    record, limits = result.record, GateSettings.from_mapping(job.given)
    if gates := evaluate_gates(limits, record, job.previous_record, job.progress):
        record["gates"] = gates
        keys = "gates", "rows", "weights", "drift", "lineage", "migration"
        status |= {key: record[key] for key in keys if key in record}
        enforce_gates(gates, record.get("drift", {}).get("changes"), record.get("key_drift", 0))
    return result


def _stage_and_publish(
    job: Job, staging: outputs.Staging, status: Record, inputs: list[Location]
) -> Outcome:
    """Run the command, stage run.json and the report, and publish OUTPUT and `--output-table`.

    Raises EnsembleError if the job continues OUTPUT and another run published it meanwhile.
    """
    record_at_start = job.previous_record
    staged, output = staging.attempt.new, staging.attempt.output
    settings = AssignmentSettings.from_mapping(job.given)
    if settings.output_table:
        job.output_table = as_spark_engine(job.engine).get_output_table(
            settings, job.request.source
        )
    if table := job.output_table:
        table.check_writable(staging.settings.overwrite, inputs)
    result = _run_with_gates(job, status)
    if table:
        result.record["table"] = {"name": table.name, "partition": table.partition}
    files = [*staged.list_names(), outputs.RECORD_FILE]
    if "clusters" in result.record:
        files.append(REPORT_FILE)
    record = _build_record(job, result.record, status, record_at_start, sorted(files))
    page = ""
    if REPORT_FILE in files:
        with job.progress.time_stage("report"):
            page = _render_report(record, result)
            (staged / REPORT_FILE).write_bytes(page.encode())
    record["seconds"] = dict(job.progress.seconds)
    outputs.write_json(staged / outputs.RECORD_FILE, record)
    with job.progress.time_stage("publish"), staging.publish_on_exit() as current_record:
        if job.continues_output and current_record != record_at_start:
            raise EnsembleError(
                f"Another run published {output} meanwhile, and may have given our cluster "
                "numbers another meaning; run again."
            )
        # The table comes first: a retry of this --run-id does nothing once OUTPUT exists.
        if table and job.assignments is not None:
            table.write(as_spark_engine(job.engine).to_frame(job.assignments))
    return Outcome(record, output, result.model, lambda: page, job.lazy_assignments)


def _build_record(
    job: Job, entries: Record, status: Record, replaced: Record | None, files: list[str]
) -> Record:
    """Return run.json: the command's `entries` and the job's metadata, with secrets redacted.

    `replaced` is the record of the run that this one overwrites.
    """
    versions = {"ensemble-lib": __version__, "python": platform.python_version()}
    library_versions = {
        get_distribution_name(name): get_installed_version(name) for name in _LIBRARIES
    }
    return outputs.normalise_json(
        {
            "written_by": SIGNATURE,
            "format": RECORD_FORMAT,
            "command": status["command"],
            "run_id": status["run_id"],
            "earlier_run_ids": outputs.get_run_ids(replaced),
            "finished": _get_timestamp(),
            "engine": job.engine.name,
            "versions": versions | job.engine.get_versions() | library_versions,
            "input": redact_text(job.request.source),
            "settings": redact_settings(job.used_settings),
            **entries,
            "files": files,
            "warnings": [redact_text(warning) for warning in job.progress.warnings],
            "seconds": job.progress.seconds,
        }
    )


def _render_report(record: Record, result: CommandResult) -> str:
    """Return the report's HTML; its modules are imported only here, on first use."""
    from ensemble_lib.reporting.report.page import render_report

    return render_report(record, result.fit)


def _get_timestamp() -> str:
    """Return the current UTC time in ISO 8601."""
    return datetime.now(UTC).isoformat(timespec="seconds")
