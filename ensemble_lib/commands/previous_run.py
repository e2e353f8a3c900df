"""A previous run that a job builds on: its FITTED_OUTPUT or `--previous`."""

from dataclasses import dataclass
from typing import Any, Self

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.redaction import redact_text
from ensemble_lib.engines.store import Location
from ensemble_lib.io.model_directories import read_model_files
from ensemble_lib.io.model_files import deserialize_model, read_checksum
from ensemble_lib.io.output import (
    read_consistent_snapshot,
    read_record,
)
from ensemble_lib.model.feature_model import Model
from ensemble_lib.model.grouped_model import GroupedModel
from ensemble_lib.model.label_model import AnyModel, LabelModel

IN_MEMORY = "a run in memory"
"""The name of a run that has no OUTPUT."""


@dataclass(frozen=True)
class PreviousRun:
    name: str
    """Its redacted location, or `IN_MEMORY`."""
    model: AnyModel
    checksum: str
    record: Record
    """Empty for a model that an estimator saved."""

    @classmethod
    def load(cls, output: Location) -> Self:
        """Read the model and run.json from one consistent snapshot of `output`."""
        files, record = read_consistent_snapshot(
            output, lambda: (read_model_files(output), read_record(output))
        )
        model = deserialize_model(files, str(output))
        return cls(redact_text(str(output)), model, read_checksum(files), record or {})

    @property
    def feature_model(self) -> Model:
        """The model; raises InputError for a consensus of labels or a model of groups."""
        if isinstance(self.model, GroupedModel):
            raise InputError(f"{self.name} has one model for each group, each in its own scale.")
        if not isinstance(self.model, Model):
            raise InputError(f"{self.name} holds a consensus of labels, not a model of features.")
        return self.model

    @property
    def label_model(self) -> LabelModel:
        """The model; raises InputError for a model of features."""
        if not isinstance(self.model, LabelModel):
            raise InputError(f"{self.name} holds a model of features, not a consensus of labels.")
        return self.model

    @property
    def read_settings(self) -> dict[str, Any]:
        """Its cell-parsing settings, which later jobs inherit."""
        settings = self.record.get("settings", {})
        return {name: settings[name] for name in ("decimal", "missing") if settings.get(name)}

    @property
    def weight_column(self) -> str | None:
        """The name of its column of row weights, or None."""
        return self._get_column_setting("row_weight")

    @property
    def hint_column(self) -> str | None:
        """The name of its column of hints, or None."""
        return self._get_column_setting("hints")

    @property
    def decimal_mark(self) -> str | None:
        """The decimal mark that was detected in its input, or None."""
        return self.record.get("read", {}).get("decimal")

    def _get_column_setting(self, name: str) -> str | None:
        settings = getattr(self.model, "settings", {}) | self.record.get("settings", {})
        return settings.get(name) or None
