"""Reading a SQLite file, a DuckDB file or a PostgreSQL URL without Spark."""
