"""The stage between a grant and a start, in which Ray comes to hold the attempt's resources.

    a task          takes its part of its node's blocks, which usually have room already
    a Ray program   has a placement group of its own made
    a gang          takes its GPUs from blocks, and then has its placeholders made

An attempt whose order misses its deadline keeps its grant, and says why it waits. To ask again at
once would lose its place, and might preempt others for nothing. It does so only after several
misses, or if the node turns out to lack the room.
"""

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from raykorn.actors.runtime.placement_groups import Order
from raykorn.actors.shim import task_spans
from raykorn.actors.shim.jobs import translate, variables
from raykorn.actors.shim.jobs.capacity import Capacity
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import Job, Stage, Task
from raykorn.protocol import backend as b
from raykorn.protocol import messages as m
from raykorn.protocol.jobs import bundle_key
from raykorn.protocol.resources import GPU, Resources, show
from raykorn.tracing.spans import RESERVE

TRIES = ("1st", "2nd", "3rd")


class Reserving:
    def __init__(
        self, state: State, start: Callable[[Task], None], interrupt: Callable[[Task, str], None]
    ) -> None:
        self._state = state
        self._start = start
        self._interrupt = interrupt  # ends the attempt, so that another follows
        self.capacity = Capacity(state, self._on_covered)
        self.owners: dict[int, Task] = {}  # by id: the attempts that have a group of their own
        self._without_gpus: Counter[int] = Counter()  # by gang's job number: how many members
        self._misses: Counter[Task] = Counter()  # the deadlines that each has waited through

    def begin(self, tasks: list[Task]) -> None:
        """A lone task, a Ray program or a whole gang has been granted."""
        job, task = self._state.jobs[tasks[0].job], tasks[0]
        if job.spec.gang:
            self._take_gpus(job, tasks)
        elif job.spec.bundles:
            task.placement_group = self.capacity.new_id()
            self._own(task)
            self.capacity.groups.create(translate.own_group(job, task))
        elif (devices := self.capacity.take(task, job.resources(task))) is not None:
            self._set_devices(task, devices)
            self._start(task)

    def end(self, task: Task, successor: Task | None) -> None:
        """Give up what the attempt holds, or waits for. Its slot's next member takes that over."""
        state, capacity = self._state, self.capacity
        capacity.give_up(task, successor)
        self._misses.pop(task, None)
        self._without_gpus.pop(task.job, None)
        if id := task.placement_group or task.placeholder:
            self.owners.pop(id, None)
            capacity.forget_group(id, task.nodes)
            if state.jobs[task.job].spec.gang:
                state.placeholders.send(m.RemovePlaceholder(id))
            else:  # this is also what ends the last of a Ray program's tasks and actors
                capacity.groups.remove(id)
            task.placement_group = task.placeholder = 0

    # Ray's answers

    def group_ready(self, event: b.PlacementGroupReady) -> None:
        if not self.capacity.groups.mark_ready(event.id):
            return
        if self.capacity.is_ours(event.id):
            self.capacity.block_ready(event)
            return
        task = self.owners[event.id]
        for number, devices in enumerate(event.more_devices):
            task.more_bundles[number] = replace(task.more_bundles[number], devices=devices)
            self._state.core.send(m.MoveDevices(bundle_key(task.key, number + 1), devices))
        self._on_covered(task, event.devices)

    def group_lost(self, id: int) -> None:
        owners = [self.owners[id]] if id in self.owners else []
        for task in self.capacity.block_lost(id) if self.capacity.is_ours(id) else owners:
            self._interrupt(task, f"its placement group on node {task.node} was lost")

    def advance(self) -> None:
        while order := self.capacity.groups.next_miss(self._state.now):
            self._on_miss(order)
        self.capacity.advance()

    def _on_covered(self, task: Task, devices: m.Devices) -> None:
        state = self._state
        self._set_devices(task, devices)
        state.trace(task, RESERVE, task.since)
        self._misses.pop(task, None)
        task.reason = ""
        state.save(task)
        if not state.jobs[task.job].spec.gang:
            self._start(task)
            return
        self._without_gpus[task.job] -= 1
        if not self._without_gpus[task.job]:
            self._order_placeholders(state.jobs[task.job], state.scheduling_unit(task))

    def _on_miss(self, order: Order) -> None:
        state, capacity = self._state, self.capacity
        if owner := self.owners.get(order.command.id):
            tasks, has_room = [owner], True
        else:
            tasks, has_room = capacity.waiting_for(order), capacity.has_room_for(order)
        reasons = [order.describe_miss(show(state.jobs[t.job].resources(t))) for t in tasks]
        if owner:
            capacity.groups.retry(order, state.now)
        else:
            capacity.order_missed(order)
        for task, reason in zip(tasks, reasons, strict=True):
            if task.stage is not Stage.RESERVING:  # it has ended with another of its gang
                continue
            # Several of a task's orders may miss together, and count once.
            misses = self._misses[task] = max(self._misses[task], order.misses)
            if misses >= len(TRIES) or not has_room:
                self._interrupt(task, reason)
            else:
                task.reason = f"{reason}; trying again ({TRIES[misses]} time)"
                state.save(task)

    def _set_devices(self, task: Task, devices: m.Devices) -> None:
        if devices != task.devices:
            task.devices = devices
            self._state.save(task)
            self._state.core.send(m.MoveDevices(task.key, devices))

    def _own(self, task: Task) -> None:
        self.owners[task.placement_group] = task
        self._make_room(task, task.placement_group, self._state.jobs[task.job].resources(task))

    def _make_room(self, task: Task, id: int, resources: Resources) -> None:
        nodes = [bundle.node for bundle in task.bundles if self._state.is_up(bundle)]
        self.capacity.make_room(id, [(node, resources) for node in nodes])

    # Gangs

    def gang_placed(self, message: m.GangPlaced) -> None:
        """Every placeholder is ready. All the members move to `starting` in one commit."""
        state = self._state
        gang = [state.attempts[key] for key in message.keys if key in state.attempts]
        if not gang or gang[0].stage is not Stage.RESERVING:
            return
        job = state.jobs[gang[0].job]
        job.address = message.address
        state.save(job)
        variables.assign_ranks(job, gang)
        for task in gang:
            self.capacity.take_placeholder(task, job.resources(task))
            task.placeholder = 0
            self._start(task)

    def _take_gpus(self, job: Job, gang: list[Task]) -> None:
        for task in gang:
            if gpu := job.resources(task).get(GPU):
                if (devices := self.capacity.take(task, {GPU: gpu})) is None:
                    self._without_gpus[job.number] += 1
                else:
                    self._set_devices(task, devices)
        if not self._without_gpus[job.number]:
            self._order_placeholders(job, gang)

    def _order_placeholders(self, job: Job, gang: list[Task]) -> None:
        """The members on one node share a placement group."""
        state, ids = self._state, {}
        del self._without_gpus[job.number]
        for task in gang:
            if task.node not in ids:
                ids[task.node] = self.capacity.new_id()
            task.placeholder, task.since = ids[task.node], state.now
            state.save(task)
            self._make_room(task, task.placeholder, translate.placeholder_size(job, task))
        hops = task_spans.placeholder_hops(gang)
        state.placeholders.send(translate.placeholders(job, gang), hops)

    # Recovery

    def adopt(self, task: Task) -> None:
        """Take over what the previous shim held for an attempt, on the nodes that are still up."""
        state, capacity = self._state, self.capacity
        job, is_up = state.jobs[task.job], state.is_up(task.bundles[0])
        if task.placement_group:
            self._own(task)
            if not job.spec.gang:
                capacity.groups.adopt(task.placement_group, task.stage is not Stage.RESERVING)
        elif task.placeholder and is_up:
            self._make_room(task, task.placeholder, translate.placeholder_size(job, task))
            if gpu := job.resources(task).get(GPU):
                capacity.adopt_task(task, {GPU: gpu})
        elif task.stage is not Stage.RESERVING and is_up:
            capacity.adopt_task(task, job.resources(task))

    def resume(self, tasks: list[Task]) -> None:
        """Go on with a lone task or a gang that the previous shim left in this stage."""
        state, task = self._state, tasks[0]
        job = state.jobs[task.job]
        if task.placement_group and job.spec.gang:  # an older release gave each member a group
            self._interrupt(task, "the scheduler was upgraded")
        elif task.placement_group:
            self.capacity.groups.create_again(translate.own_group(job, task), task.since, state.now)
        elif not task.placeholder:  # with one, the placeholder manager's snapshot resumes it
            self.begin(tasks)
