"""`ensemble cluster --group-by`: fit or refit each group, and assign every row."""

from typing import Any

from ensemble_lib.commands.assignment_pass import check_output, write_assignments
from ensemble_lib.commands.groups import group_records
from ensemble_lib.commands.groups.group_settings import (
    drop_absent_exclusions,
    remove_key_columns,
    split_edits,
)
from ensemble_lib.commands.groups.group_task import PreviousGroups
from ensemble_lib.commands.groups.grouped_fit import GroupedFit, GroupedFitJob
from ensemble_lib.commands.input_guard import (
    get_checked_rows,
    verify_assigned_rows,
    verify_row_count,
)
from ensemble_lib.commands.job import CommandResult, Job
from ensemble_lib.commands.persistent_settings import apply_default_drift_gate
from ensemble_lib.commands.previous_assignments import list_key_columns
from ensemble_lib.commands.previous_run import PreviousRun
from ensemble_lib.commands.repeated_ids import warn_of_repeated_ids
from ensemble_lib.commands.text_columns import record_text_columns
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.settings.edit_settings import EditSettings
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.core.settings.output_settings import GateSettings, RefitSettings
from ensemble_lib.io.model_directories import save_model
from ensemble_lib.io.reading.source import Source
from ensemble_lib.model.grouped_model import GroupedModel
from ensemble_lib.preprocessing.features.identifiers import ID
from ensemble_lib.reporting.group_runs import get_group_key, list_group_runs
from ensemble_lib.reporting.shares import get_totals


def cluster_groups(
    job: Job, source: Source, recipe: Any, previous: PreviousRun | None
) -> CommandResult:
    """As `cluster_source`, for a job with `group_by`."""
    job.given = drop_absent_exclusions(job.given, job.request.given, source.rows.schema)
    settings, table = job.resolve_settings(FitSettings), get_checked_rows(job, source)
    check_output(job, source, bool(settings.levels))
    job.resolve_settings(ColumnSettings)  # recorded in run.json
    edit_names = vars(EditSettings()).keys()
    values = {name: value for name, value in job.given.items() if name not in edit_names}
    fit_job = GroupedFitJob(table, values, job.engine.runner, job.progress, recipe=recipe)
    fit = _refit_groups(job, fit_job, previous) if previous else fit_job.fit_model()
    model = fit.model
    job.used_settings["method"] = model.settings["method"]
    if job.directories:
        save_model(model, job.directories.staged)
    with verify_assigned_rows(job, table, model.assign) as assign:
        record = write_assignments(
            job, source, model, fit.row_count, lambda: fit.record, assign, fit.id_columns
        )
    verify_row_count(fit.row_count, record)
    record = group_records.merge_group_totals(record, job.progress)
    del record["key_drift"]  # the model has every group of this input
    features = record["features"]
    left_out = dict.fromkeys(list_key_columns(job, source), ID) | features["left_out"]
    record["features"] = features | {"left_out": left_out}
    warn_of_repeated_ids(record, left_out, job.progress)
    if previous:
        record |= _compare_with_previous(job, fit, record["groups"], previous)
    job.resolve_settings(GateSettings)  # recorded in run.json, with any default gate
    record = record_text_columns(record, table.schema, model.encoder.key_columns)
    return CommandResult(record, model)


def _refit_groups(job: Job, fit_job: GroupedFitJob, previous: PreviousRun) -> GroupedFit:
    model, record = previous.model, previous.record
    assert isinstance(model, GroupedModel)
    job.resolve_settings(RefitSettings)  # recorded in run.json
    requested = job.resolve_settings(EditSettings)
    repeated = EditSettings.from_mapping(record.get("settings", {}))
    shared = {name: record[name] for name in ("recipe", "persistent") if name in record}
    if "persistent" not in shared:
        shared["persistent"] = {"max_drift": record.get("settings", {}).get("max_drift")}
    given = remove_key_columns(job.request.given, model.encoder.key_columns)
    groups = PreviousGroups(
        previous.name,
        {group.key: group for group in model.groups},
        {get_group_key(run): {"settings": {}} | run | shared for run in list_group_runs(record)},
        {name: value for name, value in given.items() if name not in vars(requested)},
        split_edits(model, requested, repeated, job.progress),
    )
    next_number = max(record.get("next_cluster", 0), int(model.numbers.max()) + 1)
    return fit_job.refit_model(model, groups, next_number)


def _compare_with_previous(
    job: Job, fit: GroupedFit, groups: list[Record], previous: PreviousRun
) -> Record:
    """Complete the lineage of `groups`, set the default drift gate; return the refit's entries."""
    assert isinstance(previous.model, GroupedModel)
    previous_numbers = set(previous.model.numbers.tolist())
    for result, group in zip(fit.groups, groups, strict=True):
        if result.group.key not in previous.model.indices_by_key:
            group["is_new"] = True
        if "lineage" not in group:
            group["lineage"] = {
                "kept": [number for number in group["clusters"] if number in previous_numbers],
                "born": [number for number in group["clusters"] if number not in previous_numbers],
                **{event: [] for event in ("split", "merged", "gone")},
                "changed_share": 0.0,
            }
        elif not result.is_drift_gated:
            group["drift"]["accepted"] = True
    replaced_share = _measure_replaced_share(groups, previous.record)
    if replaced_share or any(result.is_drift_gated for result in fit.groups):
        apply_default_drift_gate(job)
    record = group_records.summarise_refits(groups, previous.name)
    record["key_drift"] = replaced_share
    lineage = record["lineage"]
    merged = {number for merge in lineage["merged"] for number in merge["from"]}
    lineage["gone"] = sorted(
        {*lineage["gone"], *(previous_numbers - merged - {*fit.model.numbers.tolist()})}
    )
    return record | group_records.summarise_drift(groups)


def _measure_replaced_share(groups: list[Record], previous_record: Record) -> float:
    """Return the lesser of today's share in new groups and the previous share in absent ones.

    It is high if the keys have changed their format, and 0 if groups were only added.
    """
    if "rows" not in previous_record:
        return 0.0
    present = {get_group_key(group) for group in groups if group["rows"]["total"]}
    absent = [group for group in previous_record["groups"] if get_group_key(group) not in present]
    new = [group for group in groups if group.get("is_new")]

    def sum_weights(entries: list[Record]) -> float:
        return sum(get_totals(entry)["total"] for entry in entries)

    shares = (
        sum_weights(new) / sum_weights(groups),
        sum_weights(absent) / sum_weights([previous_record]),
    )
    return round(min(shares), 6)
