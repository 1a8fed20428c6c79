"""Random events, with each grant and each eviction judged by brute force."""

import pytest

from raykorn.actors.core.model import node_index
from raykorn.actors.core.pending import needs, tree
from raykorn.actors.core.pending.nominations import Nominations
from raykorn.actors.core.pending.service_order import entitlement
from raykorn.actors.core.policies.backfill.policy import Backfill
from raykorn.actors.core.policies.eligibility import with_its_gang
from raykorn.actors.core.policies.node_reservations import NodeReservations
from raykorn.actors.core.policies.ordering import dominant_share, shares_of_guarantee
from raykorn.actors.core.policies.preemption.policy import Preemption
from raykorn.actors.core.policies.preemption.victims import amount_held
from raykorn.actors.core.scheduling import granting
from raykorn.protocol import messages as m
from tests.actors.core.harness import seed_batches
from tests.actors.core.random_events import Driver, could_start


def service_rank(partition, request):
    """The ask's place in the order of service, worked out from the records alone."""
    state = partition.state
    waiting = [r for r in state.requests.values() if r in partition.backlog]

    def priority(queue):
        below = [priority(child) for child in queue.children.values()]
        below += [r.priority for r in waiting if r.app.queue is queue]
        if (highest := max((p for p in below if p is not None), default=None)) is None:
            return None
        properties = queue.properties
        return properties.priority_offset + (0 if properties.priority_fence else highest)

    def share(queue):
        return dominant_share(queue.used, entitlement(queue, state.nodes.capacity))

    def key_within(parent, urgency, order_key, *ties):
        if parent.properties.by_priority:
            return (-urgency, order_key, *ties)
        return (order_key, -urgency, *ties)

    def pending(queue):
        shapes = (r.full_shape for r in waiting if queue in r.app.queue.chain)
        return sum(sum(shape.resources.values()) for shape in shapes)

    app, leaf = request.app, request.app.queue
    path = [
        key_within(q.parent, priority(q), share(q), -pending(q), q.serial)
        for q in reversed(leaf.chain[:-1])
    ]
    order_key = shares_of_guarantee(app) if leaf.properties.app_order == "fair" else app.serial
    highest = max(r.priority for r in waiting if r.app is app)
    return (*path, key_within(leaf, highest, order_key, app.serial))


class DecisionChecker:
    """Checks each ordinary grant and each eviction at the moment that it is made."""

    def __init__(self):
        self.partition = None
        self.grants = self.evictions = self.nominations = 0
        self._last_plan = (None, [], None)  # the preemptor, its victims by gang, and the trial

    def before_grant(self, request, placement):
        partition, nodes = self.partition, self.partition.state.nodes
        rivals = [r for r in partition.state.requests.values() if could_start(partition, r)]
        assert request in rivals
        assert service_rank(partition, request) == min(service_rank(partition, r) for r in rivals)
        assert request.priority == max(r.priority for r in rivals if r.app is request.app)
        if not request.pending_gang:
            assert placement[0][0] is next(n for n in nodes if nodes.accepts(n, request.shape))
        self.grants += 1

    def after_eviction(self, trial, gangs, by):
        preemptor = self.partition.state.requests.get(by)
        self._last_plan = (preemptor, gangs, trial)
        if preemptor is None:  # a lowered maximum
            return
        for victim in (member for gang in gangs for member in gang):
            assert victim.app is not preemptor.app or preemptor.shape.required_node
            for queue in set(victim.app.queue.chain) - set(preemptor.app.queue.chain):
                guaranteed = queue.guaranteed.get("vcore", 0)
                too_large_to_protect = any(
                    len(gang) > 1 and sum(amount_held(one, "vcore") for one in gang) > guaranteed
                    for gang in gangs
                    if queue in gang[0].app.queue.chain
                )
                is_exempt = too_large_to_protect or preemptor.shape.required_node
                assert queue.used["vcore"] >= guaranteed or is_exempt
            self.evictions += 1

    def before_nomination(self, request, node):
        def fits():
            within_quotas = not any(quota.lacks(request.shape) for quota in request.app.quotas)
            return within_quotas and node.has_capacity_for(request.shape)

        preemptor, gangs, trial = self._last_plan
        assert preemptor is request
        assert fits(), "the plan does not place the ask"
        for gang in gangs:
            trial.restore(gang)
            assert not fits(), f"{gang[0].key} could have been spared"
            trial.release(gang)
        self.nominations += 1


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    """So that these small partitions use the code that only large ones otherwise reach."""
    monkeypatch.setattr(tree, "MAX_MEMBERS", 2)
    monkeypatch.setattr(needs, "MAX_NEEDS", 2)
    monkeypatch.setattr(node_index, "FEW_NODES", 1)


@pytest.fixture
def checker(monkeypatch):
    checker, grant, evict, nominate = (
        DecisionChecker(),
        granting.grant,
        Preemption._evict,
        Nominations.nominate,
    )

    def checked_grant(state, backlog, request, placement, waited_for):
        checker.before_grant(request, placement)
        grant(state, backlog, request, placement, waited_for)

    def checked_evict(self, trial, victims, by):
        gangs = set(map(with_its_gang, victims))
        assert {member for gang in gangs for member in gang} == set(victims)
        evict(self, trial, victims, by)
        checker.after_eviction(trial, gangs, by)

    def checked_nominate(self, request, nodes):
        checker.before_nomination(request, nodes[0])
        nominate(self, request, nodes)

    monkeypatch.setattr(granting, "grant", checked_grant)
    monkeypatch.setattr(Preemption, "_evict", checked_evict)
    monkeypatch.setattr(Nominations, "nominate", checked_nominate)
    return checker


def remove_everything(driver):
    partition = driver.partition
    driver.send(*map(m.RemoveApp, list(driver.state.apps)), until=driver.now + 1)
    assert not driver.state.requests
    assert not partition.backlog
    assert not partition.policies[NodeReservations].nodes
    assert not partition.policies[Backfill].reservations
    assert partition.deadline() is None


@pytest.mark.parametrize("seeds", seed_batches(200, 20))
def test_invariants_order_and_progress_hold_after_every_event(checker, seeds):
    for seed in seeds:
        print("seed", seed)
        driver = Driver(seed)
        checker.partition = driver.partition
        for _ in range(150):
            driver.event()
        remove_everything(driver)
    assert min(checker.grants, checker.evictions, checker.nominations) > 0


@pytest.mark.parametrize("seeds", seed_batches(200, 25))
def test_invariants_and_progress_hold_under_our_own_policies(seeds):
    for seed in seeds:
        print("seed", seed)
        driver = Driver(seed, with_policies=True)
        requests = driver.state.requests
        for _ in range(150):
            driver.event()
        # With no more arrivals and each allocation ending, only what could never start is left.
        while running := [key for key, request in requests.items() if request.granted]:
            driver.send(*map(m.Release, running), until=driver.now + 3)
        driver.send(until=driver.now + 1)
        if driver.partition.policies[Backfill].reservations:
            assert any(request.granted for request in requests.values())
        remove_everything(driver)
