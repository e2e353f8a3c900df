"""Runs a CLI command: opens the engine, shows progress, translates errors, prints the result."""

import json
import signal
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import click

from ensemble_lib.cli.progress_display import LogProgress, create_progress_display
from ensemble_lib.cli.summary import format_run_summary, format_score_table
from ensemble_lib.core.dependencies import NUMERIC_MODULES, import_sql_module, require_modules
from ensemble_lib.core.redaction import redact_text
from ensemble_lib.core.settings.command_settings import UserSettings
from ensemble_lib.core.settings.export_settings import ExportSettings

if TYPE_CHECKING:
    from ensemble_lib.engines.base import Engine

OWN_PROCESS = "own process"
"""The value of click's `Context.obj` when the command is the only user of this process."""


def run_job(
    command: str,
    settings: UserSettings,
    as_json: bool,
    source: str,
    output: str,
    fitted: str | None = None,
    previous: str | None = None,
) -> None:
    """Run a command that writes `output`, and print its summary or JSON record."""
    require_modules(*NUMERIC_MODULES, "jinja2")
    from ensemble_lib.cli.process import tune_process
    from ensemble_lib.commands.execution import execute_request, load_command
    from ensemble_lib.commands.job import Request

    request = Request(
        command, settings.explicit, source, output, None, fitted, previous, settings.recipe
    )
    input_location = None if command == "demo" else source
    with ThreadPoolExecutor(1) as importer:
        # Overlap the slow import of the numeric libraries with the JVM's start.
        import_future = importer.submit(load_command, command)
        paths = (output, fitted, previous)
        with _open_session(settings.explicit, input_location, paths) as (engine, progress):
            import_future.result()
            if engine.name == "local" and click.get_current_context().obj == OWN_PROCESS:
                tune_process()
            record = execute_request(engine, progress, request).record
    _print_result(record, format_run_summary(record, redact_text(output)), as_json)


def run_evaluation(
    settings: UserSettings, as_json: bool, path: str, truth: str | None, where: str | None
) -> None:
    """Score the output at `path` and print the scores."""
    require_modules(*NUMERIC_MODULES)
    from ensemble_lib.commands.evaluate import evaluate_output

    with _open_session(settings.explicit | {"where": where}, None, [path]) as (engine, progress):
        scores = evaluate_output(engine, progress, path, truth, where)
    _print_result(scores, format_score_table(scores), as_json)


def run_export(settings: UserSettings, as_json: bool, path: str, file_name: str) -> None:
    """Write the model at `path` as SQL, and print the query's accuracy."""
    require_modules(*NUMERIC_MODULES)
    import_sql_module("sqlglot", "ensemble export")
    from ensemble_lib.commands.export import export_output

    with _open_session(settings.explicit, None, [path]) as (engine, progress):
        export_settings = ExportSettings.from_mapping(settings.explicit)
        summary = export_output(engine, progress, path, file_name, export_settings)
    headline = "Wrote {file}: a {dialect} query of {characters:,} characters on the table {table}."
    _print_result(summary, [headline.format_map(summary), summary["accuracy"]], as_json)


def _print_result(record: dict[str, Any], lines: list[str], as_json: bool) -> None:
    """Print `record` as JSON if `as_json`, or else `lines`."""
    click.echo(json.dumps(record, indent=2) if as_json else "\n".join(lines))


@contextmanager
def _open_session(
    settings: Mapping[str, Any], source: str | None, paths: Sequence[str | None]
) -> Iterator[tuple["Engine", LogProgress]]:
    """Yield an engine and a progress display; re-raise failures as redacted `EnsembleError`s."""
    from ensemble_lib.commands.engine_choice import open_engine
    from ensemble_lib.commands.failures import collect_job_secrets, to_user_error

    progress, secrets, engine = create_progress_display(), collect_job_secrets(settings), None

    def log_line(line: str) -> None:
        progress.print_line(redact_text(line, secrets))

    with ExitStack() as stack:
        try:
            engine = stack.enter_context(open_engine(settings, source, paths, progress, log_line))
            if settings.get("verbose"):
                secrets |= engine.collect_secrets()
            stack.enter_context(raise_on_signals())
            yield engine, progress
        except (Exception, KeyboardInterrupt) as error:
            failure = to_user_error(error, engine, settings)
            if settings.get("verbose") and failure.exit_code == 1:
                log_line(traceback.format_exc())
            raise failure from None


@contextmanager
def raise_on_signals() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGINT and SIGTERM, so that the job cleans up and reports why.

    Spark installs its own SIGINT handler on start, so this must be entered again afterwards.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    signals = [signal.SIGINT, signal.SIGTERM] if is_main_thread else []
    previous_handlers = [signal.signal(number, signal.default_int_handler) for number in signals]
    try:
        yield
    finally:
        for number, handler in zip(signals, previous_handlers, strict=True):
            signal.signal(number, handler)
