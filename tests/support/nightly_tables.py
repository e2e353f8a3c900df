"""Generated tables and quick settings for chains of refits."""

import numpy as np
import pandas as pd

from ensemble_lib import Members, Recipe

CENTRES = np.array([(0, 0, 0), (9, 0, 2), (0, 10, 4), (10, 9, -3)])
QUICK = {"method": Recipe([Members("kmeans", 4, "k")]), "units": 200}


def make_groups(sizes=(200, 150, 120, 90), seed=0):
    """Return rows around the first `CENTRES`, indexed by their group."""
    groups = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(seed).normal(size=(len(groups), 3))
    return pd.DataFrame(CENTRES[groups] + noise, groups).add_prefix("x")


def get_labels(run, column="cluster"):
    return run.assignments[column].to_numpy()


def get_warnings(run):
    return " ".join(run.record["warnings"])
