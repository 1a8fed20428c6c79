"""The Kubernetes backend as the supervisor uses it: to check its credentials, and for audits."""

from collections.abc import Callable
from dataclasses import dataclass

from raykorn.cluster.backends.kubernetes.connection import (
    ConnectionConfig,
    PlaceholderConnection,
    ShimConnection,
)
from raykorn.cluster.backends.kubernetes.informer import Informer
from raykorn.cluster.backends.kubernetes.session import Session
from raykorn.protocol.backend import Connection, Inventory
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes import contract
from raykorn.protocol.kubernetes.objects import Node, Pod
from raykorn.protocol.messages import SHIM


@dataclass(frozen=True)
class KubernetesBackend:
    config: ConnectionConfig

    def connect(
        self,
        owner: str,
        epoch: int,
        emit: Callable[[list[k.Event]], None],
        fail: Callable[[BaseException], None],
    ) -> Connection:
        if owner == SHIM:
            return ShimConnection(self.config, emit, fail)
        return PlaceholderConnection(self.config, emit, fail)

    async def prepare(self) -> list[str]:
        """Make one request, so that bad credentials are reported before the actors start."""
        async with Session(self.config.settings) as session:
            await session.request("GET", "/api/v1/nodes", timeout=10, limit="1")
        return []

    async def inventory(self) -> Inventory:
        async with Session(self.config.settings) as session:
            nodes, pods = Informer(session, Node), Informer(session, Pod)
            await nodes.load()
            await pods.load()
        live = [pod for pod in pods.cache.values() if not pod.is_terminated]
        scheduler_name = self.config.settings.scheduler_name
        ours = [pod for pod in live if pod.spec.scheduler_name == scheduler_name]
        return Inventory(
            nodes=[node.metadata.name for node in nodes.cache.values()],
            placement_groups={pod.path: "" for pod in ours if contract.is_placeholder(pod)},
            processes={pod.path: pod.spec.node_name for pod in live if pod.spec.node_name},
        )

    async def tear_down(self, keep_tasks: bool) -> None:
        """Nothing is removed. Pods keep running, and the next `up` adopts gangs' placeholders."""
