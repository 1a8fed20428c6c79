"""Users' uploads in the database. The state folder's `uploads/` is then only a cache of these.

An upload is named by its digest, so these writes need neither the writers' lock nor a term. Every
call here blocks.
"""

import os
import tempfile
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

from raykorn.actors.store.postgres.connections import connected
from raykorn.protocol.journal_url import PostgresAddress

PART_BYTES = 4 * 2**20


def save(address: PostgresAddress, path: Path) -> None:
    """If the database has it already, this only puts off its expiry."""
    with connected(address, "write") as connection:
        # A row that has just been touched is left alone, so a stream of submissions writes none.
        fresh = "SELECT 1 FROM uploads WHERE name = %s AND used > now() - interval '5 minutes'"
        if connection.execute(fresh, [path.name]).fetchall():
            return
        with connection.transaction():
            connection.execute("SET LOCAL idle_in_transaction_session_timeout = '20s'")
            connection.execute(
                """INSERT INTO uploads VALUES (%s, now())
                   ON CONFLICT (name) DO UPDATE SET used = now()""",
                [path.name],
            )
            has_parts = "SELECT 1 FROM upload_parts WHERE name = %s LIMIT 1"
            if connection.execute(has_parts, [path.name]).fetchall():
                return
            with path.open("rb") as file:
                for part, data in enumerate(iter(partial(file.read, PART_BYTES), b"")):
                    row = (path.name, part, data)
                    connection.execute("INSERT INTO upload_parts VALUES (%s, %s, %b)", row)


def restore(address: PostgresAddress, path: Path) -> bool:
    """Write the upload of this name to the path. Returns False if the database lacks it."""
    with connected(address, "read") as connection, connection.transaction():
        connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        if not connection.execute("SELECT 1 FROM uploads WHERE name = %s", [path.name]).fetchall():
            return False
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".") as draft:
            query = "SELECT data FROM upload_parts WHERE name = %s AND part = %s"
            for part in count():
                if not (
                    row := connection.execute(query, [path.name, part], binary=True).fetchone()
                ):
                    break
                draft.write(row[0])
            draft.flush()
            os.fsync(draft.fileno())
            with suppress(FileExistsError):
                os.link(draft.name, path)
    return True


def names(address: PostgresAddress) -> list[str]:
    with connected(address, "read") as connection:
        return [name for (name,) in connection.execute("SELECT name FROM uploads")]


def expire(
    address: PostgresAddress, in_use: Collection[str], kept: Collection[str], after: float
) -> None:
    """Delete those not used for `after` seconds, but for `kept`. Those `in_use` are used now."""
    with connected(address, "write") as connection:
        connection.execute("UPDATE uploads SET used = now() WHERE name = ANY(%s)", [list(in_use)])
        is_old = "used < now() - make_interval(secs => %s)"
        old = {
            name
            for (name,) in connection.execute(f"SELECT name FROM uploads WHERE {is_old}", [after])
        }
        names = sorted(old.difference(kept))
        for first in range(0, len(names), 20):  # each may have hundreds of megabytes
            statement = f"DELETE FROM uploads WHERE name = ANY(%s) AND {is_old}"
            connection.execute(statement, [names[first : first + 20], after])
