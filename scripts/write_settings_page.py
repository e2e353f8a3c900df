"""Write docs/settings.md from the settings' declarations: python scripts/write_settings_page.py"""

import pkgutil
from importlib import import_module
from pathlib import Path

import ensemble_lib.core.settings
from ensemble_lib.cli.main import COMMANDS
from ensemble_lib.core.settings.command_settings import get_command_declarations
from ensemble_lib.core.settings.declaration import Declaration, Settings, get_declarations
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.core.settings.parameter_names import SCIKIT_LEARN_NAMES, SPARK_ML_NAMES

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
HEADER = """\
# Settings

<!-- Written by scripts/write_settings_page.py from ensemble_lib/core/settings/. -->

A setting such as `max_k` is the flag `--max-k`, and a top-level key in the TOML file of `--config`.
A flag beats the file, which beats the default. A list is `a,b` as a flag and `["a", "b"]` in the
file. Pairs are a repeated flag, as in `--conf KEY=VALUE`, or a table, as in `[conf]`; a flag
replaces the file's whole list or table. A switch is turned off by `--no-…`.

The settings of a fit are also parameters in [scikit-learn](scikit-learn.md), and in camel case in
[Spark ML](spark-ml.md). Where their names differ further, the tables say so.
"""


def find_settings_classes() -> list[type]:
    """Return the package's subclasses of Settings, sorted by module."""
    for module in pkgutil.iter_modules(ensemble_lib.core.settings.__path__):
        import_module(f"ensemble_lib.core.settings.{module.name}")
    classes = [Settings]
    for group in classes:
        classes += [g for g in group.__subclasses__() if g.__module__.startswith("ensemble_lib.")]
    return sorted(dict.fromkeys(classes[1:]), key=lambda group: group.__module__)


def format_row(declaration: Declaration) -> str:
    names = [f"`{declaration.name}`"]
    if declaration.name in SCIKIT_LEARN_NAMES:
        names.append(f"scikit-learn `{SCIKIT_LEARN_NAMES[declaration.name]}`")
    if SPARK_ML_NAMES.get(declaration.name, "").lower() not in (
        "",
        declaration.name.replace("_", ""),
    ):
        names.append(f"Spark ML `{SPARK_ML_NAMES[declaration.name]}`")
    value = declaration.default
    shown = str(value).lower() if isinstance(value, bool) else value
    default = "" if value in (None, (), {}, []) else f"`{shown}`"
    cells = (
        "<br>".join(names),
        declaration.accepted_values.replace("'", "`"),
        default,
        declaration.help,
    )
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


def format_section(group: type, commands: dict[str, set[str]]) -> str:
    """Return the Markdown section of the settings class `group`."""
    declared_here = [
        declaration
        for declaration in get_declarations(group)
        if declaration.name in group.__annotations__
    ]
    names = {declaration.name for declaration in get_declarations(group)}
    users = ", ".join(f"`{command}`" for command, options in commands.items() if names <= options)
    return (
        f"\n## {group.__name__.removesuffix('Settings')}\n\n"
        f"{(group.__doc__ or '').splitlines()[0]}{f' For {users}.' if users else ''}\n\n"
        "| Setting | Takes | Default | Meaning |\n|---|---|---|---|\n"
        + "".join(map(format_row, declared_here))
    )


def render_page() -> str:
    options = {name: set(get_command_declarations(name)) for name in COMMANDS}
    ordered = sorted(
        find_settings_classes(), key=lambda group: group.__module__ != FitSettings.__module__
    )
    return HEADER + "".join(format_section(group, options) for group in ordered)


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
