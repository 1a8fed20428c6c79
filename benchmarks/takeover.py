"""How soon a job starts again after the leader is lost, and after its database has restarted."""

import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from figures import spread
from scratch import Raykorn, scratch_cluster

from raykorn.cluster import Client, Unavailable

sys.path.append(str(Path(__file__).parents[1]))
from examples.plain_ray import PlainRay
from tests.postgres import Postgres, with_password

RUNS = 3
LOAD_FOR = 5.0


@contextmanager
def under_load(client: Client) -> Iterator[None]:
    """Twenty jobs a second. Each that was acknowledged must succeed."""
    acknowledged, is_over = [], threading.Event()

    def submit() -> None:
        while not is_over.wait(0.05):
            with suppress(Unavailable):
                acknowledged.append(client.submit(["sleep", "0.2"], cpu=0.1, count=5))

    (thread := threading.Thread(target=submit)).start()
    try:
        time.sleep(LOAD_FOR)
        yield
        time.sleep(LOAD_FOR)
    finally:
        is_over.set()
        thread.join()
    assert {client.wait(id, 300).state for id in acknowledged} == {"succeeded"}


def next_start(client: Client) -> float:
    while True:
        with suppress(Unavailable):
            return client.wait(client.submit(["true"], cpu=0.1, priority=1), 120).started
        time.sleep(0.05)


def takeover(config: str, env: dict[str, str]) -> float:
    with scratch_cluster(config, env) as leader, scratch_cluster(config, env) as standby:
        status = leader.up()
        urls = [
            status["api_url"],
            standby("up", "--config", "ray-config.yaml", "--standby")["api_url"],
        ]
        client = Client(",".join(urls), (leader.folder / "state" / "token").read_text())
        with under_load(client):
            os.kill(status["supervisor_pid"], signal.SIGKILL)
            killed = time.time()
            shutil.rmtree(leader.folder / "state", ignore_errors=True)
            seconds = next_start(client) - killed
        standby("audit")
        return seconds


def restart(raykorn: Raykorn, server: Postgres) -> float:
    with under_load(client := raykorn.client()):
        server.crash()
        time.sleep(15)
        server.start()
        back = time.time()
        seconds = next_start(client) - back
    raykorn("audit")
    return seconds


def main() -> None:
    with Postgres() as server, PlainRay() as ray:
        ray.add("head", 0)
        ray.add("worker", 8)

        def config(of_ray: str) -> str:
            return f"ray: {of_ray}\njournal: {with_password(server.new_database())}"

        joined, local = (
            f"{{address: '{ray.address}'}}",
            "{fence_after: 10s, nodes: [{name: a, resources: {cpu: 8}}]}",
        )
        seconds = [takeover(config(joined), ray.env) for _ in range(RUNS)]
        print("a standby on the leader's Ray cluster", spread(seconds, "s"))
        with scratch_cluster(config(joined), ray.env) as raykorn:
            raykorn.up()
            seconds = [restart(raykorn, server) for _ in range(RUNS)]
        print("after 15 s without the database     ", spread(seconds, "s"))
        ray.kill("")
        seconds = [takeover(config(local), {}) for _ in range(RUNS)]
        print("a standby that starts Ray itself    ", spread(seconds, "s"))


if __name__ == "__main__":
    main()
