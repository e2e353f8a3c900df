"""The kNN vote and the fusion rules as SQL."""

from dataclasses import dataclass

import numpy as np

from ensemble_lib.core.numerics.dempster import MIN_IGNORANCE
from ensemble_lib.core.numerics.quantization import GRID_STEP
from ensemble_lib.model.assignment.assigner import KERNEL_LEVELS, TIE_BREAK, Assigner
from ensemble_lib.model.assignment.fusion_rules import RELIABILITY
from ensemble_lib.reporting.export.builder import Operand, Sql, SqlBuilder


@dataclass(frozen=True)
class VoteSql:
    sql: SqlBuilder
    assigner: Assigner
    units: Sql
    """A variable: the array of the units of the row's region."""
    squared: Sql
    """A variable: the row's squared distance to each of `units`."""

    def fuse_votes(self, clusters: Sql, posteriors: Sql | None) -> Sql:
        """Return an array that ranks `clusters` as their support does."""
        sql, squared = self.sql, self.squared
        boundary = sql.define_variable("boundary", self._find_boundary())
        voters = sql.filter_range(
            sql.count_items(squared),
            lambda i: sql.fill_template("x <= y", x=sql.get_item(squared, i), y=boundary),
        )
        voters = sql.define_variable("voters", voters)
        weights = sql.define_variable("weights", self._compute_weights(voters, boundary))
        return self._fuse_results(clusters, voters, weights, posteriors)

    @property
    def _has_uniform_kernel(self) -> bool:
        return self.assigner.uses_uniform_kernel

    def _count_voters(self) -> Sql:
        """Return the voter count, which depends on the nearest unit."""
        sql, assigner = self.sql, self.assigner
        counts = np.minimum(assigner.neighbour_counts, assigner.neighbours)
        count: Operand = int(counts[0])
        if (counts != count).any():
            count = sql.look_up_item(
                counts, sql.get_item(self.units, sql.find_argmin(self.squared))
            )
        return sql.fill_template("LEAST(x, n - 1)", x=count, n=sql.count_items(self.units))

    def _is_own_unit(self) -> Sql:
        """Return whether the row is a unit that must not be its own neighbour."""
        return self.sql.fill_template(
            "nearest = 0.0 AND x = y",
            nearest=self.sql.find_min(self.squared),
            x=self._count_voters(),
            y=self.assigner.neighbours,
        )

    def _find_boundary(self) -> Sql:
        """Return the squared distance beyond which no unit votes."""
        sql, extra_count = self.sql, self.sql.to_node(1)
        if self._has_uniform_kernel:
            extra_count = sql.build_case([(self._is_own_unit(), 1)], 0)
        index = sql.fill_template("GREATEST(x + y, 1)", x=self._count_voters(), y=extra_count)
        return sql.get_item(sql.sort_items(self.squared), index)

    def _compute_weights(self, voters: Sql, boundary: Sql) -> Sql:
        """As `Assigner._compute_kernel_weights`, times each voter's count."""
        sql, counts = self.sql, self.assigner.counts
        nearest = sql.define_variable("nearest", sql.find_min(self.squared))

        def compute_weight(voter: Sql, _: Sql) -> Sql:
            unit, squared = sql.get_item(self.units, voter), sql.get_item(self.squared, voter)
            if self._has_uniform_kernel:
                own_shares = np.rint(np.minimum(1 / counts, 1) * KERNEL_LEVELS) / KERNEL_LEVELS
                kernel = sql.fill_template(
                    "CASE WHEN x = 0.0 AND is_own THEN remainder ELSE 1.0 END",
                    x=squared,
                    is_own=self._is_own_unit(),
                    remainder=sql.look_up_item(1 - own_shares, unit),
                )
            else:
                radius = sql.fill_template(
                    "GREATEST(x, y + z)", x=boundary, y=nearest, z=GRID_STEP**2
                )
                template = "(radius - x) * (peak / (radius - nearest))"
                if self.assigner.fusion == "votes":
                    template += " * (nearest + tiny) / (x + tiny)"
                arguments = {"peak": float(KERNEL_LEVELS), "tiny": GRID_STEP**4}
                kernel = sql.fill_template(
                    template, radius=radius, x=squared, nearest=nearest, **arguments
                )
                kernel = sql.round_to_step(kernel, 1)
            return sql.fill_template(
                "CAST(x * y AS DOUBLE)", x=kernel, y=sql.look_up_item(counts, unit)
            )

        return sql.map_items(voters, compute_weight)

    def _compute_shares(self, result: int, clusters: Sql, voters: Sql, weights: Sql) -> Sql:
        """Return the voters' weighted mean support for each of `clusters`, in one result."""
        sql, assigner = self.sql, self.assigner

        def weight_support(cluster: Sql, voter: Sql, index: Sql) -> Sql:
            unit = sql.get_item(self.units, voter)

            def read_slot(slot: Sql) -> Sql:
                return sql.fill_template(
                    "CASE WHEN listed = x THEN support ELSE 0.0 END",
                    listed=sql.look_up_cell(assigner.clusters + 1, unit, slot),
                    x=cluster,
                    support=sql.look_up_cell(
                        assigner.supports[:, result].astype(float), unit, slot
                    ),
                )

            support = sql.sum_items(sql.map_range(assigner.clusters.shape[1], read_slot))
            return sql.fill_template("x * y", x=sql.get_item(weights, index), y=support)

        def compute_share(cluster: Sql, _: Sql) -> Sql:
            votes = sql.sum_mapped(voters, lambda x, i: weight_support(cluster, x, i))
            return sql.fill_template("x / y", x=votes, y=sql.sum_items(weights))

        return sql.map_items(clusters, compute_share)

    def _fuse_results(
        self, clusters: Sql, voters: Sql, weights: Sql, posteriors: Sql | None
    ) -> Sql:
        """Return the sum of the results' evidence; each rule's support increases with it."""
        sql, assigner = self.sql, self.assigner
        results = [
            self._compute_shares(result, clusters, voters, weights)
            for result in range(assigner.supports.shape[1])
        ]
        if posteriors is not None:
            results.append(posteriors)
        if len(results) == 1:
            return results[0]
        voter_count = (
            sql.sum_items(weights) if self._has_uniform_kernel else float(assigner.neighbours)
        )
        evidence = [self._compute_evidence(x, i, voter_count) for i, x in enumerate(results)]
        evidence = [sql.define_variable("evidence", each) for each in evidence]
        return sql.map_range(
            sql.count_items(clusters),
            lambda i: sql.add_terms([sql.get_item(each, i) for each in evidence]),
        )

    def _compute_evidence(self, shares: Sql, result: int, voter_count: Operand) -> Sql:
        """Return one result's term for each cluster, under the assigner's fusion rule."""
        sql, assigner = self.sql, self.assigner
        weight, tie_break = float(assigner.fusion_weights[result]), TIE_BREAK * (result == 0)
        if assigner.fusion == "votes":
            weight = weight / float(assigner.fusion_weights.sum()) + tie_break
            return sql.map_items(shares, lambda x, _: sql.fill_template("x * y", x=x, y=weight))
        if assigner.fusion == "paper":
            template = "LN(n * x + 1.0) + tiny * x"
            return sql.map_items(
                shares, lambda x, _: sql.fill_template(template, x=x, n=voter_count, tiny=tie_break)
            )
        return self._discount_shares(sql.define_variable("shares", shares), weight, tie_break)

    def _discount_shares(self, shares: Sql, weight: float, tie_break: float) -> Sql:
        """As `fuse_discounted`: one result's log-odds in `combine_masses`."""
        sql, k, n = self.sql, self.assigner.k, float(self.assigner.neighbours)
        total = sql.sum_items(shares)
        # Σ(share − 1/k)² over all k clusters, of which only those in the region have a share.
        discount = sql.fill_template(
            "factor * SQRT(GREATEST(squares - (2.0 * total - 1.0) * uniform, 0.0))",
            factor=RELIABILITY * weight * n / (n + 1) / np.sqrt(1 - 1 / max(k, 2)),
            squares=sql.compute_squared_norm(shares),
            total=total,
            uniform=1 / k,
        )
        template = (
            "LN(1.0 + discount * (n * x + uniform) / (n + 1.0) "
            "/ GREATEST(1.0 - discount * (n * total + 1.0) / (n + 1.0), minimum)) + tiny * x"
        )
        constants = {"n": n, "uniform": 1 / k, "minimum": MIN_IGNORANCE, "tiny": tie_break}
        discount = sql.define_variable("discount", discount)
        return sql.map_items(
            shares,
            lambda x, _: sql.fill_template(
                template, discount=discount, x=x, total=total, **constants
            ),
        )
