"""The transformer as SQL: an encoded array becomes the point that is assigned."""

from collections.abc import Callable

import numpy as np

from ensemble_lib.core.arrays import Floats, divide_or_default
from ensemble_lib.core.numerics.quantization import GRID_STEP
from ensemble_lib.core.numerics.sphere import RADIUS
from ensemble_lib.preprocessing.features.geography import GeographicProjection
from ensemble_lib.preprocessing.features.imputation import MixtureImputer
from ensemble_lib.preprocessing.features.rescaling import Rescaling, has_imputer
from ensemble_lib.preprocessing.features.scaling import SPAN, Scaling
from ensemble_lib.preprocessing.features.transformer import FeatureTransformer
from ensemble_lib.reporting.export.builder import Sql, SqlBuilder

_MAX_MAGNITUDE = 1e150
"""Bounds scaled values, as PostgreSQL and BigQuery raise an error on overflow."""


def scale_values(sql: SqlBuilder, transformer: FeatureTransformer, values: Sql) -> Sql:
    """Return the scaled, quantised array without the columns of weight 0; NULL stays NULL."""
    if geography := transformer.geography:
        return _apply_scaling(sql, geography.scaling, _compute_coordinates(sql, geography, values))
    weights = transformer.column_weights
    if transformer.cosine:
        if weights is not None:
            values = _multiply_items(sql, values, weights)
        values = _normalise_vector(sql, values, 1.0)
    scaled = _apply_scaling(sql, transformer.scaling, values)
    if weights is None or weights.all():
        return scaled
    indices = np.flatnonzero(weights) + 1
    scaled = sql.define_variable("columns", scaled)
    return sql.map_range(len(indices), lambda i: sql.get_item(scaled, sql.look_up_item(indices, i)))


def is_extreme(sql: SqlBuilder, transformer: FeatureTransformer, scaled: Sql) -> Sql:
    """As `TransformedRows.extreme`, for the result of `scale_values`."""
    excess = sql.map_items(
        scaled,
        lambda x, i: sql.fill_template(
            "ABS(x) - bound", x=x, bound=sql.look_up_item(transformer.bounds, i)
        ),
    )
    return sql.fill_template("excess > 0.0", excess=sql.find_max(excess))


def compute_point(sql: SqlBuilder, transformer: FeatureTransformer, scaled: Sql) -> Sql:
    """As `FeatureTransformer.transform`, from the result of `scale_values`."""
    point, weights = scaled, transformer.column_weights
    if not has_imputer(transformer.rescaling):
        point = _impute_values(sql, transformer.imputer, point)
    if weights is not None and not transformer.cosine:
        point = _quantize_items(sql, _multiply_items(sql, point, weights[weights > 0]))
    point = sql.apply_quantized_map(point, transformer.projection)
    if (origin := transformer.origin) is not None:
        point = sql.map_items(
            point, lambda x, i: sql.fill_template("x - y", x=x, y=sql.look_up_item(origin, i))
        )
        point = _quantize_items(sql, _normalise_vector(sql, point, RADIUS))
    return _rescale_point(sql, transformer.rescaling, point) if transformer.rescaling else point


def _map_present(sql: SqlBuilder, items: Sql, build_body: Callable[[Sql, Sql], Sql]) -> Sql:
    """As `SqlBuilder.map_items`, but NULL stays NULL, which LEAST and GREATEST would ignore."""
    return sql.map_items(
        items,
        lambda x, i: sql.fill_template(
            "CASE WHEN x IS NULL THEN x ELSE y END", x=x, y=build_body(x, i)
        ),
    )


def _quantize_items(sql: SqlBuilder, items: Sql) -> Sql:
    return _map_present(sql, items, lambda x, _: sql.quantize_value(x))


def _multiply_items(sql: SqlBuilder, items: Sql, factors: Floats) -> Sql:
    return sql.map_items(
        items, lambda x, i: sql.fill_template("x * y", x=x, y=sql.look_up_item(factors, i))
    )


def _normalise_vector(sql: SqlBuilder, vector: Sql, length: float) -> Sql:
    """Scale the present values of `vector` to the norm `length`, unless all are 0."""
    vector = sql.define_variable("vector", vector)
    square = "CASE WHEN ABS(x) > 1e-150 THEN x * x ELSE 0.0 END"  # or it would underflow
    total = sql.sum_mapped(vector, lambda x, _: sql.fill_template(square, x=x))
    norm = sql.define_variable("norm", sql.fill_template("SQRT(x)", x=total))
    quotient = "CASE WHEN norm > 0.0 THEN radius * x / norm ELSE x END"
    return sql.map_items(
        vector, lambda x, _: sql.fill_template(quotient, x=x, norm=norm, radius=length)
    )


def _apply_scaling(sql: SqlBuilder, scaling: Scaling, values: Sql) -> Sql:
    """As `Scaling.apply`, followed by quantisation."""
    asinh_factors = np.zeros(len(scaling.centre))
    asinh_factors[scaling.asinh_columns] = scaling.asinh_factor
    factors = np.abs(scaling.factor).clip(_MAX_MAGNITUDE / 1e308)
    limits = 10 ** np.floor(np.log10(_MAX_MAGNITUDE / factors))
    thresholds = scaling.threshold.clip(max=_MAX_MAGNITUDE)

    def scale_linearly(value: Sql, index: Sql) -> Sql:
        offset = sql.fill_template(
            "x - centre", x=value, centre=sql.look_up_item(scaling.centre, index)
        )
        offset = sql.clip_value(offset, sql.look_up_item(limits, index))
        return sql.fill_template(
            "x * factor", x=offset, factor=sql.look_up_item(scaling.factor, index)
        )

    def compress_tail(value: Sql, index: Sql) -> Sql:
        return sql.fill_template(
            "CASE WHEN factor = 0.0 THEN x ELSE SIGN(x) * ASINH(ABS(x)) * factor END",
            x=value,
            factor=sql.look_up_item(asinh_factors, index),
        )

    def compress_outlier(value: Sql, index: Sql) -> Sql:
        compressed = sql.fill_template(
            "CASE WHEN ABS(x) <= knee THEN x "
            "ELSE SIGN(x) * (knee + (span - span * span / (span + ABS(x) - knee))) END",
            x=value,
            knee=sql.look_up_item(thresholds, index),
            span=SPAN,
        )
        return sql.quantize_value(compressed)

    scaled = _map_present(sql, values, scale_linearly)
    if asinh_factors.any():
        scaled = sql.map_items(scaled, compress_tail)
    return _map_present(sql, scaled, compress_outlier)


def _rescale_point(sql: SqlBuilder, rescaling: Rescaling, point: Sql) -> Sql:
    """As `rescale_points`."""

    def invert_asinh(value: Sql, index: Sql) -> Sql:
        factor = sql.look_up_item(rescaling.asinh_factors, index)
        inverse = sql.look_up_item(
            divide_or_default(np.ones(len(rescaling.asinh_factors)), rescaling.asinh_factors), index
        )
        exponent = sql.clip_value(sql.fill_template("x * y", x=value, y=inverse), 300.0)
        template = "CASE WHEN factor = 0.0 THEN x ELSE SINH(exponent) END"
        return sql.fill_template(template, factor=factor, x=value, exponent=exponent)

    if rescaling.asinh_factors.any():
        point = _map_present(sql, point, invert_asinh)
    point = _apply_scaling(sql, rescaling.scaling, point)
    return point if rescaling.imputer is None else _impute_values(sql, rescaling.imputer, point)


def _impute_values(sql: SqlBuilder, imputer: MixtureImputer, values: Sql) -> Sql:
    """As `MixtureImputer.impute_expected_values`; only a row with a NULL evaluates the mixture."""
    component_count, parameters = len(imputer.means), imputer.parameters
    slopes, bases = np.split(imputer.coefficients, 2, axis=1)
    log_shares = np.zeros(component_count) if parameters is None else parameters.log_shares
    row = sql.define_variable("incomplete", values)

    def score_component(component: Sql) -> Sql:
        def score_value(value: Sql, index: Sql) -> Sql:
            slope, base = (sql.look_up_cell(x, component, index) for x in (slopes, bases))
            return sql.fill_template(
                "COALESCE(x * slope + base, 0.0)", x=value, slope=slope, base=base
            )

        return sql.add_terms(
            [sql.sum_mapped(row, score_value), sql.look_up_item(log_shares, component)]
        )

    def impute_row() -> Sql:
        log_scores = sql.map_range(component_count, score_component)
        if parameters is None:
            best = sql.define_variable("nearest", sql.find_argmax(log_scores))
            indicator = "CASE WHEN i = best THEN 1.0 ELSE 0.0 END"
            odds = sql.map_range(
                component_count, lambda i: sql.fill_template(indicator, i=i, best=best)
            )
        else:
            odds = sql.compute_odds(log_scores)
        odds = sql.define_variable("odds", odds)

        def fill_value(value: Sql, index: Sql) -> Sql:
            weighted_sum = sql.dot_row(odds, imputer.means.T, index)
            mean = sql.fill_template("x / y", x=weighted_sum, y=sql.sum_items(odds))
            template = "CASE WHEN x IS NULL THEN y ELSE x END"
            return sql.fill_template(template, x=value, y=sql.round_to_step(mean, GRID_STEP))

        return sql.map_items(row, fill_value)

    flag = "CASE WHEN x IS NULL THEN 1.0 ELSE 0.0 END"
    is_complete = sql.fill_template(
        "n = 0.0", n=sql.sum_mapped(row, lambda x, _: sql.fill_template(flag, x=x))
    )
    return sql.build_case([(is_complete, row)], sql.build_scope(impute_row))


def _compute_coordinates(sql: SqlBuilder, geography: GeographicProjection, degrees: Sql) -> Sql:
    """As `GeographicProjection.transform`, before its scaling."""
    centre, latitude_index = geography.centre, geography.latitude_index
    centre_latitude, centre_longitude = (0.0, 0.0) if centre is None else centre

    def project_to_sphere(pair: Sql) -> Sql:
        return sql.build_array(
            sql.fill_template(
                f"CASE WHEN ABS(phi) <= 90.0 AND ABS(theta) <= 360.0 THEN {formula} END",
                phi=sql.get_item(pair, latitude_index + 1),
                theta=sql.get_item(pair, 2 - latitude_index),
                radian=np.pi / 180,
                origin=centre_longitude,
            )
            for formula in (
                "COS(phi * radian) * COS(theta * radian - origin)",
                "COS(phi * radian) * SIN(theta * radian - origin)",
                "SIN(phi * radian)",
            )
        )

    def project_to_plane(vector: Sql) -> Sql:
        along, x, height = (sql.get_item(vector, index) for index in (1, 2, 3))
        terms = {
            "c": np.cos(centre_latitude),
            "s": np.sin(centre_latitude),
            "h": height,
            "a": along,
        }
        y, z = (
            sql.fill_template("c * h - s * a", **terms),
            sql.fill_template("s * h + c * a", **terms),
        )
        axes = [
            sql.fill_template(
                f"ATAN2(SQRT(x * x + y * y), z) * {function}(ATAN2(y, x))", x=x, y=y, z=z
            )
            for function in ("SIN", "COS")
        ]
        return sql.build_array(axes[::-1] if latitude_index else axes)

    on_sphere = project_to_sphere(sql.define_variable("degrees", degrees))
    return (
        on_sphere
        if centre is None
        else project_to_plane(sql.define_variable("direction", on_sphere))
    )
