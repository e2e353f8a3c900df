"""The encoder as SQL: a row's feature columns become an array, with NULL for missing values."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np
import pyarrow as pa
from sqlglot import exp

from ensemble_lib.core.arrays import Bools
from ensemble_lib.core.arrow_values import (
    MAX_DOCUMENT_LENGTH,
    MAX_TEXT_LENGTH,
    get_content_kind,
    is_list_type,
)
from ensemble_lib.core.errors import InputError
from ensemble_lib.preprocessing.features.coders import (
    CategoryCoder,
    Coder,
    NumberCoder,
    VectorCoder,
    canonicalise_levels,
)
from ensemble_lib.preprocessing.features.encoding import Encoder
from ensemble_lib.preprocessing.features.number_parsing import build_text_array
from ensemble_lib.preprocessing.features.ordinals import OrdinalCoder
from ensemble_lib.preprocessing.features.tags import DELIMITERS, ENCLOSING_CHARACTERS, TagCoder
from ensemble_lib.preprocessing.features.texts import TextCoder
from ensemble_lib.preprocessing.features.time_of_day import TimeOfDayCoder
from ensemble_lib.preprocessing.sampling.hashing import Hashes, hash_strings
from ensemble_lib.reporting.export.builder import Operand, Sql, SqlBuilder
from ensemble_lib.reporting.export.cell_parsing import (
    WHITESPACE,
    is_missing_level,
    lower_texts,
    match_pattern,
    nullify_sentinels,
    raise_error,
    read_numbers,
    trim_text,
)
from ensemble_lib.reporting.export.dialects import Dialect

TABLE_ALIAS = "input_rows"
_DIGEST_LENGTH = 12
_LIST_SEPARATOR = "\x1f"
"""As in `Dialect.join_items`."""


@dataclass(frozen=True)
class ColumnMetadata:
    """What the fit's rows tell about the features beyond the model, by feature name."""

    types: Mapping[str, pa.DataType] = field(default_factory=dict)
    rare_levels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """A model holds only their hashes. Without an entry, every unlisted level counts as rare."""


def get_rare_hashes(coder: Coder) -> Hashes:
    """Return the hashes of the levels that share the last indicator of `coder`, if any do."""
    if not isinstance(coder, CategoryCoder):
        return np.empty(0, np.uint64)
    return coder.level_hashes[coder.indicator_indices >= len(coder.common_levels)]


def fold_name(name: str, dialect: Dialect) -> str:
    """Return the name that a column gets if it is created as `name` without quotes."""
    return dialect.fold_case(name) if name.isascii() and name.isidentifier() else name


def reference_column(sql: SqlBuilder, name: str, path: Sequence[str] = ()) -> Sql:
    """Return the input table's column `name`, or its nested field at `path`."""
    for part in (name, *path):
        if "\0" in part or (sql.dialect.name == "spark" and "${" in part):
            raise InputError(
                f"No {sql.dialect.name} query can name the column {part!r}; rename it."
            )
    if sql.dialect.folds_names:
        name = fold_name(name, sql.dialect)
    column: Sql = exp.column(exp.to_identifier(name, quoted=True), TABLE_ALIAS)
    for part in path:
        column = exp.Dot(this=exp.Paren(this=column), expression=exp.to_identifier(part, True))
    return column


def encode_row(sql: SqlBuilder, encoder: Encoder, metadata: ColumnMetadata) -> Sql:
    """As `Encoder.encode`. Raises InputError for a feature that SQL cannot encode."""
    arrays = []
    for shared_coder, coders in groupby(encoder.coders, _get_shared_coder):
        pairs = [(each, reference_column(sql, each.column, each.path)) for each in coders]
        if shared_coder:
            arrays.append(read_numbers(sql, shared_coder, [column for _, column in pairs]))
        else:
            arrays += [sql.build_scope(_encode_feature, sql, *pair, metadata) for pair in pairs]
    return sql.concatenate_arrays(arrays)


def _get_shared_coder(coder: Coder) -> NumberCoder | None:
    """Return a value that is equal for the number coders that one loop can apply."""
    return replace(coder, column="", path=(), weight=1) if isinstance(coder, NumberCoder) else None


def _encode_feature(sql: SqlBuilder, coder: Coder, column: Sql, metadata: ColumnMetadata) -> Sql:
    data_type = metadata.types.get(coder.name, pa.null())
    if isinstance(coder, CategoryCoder):
        return _encode_category(sql, coder, column, metadata.rare_levels.get(coder.name))
    if isinstance(coder, OrdinalCoder):
        return _encode_ordinal(sql, coder, column)
    if isinstance(coder, TagCoder):
        return _encode_tags(sql, coder, column, is_list_type(data_type))
    if isinstance(coder, TimeOfDayCoder):
        return _encode_time_of_day(sql, coder, column)
    if isinstance(coder, VectorCoder):
        is_array = is_list_type(data_type) or get_content_kind(data_type) == "empty"
        if is_array and not (coder.reduced or coder.from_text):
            return _encode_vector(sql, coder, column)
        kind = "a wide vector" if coder.reduced else "a vector that is not stored as an array"
    else:
        kind = "free text" if isinstance(coder, TextCoder) else f"of the kind {coder.kind}"
    raise InputError(
        f"SQL cannot encode the feature {coder.name!r}, which is {kind}; fit with it in --exclude, "
        "or use ensemble predict."
    )


def _read_level(sql: SqlBuilder, column: Sql) -> Sql:
    """As `cast_to_text`."""
    text = sql.fill_template("SUBSTRING(CAST(x AS TEXT), 1, n)", x=column, n=MAX_TEXT_LENGTH)
    return trim_text(sql, text)


def _canonicalise_level(sql: SqlBuilder, text: Sql) -> Sql:
    """As `canonicalise_levels`; it also undoes the engines' formats 2.50 and 1.0E7."""
    lower = sql.fill_template("LOWER(x)", x=text)
    decimal = sql.fill_template("CAST(CAST(x AS DECIMAL(38, 9)) AS TEXT)", x=text)

    def strip_zeros(number: Sql) -> Sql:
        return sql.fill_template(
            sql.dialect.replace_pattern, value=number, regex=r"\.?0+$", replacement=""
        )

    branches: list[tuple[Sql, Operand]] = [
        (sql.fill_template("x = 'true'", x=lower), "1"),
        (sql.fill_template("x = 'false'", x=lower), "0"),
        (match_pattern(sql, lower, r"-?\d\.\d+e1?\d"), strip_zeros(decimal)),
        (match_pattern(sql, lower, r".*\d\.0+|-?\d+\.\d+"), strip_zeros(text)),
    ]
    return sql.build_case(branches, text)


def _list_canonical_levels(levels: Sequence[str]) -> list[str]:
    return canonicalise_levels(build_text_array(levels)).to_pylist()


def _has_numeric_level(canonical_levels: Sequence[str]) -> bool:
    """Return whether `_canonicalise_level` can turn another text into one of these."""
    return any(level[-1:].isdigit() for level in canonical_levels)


def _encode_category(
    sql: SqlBuilder, coder: CategoryCoder, column: Sql, rare_levels: Sequence[str] | None
) -> Sql:
    """As `CategoryCoder.encode_into`. Rare levels are listed as digests, not as text."""
    levels, rare_hashes = coder.common_levels, get_rare_hashes(coder)
    rare = list(rare_levels or ())
    rare = [level for level, keep in zip(rare, _is_hashed(rare, rare_hashes), strict=True) if keep]
    rare_index = len(coder.levels)

    def match_levels(text: Sql, common: Sequence[str], pooled: list[str], other: Sql) -> Sql:
        if pooled:
            digests = sorted(
                {hashlib.md5(x.encode(), usedforsecurity=False).hexdigest() for x in pooled}
            )
            is_rare = sql.fill_template(
                "SUBSTRING(digest, 1, n) IN (listed)",
                digest=exp.MD5(this=sql.to_node(text)),
                n=_DIGEST_LENGTH,
                listed=[digest[:_DIGEST_LENGTH] for digest in digests],
            )
            other = sql.build_case([(is_rare, rare_index)], other)
        return sql.build_case([(x, index) for index, x in enumerate(common, 1)], other, text)

    text = sql.define_variable("level", _read_level(sql, column))
    index = sql.to_node(rare_index if len(rare_hashes) and rare_levels is None else None)
    canonical, canonical_rare = map(_list_canonical_levels, (levels, rare))
    if _has_numeric_level(canonical + canonical_rare):
        form = sql.define_variable("canonical", _canonicalise_level(sql, text))
        numeric_rare = [level for level in canonical_rare if _has_numeric_level([level])]
        index = match_levels(form, canonical, numeric_rare, index)
    index = match_levels(text, levels, rare, index)
    is_missing = is_missing_level(sql, text, coder.missing)
    index = sql.define_variable("indicator", sql.build_case([(is_missing, None)], index))
    template = "CAST(CASE WHEN n = i THEN 1 WHEN n <> i THEN 0 END AS DOUBLE)"
    return sql.map_range(len(coder.levels), lambda i: sql.fill_template(template, n=index, i=i))


def _is_hashed(levels: Sequence[str], hashes: Hashes) -> Bools:
    """Return the mask of the `levels` whose hash is in `hashes`."""
    return np.isin(hash_strings(pa.array(levels, pa.large_string())), hashes)


def _encode_ordinal(sql: SqlBuilder, coder: OrdinalCoder, column: Sql) -> Sql:
    """As `OrdinalCoder.encode_into`."""
    levels, positions = build_text_array(coder.levels).to_pylist(), coder.positions.tolist()
    loose_levels = _list_canonical_levels(lower_texts(levels))
    text = sql.define_variable("level", _read_level(sql, column))
    form = sql.fill_template("LOWER(x)", x=text)
    if _has_numeric_level(loose_levels):
        form = sql.define_variable("canonical", _canonicalise_level(sql, form))
    position = sql.build_case(zip(loose_levels, positions, strict=True), None, form)
    position = sql.build_case(zip(levels, positions, strict=True), position, text)
    if coder.missing:
        position = sql.build_case([(is_missing_level(sql, text, coder.missing), None)], position)
    return sql.build_array([sql.fill_template("CAST(x AS DOUBLE)", x=position)])


def _encode_tags(sql: SqlBuilder, coder: TagCoder, column: Sql, is_list: bool) -> Sql:
    """As `TagCoder.encode_into`: searches each tag between separators in the normalised text."""
    if is_list:
        separator, delimiters, padding = _LIST_SEPARATOR, _LIST_SEPARATOR, WHITESPACE
        text = sql.fill_template(
            "COALESCE(x, '')", x=sql.fill_template(sql.dialect.join_items, items=column)
        )
        is_missing = sql.fill_template("x IS NULL", x=column)
    else:
        separator, delimiters = DELIMITERS[0], DELIMITERS
        padding = re.sub(r"[][]", r"\\\g<0>", ENCLOSING_CHARACTERS) + WHITESPACE
        text = sql.fill_template(
            "SUBSTRING(CAST(x AS TEXT), 1, n)", x=column, n=MAX_DOCUMENT_LENGTH
        )
        cell = sql.define_variable("cell", _read_level(sql, column))
        is_missing = is_missing_level(sql, cell, coder.missing)
    normalised = sql.fill_template(
        sql.dialect.replace_pattern,
        value=sql.fill_template("edge || LOWER(x) || edge", edge=separator, x=text),
        regex=f"[{padding}]*[{delimiters}][{padding}]*",
        replacement=separator,
    )
    # The engine lowers both sides, as its rules beyond ASCII depend on its locale.
    template = "CAST(SIGN(STRPOS(tags, LOWER(tag))) AS DOUBLE)"
    tags = sql.define_variable("tags", sql.build_case([(is_missing, None)], normalised))
    return sql.build_array(
        sql.fill_template(template, tags=tags, tag=separator + tag + separator)
        for tag in coder.levels
    )


def _encode_time_of_day(sql: SqlBuilder, coder: TimeOfDayCoder, column: Sql) -> Sql:
    """As `TimeOfDayCoder.encode_into`."""
    seconds = sql.get_item(read_numbers(sql, coder.seconds_coder, [column]), 1)
    angle = sql.define_variable(
        "angle", sql.fill_template("x * y", x=seconds, y=2 * np.pi / 86_400)
    )
    return sql.build_array(
        [sql.fill_template("COS(x)", x=angle), sql.fill_template("SIN(x)", x=angle)]
    )


def _encode_vector(sql: SqlBuilder, coder: VectorCoder, column: Sql) -> Sql:
    """As `VectorCoder.encode_into`, for an array; NaN fails the range test in every dialect."""
    size = sql.count_items(column)
    wrong_size = raise_error(
        sql, sql.fill_template("CAST(n AS TEXT)", n=size), f"is not the vector length {coder.size}"
    )

    def read_entry(index: Sql) -> Sql:
        entry = sql.fill_template(
            "CASE WHEN ABS(CAST(x AS DOUBLE)) <= bound THEN CAST(CAST(x AS TEXT) AS DOUBLE) END",
            x=sql.get_item(column, index),
            bound=np.finfo(float).max,
        )
        return sql.fill_template(
            "CASE WHEN n = expected THEN entry WHEN n > 0 THEN failure END",
            n=size,
            expected=coder.size,
            entry=entry,
            failure=wrong_size,
        )

    return nullify_sentinels(sql, sql.map_range(coder.size, read_entry), coder.sentinels)
