"""The PostgreSQL server that `.ci/postgres` starts; without it, its tests are skipped."""

import os
import uuid
from contextlib import contextmanager

import pytest

URL = os.environ.get("TEST_POSTGRES_URL")


@contextmanager
def create_database():
    """Yield the URL of a new, empty database, and an autocommitting cursor on it."""
    if URL is None:
        pytest.skip("needs PostgreSQL; run the tests under .ci/postgres")
    from adbc_driver_postgresql.dbapi import connect

    name = f"test_{uuid.uuid4().hex}"
    url = f"{URL.rpartition('/')[0]}/{name}"
    with connect(URL, autocommit=True) as server, server.cursor() as administrator:
        administrator.executescript(f"CREATE DATABASE {name}")
        try:
            with connect(url, autocommit=True) as connection, connection.cursor() as cursor:
                yield url, cursor
        finally:
            administrator.executescript(f"DROP DATABASE {name} WITH (FORCE)")
