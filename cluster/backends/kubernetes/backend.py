"""The Kubernetes backend as the supervisor uses it: to check its credentials, and for audits."""

from collections.abc import Callable
from dataclasses import dataclass

from raykorn.cluster.backends.kubernetes.connection import (
    ConnectionConfig,
    PlaceholderConnection,
    ShimConnection,
)
from raykorn.cluster.backends.kubernetes.informer import OPTIONAL_PATHS, PATHS, Informer
from raykorn.cluster.backends.kubernetes.session import Refused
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
        """Report bad credentials and missing rights before the actors start."""
        forbidden = []
        async with self.config.session() as session:
            await session.request("GET", PATHS[Node], timeout=10, limit="1")
            for path in OPTIONAL_PATHS.values():
                try:
                    await session.request("GET", path, timeout=10, limit="1")
                except Refused:
                    forbidden.append(path.rpartition("/")[2])
        if not forbidden:
            return []
        return [
            f"it may not list {', '.join(forbidden)}, so it binds no volumes and knows no"
            " disruption budgets; apply this release's deploy/rbac.yaml"
        ]

    async def inventory(self) -> Inventory:
        async with self.config.session() as session:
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
