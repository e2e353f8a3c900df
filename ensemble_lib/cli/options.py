"""Command-line options and TOML keys, derived from the settings' declarations."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click
from click.core import ParameterSource

from ensemble_lib.core.settings.command_settings import (
    get_command_declarations,
    resolve_user_settings,
)
from ensemble_lib.core.settings.declaration import Declaration

Function = Callable[..., None]


def with_settings(command: Function) -> Function:
    """Add `--json`, `--config` and an option per setting; pass the result as `settings`."""
    declarations = get_command_declarations(command.__name__)

    @wraps(command)
    def run_command(config: str | None, **arguments: Any) -> None:
        get_source = click.get_current_context().get_parameter_source
        values = {name: arguments.pop(name) for name in declarations}
        overrides = {
            name: value
            for name, value in values.items()
            if get_source(name) is ParameterSource.COMMANDLINE
        }
        command(settings=resolve_user_settings(command.__name__, overrides, config), **arguments)

    for declaration in reversed(declarations.values()):
        _create_option(declaration)(run_command)
    add_config = click.option("--config", metavar="FILE.toml", help="Settings that flags override.")
    add_json = click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
    return add_json(add_config(run_command))


def _create_option(declaration: Declaration) -> Callable[[Function], Function]:
    """Return the decorator that adds the click option for `declaration` to a command."""
    name, value_type = declaration.name, declaration.value_type
    flag = "--" + name.replace("_", "-")
    if value_type is bool:
        return click.option(f"{flag}/--no-{flag[2:]}", name, help=declaration.help)
    metavars: dict[type, str] = {int: "N", float: "X", str: "TEXT", tuple: "A,B", dict: "KEY=VALUE"}
    metavars |= {dict: "KEY=A,B,C", list: "N,N"} if declaration.has_list_values else {list: "N"}
    default = (
        "" if declaration.default in (None, (), {}, []) else f"  [default: {declaration.default}]"
    )
    return click.option(
        *([f"-{name}"] if len(name) == 1 else []),
        flag,
        name,
        metavar="|".join(
            ([metavars[value_type]] if value_type else []) + list(declaration.keywords)
        ),
        multiple=value_type in (dict, list),
        help=declaration.help + default,
    )
