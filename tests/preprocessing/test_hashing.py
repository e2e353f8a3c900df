import itertools

import numpy as np
import pyarrow as pa
import pytest
from forms import FORMS, VECTOR, build_vector_struct

from ensemble_lib.preprocessing.sampling.hashing import hash_rows, hash_strings

MATRIX = np.random.default_rng(0).integers(-2, 3, (40, 5)).astype(float)


def hash_columns(*columns, seed=0):
    return hash_rows(pa.record_batch({str(i): c for i, c in enumerate(columns)}), seed).tolist()


@pytest.mark.parametrize("form", FORMS)
def test_only_the_values_matter(form):
    batch = FORMS[form](MATRIX)
    assert hash_columns(*batch.columns, MATRIX[:, 0]) == hash_columns(*MATRIX.T, MATRIX[:, 0])
    assert hash_columns(*batch.slice(7, 9).columns) == hash_columns(*MATRIX[7:16].T)


def test_signed_zeros_hash_equally_and_so_do_missing_values():
    actual = hash_columns([0.0, -0.0, None, np.nan, -np.nan, np.inf, -np.inf])
    assert actual[0] == actual[1] != actual[2]
    assert len(set(actual[2:])) == 1
    assert hash_columns([True, False, None]) == hash_columns([1, 0, None])


def test_a_row_hash_is_independent_of_its_batch():
    rows = [
        build_vector_struct(np.array([0, 2.0]), True),
        None,
        build_vector_struct(np.array([1, 0, 3.0]), False),
        None,
    ]
    batch = pa.record_batch(
        {"v": pa.array(rows, VECTOR), "t": ["", None, "é" * 9, "b"], "a": [[1], [], None, [2, 3]]}
    )
    assert hash_columns(*batch.columns) == [
        hash_columns(*batch.slice(i, 1).columns)[0] for i in range(4)
    ]


def test_texts_differ_by_any_byte():
    texts = [None, "", "a", "a\0", "12345678abcdefgh", "abcdefgh12345678", "12345678abcdefgi"]
    assert len(set(hash_columns(texts))) == len(texts)


def test_grid_rows_get_distinct_hashes_with_uniform_bits():
    grid = np.array(list(itertools.product([-2, -1, 0, 1, 2, 4], repeat=6)), float)
    actual = np.array(hash_columns(*grid.T), np.uint64)
    assert len(np.unique(actual)) == len(grid)
    for bits in (actual, actual ^ np.array(hash_columns(*grid.T, seed=1), np.uint64)):
        assert np.unpackbits(bits.view(np.uint8)).reshape(-1, 64).mean(axis=0) == pytest.approx(
            0.5, abs=0.01
        )


@pytest.mark.parametrize("length", [0, 1, 8, 13, 36])
def test_a_strings_hash_does_not_depend_on_the_lengths_of_its_batch(length):
    strings = [(word * 36)[:length] for word in ("abc", "xy")]
    alone = hash_strings(pa.array(strings, pa.large_string()))
    mixed = hash_strings(pa.array([*strings, "x" * 50], pa.large_string()))
    assert alone.tolist() == mixed[:2].tolist()
