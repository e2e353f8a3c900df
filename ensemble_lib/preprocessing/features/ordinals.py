"""Ordered categories, which are encoded as one number: the position of the level."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.arrays import Bools, Floats, Ints
from ensemble_lib.core.arrow_values import factorise_column
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.serialization import stored
from ensemble_lib.preprocessing.features.coders import (
    CategoryCoder,
    Coder,
    FeatureKind,
    canonicalise_levels,
    format_levels,
    format_plain_level,
    index_exact_levels,
)
from ensemble_lib.preprocessing.features.number_parsing import build_text_array


@stored("ordinal_coder")
@dataclass(frozen=True)
class OrdinalCoder(Coder):
    """The position of each row's level. Levels match in any letter case."""

    levels: list[str]
    positions: Floats
    """Strictly ascending, from 0 to the last index of `levels`."""
    is_learned: bool = False
    """True if the order comes from optimal scaling, so that its direction is arbitrary."""
    kind: ClassVar[FeatureKind] = "number"
    accepted_types = CategoryCoder.accepted_types

    @classmethod
    def from_order(cls, name: str, levels: Sequence[str], missing: tuple[str, ...]) -> Self:
        """Space `levels` evenly, as the same answers would be as integers."""
        return cls(name, list(levels), np.arange(len(levels), dtype=float), missing=missing)

    @property
    def names(self) -> list[str]:
        return [self.name]

    def encode_into(self, column: pa.Array, out: Floats) -> Bools:
        """Write the positions into `out`, rows × 1, and return the mask of unseen levels."""
        cells, cell_indices = factorise_column(column)
        level_indices, is_unseen = self.match_levels(cells)
        out[:, 0] = np.append(self.positions, np.nan)[level_indices][cell_indices]
        return is_unseen[cell_indices]

    def encode_python_value(self, value: Any) -> Sequence[float] | None:
        index = self._exact_indices.get(format_plain_level(value))
        return None if index is None else (self.positions[index],)

    @cached_property
    def _exact_indices(self) -> dict[str | None, int]:
        return index_exact_levels(self.levels, self.missing)

    def match_levels(self, cells: pa.Array) -> tuple[Ints, Bools]:
        """Return each cell's index in `levels`, or -1, and the mask of the unseen levels."""
        (text, is_missing), levels = (
            format_levels(cells, self.missing),
            build_text_array(self.levels),
        )
        loose_text, loose_levels = (canonicalise_levels(pc.utf8_lower(x)) for x in (text, levels))
        found = pc.coalesce(pc.index_in(text, levels), pc.index_in(loose_text, loose_levels))
        indices = found.fill_null(-1).to_numpy()
        return indices, (indices < 0) & ~is_missing

    def require_known_levels(self, cells: pa.Array) -> None:
        """Raise InputError if one of `cells` is neither a level nor a missing value."""
        if (is_unseen := self.match_levels(cells)[1]).any():
            value = str(cells.filter(is_unseen)[0].as_py())[:60]
            raise InputError(
                f"Column {self.name!r} holds {value!r}, which its --ordinal levels do not list; "
                f"add it to them or, if it is no answer, pass --missing {value!r}."
            )

    def format_position(self, position: float) -> str:
        """Return the level that is nearest to `position`."""
        return self.levels[int(np.abs(self.positions - position).argmin())]
