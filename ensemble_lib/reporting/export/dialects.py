"""The array and text operations in each SQL dialect, as templates that sqlglot parses.

A lower-case name in a template is a parameter. Array positions start at 1.
"""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    name: str
    """As sqlglot and `--dialect` call it."""
    max_characters: int
    """The size bound of a query."""
    bind_value: str | None
    """Evaluates `value` once, as the variable `item` of `body`, in a way that no optimiser inlines.

    None where deeply nested lambdas compile slowly; see `SqlBuilder.build_scope`.
    """
    map_items: str | None
    """The array of `body` for each `item` of `items` and its `idx`; None if there is no index."""
    map_range: str
    """The array of `body` for each integer `item` from `low` to `high`."""
    filter_range: str
    """The integers `item` from 1 to `high` for which `body` is true."""
    get_item: str
    find_item: str
    count_items: str
    sum_items: str
    min_item: str
    max_item: str
    sort_items: str
    concatenate: str
    join_items: str
    float_constant: str
    integer_constant: str
    match_pattern: str
    extract_group: str
    replace_pattern: str
    count_days: str
    """The days from 1970 to the date of the integers `y`, `m` and `d`."""
    constant_brackets: str = "[]"
    """Enclose a constant's `content`: a string, which parses much faster than an array literal."""
    map_values: str = ""
    """`map_items` without `idx`; needed if there is no `bind_value`."""
    result: str = "CAST(value AS INT)"
    """The `cluster` column."""
    first_index: int = 1
    sum_mapped: str | None = None
    """A faster equivalent of `sum_items` of `map_items`."""
    has_non_capturing_groups: bool = True
    get_text_item: str | None = None
    """Replaces `get_item` for an array of strings."""
    format_time: str = "CAST(value AS TEXT)"
    """A date, time, timestamp, interval or string as text that the time patterns match."""
    format_number: str = "CAST(value AS TEXT)"
    fold_case: Callable[[str], str] = str
    """The letter case of an unquoted name, if the case of a quoted one matters."""
    folds_names: bool = False
    """The `fold_names` setting."""
    note: str = ""
    """A sentence for the file's header."""


_UNTESTED_NOTE = "This dialect is generated but untested; compare a sample with ensemble predict."
_DUCKDB = Dialect(
    "duckdb",
    max_characters=4_000_000,
    bind_value=None,
    map_items="LIST_TRANSFORM(items, LAMBDA item, idx: body)",
    map_values="LIST_TRANSFORM(items, LAMBDA item: body)",
    map_range="LIST_TRANSFORM(GENERATE_SERIES(low, high), LAMBDA item: body)",
    filter_range="LIST_FILTER(GENERATE_SERIES(1, high), LAMBDA item: body)",
    get_item="LIST_EXTRACT(items, idx)",
    find_item="LIST_POSITION(items, value)",
    count_items="LEN(items)",
    sum_items="LIST_SUM(items)",
    min_item="LIST_MIN(items)",
    max_item="LIST_MAX(items)",
    sort_items="LIST_SORT(items, 'ASC')",
    concatenate="head || tail",
    join_items="LIST_AGGR(CAST(items AS TEXT[]), 'string_agg', CHR(31))",
    float_constant="CAST(content AS DOUBLE[])",
    integer_constant="CAST(content AS BIGINT[])",
    match_pattern="REGEXP_MATCHES(value, regex)",
    extract_group="REGEXP_EXTRACT(value, regex, 1)",
    replace_pattern="REGEXP_REPLACE(value, regex, replacement, 'g')",
    count_days="MAKE_DATE(y, m, d) - CAST('1970-01-01' AS DATE)",
    # EPOCH gives a year 365.25 days, and the reader 12 months of 30.
    format_time="""CASE WHEN TYPEOF(value) = 'INTERVAL' THEN CAST(
        EPOCH(TRY_CAST(CAST(value AS TEXT) AS INTERVAL))
        - 453600 * YEAR(TRY_CAST(CAST(value AS TEXT) AS INTERVAL)) AS TEXT
    ) ELSE CAST(value AS TEXT) END""",
)
_POSTGRES = Dialect(
    "postgres",
    max_characters=4_000_000,
    bind_value="(SELECT body FROM (SELECT value AS item OFFSET 0) AS bound)",
    map_items=(
        "ARRAY(SELECT body FROM UNNEST(items) WITH ORDINALITY AS t(item, idx) ORDER BY idx)"
    ),
    map_range="ARRAY(SELECT body FROM GENERATE_SERIES(low, high) AS t(item))",
    filter_range="ARRAY(SELECT item FROM GENERATE_SERIES(1, high) AS t(item) WHERE body)",
    get_item="(items)[idx]",
    find_item="ARRAY_POSITION(items, value)",
    count_items="CARDINALITY(items)",
    sum_items="(SELECT SUM(x) FROM UNNEST(items) AS t(x))",
    min_item="(SELECT MIN(x) FROM UNNEST(items) AS t(x))",
    max_item="(SELECT MAX(x) FROM UNNEST(items) AS t(x))",
    sort_items="ARRAY(SELECT x FROM UNNEST(items) AS t(x) ORDER BY x)",
    concatenate="head || tail",
    join_items="ARRAY_TO_STRING(items, CHR(31))",
    float_constant="CAST(content AS FLOAT8[])",
    integer_constant="CAST(content AS INT[])",
    match_pattern="value ~ regex",
    extract_group="SUBSTRING(value FROM regex)",
    replace_pattern="REGEXP_REPLACE(value, regex, replacement, 'g')",
    count_days="MAKE_DATE(y, m, d) - CAST('1970-01-01' AS DATE)",
    constant_brackets="{}",
    # JSON has ISO dates under any DateStyle.
    format_time="""CASE WHEN CAST(PG_TYPEOF(value) AS TEXT) = 'interval' THEN CAST(
        EXTRACT(EPOCH FROM CAST(CAST(value AS TEXT) AS INTERVAL))
        - 453600 * EXTRACT(YEAR FROM CAST(CAST(value AS TEXT) AS INTERVAL)) AS TEXT
    ) ELSE TO_JSON(value) #>> '{}' END""",
    format_number="""CASE WHEN CAST(PG_TYPEOF(value) AS TEXT) = 'money'
        THEN CAST(CAST(CAST(CAST(value AS TEXT) AS MONEY) AS NUMERIC) AS TEXT)
        ELSE CAST(value AS TEXT) END""",
    fold_case=str.lower,
    note="Run SET jit = off first: compiling this query can take longer than running it.",
    sum_mapped="(SELECT SUM(body) FROM UNNEST(items) WITH ORDINALITY AS t(item, idx))",
)
# Spark interprets lambdas, so no generated method can exceed the JVM's size limit.
_SPARK = Dialect(
    "spark",
    max_characters=4_000_000,
    bind_value=None,
    map_items="TRANSFORM(items, (item, idx) -> body)",
    map_values="TRANSFORM(items, item -> body)",
    map_range="TRANSFORM(SEQUENCE(low, high), item -> body)",
    filter_range="FILTER(SEQUENCE(1, high), item -> body)",
    get_item="ELEMENT_AT(items, idx)",
    find_item="CAST(ARRAY_POSITION(items, value) AS INT)",
    count_items="SIZE(items)",
    sum_items="AGGREGATE(items, 0e0, (total, x) -> total + x)",
    min_item="ARRAY_MIN(items)",
    max_item="ARRAY_MAX(items)",
    sort_items="SORT_ARRAY(items)",
    concatenate="head || tail",
    join_items="ARRAY_JOIN(CAST(items AS ARRAY<STRING>), CHR(31))",
    float_constant="FROM_JSON(content, 'array<double>')",
    integer_constant="FROM_JSON(content, 'array<int>')",
    match_pattern="value RLIKE regex",
    extract_group="REGEXP_EXTRACT(value, regex, 1)",
    replace_pattern="REGEXP_REPLACE(value, regex, replacement)",
    count_days="UNIX_DATE(MAKE_DATE(y, m, d))",
    first_index=0,
    # Without a subquery, Spark evaluates a small in-memory table before it folds the constants.
    result="CASE WHEN (SELECT TRUE) THEN CAST(value AS INT) END",
    # A timestamp's string lacks the session's offset, and an interval's is a SQL literal.
    format_time=r"""CASE
        WHEN TYPEOF(value) = 'timestamp'
        THEN CAST(value AS STRING) || DATE_FORMAT(CAST(value AS STRING), 'xxx')
        WHEN TYPEOF(value) LIKE 'interval%'
        THEN REGEXP_REPLACE(
            CAST(CAST(CAST(value AS STRING) AS INTERVAL DAY TO SECOND) AS STRING),
            '^\\D*?(-?)(\\d+) (\\d+):(\\d+):([\\d.]+).*', '$1p$2dt$3h$4m$5s'
        )
        ELSE CAST(value AS STRING) END""",
)
_BIGQUERY = Dialect(
    "bigquery",
    max_characters=1_000_000,
    bind_value="(SELECT body FROM (SELECT * FROM UNNEST([STRUCT(value AS item)])))",
    map_items="ARRAY(SELECT body FROM UNNEST(items) AS item WITH OFFSET AS idx ORDER BY idx)",
    map_range="ARRAY(SELECT body FROM UNNEST(GENERATE_ARRAY(low, high)) AS item ORDER BY item)",
    filter_range="ARRAY(SELECT item FROM UNNEST(GENERATE_ARRAY(1, high)) AS item WHERE body)",
    get_item="(items)[SAFE_ORDINAL(idx)]",
    find_item="(SELECT MIN(i) + 1 FROM UNNEST(items) AS x WITH OFFSET AS i WHERE x = value)",
    count_items="ARRAY_LENGTH(items)",
    sum_items="(SELECT SUM(x) FROM UNNEST(items) AS x)",
    min_item="(SELECT MIN(x) FROM UNNEST(items) AS x)",
    max_item="(SELECT MAX(x) FROM UNNEST(items) AS x)",
    sort_items="ARRAY(SELECT x FROM UNNEST(items) AS x ORDER BY x)",
    concatenate="ARRAY_CONCAT(head, tail)",
    join_items="ARRAY_TO_STRING(ARRAY(SELECT CAST(x AS STRING) FROM UNNEST(items) AS x), CHR(31))",
    float_constant="FLOAT64_ARRAY(PARSE_JSON(content, wide_number_mode => 'round'))",
    integer_constant="INT64_ARRAY(PARSE_JSON(content))",
    match_pattern="REGEXP_CONTAINS(value, regex)",
    extract_group="REGEXP_EXTRACT(value, regex)",
    replace_pattern="REGEXP_REPLACE(value, regex, replacement)",
    count_days="UNIX_DATE(DATE(y, m, d))",
    first_index=0,
    note=_UNTESTED_NOTE,
)
_SNOWFLAKE = Dialect(
    "snowflake",
    max_characters=1_000_000,
    bind_value="GET(TRANSFORM([value], item -> body), 0)",
    map_items=None,
    map_range="TRANSFORM(ARRAY_GENERATE_RANGE(low, high + 1), item -> body)",
    filter_range="FILTER(ARRAY_GENERATE_RANGE(1, high + 1), item -> body)",
    get_item="CAST(GET(items, CAST(idx AS INT) - 1) AS DOUBLE)",
    find_item="ARRAY_POSITION(TO_VARIANT(value), items) + 1",
    count_items="ARRAY_SIZE(items)",
    sum_items="CAST(REDUCE(items, 0e0, (total, x) -> total + x) AS DOUBLE)",
    min_item="CAST(ARRAY_MIN(items) AS DOUBLE)",
    max_item="CAST(ARRAY_MAX(items) AS DOUBLE)",
    sort_items="ARRAY_SORT(items)",
    concatenate="ARRAY_CAT(head, tail)",
    join_items="ARRAY_TO_STRING(items, CHR(31))",
    float_constant="PARSE_JSON(content)",
    integer_constant="PARSE_JSON(content)",
    match_pattern="REGEXP_INSTR(value, regex) > 0",
    extract_group="REGEXP_SUBSTR(value, regex, 1, 1, 'e', idx)",
    replace_pattern="REGEXP_REPLACE(value, regex, replacement)",
    count_days="DATEDIFF(DAY, CAST('1970-01-01' AS DATE), DATE_FROM_PARTS(y, m, d))",
    has_non_capturing_groups=False,
    fold_case=str.upper,
    note=_UNTESTED_NOTE,
    get_text_item="CAST(GET(items, CAST(idx AS INT) - 1) AS TEXT)",
)
DIALECTS = {each.name: each for each in (_DUCKDB, _POSTGRES, _SPARK, _BIGQUERY, _SNOWFLAKE)}
