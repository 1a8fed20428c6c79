"""The journal's tables in PostgreSQL, all in the schema `raykorn`.

They are those of SQLite's present format, whose number they share. What SQLite's queries take from
a record's JSON has a column here, because PostgreSQL's JSON types refuse some strings.
"""

import uuid

from raykorn.actors.store.postgres.connections import Connection, connected
from raykorn.actors.store.sqlite.migrations import FORMAT
from raykorn.actors.store.tables import encode
from raykorn.protocol.errors import BadInput
from raykorn.protocol.journal_url import PostgresAddress

_CREATION_LOCK = int.from_bytes(b"RKRN", "big")
_TEXT = 'text COLLATE "C"'  # as in SQLite, whatever the database's locale
# An entry of an index has at most 2,704 bytes, and a queue's path may be longer.
USAGE_NAMES = 'md5(queue), md5("user"), md5(resource)'

_TABLES = f"""
CREATE TABLE journal (
    format integer NOT NULL, moved_by text NOT NULL DEFAULT '',
    -- Every write begins by updating this one row, so writers take turns and check their term.
    term bigint NOT NULL DEFAULT 0, commits bigint NOT NULL DEFAULT 0
);
CREATE TABLE last_ids (name {_TEXT} PRIMARY KEY, id bigint NOT NULL);
CREATE TABLE meta (name {_TEXT} PRIMARY KEY, body bytea NOT NULL);
CREATE TABLE epochs (actor {_TEXT} PRIMARY KEY, epoch bigint NOT NULL);
CREATE TABLE jobs (
    number bigint PRIMARY KEY, request {_TEXT} NOT NULL UNIQUE, finished float8, state {_TEXT},
    queue {_TEXT}, "user" {_TEXT}, name {_TEXT}, body bytea NOT NULL, named boolean, uploads bytea
);
CREATE INDEX jobs_by_end ON jobs (finished) WHERE finished IS NOT NULL;
CREATE INDEX unfinished_jobs ON jobs (number) WHERE finished IS NULL;
CREATE INDEX jobs_by_state ON jobs (state, number);
CREATE TABLE tasks (
    job bigint, idx bigint, live boolean NOT NULL, body bytea NOT NULL, stage {_TEXT},
    outcome {_TEXT}, pod {_TEXT}, started boolean, nodes {_TEXT}, PRIMARY KEY (job, idx)
) WITH (fillfactor = 50);
CREATE INDEX live_tasks ON tasks (job, idx) WHERE live;
CREATE TABLE blocks (id bigint PRIMARY KEY, body bytea NOT NULL);
CREATE TABLE usage (
    minute bigint, queue {_TEXT}, "user" {_TEXT}, resource {_TEXT}, rise float8, lateness float8
);
CREATE UNIQUE INDEX usage_key ON usage (minute, {USAGE_NAMES});
CREATE TABLE usage_totals (
    length bigint, minute bigint, queue {_TEXT}, "user" {_TEXT}, resource {_TEXT},
    rise float8, lateness float8
);
CREATE UNIQUE INDEX usage_totals_key ON usage_totals (length, minute, {USAGE_NAMES});
CREATE TABLE events (
    id bigint PRIMARY KEY, at float8, kind {_TEXT}, text text,
    job bigint, task bigint, attempt bigint, queue {_TEXT}, node {_TEXT}
);
CREATE INDEX events_by_job ON events (job, task, id);
CREATE TABLE admin_log (
    id bigint PRIMARY KEY, at float8, "user" {_TEXT}, action {_TEXT}, subject text, text text
);
CREATE TABLE uploads (name {_TEXT} PRIMARY KEY, used timestamptz NOT NULL);
CREATE TABLE upload_parts (
    name {_TEXT} REFERENCES uploads ON DELETE CASCADE, part integer, data bytea NOT NULL,
    PRIMARY KEY (name, part)
);
ALTER TABLE upload_parts ALTER data SET STORAGE EXTERNAL;
CREATE TABLE lease (
    term bigint NOT NULL, renewals bigint NOT NULL, is_held boolean NOT NULL,
    holder text NOT NULL, ray text NOT NULL, ties_tasks boolean NOT NULL
);
CREATE TABLE standbys (holder text PRIMARY KEY, ray text NOT NULL, seen timestamptz NOT NULL);
INSERT INTO journal (format) VALUES ({FORMAT});
INSERT INTO last_ids VALUES ('events', 0), ('admin_log', 0);
INSERT INTO lease VALUES (0, 0, false, '', '', false)
"""


def exists(address: PostgresAddress) -> bool:
    with connected(address, "open") as connection:
        return _exists(connection)


def prepare(address: PostgresAddress) -> str:
    """Create the tables unless they are there. Returns who has moved the journal, if anyone."""
    with connected(address, "create") as connection, connection.transaction():
        connection.execute("SELECT pg_advisory_xact_lock(%s)", [_CREATION_LOCK])
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            raise BadInput(f"the database {address} has the encoding {encoding}; it must be UTF8")
        if not _exists(connection):
            _create(connection)
        [(found, moved_by)] = connection.execute("SELECT format, moved_by FROM journal").fetchall()
    if found > FORMAT:
        raise BadInput(
            f"the journal {address} has format {found}, and this release reads up to {FORMAT};"
            " it was left as it is. Upgrade Raykorn."
        )
    return str(moved_by)


def are_one_database(*addresses: PostgresAddress) -> bool:
    """A URL can be spelt in many ways."""
    found = set()
    for address in addresses:
        with connected(address, "open") as connection:
            query = "SELECT pg_postmaster_start_time(), current_database()"
            found.update(connection.execute(query).fetchall())
    return len(found) == 1


def set_moved_by(address: PostgresAddress, holder: str) -> None:
    with connected(address, "write") as connection:
        connection.execute("UPDATE journal SET moved_by = %s", [holder])


def _exists(connection: Connection) -> bool:
    query = "SELECT 1 FROM pg_tables WHERE schemaname = 'raykorn' AND tablename = 'journal'"
    return bool(connection.execute(query).fetchall())


def _create(connection: Connection) -> None:
    # An admin may have made the schema, for a user who has no right to.
    if not connection.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'raykorn'").fetchall():
        connection.execute("CREATE SCHEMA raykorn")
    connection.execute(_TABLES)
    cluster = encode(uuid.uuid4().hex[:12])
    connection.execute("INSERT INTO meta VALUES ('cluster', %s)", [cluster])
