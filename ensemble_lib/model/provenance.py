"""What a refitted model remembers of the fresh fits that it descends from."""

from dataclasses import dataclass

from ensemble_lib.core.serialization import stored
from ensemble_lib.model.monitoring.drift_reference import DriftReference


@stored("provenance")
@dataclass(frozen=True)
class Provenance:
    fitted_rows: float | None
    """The effective row count of the last fresh fit; None if it is unknown."""
    is_k_given: bool
    """Whether the cluster count goes back to the user's k, and not to the method's choice."""
    reference: DriftReference | None = None
    """None while the model's own baseline is that of the user's fit."""
