"""The ARI of the unhinted rows, with five hinted rows for each class and the true k.

    python scripts/benchmarks/hints.py DIRECTORY [SET ...]

DIRECTORY holds Parquet files with a column `label`, where -1 is not scored; the default is all of
them. Each is cut to 3,000 rows.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score

from ensemble_lib import EnsembleClustering
from ensemble_lib.core.arrays import Ints

MAX_ROWS = 3_000
HINTS_PER_CLASS = 5
SCENARIOS = {
    "draw 1": (1, 0),
    "draw 2": (1, 0),
    "a fifth wrong": (1, 0.2),
    "half the classes": (0.5, 0),
}
"""The share of the classes that get hints, and the share of the hints that name another class."""


def draw_hints(labels: Ints, class_share: float, wrong_share: float, seed: int) -> Ints:
    """Return each row's hint, or -1."""
    rng, classes = np.random.default_rng(seed), np.unique(labels[labels >= 0])
    classes = rng.permutation(classes)[: max(1, int(class_share * len(classes)))]
    hints = np.full(len(labels), -1)
    for index, label in enumerate(classes):
        hints[rng.permutation(np.flatnonzero(labels == label))[:HINTS_PER_CLASS]] = index
    hinted = rng.permutation(np.flatnonzero(hints >= 0))
    for row in hinted[: round(wrong_share * len(hinted))]:
        hints[row] = (hints[row] + rng.integers(1, len(classes))) % len(classes)
    return hints


def score_set(path: Path) -> dict[str, float]:
    """Return the ARI without hints, and in each of `SCENARIOS`."""
    rows = pd.read_parquet(path)
    if len(rows) > MAX_ROWS:
        rows = rows.iloc[np.sort(np.random.default_rng(0).choice(len(rows), MAX_ROWS, False))]
    labels = rows.pop("label").to_numpy()
    estimator = EnsembleClustering(len(np.unique(labels[labels >= 0])), features=list(rows))
    clusters = estimator.fit_predict(rows)
    scores = {"no hints": adjusted_rand_score(labels[labels >= 0], clusters[labels >= 0])}
    estimator.set_params(hints="hint")
    for seed, (name, shares) in enumerate(SCENARIOS.items()):
        hints = draw_hints(labels, *shares, seed)
        clusters = estimator.fit_predict(rows.assign(hint=hints))
        is_scored = (labels >= 0) & (hints < 0)
        scores[name] = adjusted_rand_score(labels[is_scored], clusters[is_scored])
    return scores


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    directory, names = Path(sys.argv[1]), sys.argv[2:]
    paths = [directory / f"{name}.parquet" for name in names] or sorted(directory.glob("*.parquet"))
    results = pd.DataFrame({path.stem: score_set(path) for path in paths}).T
    results.loc["mean"] = results.mean()
    print(results.round(3).to_string())
