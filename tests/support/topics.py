"""Generated tables with many clusters, each with its true labels."""

import numpy as np


def make_topics(sizes, noise=1.0, width=128, seed=0):
    """Unit vectors around one random direction for each of the `sizes`."""
    rng = np.random.default_rng(seed)
    truth = np.repeat(np.arange(len(sizes)), sizes)
    rows = rng.normal(size=(len(sizes), width))[truth]
    rows += noise * rng.normal(size=rows.shape)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True), truth


def make_grid(side, each, spread=0.1, seed=0):
    truth = np.repeat(np.arange(side**2), each)
    offsets = np.random.default_rng(seed).normal(0, spread, (len(truth), 2))
    return np.c_[truth // side, truth % side] + offsets, truth


def make_nested_clusters(each=25, seed=0):
    """12 clusters in 3 groups; the rows, each one's cluster, and its group."""
    truth = np.repeat(np.arange(12), each)
    rows = np.c_[truth % 2, truth // 2 % 2] + np.array([[0, 0], [0, 6], [6, 3]])[truth // 4]
    return rows + np.random.default_rng(seed).normal(0, 0.07, rows.shape), truth, truth // 4


SUBJECTS = [
    "refund payment card charged money invoice bank price",
    "password login reset locked account code access token",
    "parcel late courier tracking address delivery depot van",
]


def make_texts(subjects, count=150, seed=0):
    """Texts of four words, each from one of the space-separated `subjects`."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(len(subjects), size=count)
    return [" ".join(rng.choice(subjects[one].split(), 4, replace=False)) for one in truth], truth
