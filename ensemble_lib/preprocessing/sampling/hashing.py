"""A 64-bit hash of each row's values, the same on every runner and machine."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.arrow_values import (
    CsrVectors,
    factorise_column,
    get_content_kind,
    has_fields,
    is_repetitive,
    is_text_list,
    replace_non_finite,
    to_csr_vectors,
    to_decoded_array,
    to_floats,
    to_microseconds,
)
from ensemble_lib.core.numerics.distances import split_row_blocks

Hashes = NDArray[np.uint64]

_CACHE_CELLS = 1 << 15
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_BYTE_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


def hash_rows(batch: pa.RecordBatch, seed: int) -> Hashes:
    """Return a 64-bit hash for each row, of its values as doubles and their positions.

    Types and names do not matter: 1 is 1.0, -0 is 0, null is NaN or infinity, and a vector or
    struct hashes like its entries in separate columns. Zeros contribute nothing, so the cost is
    linear in the stored entries.
    """
    total = np.zeros(batch.num_rows, np.uint64)
    # The position of the next value: one for all rows, until vectors differ in width.
    position = np.zeros(1, np.int64)
    for column in flatten_structs(batch.columns):
        content_kind = get_content_kind(column.type)
        if content_kind == "vector":
            position = position + _add_vector_terms(
                total, to_csr_vectors(to_decoded_array(column)), position
            )
            continue
        keys = _compute_position_keys(position)
        if content_kind in ("number", "empty"):
            _add_number_terms(total, to_floats(to_decoded_array(column)), keys)
        elif content_kind in ("date", "duration"):
            _add_number_terms(total, to_microseconds(to_decoded_array(column)), keys)
        elif is_text_list(column.type):
            total += _compute_terms(_hash_text_lists(column), keys)
        else:
            total += _compute_terms(_hash_cells(column), keys)
        position = position + 1
    total += mix_bits(np.array([(seed + 1) * _GOLDEN_RATIO % 2**64], np.uint64))
    return mix_bits(total)


def hash_keys(column: pa.Array) -> Hashes:
    """Return a 64-bit hash of each number or string that is not null, NaN or empty.

    Unlike `hash_rows`, it distinguishes integers above 2**53.
    """
    column = column.drop_null()
    if pa.types.is_integer(column.type):
        bits = column.to_numpy().astype(np.uint64)
    elif pa.types.is_floating(column.type):
        values = to_floats(column)
        bits = _to_canonical_bits(values[np.isfinite(values)])
    else:
        text = column.cast(pa.large_string())
        return _hash_cells(text)[pc.binary_length(text).to_numpy() > 0]
    bits += np.uint64(_GOLDEN_RATIO)
    return mix_bits(bits)


def flatten_structs(columns: Iterable[pa.Array]) -> Iterator[pa.Array]:
    """Yield the columns, replacing each struct by those of its fields that can be features."""
    for column in columns:
        if has_fields(column.type):
            yield from (
                one
                for one in flatten_structs(column.flatten())
                if get_content_kind(one.type) != "other" or is_text_list(one.type)
            )
        else:
            yield column


def _hash_cells(column: pa.Array) -> Hashes:
    """Hash each cell as a string; in a repetitive column, each distinct value only once."""
    if is_repetitive(column) or not len(column):
        cells, indices = factorise_column(column)
        return hash_strings(cells.cast(pa.large_string()))[indices]
    text = column.cast(pa.large_string())
    return np.concatenate(
        [hash_strings(text[rows]) for rows in split_row_blocks(len(text), 4, _CACHE_CELLS)]
    )


def _hash_text_lists(column: pa.Array) -> Hashes:
    """Hash each list of strings, regardless of their order; null differs from the empty list."""
    lengths = pc.list_value_length(column).fill_null(-1).to_numpy().astype(np.int64)
    offsets = np.append(0, np.cumsum(lengths.clip(0)))
    return _sum_segments(_hash_cells(column.flatten()), offsets) + lengths.view(np.uint64)


def hash_strings(text: pa.Array) -> Hashes:
    """Return a 64-bit hash for each cell of a large_string column, read in 8-byte words."""
    if not len(text):
        return np.empty(0, np.uint64)
    text = text.fill_null("\0")
    _, offsets, data = text.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)
    padded = memoryview(data or b"")[bounds[0] : bounds[-1]].tobytes() + bytes(8)
    lengths = np.diff(bounds)
    if (lengths == lengths[0]).all():
        sums = _sum_fixed_width_words(padded, len(text), int(lengths[0]))
    else:
        sums = _sum_words(padded, bounds[:-1] - bounds[0], lengths)
    return mix_bits(sums + lengths.view(np.uint64) + np.uint64(_GOLDEN_RATIO))


def _sum_words(padded: bytes, starts: Ints, lengths: Ints) -> Hashes:
    """Return the sum of each string's `_mix_words`; `padded` has 8 bytes after the last one."""
    word_at = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
    word_counts = (lengths + 7) >> 3
    word_offsets = np.append(0, np.cumsum(word_counts))
    word_indices = np.arange(word_offsets[-1])
    first_words = np.repeat(word_offsets[:-1], word_counts)
    byte_offsets = 8 * (word_indices - first_words)
    words = word_at[np.repeat(starts, word_counts) + byte_offsets]
    remaining_bytes = np.repeat(lengths, word_counts) - byte_offsets
    return _sum_segments(_mix_words(words, byte_offsets, remaining_bytes), word_offsets)


def _sum_fixed_width_words(padded: bytes, count: int, length: int) -> Hashes:
    """Return `_sum_words` of `count` strings of one `length`, such as ids, without indexing."""
    byte_offsets = np.arange(0, length, 8)[:, None]
    words: Hashes = np.ndarray((len(byte_offsets), count), "<u8", padded, strides=(8, length))
    mixed = _mix_words(words.copy(), byte_offsets, length - byte_offsets)
    return np.asarray(mixed.sum(axis=0), np.uint64)


def _mix_words(words: Hashes, byte_offsets: Ints, remaining_bytes: Ints) -> Hashes:
    """Hash `words` in place with their offsets, ignoring the bytes beyond each string's end."""
    words &= _BYTE_MASKS[np.minimum(remaining_bytes, 8)]
    words += byte_offsets.view(np.uint64) * np.uint64(_GOLDEN_RATIO)
    return mix_bits(words)


def mix_bits(bits: Hashes) -> Hashes:
    """Apply SplitMix64's finaliser in place: each input bit affects every output bit."""
    bits ^= bits >> 30
    bits *= 0xBF58476D1CE4E5B9
    bits ^= bits >> 27
    bits *= 0x94D049BB133111EB
    bits ^= bits >> 31
    return bits


def _compute_position_keys(positions: Ints) -> Hashes:
    """Return an odd pseudo-random multiplier for each position in a row."""
    return mix_bits((positions + 1).astype(np.uint64) * np.uint64(_GOLDEN_RATIO)) | np.uint64(1)


def _to_canonical_bits(values: Floats) -> Hashes:
    """Return the bit patterns of the values as doubles, with one form for 0 and for missing."""
    with np.errstate(invalid="ignore"):
        doubles = np.add(values, 0.0, dtype=np.float64)  # -0 + 0 is 0
    replace_non_finite(doubles)
    return doubles.view(np.uint64)


def _compute_terms(bits: Hashes, keys: Hashes) -> Hashes:
    """Turn `bits` in place into summands of a row's hash: bijective per key, and 0 for 0."""
    bits ^= bits >> 32
    bits *= keys
    bits ^= bits >> 29
    return bits


def _sum_segments(terms: Hashes, offsets: Ints) -> Hashes:
    """Sum `terms` between consecutive `offsets`, modulo 2**64."""
    running = np.zeros(len(terms) + 1, np.uint64)
    np.cumsum(terms, out=running[1:])
    return np.diff(running[offsets])


def _add_number_terms(total: Hashes, values: Floats, keys: Hashes) -> None:
    """Add the terms of one numeric column to `total`, in cache-sized blocks."""
    for rows in split_row_blocks(len(total), 1, 4 * _CACHE_CELLS):
        total[rows] += _compute_terms(
            _to_canonical_bits(values[rows]), keys if len(keys) == 1 else keys[rows]
        )


def _add_vector_terms(total: Hashes, column: CsrVectors, position: Ints) -> Ints:
    """Add the vectors' terms to `total`; return their widths. A null is one missing value."""
    matrix = column.get_dense_matrix()
    if matrix is not None and len(position) == 1:
        keys = _compute_position_keys(position + np.arange(matrix.shape[1]))
        for block in split_row_blocks(len(matrix), len(keys), _CACHE_CELLS):
            total[block] += np.einsum(
                "ij->i", _compute_terms(_to_canonical_bits(matrix[block]), keys)
            )
        return column.sizes[:1]
    rows, indices = column.compute_entry_coordinates()
    keys = _compute_position_keys(np.broadcast_to(position, len(total))[rows] + indices)
    total += _sum_segments(_compute_terms(_to_canonical_bits(column.values), keys), column.offsets)
    _add_number_terms(
        total, np.where(column.sizes < 0, np.nan, 0), _compute_position_keys(position)
    )
    return np.abs(column.sizes)
