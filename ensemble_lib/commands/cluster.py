"""`ensemble cluster`: fit a model, save it, and assign every row."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from ensemble_lib.commands.assignment_pass import (
    RareClustersFound,
    check_output,
    discard_staged_files,
    write_assignments,
)
from ensemble_lib.commands.fit_job import FitJob
from ensemble_lib.commands.groups.group_settings import inherit_job_settings, require_same_grouping
from ensemble_lib.commands.groups.grouped_run import cluster_groups
from ensemble_lib.commands.groups.key_parsing import read_keyed_input
from ensemble_lib.commands.hint_column import drop_absent_hint_column
from ensemble_lib.commands.input_guard import (
    get_checked_rows,
    verify_assigned_rows,
    verify_row_count,
)
from ensemble_lib.commands.job import CommandResult, Job
from ensemble_lib.commands.persistent_settings import inherit_persistent_settings
from ensemble_lib.commands.previous_assignments import (
    hide_id_column,
    list_key_columns,
    resolve_id_column,
)
from ensemble_lib.commands.previous_run import PreviousRun
from ensemble_lib.commands.refit import inherit_run_settings, refit_previous_run
from ensemble_lib.commands.repeated_ids import list_id_columns, warn_of_repeated_ids
from ensemble_lib.commands.text_columns import record_text_columns
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.settings.edit_settings import EditSettings
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.core.tasks import limit_to_one_thread
from ensemble_lib.engines.rows import Rows
from ensemble_lib.fitting.fit_result import Fit
from ensemble_lib.fitting.hint_matching import build_hint_record
from ensemble_lib.io.model_directories import save_model
from ensemble_lib.io.reading.consistency import require_unchanged
from ensemble_lib.io.reading.source import Source
from ensemble_lib.model.feature_model import RECIPE
from ensemble_lib.model.grouped_model import GroupedModel
from ensemble_lib.preprocessing.features.identifiers import ID
from ensemble_lib.reporting.explanation.cluster_explanation import explain_fit
from ensemble_lib.reporting.history import extend_history


def run_cluster(job: Job) -> CommandResult:
    """Inherit the settings of `--previous`, if any, then read and cluster INPUT.

    Raises InputError if the previous run used a `Recipe` and neither a recipe nor a method is
    given.
    """
    recipe, decimal_mark = job.request.recipe, None
    previous, persistent = job.load_previous_run(), {}
    if not EditSettings.from_mapping(job.given).is_empty and previous is None:
        raise InputError(
            "--rename, --merge and --split edit the clusters of a previous run; name an existing "
            "one in --previous."
        )
    if previous:
        require_same_grouping(previous, job.given)
        model = (
            previous.model if isinstance(previous.model, GroupedModel) else previous.feature_model
        )
        if recipe is None and "method" not in job.given:
            recipe = previous.record.get("recipe")
            if recipe is None and model.settings.get("method") == RECIPE:
                raise InputError(
                    f"{previous.name} was fitted with a Recipe, which it does not store; give that "
                    "recipe again, or name a --method."
                )
        if isinstance(model, GroupedModel):
            inherited = inherit_job_settings(model, previous.record, job.given)
        else:
            inherited = inherit_run_settings(previous, job.given)
        job.given = previous.read_settings | inherited
        job.previous_record, decimal_mark = previous.record, previous.decimal_mark
        persistent = inherit_persistent_settings(job, previous.record)
        persistent["history"] = extend_history(previous.record)
    columns = job.resolve_settings(ColumnSettings)
    text_columns = columns.text_columns
    if previous and columns.group_by:  # each group has inherited categories of its own
        text_columns += tuple(previous.record.get("read", {}).get("categorical", ()))
    source = read_keyed_input(job, columns.group_by, text_columns, decimal_mark)
    source = hide_id_column(job, source)
    schema, hint_column = source.rows.schema, job.given.get("hints")
    job.given = drop_absent_hint_column(job.given, job.request.given, schema, job.progress)
    with require_unchanged(source.check_unchanged):
        if columns.group_by:
            result = cluster_groups(job, source, recipe, previous)
        else:
            result = cluster_source(job, source, recipe, previous)
    job.used_settings["hints"] = hint_column  # the next refit inherits it even if it was absent
    return result._replace(record=result.record | build_recipe_record(recipe) | persistent)


def build_recipe_record(recipe: Any) -> Record:
    """Return the run.json entry of a recipe from TOML; one given as an object has none."""
    return {"recipe": recipe} if isinstance(recipe, Mapping) else {}


def cluster_source(
    job: Job, source: Source, recipe: Any, previous: PreviousRun | None = None
) -> CommandResult:
    """Fit or refit a model on `source`, and stage it with the assignments.

    `recipe` is as in `Request`. With `previous`, matching clusters keep their numbers.
    """
    # Most tables have no rare cluster, so the assignment pass doubles as the search for one.
    warning_count = len(job.progress.warnings)
    try:
        return _fit_and_assign(job, source, recipe, previous, defers_search=True)
    except RareClustersFound:
        discard_staged_files(job)
    job.inherited_names = {}
    del job.progress.warnings[warning_count:]
    return _fit_and_assign(job, source, recipe, previous, defers_search=False)


def _fit_and_assign(
    job: Job, source: Source, recipe: Any, previous: PreviousRun | None, defers_search: bool
) -> CommandResult:
    settings, table = job.resolve_settings(FitSettings), get_checked_rows(job, source)
    check_output(job, source, bool(settings.levels))
    job.resolve_settings(ColumnSettings)  # recorded in run.json
    if previous:
        fit, refit_record = refit_previous_run(job, previous, table, recipe, defers_search)
    else:
        fit_job = FitJob(table, job.given, job.engine.runner, job.progress, recipe=recipe)
        fit = fit_job.fit_model(defers_search=defers_search)
        refit_record = {"next_cluster": fit.model.k}
    job.used_settings["method"] = fit.model.settings["method"]
    if job.directories:
        save_model(fit.model, job.directories.staged)
    refit_record |= build_hint_record(fit, job.progress)
    record = _explain_and_assign(job, source, table, fit)
    fit = _complete_features(fit, resolve_id_column(job, source), previous, refit_record)
    record = record_text_columns(record | fit.record | refit_record, table.schema)
    return CommandResult(record, fit.model, fit)


def _complete_features(
    fit: Fit, id_column: str | None, previous: PreviousRun | None, refit_record: Record
) -> Fit:
    """Add the id to the fit's `features`, and the columns that a warm start still ignores."""
    features = fit.record["features"]
    if id_column:
        features = features | {"left_out": {id_column: ID} | features["left_out"]}
    ignored = previous and previous.record.get("features", {}).get("uninformative")
    if ignored and refit_record["refit"] != "afresh":
        features = features | {"uninformative": ignored}
    return replace(fit, record=fit.record | {"features": features})


def _explain_and_assign(job: Job, source: Source, table: Rows, fit: Fit) -> Record:
    """Explain the clusters and run the assignment pass; return the run.json entries of both."""
    left_out = dict.fromkeys(list_key_columns(job, source), ID) | fit.record["features"]["left_out"]
    used = fit.model.encoder.columns
    left_out = {name: reason for name, reason in left_out.items() if name not in used}
    known_ids = [entry["column"] for entry in (job.previous_record or {}).get("repeated_ids", ())]
    schema = source.rows_with_raw_text.schema
    id_columns = list_id_columns(schema, left_out, fit.sample.rows, known_ids)
    with limit_to_one_thread(), ThreadPoolExecutor(1) as executor:
        with job.progress.time_stage("explain"):
            explanations = executor.submit(explain_fit, fit)
            # A driver is idle during the pass, so the two overlap; local threads share the GIL.
            if not job.engine.is_distributed:
                explanations.result()
        with verify_assigned_rows(job, table, fit.model.assign) as assign:
            record = write_assignments(
                job,
                source,
                fit.model,
                fit.sample.n_rows,
                explanations.result,
                assign,
                id_columns,
                fit.pending_search,
            )
    verify_row_count(fit.sample.n_rows, record)
    warn_of_repeated_ids(record, left_out, job.progress)
    return record
