"""Reading a text file's keys as text where parsing would merge them, such as 1.1 and 1.10."""

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from itertools import islice

import pyarrow as pa

from ensemble_lib.commands.groups.group_settings import MAX_GROUPS
from ensemble_lib.commands.job import Job
from ensemble_lib.commands.reserved_columns import is_same_column
from ensemble_lib.engines.rows import Batches
from ensemble_lib.io.reading.source import Source

MAX_EXACT_INTEGER = 2**53


def read_keyed_input(
    job: Job, keys: Sequence[str], text_columns: tuple[str, ...], decimal_mark: str | None
) -> Source:
    """As `Job.read_input`. Each key that is parsed as floats takes a pass to test its texts."""
    source = job.read_input(text_columns, decimal_mark)
    parsed = [
        column.name
        for column in source.rows.schema
        if pa.types.is_floating(column.type) and any(is_same_column(column.name, n) for n in keys)
    ]
    if not (parsed and "categorical" in source.metadata):  # only a text format has that entry
        return source
    text_source = job.read_input((*text_columns, *parsed), decimal_mark)
    lossy = [
        name
        for name in parsed
        if _is_parsing_lossy(text_source.rows.summarise([name], _collect_texts, _merge_texts))
    ]
    if lossy == parsed:
        return text_source
    return job.read_input((*text_columns, *lossy), decimal_mark) if lossy else source


def _collect_texts(batches: Batches) -> set[str]:
    parts = (set(map(str, batch[0].drop_null().unique().to_pylist())) for batch in batches)
    return reduce(_merge_texts, parts)


def _merge_texts(left: set[str], right: set[str]) -> set[str]:
    """Return the union, truncated where there are too many groups in any case."""
    return set(islice(left | right, 2 * MAX_GROUPS))


def _is_parsing_lossy(texts: set[str] | None) -> bool:
    """Return whether two `texts` are the same float, or one is too large for a float to hold."""
    values = []
    for text in texts or ():
        with suppress(ValueError):  # a marker of a missing value
            values.append(float(text.replace(",", ".")))
    return len(set(values)) < len(values) or any(abs(v) >= MAX_EXACT_INTEGER for v in values)
