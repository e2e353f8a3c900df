"""Inference of a column's type, and of its suitability as a feature, from its sampled values."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.arrays import Bools, Floats, Ints
from ensemble_lib.core.arrow_values import (
    factorise_column,
    get_content_kind,
    is_text_list,
    to_csr_vectors,
    to_decoded_array,
)
from ensemble_lib.core.errors import InsufficientDataError
from ensemble_lib.preprocessing.features.candidate_columns import TEXT, ColumnSelection
from ensemble_lib.preprocessing.features.coders import (
    MAX_LEVELS,
    MAX_SCALE_STEPS,
    CategoryCoder,
    Coder,
    LevelCounts,
    NumberCoder,
    VectorCoder,
)
from ensemble_lib.preprocessing.features.contacts import match_contacts
from ensemble_lib.preprocessing.features.identifiers import (
    COUNTER,
    ID,
    TIME,
    detect_non_feature_column,
    is_id_or_address_name,
)
from ensemble_lib.preprocessing.features.number_parsing import (
    FALSE,
    INFINITE,
    MISSING,
    NUMBER,
    NUMBER_LIKE,
    PADDED,
    TRUE,
    build_text_array,
    cast_to_text,
    match_cells,
    nullify_missing_markers,
)
from ensemble_lib.preprocessing.features.ordinals import OrdinalCoder
from ensemble_lib.preprocessing.features.tags import TagCoder, split_tags
from ensemble_lib.preprocessing.features.text_tokens import UNSPACED_CHARACTER
from ensemble_lib.preprocessing.features.texts import TextCoder
from ensemble_lib.preprocessing.features.time_of_day import TimeOfDayCoder
from ensemble_lib.preprocessing.features.time_parsing import (
    CLOCK,
    DATE,
    DURATION,
    infer_day_first,
    parse_durations,
)
from ensemble_lib.preprocessing.features.vector_parsing import match_lists, parse_lists

_MIN_MATCH_SHARE = 0.8
"""The share of a column's rows that must match a type for the column to have it."""
_MAX_NON_NUMERIC_VALUES = 3
_PHRASE = r"(?s:\S+(?:\s+\S+){3,})"
_MAX_RARE_PHRASE_SHARE = 0.05
_MIN_TEXT_WORDS = 3
_NOON = 12 * 3600
_DATE_LIKE = r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4})(?:[T ].*)?"


class InferredType(NamedTuple):
    coder: Coder | None
    """None if the column has no values, or must not be used."""
    exclusion_reason: str | None = None
    """Why the column is not a feature unless the user names it."""
    suspected_kind: str | None = None
    """The suspected kind, such as "an id", of a column that is used nevertheless."""
    warning: str | None = None
    """Describes an assumption made in parsing; it is shown if the column is used."""


_EMPTY = InferredType(None, "empty")
_RARE_TAGS = "lists of rare values"


@dataclass(frozen=True)
class SampledColumn:
    """A column or field in the sample's distinct rows."""

    name: str
    cells: pa.Array
    weights: Floats
    missing: tuple[str, ...]
    named: bool
    """True if the settings select it as a feature or a category."""
    allows_contacts: bool
    """True if the user named it, so that e-mail addresses and telephone numbers may be levels."""

    @cached_property
    def factorised(self) -> tuple[pa.Array, Ints]:
        """The distinct cells followed by a null, and each row's index into them."""
        return factorise_column(self.cells)

    @cached_property
    def levels(self) -> LevelCounts:
        """The distinct non-missing strings and their total weights."""
        return LevelCounts.from_factorised(*self.factorised, self.weights, self.missing)


def infer_column_type(
    column: SampledColumn, selection: ColumnSelection, text_model: str
) -> InferredType:
    """Infer the coder of `column`, unless `selection` declares it, and any reason to exclude it.

    The coder refers to the column by its `name`; a wide vector's coder has no components yet.
    """
    column = replace(column, cells=to_decoded_array(column.cells))
    content_kind = get_content_kind(column.cells.type)
    if column.cells.null_count == len(column.cells):
        return _EMPTY
    role = selection.roles.get(column.name)
    if role == "tags" or is_text_list(column.cells.type):
        return _infer_tags(column)
    if content_kind == "text" and not column.allows_contacts and _has_mostly_contacts(column):
        return InferredType(None, ID)
    if role == "text":
        return _infer_free_text(column, text_model)
    levels = selection.orders.get(column.name, [])
    if levels and (column.allows_contacts or not match_contacts(build_text_array(levels)).any()):
        return _infer_ordinal(column, levels)
    if role == "categorical" or column.name in selection.typed_categories:
        return _infer_category(column)._replace(exclusion_reason=None)
    if content_kind == "vector":
        return _infer_vector(column, column.cells)
    if content_kind == "text":
        inferred = _infer_text_type(column)
        is_free_text = column.named and inferred.exclusion_reason == TEXT and _has_phrases(column)
        return _infer_free_text(column, text_model) if is_free_text else inferred
    if pa.types.is_time(column.cells.type):
        return _infer_time_of_day(column)
    dates, durations = content_kind == "date", content_kind == "duration"
    return _infer_number(column, NumberCoder(column.name, dates, durations=durations))


def _has_mostly_contacts(column: SampledColumn) -> bool:
    """Return whether most rows or most levels are e-mail addresses or telephone numbers."""
    levels = column.levels
    is_contact = match_contacts(levels.strings)
    # Levels count too, as one placeholder such as "guest" may fill most rows.
    has_most_levels = 2 * is_contact.sum() > len(is_contact)
    has_most_rows = 2 * levels.totals[is_contact].sum() > levels.totals.sum()
    return bool(has_most_levels or has_most_rows)


def _infer_ordinal(column: SampledColumn, levels: list[str]) -> InferredType:
    """Return a coder of the declared `levels`, except the missing-value markers among them."""
    is_kept = nullify_missing_markers(build_text_array(levels), column.missing).is_valid()
    levels = list(compress(levels, is_kept.to_pylist()))
    coder = OrdinalCoder.from_order(column.name, levels, column.missing)
    cells = column.factorised[0]
    coder.require_known_levels(cells)
    used_indices = set(coder.match_levels(cells)[0].tolist()) - {-1}
    if not used_indices:
        return _EMPTY
    return InferredType(coder, "constant" if len(used_indices) == 1 else None)


def _infer_tags(column: SampledColumn) -> InferredType:
    """Fit a tag coder; exclude the column if most of its tagged rows have only rare tags."""
    entries = split_tags(column.cells, column.missing)
    if not len(entries.rows):
        return _EMPTY
    coder = TagCoder.fit(column.name, entries, column.weights, column.allows_contacts)
    if not coder.levels:
        if column.allows_contacts:
            raise InsufficientDataError(
                f"No tag of column {column.name!r} is common enough to be a feature; check that "
                "commas, semicolons or bars separate its tags, or leave it out."
            )
        return InferredType(None, _RARE_TAGS)
    covered, tagged = (
        column.weights[np.unique(rows)].sum()
        for rows in (entries.rows[coder.match_tags(entries) >= 0], entries.rows)
    )
    reason = None if 2 * covered >= tagged else _RARE_TAGS
    return InferredType(replace(coder, missing=column.missing), reason)


def _has_phrases(column: SampledColumn) -> bool:
    """Return whether the rows average `_MIN_TEXT_WORDS` words; names and codes have fewer."""
    word_breaks = pc.count_substring_regex(column.levels.strings, rf"\s+|{UNSPACED_CHARACTER}{{2}}")
    mean_breaks = np.average(word_breaks.to_numpy(), weights=column.levels.totals)
    return bool(1 + mean_breaks >= _MIN_TEXT_WORDS)


def _infer_free_text(column: SampledColumn, text_model: str) -> InferredType:
    """Fit a text coder, unless the column has only missing values."""
    if not len(column.levels.totals):
        return _EMPTY
    return InferredType(TextCoder.fit(column.name, column.cells, text_model, column.missing))


def _infer_text_type(column: SampledColumn) -> InferredType:
    """Infer whether a text column holds vectors, dates, durations, numbers or levels."""
    named = column.named
    cells, indices = column.factorised
    text = nullify_missing_markers(cast_to_text(cells), column.missing)
    counts = np.bincount(indices, minlength=len(cells))
    present = ~match_cells(text, f"{MISSING}|{INFINITE}") & (counts > 0)
    if not present.any():
        return _infer_category(column)
    cells, text, counts = cells.filter(present), text.filter(present), counts[present]

    def compute_share(mask: Bools) -> float:
        """Return the share of the non-missing rows whose distinct cell is in `mask`."""
        return float(counts @ mask / counts.sum())

    if compute_share(match_lists(cells)) >= _MIN_MATCH_SHARE:
        return _infer_vector(column, parse_lists(column.cells, column.missing)[0])
    if compute_share(match_cells(text, f"{DATE}|{_DATE_LIKE}")) >= _MIN_MATCH_SHARE:
        return (
            _infer_date(column, text)
            if named
            else InferredType(NumberCoder(column.name, True), TIME)
        )
    if compute_share(match_cells(text, DURATION)) >= _MIN_MATCH_SHARE:
        return _infer_duration(column, text)
    numeric = match_cells(text, f"{NUMBER_LIKE}|{TRUE}|{FALSE}")
    numeric_share = compute_share(numeric)
    few_words = numeric_share > 0.5 and np.count_nonzero(~numeric) <= _MAX_NON_NUMERIC_VALUES
    if numeric_share < _MIN_MATCH_SHARE and not few_words:
        return _infer_category(column)
    if match_cells(text, PADDED).any() and match_cells(text.filter(numeric), r"\d+").all():
        return _infer_category(column, "codes with leading zeros", digits=True)
    if compute_share(match_cells(text, r"\+?\d{16,}")) >= _MIN_MATCH_SHARE:
        return _infer_category(column, COUNTER, digits=True)
    if not match_cells(text, f"{NUMBER}|{TRUE}|{FALSE}").all():
        result = _infer_category(column, digits=True)
        if result.exclusion_reason == ID and not named:
            return result
        if not result.exclusion_reason and np.count_nonzero(numeric) <= MAX_SCALE_STEPS:
            return result._replace(
                warning=f"Column {column.name!r} holds a few numbers and other text, so it is read "
                "as categories; if the text marks a missing value, pass it in --missing."
            )
    return _infer_number(column, NumberCoder(column.name))


def _infer_duration(column: SampledColumn, text: pa.Array) -> InferredType:
    """Infer durations, or times of day if all are clock times and the latest is 12:00 to 24:00.

    Unless the user named the column, times of day are excluded, and a cell that cannot be parsed
    makes the column a category.
    """
    coder, seconds = NumberCoder(column.name, durations=True), parse_durations(text).values
    is_clock_time = match_cells(text, CLOCK) | np.isnan(seconds)
    if is_clock_time.all() and _NOON <= np.nanmax(seconds) <= 2 * _NOON:
        return _infer_time_of_day(column) if column.named else InferredType(coder, TIME)
    if not column.named and np.isnan(seconds).any():
        return _infer_category(column)
    return _infer_number(column, coder)


def _infer_time_of_day(column: SampledColumn) -> InferredType:
    """Return a cyclic coder, unless the column has no values."""
    coder = TimeOfDayCoder(column.name, missing=column.missing)
    inferred = _infer_number(column, coder.seconds_coder)
    return inferred._replace(coder=inferred.coder and coder)


def _infer_date(column: SampledColumn, text: pa.Array) -> InferredType:
    """Infer a date coder, with a warning if the order of day and month is ambiguous."""
    day_first, certain = infer_day_first(text)
    result = _infer_number(column, NumberCoder(column.name, True, day_first))
    if certain:
        return result
    return result._replace(
        warning=f"The dates of column {column.name!r} are read with the month first, though the "
        "day may be; write them as 2024-12-31 to be sure."
    )


def _infer_category(
    column: SampledColumn, reason: str = TEXT, digits: bool = False
) -> InferredType:
    """Fit a category coder, with the exclusion `reason` unless a few levels cover most rows.

    `digits` is true for number-like text, which is an id if the column's name suggests one.
    """
    levels = column.levels
    if not len(levels.totals):
        return _EMPTY
    if not column.allows_contacts:
        # Contacts are pooled with the rare levels, which are stored only as hashes.
        levels = replace(levels, common=levels.common & ~match_contacts(levels.strings))
    coder = replace(CategoryCoder.fit(column.name, levels), missing=column.missing)
    if digits and is_id_or_address_name(column.name):
        return InferredType(coder, ID)
    if len(levels.totals) == 1:
        return InferredType(coder, "constant" if levels.common[0] else reason)
    common, total = np.sort(levels.totals[levels.common])[-MAX_LEVELS:], levels.totals.sum()
    # Duplicate rows also repeat an identifier, but it then has a level for each distinct row.
    few_levels = 2 * len(common) <= len(column.weights) or len(common) ** 2 <= total
    # Free text repeats stock phrases too, but unlike a form's answers it also has rare ones.
    phrases = match_cells(levels.strings, _PHRASE)
    is_free_text = levels.totals[phrases & ~levels.common].sum() > _MAX_RARE_PHRASE_SHARE * total
    covered = common.sum() >= _MIN_MATCH_SHARE * total
    return InferredType(coder, None if few_levels and covered and not is_free_text else reason)


def _infer_vector(column: SampledColumn, lists: pa.Array) -> InferredType:
    """Infer a vector coder for the most frequent length; exclude the column if lengths vary."""
    sizes, counts = np.unique(to_csr_vectors(lists).sizes, return_counts=True)
    if sizes[-1] <= 0:
        return _EMPTY
    size = int(sizes[np.argmax(counts * (sizes > 0))])
    coder = VectorCoder(
        column.name,
        size,
        from_text=get_content_kind(column.cells.type) == "text",
        missing=column.missing,
    )
    return InferredType(coder, "lists of varying length" if (sizes > 0).sum() > 1 else None)


def _infer_number(column: SampledColumn, coder: NumberCoder) -> InferredType:
    """Return `coder` with any evidence that the column is constant, an id, a code or a date."""
    coder = replace(coder, missing=column.missing)
    values = coder.read_values(column.cells)
    present = np.isfinite(values)
    if not present.any():
        return _EMPTY
    values = values[present].astype(np.float64)
    if values.min() == values.max():
        return InferredType(coder, "constant")
    if coder.dates or coder.durations or pa.types.is_boolean(column.cells.type):
        return InferredType(coder)
    n_rows, total = float(column.weights[present].sum()), float(column.weights.sum())
    match = detect_non_feature_column(column.name, values, max(len(values), n_rows), n_rows / total)
    if match is None:
        return InferredType(coder)
    return (
        InferredType(coder, match.kind)
        if match.certain
        else InferredType(coder, suspected_kind=match.kind)
    )
