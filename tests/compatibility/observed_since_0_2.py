"""The steps of `observed.py` that need version 0.2: controls, sessions and Ray's Jobs API."""

import io
import zipfile

from tests.compatibility.driver import wait_for
from tests.compatibility.observer import describe_object

# In every recorded state folder, job-2 has failed.
OPTIONS = {
    "torch": {"torch": True, "count": 2, "cpu": 0.25, "exclude": ["b"]},
    "throttled": {"count": 2, "max_running": 1, "export": True, "after_any": ["job-2"]},
    "after a failure": {"after_failure": ["job-2"]},
}
# A job with one of these waits for its user, so these have steps of their own.
OTHER_OPTIONS = ("hold", "pty")
ROUTES = [
    "/v1/defaults",
    "/v1/counts/queue",
    "/v1/counts/user",
    "/v1/summary?name={id}",
    "/v1/jobs/{id}/tasks",
    "/v1/jobs/{id}/log/matches?text=started",
    "/v1/queues/{queue}",
    "/v1/nodes/{node}",
    "/v1/idle-gpus",
    "/v1/admin-log",
]
SERVICE = ["sh", "-c", "echo started; exec sleep 3000"]


def observe(observer, client):
    """Returns what the client's calls give. The observer keeps the rest."""
    results = observe_a_held_job(observer, client)
    results |= observe_a_running_job(observer, client)
    results |= observe_a_terminal(observer, client)
    observe_rays_jobs_api(observer)
    return {f"what {call} returns": describe_object(value) for call, value in results.items()}


def observe_a_held_job(observer, client):
    """No node suits it, so it goes on waiting when it is released."""
    observer.names["id"] = id = client.submit(["true"], hold=True, selector={"rack": "none"})
    for action in ("release", "hold"):
        observer.run(f"{action} {{id}} --json")
    for action in ("release", "hold"):
        observer.request("POST", f"/v1/jobs/{{id}}/{action}")
    observer.request("POST", "/v1/controls", {"action": "release", "ids": [id, "job-999999"]})
    observer.run("update {id} --priority 1 --json")
    observer.request("POST", "/v1/jobs/{id}/update", {"priority": 2})
    results = {
        "Client.hold()": client.hold(id),
        "Client.release()": client.release(id),
        "Client.update()": client.update(id, time_limit="1h"),
    }
    client.cancel(id)
    client.wait(id)
    reruns = [
        observer.run("rerun {id} --failed --json")["id"],
        observer.request("POST", "/v1/jobs/{id}/rerun")["id"],
        client.rerun(id),
    ]
    for rerun in reruns:
        client.cancel(rerun)
    return results | {"Client.rerun()": reruns[-1]}


def observe_a_running_job(observer, client):
    raykorn = observer.raykorn
    observer.names["id"] = id = client.submit(SERVICE, queue="root.ml", selector={"rack": "r1"})

    def wait_for_attempt(number):
        def has_written():
            (task,) = raykorn.job(id)["tasks"]
            return (task["state"], task["attempt"]) == ("running", number) and raykorn.stdout(id)

        wait_for(has_written, f"attempt {number} of {id}")

    wait_for_attempt(1)
    for path in ROUTES:
        observer.request("GET", path)
    for command in ("idle-gpus", "admin-log"):
        observer.run(f"{command} --json")
    observe_a_session(observer)
    results = {
        "Client.exec()": client.exec(id, ["cat"], input=b"hello"),
        "Client.nodes()": client.nodes(),
        "Client.queues()": client.queues(),
        "Client.idle_gpus()": client.idle_gpus(),
        "Client.drain()": client.drain("b", reason="repairs"),
        "Client.undrain()": client.undrain("b"),
        "Client.admin_log()": client.admin_log(),
    }
    observer.run("requeue {id} --json")
    wait_for_attempt(2)
    observer.request("POST", "/v1/jobs/{id}/requeue")
    wait_for_attempt(3)
    results["Client.requeue()"] = client.requeue(id)
    client.cancel(id)
    client.wait(id)
    return results


def observe_a_session(observer):
    """`cat` runs until its input ends, so no reply has an exit code."""
    started = observer.request("POST", "/v1/jobs/{id}/exec", {"command": ["cat"]})
    observer.names["session"] = started["session"]
    session = "/v1/jobs/{id}/sessions/{session}"
    observer.request("POST", f"{session}/write?offset=0", b"hello")
    observer.request("POST", f"{session}/await-reader")
    observer.request("POST", f"{session}/read?offset=0")
    observer.request("POST", f"{session}/resize", {"rows": 24, "columns": 80})
    observer.request("POST", f"{session}/keep-alive")
    observer.request("DELETE", session)


def observe_a_terminal(observer, client):
    observer.names["id"] = id = client.submit(["head", "-1"], pty=True)
    observer.request("POST", "/v1/jobs/{id}/keep-alive")
    return {"Client.attach()": client.attach(id, input=b"hello\n")}


def observe_rays_jobs_api(observer):
    with zipfile.ZipFile(package := io.BytesIO(), "w") as archive:
        archive.writestr("data.txt", "data")
    observer.request("GET", "/api/version")
    observer.request("PUT", "/api/packages/gcs/project.zip", package.getvalue())
    observer.request("GET", "/api/packages/gcs/project.zip")
    job = {
        "entrypoint": "cat data.txt",
        "runtime_env": {"working_dir": "gcs://project.zip"},
        "metadata": {"raykorn.cpu": "1"},
    }
    observer.names["id"] = id = observer.request("POST", "/api/jobs/", job)["submission_id"]
    wait_for(lambda: observer.raykorn.call("GET", f"/api/jobs/{id}")["end_time"], "a Ray job's end")
    for path in ("/api/jobs/", "/api/jobs/{id}", "/api/jobs/{id}/logs"):
        observer.request("GET", path)
    observer.request("POST", "/api/jobs/{id}/stop")
    observer.request("DELETE", "/api/jobs/{id}")
