"""`cluster`, `predict` and `evaluate`: the commands as Python functions."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from ensemble_lib.api.run import Run
from ensemble_lib.api.table_conversion import InputData
from ensemble_lib.commands.engine_choice import open_engine
from ensemble_lib.commands.execution import execute_request
from ensemble_lib.commands.failures import to_user_error
from ensemble_lib.commands.job import Request
from ensemble_lib.commands.previous_run import PreviousRun
from ensemble_lib.core.dependencies import require_modules
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.command_settings import resolve_user_settings
from ensemble_lib.core.settings.parameter_names import (
    replace_flags_with_parameters,
    translate_flags_in_errors,
)
from ensemble_lib.engines.base import Engine

PathArgument = str | os.PathLike[str]


def cluster(
    data: Any,
    output: PathArgument | None = None,
    *,
    previous: Run | PathArgument | None = None,
    config: PathArgument | None = None,
    **settings: Any,
) -> Run:
    """Cluster a table, as `ensemble cluster` does.

    `data` is a path, or a pandas, Polars, Arrow or Spark table. With an `output` the job writes
    that directory; without one it writes nothing. `previous` is a previous run or its OUTPUT, whose
    features, settings and cluster numbers are inherited. Every setting is a keyword, and overrides
    the TOML file `config`; `method` may be a `Recipe`.

    Bad input raises `InputError`, and a failed gate `GateError`.
    """
    return _run_command("cluster", data, output, None, previous, config, settings)


def predict(
    run: Run | PathArgument,
    data: Any,
    output: PathArgument | None = None,
    *,
    previous: Run | PathArgument | None = None,
    config: PathArgument | None = None,
    **settings: Any,
) -> Run:
    """Assign `data` with the model of `run`, a `Run` or its OUTPUT; otherwise as `cluster`."""
    return _run_command("predict", data, output, run, previous, config, settings)


def evaluate(
    run: Run | PathArgument, truth: str | None = None, *, where: str | None = None, **settings: Any
) -> dict[str, Any]:
    """Return the scores of `ensemble evaluate --json`; `truth` names the column of classes.

    Raises `InputError` for `where` on a local run without an `output`.
    """
    from ensemble_lib.commands import evaluate as evaluate_command

    given = resolve_user_settings("evaluate", settings, None).explicit | {"where": where}
    if isinstance(run, Run) and not (where and run._engine.name != "spark"):
        with _open_session(given, None, [], run._engine) as (engine, progress):
            return evaluate_command.evaluate_rows(
                engine,
                progress,
                run._get_assigned_rows(),
                run.record,
                run._to_previous_run(),
                truth,
                where,
            )
    if isinstance(run, Run) and run.output is None:
        raise InputError(
            "`where` needs Spark; make the run with an `output`, or with engine='spark'."
        )
    path = str(run._require_own_output()) if isinstance(run, Run) else os.path.expanduser(run)
    with _open_session(given, None, [path]) as (engine, progress):
        return evaluate_command.evaluate_output(engine, progress, path, truth, where)


def _run_command(
    command: str,
    table: Any,
    output: PathArgument | None,
    fitted: Run | PathArgument | None,
    previous: Run | PathArgument | None,
    config: PathArgument | None,
    settings: Mapping[str, Any],
) -> Run:
    """Parse the arguments of `cluster` or `predict`, open an engine, and execute the command."""
    data = InputData.from_value(table)
    given, recipe = resolve_user_settings(command, settings, config)
    path = None if output is None else os.path.expanduser(output)
    request = Request(
        command,
        given,
        data.name,
        path,
        None,
        _resolve_run_argument(fitted, path),
        _resolve_run_argument(previous, path),
        recipe,
    )
    source = data.value if data.kind == "path" else None
    table_engine = None
    if data.kind == "Spark":
        if given.get("engine") == "local":
            raise InputError("A Spark table needs Spark; leave `engine` out.")
        require_modules("pyspark")
        from ensemble_lib.engines.spark.spark_engine import SparkEngine

        table_engine = SparkEngine(data.value.sparkSession)
    paths = path, request.fitted, request.previous
    with _open_session(given, source, paths, table_engine) as (engine, progress):
        if data.is_in_memory and given.get("where"):
            data = data.filter_rows(engine, given["where"])
        request = replace(
            request,
            rows=data.to_rows(engine),
            key_columns=tuple(data.key_columns.values()),
            is_filtered=data.is_in_memory,
        )
        run = Run(execute_request(engine, progress, request), engine, data)
        if data.is_in_memory:
            run.assignments  # noqa: B018 - cache it, as the caller may modify the table later
    return run


def _resolve_run_argument(
    run: Run | PathArgument | None, output: str | None
) -> str | PreviousRun | None:
    """Return a run or path argument as `Request` takes it; None stays None.

    A run stored at `output` is returned as its path, so that the job's overwrite checks apply.
    """
    if not isinstance(run, Run):
        return run if run is None else os.path.expanduser(run)
    if (
        output
        and run.output
        and run.output == str(run._engine.resolve_location(output).resolve_symlinks())
    ):
        return run.output
    return run._to_previous_run()


@contextmanager
def _open_session(
    given: Mapping[str, Any],
    source: str | None,
    paths: Sequence[object],
    engine: Engine | None = None,
) -> Iterator[tuple[Engine, Progress]]:
    """Yield an engine and a progress log; translate errors, and emit the warnings on exit.

    A Spark session that is started here keeps running, as the result may need it.
    """
    progress = Progress()
    with translate_flags_in_errors({}), ExitStack() as stack:
        try:
            engine = engine or stack.enter_context(
                open_engine(given, source, paths, progress, stop=False)
            )
            yield engine, progress
        except Exception as error:
            failure = to_user_error(error, engine, given)
            raise failure from (error if failure.exit_code == 1 else None)
    for warning in progress.warnings:
        warnings.warn(replace_flags_with_parameters(warning, {}), stacklevel=5)
