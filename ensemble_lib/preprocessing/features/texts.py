"""Free text, which is encoded as the direction of the sum of its tokens' vectors.

The vectors come from a pretrained static model, or from latent semantic analysis of TF-IDF. Each is
then moved towards the mean of the sampled texts that contain its token, so that words which share
a subject in this table become similar.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Bools, Floats
from ensemble_lib.core.arrow_values import (
    MAX_DOCUMENT_LENGTH,
    factorise_column,
    to_decoded_array,
    truncate_text,
)
from ensemble_lib.core.errors import InsufficientDataError
from ensemble_lib.core.numerics.distances import split_row_blocks
from ensemble_lib.core.serialization import stored
from ensemble_lib.core.settings.column_settings import TFIDF
from ensemble_lib.preprocessing.features.coders import Coder, FeatureKind, format_levels
from ensemble_lib.preprocessing.features.text_models import load_text_model
from ensemble_lib.preprocessing.features.text_tokens import StemTokeniser, SubwordTokeniser

WIDTH = 128
MAX_FITTED_TEXTS = 20_000
CONTEXT_WEIGHT = 2
"""The weight of a token's context, beside 1 for its pretrained vector."""
CONTEXT_PRIOR_COUNT = 3
"""The context of a token in this many texts is shrunk by half."""
_CACHE_CELLS = 1 << 15


@stored("text_coder")
@dataclass(frozen=True)
class TextCoder(Coder):
    """A unit vector for each text. It holds all that encoding needs, so it downloads nothing."""

    model_name: str
    """The `text_model` setting."""
    tokeniser: StemTokeniser | SubwordTokeniser
    vectors: Floats
    """tokens × at most `WIDTH` principal components, as 16-bit floats."""
    kind: ClassVar[FeatureKind] = "text"
    accepted_types = ("text", "number")  # pandas reads an empty column as numbers

    @classmethod
    def fit(cls, name: str, cells: pa.Array, model_name: str, missing: tuple[str, ...]) -> Self:
        """Fit token vectors to the distinct `cells`; raise InputError if they have no word."""
        texts = _read_texts(cells, missing)[0].unique()[:MAX_FITTED_TEXTS]
        tokeniser, pretrained = (
            (StemTokeniser.fit(texts), None) if model_name == TFIDF else load_text_model(model_name)
        )
        counts = tokeniser.count_tokens(texts)
        if not counts.nnz:
            raise InsufficientDataError(
                f"Column {name!r} has no words, so it cannot be read as text."
            )
        counts = counts[np.diff(counts.indptr) > 0]
        if pretrained is None:
            vectors = _fit_tfidf_vectors(counts)
        else:
            lengths = np.linalg.norm(pretrained, axis=1, keepdims=True)  # the model's word weights
            contexts = _compute_contexts(counts, counts @ pretrained)
            vectors = pretrained + CONTEXT_WEIGHT * lengths * contexts
        vectors = vectors @ _fit_axes(_normalise_rows(counts @ vectors))
        vectors /= np.abs(vectors).max() or 1
        return cls(name, model_name, tokeniser, vectors.astype(np.float16), missing=missing)

    @property
    def names(self) -> list[str]:
        return [f"{self.name}[component {index}]" for index in range(self.vectors.shape[1])]

    def encode_into(self, column: pa.Array, out: Floats) -> None:
        """Write the unit vectors into `out`; a text without a known token is missing."""
        cells, indices = factorise_column(column)
        texts, is_present = _read_texts(cells, self.missing)
        counts = self.tokeniser.count_tokens(texts)
        used = np.flatnonzero(np.bincount(counts.indices))
        # The sparse product sums each row in token order, so batching has no effect.
        points = np.full((len(cells), out.shape[1]), np.nan, np.float32)
        points[is_present] = _normalise_rows(
            counts[:, used] @ self.vectors[used].astype(np.float32)
        )
        points[~points.any(axis=1)] = np.nan
        for rows in split_row_blocks(len(out), out.shape[1], _CACHE_CELLS):
            out[rows] = points[indices[rows]]


def _read_texts(cells: pa.Array, missing: tuple[str, ...]) -> tuple[pa.Array, Bools]:
    """Return the truncated texts that are not missing, and their mask among `cells`."""
    cells = to_decoded_array(cells).cast(pa.large_string())
    is_present = ~format_levels(cells, missing)[1]
    return truncate_text(cells.filter(is_present), MAX_DOCUMENT_LENGTH), is_present


def _fit_tfidf_vectors(counts: Any) -> Floats:
    """Return each stem's context under latent semantic analysis, times its inverse frequency."""
    text_counts = np.bincount(counts.indices, minlength=counts.shape[1])
    weights = np.log((counts.shape[0] + 1) / text_counts).astype(np.float32)
    weighted = counts * weights
    weighted = (weighted / np.sqrt((weighted**2).sum(axis=1))[:, None]).tocsr()
    return weights[:, None] * _compute_contexts(counts, weighted @ _fit_axes(weighted))


def _compute_contexts(counts: Any, points: Floats) -> Floats:
    """Return, for each token, the shrunk mean direction of the `points` of its texts."""
    directions, occurs = _normalise_rows(points), counts.sign().T
    # Not quite the mean, so that texts which are all alike keep a direction.
    directions -= directions.sum(axis=0) / (len(directions) + 1)
    return occurs @ directions / (occurs.sum(axis=1)[:, None] + CONTEXT_PRIOR_COUNT)


def _fit_axes(matrix: Any) -> Floats:
    """Return up to `WIDTH` leading right singular vectors of a dense or sparse matrix."""
    from sklearn.utils.extmath import randomized_svd

    width = min(WIDTH, *matrix.shape)
    if isinstance(matrix, np.ndarray):  # it is narrow, so its Gram matrix is far faster
        return np.linalg.eigh(matrix.T @ matrix)[1][:, ::-1][:, :width]
    return randomized_svd(matrix, width, n_iter=4, random_state=0)[2].T


def _normalise_rows(points: Floats) -> Floats:
    """Scale each non-zero row to unit norm."""
    norms = np.sqrt(np.square(points, order="C").sum(axis=1, keepdims=True))
    return points / np.where(norms > 0, norms, 1)
