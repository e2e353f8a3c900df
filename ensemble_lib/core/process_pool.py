"""Worker processes for many tasks that hold the GIL, which threads would only contend for."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ensemble_lib.core.tasks import limit_to_one_thread

IDLE_TIMEOUT_SECONDS = 60
"""Ends the workers of a parent process that was killed."""
_worker_state: dict[str, Callable[..., Any]] = {}


@contextmanager
def offload_to_processes(
    function: Callable[..., Any], process_count: int
) -> Iterator[Callable[..., Any]]:
    """Yield a thread-safe callable that runs `function` in one of `process_count` processes.

    `function` is sent once to each. It runs in the calling thread if no process can be started.
    """
    # Unlike multiprocessing, loky pickles closures and needs no `__main__` guard in user code.
    from joblib.externals.loky import ProcessPoolExecutor

    pool = None
    if not multiprocessing.current_process().daemon:
        with suppress(OSError, NotImplementedError):  # a platform without semaphores
            pool = ProcessPoolExecutor(
                process_count,
                timeout=IDLE_TIMEOUT_SECONDS,
                initializer=_store_function,
                initargs=(function,),
            )
    if pool is None:
        yield function
        return
    try:
        yield lambda *arguments: pool.submit(_call_function, *arguments).result()
    finally:
        pool.shutdown(kill_workers=True)


def _store_function(function: Callable[..., Any]) -> None:
    _worker_state["function"] = function


def _call_function(*arguments: Any) -> Any:
    with limit_to_one_thread():
        return _worker_state["function"](*arguments)
