"""A partition, driven by messages, with its invariants checked after each."""

from functools import cache

from raykorn.actors.core.partition import Partition
from raykorn.actors.core.queries.invariants import violations
from raykorn.protocol import messages as m
from raykorn.protocol.queues.load import load_queues


@cache
def partition_config(queues, extra=""):
    text = f"partitions: [{{{extra} queues: [{{name: root, submitacl: '*', queues: {queues}}}]}}]"
    return load_queues(text, "test").partition("default")


def queue(name="q", more="", **ours):
    """A queue in YAML, with `raykorn.` properties."""
    properties = "".join(f"raykorn.{k.replace('_', '.')}: {v}, " for k, v in ours.items())
    return f"{{name: {name}, properties: {{{properties}preemption.delay: 1s}}, {more}}}"


def amounts(cpu=0, gpu=0, **others):
    named = {"vcore": int(cpu * 1000), "nvidia.com/gpu": int(gpu * 1000), **others}
    return {name: amount for name, amount in named.items() if amount}


class Harness:
    def __init__(self, queues="[{name: q}]", extra="", whole=True):
        self.partition = Partition(partition_config(queues, extra))
        self.state = self.partition.state
        self.now = 0.0
        self.said = []
        if whole:
            self.send(m.SnapshotEnd())

    def send(self, *messages):
        """Deliver these together, and let the core come to rest."""
        for message in messages:
            self.partition.handle(message, self.now)
        self.wait(0)

    def wait(self, seconds):
        until = self.now + seconds
        while (when := self.partition.deadline()) is not None and when <= until:
            self.now = max(self.now, when)
            self.said += self.partition.schedule(self.now)
            assert violations(self.partition) == []
        self.now = until

    def node(self, name, labels=None, **resources):
        self.send(m.SetNode(name, amounts(**resources), labels or {}))

    def app(self, id, queue="q", user="ines", **fields):
        self.send(m.AddApp(id, user, queue=queue, **fields))

    def ask(self, *keys, cpu=1, gpu=0, **fields):
        """A key begins with its application's one-letter id."""
        self.send(*(m.Ask(key, key[0], amounts(cpu, gpu), **fields) for key in keys))

    def gang(self, *keys, cpu=1, gpu=0, same="", same_required=False, **fields):
        members = [m.Ask(key, key[0], amounts(cpu, gpu), **fields) for key in keys]
        self.send(m.AskGang(members, same, same_required))

    def release(self, *keys):
        self.send(*map(m.Release, keys))

    def heard(self, kind):
        return [message for message in self.said if isinstance(message, kind)]

    @property
    def placed(self):
        return {key: r.node.name for key, r in self.state.requests.items() if r.granted}

    @property
    def evicted(self):
        return [message.key for message in self.heard(m.Evict)]

    def used(self, queue="root"):
        return self.state.tree.by_path[queue].used["vcore"] / 1000
