"""Tasks from submission to release through the four actors, on the simulated backend."""

import socket

from figures import spread
from scratch import scratch_cluster, simulated

TASKS = 30_000
RUNS = 3


def measure(title: str, **env: str) -> None:
    rates = []
    with scratch_cluster(simulated(nodes=10, cpus=100), env) as raykorn:
        raykorn.up()
        for _ in range(RUNS):
            id = raykorn("submit", "--count", TASKS, "true")["id"]
            while (job := raykorn("wait", f"{id}.{TASKS - 1}")[0])["finished"] is None:
                pass
            assert job["state"] == "succeeded"
            rates.append(TASKS / (job["finished"] - job["submitted"]))
    print(f"{title:38}", spread(rates, "tasks/s"))


def main() -> None:
    measure("every task traced")
    with socket.socket() as closed_port:  # bound, and not listening
        closed_port.bind(("127.0.0.1", 0))
        endpoint = "http://{}:{}".format(*closed_port.getsockname())
        measure("the same, to a collector that is down", OTEL_EXPORTER_OTLP_ENDPOINT=endpoint)
    measure("1% traced", OTEL_TRACES_SAMPLER="traceidratio", OTEL_TRACES_SAMPLER_ARG="0.01")


if __name__ == "__main__":
    main()
