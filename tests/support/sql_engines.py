"""Runs a query on an Arrow table in DuckDB, PostgreSQL or Spark."""

import duckdb

TABLE = "rows"


def run_on_duckdb(query, table):
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.register(TABLE, table)
        return connection.sql(query).to_arrow_table()


def run_on_postgres(cursor, query, table):
    cursor.adbc_ingest(TABLE, table, mode="replace")
    cursor.execute(query)
    return cursor.fetch_arrow_table()


def run_on_spark(spark, query, table):
    spark.createDataFrame(table).createOrReplaceTempView(TABLE)
    return spark.sql(query).toArrow()
