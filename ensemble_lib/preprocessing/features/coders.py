"""Coders, each of which encodes one table column as columns of the feature matrix."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.arrays import Bools, Floats, Ints, sum_by_group
from ensemble_lib.core.arrow_values import (
    MAX_TEXT_LENGTH,
    CsrVectors,
    factorise_column,
    get_content_kind,
    replace_non_finite,
    to_csr_vectors,
    to_decoded_array,
    to_floats,
    to_microseconds,
)
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.numerics.distances import split_row_blocks
from ensemble_lib.core.serialization import stored
from ensemble_lib.preprocessing.features.number_parsing import (
    FALSE,
    MISSING,
    NUMBER_LIKE,
    TRUE,
    ParsedValues,
    anchor_pattern,
    build_text_array,
    cast_to_text,
    match_cells,
    match_sentinels,
    nullify_missing_markers,
    parse_numbers,
    parse_plain_number,
    parse_sentinels,
)
from ensemble_lib.preprocessing.features.time_parsing import (
    DAY,
    SECOND,
    compute_dates,
    compute_durations,
    parse_dates,
    parse_durations,
)
from ensemble_lib.preprocessing.features.vector_parsing import parse_lists
from ensemble_lib.preprocessing.features.wide_vectors import (
    SKETCH_WIDTH,
    Components,
    write_count_sketch,
)
from ensemble_lib.preprocessing.sampling.hashing import Hashes, hash_strings

MAX_LEVELS = 64
"""The maximum number of levels of a category that get an indicator of their own."""
MAX_RELATIVE_WEIGHT = 10
"""Under fractional row weights, a distinct row with more weight is taken for several rows."""
RARE_SHARE = 0.002
"""Levels with at most this share of the rows are pooled as rare."""
RARE_LEVEL = "(rare)"
MAX_SCALE_STEPS = 12
"""A rating scale, or a number that stands for a category, has at most this many values."""
MAX_UNREDUCED_SIZE = 1_024
"""A vector with more entries is reduced while it is encoded."""
_ORDINARY_LEVELS = "(?i:none|nil)"
"""These denote a missing value among numbers, but not in a category."""
_REDUCED_BLOCK_ROWS = 1_024
_CACHE_CELLS = 1 << 15


FeatureKind = Literal["number", "category", "vector", "tags", "text", "cycle"]


@stored("block")
@dataclass(frozen=True)
class Block:
    """The matrix columns from `start` up to `stop`, which encode the feature `name`.

    A number has one, a category a 0/1 indicator for each level, and a vector one for each entry.
    Tags have an indicator each, a text has its components, and a cycle is a point on a circle.
    """

    name: str
    kind: FeatureKind
    start: int
    stop: int
    weight: float = 1.0


@dataclass(frozen=True)
class Coder(ABC):
    """The fields and the interface that all coders share."""

    column: str
    """The name of the top-level column."""
    _: KW_ONLY
    path: tuple[str, ...] = ()
    """The nested field names, if the column is a struct."""
    missing: tuple[str, ...] = ()
    """Additional markers and sentinels that denote a missing value."""
    weight: float = 1.0
    kind: ClassVar[FeatureKind]

    @property
    def name(self) -> str:
        """The column's name and `path`, joined with dots."""
        return ".".join((self.column, *self.path))

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """The name of each encoded column."""

    @property
    @abstractmethod
    def accepted_types(self) -> tuple[str, ...]:
        """What error messages say that the coder needs, then any other accepted content kinds."""

    def accepts_type(self, data_type: pa.DataType) -> bool:
        """Return whether a column of `data_type` can be encoded."""
        return get_content_kind(data_type) in (*self.accepted_types, "empty")

    @abstractmethod
    def encode_into(self, column: pa.Array, out: Floats) -> Bools | None:
        """Write the encoded `column` into `out`; return the mask of unseen levels, if any exist."""

    def encode_python_value(self, value: Any) -> Sequence[float] | None:
        """Return the encoded columns of a Python `value`, or None if it needs `encode_into`.

        This is for values that need no parsing, as each Arrow call has a high fixed cost.
        """
        return None

    def to_scalars(self, encoded: Floats) -> Floats | None:
        """Return one number for each row of this feature's columns; None if none describes it."""
        return encoded[:, 0] if self.kind == "number" else None


@stored("number_coder")
@dataclass(frozen=True)
class NumberCoder(Coder):
    """Numbers, dates as days since 1970, or durations as seconds; each may be stored as text."""

    dates: bool = False
    day_first: bool = False
    """True if a date such as 03/04/2024 starts with the day."""
    durations: bool = False
    """Also true for times of day, which are durations since midnight."""
    kind: ClassVar[FeatureKind] = "number"

    @property
    def names(self) -> list[str]:
        """The name of the one encoded column."""
        return [self.name]

    @property
    def accepted_types(self) -> tuple[str, ...]:
        if self.dates:
            return ("date", "text", "duration")  # a duration is read as days
        return ("duration", "text", "date", "number") if self.durations else ("number", "text")

    def encode_into(self, column: pa.Array, out: Floats) -> None:
        """Write the values into `out`, rows × 1, with NaN for missing and non-finite values."""
        out[:, 0] = self.read_values(column)
        replace_non_finite(out[:, 0])

    def encode_python_value(self, value: Any) -> Sequence[float] | None:
        if type(value) is str:
            if (value := self._parse_string(value)) is None:
                return None
        elif self.dates or not isinstance(value, float | int):
            return None
        number = float(value)
        is_missing = not math.isfinite(number) or (self.missing and number in self.sentinels)
        return (math.nan if is_missing else number,)

    def read_values(self, column: pa.Array) -> Floats:
        """Return the column as numbers, with NaN for missing values; raise on unparsable text."""
        content_kind = get_content_kind(column.type)
        if content_kind == "text":
            values = self._read_text(column)
        elif content_kind in ("date", "duration"):
            values = to_microseconds(to_decoded_array(column)) / (DAY if self.dates else SECOND)
        else:
            values = to_floats(to_decoded_array(column))
        return (
            np.where(match_sentinels(values, self.sentinels), np.nan, values)
            if self.missing
            else values
        )

    def format_value(self, value: float) -> str:
        """Format an encoded value as the `missing` setting accepts it."""
        if self.dates:
            timestamp = np.datetime64(round(value * DAY), "us")
            return str(np.datetime_as_string(timestamp, unit="auto"))
        return format_shortest_number(value)

    @cached_property
    def sentinels(self) -> Floats:
        """The entries of `missing` as encoded values."""
        if not (self.dates or self.durations):
            return parse_sentinels(self.missing)
        times = self._parse_text(build_text_array(self.missing)).values
        return times if self.dates else np.append(times, parse_sentinels(self.missing))

    def _parse_text(self, text: pa.Array) -> ParsedValues:
        """Parse `text` as dates, durations or numbers, according to the coder's flags."""
        if self.dates:
            return parse_dates(text, self.day_first)
        return parse_durations(text) if self.durations else parse_numbers(text)

    def _parse_string(self, text: str) -> float | None:
        """Return the value of a string that needs no trimming or truncation; else None."""
        number = None if self.dates else parse_plain_number(text)
        if number is not None or not (self.dates or self.durations):
            return number
        if not text.isascii() or text != text.strip() or len(text) > MAX_TEXT_LENGTH:
            return None
        values = compute_dates([text], self.day_first) if self.dates else compute_durations([text])
        return None if math.isnan(values[0]) else values[0]

    def _read_text(self, column: pa.Array) -> Floats:
        """Parse a text column; raise on an invalid cell, naming one not number-like if any."""
        cells, indices = factorise_column(column)
        text = nullify_missing_markers(cast_to_text(cells), self.missing)
        values, invalid = self._parse_text(text)
        if (invalid_rows := invalid[indices]).any():
            invalid_text = text.take(indices[invalid_rows])
            value = invalid_text[int(match_cells(invalid_text, NUMBER_LIKE).argmin())].as_py()
            expected = "dates" if self.dates else "durations" if self.durations else "numbers"
            raise build_invalid_value_error(self.name, expected, value)
        return values[indices]


@stored("category_coder", accepted_types="accepts", indicator_indices="slots", level_hashes="seen")
@dataclass(frozen=True)
class CategoryCoder(Coder):
    """An indicator for each common level, and one for all rare levels together."""

    levels: list[str]
    level_hashes: Hashes
    """Sorted hashes of all levels at the fit, so that a model holds no rare level's text."""
    indicator_indices: Ints
    """The index of the indicator for each of `level_hashes`."""
    kind: ClassVar[FeatureKind] = "category"
    accepted_types = ("category", "number", "text", "date", "duration")

    @classmethod
    def fit(cls, name: str, levels: "LevelCounts") -> Self:
        """Build a coder for the `MAX_LEVELS` most frequent common levels; the others are pooled."""
        hashes = hash_strings(levels.strings)
        ranked = np.lexsort((hashes, -levels.totals))[:MAX_LEVELS]
        common = ranked[levels.common[ranked]]
        common = common if len(common) else ranked
        indicators = np.full(len(hashes), len(common))
        indicators[common] = np.arange(len(common))
        names = levels.strings.take(common).to_pylist()
        if len(common) < len(hashes):
            names.append(RARE_LEVEL)
        order = hashes.argsort()
        return cls(name, names, hashes[order], indicators[order])

    @property
    def names(self) -> list[str]:
        """The name of each indicator column, as name=level."""
        return [f"{self.name}={level}" for level in self.levels]

    @property
    def common_levels(self) -> list[str]:
        """`levels` without the pooled one."""
        return self.levels[:-1] if self.levels[-1] == RARE_LEVEL else self.levels

    def to_scalars(self, encoded: Floats) -> Floats:
        """Return each row's index in `common_levels`; NaN for a missing or rare level."""
        indicators = encoded[:, : len(self.common_levels)] == 1
        return indicators.argmax(axis=1) + np.where(indicators.any(axis=1), 0, np.nan)

    def encode_into(self, column: pa.Array, out: Floats) -> Bools:
        """Write the indicators into `out`, rows × levels, and return the mask of unseen levels.

        Rows with a missing or unseen level get NaN.
        """
        cells, cell_indices = factorise_column(column)
        indicators, is_unseen = self._match_exact_levels(cells) or self._match_levels(cells)
        row_indicators = indicators.astype(np.int8)[cell_indices]
        for index in range(out.shape[1]):
            out[:, index] = row_indicators == index
        out[row_indicators < 0] = np.nan
        return is_unseen[cell_indices]

    def encode_python_value(self, value: Any) -> Sequence[float] | None:
        if (index := self._exact_indices.get(format_plain_level(value))) is None:
            return None
        indicators = [0.0] * len(self.levels)
        indicators[index] = 1.0
        return indicators

    @cached_property
    def _exact_indices(self) -> dict[str | None, int]:
        return index_exact_levels(self.common_levels, self.missing)

    def _match_exact_levels(self, cells: pa.Array) -> tuple[Ints, Bools] | None:
        """Return the result of `_match_levels` if all `cells` are common levels or null."""
        if len(cells) > len(self.levels) + 1 or not has_plain_levels(cells.type):
            return None
        indicators = [
            -1 if cell is None else self._exact_indices.get(format_plain_level(cell))
            for cell in cells.to_pylist()
        ]
        return None if None in indicators else (np.array(indicators), np.zeros(len(cells), bool))

    def _match_levels(self, cells: pa.Array) -> tuple[Ints, Bools]:
        """Return each cell's indicator index, or -1, and the mask of the unseen levels."""
        text, missing = format_levels(cells, self.missing)
        hashes = hash_strings(text)
        hash_indices = np.minimum(
            np.searchsorted(self.level_hashes, hashes), len(self.level_hashes) - 1
        )
        indicators = np.where(
            (self.level_hashes[hash_indices] == hashes) & ~missing,
            self.indicator_indices[hash_indices],
            -1,
        )
        if len(unmatched := np.flatnonzero((indicators < 0) & ~missing)):
            equivalent = pc.index_in(
                canonicalise_levels(text.take(unmatched)),
                canonicalise_levels(build_text_array(self.levels)),
            )
            indicators[unmatched] = equivalent.fill_null(-1).to_numpy()
        return indicators, (indicators < 0) & ~missing


@dataclass(frozen=True)
class LevelCounts:
    """The distinct strings of a sampled column and their total weights, without missing values."""

    strings: pa.Array
    totals: Floats
    common: Bools
    """True if the level is in more than one row, and in more than `RARE_SHARE` of them."""

    @classmethod
    def from_factorised(
        cls, cells: pa.Array, cell_indices: Ints, weights: Floats, missing: tuple[str, ...]
    ) -> Self:
        """Sum `weights` by level, given the result of `factorise_column`.

        `missing` lists additional missing-value markers.
        """
        text, is_missing = format_levels(cells, missing)
        encoded = text.dictionary_encode()  # trimming can make two cells one
        levels = encoded.indices.to_numpy()[cell_indices]
        totals = sum_by_group(levels, weights * ~is_missing[cell_indices], len(encoded.dictionary))
        is_common = mask_common_levels(levels, totals, weights, float(totals.sum()))
        return cls(encoded.dictionary.filter(totals > 0), totals[totals > 0], is_common[totals > 0])


def mask_common_levels(levels: Ints, totals: Floats, weights: Floats, total: float) -> Bools:
    """Return which levels are in several rows, and have over `RARE_SHARE` of the `total` weight.

    `levels` has an entry for each occurrence in a distinct row, and `weights` are all rows'.
    """
    is_repeated = np.bincount(levels, minlength=len(totals)) > 1
    max_row_weight = 1 if np.all(weights == np.rint(weights)) else MAX_RELATIVE_WEIGHT
    return (is_repeated | (totals > max_row_weight)) & (totals > RARE_SHARE * total)


@stored("vector_coder", accepted_types="accepts")
@dataclass(frozen=True)
class VectorCoder(Coder):
    """A vector's entries or, for a wide one, its leading components. It may be stored as text."""

    size: int
    components: Components | None = None
    """If None, a wide vector is reduced by a count sketch."""
    from_text: bool = False
    kind: ClassVar[FeatureKind] = "vector"
    accepted_types = ("vector", "text")

    @property
    def reduced(self) -> bool:
        """True if the encoded columns are linear combinations of the entries."""
        return self.components is not None or self.size > MAX_UNREDUCED_SIZE

    @property
    def names(self) -> list[str]:
        """The name of each encoded column: an entry, a component or a sketch column."""
        if self.components is not None:
            return [f"{self.name}[component {index}]" for index in range(self.components.width)]
        if self.reduced:
            return [f"{self.name}[sketch {index}]" for index in range(SKETCH_WIDTH)]
        return [f"{self.name}[{index}]" for index in range(self.size)]

    def encode_into(self, column: pa.Array, out: Floats) -> None:
        """Write the vectors, reduced if wide, into `out`; null and empty vectors give NaN."""
        block_cells = _REDUCED_BLOCK_ROWS * out.shape[1] if self.reduced else 16 * _CACHE_CELLS
        for rows in split_row_blocks(len(out), out.shape[1], block_cells):
            parsed = self.read_vectors(column[rows])
            if not self.reduced:
                self._write_dense(parsed, out[rows])
            elif self.components is None:
                write_count_sketch(parsed, self.size, out[rows])
            else:
                self.components.project_into(parsed, self.size, out[rows])
            out[rows][parsed.sizes <= 0] = np.nan

    def read_vectors(self, column: pa.Array) -> CsrVectors:
        """Return the vectors with NaN for sentinels; raise on invalid text or a wrong length."""
        column = to_decoded_array(column)
        if get_content_kind(column.type) == "text":
            column, invalid = parse_lists(column, self.missing)
            if invalid is not None:
                raise build_invalid_value_error(self.name, "vectors", invalid)
        parsed = to_csr_vectors(column)
        if len(wrong_sizes := parsed.sizes[(parsed.sizes > 0) & (parsed.sizes != self.size)]):
            raise InputError(
                f"Column {self.name!r} has a vector of {wrong_sizes[0]:,} values where "
                f"{self.size:,} are expected; give all its vectors one length."
            )
        if not self.missing:
            return parsed
        # Sparse vectors do not store zeros, so `_write_dense` applies a sentinel of 0.
        is_sentinel = match_sentinels(parsed.values, self.sentinels[self.sentinels != 0])
        return parsed._replace(values=np.where(is_sentinel, np.nan, parsed.values))

    def format_value(self, value: float) -> str:
        """Format an entry as the `missing` setting accepts it."""
        return format_shortest_number(value)

    @cached_property
    def sentinels(self) -> Floats:
        """The entries of `missing` that are numbers."""
        return parse_sentinels(self.missing)

    def _write_dense(self, parsed: CsrVectors, out: Floats) -> None:
        """Write the unreduced vectors into `out`, rows × `size`, with NaN for missing entries."""
        if (matrix := parsed.get_dense_matrix()) is None:
            out[:] = 0
            out[parsed.compute_entry_coordinates()] = parsed.values
        else:
            for rows in split_row_blocks(len(out), out.shape[1], _CACHE_CELLS):
                out[rows] = matrix[rows]
        if self.missing and 0 in self.sentinels:
            out[out == 0] = np.nan
        replace_non_finite(out)


def format_shortest_number(value: float) -> str:
    """Return the shortest string form of `value`, also if it was stored as a 32-bit float."""
    value = float(value)
    is_float32 = not value.is_integer() and float(np.float32(value)) == value
    float32_text = str(np.float32(value))
    return (
        float32_text
        if is_float32 and len(float32_text) + 4 < len(repr(value))
        else repr(value).removesuffix(".0")
    )


def build_invalid_value_error(name: str, expected: str, value: str) -> InputError:
    """Build the error for a `value` in column `name` that is not of the `expected` kind."""
    return InputError(
        f"Column {name!r} holds {expected} but also {value[:60]!r}; if it marks a missing value, "
        f"pass --missing {value[:60]!r}, else correct such values or name the column in "
        "--categorical."
    )


def format_levels(cells: pa.Array, missing: tuple[str, ...]) -> tuple[pa.Array, Bools]:
    """Return the cells as text, and the mask of those that denote a missing value."""
    text = nullify_missing_markers(cast_to_text(cells), missing).fill_null("")
    return text, match_cells(text, MISSING) & ~match_cells(text, _ORDINARY_LEVELS)


def has_plain_levels(data_type: pa.DataType) -> bool:
    """Return whether `format_plain_level` agrees with `format_levels` on cells of `data_type`."""
    return data_type in (pa.string(), pa.large_string(), pa.int64(), pa.int32(), pa.bool_())


def format_plain_level(value: Any) -> str | None:
    """Return a string, boolean or small integer as a level's text; None for any other `value`."""
    if type(value) is str:
        return value
    return str(value).lower() if isinstance(value, int) and abs(value) < 2**63 else None


def index_exact_levels(levels: Sequence[str], missing: tuple[str, ...]) -> dict[str | None, int]:
    """Map the `levels` that `format_levels` would leave as they are to their indices.

    It omits a level in case of doubt, such as whether it is one of the `missing` markers.
    """
    markers, sentinels = {marker.strip().casefold() for marker in missing}, parse_sentinels(missing)

    def is_unchanged(level: str) -> bool:
        is_marker = re.fullmatch(MISSING, level) and not re.fullmatch(_ORDINARY_LEVELS, level)
        if is_marker or level != level.strip() or len(level) > MAX_TEXT_LENGTH:
            return False
        return level.casefold() not in markers and parse_plain_number(level) not in sentinels

    return {level: levels.index(level) for level in levels if is_unchanged(level)}


def canonicalise_levels(text: pa.Array) -> pa.Array:
    """Return a form of each level that is independent of its type: True, 1.0 and 1 become 1."""
    for pattern, replacement in ((TRUE, "1"), (FALSE, "0"), (r"(.*\d)\.0+", r"\1")):
        text = pc.replace_substring_regex(text, anchor_pattern(pattern), replacement)
    return text
