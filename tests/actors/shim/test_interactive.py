"""Jobs with a client connected, and nodes' warnings, on the state machines."""

import pytest

from raykorn.protocol import backend as b
from raykorn.protocol.jobs import CLIENT_GONE
from raykorn.protocol.messages import SHIM
from tests.actors.rig import Rig


def tell(rig, event):
    rig.shim.on_event(event, rig.now)
    rig.turn(SHIM)


def test_only_the_first_task_has_the_terminal_or_the_input():
    rig = Rig(nodes=[("n1", 4)])
    rig.submit(count=2, pty=(30, 100))
    rig.submit(count=2, input=True)
    rig.wait(1)
    assert {start.key: (start.pty, start.input) for start in rig.commands_of(b.Start)} == {
        "job-1.0.1": ((30, 100), False),
        "job-1.1.1": (None, False),
        "job-2.0.1": (None, True),
        "job-2.1.1": (None, False),
    }


@pytest.mark.parametrize(
    ("fields", "state"), [({"pty": (24, 80)}, "cancelled"), ({"input": True}, "running")]
)
def test_after_an_interruption_a_terminal_ends_and_piped_input_runs_again(fields, state):
    rig = Rig()
    rig.submit(**fields)
    rig.wait(1)
    rig.backend.crash("n1", rig.now)
    rig.boot("n1", 2)
    rig.wait(5)
    job = rig.journal.job(1)
    assert (job.shown_state, job.reason) == (state, "node n1 was lost" if "pty" in fields else "")
    rig.cancel(1)
    rig.wait(60)
    rig.assert_nothing_is_left()


def test_a_job_ends_whole_when_its_node_says_that_the_client_has_gone():
    rig = Rig(checked=False)  # the checks allow no stop that the shim did not order
    rig.submit(count=2, input=True, retries=3)
    rig.wait(1)
    rig.backend.perform((SHIM, rig.epochs[SHIM]), b.Stop("job-1.0.1", "n1"), rig.now)
    tell(rig, b.Exited("job-1.0.1", "n1", rig.now, rig.now, 143, 15, True, disconnected=True))
    rig.wait(60)
    job = rig.journal.job(1)
    assert (job.state, job.reason, job.results) == ("cancelled", CLIENT_GONE, {"cancelled": 2})
    rig.assert_nothing_is_left()


def test_a_job_keeps_a_few_distinct_warnings_across_a_restart():
    rig = Rig()
    rig.submit()
    rig.wait(1)
    for warning in "aabcdefg":
        tell(rig, b.Started("job-1.0.1", "n1", rig.now, [warning]))
    rig.restart(SHIM)
    assert (rig.shim.state.jobs[1].warnings, rig.journal.job(1).running) == (list("abcde"), 1)
