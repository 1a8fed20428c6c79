"""Serve, Data and Jupyter under `--ray`, on two nodes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.node.ray_programs import PRELUDE, answer, program
from tests.support import need, need_module, read

pytestmark = [pytest.mark.ray, pytest.mark.long]

LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "--"]


def test_each_job_has_a_serve_of_its_own_which_ends_with_it(tmp_path):
    need_module("aiohttp")
    need("unshare")
    need("ip")
    script = [sys.executable, "-m", "tests.cluster.node.serve_jobs", tmp_path]
    assert subprocess.call([*LOOPBACK_ONLY, *script], cwd=Path(__file__).parents[3]) == 0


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
