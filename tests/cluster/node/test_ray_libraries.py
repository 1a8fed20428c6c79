"""Serve, Data and Jupyter under `--ray`, on two nodes."""

import json

import pytest

from tests.cluster.node.ray_programs import PRELUDE, answer, program
from tests.cluster.ray_observer import RayObserver
from tests.support import eventually, fetch, free_port, need_module, read

pytestmark = [pytest.mark.ray, pytest.mark.long]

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
    print(json.dumps(found), file=open(name, "w"), flush=True)
    time.sleep(600)
"""


def test_each_job_has_a_serve_of_its_own_which_ends_with_it(running):
    need_module("aiohttp")

    def start(name, deployment, *flags):
        port = free_port()
        command = (*program(running, SERVE), name, port, json.dumps(deployment))
        job = running.run("submit", *flags, *command).stdout.strip()
        eventually(lambda: read(running.folder / name) or running.job(job)["finished"])
        assert read(running.folder / name) == json.dumps([name, [name]]) + "\n"
        return job, f"http://127.0.0.1:{port}/{name}"

    wide = {"num_replicas": 2, "ray_actor_options": {"num_cpus": 2}}
    _, first_url = start("first", wide, "--cpu", 2, "--bundles", 2)
    _, second_url = start("second", {"placement_group_bundles": [{"CPU": 1}]})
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


def test_data_reads_maps_with_actors_and_sorts_on_both_nodes(running):
    need_module("pyarrow")
    need_module("pandas")
    text = """
        class Square:
            def __call__(self, batch):
                return {"id": batch["id"] ** 2, "group": [where()] * len(batch["id"])}
        ray.data.range(100, override_num_blocks=8).write_parquet(os.path.abspath("numbers"))
        numbers = ray.data.read_parquet(os.path.abspath("numbers"))
        pool = ray.data.ActorPoolStrategy(size=2)
        squares = numbers.map_batches(Square, compute=pool, num_cpus=1)
        rows = squares.materialize().sort("id").take_all()
        nodes = [node for node in ray.nodes() if node["Resources"].get("CPU")]
        groups = list({row["group"] for row in rows})
        print("=", json.dumps([[int(row["id"]) for row in rows], groups, len(nodes)]))
    """
    squares, (group,), nodes = answer(running, "--cpu", 2, "--bundles", 2, *program(running, text))
    assert (squares, group[:8], nodes) == ([n * n for n in range(100)], "raykorn-", 2)


def test_a_jupyter_kernel_runs_tasks_on_both_nodes_and_can_connect_again(running):
    need_module("ipykernel")
    both_nodes = """
group = placement_group([{"CPU": 2}] * 2)
look = lambda: (ray.get_runtime_context().get_node_id(), where()[:8])
seen += ray.get([task.options(**inside(group, n)).remote(look) for n in (0, 1)])
"""
    cells = [PRELUDE, "seen = []; ray.init()", both_nodes, "ray.shutdown(); ray.init()", both_nodes]
    cells.append("json.dump(seen, file := open('seen', 'w')); file.close()")
    text = f"""
        from jupyter_client.manager import run_kernel
        with run_kernel() as kernel:
            replies = [kernel.execute(cell, reply=True, timeout=120) for cell in {cells!r}]
        print("=", json.dumps([reply["content"].get("evalue") for reply in replies]))
    """
    errors = answer(running, "--cpu", 2, "--bundles", 2, *program(running, text))
    assert errors == [None] * len(cells)
    nodes, groups = zip(*json.loads(read(running.folder / "seen")), strict=True)
    assert (len(set(nodes)), groups) == (2, ("raykorn-",) * 4)
