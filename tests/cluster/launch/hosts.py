"""A Ray cluster on three hosts, a database on a fourth, and schedulers that join them."""

import shutil
from contextlib import ExitStack, contextmanager
from itertools import count

from examples.plain_ray import PlainRay
from tests.cluster.live import Cluster
from tests.cluster.network import Network
from tests.postgres import PASSWORD, Postgres
from tests.support import eventually

FENCE_AFTER = 20
WORKERS = ("near", "far")
RAY_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # each node listens on its host's address
    # Ray gives up on a silent node after about 16 s, which is before that is fenced.
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_health_check_failure_threshold": "4",
}


class Hosts:
    """The test itself runs on the database's host."""

    def __init__(self, stack):
        self.network = stack.enter_context(Network("head", *WORKERS))
        with self.network.switch.entered():
            self.postgres = stack.enter_context(Postgres(self.network.switch.address))
        self.ray = stack.enter_context(PlainRay(**RAY_SETTINGS))
        self.nodes = {}  # the name of each host's latest Ray node
        self._numbers = count()

    def __getitem__(self, name):
        return self.network.hosts[name]

    def boot(self, name):
        """Start the host's Ray node, in place of any that it had."""
        if name in self.nodes:
            self.ray.kill(self.nodes[name])
        node = self.nodes[name] = f"{name}{next(self._numbers)}"
        options = {"node_ip_address": self[name].address, "labels": {"host": name}}
        with self[name].entered():
            self.ray.add(node, 0 if name == "head" else 4, **options)

    def raylet(self, name):
        return next((p for p in self.ray.processes(self.nodes[name]) if p.name() == "raylet"), None)

    def boot_missing(self):
        for name in ("head", *WORKERS):
            if name not in self.nodes or not self.raylet(name):
                self.boot(name)

    def replace_ray(self):
        """A new cluster, whose head has another port."""
        self.ray.kill("")
        self.ray.address = ""
        self.boot_missing()

    @contextmanager
    def scheduler(self, name, folder, journal=""):
        """One that is not up yet, whose commands run on that host. Tasks run in `folder`."""
        with ExitStack() as stack:
            cluster = Cluster(folder, folder / f"state-{name}")
            cluster.env |= self.ray.env | {"PGPASSWORD": PASSWORD}
            cluster.url = f"http://{self[name].address}:9080"
            spawn = cluster.spawn

            def spawn_there(*arguments, **options):
                (folder / "ray-config.yaml").write_text(
                    f"ray: {{address: '{self.ray.address}', fence_after: {FENCE_AFTER}s}}\n"
                    f"api: {{host: {self[name].address}, port: 9080, allow_plaintext: true}}\n"
                    f"queues: queues.yaml\njournal: '{journal}'\n"
                )
                with self[name].entered():
                    return spawn(*arguments, **options)

            cluster.spawn = spawn_there
            yield stack.enter_context(cluster)


def lose_machine(cluster):
    """Its scheduler dies with no chance to do anything, and its disk is gone."""
    cluster.kill_everything()
    delete_folder(cluster)


def delete_folder(cluster):
    """Its last processes may still be writing there."""
    shutil.rmtree(cluster.state.path.rename(cluster.folder / "deleted"), ignore_errors=True)


def wait_until_leading(cluster):
    eventually(
        lambda: all(actor["state"] == "running" for actor in cluster.get("/status")["actors"])
    )
