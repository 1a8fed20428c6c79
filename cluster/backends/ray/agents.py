"""Typed calls to each node's agent, which is created whenever there is none."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar, cast

import msgspec
import ray
import ray.cloudpickle
from ray.actor import ActorHandle

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.actors.runtime.timeouts import async_timeout
from raykorn.cluster.backends.ray.nodes import nodes_own_python, pinned_to
from raykorn.cluster.node import agent, archives, private
from raykorn.cluster.node.agent import Agent
from raykorn.cluster.node.runner import folder, procfs
from raykorn.cluster.node.shipping import node_code
from raykorn.protocol import runner as wire
from raykorn.protocol.backend import NodeUp

CALL_TIMEOUT = agent.RUNNER_TIMEOUT + 10
UNPACK_TIMEOUT = 600.0
# Added to the timeout of a first call. Otherwise, on a busy node, each new agent would be killed
# as hung while it was still importing Ray.
STARTUP_TIMEOUT = 500.0
# The delay between tries doubles, because Ray never places an agent on a draining or dead node.
FIRST_RETRY_DELAY, MAX_RETRY_DELAY = 0.1, 5.0
MAX_LOOKUPS = 8  # each takes a thread, and every node needs one when a shim starts

P = ParamSpec("P")
T = TypeVar("T")

# A node may have no Raykorn to import these from.
for _module in (agent, archives, folder, private, procfs):
    ray.cloudpickle.register_pickle_by_value(_module)

_AgentActor = ray.remote(Agent)

log = logging.getLogger(__name__)


class AgentClient:
    """Calls one node's agent and, through it, the node's runner.

    Each call is repeated until an agent answers, and an agent that hangs is replaced. An error
    that the agent itself raises is passed on as an OSError.
    """

    def __init__(
        self, node: str, get_or_create: Callable[[], "ActorHandle[Agent]"], is_local: bool = False
    ) -> None:
        self.node = node
        self.is_local = is_local  # the node shares the scheduler's disk
        self._get_or_create = get_or_create
        self._handle: ActorHandle[Agent] | None = None  # the agent that answered the last call

    # The runner

    async def runner_status(self, isolation: wire.IsolationSettings | None = None) -> wire.Status:
        request: wire.StatusRequest = {"isolation": isolation} if isolation else {}
        return cast(wire.Status, await self._ask_runner(request))

    async def close_runner(self) -> None:
        """It stops its tasks and exits. The next request starts another."""
        await self._ask_runner({"close": True})

    # A runner of another protocol answers these three with its status, and does nothing else.

    async def send_commands(self, request: wire.CommandRequest) -> wire.CommandReply | wire.Status:
        return cast(wire.CommandReply | wire.Status, await self._ask_runner(request))

    async def poll(self, request: wire.PollRequest) -> wire.Report | wire.Status:
        return cast(wire.Report | wire.Status, await self._ask_runner(request))

    async def ask_session(self, request: wire.SessionRequest) -> wire.SessionReply | wire.Status:
        return cast(wire.SessionReply | wire.Status, await self._ask_runner(request))

    async def _ask_runner(self, request: wire.Request) -> object:
        line = msgspec.json.encode(request)
        while True:
            reply = await self._call(CALL_TIMEOUT, Agent.ask, line)
            if reply.endswith(b"\n"):  # otherwise the runner died before it had answered
                return msgspec.json.decode(reply)

    # The agent itself

    async def free_address(self) -> tuple[str, int]:
        return await self._call(CALL_TIMEOUT, Agent.free_address)

    async def has_upload(self, digest: str) -> bool:
        return await self._call(CALL_TIMEOUT, Agent.has, digest)

    async def write_upload(self, digest: str, offset: int, chunk: bytes, *, last: bool) -> None:
        await self._call(CALL_TIMEOUT, Agent.receive, digest, offset, chunk, last)

    async def stage(
        self, uploads: dict[str, bytes], copies: dict[str, str], for_users: bool = False
    ) -> dict[str, str]:
        timeout = UNPACK_TIMEOUT * max(len(copies), 1)
        return await self._call(timeout, Agent.stage, uploads, copies, for_users)

    async def shut_down_runner(self) -> None:
        """This has no timeout, because it waits for the tasks' grace."""
        await self._call(None, Agent.leave)

    async def handle(self) -> "ActorHandle[Agent]":
        """The agent that answered last, or else whichever has its name."""
        if self._handle is None:
            async with _lookups(asyncio.get_running_loop()):
                return await in_thread(self._get_or_create)
        return self._handle

    async def _call(
        self,
        timeout: float | None,
        method: Callable[Concatenate[Agent, P], Awaitable[T]],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> T:
        delay = FIRST_RETRY_DELAY
        while True:
            startup = 0.0 if self._handle else STARTUP_TIMEOUT
            try:
                handle = await self.handle()
                remote_method = getattr(handle, method.__name__)
                async with async_timeout(None if timeout is None else timeout + startup):
                    answer: T = await remote_method.remote(*arguments, **keywords)
                self._handle = handle
                return answer
            except ray.exceptions.RayTaskError as error:
                raise OSError(f"node {self.node}: {error.cause}") from None
            except asyncio.TimeoutError:
                log.warning("the agent of node %s is not responding; replacing it", self.node)
                await in_thread(partial(ray.kill, handle))
            except (ray.exceptions.RayError, ValueError) as error:
                if delay == FIRST_RETRY_DELAY:
                    log.info("the agent of node %s did not answer: %s", self.node, error)
            self._handle = None
            await asyncio.sleep(delay)
            delay = min(2 * delay, MAX_RETRY_DELAY)


@lru_cache(maxsize=1)
def _lookups(_loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    return asyncio.Semaphore(MAX_LOOKUPS)


@dataclass(frozen=True)
class Agents:
    """The agents of one cluster. Each is a detached actor, named after the cluster and its node."""

    cluster: str  # the cluster's id
    owner: str  # the start of RAYKORN_OWNER in each of the cluster's processes
    # On a local cluster, each node's folder is below this. On a joined cluster it is None, and
    # each node works below its own temporary folder.
    folder: Path | None

    @classmethod
    def joined(cls, cluster: str) -> "Agents":
        """Their processes are no state folder's, so that a `down` in one does not end them."""
        return cls(cluster, cluster, None)

    @property
    def on_joined_cluster(self) -> bool:
        return self.folder is None

    def client(self, node: NodeUp) -> AgentClient:
        return AgentClient(node.name, partial(self._get_or_create, node), self.folder is not None)

    def name_of(self, node: NodeUp) -> str:
        return f"{self._name_prefix}{node.name}-{node.generation[:12]}-v{folder.PROTOCOL}"

    def existing(self) -> set[str]:
        """The names of the agents that exist. This call blocks."""
        return {name for name, _ in self._list()}

    def remove_all(self) -> None:
        """This call blocks."""
        for name, namespace in self._list():
            try:
                ray.kill(ray.get_actor(name, namespace))
            except ValueError:
                log.debug("%s has already exited", name)

    def _list(self) -> list[tuple[str, str]]:
        """Each agent's name and namespace. An earlier state folder may have had another one."""
        actors = cast(list[dict[str, str]], ray.util.list_named_actors(all_namespaces=True))
        ours = (actor for actor in actors if actor["name"].startswith(self._name_prefix))
        return [(actor["name"], actor["namespace"]) for actor in ours]

    def _get_or_create(self, node: NodeUp) -> "ActorHandle[Agent]":
        """This call blocks."""
        temporary = Path(f"raykorn-node-{self.cluster}-{node.name}")
        path = self.folder / node.name if self.folder else temporary
        actor = _AgentActor.options(
            name=self.name_of(node),
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            enable_task_events=False,
            runtime_env=nodes_own_python(),
            scheduling_strategy=pinned_to(node.generation),
        )
        return cast("ActorHandle[Agent]", actor.remote(path, node.name, self.owner, node_code()))

    @property
    def _name_prefix(self) -> str:
        return f"raykorn-{self.cluster}-agent-"
