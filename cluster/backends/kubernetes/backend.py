from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raykorn.cluster.backends.kubernetes.connection import ManagerConnection, Place, ShimConnection
from raykorn.cluster.backends.kubernetes.informer import Informer
from raykorn.cluster.backends.kubernetes.session import Session
from raykorn.protocol.backend import Connection, Inventory
from raykorn.protocol.kubernetes import contract
from raykorn.protocol.kubernetes.objects import Node, Pod
from raykorn.protocol.messages import SHIM


@dataclass(frozen=True)
class KubernetesBackend:
    place: Place

    def connect(
        self,
        owner: str,
        epoch: int,
        emit: Callable[[list[Any]], None],
        fail: Callable[[BaseException], None],
    ) -> Connection:
        return (ShimConnection if owner == SHIM else ManagerConnection)(self.place, emit, fail)

    async def prepare(self) -> None:
        """Bad credentials are named before the actors trip over them."""
        async with Session(self.place.settings) as session:
            await session.request("GET", "/api/v1/nodes", None, 10, limit="1")

    async def inventory(self) -> Inventory:
        async with Session(self.place.settings) as session:
            nodes = [news.object.metadata.name for news in await Informer(session, Node).load()]
            found = (news.object for news in await Informer(session, Pod).load())
        pods = [pod for pod in found if isinstance(pod, Pod) and not pod.is_over]
        ours = (
            pod for pod in pods if pod.spec.scheduler_name == self.place.settings.scheduler_name
        )
        placeholders = {pod.path: "" for pod in ours if contract.is_placeholder(pod)}
        return Inventory(
            nodes, placeholders, {p.path: p.spec.node_name for p in pods if p.spec.node_name}
        )

    async def dismantle(self, keep_tasks: bool) -> None:
        """Pods stay, and so do the placeholders of gangs that the next `up` will carry on."""
