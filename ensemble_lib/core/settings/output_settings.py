"""The settings of what a job writes, and of the gates that it must pass first."""

from dataclasses import dataclass
from typing import Literal

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.declaration import Settings, declare_setting
from ensemble_lib.core.settings.validation import validate_choice

SIGNATURE = "ensemble-lib"
"""Marks the outputs and tables of this library; no others are overwritten."""


@dataclass(frozen=True)
class OutputSettings(Settings):
    """Writing OUTPUT."""

    overwrite: bool = declare_setting(False, "Replace OUTPUT once its successor is complete.")
    run_id: str | None = declare_setting(
        None, "Run identifier; repeating a published one does nothing."
    )
    output_format: Literal["parquet", "csv", "xlsx"] = declare_setting(
        "parquet", "Format of OUTPUT's rows."
    )


@dataclass(frozen=True)
class AssignmentSettings(Settings):
    """Assignment columns and destination."""

    keep: tuple[str, ...] | None = declare_setting(None, "Input columns to write; default: all.")
    extra_columns: tuple[str, ...] = declare_setting(
        (), "Further result columns: any of cluster_name, runner_up and reasons."
    )
    id_column: str | None = declare_setting(
        None, "Entity key, never a feature; against a previous run it adds previous_cluster."
    )
    output_table: str | None = declare_setting(None, "Additional catalog table for assignments.")
    partition: dict[str, str] = declare_setting({}, "That table's partition to replace.")

    def __post_init__(self) -> None:
        """Also raise `InputError` for an unknown extra column or an incomplete `partition`."""
        super().__post_init__()
        object.__setattr__(self, "extra_columns", tuple(map(str.strip, self.extra_columns)))
        for name in self.extra_columns:
            validate_choice("extra column", name, ("cluster_name", "runner_up", "reasons"))
        if self.partition and not self.output_table:
            raise InputError("--partition is a part of a catalog table; add --output-table.")
        if "" in (*self.partition, *self.partition.values()):
            raise InputError("--partition needs a column and a value, as in day=2026-01-31.")


@dataclass(frozen=True)
class RefitSettings(Settings):
    """Use of `--previous`."""

    afresh: bool = declare_setting(
        False, "Fit from scratch, inheriting only settings and cluster numbers from --previous."
    )


@dataclass(frozen=True)
class GateSettings(Settings):
    """Exceeding a limit exits with code 3 and publishes nothing."""

    min_core_share: float | None = declare_setting(
        None, "Gate: minimum share of core rows.", low=0, high=1
    )
    max_cluster_share: float | None = declare_setting(
        None, "Gate: maximum share of rows in one cluster.", low=0, high=1
    )
    max_unassigned_share: float | None = declare_setting(
        None, "Gate: maximum share of unassigned rows.", low=0, high=1
    )
    max_drift: float | None = declare_setting(
        None, "Gate: maximum drift since the last fit.", low=0, high=1
    )
    max_changed_share: float | None = declare_setting(
        None,
        "Gate: maximum share of today's rows on which the previous and the new model differ.",
        low=0,
        high=1,
    )
    max_migration_share: float | None = declare_setting(
        None, "Gate: maximum share of entities that changed cluster, by `id_column`.", low=0, high=1
    )
    max_row_change: float | None = declare_setting(
        None, "Gate: maximum relative row-count change since the previous run.", low=0
    )
