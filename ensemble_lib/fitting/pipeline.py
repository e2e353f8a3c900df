"""The outline of a fit: sample the table, cluster the sample, and build the model."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from ensemble_lib.clustering.methods.method_registry import resolve_method
from ensemble_lib.clustering.methods.method_result import Method
from ensemble_lib.clustering.methods.recipe import Recipe
from ensemble_lib.core.arrays import Floats
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.numerics.groups import compute_cluster_means
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.settings.fit_settings import MAX_UNITS, FitSettings
from ensemble_lib.core.tables import Table
from ensemble_lib.core.tasks import TaskRunner, limit_to_one_thread
from ensemble_lib.fitting.assigner_building import compute_core_threshold
from ensemble_lib.fitting.background import detect_background_noise
from ensemble_lib.fitting.fit_result import Fit, LabelledSample, build_fit_record, compute_baseline
from ensemble_lib.fitting.hint_matching import add_hinted_points, check_hints, meets_hints
from ensemble_lib.fitting.large_k.fit import fit_in_parts
from ensemble_lib.fitting.large_k.refit import refit_in_parts
from ensemble_lib.fitting.large_k.selection import uses_parts
from ensemble_lib.fitting.levels import fit_levels
from ensemble_lib.fitting.maximum_size import enforce_size_limit
from ensemble_lib.fitting.point_description import describe_points
from ensemble_lib.fitting.presence import weight_presence_by_importance
from ensemble_lib.fitting.rare.search import RareClusterSearch
from ensemble_lib.fitting.rare.tracking import (
    add_rare_rows,
    flag_rare_clusters,
    omit_rare_clusters,
    remove_empty_clusters,
)
from ensemble_lib.fitting.refit.warm_start import refit_model
from ensemble_lib.fitting.sample_clustering import SampleRows, cluster_sample, get_incomplete_points
from ensemble_lib.fitting.size_limit import SizeLimit
from ensemble_lib.fitting.stability import measure_stability
from ensemble_lib.model.assignment.centroid_assigner import CentroidAssigner
from ensemble_lib.model.feature_model import RECIPE, Model
from ensemble_lib.model.level_mapping import build_level_records
from ensemble_lib.preprocessing.features.candidate_columns import (
    list_candidate_columns,
    list_document_columns,
)
from ensemble_lib.preprocessing.features.preparation import prepare_features
from ensemble_lib.preprocessing.sampling.hint_sample import HintReader
from ensemble_lib.preprocessing.sampling.sample import Sample, draw_sample
from ensemble_lib.preprocessing.sampling.sample_sizes import (
    SIZES_FOR_PARTS,
    SampleSizes,
    compute_sample_sizes,
)

MIN_REPORTED_BACKGROUND = 0.01
"""The share of background noise from which a fit without the `noise` setting warns."""


def fit(
    table: Table,
    settings: FitSettings,
    columns: ColumnSettings,
    runner: TaskRunner,
    progress: Progress,
    *,
    recipe: Method | None = None,
    weight_column: str | None = None,
    previous_k: int | None = None,
    warm_start: Model | None = None,
    implied_columns: frozenset[str] = frozenset(),
    hint_reader: HintReader | None = None,
    previous_hints: Record | None = None,
    previous: Model | None = None,
    defers_search: bool = False,
) -> Fit:
    """Fit a model in one pass over the table, or two if some rows are very frequent.

    A large k takes more passes (see `fit_in_parts`), and an open k one to search for rare clusters;
    with `defers_search`, that one may be left to the caller as `Fit.pending_search`. Memory is
    bounded by the sample and by k. `previous` is the model of `previous_k`, warm start or not.
    `recipe` replaces the method that `settings` names.
    `warm_start` is a previous model with the same features and settings: it is kept or adjusted
    if it still suits the rows and the hints; `previous_hints` is its run's `hints` record.
    `implied_columns` is as in `FitContext`.
    """
    stored_settings = asdict(settings) | ({} if recipe is None else {"method": RECIPE})
    settings = settings.with_k_for_levels()
    context = FitContext(settings, runner, progress, previous_k, implied_columns)
    method = recipe or resolve_method(settings)
    _warn_of_ignored_settings(settings, method, recipe is not None, progress)
    in_parts = uses_parts(settings, recipe is not None, hint_reader is not None, previous)
    sizes = SIZES_FOR_PARTS if in_parts else compute_sample_sizes(settings)
    schema = table.schema
    if weight_column is not None:
        schema = schema.remove(schema.get_field_index(weight_column))

    with limit_to_one_thread():
        with progress.time_stage("summarise"):
            sample = _sample_table(
                table, schema, columns, weight_column, hint_reader, sizes, settings
            )
        if sample.hints is not None:
            check_hints(sample.hints, settings, progress)
        context = replace(context, row_weight=sample.base_weight)
        if sample.weight_unit != 1:  # min_cluster_size is in the unit of the user's weights
            total_weight = sample.weight_unit * float(sample.weights.sum())
            share = settings.compute_min_cluster_share(total_weight)
            context = replace(context, settings=replace(settings, min_cluster_size=share))
        size_limit = SizeLimit.resolve(settings, sample)
        fit_afresh: Callable[[FitContext], Fit] = partial(
            _fit_new_model, sample, schema, columns, method
        )
        if in_parts:
            fit_afresh = partial(fit_in_parts, table, weight_column, sample, schema, columns)
        elif previous is not None:
            rare_count = int(flag_rare_clusters(previous.baseline.shares, sample).sum())
            fit_afresh = partial(_fit_common_clusters, fit_afresh, rare_count, settings)
        if warm_start is None or not meets_hints(warm_start, sample, previous_hints or {}):
            fitted = fit_afresh(context)
        elif isinstance(warm_start.assigner, CentroidAssigner):
            fitted = refit_in_parts(
                warm_start, table, weight_column, sample, schema, columns, context, fit_afresh
            )
        elif flag_rare_clusters(warm_start.baseline.shares, sample).any():
            extended = add_rare_rows(sample, warm_start, table, weight_column, context)
            fitted = refit_model(warm_start, extended, schema, columns, method, context, fit_afresh)
            fitted = remove_empty_clusters(fitted, context)
        else:
            fitted = refit_model(warm_start, sample, schema, columns, method, context, fit_afresh)
        if search := RareClusterSearch.from_fit(fitted, context):
            # A size limit changes the model, and so the outliers of the caller's pass.
            if defers_search and size_limit is None and not search.needs_own_pass:
                fitted = replace(fitted, pending_search=search)
            else:
                fitted = search.search_table(table, weight_column)
        if size_limit is not None:
            with progress.time_stage("calibrate"):
                fitted = enforce_size_limit(fitted, size_limit, table, weight_column, context)
        model = replace(fitted.model, settings=stored_settings)
        if settings.levels and not model.levels:  # a model that a refit kept has its levels
            with progress.time_stage("agree"):
                model = replace(model, levels=fit_levels(model, fitted.labelled_sample, settings))
        if isinstance(model.assigner, CentroidAssigner):  # its tasks have measured the stability
            return replace(fitted, model=model)
        with progress.time_stage("calibrate"):
            context = describe_points(model.transformer, model.encoder.blocks, context)
            context = add_hinted_points(context, sample.hints, model.encoder, model.transformer)
            stability = measure_stability(omit_rare_clusters(fitted), method, context)
    return replace(fitted, model=model, stability=stability)


def summarise_fit(fit: Fit, progress: Progress) -> dict[str, Any]:
    """Return the run.json entries that need no further pass over the rows."""
    extras: dict[str, Any] = {"warnings": progress.warnings, "seconds": progress.seconds}
    if fit.model.levels:
        extras["levels"] = build_level_records(fit.model.levels, fit.model.numbers)
    return {"settings": fit.model.settings, **fit.record, **extras}


def compute_cluster_centres(fit: Fit) -> Floats:
    """Return clusters × encoded features: the unscaled cluster means of the sample."""
    if fit.centres is not None:
        return fit.centres
    rows = fit.labelled_sample
    return compute_cluster_means(rows.values, rows.weights, rows.assignments.cluster, fit.model.k)


def _sample_table(
    table: Table,
    schema: pa.Schema,
    columns: ColumnSettings,
    weight_column: str | None,
    hint_reader: HintReader | None,
    sizes: SampleSizes,
    settings: FitSettings,
) -> Sample:
    """Draw the fit's sample; raise InputError if units="all" and it misses distinct rows."""
    sample = draw_sample(
        table,
        list_candidate_columns(schema, columns),
        sizes.max_rows,
        settings.seed,
        weight_column,
        min_rows=sizes.min_rows,
        preferred_rows=sizes.preferred_rows,
        document_columns=list_document_columns(schema, columns),
        hint_reader=hint_reader,
    )
    if settings.units == "all" and not sample.complete:
        raise InputError(
            f"With units='all' a table may have at most {MAX_UNITS:,} distinct rows, and this one "
            "has more; omit the setting to run on landmarks."
        )
    return sample


def _fit_common_clusters(
    fit_afresh: Callable[[FitContext], Fit],
    rare_count: int,
    given: FitSettings,
    context: FitContext,
) -> Fit:
    """Call `fit_afresh` without the previous model's rare clusters in the k that it keeps."""
    settings, previous_k = context.settings, context.previous_k
    if given.k == "auto" and settings.k != "auto":
        settings = replace(settings, k=settings.k - rare_count)
    previous_k = previous_k and previous_k - rare_count
    return fit_afresh(replace(context, settings=settings, previous_k=previous_k))


def _fit_new_model(
    sample: Sample,
    schema: pa.Schema,
    columns: ColumnSettings,
    method: Method,
    context: FitContext,
) -> Fit:
    """Fit the features, the clusters and the baseline; the model has no settings or levels yet."""
    settings, progress = context.settings, context.progress
    with progress.time_stage("prepare"):
        encoder, transformer, values, weights, features = prepare_features(
            sample, schema, columns, context
        )
        transformed = transformer.transform(values)
        imputed = transformer.transform_with_sampled_imputation(
            values, weights, encoder.blocks, context.create_rng("gaps")
        )
        background = detect_background_noise(
            values, weights, transformed.extreme, transformer, settings.noise
        )
    context = describe_points(transformer, encoder.blocks, context)
    context = add_hinted_points(context, sample.hints, encoder, transformer)

    incomplete = get_incomplete_points(transformer, values, context)
    rows = SampleRows(transformed, imputed, weights, background, incomplete)
    result, assigner, assignments, is_outlier = cluster_sample(method, rows, context)
    with progress.time_stage("calibrate"):
        transformer = replace(transformer, rescaling=result.rescaling)
        transformer = weight_presence_by_importance(
            transformer, values, weights, assignments.cluster
        )
        transformed = transformer.transform(values)
        if transformed.present_share.min() < 1:
            assignments = assigner.assign(*transformed).assignments
        labelled = LabelledSample(values, transformed.points, weights, assignments)
        baseline = compute_baseline(
            encoder, transformer, assigner, labelled, is_outlier, sample.base_weight
        )
    is_k_guessed = not result.metadata.get("k_choice", {}).get("clear", True)
    baseline = replace(baseline, is_k_guessed=is_k_guessed)
    model = Model(encoder, transformer, assigner, np.arange(assigner.k), baseline, {})

    background_share = float(np.average(background, weights=weights))
    _warn_of_result(model, background_share, context)
    method_record = dict(result.metadata)
    if ignored := _get_feature_names(method_record.pop("uninformative", []), model):
        features["uninformative"] = ignored
        progress.warn(
            f"No cluster structure was found in {', '.join(ignored)}, so the method ignored "
            f"{'it' if len(ignored) == 1 else 'them'}; use --feature-weight to include a column."
        )
    record = build_fit_record(model, labelled, sample, background_share, progress)
    return Fit(model, record | {"features": features} | method_record, sample, result, labelled)


def _get_feature_names(dimensions: list[int], model: Model) -> list[str]:
    """Return the features that are entirely within `dimensions`; none after any projection."""
    if model.transformer.projection is not None or model.transformer.geography is not None:
        return []
    blocks = [block for block in model.encoder.blocks if block.weight]
    names = [block.name for block in blocks for _ in range(block.start, block.stop)]
    other_names = {name for index, name in enumerate(names) if index not in dimensions}
    return [block.name for block in blocks if block.name not in other_names]


def _warn_of_ignored_settings(
    settings: FitSettings, method: Method, is_user_recipe: bool, progress: Progress
) -> None:
    """Warn of each non-default setting that has no effect on `method`."""
    ignored = ["method"] if is_user_recipe else []
    if is_user_recipe or settings.method == "auto":
        ignored.append("n_members")
    if isinstance(method, Recipe):
        ignored += method.ignored_settings
    elif not is_user_recipe:
        ignored += ["selection_units", "density_quantile"]
    subject = "this recipe" if is_user_recipe else f"the method {settings.method!r}"
    defaults = FitSettings()
    for name in ignored:
        if getattr(settings, name) != getattr(defaults, name):
            progress.warn(f"The setting {name} has no effect on {subject}; omit it.")


def _warn_of_result(model: Model, background_share: float, context: FitContext) -> None:
    """Warn of lowered core thresholds, empty clusters and unexpected background noise."""
    settings, warn, assigner = context.settings, context.progress.warn, model.assigner
    default_threshold = compute_core_threshold(assigner, settings)
    for threshold in assigner.core_thresholds[assigner.core_thresholds != default_threshold]:
        warn(
            f"A cluster has no row with belief {settings.core_belief}; its core threshold is "
            f"lowered to its highest belief, {threshold:.2f}."
        )
    if model.baseline.cluster_count < assigner.k:
        warn(f"The method found only {model.baseline.cluster_count} of the {assigner.k} clusters.")
    if background_share >= MIN_REPORTED_BACKGROUND and not settings.noise:
        warn(
            f"About {background_share:.0%} of the rows are background noise, in the fringe of "
            "their nearest clusters; --noise leaves them unassigned."
        )
