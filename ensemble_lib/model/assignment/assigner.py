"""Assignment of rows to clusters by kNN votes of the units, or by a Gaussian classifier.

Only NumPy runs here, on quantised values, so that results are exact. The space is partitioned
into regions, each with a list of the units that can be nearest to its rows. A row is thus
compared with about 3·√units points and the few clusters near it, however large k is.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Bools, Floats, Ints, iter_group_indices
from ensemble_lib.core.numerics.distances import compute_squared_norms, split_row_blocks
from ensemble_lib.core.numerics.neighbours import (
    CACHE_CELLS,
    MAX_KD_TREE_DIMENSIONS,
    append_ones,
    build_query_matrix,
    iter_row_minima,
)
from ensemble_lib.core.numerics.quantization import GRID_STEP, apply_quantized_map
from ensemble_lib.core.serialization import stored
from ensemble_lib.model.assignment.centre_scores import CentreScores
from ensemble_lib.model.assignment.float32_prefilter import Float32Prefilter
from ensemble_lib.model.assignment.fusion_rules import FUSION_RULES
from ensemble_lib.model.assignment.gaussian_assigner import GaussianAssigner
from ensemble_lib.model.assignment.gaussian_classifier import GaussianClassifier
from ensemble_lib.model.assignment.row_assignments import (
    Assignments,
    assign_by_support,
    assign_unambiguous,
    merge_assignments,
)
from ensemble_lib.model.assignment.size_offsets import SizeOffsets, move_assignments, move_support

OUTLIER_SCORE_THRESHOLD = 1.5
"""A row is an outlier above this outlier score, where half its support is left. The score is the
distance to the nearest unit divided by that unit's `outlier_threshold`."""
EXTREME_VALUE_SCORE = 3
"""Minimum outlier score of a row with an extreme value."""
KERNEL_LEVELS = 1024
"""Kernel weights are integers up to this, so that their sums are exact."""
TIE_BREAK = 1e-9
MAX_SMALL_BATCH_ROWS = 8
"""Up to this many rows, the number of NumPy calls costs more than the arithmetic."""


def apply_metric(points: Floats, metric: Floats | None) -> Floats:
    """Return `points @ metric`, quantised as in assignment; `points` if `metric` is None."""
    return points if metric is None else apply_quantized_map(points, metric)


def apply_metric_unquantized(points: Floats, metric: Floats | None) -> Floats:
    """Return `points @ metric` without rounding; `points` if `metric` is None."""
    return points if metric is None else points @ metric


class AssignerOutput(NamedTuple):
    assignments: Assignments
    outlier: Bools
    noise: Bools
    """Outliers that got no cluster."""


class _Region(NamedTuple):
    units: Ints
    query_matrix: Floats
    clusters: Ints
    vote_table: Floats
    """units × (results · clusters + 1): each unit's supports times its count, then its count."""
    constant_support: Floats | None
    """The support of every row in the region, if all its units have the same supports."""
    inlier_squared_radius: float
    """Rows within this squared distance of the centre need no outlier discount."""


class _UnambiguousRows(NamedTuple):
    """Inliers that support a single cluster, as most rows do."""

    rows: Ints
    cluster: Ints
    support: Floats


class _ScoredRows(NamedTuple):
    """Rows with their support, rows × `clusters`."""

    rows: Ints
    clusters: Ints
    support: Floats
    outlier: Bools
    noise: Bools


@stored(
    "assigner",
    core_thresholds="thresholds",
    fusion_weights="trust",
    neighbour_counts="reach",
    outlier_threshold="fence",
    region_centres="cell_centres",
    region_starts="cell_starts",
    region_units="cell_units",
    classifier="witness",
)
@dataclass(frozen=True)
class Assigner:
    """Assigns transformed rows to clusters; built by `build_assigner`.

    Arrays have one entry for each unit unless stated otherwise.
    """

    points: Floats
    counts: Floats
    """The unit's weight, relative to the median weight."""
    clusters: Ints
    """units × slots: the clusters that the unit supports, padded with others."""
    supports: Floats
    """units × results × slots."""
    neighbour_counts: Ints
    """The number of voters for a row nearest to this unit; lower in a tiny cluster."""
    isolation: Floats
    """The distance within which the unit and its neighbours hold `MIN_NEIGHBOURS` sampled rows."""
    outlier_threshold: Floats
    """The distance from the unit beyond which a row's support is discounted."""
    region_centres: Floats
    region_starts: Ints
    region_units: Ints
    """Region c lists `region_units[region_starts[c] : region_starts[c + 1]]`."""
    exact: bool
    """True if the units are the table's own distinct rows."""
    fusion: str
    neighbours: int
    fusion_weights: Floats
    """One for each result, then one for the classifier."""
    ranks: Ints
    """For each of the method's clusters, its index by falling size."""
    core_thresholds: Floats
    """For each of the method's clusters, the minimum belief of a core row."""
    fringe_floor: float
    metric: Floats | None
    classifier: GaussianClassifier | None
    noise_radius: Floats | None = None
    """The distance from the unit at which background noise begins, if the sample had any."""
    drops_noise: bool = False
    """Whether background noise (or, without `noise_radius`, an outlier) gets no cluster."""
    size_offsets: SizeOffsets | None = None
    """For the method's clusters, if some would exceed `max_cluster_size`."""

    @property
    def k(self) -> int:
        return len(self.ranks)

    def assign(
        self, points: Floats, known: Floats | None = None, extreme: Bools | None = None
    ) -> AssignerOutput:
        """Assign quantised `points` to cluster indices, which are ordered by falling size.

        `known` is each row's share of non-missing values, which scales its support. `extreme`
        flags the rows with an extreme value.
        """
        parts, outlier, noise = [], np.zeros(len(points), bool), np.zeros(len(points), bool)
        for part in self._score_rows(points, known, extreme):
            if isinstance(part, _UnambiguousRows):
                assignments = assign_unambiguous(
                    part.cluster, part.support, self.core_thresholds.take(part.cluster)
                )
                parts.append((part.rows, assignments.map_clusters(self.ranks)))
                continue
            assignments = assign_by_support(
                part.support, self.core_thresholds[part.clusters], self.fringe_floor, part.outlier
            )
            parts.append((part.rows, assignments.map_clusters(self.ranks[part.clusters])))
            outlier[part.rows], noise[part.rows] = part.outlier, part.noise
        assignments = merge_assignments(parts, len(points))
        if self.size_offsets is not None:
            moves = self._find_size_moves(points, assignments.cluster)
            assignments = move_assignments(assignments, *moves, self.fringe_floor)
        return AssignerOutput(assignments, outlier, noise)

    def compute_support(
        self, points: Floats, known: Floats | None = None, extreme: Bools | None = None
    ) -> Floats:
        """Return the support, points × k, for the arguments of `assign`; its maximum is belief."""
        all_support = np.zeros((len(points), self.k))
        for part in self._score_rows(points, known, extreme):
            if isinstance(part, _UnambiguousRows):
                all_support[part.rows, self.ranks[part.cluster]] = part.support
            else:
                all_support[np.ix_(part.rows, self.ranks[part.clusters])] = part.support
        clusters = np.where(all_support.any(axis=1), all_support.argmax(axis=1), -1)
        np.minimum(all_support, 1, out=all_support)
        if self.size_offsets is not None:
            rows, targets = self._find_size_moves(points, clusters)
            move_support(all_support, rows, clusters[rows], targets)
        return all_support

    def _find_size_moves(self, points: Floats, clusters: Ints) -> tuple[Ints, Ints]:
        """Return the rows that `size_offsets` moves out of `clusters`, and their new clusters."""
        offsets, scorer = self._ranked_size_offsets
        return offsets.find_moves(scorer, points, clusters)

    @cached_property
    def _ranked_size_offsets(self) -> tuple[SizeOffsets, CentreScores]:
        """`size_offsets` by falling cluster size, and the scorer of their centres."""
        assert self.size_offsets is not None
        offsets = self.size_offsets.take(np.argsort(self.ranks))
        return offsets, CentreScores.from_centres(offsets.centres, self.metric)

    @property
    def uses_knn_votes(self) -> bool:
        """True if assignment uses kNN votes, False if it uses the classifier alone.

        In few dimensions kNN search is fast, and detects empty areas that Gaussians cover.
        """
        if (
            self.classifier is None
            or self.exact
            or self.fusion_weights[-1] <= self.fusion_weights[0]
        ):
            return True
        return self.points.shape[1] <= MAX_KD_TREE_DIMENSIONS

    @cached_property
    def unanimous_belief(self) -> float:
        """The fusion rule's belief when all neighbours and results agree."""
        shares, voters = np.ones((len(self.fusion_weights), 1, 1)), np.full(1, self.neighbours)
        return float(FUSION_RULES[self.fusion](shares, voters, self.k, self.fusion_weights)[0, 0])

    def _score_rows(
        self, points: Floats, known: Floats | None, extreme: Bools | None
    ) -> Iterator[_UnambiguousRows | _ScoredRows]:
        """Yield the rows' support in groups; a row given 0 may recur in a later group."""
        if self.uses_knn_votes:
            return self._score_by_knn_votes(points, known, extreme)
        known = np.ones(len(points)) if known is None else known
        return self._score_by_classifier(points, known, known < 0 if extreme is None else extreme)

    def _score_by_classifier(
        self, points: Floats, known: Floats, extreme: Bools
    ) -> Iterator[_UnambiguousRows | _ScoredRows]:
        """Yield the prefilter's result for all rows, then exact scores for the ambiguous ones."""
        if len(points) <= MAX_SMALL_BATCH_ROWS:  # the prefilter would cost more than it saves
            (rows,) = known.nonzero()
        else:
            cluster = self._prefilter.predict_unambiguous(points).astype(np.intp)
            rows = np.flatnonzero(((cluster == self.k) | extreme) & (known != 0))
            cluster = np.minimum(cluster, self.k - 1)
            support = self.max_beliefs.take(cluster) * known
            support[rows] = 0
            yield _UnambiguousRows(np.arange(len(points)), cluster, support)
        for block in split_row_blocks(len(rows), self.k, 2 * CACHE_CELLS):
            yield self._score_ambiguous_rows(rows[block], points, known, extreme)

    def _score_ambiguous_rows(
        self, rows: Ints, points: Floats, known: Floats, extreme: Bools
    ) -> _ScoredRows:
        """Score `points[rows]` with the exact Gaussians, and discount the outliers."""
        block_points, discount = apply_metric(points[rows], self.metric), known[rows]
        support, out_of_range = self.gaussian_assigner.predict_shares(block_points)
        outlier, noise = np.zeros(len(rows), bool), np.zeros(len(rows), bool)
        if len(suspects := (out_of_range | extreme[rows]).nonzero()[0]):
            unit, squared = self.gaussian_assigner.find_nearest_unit(
                block_points[suspects], support[suspects].argmax(axis=1)
            )
            factor, outlier[suspects], noise[suspects] = self._compute_outlier_discount(
                np.sqrt(squared), unit, extreme[rows[suspects]]
            )
            discount[suspects] *= factor
        support *= self.max_beliefs
        support *= discount[:, None]
        return _ScoredRows(rows, np.arange(self.k), support, outlier, noise)

    @cached_property
    def gaussian_assigner(self) -> GaussianAssigner:
        """The classifier with each cluster's units and inlier radius; requires `classifier`."""
        assert self.classifier is not None
        compute_discount = partial(self._compute_outlier_discount, extreme=False)
        return GaussianAssigner.from_units(
            self.classifier, self.points, self.clusters[:, 0], self.isolation, compute_discount
        )

    @cached_property
    def _prefilter(self) -> Float32Prefilter:
        """The float32 approximation of the classifier, for points before the metric."""
        return Float32Prefilter.from_gaussians(self.gaussian_assigner, self.metric)

    @cached_property
    def max_beliefs(self) -> Floats:
        """For each cluster, the belief of a row whose posterior is 1."""
        medians = [
            np.median(self.supports[units, :, 0], axis=0)
            for units in self.gaussian_assigner.cluster_units
        ]
        return self._fuse_shares(np.vstack([np.transpose(medians), np.ones(self.k)])[:, :, None])[
            :, 0
        ]

    def _score_by_knn_votes(
        self, points: Floats, known: Floats | None, extreme: Bools | None
    ) -> Iterator[_UnambiguousRows | _ScoredRows]:
        """Yield the rows' support from their nearest units, region by region."""
        augmented, norms = self._augment_points(points)
        for region, in_region, to_centre in self._group_by_region(augmented, known):
            if region.constant_support is not None:
                # Fast path for most rows: near the centre, no search among the units is needed.
                is_inlier = to_centre + norms[in_region] <= region.inlier_squared_radius
                if extreme is not None:
                    is_inlier &= ~extreme[in_region]
                rows, in_region = in_region[is_inlier], in_region[~is_inlier]
                if len(rows):
                    known_share = np.ones(len(rows)) if known is None else known[rows]
                    yield _UnambiguousRows(
                        rows,
                        region.clusters.repeat(len(rows)),
                        region.constant_support[0] * known_share,
                    )
            for block in split_row_blocks(len(in_region), len(region.units), 2 * CACHE_CELLS):
                rows = in_region[block]
                block_points = augmented.take(rows, axis=0)
                voter_indices, partial_distances = self._find_voters(
                    region, block_points @ region.query_matrix
                )
                row_norms = norms[rows]
                first_voters = voter_indices[0]
                squared, unit = partial_distances + row_norms, region.units[first_voters]
                is_extreme = False if extreme is None else extreme[rows]
                discount, outlier, noise = self._compute_outlier_discount(
                    np.sqrt(squared[0]), unit, is_extreme
                )
                support = region.constant_support
                if support is None:
                    support = self._aggregate_knn_votes(
                        region, block_points[:, :-1], voter_indices, squared
                    )
                if known is not None:
                    discount *= known[rows]
                yield _ScoredRows(
                    rows, region.clusters, support * discount[:, None], outlier, noise
                )

    def _compute_outlier_discount(
        self, distance: Floats, unit: Ints, extreme: Bools | bool
    ) -> tuple[Floats, Bools, Bools]:
        """Return each row's support factor, outlier flag and noise flag.

        `distance` is the row's distance to its nearest unit, whose index is `unit`.
        """
        min_score = EXTREME_VALUE_SCORE * extreme
        unit_isolation = self.isolation[unit]
        effective_distance = np.maximum(distance, unit_isolation)
        score = effective_distance / self.outlier_threshold[unit]
        noise_score = score = np.maximum(score, min_score)
        if self.noise_radius is not None:
            noise_radius = self.noise_radius[unit]
            relative_distance = OUTLIER_SCORE_THRESHOLD * distance / noise_radius
            noise_score = np.maximum(relative_distance, min_score)
            score = np.maximum(score, noise_score)
        noise = (noise_score > OUTLIER_SCORE_THRESHOLD) & self.drops_noise
        discount = ~noise / (1 + 4 * np.maximum(score - 1, 0) ** 2)
        return discount, score > OUTLIER_SCORE_THRESHOLD, noise

    def _augment_points(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the points under the metric with a column of ones, and their squared norms."""
        augmented, norms = np.empty((len(points), self.points.shape[1] + 1)), np.empty(len(points))
        for rows in split_row_blocks(len(points), points.shape[1], CACHE_CELLS // 4):
            block = apply_metric(points[rows], self.metric)
            augmented[rows, :-1], augmented[rows, -1] = block, 1
            norms[rows] = compute_squared_norms(block)
        return augmented, norms

    def _group_by_region(
        self, augmented: Floats, known: Floats | None
    ) -> Iterator[tuple[_Region, Ints, Floats]]:
        """Yield each region, its rows, and their squared distances to its centre minus norms."""
        centre_matrix, n_regions = self._centre_matrix, len(self.region_centres)
        region_index, to_centre = np.empty(len(augmented), np.int16), np.empty(len(augmented))
        for rows in split_row_blocks(len(augmented), n_regions, CACHE_CELLS):
            region_index[rows], to_centre[rows] = next(
                iter_row_minima(augmented[rows] @ centre_matrix)
            )
        if known is not None:
            region_index[known == 0] = n_regions
        for index, in_region in iter_group_indices(region_index, n_regions):
            yield self.get_region(index), in_region, to_centre[in_region]

    def _find_voters(self, region: _Region, partial_distances: Floats) -> tuple[Ints, Floats]:
        """Return the indices and partial distances of each row's nearest units, ties included.

        Both are voters × rows, nearest first. A partial distance is a squared distance minus the
        row's squared norm.
        """
        needs_votes = region.constant_support is None
        if needs_votes and len(partial_distances) == 1:  # one selection in place of many minima
            distances = partial_distances[0]
            last = min(self.neighbours, len(distances) - 1)
            (nearest,) = (distances <= np.partition(distances, last)[last]).nonzero()
            nearest = nearest[distances[nearest].argsort(kind="stable"), None]
            return nearest, distances[nearest]
        ranked = iter_row_minima(partial_distances)
        voters = list(islice(ranked, self.neighbours + 1 if needs_votes else 1))
        cutoff = voters[-1 if self.uses_uniform_kernel else 0][1]
        while needs_votes and len(voters) < len(region.units) and np.any(voters[-1][1] == cutoff):
            voters.append(next(ranked))
        indices, values = zip(*voters, strict=True)
        return np.array(indices), np.array(values)

    def _aggregate_knn_votes(
        self, region: _Region, points: Floats, voter_indices: Ints, squared: Floats
    ) -> Floats:
        """Return the fused support, rows × region's clusters, from the rows' voters."""
        kernel = np.ascontiguousarray(
            self._compute_kernel_weights(squared, region.units[voter_indices[0]]).T
        )
        sums = np.empty((len(points), 1, region.vote_table.shape[1]))
        for rows in split_row_blocks(
            len(points), len(voter_indices) * region.vote_table.shape[1], CACHE_CELLS
        ):
            sums[rows] = kernel[rows, None] @ region.vote_table.take(voter_indices.T[rows], axis=0)
        total = sums[:, 0, -1]
        shares: Floats = sums[:, 0, :-1] / total[:, None]
        shares = shares.reshape(len(points), -1, len(region.clusters)).swapaxes(0, 1)
        if self.classifier is not None:
            shares = np.concatenate(
                [shares, self.classifier.predict_posteriors(points, region.clusters)[None]]
            )
        return self._fuse_shares(shares, total if self.uses_uniform_kernel else None)

    @property
    def uses_uniform_kernel(self) -> bool:
        """Whether voters weigh equally: under the paper's rule on exact units only.

        On landmarks, equal weights would make belief discontinuous.
        """
        return self.fusion == "paper" and self.exact

    def _compute_kernel_weights(self, squared: Floats, nearest_unit: Ints) -> Floats:
        """Return each voter's weight, voters × rows; 0 beyond the row's neighbour count."""
        min_squared, rows = squared[0], np.arange(len(nearest_unit))
        voter_count = np.minimum(
            self.neighbour_counts[nearest_unit], min(self.neighbours, len(squared) - 1)
        )
        if self.uses_uniform_kernel:
            # A row is not its own neighbour, unless that would erase a tiny cluster.
            is_unit = (min_squared == 0) & (voter_count == self.neighbours)
            kernel = (squared <= squared[voter_count - 1 + is_unit, rows]).astype(np.float64)
            inverse_counts = 1 / self.counts[nearest_unit]
            own_share = np.minimum(inverse_counts, 1)
            kernel[0] -= is_unit * np.rint(own_share * KERNEL_LEVELS) / KERNEL_LEVELS
            return kernel
        boundary_squared = squared[voter_count, rows]
        radius = np.maximum(boundary_squared, min_squared + GRID_STEP**2)
        kernel = np.maximum(radius - squared, 0) * (KERNEL_LEVELS / (radius - min_squared))
        if self.fusion == "votes":  # by inverse distance, so that a unit gets its own support
            kernel = kernel * (min_squared + GRID_STEP**4) / (squared + GRID_STEP**4)
        return np.rint(kernel)

    def _fuse_shares(self, shares: Floats, voters: Floats | None = None) -> Floats:
        """Fuse `shares`, results × rows × clusters, into the support, rows × clusters."""
        if voters is None:
            voters = np.full(shares.shape[1], self.neighbours)
        support = FUSION_RULES[self.fusion](
            shares, voters, self.k, self.fusion_weights[: len(shares)]
        )
        if self.fusion == "discounted":  # so that belief means the same for every k and recipe
            support = support / self.unanimous_belief
        return support + TIE_BREAK * (shares[0] + 1)

    @cached_property
    def _centre_matrix(self) -> Floats:
        return build_query_matrix(self.region_centres)

    @cached_property
    def _region_cache(self) -> dict[int, _Region]:
        return {}

    def get_region(self, index: int) -> _Region:
        """Return the tables of region `index`, built on first use; racing threads build equals."""
        if (region := self._region_cache.get(index)) is None:
            units = self.region_units[self.region_starts[index] : self.region_starts[index + 1]]
            region = self._build_region(units, self.region_centres[index])
            self._region_cache[index] = region
        return region

    def _build_region(self, units: Ints, centre: Floats) -> _Region:
        """Precompute the search and vote tables of the region that lists `units`."""
        unit_clusters, supports = self.clusters[units], self.supports[units].astype(np.float64)
        unit, slot = np.nonzero(supports.any(axis=1) | (np.arange(unit_clusters.shape[1]) == 0))
        clusters, column = np.unique(unit_clusters[unit, slot], return_inverse=True)
        table = np.zeros((len(units), supports.shape[1], len(clusters)))
        table[unit, :, column] = supports[unit, :, slot]
        constant_support = None
        if len(clusters) == 1 and np.all(table == table[0]):
            classifier_shares = np.ones((len(self.fusion_weights) - table.shape[1], 1))
            constant_support = self._fuse_shares(np.vstack([table[0], classifier_shares])[:, None])
        vote_table = append_ones(table.reshape(len(units), -1)) * self.counts[units, None]
        squared = compute_squared_norms(self.points[units] - centre)
        unit = units[squared.argmin()]
        offset, radius = np.sqrt(squared.min()), float(self.outlier_threshold[unit])
        if self.noise_radius is not None:
            radius = min(radius, float(self.noise_radius[unit]) / 2)
        radius = radius**2 if max(offset, self.isolation[unit]) <= radius else -1.0
        return _Region(
            units,
            build_query_matrix(self.points[units]),
            clusters,
            vote_table,
            constant_support,
            radius,
        )

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Pickle the fields only; the cached tables are rebuilt where they are needed."""
        return Assigner, tuple(getattr(self, field.name) for field in fields(self))
