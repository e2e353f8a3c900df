"""Which columns are features, and what numbers they become."""

import datetime
import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from encoders import encode_columns, fit_column_encoder
from forms import FORMS, PACKED

from ensemble_lib.core.arrow_values import truncate_text
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.serialization import deserialize_value, serialize_value
from ensemble_lib.core.settings.column_settings import MAX_COLUMNS
from ensemble_lib.preprocessing.features.candidate_columns import find_columns

N = 200
RNG = np.random.default_rng(0)
X = RNG.normal(size=N)


@pytest.mark.parametrize("form", FORMS)
def test_every_type_is_encoded_as_the_same_float64_matrix(form):
    matrix = np.random.default_rng(1).integers(-2, 3, (30, 4)).astype(float)
    np.testing.assert_array_equal(encode_columns(FORMS[form](matrix)), matrix)


def test_decimals_booleans_and_numbers_in_text():
    values = encode_columns(
        {"d": [Decimal("0.07"), Decimal("1.15")], "b": [True, False], "t": [" 2", ".5"]}
    )
    assert values.tolist() == [[0.07, 1, 2], [1.15, 0, 0.5]]


def test_missing_and_infinite_values_become_nan():
    values = encode_columns(
        {
            "x": [1, 2, None, np.nan, np.inf, -np.inf],
            "t": ["1", "2", "NA", "?", "", None],
            "v": [[1], [2], None, [None], [np.inf], []],
        }
    )
    np.testing.assert_array_equal(values.T, [[1, 2, *[np.nan] * 4]] * 3)


DAYS = [datetime.date(2024, 1, 1) + datetime.timedelta(i) for i in range(N)]
LEFT_OUT = {
    "n": (RNG.permutation(N) + 1000, "counter"),
    "n as float": (np.arange(N, dtype=float), "counter"),
    "tens": (10 * np.arange(N), "counter"),
    "by partition": (np.arange(N) % 50 + (np.arange(N) // 50 << 33), "counter"),
    "digest": (RNG.integers(-(2**62), 2**62, N), "counter"),
    "Sample Number": (np.arange(N) % 70 + 1, "counter"),
    "storeId": (RNG.integers(0, 9, N), "an id"),
    "ref": ([f"{i:03}" for i in RNG.integers(0, 200, N)], "leading zeros"),
    "day": (DAYS, "date"),
    "written day": ([day.strftime("%d.%m.%Y") for day in DAYS], "date"),
    "created_at": (RNG.integers(1_600_000_000, 1_700_000_000, N), "date"),
    "date_joined": (RNG.integers(44_000, 46_000, N), "date"),
    "note": ([f"call back in {i} days" for i in range(N)], "text"),
    "one": ([1.0, None] * (N // 2), "constant"),
    "nothing": (pa.nulls(N, pa.float64()), "empty"),
    "marks": (["NA"] * N, "empty"),
    "basket": ([[1] * (1 + i % 3) for i in range(N)], "varying length"),
    "address": ([{"town": "a"}] * N, "neither"),
    "order": (RNG.integers(45_000, 45_700, N), "date"),
    "visit_day": (RNG.integers(38_000, 45_000, N), "date"),
    "OrderDate": (RNG.uniform(44_000, 45_000, N), "date"),
    "seen": ([int(day.strftime("%Y%m%d")) for day in DAYS], "date"),
    "named month": ([day.strftime("%d %b %Y") for day in DAYS], "date"),
    "clock": ([f"{8 + i % 12}:{i % 60:02}" for i in range(N)], "time"),
    "town": (RNG.choice([11, 13, 23, 29, 35, 41], N) * 10**5 + RNG.integers(5, 55_000, N), "code"),
    "county": (RNG.choice([1, 4, 6, 12, 36, 48], N) * 1000 + RNG.integers(1, 200, N), "code"),
    "cod_area": (RNG.choice(RNG.integers(10**6, 10**7, 30), N), "code"),
    "account_number": (RNG.integers(10**7, 10**8, N), "code"),
    "home_phone": (RNG.integers(2 * 10**9, 9 * 10**9, N), "an id"),
    "mobile phone": ([f"555-{n}" for n in RNG.integers(1000, 9999, N)], "text"),
    "zip": (RNG.choice([10001, 94110, 60614], N), "an id"),
    "postcode": (RNG.choice(["01067", "80331", "20095"], N), "an id"),
    "user_id": (np.where(X > 1, np.nan, RNG.integers(0, 50, N)), "an id"),
    "email": ([f"u{i}@example.org" for i in range(N)], "an id"),
    "sku": ([f"P-{i // 2}" for i in range(N)], "text"),
    "remark": (["all is in order"] * 180 + [f"call back in {i} days" for i in range(20)], "text"),
    "country": (["PE"] * N, "constant"),
    "Cluster": (RNG.integers(0, 3, N), "result"),
    "input_belief": (RNG.random(N), "result"),
}


@pytest.mark.parametrize("name", LEFT_OUT)
def test_a_non_feature_column_is_left_out_with_its_reason(name):
    values, reason = LEFT_OUT[name]
    fit = fit_column_encoder({"x": X, name: values})
    assert fit.encoder.columns == ["x"]
    assert reason in fit.left_out[name]


@pytest.mark.parametrize("name", ["n", "storeId", "day", "note", "one", "Cluster"])
def test_a_named_column_is_used(name):
    columns = {"x": X, name: LEFT_OUT[name][0]}
    encoder = fit_column_encoder(columns, features=["x", name], text_model="tfidf").encoder
    assert encoder.columns == ["x", name]
    assert np.isfinite(encode_columns(columns, features=[name], text_model="tfidf")[0]).all()


MEASUREMENTS = {
    "salary": RNG.choice(np.arange(20_000, 90_000), N, replace=False),
    "grams": RNG.choice(np.arange(3_000, 4_000), N, replace=False),
    "two groups": np.r_[100:200, 500:600],
    "bytes": np.sort(RNG.integers(0, 2**40, N)),
    "paid": RNG.integers(0, 9, N),
    "humid": RNG.random(N),
    "number of rooms": RNG.integers(1, 9, N),
    "price index": RNG.random(N),
    "uv_index": RNG.integers(0, 12, N),
    "minutes_on_phone": RNG.integers(0, 5_000, N),
    "phone": RNG.integers(0, 2, N),
    "has_id": RNG.integers(0, 2, N),
    "pipe_id": RNG.uniform(1, 5, N),
    "price_index": RNG.choice(np.arange(90, 900), N, replace=False),
    "index": RNG.lognormal(7, 1, N).astype(int),
    "registered_voters": RNG.integers(8_000, 50_000, N),
    "jobs_created": RNG.integers(0, 50_000, N),
    "members joined": RNG.integers(8_000, 50_000, N),
    "bytes_per_day": RNG.integers(7 * 10**8, 2 * 10**9, N),
    "days_since_update": RNG.integers(8_000, 20_000, N),
    "reynolds_number": RNG.lognormal(9, 1, N).astype(int),
    "response_time": RNG.normal(41_000, 2_000, N).round(),
    "monthly_phone": RNG.integers(1_000, 5_000, N),
    "lines_of_code": RNG.integers(1_000, 9_999, N),
    "place": np.r_[RNG.permutation(40) + 1, [np.nan] * (N - 40)],
    "house": (RNG.choice([1.2, 2, 3.4, 5, 5.6, 7], N) * 1e6 + RNG.normal(0, 4e4, N)).round(),
    "asking": RNG.integers(100, 999, N) * 10_000,
    "wait_time": RNG.integers(0, 10**6, N),
}


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_a_measurement_is_not_detected_as_an_id(name):
    assert fit_column_encoder({"x": X, name: MEASUREMENTS[name]}).left_out == {}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("rank", RNG.permutation(N) + 1),
        ("salary", RNG.integers(42_000, 47_000, N)),
        ("q", RNG.normal(44_000, 700, N).round()),
        ("_c0", RNG.lognormal(14, 1, N).round()),
    ],
)
def test_an_ambiguous_column_is_used_with_a_warning(name, values):
    fit = fit_column_encoder({"x": X, name: values})
    assert fit.encoder.columns == ["x", name]
    assert [f"{name!r} is a feature but may be" in warning for warning in fit.warnings] == [True]
    assert not fit_column_encoder({"x": X, name: values}, features=[name]).warnings


@pytest.mark.parametrize("values", [np.arange(18, 70), np.arange(101), np.arange(0, 500, 5)])
def test_repeated_values_are_not_detected_as_a_counter(values):
    fit = fit_column_encoder({"id": values, "v": values}, weight=20)
    assert (fit.encoder.columns, fit.warnings) == (["v"], [])


@pytest.mark.parametrize("seed", range(10))
def test_integer_measurements_of_any_distribution_and_scale_are_kept(seed):
    rng = np.random.default_rng(seed)
    for _ in range(30):
        n, scale = rng.choice([30, 300, 3_000]), 10 ** rng.uniform(1, 8)
        centres = rng.uniform(1, 9, rng.integers(2, 9))
        shapes = [
            rng.lognormal(0, rng.uniform(0.1, 2), n),
            rng.normal(5, rng.uniform(0.2, 2), n),
            rng.exponential(1, n),
            rng.choice(centres, n) + rng.normal(0, rng.uniform(0.01, 0.3), n),
        ]
        columns = {f"m{j}": np.rint(scale * shape) for j, shape in enumerate(shapes)}
        assert fit_column_encoder(columns).left_out == {}


def test_a_counter_is_found_in_a_sample_of_a_huge_table():
    rng, size = np.random.default_rng(2), 20_000
    columns = {
        "n": rng.choice(10**8, size, replace=False),
        "cents": rng.permutation(np.unique(rng.lognormal(16, 1, 2 * size).astype(int)))[:size],
    }
    assert list(fit_column_encoder(columns, weight=10**8 / size).left_out) == ["n"]


@pytest.mark.parametrize("value", ["approx. 3", "3,25"])
def test_an_invalid_number_is_an_error_that_names_column_and_value(value):
    columns = {"x": X, "size": [value, *map(str, X[1:])]}
    with pytest.raises(InputError, match=f"'size' holds numbers but also '{value}'"):
        fit_column_encoder(columns)
    assert fit_column_encoder(columns, exclude=["size"]).left_out == {"size": "excluded"}
    with pytest.raises(InputError, match=value):
        fit_column_encoder({"size": X}).encoder.encode(pa.table(columns))


def test_categories_pool_rare_levels_and_report_unseen_ones():
    colours = pa.array(["red"] * 120 + ["blue"] * 77 + ["teal", "mauve", "NA"]).dictionary_encode()
    encoder = fit_column_encoder({"colour": colours}, features=["colour"]).encoder
    assert encoder.names == ["colour=red", "colour=blue", "colour=(rare)"]
    arrays = {}
    saved = json.dumps(serialize_value(encoder, arrays))
    assert "mauve" not in saved
    new = pa.table({"colour": ["blue", "mauve", "green", None, "?"]})
    values, unseen = deserialize_value(json.loads(saved), arrays).encode(new)
    np.testing.assert_array_equal(values, [[0, 1, 0], [0, 0, 1], *[[np.nan] * 3] * 3])
    assert unseen.tolist() == [False, False, True, False, False]


def test_a_long_level_is_matched_by_its_prefix():
    levels = pa.array(["a" * 999, "b" * 999] * 2)
    encoder = fit_column_encoder({"t": truncate_text(levels)}, features=["t"]).encoder
    assert not encoder.encode(pa.table({"t": levels})).unseen.any()


def test_number_codes_are_categories_whatever_their_type():
    encoder = fit_column_encoder({"x": X, "shop": [7, 30] * (N // 2)}, categorical=["SHOP"]).encoder
    assert [block.kind for block in encoder.blocks] == ["number", "category"]
    for shops in ([7], [7.0], ["7"], [Decimal("7.00")]):
        values = encoder.encode(pa.table({"x": [0], "shop": shops})).values
        assert values[0, encoder.names.index("shop=7")] == 1


def test_names_match_in_any_case_and_may_hold_commas():
    known = ["a.b", "Größe", "`q`", "mass, kg", "x", "X"]
    assert find_columns(["A.B", "größe", "`Q`", "mass", " kg", "X"], known) == [*known[:4], "X"]


@pytest.mark.parametrize(
    ("columns", "settings", "cause"),
    [
        ({"height": X}, {"features": ["hieght"]}, "did you mean 'height'"),
        ({"height": X}, {"exclude": ["hieght"]}, "did you mean 'height'"),
        ({"x": X}, {"features": ["x"], "exclude": ["x"]}, "both"),
        ({"id": [1, 2], "t": ["a", "b"]}, {}, "No column is usable.*'id': an id; 't': text"),
        ({"v": [[1], [1, 2], [2, 1]]}, {"features": ["v"]}, "1 values where 2 are expected"),
        ({"s": [{"a": 1}]}, {"features": ["s"]}, "cannot be a feature"),
        ({f"x{i}": [1] for i in range(MAX_COLUMNS + 1)}, {}, "the limit is 5,000"),
    ],
)
def test_invalid_columns_and_settings_are_rejected(columns, settings, cause):
    with pytest.raises(InputError, match=cause):
        encode_columns(columns, **settings)


def test_new_rows_are_matched_by_name_and_checked():
    encoder = fit_column_encoder({"x": [1.5, 2], "v": [[1, 2], [3, 4]]}).encoder
    new = pa.table({"V": [[5, 6]], "other": ["a"], "X": [7]})
    assert encoder.resolve_columns(new.schema) == ["X", "V"]
    assert encoder.encode(new).values.tolist() == [[7, 5, 6]]
    for columns, cause in [
        ({"x": [1]}, "no column 'v'"),
        ({"x": [1], "v": [1]}, "needs a vector"),
        ({"x": [1], "v": [[1, 2, 3]]}, "3 values where 2"),
    ]:
        with pytest.raises(InputError, match=cause):
            encoder.encode(pa.table(columns))


def test_a_wide_vector_is_encoded_equally_in_every_form_and_keeps_distances():
    rng = np.random.default_rng(3)
    matrix = rng.integers(1, 5, (12, 3000)) * (rng.random((12, 3000)) < 0.02) * 1.0
    first, *others = (encode_columns(form(matrix)) for form in PACKED.values())
    assert first.shape[1] < 500 and all(np.array_equal(first, other) for other in others)
    before, after = (np.linalg.norm(m[1:] - m[0], axis=1) for m in (matrix, first))
    np.testing.assert_allclose(after, before, rtol=0.15)
