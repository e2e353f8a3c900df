"""A generated table with a feature of every kind, and the comparison of served results."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
from local_runs import QUICK_RECIPE

import ensemble_lib as el

RESULT_NAMES = ["cluster", "belief", "core", "fringe"]
BASIC_FEATURES = ["age", "spend", "plan", "is_member"]


def make_customers(row_count=240, seed=0):
    """Return three overlapping groups; the last rows are partly and wholly missing."""
    rng = np.random.default_rng(seed)
    group = np.arange(row_count) % 3

    def choose_by_group(*values):
        indices = np.where(rng.random(row_count) < 0.8, group, rng.integers(3, size=row_count))
        return [values[index] for index in indices]

    joined = pd.Timestamp("2020-01-01") + pd.to_timedelta(
        300 * group + rng.poisson(90, row_count), "D"
    )
    columns = {
        "age": (30 + 12 * group + rng.normal(0, 5, row_count)).astype(int).tolist(),
        "spend": np.exp(group + rng.normal(0, 0.6, row_count)).round(2).tolist(),
        "plan": choose_by_group("free", "silver", "gold"),
        "is_member": choose_by_group(False, True, True),
        "store": choose_by_group(1, 2, 30),
        "rating": choose_by_group("low", "mid", "high"),
        "joined": list(joined.date),
        "visit_time": choose_by_group("08:30", "13:10", "23:50"),
        "genres": choose_by_group(["jazz"], ["rock", "pop"], []),
        "comment": choose_by_group("late parcel again", "wrong invoice sent", "great support team"),
        "embedding": (2 * np.eye(3)[group] + rng.normal(size=(row_count, 3))).tolist(),
        "address": [{"lat": float(value)} for value in group + rng.normal(0, 0.5, row_count)],
    }
    for index, values in enumerate(columns.values()):
        values[-1] = values[-2 - index] = None
    return pa.table(columns)


def cluster_quickly(table, output=None, **settings):
    defaults = {"k": 3, "method": QUICK_RECIPE, "features": BASIC_FEATURES}
    return el.cluster(table, output, **defaults | settings)


def to_json_records(table):
    """Return the rows as a web service gets them: dates as text, and no key for a null."""
    records = json.loads(json.dumps(table.to_pylist(), default=str))
    return [{key: value for key, value in one.items() if value is not None} for one in records]


def list_expected_results(run):
    """Return the result of `predict_one` for each row of a `run` on an Arrow table."""
    levels = [level["column"] for level in run.record.get("levels", ())]
    rows = run.assignments.select([*RESULT_NAMES, *levels]).to_pylist()
    return [row | {"cluster_name": run.names.get(row["cluster"])} for row in rows]
