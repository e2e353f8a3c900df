"""Selection of the candidate feature columns from the schema and the settings, without values."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Literal, NamedTuple

import pyarrow as pa

from ensemble_lib.core.arrow_values import (
    get_content_kind,
    has_fields,
    is_list_type,
    is_text_list,
    to_contiguous_array,
)
from ensemble_lib.core.errors import InputError, InsufficientDataError, build_unknown_name_error
from ensemble_lib.core.settings.column_settings import MAX_COLUMNS, ColumnSettings
from ensemble_lib.preprocessing.features.identifiers import is_id_name

PARTITION_KEY = "partition_key"
"""Field metadata key that marks a column derived from partition directory names."""
CATEGORY_KEY = b"category"
"""Field metadata key that marks a pandas category with few levels."""
ORDER_KEY = b"ordered_levels"
"""Field metadata key of an ordered category's levels, as a JSON list."""
TEXT = "text"
"""The reason for leaving out a column that has too many distinct strings for a category."""
Role = Literal["categorical", "ordinal", "tags", "text"]
"""The settings that say how a column is read."""
_RESULT_NAME = re.compile(r"(input_)*(cluster|belief|core|fringe|prediction)(_input|_\d+)*", re.I)
_UNUSABLE_TYPE_REASONS = {
    "date": "a date or time",
    "empty": "empty",
    "other": "neither numbers nor text",
}


class ColumnSource(NamedTuple):
    """A top-level column, or the struct field at `path` within it."""

    column: str
    path: tuple[str, ...]
    type: pa.DataType

    @property
    def name(self) -> str:
        """The column's name and `path`, joined with dots."""
        return ".".join((self.column, *self.path))


class ColumnSelection(NamedTuple):
    """The candidate features and their settings, by their names in the schema and in its order."""

    candidates: dict[str, ColumnSource]
    named: list[str]
    """The candidates that the user requested, in the requested order; those in `roles` too."""
    roles: dict[str, Role]
    orders: dict[str, list[str]]
    """The levels of each candidate that the `ordinal` setting or its own type orders."""
    typed_categories: set[str]
    """The candidates that are categories by their type."""
    weights: dict[str, float]
    left_out: dict[str, str]
    """The reason for each column that is not a candidate."""


def find_column(name: str, column_names: Sequence[str]) -> str:
    """Return the entry of `column_names` that matches `name`; raise unless exactly one does.

    An exact match takes precedence over one that ignores letter case and outer whitespace.
    """
    matches = [name] * column_names.count(name) or [
        column for column in column_names if normalise_name(column) == normalise_name(name)
    ]
    if not matches:
        raise build_unknown_name_error("column", name, column_names)
    if len(matches) > 1:
        raise InputError(f"{len(matches)} columns are called {name!r}; give each its own name.")
    return matches[0]


def find_columns(names: Iterable[str], column_names: Sequence[str]) -> list[str]:
    """Apply `find_column` to `names`, without duplicates; rejoin names split at commas."""
    part_counts = {
        normalise_name(name): name.count(",") + 1 for name in column_names if "," in name
    }
    lengths = sorted(set(part_counts.values()), reverse=True)
    remaining, found = list(names), []
    while remaining:
        part_count = next(
            (n for n in lengths if normalise_name(",".join(remaining[:n])) in part_counts), 1
        )
        found.append(find_column(",".join(remaining[:part_count]), column_names))
        del remaining[:part_count]
    return list(dict.fromkeys(found))


def match_column_names(pattern: str, column_names: Iterable[str]) -> list[str]:
    """Return the names that equal `pattern` or, failing that, match its wildcards * and ?."""
    normalised = {name: normalise_name(name) for name in column_names}
    pattern = normalise_name(pattern)
    return [name for name in normalised if normalised[name] == pattern] or [
        name for name in normalised if fnmatchcase(normalised[name], pattern.replace("[", "[[]"))
    ]


def list_column_sources(schema: pa.Schema) -> list[ColumnSource]:
    """List each column followed by its nested fields, except fields that have a column's name."""

    def iterate_fields(source: ColumnSource) -> Iterator[ColumnSource]:
        for field in source.type if has_fields(source.type) else ():
            inner = ColumnSource(source.column, (*source.path, field.name), field.type)
            yield from (inner, *iterate_fields(inner))

    column_names, sources = set(schema.names), []
    for field in schema:
        column = ColumnSource(field.name, (), field.type)
        sources += [
            column,
            *(inner for inner in iterate_fields(column) if inner.name not in column_names),
        ]
    return sources


def resolve_field_path(
    data_type: pa.DataType, column: str, path: Sequence[str]
) -> tuple[list[int], pa.DataType]:
    """Return the field indices along `path` in a column of `data_type`, and the field's type.

    It stops at a field of the null type, and raises InputError if a field is absent.
    """
    indices = []
    for name in path:
        if get_content_kind(data_type) == "empty":
            break
        names = [field.name for field in data_type] if has_fields(data_type) else []
        try:
            indices.append(names.index(find_column(name, names)))
        except InputError:
            raise InputError(
                f"Column {column!r} has no field {name!r}, which the model needs."
            ) from None
        data_type = data_type.field(indices[-1]).type
    return indices, data_type


def extract_field(values: pa.Array | pa.ChunkedArray, column: str, path: Sequence[str]) -> pa.Array:
    """Return the field at `path`, null where its struct is; the column itself for an empty path."""
    values = to_contiguous_array(values)
    for index in resolve_field_path(values.type, column, path)[0]:
        values = values.flatten()[index]
    return values


def select_columns(schema: pa.Schema, settings: ColumnSettings) -> ColumnSelection:
    """Return the candidate features under `settings`, and why the other columns are left out.

    Raises InputError for unknown or conflicting names, a named column of an unusable type, or no or
    too many candidates.
    """
    sources = list_column_sources(schema)
    source_names = [source.name for source in sources]
    features, excluded, described = (
        find_columns(names, source_names)
        for names in (settings.features, settings.exclude, settings.describe)
    )
    scalar_names = [source.name for source in sources if not has_fields(source.type)]
    eligible = [name for name in features or scalar_names if name not in excluded + described]
    orders = _resolve_orders(settings.ordinal, source_names, eligible)
    roles = _merge_roles(
        {
            "categorical": find_columns(settings.categorical, source_names),
            "ordinal": list(orders),
            "tags": find_columns(settings.tags, source_names),
            "text": find_columns(settings.text, source_names),
        }
    )
    weights = {
        find_column(name, source_names): weight
        for name, weight in settings.parse_feature_weights().items()
    }
    # A weight also selects its column, unless the features are listed.
    weighted = [] if features else [name for name in weights if name not in excluded]
    requested = list(dict.fromkeys([*features, *roles, *weighted]))
    selection = ColumnSelection({}, requested, roles, orders, set(), weights, {})
    named, excluded_names = set(selection.named), set(excluded)
    if conflicts := named & excluded_names:
        raise InputError(f"Column {min(conflicts)!r} is both a feature and excluded; choose one.")
    if conflicts := named.intersection(name for name in described if roles.get(name) != "text"):
        raise InputError(
            f"Column {min(conflicts)!r} is both a feature and in --describe; choose one."
        )
    if unused := [name for name, weight in weights.items() if weight and name not in named]:
        raise InputError(
            f"Column {unused[0]!r} has a --feature-weight but is no feature; add it to --features "
            "or drop its weight."
        )
    partition_keys = {f.name for f in schema if PARTITION_KEY.encode() in (f.metadata or {})}
    expanded_structs = {source.column for source in sources if source.path and source.name in named}
    selected = []
    for source in sources:
        name = source.name
        if name in named:
            _check_named_column(source, roles.get(name))
            selected.append(source)
        elif source.path or name in expanded_structs:
            continue
        elif name in described:
            selection.left_out[name] = "described"
        elif name in excluded_names:
            selection.left_out[name] = "excluded"
        elif features:
            selection.left_out[name] = "not named"
        elif name in partition_keys:
            selection.left_out[name] = "a partition key"
        elif reason := _find_exclusion_reason(source):
            selection.left_out[name] = reason
        else:
            selected.append(source)
    _check_candidates([source.name for source in selected], selection.left_out)
    selection.candidates.update({source.name: source for source in selected})
    for field in schema:
        if field.name not in selection.candidates or not field.metadata:
            continue
        order = field.metadata.get(ORDER_KEY, b"")
        levels = json.loads(order) if order.startswith(b"[") else []  # Spark keeps no value
        # A refit declares the previous levels, which the type may since have extended.
        declared = orders.get(field.name)
        is_extended = declared == [level for level in levels if level in (declared or ())]
        if levels and (is_extended or field.name not in roles):
            orders[field.name] = levels
        if field.name not in roles and field.metadata.keys() & {CATEGORY_KEY, ORDER_KEY}:
            selection.typed_categories.add(field.name)
    return selection


def list_candidate_columns(schema: pa.Schema, settings: ColumnSettings) -> list[str]:
    """List the top-level columns to sample: the candidates, and the structs that contain one."""
    candidates = select_columns(schema, settings).candidates
    return list(dict.fromkeys(source.column for source in candidates.values()))


def list_document_columns(schema: pa.Schema, settings: ColumnSettings) -> list[str]:
    """List the top-level columns that may be read as free text or as delimited tags."""
    selection = select_columns(schema, settings)
    return [selection.candidates[name].column for name in selection.named]


def build_no_features_error(left_out: dict[str, str]) -> InputError:
    """Build the error that no column is usable, listing the first six reasons in `left_out`."""
    reasons = [f"{name!r}: {reason}" for name, reason in left_out.items()]
    listed = "; ".join(reasons[:6]) + ("; …" if len(reasons) > 6 else "")
    hint = ", or free text in --text" if TEXT in left_out.values() else ""
    return InsufficientDataError(
        f"No column is usable as a feature ({listed}); name some in --features{hint}."
    )


@lru_cache(maxsize=4_096)
def normalise_name(name: str) -> str:
    """Return `name` in Unicode NFC, case-folded and without outer whitespace."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def _resolve_orders(
    ordinal: dict[str, list[str]], column_names: list[str], eligible: list[str]
) -> dict[str, list[str]]:
    """Return the levels by column. Patterns match `eligible` names, and yield to exact names."""
    by_pattern: dict[str, list[str]] = {}
    by_name = {}
    known_names = set(map(normalise_name, column_names))
    for key, levels in ordinal.items():
        if normalise_name(key) in known_names or not {"*", "?"} & set(key):
            by_name[find_column(key, column_names)] = levels
        elif matches := match_column_names(key, eligible):
            by_pattern |= dict.fromkeys(matches, levels)
        else:
            raise InputError(f"The --ordinal pattern {key!r} matches no feature column.")
    return by_pattern | by_name


def _merge_roles(names_by_role: dict[Role, list[str]]) -> dict[str, Role]:
    """Return each column's role; raise InputError if it has two."""
    roles: dict[str, Role] = {}
    for role, names in names_by_role.items():
        for name in names:
            if roles.setdefault(name, role) != role:
                raise InputError(
                    f"Column {name!r} is in both --{roles[name]} and --{role}; choose one."
                )
    return roles


def _find_exclusion_reason(source: ColumnSource) -> str | None:
    """Return why the name or type of `source` excludes it by default, or None."""
    data_type, content_kind = source.type, get_content_kind(source.type)
    if _RESULT_NAME.fullmatch(source.name):
        return "named like a clustering's result"
    # Floating-point and boolean columns are classified later, by their values.
    may_be_measurement = pa.types.is_floating(data_type) or pa.types.is_boolean(data_type)
    if content_kind in ("number", "text") and not may_be_measurement and is_id_name(source.name):
        return "an id"
    if not is_text_list(data_type) and (reason := _UNUSABLE_TYPE_REASONS.get(content_kind)):
        return reason + _format_field_hint(source)
    return None


def _format_field_hint(source: ColumnSource) -> str:
    """Return a message suffix that suggests a usable field of a struct, or "" if it has none."""
    fields = list_column_sources(pa.schema([(source.name, source.type)]))[1:]
    usable = [
        field for field in fields if get_content_kind(field.type) not in _UNUSABLE_TYPE_REASONS
    ]
    numeric = [field for field in usable if get_content_kind(field.type) == "number"]
    return f"; name its fields, as in {(numeric or usable)[0].name}" if usable else ""


def _check_named_column(source: ColumnSource, role: Role | None) -> None:
    """Raise if a requested column's type cannot be a feature, or cannot have `role`."""
    content_kind = get_content_kind(source.type)
    if is_list_type(source.type):
        is_usable = role in (None, "tags") and (
            content_kind == "vector" or is_text_list(source.type)
        )
    elif role in ("tags", "text"):
        is_usable = content_kind in ("text", "empty") or (role, content_kind) == ("tags", "number")
    else:
        is_usable = content_kind != "other" and not (role and content_kind == "vector")
    if not is_usable:
        noun = role if role in ("tags", "text") else "a category" if role else "a feature"
        raise InputError(
            f"Column {source.name!r} is of type {source.type}, which cannot be {noun}"
            f"{_format_field_hint(source) or '; leave it out'}."
        )


def _check_candidates(names: list[str], left_out: dict[str, str]) -> None:
    """Raise if there is no candidate, more than `MAX_COLUMNS`, or a duplicate name."""
    if not names:
        raise build_no_features_error(left_out)
    if len(names) > MAX_COLUMNS:
        raise InputError(
            f"The table has {len(names):,} feature columns and the limit is {MAX_COLUMNS:,}; "
            "name fewer in --features, or pack them into one array or vector column."
        )
    if len(set(names)) < len(names):
        find_columns(names, names)  # raises, naming the duplicate
