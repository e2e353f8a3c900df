"""The query of a whole model: its table's columns and `cluster`."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import sqlglot
from sqlglot import exp
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers

from ensemble_lib.core.errors import InputError
from ensemble_lib.model.feature_model import Model
from ensemble_lib.model.grouped_model import FeatureModel, GroupedModel
from ensemble_lib.reporting.explanation.group_sql import format_group_condition
from ensemble_lib.reporting.export.assigner_sql import assign_point
from ensemble_lib.reporting.export.builder import QuerySizeError, Sql, SqlBuilder
from ensemble_lib.reporting.export.dialects import Dialect
from ensemble_lib.reporting.export.encoder_sql import (
    TABLE_ALIAS,
    ColumnMetadata,
    encode_row,
    reference_column,
)
from ensemble_lib.reporting.export.transformer_sql import compute_point, is_extreme, scale_values

_RECURSION_LIMIT = 10_000
"""sqlglot takes about 30 frames for each nested lambda."""

_TABLE_PARTS = ("this", "db", "catalog")
"""sqlglot's names for the parts of a table name, from right to left."""


def assign_any_row(
    sql: SqlBuilder, model: FeatureModel, models: Mapping[int, Model], metadata: ColumnMetadata
) -> Sql:
    """Return the row's cluster; `models` are by group index, and a plain model has the index 0."""
    if isinstance(model, GroupedModel):
        return _assign_grouped_row(sql, model, models, metadata)
    return sql.build_scope(assign_row, sql, models[0], metadata)


def assign_row(sql: SqlBuilder, model: Model, metadata: ColumnMetadata) -> Sql:
    """As `Model.assign`: the public cluster number of the input table's row, or NULL."""
    transformer = model.transformer
    values = encode_row(sql, model.encoder, metadata)
    scaled = sql.define_variable("scaled", scale_values(sql, transformer, values))
    unassigned = [sql.fill_template("x IS NULL", x=sql.find_max(scaled))]
    if model.assigner.drops_noise:
        unassigned.append(is_extreme(sql, transformer, scaled))
    point = sql.define_variable("point", compute_point(sql, transformer, scaled))
    cluster = assign_transformed(sql, model, point)
    return sql.build_case([(condition, None) for condition in unassigned], cluster)


def _assign_grouped_row(
    sql: SqlBuilder, model: GroupedModel, models: Mapping[int, Model], metadata: ColumnMetadata
) -> Sql:
    """As `GroupedModel.assign`."""
    encoder, branches = model.encoder, []
    for index, group in enumerate(model.groups):
        text = format_group_condition(encoder.key_columns, encoder.key_types, group.key)
        # SQLite's grammar reads backticks and has no backslash escapes, as the condition assumes.
        condition = sqlglot.parse_one(text, read="sqlite")
        for column in list(condition.find_all(exp.Column)):
            column.replace(reference_column(sql, column.name))
        cluster = sql.to_node(group.numbers[0])
        if index in models:
            cluster = sql.build_scope(assign_row, sql, models[index], metadata)
        branches.append((condition, cluster))
    return sql.build_case(branches)


def assign_transformed(sql: SqlBuilder, model: Model, point: Sql) -> Sql:
    """As `Model.assign_points`, for the variable `point`, but the result is the public number."""
    regrouping = model.regrouping
    if regrouping is None:
        return sql.look_up_item(model.numbers, assign_point(sql, model.assigner, point))
    # The assigners run side by side, as Spark limits the length of a chain of lambdas.
    root, *sides = (
        sql.define_variable("cluster", sql.build_scope(assign_point, sql, assigner, point))
        for assigner in (model.assigner, *(split.assigner for split in regrouping.splits))
    )

    def apply_splits(part: int, first_split: int) -> Sql:
        """Return the final part of a row that is in `part` before `first_split`."""
        for index, split in enumerate(regrouping.splits[first_split:], first_split):
            if split.part == part:
                moved = apply_splits(model.assigner.k + index, index + 1)
                return sql.build_case([(2, moved)], apply_splits(part, index + 1), sides[index])
        return sql.to_node(part + 1)

    split_roots = np.unique(regrouping.roots[[split.part for split in regrouping.splits]])
    branches = [(part + 1, apply_splits(part, 0)) for part in split_roots.tolist()]
    parts = sql.build_case(branches, root, subject=root)
    return sql.look_up_item(model.numbers[regrouping.clusters], parts)


def parse_table_name(name: str, dialect: Dialect) -> exp.Table:
    """Parse `name`, such as shop.users, and quote its parts; raise InputError for other SQL."""
    try:
        table = sqlglot.parse_one(name, read=dialect.name, into=exp.Table)
    except sqlglot.errors.SqlglotError:
        table = exp.Table()
    parts = table.parts if isinstance(table, exp.Table) else []
    is_name = 0 < len(parts) <= len(_TABLE_PARTS) and all(
        isinstance(part, exp.Identifier) for part in parts
    )
    if not is_name or "${" in name or sum(map(bool, table.args.values())) > len(parts):
        raise InputError(
            f"--table must be a name such as shop.customers, not {name!r}; quote special "
            f"characters as {dialect.name} does."
        )
    if dialect.name == "bigquery":  # its table names are case-sensitive
        names = [part.name for part in parts]
    else:
        names = [normalize_identifiers(part.copy(), dialect.name).name for part in parts]
    identifiers = (exp.to_identifier(part, quoted=True) for part in reversed(names))
    return exp.Table(**dict(zip(_TABLE_PARTS, identifiers, strict=False)))


def format_query(sql: SqlBuilder, cluster: Sql, table: exp.Table) -> str:
    """Return the SELECT of all columns of `table`, and `cluster`; or raise QuerySizeError."""
    dialect = sql.dialect.name
    with _raise_recursion_limit():
        expression = sql.fill_template(sql.dialect.result, value=cluster).sql(dialect, copy=False)
    # Snowflake folds an unquoted name to upper case, as it does when the name is read.
    name = "cluster" if dialect == "snowflake" else exp.to_identifier("cluster", True).sql(dialect)
    query = (
        f"SELECT\n  {TABLE_ALIAS}.*,\n  {expression} AS {name}\n"
        f"FROM {table.sql(dialect)} AS {TABLE_ALIAS}\n"
    )
    if len(query.encode()) > sql.dialect.max_characters:
        raise QuerySizeError
    return query


@contextmanager
def _raise_recursion_limit() -> Iterator[None]:
    previous_limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(previous_limit, _RECURSION_LIMIT))
    try:
        yield
    finally:
        sys.setrecursionlimit(previous_limit)
