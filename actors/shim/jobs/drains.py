"""Drained nodes, and those that are to be drained at a set time.

Until its time, such a node takes only tasks that will have ended by then. Each ask tells the core
the last drain time that it could outlast (`NodeFilter.outlasts`). That changes only when a job's
time limit comes to reach past another drain, so its asks are updated just then.
"""

from bisect import bisect_right
from collections import OrderedDict

from raykorn.actors.runtime.timers import Timers, earliest
from raykorn.actors.shim.jobs import translate
from raykorn.actors.shim.jobs.attempts import Attempts
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import SCHEDULER, Drain, Event, EventKind, Job
from raykorn.protocol import messages as m
from raykorn.protocol.controls import DrainRequest
from raykorn.protocol.errors import BadInput, NotFound, RaykornError, quote
from raykorn.protocol.units import show_time

TASKS_PER_TURN = 10_000  # about how many asks are updated in one turn


class Drains:
    def __init__(self, state: State, attempts: Attempts) -> None:
        self._state = state
        self._asks = attempts.asks
        self._capacity = attempts.reserving.capacity
        self._outlasted: dict[int, float] = {}  # by job number: what its asks say, unless zero
        self._to_plan: OrderedDict[int, None] = OrderedDict()  # job numbers
        self._times_changed = False  # every job must be planned again
        self.timers: Timers[int] = Timers()  # when each job will outlast one more drain
        self._list_times()

    def request(self, request: DrainRequest) -> RaykornError | None:
        """Returns the reason if it is refused. A repeat changes nothing."""
        state, name, settings = self._state, request.node, self._state.settings
        old, is_drained = settings.drains.get(name), name in settings.drained
        if not (name in state.nodes or old or is_drained):
            return NotFound(f"no node {quote(name)}")
        at = request.at if request.at and request.at > state.now else None
        reason = request.reason or (old.reason if old else "")
        if not request.drained:
            if old or is_drained:
                self._set(name, None)
                state.log_admin(request.user, "undrain", name, "")
        elif at and is_drained:
            return BadInput(f"node {name} is drained already; undrain it first")
        elif not old or (old.reason, None if is_drained else old.at) != (reason, at):
            self.drain(name, Drain(request.user, at or state.now, reason))
        return None

    def drain(self, name: str, drain: Drain) -> None:
        state = self._state
        when = f"from {show_time(drain.at)}" if drain.at > state.now else ""
        text = ": ".join(filter(None, [when, drain.reason]))
        state.log_admin(drain.user or SCHEDULER, "drain", name, text)
        self._set(name, drain)

    def _set(self, name: str, drain: Drain | None) -> None:
        state, settings = self._state, self._state.settings
        settings.drains.pop(name, None)
        drained = set(settings.drained) - {name}
        if drain:
            settings.drains[name] = drain
        if drain and drain.at <= state.now:
            drained.add(name)
            if name not in settings.drained:
                state.events.append(
                    Event(state.now, EventKind.DRAINED, drain.text(name), node=name)
                )
        settings.drained, state.settings_changed = sorted(drained), True
        self._list_times()
        self.send_node(name)
        if node := state.nodes.get(name):
            self._capacity.node_changed(node)

    def _list_times(self) -> None:
        state, times = self._state, self._state.settings.drain_times()
        self._times_changed |= times != state.drain_times
        state.drain_times = times

    def send_node(self, name: str) -> None:
        """Tell the core of a node's capacity, its drain and the foreign work on it."""
        state = self._state
        if node := state.nodes.get(name):
            drained = node.draining or name in state.settings.drained
            message = m.SetNode(name, node.capacity, node.labels, drained, node.generation)
            if not drained and (drain := state.settings.drains.get(name)):
                message.drain_at = drain.at
            state.core.send(message)
            foreign = m.SetForeign(name, name, node.foreign) if node.foreign else None
            state.core.send(foreign or m.RemoveForeign(name))

    # Time

    def advance(self) -> None:
        state = self._state
        if state.drain_times and state.drain_times[0] <= state.now:
            drained = set(state.settings.drained)
            for name, drain in list(state.settings.drains.items()):
                if drain.at <= state.now and name not in drained:
                    self._set(name, drain)
        if self._times_changed:
            self._times_changed, self._to_plan = False, OrderedDict.fromkeys(state.jobs)
        self._to_plan.update(dict.fromkeys(self.timers.due(state.now)))
        left = TASKS_PER_TURN
        while self._to_plan and left > 0 and not state.core.congested:
            if job := state.jobs.get(self._to_plan.popitem(last=False)[0]):
                left -= 1 + len(state.tasks[job.number])
                self.plan(job)

    def next_timer(self) -> float | None:
        state = self._state
        if self._times_changed or (self._to_plan and not state.core.congested):
            return state.now
        return earliest(self.timers.deadline(), *state.drain_times[:1])

    def plan(self, job: Job) -> None:
        """Bring the job's asks up to date, and time their next change."""
        state, times = self._state, self._state.drain_times
        outlasts = self._asks.outlasted(job)
        if outlasts != self._outlasted.pop(job.number, 0.0):
            self._asks.update(job)
        if outlasts:
            self._outlasted[job.number] = outlasts
        self.timers.cancel(job.number)
        if (following := bisect_right(times, outlasts)) < len(times):
            due = times[following] - translate.max_runtime(job.spec)
            self.timers.set(job.number, max(due, state.now + 0.001))  # rounding may put it earlier

    def forget_job(self, job: Job) -> None:
        self._outlasted.pop(job.number, None)
        self.timers.cancel(job.number)
