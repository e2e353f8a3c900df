"""The `max_cluster_size` of one fit: its validation, and a sample that can measure it."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.fit_settings import CLUSTER_SIZE_TOLERANCE, FitSettings
from ensemble_lib.preprocessing.sampling.sample import Sample

MAX_SAFETY_MARGIN = 0.05
"""The fraction of the limit by which an incomplete sample's clusters may be kept below it."""
Z_SCORE = 3
ROUNDING_FACTOR = 1 + 1e-9


@dataclass(frozen=True)
class SizeLimit:
    share: float
    """The largest allowed share of the table's weight."""
    total_weight: float
    """Of the whole table, in the unit of the user's weights."""
    sample: Sample

    @classmethod
    def resolve(cls, settings: FitSettings, sample: Sample) -> Self | None:
        """Return the limit that `settings.max_cluster_size` sets; None if that is 0.

        Raises InputError if no clustering with these `settings` can meet it.
        """
        if not (size := settings.max_cluster_size):
            return None
        summary = sample.row_weights
        total = summary.total if summary else sample.n_rows
        max_weight = min(size * total if size < 1 else size, total) * ROUNDING_FACTOR
        if sample.complete and (summary is None or summary.are_counts):
            max_weight = math.floor(max_weight) * ROUNDING_FACTOR
        limit = cls(max_weight / total, total, sample)
        limit._check_feasible(size, settings)
        return limit

    def with_sample(self, sample: Sample) -> Self:
        return replace(self, sample=sample)

    @property
    def sample_weight(self) -> float:
        return float(self.sample.weights.sum())

    @property
    def sampling_error(self) -> float:
        """`Z_SCORE` standard errors of the size of a cluster at the limit, as a fraction of it."""
        if self.sample.complete:
            return 0.0
        weights = self.sample.weights
        variance = (1 - min(self.sample.threshold, 1)) * (weights @ weights) / weights.sum() ** 2
        return Z_SCORE * math.sqrt(variance * max(1 / self.share - 1, 0))

    def compute_safety_margin(self, k: int) -> float:
        """Return the fraction of the limit that is left for sampling error, with `k` clusters."""
        slack = max(1 - 1 / (k * self.share), 0)
        return min(self.sampling_error, MAX_SAFETY_MARGIN, slack)

    def compute_capacity(self, k: int) -> float:
        """Return the weight of the sample that each of `k` clusters may hold."""
        return self.share * (1 - self.compute_safety_margin(k)) * self.sample_weight

    def compute_required_rows(self, k: int) -> int:
        """Return the sample size that keeps `k` clusters within the limit's tolerance."""
        error_ratio = self.sampling_error / (CLUSTER_SIZE_TOLERANCE + self.compute_safety_margin(k))
        return math.ceil(len(self.sample.weights) * error_ratio**2)

    def _check_feasible(self, size: float, settings: FitSettings) -> None:
        """Raise InputError if the limit contradicts the minimum, k, or a group of equal rows."""
        subject, total = f"--max-cluster-size {size:,.10g}", self.total_weight
        noun = "a weight of {:,.10g}" if self.sample.row_weights else "{:,.0f} rows"
        min_share = settings.compute_min_cluster_share(total)
        required_k = math.ceil(1 / self.share) if self.share else math.inf
        max_k, flag = (settings.max_k, "--max-k") if settings.k == "auto" else (settings.k, "-k")
        if required_k > max_k and not (settings.noise and self.share):
            raise InputError(
                f"{subject} cannot be met: with {flag} {max_k} and {noun.format(total)}, a cluster "
                f"has at least {noun.format(math.ceil(total / max_k))}; raise the limit or {flag}."
            )
        if required_k * min_share > 1:
            raise InputError(
                f"{subject} needs {required_k} clusters, and {noun.format(total)} cannot give each "
                "its --min-cluster-size; raise the maximum or lower the minimum."
            )
        heaviest = float(np.max(self.sample.weights)) * self.sample.weight_unit
        if heaviest > self.share * total:
            raise InputError(
                f"{subject} cannot be met: rows with equal features always share a cluster, and "
                f"one such group has {noun.format(heaviest)}; raise the "
                "limit or add features."
            )
