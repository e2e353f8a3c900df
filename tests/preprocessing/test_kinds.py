"""Categories, booleans, times, vectors in text and struct fields, in their input formats."""

import datetime as dt
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from encoders import encode_columns, fit_column_encoder, fit_predict_clusters
from fit_helpers import fit_table, make_blob_points
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.serialization import serialize_value
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.tables import MemoryTable
from ensemble_lib.io.model_files import deserialize_feature_model, serialize_model
from ensemble_lib.preprocessing.features.encoder_fitting import fit_encoder
from ensemble_lib.preprocessing.features.number_parsing import build_text_array, cast_to_text
from ensemble_lib.preprocessing.features.time_of_day import decode_hours
from ensemble_lib.preprocessing.features.time_parsing import parse_dates
from ensemble_lib.preprocessing.sampling.hashing import hash_rows
from ensemble_lib.preprocessing.sampling.sample import draw_sample

RNG = np.random.default_rng(0)
POINTS, TRUTH = make_blob_points(90, spread=0.3)
X = RNG.normal(size=90)


@pytest.mark.parametrize(
    "levels",
    [
        ["yes", "no"],
        ["None", "Mild", "Severe"],
        ["0", "1", "2", "3+"],
        ["01", "02", "03"],
        ["Neither agree nor disagree", "I do not agree at all"],
        ["(0, 10]", "(10, 20]"],
        ["(1)", "(2)"],
        ["18-24", "25-34", "65+"],
        [f"state {n}" for n in range(20)],
    ],
    ids=lambda levels: levels[-1],
)
def test_text_with_few_levels_is_a_category(levels):
    coder = fit_column_encoder({"x": X, "t": np.resize(levels, 90)}).encoder.coders[1]
    assert sorted(coder.levels) == sorted(levels)


def test_a_table_of_text_alone_is_clustered():
    truth = np.arange(300) % 3
    answers = np.where(RNG.random((6, 300)) < 0.9, truth, RNG.integers(3, size=(6, 300)))
    rows = {f"q{j}": np.array(list("abc"))[item] for j, item in enumerate(answers)}
    actual = fit_predict_clusters(rows | {"name": [f"n{i}" for i in range(300)]}, k=3)
    assert adjusted_rand_score(truth, actual) > 0.95


FLAGS = [[True, False], [1, 0], [1.0, 0.0], ["true", "false"], ["True", "FALSE"], ["1", "0.0"]]


@pytest.mark.parametrize("categorical", [[], ["f"]])
@pytest.mark.parametrize("at_fit", FLAGS, ids=str)
def test_a_boolean_matches_in_every_representation(at_fit, categorical):
    encoder = fit_column_encoder({"f": at_fit * 9}, categorical=categorical).encoder
    expected = encoder.encode(pa.table({"f": at_fit})).values
    assert not np.array_equal(*expected)
    for flags in FLAGS:
        values, unseen = encoder.encode(pa.table({"f": flags}))
        assert values.tolist() == expected.tolist() and not unseen.any()


DURATIONS = [dt.timedelta(seconds=90), dt.timedelta(days=1, hours=2)]


@pytest.mark.parametrize(
    "durations",
    [
        *(pa.array(DURATIONS, pa.duration(unit)) for unit in ("s", "us", "ns")),
        ["0 days 00:01:30", "1 days 02:00:00"],
        ["0:01:30", "1 day, 2:00:00"],
        ["00:01:30", "26:00:00"],
        ["PT1M30S", "P1DT2H"],
    ],
)
def test_a_duration_is_encoded_as_seconds(durations):
    assert encode_columns({"x": [0.5, 2], "wait": durations})[:, 1].tolist() == [90, 93_600]


def test_a_time_of_day_is_used_when_named():
    for times in ([dt.time(1, 30), dt.time(13)], ["01:30", "13:00"], ["1:30 AM", "1:00 PM"]):
        assert decode_hours(encode_columns({"t": times}, features=["t"])).tolist() == [1.5, 13]


TIMESTAMPS = [dt.datetime(2024, 2, 29, 13, 5), dt.datetime(1999, 12, 1, 0, 30), None]


@pytest.mark.parametrize(
    "time_format",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y/%m/%d %H:%M",
        "%d.%m.%Y %H:%M",
        "%d/%m/%y %H:%M",
        "%m/%d/%Y %I:%M:%S %p",
        "%b %d, %Y %H:%M",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%d-%B-%Y %H:%M:%S +00:00",
    ],
)
def test_a_timestamp_in_text_equals_the_typed_timestamp(time_format):
    text, typed = (
        {"t": [item and item.strftime(time_format) for item in TIMESTAMPS]},
        {"t": TIMESTAMPS},
    )
    fit, expected = fit_column_encoder(text, features=["t"]), encode_columns(typed, features=["t"])
    for form in (text, typed):
        np.testing.assert_array_equal(fit.encoder.encode(pa.table(form)).values, expected)
    assert not fit.warnings


@given(st.datetimes(dt.datetime(1, 1, 2), dt.datetime(9999, 12, 30)), st.integers(-720, 840))
def test_any_timestamp_in_any_zone_is_parsed(timestamp, minutes):
    timestamp = timestamp.replace(tzinfo=dt.timezone(dt.timedelta(minutes=minutes)))
    days = parse_dates(build_text_array([timestamp.isoformat()]), day_first=False).values[0]
    assert days * 86_400 == pytest.approx(timestamp.timestamp(), abs=1e-3, rel=0)


def test_ambiguous_dates_warn_and_invalid_dates_are_rejected():
    assert (
        "month first"
        in fit_column_encoder({"t": ["01/02/2024", "03/04/2024"]}, features=["t"]).warnings[0]
    )
    with pytest.raises(InputError, match="'t' holds dates but also '2023-02-29'"):
        fit_column_encoder({"t": ["2023-02-28", "2023-02-29"]}, features=["t"])


@pytest.mark.parametrize(
    "cell", ["[0.5, -2.0]", "[ 5.e-01\n -2. ]", "(0.5,-2)", "{.5,-2}", " [+0.5, -2,] "]
)
def test_a_vector_in_text_is_a_vector(cell):
    values = encode_columns({"v": [cell, "[1, null]", None, "NA", "[]", "[3, 4]"]})
    np.testing.assert_array_equal(values, [[0.5, -2], [1, np.nan], *[[np.nan] * 2] * 3, [3, 4]])


def test_a_long_vector_in_text_is_sampled_whole_and_bounds_the_sample():
    matrix = np.repeat(POINTS, 200, axis=1) + RNG.normal(0, 0.1, (90, 400))
    text = pa.table({"v": [str(row) for row in matrix.tolist()]})
    assert (
        fit_predict_clusters(text, k=3).tolist()
        == fit_predict_clusters({"v": matrix.tolist()}, k=3).tolist()
    )
    many = pa.table({"v": [f"[{i}{', 0.123456789' * 4_000}]" for i in range(1_200)]})
    assert len(draw_sample(MemoryTable(many), ["v"], 5_000, 0, min_rows=10).rows) < 1_100
    with pytest.raises(InputError, match="holds vectors but also 'none yet'"):
        encode_columns({"v": ["[1, 2]"] * 9 + ["none yet"]})


def test_fields_of_a_struct_can_be_named():
    homes = [{"town": "a", "tags": ["x"], "geo": {"lat": y, "lon": x}} for x, y in POINTS]
    rows = pa.table({"n": X, "home": [*homes[:-1], None]})
    assert "as in home.geo.lat" in fit_column_encoder(rows).left_out["home"]
    fit = fit_table(rows, columns={"features": ["HOME.geo.lat", "home.geo.lon"]}, k=3)
    assert fit.record["features"]["used"] == ["home.geo.lat", "home.geo.lon"]
    assert fit.record["features"]["left_out"] == {"n": "not named"}
    model = deserialize_feature_model(serialize_model(fit.model), "here")
    assert model.encoder.columns == model.encoder.resolve_columns(rows.schema) == ["home"]
    *actual, last = model.assign(rows.to_batches()[0])["cluster"].to_pylist()
    assert adjusted_rand_score(TRUTH[:-1], actual) == 1 and last is None
    with pytest.raises(InputError, match="'home' has no field 'geo'"):
        model.encoder.resolve_columns(pa.schema([("home", pa.struct([("town", pa.string())]))]))
    with pytest.raises(InputError, match="did you mean 'home.geo.lat'"):
        fit_column_encoder(rows, features=["home.geo.lta"])


def test_the_types_of_either_engine_give_the_same_hashes_and_model():
    words, codes = np.array(["a", "b" * 300, " c"])[TRUTH], (10**12 + RNG.integers(0, 3, 90))
    ticks = RNG.integers(1.6e15, 1.7e15, 90)
    spark = {
        "t": pa.array(words),
        "u": pa.array(words[::-1]),
        "w": pa.array(np.roll(words, 1)),
        "at": pa.array(ticks, pa.timestamp("us", "UTC")),
        "wait": pa.array(ticks % 999 * 10**6, pa.duration("us")),
        "n": pa.array(TRUTH + 200, pa.int16()),
        "code": pa.array([Decimal(int(code)) for code in codes], pa.decimal128(20, 0)),
    }
    local = {
        "t": spark["t"].dictionary_encode(),
        "u": spark["u"].cast(pa.large_string()),
        "w": spark["w"].cast(pa.string_view()),
        "at": pa.array(ticks * 1000 + 7, pa.timestamp("ns")),
        "wait": pa.array(ticks % 999, pa.duration("s")),
        "n": spark["n"].cast(pa.uint8()),
        "code": pa.array(codes, pa.uint64()),
    }
    assert np.array_equal(*(hash_rows(pa.record_batch(item), 0) for item in (spark, local)))
    columns, arrays = {"features": list(spark), "categorical": ["code"]}, [{}, {}]
    models = [fit_table(pa.table(item), columns=columns, k=3).model for item in (spark, local)]
    assert serialize_value(models[0], arrays[0]) == serialize_value(models[1], arrays[1])
    np.testing.assert_equal(*arrays)


def test_importing_the_features_loads_neither_sklearn_nor_pandas():
    code = (
        "import sys, ensemble_lib.preprocessing.features.preparation;"
        "sys.exit(bool({'sklearn', 'pandas'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_many_levels_shorten_the_sample_but_keep_its_heavy_rows():
    levels = np.array([f"l{n}" for n in range(50)])
    rows = pa.table({f"c{j}": levels[RNG.integers(50, size=6_000)] for j in range(30)})
    weights = np.r_[500, np.ones(5_999)]
    actual = fit_encoder(rows, weights, ColumnSettings(), rows.schema)
    # Ten rows stay for each of the 500 clusters that an open k allows.
    assert actual.values.shape == (5_000, 1_500) and actual.weights.max() == 500
    assert actual.weights.sum() == pytest.approx(weights.sum(), rel=0.05)


def test_categories_ignore_nanoseconds():
    assert cast_to_text(pa.array([-1, 2_001], pa.duration("ns"))).to_pylist() == ["-1", "2"]
    assert (
        cast_to_text(pa.array([-1], pa.timestamp("ns")))[0].as_py() == "1969-12-31 23:59:59.999999"
    )
    assert cast_to_text(pa.array([1_001], pa.time64("ns")))[0].as_py() == "00:00:00.000001"


def test_a_row_number_is_suspected_under_integer_row_weights():
    rows = pa.table({"respondent": np.arange(1, 301), "x": np.random.default_rng(0).random(300)})
    fitted = fit_encoder(rows, np.full(300, 900.0), ColumnSettings(), rows.schema)
    assert fitted.suspected_kinds == {"respondent": "a counter or id"}
