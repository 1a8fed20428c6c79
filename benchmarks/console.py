"""How long the requests behind the console's pages take, with 10,000 jobs waiting."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from scratch import scratch_cluster

from raykorn.cluster import Client
from raykorn.cluster.client.api import Api

PATHS = ["/queues", "/counts", "/jobs?all=1&order=newest&limit=51", "/jobs/9000/why", "/nodes"]


def main() -> None:
    with scratch_cluster("backend: simulated") as raykorn, ThreadPoolExecutor(32) as threads:
        url, token = raykorn.up()["api_url"], raykorn("token")["token"]
        client, api = Client(url, token), Api(url, token)
        list(threads.map(client.submit, [["sleep", "900"]] * 10_000))
        for path in PATHS:
            times = []
            for _ in range(5):
                start = time.perf_counter()
                api.call("GET", path)
                times.append(time.perf_counter() - start)
            print(f"{path:36} {statistics.median(times) * 1000:4.0f} ms")


if __name__ == "__main__":
    main()
