"""Keeps what users upload, under its digest. Nothing here unpacks or unpickles it."""

import asyncio
import hashlib
import os
import re
import tempfile
import zipfile
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from raykorn.protocol.errors import BadInput, Unavailable, quote
from raykorn.protocol.journal_url import PostgresAddress
from raykorn.protocol.uploads import DIGEST, MAX_FILES, MAX_UNPACKED


class Uploads:
    def __init__(self, folder: Path, database: PostgresAddress | None = None) -> None:
        """With a database, that has them all, and the folder is a cache."""
        self._folder = folder
        self._database = database

    def has(self, digest: str) -> bool:
        """This counts as a use, so the file will not expire before its job is submitted."""
        try:
            os.utime(self._path(digest))
        except FileNotFoundError:
            return False
        return True

    async def store(self, digest: str, body: AsyncIterator[bytes]) -> None:
        self._path(digest)  # a wrong name is refused before the body is read
        await self._store(body, expected=digest)

    async def store_named(self, name: str, body: AsyncIterator[bytes]) -> None:
        """For a client that has names of its own. A name is a small file that holds the digest."""
        digest = await self._store(body)
        with _reporting_failure():
            self._name_path(name).write_text(digest)

    def named(self, name: str) -> str:
        """The upload's digest, or nothing if there is none. This counts as a use of both."""
        with suppress(FileNotFoundError):
            digest = self._name_path(name).read_text()
            if re.fullmatch(DIGEST, digest) and self.has(digest):
                os.utime(self._name_path(name))
                return digest
        return ""

    async def _store(self, body: AsyncIterator[bytes], expected: str = "") -> str:
        found = hashlib.sha256()
        with (
            _reporting_failure(),
            tempfile.NamedTemporaryFile(dir=self._folder, prefix=".") as draft,
        ):
            async for chunk in body:
                found.update(chunk)
                draft.write(chunk)
            if expected not in ("", digest := found.hexdigest()):
                raise BadInput(f"the body's SHA-256 is {digest}, not {expected}")
            if not self.has(digest):
                draft.flush()
                await asyncio.to_thread(os.fsync, draft.fileno())  # a job will rely on it
                with suppress(FileExistsError):
                    os.link(draft.name, self._path(digest))
            await self.keep(digest)
        return digest

    async def require(self, field: str, digest: str, as_folder: bool) -> None:
        with _reporting_failure():
            is_known = re.fullmatch(DIGEST, digest) and await self.keep(digest)
        if not is_known:
            raise BadInput(f"{field}: {quote(digest)} is not the digest of an upload")
        if as_folder and (problem := await asyncio.to_thread(_archive_problem, self._path(digest))):
            raise BadInput(f"{field}: {problem}")

    async def keep(self, digest: str) -> bool:
        """`has`, after which both the folder and the database have it."""
        if not self._database:
            return self.has(digest)
        from raykorn.actors.store.postgres import uploads

        path = self._path(digest)
        if not (self.has(digest) or await asyncio.to_thread(uploads.restore, self._database, path)):
            return False
        await asyncio.to_thread(uploads.save, self._database, path)
        return True

    def size(self, digest: str) -> int:
        return self._path(digest).stat().st_size

    def _name_path(self, name: str) -> Path:
        return self._folder / f"name-{hashlib.sha256(name.encode()).hexdigest()}"

    def _path(self, digest: str) -> Path:
        if not re.fullmatch(DIGEST, digest):
            raise BadInput(f"{quote(digest)} is not a SHA-256 in hex")
        return self._folder / digest


@contextmanager
def _reporting_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(f"cannot store the upload: {error.strerror}") from None


@lru_cache(maxsize=256)
def _archive_problem(archive: Path) -> str:
    try:
        with zipfile.ZipFile(archive) as files:
            entries = files.infolist()
    except Exception:  # zipfile raises many kinds
        return "the upload is not a zip file"
    if len(entries) > MAX_FILES or sum(entry.file_size for entry in entries) > MAX_UNPACKED:
        return f"it may hold {MAX_FILES:,} files and {MAX_UNPACKED // 2**30} GiB at most"
    return ""
