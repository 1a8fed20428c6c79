"""Real cuts between three hosts. What the tasks write shows whether two attempts overlapped."""

import os
import signal
import time
from contextlib import ExitStack, contextmanager

import pytest

from raykorn.cluster import Client
from raykorn.cluster.launch import processes
from tests.cluster.diary import Diary
from tests.cluster.launch.hosts import FENCE_AFTER, Hosts, lose_machine, wait_until_leading
from tests.cluster.live import UP
from tests.support import alive, eventually, read

pytestmark = pytest.mark.ray


@pytest.fixture(scope="session")
def three_hosts():
    with ExitStack() as stack:
        yield Hosts(stack)


@pytest.fixture
def hosts(three_hosts):
    three_hosts.boot_missing()
    with three_hosts.network.switch.entered():
        yield three_hosts


@pytest.fixture
def cluster(hosts, tmp_path):
    with hosts.scheduler("head", tmp_path) as cluster:
        cluster.up()
        yield cluster


@pytest.fixture
def pair(hosts, tmp_path):
    """A leader on the head, and its standby on `near`."""
    journal = hosts.postgres.new_database()
    with (
        hosts.scheduler("head", tmp_path, journal) as leader,
        hosts.scheduler("near", tmp_path, journal) as standby,
    ):
        leader.up()
        standby.run(*UP, "--standby")
        yield leader, standby


def diary_on_far(cluster, **options):
    """Its next attempt is free to start on `near`."""
    (near,) = (node["name"] for node in cluster.get("/nodes") if node["name"].startswith("near"))
    cluster.run("drain", near)
    diary = Diary(cluster, **options)
    cluster.run("undrain", near)
    return diary


@contextmanager
def until_far_is_replaced(hosts, cluster):
    """Ray never takes back a node that it has declared dead."""
    yield
    eventually(lambda: len(cluster.get("/nodes")) == 1)
    hosts.ray.kill(hosts.nodes["far"])


def test_a_cut_of_ten_seconds_disturbs_nothing_and_a_long_one_causes_no_overlap(hosts, cluster):
    diary = diary_on_far(cluster, count=2)
    with hosts.network.cut_off("far"):
        time.sleep(10)
    cluster.wait(cluster.submit("true", selector={"host": "far"}))
    diary.wait_for_more()
    assert [task["attempt"] for task in cluster.job(diary.job)["tasks"]] == [1, 1]

    with until_far_is_replaced(hosts, cluster), hosts.network.cut_off("far"):
        eventually(lambda: "may still run on node far" in cluster.job(diary.job)["reason"])
        diary.wait_for_attempt(2)
    assert diary.finish() == [[1, 2], [1, 2]]
    cluster.audit()


ONE_WAY_CUTS = {
    "to the node": lambda hosts: hosts["far"].dropping(f"ip saddr {hosts['head'].address}"),
    "from the node": lambda hosts: hosts["head"].dropping(f"ip saddr {hosts['far'].address}"),
    # The node can call its head, and so is told that it has been declared dead.
    "of the head's calls": lambda hosts: hosts["far"].dropping(
        f"ip saddr {hosts['head'].address} tcp sport != {hosts.ray.address.rpartition(':')[2]}"
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("cut", ONE_WAY_CUTS)
def test_a_one_way_cut_causes_no_overlap(hosts, cluster, cut):
    diary = diary_on_far(cluster, count=2, gang=True)
    with until_far_is_replaced(hosts, cluster), ONE_WAY_CUTS[cut](hosts):
        diary.wait_for_attempt(2)
    assert diary.finish() == [[1, 2], [1, 2]]
    cluster.audit()


@pytest.mark.long
def test_a_node_that_cannot_call_its_head_fences_itself_though_ray_thinks_it_alive(hosts, cluster):
    diary = diary_on_far(cluster)
    port = hosts.ray.address.rpartition(":")[2]
    with hosts["head"].dropping(f"ip saddr {hosts['far'].address} tcp dport {port}"):
        eventually(lambda: "had no word of its cluster" in str(cluster.json("job", diary.job)))
    diary.wait_for_attempt(2)
    assert diary.finish() == [[1, 2]]
    cluster.audit()
    with until_far_is_replaced(hosts, cluster):
        hosts.ray.kill(hosts.nodes["far"])


@pytest.mark.long
def test_a_node_whose_every_process_but_its_tasks_is_frozen_causes_no_overlap(hosts, cluster):
    diary = diary_on_far(cluster)
    everything = hosts.ray.processes(hosts.nodes["far"])
    frozen = [p for p in everything if "RAYKORN_JOB_ID" not in p.info["environ"]]
    with until_far_is_replaced(hosts, cluster):
        processes.send(frozen, signal.SIGSTOP)
        diary.wait_for_attempt(2)
    assert diary.finish() == [[1, 2]]
    cluster.audit()


@pytest.mark.long
def test_tasks_outlast_the_fence_with_no_scheduler_and_are_fenced_with_none(hosts, cluster):
    diary = diary_on_far(cluster)
    cluster.kill("shim")
    cluster.run("down", "--keep-tasks")
    time.sleep(FENCE_AFTER + 5)
    diary.wait_for_more()
    with until_far_is_replaced(hosts, cluster), hosts.network.cut_off("far"):
        cluster.up()
        eventually(lambda: "may still run" in cluster.job(diary.job)["reason"])
        cluster.kill("shim")
        diary.wait_for_attempt(2)
    assert diary.finish() == [[1, 2]]
    cluster.audit()


PROGRAM = """
import os, ray, time

@ray.remote
class Writer:
    def write(self, path):
        while not os.path.exists(path + ".over"):
            with open(path, "a") as file:
                print(os.environ["RAYKORN_ATTEMPT"], file=file)
            time.sleep(0.1)

writers = [Writer.options(num_cpus=3).remote() for _ in range(2)]
paths = [os.path.abspath("diary")] * 2
ray.get([writer.write.remote(path) for writer, path in zip(writers, paths)])
"""


@pytest.mark.long
def test_a_ray_programs_workers_on_a_node_that_is_cut_off_are_fenced_too(hosts, cluster):
    job = cluster.submit_command(["python", "-c", PROGRAM], ray=True, cpu=3, bundles=2, retries=3)
    diary = cluster.folder / "diary"

    def workers():
        found = hosts.ray.processes(hosts.nodes["far"])
        return [p.pid for p in found if p.name().startswith("ray::Writer")]

    eventually(lambda: read(diary))
    (worker,) = eventually(workers)
    with until_far_is_replaced(hosts, cluster), hosts.network.cut_off("far"):
        eventually(lambda: "may still run" in cluster.job(job)["reason"])
        eventually(lambda: "may still run" not in cluster.job(job)["reason"])
        assert (alive(worker), bool(hosts.raylet("far"))) == (False, True)
    cluster.cancel_all()


def test_the_standby_adopts_the_tasks_of_a_leader_that_is_cut_off_from_the_database(hosts, pair):
    leader, standby = pair
    diary = Diary(leader, count=6)  # some are on the standby's own node
    token = leader.state.token.read_text()
    supervisor = leader.get("/status")["supervisor_pid"]
    with Client(f"{standby.url},{leader.url}", token) as client:
        before = client.submit(["true"])
        with hosts.network.switch.dropping(
            f"ip saddr {hosts['head'].address} tcp dport {hosts.postgres.port}"
        ):
            eventually(lambda: leader.get("/status")["journal_error"])
            assert "the job was not submitted" in leader.refuses("submit", "true", status=3)
            wait_until_leading(standby)
            after = client.submit(["true"])
        eventually(lambda: not alive(supervisor))
        assert "another scheduler has taken over" in read(leader.state.logs / "supervisor.log")
    leader.run("down")
    standby.wait(before, after)
    diary.wait_for_more()
    eventually(lambda: standby.output(f"{diary.job}.5") == "attempt 1\n")
    assert diary.finish(standby) == [[1]] * 6
    standby.audit()


@pytest.mark.long
def test_a_frozen_leader_that_wakes_after_the_takeover_does_no_harm(hosts, pair):
    leader, standby = pair
    diary = Diary(leader, count=2)
    supervisor = leader.get("/status")["supervisor_pid"]
    os.kill(supervisor, signal.SIGSTOP)  # its four actors go on
    wait_until_leading(standby)
    standby.wait(standby.submit("true", count=4, gang=True))
    leader.run("down")  # which wakes it, and asks it to end every task
    diary.wait_for_more()
    assert diary.finish(standby) == [[1], [1]]
    standby.audit()


@pytest.mark.long
def test_down_in_the_folder_of_a_leader_that_died_leaves_its_successors_tasks(hosts, pair):
    leader, standby = pair
    diary = Diary(leader, count=2)
    leader.kill_everything()
    wait_until_leading(standby)
    leader.run("down")
    leader.run(*UP, "--standby")
    diary.wait_for_more()
    standby.run("down", "--keep-tasks")
    wait_until_leading(leader)
    assert diary.finish() == [[1], [1]]
    leader.audit()


@pytest.mark.long
def test_when_ray_goes_with_the_leader_the_tasks_run_again_on_the_next(hosts, tmp_path):
    journal = hosts.postgres.new_database()
    with hosts.scheduler("head", tmp_path, journal) as first:
        first.up()
        diary = Diary(first, count=2)
        lose_machine(first)
        hosts.replace_ray()
        with hosts.scheduler("near", tmp_path, journal) as second:
            second.run(*UP, "--standby")
            diary.wait_for_attempt(2)
            assert diary.finish(second) == [[1, 2], [1, 2]]
            second.audit()
