"""Given names, edits, migration and ignored columns in the report and the summary."""

import re
from html import escape

import numpy as np
import pytest
from fit_helpers import make_blob_points
from local_runs import fit_with_record

from ensemble_lib.cli.summary import format_run_summary
from ensemble_lib.reporting.explanation.records import apply_given_names, get_cluster_names
from ensemble_lib.reporting.report.migration_table import build_migration_table
from ensemble_lib.reporting.report.page import render_report
from ensemble_lib.reporting.report.traits import find_cluster_traits

MARKUP = "=<b>Loyal & true</b>"


@pytest.fixture(scope="module")
def run():
    return fit_with_record(make_blob_points(dimensions=3)[0], k=3)[0] | {"files": []}


def test_a_given_name_is_text_and_keeps_the_generated_one(run):
    edits = {
        "names": [{"cluster": 1, "name": MARKUP}],
        "merged": [{"from": [0, 4], "into": 0}],
        "split": [{"from": 1, "into": [1, 2]}],
        "lapsed": [],
    }
    named = apply_given_names(run, {1: MARKUP}) | {"edits": edits}
    page, summary = render_report(named), format_run_summary(named, "out")
    assert MARKUP not in page
    assert f"1 named {escape(MARKUP)}" in page and run["clusters"][1]["name"] in page
    assert f"Edits: 1 split into 1, 2; 0, 4 merged into 0; 1 named {MARKUP}" in summary
    assert get_cluster_names(named) == get_cluster_names(run)


def test_hints_are_summarised_with_their_conflicts(run):
    labels = [
        {"label": MARKUP, "rows": 9, "cluster": 2},
        {"label": "b", "rows": 1, "cluster": None},
    ]
    conflicts = [{"label": MARKUP, "cluster": 0, "rows": 2}]
    hints = {"column": "known", "rows": 10, "held_out_met": 0.8}
    run = run | {"hints": hints | {"labels": labels, "conflicts": conflicts}}
    expected = "10 rows with 2 labels in known; 80% met when held out; 2 look wrong."
    page = render_report(run)
    assert f"Hints: {expected}" in format_run_summary(run, "out")
    assert expected in page and "2 rows in <b" in page and MARKUP not in page


def test_an_ignored_column_is_not_listed_as_a_feature(run):
    run = run | {"features": run["features"] | {"uninformative": ["x1"]}}
    summary = format_run_summary(run, "out")
    assert "Features: x0, x2" in summary and "Left out: x1 (no cluster structure)" in summary
    assert "<dt>Features<dd><bdi>x0, x2</bdi>" in render_report(run)


def test_a_name_and_its_card_use_the_same_word():
    columns = np.random.default_rng(0).lognormal(sigma=[0.3, 1.2], size=(1_000, 2))
    run, fit = fit_with_record(columns, k=12)
    pairs = [
        (word, trait.qualifier.partition(",")[0])
        for number, traits in find_cluster_traits(fit).items()
        for trait in traits
        for word in re.findall(rf"(\w+) {trait.name} \(", run["clusters"][number]["name"])
    ]
    assert {word for word, _ in pairs} == {"low", "mid", "high"}
    assert [pair for pair in pairs if pair[0] != pair[1]] == []


def test_a_card_follows_an_inherited_name():
    fit = fit_with_record(make_blob_points()[0], k=3)[1]
    traits = find_cluster_traits(fit, dict.fromkeys(range(3), "low x1 (0), high x0 (8)"))
    assert {t.qualifier for each in traits.values() for t in each if t.name == "x0"} == {"high"}


def test_the_migration_table_pools_small_clusters_and_loses_no_entity():
    counts = [{"from": number, "to": number + 1, "rows": 100 - number} for number in range(20)]
    counts.append({"from": None, "to": 1, "rows": 3})
    arrivals, departures = [{"to": 1, "rows": 7}], [{"from": 19, "rows": 2}]
    table = build_migration_table(
        {"counts": counts, "arrivals": arrivals, "departures": departures}
    )
    assert table.sources == [*range(12), "others", "no cluster", "arrived"]
    assert table.targets == [*range(1, 13), "others", "departed"]
    assert table.counts["arrived", 1] == 7 and table.counts["others", "departed"] == 2
    assert table.counts.total() == sum(entry["rows"] for entry in counts) + 9
