"""Compare the run times of whole processes, and print the ratio tables of docs/speed.md.

python scripts/benchmarks/speed.py WORK_DIRECTORY CORPUS [ROW_OR_TABLE ...] [--runs 3] [--seed N]

CORPUS is a directory of numeric Parquet tables, of which each run resamples one. Each run
generates new tables in WORK_DIRECTORY, at most 12 GB at a time, and deletes them afterwards.
"""

import argparse
import compileall
import secrets
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean, mean, median

from speed_data import FAMILY, TableSpec
from speed_processes import SCRIPT_DIRECTORY, Result, run_workload
from speed_rows import GROWTH, OTHERS, TARGETS, Row, Workload, build_feature_rows

MIN_SINGLE_RUN_ROWS = 40_000_000
MAX_WORST_FACTOR = 1.5
"""No kind of table may exceed a row's target by more than this factor."""
FEATURES = build_feature_rows()
ROWS = TARGETS | GROWTH | OTHERS | FEATURES
TABLES = {
    "targets": [*TARGETS, "consensus"],
    "growth": list(GROWTH),
    "others": list(OTHERS),
    "features": list(FEATURES),
}

ResultsByForm = dict[str, list[tuple[Result, Result]]]
"""For each kind of table, our result and the peer's in each run."""


def measure_rows(rows: list[Row], options: argparse.Namespace) -> dict[Row, ResultsByForm]:
    """Run the two workloads of each row one after the other, on each kind of table in each run."""
    results: dict[Row, ResultsByForm] = {row: defaultdict(list) for row in rows}
    for run in range(options.runs):
        for form in options.forms:
            with tempfile.TemporaryDirectory(dir=options.directory) as directory:
                measure = cache(partial(run_workload, directory=Path(directory).resolve()))
                for row in rows:
                    if not is_measured(row, run, form, options.forms):
                        continue
                    changes = {"seed": options.seed + run, "corpus": options.corpus}
                    ours, peer = (
                        measure(replace_table(workload, form, **changes))
                        for workload in (row.ours, row.peer)
                    )
                    results[row][row.ours.data.form or form].append((ours, peer))
                    print(run, row.ours.data.form or form, row.title, ours, peer, file=sys.stderr)
    return results


def is_measured(row: Row, run: int, form: str, forms: list[str]) -> bool:
    """Return whether `row` is measured in `run` on `form`; one with its own form runs once."""
    is_repeated = row.target is not None and row.ours.data.rows < MIN_SINGLE_RUN_ROWS
    return (run == 0 or is_repeated) and (row.ours.data.form is None or form == forms[0])


def replace_table(workload: Workload, form: str, **changes: object) -> Workload:
    """Return `workload` on a table with `changes`, and of `form` unless it has its own."""
    table: TableSpec = replace(workload.data, form=workload.data.form or form, **changes)
    return replace(workload, data=table)


def format_row(row: Row, results: ResultsByForm) -> str:
    """Return the Markdown table row: ratios are medians over runs, then geometric means."""
    ratios = {
        form: median(getattr(ours, row.measure) / getattr(peer, row.measure) for ours, peer in runs)
        for form, runs in results.items()
    }
    ratio, worst = geometric_mean(ratios.values()), max(ratios, key=ratios.__getitem__)
    target = "" if row.target is None else f"{row.target}"
    if row.target and (ratio > row.target or ratios[worst] > MAX_WORST_FACTOR * row.target):
        target += ", **missed**"
    sides = list(zip(*(pair for runs in results.values() for pair in runs), strict=True))
    seconds = [geometric_mean(result.seconds for result in side) for side in sides]
    aris = [[result.ari for result in side if result.ari is not None] for side in sides]
    cells = [
        row.title,
        f"{ratio:.2f}",
        f"{ratios[worst]:.2f}, {worst}" if len(ratios) > 1 else "",
        target,
        "/".join(f"{value:.1f}" for value in seconds),
        "/".join(f"{mean(side):.3f}" for side in aris if side),
    ]
    return f"| {' | '.join(cells)} |"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("corpus", type=Path)
    names = ", ".join([*TABLES, *ROWS, "consensus"])
    parser.add_argument("names", nargs="*", default=["targets"], help=f"of {names}")
    parser.add_argument("--runs", type=int, default=3, help="for a row with a target")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="of the tables")
    parser.add_argument("--forms", nargs="+", default=FAMILY, choices=FAMILY)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    options.directory.mkdir(parents=True, exist_ok=True)
    compileall.compile_dir(SCRIPT_DIRECTORY.parents[1] / "ensemble_lib", quiet=1)  # as pip does
    names = [name for requested in options.names for name in TABLES.get(requested, [requested])]
    print(f"Seed {options.seed}\n", flush=True)
    results = measure_rows([ROWS[name] for name in names if name != "consensus"], options)
    print("| Work / baseline | Ratio | Worst table | Target | Seconds | ARI |")
    print("|---" * 6 + "|")
    for row, row_results in results.items():
        print(format_row(row, row_results), flush=True)
    if "consensus" in names:
        subprocess.run([sys.executable, SCRIPT_DIRECTORY / "consensus_speed.py"], check=True)


if __name__ == "__main__":
    main()
