"""Count the tuned numbers of the default method: python scripts/count_tuned_numbers.py [PACKAGE]

The rule: every numeric literal in the modules below, except 0, 1, 2, guards against division by
zero (at most 1e-6) and the digits of a `round`. Fitted weights count like any other number.
"""

import ast
import sys
from pathlib import Path

MODULES = {
    "clustering/methods/auto": "*",
    "clustering/members": (
        "communities density_tree families mixture resolution_sweep soft_kmeans "
        "spectral_embedding ward"
    ),
    "clustering/selection": (
        "candidate_scoring cluster_count count_search feature_relevance graph_counts "
        "sample_graph validity_indices"
    ),
    "preprocessing/sampling": "subsample weighted_points",
    "core/numerics": "density_valleys kmeans links posteriors",
}


def find_tuned_numbers(path: Path) -> list[float]:
    nodes = list(ast.walk(ast.parse(path.read_text())))
    digits = {
        node.args[-1]
        for node in nodes
        if isinstance(node, ast.Call) and node.args and ast.unparse(node.func).endswith("round")
    }
    literals = [
        node.value for node in nodes if isinstance(node, ast.Constant) and node not in digits
    ]
    return [v for v in literals if isinstance(v, int | float) and v > 1e-6 and v not in (1, 2)]


def main() -> None:
    package = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "ensemble_lib"
    total = 0
    for directory, names in MODULES.items():
        for path in (
            p for name in names.split() for p in sorted(package.glob(f"{directory}/{name}.py"))
        ):
            total += len(numbers := find_tuned_numbers(path))
            print(f"{len(numbers):4} {path.relative_to(package)}  {numbers}")
    print(f"{total:4} in all")


if __name__ == "__main__":
    main()
