"""Finds a state folder's journal: its own `journal.db`, or the database that `journal.json` names.

A cluster has one journal. So `up` refuses a configuration that would begin a second one beside it.
"""

from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path

import msgspec

from raykorn.actors.store.journal import Journal, JournalAddress
from raykorn.actors.store.prepare import prepare_journal
from raykorn.cluster.statedir import StateDir, write_private
from raykorn.protocol.errors import BadInput
from raykorn.protocol.journal_url import PostgresAddress, split_password
from raykorn.protocol.launch import read_launch_config


class Pointer(msgspec.Struct):
    """journal.json."""

    url: str  # without a password
    cluster: str
    config: str = ""  # the file that named it, which may have the password


def prepare(state: StateDir, url: str, config: Path | None) -> tuple[JournalAddress, list[str]]:
    """For `up`: create, check or migrate the journal. Returns notes too. This call blocks."""
    pointer = read_pointer(state)
    if not url and pointer:
        raise BadInput(
            f"this cluster's journal is at {pointer.url}; give `up` a file with that as `journal`,"
            " or bring it back with `raykorn journal move sqlite`"
        )
    if not url:
        return state.journal, prepare_journal(state.journal)
    if state.journal.exists():
        raise BadInput(
            f"this cluster's journal is {state.journal}; take it to the database with"
            f" `raykorn journal move {split_password(url)[0]}`, or use another state folder"
        )
    address = log_in(url)
    require_cluster(state, address)
    require_in_use(address)
    write_pointer(state, address, config)
    return address, []


def require_cluster(state: StateDir, address: PostgresAddress) -> None:
    """A mistyped URL must not begin an empty cluster, or take over another."""
    from raykorn.actors.store.postgres import schema

    pointer = read_pointer(state)
    if pointer and not (schema.exists(address) and cluster_of(address) == pointer.cluster):
        raise BadInput(
            f"{address} does not have this state folder's cluster, {pointer.cluster}, which was at"
            f" {pointer.url}; correct the URL, or delete {state.journal_pointer} to give that up"
        )


def require_in_use(address: PostgresAddress) -> None:
    from raykorn.actors.store.postgres import schema

    if moved_by := schema.prepare(address):
        raise BadInput(f"the journal {address} has been moved away, by {moved_by}")


def locate(state: StateDir) -> JournalAddress | None:
    """For commands that run with no supervisor. None if the folder has had no cluster."""
    if (pointer := read_pointer(state)) is None:
        return state.journal if state.journal.exists() else None
    url = pointer.url
    with suppress(BadInput, ValueError):
        if split_password(given := read_launch_config(Path(pointer.config))[0].journal)[0] == url:
            url = given
    return log_in(url)


def log_in(url: str) -> PostgresAddress:
    if not find_spec("psycopg"):
        raise BadInput('PostgreSQL is an extra; add it with: pip install ".[postgres]"')
    from raykorn.actors.store.postgres import connections

    return connections.log_in(url)


def cluster_of(address: JournalAddress) -> str:
    with closing(Journal.open(address, writable=False)) as journal:
        return journal.cluster()


def ray_namespace(journal: Journal, state: StateDir) -> str:
    """That of the cluster's actors and placement groups, which is fixed on first use.

    The first release derived it from the state folder's path, and may have left groups in it.
    """
    if (name := journal.value("namespace", str)) is None:
        name = f"raykorn-{state.owner if journal.settings() else journal.cluster()}"
        journal.set_value("namespace", name)
    return name


def read_pointer(state: StateDir) -> Pointer | None:
    try:
        return msgspec.json.decode(state.journal_pointer.read_bytes(), type=Pointer)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except msgspec.DecodeError as error:
        raise BadInput(f"{state.journal_pointer} is damaged; delete it: {error}") from None


def write_pointer(state: StateDir, address: PostgresAddress, config: Path | None) -> None:
    pointer = Pointer(address.url, cluster_of(address), str(config or ""))
    write_private(state.journal_pointer, msgspec.json.encode(pointer).decode())
