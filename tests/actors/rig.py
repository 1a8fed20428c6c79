"""The shim, the core and the placeholder manager on a simulated cluster, in virtual time.

Batches and the backend's events wait in channels, so a test decides the order of delivery. The
invariants are checked after every turn.
"""

from collections import defaultdict, deque
from functools import partial
from uuid import uuid4

import msgspec

from raykorn.actors.core.machine import Core
from raykorn.actors.core.queries.why import Explainer
from raykorn.actors.dispatcher.machine import hop_spans
from raykorn.actors.placeholders.machine import PlaceholderManager
from raykorn.actors.runtime.turn_loop import TurnLoop
from raykorn.actors.shim.jobs.capacity import IDLE_PERIOD
from raykorn.actors.shim.jobs.machine import Shim
from raykorn.actors.shim.views import job_view
from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import Changes, Settings
from raykorn.cluster.api import history
from raykorn.cluster.backends.simulated.cluster import SimulatedCluster
from raykorn.cluster.backends.simulated.costs import INSTANT
from raykorn.cluster.tools.audit import differences
from raykorn.cluster.tools.simulator.checked_cluster import CheckedCluster
from raykorn.cluster.tools.simulator.checks import (
    check_journal,
    check_nothing_is_left,
    check_starts_are_held,
    check_traces,
    check_usage,
)
from raykorn.protocol.backend import NodeCommand
from raykorn.protocol.controls import Control, DrainRequest, Target, Update
from raykorn.protocol.jobs import Requester, Spec
from raykorn.protocol.messages import CORE, DISPATCHER, PLACEHOLDERS, SHIM, AnyMessage
from tests.actors.core.harness import partition_config

INES = Requester("ines")


class Host:
    """Runs one machine's turn loop, and leaves what it sends in the rig's channels."""

    def __init__(self, rig, name):
        self._rig, self._name, self._epoch = rig, name, rig.epochs[name]
        self._machine = rig.machines[name]
        self._seen = set()
        self.alarm = None
        self.loop = TurnLoop(self)
        self.loop.start(self._machine)

    def now(self):
        return self._rig.now

    def is_alive(self):
        return True

    def set_alarm(self, when):
        self.alarm = when

    def commit(self, changes):
        if self._rig.checked:
            check_starts_are_held(changes, self._rig.journal)
        self._rig.journal.commit(self._epoch, changes)

    def reply(self, ticket, answer):
        self._rig.replies[ticket] = answer

    def perform(self, commands):
        rig = self._rig
        rig.commands += commands
        for command in commands:
            if not rig.is_for_a_dead_agent(command):
                rig.backend.perform((self._name, self._epoch), command, rig.now)

    def send(self, batches):
        rig = self._rig
        for batch in batches:
            rig.channels[self._name, batch.receiver].append(partial(rig.deliver, batch))
            identity = (batch.receiver, batch.receiver_epoch, batch.seq)
            if batch.seq and identity not in self._seen:
                self._seen.add(identity)
                rig.record(DISPATCHER, hop_spans(batch, rig.now))
                rig.sent_messages += msgspec.msgpack.decode(batch.payload, type=list[AnyMessage])

    def record(self, spans):
        self._rig.record(self._name, spans)

    def finish_turn(self):
        rig = self._rig
        if rig.checked and self._name == SHIM:
            check_journal(self._machine, rig.journal)
        elif rig.checked and self._name == CORE:
            check_usage(self._machine)
        rig.backend.advance(rig.now)

    def fail(self, error):
        raise error


class Rig:
    def __init__(self, queues="[{name: q}]", nodes=(("n1", 2),), costs=INSTANT, checked=True):
        """Checks take time in proportion to all that exists, so a large rig goes without."""
        self.now = 1000.0
        self.checked = checked
        self.journal = Journal.in_memory()
        self.journal.commit(0, Changes(settings=Settings(partition_config(queues), "")))
        self.backend = CheckedCluster(self._queue_event, self.journal)
        if not checked:
            self.backend = SimulatedCluster(self._queue_event)
        self.backend.costs = costs
        self.channels = defaultdict(deque)  # by (sender, receiver): deliveries to make
        self.held = set()  # channels that `settle` leaves alone
        self.sent_messages, self.commands, self.spans = [], [], []  # all so far, from any actor
        self.spans_by_actor = defaultdict(list)
        self.replies = {}  # by ticket
        self.machines, self.epochs = {}, {}
        self._hosts = {}
        for name, cpus in nodes:
            self.boot(name, cpus)
        for name in (CORE, PLACEHOLDERS, SHIM):
            self.restart(name)
        self.settle()

    shim = property(lambda self: self.machines[SHIM])
    core = property(lambda self: self.machines[CORE].partition.state)
    running = property(lambda self: sorted(self.backend.inventory().processes))

    def boot(self, name, cpus):
        self.backend.boot(name, {"vcore": cpus * 1000, "nvidia.com/gpu": 2000}, {})

    def kill(self, name):
        self.machines.pop(name, None)
        self.backend.detach((name, self.epochs.get(name)))

    def restart(self, name, spans_were_lost=False):
        self.kill(name)
        epoch = self.epochs[name] = self.journal.next_epoch(name)
        if name == SHIM:
            nodes = self.backend.attach((name, epoch))
            machine = Shim(epoch, self.journal, nodes, str, self.now)
            self.recovery_slices = len(list(machine.recover(spans_were_lost)))
        else:
            machine = {CORE: Core, PLACEHOLDERS: PlaceholderManager}[name](epoch)
        self.machines[name] = machine
        self._hosts[name] = Host(self, name)
        self.turn(name)

    def submit(self, command="sleep 100", cpu=1, gpu=0, queue="q", request=None, by=INES, **fields):
        resources = {"vcore": int(cpu * 1000)} | (
            {"nvidia.com/gpu": int(gpu * 1000)} if gpu else {}
        )
        spec = Spec(command.split(), resources, queue=queue, **fields)
        request = request or f"request-{self.shim.state.counters.job + 1}"
        self.shim.submit(request, spec, by, self.now)
        self.turn(SHIM)

    def cancel(self, job, index=None):
        self.shim.cancel(job, index, "cancelled", self.now)
        self.turn(SHIM)

    def control(self, action, job, index=None, user="ines", as_admin=False, request=None):
        control = Control(request or uuid4().hex, action, user, [Target(job, index, as_admin)])
        (result,) = self.shim.control(control, self.now)
        self.turn(SHIM)
        return result

    def update(self, job, by=INES, **values):
        """What changed, or the error."""
        self.shim.update("update", Update(job, by, **values), self.now)
        self.turn(SHIM)
        self.settle()
        return self.replies.pop("update")

    def drain(self, node, drained=True, **terms):
        self.shim.drain("drain", DrainRequest(node, drained, "operator", **terms), self.now)
        self.turn(SHIM)
        return self.replies.pop("drain")

    def turn(self, name):
        self._hosts[name].loop.take_turn()
        while (deadline := self._hosts[name].alarm) is not None and deadline <= self.now:
            self._hosts[name].loop.take_turn()

    def ready_channels(self):
        return [
            name for name, waiting in self.channels.items() if waiting and name not in self.held
        ]

    def step(self, channel):
        self.channels[channel].popleft()()

    def settle(self):
        """Deliver everything, with no time passing."""
        while ready_channels := self.ready_channels():
            self.step(ready_channels[0])

    def wait(self, seconds):
        """Let time pass, and take each turn that falls due."""
        until = self.now + seconds
        while True:
            self.settle()
            deadlines = [machine.deadline() for machine in self.machines.values()]
            soonest = min(filter(None, [*deadlines, self.backend.timers.deadline(), until]))
            if self.now >= until:
                return
            self.now = max(self.now, soonest)
            self.backend.advance(self.now)
            for name in list(self.machines):
                self.turn(name)

    def record(self, actor, spans):
        self.spans += spans
        self.spans_by_actor[actor] += spans

    def messages(self, kind):
        return [message for message in self.sent_messages if isinstance(message, kind)]

    def commands_of(self, kind):
        return [command for command in self.commands if isinstance(command, kind)]

    def task(self, job, index=0):
        return self.journal.tasks(job, range(index, index + 1))[0]

    def job(self, number):
        return self.journal.job(number)

    def history(self, job, index=None):
        """Each entry's event and text."""
        return [(one.event, one.text) for one in history.of(self.journal, self.job(job), index)]

    def why(self, job):
        """The job's reason, as `raykorn jobs` gives it."""
        partition, record = self.machines[CORE].partition, self.job(job)
        obstacle = Explainer(partition).reason(self.core.apps[record.id], with_place=False)
        first_pending = next(iter(self.journal.pending_tasks(job, 1)), None)
        return job_view(record, first_pending, obstacle).reason

    def admin_log(self):
        return [entry[1:] for _, entry in self.journal.events.admin_log(0, 0, 100)]

    def audit(self):
        snapshots = [self.machines[name].audit_snapshot() for name in (SHIM, CORE, PLACEHOLDERS)]
        return differences(*snapshots, self.backend.inventory())

    def assert_nothing_is_left(self):
        self.wait(3 * IDLE_PERIOD)
        check_nothing_is_left(
            self.shim, self.machines[CORE], self.machines[PLACEHOLDERS], self.backend
        )
        check_traces(self.spans_by_actor, {job.id for job in self.journal.jobs(finished=True)})

    def is_for_a_dead_agent(self, command):
        known = isinstance(command, NodeCommand) and self.shim.state.nodes.get(command.node)
        return known and known.generation != self.backend.nodes[command.node].up.generation

    def deliver(self, batch):
        if batch.receiver in self.machines:
            self._hosts[batch.receiver].loop.on_batches([batch])
            self.turn(batch.receiver)

    def _queue_event(self, client, event):
        def receive():
            if client[0] in self.machines and self.epochs[client[0]] == client[1]:
                self._hosts[client[0]].loop.on_events([event])
                self.turn(client[0])

        self.channels["backend", client[0]].append(receive)


def every_order(prepare, each_step=lambda rig: None):
    """Yields a settled rig for each interleaving of the pending deliveries and some events.

    `prepare` returns a fresh rig and those events. Each channel keeps its own order.
    """
    choices = []  # which ready channel to take at each step; advanced like an odometer
    while True:
        rig, events = prepare()
        for number, event in enumerate(events):
            rig.channels["event", number].append(event)
        widths = []  # how many channels were ready at each step
        while ready_channels := rig.ready_channels():
            if len(widths) == len(choices):
                choices.append(0)
            rig.step(ready_channels[choices[len(widths)]])
            widths.append(len(ready_channels))
            each_step(rig)
        yield rig
        rig.journal.close()
        while choices and choices[-1] + 1 == widths[len(choices) - 1]:
            choices.pop()
        if not choices:
            return
        choices[-1] += 1
