"""Gets the files of a node's starts to that node: working directories, calls and environments.

The starts that wait are staged together, in one call to the agent. Only a large upload takes calls
of its own. What has been staged is remembered for a while, so the later tasks of a job cost none.
"""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.cluster.backends.ray.agents import AgentClient
from raykorn.cluster.node.runner.folder import job_of, uploads_of
from raykorn.protocol import runner as wire

SMALL_UPLOAD_BYTES = 2**18  # sending this much is quicker than asking whether the node has it
UPLOAD_CHUNK_BYTES = 8 * 2**20
MAX_JOBS_IN_BATCH = 16  # none of a batch starts until all of it has been unpacked
REMEMBER_FOR = 60.0  # far less than the time after which a node deletes unused files

Restore = Callable[[Path], object]  # writes the upload of that path's name there, and blocks


class Needs(NamedTuple):
    job: str
    working_dir: str  # the digest of the upload that the job gets a copy of, if any
    uploads: tuple[str, ...]  # the digests of all its uploads


class Stager:
    def __init__(
        self,
        agent: AgentClient,
        uploads: Path,
        restore: Restore | None,
        for_users: bool,
        ready: Callable[[wire.Start], None],
    ) -> None:
        """`ready` gets each start once its files are on the node, or once it has a `failure`."""
        self._agent = agent
        self._uploads = uploads  # the scheduler's folder of them
        self._restore = restore
        self._for_users = for_users  # tasks run as their submitters
        self._ready = ready
        self._waiting: dict[Needs, list[wire.Start]] = {}  # in the order of arrival
        self._has_work = asyncio.Event()
        self._staged: set[Needs] = set()
        self._uploaded: set[str] = set()  # digests
        self._expires_at = 0.0  # the monotonic time at which those two are emptied

    def add(self, start: wire.Start) -> None:
        if not (uploads := uploads_of(start)):
            self._ready(start)
            return
        if self._expires_at <= (now := time.monotonic()):
            self._staged, self._uploaded, self._expires_at = set(), set(), now + REMEMBER_FOR
        needs = Needs(job_of(start["key"]), start["working_dir"], uploads)
        if needs in self._staged or (not needs.working_dir and self._uploaded.issuperset(uploads)):
            self._ready(start)
        else:
            self._waiting.setdefault(needs, []).append(start)
            self._has_work.set()

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            batch = list(islice(self._waiting, MAX_JOBS_IN_BATCH))
            errors = await self._stage(batch)
            for needs in batch:
                names = (needs.job, *needs.uploads)
                error = next((errors[name] for name in names if name in errors), None)
                if error is None:
                    self._staged.add(needs)
                for start in self._waiting.pop(needs):
                    if error is not None:
                        start["failure"] = {"code": 126, "error": f"cannot ship its files: {error}"}
                    self._ready(start)
            if not self._waiting:
                self._has_work.clear()

    async def _stage(self, batch: list[Needs]) -> dict[str, str]:
        """Returns the error of each job or digest that has one."""
        digests = {digest for needs in batch for digest in needs.uploads} - self._uploaded
        small = await in_thread(partial(self._read_small, digests))
        errors: dict[str, str] = {}
        for digest in digests - small.keys():
            try:
                await self._upload(digest)
            except OSError as error:
                errors[digest] = str(error)
        copies = {job: digest for job, digest, _ in batch if digest and digest not in errors}
        try:
            if small or copies:
                errors |= await self._agent.stage(small, copies, self._for_users)
        except OSError as error:
            errors |= dict.fromkeys([*small, *copies], str(error))
        self._uploaded |= digests - errors.keys()
        return errors

    def _read_small(self, digests: set[str]) -> dict[str, bytes]:
        paths = (self._uploads / digest for digest in digests)
        small = {}
        for path in paths:
            with suppress(OSError):  # `_upload` meets the same error, and reports it
                if self._restore and not path.exists():
                    self._restore(path)
                if path.stat().st_size <= SMALL_UPLOAD_BYTES:
                    small[path.name] = path.read_bytes()
        return small

    async def _upload(self, digest: str) -> None:
        if await self._agent.has_upload(digest):
            return
        with (self._uploads / digest).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            for offset in range(0, size, UPLOAD_CHUNK_BYTES):
                chunk = await in_thread(partial(file.read, UPLOAD_CHUNK_BYTES))
                last = offset + UPLOAD_CHUNK_BYTES >= size
                await self._agent.write_upload(digest, offset, chunk, last=last)
