"""`--ray`, with real programs on a two-node cluster."""

import pytest

from tests.cluster.node.ray_programs import answer, program
from tests.cluster.ray_observer import RayObserver
from tests.support import alive, eventually, read

pytestmark = pytest.mark.ray


def test_no_way_of_placing_work_leaves_the_grant(running):
    text = """
        hook = lambda: os.environ.update(HOOK="ran")
        ray.init(num_cpus=64, runtime_env={"worker_process_setup_hook": hook})
        here = ray.get_runtime_context().get_node_id()
        own = placement_group([{"CPU": 1}])
        strategies = [None, "DEFAULT", "SPREAD", NodeAffinitySchedulingStrategy(here, soft=False),
                      PlacementGroupSchedulingStrategy(own)]
        found = [ray.get(task.options(scheduling_strategy=s).remote()) for s in strategies]
        ray.util.remove_placement_group(own)
        nested = lambda: ray.get(task.options(scheduling_strategy="SPREAD").remote())
        actor, names = Actor.remote(), ("HOOK", "WORD", "CUDA_VISIBLE_DEVICES")
        found += ray.get([task.remote(nested), actor.run.remote(), actor.run.remote(nested)])
        seen = ray.get(task.remote(lambda: [os.environ[name] for name in names]))
        print("=", json.dumps([found, seen, ray.cluster_resources()["CPU"]]))
    """
    found, seen, cpus = answer(running, "--cpu", 2, "--env", "WORD=hi", *program(running, text))
    assert (len(found), len(set(found)), found[0][:8]) == (8, 1, "raykorn-")
    assert (seen, cpus) == (["ran", "hi", ""], 2)


@pytest.mark.long
def test_a_programs_own_groups_take_turns_within_the_grant_across_nodes(running):
    text = """
        spread = placement_group([{"CPU": 2}] * 2, "STRICT_SPREAD", name="mine")
        second = placement_group([{"CPU": 1}])
        assert ray.get(spread.ready()) == spread == ray.util.get_placement_group("mine")
        bundles = [PlacementGroupSchedulingStrategy(spread, n) for n in (0, 1)]
        inside = [Actor.options(num_cpus=2, scheduling_strategy=b).remote() for b in bundles]
        node = lambda: ray.get_runtime_context().get_node_id()
        nodes = ray.get([actor.run.remote(node) for actor in inside])
        states = [placement_group_table(group)["state"] for group in (spread, second)]
        ray.util.remove_placement_group(spread)
        ray.get(task.options(scheduling_strategy=PlacementGroupSchedulingStrategy(second)).remote())
        try:
            placement_group([{"CPU": 3}])
        except ValueError as error:
            print("=", json.dumps([len(set(nodes)), states, str(error)]))
    """
    nodes, states, error = answer(running, "--cpu", 2, "--bundles", 2, *program(running, text))
    assert (nodes, states) == (2, ["CREATED", "PENDING"])
    assert "does not fit this Raykorn job's 2 x" in error


@pytest.mark.long
def test_workers_get_the_working_directory_and_only_the_granted_gpus(running, tmp_path):
    (tmp_path / "helper.py").write_text(
        "import os; gpus = lambda: os.environ['CUDA_VISIBLE_DEVICES']"
    )
    text = """
        def gpus():
            import helper
            return helper.gpus()
        print("=", json.dumps(ray.get(task.options(num_gpus=1).remote(gpus))))
    """
    holder, _ = running.hold("gpu", gpu=1)
    seen = answer(running, "--gpu", 1, "--working-dir", tmp_path, *program(running, text))
    assert {int(seen), *running.job(holder)["tasks"][0]["gpus"]} == {0, 1}


@pytest.mark.parametrize("how", ["cancel", pytest.param("preempt", marks=pytest.mark.long)])
def test_ending_a_program_ends_its_tasks_and_even_its_detached_actors(running, how):
    pids = running.folder / f"{how}.pids"
    text = f"""
        def stay():
            print(os.getpid(), file=open({str(pids)!r}, "a"), flush=True)
            time.sleep(600)
        ray.init(namespace="users")
        forever = dict(lifetime="detached", max_restarts=-1)
        detached = Actor.options(name="keeper", num_cpus=0, **forever).remote()
        ray.get([detached.run.remote(stay), task.remote(stay)])
    """
    job = running.run("submit", "--cpu", 3, "--bundles", 2, *program(running, text)).stdout.strip()
    eventually(lambda: len(read(pids).split()) == 2)
    first = read(pids).split()
    if how == "cancel":
        running.cancel(job)
    else:
        running.hold("owner", queue="root.owner")
        assert "preempted by" in running.job(job)["reason"]
    eventually(lambda: not any(map(alive, first)))
    with RayObserver(running) as ray:
        assert "keeper" not in [actor["name"] for actor in ray.actors()]


def test_a_program_that_cannot_be_confined_does_not_run(running):
    *_, python, path = program(running, "ray.init()")
    script = f"PYTHONPATH=src {python} {path} 2>&1"
    result = running.run("run", "--ray", "sh", "-c", script, status=1)
    assert "write PYTHONPATH=yours:$PYTHONPATH" in result.stdout


@pytest.mark.long
def test_workers_have_the_programs_folder_and_variables_and_groups_go_with_their_owners(running):
    text = """
        os.environ["LATE"] = "set"
        del os.environ["GONE"]
        seen = ray.get(task.remote(lambda: [os.getcwd(), os.environ["LATE"]]))
        owner = Actor.options(num_cpus=0).remote()
        assert ray.get(owner.run.remote(lambda: placement_group([{"CPU": 1}]).wait(240)))
        second = placement_group([{"CPU": 1}])
        early = task.options(scheduling_strategy=PlacementGroupSchedulingStrategy(second)).remote()
        ray.kill(owner)
        ray.get([second.ready(), early])
        print("=", json.dumps(seen))
    """
    assert answer(running, "--env", "GONE=1", *program(running, text)) == [
        str(running.folder),
        "set",
    ]


def test_neither_a_driver_nor_its_workers_inherit_a_token(running):
    text = """
        token = lambda: os.environ.get("RAYKORN_TOKEN")
        print("=", json.dumps([token(), ray.get(task.remote(token))]))
    """
    running.env["RAYKORN_TOKEN"] = running.state.token.read_text()
    assert answer(running, *program(running, text)) == [None, None]
