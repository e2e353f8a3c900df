"""Compare the default method with single algorithms on a directory of labelled sets.

    python scripts/benchmarks/quality.py DIRECTORY [--seeds 3] [--only auto,auto-k] [--jobs 2]

DIRECTORY holds NAME.parquet files with numeric columns and `label` (-1 is noise and is not scored),
and MANIFEST.csv with the columns `name` and `group`. Labels are used for scoring alone.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn import cluster, metrics
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import minmax_scale
from threadpoolctl import threadpool_limits

from ensemble_lib import EnsembleClustering, consensus
from ensemble_lib.core.arrays import Floats, Ints

MAX_PEER_ROWS = 11_000
"""Ward, spectral clustering and HDBSCAN are quadratic, so peers see at most this many rows."""


def run_lwea(rows: Floats, k: int, seed: int) -> Ints:
    """Return the LWEA consensus labels of 20 k-means members."""
    rng = np.random.default_rng(seed)
    counts = rng.integers(k, max(k, min(int(len(rows) ** 0.5), 100)), 20, endpoint=True)
    members = [
        cluster.KMeans(count, random_state=rng.integers(1 << 31)).fit_predict(rows)
        for count in counts
    ]
    return consensus(np.transpose(members), n_clusters=k, method="lwea", random_state=seed).labels


def run_gaussian_mixture(rows: Floats, k: int, seed: int) -> Ints:
    covariance_type = "full" if rows.shape[1] <= 64 else "diag"
    return GaussianMixture(k, covariance_type=covariance_type, random_state=seed).fit_predict(rows)


PEERS: dict[str, Callable[[Floats, int, int], Ints]] = {
    "kmeans": lambda x, k, seed: cluster.KMeans(k, n_init=10, random_state=seed).fit_predict(x),
    "kmeans-once": lambda x, k, seed: cluster.KMeans(k, random_state=seed).fit_predict(x),
    "mixture": run_gaussian_mixture,
    "ward": lambda x, k, seed: cluster.AgglomerativeClustering(k).fit_predict(x),
    "spectral": lambda x, k, seed: cluster.SpectralClustering(
        k, affinity="nearest_neighbors", eigen_solver="lobpcg", random_state=seed
    ).fit_predict(x),
    "hdbscan": lambda x, k, seed: cluster.HDBSCAN(15, copy=True).fit_predict(x),
    "lwea": run_lwea,
}
DETERMINISTIC_METHODS = ("ward", "hdbscan")
METHODS = ("auto", "auto-k", *PEERS)


def compute_belief_auroc(truth: Ints, labels: Ints, belief: Floats) -> float:
    """Return the AUROC of `belief` for predicting that a row has its cluster's majority class."""
    majority_class = pd.crosstab(labels, truth).idxmax(axis=1)
    is_correct = majority_class[labels].to_numpy() == truth
    return np.nan if is_correct.all() else float(metrics.roc_auc_score(is_correct, belief))


def evaluate_method(path: Path, method: str, seed: int) -> dict[str, Any]:
    """Return the scores and CPU seconds of one run of `method` on the set at `path`."""
    warnings.simplefilter("ignore")
    table = pd.read_parquet(path)
    if method in PEERS and len(table) > MAX_PEER_ROWS:
        table = table.sample(MAX_PEER_ROWS, random_state=0)
    truth, rows = table.pop("label").to_numpy(), table.to_numpy(float)
    is_scored = truth >= 0
    k = len(np.unique(truth[is_scored]))
    auroc = np.nan
    started = time.process_time()
    with threadpool_limits(1):
        if method in PEERS:
            labels = PEERS[method](minmax_scale(rows), k, seed)
        else:
            requested_k = k if method == "auto" else "auto"
            model = EnsembleClustering(n_clusters=requested_k, random_state=seed).fit(rows)
            labels = model.labels_
            auroc = compute_belief_auroc(
                truth[is_scored], labels[is_scored], model.belief_[is_scored]
            )
    pair = truth[is_scored], labels[is_scored]
    return {
        "name": path.stem,
        "method": method,
        "seed": seed,
        "k": len(np.unique(labels)),
        "ari": metrics.adjusted_rand_score(*pair),
        "nmi": metrics.normalized_mutual_info_score(*pair, average_method="geometric"),
        "auroc": auroc,
        "seconds": time.process_time() - started,
    }


def print_report(runs: pd.DataFrame) -> None:
    def aggregate_by_set(score: str, aggregate: str = "mean") -> pd.DataFrame:
        return runs.pivot_table(score, ["group", "name"], "method", aggregate, dropna=True)

    def print_table(title: str, table: Any) -> None:
        print(f"\n{title}\n{table.round(3).to_string()}")

    ari = aggregate_by_set("ari")
    if peers := [name for name in PEERS if name in ari]:
        ari["best peer"] = ari[peers].max(axis=1)
    print_table("ARI of each set", ari)
    print_table(
        "Mean ARI (auto-k chooses k; all others are given it)", ari.groupby("group").mean().T
    )
    if "auto" not in ari:
        return
    if "kmeans" in ari:
        deficit = ari["kmeans"] - ari["auto"]
        print_table("More than 0.05 below k-means", deficit[deficit > 0.05])
    print_table("NMI of each set", aggregate_by_set("nmi"))
    print_table("Mean AUROC of belief", aggregate_by_set("auroc").groupby("group").mean().T)
    if runs["seed"].nunique() > 1:
        print_table(
            "Mean spread of ARI across seeds",
            aggregate_by_set("ari", "std").groupby("group").mean().T,
        )
    print_table("Mean CPU seconds", aggregate_by_set("seconds").groupby("group").mean().T)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default=",".join(METHODS), help="methods, with commas")
    parser.add_argument("--sets", help="names of sets or groups, with commas")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--save", type=Path, help="a CSV file for every run's scores")
    options = parser.parse_args()
    sets = pd.read_csv(options.directory / "MANIFEST.csv")[["name", "group"]]
    if options.sets:
        sets = sets[sets.isin(options.sets.split(",")).any(axis=1)]
    scores = Parallel(options.jobs)(
        delayed(evaluate_method)(options.directory / f"{name}.parquet", method, seed)
        for name in sets["name"]
        for method in options.only.split(",")
        for seed in range(1 if method in DETERMINISTIC_METHODS else options.seeds)
    )
    runs = pd.DataFrame(scores).merge(sets)
    if options.save:
        runs.to_csv(options.save, index=False)
    print_report(runs)


if __name__ == "__main__":
    main()
