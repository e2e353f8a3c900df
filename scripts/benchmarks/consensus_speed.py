"""Print the speed table's row for `consensus` against cchbgf, on members of mixed quality."""

import numpy as np
from ccHBGF import find_consensus
from consensus_scale import CASES, MILLION, K, measure_run

from ensemble_lib import consensus

RUNS = 3
TARGET = 0.07


def main() -> None:
    labels, truth = CASES["votes, 20-90% noise"](MILLION)
    implementations = (
        lambda: consensus(labels, K).labels,
        lambda: find_consensus(labels, K, tol=0, init="kmeans++", random_state=0),
    )
    ours, peer = np.median(
        [[measure_run(run, truth) for run in implementations] for _ in range(RUNS)], axis=0
    )
    ratio = ours[0] / peer[0]
    target = f"{TARGET}" + (", **missed**" if ratio > TARGET else "")
    cells = f"{ours[0]:.2f}/{peer[0]:.2f} | {ours[2]:.3f}/{peer[2]:.3f}"
    print(f"| `consensus()`, 1M × 20 / cchbgf | {ratio:.2f} | | {target} | {cells} |")


if __name__ == "__main__":
    main()
