"""The result columns that settings add to the assignments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.commands.migration import JOINED_COLUMN, PREVIOUS_CLUSTER
from ensemble_lib.core.arrays import Ints
from ensemble_lib.core.errors import InputError
from ensemble_lib.io.csv_output import format_as_text
from ensemble_lib.model.feature_model import Model
from ensemble_lib.model.grouped_model import UNSEEN_GROUP, GroupedModel
from ensemble_lib.model.label_model import AnyModel
from ensemble_lib.model.row_reasons import ReasonFinder
from ensemble_lib.preprocessing.features.candidate_columns import extract_field, find_column
from ensemble_lib.preprocessing.features.coders import Coder

EXTRA_COLUMN_TYPES = {
    "cluster_name": pa.string(),
    "runner_up": pa.int32(),
    "reasons": pa.list_(pa.string()),
    PREVIOUS_CLUSTER: pa.int32(),
}
MAX_VALUE_LENGTH = 60
"""Characters of a value in a reason."""
_COMPARISON_COLUMNS = frozenset({"runner_up", "reasons"})


def build_extra_schema(names: Sequence[str]) -> pa.Schema:
    """Return the fields of the extra columns `names`, in a fixed order."""
    return pa.schema(field for field in EXTRA_COLUMN_TYPES.items() if field[0] in names)


def reject_comparison_columns(names: Sequence[str]) -> None:
    """Raise InputError if `names` has a column that a consensus of labels cannot give."""
    if unsupported := sorted(_COMPARISON_COLUMNS.intersection(names)):
        raise InputError(
            f"--extra-columns {unsupported[0]} compares features, and a consensus of labels has "
            "none; its `fringe` column lists the other likely clusters."
        )


@dataclass(frozen=True)
class ExtraColumns:
    """Computes the columns of `schema` for batches of assigned rows."""

    schema: pa.Schema
    model: AnyModel
    cluster_names: Mapping[int, str]

    def append_to(self, assigned: pa.RecordBatch, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return `assigned` with the extra columns; `batch` has its features and joined column."""
        if not (names := self.schema.names):
            return assigned
        columns = {}
        if "cluster_name" in names:
            indices = pc.index_in(assigned["cluster"], pa.array(self.cluster_names, pa.int32()))
            columns["cluster_name"] = pa.array(self.cluster_names.values()).take(indices)
        if _COMPARISON_COLUMNS.intersection(names):
            columns |= self._compare_rows(assigned, batch)
        if PREVIOUS_CLUSTER in names:
            joined = batch[JOINED_COLUMN]
            columns[PREVIOUS_CLUSTER] = pc.if_else(pc.equal(joined, -1), None, joined)
        return pa.record_batch(
            [*assigned.columns, *(columns[name] for name in names)],
            pa.schema([*assigned.schema, *self.schema]),
        )

    def _compare_rows(self, assigned: pa.RecordBatch, batch: pa.RecordBatch) -> dict[str, pa.Array]:
        """Return `_compare_with_runners_up`, within each row's group if the model has groups."""
        model, with_reasons = self.model, "reasons" in self.schema.names
        if isinstance(model, Model):
            return _compare_with_runners_up(model, assigned, batch, with_reasons)
        assert isinstance(model, GroupedModel)
        schema = build_extra_schema(["runner_up", "reasons"] if with_reasons else ["runner_up"])

        def compare_group(index: int, row_indices: Ints, rows: pa.RecordBatch) -> pa.RecordBatch:
            if index != UNSEEN_GROUP and (group_model := model.get_group_model(index)):
                group_assigned = assigned.take(row_indices)
                columns: Any = _compare_with_runners_up(
                    group_model, group_assigned, rows, with_reasons
                )
            else:
                columns = {"runner_up": [None] * len(rows), "reasons": [[]] * len(rows)}
            return pa.RecordBatch.from_pydict(columns, schema)

        compared = model.map_groups(batch, compare_group)
        return dict(zip(schema.names, compared.columns, strict=True))


def _compare_with_runners_up(
    model: Model, assigned: pa.RecordBatch, batch: pa.RecordBatch, with_reasons: bool
) -> dict[str, pa.Array]:
    """Return `runner_up`: the second cluster of the fringe or else the nearest, and `reasons`."""
    finder, numbers = ReasonFinder.from_model(model), pa.array(model.numbers, pa.int32())

    def to_indices(column: pa.Array) -> Ints:
        return pc.index_in(column, numbers).fill_null(-1).to_numpy().astype(np.intp)

    clusters, runners_up = to_indices(assigned["cluster"]), np.full(len(batch), -1)
    fringe = assigned["fringe"]
    has_second = pc.list_value_length(fringe).to_numpy() > 1
    runners_up[has_second] = to_indices(pc.list_element(fringe.filter(has_second), 1))
    start, features = 0, []
    for values, _ in model.encoder.encode_blocks(batch):
        rows, points = slice(start, start + len(values)), model.transformer.transform(values).points
        nearest = finder.find_nearest_others(points, clusters[rows])
        runners_up[rows] = np.where(has_second[rows], runners_up[rows], nearest)
        if with_reasons:
            features.append(finder.rank_features(values, points, clusters[rows], runners_up[rows]))
        start = rows.stop
    columns = {"runner_up": numbers.take(pa.array(runners_up, mask=runners_up < 0))}
    if with_reasons:
        columns["reasons"] = _format_reasons(model.encoder.coders, batch, np.vstack(features))
    return columns


def _format_reasons(coders: Sequence[Coder], batch: pa.RecordBatch, features: Ints) -> pa.Array:
    """Return a list of "name=value" for each row of `features`, which index `coders` or are -1."""
    rows, slots = np.nonzero(features >= 0)
    chosen = features[rows, slots]
    parts = [pa.array([], pa.string())]
    for index in np.unique(chosen).tolist():
        coder, feature_rows = coders[index], rows[chosen == index]
        if coder.kind == "vector":
            parts.append(pa.repeat(coder.name, len(feature_rows)))
            continue
        column = batch[find_column(coder.column, batch.schema.names)].take(feature_rows)
        text = format_as_text(extract_field(column, coder.column, coder.path))
        text = pc.utf8_slice_codeunits(text, 0, MAX_VALUE_LENGTH).cast(pa.string())
        parts.append(pc.binary_join_element_wise(coder.name, text.fill_null(""), "="))
    positions = np.empty(len(chosen), np.intp)
    positions[np.argsort(chosen, kind="stable")] = np.arange(len(chosen))
    starts = np.searchsorted(rows, np.arange(len(batch) + 1)).astype(np.int32)
    return pa.ListArray.from_arrays(starts, pa.concat_arrays(parts).take(positions))
