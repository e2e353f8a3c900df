"""Measure rule accuracy, topic names and the cost of explanations.

    python scripts/benchmarks/explanations.py rules CSV_DIRECTORY
    python scripts/benchmarks/explanations.py topics STACKOVERFLOW_PARQUET
    python scripts/benchmarks/explanations.py cost ROWS

Needs duckdb.
"""

import re
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
from sklearn.datasets import make_blobs
from sklearn.tree import DecisionTreeClassifier

import ensemble_lib as el
from ensemble_lib.core.progress import Progress

CONDITION = re.compile(r'" (?:<=|>|=|<>|IN|NOT IN) ')
TAGS = [
    "wordpress",
    "oracle",
    "svn",
    "apache",
    "excel",
    "matlab",
    "visual",
    "cocoa",
    "osx|mac",
    "bash",
    "spring",
    "hibernate",
    "scala",
    "sharepoint",
    "ajax",
    "qt",
    "drupal",
    "linq",
    "haskell",
    "magento",
]


def read_csv(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, sep=None, engine="python")


def evaluate_rules(directory: str) -> None:
    """Print the accuracy of rules.sql and of two decision trees on held-out core rows.

    Each table is fitted on three quarters of its rows at k = 5. The first tree has as many
    conditions as rules.sql when its leaves are written as rules. The second has that many splits,
    which amount to far more conditions.
    """
    results = {}
    for path in sorted(set(Path(directory).glob("*.csv")) - {Path(directory, "MANIFEST.csv")}):
        table = read_csv(path)
        is_training = np.random.default_rng(1).random(len(table)) < 0.75
        run = el.cluster(table[is_training], k=5)
        assignments = el.predict(run, table).assignments
        sql = run.rules_sql(standard_quotes=True)
        is_tested = ~is_training & assignments["core"]
        truth = assignments["cluster"].to_numpy()
        query = f"SELECT COALESCE({sql}, -1) AS c FROM assignments"
        rule_labels = duckdb.sql(query).fetchnumpy()["c"]
        X = pd.get_dummies(table[run.record["features"]["used"]])
        n_conditions = len(CONDITION.findall(sql))
        trees = [
            DecisionTreeClassifier(max_leaf_nodes=leaves, random_state=0).fit(
                X[is_training], truth[is_training]
            )
            for leaves in range(2, n_conditions + 2)
        ]
        leaf_depths = [
            (t.tree_.compute_node_depths() - 1)[t.tree_.children_left < 0] for t in trees
        ]
        matched_tree = next(
            t for t, depths in zip(trees, leaf_depths, strict=True) if depths.sum() >= n_conditions
        )
        predictions = {
            "rules": rule_labels,
            "tree": matched_tree.predict(X),
            "as many splits": trees[-1].predict(X),
        }
        results[path.stem] = {
            name: (labels == truth)[is_tested].mean() for name, labels in predictions.items()
        }
        results[path.stem] |= {"conditions": n_conditions, "core share": assignments["core"].mean()}
    scores = pd.DataFrame(results).T
    print(pd.concat([scores, scores.mean().to_frame("mean").T]).round(3))


def evaluate_topic_names(path: str) -> None:
    """Print whether each cluster's name contains the tag of its most frequent true topic."""
    run = el.cluster(path, k=20, features=["embedding"], describe=["text"])
    rows = run.assignments
    hits = pd.DataFrame({tag: rows["text"].str.contains(tag, case=False) for tag in TAGS})
    tag_by_label = hits.groupby(rows["label"]).mean().idxmax(axis=1)
    n_correct = 0
    for cluster, name in run.names.items():
        tag = tag_by_label[rows.loc[rows["cluster"] == cluster, "label"].mode()[0]]
        n_correct += (has_tag := bool(re.search(rf"\b({tag})\b", name)))
        print(f"{tag:<12}{'yes' if has_tag else 'no':<5}{name}")
    print(f"{n_correct} of {len(run.names)}")


def measure_stage_times(n_rows: str) -> None:
    """Print CPU seconds per stage for 16 columns and 20 clusters, with and without `describe`."""
    seconds, stage = Counter(), Progress.time_stage

    @contextmanager
    def time_stage(self: Progress, name: str):
        started = time.process_time()
        with stage(self, name):
            yield
        seconds[name] += time.process_time() - started

    Progress.time_stage = time_stage
    X, truth = make_blobs(int(n_rows), 16, centers=20, cluster_std=5, random_state=0)
    table = pd.DataFrame(X.astype(np.float32)).add_prefix("x")
    features, rng = list(table), np.random.default_rng(0)
    table["churned"] = rng.random(len(X)) < truth / 40
    table["plan"] = rng.choice(["free", "silver", "gold"], len(X))
    with tempfile.TemporaryDirectory() as directory:
        table.to_parquet(rows := Path(directory, "rows.parquet"))
        for describe in ([], ["churned", "plan"]):
            seconds.clear()
            el.cluster(
                rows,
                Path(directory, "out"),
                k=20,
                features=features,
                describe=describe,
                overwrite=True,
            )
            timings = ", ".join(f"{name} {elapsed:.2f}" for name, elapsed in seconds.items())
            print(f"describe {describe}: {seconds.total():.1f} in all; {timings}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    commands = {
        "rules": evaluate_rules,
        "topics": evaluate_topic_names,
        "cost": measure_stage_times,
    }
    commands[sys.argv[1]](*sys.argv[2:])
