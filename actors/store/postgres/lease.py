"""The lease that says which scheduler leads, as rows of the database.

Nothing here compares two machines' clocks. The holder keeps counting its renewals up, and whoever
has watched that count stand still for long enough may take the lease. `launch/leadership.py` does
the timing. Safety does not rest on it: taking the lease begins a new term, and the journal refuses
every write of an earlier one.
"""

from typing import NamedTuple

from raykorn.actors.store.postgres.connections import connected
from raykorn.protocol.journal_url import PostgresAddress

STANDBY_SEEN_WITHIN = "20 seconds"
RENEWAL_TIMEOUT = 3.0  # so that a connection that has stalled leaves time to try another

# A renewal that a crash of the database loses does no harm, so it need not wait for the disk.
_NOT_DURABLE = "set_config('synchronous_commit', 'off', true)"
# The last leader may be frozen or cut off in the middle of a commit.
_END_WRITERS = """
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE relation = 'journal'::regclass AND mode = 'RowExclusiveLock'
    AND datname = current_database() AND usename = current_user AND pid != pg_backend_pid()
"""


class Lease(NamedTuple):
    term: int
    renewals: int
    is_held: bool  # its holder has not given it up, but may have died
    holder: str  # the last one: its host and its state folder
    ray: str  # the address of the Ray cluster on which its tasks may be running, if any
    ties_tasks: bool  # those tasks are fenced if it stops renewing; see `runner/membership.py`


class Standby(NamedTuple):
    holder: str
    ray: str  # empty if it would start a local cluster


def read(address: PostgresAddress, as_standby: Standby | None = None) -> Lease:
    with connected(address, "read") as connection:
        if as_standby:
            connection.execute(
                f"""INSERT INTO standbys VALUES (%s, %s, now()) ON CONFLICT (holder)
                    DO UPDATE SET ray = excluded.ray, seen = now() RETURNING {_NOT_DURABLE}""",
                as_standby,
            )
        query = f"SELECT {', '.join(Lease._fields)} FROM lease"
        return Lease(*connection.execute(query).fetchall()[0])


def take(address: PostgresAddress, seen: Lease, holder: str) -> Lease | None:
    """Returns None if the lease is no longer as it was seen."""
    with connected(address, "write") as connection, connection.transaction():
        connection.execute("SET LOCAL idle_in_transaction_session_timeout = '5s'")
        taken = connection.execute(
            """UPDATE lease SET term = term + 1, renewals = renewals + 1, is_held = true,
               holder = %s WHERE term = %s AND renewals = %s""",
            [holder, seen.term, seen.renewals],
        )
        if not taken.rowcount:
            return None
        connection.execute(_END_WRITERS)
        connection.execute("UPDATE journal SET term = %s", [seen.term + 1])
        connection.execute(
            "DELETE FROM standbys WHERE holder = %s OR seen < now() - interval '1 day'", [holder]
        )
    return seen._replace(term=seen.term + 1, is_held=True, holder=holder)


def renew(address: PostgresAddress, lease: Lease) -> list[Standby] | None:
    """Store the holder's own fields too. Returns the standbys, or None if it has been deposed."""
    with connected(address, "reach", RENEWAL_TIMEOUT) as connection:
        renewed = connection.execute(
            f"""UPDATE lease SET renewals = renewals + 1, is_held = %s, ray = %s, ties_tasks = %s
                WHERE term = %s RETURNING {_NOT_DURABLE}""",
            [lease.is_held, lease.ray, lease.ties_tasks, lease.term],
        )
        if not renewed.rowcount:
            return None
        rows = connection.execute(
            f"""SELECT holder, ray FROM standbys
                WHERE seen > now() - interval '{STANDBY_SEEN_WITHIN}' ORDER BY holder"""
        )
        return [Standby(*row) for row in rows]


def withdraw(address: PostgresAddress, standby: Standby) -> None:
    with connected(address, "write") as connection:
        connection.execute("DELETE FROM standbys WHERE holder = %s", [standby.holder])
