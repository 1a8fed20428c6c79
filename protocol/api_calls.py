"""The calls between the supervisor and the API's process. See `cluster/launch/channel.py`."""

from pathlib import Path
from typing import NamedTuple, Protocol

from raykorn.protocol.actor_calls import Call
from raykorn.protocol.backend import Inventory
from raykorn.protocol.journal_url import PostgresAddress
from raykorn.protocol.launch import LaunchConfig
from raykorn.protocol.runner import SessionRequest, SessionState
from raykorn.protocol.views import StatusView


class ApiSetup(NamedTuple):
    config: LaunchConfig
    state_dir: Path
    started: float  # when the scheduler started
    database: PostgresAddress | None = None  # unless the journal is in the state folder
    node_path: str = ""  # the PATH of this machine's Ray node, which its tasks inherit
    grpc_address: str | None = None  # of the process before this one, whose port it keeps
    queues: str = ""  # the queue file of the configuration, for the admission webhook


class ApiCalls(Protocol):
    """What the supervisor asks of the API's process. See `cluster/api/main.py`."""

    async def open(self, setup: ApiSetup) -> str:
        """Begin to serve. Returns the gRPC server's address."""

    async def health(self, after: float) -> str:
        """Answers after a delay, so a caller that keeps one waiting sees a death at once.

        Returns what is wrong with the admission webhook, if anything.
        """


class SupervisorCalls(Protocol):
    """What the API asks of the supervisor, which alone is connected to Ray."""

    async def status(self) -> StatusView: ...

    async def call_actor(self, name: str, call: Call, restart_timeout: float) -> bytes:
        """The pickled result. It waits so long for the actor to run, then raises Unavailable."""

    async def inventory(self) -> Inventory:
        """What really exists on the backend."""

    async def ask_session(
        self, node: str, generation: str, request: SessionRequest
    ) -> SessionState | None:
        """Pass a request to a node's runner. None means that it has no such session."""
