"""Rename, merge and split clusters, and check them through ten drifting nights and a fresh fit.

Arguments go to `ensemble cluster`, as in `--engine spark`.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import check_condition, make_blobs, read_assignments, run_cli

CENTRES = {"a": (0, 0, 0), "b": (7, 0, 2), "c": (0, 7, 4), "d": (9, 9, -3), "e": (-8, 5, -7)}
SIZES = [900, 750, 600, 450, 300]
NAME = '="Loyal", <b>&\'s</b>'
NIGHT_COUNT, FRESH_NIGHT = 10, 6
MIN_AGREEMENT = 0.95


def make_nightly_rows(night):
    """Return the same entities, with each group moved in its own direction; "c" is elongated."""
    steps = np.random.default_rng(0).normal(scale=0.25, size=(len(CENTRES), 3))
    rows = make_blobs(CENTRES, SIZES, seed=0)
    rows.loc[rows.group == "c", "x0"] *= 2
    rows[["x0", "x1", "x2"]] += night * np.repeat(steps, SIZES, axis=0)
    return rows


def simulate_refits(directory, options):
    source, output = directory / "rows.parquet", directory / "out"

    def run_night(night, *arguments):
        make_nightly_rows(night).to_parquet(source)
        nightly = "--previous", output, "--overwrite", "--extra-columns", "cluster_name"
        exit_code, message = run_cli("cluster", source, output, *nightly, *arguments, *options)
        check_condition(exit_code == 0, message)
        return json.loads((output / "run.json").read_text()), read_assignments(output)

    _, unedited = run_night(0, "--exclude", "group", "--levels", "2,5")
    edited_record, edited = run_night(0, "--rename", f"3={NAME}", "--merge", "0,1", "--split", 2)
    pairs = set(zip(unedited.cluster, edited.cluster, strict=True))
    check_condition(pairs == {(0, 0), (1, 0), (2, 2), (2, 5), (3, 3), (4, 4)}, f"moves: {pairs}")
    for night in range(1, NIGHT_COUNT + 1):
        record, rows = run_night(night, *(["--afresh"] if night == FRESH_NIGHT else []))
        agreement = (rows.cluster == edited.cluster).groupby(edited.cluster).mean()
        print(f"night {night}: {record['refit']}; rows kept: {agreement.round(3).to_dict()}")
        check_condition(record["edits"] == edited_record["edits"], f"edits: {record['edits']}")
        check_condition(set(rows.cluster_name[rows.cluster == 3]) == {NAME}, "the name is lost")
        check_condition(set(rows.cluster) == set(edited.cluster), "the clusters differ")
        for column in ("cluster", "level_1", "level_2"):
            share = (rows[column] == edited[column]).mean()
            check_condition(share >= MIN_AGREEMENT, f"only {share:.1%} kept their {column}")
    print("passed")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        simulate_refits(Path(scratch), sys.argv[1:])
