"""The state folder: the path of each thing in it, and the lock that its supervisor holds."""

import fcntl
import hashlib
import os
import pwd
import secrets
import socket
import time
from pathlib import Path

from raykorn.protocol.errors import BadInput


class StateDir:
    def __init__(self, path: Path | None = None) -> None:
        xdg = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
        chosen = path or Path(os.environ.get("RAYKORN_STATE_DIR") or xdg / "raykorn")
        self.path = chosen.expanduser().resolve()
        self.journal = self.path / "journal.db"
        self.journal_pointer = self.path / "journal.json"  # in its place, with PostgreSQL
        self.token = self.path / "token"  # the owner's
        self.tokens = self.path / "tokens.json"  # the digests of all other tokens
        self.spans = self.path / "spans"
        self.logs = self.path / "logs"  # the scheduler's own
        self.nodes = self.path / "nodes"  # the runners' folders, on a local cluster
        self.output = self.path / "output"  # tasks' logs
        self.uploads = self.path / "uploads"
        self.api_port = self.path / "api-port"  # the last free one that the API took
        self.failpoints = self.path / "traps"

        # These exist only while something runs.
        self.api_url = self.path / "api-url"
        self.api_cert = self.path / "api-cert.pem"  # what local commands trust, with TLS
        self.ray = self.path / "ray.json"
        self.busy = self.path / "busy"  # how many tasks a stopping supervisor waits for
        self.joined = self.path / "joined.json"
        self.ray_token = self.path / "ray-token"

        # This marks the cluster's processes. It comes from the path, so a copy has another.
        self.owner = hashlib.sha256(os.fsencode(self.path)).hexdigest()[:12]

    @property
    def id(self) -> str:
        """It is random, since two machines may have one name, and a folder may be made anew."""
        return ensure_secret(self.path / "id")[:8]

    @property
    def identity(self) -> str:
        """Names this scheduler to the others that share its journal."""
        return f"{socket.gethostname()}:{self.path} ({self.id})".encode(errors="replace").decode()

    def create(self) -> None:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            for private in (self.logs, self.spans, self.nodes, self.output, self.uploads):
                private.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise BadInput(f"cannot use the state folder {self.path}: {error.strerror}") from None

    def try_lock(self) -> int | None:
        """The lock's descriptor. The kernel frees it when its last holder dies, however it dies."""
        for _ in range(5):  # `is_locked` in another process holds it for an instant
            if (descriptor := self._lock(fcntl.LOCK_EX)) is not None:
                return descriptor
            time.sleep(0.01)
        return None

    def is_locked(self) -> bool:
        try:
            descriptor = self._lock(fcntl.LOCK_SH)
        except OSError:
            return False
        if descriptor is not None:
            os.close(descriptor)
        return descriptor is None

    def _lock(self, kind: int) -> int | None:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        return descriptor


def same_folder(identity: str, other: str) -> bool:
    """A folder keeps its id when it is moved, or its host is renamed."""
    return identity.rpartition(" ")[2] == other.rpartition(" ")[2]


def write_private(path: Path, text: str) -> None:
    """Replace a file in one step. Only its owner can read it."""
    draft = path.with_name(f".{path.name}.new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def ensure_secret(path: Path) -> str:
    if not path.exists() or not path.read_text().strip():
        write_private(path, secrets.token_hex(32))
    path.chmod(0o600)
    return path.read_text().strip()


def own_name() -> str:
    """The user whom the owner's token stands for."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # common in containers
        return f"uid{os.getuid()}"
