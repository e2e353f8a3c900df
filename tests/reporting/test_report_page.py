import base64
import io
import json
import re
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pytest
from local_runs import QUICK_RECIPE, fit_with_record
from PIL import Image
from sklearn.datasets import make_blobs, make_circles

import ensemble_lib as el
from ensemble_lib import Members, Recipe
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.model.monitoring.border_density import measure_cluster_separation
from ensemble_lib.reporting.report.charts import build_k_chart
from ensemble_lib.reporting.report.formatting import format_number, format_percent
from ensemble_lib.reporting.report.heatmap import N_SHADES, build_heatmap
from ensemble_lib.reporting.report.level_tree import build_level_tree
from ensemble_lib.reporting.report.page import render_report
from ensemble_lib.reporting.report.rule_text import translate_rule
from ensemble_lib.reporting.report.scatter import draw_plot_sample, project_to_plane
from ensemble_lib.reporting.report.traits import find_cluster_traits

pytestmark = pytest.mark.slow

X, TRUTH = make_blobs([150, 100, 50], 4, cluster_std=0.5, random_state=1)
HOSTILE = '<script>alert("x")</script>" onload="y'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(re.sub("<style>.*?</style>", "", html, count=1, flags=re.S))
        self.sections = " ".join(re.findall(r'<section id="(\w+)"', html))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.text += text


@pytest.fixture(scope="module")
def blobs():
    return fit_with_record(X, k=3)


def test_the_report_opens_with_the_verdict_and_has_every_section():
    recipe = Recipe([Members("kmeans", 3, "k")], selection="backward")
    run, fit = fit_with_record(X, recipe, k=3)
    scores = [{"k": 2, "score": 0.3}, {"k": 3, "score": 0.9}, {"k": 4, "score": None}]
    run["k_choice"] = {"k": 3, "clear": True, "at_limit": False, "scores": scores}
    run["results"] = [{"name": "density tree", "weight": 0.7}, {"name": "other", "weight": 0.3}]
    page = Page(render_report(json.loads(json.dumps(run)), fit))
    assert page.text.strip().startswith("3 clear clusters in 300 rows")
    assert "chosen from the data" in page.text and "k = 3" in page.text
    run["verdict"]["word"] = "weak"
    assert "3 stable clusters in 300 rows" in render_report(run)
    run["clusters"][0]["stability"] = 0.5
    assert "<h1>3 clusters in 300 rows" in render_report(run)
    assert page.sections == "sizes clusters map agreement k selection results members belief run"
    shown, _, collapsed = render_report(run, fit).partition('<details class="workings">')
    assert Page(shown).sections == "sizes clusters map" and "Seconds" in collapsed


@pytest.mark.parametrize(("fusion", "threshold"), [("discounted", "0.8"), ("paper", "0.758")])
def test_the_belief_chart_marks_the_core_threshold(fusion, threshold):
    """Under 'paper', seven equal votes give the odds 4 : 1/9 : 1/9, and 0.8 of that is needed."""
    run, fit = fit_with_record(X, k=3, fusion=fusion)
    assert re.findall(r"core from ([\d.]+)", render_report(run, fit)) == [threshold]


def test_drift_and_lineage_are_drawn_without_a_fit(blobs):
    pair = {"fit": 0.5, "now": 0.25}
    drift = {"score": 0.4, "share_shift": 0.25, "belief": pair, "far": pair}
    changes = {"split": [{"from": 2, "into": [2, 7]}], "merged": [{"from": [1, 4], "into": 1}]}
    lineage = {"previous": "old", "kept": [0], "born": [8], "gone": [], "changed_share": 0.2}
    run = blobs[0] | {"drift": drift | {"shares": [{"cluster": 0, **pair}]}}
    page = Page(render_report(run | {"lineage": lineage | changes}))
    assert page.sections == "sizes clusters drift lineage members belief run"
    for expected in (
        "3 clear clusters",
        "have drifted",
        "2 into 2, 7",
        "1, 4 into 1",
        "differ on 20% of today's rows",
    ):
        assert expected in page.text


@pytest.mark.parametrize("width", [2, 10])
def test_slices_of_uniform_data_are_called_weak(width):
    run, fit = fit_with_record(np.random.default_rng(0).random((1_000, width)), k=3)
    assert "Their separation is weak." in render_report(run, fit)


def test_the_verdict_names_a_well_separated_cluster():
    rows = np.random.default_rng(0).random((900, 2)) * [2, 1]
    rows[:280] = rows[:280] / 9 + [4, 0]
    run, fit = fit_with_record(rows, k=3, scaling="none")
    separate_cluster = next(
        cluster["cluster"] for cluster in run["clusters"] if cluster["rows"] == 280
    )
    assert f"Cluster {separate_cluster} stands well apart." in render_report(run, fit)


def test_separation_is_independent_of_cluster_shape():
    rings, labels = make_circles(600, noise=0.03, factor=0.4, random_state=0)
    neighbours, numbers = find_nearest(rings, rings, 8).index[:, 1:], np.array([5, 9])
    assert measure_cluster_separation(rings, labels, neighbours, numbers) == {5: 1, 9: 1}
    halves = (rings[:, 0] > 0).astype(int)
    assert max(measure_cluster_separation(rings, halves, neighbours, numbers).values()) < 0.5


def test_names_and_values_are_escaped_and_nothing_is_fetched():
    columns = {HOSTILE: X[:, 0], "kind": np.array(["<img src=//a>", "b", "c"])[TRUTH]}
    run, fit = fit_with_record(columns, k=3, columns={"categorical": ["kind"]})
    run |= {"input": HOSTILE, "warnings": [HOSTILE], "members": [{"name": HOSTILE, "kept": True}]}
    html = render_report(run | {"settings": {"where": HOSTILE, "conf": {HOSTILE: HOSTILE}}}, fit)
    page = Page(html)
    assert HOSTILE in page.text and "kind=<img src=//a>" in page.text
    assert not page.tags & {"script", "img"}
    assert not [name for name, _ in page.attributes if name.startswith("on")]
    links = [value for name, value in page.attributes if name == "href"]
    assert all(link.startswith(("data:", "#cluster-")) for link in links)
    assert "url(" not in html and "@import" not in html


def test_traits_are_the_distinguishing_columns_in_original_units():
    rng, in_second_cluster = np.random.default_rng(0), np.arange(400) >= 300
    columns = {
        "noise": rng.normal(size=400),
        "income": np.where(in_second_cluster, 90_000, 30_000) + rng.normal(0, 500, 400),
        "plan": np.where(in_second_cluster, "gold", "free"),
        "joined": np.where(in_second_cluster, 19_000, 18_000).astype("datetime64[D]"),
    }
    _, fit = fit_with_record(columns, k=2, columns={"features": list(columns)})
    traits = {trait.name: trait for trait in find_cluster_traits(fit)[1]}
    assert traits.keys() == {"income", "plan=gold", "joined"}
    assert traits["income"].qualifier == "high"
    assert float(traits["income"].value.replace(",", "")) == pytest.approx(90_000, abs=300)
    assert (traits["plan=gold"].value, traits["plan=gold"].overall_value) == ("100%", "25%")
    assert traits["joined"].value == "2022-01-08"


def test_a_mostly_zero_column_is_described_by_its_mean():
    returns = np.where((TRUTH == 2) & (np.arange(300) % 3 == 0), 6.0, 0.0)
    by_x = Recipe(
        [Members(lambda points, *_: (points[:, 0] > 0) * 1, 1)], consensus=[select_first_member]
    )
    _, fit = fit_with_record({"x": (TRUTH == 2) * 1.0, "returns": returns}, by_x, k=2)
    trait = next(trait for trait in find_cluster_traits(fit)[1] if trait.name == "returns")
    assert trait.qualifier == "high"
    assert float(trait.value.removeprefix("average ")) == pytest.approx(
        returns[TRUTH == 2].mean(), abs=0.1
    )


def test_a_tiny_cluster_discloses_no_value():
    rows = np.vstack([X[:, :2], [[777.7, 777.7], [777.8, 777.8]]])
    run, fit = fit_with_record(rows, k=4, scaling="none")
    assert run["clusters"][3]["rows"] == 2
    text = Page(render_report(run | {"seconds": {}}, fit)).text
    assert "Too few rows" in text and "777" not in text and "778" not in text


def test_the_heat_map_is_ordered_by_cluster(blobs):
    heatmap = build_heatmap(blobs[1])
    shades = np.array(Image.open(io.BytesIO(base64.b64decode(heatmap.png_base64))))
    side = len(shades)
    clusters = np.repeat([0, 1, 2], [round(band.size * side) for band in heatmap.bands])
    assert [band.size for band in heatmap.bands] == pytest.approx([1 / 2, 1 / 3, 1 / 6], abs=0.01)
    assert np.array_equal(shades, (N_SHADES - 1) * (clusters[:, None] == clusters))


@pytest.mark.smoke
def test_the_map_preserves_a_few_separate_clusters(blobs):
    projection = project_to_plane(draw_plot_sample(blobs[1]), 3)
    assert projection.variance_share > 0.9 and not projection.hides_clusters
    assert "hides some clusters" not in render_report(*blobs)


def test_the_caption_says_when_the_map_hides_clusters():
    rows, _ = make_blobs(900, 16, centers=30, cluster_std=3, random_state=0)
    assert "hides some clusters" in render_report(*fit_with_record(rows, k=30))


@pytest.mark.parametrize(("shape", "k"), [((2_500, 2), 1_000), ((200, 1_000), 2)])
def test_the_size_is_bounded(shape, k):
    recipe = Recipe(
        [Members(lambda points, *_: np.arange(len(points)) % k, 1)], consensus=[select_first_member]
    )
    run, fit = fit_with_record(np.random.default_rng(0).random(shape), recipe, k=k)
    assert len(html := render_report(run, fit)) < 200_000
    text = Page(html).text
    assert all(cluster["name"] in text for cluster in run["clusters"])


def select_first_member(ensemble, *_):
    return ensemble.labels[:, 0]


@pytest.mark.parametrize(
    "columns",
    [
        {"a": [1.5]},
        {"a": [2.5] * 9},
        {"a": [0.5, 0.5, 9.5, 9.5, None] * 9},
        {"a": X[:, 0] * 1e150, "b": np.where(TRUTH == 0, np.nan, X[:, 1] * 1e-150)},
        {"v": list(np.tile(X[::6], 300))},
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_degenerate_tables_are_drawn(columns):
    html = render_report(*fit_with_record(columns, k=2))
    assert "map" in Page(html).sections
    assert not re.search(r"\b(nan|inf|None)\b", re.sub('base64,[^"]*', "", html))


def test_numbers_are_rounded_for_reading():
    shares = (0, 1e-5, 0.012, 0.5, 0.996, 0.99999, 1)
    assert list(map(format_percent, shares)) == [
        "0%",
        "<0.1%",
        "1.2%",
        "50%",
        "99.6%",
        ">99.9%",
        "100%",
    ]
    assert [
        format_number(51_234.5, 20_000),
        format_number(-0.0001, 1),
        format_number(2.5e-9, 1e-9),
    ] == [
        "51,200",
        "0",
        "2.5e-09",
    ]


def test_noise_is_distinguished_from_rows_without_values():
    noise = np.random.default_rng(0).uniform(X.min(axis=0) - 2, X.max(axis=0) + 2, (60, 4))
    run, fit = fit_with_record(np.vstack([X, noise, np.full((2, 4), np.nan)]), k=3, noise=True)
    page = Page(render_report(run, fit))
    assert "3 clear clusters" in page.text and "2 rows had no usable value" in page.text
    assert f"{run['rows']['noise']} rows (1" in page.text and "as noise" in page.text
    assert set(find_cluster_traits(fit)) == {0, 1, 2}


def test_the_chart_of_k_shows_a_chosen_k_that_has_no_score():
    chart = build_k_chart({"k": 9, "scores": [{"k": 2, "score": 0.3}, {"k": 3, "score": 0.9}]})
    assert chart.threshold == 9 and chart.x(3) < chart.x(9) < chart.x.end
    assert build_k_chart({"k": 3, "scores": [{"k": 3, "score": 0.9}]}).threshold is None


def test_a_rule_is_translated_to_english():
    rule = "(`a` <= 5 AND (`b OR ``c` <> 'x OR (y' OR `b OR ``c` IS NULL)) OR `d` NOT IN (1, 2)"
    assert [
        "".join(text for text, _ in item).replace("\u00a0", " ") for item in translate_rule(rule)
    ] == [
        "a ≤ 5 and (b OR `c ≠ 'x OR (y' or missing)",
        "d is none of (1, 2)",
    ]


def test_a_card_has_the_name_rule_stability_and_profile_as_text():
    texts = [
        f"<b>about</b> {('tax', 'rent', 'fuel')[t]} <img src=x> {i}" for i, t in enumerate(TRUTH)
    ]
    rows = {
        "x": 9 * TRUTH + X[:, 0] / 20,
        "left": (TRUTH == 2) & (np.arange(300) % 2 == 0),
        HOSTILE: texts,
    }
    rows["plan"] = np.array(["<img>", "b", "b"])[TRUTH]
    run = el.cluster(pa.table(rows), k=3, method=QUICK_RECIPE, describe=["left", HOSTILE, "plan"])
    html, last = run._report, run.record["clusters"][2]
    card = Page(html[html.index('<article id="cluster-2"') :].partition("</article>")[0]).text
    has_churned = rows["left"]
    for expected in (
        "2 fuel",
        f"stability {last['stability']:.2f}",
        "".join(text for text, _ in translate_rule(last["rule"])[0]),
        f"×6 {has_churned[TRUTH == 2].mean():.0%} vs {has_churned.mean():.1%}",
        "plan = b×2 100% vs 50%",
        last["examples"][0],
    ):
        assert expected in card
    assert not Page(html).tags & {"script", "img"}


def test_separation_is_capped_by_an_adjacent_cluster():
    points = np.random.default_rng(0).random((1_500, 2))
    corner = (points.sum(axis=1) < 0.17).astype(int)
    separation = measure_cluster_separation(
        points, corner, find_nearest(points, points, 16).index[:, 1:], np.arange(2)
    )
    assert separation[0] == separation[1] < 0.7


def test_the_columns_that_drifted_are_named(blobs):
    pair = {"fit": 0.5, "now": 0.5}
    drift = {"score": 0.9, "share_shift": 0, "belief": pair, "far": pair}
    drift |= {"shares": [{"cluster": 7, **pair}], "changes": {HOSTILE: "is always 0"}}
    drift["columns"] = {HOSTILE: 0.9, "slightly": 0.1, "unmoved": 0}
    html = render_report(blobs[0] | {"drift": drift})
    section = Page(html[html.index('<section id="drift"') :].partition("</section>")[0])
    assert f"{HOSTILE}is always 00.90" in section.text and "slightly0.10" in section.text
    assert "unmoved" not in section.text and "script" not in section.tags


def test_the_levels_make_a_tree():
    def build_level(number, *groups):
        listed = [{"cluster": index, "holds": holds} for index, holds in enumerate(groups)]
        return {"column": f"level_{number}", "k": len(groups), "clusters": listed}

    def to_nested_names(nodes):
        return [
            (node.name, to_nested_names(node.children)) if node.children else node.name
            for node in nodes
        ]

    run, _ = fit_with_record(X, k=4)
    for cluster, name, rows in zip(
        run["clusters"], ("a, x", "b", "c", "<d>"), (1, 2, 4, 9), strict=True
    ):
        cluster |= {"name": name, "rows": rows}
    coarse, fine = build_level(1, [0, 1, 2], [3]), build_level(3, [0], [1], [2], [3])
    run["levels"] = [coarse, build_level(2, [0, 2], [1], [3]), fine]
    assert to_nested_names(build_level_tree(run)) == [
        ("<d>", [("<d>", ["<d>"])]),
        ("c · b · a", [("c · a", ["c", "a, x"]), ("b", ["b"])]),
    ]
    page = Page(render_report(run))
    assert "level_2 = 0 c · a 1.7% in 2 clusters" in page.text and "d" not in page.tags
