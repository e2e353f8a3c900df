import numpy as np
import pytest
from explained import KMEANS, build_labelling_recipe, fit_and_explain, make_customers
from fit_helpers import fit_points
from sklearn.datasets import make_blobs, make_circles, make_moons

from ensemble_lib.reporting.explanation.cluster_names import abbreviate_number
from ensemble_lib.reporting.explanation.records import build_unique_names


def to_columns(points):
    return {f"x{j}": column for j, column in enumerate(points.T)}


def get_stabilities(result):
    record, _ = result
    return [cluster["stability"] for cluster in record["clusters"]]


def test_a_name_describes_the_distinguishing_column():
    columns, _ = make_customers()
    columns["income"][columns["channel"] == "catalogue"] = 90_000
    for name, phrase in [
        ("income", "high income (90k)"),
        ("children", "no children"),
        ("channel", "channel: catalogue"),
    ]:
        selected = {name: columns[name], "shoe size": columns["shoe size"]}
        by_first_column = build_labelling_recipe(lambda p: 1 * (p[:, 0] > p[:, 0].mean()))
        k, recipe = (3, KMEANS) if name == "channel" else (2, by_first_column)
        record, _ = fit_and_explain(
            selected, k, recipe, categorical=[name] if name == "channel" else []
        )
        assert record["clusters"][1]["name"] == phrase


def test_explanations_are_independent_of_row_order():
    columns = to_columns(make_blobs(500, 3, centers=4, cluster_std=3, random_state=0)[0])
    reversed_columns = {name: values[::-1] for name, values in columns.items()}
    assert fit_and_explain(columns, 4)[0] == fit_and_explain(reversed_columns, 4)[0]


def test_names_are_unique():
    phrases = [list("abcd"), list("bace"), ["x"], ["x"], [], list("pqrs")]
    assert build_unique_names(phrases, [0, 1, 2, 3, 7, 8]) == [
        *("a, b, c, d", "b, a, c, e", "x #2", "x #3", "cluster 7", "p, q, r")
    ]


def test_numbers_in_names_are_abbreviated():
    pairs = [(72_345, 60_000), (1975, 30), (0.3512, 1), (3, 8), (0, 5), (2.46e6, 4e6), (62.3, 4000)]
    assert [abbreviate_number(*pair) for pair in pairs] == [
        "72k",
        "1975",
        "0.35",
        "3",
        "0",
        "2.5M",
        "60",
    ]


@pytest.mark.parametrize(("n_rows", "width"), [(60, 2), (1_500, 2), (1_500, 12)])
def test_real_clusters_are_stable(n_rows, width):
    centres = 8 * np.eye(3, width)
    points, _ = make_blobs([n_rows // 2, n_rows // 3, n_rows // 6], centers=centres, random_state=0)
    assert (
        min(get_stabilities(fit_and_explain(to_columns(points), 3, units=200, scaling="none")))
        > 0.9
    )


@pytest.mark.parametrize(
    "make_data", [make_moons, lambda *a, **k: make_circles(*a, factor=0.5, **k)]
)
def test_non_convex_clusters_are_stable(make_data):
    points, _ = make_data(400, shuffle=False, noise=0.05, random_state=0)
    assert fit_points(points, k=2).stability.min() > 0.9


@pytest.mark.parametrize(("width", "k"), [(2, 2), (2, 5), (8, 4)])
def test_slices_of_one_gaussian_are_unstable(width, k):
    points = np.random.default_rng(0).normal(size=(1_500, width))
    assert max(get_stabilities(fit_and_explain(to_columns(points), k, units=200))) < 0.9


def test_a_real_cluster_is_more_stable_than_slices():
    points = np.random.default_rng(0).normal(size=(1_200, 3))
    points[:200] = points[:200] / 2 + 9
    *slices, real = get_stabilities(
        fit_and_explain(to_columns(points), 4, units=200, scaling="none")
    )
    assert max(slices) < 0.9 < real


def test_duplicate_rows_are_explained():
    record, _ = fit_and_explain(
        {"plan": ["a"] * 50 + ["b"] * 30 + ["c"] * 20}, 3, categorical=["plan"]
    )
    assert [(c["name"], c["rule"], c["recall"], c["stability"]) for c in record["clusters"]] == [
        (f"plan: {level}", f"`plan` = '{level}'", 1, 1) for level in "abc"
    ]
