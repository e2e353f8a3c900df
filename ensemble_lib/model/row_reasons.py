"""Each row's runner-up cluster, and the features that favour its own cluster over that one."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.numerics.distances import compute_squared_norms, split_row_blocks
from ensemble_lib.core.numerics.quantization import GRID_STEP, apply_quantized_map, quantize_values
from ensemble_lib.model.assignment.assigner import apply_metric
from ensemble_lib.model.assignment.centre_scores import CentreScores
from ensemble_lib.model.assignment.centroid_assigner import CentroidAssigner
from ensemble_lib.model.feature_model import Model

REASON_COUNT = 3


@dataclass(frozen=True)
class ReasonFinder:
    """Compares rows with the cluster centres. Clusters are indices into `Model.numbers`."""

    model: Model
    centres: Floats
    """clusters × dimensions, before the metric; 0 for an empty cluster."""
    scorer: CentreScores

    @classmethod
    def from_model(cls, model: Model) -> Self:
        baseline, metric = model.baseline, model.assigner.metric
        centres = np.zeros((model.k, baseline.centres.shape[1]))
        centres[baseline.shares > 0] = quantize_values(baseline.centres)
        scorer = CentreScores.from_centres(apply_metric(centres, metric), metric)
        intercepts = np.where(baseline.shares > 0, scorer.intercepts, np.inf)
        return cls(model, centres, replace(scorer, intercepts=intercepts))

    def find_nearest_others(self, points: Floats, clusters: Ints) -> Ints:
        """Return each row's nearest cluster but its own in `clusters`; -1 if either is lacking."""
        if isinstance(assigner := self.model.assigner, CentroidAssigner) and assigner.k > 1:
            first, second = assigner.find_candidates(points, 2).index.T
            return np.where(clusters < 0, -1, np.where(first == clusters, second, first))
        nearest = np.empty(len(points), np.intp)
        for rows in split_row_blocks(len(points), self.model.k):
            scores = self.scorer.compute_scores(points[rows])
            scores[clusters[rows], np.arange(scores.shape[1])] = np.inf
            nearest[rows] = np.where(np.isfinite(scores.min(axis=0)), scores.argmin(axis=0), -1)
        return np.where(clusters < 0, -1, nearest)

    def rank_features(
        self, values: Floats, points: Floats, clusters: Ints, runners_up: Ints
    ) -> Ints:
        """Return rows × `REASON_COUNT` indices into the encoder's coders, padded with -1.

        A feature's score is the margin that the row would lose with the runner-up's mean value.
        Only present values with a positive score are reasons.
        """
        blocks = self.model.encoder.blocks
        features = np.flatnonzero([block.weight for block in blocks])
        if self.model.transformer.geography is not None:  # both coordinates make one position
            scores = np.ones((len(points), len(features)))
        else:
            widths = [blocks[index].stop - blocks[index].start for index in features]
            starts = np.cumsum([0, *widths[:-1]])
            column_scores = self._score_columns(values, points, clusters, runners_up)
            scores = np.add.reduceat(column_scores, starts, axis=1)
        is_missing = np.logical_and.reduceat(np.isnan(values), [b.start for b in blocks], axis=1)
        scores[is_missing[:, features] | (runners_up < 0)[:, None]] = 0
        best = np.argsort(-scores, axis=1, kind="stable")[:, :REASON_COUNT]
        return np.where(np.take_along_axis(scores, best, axis=1) > 0, features[best], -1)

    def _score_columns(
        self, values: Floats, points: Floats, clusters: Ints, runners_up: Ints
    ) -> Floats:
        """Return the scores of the encoded columns of non-zero weight, before any projection."""
        transformer, directions = self.model.transformer, self.scorer.directions
        if (projection := transformer.projection) is None:
            differences = points - self.centres[runners_up]
        else:
            unprojected = replace(transformer, projection=None, origin=None, rescaling=None)
            columns = unprojected.transform(values).points
            mean_centre = self.model.baseline.shares @ self.centres
            centre_offsets = ((self.centres - mean_centre) @ projection.T)[runners_up]
            if transformer.origin is not None:  # undo the normalisation to a sphere
                radii = compute_squared_norms(
                    apply_quantized_map(columns, projection) - transformer.origin
                )
                ratios = radii / np.maximum(compute_squared_norms(points), GRID_STEP)
                centre_offsets *= np.sqrt(ratios)[:, None]
            differences = columns - self._compute_column_means() - centre_offsets
            directions = directions @ projection.T
        scores: Floats = differences * (directions[runners_up] - directions[clusters])
        return scores

    def _compute_column_means(self) -> Floats:
        """Return the fit's mean of each scaled and weighted column, from the imputer's mixture."""
        transformer = self.model.transformer
        parameters, weights = transformer.imputer_parameters, transformer.column_weights
        shares = None if parameters is None else np.exp(parameters.log_shares)
        means: Floats = np.average(transformer.imputer_means, axis=0, weights=shares)
        return means if weights is None or transformer.cosine else means * weights[weights > 0]
