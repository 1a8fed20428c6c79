"""SIGKILL on real Ray. Each test is one cluster under one workload, with one verdict."""

import json
from itertools import combinations

import pytest

from raykorn.cluster.tools.chaos.plan import KILL_POINTS, Kill, plan
from raykorn.cluster.tools.chaos.run import Chaos
from raykorn.cluster.tools.chaos.verdict import faults, read_task_log
from raykorn.cluster.tools.chaos.workload import Submitted
from raykorn.protocol.errors import BadInput
from raykorn.protocol.messages import ACTORS

SHARING_A_CLUSTER = [
    ("shim", "dispatcher"),
    ("core", "placeholder-manager"),
    ("agent", "supervisor", "short-partition"),
    # These are on their own, as only they may end a task.
    ("runner", "node", "everything", "long-partition"),
]
# `make test` kills a node in test_jobs_on_ray.py, and everything in launch/test_restarts.py.
ONE_OF_EACH_KIND = [
    Kill(("shim",), "recovery"),
    Kill(("core", "dispatcher")),
    Kill(("placeholder-manager",)),
    Kill(("agent",)),
    Kill(("supervisor",)),
    Kill(("short-partition",)),
    Kill(("runner",), "fork"),
]
MATRIX = {
    **{
        ", ".join(targets): [
            Kill((target,), at) for target in targets for at in KILL_POINTS[target]
        ]
        for targets in SHARING_A_CLUSTER
    },
    "pairs and all four": [
        *map(Kill, combinations(ACTORS, 2)),
        Kill(ACTORS),
        Kill(ACTORS, "links"),
    ],
}


@pytest.mark.ray
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "kills",
    [
        pytest.param(ONE_OF_EACH_KIND, id="one of each kind"),
        *(pytest.param(kills, id=name, marks=pytest.mark.long) for name, kills in MATRIX.items()),
    ],
)
def test_nothing_is_lost_or_leaked_by_a_kill_at_any_moment(tmp_path, kills):
    outcome = Chaos(tmp_path, 0, lambda *_: None).run(kills, lambda *kill: print(*kill))
    assert outcome.faults == []
    assert len(outcome.kills) == len(kills) < outcome.jobs
    assert outcome.kills_with_successors
    assert list((tmp_path / "state" / "traps").glob("*")) == [], "a failpoint was not triggered"


@pytest.mark.ray
@pytest.mark.long
def test_the_command_gives_its_verdict(cluster):
    result = cluster.run("chaos", "--actor", "shim", "--at", "recovery", "--json")
    assert json.loads(result.stdout)["passed"]
    assert "Killed shim at the start step recovery" in result.stderr


def test_a_seed_fixes_the_plan_and_a_wrong_step_is_named():
    assert plan(3, 50, [], None) == plan(3, 50, [], None) != plan(4, 50, [], None)
    with pytest.raises(BadInput, match="core has no 'journal'; it has load, tracing"):
        plan(0, 1, ["core"], "journal")


GOOD = "start job-1 0 1 10\nend job-1 0 1 11\nstart job-2 0 1 12\nend job-2 0 1 13\n"


@pytest.mark.parametrize(
    ("task_log", "losses", "fault"),
    [
        (GOOD, [], None),
        (GOOD + "start job-2 0 1 12\n", [], "started 2 times"),
        (GOOD + "start job-2 0 2 14\nend job-2 0 2 15\n", [], "was disturbed"),
        (GOOD + "start job-2 0 2 14\nend job-2 0 2 15\n", [13.5], None),
        (GOOD.replace("1 12", "1 10.5"), [], "ran 2 tasks at once"),
        (
            GOOD.replace("job-1", "x").replace("job-2", "job-1").replace("x", "job-2"),
            [],
            "is older",
        ),
        (GOOD.replace("end job-2", "term job-2"), [], "did not run to its end"),
    ],
)
def test_the_verdict_can_fail(task_log, losses, fault):
    submitted = [Submitted(id, "serial", 1) for id in ("job-1", "job-2")]
    jobs = {job.id: {"state": "succeeded"} for job in submitted}
    found = faults(submitted, jobs, read_task_log(task_log), losses)
    assert [fault in text for text in found] == ([True] if fault else [])
    assert "is lost" in faults(submitted, {}, [], [])[0]
