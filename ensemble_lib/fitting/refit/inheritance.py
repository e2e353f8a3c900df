"""The settings that a refit inherits from the previous run, and whether it can warm-start.

`model` and `record` are the previous run's; `given` holds the settings that the user passed.
"""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from ensemble_lib.core.arrow_values import is_text_list
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.quoting import format_truncated_list
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.settings.declaration import get_declarations
from ensemble_lib.core.settings.fit_settings import ClusterSettings, FitSettings
from ensemble_lib.core.settings.label_settings import ConsensusSettings
from ensemble_lib.model.assignment.centroid_assigner import CentroidAssigner
from ensemble_lib.model.feature_model import RECIPE, Model
from ensemble_lib.model.label_model import LabelModel
from ensemble_lib.preprocessing.features.candidate_columns import (
    ColumnSelection,
    match_column_names,
    select_columns,
)
from ensemble_lib.preprocessing.features.coders import CategoryCoder, Coder
from ensemble_lib.preprocessing.features.contacts import match_contacts
from ensemble_lib.preprocessing.features.number_parsing import build_text_array
from ensemble_lib.preprocessing.features.ordinals import OrdinalCoder
from ensemble_lib.preprocessing.features.tags import TagCoder
from ensemble_lib.preprocessing.features.texts import TextCoder

MAX_LISTED_NAMES = 6
_WARM_START_SAFE_SETTINGS = {"k", "max_k", "seed", "core_belief", "fringe_floor"}
"""Changing these does not force a fresh fit."""


def inherit_cluster_settings(
    model: Model, record: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `given`, completed by the previous run's clustering and column settings."""
    settings = _select_inherited_settings(model, record, FitSettings)
    if settings.get("method") == RECIPE:
        del settings["method"]
    settings |= model.encoder.text_model_setting
    return settings | dict(given) | _inherit_column_settings(model, record, given)


def inherit_consensus_settings(
    model: LabelModel, record: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `given`, completed by the previous run's consensus settings and members."""
    dropped = _casefold_names([*given.get("exclude", ()), *given.get("describe", ())])
    used = record.get("features", {}).get("used", model.encoder.columns)
    requested = _get_previous_settings(model, record).get("members") or used
    members = [name for name in requested if name.casefold() not in dropped]
    settings = _select_inherited_settings(model, record, ConsensusSettings)
    return settings | {"members": members} | dict(given)


def describe_changed_settings(
    model: Model | LabelModel,
    record: Mapping[str, Any],
    settings: ClusterSettings,
    is_user_recipe: bool = False,
) -> str | None:
    """Return a sentence on why `settings` rules out a warm start, or None if it permits one.

    All but `_WARM_START_SAFE_SETTINGS` must be equal, and if k is "auto", `max_k` must be at least
    the previous cluster count.
    """
    previous = asdict(type(settings).from_mapping({})) | _get_previous_settings(model, record)
    current = asdict(settings) | ({"method": RECIPE} if is_user_recipe else {})
    if current.get("max_cluster_size"):  # a refit meets a new limit by itself, but lifts none
        del current["max_cluster_size"]
    changed = [
        name
        for name, value in current.items()
        if name not in _WARM_START_SAFE_SETTINGS
        and _to_json_value(previous[name]) != _to_json_value(value)
    ]
    if settings.k == "auto" and model.baseline.cluster_count > settings.max_k:
        changed.append("max_k")
    return _format_changed("setting", changed)


def describe_changed_features(
    model: Model,
    record: Mapping[str, Any],
    columns: ColumnSettings,
    schema: pa.Schema,
    ignored: Iterable[str] = (),
) -> str | None:
    """Return a sentence on how the requested features differ from the previous encoder's, or None.

    The `ignored` columns count as not requested.
    """
    selection, ignored_names = select_columns(schema, columns), _casefold_names(ignored)
    coders = {coder.name.casefold(): coder for coder in model.encoder.coders}
    requested = {n.casefold(): n for n in selection.candidates if n.casefold() not in ignored_names}
    added = [repr(name) for key, name in requested.items() if key not in coders]
    removed = [repr(coder.name) for key, coder in coders.items() if key not in requested]
    if added or removed:
        changes = [
            f"{verb} {format_truncated_list(names, MAX_LISTED_NAMES)}"
            for verb, names in (("gained", added), ("lost", removed))
            if names
        ]
        return f"The features {' and '.join(changes)}."
    try:
        model.encoder.resolve_columns(schema)
    except InputError as error:
        return str(error)
    if redeclared := [
        n for key, n in requested.items() if not _reads_as(coders[key], n, selection)
    ]:
        return _format_changed("declared type of the column", list(map(repr, redeclared)))
    previous = ColumnSettings.from_mapping(_get_previous_settings(model, record))
    is_equal = {
        "feature_weight": previous.parse_feature_weights() == columns.parse_feature_weights(),
        "text_model": set(model.encoder.text_model_setting.values()) <= {columns.text_model},
        "missing": previous.missing == columns.missing,
    }
    return _format_changed("setting", [name for name in is_equal if not is_equal[name]])


def _format_changed(noun: str, names: list[str]) -> str | None:
    """Return a sentence such as "The setting scaling changed."; None without `names`."""
    listed = format_truncated_list(names, MAX_LISTED_NAMES)
    return f"The {noun}{'s' if names[1:] else ''} {listed} changed." if names else None


def _reads_as(coder: Coder, name: str, selection: ColumnSelection) -> bool:
    """Return whether `coder` reads the column `name` as `selection` declares, if it does."""
    if isinstance(coder, OrdinalCoder) and name not in selection.orders:
        return coder.is_learned and name not in selection.roles
    if name in selection.orders:
        return isinstance(coder, OrdinalCoder) and coder.levels == [
            level for level in selection.orders[name] if level not in coder.missing
        ]
    if isinstance(coder, TextCoder) or selection.roles.get(name) == "text":
        return isinstance(coder, TextCoder) and selection.roles.get(name, "text") == "text"
    if isinstance(coder, TagCoder) or selection.roles.get(name) == "tags":
        is_list = is_text_list(selection.candidates[name].type)
        return isinstance(coder, TagCoder) and (is_list or selection.roles.get(name) == "tags")
    is_category = name in selection.roles or name in selection.typed_categories
    return isinstance(coder, CategoryCoder) or not is_category


def _get_previous_settings(model: Model | LabelModel, record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the model's stored settings, if any, overridden by those in `record`."""
    return getattr(model, "settings", {}) | record.get("settings", {})


def list_implied_categories(model: Model, given: Mapping[str, Any]) -> frozenset[str]:
    """Return the categories of `model` that the user did not name, then or in `given`.

    Only a category that the user named can have a contact among its levels.
    """
    named = _casefold_names(
        name for setting in ("features", "categorical", "tags") for name in given.get(setting, ())
    )
    return frozenset(
        coder.name
        for coder in model.encoder.coders
        if isinstance(coder, CategoryCoder | OrdinalCoder | TagCoder)
        and coder.name.casefold() not in named
        and not match_contacts(build_text_array(coder.levels)).any()
    )


def _select_inherited_settings(
    model: Model | LabelModel, record: Mapping[str, Any], group: type
) -> dict[str, Any]:
    """Return the previous settings of `group` except k, and those of the output's columns.

    `max_k` is raised to the model's cluster count if it is lower. A model that was fitted in parts
    passes on its k instead, as such a fit cannot choose one.
    """
    previous = _get_previous_settings(model, record)
    declared = {setting.name for setting in get_declarations(group)}
    names = declared - {"k"} | {"keep", "describe", "extra_columns", "id_column"}
    settings = {name: previous[name] for name in names if name in previous}
    if isinstance(model, Model) and isinstance(model.assigner, CentroidAssigner):
        return settings | {"k": model.settings["k"]}
    settings["max_k"] = max(settings.get("max_k", ClusterSettings().max_k), model.k)
    return settings


def _inherit_column_settings(
    model: Model, record: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Pin the features to the previous fit's, so that a column added upstream changes nothing."""
    previous = ColumnSettings.from_mapping(_get_previous_settings(model, record))
    categorical = [block.name for block in model.encoder.blocks if block.kind == "category"]
    if "features" in given:
        categorical = list(dict.fromkeys([*previous.categorical, *categorical]))
        options = _inherit_roles(model, categorical, given["features"], given)
        return options | _inherit_weights(previous, given["features"], given)
    dropped = _casefold_names(given.get("describe", ()))
    dropped -= _casefold_names(model.encoder.declarations["text"])  # a text can be both
    dropped |= _casefold_names(given.get("exclude", previous.exclude))
    # A feature that was requested but empty in the previous run is requested again.
    left_out = record.get("features", {}).get("left_out", {})
    features = [*model.encoder.features, *(name for name in previous.features if name in left_out)]
    features = [name for name in features if name.casefold() not in dropped]
    categorical += [name for name in previous.categorical if name in left_out]
    # A shorter --exclude requests columns that the previous fit did not have.
    excludes_fewer = not _casefold_names(previous.exclude) <= dropped
    return {
        "features": () if excludes_fewer else features,
        "exclude": given.get("exclude", ()),
        **_inherit_roles(model, categorical, features, given),
        **_inherit_weights(previous, features, given),
    }


def _inherit_roles(
    model: Model, categorical: Iterable[str], features: Iterable[str], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the settings that say how columns are read: as given, or inherited for `features`.

    A column that `given` declares anew loses its previous role.
    """
    previous = {"categorical": list(categorical)} | model.encoder.declarations
    patterns = [name for role in previous for name in given.get(role, ())]
    redeclared = [name for pattern in patterns for name in match_column_names(pattern, features)]
    names = _casefold_names(features) - _casefold_names(redeclared)
    return {role: given.get(role, _select_names(value, names)) for role, value in previous.items()}


def _inherit_weights(
    previous: ColumnSettings, features: Iterable[str], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `feature_weight`: as given, or inherited for `features` only."""
    inherited = _select_names(previous.feature_weight, _casefold_names(features))
    return {"feature_weight": given.get("feature_weight", inherited)}


def _select_names(value: list[str] | dict[str, Any], names: set[str]) -> list[str] | dict[str, Any]:
    """Return the entries of a list or dict setting that are among the case-folded `names`."""
    kept = [name for name in value if name.casefold() in names]
    return {name: value[name] for name in kept} if isinstance(value, dict) else kept


def _casefold_names(names: Iterable[str]) -> set[str]:
    return {name.casefold() for name in names}


def _to_json_value(value: Any) -> Any:
    """Convert a tuple to a list, as run.json stores it."""
    return list(value) if isinstance(value, tuple) else value
