"""Measure the default method's reproducibility, against k-means with ten initialisations.

    python scripts/benchmarks/steadiness.py DIRECTORY [--k 4,5,8,auto] [--seeds 2] [--subsets 3]

DIRECTORY holds Parquet tables, which are used whole, or CSV tables, which are clustered with and
without their categories. Each is fitted on random 90% subsets of its rows, each with its own seed.
k-means gets the cluster count that the default method returned. The scores are:

    subsets    the mean ARI between the subsets' fits, on the rows that they share
    seeds      the mean ARI between fits on all rows; `--seeds 0` skips them
    explained  the share of the variance that the clusters explain in k-means' own columns
    smallest   the smallest cluster's share of the rows, times k
    seconds    the CPU time of a fit, including preprocessing
    k agrees   whether the subsets' cluster counts differ by at most 1
    auroc      of low belief, for the rows that leave their cluster's best match in another fit

The Spearman correlation is over all clusters, between the reported `stability` and the mean Jaccard
index with the best match in the other subsets' fits.
"""

import argparse
import time
import warnings
from collections.abc import Iterator, Sequence
from itertools import combinations, permutations
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from threadpoolctl import threadpool_limits

from ensemble_lib import EnsembleClustering
from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.numerics.contingency_scores import compute_ari

SUBSET_SHARE = 0.9
MAX_CATEGORIES = 20


def select_categories(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the non-numeric columns with at most `MAX_CATEGORIES` values."""
    others = rows.select_dtypes(exclude="number")
    return others[[name for name in others if others[name].astype(str).nunique() <= MAX_CATEGORIES]]


def read_tables(directory: Path) -> Iterator[tuple[str, bool, pd.DataFrame]]:
    """Yield (name, has categorical columns, rows); a CSV file without and with its categories."""
    for path in sorted(directory.glob("*.parquet")):
        rows = pd.read_parquet(path).dropna(how="all").reset_index(drop=True)
        yield path.stem, not select_categories(rows).empty, rows
    for path in sorted(set(directory.glob("*.csv")) - {directory / "MANIFEST.csv"}):
        rows = pd.read_csv(path, sep=None, engine="python").dropna(axis=1, how="all")
        numbers, categories = rows.select_dtypes("number"), select_categories(rows)
        yield path.stem, False, numbers
        if len(categories.columns):
            yield path.stem, True, numbers.join(categories)


def draw_subset(n_rows: int, seed_index: int) -> Ints:
    """Return the indices of a random SUBSET_SHARE of `n_rows` rows."""
    return np.random.default_rng(seed_index).permutation(n_rows)[: int(SUBSET_SHARE * n_rows)]


def standardise_features(rows: pd.DataFrame) -> Floats:
    """Return a typical k-means input: log of skewed columns, z-scores and one-hot categories."""
    numbers = rows.select_dtypes("number").astype(float).replace([np.inf, -np.inf], np.nan)
    numbers = numbers.fillna(numbers.median())
    skewed = numbers.columns[(numbers.skew() > 1) & (numbers.min() >= 0)]
    numbers[skewed] = np.log1p(numbers[skewed])
    scores = ((numbers - numbers.mean()) / numbers.std()).fillna(0)
    indicators = [
        pd.get_dummies(column.astype(str)) for _, column in select_categories(rows).items()
    ]
    return np.hstack([scores, *indicators]).astype(float)


def compute_mean_pairwise_ari(results: Sequence[Ints]) -> float:
    pairs = [compute_ari(*pair) for pair in combinations(results, 2)]
    return float(np.mean(pairs)) if pairs else np.nan


def fit_methods(
    rows: pd.DataFrame, k: int | Literal["auto"], seed: int
) -> tuple[EnsembleClustering, pd.DataFrame, pd.Series]:
    """Return the default method's model, each method's labels, and scores by (score, method)."""
    started = time.process_time()
    model = EnsembleClustering(k, random_state=seed, n_jobs=1).fit(rows)
    scores = {("seconds", "auto"): time.process_time() - started}
    features = rows.drop(columns=list(model.summary_["features"]["left_out"]))
    started = time.process_time()
    points = pd.DataFrame(standardise_features(features), rows.index)
    peer = KMeans(model.n_clusters_, n_init=10, random_state=seed).fit(points)
    scores["seconds", "k-means"] = time.process_time() - started
    labels = pd.DataFrame({"auto": model.labels_, "k-means": peer.labels_}, rows.index)
    for method, clusters in labels.items():
        means, sizes = (
            points.groupby(clusters).transform("mean"),
            clusters[clusters >= 0].value_counts(),
        )
        scores["explained", method] = means.var().sum() / points.var().sum()
        scores["smallest", method] = sizes.min() / sizes.mean()
    return model, labels, pd.Series(scores)


def evaluate_confidence(
    models: Sequence[EnsembleClustering], labels: Sequence[pd.Series]
) -> tuple[float, list[tuple[float | None, float]]]:
    """Return the AUROC of belief, and (reported stability, mean Jaccard index) for each cluster."""
    has_moved, beliefs, best_indices = [], [], [[] for _ in models]
    for index, other_index in permutations(range(len(models)), 2):
        first, second = labels[index].align(labels[other_index], join="inner")
        shared = pd.crosstab(first, second)
        jaccard = shared / (np.add.outer(shared.sum(axis=1).values, shared.sum().values) - shared)
        best_indices[index].append(jaccard.max(axis=1))
        has_moved.extend(first.map(jaccard.idxmax(axis=1)) != second)
        beliefs.extend(pd.Series(models[index].belief_, labels[index].index)[first.index])
    stabilities = [
        (cluster["stability"], pd.DataFrame(indices).mean().get(cluster["cluster"], np.nan))
        for model, indices in zip(models, best_indices, strict=True)
        for cluster in model.summary_["clusters"]
    ]
    return roc_auc_score(has_moved, np.negative(beliefs)) if any(has_moved) else np.nan, stabilities


def measure_stability(
    rows: pd.DataFrame, k: int | Literal["auto"], seed_count: int, subset_count: int
) -> tuple[pd.Series, list[tuple[float | None, float]]]:
    """Return the scores by (score, method), and the stabilities of `evaluate_confidence`."""
    subsets = [rows.iloc[draw_subset(len(rows), index)] for index in range(subset_count)]
    fits = [fit_methods(subset, k, seed) for seed, subset in enumerate(subsets)]
    models, labels, fit_scores = zip(*fits, strict=True)
    scores = pd.DataFrame(fit_scores).mean()
    seed_labels = [fit_methods(rows, k, seed)[1] for seed in range(seed_count)]
    pairs = [first.align(second, join="inner") for first, second in combinations(labels, 2)]
    for method in labels[0]:
        scores["subsets", method] = np.mean(
            [adjusted_rand_score(first[method], second[method]) for first, second in pairs]
        )
        # The offset makes the outliers' label, -1, a valid index.
        scores["seeds", method] = compute_mean_pairwise_ari(
            [each[method].to_numpy() + 1 for each in seed_labels]
        )
    scores["k agrees", "auto"] = float(np.ptp([model.n_clusters_ for model in models]) <= 1)
    scores["auroc", "auto"], stabilities = evaluate_confidence(
        models, [each["auto"] for each in labels]
    )
    return scores, stabilities


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--k", default="4,5,8", help="cluster counts or auto, with commas")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--subsets", type=int, default=3)
    options = parser.parse_args()
    if options.subsets < 2:
        parser.error(f"--subsets must be at least 2, not {options.subsets}")
    warnings.simplefilter("ignore")
    runs, stabilities = {}, []
    with threadpool_limits(1):
        for name, has_categories, rows in read_tables(options.directory):
            for k in options.k.split(","):
                scores, pairs = measure_stability(
                    rows, k if k == "auto" else int(k), options.seeds, options.subsets
                )
                runs[name, "with" if has_categories else "without", k] = scores
                stabilities += pairs
    if not runs:
        parser.error(f"{options.directory} holds no Parquet or CSV table")
    table = pd.DataFrame(runs).T.rename_axis(["table", "categories", "k"]).sort_index(axis=1)
    means = table.mean().unstack()
    means["ratio"] = means["auto"] / means["k-means"]
    print(table.round(2).to_string(), means.round(3).to_string(na_rep=""), sep="\n\n")
    correlation = pd.DataFrame(stabilities, dtype=float).corr("spearman").iloc[0, 1]
    print(f"\nSpearman correlation of stability with the Jaccard index: {correlation:.3f}")


if __name__ == "__main__":
    main()
