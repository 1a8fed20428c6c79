"""Gives each attempt the user and the cgroup that its start asks for, and says what it cannot."""

from __future__ import annotations

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .accounts import Account, UsersFolder, account_for, is_open_to_others
from .cgroups import CONTROLLERS, Cgroup, Cgroups
from .folder import SHIPPED_CODE, WORK, users_folder
from .raylet import Raylet

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

_WITHOUT_CONTROLLER = {
    "cpu": "CPU limits are not enforced",
    "memory": "memory limits are only checked five times a second",
}


class Isolation(NamedTuple):
    """Of one attempt, and of whatever `exec` starts beside it."""

    code: Path  # the shipped code, where its user can read it
    work: Path  # has its job's copy of the working directory
    account: Account | None = None  # None for the node's own user
    login: dict[str, str] = {}  # the variables that describe that account
    cgroup: Cgroup | None = None
    warnings: tuple[str, ...] = ()  # for its user


class Isolator:
    def __init__(self, folder: Path, node: str, owner: str, raylet: Raylet) -> None:
        self._node = node
        self._raylet = raylet
        self._none = Isolation(SHIPPED_CODE, folder / WORK)
        self.users = UsersFolder(users_folder(folder, owner), SHIPPED_CODE)
        self.cgroups = Cgroups(folder, f"raykorn-{owner}-{node}")

    def isolate(self, start: wire.Start) -> Isolation:
        """Raises an OSError, for the user, if the attempt must not run."""
        isolation = self._none
        if not (wanted := start.get("isolation")):
            return isolation
        if wanted["run_as_submitter"]:
            isolation = isolation._replace(work=self.users.path / WORK)
            if account := account_for(start, self._node):
                login = self._prepare_folders(start, account)
                isolation = isolation._replace(code=self.users.code, account=account, login=login)
        if wanted["cgroups"]:
            try:
                cgroup = self.cgroups.create(start["key"], start["memory_limit"])
            except OSError as error:
                warning = f"node {self._node} cannot give it a cgroup: {error.strerror}"
                return isolation._replace(warnings=(warning,))
            isolation = isolation._replace(cgroup=cgroup)
        return isolation

    def _prepare_folders(self, start: wire.Start, account: Account) -> dict[str, str]:
        try:
            return self.users.prepare(start, account)
        except OSError as error:
            cause = f"cannot make its folders on node {self._node}: {error.strerror or error}"
            raise OSError(0, cause) from None

    def limit_cpu(self, start: wire.Start, isolation: Isolation) -> None:
        """Only once its program has loaded, or the runner would wait for a throttled child."""
        cpus = float(start["env"].get("RAYKORN_CPUS", 0)) if isolation.cgroup else 0
        if isolation.cgroup and cpus and "cpu" in self.cgroups.controllers:
            with suppress(OSError):  # its cgroup has been removed from outside
                isolation.cgroup.limit_cpu(cpus)

    def release(self, isolation: Isolation) -> None:
        if isolation.cgroup:
            self.cgroups.remove(isolation.cgroup)

    def shortfalls(self, wanted: wire.IsolationSettings) -> list[str]:
        """What this node cannot enforce of that. They do not name the node."""
        of_cgroups = self._cgroup_shortfalls() if wanted["cgroups"] else []
        return of_cgroups + (self._account_shortfalls() if wanted["run_as_submitter"] else [])

    def _cgroup_shortfalls(self) -> list[str]:
        try:
            parent = self.cgroups.open().parent
        except OSError as error:
            where = f"{os.path.dirname(error.filename)}: " if error.filename else ""
            return [f"tasks get no cgroups: {where}{error.strerror}"]
        return [
            f"{_WITHOUT_CONTROLLER[name]}: the cgroup {parent} passes on no {name} controller"
            for name in CONTROLLERS
            if name not in self.cgroups.controllers
        ]

    def _account_shortfalls(self) -> list[str]:
        if os.geteuid():
            return ["Ray does not run as root, so other users' tasks fail"]
        found, env = [], self._raylet.env
        token = env.get("RAY_AUTH_TOKEN_PATH") or f"{env.get('HOME')}/.ray/auth_token"
        if env.get("RAY_AUTH_MODE", "").lower() != "token":
            found.append("Ray asks for no token, so any task can join it and run code as root")
        elif is_open_to_others(token, stat.S_IROTH):
            found.append(f"anyone can read Ray's token, {token}, and so run code as root")
        if is_open_to_others(logs := self._raylet.log_folder, stat.S_IROTH):
            remedy = "put Ray's --temp-dir inside a closed folder"
            found.append(f"anyone can read Ray programs' output in {logs}; {remedy}")
        if not is_open_to_others(sys.executable, stat.S_IXOTH):
            found.append(f"users cannot run {sys.executable}, which their Python calls may need")
        return found
