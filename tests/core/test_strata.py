import os
from operator import add

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from ensemble_lib.core import shuffle, strata
from ensemble_lib.core.errors import InputChangedError, InputError
from ensemble_lib.core.shuffle import KeyLimit
from ensemble_lib.core.strata import Strata, map_strata
from ensemble_lib.core.tables import MemoryTable
from ensemble_lib.core.tasks import ThreadRunner
from ensemble_lib.engines.local.local_table import LocalRows
from ensemble_lib.io.reading.consistency import ChecksummedRows
from ensemble_lib.preprocessing.sampling.sample import draw_sample

BY_KEY = Strata(["key"], lambda batch: batch["key"])


def create_table(sizes, frequent_key=None):
    """Return shuffled rows; half of those of `frequent_key` are equal."""
    rng = np.random.default_rng(0)
    keys = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    values = rng.normal(size=len(keys))
    values[(keys == frequent_key) & (values > 0)] = 7
    return pa.table({"key": keys, "x": values})


def create_sampler():
    """Return a closure, as Spark's workers cannot import this module."""

    def sample_stratum(_, table):
        sample = draw_sample(table, ["x"], 50, seed=1, min_rows=50)
        return sample.rows.to_pydict(), sample.weights.tolist(), sample.n_rows

    return sample_stratum


def sample_separately(table):
    return {
        key: create_sampler()(key, MemoryTable(table.filter(pc.field("key") == key)))
        for key in sorted(table["key"].drop_null().unique().to_pylist())
    }


def create_counted_rows(table, batch_rows, passes):
    def read_batches(columns):
        passes.append(columns)
        return table.select(columns).to_batches(batch_rows)

    return LocalRows(table.schema, read_batches, ThreadRunner(2))


def test_each_stratum_gets_the_sample_of_a_separate_run(engine):
    table = create_table([strata.MAX_WHOLE_ROWS + 9_000, 300, 1], frequent_key=0)
    limited = BY_KEY._replace(limit=KeyLimit(3, "Too many."))
    rows = ChecksummedRows(engine.from_arrow(table))
    assert map_strata(rows, ["x"], limited, create_sampler()) == sample_separately(table)
    assert rows.row_count == len(table)


@pytest.mark.parametrize(("frequent_key", "expected_passes"), [(None, 1), (3, 1), (1, 2)])
@pytest.mark.parametrize("batch_rows", [170, 5_000])
def test_strata_share_their_passes(monkeypatch, batch_rows, frequent_key, expected_passes):
    monkeypatch.setattr(strata, "MAX_WHOLE_ROWS", 500)
    monkeypatch.setattr(strata, "SPLIT_BYTES", 1)
    monkeypatch.setattr(strata, "BUFFER_BYTES", 12 << 20)
    table, passes = create_table([4_000, 2_000, 501, 400, 2], frequent_key), []
    rows = create_counted_rows(table, batch_rows, passes)
    assert map_strata(rows, ["x"], BY_KEY, create_sampler()) == sample_separately(table)
    assert len(passes) == expected_passes


def test_a_null_key_drops_its_row_in_memory():
    table = pa.table({"key": ["b", None, "a", "b"], "x": [1.0, 2.0, 3.0, 4.0]})
    results = map_strata(MemoryTable(table), ["x"], BY_KEY, create_sampler())
    assert list(results.items()) == list(sample_separately(table).items())


def test_too_many_strata_raise_before_any_task():
    table = pa.table({"key": [0, 0, 1, 1, 2, 2], "x": np.arange(6.0)})
    limited = BY_KEY._replace(limit=KeyLimit(2, "Too many."))
    with pytest.raises(InputError, match="Too many"):
        map_strata(create_counted_rows(table, 2, []), ["x"], limited, lambda *_: 1 / 0)


def test_a_changed_input_is_detected():
    table = create_table([5, 5])
    rows = ChecksummedRows(create_counted_rows(table, 4, []), {"x": np.array([9.0, 9, 0, 0])})
    with pytest.raises(InputChangedError):
        map_strata(rows, ["x"], BY_KEY, create_sampler())


def test_many_tasks_that_hold_the_gil_run_in_processes(monkeypatch):
    monkeypatch.setattr(shuffle, "MIN_KEYS_PER_PROCESS", 2)
    rows = create_counted_rows(create_table([5, 4, 3, 2]), 4, [])

    def count_rows(_, table):
        return table.summarise(["x"], lambda batches: sum(map(len, batches)), add), os.getpid()

    results = map_strata(rows, ["x"], BY_KEY, count_rows, holds_gil=True)
    row_counts, process_ids = zip(*results.values(), strict=True)
    assert row_counts == (5, 4, 3, 2) and os.getpid() not in process_ids
    assert not any(map(psutil.pid_exists, process_ids))
