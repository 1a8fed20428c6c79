"""What a scheduler checks before it takes the lease, and how it waits as a standby."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.actors.store.postgres import lease as rows
from raykorn.actors.store.postgres.lease import Lease
from raykorn.cluster.launch.joined_ray import JoinedRay
from raykorn.cluster.launch.leadership import Leadership
from raykorn.cluster.launch.unfenced_jobs import UnfencedJobs
from raykorn.cluster.statedir import StateDir, same_folder
from raykorn.protocol.errors import BadInput, first_few
from raykorn.protocol.failover import ROLE_HEADER, Role
from raykorn.protocol.launch import LaunchConfig, Listener

STANDING_BY = "this scheduler is a standby, and takes over when its leader's lease lapses"
BLOCKED = "this scheduler is a standby, and cannot take over now; its logs/supervisor.log says why"
REQUEST_TIMEOUT = 5.0

log = logging.getLogger(__name__)


class Takeover:
    def __init__(self, state: StateDir, config: LaunchConfig, leadership: Leadership) -> None:
        self._state = state
        self._config = config
        self._leadership = leadership
        self._unfenced_jobs = UnfencedJobs(leadership.address)
        self._obstacle = ""  # the last that was logged
        self.warnings: list[str] = []

    async def at_once(self, progress: Callable[[str], None]) -> Lease:
        """Returns the lease as its last holder left it."""
        return await self._leadership.acquire(partial(self._check, False), progress)

    async def standby_warnings(self) -> list[str]:
        lease = await in_thread(partial(rows.read, self._leadership.address))
        if lease.ray in ("", await self._ray_to_join()):
            return []
        if not (jobs := await in_thread(self._unfenced_jobs.find)):
            return []
        return [
            f"{first_few(jobs)} started with no fence, so this standby cannot take over while the"
            " leader's Ray still runs them; `raykorn requeue` starts them again with one"
        ]

    async def as_standby(self, listener: socket.socket, waiting: Callable[[str], None]) -> Lease:
        def note(obstacle: str) -> None:
            if obstacle != self._obstacle:
                self._obstacle = obstacle
                log.warning("%s", f"cannot take over: {obstacle}" if obstacle else "standing by")
            waiting(obstacle)

        ray = await self._ray_to_join()
        tls = _server_context(self._config.api)
        server = await asyncio.start_server(
            self._refuse, sock=listener.dup(), ssl=tls, backlog=1024
        )
        try:
            return await self._leadership.stand_by(ray, partial(self._check, True), note)
        finally:
            server.close()

    async def _check(self, is_standby: bool, lease: Lease) -> None:
        """We must be able to reach Ray, and no task may be left where we could not stop it.

        If that cannot be told, only a person can decide, and does so with a plain `up`.
        """
        own = await self._ray_to_join()
        is_ours_to_end = not own and same_folder(lease.holder, self._state.identity)
        if lease.ray in ("", own) or is_ours_to_end:
            return
        if lease.ties_tasks and not await in_thread(self._unfenced_jobs.find):
            return
        is_running = await in_thread(partial(_is_ray_running, lease))
        doubt = f"tasks may still run on Ray at {lease.ray}, where {lease.holder} left them"
        if is_running:
            raise BadInput(f"{doubt}; join that cluster, or run `raykorn down` there")
        if is_running is None and is_standby:
            raise BadInput(f"{doubt}; if that cluster is gone, take over with a plain `up`")
        if is_running is None:
            self.warnings = [f"{doubt}; unless that cluster is gone, they will now run twice"]

    async def _ray_to_join(self) -> str:
        """Empty if we would start a local cluster."""
        if self._config.ray.address == "local":
            return ""
        ray = JoinedRay(self._state, self._config.ray.address)
        await ray.check()
        return await in_thread(partial(numeric, ray.address))

    async def _refuse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Every request gets a 503, so that clients and load balancers look elsewhere."""

        async def answer() -> None:
            await reader.readuntil(b"\r\n\r\n")
            body = msgspec.json.encode({"error": BLOCKED if self._obstacle else STANDING_BY})
            role = Role.BLOCKED_STANDBY if self._obstacle else Role.STANDBY
            head = (
                f"HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\n"
                f"{ROLE_HEADER}: {role}\r\n"
                f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
            )
            writer.write(head.encode() + body)
            while await reader.read(2**16):  # to close with a body unread would lose the answer
                pass

        with suppress(OSError, EOFError, asyncio.LimitOverrunError, asyncio.TimeoutError):
            await asyncio.wait_for(answer(), REQUEST_TIMEOUT)
        writer.close()


def numeric(address: str) -> str:
    """Two schedulers may name one head differently. This call blocks."""
    host, _, port = address.rpartition(":")
    with suppress(OSError):
        host = socket.gethostbyname(host)
    return f"{host}:{port}"


def _is_ray_running(lease: Lease) -> bool | None:
    """None if its head is out of our reach, as another machine's local cluster always is."""
    host, _, port = lease.ray.rpartition(":")
    if host.startswith("127.") and not lease.holder.startswith(f"{socket.gethostname()}:"):
        return None
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
    except OSError as error:
        return False if isinstance(error, ConnectionRefusedError) else None
    return True


def _server_context(api: Listener) -> ssl.SSLContext | None:
    if not api.tls:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(api.tls.cert, api.tls.key)
    return context
