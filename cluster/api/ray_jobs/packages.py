"""Ray's packages, as uploads of ours.

Ray's client chooses a package's name, and we cannot check it against the contents. So each user has
names of their own, and nobody can put code in another's job.
"""

from collections.abc import AsyncIterator

from raykorn.cluster.api.uploads import Uploads
from raykorn.protocol.errors import BadInput, quote

SCHEME = "gcs://"


class Packages:
    def __init__(self, uploads: Uploads, user: str) -> None:
        self._uploads = uploads
        self._user = user

    def has(self, name: str) -> bool:
        return bool(self._uploads.named(f"{self._user}/{name}"))

    async def store(self, name: str, body: AsyncIterator[bytes]) -> None:
        await self._uploads.store_named(f"{self._user}/{name}", body)

    async def digest_of(self, field: str, uri: str, suffixes: tuple[str, ...]) -> str:
        """The upload that a `runtime_env` names in this field."""
        name = uri.removeprefix(SCHEME)
        if name == uri:
            raise BadInput(f"{field}: {quote(uri)} is not supported; give a local folder or file")
        if not name.endswith(suffixes):
            raise BadInput(
                f"{field}: {quote(name)} is not supported; only {' and '.join(suffixes)}"
            )
        if not (digest := self._uploads.named(f"{self._user}/{name}")):
            raise BadInput(f"{field}: {quote(uri)} has not been uploaded, or has expired")
        await self._uploads.require(field, digest, as_folder=True)
        return digest
