"""Tokenisers, which turn texts into a sparse matrix of texts × tokens."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.arrays import Ints
from ensemble_lib.core.dependencies import import_text_module
from ensemble_lib.core.serialization import stored
from ensemble_lib.preprocessing.sampling.hashing import Hashes, hash_strings

UNSPACED_CHARACTER = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
"""A character of a script that has no spaces between its words."""
STEM_LENGTH = 5
"""Words are cut to this many characters, which joins most inflections in many languages."""
MAX_STEMS = 1 << 14
MAX_TOKENS_PER_TEXT = 512


@stored("stem_tokeniser")
@dataclass(frozen=True)
class StemTokeniser:
    """Finds the word stems that the fit saw. It needs no pretrained model."""

    hashes: Hashes
    """Sorted. A model holds hashes, so that it shows no rare word."""

    @classmethod
    def fit(cls, texts: pa.Array) -> Self:
        """Keep the `MAX_STEMS` commonest stems that are in several `texts`; all, if none is."""
        hashes, indices, offsets = _hash_stems(texts)
        hashes, merged_indices = np.unique(hashes, return_inverse=True)
        counts = _build_count_matrix(merged_indices[indices], offsets, len(hashes))
        text_counts = np.bincount(counts.indices, minlength=len(hashes))
        ranked = np.argsort(-text_counts, kind="stable")[:MAX_STEMS]
        shared = ranked[text_counts[ranked] > 1]
        return cls(np.sort(hashes[shared if len(shared) else ranked]))

    def count_tokens(self, texts: pa.Array) -> Any:
        """Return a CSR matrix with 1 for each stem that a text contains."""
        hashes, indices, offsets = _hash_stems(texts)
        tokens = pc.index_in(pa.array(hashes), pa.array(self.hashes)).fill_null(-1).to_numpy()
        is_known = tokens[indices] >= 0
        offsets = np.append(0, np.cumsum(is_known))[offsets]
        return _build_count_matrix(tokens[indices][is_known], offsets, len(self.hashes)).sign()


@stored("subword_tokeniser")
@dataclass(frozen=True)
class SubwordTokeniser:
    """The tokeniser of a model2vec model."""

    definition: str
    """The content of its tokenizer.json."""

    def count_tokens(self, texts: pa.Array) -> Any:
        """Return a CSR matrix of the token counts of each text."""
        tokeniser = _load_subword_tokeniser(self.definition)
        tokens, offsets = tokeniser.tokenize(texts.to_pylist(), MAX_TOKENS_PER_TEXT)
        return _build_count_matrix(tokens, offsets, tokeniser.vocab_size)


@lru_cache(maxsize=2)  # not an attribute, as the model is pickled for Spark's tasks
def _load_subword_tokeniser(definition: str) -> Any:
    return import_text_module("model2vec_rs").Tokenizer.from_str(definition)


def _hash_stems(texts: pa.Array) -> tuple[Hashes, Ints, Ints]:
    """Return the hash of each distinct word's stem, each word's index, and each text's offset."""
    spaced = pc.replace_substring_regex(pc.utf8_lower(texts), r"[^\pL\pN\pM ]+", " ")
    if not pc.all(pc.string_is_ascii(spaced)).as_py():
        spaced = pc.replace_substring_regex(spaced, UNSPACED_CHARACTER, r" \0 ")
    lists = pc.ascii_split_whitespace(spaced)
    is_word = pc.binary_length(lists.flatten()).to_numpy() > 0
    words = lists.flatten().filter(is_word).dictionary_encode()
    stems = pc.utf8_slice_codeunits(words.dictionary, 0, STEM_LENGTH)
    offsets = np.append(0, np.cumsum(is_word))[lists.offsets.to_numpy()]
    return hash_strings(stems), words.indices.to_numpy(), offsets


def _build_count_matrix(tokens: Ints, offsets: Ints, token_count: int) -> Any:
    """Return a CSR matrix with sorted indices; text i has the `tokens` from `offsets[i]` on."""
    from scipy.sparse import csr_array

    entries = np.ones(len(tokens), np.float32), np.array(tokens), np.array(offsets)
    counts = csr_array(entries, shape=(len(offsets) - 1, token_count))
    counts.sum_duplicates()
    return counts
