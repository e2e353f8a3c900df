"""Times of day, which are encoded as points on a circle: 23:50 lies beside 00:10."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Floats
from ensemble_lib.core.serialization import stored
from ensemble_lib.preprocessing.features.coders import Coder, FeatureKind, NumberCoder

HOURS_PER_DAY = 24
_RADIANS_PER_HOUR = 2 * np.pi / HOURS_PER_DAY


@stored("time_of_day_coder")
@dataclass(frozen=True)
class TimeOfDayCoder(Coder):
    """The cosine and sine of the time's angle."""

    kind: ClassVar[FeatureKind] = "cycle"
    accepted_types = ("time of day", "text", "date", "duration", "number")

    @property
    def names(self) -> list[str]:
        return [f"{self.name}[cos]", f"{self.name}[sin]"]

    @cached_property
    def seconds_coder(self) -> NumberCoder:
        """Reads the column as seconds since midnight."""
        return NumberCoder(self.name, durations=True, missing=self.missing)

    def encode_into(self, column: pa.Array, out: Floats) -> None:
        """Write the points into `out`, rows × 2, with NaN for missing values."""
        out[:] = encode_hours(self.seconds_coder.read_values(column) / 3600)

    def encode_python_value(self, value: Any) -> Sequence[float] | None:
        seconds = self.seconds_coder.encode_python_value(value)
        return None if seconds is None else encode_hours(np.array(seconds) / 3600)[0].tolist()

    def to_scalars(self, encoded: Floats) -> Floats:
        return decode_hours(encoded)


def encode_hours(hours: Floats) -> Floats:
    """Return rows × (cosine, sine) of `hours` since any midnight."""
    angles = hours % HOURS_PER_DAY * _RADIANS_PER_HOUR
    return np.column_stack([np.cos(angles), np.sin(angles)])


def decode_hours(points: Floats) -> Floats:
    """Return the hours since midnight of `points`, rows × (cosine, sine), to a millisecond."""
    hours = np.arctan2(points[:, 1], points[:, 0]) / _RADIANS_PER_HOUR
    return np.rint(hours * 3.6e6) % (HOURS_PER_DAY * 3.6e6) / 3.6e6


def centre_hours(hours: Floats, weights: Floats) -> Floats:
    """Shift `hours` by whole days to within 12 of their circular mean, so that quantiles apply."""
    sums = weights @ np.nan_to_num(encode_hours(hours))
    start = decode_hours(sums[None])[0] - HOURS_PER_DAY / 2
    return start + (hours - start) % HOURS_PER_DAY


def format_hours(hours: float) -> str:
    """Format hours since any midnight as HH:MM."""
    return "{:02}:{:02}".format(*divmod(round(hours * 60) % (HOURS_PER_DAY * 60), 60))
