"""Runs Serve in two jobs, on a cluster of its own, in the folder that is its argument.

A replica listens on every interface, so run this in a network namespace that has only loopback.
"""

import json
import sys
from pathlib import Path

from tests.cluster.conftest import NODES
from tests.cluster.live import Cluster
from tests.cluster.node.ray_programs import program
from tests.cluster.ray_observer import RayObserver
from tests.support import eventually, fetch, read, reserved_port

SERVE = """
    import sys
    from ray import serve
    name, port = sys.argv[1], int(sys.argv[2])

    @serve.deployment(**json.loads(sys.argv[3]))
    class Echo:
        def __call__(self, request):
            return [name, ray.get_runtime_context().get_node_id()]

    serve.start(http_options={"host": "127.0.0.1", "port": port})
    handle = serve.run(Echo.bind(), name=name, route_prefix=f"/{name}")
    found = [handle.remote(None).result()[0], list(serve.status().applications)]
    with open(os.path.join(os.path.dirname(__file__), name), "w") as file:
        print(json.dumps(found), file=file)
    time.sleep(600)
"""


def serve_in_two_jobs(running):
    def start(name, deployment, *flags):
        port = reserved_port()
        command = (*program(running, SERVE), name, port, json.dumps(deployment))
        job = running.run("submit", *flags, *command).stdout.strip()
        eventually(lambda: read(running.folder / name) or running.job(job)["finished"])
        assert read(running.folder / name) == json.dumps([name, [name]]) + "\n"
        return f"http://127.0.0.1:{port}/{name}"

    wide = {"num_replicas": 2, "ray_actor_options": {"num_cpus": 2}}
    first_url = start("first", wide, "--cpu", 2, "--bundles", 2)
    upload = running.folder / "upload"
    upload.mkdir()
    (upload / "model").touch()
    in_group = {"placement_group_bundles": [{"CPU": 1}]}
    second_url = start("second", in_group, "--working-dir", upload)
    assert (fetch(first_url)[0], fetch(second_url)[0]) == ("first", "second")
    nodes = set()
    eventually(lambda: nodes.add(fetch(first_url)[1]) or len(nodes) == 2)
    assert [node["foreign"] for node in running.get("/nodes")] == [{}, {}]

    running.cancel_all()
    eventually(lambda: fetch(first_url) is None and fetch(second_url) is None)
    eventually(lambda: not any("ray::Serve" in line for line in running.command_lines()))
    with RayObserver(running) as ray:
        assert [actor for actor in ray.actors() if "SERVE" in actor["name"]] == []
        assert (
            ray("len(ray.experimental.internal_kv._internal_kv_list('', namespace='serve'))") == 0
        )


if __name__ == "__main__":
    with Cluster(Path(sys.argv[1])) as cluster:
        cluster.configure(NODES)
        cluster.up()
        serve_in_two_jobs(cluster)
        cluster.audit()
