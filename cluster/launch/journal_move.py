"""`journal move`: takes a stopped cluster's journal, tokens and uploads to another database.

The old journal is kept, but retired, so that no `up` can run a second cluster from it. A move that
is interrupted leaves the old journal whole, and can be run again.
"""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from raykorn.actors.store import tables
from raykorn.actors.store.address import JournalAddress, connect
from raykorn.actors.store.copying import copy_journal
from raykorn.actors.store.database import Database
from raykorn.actors.store.journal import Journal
from raykorn.actors.store.prepare import make_one_file, new_journal, prepare_journal, retire
from raykorn.actors.store.records import ON_A_NODE
from raykorn.actors.store.tables import TOKENS
from raykorn.cluster.launch import journal_location
from raykorn.cluster.launch.joined_ray import last_joined
from raykorn.cluster.launch.local_ray import read_record
from raykorn.cluster.statedir import StateDir, same_folder, write_private
from raykorn.protocol.errors import BadInput
from raykorn.protocol.journal_url import PostgresAddress, split_password
from raykorn.protocol.launch import read_launch_config
from raykorn.protocol.messages import SHIM
from raykorn.protocol.uploads import DIGEST

if TYPE_CHECKING:
    from raykorn.cluster.launch.leadership import Leadership

Progress = Callable[[str], None]


class Moved(NamedTuple):
    source: str
    target: str
    jobs: int
    tasks: int


def move(state: StateDir, url: str, config: Path | None, progress: Progress) -> Moved:
    """`config` names the journal, for a state folder that does not know it."""
    to_sqlite = url in ("sqlite", "sqlite:", "sqlite://", f"sqlite://{state.journal}")
    try:
        to_sqlite or split_password(url)
    except ValueError as error:
        raise BadInput(f"give `sqlite`, for the state folder, or a database: {error}") from None
    state.create()
    if (lock := state.try_lock()) is None:
        raise BadInput("the scheduler is running; stop it with `raykorn down`, or `--keep-tasks`")
    try:
        source = _find_source(state, config, to_sqlite)
        target = state.journal if to_sqlite else journal_location.log_in(url)
        if _are_one(source, target):
            raise BadInput(f"the journal is at {target} already")
        return asyncio.run(_move(state, source, target, progress))
    finally:
        os.close(lock)


def _find_source(state: StateDir, config: Path | None, to_sqlite: bool) -> JournalAddress:
    """A move that was interrupted may have left both a file and a pointer."""
    pointer = journal_location.read_pointer(state)
    if state.journal.exists() and not (pointer and to_sqlite):
        return state.journal
    if named := read_launch_config(config)[0].journal if config else "":
        source = journal_location.log_in(named)
        journal_location.require_cluster(state, source)
        return source
    if found := journal_location.locate(state):
        return found
    raise BadInput(f"{state.path} has no journal; give --config if a file names one")


def _are_one(source: JournalAddress, target: JournalAddress) -> bool:
    if isinstance(source, Path) or isinstance(target, Path):
        return source == target
    from raykorn.actors.store.postgres import schema

    return schema.are_one_database(source, target)


async def _move(
    state: StateDir, source: JournalAddress, target: JournalAddress, progress: Progress
) -> Moved:
    async with AsyncExitStack() as stack:
        if isinstance(source, Path):
            prepare_journal(source)
            with closing(Journal.open(source)) as journal:
                journal_location.ray_namespace(journal, state)
            make_one_file(source)
        else:
            source = await stack.enter_async_context(_retiring(state, source, progress))
        progress("Copying the journal")
        with closing(connect(source, writable=False)) as old:
            if isinstance(target, Path):
                counts = _copy_to_sqlite(state, old)
            else:
                counts = await _copy_to_postgres(state, old, target, isinstance(source, Path))
    if isinstance(target, Path):
        state.journal_pointer.unlink(missing_ok=True)
    else:
        journal_location.write_pointer(state, target, None)
    if isinstance(source, Path):
        retire(source)
        state.tokens.unlink(missing_ok=True)
    return Moved(str(source), str(target), counts["jobs"], counts["tasks"])


@asynccontextmanager
async def _holding(
    state: StateDir, address: PostgresAddress, progress: Progress
) -> AsyncIterator["Leadership"]:
    from raykorn.cluster.launch.leadership import Leadership

    leadership = Leadership(address, state.identity)
    await leadership.acquire(None, progress)
    try:
        yield leadership
    finally:
        await leadership.release()


@asynccontextmanager
async def _retiring(
    state: StateDir, source: PostgresAddress, progress: Progress
) -> AsyncIterator[PostgresAddress]:
    """It is retired first, so that nobody can lead it while it is being copied."""
    from raykorn.actors.store.postgres import schema, uploads

    if not schema.exists(source):
        raise BadInput(f"{source} has no journal")
    moved_by = schema.prepare(source)
    if not same_folder(moved_by, state.identity):  # or else this finishes a move of our own
        journal_location.require_in_use(source)
    async with _holding(state, source, progress) as leadership:
        source = leadership.address
        schema.set_moved_by(source, state.identity)
        try:
            for name in uploads.names(source):
                uploads.restore(source, state.uploads / name)
            yield source
        except BaseException:
            schema.set_moved_by(source, "")
            raise


def _copy_to_sqlite(state: StateDir, old: Database) -> dict[str, int]:
    with old.reading():
        if tokens := Journal(old).value(TOKENS, msgspec.Raw):
            write_private(state.tokens, bytes(tokens).decode())
        with new_journal(state.journal) as new, new.writing():
            counts = copy_journal(old, new)
            new.run("DELETE FROM meta WHERE name = ?", TOKENS)
    return counts


async def _copy_to_postgres(
    state: StateDir, old: Database, target: PostgresAddress, with_token_file: bool
) -> dict[str, int]:
    from raykorn.actors.store.postgres import schema, uploads

    is_retired = bool(schema.prepare(target))
    ours, theirs = Journal(old), Journal.open(target)
    is_our_copy = theirs.cluster() == ours.cluster() and theirs.epoch(SHIM) <= ours.epoch(SHIM)
    if theirs.settings() and not (is_retired or is_our_copy):
        raise BadInput(f"{target} has a journal already, of the cluster {theirs.cluster()}")
    async with _holding(state, target, lambda text: None) as leadership:
        target = leadership.address
        await leadership.note_ray(_ray_with_tasks(state, ours))
        for path in state.uploads.iterdir():
            if re.fullmatch(DIGEST, path.name):
                uploads.save(target, path)
        new = connect(target, writable=True)
        with old.reading(), new.writing():
            new.run(f"TRUNCATE {', '.join(table.name for table in tables.ALL)}")
            counts = copy_journal(old, new)
            if with_token_file and state.tokens.exists():
                new.put(tables.META, [(TOKENS, state.tokens.read_bytes())])
            new.run("UPDATE journal SET moved_by = ''")
    return counts


def _ray_with_tasks(state: StateDir, journal: Journal) -> str:
    """Where `down --keep-tasks` has left tasks, so that no `up` elsewhere runs them again."""
    from raykorn.cluster.launch.takeover import numeric

    local = read_record(state)
    address = last_joined(state) or (local.address if local else "")
    running = (task for task in journal.scan_live_tasks() if task.stage in ON_A_NODE)
    return numeric(address) if address and any(not task.pod for task in running) else ""
