"""Keeps what users upload, under its digest. Nothing here unpacks or unpickles it."""

import asyncio
import hashlib
import os
import re
import tempfile
import zipfile
from collections.abc import AsyncIterator
from functools import lru_cache
from pathlib import Path

from raykorn.protocol.errors import BadInput, Unavailable, quote
from raykorn.protocol.uploads import DIGEST, MAX_FILES, MAX_UNPACKED


class Uploads:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def has(self, digest: str) -> bool:
        """This counts as a use, so the file will not expire before its job is submitted."""
        try:
            os.utime(self._path(digest))
        except FileNotFoundError:
            return False
        return True

    async def store(self, digest: str, body: AsyncIterator[bytes]) -> None:
        path, found = self._path(digest), hashlib.sha256()
        try:
            with tempfile.NamedTemporaryFile(dir=self._folder, prefix=".") as draft:
                async for chunk in body:
                    found.update(chunk)
                    draft.write(chunk)
                if found.hexdigest() != digest:
                    raise BadInput(f"the body's SHA-256 is {found.hexdigest()}, not {digest}")
                draft.flush()
                await asyncio.to_thread(os.fsync, draft.fileno())  # a job will rely on it
                if not self.has(digest):
                    os.link(draft.name, path)
        except OSError as error:
            raise Unavailable(f"cannot store the upload: {error.strerror}") from None

    async def require(self, field: str, digest: str, as_folder: bool) -> None:
        if not (re.fullmatch(DIGEST, digest) and self.has(digest)):
            raise BadInput(f"{field}: {quote(digest)} is not the digest of an upload")
        if as_folder and (problem := await asyncio.to_thread(_archive_problem, self._path(digest))):
            raise BadInput(f"{field}: {problem}")

    def _path(self, digest: str) -> Path:
        if not re.fullmatch(DIGEST, digest):
            raise BadInput(f"{quote(digest)} is not a SHA-256 in hex")
        return self._folder / digest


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
