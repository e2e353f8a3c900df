"""Fit and print the default method's `INDEX_WEIGHTS`, `MARGIN_OFFSET` and `COUNT_INDEX_WEIGHTS`.

    python scripts/fit_weights.py SETS [TABLES] [--cache DIRECTORY] [--jobs 2]

SETS is as for benchmarks/quality.py, and the unlabelled TABLES as for benchmarks/steadiness.py;
generated tables are added to both. Round the results and copy them to candidate_scoring.py and
count_search.py in clustering/selection/. A coefficient that is 0 there stays 0.
Empty the cache when candidate generators or indices change.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
from joblib import Memory, Parallel, delayed, parallel_config
from scipy.optimize import minimize
from scipy.special import expit, softmax

from ensemble_lib import Members, Recipe
from ensemble_lib.clustering.methods.auto import method
from ensemble_lib.clustering.methods.auto.candidate_fusion import fuse_candidates
from ensemble_lib.clustering.methods.auto.candidates import RESAMPLE_COUNT
from ensemble_lib.clustering.selection import count_search
from ensemble_lib.clustering.selection.candidate_scoring import INDEX_WEIGHTS
from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.contingency_scores import compute_ari
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.core.tables import MemoryTable
from ensemble_lib.core.tasks import SERIAL, limit_to_one_thread
from ensemble_lib.fitting import pipeline
from ensemble_lib.preprocessing.features.preparation import transform_batch
from ensemble_lib.preprocessing.sampling.coreset import Coreset

sys.path.append(str(Path(__file__).parent / "benchmarks"))
import quality_generated as generated
import steadiness

L2_PENALTY = 1e-5
"""On the weights of the standardised indices; it determines the scale of the log-odds."""
INSTABILITY_WEIGHT = 2
GROUP_WEIGHTS = {
    "real": 1.5,
    "tables": 1,
    "shapes": 0.7,
    "generated shapes": 1.3,
    "generated tables": 0.6,
    "generated mixed": 0.5,
    "generated lopsided": 0.6,
    "unlabelled": 0.9,
    "generated unlabelled": 0.4,
}
"""Each group's total weight among the labelled or the unlabelled tables; 1 if it is not listed."""
UNLABELLED_KS = (4, 5, 8)


class Dataset(NamedTuple):
    group: str
    k: int
    rows: pd.DataFrame


class Candidates(NamedTuple):
    """One table's candidate clusterings of a subsample of its rows."""

    group: str
    index_values: Floats
    """candidates × indices."""
    labels: Ints
    """points × candidates."""
    weights: Floats
    nearest_points: Ints
    """For each row that has a class."""
    classes: Ints
    """Empty for an unlabelled table."""
    segments: Ints | None = None
    """The segmentation's labels; None for the candidates of a count search."""

    def compute_class_ari(self, labels: Ints) -> float:
        """Return the ARI between the rows' classes and the `labels` of their nearest points."""
        return compute_ari(self.classes, labels[self.nearest_points])

    def compute_score_offsets(self) -> Floats:
        """Return -inf for each candidate that is excluded for too few clusters, and else 0."""
        counts = np.array([len(np.unique(column)) for column in self.labels.T])
        return np.where((counts == counts.max()) | (self.segments is None), 0, -np.inf)


def generate_datasets(labelled: Path, unlabelled: Path | None) -> Iterator[Dataset]:
    """Yield the stored and generated tables; a labelled one has the column `label`."""
    manifest = pd.read_csv(labelled / "MANIFEST.csv")[["name", "group"]].to_numpy()
    for _, group, rows in (
        *((name, group, pd.read_parquet(labelled / f"{name}.parquet")) for name, group in manifest),
        *generated.generate_labelled_sets(range(6)),
        *generated.generate_mixed_sets(range(20)),
        *generated.generate_imbalanced_sets(),
    ):
        yield Dataset(group, rows["label"][rows["label"] >= 0].nunique(), rows)
    for *_, rows in steadiness.read_tables(unlabelled) if unlabelled else ():
        features = rows.drop(columns="label", errors="ignore")
        yield from (Dataset("unlabelled", k, features) for k in UNLABELLED_KS)
    unclustered = (
        *generated.generate_unclustered_tables(range(24)),
        *generated.generate_narrow_unclustered_tables(),
    )
    for index, rows in enumerate(unclustered):
        yield Dataset("generated unlabelled", 3 + index % 6, rows)


def prepare_method_inputs(dataset: Dataset) -> tuple[Coreset, FitContext, Floats]:
    """Return the coreset and context that a method receives, and the transformed rows."""
    features = dataset.rows.drop(columns="label", errors="ignore")
    table = pa.Table.from_pandas(features, preserve_index=False).combine_chunks()
    recipe = mock.Mock(wraps=Recipe([Members("kmeans", 1, "k")], consensus=["voting"]))
    settings = FitSettings(k=dataset.k), ColumnSettings()
    fit = pipeline.fit(MemoryTable(table, SERIAL), *settings, SERIAL, Progress(), recipe=recipe)
    units, _, context = recipe.call_args_list[0].args
    rows, _ = transform_batch(fit.model.encoder, fit.model.transformer, table.to_batches()[0])
    return units, context, rows.points


def collect_candidates(dataset: Dataset) -> tuple[Candidates | None, Candidates | None]:
    """Return the ensemble's candidates, if it runs, and the count search's, if there are labels."""
    units, context, rows = prepare_method_inputs(dataset)
    classes = np.asarray(dataset.rows.get("label", np.full(len(rows), -1)))
    evaluate_ensemble, draw_subsample = method.evaluate_ensemble, count_search.draw_subsample
    ensemble, counts, subsamples = None, None, []

    def build_candidates(subsample, index_values, labels, segments=None) -> Candidates:
        points, weights = subsample
        nearest = find_nearest(rows, points).index[classes >= 0, 0]
        return Candidates(
            dataset.group, index_values, labels, weights, nearest, classes[classes >= 0], segments
        )

    def record_evidence(subsample, row_counts, baseline, *arguments) -> method.EnsembleEvidence:
        nonlocal ensemble
        evidence = evaluate_ensemble(subsample, row_counts, baseline, *arguments)
        values, labels = evidence.scores.index_values, np.hstack(evidence.labels)
        ensemble = build_candidates(subsample, values, labels, baseline.labels)
        return evidence

    def record_subsample(*arguments) -> tuple[Floats, Floats]:
        subsamples.append(draw_subsample(*arguments))
        return subsamples[-1]

    with (
        limit_to_one_thread(),
        mock.patch.multiple(
            method,
            evaluate_ensemble=record_evidence,
            MIN_SCREENING_MARGIN=-np.inf,
            MIN_CONFIRMING_CANDIDATES=np.inf,
        ),
        mock.patch.object(count_search, "draw_subsample", record_subsample),
    ):
        method.fit_auto(units, dataset.k, context)
        if "label" in dataset.rows:
            found = count_search.search_cluster_counts(units, np.random.default_rng(0)).candidates
            values = np.array([item.index_values for item in found])
            labels = np.column_stack([item.labels for item in found])
            counts = build_candidates(subsamples[0], values, labels)
    return ensemble, counts


def collect_all_candidates(datasets: list[Dataset]) -> list[list[Candidates]]:
    """Return the ensembles' candidates, then the count searches'."""
    pairs = Parallel()(map(delayed(collect_candidates), datasets))
    return [[item for item in items if item is not None] for items in zip(*pairs, strict=True)]


def compute_table_shares(tables: list[Candidates]) -> Floats:
    """Return each table's part of its group's weight; the parts sum to 1."""
    groups = [table.group for table in tables]
    shares = np.array([GROUP_WEIGHTS.get(group, 1) / groups.count(group) for group in groups])
    return shares / shares.sum()


def maximise_objective(objective: Callable[[Floats], float], weight_count: int) -> Floats:
    """Return the weights that maximise `objective` less the L2 penalty."""

    def compute_loss(weights: Floats) -> float:
        return L2_PENALTY * weights @ weights - objective(weights)

    return minimize(compute_loss, np.zeros(weight_count), method="L-BFGS-B", tol=1e-10).x


def fit_ranking_weights(tables: list[Candidates], current: Floats) -> Floats:
    """Maximise the expected ARI of a softmax over each labelled table's candidates."""
    differences = [table.index_values - table.index_values[0] for table in tables]
    scale = np.sqrt((np.vstack(differences) ** 2).mean(axis=0))
    factors = np.divide(current != 0, scale, out=np.zeros(len(scale)), where=scale > 1e-9)
    offsets = [table.compute_score_offsets() for table in tables]
    aris = [list(map(table.compute_class_ari, table.labels.T)) for table in tables]
    shares = compute_table_shares(tables)

    def compute_expected_ari(weights: Floats) -> float:
        return shares @ [
            softmax(values @ (weights * factors) + offset) @ ari
            for values, offset, ari in zip(differences, offsets, aris, strict=True)
        ]

    return maximise_objective(compute_expected_ari, len(factors)) * factors


def measure_ensemble(table: Candidates, ranking: Floats) -> tuple[Floats, float, float]:
    """Return the odds-weighted index values, and the two factors of the margin's objective.

    With P the probability of a positive margin, they are the gain per P and the cost per 2P(1 - P).
    """
    scores = table.index_values @ ranking + table.compute_score_offsets()
    odds = np.exp(scores - scores.max())
    values = np.average(table.index_values, axis=0, weights=odds)
    fused = fuse_candidates(table.labels, odds, table.weights).argmax(axis=1)
    if len(table.classes):
        return values, table.compute_class_ari(fused) - table.compute_class_ari(table.segments), 0
    fits = np.split(np.arange(len(scores)), RESAMPLE_COUNT + 1)
    best = [table.labels[:, fit[scores[fit].argmax()]] for fit in fits[1:]]
    resample_ari = steadiness.compute_mean_pairwise_ari(best)
    return values, resample_ari - 1, 1 - compute_ari(fused, table.segments)


def fit_margin_weights(
    labelled: list[Candidates], unlabelled: list[Candidates], ranking: Floats, current: Floats
) -> tuple[Floats, float]:
    """Maximise the expected ARI gain on `labelled` less the instability on `unlabelled`.

    Return the margin's weights and offset.
    """
    measures = [measure_ensemble(table, ranking) for table in labelled + unlabelled]
    values, gains, switch_costs = map(np.array, zip(*measures, strict=True))
    shares = np.append(
        compute_table_shares(labelled), INSTABILITY_WEIGHT * compute_table_shares(unlabelled)
    )
    mean, scale = values.mean(axis=0), values.std(axis=0)
    factors = np.divide(current != 0, scale, out=np.zeros(len(scale)), where=scale > 1e-9)

    def compute_expected_gain(weights: Floats) -> float:
        probability = expit((values - mean) @ (weights[:-1] * factors) + weights[-1])
        return shares @ (probability * (gains - 2 * (1 - probability) * switch_costs))

    solution = maximise_objective(compute_expected_gain, len(factors) + 1)
    weights = solution[:-1] * factors
    return weights, float(solution[-1] - weights @ mean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sets", type=Path)
    parser.add_argument("tables", type=Path, nargs="?")
    parser.add_argument("--cache", type=Path, help="a directory for the candidates")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    options = parser.parse_args()
    datasets = list(generate_datasets(options.sets, options.tables))
    with parallel_config(n_jobs=options.jobs):
        tables, searches = Memory(options.cache, verbose=0).cache(collect_all_candidates)(datasets)
    labelled = [table for table in tables if len(table.classes)]
    unlabelled = [table for table in tables if not len(table.classes)]
    current_ranking, current_margin = np.transpose(list(INDEX_WEIGHTS.values()))
    ranking = fit_ranking_weights(labelled, current_ranking)
    margin, offset = fit_margin_weights(labelled, unlabelled, ranking, current_margin)
    weights = pd.DataFrame({"ranking": ranking, "margin": margin}, list(INDEX_WEIGHTS))
    print(f"INDEX_WEIGHTS\n{weights.round(1)}\n\nMARGIN_OFFSET {offset:.1f}\n")
    count_weights = pd.Series(count_search.COUNT_INDEX_WEIGHTS, dtype=float)
    count_weights[:] = fit_ranking_weights(searches, count_weights.to_numpy())
    print(f"COUNT_INDEX_WEIGHTS\n{count_weights.round(1).to_string()}")


if __name__ == "__main__":
    main()
