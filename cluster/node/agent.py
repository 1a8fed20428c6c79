"""The Ray actor on each node. It relays requests to the runner, and stores uploads in its folder.

It keeps no state, so it can be killed and replaced at any time.

The class is pickled by value, because its node may have no Raykorn. At run time it may use only
the standard library, Ray, constants, and the modules that `backends/ray/agents.py` registers. The
scheduler may find an agent that an earlier release created. An agent's name has its `PROTOCOL`, so
a change to the public methods needs a new one.
"""

import asyncio
import fcntl
import hashlib
import json
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import ray

from raykorn.cluster.node import archives
from raykorn.cluster.node.runner.folder import (
    CODE,
    LOCK,
    SOCKET,
    UPLOADS,
    USERS,
    WORK,
    is_ours,
    make_users_folder,
    read_records,
    users_folder,
)
from raykorn.cluster.node.runner.procfs import OWNER, kill_peer
from raykorn.cluster.node.runner.server import POLL_TIMEOUT
from raykorn.cluster.node.shipping import PACKAGE
from raykorn.protocol import runner as wire

RUNNER_TIMEOUT = POLL_TIMEOUT + 20
IDLE_TIMEOUT = 10.0  # an idle agent exits, since Ray's autoscaler keeps any node that has an actor


class Agent:
    def __init__(self, folder: Path, node: str, owner: str, code: dict[str, bytes]) -> None:
        """A relative `folder` is below the node's temporary folder. `code` is `node_code()`."""
        self._folder = tempfile.gettempdir() / folder
        self._node = node
        self._owner = owner
        self._code = code
        self._starting = asyncio.Lock()  # held while a runner is being started
        self._active_calls = 0
        self._idle_timer: asyncio.TimerHandle | None = None

    async def ask(self, request: bytes) -> bytes:
        """Pass an encoded `wire.Request` to the runner's `Server`, and return the reply.

        A runner is started if there is none. If it dies or hangs, the reply has no final newline.
        """
        with self._in_use():
            try:
                reader, writer = await self._connect()
            except OSError:
                async with self._starting:
                    reader, writer = await self._start_runner()
            try:
                writer.write(request + b"\n")
                return await asyncio.wait_for(reader.read(), RUNNER_TIMEOUT)
            except asyncio.TimeoutError:
                # The next request starts a runner that reports the tasks lost.
                kill_peer(writer.get_extra_info("socket"))
                return b""
            except ConnectionError:
                return b""
            finally:
                writer.close()

    async def free_address(self) -> tuple[str, int]:
        """A host and port where a gang's first member can listen for the others."""
        with self._in_use(), socket.socket() as probe:
            probe.bind((ray.util.get_node_ip_address(), 0))
            host, port = probe.getsockname()
            return host, port

    async def has(self, digest: str) -> bool:
        """Whether this upload is here. If so, its expiry is put off."""
        with self._in_use(), suppress(FileNotFoundError):
            os.utime(self._folder / UPLOADS / digest)
            return True
        return False

    async def receive(self, digest: str, offset: int, chunk: bytes, last: bool) -> None:
        """Store one chunk of an upload. The upload appears only when it is complete."""
        with self._in_use():
            draft = self._subfolder(UPLOADS) / f"{digest}.part"
            draft.touch()
            with draft.open("r+b") as file:
                file.seek(offset)
                file.write(chunk)
            if last and draft.stat().st_size == offset + len(chunk):
                draft.replace(draft.with_suffix(""))

    async def stage(
        self, uploads: dict[str, bytes], copies: dict[str, str], for_users: bool
    ) -> dict[str, str]:
        """Store small uploads, by digest, and give each job in `copies` its working directory.

        With `for_users`, the copies go where the runner can give them to their jobs' users.
        Returns the error of each job whose copy could not be made.
        """
        with self._in_use():
            for digest, contents in uploads.items():
                await self.receive(digest, 0, contents, last=True)
            errors = {}
            for job, digest in copies.items():
                try:
                    await self._unpack(digest, job, for_users)
                except Exception as error:  # a damaged archive can raise almost anything
                    errors[job] = f"node {self._node}: {error}"
            return errors

    async def leave(self) -> None:
        """End the runner and its tasks, and remove the folder.

        Exits that the journal does not have yet are kept, with their logs, for the next `up`.
        """
        with self._in_use():
            if not self._folder.exists():
                return
            close: wire.StatusRequest = {"close": True}
            await self.ask(json.dumps(close).encode())
            with (self._folder / LOCK).open("rb") as lock:  # the runner holds it until it exits
                await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
            if is_ours(users := users_folder(self._folder, self._owner)):
                await asyncio.to_thread(shutil.rmtree, users, ignore_errors=True)
            (self._folder / USERS).unlink(missing_ok=True)
            has_unreported_exits = any(read_records(self._folder))
            for part in (CODE, UPLOADS, WORK) if has_unreported_exits else (".",):
                await asyncio.to_thread(shutil.rmtree, self._folder / part, ignore_errors=True)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """Wraps every call. The idle timer runs only while there is none."""
        self._active_calls += 1
        if self._idle_timer:
            self._idle_timer.cancel()
        try:
            yield
        finally:
            self._active_calls -= 1
            if not self._active_calls:
                loop = asyncio.get_running_loop()
                self._idle_timer = loop.call_later(IDLE_TIMEOUT, _end_this_actor)

    async def _unpack(self, digest: str, job: str, for_users: bool) -> None:
        target = self._subfolder(WORK) / job
        if for_users:
            make_users_folder(users := users_folder(self._folder, self._owner))
            target = users / WORK / job
        if not target.exists():
            with _atomic_folder(target) as draft:
                await asyncio.to_thread(archives.unpack, self._folder / UPLOADS / digest, draft)
                draft.chmod(0o700)  # an archive may have an entry for its top folder
        os.utime(target)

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
                if attempt % 50 == 0:  # a second runner does no harm: it exits at once
                    await self._spawn_runner()
                await asyncio.sleep(0.02)
        raise OSError(f"no runner came up on node {self._node}; see {self._folder}/runner.log")

    async def _spawn_runner(self) -> None:
        # Each version of the code has its own folder, since running Ray programs import from it.
        code = self._subfolder(CODE) / hashlib.sha256(repr(self._code).encode()).hexdigest()[:12]
        if not code.exists():
            with _atomic_folder(code) as draft:
                for name, source in self._code.items():
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    (draft / name).write_bytes(source)
        arguments = (self._folder, self._node, self._owner, os.environ["RAY_RAYLET_PID"])
        # -S leaves out site-packages, because the runner must need only the standard library.
        python = (sys.executable, "-S", "-X", "utf8")
        with (self._folder / "runner.log").open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                *(*python, "-m", f"{PACKAGE}.runner", *map(str, arguments)),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=code,
                env=os.environ
                | {OWNER: f"{self._owner}/runner/{self._node}", "PYTHONSAFEPATH": ""},
            )
        await process.wait()  # it forks the daemon, and exits


def _end_this_actor() -> None:
    ray.kill(ray.get_runtime_context().current_actor)


@contextmanager
def _atomic_folder(target: Path) -> Iterator[Path]:
    """Yields a draft folder, which is renamed to `target` only if it is filled without error."""
    draft = Path(tempfile.mkdtemp(dir=target.parent))
    try:
        yield draft
        if not target.exists():
            draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
