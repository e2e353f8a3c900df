"""The ARI of `--text` on labelled texts, with the true k and without.

    python scripts/benchmarks/texts.py DIRECTORY [TEXT_MODEL]

DIRECTORY holds Parquet files with the columns `text` and `label`. The label -1 is not scored.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score

import ensemble_lib as el
from ensemble_lib.core.settings.column_settings import ColumnSettings


def score_texts(path: Path, text_model: str) -> list[float]:
    """Return the ARI with the true k and with k chosen automatically."""
    rows = pd.read_parquet(path, columns=["text", "label"])
    labels = rows.pop("label")
    is_scored = labels >= 0
    scores = []
    for k in (labels[is_scored].nunique(), "auto"):
        clusters = el.cluster(rows, k=k, text="text", text_model=text_model).assignments["cluster"]
        scores.append(adjusted_rand_score(labels[is_scored], clusters[is_scored].fillna(-1)))
    return scores


if __name__ == "__main__":
    directory, text_model, *_ = *sys.argv[1:], ColumnSettings().text_model
    paths = sorted(Path(directory).glob("*.parquet"))
    results = {path.stem: score_texts(path, text_model) for path in paths}
    results["mean"] = np.mean(list(results.values()), axis=0).tolist()
    print(pd.DataFrame(results, ["with k", "without k"]).T.round(3))
