"""Seeded queues and jobs."""

from random import Random

from msgspec.structs import replace

from raykorn.cluster.tools.simulator.control_checks import (
    LIMITED_QUEUE,
    MAX_PRIORITY,
    MAX_TIME_LIMIT,
)
from raykorn.protocol.jobs import Group, Spec
from raykorn.protocol.queues.config import Acl, Limit, PartitionConfig, QueueConfig, Rule
from raykorn.protocol.resources import CPU, GPU

LEAVES = ("root.a", "root.p.x", "root.p.y")
NODES = {"n1": {CPU: 4000, GPU: 2000}, "n2": {CPU: 4000, GPU: 2000}, "n3": {CPU: 2000}}
# The queue properties that Raykorn adds to YuniKorn's, and the values that runs choose from.
RAYKORN_PROPERTIES = {
    "raykorn.reservation": ["backfill", "backfill", "strict"],
    "raykorn.order": ["default", "smallest-first"],
    "raykorn.order.age": ["5s"],
    "raykorn.runtime": ["learned"],
    "raykorn.fairshare.halflife": ["20s"],
    "raykorn.preemption.priority": ["enabled"],
    "raykorn.preemption.gangs": ["enabled"],
    "raykorn.preemption.minruntime": ["0s", "2s"],
    "raykorn.packing": ["gpu"],
}
# For root. They renew within minutes, so that all work can finish.
BUDGETS = {"raykorn.budget.cpu": "90s", "raykorn.budget.gpu": "20s", "raykorn.budget.period": "1m"}


def random_queues(random: Random, leaves: tuple[str, ...] = LEAVES) -> PartitionConfig:
    """Every maximum admits the largest job, so that all work can finish."""

    def leaf(path: str) -> QueueConfig:
        return QueueConfig(
            path,
            max=random.choice([{}, {CPU: 4000}, {CPU: 6000}]),
            guaranteed=random.choice([{}, {CPU: 2000}, {CPU: 3000}]),
            max_apps=random.choice([0, 0, 2]),
            properties={
                "preemption.delay": "1s",
                "quota.preemption.delay": "1s",
                "application.sort.policy": random.choice(["fifo", "fair"]),
            },
        )

    limits = random.choice([{}, {"*": Limit({CPU: 6000})}])
    chance = random.choice([0, 0.6, 1])
    properties = {
        name: random.choice(values)
        for name, values in RAYKORN_PROPERTIES.items()
        if random.random() < chance
    }
    properties |= random.choice([{}, {}, BUDGETS])
    root = QueueConfig(
        "root", False, properties=properties, submit_acl=Acl(True), user_limits=limits
    )
    parent = QueueConfig(
        LIMITED_QUEUE,
        False,
        max=random.choice([{}, {CPU: 6000}]),
        properties={
            "raykorn.priority.max": str(MAX_PRIORITY),
            "raykorn.timelimit.max": f"{MAX_TIME_LIMIT}s",
        },
    )
    return PartitionConfig(
        "default",
        [root, parent, *map(leaf, leaves)],
        [Rule("provided", create=True)],
        random.choice(["fair", "binpacking"]),
        quota_preemption=True,
    )


def random_job(random: Random, earlier: list[str]) -> Spec:
    gang = random.random() < 0.35
    command = ["sleep", str(random.choice([0, 0.1, 1, 3, 8]))]
    command += [word for word in ("false", "stubborn") if random.random() < 0.15]
    cpu = 1000 if gang else random.choice([500, 1000, 1000, 2000, 4000])
    bundles = 0 if gang else random.choice([0, 0, 0, 1, 3])
    cpu = min(cpu, 1000) if bundles else cpu
    spec = Spec(
        command,
        {CPU: cpu} | random.choice([{}, {}, {GPU: 1000}, {GPU: 500}]),
        queue=random.choice([*LEAVES, "root.made"]),
        count=random.randint(2, 4) if gang else random.choice([1, 1, 3, 6]),
        gang=gang,
        bundles=bundles,
        prefer_same=random.choice(["", "rack"]),
        priority=random.choice([0, 0, 0, 0, 5, 9]),
        grace=2.0,
        time_limit=random.choice([None] * 5 + [2.0, 10.0, 30.0]),
        retries=random.choice([0, 1, 2]),
        hold=random.random() < 0.1,
        max_running=None if gang else random.choice([None, None, None, 1, 2, 12]),
        exclude=random.choice([[]] * 4 + [["n3"], ["n3" if gang or bundles else "n1"]]),
    )
    if earlier and random.random() < 0.25:
        option = random.choice(["after", "after", "after_any", "after_failure"])
        spec = replace(spec, **{option: [random.choice(earlier)]})
    if not (gang or bundles) and random.random() < 0.3:  # enough short tasks to get successors
        command[1] = str(random.choice([0, 0.05, 0.2]))
        return replace(spec, count=random.choice([20, 40]))
    if gang and random.random() < 0.3:  # a driver, and workers that run until they are stopped
        driver = Group(command, {CPU: 500}, "driver", leader=True)
        workers = Group(["sleep", "9999"], spec.resources, "worker", spec.count - 1)
        return replace(spec, groups=[driver, workers], time_limit=None)
    return spec
