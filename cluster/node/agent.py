"""The Ray actor on each node: a door to its runner and its folder. It has no state to lose.

It reaches its node pickled by value, so it may use only Ray and the runner's modules.
"""

import asyncio
import fcntl
import hashlib
import os
import shutil
import socket
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import ray

from raykorn.cluster.node.runner.folder import ATTEMPTS, CODE, LOCK, SOCKET, UPLOADS, WORK
from raykorn.cluster.node.runner.procfs import OWNER, kill_peer
from raykorn.cluster.node.runner.server import LONGEST_POLL
from raykorn.cluster.node.shipping import PACKAGE

RUNNER_PATIENCE = LONGEST_POLL + 20
IDLE_FOR = 10.0  # then it leaves: Ray's autoscaler keeps any node that has an actor


class Agent:
    def __init__(self, folder: Path, node: str, owner: str, code: dict[str, bytes]) -> None:
        """A relative folder is below the node's own temporary folder."""
        self._folder = tempfile.gettempdir() / folder
        self._node = node
        self._owner = owner
        self._code = code
        self._starting = asyncio.Lock()
        self._calls = 0
        self._farewell: asyncio.TimerHandle | None = None

    async def ask(self, request: bytes) -> bytes:
        """Pass a request to the runner, starting one if there is none."""
        with self._in_use():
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

    async def free_address(self) -> tuple[str, int]:
        """Where a gang's first member can listen for the others."""
        with self._in_use(), socket.socket() as probe:
            probe.bind((ray.util.get_node_ip_address(), 0))
            host, port = probe.getsockname()
            return host, port

    async def has(self, digest: str) -> bool:
        with self._in_use(), suppress(FileNotFoundError):
            os.utime(self._folder / UPLOADS / digest)
            return True
        return False

    async def receive(self, digest: str, offset: int, chunk: bytes, last: bool) -> None:
        with self._in_use():
            draft = self._subfolder(UPLOADS) / f"{digest}.part"
            draft.touch()
            with draft.open("r+b") as file:
                file.seek(offset)
                file.write(chunk)
            if last and draft.stat().st_size == offset + len(chunk):
                draft.replace(draft.with_suffix(""))

    async def unpack(self, digest: str, job: str) -> None:
        """Give the job its copy of a working directory, unless it has one."""
        with self._in_use():
            if not (target := self._subfolder(WORK) / job).exists():
                with _drafted(target) as draft:
                    await asyncio.to_thread(_unzip, self._folder / UPLOADS / digest, draft)
            os.utime(target)

    async def leave(self) -> None:
        """End the runner and its tasks. Only ends that the journal has yet to hear of stay."""
        with self._in_use():
            if not self._folder.exists():
                return
            await self.ask(b'{"close": true}')
            with (self._folder / LOCK).open("rb") as lock:
                await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
            unheard = any((self._folder / ATTEMPTS).iterdir())
            for part in (CODE, UPLOADS, WORK) if unheard else (".",):
                await asyncio.to_thread(shutil.rmtree, self._folder / part, ignore_errors=True)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self._calls += 1
        if self._farewell:
            self._farewell.cancel()
        try:
            yield
        finally:
            self._calls -= 1
            if not self._calls:
                self._farewell = asyncio.get_running_loop().call_later(IDLE_FOR, _end_this_actor)

    def _subfolder(self, name: str) -> Path:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._check_owner(self._folder.lstat())
        (self._folder / name).mkdir(exist_ok=True)
        return self._folder / name

    def _check_owner(self, status: os.stat_result) -> None:
        if status.st_uid != os.geteuid():  # anyone can make a folder in /tmp
            raise PermissionError(f"{self._folder} on node {self._node} belongs to another user")

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        folder = os.open(self._folder, os.O_PATH)  # the whole path may be too long for a socket
        try:
            self._check_owner(os.fstat(folder))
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
        code = self._subfolder(CODE) / hashlib.sha256(repr(self._code).encode()).hexdigest()[:12]
        if not code.exists():
            with _drafted(code) as draft:
                for name, source in self._code.items():
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    (draft / name).write_bytes(source)
        arguments = (self._folder, self._node, self._owner, os.environ["RAY_RAYLET_PID"])
        with (self._folder / "runner.log").open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-X", "utf8", "-m", f"{PACKAGE}.runner", *map(str, arguments)),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=code,
                env=os.environ
                | {OWNER: f"{self._owner}/runner/{self._node}", "PYTHONSAFEPATH": ""},
            )
        await process.wait()


def _end_this_actor() -> None:
    ray.kill(ray.get_runtime_context().current_actor)


@contextmanager
def _drafted(target: Path) -> Iterator[Path]:
    """A folder that appears whole or not at all."""
    draft = Path(tempfile.mkdtemp(dir=target.parent))
    try:
        yield draft
        if not target.exists():
            draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _unzip(archive: Path, target: Path) -> None:
    with zipfile.ZipFile(archive) as files:
        for entry in files.infolist():
            path = files.extract(entry, target)  # it keeps every name within the target
            if entry.external_attr >> 16 & 0o100:
                os.chmod(path, 0o755)
