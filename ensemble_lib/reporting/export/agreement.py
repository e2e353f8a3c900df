"""The agreement of an exported model with `predict`, measured by running its SQL in DuckDB."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from sqlglot import exp

from ensemble_lib.core.arrays import Bools, Floats, Ints
from ensemble_lib.core.dependencies import import_sql_module
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.core.numerics.quantization import quantize_values
from ensemble_lib.model.assignment.assigner import Assigner, apply_metric
from ensemble_lib.model.feature_model import Model
from ensemble_lib.model.grouped_model import FeatureModel, GroupedModel
from ensemble_lib.preprocessing.features.preparation import transform_batch
from ensemble_lib.preprocessing.features.transformer import TransformedRows
from ensemble_lib.reporting.export.builder import Sql, SqlBuilder
from ensemble_lib.reporting.export.dialects import DIALECTS
from ensemble_lib.reporting.export.encoder_sql import ColumnMetadata, reference_column
from ensemble_lib.reporting.export.query import assign_any_row, assign_transformed, format_query

HELD_OUT_COUNT = 1_000
_BLEND_NEIGHBOURS = 10


class Agreement(NamedTuple):
    agreeing_count: int = 0
    row_count: int = 0
    """Held-out rows, on which the whole query ran."""
    synthetic_count: int = 0
    """Synthetic points, on which only the assigner's SQL ran."""

    @property
    def share(self) -> float:
        total = self.row_count + self.synthetic_count
        return self.agreeing_count / total if total else 1.0


def measure_agreement(
    model: FeatureModel,
    models: Mapping[int, Model],
    reduced: Mapping[int, Model],
    metadata: ColumnMetadata,
    rows: pa.RecordBatch | None,
) -> Agreement:
    """Compare the SQL of the `reduced` group models with the full `models` of `model`.

    It takes up to `HELD_OUT_COUNT` of those `rows` that are not units, and synthetic points for any
    shortfall: in a small table, every row is a unit.
    """
    matches, row_count = [], 0
    if rows is not None:
        rows = rows.filter(_flag_held_out_rows(model, models, rows))[:HELD_OUT_COUNT]
        if row_count := len(rows):
            actual = _run_query(lambda sql: assign_any_row(sql, model, reduced, metadata), rows)
            matches.append(actual == model.assign(rows)["cluster"].fill_null(-1).to_numpy())
    if point_count := -((row_count - HELD_OUT_COUNT) // len(models)):
        matches += [_compare_points(models[i], reduced[i], point_count) for i in models]
    is_match = np.concatenate(matches)
    return Agreement(int(is_match.sum()), row_count, len(is_match) - row_count)


def _flag_held_out_rows(
    model: FeatureModel, models: Mapping[int, Model], rows: pa.RecordBatch
) -> Bools:
    """Return the mask of the `rows` that are not units of their group's model."""
    groups = model.find_groups(rows) if isinstance(model, GroupedModel) else np.zeros(len(rows))
    is_held_out = np.zeros(len(rows), bool)
    for index, group_model in models.items():
        if (in_group := groups == index).any():
            transformed, _ = transform_batch(
                group_model.encoder, group_model.transformer, rows.filter(in_group)
            )
            mapped = apply_metric(transformed.points, group_model.assigner.metric)
            nearest = find_nearest(mapped, group_model.assigner.points)
            is_held_out[in_group] = nearest.squared[:, 0] > 0
    return is_held_out


def _compare_points(model: Model, reduced: Model, point_count: int) -> Bools:
    """Return whether the SQL of `reduced` agrees with `model` on each synthetic point."""
    points = _draw_synthetic_points(model.assigner, point_count)
    transformed = TransformedRows(points, np.ones(len(points)), np.zeros(len(points), bool))
    expected = model.assign_points(transformed).assignments.map_clusters(model.numbers).cluster

    def assign_column(sql: SqlBuilder) -> Sql:
        point = sql.define_variable("point", reference_column(sql, "point"))
        return assign_transformed(sql, reduced, point)

    return _run_query(assign_column, pa.record_batch({"point": list(points)})) == expected


def _run_query(build_cluster: Callable[[SqlBuilder], Sql], rows: pa.RecordBatch) -> Ints:
    """Return the cluster of each of `rows` under the expression, or -1 for NULL."""
    sql = SqlBuilder(replace(DIALECTS["duckdb"], max_characters=1 << 40))
    query = format_query(sql, sql.build_scope(build_cluster, sql), exp.table_("held_out"))
    duckdb = import_sql_module("duckdb", "ensemble export")
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.execute("SET enable_progress_bar = false")
        connection.register("held_out", pa.table(rows))
        return connection.sql(query).to_arrow_table().columns[-1].fill_null(-1).to_numpy()


def _draw_synthetic_points(assigner: Assigner, count: int) -> Floats:
    """Return points before the metric, each between a random unit and one of its neighbours."""
    rng, units = np.random.default_rng(1), assigner.points
    starts = units[rng.integers(len(units), size=count)]
    neighbours = find_nearest(starts, units, _BLEND_NEIGHBOURS + 1).index
    ranks = rng.integers(min(1, neighbours.shape[1] - 1), neighbours.shape[1], count)
    offsets = units[neighbours[np.arange(count), ranks]] - starts
    points = starts + rng.uniform(0.25, 0.75, (count, 1)) * offsets
    if assigner.metric is not None:
        points = points @ np.linalg.pinv(assigner.metric)
    return quantize_values(points)
