"""BCESF as the paper writes it: whole N × N matrices, no weights, nothing shared or capped."""

from itertools import product

import numpy as np
from scipy.linalg import eigh
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.metrics import davies_bouldin_score


def count_coassignments(labels):
    return sum((member[:, None] == member).astype(int) for member in labels.T)


def find_peaks(distances, quantile=0.02):
    radius = np.quantile(distances[distances > 0], quantile, method="inverted_cdf")
    density = (distances < radius).sum(axis=1) - 1
    order = np.argsort(-density, kind="stable")
    separation, parent = np.empty(len(order)), np.empty(len(order), int)
    separation[order[0]], parent[order[0]] = distances[order[0]].max(), order[0]
    for index, row in enumerate(order[1:], 1):
        denser = np.sort(order[:index])
        parent[row] = denser[distances[row, denser].argmin()]
        separation[row] = distances[row, parent[row]]
    return density, separation, parent, order


def run_dpc(distances, k, quantile=0.02):
    density, separation, parent, order = find_peaks(distances, quantile)
    labels = np.full(len(order), -1)
    labels[np.lexsort((-separation, -density * separation))[:k]] = np.arange(k)
    for row in order:
        if labels[row] < 0:
            labels[row] = labels[parent[row]]
    return labels


def fit_fcm_centres(points, centres, fuzzifier, steps):
    for _ in range(steps):
        closeness = np.maximum(cdist(points, centres), 1e-10) ** (-2 / (fuzzifier - 1))
        pull = (closeness / closeness.sum(axis=1, keepdims=True)) ** fuzzifier
        centres = pull.T @ points / pull.sum(axis=0)[:, None]
    return centres


def compute_sc_embedding(distances, labels, k):
    scaled = (distances - distances.min()) / np.ptp(distances)
    similarity = (1 - scaled) * count_coassignments(labels) / (2 * labels.shape[1])
    root = similarity.sum(axis=1) ** -0.5
    laplacian = np.eye(len(root)) - root[:, None] * similarity * root
    vectors = eigh(laplacian, subset_by_index=[0, k - 1])[1]
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def run_sc(distances, labels, k):
    return KMeans(k, n_init=3, random_state=0).fit_predict(
        compute_sc_embedding(distances, labels, k)
    )


def run_dc(distances, labels, k):
    return run_dpc(labels.shape[1] * distances / (1 + count_coassignments(labels)), k)


def select_backward(points, labels, consensus, k):
    """(members, score) of the best set of each size."""
    distances = cdist(points, points)

    def score_members(members):
        found = consensus(distances, labels[:, list(members)], k)
        score = davies_bouldin_score(points, found) if len(set(found)) == k else np.inf
        return members, round(score, 8)

    path = [score_members(tuple(range(labels.shape[1])))]
    while len(last := path[-1][0]) > 1:
        smaller = [score_members(tuple(m for m in last if m != gone)) for gone in last]
        path.append(min(smaller, key=lambda step: step[1]))
    return path


def match_labels(labels, reference, k):
    table = np.zeros((k, k))
    np.add.at(table, (labels, reference), 1)
    numbers = np.empty(k, int)
    for _ in range(k):
        row, column = np.unravel_index(table.argmax(), table.shape)
        numbers[row] = column
        table[row], table[:, column] = -1, -1
    return numbers[labels]


def fuse_as_in_paper(distances, results, k, n):
    belief = np.empty((len(distances), k))
    for row, own in enumerate(distances):
        others = np.delete(np.arange(len(own)), row)
        near = others[own[others] <= np.sort(own[others])[n - 1]]
        masses = np.array([np.bincount(r[near], minlength=k) + 1 for r in results]) / (
            k + len(near)
        )
        decided = np.maximum(np.linalg.norm(masses - 1 / k, axis=1), 1e-12)
        p = np.prod((decided / decided.sum())[:, None] * masses, axis=0)
        belief[row] = p / (1 - p) / np.sum(p / (1 - p))
    return belief


def combine_masses(masses):
    """Return one row's belief in each cluster, by enumerating every choice of focal sets."""
    k = masses.shape[1]
    focal = [frozenset([c]) for c in range(k)] + [frozenset(range(k))]
    sources = [list(zip(focal, [*mass, 1 - mass.sum()], strict=True)) for mass in masses]
    fused = dict.fromkeys([*focal, frozenset()], 0.0)
    for choice in product(*sources):
        fused[frozenset.intersection(*(s for s, _ in choice))] += np.prod([m for _, m in choice])
    conflict = fused[frozenset()]
    return np.array([fused[s] for s in focal[:-1]]) / (1 - conflict)


def run_bcesf(points, k, seed, n_members=20):
    rng = np.random.default_rng(seed)
    distances = cdist(points, points)
    density, separation, *_ = find_peaks(distances)
    candidates = np.sum((density > density.mean()) & (separation > separation.mean()))
    top = max(min(candidates, int(len(points) ** 0.5)), 2 * k)
    pairs = np.argwhere(np.triu(np.abs(np.corrcoef(points.T)) > 0.95, 1))
    members = []
    for number in range(n_members):
        seen = np.delete(points, [rng.choice(pair) for pair in pairs], axis=1)
        clusters = rng.integers(2, top + 1)
        if number % 2:
            members.append(run_dpc(cdist(seen, seen), clusters))
        else:
            centres = fit_fcm_centres(seen, rng.choice(seen, clusters, replace=False), 2, 50)
            members.append(cdist(seen, centres).argmin(axis=1))
    labels, results = np.column_stack(members), []
    for consensus in (run_sc, run_dc):
        chosen, _ = min(select_backward(points, labels, consensus, k), key=lambda step: step[1])
        results.append(consensus(distances, labels[:, list(chosen)], k))
    results[1] = match_labels(results[1], results[0], k)
    return fuse_as_in_paper(distances, results, k, 7).argmax(axis=1)
