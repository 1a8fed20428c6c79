"""A partition under random trees, asks, releases, reloads and node changes."""

from math import inf
from random import Random

from msgspec.structs import replace

from raykorn.actors.core.partition import Partition
from raykorn.actors.core.policies.backfill.policy import Backfill
from raykorn.actors.core.queries.estimates import _as_ask
from raykorn.actors.core.queries.invariants import overgrants, violations
from raykorn.cluster.tools.simulator.workload import RAYKORN_PROPERTIES
from raykorn.protocol import messages as m
from raykorn.protocol.queues.config import Acl, Limit, PartitionConfig, QueueConfig, Rule, Template
from tests.actors.core.harness import amounts

PARENTS = ["root", "root.p", "root.p.q"]
LEAVES = ["root.a", "root.b", "root.p.c", "root.p.d", "root.p.q.e", "root.p.q.f"]


def random_config(random, with_policies=False):
    """`with_policies` also sets Raykorn's own queue properties."""

    def sometimes(value, otherwise=None, chance=0.4):
        return value if random.random() < chance else {} if otherwise is None else otherwise

    def queue(path):
        properties = {
            "application.sort.policy": random.choice(["fifo", "fair"]),
            "application.sort.priority": random.choice(["enabled", "disabled"]),
            "priority.policy": "fence",
            "priority.offset": str(random.randint(-2, 2)),
            "preemption.policy": random.choice(["fence", "disabled", "default"]),
        }
        limit = Limit(amounts(random.randint(2, 8)), sometimes(2, 0))
        return QueueConfig(
            path,
            path in LEAVES,
            max={}
            if path == "root"
            else sometimes(amounts(random.randint(2, 10), sometimes(1, 0))),
            guaranteed={}
            if path == "root"
            else sometimes(amounts(random.randint(1, 5)), chance=0.7),
            max_apps=sometimes(random.randint(1, 3), 0, 0.15),
            properties={k: v for k, v in properties.items() if random.random() < 0.2}
            | {"preemption.delay": "1s", "quota.preemption.delay": "2s"}
            | {
                k: random.choice(v)
                for k, v in RAYKORN_PROPERTIES.items()
                if with_policies and random.random() < 0.3
            },
            submit_acl=Acl(everyone=True),
            user_limits=sometimes({random.choice(["*", "ines"]): limit}, chance=0.15),
            group_limits=sometimes({"staff": limit}, chance=0.1),
            template=sometimes(Template(amounts(4)), Template()),
        )

    return PartitionConfig(
        "default",
        [queue(path) for path in PARENTS + [leaf for leaf in LEAVES if random.random() < 0.85]],
        [Rule("provided", create=True)],
        random.choice(["fair", "binpacking"]),
        quota_preemption=random.random() < 0.5,
    )


class Driver:
    """After each event it checks the invariants, and that no ask waits which could start."""

    def __init__(self, seed, with_policies=False):
        self.random, self.with_policies = Random(seed), with_policies
        self.partition = Partition(random_config(self.random, with_policies))
        self.state = self.partition.state
        self.now, self.serial = 0.0, 0
        self.send(m.SnapshotEnd())

    def event(self):
        random, state = self.random, self.state
        node, app = f"n{random.randint(0, 7)}", random.choice([*state.apps, "none"])
        keys, updates = list(state.requests), (1, 1) if self.with_policies else (0, 0)
        match random.choices(range(12), [3, 8, 1, 4, 3, 0.5, 0.5, 0.5, 1, 4, *updates])[0]:
            case 0:
                app = m.AddApp(
                    self.name(), random.choice(["ines", "omar"]), ["staff"], random.choice(LEAVES)
                )
                if random.random() < 0.15:
                    app.task_groups = m.TaskGroups(amounts(2), random.random() < 0.5, 5)
                self.send(app)
            case 1:
                extra = random.choice(
                    [{}] * 6
                    + [
                        {"required_node": node},
                        {"task_group": "t"},
                        {"task_group": "t", "placeholder": True},
                    ]
                )
                self.send(*self.asks(app, **extra))
            case 2:
                together = (
                    random.choice([(), ("rack",), ("rack", True)]) if self.with_policies else ()
                )
                self.send(m.AskGang(self.asks(app), *together))
            case 3:
                self.send(*map(m.Release, random.sample(keys, min(len(keys), 2))))
                self.send(
                    *(
                        m.Release(key)
                        for key in keys
                        if key in state.requests and state.requests[key].stopping
                    )
                )
            case 4:
                capacity = amounts(random.randint(1, 6), random.choice([0, 2]))
                self.send(
                    m.SetNode(node, capacity, {"rack": random.choice("xy")}, random.random() < 0.1)
                )
            case 5:
                self.send(m.RemoveNode(node))
            case 6:
                self.send(m.RemoveApp(app))
            case 7:
                self.send(m.Reload(0, random_config(random, self.with_policies)))
            case 8:
                self.send(
                    random.choice([m.SetForeign("f", node, amounts(1)), m.RemoveForeign("f")])
                )
            case 9:
                self.send(until=self.now + random.uniform(0, 4))
            case 10 if self.is_job(app):
                wanted = m.AddApp(app, "ines", ["staff"], random.choice(["", *LEAVES]))
                self.send(m.CheckUpdate(wanted, random.choice([0, 5])))
            case 11 if self.is_job(app):
                self.send(*self.new_terms(state.apps[app]))

    def is_job(self, id):
        """Pods are never updated."""
        app = self.state.apps.get(id)
        return app and app not in self.partition.applications.gangs

    def new_terms(self, app):
        max_runtime = self.random.choice([1, 3, 20, inf])
        units = {}
        for request in app.requests.values():
            ask = replace(_as_ask(request), max_runtime=max_runtime)
            units.setdefault(request.gang_id or request.key, []).append(ask)
        return map(m.UpdateAsks, units.values())

    def name(self):
        self.serial += 1
        return f"k{self.serial}"

    def asks(self, app, **fields):
        random = self.random
        resources = amounts(random.choice([0.5, 1, 1, 2, 3]), random.choice([0, 0, 0, 0.5, 1]))
        selector = random.choice([{}, {}, {}, {"rack": "x"}])
        priority, preemptible = random.choice([0, 0, 1, 3]), random.random() < 0.8
        if self.with_policies:
            fields["max_runtime"] = random.choice([2, 10, float("inf")])
        return [
            m.Ask(
                self.name(),
                app,
                resources,
                priority,
                selector=selector,
                preemptible=preemptible,
                **fields,
            )
            for _ in range(random.randint(1, 4))
        ]

    def send(self, *messages, until=0.0):
        for message in messages:
            self.partition.handle(message, self.now)
        until, passes = max(until, self.now), 0
        while (when := self.partition.deadline()) is not None and when <= until:
            self.now, passes = max(self.now, when), passes + 1
            assert passes < 200, "the core never runs out of passes"
            grants = []
            for decision in self.partition.schedule(self.now):
                grants += decision.members if isinstance(decision, m.GangGranted) else [decision]
            # A member takes its placeholder's capacity, even on a node that has shrunk since.
            fresh = [
                g.key
                for g in grants
                if isinstance(g, m.Granted) and "placeholder" not in g.waited_for
            ]
            assert violations(self.partition) == []
            assert overgrants(self.partition, fresh) == []
        self.now = until
        assert [
            key
            for key, request in self.state.requests.items()
            if could_start(self.partition, request)
        ] == []


def could_start(partition, request):
    """Whether the ask could be granted now, worked out by brute force."""
    state, backlog = partition.state, partition.backlog
    if request not in backlog:
        return False
    app, ask_class = request.app, backlog.class_of(request)
    shape, reservations = ask_class.shape, partition.policies[Backfill].reservations
    if shape.same_required:
        return False  # racks have tests of their own
    if backlog.policy_obstacle(ask_class):
        return False
    binding = reservations.binding(ask_class.first(), ask_class)
    if any(reservation.forbids(ask_class) for reservation in binding):
        return False
    outlasted = [reservation for reservation in binding if not reservation.has_time_for(ask_class)]
    for quota in app.quotas:
        if not app.counts_as_running and 0 < quota.max_apps <= quota.running_apps:
            return False
        if any(quota.used[name] + n > quota.max.get(name, float("inf")) for name, n in shape.items):
            return False
    with state.ledger.trial() as trial:
        for member in shape.members or [shape]:
            nodes = (
                node
                for node in state.nodes.by_name.values()
                if state.nodes.accepts(node, member)
                and all(reservation.allows_on(node, member) for reservation in outlasted)
            )
            if (node := next(nodes, None)) is None:
                return False
            trial.occupy(node, member, node.pick_devices(member))
    return True
