"""A feature that is a function of another counts once."""

import numpy as np
import pytest
from encoders import fit_column_encoder

ROW_COUNT = 600


def find_sources(columns, **settings):
    noise = np.random.default_rng(9).normal(size=len(next(iter(columns.values()))))
    return fit_column_encoder(columns | {"noise": noise}, **settings).duplicates


def cut_into_bands(values, band_count):
    return np.searchsorted(np.quantile(values, np.arange(1, band_count) / band_count), values)


def name_levels(codes):
    return np.array([f"level {code}" for code in codes])


DERIVATIONS = {
    "two bands": lambda x: np.where(x > 5_000, "haut", "bas"),
    "ten bands": lambda x: name_levels(cut_into_bands(x, 10)),
    "band numbers": lambda x: cut_into_bands(x, 4),
    "flag": lambda x: x > 9_000,
    "both tails": lambda x: np.where((x < 3_000) | (x > 7_000), "extreme", "usual"),
    "logarithm": lambda x: np.log(x).round(2),
    "reciprocal": lambda x: (1e6 / x).round(),
    "stale rows": lambda x: name_levels((x > 5_000) ^ (np.arange(len(x)) < 3)),
    "missing bands": lambda x: np.where(np.arange(len(x)) % 9, name_levels(x > 5_000), None),
}


@pytest.mark.parametrize("derivation", DERIVATIONS)
def test_a_function_of_a_number_is_left_out(derivation):
    salary = np.random.default_rng(0).lognormal(8.5, 0.5, ROW_COUNT).round()
    derived = DERIVATIONS[derivation](salary)
    fitted = fit_column_encoder({"derived": derived, "salary": salary})
    assert fitted.encoder.features == ["salary"]
    assert fitted.left_out == {"derived": "follows from 'salary'"}


def test_a_flag_of_a_count_is_derived():
    children = np.random.default_rng(0).poisson(1.2, ROW_COUNT)
    assert find_sources({"children": children, "parent": children > 0}) == {"parent": "children"}


def test_all_tiers_of_a_hierarchy_follow_from_the_finest():
    city = np.random.default_rng(0).integers(24, size=ROW_COUNT)
    tiers = {"country": city // 12, "city": city, "region": city // 6, "district": city // 2}
    columns = {name: name_levels(codes) for name, codes in tiers.items()}
    assert find_sources(columns) == dict.fromkeys(["country", "region", "district"], "city")


def test_the_attributes_of_an_entity_stay():
    rng = np.random.default_rng(0)
    product = rng.integers(30, size=ROW_COUNT)
    columns = {name: rng.integers(3, size=30)[product] for name in ("width", "depth", "grade")}
    columns |= {"product": name_levels(product), "price": rng.lognormal(size=30)[product]}
    assert find_sources(columns) == {}


def test_a_label_of_separate_clusters_stays():
    rng = np.random.default_rng(0)
    cluster = rng.integers(3, size=ROW_COUNT)
    assert find_sources({"x": rng.normal(8 * cluster), "kind": name_levels(cluster)}) == {}


def test_a_close_association_is_no_function():
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROW_COUNT)
    columns = {"x": x, "y": rng.normal(x, 0.1), "sign": name_levels(rng.normal(x, 0.2) > 0)}
    assert find_sources(columns) == {}


def test_a_small_table_has_no_function_by_chance():
    rng = np.random.default_rng(0)
    columns = {f"flag {index}": rng.random(24) < 0.1 for index in range(40)}
    columns |= {f"x{index}": rng.normal(size=24) for index in range(40)}
    assert not [text for text in fit_column_encoder(columns).left_out.values() if "follows" in text]


def test_a_named_band_counts_only_with_a_weight():
    salary = np.random.default_rng(0).normal(5_000, 1_000, ROW_COUNT)
    columns = {"salary": salary, "band": name_levels(salary > 5_000)}
    fitted = fit_column_encoder(columns, features=list(columns))
    assert [coder.weight for coder in fitted.encoder.coders] == [1, 0]
    assert "'band' follows from 'salary'" in fitted.warnings[0]
    assert find_sources(columns, feature_weight={"band": 1}) == {}
