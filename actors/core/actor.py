from raykorn.actors.core.demand import wanted
from raykorn.actors.core.explain import Explainer
from raykorn.actors.core.machine import Core
from raykorn.actors.core.state import State
from raykorn.actors.core.views import node_views, queue_views
from raykorn.actors.shell import Absent, PeerActor
from raykorn.protocol.messages import CORE, Demand
from raykorn.protocol.views import Books, NodeView, QueueView


class CoreActor(PeerActor[Core]):
    name = CORE
    steps = ("tracing", "links", "snapshot")

    async def start_links(self) -> None:
        self.machine = Core(self.setup.epoch)
        await super().start_links()

    async def queues(self) -> list[QueueView]:
        return queue_views(self._state())

    async def nodes(self) -> list[NodeView]:
        return node_views(self._state())

    async def reasons(self, jobs: list[str]) -> dict[str, str]:
        state = self._state()
        explainer = Explainer(state)
        return {job: explainer.reason(state.apps[job]) for job in jobs if job in state.apps}

    async def demand(self) -> list[Demand]:
        return wanted(self._state())

    async def books(self) -> Books:
        self._state()
        return self.machine.books()

    def _state(self) -> State:
        self.require_running()
        if not (self.machine.partition and self.machine.partition.whole):
            raise Absent("the core is taking a snapshot from the shim")
        return self.machine.partition.state
