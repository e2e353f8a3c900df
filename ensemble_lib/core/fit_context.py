"""The settings and services that a clustering method receives."""

import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.core.tasks import SERIAL, TaskRunner


class ScaledColumns(NamedTuple):
    """How each dimension of the points was scaled."""

    number_weights: Floats
    """The feature weight of a number, and 0 for any other column."""
    asinh_factors: Floats
    """The factor that followed a heavy-tailed number's asinh, with its weight; otherwise 0."""


class HintedPoints(NamedTuple):
    points: Floats
    labels: Ints
    """Equal for the points that belong together."""


@dataclass(frozen=True)
class FitContext:
    """The settings and services of one fit. It stays on the driver and is not sent to tasks."""

    settings: FitSettings = field(default_factory=FitSettings)
    runner: TaskRunner = SERIAL
    progress: Progress = field(default_factory=Progress)
    previous_k: int | None = None
    """The k of the previous fit, which `-k auto` keeps unless another scores clearly higher."""
    implied_columns: frozenset[str] = frozenset()
    """The categories that a dtype or a previous run added to the settings, and not the user."""
    embedded: bool = False
    """Whether the points are the directions of an embedding."""
    scaled_columns: ScaledColumns | None = None
    """Set if each dimension is an automatically scaled column, which a method may scale again."""
    weight_spread: float = 0.0
    """The standard deviation of the logarithms of the non-zero feature weights."""
    row_weight: float = 1.0
    """The weight of one sampled row without duplicates."""
    hints: HintedPoints | None = None

    def create_rng(self, *purpose: str | int) -> np.random.Generator:
        """Create a generator seeded by the seed and `purpose`, so that steps draw independently."""
        return np.random.default_rng([self.settings.seed, zlib.crc32(repr(purpose).encode())])

    def create_seeds(self, purpose: str, count: int) -> list[int]:
        """Return `count` seeds for tasks; a pickled generator cannot spawn alike on NumPy 1.26."""
        return [int(seed) for seed in self.create_rng(purpose).integers(1 << 62, size=count)]
