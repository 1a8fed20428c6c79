"""The Ray actor on each node: a door to its runner and its logs. It has no state to lose."""

import asyncio
import os
import socket
import sys
from pathlib import Path

import ray

from raykorn.cluster.backends.ray import runner
from raykorn.cluster.backends.ray.runner.folder import SOCKET, log_path
from raykorn.cluster.backends.ray.runner.procfs import OWNER, kill_peer
from raykorn.cluster.backends.ray.runner.server import LONGEST_POLL

RUNNER_PATIENCE = LONGEST_POLL + 20


class Agent:
    def __init__(self, folder: Path, node: str, owner: str, keep_logs: float) -> None:
        self._folder = folder
        self._node = node
        self._owner = owner
        self._keep_logs = keep_logs
        self._starting = asyncio.Lock()

    async def ask(self, request: bytes) -> bytes:
        """Pass a request to the runner, starting one if there is none."""
        try:
            reader, writer = await self._connect()
        except OSError:
            async with self._starting:
                reader, writer = await self._start_runner()
        try:
            writer.write(request + b"\n")
            return await asyncio.wait_for(reader.read(), RUNNER_PATIENCE)
        except TimeoutError:  # the next request starts another, which runs its tasks again
            kill_peer(writer.get_extra_info("socket"))
            return b""
        finally:
            writer.close()

    async def read_log(self, key: str, stream: str, offset: int, limit: int) -> bytes:
        try:
            with log_path(self._folder, key, stream).open("rb") as file:
                return os.pread(file.fileno(), limit, offset)
        except FileNotFoundError:
            return b""

    async def free_address(self) -> tuple[str, int]:
        """Where a gang's first member can listen for the others."""
        with socket.socket() as probe:
            probe.bind((ray.util.get_node_ip_address(), 0))
            host, port = probe.getsockname()
            return host, port

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        folder = os.open(self._folder, os.O_PATH)  # the whole path may be too long for a socket
        try:
            return await asyncio.open_unix_connection(f"/proc/self/fd/{folder}/{SOCKET}")
        finally:
            os.close(folder)

    async def _start_runner(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        for attempt in range(250):
            try:
                return await self._connect()
            except OSError:
                if attempt % 50 == 0:  # a runner that finds another leaves at once
                    await self._spawn_runner()
                await asyncio.sleep(0.02)
        raise OSError(f"no runner came up on node {self._node}; see {self._folder}/runner.log")

    async def _spawn_runner(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        arguments = (
            self._folder,
            self._node,
            self._owner,
            os.environ["RAY_RAYLET_PID"],
            self._keep_logs,
        )
        with (self._folder / "runner.log").open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-X", "utf8", "-m", runner.__name__, *map(str, arguments)),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {OWNER: f"{self._owner}/runner/{self._node}"},
            )
        await process.wait()
