"""The fit of all groups, which the `cluster` command and both estimators share."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from ensemble_lib.commands.fit_job import FitJob, FitSummary
from ensemble_lib.commands.groups import group_records
from ensemble_lib.commands.groups.group_numbers import NumberShift, combine_levels
from ensemble_lib.commands.groups.group_settings import (
    LEFT_OUT_REASON,
    MAX_GROUPS,
    remove_key_columns,
    resolve_key_columns,
)
from ensemble_lib.commands.groups.group_task import (
    FailedGroup,
    GroupFit,
    GroupOutcome,
    GroupTask,
    PreviousGroups,
    SkippedGroup,
)
from ensemble_lib.commands.groups.unfitted_groups import ABSENT, build_unfitted_group
from ensemble_lib.commands.repeated_ids import MAX_ID_COLUMNS
from ensemble_lib.commands.reserved_columns import is_same_column
from ensemble_lib.core.arrays import Floats
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.quoting import format_truncated_list
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.shuffle import KeyLimit
from ensemble_lib.core.strata import Strata, get_row_count, map_strata, with_schema
from ensemble_lib.core.tables import Table
from ensemble_lib.core.tasks import TaskRunner, limit_to_one_thread
from ensemble_lib.fitting.fit_result import Fit
from ensemble_lib.fitting.pipeline import summarise_fit
from ensemble_lib.fitting.refit.pending_columns import CONSTANT, EMPTY
from ensemble_lib.model.feature_model import RECIPE
from ensemble_lib.model.group_keys import (
    GroupKey,
    compute_sort_key,
    factorise_keys,
    format_group_label,
)
from ensemble_lib.model.grouped_model import GroupedEncoder, GroupedModel, require_key_type
from ensemble_lib.preprocessing.features.candidate_columns import (
    list_candidate_columns,
    select_columns,
)
from ensemble_lib.preprocessing.features.coders import Coder

MAX_LISTED_FAILURES = 10


class GroupedFit(NamedTuple):
    model: GroupedModel
    record: Record
    """The run.json entries that need no assignment pass, with the clusters' explanations."""
    groups: list[GroupFit]
    """With their final numbers, in the order of `model.groups`."""
    row_count: int

    @property
    def id_columns(self) -> list[str]:
        """The columns that are ids in some group, and a feature in none."""
        names = dict.fromkeys(name for group in self.groups for name in group.id_columns)
        left_out = self.record["features"]["left_out"]
        return [name for name in names if name in left_out][:MAX_ID_COLUMNS]


class GroupedFitJob:
    """As `FitJob`, for `values` that have `group_by`."""

    def __init__(
        self,
        table: Table,
        values: Mapping[str, Any],
        runner: TaskRunner,
        progress: Progress,
        *,
        recipe: Any = None,
        appended_weight_column: str | None = None,
    ) -> None:
        self.table, self.progress = table, progress
        self.columns = ColumnSettings.from_mapping(values)
        keys = resolve_key_columns(self.columns, table.schema)
        key_types = tuple(require_key_type(table.schema.field(name)) for name in keys)
        # The settings are resolved once against the whole table, so that errors precede the pass.
        self.table_job = table_job = FitJob(
            table,
            {**values, "exclude": (*self.columns.exclude, *keys)},
            runner,
            progress,
            recipe=recipe,
            appended_weight_column=appended_weight_column,
        )
        self.selection = select_columns(table_job.schema, table_job.columns)
        self.task = GroupTask(
            GroupedEncoder([], key_columns=tuple(keys), key_types=key_types),
            remove_key_columns({**values, "method": table_job.settings.method}, keys),
            table_job.recipe,
            table_job.weight_column,
            appended_weight_column,
            frozenset(name.casefold() for name in self.selection.candidates),
        )

    def fit_model(self) -> GroupedFit:
        """Fit each group."""
        return self._fit_groups(self.task, None, 0)

    def refit_model(
        self, model: GroupedModel, previous: PreviousGroups, next_number: int
    ) -> GroupedFit:
        """Refit each group of `model`, and fit new ones, with numbers from `next_number`."""
        return self._fit_groups(replace(self.task, previous=previous), model, next_number)

    def build_summary(self, fit: GroupedFit, parameter_names: Mapping[str, str]) -> FitSummary:
        """As `FitJob.build_summary`; a centre is NaN in the features that its group lacks."""
        with self.progress.time_stage("explain"):
            entries = self.table_job.describe_clusters(
                fit.model, fit.record, fit.id_columns, fit.row_count
            )
        record = summarise_fit(cast(Fit, fit), self.progress) | entries
        return FitSummary.from_record(_combine_centres(fit), record, self.progress, parameter_names)

    def _fit_groups(
        self, task: GroupTask, previous: GroupedModel | None, next_number: int
    ) -> GroupedFit:
        with self.progress.time_stage("fit groups"), limit_to_one_thread():
            outcomes, row_count = self._run_tasks(task, previous)
        if previous and not task.values.get("afresh"):
            absent = [group.key for group in previous.groups if group.key not in outcomes]
            kept = absent[: MAX_GROUPS - len(outcomes)]
            outcomes |= dict.fromkeys(kept, ABSENT)
            if dropped_count := len(absent) - len(kept):
                self.progress.warn(
                    f"The models of {dropped_count:,} absent groups were dropped, to stay within "
                    f"{MAX_GROUPS:,} groups."
                )
        fits = []
        for key in sorted(outcomes, key=compute_sort_key):
            fit = outcomes[key]
            if isinstance(fit, SkippedGroup):
                fit = build_unfitted_group(task, key, fit)
            shift = NumberShift(next_number)
            group, record = shift.apply_to_group(fit.group), shift.apply_to_record(fit.record)
            fits.append(fit._replace(group=group, record=record))
            next_number += fit.new_count
        model, runs = self._build_model(fits, previous), [fit.record for fit in fits]
        group_records.report_group_warnings(runs, self.progress)
        left_out = {n: text for n, text in self.selection.left_out.items() if text != "excluded"}
        left_out |= dict.fromkeys(model.encoder.key_columns, LEFT_OUT_REASON)
        record = group_records.flatten_group_runs(runs) | {
            "k": model.k,
            "verdict": group_records.summarise_verdicts(runs),
            "features": group_records.summarise_features(runs, model.encoder, left_out),
            "next_cluster": next_number,
        }
        return GroupedFit(model, record, fits, row_count)

    def _run_tasks(
        self, task: GroupTask, previous: GroupedModel | None
    ) -> tuple[dict[GroupKey, GroupFit | SkippedGroup], int]:
        """Return each group's outcome and the row count; raise if there is nothing to cluster."""
        keys = task.encoder.key_columns
        limit = KeyLimit(
            MAX_GROUPS,
            f"--group-by {','.join(keys)} gives more than {MAX_GROUPS:,} groups; use coarser keys, "
            "or split the input with --where.",
        )
        schema = pa.schema(field for field in self.table.schema if field.name not in keys)
        results = map_strata(
            self.table,
            self._list_read_columns(task, previous),
            Strata(keys, _encode_keys, limit),
            partial(_run_task, task, schema),
            holds_gil=True,
        )
        if not results:
            raise InputError("The input has no rows.")
        outcomes: dict[GroupKey, Any] = {
            tuple(json.loads(key)): outcome for key, (outcome, _) in results.items()
        }
        _check_outcomes(keys, outcomes, self.progress)
        return outcomes, sum(row_count for _, row_count in results.values())

    def _list_read_columns(self, task: GroupTask, previous: GroupedModel | None) -> list[str]:
        """List the columns that the fit or refit of any group may read."""
        table_job = self.table_job
        names = list_candidate_columns(table_job.schema, table_job.columns)
        names += [
            column.name for column in (table_job.weight_column, table_job.hint_reader) if column
        ]
        if previous and task.previous:
            inherited = {coder.column for coder in previous.encoder.coders}
            for record in task.previous.records.values():
                left_out = record.get("features", {}).get("left_out", {})
                inherited.update(name for name in left_out if left_out[name] in (EMPTY, CONSTANT))
                inherited.update(record["settings"].get("features", ()))
            names += [
                n for n in table_job.schema.names if any(is_same_column(n, i) for i in inherited)
            ]
        return list(dict.fromkeys(names))

    def _build_model(self, fits: Sequence[GroupFit], previous: GroupedModel | None) -> GroupedModel:
        groups, settings = [fit.group for fit in fits], self.table_job.settings
        coders: dict[str, Coder] = {}
        for fit in fits:
            used = fit.record.get("features", {}).get("used")
            if (used is None or not coders.keys() >= set(used)) and (
                model := fit.group.load_model()
            ):
                coders |= {c.name: c for c in model.encoder.coders if c.name not in coders}
        encoder = replace(self.task.encoder, coders=list(coders.values()))
        stored = asdict(settings) | asdict(self.columns) | {"group_by": encoder.key_columns}
        stored |= {} if self.table_job.recipe is None else {"method": RECIPE}
        levels = combine_levels(groups, len(settings.level_counts), previous)
        return GroupedModel(encoder, groups, stored, levels)


def create_fit_job(
    table: Table,
    values: Mapping[str, Any],
    runner: TaskRunner,
    progress: Progress,
    appended_weight_column: str | None,
) -> Any:
    """Return an estimator's `FitJob`, or its `GroupedFitJob` if `values` has `group_by`."""
    job_class = GroupedFitJob if values.get("group_by") else FitJob
    return job_class(table, values, runner, progress, appended_weight_column=appended_weight_column)


def _check_outcomes(
    key_columns: Sequence[str], outcomes: Mapping[GroupKey, GroupOutcome], progress: Progress
) -> None:
    """Raise InputError if a group failed or none has usable values; warn if all are small."""
    failures = {
        format_group_label(key_columns, key): outcome.message
        for key, outcome in outcomes.items()
        if isinstance(outcome, FailedGroup)
    }
    if failures:
        first, *others = failures
        listed = format_truncated_list(others, MAX_LISTED_FAILURES, repr)
        suffix = f" These groups failed too: {listed}." if others else ""
        raise InputError(f"In the group {first!r}: {failures[first]}{suffix}")
    skipped = [outcome for outcome in outcomes.values() if isinstance(outcome, SkippedGroup)]
    if len(skipped) == len(outcomes):
        if reasons := [outcome.reason for outcome in skipped if not outcome.is_small]:
            raise InputError(f"No group can be fitted. {reasons[0]}")
        progress.warn("No group is large enough to be fitted; use coarser keys in --group-by.")


def _encode_keys(batch: pa.RecordBatch) -> pa.Array:
    """Return each row's canonical key as JSON, dictionary-encoded."""
    keys, indices = factorise_keys(batch.columns)
    return pa.DictionaryArray.from_arrays(indices.astype(np.int32), list(map(json.dumps, keys)))


def _run_task(
    task: GroupTask, schema: pa.Schema, key: str, stratum: Table
) -> tuple[GroupOutcome, int]:
    """Return the outcome of the group `key`, and its row count."""
    outcome = task.fit_group(tuple(json.loads(key)), with_schema(stratum, schema))
    return outcome, get_row_count(stratum)


def _combine_centres(fit: GroupedFit) -> Floats:
    """Return clusters × the encoded features of any group, in the order of the numbers."""
    names = dict.fromkeys(name for group in fit.groups for name in group.centres)
    indices = {name: index for index, name in enumerate(names)}
    centres = np.full((fit.model.k, len(names)), np.nan)
    for group in fit.groups:
        for name, means in group.centres.items():
            centres[group.group.numbers, indices[name]] = means
    return centres
