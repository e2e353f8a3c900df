"""Conditions on one tag of a column of lists or of delimited text."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.arrays import Bools
from ensemble_lib.core.arrow_values import get_content_kind, is_list_type, to_decoded_array
from ensemble_lib.preprocessing.features.tags import DELIMITERS, TagCoder, split_tags
from ensemble_lib.reporting.explanation.bins import BinnedColumn
from ensemble_lib.reporting.explanation.sql_literals import add_null_test, format_literal

MAX_MISMATCH_SHARE = 0.01
"""Of a tag's rows: the cells on which a LIKE pattern may differ from the model."""
MAX_TESTED_ROWS = 5_000


@dataclass(frozen=True)
class TagSql:
    """Formats conditions on one tag."""

    column: BinnedColumn
    expression: str
    has_tag: str
    lacks_tag: str

    def format_condition(self, allowed: Bools) -> str:
        """Return the predicate that selects the `allowed` bins; the last is for missing values."""
        bins = allowed[: self.column.n_bins]
        test = None if bins.all() or not bins.any() else self.lacks_tag if bins[0] else self.has_tag
        return add_null_test(self.expression, test, allowed[-1])


def build_tag_sql(column: BinnedColumn, expression: str, stored: pa.Array) -> TagSql | None:
    """Return a formatter for the tag of `column`; None if no portable SQL finds it in `stored`."""
    coder, stored = column.coder, to_decoded_array(stored[:MAX_TESTED_ROWS])
    assert isinstance(coder, TagCoder)
    tag = coder.levels[column.entry]
    if is_list_type(stored.type):
        is_text = get_content_kind(stored.type.value_type) == "text"
        literals = map(format_literal, _list_spellings(stored, tag)) if is_text else [tag]
        # The position of an absent element is 0 in Spark, and null in the other dialects.
        position = " + ".join(
            f"COALESCE(array_position({expression}, {literal}), 0)" for literal in literals
        )
        lacks_tag = f"({position} = 0 AND {expression} IS NOT NULL)"
        return TagSql(column, expression, f"{position} > 0", lacks_tag)
    if get_content_kind(stored.type) != "text" or "\\" in tag:  # only some dialects escape with it
        return None
    entries = split_tags(stored, coder.missing)
    has_tag = np.isin(
        np.arange(len(stored)), entries.rows[coder.match_tags(entries) == column.entry]
    )
    for sql, text, pattern in _list_searches(expression, stored.cast(pa.string()), tag):
        matches = pc.match_like(text, pattern).fill_null(False).to_numpy(zero_copy_only=False)
        if (matches != has_tag).sum() <= MAX_MISMATCH_SHARE * has_tag.sum():
            literal = format_literal(pattern)
            return TagSql(column, expression, f"{sql} LIKE {literal}", f"{sql} NOT LIKE {literal}")
    return None


def _list_spellings(lists: pa.Array, tag: str) -> list[str]:
    """List `tag`, and the items of `lists` that differ from it only in case and padding."""
    items = to_decoded_array(lists.flatten()).cast(pa.string()).unique()
    keys = pc.utf8_lower(pc.utf8_trim_whitespace(items))
    return sorted({tag, *items.filter(pc.equal(keys, pc.utf8_lower(tag))).to_pylist()})


def _list_searches(expression: str, text: pa.Array, tag: str) -> list[tuple[str, pa.Array, str]]:
    """List SQL expressions, their values and a LIKE pattern for `tag`, the simplest first.

    The last finds "rock" but not "hard rock".
    """
    lowercase_sql, lowercase = f"lower({expression})", pc.utf8_lower(text)
    sql, normalised = lowercase_sql, lowercase
    for old, new in [(" ", ""), *((delimiter, ",") for delimiter in DELIMITERS[1:])]:
        if pc.any(pc.match_substring(normalised, old)).as_py():
            sql = f"replace({sql}, '{old}', '{new}')"
            normalised = pc.replace_substring(normalised, old, new)
    enclosed = pc.binary_join_element_wise("", normalised, "", ",")
    return [
        (expression, text, f"%{tag}%"),
        (expression, text, f"%'{tag}'%"),
        (expression, text, f'%"{tag}"%'),
        (lowercase_sql, lowercase, f"%{tag.lower()}%"),
        (f"(',' || {sql} || ',')", enclosed, f"%,{tag.lower().replace(' ', '')},%"),
    ]
