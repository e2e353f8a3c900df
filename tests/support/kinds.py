"""Checks that every kind of column must pass, from the fit to its rules and its stored model."""

import numpy as np
import pyarrow as pa
from explained import KMEANS, evaluate_in_duckdb
from sklearn.metrics import adjusted_rand_score

import ensemble_lib as el
from ensemble_lib.io.model_files import deserialize_feature_model, serialize_model


def cluster_quickly(table, **settings):
    return el.cluster(table, method=KMEANS, **settings)


def get_clusters(run):
    return pa.table(run.assignments)["cluster"].fill_null(-1).to_numpy()


def score_run(run, truth):
    return adjusted_rand_score(truth, get_clusters(run))


def measure_rule_agreement(run, table):
    """Return the share of the rows of `table` that rules.sql gives their cluster in DuckDB."""
    return np.mean(np.array(evaluate_in_duckdb(run.rules_sql(), table)) == get_clusters(run))


def reload_model(model):
    return deserialize_feature_model(serialize_model(model))
