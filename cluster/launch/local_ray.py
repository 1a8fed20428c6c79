"""A Ray cluster on this machine that listens on loopback only, and calls nobody.

The head holds the four actors and no task. The cluster outlives the supervisor, so that tasks
survive its crash or an upgrade.
"""

import asyncio
import json
import logging
import os
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import psutil

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.cluster.backends.ray.labels import BOOT_LABEL, NAME_LABEL
from raykorn.cluster.launch import processes
from raykorn.cluster.launch.gpu_masks import gpu_masks, mask_warnings
from raykorn.cluster.launch.ray_logs import keep_log
from raykorn.cluster.node.runner.procfs import environment
from raykorn.cluster.statedir import StateDir, ensure_secret, write_private
from raykorn.protocol.compat import python_module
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
# A loaded machine exceeds Ray's own limits on a start. These are beyond the supervisor's limit, and
# a daemon that exits is noticed without them.
_START_TIMEOUTS = {
    "RAY_gcs_server_port_wait_time_s": "900",
    "RAY_gcs_rpc_server_connect_timeout_s": "60",
    "RAY_NUM_REDIS_GET_RETRIES": "450",  # a node's tries, 2 s apart, to find the head's raylet
    "RAY_agent_register_timeout_ms": "900000",
    "RAY_worker_register_timeout_seconds": "900",
}
# A dead raylet refuses a check at once, so it is known dead in three seconds. A busy one is slow to
# answer, and has a minute.
_HEALTH_CHECKS = {
    "RAY_health_check_initial_delay_ms": "2000",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "20000",
    "RAY_health_check_failure_threshold": "3",
}
_SETTINGS = {
    **DRIVER_SETTINGS,
    **_START_TIMEOUTS,
    **_HEALTH_CHECKS,
    LOOPBACK_MODE: "0",
    "RAY_AUTH_MODE": "token",
    "RAY_raylet_report_resources_period_milliseconds": "10",  # freed capacity is reused sooner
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


def read_record(state: StateDir) -> Record | None:
    try:
        return msgspec.json.decode(state.ray.read_bytes(), type=Record)
    except (OSError, msgspec.DecodeError):
        return None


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
        self._progress: Callable[[str], None] = lambda text: None  # tells `up`, while that waits
        self._is_connected = False
        self._raylets: dict[str, psutil.Process] = {}  # by node, for those that are running

    @property
    def address(self) -> str:
        return self.record.address

    def adopt(self) -> bool:
        """Take over the cluster that an earlier supervisor left, if its head still runs."""
        if self._state.joined.exists():
            raise BadInput("tasks may still run on a joined cluster; run `raykorn down` first")
        record = read_record(self._state)
        if record and all(self._head_daemons()) and self._state.ray_token.exists():
            self.record = record
            self._set_environment()
        return bool(self.record.address)

    async def start(self, progress: Callable[[str], None]) -> list[str]:
        """Start a cluster, unless one was adopted. Returns warnings."""
        self._progress = progress
        if not self.address:
            await in_thread(partial(processes.sweep, self._state, progress, spare=processes.JAEGER))
            await self._launch(self._wanted.backend, self._wanted.nodes)
            return mask_warnings(os.environ, _gpus_by_node(self.record.nodes))
        if self.record.backend != self._wanted.backend:
            running = self.record.backend
            raise BadInput(f"a {running} cluster still runs here; run `raykorn down` first")
        if self.record.nodes != self._wanted.nodes:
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
        others = [await self._spawn(node.role, self._gpu_masks(node)) for node in nodes]
        assert head.stdout
        head_options = {"node_name": "head", "num_cpus": 0, "num_gpus": 0, "no_monitor": True}
        # One log monitor serves the whole machine. It brings workers' output to their driver.
        self._send_options(head, head_options | {"include_log_monitor": bool(nodes)})
        self.record.address = (await head.stdout.readline()).decode().strip()
        if self.record.address:
            for node, launcher in zip(nodes, others, strict=True):
                self._send_options(launcher, self._options(node))
        names = ["head", *map(_ray_name, nodes)]
        await asyncio.gather(*map(self._wait_started, names, [head, *others]))
        write_private(self._state.ray, msgspec.json.encode(self.record).decode())

    def connect(self, namespace: str) -> None:
        connect(self.address, namespace)
        self._is_connected = True

    def actor_environment(self) -> dict[str, Any]:
        return {}  # the head has inherited the supervisor's environment

    def node_environment(self) -> dict[str, str]:
        """That of the `up` that started Ray, which may have been an earlier one."""
        _, raylet = self._head_daemons()
        return environment(raylet.pid) if raylet else {}

    async def keep(self) -> None:
        """Restart the nodes that die. Raises when the head dies. It may begin before `connect`."""
        watching = [self._kill_hung_nodes(), *map(self._keep_node_running, self.record.nodes)]
        watchers = [asyncio.create_task(work) for work in watching]
        try:
            gcs, raylet = await in_thread(self._head_daemons)
            while _is_alive(gcs) and _is_alive(raylet):
                await asyncio.sleep(0.5)
        finally:
            for task in watchers:
                task.cancel()
        daemon = "raylet-head" if _is_alive(gcs) else "gcs_server"
        cause = await self._explain_death(daemon)
        raise RaykornError(f"Ray's head has died: {cause}; `raykorn up` resumes the jobs")

    async def _keep_node_running(self, node: Node) -> None:
        """Restart the node whenever it dies, with a backoff if it dies soon after its start."""
        pause, has_started = 1.0, True
        while True:
            since = time.monotonic()
            if has_started:
                self._warn(f"node {node.name} is down: {await self._wait_for_death(node)}")
            pause = 1.0 if time.monotonic() - since > 5 else min(2 * pause, 60)
            log.warning("node %s starts again in %.0fs", node.name, pause)
            await in_thread(partial(processes.kill_all, self._state, node.role))
            await asyncio.sleep(pause)
            try:
                launcher = await self._spawn(node.role, self._gpu_masks(node))
                self._send_options(launcher, self._options(node))
                await self._wait_started(_ray_name(node), launcher)
                has_started = True
            except (RaykornError, OSError) as error:
                self._warn(str(error))
                has_started = False

    async def _wait_for_death(self, node: Node) -> str:
        """Returns the cause."""
        if raylet := await in_thread(partial(processes.named, self._state, node.role, "raylet")):
            self._raylets[node.name] = raylet
            while processes.is_alive(raylet):
                await asyncio.sleep(0.5)
            del self._raylets[node.name]
        return await self._explain_death(f"raylet-{_ray_name(node)}")

    async def _kill_hung_nodes(self) -> None:
        """Ray declares a hung node dead. Its tasks will run elsewhere, so it must be killed."""
        while not self._is_connected:
            await asyncio.sleep(0.5)
        from ray.exceptions import RayError

        from raykorn.cluster.backends.ray.nodes import live_nodes

        while True:
            raylets = dict(self._raylets)  # a node that starts during the call may not be listed
            with suppress(RayError):  # the head has died
                for name in raylets.keys() - (await in_thread(live_nodes)).keys():
                    if processes.is_alive(raylets[name]):
                        self._warn(f"node {name} has stopped answering Ray; killing its raylet")
                        processes.send([raylets[name]], signal.SIGKILL)
            await asyncio.sleep(0.5)

    async def _explain_death(self, daemon: str) -> str:
        kept, error = await self._keep_log(daemon)
        silent = "it logged no error, so it was killed, perhaps for lack of memory"
        return f"{error or silent} (see {kept})"

    async def _keep_log(self, daemon: str) -> tuple[Path, str]:
        return await in_thread(partial(keep_log, Path(self.record.temp), daemon, self._state.logs))

    def _warn(self, text: str) -> None:
        log.warning("%s", text)
        self._progress(f"Ray's {text}")

    def _gpu_masks(self, node: Node) -> dict[str, str]:
        return gpu_masks(os.environ, _gpus_by_node(self.record.nodes), node.name)

    def _head_daemons(self) -> list[psutil.Process | None]:
        return [processes.named(self._state, HEAD, name) for name in ("gcs_server", "raylet")]

    def _set_environment(self) -> None:
        ensure_secret(self._state.ray_token)
        # If these are set, they are another cluster's.
        for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_REDIS_ADDRESS"):
            os.environ.pop(name, None)
        own = {"RAY_AUTH_TOKEN_PATH": str(self._state.ray_token), "RAY_TMPDIR": self.record.temp}
        os.environ.update(_SETTINGS | own)

    async def _spawn(self, role: str, changes: dict[str, str]) -> asyncio.subprocess.Process:
        """Start `ray_node`, which waits for its options."""
        env = {**os.environ, **processes.mark(self._state, role), **changes}
        with (self._state.logs / "ray.log").open("ab") as errors:
            return await asyncio.create_subprocess_exec(
                *python_module("raykorn.cluster.launch.ray_node"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=errors,
                cwd=self.record.temp,
                env=env,
                start_new_session=True,
            )

    def _options(self, node: Node) -> dict[str, Any]:
        others = dict(node.capacity)
        cpus, gpus, memory = (others.pop(name, None) for name in (CPU, GPU, MEMORY))
        return {
            "node_name": _ray_name(node),
            "gcs_address": self.record.address,
            "num_cpus": cpus and cpus // MILLI,
            "num_gpus": gpus and gpus // MILLI,
            "memory": memory,
            "resources": others,
            "labels": node.labels | {NAME_LABEL: node.name, BOOT_LABEL: str(time.time_ns())},
        }

    def _send_options(self, launcher: asyncio.subprocess.Process, options: dict[str, Any]) -> None:
        # Two nodes that start at once would otherwise choose the same names for their sockets.
        # Ray opens their folder to all users, so that must be inside our closed one.
        sockets = f"{self.record.temp}/ray/{os.urandom(4).hex()}"
        common = {
            "node_ip_address": "127.0.0.1",
            "temp_dir": f"{self.record.temp}/ray",
            "raylet_socket_name": f"{sockets}.raylet",
            "plasma_store_socket_name": f"{sockets}.plasma",
            "nodes_on_machine": len(self.record.nodes) + 1,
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
        if not await launcher.wait():
            return
        errors = self._state.logs / "ray.log"
        last = errors.read_text(errors="replace").strip().rpartition("\n")[2]
        cause, see = last or "it was killed", errors
        if (daemon := last.partition(" ")[0]) in ("gcs_server", f"raylet-{name}"):
            see, error = await self._keep_log(daemon)
            cause += f": {error}" if error else ""
        raise RaykornError(f"Ray's {name.replace('-', ' ', 1)} did not start: {cause} (see {see})")


def connect(address: str, namespace: str, node_ip: str | None = None) -> None:
    """Become the cluster's driver. This call blocks."""
    import ray  # not at the top, because Ray reads its environment on import

    options: dict[str, Any] = {"_node_ip_address": node_ip} if node_ip else {}
    options |= {"log_to_driver": False, "logging_level": logging.WARNING}
    ray.init(address, namespace=namespace, **options)


def _gpus_by_node(nodes: list[Node]) -> dict[str, int]:
    return {node.name: node.capacity.get(GPU, 0) // MILLI for node in nodes}


def _ray_name(node: Node) -> str:
    return f"node-{node.name}"


def _is_alive(daemon: psutil.Process | None) -> bool:
    return daemon is not None and processes.is_alive(daemon)
