"""Tasks from submission to release through the four actors, on the simulated backend."""

import socket
import time

from scratch import scratch_cluster
from soak import CONFIG

TASKS = 50_000


def measure(title: str, **env: str) -> None:
    with scratch_cluster(CONFIG, env) as raykorn:
        raykorn("up", "-c", "ray-config.yaml")
        id = raykorn("submit", "--count", TASKS, "true")["id"]
        while (job := raykorn("wait", f"{id}.{TASKS - 1}")[0])["finished"] is None:
            pass
        assert job["state"] == "succeeded"
        start = time.perf_counter()
        raykorn("down")
        rate, down = TASKS / (job["finished"] - job["submitted"]), time.perf_counter() - start
    print(f"{title:36} {rate:6,.0f} tasks/s, then down in {down:.1f} s")


def main() -> None:
    measure("every task traced")
    with socket.socket() as nobody:  # bound, and not listening
        nobody.bind(("127.0.0.1", 0))
        endpoint = "http://{}:{}".format(*nobody.getsockname())
        measure("the same, to a collector that is down", OTEL_EXPORTER_OTLP_ENDPOINT=endpoint)
    measure("1% traced", OTEL_TRACES_SAMPLER="traceidratio", OTEL_TRACES_SAMPLER_ARG="0.01")


if __name__ == "__main__":
    main()
