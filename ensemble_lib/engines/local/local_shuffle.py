"""The local engine's shuffle, which spills to a temporary file."""

import pickle
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from tempfile import SpooledTemporaryFile
from typing import Any

from ensemble_lib.core.shuffle import Shuffle, reduce_keys
from ensemble_lib.core.tables import Table
from ensemble_lib.core.tasks import ThreadRunner
from ensemble_lib.engines.rows import Batches

MAX_MEMORY_BYTES = 256 << 20


def run_local_shuffle(table: Table, shuffle: Shuffle, runner: ThreadRunner) -> dict[Any, Any]:
    """As `ShufflingTable.run_shuffle`, for a table whose passes run in this process."""
    extents: dict[Any, list[tuple[int, int]]] = defaultdict(list)  # offsets and lengths
    lock = threading.Lock()
    with SpooledTemporaryFile(MAX_MEMORY_BYTES) as file:

        def write_values(batches: Batches) -> None:
            for key, value in shuffle.emit(batches):
                pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
                with lock:
                    extents[key].append((file.tell(), file.write(pickled)))

        def read_values(key: Any) -> Iterator[Any]:
            for offset, length in extents[key]:
                with lock:
                    file.seek(offset)
                    pickled = file.read(length)
                yield pickle.loads(pickled)

        table.summarise(shuffle.columns, write_values, lambda *_: None)
        if shuffle.key_limit:
            shuffle.key_limit.check_count(len(extents))
        # The largest tasks start first, so that none of them is left to run alone at the end.
        sizes = {key: sum(length for _, length in extents[key]) for key in extents}
        keys = sorted(sizes, key=sizes.__getitem__, reverse=True)
        # Another process would get all of a key's values at once.
        streamed = [key for key in keys if sizes[key] > MAX_MEMORY_BYTES]
        results = reduce_keys(replace(shuffle, holds_gil=False), streamed, read_values, runner)
        return results | reduce_keys(shuffle, keys[len(streamed) :], read_values, runner)
