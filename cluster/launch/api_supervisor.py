"""Starts, watches, replaces and stops the API's process.

The supervisor keeps the listening socket, and each process inherits it. So the port never changes,
and a client that connects during a restart simply waits. The process exits when its channel closes,
which also happens when the supervisor is killed.
"""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import psutil

from raykorn.actors.runtime.lifecycle import Background, in_thread
from raykorn.cluster.launch import processes
from raykorn.cluster.launch.channel import Channel, ChannelClosed
from raykorn.cluster.launch.watchdog import ProcessShare, Stalled, Watchdog
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.api_calls import ApiCalls, ApiSetup, SupervisorCalls
from raykorn.protocol.compat import python_module
from raykorn.protocol.errors import RaykornError, describe
from raykorn.protocol.launch import Listener, Tls
from raykorn.protocol.tls import memory_file

LOAD_TIMEOUT = 120.0
STOP_TIMEOUT = 3.0
HEALTH_EVERY = 0.5
STABLE_AFTER = 10.0  # a process that has run this long is replaced with no pause
LONGEST_BACKOFF = 8.0

log = logging.getLogger(__name__)


class ApiProcess:
    """One incarnation. It loads its modules at once, and serves from `open` on."""

    def __init__(self, state: StateDir, listener: socket.socket) -> None:
        self._socket, theirs = socket.socketpair()
        descriptors = (theirs.fileno(), listener.fileno())
        with theirs:
            self._child = subprocess.Popen(
                [*python_module("raykorn.cluster.api.main"), *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                env=os.environ | processes.mark(state, processes.API),
                pass_fds=descriptors,
            )
        self.process = psutil.Process(self._child.pid)
        self._channel: Channel | None = None
        self._calls: ApiCalls  # set by `open`
        self.admission_error = "the API's process is starting"

    @property
    def was_opened(self) -> bool:
        return self._channel is not None

    async def open(self, setup: ApiSetup, supervisor: SupervisorCalls) -> str:
        self._channel = await Channel.over(self._socket)
        self._serving = asyncio.create_task(self._channel.serve(supervisor))
        self._calls = self._channel.other_end
        watchdog = Watchdog(LOAD_TIMEOUT, ProcessShare(self.process))
        grpc_address: str = await watchdog.wait(self._calls.open(setup))
        self.admission_error = await watchdog.wait(self._calls.health(0))
        return grpc_address

    async def watch(self, hang_timeout: float) -> None:
        """Never returns. It raises when the process has died or hung."""
        while True:
            watchdog = Watchdog(HEALTH_EVERY + hang_timeout, ProcessShare(self.process))
            self.admission_error = await watchdog.wait(self._calls.health(HEALTH_EVERY))

    async def stop(self, grace: float) -> None:
        """The process is gone when this returns. It has `grace` seconds to finish its replies."""
        try:
            if self._channel:
                self._channel.close()
                await in_thread(partial(processes.wait_gone, [self.process], grace))
            else:
                self._socket.close()
        finally:
            processes.send([self.process], signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            await in_thread(partial(self._child.wait, STOP_TIMEOUT))


class ApiSupervisor:
    def __init__(
        self, state: StateDir, listener: socket.socket, fail: Callable[[BaseException], None]
    ) -> None:
        """The first process begins to load now, so that it does so while Ray starts."""
        self._state = state
        self._listener = listener
        self._background = Background(fail)
        self._current = ApiProcess(state, listener)
        self._tls_files = ExitStack()
        self.grpc_address: str | None = None
        self.restarts = 0

    @property
    def pid(self) -> int:
        return self._current.process.pid

    @property
    def admission_error(self) -> str:
        return self._current.admission_error

    async def open(self, setup: ApiSetup, supervisor: SupervisorCalls) -> None:
        listeners = {"api": setup.config.api, "grpc": setup.config.grpc}
        kept = {name: self._with_tls_in_memory(one) for name, one in listeners.items()}
        setup = setup._replace(config=setup.config.model_copy(update=kept))
        # A standby's process may have waited for months, or have failed to open the journal.
        if self._current.was_opened or not processes.is_alive(self._current.process):
            await self._current.stop(grace=0)
            self._current = ApiProcess(self._state, self._listener)
        try:
            self.grpc_address = await self._current.open(setup, supervisor)
        except (ChannelClosed, Stalled, psutil.Error) as error:
            cause = f"{_cause(error)}; see {self._state.logs}"
            raise RaykornError(f"the API failed to start: {cause}") from None
        self._background.spawn(self._keep_running(setup, supervisor))

    async def stop(self) -> None:
        """Valid however far the start got, and more than once."""
        await self._background.cancel()
        self._listener.close()
        await self._current.stop(STOP_TIMEOUT)
        self._tls_files.close()

    def _with_tls_in_memory(self, listener: Listener) -> Listener:
        """Each process serves the pair that `up` checked, whatever has become of its files."""
        if not listener.tls:
            return listener

        def copy(path: str) -> str:
            return self._tls_files.enter_context(memory_file(Path(path).read_bytes()))

        tls = Tls(cert=copy(listener.tls.cert), key=copy(listener.tls.key))
        return listener.model_copy(update={"tls": tls})

    async def _keep_running(self, setup: ApiSetup, supervisor: SupervisorCalls) -> None:
        """Scheduling goes on without the API, so no failure of it is ever final."""
        backoff = 0.0
        while True:
            began = time.monotonic()
            try:
                if self.restarts:
                    self._current = ApiProcess(self._state, self._listener)
                    setup = setup._replace(grpc_address=self.grpc_address)
                    self.grpc_address = await self._current.open(setup, supervisor)
                await self._current.watch(setup.config.supervisor.hang_timeout)
            except Exception as error:
                log.warning("the API ended, and starts again: %s", _cause(error))
            await self._current.stop(grace=0)
            backoff = 0.0 if time.monotonic() - began > STABLE_AFTER else backoff
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff or 1.0, LONGEST_BACKOFF)
            self.restarts += 1


def _cause(error: Exception) -> str:
    if isinstance(error, ChannelClosed | psutil.Error):
        return "its process died"
    return "it hung" if isinstance(error, Stalled) else describe(error)
