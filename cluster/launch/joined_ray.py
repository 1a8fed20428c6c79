"""A Ray cluster that someone else runs, and of which this machine is a node."""

import asyncio
import importlib
import os
import platform
import shlex
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec
import psutil

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.cluster.launch import processes
from raykorn.cluster.launch.local_ray import DRIVER_SETTINGS, LOOPBACK_MODE, connect
from raykorn.cluster.node.runner.procfs import OWNER, environment
from raykorn.cluster.statedir import StateDir, write_private
from raykorn.protocol.errors import BadInput, RaykornError, Unavailable, describe

JOIN_TIMEOUT = 40.0


class JoinRecord(msgspec.Struct):
    """joined.json: the cluster on which our tasks or agents may still run."""

    address: str


class Raylet(NamedTuple):
    process: psutil.Process
    node_id: str
    address: str  # of its cluster's head
    env: dict[str, str]
    ip: str  # its node's


class JoinedRay:
    def __init__(self, state: StateDir, address: str) -> None:
        self._state = state
        self._raylets: list[Raylet] = []
        self.address = address

    def adopt(self) -> bool:
        """Returns whether an earlier `up` may have left tasks running."""
        if processes.owned(self._state, processes.RAY):
            raise BadInput("a local cluster still runs here; run `raykorn down` first")
        return self._state.joined.exists()

    async def start(self, progress: Callable[[str], None]) -> list[str]:
        await self._resolve()
        if (earlier := last_joined(self._state)) not in ("", self.address):
            raise BadInput(f"tasks may still run on Ray at {earlier}; run `raykorn down` first")
        await self.check()
        write_private(self._state.joined, msgspec.json.encode(JoinRecord(self.address)).decode())
        return []

    async def check(self) -> None:
        """Name the cause if we cannot join. Ray itself retries for minutes, or ends the process."""
        await self._resolve()
        await in_thread(self._load_ray)  # on a loaded machine this alone may take long
        try:
            await asyncio.wait_for(in_thread(self._check_head), JOIN_TIMEOUT)
        except asyncio.TimeoutError:
            raise Unavailable(
                f"what listens at {self.address} does not answer as Ray's head"
            ) from None

    def connect(self, namespace: str) -> None:
        """Ray prefers a head among the raylets that it sees, even in another network namespace."""
        ips = {raylet.ip for raylet in self._raylets}
        connect(self.address, namespace, ips.pop() if len(ips) == 1 else None)

    def actor_environment(self) -> dict[str, Any]:
        """The node's own Python need not have Raykorn, so the four actors run on ours."""
        ours = {k: v for k, v in os.environ.items() if k == "PYTHONPATH"}
        mark = processes.mark(self._state, processes.ACTOR)
        return {"py_executable": shlex.quote(sys.executable), "env_vars": ours | mark}

    def node_environment(self) -> dict[str, str]:
        """That of this machine's node. The others' may differ."""
        return self._raylets[0].env

    async def keep(self) -> None:
        """Never returns. It raises when the node that runs the four actors dies."""
        import ray

        own = ray.get_runtime_context().get_node_id()
        (raylet,) = (raylet.process for raylet in self._raylets if raylet.node_id == own)
        while processes.is_alive(raylet):
            await asyncio.sleep(0.5)
        raise RaykornError("this machine's Ray node has died; `raykorn up` resumes the jobs")

    async def _resolve(self) -> None:
        self.address = await in_thread(self._resolve_address)

    def _resolve_address(self) -> str:
        address = self.address
        if address != "auto":
            return address
        if ":" in (named := os.environ.get("RAY_ADDRESS", "")) and "//" not in named:
            return named
        found = sorted({r.address for r in _raylets() if OWNER not in r.env})
        if len(found) != 1:
            some = f"several Ray clusters have nodes here ({', '.join(found)}); name one"
            raise BadInput(f"ray.address is auto, but {some if found else 'no Ray node runs here'}")
        return found[0]

    def _load_ray(self) -> None:
        host, _, port = self.address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise Unavailable(f"cannot reach Ray at {self.address}: {cause}") from None
        self._raylets = [raylet for raylet in _raylets() if raylet.address.endswith(f":{port}")]
        if not self._raylets:
            raise self._not_a_node()
        # Ray reads its environment on import, and must listen where the node does.
        os.environ.update(DRIVER_SETTINGS)
        if mode := self._raylets[0].env.get(LOOPBACK_MODE):
            os.environ.setdefault(LOOPBACK_MODE, mode)
        importlib.import_module("ray")

    def _check_head(self) -> None:
        from raykorn.cluster.node.private import describe_cluster

        try:
            their_ray, their_python, ids = describe_cluster(self.address)
        except Exception as error:
            if "authenticat" in describe(error).lower():
                raise BadInput(
                    f"Ray at {self.address} refused our token; give `up` the cluster's own"
                    " RAY_AUTH_MODE and RAY_AUTH_TOKEN_PATH"
                ) from None
            first_line = describe(error).partition("\n")[0]
            raise Unavailable(f"cannot join Ray at {self.address}: {first_line}") from None
        self._check_versions(their_ray, their_python)
        if not any(raylet.node_id in ids for raylet in self._raylets):
            raise self._not_a_node()

    def _not_a_node(self) -> BadInput:
        return BadInput(
            f"this machine is no node of the Ray cluster at {self.address}; run `up` on its head"
        )

    def _check_versions(self, their_ray: str, their_python: str) -> None:
        parts = 2 if os.environ.get("RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL") == "minor" else 3
        our_ray, our_python = version("ray"), platform.python_version()
        same_python = their_python.split(".")[:parts] == our_python.split(".")[:parts]
        if their_ray != our_ray or not same_python:
            raise BadInput(
                f"the cluster at {self.address} runs Ray {their_ray} on Python {their_python},"
                f" and Raykorn is installed with Ray {our_ray} on Python {our_python}"
            )


def last_joined(state: StateDir) -> str:
    try:
        return msgspec.json.decode(state.joined.read_bytes(), type=JoinRecord).address
    except (OSError, msgspec.DecodeError):
        return ""


def _shares_our_network(process: psutil.Process) -> bool:
    with suppress(OSError):  # another user's process does not tell
        return os.path.samefile(f"/proc/{process.pid}/ns/net", "/proc/self/ns/net")
    return True


def _raylets() -> list[Raylet]:
    found = []
    for process in psutil.process_iter(["name"]):
        with suppress(psutil.Error, KeyError):
            if process.info["name"] == "raylet" and _shares_our_network(process):
                flags = dict(word.partition("=")[::2] for word in process.cmdline())
                id, address = flags["--node_id"], flags["--gcs-address"]
                found.append(
                    Raylet(
                        process, id, address, environment(process.pid), flags["--node_ip_address"]
                    )
                )
    return found
