"""The fit sequence that the `cluster` command and both estimators share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from ensemble_lib.clustering.methods.recipe import Recipe
from ensemble_lib.commands import hint_column, row_weights
from ensemble_lib.commands.repeated_ids import (
    find_repeated_ids,
    list_id_columns,
    warn_of_repeated_ids,
)
from ensemble_lib.commands.row_statistics import StatisticsCollector
from ensemble_lib.commands.row_weights import WeightColumn
from ensemble_lib.core.arrays import Floats
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.core.settings.parameter_names import replace_flags_with_parameters
from ensemble_lib.core.tables import Table, rebatch_rows
from ensemble_lib.core.tasks import TaskRunner, limit_to_one_thread
from ensemble_lib.fitting import pipeline
from ensemble_lib.fitting.fit_result import Fit
from ensemble_lib.fitting.hint_matching import build_hint_record, name_hinted_clusters
from ensemble_lib.fitting.large_k.selection import uses_parts
from ensemble_lib.model.feature_model import Model
from ensemble_lib.model.grouped_model import FeatureModel
from ensemble_lib.preprocessing.features.candidate_columns import select_columns
from ensemble_lib.preprocessing.sampling.priority_sample import (
    compute_outlier_priorities,
    merge_optional_samples,
)
from ensemble_lib.reporting.explanation.cluster_explanation import explain_fit
from ensemble_lib.reporting.explanation.profiles import Profiler
from ensemble_lib.reporting.explanation.records import (
    apply_given_names,
    apply_keyword_names,
    merge_records,
)


class FitSummary(NamedTuple):
    """What an estimator exposes besides its model."""

    centres: Floats
    """clusters × encoded features."""
    record: dict[str, Any]
    """The run.json entries that need no assignment pass."""

    @classmethod
    def from_record(
        cls, centres: Floats, record: Record, progress: Progress, parameter_names: Mapping[str, str]
    ) -> Self:
        """Return the summary with the warnings of `progress`, which use `parameter_names`."""
        warn_of_repeated_ids(record, record["features"]["left_out"], progress)
        warnings = [replace_flags_with_parameters(w, parameter_names) for w in progress.warnings]
        return cls(centres, record | {"warnings": warnings})


class FitJob:
    """One fit of a table, with its settings resolved against the table's schema.

    `values` holds settings by their declared names; absent ones take their defaults. A `recipe`,
    or a callable `values["method"]`, replaces the named method. `recipe` may also be the
    `[recipe]` table of a settings file. `appended_weight_column` holds weights that the user passed
    beside the table, or a copy of `row_weight`, which may then be a feature. `implied_columns` is
    as in `FitContext`. `previous_hints` is the `hints` record of the previous run.
    """

    def __init__(
        self,
        table: Table,
        values: Mapping[str, Any],
        runner: TaskRunner,
        progress: Progress,
        *,
        recipe: Any = None,
        appended_weight_column: str | None = None,
        implied_columns: frozenset[str] = frozenset(),
        previous_hints: Record | None = None,
    ) -> None:
        values = dict(values)
        if callable(values.get("method")):
            recipe = values.pop("method")
        self.runner, self.progress, self.recipe = runner, progress, recipe
        self.settings = FitSettings.from_mapping(values)
        self.columns = ColumnSettings.from_mapping(values)
        self.describe = self.columns.describe
        self.table, self.schema = table, table.schema
        """`schema` is that of the table without its weights, to which `columns` refers."""
        self.hint_reader = hint_column.resolve_hint_column(self.columns, self.schema)
        self.previous_hints = previous_hints or {}
        if self.hint_reader:
            excluded = (*self.columns.exclude, self.hint_reader.name)
            self.columns = replace(self.columns, exclude=excluded)
        self.has_appended_weights = appended_weight_column is not None
        name = appended_weight_column or self.columns.row_weight
        self.weight_column = WeightColumn.resolve(name, self.schema)
        if self.weight_column:
            self.table = self.weight_column.convert_table(table)
            self.schema = self.schema.remove(self.schema.get_field_index(self.weight_column.name))
            self.columns = self.weight_column.remove_from_settings(self.columns)
        self.implied_columns = implied_columns
        if any(map(pa.types.is_dictionary, self.schema.types)):
            # Imported late, so that a job on plain files does not load the frame libraries.
            from ensemble_lib.io.frames import add_declared_categories

            schema = self.schema
            selected = select_columns(schema, self.columns).named
            self.columns = add_declared_categories(self.columns, schema)
            self.implied_columns |= set(select_columns(schema, self.columns).named) - set(selected)

    def uses_parts(self, previous: Model) -> bool:
        """Return whether a fresh fit that follows `previous` would run in parts."""
        has_recipe, has_hints = self.recipe is not None, self.hint_reader is not None
        return uses_parts(self.settings.with_k_for_levels(), has_recipe, has_hints, previous)

    def fit_model(
        self, previous: Model | None = None, is_warm: bool = False, defers_search: bool = False
    ) -> Fit:
        """Fit the table, as in `pipeline.fit`; if `is_warm`, starting from the `previous` model."""
        is_mapping = isinstance(self.recipe, Mapping)
        weight_name = self.weight_column.name if self.weight_column else None
        fit = pipeline.fit(
            self.table,
            self.settings,
            self.columns,
            self.runner,
            self.progress,
            recipe=Recipe.from_mapping(self.recipe) if is_mapping else self.recipe,
            weight_column=weight_name,
            previous_k=previous.baseline.cluster_count if previous else None,
            previous=previous,
            warm_start=previous if is_warm else None,
            defers_search=defers_search,
            implied_columns=self.implied_columns,
            hint_reader=self.hint_reader,
            previous_hints=self.previous_hints,
        )
        if self.columns.row_weight and weight_name:
            name = self.columns.row_weight if self.has_appended_weights else weight_name
            fit = _record_reserved_column(fit, "row_weight", name, row_weights.LEFT_OUT_REASON)
        if (hints := fit.sample.hints) is not None:
            fit = _record_reserved_column(fit, "hints", hints.column, hint_column.LEFT_OUT_REASON)
            model = name_hinted_clusters(fit.model, hints, self.previous_hints)
            # A warm start holds out no hints, and keeps the previous fit's figure.
            is_warm = fit.record.get("refit") in ("kept", "adjusted")
            inherited = {"hints": self.previous_hints} if is_warm else {}
            fit = replace(fit, model=model, record=fit.record | inherited)
        return fit

    def has_missed_clusters(self, fit: Fit, rows: pa.Table, assigned: pa.Table) -> bool:
        """Run a deferred search on the table's `rows`, which `fit` has `assigned`."""
        if (search := fit.pending_search) is None:
            return False
        part, is_outlier = None, assigned["far"]
        priorities = compute_outlier_priorities(assigned.filter(is_outlier))
        for batch in rebatch_rows(rows.filter(is_outlier).to_batches()):
            weights = self.weight_column.read(batch) if self.weight_column else None
            own_priorities, priorities = np.split(priorities, [batch.num_rows])
            part = merge_optional_samples(
                part, search.sampler.sample_batch(batch, own_priorities, weights)
            )
        return bool(search.find_groups(part))

    def build_summary(self, fit: Fit, parameter_names: Mapping[str, str]) -> FitSummary:
        """Return the cluster centres, and the fit's record with the clusters' explanations.

        The record's warnings use `parameter_names` instead of flags. The `describe` setting costs
        one more pass over the table, and so do id columns.
        """
        with self.progress.time_stage("explain"):
            with limit_to_one_thread():
                explanation = explain_fit(fit)
            explanation |= build_hint_record(fit, self.progress)
            left_out = fit.record["features"]["left_out"]
            id_columns = list_id_columns(self.schema, left_out, fit.sample.rows)
            entries = self.describe_clusters(fit.model, explanation, id_columns, fit.sample.n_rows)
        record = pipeline.summarise_fit(fit, self.progress) | entries
        centres = pipeline.compute_cluster_centres(fit)
        return FitSummary.from_record(centres, record, self.progress, parameter_names)

    def describe_clusters(
        self, model: FeatureModel, explanation: Record, id_columns: Sequence[str], row_count: int
    ) -> Record:
        """Return `explanation` with the final names, the profiles and any repeated ids."""
        if self.describe:
            profiles = self._profile_table(model)
            explanation = apply_keyword_names(merge_records(explanation, profiles))
        explanation = apply_given_names(explanation, model.given_names)
        return explanation | find_repeated_ids(self.table, id_columns, row_count)

    def _profile_table(self, model: FeatureModel) -> Record:
        """Return the run.json entries of the described columns, from a pass over the table."""
        schema, numbers = self.table.schema, np.sort(model.numbers)
        profiler = Profiler.from_names(self.describe, schema, numbers, self.columns.missing)
        collector = StatisticsCollector(numbers, profiler, self.weight_column)
        features = model.encoder.resolve_columns(schema)
        statistics = collector.summarise_table(self.table, features, model.assign)
        return collector.build_profile_record(statistics)


def _record_reserved_column(fit: Fit, setting: str, column: str, reason: str) -> Fit:
    """Store `column` in the model, for `predict` and refits, and list it as left out if it is."""
    model = replace(fit.model, settings=fit.model.settings | {setting: column})
    features = fit.record["features"]
    if column not in fit.model.encoder.columns:
        features = features | {"left_out": features["left_out"] | {column: reason}}
    return replace(fit, model=model, record=fit.record | {"features": features})
