"""The interface of a clustering method, and its result on the units."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ensemble_lib.clustering.consensus_functions.ensemble import Ensemble
from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.model.assignment.gaussian_classifier import GaussianClassifier
from ensemble_lib.preprocessing.features.rescaling import Rescaling
from ensemble_lib.preprocessing.sampling.coreset import Coreset


class ResampledFits(NamedTuple):
    labels: Ints
    """units × fits."""
    probabilities: Floats
    """The weight of each fit; they sum to 1."""


@dataclass(frozen=True)
class MethodResult:
    """Results on the units, to be fused for each row."""

    units: Coreset
    """The units that the results are about, already under `metric` if there is one."""
    supports: list[Floats]
    """For each result, units × k shares that sum to at most 1; all number their clusters alike."""
    fusion: str
    """'discounted' and 'paper' fuse the neighbours' results by Dempster's rule; 'votes'
    interpolates the mean of the supports, so that a row that is a unit gets that unit's own."""
    ensemble: Ensemble
    """The members that were kept, on the same units."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """For run.json. The report reads `members`, a list of {name, clusters, kept, weight or error};
    `selection`, {consensus: [{size, score}]}; and `k_choice`, {k, clear, at_limit, scores}."""
    metric: Floats | None = None
    """A quantised linear map, applied to rows before the kNN search and the classifier."""
    classifier: GaussianClassifier | None = None
    """Classifies a row directly, without its nearest units."""
    fusion_weights: tuple[float, ...] | None = None
    """The weight from 0 to 1 of each result, then of the classifier; 1 if not given."""
    keep_cores: bool = False
    """Whether a cluster with an empty core takes its highest belief as its own threshold."""
    rescaling: Rescaling | None = None
    """Applied to rows before `metric`; the model's transformer takes it over."""
    resamples: ResampledFits | None = None
    """The method's results on resamples of the rows, from which stability is measured."""


class Method(Protocol):
    """Clusters the units; `k` is between 2 and their number, or None to choose it."""

    def __call__(self, units: Coreset, k: int | None, context: FitContext) -> MethodResult: ...
