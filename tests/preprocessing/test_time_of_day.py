"""A time of day is cyclic."""

import re
from datetime import time

import numpy as np
import pyarrow as pa
import pytest
from encoders import encode_columns
from kinds import cluster_quickly, measure_rule_agreement, score_run

import ensemble_lib as el

TIMES = [time(0), time(6), time(18), None]


@pytest.mark.parametrize(
    "cells",
    [
        ["24:00", "06:00:00", "18:00", "n/a"],
        ["12:00 AM", "6:00 am", "6:00 PM", None],
        pa.array(TIMES, pa.time32("s")),
        pa.array(TIMES, pa.time64("ns")),
    ],
)
def test_every_form_gives_points_on_a_circle(cells):
    expected = [[1, 0], [0, 1], [0, -1], [np.nan] * 2]
    np.testing.assert_allclose(encode_columns({"at": cells}, features="at"), expected, atol=1e-12)


def test_a_duration_stays_linear():
    assert encode_columns({"x": ["0:10", "23:50", "30:00"]}, features="x").shape == (3, 1)


def make_visits(as_text, delay=0):
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=240)
    minutes = (rng.normal(truth * 8 + delay, 0.7) % 24 * 60).astype(int)
    times = [time(*divmod(minute, 60)) for minute in minutes.tolist()]
    return pa.table({"at": [f"{one:%H:%M}" for one in times] if as_text else times}), truth


@pytest.mark.parametrize("as_text", [True, False])
def test_a_cluster_spans_midnight_in_its_name_and_its_rule(as_text):
    table, truth = make_visits(as_text)
    run = cluster_quickly(table, k=3, features="at")
    assert score_run(run, truth) == 1
    assert sum(bool(re.fullmatch(r"at 2\d:\d\d to 0[01]:\d\d", x)) for x in run.names.values()) == 1
    assert measure_rule_agreement(run, table) > 0.98
    assert cluster_quickly(table, previous=run).record["refit"] == "kept"
    changes = el.predict(run, make_visits(as_text, delay=3)[0]).record["drift"]["changes"]
    assert re.match(r"is \d\d:\d\d to \d\d:\d\d in", changes["at"])


def test_evenly_spread_times_are_no_structure():
    rng = np.random.default_rng(0)
    times = pa.array(rng.integers(86_400, size=800).astype(np.int32)).cast(pa.time32("s"))
    run = cluster_quickly(pa.table({"at": times, "x": rng.normal(size=800)}), k=4, features="at,x")
    assert run.record["verdict"]["word"] == "weak"
