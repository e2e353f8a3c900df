"""`ensemble cluster --previous`: refit the model, and carry over its numbers, edits and history."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ensemble_lib.clustering.methods.method_registry import resolve_method
from ensemble_lib.clustering.methods.recipe import Recipe
from ensemble_lib.commands.fit_job import FitJob
from ensemble_lib.commands.job import Job
from ensemble_lib.commands.persistent_settings import (
    DEFAULT_MAX_DRIFT,
    apply_default_drift_gate,
    get_persistent_drift_limit,
)
from ensemble_lib.commands.previous_run import PreviousRun
from ensemble_lib.commands.reserved_columns import inherit_reserved_column
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.settings.edit_settings import EditSettings
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.core.settings.output_settings import RefitSettings
from ensemble_lib.core.tables import Table
from ensemble_lib.core.tasks import limit_to_one_thread
from ensemble_lib.fitting.fit_result import Fit
from ensemble_lib.fitting.large_k.selection import reject_regrouping
from ensemble_lib.fitting.point_description import describe_points
from ensemble_lib.fitting.refit.baseline_renewal import renew_baseline
from ensemble_lib.fitting.refit.edit_inheritance import inherit_edits, inherit_regrouping
from ensemble_lib.fitting.refit.inheritance import (
    describe_changed_features,
    describe_changed_settings,
    inherit_cluster_settings,
    list_implied_categories,
)
from ensemble_lib.fitting.refit.level_inheritance import inherit_levels
from ensemble_lib.fitting.refit.pending_columns import PendingColumns, probe_pending_columns
from ensemble_lib.fitting.refit.provenance_update import update_provenance
from ensemble_lib.fitting.refit.refit_record import (
    AFRESH_REASON,
    SampleComparison,
    get_common_sample,
)
from ensemble_lib.fitting.refit.regrouped_fit import replace_model
from ensemble_lib.fitting.refit.requested_edits import (
    ClusterEditor,
    build_edits_record,
    count_clusters_after,
)
from ensemble_lib.fitting.refit.restart import Restart, is_undersampled
from ensemble_lib.fitting.size_limit import SizeLimit
from ensemble_lib.io.output import normalise_json
from ensemble_lib.model.feature_model import Model
from ensemble_lib.reporting.explanation.records import get_cluster_names


def inherit_run_settings(previous: PreviousRun, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return `given`, completed by the settings of `previous`, a run of one model."""
    inherited = inherit_cluster_settings(previous.feature_model, previous.record, given)
    reserved = {"row_weight": previous.weight_column, "hints": previous.hint_column}
    for setting, column in reserved.items():
        inherited = inherit_reserved_column(setting, inherited, given, column)
    return inherited


def refit_previous_run(
    job: Job, previous: PreviousRun, table: Table, recipe: Any, defers_search: bool = False
) -> tuple[Fit, Record]:
    """Return the refit of `previous` on `table`, and its run.json entries besides the fit's.

    `recipe` is as in `Request`. This also sets the job's inherited names and default drift gate.
    """
    previous_model, requested = previous.feature_model, job.resolve_settings(EditSettings)
    fit_job, unedited, is_requested = _fit_unedited_model(
        job, previous, table, recipe, defers_search
    )
    outcome = unedited.record.get("refit", "afresh")
    with job.progress.time_stage("match"), limit_to_one_thread():
        sample = get_common_sample(unedited, fit_job.table, previous_model.encoder.columns)
        comparison = SampleComparison.from_sample(previous_model, sample, fit_job.table)
        model = inherit_regrouping(previous_model, unedited, sample, fit_job.settings)
        numbers, record = comparison.compare_model(
            model, unedited.record, previous.record, previous.name, job.progress
        )
        model = inherit_levels(previous_model, model.with_numbers(numbers))
        model, lapsed = inherit_edits(previous_model, model)

        editor = _create_editor(fit_job, previous, unedited, model, record["next_cluster"])
        editor.apply_settings(requested)
        record = editor.update_record(record, comparison)
        model, drift_limit = editor.model, get_persistent_drift_limit(previous.record)
        # Such a run is published only under an override, which accepts the change.
        if outcome == "kept" and not unedited.is_frozen and record["drift"]["score"] > drift_limit:
            model = renew_baseline(model, unedited)
        model = update_provenance(previous_model, model, outcome, is_requested)
        _check_edited_model(job, previous_model, model, unedited, is_requested)
        fit = replace_model(unedited, model, job.progress)
    for sentence in (lapsed := lapsed + editor.lapsed):
        job.progress.warn(sentence)

    previous_describe = tuple(previous.record.get("settings", {}).get("describe", ()))
    outdated = editor.edited_numbers | (previous_model.given_names.keys() - model.given_names)
    # Names from the keywords of a described text are either all inherited or all generated.
    has_same_profiles = previous_describe == fit_job.describe and not (
        outdated and fit_job.describe
    )
    if outcome == "kept" and has_same_profiles:
        names = get_cluster_names(previous.record)
        job.inherited_names = {n: name for n, name in names.items() if n not in outdated}
    was_undersampled = is_undersampled(
        previous_model, float(sample.weights.sum() / sample.base_weight)
    )
    if not _is_drift_explained(record, job, model, was_undersampled):
        apply_default_drift_gate(job)
    return fit, record | build_edits_record(model, lapsed)


def _fit_unedited_model(
    job: Job, previous: PreviousRun, table: Table, recipe: Any, defers_search: bool
) -> tuple[FitJob, Fit, bool]:
    """Refit the clusters without the user's edits, by a warm start if the settings allow it.

    Also returns whether a fresh fit, if there was one, is the user's request.
    """
    model, afresh = previous.feature_model, job.resolve_settings(RefitSettings).afresh
    unedited, values = model.without_edits(), dict(job.given)
    implied = list_implied_categories(model, job.request.given)

    def create_fit_job() -> FitJob:
        return FitJob(
            table,
            values,
            job.engine.runner,
            job.progress,
            recipe=recipe,
            implied_columns=implied,
            previous_hints=previous.record.get("hints"),
        )

    # k counts the clusters before the edits, but the count after them is accepted as well.
    requested = EditSettings.from_mapping(values)
    edited_counts = {model.k, count_clusters_after(model, requested)} - {unedited.k}
    if values.get("k") in edited_counts - {unedited.settings.get("k")}:
        values["k"] = unedited.k
    fit_job = create_fit_job()
    reject_regrouping(model, requested, fit_job.uses_parts(model))
    with job.progress.time_stage("summarise"):
        left_out = previous.record.get("features", {}).get("left_out", {})
        has_given_features = "features" in job.request.given
        pending = probe_pending_columns(
            table, fit_job.schema, model, left_out, fit_job.columns, has_given_features, afresh
        )
    reason = AFRESH_REASON if afresh else _describe_changed_request(fit_job, previous, pending)
    is_new_k = fit_job.settings.k not in ("auto", unedited.k, unedited.settings.get("k"))
    is_requested = reason is not None or is_new_k
    if pending.usable:
        reason = reason or f"There are now usable values in {', '.join(map(repr, pending.usable))}."
        if values["features"]:
            values["features"] = list(dict.fromkeys([*values["features"], *pending.usable]))
            implied |= frozenset(pending.usable) - set(fit_job.columns.features)

    if reason is None:
        fit = fit_job.fit_model(unedited, is_warm=True, defers_search=defers_search)
        reason = fit.record.get("refit_reason", "The previous model does not meet the hints.")
    else:
        is_k_free = afresh or "hints" in job.request.given  # hints may need more clusters
        restart = Restart(reason, holds_k=model.get_provenance().is_k_given and not is_k_free)
        reason = restart.format_reason(unedited, fit_job.settings)
        values["k"] = restart.get_k(unedited, fit_job.settings) or fit_job.settings.k
        fit_job = create_fit_job()
        fit = fit_job.fit_model(unedited, defers_search=defers_search)
    if model.regrouping and fit.record.get("refit") == "adjusted":
        reason = f"{reason} Any counts are of the clusters before the edits."
    features = fit.record["features"]
    still_pending = {n: cause for n, cause in pending.left_out.items() if n not in features["used"]}
    features = features | {"left_out": features["left_out"] | still_pending}
    record = fit.record | {"features": features, "refit_reason": reason}
    return fit_job, replace(fit, record=record), is_requested


def _describe_changed_request(
    fit_job: FitJob, previous: PreviousRun, pending: PendingColumns
) -> str | None:
    """Return a sentence on what rules out a warm start in the job's settings, or None."""
    model, recipe = previous.feature_model.without_edits(), fit_job.recipe
    if reason := describe_changed_settings(
        model, previous.record, fit_job.settings, recipe is not None
    ):
        return reason
    recipe_record = normalise_json({"recipe": recipe if isinstance(recipe, Mapping) else None})
    if recipe_record["recipe"] != previous.record.get("recipe"):
        return "The recipe changed."
    weight_name = fit_job.weight_column.name if fit_job.weight_column else ""
    if weight_name.casefold() != (previous.weight_column or "").casefold():
        return "The setting row_weight changed."
    ignored = [*pending.usable, *pending.left_out]
    return describe_changed_features(
        model, previous.record, fit_job.columns, fit_job.schema, ignored
    )


def _create_editor(
    fit_job: FitJob, previous: PreviousRun, unedited: Fit, model: Model, next_number: int
) -> ClusterEditor:
    """Return an editor of `model` that splits by the method and in the geometry of the fit."""
    settings, recipe = fit_job.settings, fit_job.recipe
    method = Recipe.from_mapping(recipe) if isinstance(recipe, Mapping) else recipe
    context = FitContext(settings, fit_job.runner, fit_job.progress)
    context = describe_points(model.transformer, model.encoder.blocks, context)
    previous_request = EditSettings.from_mapping(previous.record.get("settings", {}))
    return ClusterEditor(
        unedited,
        model,
        next_number,
        previous.model.numbers.tolist(),
        previous_request,
        method or resolve_method(settings),
        replace(context, scaled_columns=None),
    )


def _check_edited_model(
    job: Job, previous: Model, model: Model, unedited: Fit, is_requested: bool
) -> None:
    """Warn if edits override a new k; raise InputError if a merge breaks a new size limit."""
    settings = FitSettings.from_mapping(job.given)
    if is_requested and model.regrouping and settings.k not in ("auto", model.k):
        job.progress.warn(
            f"The edits in force turn the {unedited.model.k} fitted clusters into {model.k}; "
            "--merge reverses a split, and --split a merge."
        )
    if settings.max_cluster_size == previous.settings.get("max_cluster_size", 0):
        return
    limit = SizeLimit.resolve(settings, unedited.sample)
    for number, share in zip(model.numbers.tolist(), model.baseline.shares, strict=True):
        if limit and number in model.edits.merged_numbers and share > limit.share:
            raise InputError(
                f"The merged cluster {number} has {share:.1%} of the rows, which exceeds "
                "--max-cluster-size; --split it, or raise the limit."
            )


def _is_drift_explained(record: Record, job: Job, model: Model, was_undersampled: bool) -> bool:
    """Return whether the drift has a known cause other than the feed.

    That is a broken column that the user has now removed, or, if no column is broken, the
    outliers and shares of a previous model of few rows.
    """
    drift = record["drift"]
    columns = drift.get("columns", {})
    broken = {name.casefold() for name in columns if columns[name] > DEFAULT_MAX_DRIFT}
    if not broken:
        return was_undersampled and drift["score"] > DEFAULT_MAX_DRIFT
    if not job.request.given.keys() & {"features", "exclude", "describe", "row_weight"}:
        return False
    requested = {name.casefold() for name in (*job.given["features"], *model.encoder.features)}
    # The broken column distorts the shares, so the two models' agreement is tested instead.
    return not broken & requested and record["lineage"]["changed_share"] <= DEFAULT_MAX_DRIFT
