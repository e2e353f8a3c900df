"""The settings for reading INPUT."""

import re
from dataclasses import dataclass
from typing import Literal

from ensemble_lib.core.settings.column_settings import MissingSettings
from ensemble_lib.core.settings.declaration import declare_setting

CATALOG_PREFIX = "table:"
"""The prefix of an INPUT that names a table in Spark's catalog."""
POSTGRES_URL = re.compile(r"postgres(ql)?(\+\w+)?://", re.IGNORECASE)
"""Matches the start of an INPUT that names a PostgreSQL database."""


@dataclass(frozen=True)
class ReadSettings(MissingSettings):
    """Unset values are auto-detected."""

    format: str | None = declare_setting(None, "INPUT's Spark format, such as parquet or csv.")
    read_option: dict[str, str] = declare_setting({}, "Spark reader option; repeatable.")
    where: str | None = declare_setting(None, "SQL row filter.")
    query: str | None = declare_setting(None, "SELECT statement, if INPUT is a database.")
    sheet: str | None = declare_setting(None, "Workbook sheet; default: the largest.")
    delimiter: str | None = declare_setting(None, "CSV: separator character, 'tab' or 'spaces'.")
    quote: str | None = declare_setting(None, "CSV: quote character.")
    encoding: str | None = declare_setting(None, "CSV and JSON: encoding, such as utf-8 or cp1252.")
    header: bool | None = declare_setting(None, "CSV: whether a header row exists.")
    skip_rows: int | None = declare_setting(None, "CSV: rows with text above the table.", low=0)
    decimal: Literal["point", "comma"] | None = declare_setting(None, "CSV: decimal separator.")
