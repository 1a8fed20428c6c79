"""The states of a gang whose placeholders time out."""

import pytest

from raykorn.protocol import messages as m
from tests.actors.core.harness import Harness, amounts


@pytest.mark.parametrize("cpus", [2, 4], ids=["members wait for capacity", "members start at once"])
def test_a_soft_gang_is_resuming_until_its_last_placeholder_has_gone_and_then_running(cpus):
    core = Harness()
    core.node("n", cpu=cpus)
    core.app("g", task_groups=m.TaskGroups(amounts(11), hard=False, timeout=10))
    core.ask("g-small-0", "g-small-1", task_group="small", placeholder=True)
    core.ask("g-large", cpu=9, task_group="large", placeholder=True)
    app = core.state.apps["g"]
    core.wait(10)
    assert (app.state, core.evicted) == ("Resuming", ["g-small-0", "g-small-1"])

    core.ask("g-0", "g-1", task_group="small")
    assert ("g-0" in core.placed) == (cpus == 4)
    core.release("g-small-0")
    assert (app.state, "g-0" in core.placed) == ("Resuming", True)
    core.release("g-small-1")
    assert (app.state, sorted(core.placed)) == ("Running", ["g-0", "g-1"])
