"""The outline of a fit in parts: search the centres, measure them, and build the model."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from ensemble_lib.clustering.consensus_functions.ensemble import Ensemble
from ensemble_lib.clustering.methods.method_result import MethodResult
from ensemble_lib.core.arrays import Bools, Floats, divide_or_default, sum_by_group
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.core.tables import Table
from ensemble_lib.fitting.fit_result import Fit, LabelledSample, build_fit_record, measure_sample
from ensemble_lib.fitting.large_k.assigner_fitting import (
    build_centroid_assigner,
    calibrate_assigner,
)
from ensemble_lib.fitting.large_k.centre_search import find_initial_clusters, improve_clusters
from ensemble_lib.fitting.large_k.measurement import (
    EXAMPLE_ROWS,
    ClusterStatistics,
    Measurement,
    measure_clusters,
)
from ensemble_lib.fitting.large_k.parts import PartReader, count_parts
from ensemble_lib.fitting.large_k.summaries import ClusterSummaries
from ensemble_lib.model.assignment.assigner import Assigner
from ensemble_lib.model.feature_model import Model
from ensemble_lib.preprocessing.features.preparation import prepare_features
from ensemble_lib.preprocessing.sampling.coreset import Coreset
from ensemble_lib.preprocessing.sampling.sample import Sample


def fit_in_parts(
    table: Table,
    weight_column: str | None,
    sample: Sample,
    schema: pa.Schema,
    columns: ColumnSettings,
    context: FitContext,
) -> Fit:
    """Fit the given k clusters, in one pass over `table` for each round and one to measure them."""
    k = int(context.settings.k)
    with context.progress.time_stage("prepare"):
        encoder, transformer, values, weights, features = prepare_features(
            sample, schema, columns, context
        )
        points = transformer.transform(values).points
    reader = PartReader(table, sample, weight_column, context.settings.seed, encoder, transformer)
    clusters = find_initial_clusters(reader, points, weights, k, context)
    clusters, round_count = improve_clusters(reader, clusters, k, context)
    if clusters.k < k:
        context.progress.warn(
            f"{k} clusters were requested, but there are only {clusters.k} distinct rows."
        )
    record = {"features": features, "parts": {"count": count_parts(k), "rounds": 1 + round_count}}
    return build_fit(reader, clusters, values, weights, record, context)


def build_fit(
    reader: PartReader,
    clusters: ClusterSummaries,
    values: Floats,
    weights: Floats,
    record: Record,
    context: FitContext,
) -> Fit:
    """Measure `clusters`, and return their fit; `values` and `weights` are the encoded sample."""
    with context.progress.time_stage("calibrate"):
        measured = _sort_by_size(measure_clusters(reader, clusters, context))
        statistics, rng = measured.statistics, context.create_rng("assigner")
        rows = reader.transformer.transform(values)
        assigner: Assigner = calibrate_assigner(
            build_centroid_assigner(statistics.centres, rng),
            divide_or_default(statistics.errors, statistics.weights),
            statistics.point_counts,
            rows.points[rng.permutation(len(values))],
        )
        assigner = apply_belief_settings(assigner, context.settings)
        assignments, is_outlier, _ = assigner.assign(*rows)
        labelled = LabelledSample(values, rows.points, weights, assignments)
        baseline = replace(
            measure_sample(
                reader.encoder, reader.transformer, labelled, is_outlier, reader.sample.base_weight
            ),
            shares=statistics.weights / statistics.weights.sum(),
            centres=statistics.centres[statistics.weights > 0],
            spreads=statistics.spreads,
            contrast=float(np.median(measured.contrasts)) if measured.contrasts else None,
        )
        numbers = np.arange(assigner.k)
        model = Model(reader.encoder, reader.transformer, assigner, numbers, baseline, {})
        return attach_sample(model, reader.sample, labelled, measured, record, context)


def attach_sample(
    model: Model,
    sample: Sample,
    labelled: LabelledSample,
    measured: Measurement,
    record: Record,
    context: FitContext,
) -> Fit:
    """Return the fit of `model`, whose clusters are in the order of `measured`."""
    record = build_fit_record(model, labelled, sample, 0, context.progress) | record
    units = Coreset.from_rows(model.assigner.points, model.assigner.counts)
    result = MethodResult(units, [], "votes", Ensemble(model.assigner.clusters, units.weights))
    statistics, labelled = measured.statistics, _add_examples(model, labelled, measured)
    return Fit(
        model,
        record,
        sample,
        result,
        labelled,
        statistics.stability,
        centres=statistics.value_means,
    )


def apply_belief_settings(assigner: Assigner, settings: FitSettings) -> Assigner:
    thresholds = np.full(assigner.k, settings.core_belief)
    return replace(assigner, core_thresholds=thresholds, fringe_floor=settings.fringe_floor)


def _sort_by_size(measured: Measurement) -> Measurement:
    order = np.argsort(-measured.statistics.weights, kind="stable")
    return measured._replace(
        statistics=ClusterStatistics._make(values[order] for values in measured.statistics),
        example_clusters=np.argsort(order)[measured.example_clusters],
    )


def _add_examples(model: Model, labelled: LabelledSample, measured: Measurement) -> LabelledSample:
    """Let the tasks' example rows represent the clusters that have fewer rows in `labelled`."""
    clusters, examples = labelled.assignments.cluster, measured.example_clusters
    is_sparse = np.bincount(clusters + 1, minlength=model.k + 1)[1:] < EXAMPLE_ROWS
    is_used = is_sparse[examples]
    if not is_used.any():
        return labelled
    examples, weights = examples[is_used], measured.example_weights[is_used]
    weights = weights / sum_by_group(examples, weights)[examples]
    is_kept: Bools = ~np.isin(clusters, examples)
    values = np.vstack([labelled.values[is_kept], measured.example_values[is_used]])
    weights = np.append(labelled.weights[is_kept], weights * measured.statistics.weights[examples])
    rows = model.transformer.transform(values)
    return LabelledSample(values, rows.points, weights, model.assigner.assign(*rows).assignments)
