"""Random trees, asks, releases, reloads and node changes, judged by brute force after each."""

from random import Random

import pytest

from raykorn.actors.core import granting
from raykorn.actors.core.lines import Gate
from raykorn.actors.core.model.ledger import book_all
from raykorn.actors.core.partition import Partition
from raykorn.actors.core.policies.ordering import apps_fair, queues_fair
from raykorn.actors.core.policies.preemption import laws, review
from raykorn.actors.core.policies.preemption.plan import size
from raykorn.actors.core.queries.invariants import overgrants, violations
from raykorn.actors.core.state import State
from raykorn.cluster.tools.simulator.workload import OURS
from raykorn.protocol import messages as m
from raykorn.protocol.queues.config import Acl, Limit, PartitionConfig, QueueConfig, Rule, Template
from tests.actors.core.harness import amounts

PARENTS = ["root", "root.p", "root.p.q"]
LEAVES = ["root.a", "root.b", "root.p.c", "root.p.d", "root.p.q.e", "root.p.q.f"]


def random_config(random, ours=False):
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
            | {k: random.choice(v) for k, v in OURS.items() if ours and random.random() < 0.3},
            submit_acl=Acl(everyone=True),
            user_limits=sometimes({random.choice(["*", "ines"]): limit}, chance=0.15),
            group_limits=sometimes({"crew": limit}, chance=0.1),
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
    def __init__(self, seed, ours=False):
        self.random, self.ours = Random(seed), ours
        self.partition = Partition(random_config(self.random, ours))
        self.state = self.partition.state
        self.now, self.serial = 0.0, 0
        self.send(m.SnapshotEnd())

    def event(self):
        random, state = self.random, self.state
        node, app = f"n{random.randint(0, 7)}", random.choice([*state.apps, "none"])
        keys = list(state.requests)
        match random.choices(range(10), [3, 8, 1, 4, 3, 0.5, 0.5, 0.5, 1, 4])[0]:
            case 0:
                app = m.AddApp(
                    self.name(), random.choice(["ines", "omar"]), ["crew"], random.choice(LEAVES)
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
                together = random.choice([(), ("rack",), ("rack", True)]) if self.ours else ()
                self.send(m.AskGang(self.asks(app), *together))
            case 3:
                self.send(*map(m.Release, random.sample(keys, min(len(keys), 2))))
                self.send(
                    *(
                        m.Release(key)
                        for key in keys
                        if key in state.requests and state.requests[key].leaving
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
                self.send(m.Reload(0, random_config(random, self.ours)))
            case 8:
                self.send(
                    random.choice([m.SetForeign("f", node, amounts(1)), m.RemoveForeign("f")])
                )
            case 9:
                self.send(until=self.now + random.uniform(0, 4))

    def name(self):
        self.serial += 1
        return f"k{self.serial}"

    def asks(self, app, **fields):
        random = self.random
        resources = amounts(random.choice([0.5, 1, 1, 2, 3]), random.choice([0, 0, 0, 0.5, 1]))
        selector = random.choice([{}, {}, {}, {"rack": "x"}])
        priority, willing = random.choice([0, 0, 1, 3]), random.random() < 0.8
        if self.ours:
            fields["limit"] = random.choice([2, 10, float("inf")])
        return [
            m.Ask(
                self.name(),
                app,
                resources,
                priority,
                selector=selector,
                preemptible=willing,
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
            assert passes < 200, "the core does not come to rest"
            grants = []
            for said in self.partition.schedule(self.now):
                grants += said.members if isinstance(said, m.GangGranted) else [said]
            # A swap takes its placeholder's room, even on a node that has shrunk since.
            fresh = [
                g.key
                for g in grants
                if isinstance(g, m.Granted) and "placeholder" not in g.waited_for
            ]
            assert violations(self.partition) == []
            assert overgrants(self.partition, fresh) == []
        self.now = until
        assert [
            key for key, request in self.state.requests.items() if could_start(self.state, request)
        ] == []


def could_start(state, request):
    if request.lane is None:
        return False
    app, line = request.app, request.lane.line
    if (shape := line.shape).same_required:
        return False  # racks have tests of their own
    if line.leaf in state.backlog.halted:
        assert any(booking.halts(line.leaf) for booking in state.bookings)
        return False
    if isinstance(line.obstacle, Gate):
        assert state.bookings.binding(line.first(), line) or any(
            booking.request.lane.line is line for booking in state.bookings
        ), "it is held back, but for nobody"
        return False
    for quota in app.quotas:
        if not app.has_slot and 0 < quota.max_apps <= quota.running:
            return False
        if any(quota.used[name] + n > quota.max.get(name, float("inf")) for name, n in shape.items):
            return False
    taken = []
    for member in shape.members or [shape]:
        if node := next(
            (node for node in state.nodes.by_name.values() if node.accepts(member)), None
        ):
            taken.append((node, member, node.pick_devices(member)))
            node.book(*taken[-1][1:], +1)
    for node, member, devices in taken:
        node.book(member, devices, -1)
    return len(taken) == len(shape.members or [shape])


def policy_rank(state, request):
    """The order of service, worked out from the records alone."""

    def priority(queue):
        below = [priority(child) for child in queue.children.values()]
        below += [
            r.priority for app in queue.members.values() for r in app.requests.values() if r.lane
        ]
        if (highest := max((p for p in below if p is not None), default=None)) is None:
            return None
        return queue.policy.priority_offset + (0 if queue.policy.priority_fence else highest)

    def share(used, queue):
        return queues_fair.dominant_share(used, queues_fair.fair_share(queue, state.nodes.capacity))

    def ordered(owner, urgency, standing, *ties):
        return (
            (-urgency, standing, *ties) if owner.policy.by_priority else (standing, -urgency, *ties)
        )

    def pending(queue):
        waiting = (r for r in state.requests.values() if r.lane and queue in r.app.queue.chain)
        return sum(sum(r.lane.line.shape.resources.values()) for r in waiting)

    app, leaf = request.app, request.app.queue
    path = [
        ordered(q.parent, priority(q), share(q.used, q), -pending(q), q.serial)
        for q in reversed(leaf.chain[:-1])
    ]
    standing = apps_fair.standing(app) if leaf.policy.app_order == "fair" else app.serial
    highest = max(r.priority for r in app.requests.values() if r.lane)
    return (*path, ordered(leaf, highest, standing, app.serial))


@pytest.fixture
def watched(monkeypatch):
    """Judges each ordinary grant and each eviction at the moment that it is made."""
    grant, evict, seen = granting.grant, review.Preemption._evict, {"grants": 0, "evictions": 0}

    def checked_grant(state, request, places, waited_for):
        rivals = [r for r in state.requests.values() if could_start(state, r)]
        assert request in rivals
        assert policy_rank(state, request) == min(policy_rank(state, rival) for rival in rivals)
        assert request.priority == max(r.priority for r in rivals if r.app is request.app)
        if not request.gang:
            assert places[0][0] is next(node for node in state.nodes if node.accepts(request.shape))
        grant(state, request, places, waited_for)
        seen["grants"] += 1

    def checked_evict(self, victims, by):
        together = set(map(laws.with_its_gang, victims))
        assert {member for gang in together for member in gang} == set(victims)
        evict(self, victims, by)
        asker = self._state.requests.get(by)
        for victim in victims if asker else ():
            assert victim.app is not asker.app or asker.shape.required_node
            for queue in set(victim.app.queue.chain) - set(asker.app.queue.chain):
                promised = queue.guaranteed.get("vcore", 0)
                unsheltered = any(
                    len(gang) > 1 and sum(size(member, "vcore") for member in gang) > promised
                    for gang in together
                    if queue in gang[0].app.queue.chain
                )
                assert queue.used["vcore"] >= promised or unsheltered or asker.shape.required_node
            seen["evictions"] += 1
        self.latest = (asker, together)

    def checked_claim(self, request, node, devices):
        def placeable():
            return node.has_room(request.shape) and not any(
                q.lacks(request.shape) for q in request.app.quotas
            )

        asker, victims = getattr(planner[0], "latest", (None, []))
        if asker is request:
            planner[0].latest = (None, [])
            assert placeable(), "the plan does not place the ask"
            for gang in victims:
                book_all(gang, +1)
                assert not placeable(), f"{gang[0].key} could have been spared"
                book_all(gang, -1)
        take_room(self, request, node, devices)

    take_room, planner = State.take_room, [None]
    monkeypatch.setattr(granting, "grant", checked_grant)
    monkeypatch.setattr(review.Preemption, "_evict", checked_evict)
    monkeypatch.setattr(State, "take_room", checked_claim)
    return planner, seen


@pytest.mark.parametrize("first", range(0, 200, 20))
def test_invariants_order_and_progress_hold_after_every_event(watched, first):
    planner, seen = watched
    for seed in range(first, first + 20):
        print("seed", seed)
        driver = Driver(seed)
        planner[0] = driver.partition.preemption
        for _ in range(150):
            driver.event()
        driver.send(*map(m.RemoveApp, list(driver.state.apps)), until=driver.now + 1)
        assert not any([driver.state.requests, driver.state.reservations, driver.state.backlog])
        assert driver.partition.deadline() is None
    assert min(seen.values()) > 0, seen


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_invariants_and_progress_hold_under_our_own_policies(first):
    for seed in range(first, first + 50):
        print("seed", seed)
        driver = Driver(seed, ours=True)
        state = driver.state
        for _ in range(150):
            driver.event()
        # With no more arrivals and each allocation ending, only what could never start is left.
        while running := [key for key, request in state.requests.items() if request.granted]:
            driver.send(*map(m.Release, running), until=driver.now + 3)
        driver.send(until=driver.now + 1)
        assert not state.bookings or any(request.granted for request in state.requests.values())
        driver.send(*map(m.RemoveApp, list(state.apps)), until=driver.now + 1)
        assert not any([state.requests, state.reservations, state.bookings, state.backlog])
        assert driver.partition.deadline() is None
