"""The commands, with their arguments and help."""

import click

from ensemble_lib.cli.job_runner import run_evaluation, run_export, run_job
from ensemble_lib.cli.options import with_settings
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.command_settings import UserSettings

DEFAULT_OUTPUT = "ensemble-demo"


@click.command
@click.argument("output", required=False)
@with_settings
def demo(output: str | None, as_json: bool, settings: UserSettings) -> None:
    """Cluster generated shapes that k-means cannot tell apart.

    Without an OUTPUT it writes ./ensemble-demo, replacing the last demo there.

    \b
    Examples:
      ensemble demo
      ensemble demo out --method tsec -k 4
    """
    explicit = {"overwrite": output is None, **settings.explicit}
    output_directory = DEFAULT_OUTPUT if output is None else output
    run_job(
        "demo",
        UserSettings(explicit, settings.recipe),
        as_json,
        "generated shapes",
        output_directory,
    )


@click.command
@click.argument("source", metavar="INPUT")
@click.argument("output")
@click.option(
    "--previous",
    metavar="OLD_OUTPUT",
    help="Start from this run's features, settings and clusters; it may be OUTPUT itself.",
)
@with_settings
def cluster(
    source: str, output: str, previous: str | None, as_json: bool, settings: UserSettings
) -> None:
    """Cluster a table, and write each row with its cluster, belief, core and fringe.

    INPUT is a file, a directory, a glob, a URI, a database or table:db.name. OUTPUT is a new
    directory.

    \b
    Examples:
      ensemble cluster customers.parquet out --exclude customer_id
      ensemble cluster sales.csv out -k 5 --features spend,visits --method bcesf
      ensemble cluster table:shop.users out --previous out --overwrite --max-drift 0.3
    """
    run_job("cluster", settings, as_json, source, output, previous=previous)


@click.command
@click.argument("fitted", metavar="FITTED_OUTPUT")
@click.argument("source", metavar="INPUT")
@click.argument("output")
@click.option(
    "--previous", metavar="OLD_OUTPUT", help="The run that --max-row-change compares with."
)
@with_settings
def predict(
    fitted: str,
    source: str,
    output: str,
    previous: str | None,
    as_json: bool,
    settings: UserSettings,
) -> None:
    """Assign rows with the model of a previous run, and report their drift.

    \b
    Examples:
      ensemble predict out new_customers.parquet out_new
      ensemble predict out table:shop.users today --keep user_id --max-drift 0.3 \\
          --output-table shop.segments --partition day=2026-01-31
    """
    run_job("predict", settings, as_json, source, output, fitted=fitted, previous=previous)


@click.command
@click.argument("output")
@click.option("--truth", metavar="COLUMN", help="The column of true classes.")
@click.option("--where", metavar="TEXT", help="SQL condition that a row must meet to be scored.")
@with_settings
def evaluate(
    output: str, truth: str | None, where: str | None, as_json: bool, settings: UserSettings
) -> None:
    """Score a run: DBI and core share, and ARI, NMI and accuracy against true classes.

    \b
    Examples:
      ensemble evaluate out
      ensemble evaluate out --truth species --json
    """
    run_evaluation(settings, as_json, output, truth, where)


@click.command
@click.argument("output")
@click.argument("file_name", metavar="FILE.sql")
@with_settings
def export(output: str, file_name: str, as_json: bool, settings: UserSettings) -> None:
    """Write a run's model as one SELECT that returns a table's columns and cluster.

    \b
    Examples:
      ensemble export out model.sql
      ensemble export out model.sql --dialect postgres --table shop.customers
    """
    run_export(settings, as_json, output, file_name)


@click.command
@click.argument("source", metavar="INPUT")
@click.argument("output")
@click.option(
    "--previous",
    metavar="OLD_OUTPUT",
    help="Start from this run's members, settings and clusters; it may be OUTPUT itself.",
)
@with_settings
def consensus(
    source: str, output: str, previous: str | None, as_json: bool, settings: UserSettings
) -> None:
    """Combine existing clusterings, one per column, into one; no features are needed.

    Labels are numbers or text. An empty cell or a negative number abstains.

    \b
    Examples:
      ensemble consensus labels.parquet out
      ensemble consensus labels.csv out -k 5 --members kmeans,dbscan,by_hand --consensus lwgp
    """
    run_job("consensus", settings, as_json, source, output, previous=previous)


@click.command
@click.argument("source", metavar="INPUT")
@click.argument("output")
@with_settings
def coassociation(source: str, output: str, as_json: bool, settings: UserSettings) -> None:
    """Write each row's strongest partners, with the share of clusterings that put the two together.

    OUTPUT/pairs has the columns left, right and share. The limit is 316,227 rows of 20 members.

    \b
    Example:
      ensemble coassociation labels.parquet pairs --id customer_id --min 0.8 --top 20
    """
    if "id" not in settings.explicit:
        raise InputError("Name the column that identifies the rows with --id.")
    run_job("coassociation", settings, as_json, source, output)
