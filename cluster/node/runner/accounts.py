"""`isolation.run_as_submitter`: the OS user that a task runs as, and its private folders.

The runner's own folder is closed to users. What they need is in another, which they can pass
through but not list. Only the runner can make entries there, so no user can redirect its writes.

    code/        a copy of the shipped code
    work/JOB     a job's copy of its working directory, which belongs to its user
    tmp/JOB      its TMPDIR, likewise
"""

from __future__ import annotations

import errno
import os
import pwd
import shutil
import stat
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .folder import CODE, TMP, WORK, job_of, make_users_folder

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

LOOKUP_KEPT = 60.0  # a directory service may be slow, and a job may have a million tasks
# These describe the node's own user, or its login.
PERSONAL = ("MAIL", "XDG_", "SSH_", "SUDO_", "KRB5CCNAME", "DBUS_SESSION_", "GPG_", "OLDPWD")


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str
    shell: str

    def become(self) -> None:
        """For good. Only a forked child calls this."""
        os.setgroups(self.groups)
        os.setresgid(self.gid, self.gid, self.gid)
        os.setresuid(self.uid, self.uid, self.uid)


def account_for(start: wire.Start, node: str) -> Account | None:
    """None means the node's own user. Raises an OSError, for the user, if it must not run."""
    user = start.get("user", "")
    try:
        account = _look_up(user, int(time.monotonic() // LOOKUP_KEPT))
    except KeyError:
        account = None
    if account is None or account.uid == 0:
        cause = f"node {node} has no user {user}" if account is None else f"{user} is root"
        refusal = f"{cause}, and only an admin's job may run as the node's own user"
    elif "grant" in start or account.uid == os.geteuid():  # Ray's workers are the node's anyway
        return None
    elif os.geteuid():
        refusal = f"Ray does not run as root on node {node}, so it cannot run a task as {user}"
    else:
        return account
    if start.get("is_admins"):
        return None
    raise OSError(errno.EPERM, refusal)


@lru_cache(maxsize=1024)
def _look_up(user: str, _period: int) -> Account:
    """A miss raises, and so is not kept: the directory service may only have been down."""
    entry = pwd.getpwnam(user)
    groups = os.getgrouplist(user, entry.pw_gid)
    return Account(user, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir, entry.pw_shell)


class UsersFolder:
    def __init__(self, path: Path, shipped_code: Path) -> None:
        self.path = path
        self._shipped_code = shipped_code
        self.code = path / CODE / shipped_code.name

    def prepare(self, start: wire.Start, account: Account) -> dict[str, str]:
        """Give the user the job's folders, and return the variables of their login."""
        make_users_folder(self.path)
        if not self.code.exists():
            self._copy_code()
        temporary = self.path / TMP / job_of(start["key"])
        temporary.mkdir(mode=0o700, exist_ok=True)
        _give(temporary, account)
        if start["working_dir"]:
            _give(self.path / WORK / job_of(start["key"]), account)
        login = {"USER": account.name, "LOGNAME": account.name, "HOME": account.home}
        return login | {"SHELL": account.shell or "/bin/sh", "TMPDIR": str(temporary)}

    def _copy_code(self) -> None:
        draft = self.code.with_suffix(".new")
        shutil.copytree(self._shipped_code, draft, dirs_exist_ok=True)
        for path in (draft, *draft.rglob("*")):
            path.chmod(0o755 if path.is_dir() else 0o644)
        draft.rename(self.code)


def _give(folder: Path, account: Account) -> None:
    """The folder itself goes last. Until then its user cannot enter it, and so cannot interfere."""
    if folder.stat().st_uid == os.geteuid():
        for path in (*folder.rglob("*"), folder):
            os.chown(path, account.uid, account.gid, follow_symlinks=False)


def is_open_to_others(path: str, permission: int) -> bool:
    """Whether a user who is in none of its groups has this permission, such as `S_IROTH`."""
    with suppress(OSError):
        mode, real = os.stat(path).st_mode, Path(path).resolve()
        may_reach = all(folder.stat().st_mode & stat.S_IXOTH for folder in real.parents)
        return may_reach and bool(mode & permission)
    return False
