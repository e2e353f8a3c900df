"""Keywords and examples of each cluster, from a text feature in the fit's sample."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.tables import rebatch_rows
from ensemble_lib.fitting.fit_result import Fit
from ensemble_lib.preprocessing.features.candidate_columns import extract_field, find_column
from ensemble_lib.preprocessing.features.texts import TextCoder
from ensemble_lib.reporting.explanation.column_summaries import ColumnSummary
from ensemble_lib.reporting.explanation.keywords import Topic, extract_topics
from ensemble_lib.reporting.explanation.records import MIN_DESCRIBED_ROWS

MIN_ROWS, ROWS_PER_CLUSTER = 10_000, 100
"""The rows of the sample that are assigned again to find their clusters."""


def extract_feature_topics(fit: Fit) -> dict[int, Topic]:
    """Return the highest-weighted text feature's topic by cluster index, but for tiny clusters."""
    model = fit.model
    coders = [one for one in model.encoder.coders if isinstance(one, TextCoder) and one.weight]
    if not coders:
        return {}
    coder = max(coders, key=lambda one: one.weight)
    rows = fit.sample.rows[: max(MIN_ROWS, ROWS_PER_CLUSTER * model.k)]  # they are in random order
    assigned = pa.Table.from_batches(map(model.assign, rebatch_rows(rows.to_batches())))
    indices = pc.index_in(assigned["cluster"], pa.array(model.numbers, pa.int32()))
    groups = indices.fill_null(model.k).to_numpy().astype(np.intp)
    column = rows[find_column(coder.column, rows.column_names)]
    texts = extract_field(column, coder.column, coder.path)
    core = assigned["core"].to_numpy()
    summary = ColumnSummary.from_column(texts, groups, core, model.k + 1, coder.missing)
    assert summary.text_sample
    sizes = summary.value_sizes.rows
    topics = extract_topics(summary.text_sample, sizes)
    return {index: topics[index] for index in range(model.k) if sizes[index] >= MIN_DESCRIBED_ROWS}
