"""Pages of a job's tasks, against the plain list of all of them."""

from itertools import product
from random import Random

import pytest

from raykorn.actors.shim.jobs import controller
from raykorn.actors.shim.views import task_view
from raykorn.cluster.api import task_pages
from raykorn.cluster.api.task_pages import TaskPages, TaskQuery
from raykorn.protocol.errors import BadInput
from raykorn.protocol.jobs import Group
from tests.actors.rig import Rig

STATES = ["", "pending", "running", "succeeded", "failed", "cancelled"]
TASKS = 30


def check_every_page(rig, random):
    job = rig.job(1)
    stored = rig.journal.tasks_by_index(1, range(TASKS))
    whole = [task_view("c", job, index, stored.get(index), "") for index in range(TASKS)]
    pages = TaskPages(rig.journal, "c", job, "")
    for state, descending in product(STATES, (False, True)):
        matching = [task.id for task in whole if state in ("", task.state)]
        offset, limit = random.randrange(len(matching) + 2), random.randrange(12)
        found, total = pages.page(TaskQuery(state, "id", descending, offset, limit), rig.now)
        expected = matching[:: -1 if descending else 1][offset : offset + limit]
        assert ([task.id for task in found], total) == (expected, len(matching))
    found, _ = pages.page(TaskQuery("", "exit_code", True, 0, TASKS), rig.now)
    codes = sorted((task.exit_code for task in whole if task.exit_code is not None), reverse=True)
    assert [task.exit_code for task in found] == codes + [None] * (TASKS - len(codes))


@pytest.mark.parametrize("seed", range(10))
def test_each_state_has_its_tasks_whether_they_have_records_or_not(monkeypatch, seed):
    monkeypatch.setattr(controller, "WAITING_WINDOW", 3)
    rig, random = Rig(), Random(seed)
    groups = [Group(one.split(), {"vcore": 1000}, count=5) for one in ("sleep 1", "false") * 3]
    rig.submit(count=TASKS, groups=groups)
    for step in range(12):
        rig.wait(1)
        if step == 10 and seed % 2:
            rig.cancel(1)
        elif random.random() < 0.6:
            rig.cancel(1, random.randrange(TASKS))
        check_every_page(rig, random)
    assert rig.job(1).results.keys() >= {"succeeded", "failed"}


def test_too_many_tasks_to_sort_are_refused_and_a_filter_helps(monkeypatch):
    monkeypatch.setattr(task_pages, "MAX_SORTED", 5)
    rig = Rig()
    rig.submit(count=6)
    rig.settle()
    pages = TaskPages(rig.journal, "c", rig.job(1), "")
    with pytest.raises(BadInput, match="can be sorted only by id"):
        pages.page(TaskQuery("", "node", False, 0, 9), rig.now)
    assert pages.page(TaskQuery("running", "node", False, 0, 9), rig.now)[1] == 2
