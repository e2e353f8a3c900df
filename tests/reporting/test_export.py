"""The exported SQL gives the clusters of `predict`."""

import json
import sys
import warnings
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import sqlglot
from fit_helpers import build_table, fit_table, make_blob_points
from local_runs import QUICK_RECIPE
from postgres_server import create_database
from sql_engines import TABLE, run_on_duckdb, run_on_postgres, run_on_spark
from sqlglot import exp

import ensemble_lib as el
from ensemble_lib.cli.main import main
from ensemble_lib.core.errors import GateError, InputError
from ensemble_lib.model.assignment.centroid_assigner import CentroidAssigner
from ensemble_lib.preprocessing.features.coders import CategoryCoder, NumberCoder, VectorCoder
from ensemble_lib.preprocessing.features.encoding import Encoder
from ensemble_lib.preprocessing.features.ordinals import OrdinalCoder
from ensemble_lib.preprocessing.features.tags import TagCoder
from ensemble_lib.preprocessing.features.time_of_day import TimeOfDayCoder
from ensemble_lib.preprocessing.sampling.hashing import hash_strings
from ensemble_lib.reporting.export.builder import SqlBuilder
from ensemble_lib.reporting.export.dialects import DIALECTS
from ensemble_lib.reporting.export.encoder_sql import ColumnMetadata, encode_row
from ensemble_lib.reporting.export.model_export import export_model
from ensemble_lib.reporting.export.query import assign_row, format_query, parse_table_name

ODD_NAME = 'it\'s "a" `b` \\ -- /* c */ ;'
RARE_PLANS = ["trial", "staff", "new 0"]
ODD_LEVELS = ["o'clock", 'say "hi"', "back\\", "-- x /* y", "${a}", "a\nb", "%_", "É", "é", "None"]


@pytest.fixture(scope="module")
def postgres_cursor():
    with create_database() as (_, cursor):
        yield cursor


@pytest.fixture
def run_query(request, engine):
    """A function that runs a query on a table, in the dialect that parametrises `engine`."""
    if engine == "postgres":
        return partial(run_on_postgres, request.getfixturevalue("postgres_cursor"))
    if engine == "spark":
        return partial(run_on_spark, request.getfixturevalue("spark"))
    return run_on_duckdb


def build_category_coder(name, common, rare=(), **options):
    hashes = hash_strings(pa.array([*common, *rare], pa.large_string()))
    order = hashes.argsort()
    levels = [*common, *["(rare)"] * bool(rare)]
    return CategoryCoder(name, levels, hashes[order], order.clip(max=len(common)), **options)


def list_encoder_cases():
    """Return pairs of a coder and the cells of its column."""
    noon = datetime(2024, 2, 29, 12, 30, 15, 500_000)
    text_dates = ["2024-02-29", "3/4/24", "13.1.1970 1:05 pm", "Tue, 5 March 2024", "2024-03"]
    text_dates += ["Mar 5, 2024 12:10am", "2024-01-02T03:04:05,5-02:30", "n/a", "1900-01-01"]
    text_durations = ["1:30", "12:15 AM", "-100:00:30", "-2 days, 01:30:00", "PT1H30M", "p1.5d", ""]
    return [
        (NumberCoder("float"), [1.5, -2e-300, 1e308, np.nan, np.inf, 0.1 + 0.2]),
        (NumberCoder("flag"), [True, False]),
        (NumberCoder("decimal"), [Decimal("2.50"), Decimal("-0.01")]),
        (NumberCoder("text"), [" 1e3\t", "+.5", "7.", "TRUE", "NA", "#DIV/0!", "", "-Inf", "\\N"]),
        (NumberCoder("coded", missing=("-999", "Unknown")), ["-999.0", "UNKNOWN", "999"]),
        (NumberCoder("date", dates=True), [date(1969, 12, 31), date(2024, 2, 29)]),
        (NumberCoder("naive", dates=True), [noon]),
        (NumberCoder("zoned", dates=True), [noon.replace(tzinfo=UTC)]),
        (NumberCoder("days", dates=True, day_first=True, missing=("1900-01-01",)), text_dates),
        (NumberCoder("wait", durations=True), [timedelta(2, 30.5), timedelta(seconds=-90)]),
        (NumberCoder("span", durations=True), text_durations),
        (TimeOfDayCoder("clock"), [str(time(23, 50)), "0:10", "9:00 pm"]),
        (
            build_category_coder(ODD_NAME, ODD_LEVELS, ["seldom"], missing=("skip",)),
            [*ODD_LEVELS, " é ", "O'CLOCK", "seldom", "unseen", "SKIP", "n/a", "back"],
        ),
        (
            build_category_coder("store", ["1", "2.5", "20000000"], ["30"], missing=("-1",)),
            [1.0, 2.5, 2e7, 30.0, 3.0, 10.0, -1.0, np.nan],
        ),
        (build_category_coder("active", ["True", "False"]), [True, False]),
        (build_category_coder("zip", ["007", "1.10", "1.1"]), ["007", "7", "1.10", "1.1"]),
        (OrdinalCoder("size", ["Low", "mid", "3"], np.array([0, 0.4, 2])), ["LOW", "3.0", "x"]),
        (
            TagCoder("genres", ["Rock", "hard rock", "r&b", "it's"]),
            ["rock; Hard Rock", '["R&B", "jazz"]', "it's|x", "hard rocker", "NA", "[]"],
        ),
        (TagCoder("labels", ["a, b", "a", "it's"]), [["a, b"], [" A ", "it's"], []]),
        (VectorCoder("vector", 2, missing=("9",)), [[0.1, 2.0], [np.nan, 9.0], []]),
    ]


@pytest.mark.parametrize("engine", ["duckdb", "postgres", "spark"])
def test_sql_encodes_every_kind_of_column_as_the_encoder_does(engine, run_query, request):
    # Spark takes seconds to compile each parser of times, and other cases use the same patterns.
    omitted = ("days", "span", "clock") if engine == "spark" else ()
    cases = [case for case in list_encoder_cases() if case[0].name not in omitted]
    coders, columns = zip(*cases, strict=True)
    row_count = max(map(len, columns)) + 1
    padded = [cells + [None] * (row_count - len(cells)) for cells in columns]
    table = pa.table({coder.name: cells for coder, cells in zip(coders, padded, strict=True)})
    encoder = Encoder(list(coders))
    metadata = ColumnMetadata(
        {"labels": table["labels"].type}, {ODD_NAME: ["seldom"], "store": ["30"]}
    )
    sql = SqlBuilder(replace(DIALECTS[engine], result="value"))
    query = format_query(
        sql, sql.build_scope(encode_row, sql, encoder, metadata), exp.table_(TABLE, quoted=True)
    )
    assert "seldom" not in query
    if engine == "spark":  # a timestamp's text depends on the session's zone
        conf, key = request.getfixturevalue("spark").conf, "spark.sql.session.timeZone"
        request.addfinalizer(partial(conf.set, key, conf.get(key)))
        conf.set(key, "Asia/Kolkata")
        table = table.drop_columns("naive").append_column("naive", table["naive"].cast(pa.string()))
    actual = np.array(run_query(query, table)["cluster"].to_pylist(), float)
    expected = encoder.encode(table).values
    for index, name in enumerate(encoder.names):
        np.testing.assert_allclose(actual[:, index], expected[:, index], 1e-13, 1e-13, err_msg=name)


def make_customers(row_count, seed):
    """Return overlapping clusters with a heavy tail, a date, and a category with rare levels."""
    rng = np.random.default_rng(seed)
    points, truth = make_blob_points(row_count, 3, 6, spread=1.5, seed=seed)
    plans = np.array(["gold", "silver", "iron"], object)[
        (truth + (rng.random(row_count) < 0.3)) % 3
    ]
    plans[:3] = "trial", "staff", f"new {seed}"
    table = build_table(points).append_column("plan", [plans])
    table = table.append_column("spend", [np.exp(points[:, 0] / 2)])
    days = rng.integers(19_000, 20_000, row_count).astype(np.int32)
    return table.append_column("joined", pa.array(days, pa.date32()))


def add_nulls(table, share):
    """Make `share` of the cells null, but none of the first rows, and all of the last row."""
    is_null = np.random.default_rng(0).random((table.num_columns, len(table))) < share
    is_null[:, :3], is_null[:, -1] = False, True
    columns = [pc.if_else(mask, None, x) for mask, x in zip(is_null, table.columns, strict=True)]
    return pa.table(columns, table.column_names)


@cache
def fit_customers(null_share=0.0, **options):
    rows = add_nulls(make_customers(240, 0), null_share)
    return fit_table(rows, k=3, **({"recipe": QUICK_RECIPE} | options)).model


def use_gaussians_alone(model):
    assigner = replace(model.assigner, exact=False, fusion_weights=np.array([0.25, 1]))
    assert not assigner.uses_knn_votes
    return replace(model, assigner=assigner)


def drop_noise(model):
    thresholds = model.assigner.outlier_threshold / 2
    return replace(
        model, assigner=replace(model.assigner, drops_noise=True, outlier_threshold=thresholds)
    )


def add_second_result(model, fusion):
    """Return `model` with another result, which disagrees at random, so that `fusion` matters."""
    assigner, rng = model.assigner, np.random.default_rng(0)
    first = assigner.supports[:, :1]
    supports = np.hstack([first, first * rng.integers(0, 5, first.shape) / 4]).astype(np.float32)
    supports[:, 0] /= 2
    changes = {"supports": supports, "fusion_weights": np.array([0.5, 1]), "classifier": None}
    return replace(model, assigner=replace(assigner, fusion=fusion, **changes))


def fit_segments():
    return fit_customers(0.05, recipe=None)


MODELS = {
    "segments": fit_segments,
    "gaussians": lambda: use_gaussians_alone(fit_segments()),
    "gaussians with noise": lambda: drop_noise(use_gaussians_alone(fit_segments())),
    "votes with noise": lambda: drop_noise(fit_customers()),
    "discounted fusion": lambda: add_second_result(fit_customers(), "discounted"),
    "paper fusion": lambda: add_second_result(fit_customers(), "paper"),
    "size limit": lambda: fit_customers(max_cluster_size=0.34),
    "cosine": lambda: fit_customers(distance="cosine"),
}


def assert_same_clusters(model, table, engine="duckdb", run_query=run_on_duckdb):
    sql, metadata = SqlBuilder(DIALECTS[engine]), ColumnMetadata({}, {"plan": RARE_PLANS})
    cluster = sql.build_scope(assign_row, sql, model, metadata)
    result = run_query(format_query(sql, cluster, parse_table_name(TABLE, sql.dialect)), table)
    expected = model.assign(table.combine_chunks().to_batches()[0])["cluster"].to_pylist()
    assert result.column_names == [*table.column_names, "cluster"]
    assert result["cluster"].to_pylist() == expected and len(set(expected) - {None}) == model.k


@pytest.mark.parametrize(
    ("engine", "name"),
    [(engine, name) for engine in ("duckdb", "postgres") for name in MODELS]
    + [("spark", "segments")],
)
def test_sql_assigns_new_rows_as_the_model_does(engine, name, run_query):
    table = make_customers(150, 1)
    spend = table["spend"].to_numpy().copy()
    spend[3:7] = np.nan, -1e6, 1e100, 0
    table = add_nulls(table.drop_columns("spend").append_column("spend", [spend]), 0.05)
    assert_same_clusters(MODELS[name](), table, engine, run_query)


@pytest.mark.parametrize("engine", ["duckdb", "postgres"])
@pytest.mark.parametrize("extent", [1, 7])
def test_sql_projects_coordinates(engine, extent, run_query):
    points = make_blob_points(200, spread=1)[0] * extent
    table = pa.table({"lon": points[:, 0] * 3, "lat": points[:, 1]})
    model = fit_table(table[:100], k=3, recipe=QUICK_RECIPE, distance="haversine").model
    assert (model.transformer.geography.centre is None) == (extent > 1)
    assert_same_clusters(model, add_nulls(table[100:], 0.05), engine, run_query)


@pytest.mark.parametrize("engine", ["duckdb", "postgres"])
def test_sql_weights_and_projects_wide_rows(engine, run_query):
    table = build_table(make_blob_points(160, dimensions=70, spread=1)[0])
    columns = {"feature_weight": {"x0": "9", "x1": "0"}}
    model = fit_table(table[:100], k=3, recipe=QUICK_RECIPE, columns=columns).model
    assert model.transformer.projection is not None
    assert_same_clusters(model, add_nulls(table[100:], 0.005), engine, run_query)


@pytest.fixture
def export_output(capsys, tmp_path):
    """Run the command; return its exit code, its summary or error message, and the file."""

    def run_export(output, *flags):
        file = tmp_path / "model.sql"
        capsys.readouterr()
        code = main(["export", str(output), str(file), "--table", TABLE, "--json", *flags])
        printed = capsys.readouterr()
        return code, json.loads(printed.out) if code == 0 else printed.err, file

    return run_export


@pytest.fixture(scope="module")
def edited_run(tmp_path_factory):
    """A segmentation with missing values, a size limit and edits."""
    rows, output = add_nulls(make_customers(240, 0), 0.05), tmp_path_factory.mktemp("run") / "out"
    with warnings.catch_warnings(action="ignore"):
        first = el.cluster(rows, k=3, max_cluster_size=0.4)
        return el.cluster(rows, output, previous=first, split=[0])


@pytest.mark.parametrize("engine", ["duckdb", "postgres"])
def test_the_command_exports_an_edited_model(engine, run_query, edited_run, export_output):
    code, summary, file = export_output(edited_run.output, "--dialect", engine)
    assert code == 0 and summary["agreement"] > 0.998 and summary["held_out_rows"] > 0
    assert summary["accuracy"] in file.read_text() and not summary["warnings"]
    table = add_nulls(make_customers(150, 1), 0.05)
    expected = el.predict(edited_run, table).assignments["cluster"]
    assert run_query(file.read_text(), table)["cluster"].to_pylist() == expected.to_pylist()


@pytest.mark.filterwarnings("ignore:The result is weak")
def test_postgres_runs_the_query_on_the_table_of_the_fit(export_output, tmp_path):
    with create_database() as (url, cursor):
        cursor.executescript(
            f"CREATE TABLE {TABLE} AS SELECT (i * 7 % 40 * 50)::money AS Fee, DATE '2020-01-13' + "
            "i * 9 AS Day, age(DATE '2024-01-01' + i * i % 900, DATE '2022-01-01') AS Tenure "
            "FROM generate_series(1, 80) i"
        )
        query = f'SELECT fee AS "Fee", day, tenure FROM {TABLE}'
        features = ["Fee", "day", "tenure"]
        run = el.cluster(
            url, tmp_path / "out", query=query, k=4, features=features, method=QUICK_RECIPE
        )
        file = export_output(run.output, "--dialect", "postgres", "--fold-names")[2]
        cursor.executescript("SET DateStyle = 'SQL, DMY'")
        cursor.execute(f"SELECT cluster FROM ({file.read_text()}) AS scored")
        assert [row[0] for row in cursor.fetchall()] == run.assignments["cluster"].tolist()


def test_merged_clusters_share_a_number(export_output, tmp_path):
    table = build_table(make_blob_points(90)[0])
    first = el.cluster(table, k=3, method=QUICK_RECIPE)
    run = el.cluster(table, tmp_path / "out", previous=first, method=QUICK_RECIPE, merge=[[2, 0]])
    actual = run_on_duckdb(export_output(run.output)[2].read_text(), table)["cluster"].to_pylist()
    assert actual == run.assignments["cluster"].to_pylist() and set(actual) == {1, 2}


@pytest.mark.filterwarnings("ignore:.*[Gg]roup")
@pytest.mark.parametrize("engine", ["duckdb", "postgres"])
def test_each_group_has_its_own_model(engine, run_query, export_output, tmp_path):
    keys = ["it's \\"] * 60 + [None] * 59 + ["tiny"]
    table = build_table(make_blob_points(120, k=2)[0]).append_column(ODD_NAME, [keys])
    run = el.cluster(table, tmp_path / "out", k=2, group_by=[ODD_NAME], method=QUICK_RECIPE)
    code, _, file = export_output(run.output, "--dialect", engine)
    table = table.set_column(2, ODD_NAME, [["unseen", *keys[1:]]])
    expected = el.predict(run, table).assignments["cluster"].to_pylist()
    assert code == 0 and len(set(expected)) == 6
    assert run_query(file.read_text(), table)["cluster"].to_pylist() == expected


@pytest.mark.parametrize("dialect", ["bigquery", "snowflake"])
def test_names_and_levels_survive_in_the_dialects_that_are_not_run(dialect):
    coders = [coder for coder, _ in list_encoder_cases()]
    sql = SqlBuilder(DIALECTS[dialect])
    cluster = sql.build_scope(
        lambda: sql.build_array(
            [
                encode_row(sql, Encoder(coders), ColumnMetadata()),
                assign_row(sql, fit_segments(), ColumnMetadata()),
            ]
        )
    )
    tokens = sqlglot.tokenize(format_query(sql, cluster, exp.table_("t")), dialect)
    assert {ODD_NAME, *ODD_LEVELS[:4]} <= {token.text for token in tokens}


def test_prototypes_are_reduced_to_the_size_bound_or_refused():
    table = build_table(make_blob_points(1_500, spread=1.5)[0])
    model = fit_table(table, k=3, recipe=QUICK_RECIPE).model

    def export_within(max_characters):
        dialect = replace(DIALECTS["duckdb"], max_characters=max_characters)
        return export_model(model, dialect, exp.table_("t"), ColumnMetadata(), lambda: None)

    exported = export_within(50_000)
    assert len(exported.query) <= 50_000 and exported.prototype_count < 1_200
    assert exported.agreement.share >= 0.99
    clusters = np.random.default_rng(0).permuted(model.assigner.clusters, axis=0)
    model = replace(model, assigner=replace(model.assigner, clusters=clusters))
    with pytest.raises(GateError, match="below 99%"):  # every unit is now at a border
        export_within(50_000)
    with pytest.raises(InputError, match="does not fit a duckdb query of 3,000 characters"):
        export_within(3_000)


def test_the_nearest_of_many_centres_is_found():
    table = build_table(make_blob_points(2_400, spread=2)[0])
    model = fit_table(table[:2_000], k=520).model
    assert isinstance(model.assigner, CentroidAssigner)
    sql, batch = SqlBuilder(DIALECTS["duckdb"]), table[2_000:].to_batches()[0]
    cluster = sql.build_scope(assign_row, sql, model, ColumnMetadata())
    result = run_on_duckdb(
        format_query(sql, cluster, exp.table_(TABLE, quoted=True)), table[2_000:]
    )
    assert np.mean(result["cluster"].to_numpy() == model.assign(batch)["cluster"].to_numpy()) > 0.99


def test_invalid_text_fails_the_query_as_it_fails_predict():
    table = make_customers(5, 1).drop_columns("x0").append_column("x0", [["1", "2", "3", "4", "a"]])
    with pytest.raises(Exception, match="a is not a number"):
        assert_same_clusters(fit_customers(), table)


def test_unknown_rare_levels_give_a_warning(export_output, tmp_path):
    run = el.cluster(make_customers(90, 0), tmp_path / "out", k=2, keep=["x0"], method=QUICK_RECIPE)
    code, summary, _ = export_output(run.output)
    assert (
        code == 0 and summary["synthetic_points"] == 1_000 and "apart from" in summary["accuracy"]
    )
    assert "unseen level of 'plan' for a rare one" in summary["warnings"][0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("Shop.Order", '"shop"."order"'), ('"My ""x"" Table"', '"My ""x"" Table"')],
)
def test_table_names_follow_the_dialect(name, expected):
    assert parse_table_name(name, DIALECTS["postgres"]).sql("postgres") == expected


@pytest.mark.parametrize(
    "name", ["a; DROP TABLE b", "my table", "f(1)", "(SELECT 1)", '"a', "a.b.c.d"]
)
def test_a_table_name_cannot_hold_sql(name):
    with pytest.raises(InputError, match="--table must be a name"):
        parse_table_name(name, DIALECTS["postgres"])


def test_a_refusal_is_one_sentence_and_keeps_the_file(export_output, tmp_path, monkeypatch):
    notes = [f"{['red apples and pears', 'fast cars and bikes'][i % 2]} {i % 7}" for i in range(40)]
    run = el.cluster(
        pa.table({"note": notes}), tmp_path / "out", k=2, text=["note"], text_model="tfidf"
    )
    (tmp_path / "model.sql").write_text("old")
    code, message, file = export_output(run.output)
    assert code == 2 and "'note', which is free text" in message and message.count("\n") == 1
    monkeypatch.setitem(sys.modules, "sqlglot", None)
    code, message, _ = export_output(run.output)
    assert code == 1 and message.endswith('pip install ".[sql]".\n') and message.count("\n") == 1
    assert file.read_text() == "old"
