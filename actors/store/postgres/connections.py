"""A process's connections to PostgreSQL. No call waits for long, however the server is lost.

A server that is frozen or cut off never answers, so each wait has a deadline of our own. Once one
has failed, all calls fail at once, until a thread has reached the server again. So an event loop
that reads the journal loses one `TIMEOUT` to an outage, and not one for each read.
"""

import json
import os
import select
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict

from raykorn.actors.store.database import JournalError
from raykorn.protocol.errors import BadInput
from raykorn.protocol.journal_url import PostgresAddress, split_password

TIMEOUT = 8.0  # for each answer
PROBE_EVERY = 0.25
MAX_IDLE = 4

_DEFAULTS: dict[str, Any] = {
    "connect_timeout": 3,  # for each host
    "target_session_attrs": "read-write",  # of several hosts, the primary
    "application_name": "raykorn",
    "client_encoding": "UTF8",
}
_SESSION = f"""
    SET search_path = raykorn; SET statement_timeout = {int(2000 * TIMEOUT)};
    -- Every query is written for an index. A plan made while its table was small must use it too.
    SET enable_seqscan = off; SET jit = off;
    -- The server must soon free the locks of a client that has been cut off.
    SET tcp_user_timeout = 5000; SET tcp_keepalives_idle = 3; SET tcp_keepalives_interval = 1;
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off'
"""
# libpq looks for these in the home folder, and the actors may have another.
_TLS_FILES = {"sslrootcert": "root.crt", "sslcert": "postgresql.crt", "sslkey": "postgresql.key"}


class Connection(psycopg.Connection[tuple[Any, ...]]):
    timeout: float | None = None  # in place of `TIMEOUT`

    def wait(self, gen: Any, *arguments: Any, **keywords: Any) -> Any:
        """psycopg does all its waiting here."""
        return super().wait(self._with_deadline(gen), *arguments, **keywords)

    def _with_deadline(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        timeout = self.timeout or TIMEOUT
        deadline, ready = time.monotonic() + timeout, None
        while True:
            try:
                wanted = steps.send(ready)
            except StopIteration as done:
                return done.value
            if ready := (yield wanted):  # a large transfer may take long, if it goes on
                deadline = time.monotonic() + timeout
            elif time.monotonic() > deadline:
                self.pgconn.finish()
                raise psycopg.OperationalError(f"it did not answer within {timeout:g}s")


class Pool:
    def __init__(self, parameters: dict[str, Any]) -> None:
        self._parameters = parameters
        self._idle: list[Connection] = []
        self._outage = ""  # while the server cannot be reached, the cause
        self._lock = threading.Lock()

    @contextmanager
    def borrow(self) -> Iterator[Connection]:
        if cause := self._outage:
            raise psycopg.OperationalError(cause)
        connection = None
        try:
            connection = self._take_idle() or _connect(self._parameters)
            yield connection
        except psycopg.Error as error:
            if connection and isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                connection.close()  # it would stay so, even once another server can be written to
            if connection is None or connection.closed:
                self._note_outage(error)
            raise
        finally:
            if connection:
                self._give_back(connection)

    def _take_idle(self) -> Connection | None:
        with suppress(IndexError):
            while connection := self._idle.pop():
                waiting = select.poll()
                waiting.register(connection, select.POLLIN)
                if not waiting.poll(0):  # only a server that is closing it writes to an idle one
                    return connection
                connection.close()
        return None

    def _give_back(self, connection: Connection) -> None:
        is_idle = connection.info.transaction_status is pq.TransactionStatus.IDLE
        if is_idle and len(self._idle) < MAX_IDLE:
            self._idle.append(connection)
        else:
            connection.close()  # which rolls back what it has begun

    def _note_outage(self, error: psycopg.Error) -> None:
        with self._lock:
            is_new, self._outage = not self._outage, _cause(error)
        if is_new:
            threading.Thread(target=self._probe, daemon=True).start()

    def _probe(self) -> None:
        while connection := self._take_idle():
            connection.close()
        while True:
            try:
                self._idle.append(_connect(self._parameters))
            except psycopg.Error as error:
                self._outage = _cause(error)
                time.sleep(PROBE_EVERY)
            else:
                self._outage = ""
                return


@cache
def _pool(secrets: str) -> Pool:
    return Pool(json.loads(Path(secrets).read_bytes()))


@contextmanager
def connected(
    address: PostgresAddress, action: str, timeout: float | None = None
) -> Iterator[Connection]:
    """A connection in autocommit mode. Its failures become `cannot ACTION the journal: cause`."""
    try:
        with _pool(address.secrets).borrow() as connection:
            connection.timeout = timeout
            yield connection
    except psycopg.Error as error:
        raise JournalError(f"cannot {action} the journal {address}: {_cause(error)}") from None


def log_in(url: str) -> PostgresAddress:
    """Connect as libpq's variables and files say, and keep what it took for our other processes.

    That is kept in this process's memory, so the address is valid only for as long as this lives.
    """
    public, secret = split_password(url)
    try:
        given = _DEFAULTS | conninfo_to_dict(public) | secret
    except psycopg.Error as error:  # what it names may be the rest of a password that has a &
        cause = "it has a parameter that libpq does not know" if secret else _cause(error)
        raise BadInput(f"the journal's URL is wrong: {cause}") from None
    try:
        with _connect(given) as connection:
            found = connection.info.get_parameters() | {"password": connection.info.password}
    except psycopg.Error as error:
        raise JournalError(f"cannot reach the journal {public}: {_cause(error)}") from None
    tls = {name: Path("~/.postgresql", file).expanduser() for name, file in _TLS_FILES.items()}
    parameters = {name: str(path) for name, path in tls.items() if os.path.exists(path)}
    # psycopg has put one host and its address in place of a list, or of a name that may move.
    parameters |= {name: value for name, value in found.items() if name != "hostaddr"}
    descriptor = os.memfd_create("journal")
    os.fchmod(descriptor, 0o600)
    os.write(descriptor, json.dumps(parameters | given).encode())
    return PostgresAddress(public, f"/proc/{os.getpid()}/fd/{descriptor}")


def _connect(parameters: dict[str, Any]) -> Connection:
    connection = Connection.connect(autocommit=True, **parameters)
    try:
        connection.execute(_SESSION)
    except BaseException:
        connection.close()
        raise
    return connection


def _cause(error: psycopg.Error) -> str:
    return str(error).strip().partition("\n")[0].removeprefix("connection failed: ")
