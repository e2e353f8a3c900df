"""Mergeable row counts and weights by group, for a pass with a `GroupedModel`."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ensemble_lib.commands.assignment_counts import round_weight
from ensemble_lib.core.arrays import Floats, sum_by_group
from ensemble_lib.core.json_types import Record
from ensemble_lib.model.feature_model import FLAGS
from ensemble_lib.model.grouped_model import GroupedModel

GROUP_TOTALS = "group_totals"
"""The pass's record has this entry until it is merged into `groups`."""
_TOTALS = ("total", "core", "fringe", "unassigned", *FLAGS)


@dataclass(frozen=True)
class GroupCounter:
    model: GroupedModel
    columns: list[str]
    """The key columns, as the input spells them."""

    def count_batch(
        self, batch: pa.RecordBatch, assigned: pa.RecordBatch, weights: Floats | None
    ) -> Floats:
        """Return additive sums × (1 + groups), with the rows of unseen groups first.

        The sums are the row counts of `_TOTALS` and, with `weights`, their weights, the squared
        weights, and the number of fractional weights.
        """
        groups = self.model.find_groups(batch) + 1
        is_core, is_unassigned = map(np.asarray, (assigned["core"], assigned["cluster"].is_null()))
        terms = [np.ones(len(batch)), is_core, ~(is_core | is_unassigned), is_unassigned]
        terms += [np.asarray(assigned[flag]) for flag in FLAGS]
        if weights is not None:
            terms += [*(weights * mask for mask in terms), weights**2, weights % 1 != 0]
        return np.array([sum_by_group(groups, term, len(self.model.groups) + 1) for term in terms])

    def build_record(self, sums: Floats) -> Record:
        """Return `GROUP_TOTALS`: the `rows` and any `weights` of each column of `sums`."""
        entries = []
        for values in sums.T.tolist():
            entry: Record = {"rows": dict(zip(_TOTALS, map(int, values), strict=False))}
            if weight_sums := values[len(_TOTALS) :]:
                total, *_, squared_total, fraction_count = weight_sums
                is_relative = fraction_count and squared_total  # see `WeightSummary.unit`
                observations = round(total**2 / squared_total if is_relative else total)
                weights = dict(zip(_TOTALS, map(round_weight, weight_sums), strict=False))
                entry["weights"] = weights | {"observations": observations}
            entries.append(entry)
        return {GROUP_TOTALS: entries}
