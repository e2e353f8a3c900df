"""Process-wide optimisations for a local job, safe only if the command owns the process."""

import sys

import pyarrow as pa

MMAP_THRESHOLD_BYTES = 31 << 20
"""Just under the maximum of glibc's dynamic mmap threshold."""


class _PandasImportBlocker:
    def find_spec(self, name: str, *_: object) -> None:
        """Raise ModuleNotFoundError for pandas; leave any other module to the next finder."""
        if name == "pandas":
            raise ModuleNotFoundError(name)


def tune_process() -> None:
    """Raise glibc's mmap threshold, and keep PyArrow from importing pandas."""
    # After freeing a block of this size, glibc reuses smaller ones without new page faults.
    bytes(MMAP_THRESHOLD_BYTES)
    # PyArrow imports pandas only for type checks. Recent versions attempt the import just once.
    sys.meta_path.insert(0, finder := _PandasImportBlocker())
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(finder)
