"""The settings of a job with `group_by`: its key columns, their inheritance, and the edits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from ensemble_lib.commands.previous_run import PreviousRun
from ensemble_lib.commands.reserved_columns import (
    is_same_column,
    remove_column_names,
    require_not_feature,
)
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.settings.edit_settings import EditSettings
from ensemble_lib.model.feature_model import RECIPE
from ensemble_lib.model.group_keys import GroupKey
from ensemble_lib.model.grouped_model import GroupedModel
from ensemble_lib.preprocessing.features.candidate_columns import find_columns, list_column_sources

MAX_GROUPS = 10_000
LEFT_OUT_REASON = "a group key"
_RECORDED_SETTINGS = ("keep", "extra_columns", "id_column", "hints")
"""Inherited from run.json, which names the hints even if its input lacked them."""
_ROLE_SETTINGS = ("categorical", "ordinal", "tags", "text")


def resolve_key_columns(columns: ColumnSettings, schema: pa.Schema) -> list[str]:
    """Return `group_by` as `schema` spells it; raise InputError if a key has another role."""
    try:
        names = find_columns(columns.group_by, schema.names)
    except InputError as error:
        raise InputError(f"{error} It is named in --group-by.") from None
    for name in names:
        require_not_feature(name, "--group-by", "group keys", columns)
        for flag, other in (("--row-weight", columns.row_weight), ("--hints", columns.hints)):
            if is_same_column(other or "", name):
                raise InputError(f"Column {name!r} is both in --group-by and in {flag}.")
    return names


def remove_key_columns(values: Mapping[str, Any], key_columns: Sequence[str]) -> dict[str, Any]:
    """Return the settings for the rows of one group, which lack the `key_columns`."""
    remaining = {name: value for name, value in values.items() if name != "group_by"}
    for setting in remaining.keys() & {"exclude", "describe"}:
        remaining[setting] = remove_column_names(remaining[setting], key_columns)
    return remaining


def require_same_grouping(previous: PreviousRun, given: Mapping[str, Any]) -> None:
    """Raise InputError if `given` has a `group_by` other than that of the `previous` run."""
    model = previous.model
    columns = model.encoder.key_columns if isinstance(model, GroupedModel) else ()
    requested = given.get("group_by", columns)
    if {name.strip().casefold() for name in requested} != {n.strip().casefold() for n in columns}:
        grouping = f"with --group-by {','.join(columns)}" if columns else "without --group-by"
        raise InputError(
            f"{previous.name} was fitted {grouping}, and a refit cannot change that; leave out "
            "--group-by, or --previous to start anew."
        )


def inherit_job_settings(
    model: GroupedModel, record: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `given`, completed to the settings under which a refit fits a new group."""
    previous = record.get("settings", {})
    inherited = model.settings | {n: previous[n] for n in _RECORDED_SETTINGS if n in previous}
    if inherited["method"] == RECIPE:
        del inherited["method"]
    if remove_column_names(inherited["exclude"], given.get("exclude", inherited["exclude"])):
        inherited["features"] = ()  # a shorter `exclude` requests more columns, as without groups
    # An inherited setting yields to a given one that contradicts it.
    unused = [*given.get("exclude", ()), *filter(None, map(given.get, ("row_weight", "hints")))]
    unused += [name for name in given.get("describe", ()) if name not in inherited["text"]]
    declared = [name for role in _ROLE_SETTINGS for name in given.get(role, ())]
    requested = [*declared, *given.get("features", ())]
    if given.get("features"):
        named = (name for role in (*_ROLE_SETTINGS, "feature_weight") for name in inherited[role])
        unused += remove_column_names(list(named), requested)
    conflicts = dict.fromkeys(("features", "feature_weight"), unused)
    conflicts |= dict.fromkeys(_ROLE_SETTINGS, unused + declared) | {"exclude": requested}
    for setting, columns in conflicts.items():
        inherited[setting] = remove_column_names(inherited[setting], columns)
    return inherited | dict(given) | {"group_by": model.encoder.key_columns}


def drop_absent_exclusions(
    settings: Mapping[str, Any], given: Mapping[str, Any], schema: pa.Schema
) -> dict[str, Any]:
    """Return a refit's `settings` without inherited `exclude` entries that `schema` lacks."""
    if "exclude" in given:
        return dict(settings)
    names = [source.name for source in list_column_sources(schema)]
    excluded = settings.get("exclude", ())
    present = [name for name in excluded if any(is_same_column(name, other) for other in names)]
    return {**settings, "exclude": present}


def select_column_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the column settings among `values` that differ from their defaults."""
    defaults, actual = asdict(ColumnSettings()), asdict(ColumnSettings.from_mapping(values))
    return {name: value for name, value in actual.items() if value != defaults[name]}


def split_edits(
    model: GroupedModel, edits: EditSettings, repeated: EditSettings, progress: Progress
) -> dict[GroupKey, dict[str, Any]]:
    """Return the settings `rename`, `merge` and `split` for each group that `edits` affects.

    Raises InputError for a merge across groups, or for an unknown cluster unless the previous run
    had it in its `repeated` edits too.
    """
    keys = {
        number: group.key
        for group in model.groups
        for numbers in (group.numbers, *group.edits.merges)
        for number in numbers
    }
    tolerated = {*repeated.parse_names(), *repeated.split, *(n for m in repeated.merge for n in m)}
    by_group: dict[GroupKey | None, Any] = defaultdict(lambda: asdict(EditSettings()))

    def find_group(flag: str, numbers: Sequence[int]) -> GroupKey | None:
        for number in (number for number in numbers if number not in keys):
            if number not in tolerated:
                raise InputError(
                    f"{flag} names cluster {number}, which does not exist; `groups` in run.json "
                    "lists the clusters."
                )
            progress.warn(f"Cluster {number} no longer exists, so its {flag} has no effect.")
        if len(found := {keys[number] for number in numbers if number in keys}) > 1:
            raise InputError(
                f"--merge {','.join(map(str, numbers))} names clusters of different groups; only "
                "those of one group can be merged."
            )
        return found.pop() if found else None

    for number, name in edits.parse_names().items():
        by_group[find_group("--rename", [number])]["rename"][str(number)] = name
    for numbers in edits.merge:
        by_group[find_group("--merge", numbers)]["merge"].append(numbers)
    for number in edits.split:
        by_group[find_group("--split", [number])]["split"].append(number)
    return {key: values for key, values in by_group.items() if key is not None}
