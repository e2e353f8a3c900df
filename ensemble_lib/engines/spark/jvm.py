"""Launches Spark's JVM, with its stdout and stderr redirected to a log callback."""

import os
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkException
from pyspark.find_spark_home import _find_spark_home

from ensemble_lib.core.errors import EnsembleError
from ensemble_lib.engines.spark.java import ensure_java

DRIVER_MEMORY = "2g"
JAVA_OPTIONS = (f"-Dderby.stream.error.file={os.devnull}",)
_NEEDED_AT_LAUNCH = re.compile(
    r"spark\.(master|jars(\..+)?|files|archives|submit\..+|kerberos\.(keytab|principal)"
    r"|driver\.(memory|extraClassPath|extraLibraryPath|(extra|default)JavaOptions))"
)
C1_COMPILER_ONLY = ("-XX:TieredStopAtLevel=1",)
"""Saves a third of a small job's CPU time, but would slow a large one."""
HIGH_COMPILE_THRESHOLDS = (
    "-XX:Tier3InvocationThreshold=1000",
    "-XX:Tier3MinInvocationThreshold=500",
    "-XX:Tier3CompileThreshold=6000",
    "-XX:Tier4InvocationThreshold=200000",
    "-XX:Tier4MinInvocationThreshold=20000",
    "-XX:Tier4CompileThreshold=300000",
    "-XX:Tier4BackEdgeThreshold=300000",
)
"""Per-row code soon reaches these JIT thresholds; Spark's planner is not worth compiling."""
SERIAL_COLLECTOR = ("-XX:+NeverActAsServerClassMachine", "-XX:+TieredCompilation")
"""The cheapest collector on few cores. Unlike +UseSerialGC, the user's choice overrides it."""
MAX_SERIAL_COLLECTOR_CORES = 4
LARGE_METASPACE = ("-XX:MetaspaceSize=256m",)
"""Avoids the full collections, which pause all tasks, that loading Spark's classes triggers."""
LARGE_PAGES = ("-XX:+UseTransparentHugePages",) if sys.platform == "linux" else ()


def launch_jvm(conf: Mapping[str, str], small: bool, log: Callable[[str], None] | None) -> None:
    """Start the JVM with the launch settings in `conf`; `small` tunes it for a short job.

    Sets defaults for Spark's environment variables. The lines that the JVM and its Python workers
    print go to `log`. Raises EnsembleError if there is no supported Java or the JVM does not start.
    """
    ensure_java()
    # As environment variables, these are overridden by spark-defaults.conf and by the user.
    os.environ.setdefault("SPARK_DRIVER_MEMORY", DRIVER_MEMORY)
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ.setdefault("SPARK_HOME", _find_spark_home())
    options = [
        *JAVA_OPTIONS,
        *LARGE_PAGES,
        *(C1_COMPILER_ONLY if small else HIGH_COMPILE_THRESHOLDS),
    ]
    if (os.cpu_count() or 1) <= MAX_SERIAL_COLLECTOR_CORES:
        options += SERIAL_COLLECTOR + LARGE_METASPACE
    launch_conf = {
        "spark.driver.defaultJavaOptions": " ".join(options),
        **select_launch_settings(conf),
    }
    read_fd, write_fd = os.pipe()
    last_lines: deque[str] = deque(maxlen=50)
    launch_lock = threading.Lock()

    def forward_output() -> None:
        with open(read_fd, errors="replace") as lines:
            for line in map(str.rstrip, lines):
                last_lines.append(line)
                if log:
                    with launch_lock:  # during the launch, our output would re-enter the pipe
                        log(line)

    listener = threading.Thread(target=forward_output, daemon=True)
    listener.start()
    try:
        with launch_lock, _redirect_output(write_fd):
            SparkContext._ensure_initialized(
                conf=SparkConf(loadDefaults=False).setAll(list(launch_conf.items()))
            )
    except (PySparkException, OSError) as error:
        listener.join(timeout=2)
        messages = [line for line in last_lines if line and not line.startswith(("\t", "WARNING"))]
        raise EnsembleError(f"Spark did not start: {' '.join(messages[:3]) or error}") from None


def select_launch_settings(conf: Mapping[str, str]) -> dict[str, str]:
    """Return only the settings needed at launch, as every user can read the JVM's command line."""
    return {name: value for name, value in conf.items() if _NEEDED_AT_LAUNCH.fullmatch(name)}


@contextmanager
def _redirect_output(target_fd: int) -> Iterator[None]:
    """Redirect stdout and stderr, also of child processes, to `target_fd`; close it on exit."""
    sys.stdout.flush()
    sys.stderr.flush()
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    try:
        for stream in saved:
            os.dup2(target_fd, stream)
        yield
    finally:
        for stream, original in saved.items():
            os.dup2(original, stream)
            os.close(original)
        os.close(target_fd)
