"""The command group: dispatches a command, and maps errors to a message and an exit code."""

import atexit
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence

import click

from ensemble_lib import __version__
from ensemble_lib.cli import commands
from ensemble_lib.cli.job_runner import OWN_PROCESS, raise_on_signals
from ensemble_lib.core.errors import EnsembleError, build_unknown_name_error
from ensemble_lib.core.redaction import redact_text
from ensemble_lib.core.settings.command_settings import GROUPS_BY_COMMAND

COMMANDS = tuple(GROUPS_BY_COMMAND)


class _CommandGroup(click.Group):
    """Lists the commands in workflow order, and suggests the closest name for an unknown one."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        """Return the command `cmd_name`; raise InputError with a suggestion if it is unknown."""
        if cmd_name not in COMMANDS:
            raise build_unknown_name_error("command", cmd_name, COMMANDS)
        return getattr(commands, cmd_name)


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ensemble")
def ensemble() -> None:
    """Cluster ensembles: each row gets a cluster, a belief and a core or fringe mark.

    \b
    Examples:
      ensemble demo
      ensemble cluster customers.parquet out --exclude customer_id
      ensemble predict out new_customers.parquet out_new
    """


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, print any error and return the exit code.

    Without `arguments` it reads `sys.argv`, and changes process-wide settings for speed.
    """
    if arguments is None:
        # The command owns the process. Garbage collection of the libraries' objects, during
        # import and again at exit, would take a sixth of a small job's time.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
        # BLAS is limited to one thread anyway, and extra threads would spin while it loads.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        # A job passes only Arrow batches to pyspark.
        warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As on stderr, a character that the stream's encoding lacks is escaped.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with raise_on_signals():
            owner = OWN_PROCESS if arguments is None else None
            return ensemble.main(arguments, "ensemble", standalone_mode=False, obj=owner) or 0
    except click.ClickException as error:
        print(redact_text(error.format_message()), file=sys.stderr)
        return error.exit_code
    except click.Abort:
        print("Interrupted.", file=sys.stderr)
        return 1
    except EnsembleError as error:
        print(redact_text(str(error)), file=sys.stderr)
        return error.exit_code
