"""The Python client, and what jobs can ask for, on real Ray."""

import json
import os
import sys
import time
from concurrent.futures import CancelledError, Executor, as_completed, wait

import pytest

from raykorn.cluster import BadInput, Client, JobFailed, NotFound, Unavailable
from raykorn.cluster.client.api import Api
from tests.support import HANG_TIMEOUT, eventually, read

pytestmark = pytest.mark.ray


@pytest.fixture
def client(running, monkeypatch):
    monkeypatch.setenv("RAYKORN_STATE_DIR", str(running.state.path))
    monkeypatch.chdir(running.folder)
    with Client() as client:
        yield client


def output(client, id, **options):
    return b"".join(chunk.data for chunk in client.logs(id, **options) if chunk.stream == "stdout")


def test_a_job_is_followed_live_waited_for_and_cancelled(client):
    id = client.submit(["sh", "-c", "echo $WORD; sleep 600"], env={"WORD": "hello"}, cpu=0.5)
    assert next(client.logs(id, follow=True)) == (f"{id}.0", 1, "stdout", b"hello\n", 0)
    with pytest.raises(TimeoutError, match="still running"):
        client.wait(id, timeout=0.1)
    assert [job.id for job in client.jobs()] == [id]
    assert client.cancel(id)
    job = client.wait(id)
    assert (job.state, job.tasks[0].signal, client.cancel(id)) == ("cancelled", 15, False)


def test_errors_come_as_the_offered_exceptions(client, running):
    with pytest.raises(BadInput, match="must be a list"):
        client.submit("echo hello")
    with pytest.raises(BadInput, match="did you mean cpu"):
        client.submit_spec({"command": ["true"], "cpus": 1})
    with pytest.raises(NotFound):
        client.wait("job-999999")
    with Client(running.get("/status")["api_url"], "wrong") as other, pytest.raises(Unavailable):
        other.jobs()
    with pytest.warns(UserWarning, match="no node has 99 CPU"):
        client.submit(["true"], cpu=99)


def test_an_executor_returns_results_and_exceptions(client):
    class Refusal(Exception):
        pass

    def halve(number, *, odd):
        print("working on", number)
        if number % 2:
            raise odd(number)
        return number // 2

    with client.executor(queue="root.two", cpu=1) as executor:
        assert isinstance(executor, Executor)
        futures = [executor.submit(halve, n, odd=Refusal) for n in (4, 7)]
        assert list(executor.map(lambda n: b"x" * n, [0, 5_000_000])) == [b"", b"x" * 5_000_000]
    assert len(list(as_completed(futures))) == 2
    assert (futures[0].result(), output(client, futures[0].job)) == (2, b"working on 4\n")
    with pytest.raises(Refusal, match="7") as raised:
        futures[1].result()
    assert "in halve" in str(raised.value.__cause__)
    assert client.job(futures[1].job).state == "failed"
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(print)


def test_a_call_that_gives_no_result_says_why(client):
    with client.executor(memory="80Mi") as executor:
        futures = {
            "exit status 3": executor.submit(os._exit, 3),
            "had asked for 80Mi": executor.submit(lambda: [b"x" * 10**8, time.sleep(600)]),
            "larger than retention.log_size": executor.submit(bytes, 10**7),
        }
        unpicklable = executor.submit(lambda: (n for n in "a generator"))
    for cause, future in futures.items():
        with pytest.raises(JobFailed, match=cause):
            future.result()
    assert isinstance(unpicklable.exception(), TypeError)


def test_futures_and_their_jobs_are_cancelled_together(client):
    with client.executor(queue="root.two", cpu=2) as executor:
        first, second, third = (executor.submit(time.sleep, 600) for _ in range(3))
        eventually(first.running)
        assert (first.cancel(), second.cancel()) == (False, True)
        assert client.wait(second.job).state == "cancelled"
        for future in (third, first):
            client.cancel(future.job)
        assert not wait([first, second, third], timeout=HANG_TIMEOUT).not_done
    assert third.cancelled()
    with pytest.raises(CancelledError):
        first.result()


def test_only_the_task_unpickles_a_call(client, running):
    class Witness:
        def __reduce__(self):
            return os.system, ('echo "by $RAYKORN_JOB_ID" >>unpickled',)

    with client.executor() as executor:
        future = executor.submit(str, Witness())
    assert read(running.folder / "unpickled") == f"by {future.job}\n"


def test_each_job_gets_its_own_copy_of_a_working_directory(client, tmp_path):
    (tmp_path / "helper.py").write_text("ANSWER = 42")
    (tmp_path / "run.sh").write_text("#!/bin/sh\nls; touch litter")
    (tmp_path / "run.sh").chmod(0o755)
    (tmp_path / "noise").write_bytes(os.urandom(9 * 2**20))
    for _ in range(2):
        id = client.submit(["./run.sh"], working_dir=tmp_path, selector={"rack": "r2"})
        assert output(client, id, follow=True).split() == [b"helper.py", b"noise", b"run.sh"]
    with client.executor(working_dir=tmp_path) as executor:
        assert executor.submit(lambda: __import__("helper").ANSWER).result() == 42


def test_an_upload_with_a_wrong_digest_or_format_is_refused(running):
    with Api.at(running.state) as api:
        for folder, cause in (("../token", "not the digest"), (api.upload(b"x"), "not a zip")):
            with pytest.raises(BadInput, match=cause):
                api.submit({"command": ["true"], "working_dir": folder})
        with pytest.raises(BadInput, match="SHA-256 is"):
            api.call("PUT", f"/uploads/{'0' * 64}", "something else")


def test_a_log_over_its_cap_says_how_much_was_dropped(running):
    id = running.submit("echo first; yes | head -c 20000000; echo last")
    running.wait(id)
    result = running.run("logs", id)
    dropped = int(result.stderr.split()[1].replace(",", ""))
    assert (result.stdout[:6], result.stdout[-5:]) == ("first\n", "last\n")
    assert (len(result.stdout) <= 2**23, len(result.stdout) + dropped) == (True, 20_000_011)


def test_only_memory_that_was_asked_for_is_enforced(running):
    script = """import os, time
x = b"x" * 2 * 10**8
print("allocated", flush=True)
while not os.path.exists("hog.over"):
    time.sleep(0.1)
"""
    hog = [sys.executable, "-c", script]
    unlimited = running.submit_command(hog, selector={"rack": "r1"})
    eventually(lambda: running.output(f"{unlimited}.0"))
    # The runner that kills this task has looked at the other one too, which is on the same node.
    result = running.run("run", "--memory", "100Mi", "--selector", "rack=r1", *hog, status=137)
    running.finish("hog", unlimited)
    assert "of memory, and had asked for 100Mi" in result.stderr


def test_usage_includes_what_still_runs(running):
    def licence_hours(*options):
        return sum(row["hours"].get("licence", 0) for row in running.json("usage", *options))

    earlier = licence_hours()  # of other tests' jobs
    running.hold("licensed", resources={"licence": 1}, queue="root.two")
    eventually(lambda: licence_hours() > earlier)
    first = licence_hours()
    assert licence_hours("--by", "user") > first
    assert "licence-HOURS" in running.run("usage", "--since", "1h").stdout
    assert json.loads(running.run("usage", "--json", "--since", "3d", "--until", "2d").stdout) == []
    assert "is not like 7d" in running.refuses("usage", "--since", "yesterday")
