"""A Ray cluster on this machine that listens on loopback only, and calls nobody.

The head holds the four actors and no task. The cluster outlives the supervisor, so that tasks
survive its crash or an upgrade.
"""

import asyncio
import json
import logging
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import psutil

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.cluster.backends.ray.labels import BOOT_LABEL, NAME_LABEL
from raykorn.cluster.launch import processes
from raykorn.cluster.statedir import StateDir, ensure_secret, write_private
from raykorn.protocol.errors import BadInput, RaykornError
from raykorn.protocol.launch import LaunchConfig, NodeEntry
from raykorn.protocol.resources import CPU, GPU, MEMORY, MILLI, Resources

HEAD = f"{processes.RAY}head"
THIS_MACHINE = NodeEntry(name="local")

LOOPBACK_MODE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # despite its name, 0 binds to loopback
DRIVER_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it would replace our handler of SIGTERM
}
_SETTINGS = {
    **DRIVER_SETTINGS,
    LOOPBACK_MODE: "0",
    "RAY_AUTH_MODE": "token",
    "RAY_raylet_report_resources_period_milliseconds": "10",  # freed capacity is reused sooner
    "RAY_health_check_initial_delay_ms": "2000",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_failure_threshold": "3",
    "RAY_worker_niceness": "0",
    "RAY_worker_oom_score_adjustment": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # it could kill only our own actors
    "RAY_enable_worker_prestart": "0",  # else an idle worker starts for each declared CPU
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_ROTATION_MAX_BYTES": str(10 * 2**20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
}
if "LD_PRELOAD" in os.environ:
    _SETTINGS["RAY_JEMALLOC_LIB_PATH"] = ""  # or Ray replaces the user's library with jemalloc

log = logging.getLogger(__name__)


class Node(msgspec.Struct):
    """A Ray node to start on this machine."""

    name: str  # from ray-config.yaml
    capacity: Resources  # Ray detects this machine's amount of any resource that is left out
    labels: dict[str, str]  # for jobs' selectors

    @property
    def role(self) -> str:
        return f"{processes.RAY}node/{self.name}/"


class Record(msgspec.Struct):
    """ray.json: how the next supervisor finds a cluster that still runs."""

    address: str  # of the head; empty until that has started
    temp: str  # the folder of Ray's sockets and logs
    backend: str  # the one that the cluster was started for
    nodes: list[Node]  # without the head


def nodes_for(config: LaunchConfig) -> list[Node]:
    if config.backend != "ray":
        return []
    # A declared node has no GPU unless it says so, or each would count all of this machine's.
    listed = [Node(node.name, {GPU: 0} | node.capacity, node.labels) for node in config.ray.nodes]
    return listed or [Node(THIS_MACHINE.name, {}, {})]


class LocalRay:
    """Starts the cluster or adopts it, and restarts the nodes that die."""

    def __init__(self, state: StateDir, config: LaunchConfig) -> None:
        self._state = state
        self._wanted = Record(address="", temp="", backend=config.backend, nodes=nodes_for(config))
        self.record = self._wanted

    @property
    def address(self) -> str:
        return self.record.address

    def adopt(self) -> bool:
        """Take over the cluster that an earlier supervisor left, if its head still runs."""
        if self._state.joined.exists():
            raise BadInput("tasks may still run on a joined cluster; run `raykorn down` first")
        try:
            record = msgspec.json.decode(self._state.ray.read_bytes(), type=Record)
        except (OSError, msgspec.DecodeError):
            return False
        if all(self._head_daemons()) and self._state.ray_token.exists():
            self.record = record
            self._set_environment()
        return bool(self.record.address)

    async def start(self, progress: Callable[[str], None]) -> list[str]:
        """Start a cluster, unless one was adopted. Returns warnings."""
        if not self.address:
            await in_thread(partial(processes.sweep, self._state, progress, spare=processes.JAEGER))
            await self._launch(self._wanted.backend, self._wanted.nodes)
        elif self.record.backend != self._wanted.backend:
            running = self.record.backend
            raise BadInput(f"a {running} cluster still runs here; run `raykorn down` first")
        elif self.record.nodes != self._wanted.nodes:
            return ["the nodes that still run differ from the configuration, and stay until `down`"]
        return []

    async def _launch(self, backend: str, nodes: list[Node]) -> None:
        temp = tempfile.mkdtemp(prefix=processes.temp_prefix(self._state), dir=processes.TEMP)
        self.record = Record(address="", temp=temp, backend=backend, nodes=nodes)
        self._set_environment()
        (self._state.logs / "ray.log").write_bytes(b"")
        # A second guard: with this file in its home, Ray's head does not look for a cloud.
        Path(temp, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        head = await self._spawn(HEAD, {"HOME": temp})
        others = [await self._spawn(node.role, _visible_gpus(node)) for node in nodes]
        assert head.stdout
        head_options = {"node_name": "head", "num_cpus": 0, "num_gpus": 0, "no_monitor": True}
        # One log monitor serves the whole machine. It brings workers' output to their driver.
        self._send_options(head, head_options | {"include_log_monitor": bool(nodes)})
        self.record.address = (await head.stdout.readline()).decode().strip()
        if self.record.address:
            for node, launcher in zip(nodes, others, strict=True):
                self._send_options(launcher, self._options(node))
        for name, launcher in zip(["head", *(n.name for n in nodes)], [head, *others], strict=True):
            await self._wait_started(name, launcher)
        write_private(self._state.ray, msgspec.json.encode(self.record).decode())

    def connect(self) -> None:
        connect(self.address, self._state)

    def actor_environment(self) -> dict[str, Any]:
        return {}  # the head has inherited the supervisor's environment

    async def keep(self) -> None:
        """Restart the nodes that die. Raises when the head dies."""
        watchers = [
            asyncio.create_task(self._keep_node_running(node)) for node in self.record.nodes
        ]
        try:
            daemons = await in_thread(self._head_daemons)
            while all(daemon and processes.is_alive(daemon) for daemon in daemons):
                await asyncio.sleep(0.5)
        finally:
            for task in watchers:
                task.cancel()
        raise RaykornError("Ray's head has died; `raykorn up` resumes the jobs")

    async def _keep_node_running(self, node: Node) -> None:
        """Restart the node whenever it dies, with a backoff if it dies soon after its start."""
        from raykorn.cluster.backends.ray.nodes import live_nodes

        pause = 1.0
        while True:
            since = time.monotonic()
            raylet = await in_thread(partial(processes.named, self._state, node.role, "raylet"))
            # Ray declares a hung node dead. Its tasks will run elsewhere, so it must be killed.
            while (
                raylet and processes.is_alive(raylet) and node.name in await in_thread(live_nodes)
            ):
                await asyncio.sleep(0.5)
            pause = 1.0 if time.monotonic() - since > 5 else min(2 * pause, 60)
            log.warning("node %s is down, and starts again in %.0fs", node.name, pause)
            await in_thread(partial(processes.kill_all, self._state, node.role))
            await asyncio.sleep(pause)
            try:
                launcher = await self._spawn(node.role, _visible_gpus(node))
                self._send_options(launcher, self._options(node))
                await self._wait_started(node.name, launcher)
            except (RaykornError, OSError) as error:
                log.warning("%s", error)

    def _head_daemons(self) -> list[Any]:
        return [processes.named(self._state, HEAD, name) for name in ("gcs_server", "raylet")]

    def _set_environment(self) -> None:
        ensure_secret(self._state.ray_token)
        # If these are set, they are another cluster's.
        for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_REDIS_ADDRESS"):
            os.environ.pop(name, None)
        own = {"RAY_AUTH_TOKEN_PATH": str(self._state.ray_token), "RAY_TMPDIR": self.record.temp}
        os.environ.update(_SETTINGS | own)

    async def _spawn(self, role: str, changes: dict[str, str | None]) -> asyncio.subprocess.Process:
        """Start `ray_node`, which waits for its options. A change to None unsets a variable."""
        env = {**os.environ, **processes.mark(self._state, role), **changes}
        with (self._state.logs / "ray.log").open("ab") as errors:
            return await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "raykorn.cluster.launch.ray_node"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=errors,
                cwd=self.record.temp,
                env={name: value for name, value in env.items() if value is not None},
                start_new_session=True,
            )

    def _options(self, node: Node) -> dict[str, Any]:
        others = dict(node.capacity)
        cpus, gpus, memory = (others.pop(name, None) for name in (CPU, GPU, MEMORY))
        return {
            "node_name": f"node-{node.name}",
            "gcs_address": self.record.address,
            "num_cpus": cpus and cpus // MILLI,
            "num_gpus": gpus and gpus // MILLI,
            "memory": memory,
            "resources": others,
            "labels": node.labels | {NAME_LABEL: node.name, BOOT_LABEL: str(time.time_ns())},
        }

    def _send_options(self, launcher: asyncio.subprocess.Process, options: dict[str, Any]) -> None:
        # Two nodes that start at once would otherwise choose the same names for their sockets.
        sockets = f"{self.record.temp}/{os.urandom(4).hex()}"
        common = {
            "node_ip_address": "127.0.0.1",
            "temp_dir": f"{self.record.temp}/ray",
            "raylet_socket_name": f"{sockets}.raylet",
            "plasma_store_socket_name": f"{sockets}.plasma",
            "object_store_memory": _object_store_share(len(self.record.nodes) + 1),
            "include_dashboard": False,
            "include_log_monitor": False,
            "node_manager_port": 0,
            "min_worker_port": 0,
            "max_worker_port": 0,
            "dashboard_agent_listen_port": 0,
        }
        assert launcher.stdin
        launcher.stdin.write(json.dumps(common | options).encode() + b"\n")
        launcher.stdin.close()

    async def _wait_started(self, name: str, launcher: asyncio.subprocess.Process) -> None:
        if await launcher.wait():
            errors = self._state.logs / "ray.log"
            last = errors.read_text(errors="replace").strip().rpartition("\n")[2]
            raise RaykornError(
                f"Ray's node {name} did not start: {last or 'it was killed'} (see {errors})"
            )


def connect(address: str, state: StateDir) -> None:
    """Become the cluster's driver. This call blocks."""
    import ray  # not at the top, because Ray reads its environment on import

    namespace = f"raykorn-{state.owner}"
    ray.init(address, namespace=namespace, log_to_driver=False, logging_level=logging.WARNING)


def _object_store_share(nodes: int) -> int:
    """Each node's part of Ray's default object store. Memory is used only as objects fill it."""
    whole = min(0.3 * psutil.virtual_memory().total, 0.8 * shutil.disk_usage("/dev/shm").free)
    return max(int(whole / nodes), 100 * 2**20)


def _visible_gpus(node: Node) -> dict[str, str | None]:
    """Ray refuses more GPUs than are visible, but declared ones need not exist."""
    visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    if node.capacity.get(GPU, 0) > MILLI * len(visible):
        return {"CUDA_VISIBLE_DEVICES": None}
    return {}
