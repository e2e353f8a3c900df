"""The settings that each command takes, and reading them from a TOML file."""

import tomllib
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from ensemble_lib.core.errors import InputError, build_unknown_name_error
from ensemble_lib.core.settings.column_settings import (
    ColumnSettings,
    DescribeSettings,
    WeightSettings,
)
from ensemble_lib.core.settings.declaration import Declaration
from ensemble_lib.core.settings.edit_settings import EditSettings
from ensemble_lib.core.settings.engine_settings import SessionSettings
from ensemble_lib.core.settings.export_settings import ExportSettings
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.core.settings.label_settings import (
    ConsensusSettings,
    MemberSettings,
    PairSettings,
)
from ensemble_lib.core.settings.output_settings import (
    AssignmentSettings,
    GateSettings,
    OutputSettings,
    RefitSettings,
)
from ensemble_lib.core.settings.override_settings import OverrideSettings
from ensemble_lib.core.settings.parameter_names import get_parameter_declarations
from ensemble_lib.core.settings.read_settings import ReadSettings

_REFIT_GROUPS = (RefitSettings, OverrideSettings)
_JOB_GROUPS = (ReadSettings, OutputSettings, SessionSettings)
_ASSIGNMENT_GROUPS = (DescribeSettings, AssignmentSettings, GateSettings, *_JOB_GROUPS)
GROUPS_BY_COMMAND: dict[str, tuple[type, ...]] = {
    "demo": (FitSettings, OutputSettings, SessionSettings),
    "cluster": (FitSettings, ColumnSettings, *_REFIT_GROUPS, EditSettings, *_ASSIGNMENT_GROUPS),
    "predict": (WeightSettings, *_ASSIGNMENT_GROUPS),
    "evaluate": (SessionSettings,),
    "export": (ExportSettings, SessionSettings),
    "consensus": (ConsensusSettings, MemberSettings, *_REFIT_GROUPS, *_ASSIGNMENT_GROUPS),
    "coassociation": (PairSettings, MemberSettings, *_JOB_GROUPS),
}


class UserSettings(NamedTuple):
    """The settings that the user supplied for one command."""

    explicit: dict[str, Any]
    """The parsed values by setting name, without defaults."""
    recipe: Any = None
    """A `Recipe`, or a `[recipe]` table for `Recipe.from_mapping`."""


def get_command_declarations(command: str) -> dict[str, Declaration]:
    """Return the declarations of all settings that `command` takes, by setting name."""
    return get_parameter_declarations({}, *GROUPS_BY_COMMAND[command])


def resolve_user_settings(
    command: str, overrides: Mapping[str, Any], config: str | PathLike[str] | None
) -> UserSettings:
    """Merge `overrides` (flags or keywords) over the TOML file `config`, and parse the values.

    A `method` in `overrides` also replaces the file's recipe. Raises `InputError` for an unreadable
    file, an unknown name or an invalid value.
    """
    declarations = get_command_declarations(command)
    file_values = _read_config(config) if config else {}
    if "method" in overrides:
        file_values.pop("recipe", None)
    values, recipe = file_values | dict(overrides), None
    if "method" in declarations:
        recipe = (
            values.pop("method") if callable(values.get("method")) else values.pop("recipe", None)
        )
    for name in values.keys() - declarations.keys():
        raise build_unknown_name_error("setting", name, declarations)
    return UserSettings(
        {name: declarations[name].parse_value(value) for name, value in values.items()}, recipe
    )


def _read_config(path: str | PathLike[str]) -> dict[str, Any]:
    """Read a TOML file, with underscores for hyphens in top-level keys; or raise `InputError`."""
    try:
        values = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the settings in {path}: {error}.") from None
    return {key.replace("-", "_"): value for key, value in values.items()}
