"""Today's code, started on a copy of a release's state folder, answers as the release did.

The tests share one cluster. Each fixture asks for the one before it, so that the stored answers are
read before the waiting jobs run, and those run before anything new is submitted.
"""

import pytest

from tests.cluster.live import Cluster
from tests.compatibility import observed, stored
from tests.compatibility.completeness import omissions
from tests.compatibility.declared import declared_interface
from tests.compatibility.driver import Driver
from tests.compatibility.interface import breaking_changes, fields_of_value
from tests.compatibility.recordings import recordings

pytestmark = pytest.mark.ray

*OLDER, NEWEST = recordings()


@pytest.fixture(
    scope="module",
    params=[NEWEST, *(pytest.param(older, marks=pytest.mark.long) for older in OLDER)],
    ids=lambda recording: recording.commit,
)
def recording(request):
    """Each release needs a cluster of its own, so only the newest is in the quick tier."""
    return request.param


@pytest.fixture(scope="module")
def started(recording, tmp_path_factory):
    with Cluster(folder := tmp_path_factory.mktemp("reopened")) as cluster:
        recording.copy_to(folder)
        raykorn = Driver(folder, cluster.env)
        yield raykorn, raykorn.up()


@pytest.fixture(scope="module")
def raykorn(started):
    return started[0]


@pytest.fixture(scope="module")
def changed_answers(recording, raykorn):
    return {
        topic: stored.changed_answers(raykorn, recording, answers)
        for topic, answers in recording.answers["with a cluster"].items()
    }


@pytest.fixture(scope="module")
def resumed(raykorn, changed_answers):
    return stored.resume(raykorn)


@pytest.fixture(scope="module")
def new_id(raykorn, resumed):
    return raykorn.wait(raykorn.submit({"command": ["true"]}))["id"]


@pytest.fixture(scope="module")
def interface(raykorn, new_id):
    return observed.observe(raykorn)


@pytest.mark.parametrize("topic", ["jobs", "logs", "traces", "usage", "queues", "tokens"])
def test_it_gives_the_answers_that_the_release_gave(changed_answers, topic):
    assert changed_answers[topic] == []


def test_the_waiting_jobs_end_as_they_did_under_the_release(recording, raykorn, resumed):
    outcomes = {name: stored.outcome(raykorn, job) for name, job in resumed.items()}
    assert outcomes == recording.answers["outcomes"]


def test_the_dependent_job_waits_for_those_that_it_names(resumed):
    for name in ("waiting", "waiting-gang"):
        last_exit = max(task["finished"] for task in resumed[name]["tasks"])
        assert resumed["waiting-dependent"]["started"] >= last_exit


def test_past_use_and_learned_run_times_still_decide_the_order(resumed):
    # An older release stored fewer of these.
    pairs = [pair for pair in stored.ORDER_BY_THE_PAST if pair[0] in resumed]
    assert pairs
    for first, second in pairs:
        assert resumed[first]["started"] < resumed[second]["started"]


def test_new_ids_continue_from_the_stored_ones(recording, new_id):
    listed = recording.answers["with a cluster"]["jobs"]["raykorn jobs --all --json"]["answer"]
    assert new_id == f"job-{len(listed) + 1}"


def test_a_submission_repeated_after_the_upgrade_makes_no_second_job(recording, raykorn):
    token = recording.answers["tokens"]["ines"]
    assert raykorn.submit(stored.REPEATED_JOB, token, stored.IDEMPOTENCY_KEY) == "job-1"


@pytest.mark.parametrize("part", observed.PARTS)
def test_nothing_has_gone_or_become_required(recording, interface, part):
    assert breaking_changes(recording.interface(part), interface[part]) == []


def test_a_recording_of_todays_code_would_leave_nothing_out(interface):
    assert omissions(declared_interface() | interface) == []


def test_up_and_down_print_the_same_fields(recording, started, tmp_path):
    raykorn, status = started
    # `down` prints the same fields when nothing runs, so the shared cluster can stay up.
    elsewhere = Driver(tmp_path, raykorn.env | {"RAYKORN_STATE_DIR": str(tmp_path)})
    current = {
        "raykorn up --json": fields_of_value(status),
        "raykorn down --json": fields_of_value(elsewhere.json("down")),
    }
    assert breaking_changes(recording.interface("start-and-stop"), current) == []
