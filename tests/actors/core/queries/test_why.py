"""What `why` says, and that removing what it names lets the job start."""

import pytest
from msgspec.structs import replace

from raykorn.actors.core.queries.why import Explainer
from raykorn.protocol import messages as m
from raykorn.protocol.resources import total
from raykorn.protocol.views import NEVER
from tests.actors.core.harness import Harness, amounts, queue, seed_batches
from tests.actors.core.random_events import Driver

ADVICE = ("preemption", "selector", "too-small")  # they explain, and are not to be removed
QUOTAS = ("quota", "job-limit", "too-large")
ORDER = ("ahead", "rivals")


def texts(core, app):
    return [obstacle.text for obstacle in core.why(app)]


def remedies(partition, app, obstacle):
    """Messages that remove the obstacle. They touch only what it names."""
    state = partition.state
    for holder in obstacle.holders:
        if holder.job == app.id:
            yield from (m.Release(key) for key, r in app.requests.items() if r.granted)
        elif holder.job:
            yield m.RemoveApp(holder.job)
        else:
            nodes = (state.nodes.by_name[name] for name in obstacle.nodes)
            yield from (m.RemoveForeign(key) for node in nodes for key in node.foreign)
    if obstacle.kind == "drained":
        for node in map(state.nodes.by_name.get, obstacle.nodes):
            yield m.SetNode(node.name, node.capacity, node.labels)
    if obstacle.kind == "no-node":
        shape = next(iter(partition.backlog.groups_of(app))).ask_class.shape
        labels = (shape.members or [shape])[0].selector
        yield m.SetNode(
            shape.required_node or "new", total([shape.resources, amounts(20, 8)]), labels
        )


def without_maxima(config, obstacles):
    named = [obstacle.text.removeprefix(NEVER).partition(" is at ")[0] for obstacle in obstacles]
    for entry in config.queues:
        if f"queue {entry.path}" in named:
            entry = replace(entry, max={})
        if any(title.endswith(f" in queue {entry.path}") for title in named):
            entry = replace(entry, user_limits={}, group_limits={})
        yield entry


def waits_for_one_thing(backlog, app):
    plain = not any(r.task_group or (r.node and not r.granted) for r in app.requests.values())
    return (
        plain and len(backlog.groups_of(app)) == 1 and not (app.queue.dynamic or app.queue.draining)
    )


def remove_obstacles(driver, app, seed):
    """Returns their kinds."""
    state = driver.state
    found = [
        o for o in Explainer(driver.partition).obstacles(app, driver.now) if o.kind not in ADVICE
    ]
    assert {o.kind for o in found} - set(ORDER), f"seed {seed}: nothing stops it"
    messages = [
        message for obstacle in found for message in remedies(driver.partition, app, obstacle)
    ]
    if too_large := [obstacle for obstacle in found if obstacle.kind == "too-large"]:
        queues = list(without_maxima(state.config, too_large))
        messages.append(m.Reload(0, replace(state.config, queues=queues)))
    for message in messages:
        driver.partition.handle(message, driver.now)
    driver.partition.schedule(driver.now)
    return {obstacle.kind for obstacle in found}


@pytest.mark.parametrize("seeds", seed_batches(1000, 125))
def test_a_job_starts_once_the_obstacles_that_are_named_are_gone(seeds):
    kinds = set()
    for seed in seeds:
        driver = Driver(seed)
        for _ in range(driver.random.randint(20, 90)):
            driver.event()
        backlog, apps = driver.partition.backlog, driver.state.apps.values()
        if not (stuck := [app for app in apps if waits_for_one_thing(backlog, app)]):
            continue
        app = driver.random.choice(stuck)
        waiting = [request for request in app.requests.values() if not request.granted]
        kinds |= (named := remove_obstacles(driver, app, seed))
        # Those that it does not compete with yet are not named, and may take the freed capacity.
        spared_rivals = "no-node" in named or named <= {*QUOTAS, *ORDER}
        if (
            spared_rivals
            and waits_for_one_thing(backlog, app)
            and not any(r.granted for r in waiting)
        ):
            remove_obstacles(driver, app, seed)
        assert any(request.granted for request in waiting), f"seed {seed}: {named}"
    assert kinds >= {"quota", "too-large", "room", "no-node", "reserved", "ahead", "rivals"}


def test_every_quota_in_the_way_is_named_with_its_holders():
    core = Harness(
        """[{name: q, maxapplications: 2, resources: {max: {nvidia.com/gpu: 3}},
             limits: [{users: [ines], maxresources: {vcore: 2}}]}]"""
    )
    core.node("n1", cpu=9, gpu=9)
    for app, gpus in (("a", 1), ("b", 2), ("c", 1)):
        core.app(app)
        core.ask(f"{app}-1", gpu=gpus)
    slots, gpus, limit, preemption = core.why("c")
    assert (slots.text, gpus.text, limit.text) == (
        "queue root.q runs 2 of at most 2 jobs",
        "queue root.q is at 3 of 3 GPU, and this needs 1",
        "user ines in queue root.q is at 2 of 2 CPU, and this needs 1",
    )
    assert [(h.job, *h.resources.values()) for h in gpus.holders] == [("b", 2), ("a", 1)]
    assert preemption.text.endswith("queue root.q is at its limit of 2 jobs")


def test_each_node_is_accounted_for_and_so_is_who_goes_first():
    core = Harness()
    for name in ("full-1", "full-2"):
        core.node(name, {"rack": "x"}, cpu=4, gpu=2)
    core.node("tiny", {"rack": "x"}, cpu=1)
    core.node("elsewhere", {"rack": "y"}, cpu=9, gpu=9)
    for app in "abc":
        core.app(app)
    core.ask("a-1", "a-2", "a-3", "a-4", gpu=0.6, cpu=0.5, selector={"rack": "x"})
    core.ask("b-1", "c-1", gpu=0.5, cpu=2, selector={"rack": "x"})
    assert texts(core, "c") == [
        "2 nodes have 0.5 GPU free only in pieces of several devices",
        "1 node is too small for 2 CPU, 0.5 GPU",
        "1 node does not match rack=x",
        "1 job is ahead in root.q",
        "preemption does not help: no guarantee of queue root.q covers another 2 CPU, 0.5 GPU",
    ]
    assert core.reason("c") == "; ".join(texts(core, "c")[:4])


def competitors(core, app):
    return [holder.job for one in core.why(app) if one.kind in ORDER for holder in one.holders]


def test_a_job_that_no_node_could_hold_competes_with_nobody():
    core = Harness()
    core.node("n1", cpu=1)
    for app in "abcd":
        core.app(app)
    core.ask("a-1", "a-2")
    core.ask("b-1", "c-1", selector={"rack": "none"})
    core.ask("d-1")
    assert (competitors(core, "c"), competitors(core, "d")) == ([], ["a"])
    assert "ahead" not in core.reason("c")


def test_a_job_that_only_its_limit_stops_competes_with_those_under_that_limit():
    core = Harness("[{name: q, limits: [{users: [ines], maxresources: {vcore: 1}}]}]")
    core.node("n1", cpu=4)
    for app, user, cpu in (("a", "ines", 1), ("b", "omar", 4), ("c", "ines", 1), ("d", "ines", 1)):
        core.send(m.AddApp(app, user, queue="q"))
        core.ask(f"{app}-1", cpu=cpu)
    assert (competitors(core, "c"), competitors(core, "d")) == ([], ["c"])
    assert core.reason("d").endswith("1 job is ahead in root.q")


def test_a_preemption_is_announced_then_followed_and_its_grant_says_what_it_waited_for():
    core = Harness("[{name: q}, {name: owner, resources: {guaranteed: {vcore: 1}}}]")
    core.node("n1", cpu=1)
    core.app("a")
    core.app("b", "owner")
    core.ask("a-1", "a-2")
    core.ask("b-1")
    core.wait(10)
    assert texts(core, "b")[-1] == "it will preempt on node n1 in 20s"
    core.wait(21)
    (victims,) = core.why("b")
    assert (victims.kind, victims.holders[0].job) == ("victims", "a")
    core.release("a-1")
    core.release("b-1")
    assert core.decided(m.Granted)[-1].waited_for == "1 node has less than 1 CPU free"


def contended(owner_guarantee=2, other="", **properties):
    """Queue q fills a node of 2 CPUs with job a. Job b is in the queue named owner."""
    guarantee = f"resources: {{guaranteed: {{vcore: {owner_guarantee}}}}}"
    core = Harness(f"[{queue(more=other)}, {queue('owner', guarantee, **properties)}]")
    core.node("n1", cpu=2)
    core.app("a")
    core.app("b", "owner")
    return core


def preemption_verdict(core):
    return texts(core, "b")[-1].removeprefix("preemption does not help: ")


def test_the_guarantee_that_protects_a_victim_is_named():
    core = contended(other="resources: {guaranteed: {vcore: 2}}")
    core.ask("a-1", "a-2")
    core.ask("b-1")
    assert preemption_verdict(core) == "evicting a would take root.q below its guarantee of 2 CPU"


def test_victims_that_would_not_free_enough_are_named():
    core = contended()
    core.ask("a-1")
    core.ask("a-2", priority=9)
    core.ask("b-1", cpu=2)
    assert preemption_verdict(core) == (
        "the tasks of a that it may evict would not free 2 CPU on one node"
    )


def test_with_no_victims_each_ground_for_preemption_is_answered():
    core = contended(preemption_priority="enabled")
    core.ask("a-1", "a-2", priority=9)
    core.ask("b-1", priority=3)
    assert preemption_verdict(core) == (
        "no other queue runs a task that it may evict,"
        " and no evictable task in root.owner has a priority below 3"
    )


def test_what_a_job_could_never_overcome_is_said_first():
    core = Harness("[{name: q, resources: {max: {vcore: 8}}}]")
    core.send(m.SetNode("n1", amounts(4)), m.SetNode("n2", amounts(4)))
    core.send(m.AddApp("hog", "ines", queue="root.q"), m.AddApp("big", "ines", queue="root.q"))
    core.send(m.Ask("hog.0", "hog", amounts(4)), m.Ask("big.0", "big", amounts(6)))
    never = f"{NEVER}no node has 6 CPU; the largest has 4 CPU"
    assert core.reason("big") == never
    obstacles = Explainer(core.partition).obstacles(core.state.apps["big"], core.now)
    assert [obstacle.kind for obstacle in obstacles][:2] == ["no-node", "quota"]


def test_a_job_that_waits_for_a_drained_node_is_not_told_that_it_can_never_start():
    core = Harness()
    core.send(m.SetNode("n1", amounts(4), drained=True), m.AddApp("a", "ines", queue="root.q"))
    core.send(m.Ask("a.0", "a", amounts(1)))
    assert core.reason("a") == "there is no node that takes work"
