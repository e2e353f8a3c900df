"""Sessions under Spark Connect."""

import os
import re
from collections.abc import Mapping
from contextlib import redirect_stdout
from io import StringIO

from pyspark.sql import DataFrame, SparkSession

from ensemble_lib.core.errors import EnsembleError

_SOURCE_SIZE = re.compile(
    r"^[ :+-]*(?:\w*Relation\w*|Range|\w*RDD)\b.*sizeInBytes=([\d.E+]+) ([KMGTPE]?)i?B", re.M
)
_UNITS = ("", "K", "M", "G", "T", "P", "E")


def find_server_address(master: str | None, conf: Mapping[str, str]) -> str | None:
    """Return the Connect server that `master`, `conf` or SPARK_REMOTE names, if any."""
    if master:
        return master if master.startswith("sc://") else None
    return conf.get("spark.remote") or os.environ.get("SPARK_REMOTE")


def connect_to_server(address: str, conf: Mapping[str, str]) -> SparkSession:
    """Return a Spark Connect session for `address` with `conf`; an existing one is reused.

    Raises EnsembleError if a client library is missing.
    """
    builder = SparkSession.builder.remote(address)
    for name, value in conf.items():
        if name != "spark.remote":
            builder = builder.config(name, value)
    try:
        return builder.getOrCreate()
    except ImportError as error:
        raise EnsembleError(
            f'Spark Connect lacks a library ({error}); run: pip install "pyspark[connect]".'
        ) from None


def estimate_source_bytes(frame: DataFrame) -> float:
    """Sum the size estimates of `frame`'s sources, which a client sees only in the plan text."""
    with redirect_stdout(StringIO()) as plan:
        frame.explain("cost")
    sizes = _SOURCE_SIZE.findall(plan.getvalue())
    return sum(float(number) * 1024 ** _UNITS.index(unit) for number, unit in sizes)
