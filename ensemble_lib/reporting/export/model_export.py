"""Export of a model within a dialect's size bound, and refusal if it would be inaccurate."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import pyarrow as pa
from sqlglot import exp

from ensemble_lib.core.errors import GateError, InputError
from ensemble_lib.model.assignment.assigner import Assigner
from ensemble_lib.model.feature_model import Model
from ensemble_lib.model.grouped_model import FeatureModel
from ensemble_lib.reporting.export.agreement import Agreement, measure_agreement
from ensemble_lib.reporting.export.builder import QuerySizeError, SqlBuilder
from ensemble_lib.reporting.export.dialects import Dialect
from ensemble_lib.reporting.export.encoder_sql import ColumnMetadata
from ensemble_lib.reporting.export.prototypes import list_prototype_assigners, reduce_prototypes
from ensemble_lib.reporting.export.query import assign_any_row, format_query

MIN_AGREEMENT = 0.99
MAX_GROUPS = 50
"""Bounds the groups that have a model, as each adds seconds to Spark's compilation."""
_CHARACTERS_PER_COORDINATE = 6
"""A low estimate, which gives the first share of the units to try."""
_REDUCTION_FACTOR, _MAX_REDUCTIONS = 0.75, 10


@dataclass(frozen=True)
class ExportedQuery:
    query: str
    prototype_count: int
    """0 if Gaussians alone decide, so that the query is exact."""
    agreement: Agreement

    def describe_accuracy(self, has_unknown_levels: bool) -> str:
        """Return one sentence for the command's output and the file's header."""
        suffix = ", apart from rare levels that could not be listed." if has_unknown_levels else "."
        if not self.prototype_count:
            return f"It is exact, as centroids or Gaussians decide every row{suffix}"
        _, row_count, synthetic_count = self.agreement
        counts = {"held-out rows": row_count, "synthetic points": synthetic_count}
        tested = " and ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        return (
            f"It holds {self.prototype_count:,} scaled rows of the input as prototypes, and in "
            f"DuckDB agrees with predict on {int(self.agreement.share * 1_000) / 10}% of "
            f"{tested}{suffix}"
        )


def export_model(
    model: FeatureModel,
    dialect: Dialect,
    table: exp.Table,
    metadata: ColumnMetadata,
    draw_rows: Callable[[], pa.RecordBatch | None],
) -> ExportedQuery:
    """Return the query that assigns `table`; `draw_rows` samples the fit's input, if it can.

    Raises InputError if SQL cannot express the model within the dialect's size bound, and GateError
    if the prototypes that fit agree with the model on less than `MIN_AGREEMENT` of held-out rows.
    """
    models = load_models(model)
    query, reduced = _build_bounded_query(model, models, dialect, table, metadata)
    prototype_count = sum(len(assigner.points) for assigner in _list_assigners(reduced))
    if not prototype_count:
        return ExportedQuery(query, 0, Agreement())
    agreement = measure_agreement(model, models, reduced, metadata, draw_rows())
    if agreement.share < MIN_AGREEMENT:
        raise GateError(
            f"The {prototype_count:,} prototypes that fit a {dialect.name} query agree with "
            f"predict on {int(agreement.share * 1_000) / 10}% of held-out rows, which is below "
            f"{MIN_AGREEMENT:.0%}; use ensemble predict, or fit with fewer features."
        )
    return ExportedQuery(query, prototype_count, agreement)


def _list_assigners(models: Mapping[int, Model]) -> list[Assigner]:
    return [assigner for model in models.values() for assigner in list_prototype_assigners(model)]


def load_models(model: FeatureModel) -> dict[int, Model]:
    """Return the groups' models by group index; a plain model has the index 0."""
    if isinstance(model, Model):
        return {0: model}
    indices = [index for index, group in enumerate(model.groups) if group.packed is not None]
    if len(indices) > MAX_GROUPS:
        raise InputError(
            f"The model has {len(indices):,} groups, and a query holds at most {MAX_GROUPS}; use "
            "ensemble predict."
        )
    return {index: each for index in indices if (each := model.get_group_model(index))}


def _build_bounded_query(
    model: FeatureModel,
    models: dict[int, Model],
    dialect: Dialect,
    table: exp.Table,
    metadata: ColumnMetadata,
) -> tuple[str, dict[int, Model]]:
    """Return the query with as many prototypes as fit, and the reduced `models` that it encodes."""
    assigners = _list_assigners(models)
    estimated_size = _CHARACTERS_PER_COORDINATE * sum(item.points.size for item in assigners)
    share = min(1.0, dialect.max_characters / max(estimated_size, 1))
    for _ in range(_MAX_REDUCTIONS if assigners else 1):
        reduced = {index: reduce_prototypes(each, share) for index, each in models.items()}
        sql = SqlBuilder(dialect)
        try:
            return format_query(sql, assign_any_row(sql, model, reduced, metadata), table), reduced
        except QuerySizeError:
            share *= _REDUCTION_FACTOR
    raise InputError(
        f"The model does not fit a {dialect.name} query of {dialect.max_characters:,} characters; "
        "use ensemble predict, or fit with fewer features or clusters."
    )
