"""The ensemble's candidate clusterings: of all rows of a subsample, and of resamples of them."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ensemble_lib.clustering.consensus_functions.graph_cuts import run_lwgp
from ensemble_lib.clustering.members import families
from ensemble_lib.clustering.members.families import Clusterer, MemberInputs
from ensemble_lib.clustering.members.generation import GeneratedMembers
from ensemble_lib.clustering.members.mixture import compute_whitening
from ensemble_lib.clustering.selection.feature_relevance import (
    ColumnRelevance,
    compute_column_relevance,
)
from ensemble_lib.clustering.selection.validity_indices import compute_dimension_discount
from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.groups import renumber_labels
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.preprocessing.sampling.subsample import (
    CANDIDATE_RESAMPLE_SHARE,
    draw_kept_shares,
)
from ensemble_lib.preprocessing.sampling.weighted_points import WeightedPoints

SINGLE_CLUSTERERS: dict[str, Clusterer] = {
    "communities": families.find_communities,
    "merged mixture": families.cluster_by_merged_mixture,
    "density tree": partial(families.cut_density_tree, 1),
    "small-cluster tree": partial(families.cut_density_tree, 0.3),
}
"""Each gives one candidate in each round."""
CONSENSUS_MEMBERS = {
    "consensus": families.MIXTURE_TYPES + families.SPECTRAL_TYPES,
    "mixture consensus": families.MIXTURE_TYPES,
}
"""The LWGP consensus of each of these groups of member types is a candidate in each round."""
CLUSTER_COUNT_STEPS = 3
"""The number of cluster counts, from k to 2k + 1, among a round's members."""
RESAMPLE_COUNT = 2


class Round(NamedTuple):
    """The members and candidates under one metric."""

    metric: Floats
    """The linear map of the relevant columns."""
    inputs: MemberInputs
    members: GeneratedMembers
    candidates: dict[str, Ints]


class EnsembleFit(NamedTuple):
    view: WeightedPoints
    """The points in all their columns."""
    columns: ColumnRelevance
    rounds: list[Round]

    @property
    def candidates(self) -> dict[str, Ints]:
        """The labels of all rounds' candidates, by their name and the round's number."""
        return {
            f"{name} {number}": labels
            for number, round_ in enumerate(self.rounds, 1)
            for name, labels in round_.candidates.items()
        }


def run_first_round(
    view: WeightedPoints, k: int, rng: np.random.Generator, context: FitContext
) -> EnsembleFit:
    """Weight the columns by relevance, and generate members and candidates on them."""
    columns = compute_column_relevance(view)
    metric = np.eye(columns.matrix.shape[1])
    relevant = view.apply_linear_map(columns.matrix)
    return EnsembleFit(view, columns, [_run_round(relevant, metric, k, rng, context)])


def run_second_round(
    fit: EnsembleFit, k: int, rng: np.random.Generator, context: FitContext
) -> EnsembleFit:
    """Return `fit` with a round in the metric that makes the first round's clusters spherical.

    In few dimensions the communities count most, as the members are round in any metric.
    """
    first = fit.rounds[0]
    view = first.inputs.view
    members, share = (
        families.select_members_by_type(first.members),
        compute_dimension_discount(view),
    )
    labels = np.column_stack([first.candidates["communities"], members.labels])
    shares = np.append(share, np.full(members.n_members, (1 - share) / members.n_members))
    metric = compute_whitening(view, labels, shares=shares)
    second = _run_round(view, metric, k, rng, context)
    return fit._replace(rounds=[first, second])


def fit_resamples(
    view: WeightedPoints, row_counts: Floats, k: int, context: FitContext
) -> list[Ints]:
    """Repeat both rounds on resamples, as parallel tasks; return points × candidates for each.

    `row_counts` is the number of rows that each point stands for in resampling.
    """
    seeds = context.create_seeds("resamples", RESAMPLE_COUNT)
    return context.runner.map(_fit_resample, seeds, (view, row_counts, k), "generate")


def _fit_resample(shared: tuple[WeightedPoints, Floats, int], seed: int) -> Ints:
    """Return points × candidates from one resample; an omitted point joins its nearest one."""
    (view, row_counts, k), rng = shared, np.random.default_rng(seed)
    weights = view.weights * draw_kept_shares(row_counts, CANDIDATE_RESAMPLE_SHARE, k + 1, rng)
    kept, context = weights > 0, FitContext()
    resample = view.select_rows(np.flatnonzero(kept), weights[kept])
    fit = run_second_round(run_first_round(resample, k, rng, context), k, rng, context)
    labels, donors = [], np.cumsum(kept) - 1
    for round_ in fit.rounds:
        points = view.points @ fit.columns.matrix @ round_.metric
        donors[~kept] = find_nearest(points[~kept], points[kept]).index[:, 0]
        labels += [candidate[donors] for candidate in round_.candidates.values()]
    return np.column_stack(labels)


def _run_round(
    view: WeightedPoints,
    metric: Floats,
    k: int,
    rng: np.random.Generator,
    context: FitContext,
) -> Round:
    """Generate the members and candidates of `view` under `metric`."""
    inputs = families.build_member_inputs(view.apply_linear_map(metric), 2 * k + 1)
    counts = np.linspace(k, 2 * k + 1, CLUSTER_COUNT_STEPS)
    members = families.generate_family_members(inputs, counts, SINGLE_CLUSTERERS, rng, context)
    candidates = dict(zip(SINGLE_CLUSTERERS, members.ensemble.labels.T, strict=False))
    for name, member_types in CONSENSUS_MEMBERS.items():
        ensemble = families.select_members_by_type(members, member_types)
        candidates[name] = renumber_labels(run_lwgp(ensemble, k, rng, context.runner))
    return Round(metric, inputs, members, candidates)
