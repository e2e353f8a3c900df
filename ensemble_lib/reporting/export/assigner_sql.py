"""The assigner as SQL: a point's cluster. Clusters, units and regions are numbered from 1."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.model.assignment.assigner import OUTLIER_SCORE_THRESHOLD, Assigner
from ensemble_lib.model.assignment.centre_scores import CentreScores
from ensemble_lib.model.assignment.centroid_assigner import CentroidAssigner
from ensemble_lib.model.assignment.gaussian_classifier import GaussianClassifier
from ensemble_lib.reporting.export.builder import Operand, Sql, SqlBuilder
from ensemble_lib.reporting.export.vote_sql import VoteSql


def assign_point(sql: SqlBuilder, assigner: Assigner, point: Sql) -> Sql:
    """As `Assigner.assign`, for the variable `point`: the cluster's rank, or NULL for noise."""
    translator = _AssignerSql(sql, assigner)
    mapped = sql.define_variable("mapped", sql.apply_quantized_map(point, assigner.metric))
    if isinstance(assigner, CentroidAssigner):
        cluster = translator.assign_by_centres(mapped)
    elif assigner.uses_knn_votes:
        cluster = translator.assign_by_votes(mapped)
    else:
        cluster = translator.assign_by_gaussians(mapped)
    if assigner.size_offsets is not None:
        cluster = translator.apply_size_offsets(point, sql.define_variable("own", cluster))
    return sql.look_up_item(assigner.ranks + 1, cluster)


def has_prototypes(assigner: Assigner) -> bool:
    """Return whether the SQL of `assigner` lists its units."""
    return assigner.uses_knn_votes or assigner.drops_noise


@dataclass(frozen=True)
class _AssignerSql:
    sql: SqlBuilder
    assigner: Assigner

    def assign_by_centres(self, point: Sql) -> Sql:
        """Return the nearest of all centres, which the assigner's index approximates."""
        sql, assigner = self.sql, self.assigner
        clusters = sql.map_range(assigner.k, lambda cluster: cluster)
        squared = sql.define_variable(
            "squared", self._compute_distances(point, assigner.points, clusters)
        )
        noise_case = [(self._is_far(clusters, squared), None)] if assigner.drops_noise else []
        return sql.build_case(noise_case, sql.find_argmin(squared))

    def assign_by_gaussians(self, point: Sql) -> Sql:
        """Return the cluster with the highest posterior times maximum belief."""
        sql, assigner = self.sql, self.assigner
        clusters = sql.map_range(assigner.k, lambda cluster: cluster)
        squared = sql.define_variable("mahalanobis", self._compute_mahalanobis(point, clusters))
        densities = sql.define_variable("densities", self._compute_densities(squared, None))
        support = sql.map_items(
            densities,
            lambda x, i: sql.fill_template(
                "x * y", x=x, y=sql.look_up_item(assigner.max_beliefs, i)
            ),
        )
        winner = sql.find_argmax(support)
        if not assigner.drops_noise:
            return winner
        gaussians = assigner.gaussian_assigner
        likeliest = sql.define_variable("likeliest", sql.find_argmax(densities))
        is_inside = sql.fill_template(
            "x <= y",
            x=sql.get_item(squared, likeliest),
            y=sql.look_up_item(gaussians.squared_radii, likeliest),
        )
        is_far = sql.build_scope(
            lambda: self._is_far(*self._search_units(point, gaussians.cluster_units, likeliest))
        )
        return sql.build_case([(is_inside, winner), (is_far, None)], winner)

    def _search_units(self, point: Sql, lists: Sequence[Ints], index: Sql) -> tuple[Sql, Sql]:
        """Return variables with the units in `lists[index]`, and their squared distances."""
        units = self.sql.define_variable("units", self._look_up_list(lists, index))
        squared = self._compute_distances(point, self.assigner.points, units)
        return units, self.sql.define_variable("squared", squared)

    def _is_far(self, units: Sql, squared: Sql) -> Sql:
        """Return whether the distance to the nearest of `units` makes the row noise."""
        sql, assigner = self.sql, self.assigner
        if assigner.noise_radius is not None:
            limits = assigner.noise_radius**2
        else:
            radii = OUTLIER_SCORE_THRESHOLD * assigner.outlier_threshold
            limits = np.where(assigner.isolation > radii, -1, radii**2)
        nearest = sql.get_item(units, sql.find_argmin(squared))
        return sql.fill_template(
            "x > y", x=sql.find_min(squared), y=sql.look_up_item(limits, nearest)
        )

    def assign_by_votes(self, point: Sql) -> Sql:
        """Return the cluster that the nearest units of the point's region vote for."""
        sql, assigner, centres = self.sql, self.assigner, self.assigner.region_centres
        regions = list(map(assigner.get_region, range(len(centres))))
        all_regions = sql.map_range(len(centres), lambda i: i)
        to_regions = sql.define_variable(
            "to_regions", self._compute_distances(point, centres, all_regions)
        )
        region = sql.define_variable("region", sql.find_argmin(to_regions))
        clusters = sql.define_variable(
            "clusters", self._look_up_list([x.clusters for x in regions], region)
        )

        # As in the assigner, the units are searched only if they can affect the result.
        is_decided = sql.fill_template("n = 1", n=sql.count_items(clusters))
        if assigner.drops_noise:
            radii = [
                -1.0 if x.constant_support is None else x.inlier_squared_radius for x in regions
            ]
            radius = sql.look_up_item(np.array(radii), region)
            is_decided = sql.fill_template("x <= y", x=sql.find_min(to_regions), y=radius)
        branches, posteriors = [(is_decided, sql.get_item(clusters, 1))], None
        if assigner.classifier is not None:
            posteriors = sql.define_variable(
                "posteriors", self._compute_posteriors(point, clusters)
            )
            branches += self._list_decisive_case(clusters, posteriors)

        def count_votes() -> Sql:
            units, squared = self._search_units(point, [x.units for x in regions], region)
            support = VoteSql(sql, assigner, units, squared).fuse_votes(clusters, posteriors)
            winner = sql.get_item(clusters, sql.find_argmax(support))
            if not assigner.drops_noise:
                return winner
            return sql.build_case([(self._is_far(units, squared), None)], winner)

        return sql.build_case(branches, sql.build_scope(count_votes))

    def _list_decisive_case(self, clusters: Sql, posteriors: Sql) -> list[tuple[Sql, Sql]]:
        """Return the CASE branch for a posterior so high that no votes can outweigh it, if any."""
        sql, weights = self.sql, self.assigner.fusion_weights
        min_posterior = float(1 + weights[:-1].sum() / weights[-1]) / 2 + 1e-3
        if self.assigner.fusion != "votes" or self.assigner.drops_noise or min_posterior >= 1:
            return []
        is_decisive = sql.fill_template("x > y", x=sql.find_max(posteriors), y=min_posterior)
        return [(is_decisive, sql.get_item(clusters, sql.find_argmax(posteriors)))]

    def _look_up_list(self, lists: Sequence[Ints], index: Operand) -> Sql:
        """Return the array `lists[index]`, with 1 added to its indices."""
        sql, stops = self.sql, np.cumsum([len(each) for each in lists])
        return sql.map_range(
            sql.look_up_item(stops, index),
            lambda i: sql.look_up_item(np.concatenate(lists).astype(int) + 1, i),
            low=sql.look_up_item(np.append(0, stops[:-1]) + 1, index),
        )

    def _compute_distances(self, point: Sql, targets: Floats, indices: Sql) -> Sql:
        """Return the squared distances of the variable `point` to the `indices` of `targets`."""
        sql = self.sql

        def compute_distance(index: Sql, _: Sql) -> Sql:
            def square_offset(value: Sql, axis: Sql) -> Sql:
                target = sql.look_up_cell(targets, index, axis)
                return sql.fill_template("POWER(x - y, 2.0)", x=value, y=target)

            return sql.sum_mapped(point, square_offset)

        return sql.map_items(indices, compute_distance)

    @property
    def _classifier(self) -> GaussianClassifier:
        assert self.assigner.classifier is not None
        return self.assigner.classifier

    def _compute_mahalanobis(self, point: Sql, clusters: Sql) -> Sql:
        """As `GaussianClassifier.compute_squared_distances`."""
        sql, whitening, centres = self.sql, self._classifier.whitening, self._classifier.centres
        if len(whitening) == 1:
            whitened = sql.define_variable("whitened", sql.apply_quantized_map(point, whitening[0]))
            return self._compute_distances(whitened, centres, clusters)

        def compute_offset(cluster: Sql, axis: Sql) -> Sql:
            column = sql.fill_template("(c - 1) * n + i", c=cluster, n=centres.shape[1], i=axis)
            whitened = sql.quantize_value(sql.dot_row(point, np.hstack(list(whitening)).T, column))
            return sql.fill_template(
                "x - y", x=whitened, y=sql.look_up_item(centres.ravel(), column)
            )

        return sql.map_items(
            clusters,
            lambda cluster, _: sql.compute_squared_norm(
                sql.map_range(centres.shape[1], lambda axis: compute_offset(cluster, axis))
            ),
        )

    def _compute_densities(self, squared: Sql, clusters: Sql | None) -> Sql:
        """As `GaussianClassifier.compute_relative_densities`; None stands for all clusters."""
        sql = self.sql

        def compute_log_density(distance: Sql, index: Sql) -> Sql:
            cluster = index if clusters is None else sql.get_item(clusters, index)
            peak = sql.look_up_item(self._classifier.log_peaks, cluster)
            return sql.fill_template("peak - x / 2.0", peak=peak, x=distance)

        return sql.compute_odds(sql.map_items(squared, compute_log_density))

    def _compute_posteriors(self, point: Sql, clusters: Sql) -> Sql:
        """As `GaussianClassifier.predict_posteriors`."""
        sql = self.sql
        squared = self._compute_mahalanobis(point, clusters)
        densities = sql.define_variable("densities", self._compute_densities(squared, clusters))
        return sql.map_items(
            densities, lambda x, _: sql.fill_template("x / y", x=x, y=sql.sum_items(densities))
        )

    def apply_size_offsets(self, point: Sql, own: Sql) -> Sql:
        """As `SizeOffsets.find_moves`: the cluster of a row that was assigned to `own`."""
        sql, limits = self.sql, self.assigner.size_offsets
        assert limits is not None
        scorer = CentreScores.from_centres(limits.centres, self.assigner.metric)

        def compute_score(cluster: Sql) -> Sql:
            product = sql.dot_row(point, scorer.directions, cluster)
            return sql.add_terms([product, sql.look_up_item(scorer.intercepts, cluster)])

        def compute_cost(score: Sql, cluster: Sql) -> Sql:
            return sql.fill_template(
                "penalty + CASE WHEN other = own THEN 0.0 WHEN margin >= knee THEN margin "
                "ELSE knee * knee / (2.0 * knee - margin) END",
                penalty=sql.look_up_item(limits.offsets, cluster),
                other=cluster,
                own=own,
                margin=sql.fill_template("x - y", x=score, y=sql.get_item(scores, own)),
                knee=float(limits.min_linear_margin),
            )

        scores = sql.define_variable("scores", sql.map_range(self.assigner.k, compute_score))
        moved = sql.find_argmin(sql.map_items(scores, compute_cost))
        return sql.build_case([(sql.fill_template("x > 0", x=own), moved)])
