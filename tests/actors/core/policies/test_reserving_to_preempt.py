"""A job that needs some tasks to end, and may evict the rest, keeps its reservation."""

from itertools import count
from math import inf
from random import Random

import pytest

from raykorn.protocol import messages as m
from tests.actors.core.harness import Harness, amounts, queue, seed_batches
from tests.actors.core.policies.test_unlimited_tasks import (
    HOUR,
    LONGEST_WAIT,
    POLICIES,
    submit_wide_job,
)


def guaranteed(cpu):
    return f"resources: {{guaranteed: {{vcore: {cpu}}}}}"


def wait_under_a_stream(policy, seed):
    """How long a wide job waits, as a multiple of the longest run of the small jobs around it.

    Each node has a service that it may evict, and it may evict none of the small jobs. A rival
    that is older and goes first may evict nothing.
    """
    random, serial = Random(seed), count()
    longest, nodes = random.choice([300, 5 * HOUR]), random.choice([1, 2, 3])
    settings = POLICIES[policy] | {"preemption_minruntime": random.choice(["0s", "200s"])}
    own = queue(
        more=guaranteed(40), preemption_priority="enabled", preemption_gangs="enabled", **settings
    )
    rivals, other = queue("rivals", guaranteed(1), **settings), queue("other", **settings)
    core = Harness(f"[{own}, {rivals}, {other}]")
    core.app("s", random.choice(["other", "q"]), keep=True)  # evicted for a guarantee or a priority
    core.app("r", "rivals")
    core.app("w", keep=True)
    service = {"priority": -1, "max_runtime": random.choice([inf, inf, 300 * longest])}
    for n in range(nodes):
        core.node(f"n{n}", cpu=4)
        core.ask(f"s-{n}", cpu=random.choice([1, 2]), node=f"n{n}", **service)
    if service["max_runtime"] == inf and random.random() < 0.5:
        core.ask("r-1", cpu=4)

    small = {"max_runtime": random.choice([inf, longest, 12 * longest]), "may_preempt": False}
    ends, step = {}, longest / 10
    wide_at = random.randrange(20) * step
    while core.now < wide_at + 40 * longest and "w-1" not in core.placed:
        for id in sorted(core.placed.keys() - ends.keys()):
            if id.startswith("j"):
                ends[id] = core.state.requests[id].since + random.uniform(0.3, 0.8) * longest
        core.send(*(m.RemoveApp(id) for id in sorted(ends) if ends[id] <= core.now))
        while len(core.state.requests) < 4 * nodes + 6:
            id = f"j{next(serial)}"
            core.send(m.AddApp(id, id, queue="q"), m.Ask(id, id, amounts(1), **small))
        if core.now >= wide_at and "w-1" not in core.state.requests:
            submit_wide_job(core, policy, nodes)
        core.wait(step)
        core.release(*core.evicted)
    behind_the_rival = HOUR if policy == "node" and "r-1" in core.state.requests else 0
    return (core.now - wide_at - behind_the_rival) / longest


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seeds", seed_batches(100, 20))
def test_a_wide_job_that_may_evict_a_service_starts_under_a_stream_of_small_ones(policy, seeds):
    waits = {seed: wait_under_a_stream(policy, seed) for seed in seeds}
    assert {seed: wait for seed, wait in waits.items() if wait > LONGEST_WAIT} == {}


@pytest.mark.parametrize(("policy", "held_for"), [("limit", 60), ("learned", 60), ("node", HOUR)])
def test_the_hold_ends_if_the_job_may_evict_each_service_but_not_all(policy, held_for):
    own = queue(more=guaranteed(8), **POLICIES[policy])
    core = Harness(f"[{own}, {queue('other', guaranteed(1))}]")
    core.node("n1", cpu=4)
    core.app("s", "other")
    core.app("w")
    core.app("x")
    core.ask("s-1", "s-2")
    core.ask("w-1", cpu=4)
    core.wait(5)
    core.ask("x-1", may_preempt=False)
    core.wait(held_for)
    assert (list(core.placed), core.evicted) == (["s-1", "s-2", "x-1"], [])
