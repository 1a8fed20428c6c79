"""Tasks from submission to release through the four actors, on the simulated backend."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from figures import compare, spread
from scratch import Raykorn, scratch_cluster, simulated

sys.path.append(str(Path(__file__).parents[1]))
from tests.postgres import Postgres, with_password

TASKS = 30_000
RUNS = 3
LISTED_JOBS = 100
CONFIG = simulated(nodes=10, cpus=100)


def rate(raykorn: Raykorn) -> float:
    id = raykorn("submit", "--count", TASKS, "true")["id"]
    while (job := raykorn("wait", f"{id}.{TASKS - 1}")[0])["finished"] is None:
        pass
    assert job["state"] == "succeeded"
    return TASKS / (job["finished"] - job["submitted"])


def measure(title: str, config: str = CONFIG, **env: str) -> None:
    with scratch_cluster(config, env) as raykorn:
        raykorn.up()
        print(f"{title:42}", spread([rate(raykorn) for _ in range(RUNS)], "tasks/s"))


def beside_a_listing() -> None:
    """`jobs --all --json` lists the tasks of the earlier runs, again and again."""
    with scratch_cluster(CONFIG) as raykorn, ThreadPoolExecutor() as threads:

        def rate_while_listing() -> float:
            run = threads.submit(rate, raykorn)
            while not run.done():
                raykorn("jobs", "--all")
            return run.result()

        raykorn.up()
        client = raykorn.client()
        for id in [client.submit(["true"], count=1000) for _ in range(LISTED_JOBS)]:
            client.wait(id)
        print(f"beside a full listing of {LISTED_JOBS} jobs of 1,000 tasks")
        compare("tasks/s", RUNS, {"with it": rate_while_listing, "alone": lambda: rate(raykorn)})
        print("  restarts:", sum(actor["restarts"] for actor in raykorn("status")["actors"]))


def main() -> None:
    measure("every task traced")
    with Postgres() as server:
        journal = with_password(server.new_database())
        measure("the same, with the journal in PostgreSQL", f"{CONFIG}\njournal: {journal}")
    with socket.socket() as closed_port:  # bound, and not listening
        closed_port.bind(("127.0.0.1", 0))
        endpoint = "http://{}:{}".format(*closed_port.getsockname())
        measure("the same, to a collector that is down", OTEL_EXPORTER_OTLP_ENDPOINT=endpoint)
    measure("1% traced", OTEL_TRACES_SAMPLER="traceidratio", OTEL_TRACES_SAMPLER_ARG="0.01")
    beside_a_listing()


if __name__ == "__main__":
    main()
