"""Loading of a pretrained model2vec model from a directory or from the Hugging Face hub."""

from pathlib import Path

import numpy as np

from ensemble_lib.core.arrays import Floats
from ensemble_lib.core.dependencies import import_text_module
from ensemble_lib.core.errors import InputError
from ensemble_lib.preprocessing.features.text_tokens import SubwordTokeniser

_FILE_NAMES = ("config.json", "tokenizer.json", "model.safetensors")


def load_text_model(name: str) -> tuple[SubwordTokeniser, Floats]:
    """Return the tokeniser and the vector of each token; raise InputError if loading fails."""
    model2vec = import_text_module("model2vec")
    try:
        directory = Path(name).expanduser()
        if not directory.is_dir():
            if name.startswith(("/", ".", "~")):
                raise FileNotFoundError("no such directory")
            directory = _fetch_model(name)
        model = model2vec.StaticModel.from_pretrained(directory)
    except Exception as error:  # the hub, the tokeniser and safetensors share no base class
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise InputError(
            f"Cannot load the --text-model {name!r}: {cause}. Give the hub name or the directory "
            "of a model2vec model, or 'tfidf', which needs no download."
        ) from error
    vectors = model.embedding.astype(np.float32)
    if model.token_mapping is not None:
        vectors = vectors[model.token_mapping]
    if model.weights is not None:
        vectors *= model.weights[:, None]
    return SubwordTokeniser(model.tokenizer.to_str()), vectors


def _fetch_model(name: str) -> Path:
    """Return the hub model's directory in the local cache; only a first use needs the network."""
    hub = import_text_module("huggingface_hub")
    paths = [hub.try_to_load_from_cache(name, file_name) for file_name in _FILE_NAMES]
    if not all(isinstance(path, str) for path in paths):
        paths = [hub.hf_hub_download(name, file_name) for file_name in _FILE_NAMES]
    return Path(paths[0]).parent
