"""How long the requests behind the console's pages take, with very many jobs and tasks."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from scratch import scratch_cluster

from raykorn.cluster import Client
from raykorn.cluster.client.api import Api

PATHS = [
    *("/queues", "/queues/root", "/counts", "/counts/queue", "/nodes"),
    "/jobs?all=1&sort=id&descending=1&limit=50",
    "/jobs?all=1&sort=name&search=sleep&offset=9000&limit=50",
    "/jobs/9000/why",
]
TASKS = 100_000
# A filter reads the tasks up to its last match, so the last page of a state is the slowest.
TASK_PATHS = [f"/tasks?state=succeeded&offset={TASKS - 20}", "/trace?own=1", "?limit=0"]


def main() -> None:
    with scratch_cluster("backend: simulated") as raykorn, ThreadPoolExecutor(32) as threads:
        url, token = raykorn.up()["api_url"], raykorn("token")["token"]
        client, api = Client(url, token), Api(url, token)
        large = client.submit(["true"], count=TASKS, cpu=0.01, memory="1Mi")
        while not api.job(large, wait=10)["finished"]:
            pass
        list(threads.map(client.submit, [["sleep", "900"]] * 10_000))
        of_tasks = (f"/jobs/{large}{path}" for path in TASK_PATHS)
        for path in (*PATHS, *of_tasks):
            times = []
            for _ in range(5):
                start = time.perf_counter()
                api.call("GET", path)
                times.append(time.perf_counter() - start)
            print(f"{path:58} {statistics.median(times) * 1000:4.0f} ms")


if __name__ == "__main__":
    main()
