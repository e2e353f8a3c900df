"""The settings of `ensemble export`."""

from dataclasses import dataclass
from typing import Literal

from ensemble_lib.core.settings.declaration import Settings, declare_setting


@dataclass(frozen=True)
class ExportSettings(Settings):
    """The SQL query of a model."""

    dialect: Literal["duckdb", "postgres", "spark", "bigquery", "snowflake"] = declare_setting(
        "duckdb", "The engine that runs the query."
    )
    table: str | None = declare_setting(
        None, "The table that the query reads; default: the name of the fit's input."
    )
    fold_names: bool = declare_setting(
        False, "Read columns as unquoted names: lower case in PostgreSQL, upper in Snowflake."
    )
