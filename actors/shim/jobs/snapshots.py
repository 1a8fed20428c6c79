"""What a new core, or a new placeholder manager, is told of the shim's state.

The core's snapshot can have a million asks, so it is sent job by job, as fast as the link takes it.
The shim goes on working meanwhile. A job that has not been sent yet sends no asks, as its part of
the snapshot will have them, and the core ignores a release of what it does not know.
"""

from collections import OrderedDict
from itertools import chain

from raykorn.actors.shim import task_spans
from raykorn.actors.shim.jobs import translate
from raykorn.actors.shim.jobs.configuration import Configuration
from raykorn.actors.shim.jobs.controller import JobController
from raykorn.actors.shim.jobs.slots import Slot
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.shim.jobs.updates import Updates
from raykorn.actors.store.records import Job
from raykorn.protocol import messages as m


class Snapshots:
    def __init__(
        self, state: State, jobs: JobController, configuration: Configuration, updates: Updates
    ) -> None:
        attempts = jobs.attempts
        self._state = state
        self._slots = attempts.slots
        self._reserving = attempts.reserving
        self._asks = attempts.asks
        self._jobs = jobs
        self._configuration = configuration
        self._updates = updates
        self._hops = task_spans.SnapshotHops()  # of the core's latest snapshot

    @property
    def can_go_on(self) -> bool:
        return self._state.unsent_jobs is not None and not self._state.core.congested

    def begin_for_core(self, checkpoints: list[m.Message]) -> None:
        state, send = self._state, self._state.core.send
        self._hops = task_spans.SnapshotHops()
        self._slots.close_all()
        for number in self._asks.core_restarted():
            self._jobs.look_again(number)
        send(m.SnapshotBegin(state.settings.config))
        for message in (*checkpoints, state.budgets.message()):
            send(message)
        if state.closing:
            send(m.Pause())
        for name in state.nodes:
            self._jobs.drains.send_node(name)
        state.unsent_jobs = OrderedDict.fromkeys(n for n, job in state.jobs.items() if job.queue)

    def go_on(self) -> None:
        state = self._state
        while self.can_go_on:
            if state.unsent_jobs:
                if job := state.jobs.get(state.unsent_jobs.popitem(last=False)[0]):
                    self._send(job)
                continue
            state.unsent_jobs = None
            state.core.send(m.SnapshotEnd())
            # Jobs that have not been accepted come after the snapshot. The core then checks them
            # against the queues and the usage that it has recovered.
            for job in [job for job in state.jobs.values() if not job.queue]:
                self._send(job)
            self._configuration.resend_reloads()
            self._updates.resend()

    def send_to_placeholder_manager(self) -> None:
        state = self._state
        reserving = {task.job: task for task in state.placed if task.placeholder}
        members = [state.scheduling_unit(member) for member in reserving.values()]
        gangs = [translate.placeholders(state.jobs[gang[0].job], gang) for gang in members]
        snapshot = m.PlaceholderSnapshot(gangs, self.handed_over(), state.counters.placement_group)
        state.placeholders.send(snapshot, task_spans.placeholder_hops(chain(*members)))

    def handed_over(self) -> dict[int, str]:
        """The node of each group that the manager made and the shim now uses, by its id."""
        jobs, blocks = self._state.jobs, self._reserving.capacity.blocks()
        owners = self._reserving.owners.items()
        of_older_gangs = {id: task.node for id, task in owners if jobs[task.job].spec.gang}
        return {block.id: block.node for block in blocks if block.was_placeholder} | of_older_gangs

    def _send(self, job: Job) -> None:
        send = self._state.core.send
        send(translate.application(job))
        slots: dict[Slot, None] = {}
        outlasts = self._asks.outlasted(job)
        for tasks in sorted(self._state.scheduling_units(job), key=lambda tasks: tasks[0].since):
            if slot := self._slots.of(tasks[0]):
                slots[slot] = None
                continue
            hops = self._hops.of(tasks)
            for message in translate.asks(job, tasks, outlasts):
                send(message, hops)
                hops = []  # a gang's go with its first message
        for slot in slots:
            *asks, closed = translate.closed_slot(job, slot.name, list(slot.members), outlasts)
            for ask, task in zip(asks, slot.members, strict=True):
                send(ask, self._hops.of([task]))
            send(closed)
