"""The shortcuts for plain Python values agree with the coders' parsing of Arrow columns."""

from datetime import datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ensemble_lib.preprocessing.features.coders import CategoryCoder, NumberCoder
from ensemble_lib.preprocessing.features.encoding import Encoder
from ensemble_lib.preprocessing.features.number_parsing import build_text_array
from ensemble_lib.preprocessing.features.ordinals import OrdinalCoder
from ensemble_lib.preprocessing.features.time_of_day import TimeOfDayCoder
from ensemble_lib.preprocessing.sampling.hashing import hash_strings

ZONES = st.none() | st.integers(-720, 840).map(lambda n: timezone(timedelta(minutes=n)))
TIMESTAMPS = st.datetimes(datetime(1900, 1, 1), datetime(2199, 12, 31), timezones=ZONES)
DATE_LAYOUTS = ["%F", "%Y-%m", "%d/%m/%Y %I:%M %p", "%a, %d %b %Y %T%z", "%B %d, %Y"]
LEVELS = ["a", "None", "n/a", "true", "7", "-1", "Skip"]


def assert_encodes_as_a_column(coder, values):
    encoder = Encoder([coder])

    expected = encoder.encode(pa.record_batch({"x": values}))
    actual = encoder.encode_records([{"x": value} for value in values])
    np.testing.assert_array_equal(actual.values, expected.values)
    np.testing.assert_array_equal(actual.unseen, expected.unseen)


@given(
    st.lists(st.floats() | st.just(-999.9), min_size=1),
    st.lists(st.integers(-(2**62), 2**62), min_size=1),
)
def test_numbers_and_their_text(floats, integers):
    coder = NumberCoder("x", missing=("-999.9", "0"))
    for values in (floats, integers, list(map(repr, floats + integers))):
        assert_encodes_as_a_column(coder, values)


@given(st.lists(TIMESTAMPS, min_size=1, max_size=3))
def test_dates(timestamps):
    coder = NumberCoder("x", dates=True, day_first=True, missing=("1900-01-01",))
    texts = [value.isoformat() for value in timestamps]
    texts += [value.strftime(layout) for value in timestamps for layout in DATE_LAYOUTS]
    assert None not in map(coder.encode_python_value, texts)
    assert_encodes_as_a_column(coder, texts)


@pytest.mark.parametrize("coder", [NumberCoder("x", durations=True), TimeOfDayCoder("x")])
def test_durations(coder):
    texts = ["1:30", "12:05 AM", "-100:00:01,5", "-2 days +01:30:00", "PT1.5H", "-P2DT3S", "P1D"]
    assert None not in map(coder.encode_python_value, texts)
    assert_encodes_as_a_column(coder, [*texts, " 1:30", "n/a"])
    assert_encodes_as_a_column(coder, [90, -0.5])


@pytest.mark.parametrize("missing", [(), ("skip", "-1.0")])
@pytest.mark.parametrize("values", [[*LEVELS, " a", "b", "7.0"], [7, -1, 1, 8], [True, False]])
def test_levels(values, missing):
    """Each column has an unseen level, so it takes no shortcut itself."""
    hashes = hash_strings(build_text_array(LEVELS))
    category = CategoryCoder("x", LEVELS, np.sort(hashes), hashes.argsort(), missing=missing)
    for coder in (category, OrdinalCoder.from_order("x", LEVELS, missing)):
        assert coder.encode_python_value("a") is not None
        assert_encodes_as_a_column(coder, values)
