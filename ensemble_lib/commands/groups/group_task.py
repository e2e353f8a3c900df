"""The fit or refit of one group, which runs as a task with the code of an ungrouped job."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ensemble_lib.commands.fit_job import FitJob
from ensemble_lib.commands.groups.group_numbers import FIRST_PROVISIONAL_NUMBER
from ensemble_lib.commands.groups.group_records import build_group_identity
from ensemble_lib.commands.groups.group_settings import select_column_settings
from ensemble_lib.commands.job import Job, Request
from ensemble_lib.commands.previous_run import PreviousRun
from ensemble_lib.commands.refit import inherit_run_settings, refit_previous_run
from ensemble_lib.commands.repeated_ids import list_id_columns
from ensemble_lib.commands.reserved_columns import inherit_reserved_column
from ensemble_lib.commands.row_weights import WeightColumn
from ensemble_lib.core.arrays import Floats
from ensemble_lib.core.errors import InputError, InsufficientDataError
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.edit_settings import EditSettings
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.core.strata import get_whole_rows
from ensemble_lib.core.tables import Table
from ensemble_lib.core.tasks import SERIAL, limit_to_one_thread
from ensemble_lib.engines.local.local_engine import LocalEngine
from ensemble_lib.fitting.fit_result import Fit
from ensemble_lib.fitting.hint_matching import build_hint_record
from ensemble_lib.fitting.pipeline import compute_cluster_centres
from ensemble_lib.fitting.refit.refit_record import SampleComparison
from ensemble_lib.model.feature_model import Model
from ensemble_lib.model.group_keys import GroupKey
from ensemble_lib.model.grouped_model import Group, GroupedEncoder
from ensemble_lib.model.packed_model import pack_model
from ensemble_lib.preprocessing.sampling.sample import draw_sample
from ensemble_lib.preprocessing.sampling.sample_sizes import SAMPLE_ROWS
from ensemble_lib.preprocessing.sampling.weights import WeightSummary
from ensemble_lib.reporting.explanation.cluster_explanation import explain_fit
from ensemble_lib.reporting.explanation.records import rename_clusters
from ensemble_lib.reporting.group_runs import MIN_GROUP_ROWS

_RECORD_KEYS = (
    *("k", "verdict", "sample", "features", "rules", "hints", "edits"),
    *("refit", "refit_reason", "lineage", "drift"),
)
"""The entries of a fit's record that are kept for each group; the others grow with the members."""


class GroupFit(NamedTuple):
    """A fitted group. Its new clusters have provisional numbers; see `NumberShift`."""

    group: Group
    record: Record
    """Its entry of `groups`, in the form of `list_group_runs`."""
    new_count: int
    """The number of cluster numbers that it has used up."""
    centres: Mapping[str, Floats] = {}
    """The clusters' means by encoded feature, in the order of `group.numbers`."""
    id_columns: list[str] = []
    is_drift_gated: bool = False


class SkippedGroup(NamedTuple):
    reason: str
    """A sentence on why the group was not fitted."""
    is_small: bool
    entries: Record = {}
    """Further entries of its record."""


class FailedGroup(NamedTuple):
    message: str
    """Of the InputError that its fit raised."""


GroupOutcome = GroupFit | SkippedGroup | FailedGroup


@dataclass(frozen=True)
class PreviousGroups:
    """What the refit of a group inherits."""

    name: str
    groups: Mapping[GroupKey, Group]
    records: Mapping[GroupKey, Record]
    """Each group's previous record, in the form of a run record."""
    given: Mapping[str, Any]
    """The settings that the user chose for this run, without the edits."""
    edits: Mapping[GroupKey, Mapping[str, Any]]


@dataclass(frozen=True)
class GroupTask:
    """All that a task needs to fit any group."""

    encoder: GroupedEncoder
    """Has the key columns, and no coders."""
    values: Mapping[str, Any]
    """The settings of a new group."""
    recipe: Any
    weight_column: WeightColumn | None
    appended_weight_column: str | None
    candidate_features: frozenset[str]
    """The case-folded names of the columns that the job's settings allow as features."""
    previous: PreviousGroups | None = None

    def fit_group(self, key: GroupKey, table: Table) -> GroupOutcome:
        """Fit or refit the group's `table`."""
        group = self.previous.groups.get(key) if self.previous else None
        try:
            k = FitSettings.from_mapping(self.values).with_k_for_levels().k
            min_rows = max(MIN_GROUP_ROWS, 0 if k == "auto" else k)
            if self._count_rows(table) < min_rows:
                noun = "rows by their weights" if self.weight_column else "rows"
                skipped = SkippedGroup(f"There are fewer than {min_rows:,} {noun}.", is_small=True)
            elif group and group.packed is not None:
                return self._refit_model(group, table)
            else:
                return self._fit_new_model(key, table, group.numbers if group else [])
        except InsufficientDataError as error:
            skipped = SkippedGroup(str(error), is_small=False)
        except InputError as error:
            return FailedGroup(str(error))
        model = self.load_reusable_model(group) if group else None
        return skipped._replace(entries=self._measure_drift(model, table)) if model else skipped

    def load_reusable_model(self, group: Group) -> Model | None:
        """Return the previous model of an unfitted `group`, unless the settings rule it out."""
        model = None if self.values.get("afresh") else group.load_model()
        features = {name.casefold() for name in model.encoder.features} if model else set()
        return model if features <= self.candidate_features else None

    def _measure_drift(self, model: Model, table: Table) -> Record:
        """Return the `drift` of `table` from a `model` that is kept; {} if no row has a weight."""
        weight_name = self.weight_column.name if self.weight_column else None
        table = self.weight_column.convert_table(table) if self.weight_column else table
        columns = model.encoder.resolve_columns(table.schema)
        try:
            sample = draw_sample(
                table, columns, SAMPLE_ROWS, 0, weight_name, document_columns=columns
            )
        except InsufficientDataError:
            return {}
        comparison = SampleComparison.from_sample(model, sample, table)
        kept = {"refit": "kept", "refit_reason": ""}
        return {"drift": comparison.compare_model(model, kept, {}, "", Progress())[1]["drift"]}

    def _count_rows(self, table: Table) -> float:
        """Return the number of observations, or infinity for a table that is not in memory."""
        if (rows := get_whole_rows(table)) is None:
            return np.inf
        if self.weight_column is None:
            return len(rows)
        weights = self.weight_column.read(rows)
        are_counts = WeightSummary.from_weights(weights).are_counts
        return float(weights.sum() if are_counts else np.count_nonzero(weights))

    def _fit_new_model(self, key: GroupKey, table: Table, kept_numbers: list[int]) -> GroupFit:
        """Fit a group without a model; its largest cluster takes any `kept_numbers`."""
        progress = Progress()
        fit = FitJob(
            table,
            self.values,
            SERIAL,
            progress,
            recipe=self.recipe,
            appended_weight_column=self.appended_weight_column,
        ).fit_model()
        new_count = fit.model.k - len(kept_numbers)
        numbers = np.array(
            [*kept_numbers, *range(FIRST_PROVISIONAL_NUMBER, FIRST_PROVISIONAL_NUMBER + new_count)]
        )
        fit = replace(fit, model=fit.model.with_numbers(numbers))
        return self._build_result(key, table, fit, {}, self.values, progress, new_count)

    def _refit_model(self, group: Group, table: Table) -> GroupFit:
        model = group.load_model()
        assert self.previous and model
        record: Record = self.previous.records.get(group.key, {}) | {
            "next_cluster": FIRST_PROVISIONAL_NUMBER
        }
        previous = PreviousRun(self.previous.name, model, "", record)
        given = record.get("pending_settings", {}) | dict(self.previous.given)
        given |= self.previous.edits.get(group.key, {})
        # The fit settings may have changed in a run that did not fit this group.
        shared = asdict(FitSettings()).keys() - {"k", "max_k"} | {"missing", "max_drift"}
        values = {name: self.values[name] for name in shared if name in self.values}
        values = inherit_run_settings(previous, values | given)
        for setting in ("row_weight", "hints", "id_column"):
            values[setting] = self.values.get(setting)
            values = inherit_reserved_column(setting, values, given, None)
        job = Job(LocalEngine(1), Progress(), Request("cluster", given, "", None), values)
        fit, entries = refit_previous_run(job, previous, table, self.recipe)
        if "uninformative" in record.get("features", {}) and entries["refit"] != "afresh":
            ignored = {"uninformative": record["features"]["uninformative"]}
            entries["features"] = fit.record["features"] | ignored
        new_count = entries["next_cluster"] - FIRST_PROVISIONAL_NUMBER
        result = self._build_result(
            group.key, table, fit, entries, values, job.progress, new_count, job.inherited_names
        )
        return result._replace(is_drift_gated=job.given.get("max_drift") is not None)

    def _build_result(
        self,
        key: GroupKey,
        table: Table,
        fit: Fit,
        refit_entries: Record,
        values: Mapping[str, Any],
        progress: Progress,
        new_count: int,
        inherited_names: Mapping[int, str] = {},
    ) -> GroupFit:
        """Explain and pack `fit`, which used the settings `values`."""
        model = fit.model
        with limit_to_one_thread():
            explanation = explain_fit(fit)
        names = {n: name for n, name in inherited_names.items() if n in model.numbers}
        explanation = rename_clusters(explanation, names)
        entries = fit.record | refit_entries | build_hint_record(fit, progress) | explanation
        record = build_group_identity(self.encoder, key)
        record |= {name: entries[name] for name in ("clusters", *_RECORD_KEYS) if name in entries}
        for entry in (entry for entry in record["clusters"] if entry["rule"]):
            entry["rule"] = f"{record['condition']} AND ({entry['rule']})"
        if model.k > 1 and not record["rules"]["order"]:
            del record["rules"]  # rules.sql leaves the group out
        if "k_choice" in entries:
            record["k_choice"] = {"clear": entries["k_choice"].get("clear", True)}
        edits = asdict(EditSettings.from_mapping(values))
        record["settings"] = select_column_settings(values) | {n: v for n, v in edits.items() if v}
        record["warnings"] = progress.warnings
        levels = [None if each.groups is None else each.groups.tolist() for each in model.levels]
        group = Group(
            key, pack_model(model), model.numbers.tolist(), model.names, model.edits, tuple(levels)
        )
        centres = dict(zip(model.encoder.names, compute_cluster_centres(fit).T, strict=True))
        left_out = record["features"]["left_out"]
        id_columns = list_id_columns(table.schema, left_out, fit.sample.rows)
        return GroupFit(group, record, new_count, centres, id_columns)
