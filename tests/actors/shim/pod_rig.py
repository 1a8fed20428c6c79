"""The state machines that run on Kubernetes, linked to each other under a virtual clock."""

from collections import defaultdict
from contextlib import nullcontext

from raykorn.actors.core.machine import Core
from raykorn.actors.dispatcher.machine import hop_spans
from raykorn.actors.placeholders.pods import PlaceholderPods
from raykorn.actors.runtime.timers import earliest
from raykorn.actors.shim.pods.machine import PodShim
from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import Changes, Settings
from raykorn.protocol import messages as m
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes import objects as o
from raykorn.tracing.spans import orphans, span_of
from tests.actors.core.harness import partition_config

QUEUES = """[{name: q}, {name: owner, properties: {preemption.delay: 1s},
             resources: {guaranteed: {vcore: 1}}}]"""
NAMESPACE = o.Namespace(o.Metadata("ns"))


class PodRig:
    """A pod shim, a core and a placeholder manager. The test plays the API server."""

    def __init__(self):
        self.now = 1000.0
        self.journal = Journal.in_memory()
        self.journal.commit(0, Changes(settings=Settings(partition_config(QUEUES), "")))
        self.shim = None
        self.restart_core()
        self.restart_manager()
        self.meter = nullcontext  # goes around each turn of the shim or the manager
        self._to_shim = []
        self.commands = []
        self.spans = defaultdict(list)  # by actor
        self.moves = defaultdict(list)  # by pod: the stages that its task has been moved to

    def start_shim(self, *objects):
        self.replace_shim()
        self.send(k.Listing([NAMESPACE, *objects]))

    def replace_shim(self):
        self.epoch = self.journal.next_epoch(m.SHIM)
        self.shim = PodShim(self.epoch, self.journal.load(), "raykorn", self.now, self.journal)

    def restart_core(self):
        self.core = Core(self.journal.next_epoch(m.CORE))

    def restart_manager(self, *existing):
        self.manager = PlaceholderPods(self.journal.next_epoch(m.PLACEHOLDERS))
        self.manager.on_event(k.Listing(list(existing)), self.now)

    def send(self, *events):
        self.turn(*events)
        self.settle()

    def settle(self):
        while self.turn():
            pass

    def turn(self, *events):
        """Each machine takes one turn. Returns whether any has more to do."""
        with self.meter():
            for event in events:
                self.shim.on_event(event, self.now)
            for batch in self._to_shim:
                self.shim.receive(batch, self.now)
            effects = self.shim.turn(self.now)
            self.journal.commit(self.epoch, effects.changes)
        self.commands += effects.commands
        self._keep_spans(m.SHIM, effects)
        self._to_shim = []
        for name, peer in ((m.CORE, self.core), (m.PLACEHOLDERS, self.manager)):
            with self.meter() if peer is self.manager else nullcontext():
                for batch in effects.batches:
                    if batch.receiver == name:
                        peer.receive(batch, self.now)
                answer = peer.turn(self.now)
            self._to_shim += answer.batches
            self.commands += answer.commands
            self._keep_spans(name, answer)
        due = earliest(*(one.next_timer() for one in (self.shim, self.core, self.manager)))
        return bool(effects.batches or self._to_shim) or (due is not None and due <= self.now)

    def _keep_spans(self, actor, effects):
        self.spans[actor] += effects.spans
        for batch in effects.batches:
            self.spans[m.DISPATCHER] += hop_spans(batch, self.now)

    def assert_traces_end_whole(self):
        """Once the pods that are left have been deleted, every span has its parent."""
        if self.shim:
            self.send(*(k.Deleted(pod) for pod in list(self.shim.state.pods.values())))
        spans = [span_of("c", actor, one, 0) for actor, own in self.spans.items() for one in own]
        assert orphans(spans) == []
        assert self.core.tracing.asks == {}

    def wait(self, seconds):
        for _ in range(round(seconds)):
            self.now += 1
            self.settle()

    def task(self, name="a"):
        job, index = self.journal.named(f"ns/{name}")
        return self.journal.tasks(job, range(index, index + 1))[0]

    def take_moves(self, name="a"):
        return self.moves.pop(f"ns/{name}", [])

    def sent(self, kind):
        return [command for command in self.commands if isinstance(command, kind)]
