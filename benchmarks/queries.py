"""The API's heaviest reads: a full listing, `usage` after a busy month, and 500 long polls."""

import http.client
import os
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from figures import spread
from scratch import scratch_cluster

from raykorn.actors.store.journal import Journal
from raykorn.actors.store.prepare import prepare_journal
from raykorn.actors.store.records import Changes, Counters, Job, Outcome, Stage, Task, Use
from raykorn.cluster.client.api import Api
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.jobs import SUCCEEDED, Spec
from raykorn.protocol.resources import CPU, GPU, MEMORY

JOBS = TASKS = 1000
DAYS, USERS = 30, 10
POLLS = 500
RESOURCES = {CPU: 1000, GPU: 1000, MEMORY: 2**30}
ENDLESS = {"command": ["sleep", "9000"]}


def write_history(state: StateDir) -> None:
    """Finished jobs, and a month in each minute of which every user has had a task end."""
    state.create()
    prepare_journal(state.journal)
    now, spec = time.time(), Spec(["true"], RESOURCES, count=TASKS)
    ended = {"started": now - 1, "finished": now}
    ran = {"outcome": Outcome.SUCCEEDED, "node": "n", "runs": [(1, "n")], "exit_code": 0, **ended}
    done = {"state": SUCCEEDED, "results": {SUCCEEDED: TASKS}, **ended}
    with closing(Journal.open(state.journal)) as journal:
        for number in range(1, JOBS + 1):
            job = Job(number, str(number), spec, "ines", [], now, "root.q", **done)
            tasks = [Task(number, index, 1, Stage.DONE, now, **ran) for index in range(TASKS)]
            journal.commit(0, Changes([job], tasks, counters=Counters(job=number)))
        for hour in range(DAYS * 24):
            starts = [now - 3600 * hour - 60 * minute - 60 for minute in range(60)]
            users = [f"user{n}" for n in range(USERS)]
            uses = [Use("root.q", user, RESOURCES, at, at + 30) for at in starts for user in users]
            journal.commit(0, Changes(uses=uses))


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def full_listing(state: StateDir, api: Api, server: psutil.Process) -> None:
    command = [Path(sys.executable).with_name("raykorn"), "jobs", "--all", "--json"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAYKORN_")}
    env["RAYKORN_STATE_DIR"] = str(state.path)
    start, server_before = time.perf_counter(), cpu_seconds(server)
    cancels, client_cpu, client_memory, server_memory = [], 0.0, 0, 0
    with psutil.Popen(command, env=env, stdout=subprocess.DEVNULL) as listing:
        while listing.poll() is None:
            with suppress(psutil.Error):
                client_cpu = cpu_seconds(listing)
                client_memory = max(client_memory, listing.memory_info().rss)
            server_memory = max(server_memory, server.memory_info().rss)
            job, asked = api.submit(ENDLESS)["id"], time.perf_counter()
            api.cancel(job)
            cancels.append(1000 * (time.perf_counter() - asked))
            time.sleep(0.25)
    if listing.returncode:
        sys.exit("the listing failed")
    seconds, server_cpu = time.perf_counter() - start, cpu_seconds(server) - server_before
    print(f"jobs --all --json, {JOBS:,} jobs of {TASKS:,} tasks: {seconds:.1f} s")
    print(f"  the API      {server_cpu:.1f} s of CPU, {server_memory >> 20} MiB")
    print(f"  the command  {client_cpu:.1f} s of CPU, {client_memory >> 20} MiB")
    print(f"  a cancel meanwhile  {spread(cancels, 'ms')}")


def usage(api: Api) -> None:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        rows = api.call("GET", f"/usage?since={time.time() - DAYS * 86400}")
        times.append(1000 * (time.perf_counter() - start))
    print(f"usage of {DAYS} busy days, {len(rows)} users: {spread(times, 'ms')}")


def long_polls(state: StateDir, api: Api, server: psutil.Process) -> None:
    def share_of_a_core() -> str:
        time.sleep(2)  # for the requests, or the disconnections, to be taken in
        before = cpu_seconds(server)
        time.sleep(5)
        return f"{(cpu_seconds(server) - before) / 5:.1%}"

    jobs = [api.submit(ENDLESS)["id"] for _ in range(POLLS)]
    print(f"the API's share of a core, idle: {share_of_a_core()}")
    bearer = {"Authorization": f"Bearer {state.token.read_text()}"}
    with ExitStack() as connections:
        for job in jobs:
            connection = http.client.HTTPConnection(urlsplit(api.url).netloc)
            connections.callback(connection.close)
            connection.request("GET", f"/v1/jobs/{job}?wait=60", headers=bearer)
        print(f"  with {POLLS} long polls  {share_of_a_core()}")
    print(f"  once abandoned       {share_of_a_core()}")


def main() -> None:
    with scratch_cluster("backend: simulated") as raykorn:
        write_history(state := StateDir(raykorn.folder / "state"))
        server = psutil.Process(raykorn.up()["api_pid"])
        with Api.at(state, state.token.read_text()) as api:
            usage(api)
            full_listing(state, api, server)
            long_polls(state, api, server)
            status = api.status()
        restarts = status["api_restarts"] + sum(actor["restarts"] for actor in status["actors"])
        print(f"restarts: {restarts}")


if __name__ == "__main__":
    main()
