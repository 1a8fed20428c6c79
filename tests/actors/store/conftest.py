"""The journal in each database, for the tests that both must pass."""

from contextlib import closing

import pytest

from raykorn.actors.store.journal import Journal
from raykorn.actors.store.postgres import connections, schema
from raykorn.actors.store.prepare import prepare_journal
from tests.postgres import with_password


@pytest.fixture
def path(tmp_path):
    prepare_journal(path := tmp_path / "odd ?#% name.db")
    return path


@pytest.fixture
def database(postgres):
    schema.prepare(address := connections.log_in(with_password(postgres.new_database())))
    return address


@pytest.fixture(params=["path", "database"], ids=["sqlite", "postgres"])
def address(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def journal(address):
    with closing(Journal.open(address)) as journal:
        yield journal
