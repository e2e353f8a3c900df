"""Play a quarter of generated customers who move, arrive and leave, while one column creeps up.

    python scripts/drills/quarter.py [--nights 90] [--keep DIRECTORY] [-- ARGUMENTS]

Each night's from/to table must equal a join by pandas. ARGUMENTS go to `ensemble cluster`, as in
`-- --engine spark`.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import check_condition, read_assignments, run_cli

CENTRES = np.array([(0, 0, 0), (7, 0, 2), (0, 7, 4), (8, 8, -3)])
CUSTOMER_COUNT = 3_000
MOVED_SHARE, TURNOVER_SHARE = 0.02, 0.01
TOTAL_SHIFT = 7
"""Of the column x2 over all nights, in standard deviations of a segment."""
MAX_MIGRATION_SHARE = 0.2
MAX_NIGHTLY_DRIFT, MIN_BASELINE_DRIFT = 0.25, 0.5


def generate_nightly_tables(night_count, rng):
    """Yield each night's customers; those who neither move nor arrive keep their own offsets."""

    def draw_customers(ids):
        points = CENTRES[rng.integers(len(CENTRES), size=len(ids))] + rng.normal(size=(len(ids), 3))
        return pd.DataFrame(points, pd.Index(ids, name="id")).add_prefix("x")

    customers, next_id = draw_customers(range(CUSTOMER_COUNT)), CUSTOMER_COUNT
    for night in range(night_count + 1):
        yield customers.assign(x2=customers.x2 + TOTAL_SHIFT * night / night_count).reset_index()
        staying = customers.sample(frac=1 - TURNOVER_SHARE, random_state=rng)
        moving = staying.sample(frac=MOVED_SHARE, random_state=rng).index
        arriving = range(next_id, next_id := next_id + len(customers) - len(staying))
        customers = pd.concat([staying.drop(moving), draw_customers([*moving, *arriving])])


def check_migration(migration, before, after):
    """Exit unless the run.json entry `migration` equals the join of two nights' assignments."""
    joined = before[["id", "cluster"]].merge(after, "outer", "id", suffixes=("_before", ""))
    matched = joined.dropna(subset=["cluster_before", "cluster"])
    expected = matched.groupby(["cluster_before", "cluster"]).size().to_dict()
    counts = {(entry["from"], entry["to"]): entry["rows"] for entry in migration["counts"]}
    check_condition(counts == expected, "the from/to table differs from the join")
    check_condition(
        (migration["arrived"], migration["departed"])
        == (joined.cluster_before.isna().sum(), joined.cluster.isna().sum()),
        "the arrivals or departures differ from the join",
    )
    check_condition(
        (matched.previous_cluster == matched.cluster_before).all(), "previous_cluster is wrong"
    )


def simulate_quarter(directory, night_count, options):
    source, output = directory / "customers.parquet", directory / "out"
    command = "cluster", source, output, "--previous", output, "--overwrite", "--id-column", "id"
    command += "--max-migration-share", MAX_MIGRATION_SHARE, *options
    rng, before, drifts, moved_shares = np.random.default_rng(0), None, [], []
    for night, customers in enumerate(generate_nightly_tables(night_count, rng)):
        customers.to_parquet(source)
        exit_code, message = run_cli(*command, *(() if night else ("-k", len(CENTRES))))
        check_condition(exit_code == 0, f"night {night}: {message}")
        record, after = json.loads((output / "run.json").read_text()), read_assignments(output)
        if night:
            check_migration(record["migration"], before, after)
            drifts.append(record["drift"]["score"])
            moved_shares.append(record["migration"]["moved_share"])
        before = after
    since_baseline = record["drift"]["since_baseline"]
    print(f"{night_count} nights: all from/to tables are exact; k = {record['k']}")
    print(f"moved each night: {min(moved_shares):.1%} to {max(moved_shares):.1%}")
    print(f"drift: at most {max(drifts):.2f} a night, {since_baseline:.2f} since the baseline")
    check_condition(max(drifts) <= MAX_NIGHTLY_DRIFT, "the drift is not slow; use more nights")
    check_condition(since_baseline >= MIN_BASELINE_DRIFT, "the slow drift does not show")

    customers.assign(id=rng.permutation(customers.id)).to_parquet(source)
    exit_code, message = run_cli(*command)
    print(f"shuffled ids: exit code {exit_code}: {message}")
    check_condition(exit_code == 3 and "max_migration_share" in message, "the gate did not fail")
    print("passed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--nights", type=int, default=90)
    parser.add_argument("--keep", type=Path, help="an existing directory for the files")
    parser.add_argument("arguments", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        simulate_quarter(options.keep or Path(scratch), options.nights, options.arguments)
