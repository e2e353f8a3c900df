"""The column distributions of the last fit that the user started or requested.

A refit replaces the model's own baseline, so only these reveal a slow drift.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.serialization import stored
from ensemble_lib.model.monitoring.distributions import Distributions
from ensemble_lib.preprocessing.features.candidate_columns import find_column
from ensemble_lib.preprocessing.features.encoding import Encoder


@stored("drift_reference")
@dataclass(frozen=True)
class DriftReference:
    distributions: Distributions
    encoder: Encoder | None
    """The encoder of `distributions`; None while the model still uses it."""


def list_absent_columns(names: Sequence[str], schema: pa.Schema) -> list[str]:
    """Return the `names` that match no column of `schema`."""
    absent, present = [], schema.names
    for name in set(names).difference(present):
        try:
            find_column(name, present)
        except InputError:
            absent.append(name)
    return sorted(absent)
