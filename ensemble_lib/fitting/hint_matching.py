"""The hints against a model: which cluster has which label, and which hints it does not meet."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from ensemble_lib.core.arrays import Bools, Floats, Ints
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.fit_context import FitContext, HintedPoints
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.numerics.contingency import cross_tabulate
from ensemble_lib.core.numerics.contingency_scores import find_optimal_matching
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.fitting.fit_result import Fit
from ensemble_lib.fitting.refit.change_tests import is_significantly_larger
from ensemble_lib.model.feature_model import Model
from ensemble_lib.model.monitoring.column_drift import find_degenerate_columns
from ensemble_lib.preprocessing.features.encoding import Encoder
from ensemble_lib.preprocessing.features.transformer import FeatureTransformer
from ensemble_lib.preprocessing.sampling.hint_sample import HintSample
from ensemble_lib.preprocessing.sampling.sample import Sample

MIN_UNREPORTED_MET_SHARE = 0.7
"""A fit warns if a smaller share of the held-out hints was met."""
_SIZE_FLAGS = {"min_cluster_size": "--min-cluster-size", "max_cluster_size": "--max-cluster-size"}


class HintMatch(NamedTuple):
    labels: list[str]
    counts: Floats
    """labels × (k + 1): the hinted rows in each cluster index, then those without a cluster."""
    clusters: Ints
    """Each label's cluster index, which no other label has; -1 if it has none."""

    @property
    def conflicts(self) -> Floats:
        """`counts` without the rows that are in their label's cluster."""
        return self.counts * (np.arange(self.counts.shape[1]) != self.clusters[:, None])


def check_hints(hints: HintSample, settings: FitSettings, progress: Progress) -> None:
    """Warn if there are no hints; raise InputError if they have more labels than clusters fit."""
    label_count = pc.count_distinct(hints.labels).as_py()
    if not label_count:
        progress.warn(f"Column {hints.column!r} holds no hints, so they have no effect.")
    if "" in hints.markers and (markers := sorted(hints.markers - {""})):
        progress.warn(
            f"Like its empty cells, {', '.join(map(repr, markers))} in {hints.column!r} means no "
            "hint; if it is a label, spell it differently."
        )
    flag, limit = ("--max-k", settings.max_k) if settings.k == "auto" else ("-k", settings.k)
    if label_count > limit:
        raise InputError(
            f"Column {hints.column!r} has {label_count} labels, and each needs its own cluster, "
            f"but {flag} allows {limit}; raise it, or use fewer labels in --hints."
        )


def add_hinted_points(
    context: FitContext, hints: HintSample | None, encoder: Encoder, transformer: FeatureTransformer
) -> FitContext:
    """Return `context` with the hinted rows that have a value, as a method receives its points."""
    if hints is None or not len(hints.rows):
        return context
    values = encoder.encode_table(hints.rows).values
    transformed = replace(transformer, rescaling=None).transform(values)
    if not (usable := transformed.present_share > 0).any():
        return context
    labels = hints.encode_labels()[1]
    return replace(context, hints=HintedPoints(transformed.points[usable], labels[usable]))


def match_hints(model: Model, hints: HintSample) -> HintMatch:
    """Assign the hinted rows, and match labels with clusters so that most hints are met."""
    labels, codes = hints.encode_labels()
    counts: Floats = np.zeros((len(labels), model.k + 1))
    if labels:
        transformed = model.transformer.transform(model.encoder.encode_table(hints.rows).values)
        indices = model.assign_points(transformed).assignments.cluster
        indices = np.where(indices < 0, model.k, indices)
        counts = cross_tabulate(codes, indices, hints.counts, (len(labels), model.k + 1))
    matched = find_optimal_matching(counts[:, :-1]) & (counts[:, :-1] > 0)
    return HintMatch(labels, counts, np.where(matched.any(axis=1), matched.argmax(axis=1), -1))


def meets_hints(model: Model, sample: Sample, previous: Record) -> bool:
    """Return whether a refit may start from `model`, whose `hints` record is `previous`.

    If hints were added, it must meet all but as many as it missed then. Otherwise their rows may
    have drifted, and it may miss as large a share as it missed of held-out hints.
    """
    if sample.hints is None:
        return True
    match = match_hints(model, sample.hints)
    totals, unmet_count = match.counts.sum(axis=1), float(match.conflicts.sum())
    previous_count = sum(conflict["rows"] for conflict in previous.get("conflicts", ()))
    if unmet_count <= previous_count or _has_degenerate_column(model, sample):
        return True
    previous_totals = {entry["label"]: entry["rows"] for entry in previous.get("labels", ())}
    if any(totals > [previous_totals.get(label, 0) for label in match.labels]):
        return False
    total, met_share = float(totals.sum()), previous["held_out_met"]
    expected_share = max(previous_count / total, 0 if met_share is None else 1 - met_share)
    is_worse = is_significantly_larger(unmet_count / total, expected_share, total)
    return bool(match.clusters.min() >= 0) and not is_worse


def _has_degenerate_column(model: Model, sample: Sample) -> bool:
    """Return whether a feature became empty or constant, in which case a refit keeps `model`."""
    if (distributions := model.baseline.distributions) is None:
        return False
    encoded = model.encoder.encode_table(sample.rows)
    current = distributions.count_rows(encoded, sample.weights / sample.base_weight)
    return bool(find_degenerate_columns(distributions, current))


def name_hinted_clusters(model: Model, hints: HintSample, previous: Record) -> Model:
    """Name each label's cluster by it, or by the name that it had in the `previous` record."""
    match = match_hints(model, hints)
    names = {entry["label"]: entry["name"] for entry in previous.get("labels", ())}
    given = {
        int(model.numbers[cluster]): names.get(label) or label
        for label, cluster in zip(match.labels, match.clusters, strict=True)
        if cluster >= 0
    }
    others = {n: name for n, name in model.given_names.items() if name not in given.values()}
    return model.with_given_names(others | given)


def build_hint_record(fit: Fit, progress: Progress) -> Record:
    """Return run.json's `hints` for the final model of `fit`, or {}; warn of unmet hints."""
    if (hints := fit.sample.hints) is None:
        return {}
    match = match_hints(fit.model, hints)
    numbers = [*fit.model.numbers.tolist(), None]  # the indices k and -1 both mean no cluster
    names: Mapping[Any, str] = fit.model.given_names
    conflicts = match.conflicts * ~_mask_edited_hints(match, fit.model)
    record = {
        "column": hints.column,
        "rows": int(match.counts.sum()),
        "held_out_met": fit.record.get("hints", {}).get("held_out_met"),
        "labels": [
            {
                "label": label,
                "rows": int(counts.sum()),
                "cluster": numbers[index],
                "name": names.get(numbers[index]),
            }
            for label, counts, index in zip(match.labels, match.counts, match.clusters, strict=True)
        ],
        "conflicts": [
            {
                "label": match.labels[row],
                "cluster": numbers[index],
                "rows": int(conflicts[row, index]),
            }
            for row, index in zip(*np.nonzero(conflicts), strict=True)
        ],
    }
    _warn_of_unmet_hints(record, fit.model.settings, progress)
    return {"hints": record}


def _mask_edited_hints(match: HintMatch, model: Model) -> Bools:
    """Mask the `counts` that a merge or a split overrules, and that are therefore no conflicts."""
    numbers, mask = model.numbers.tolist(), np.zeros(match.counts.shape, bool)
    for row, index in enumerate(match.counts[:, :-1].argmax(axis=1)):
        related = {n for split in model.edits.splits if numbers[index] in split for n in split}
        related |= model.edits.merged_numbers & {numbers[index]}
        mask[row, :-1] = np.isin(numbers, list(related))
    return mask


def _warn_of_unmet_hints(record: Record, settings: Mapping[str, Any], progress: Progress) -> None:
    """Warn of the conflicts in the `hints` record, and of labels that the features do not show."""
    column, conflicts = record["column"], record["conflicts"]
    if conflicts:
        largest = max(conflicts, key=lambda conflict: conflict["rows"])
        cluster = "no cluster" if largest["cluster"] is None else f"cluster {largest['cluster']}"
        flags = " and ".join(flag for name, flag in _SIZE_FLAGS.items() if settings.get(name))
        advice = f"{flags} can overrule hints; otherwise check" if flags else "Check"
        progress.warn(
            f"Hints in {column!r} that were not met: {sum(one['rows'] for one in conflicts):,} of "
            f"{record['rows']:,}, such as {largest['label']!r} in {cluster}. {advice} the "
            "labels of these rows."
        )
    if (share := record["held_out_met"]) is not None and share < MIN_UNREPORTED_MET_SHARE:
        progress.warn(
            f"When held out, {share:.0%} of the hints in {column!r} were met, so rows like the "
            "hinted ones may be in other clusters; add hints or features, or change -k."
        )
