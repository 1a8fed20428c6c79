"""A partition, driven by messages, with its invariants checked after each."""

from functools import cache

import pytest

from raykorn.actors.core.partition import Partition
from raykorn.actors.core.policies.backfill.policy import Backfill
from raykorn.actors.core.policies.node_reservations import NodeReservations
from raykorn.actors.core.queries.estimates import look_ahead
from raykorn.actors.core.queries.invariants import violations
from raykorn.actors.core.queries.why import Explainer
from raykorn.protocol import messages as m
from raykorn.protocol.queues.load import load_queues


@cache
def partition_config(queues, extra=""):
    text = f"partitions: [{{{extra} queues: [{{name: root, submitacl: '*', queues: {queues}}}]}}]"
    return load_queues(text, "test").partition("default")


def queue(name="q", more="", **properties):
    """A queue in YAML, with `raykorn.` properties."""
    text = "".join(f"raykorn.{k.replace('_', '.')}: {v}, " for k, v in properties.items())
    return f"{{name: {name}, properties: {{{text}preemption.delay: 1s}}, {more}}}"


def amounts(cpu=0, gpu=0, **others):
    named = {"vcore": int(cpu * 1000), "nvidia.com/gpu": int(gpu * 1000), **others}
    return {name: amount for name, amount in named.items() if amount}


def seed_batches(total, size):
    """Ranges of seeds, as a test's parameters. All but the first are for `make test-long`."""
    return [
        pytest.param(
            range(first, first + size),
            id=f"seeds from {first}",
            marks=pytest.mark.long if first else (),
        )
        for first in range(0, total, size)
    ]


class Harness:
    def __init__(self, queues="[{name: q}]", extra="", synced=True):
        self.partition = Partition(partition_config(queues, extra))
        self.state = self.partition.state
        self.now = 0.0
        self.decisions = []  # all that the partition has returned
        if synced:
            self.send(m.SnapshotEnd())

    def send(self, *messages):
        """Deliver these together, and run passes until none is due."""
        for message in messages:
            self.partition.handle(message, self.now)
        self.wait(0)

    def wait(self, seconds):
        until = self.now + seconds
        while (when := self.partition.deadline()) is not None and when <= until:
            self.now = max(self.now, when)
            self.decisions += self.partition.schedule(self.now)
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

    def decided(self, kind):
        return [message for message in self.decisions if isinstance(message, kind)]

    @property
    def placed(self):
        return {key: r.node.name for key, r in self.state.requests.items() if r.granted}

    @property
    def evicted(self):
        return [message.key for message in self.decided(m.Evict)]

    @property
    def node_reservations(self):
        return self.partition.policies[NodeReservations].nodes

    @property
    def backfill_reservations(self):
        return self.partition.policies[Backfill].reservations

    def why(self, app):
        return Explainer(self.partition).obstacles(self.state.apps[app], self.now)

    def reason(self, app):
        return Explainer(self.partition).reason(self.state.apps[app])

    def estimate(self, app, arrivals=()):
        return next(filter(None, look_ahead(self.partition, app, self.now, arrivals)))

    def used(self, queue="root"):
        return self.state.tree.by_path[queue].used["vcore"] / 1000
