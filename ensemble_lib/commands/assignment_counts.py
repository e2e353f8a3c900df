"""Mergeable counts and weights of assignments, quantised so that the merge order has no effect."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Floats, Ints, sum_by_group
from ensemble_lib.model.feature_model import ASSIGNMENT_SCHEMA, FLAGS
from ensemble_lib.preprocessing.sampling.weights import WeightSummary
from ensemble_lib.reporting.explanation.records import merge_records

BELIEF_BINS = 20
BELIEF_STEPS = 1 << 20
"""The fixed-point scale of belief sums."""
WEIGHT_DIGITS = 7
"""The significant digits that a quantised weight keeps."""


@dataclass(frozen=True)
class AssignmentWeights:
    """The sums of the row weights."""

    summary: WeightSummary
    by_cluster: Floats
    """3 × clusters: the weight, the core's weight, and the weighted belief sum."""
    flag_weights: Floats
    """The weight of the rows without a cluster, and then of each of `FLAGS`."""

    @classmethod
    def from_batch(cls, numbers: Ints, batch: pa.RecordBatch, weights: Floats) -> Self:
        """Sum the `weights` of a batch, as `AssignmentCounts.from_batch` counts its rows."""
        unassigned = int(numbers[-1]) + 1
        clusters = batch["cluster"].fill_null(unassigned).to_numpy()
        belief_steps = np.rint(batch["belief"].to_numpy().astype(np.float64) * BELIEF_STEPS)
        by_cluster = [
            sum_by_group(clusters, values, unassigned)[numbers]
            for values in (weights, weights * np.asarray(batch["core"]), weights * belief_steps)
        ]
        masks = [clusters == unassigned, *(np.asarray(batch[flag]) for flag in FLAGS)]
        flag_weights = np.array([weights[mask].sum() for mask in masks])
        return cls(WeightSummary.from_weights(weights), np.stack(by_cluster), flag_weights)

    def merge(self, other: Self) -> Self:
        return type(self)(
            self.summary.merge(other.summary),
            self.by_cluster + other.by_cluster,
            self.flag_weights + other.flag_weights,
        )

    def update_record(self, record: dict[str, Any]) -> dict[str, Any]:
        """Return the counts' `record` with the weights and shares, and with weighted beliefs."""
        total = self.summary.total
        assigned, core, belief_sum = self.by_cluster.sum(axis=1).tolist()
        totals = {"total": total, "core": core, "fringe": assigned - core}
        totals |= zip(("unassigned", *FLAGS), self.flag_weights.tolist(), strict=True)
        observations = round(total / self.summary.unit)
        clusters = [
            {
                "cluster": entry["cluster"],
                "weight": round_weight(weight),
                "core_weight": round_weight(core_weight),
                "share": round(weight / (total or 1), 6),
                "belief": _compute_mean_belief(belief, weight),
            }
            for entry, (weight, core_weight, belief) in zip(
                record["clusters"], self.by_cluster.T.tolist(), strict=True
            )
        ]
        weights = {key: round_weight(value) for key, value in totals.items()}
        weighted = {
            "weights": weights | {"observations": observations},
            "clusters": clusters,
            "belief": record["belief"] | {"mean": _compute_mean_belief(belief_sum, assigned)},
        }
        return merge_records(record, weighted)


@dataclass(frozen=True)
class AssignmentCounts:
    numbers: Ints
    """The cluster numbers, ascending."""
    row_count: int
    by_cluster: Ints
    """4 × clusters: rows, core rows, other clusters' rows in its fringe, and the belief sum."""
    belief_histogram: Ints
    flag_counts: Ints
    """The row count for each of `FLAGS`."""
    weights: AssignmentWeights | None = None

    @classmethod
    def create_empty(cls, numbers: Ints) -> Self:
        return cls.from_batch(numbers, pa.RecordBatch.from_pylist([], ASSIGNMENT_SCHEMA))

    @classmethod
    def from_batch(
        cls, numbers: Ints, batch: pa.RecordBatch, row_weights: Floats | None = None
    ) -> Self:
        """Count a batch of `ASSIGNMENT_SCHEMA`; `numbers` are the cluster numbers, ascending."""

        def sum_by_cluster(clusters: Ints, weights: Any = None) -> Ints:
            sums = np.bincount(clusters, weights, numbers[-1] + 1)
            return sums[numbers].astype(np.int64)

        rows = batch.filter(batch["cluster"].is_valid()) if batch["cluster"].null_count else batch
        cluster, belief = rows["cluster"].to_numpy(), rows["belief"].to_numpy().astype(np.float64)
        fringe_clusters = rows["fringe"].flatten().to_numpy()
        own_clusters = cluster[rows["fringe"].value_parent_indices().to_numpy()]
        belief_steps = np.rint(belief * BELIEF_STEPS)
        by_cluster = [
            sum_by_cluster(cluster),
            sum_by_cluster(cluster, rows["core"].to_numpy(zero_copy_only=False)),
            sum_by_cluster(fringe_clusters[fringe_clusters != own_clusters]),
            sum_by_cluster(cluster, belief_steps),
        ]
        bins = np.minimum(belief * BELIEF_BINS, BELIEF_BINS - 1)
        histogram = np.bincount(bins.astype(np.intp), minlength=BELIEF_BINS)
        flag_counts = np.array([batch[flag].true_count for flag in FLAGS])
        weights = None
        if row_weights is not None:
            weights = AssignmentWeights.from_batch(numbers, batch, row_weights)
        return cls(numbers, batch.num_rows, np.stack(by_cluster), histogram, flag_counts, weights)

    def merge(self, other: Self) -> Self:
        """Return the sum of both counts, which must have the same `numbers`."""
        weights = self.weights or other.weights
        if self.weights and other.weights:
            weights = self.weights.merge(other.weights)
        return type(self)(
            self.numbers,
            self.row_count + other.row_count,
            self.by_cluster + other.by_cluster,
            self.belief_histogram + other.belief_histogram,
            self.flag_counts + other.flag_counts,
            weights,
        )

    def to_record(self) -> dict[str, Any]:
        """Return the run.json entries `k`, `rows`, `clusters`, `belief` and any `weights`."""
        assigned_count, core_count, _, belief_sum = self.by_cluster.sum(axis=1).tolist()
        counts = zip(self.numbers.tolist(), self.by_cluster.T.tolist(), strict=True)
        record = {
            "k": len(self.numbers),
            "rows": {
                "total": self.row_count,
                "core": core_count,
                "fringe": assigned_count - core_count,
                "unassigned": self.row_count - assigned_count,
                **dict(zip(FLAGS, self.flag_counts.tolist(), strict=True)),
            },
            "clusters": [
                {
                    "cluster": number,
                    "rows": rows,
                    "core": core,
                    "fringe": rows - core,
                    "nearby": nearby,
                    "belief": _compute_mean_belief(belief, rows),
                }
                for number, (rows, core, nearby, belief) in counts
            ],
            "belief": {
                "mean": _compute_mean_belief(belief_sum, assigned_count),
                "histogram": self.belief_histogram.tolist(),
            },
        }
        return self.weights.update_record(record) if self.weights else record


def round_weight(weight: float) -> float:
    """Round a sum of weights to `WEIGHT_DIGITS` significant digits, or to an integer if longer."""
    if weight <= 0:
        return 0.0
    return round(weight, max(WEIGHT_DIGITS - 1 - math.floor(math.log10(weight)), 0))


def _compute_mean_belief(fixed_point_sum: float, weight: float) -> float:
    """Return the mean, to 6 decimals, of a sum in units of 1 / `BELIEF_STEPS`; 0 without rows."""
    return round(fixed_point_sum / BELIEF_STEPS / (weight or 1), 6)
