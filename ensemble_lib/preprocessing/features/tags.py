"""Tags: cells that hold several values, as a list or as delimited text."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.arrays import Bools, Floats, Ints, sum_by_group
from ensemble_lib.core.arrow_values import (
    MAX_DOCUMENT_LENGTH,
    factorise_column,
    is_list_type,
    to_decoded_array,
    truncate_text,
)
from ensemble_lib.core.serialization import stored
from ensemble_lib.preprocessing.features.coders import (
    Coder,
    FeatureKind,
    format_levels,
    mask_common_levels,
)
from ensemble_lib.preprocessing.features.contacts import match_contacts
from ensemble_lib.preprocessing.features.number_parsing import build_text_array

MAX_TAGS = 256
DELIMITERS = ",;|"
ENCLOSING_CHARACTERS = "[]{}\"' \t"
"""Trimmed from each delimited tag, as a CSV file holds a list as ["a", "b"]."""


class TagEntries(NamedTuple):
    """Each occurrence of a tag in a column."""

    rows: Ints
    tags: pa.Array
    is_missing: Bools
    """By row. An empty list is not missing: it has no tags."""


def split_tags(column: pa.Array, missing: tuple[str, ...]) -> TagEntries:
    """Return the trimmed tags of lists or of delimited cells, without missing-value markers."""
    column = to_decoded_array(column)
    if is_list_type(column.type):
        lists, is_missing = column, column.is_null().to_numpy(zero_copy_only=False)
        items = to_decoded_array(lists.flatten())
    else:
        is_missing = format_levels(column, missing)[1]
        text = truncate_text(column.cast(pa.large_string()), MAX_DOCUMENT_LENGTH)
        for delimiter in DELIMITERS[1:]:
            text = pc.replace_substring(text, delimiter, DELIMITERS[0])
        lists = pc.split_pattern(pc.if_else(is_missing, None, text), DELIMITERS[0])
        items = pc.utf8_trim(lists.flatten(), ENCLOSING_CHARACTERS)
    rows = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())
    distinct, indices = factorise_column(items)
    tags, is_marker = format_levels(distinct, missing)
    is_tag = ~is_marker[indices]
    return TagEntries(
        rows[is_tag], pa.DictionaryArray.from_arrays(indices[is_tag], tags), is_missing
    )


@stored("tag_coder")
@dataclass(frozen=True)
class TagCoder(Coder):
    """A 0/1 indicator for each common tag. Tags match in any letter case; others are ignored."""

    levels: list[str]
    """The tags, by falling frequency."""
    kind: ClassVar[FeatureKind] = "tags"
    accepted_types = ("list of tags", "text", "number")

    @classmethod
    def fit(cls, name: str, entries: TagEntries, weights: Floats, allows_contacts: bool) -> Self:
        """Keep up to `MAX_TAGS` tags that are in several rows, and in over `RARE_SHARE` of them.

        Each is named by its commonest spelling.
        """
        spellings, indices = entries.tags.dictionary, entries.tags.indices.to_numpy()
        keys, key_indices = factorise_column(pc.utf8_lower(spellings))
        pairs = np.unique(entries.rows * len(keys) + key_indices[indices])
        totals = sum_by_group(pairs % len(keys), weights[pairs // len(keys)], len(keys))
        total = float(weights[~entries.is_missing].sum())
        is_common = mask_common_levels(pairs % len(keys), totals, weights, total)
        is_kept = is_common[key_indices] & (allows_contacts | ~match_contacts(spellings))
        counts = sum_by_group(indices, weights[entries.rows], len(spellings))
        candidates = pa.table(
            {
                "total": -totals[key_indices],
                "key": keys.take(key_indices),
                "count": -counts,
                "spelling": spellings,
            }
        ).filter(is_kept)
        ranked = candidates.sort_by([(key, "ascending") for key in candidates.column_names])
        firsts = pc.index_in(ranked["key"].unique()[:MAX_TAGS], ranked["key"].combine_chunks())
        return cls(name, ranked["spelling"].take(firsts).to_pylist())

    @property
    def names(self) -> list[str]:
        return [f"{self.name}={tag}" for tag in self.levels]

    def accepts_type(self, data_type: pa.DataType) -> bool:
        return super().accepts_type(data_type.value_type if is_list_type(data_type) else data_type)

    def encode_into(self, column: pa.Array, out: Floats) -> None:
        """Write the indicators into `out`, rows × tags, with NaN in the rows that are missing."""
        entries = split_tags(column, self.missing)
        tag_indices = self.match_tags(entries)
        out[:] = 0
        out[entries.rows[tag_indices >= 0], tag_indices[tag_indices >= 0]] = 1
        out[entries.is_missing] = np.nan

    def match_tags(self, entries: TagEntries) -> Ints:
        """Return each entry's index in `levels`, or -1."""
        keys = pc.utf8_lower(build_text_array(self.levels))
        found = pc.index_in(pc.utf8_lower(entries.tags.dictionary), keys).fill_null(-1)
        return found.take(entries.tags.indices).to_numpy()
