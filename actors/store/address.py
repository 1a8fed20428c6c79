"""Where a journal is. Only opening one in PostgreSQL imports psycopg, which is an extra."""

from pathlib import Path

from raykorn.actors.store.database import Database
from raykorn.actors.store.sqlite import migrations
from raykorn.protocol.journal_url import PostgresAddress

JournalAddress = Path | PostgresAddress


def connect(address: JournalAddress, writable: bool) -> Database:
    if isinstance(address, Path):
        return migrations.open_as_it_is(address, writable)
    from raykorn.actors.store.postgres.database import PostgresDatabase

    return PostgresDatabase(address)
