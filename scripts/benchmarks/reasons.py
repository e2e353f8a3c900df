"""Replace each row's first reason by its runner-up's typical value, and see where the row moves.

    python scripts/benchmarks/reasons.py DIRECTORY

DIRECTORY holds CSV files. It prints the shares of the rows whose support moves towards the
runner-up and away from it. For the other rows it does not change.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import ensemble_lib as el

MAX_ROWS, CLUSTER_COUNT = 1_500, 5


def replace_first_reasons(rows, assignments):
    """Return `rows` with each first reason set to the runner-up's median or most common value."""
    changed, features = rows.copy(), assignments["reasons"].str[0].str.partition("=")[0]
    for (feature, runner_up), group in rows.groupby([features, assignments["runner_up"]]):
        values = rows.loc[assignments["cluster"].eq(runner_up), feature].dropna().sort_values()
        if len(values):
            is_numeric = values.dtype.kind in "if"
            typical = values.iloc[len(values) // 2] if is_numeric else values.mode()[0]
            changed.loc[group.index, feature] = typical
    return changed


def measure_margin_changes(rows):
    """Return the change of each row's support for its runner-up, less that for its cluster."""
    estimator = el.EnsembleClustering(CLUSTER_COUNT).fit(rows)
    with tempfile.TemporaryDirectory() as directory:
        estimator.save(model := Path(directory, "model"))
        assignments = el.predict(model, rows, extra_columns="runner_up,reasons").assignments
    before, after = map(estimator.predict_proba, (rows, replace_first_reasons(rows, assignments)))
    changes, indices = np.asarray(after) - np.asarray(before), np.arange(len(rows))
    own, runners_up = (assignments[name].to_numpy(int) for name in ("cluster", "runner_up"))
    return changes[indices, runners_up] - changes[indices, own]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for path in sorted(set(Path(sys.argv[1]).glob("*.csv")) - {Path(sys.argv[1], "MANIFEST.csv")}):
        table = pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig")
        sample = table.sample(min(len(table), MAX_ROWS), random_state=0).reset_index(drop=True)
        changes = measure_margin_changes(sample)
        towards, away = np.mean(changes > 1e-7), np.mean(changes < -1e-7)
        print(f"{path.stem:<16} towards {towards:.3f}  away {away:.3f}", flush=True)
