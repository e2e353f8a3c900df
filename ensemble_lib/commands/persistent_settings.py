"""The gates and the row filter that persist from one refit to the next, and their overrides.

A refit's run.json has them as `persistent`; a first run's are its `settings`.
"""

from collections.abc import Mapping
from typing import Any

from ensemble_lib.commands.job import Job
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.redaction import redact_text
from ensemble_lib.core.settings.declaration import get_declarations
from ensemble_lib.core.settings.output_settings import GateSettings
from ensemble_lib.core.settings.override_settings import OverrideSettings

DEFAULT_MAX_DRIFT = 0.5
"""The drift gate of a refit that has none."""
_GATES = [declaration.name for declaration in get_declarations(GateSettings)]


def inherit_persistent_settings(job: Job, previous_record: Mapping[str, Any]) -> Record:
    """Add the persistent gates to `job.given`, and return the run.json entry `persistent`.

    Raises InputError if the persistent filter is missing from the request.
    """
    given, previous_settings = job.request.given, previous_record.get("settings", {})
    stored = _get_persistent_settings(previous_record)
    persistent = {name: stored[name] for name in _GATES if stored.get(name) is not None}
    job.given = persistent | dict(job.given)
    saves = job.resolve_settings(OverrideSettings).save_overrides

    def warn_of_override(name: str, value: Any) -> None:
        job.progress.warn(
            f"This value of --{name.replace('_', '-')} applies to this run only, and the next "
            f"returns to {value}; --save-overrides keeps it."
        )

    for name in (name for name in _GATES if name in given):
        limit, overridden = given[name], persistent.get(name)
        if overridden is None and name == "max_drift" and (limit or 0) > DEFAULT_MAX_DRIFT:
            overridden = DEFAULT_MAX_DRIFT
        if saves or overridden in (None, limit):
            persistent[name] = limit
        else:
            warn_of_override(name, f"{overridden:g}")

    where, persistent_where = given.get("where"), stored.get("where")
    if where is None and persistent_where:
        raise InputError(
            f"The previous runs covered only the rows where {persistent_where}; give --where "
            "again, or an empty one to cover all rows."
        )
    if where is None and (last_where := previous_settings.get("where")):
        job.progress.warn(
            f"The previous run covered only the rows where {last_where}, and this one has no "
            "--where."
        )
    if persistent_where and not where and not saves:
        warn_of_override("where", "requiring a filter")
        persistent["where"] = persistent_where
    elif where and (persistent_where or saves or previous_settings.get("where")):
        persistent["where"] = redact_text(where)
    return {"persistent": {name: value for name, value in persistent.items() if value is not None}}


def get_persistent_drift_limit(record: Mapping[str, Any]) -> float:
    """Return the `max_drift` that a refit of the run `record` inherits."""
    limit = _get_persistent_settings(record).get("max_drift")
    return DEFAULT_MAX_DRIFT if limit is None else float(limit)


def _get_persistent_settings(record: Mapping[str, Any]) -> Record:
    return dict(record.get("persistent", record.get("settings", {})))


def apply_default_drift_gate(job: Job) -> None:
    """Set `max_drift` to `DEFAULT_MAX_DRIFT`, unless it is set or the fit is `afresh`."""
    if job.given.get("max_drift") is None and not job.given.get("afresh"):
        job.given = {**job.given, "max_drift": DEFAULT_MAX_DRIFT}
