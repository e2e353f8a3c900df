"""The warm start of a model that was fitted in parts: only the clusters that changed may move."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Bools
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.tables import Table
from ensemble_lib.fitting.fit_result import Fit, LabelledSample
from ensemble_lib.fitting.large_k.centre_search import improve_clusters
from ensemble_lib.fitting.large_k.fit import apply_belief_settings, attach_sample, build_fit
from ensemble_lib.fitting.large_k.measurement import Measurement, measure_clusters
from ensemble_lib.fitting.large_k.parts import PartReader
from ensemble_lib.fitting.large_k.summaries import ClusterSummaries
from ensemble_lib.fitting.refit.change_tests import (
    has_significant_share_drop,
    is_significantly_larger,
)
from ensemble_lib.fitting.refit.refit_record import KEPT_REASON
from ensemble_lib.fitting.refit.restart import Restart, check_coverage, check_unseen_levels
from ensemble_lib.fitting.refit.warm_start import UNASSIGNABLE_REASON, warn_of_broken_columns
from ensemble_lib.model.feature_model import Model
from ensemble_lib.preprocessing.features.candidate_columns import select_columns
from ensemble_lib.preprocessing.features.encoding import EncodedRows
from ensemble_lib.preprocessing.features.preparation import build_features_record
from ensemble_lib.preprocessing.sampling.sample import Sample

MIN_EXPECTED_ROWS = 3
MAX_UNSEEN_SHARE = 0.01
"""With more rows of new category levels the fit is afresh, as the centres cannot learn levels."""


def refit_in_parts(
    previous: Model,
    table: Table,
    weight_column: str | None,
    sample: Sample,
    schema: pa.Schema,
    columns: ColumnSettings,
    context: FitContext,
    fit_afresh: Callable[[FitContext], Fit],
) -> Fit:
    """Keep `previous`, refit its changed clusters, or call `fit_afresh`; record which and why."""
    seed = context.settings.seed
    reader = PartReader(table, sample, weight_column, seed, previous.encoder, previous.transformer)
    features = build_features_record(previous.encoder, select_columns(schema, columns).left_out, {})
    outcome = _update_model(previous, reader, features, context)
    if isinstance(outcome, Fit):
        return outcome
    fit = fit_afresh(context)
    return replace(fit, record=fit.record | {"refit_reason": outcome.reason})


def _update_model(
    previous: Model, reader: PartReader, features: Record, context: FitContext
) -> Fit | Restart:
    """Test each cluster on the new rows and refit those that changed, unless too much did."""
    settings, encoder, transformer = context.settings, previous.encoder, previous.transformer
    if settings.k not in (previous.k, previous.settings.get("k")):
        return Restart(f"The setting k is now {settings.k} instead of {previous.k}.")
    model = replace(previous, assigner=apply_belief_settings(previous.assigner, settings))
    sample = reader.sample
    with context.progress.time_stage("refit"):
        encoded, counts = encoder.encode_table(sample.rows), sample.weights / sample.base_weight
        if restart := check_unseen_levels(encoded, counts, MAX_UNSEEN_SHARE):
            return restart
        frozen_reason = warn_of_broken_columns(previous, encoded, counts, context.progress)
        if not (usable := transformer.transform(encoded.values).present_share > 0).any():
            return Restart(UNASSIGNABLE_REASON)
        encoded = EncodedRows(encoded.values[usable], encoded.unseen[usable])
        rows, weights = transformer.transform(encoded.values), sample.weights[usable]
        output = model.assigner.assign(*rows)
        if not frozen_reason and (
            restart := check_coverage(model, encoded, output, counts[usable])
        ):
            return restart

        expected = previous.baseline.shares * weights.sum()
        clusters = ClusterSummaries(
            model.assigner.points, expected, np.zeros(model.k), np.zeros(model.k, bool)
        )
        measured = measure_clusters(reader, clusters, context, previous)
        statistics, has_changed = measured.statistics, _flag_changed_clusters(previous, measured)

    if frozen_reason or not has_changed.any():
        reason = frozen_reason or KEPT_REASON
        record = {"features": features, "refit": "kept", "refit_reason": reason}
        labelled = LabelledSample(encoded.values, rows.points, weights, output.assignments)
        fit = attach_sample(model, sample, labelled, measured, record, context)
        return replace(fit, is_frozen=bool(frozen_reason))
    # Ward's cost needs a positive weight, and a cluster may lack rows by chance.
    known_weights = np.where(statistics.weights > 0, statistics.weights, expected.clip(1e-9))
    clusters = ClusterSummaries(clusters.centres, known_weights, statistics.errors, has_changed)
    clusters, _ = improve_clusters(reader, clusters, model.k, context)
    reason = f"{has_changed.sum():,} of the {model.k:,} clusters changed, and were fitted again."
    record = {"features": features, "refit": "adjusted", "refit_reason": reason}
    return build_fit(reader, clusters, encoded.values, weights, record, context)


def _flag_changed_clusters(previous: Model, measured: Measurement) -> Bools:
    """Flag the clusters that fail a test of their own, or share in a change of many small ones."""
    statistics, row_count, baseline = measured.statistics, measured.row_count, previous.baseline
    sizes = statistics.weights * (row_count / statistics.weights.sum())
    pairs = zip(sizes.tolist(), baseline.shares.tolist(), strict=True)
    is_depleted = np.array([has_significant_share_drop(*pair, row_count) for pair in pairs])
    has_changed = statistics.has_changed | is_depleted
    outlier_share = float(statistics.outlier_counts.sum()) / row_count
    if is_significantly_larger(outlier_share, 2 * baseline.outlier_share, row_count):
        has_changed |= statistics.outlier_counts > 0
        # The new rows need centres, so those of empty clusters are freed unless rows are few.
        has_changed |= (sizes == 0) & (baseline.shares * row_count >= MIN_EXPECTED_ROWS)
    return has_changed
