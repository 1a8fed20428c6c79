"""A program's own placement groups mean inside its grant what they mean on Ray."""

import os
import signal

import pytest

from tests.cluster.node.ray_programs import answer, program
from tests.cluster.ray_observer import RayObserver
from tests.support import alive, eventually, read

pytestmark = pytest.mark.ray


def test_bundles_have_their_own_devices_and_bound_their_work(running):
    text = """
        device = lambda: (os.environ["CUDA_VISIBLE_DEVICES"], *map(str, ray.get_gpu_ids()))
        group = placement_group([{"CPU": 1, "GPU": 1}] * 2)
        half = lambda n: inside(group, n, num_cpus=0, num_gpus=0.5)
        actors = [Actor.options(**half(n)).remote() for n in (0, 1)]
        of_actors = ray.get([actor.run.remote(device) for actor in actors])
        assert ray.get([task.options(**half(n)).remote(device) for n in (0, 1)]) == of_actors
        assert ray.get(task.options(**inside(group)).remote(device)) == ("",)

        # The group holds the whole grant, and an actor holds the CPU of bundle 0.
        outside = task.remote()
        holder = Actor.options(**inside(group, 0, num_cpus=1)).remote()
        assert ray.get(holder.run.remote(get_current_placement_group)) == group
        behind = task.options(**inside(group, 0)).remote()
        whole_gpu = task.options(**inside(group, 1, num_gpus=1)).remote(device)
        def alone():
            os.mkdir("busy")
            sum(range(3_000_000))
            os.rmdir("busy")
        ray.get([task.options(**inside(group)).remote(alone) for _ in range(6)])
        assert ray.wait([outside, behind, whole_gpu], timeout=0)[0] == []
        del holder
        ray.kill(actors[1])
        assert ray.get([behind, whole_gpu])[1] == of_actors[1]

        # A blocked parent lends its CPU to the child that it has captured.
        child = lambda: ray.get(task.remote(get_current_placement_group))
        holder = Actor.options(**inside(group, 1, num_cpus=1)).remote()
        ray.get(holder.run.remote())
        assert ray.get(task.options(**inside(group, 0, capture=True)).remote(child)) == group

        bad = [inside(group, 2), inside(group, -2), inside(group, 0, num_cpus=2)]
        errors = [repr(error_of(task.options(**options).remote)) for options in bad]
        late = task.options(**inside(group, 1)).remote()
        ray.util.remove_placement_group(group)
        ray.get(outside)
        errors += [repr(error_of(lambda: ray.get(r))) for r in (late, holder.run.remote())]
        print("=", json.dumps([of_actors, errors, placement_group_table(group)["state"]]))
    """
    devices, errors, state = answer(running, "--cpu", 2, "--gpu", 2, *program(running, text))
    assert (sorted(devices), state) == ([["0", "0"], ["1", "1"]], "REMOVED")
    expected = ["index 2 is invalid", "index -2 is invalid", "cannot fit", "Removed", "ActorDied"]
    for words, error in zip(expected, errors, strict=True):
        assert words in error


@pytest.mark.long
def test_every_kind_of_task_takes_its_turn_and_removal_ends_those_that_run(running):
    text = """
        group = placement_group([{"CPU": 1}, {"CPU": 0.5, "GPU": 2}], name="mine")
        assert "already exists" in str(error_of(lambda: placement_group([{"CPU": 1}], name="mine")))
        assert "cannot fit" in str(error_of(task.options(**inside(group, 1)).remote))
        first = inside(group, 0)

        @ray.remote(**first)
        def numbers():
            for number in range(3):
                yield number
        assert ray.get(list(numbers.remote())) == [0, 1, 2]
        assert ray.get(task.options(**first, num_returns=2).remote(lambda: (1, 2))) == [1, 2]
        assert task.options(**first, num_returns=0).remote(lambda: None) is None
        assert error_of(lambda: task.options(**first).remote(1, 2)).__class__ is TypeError
        def dies_once():
            if not os.path.exists("died"):
                os.mkdir("died")
                os._exit(1)
            return ray.get_runtime_context().get_assigned_resources()
        assert ray.get(task.options(**first).remote(dies_once)) == {"CPU": 1}

        # A task that waits for its argument leaves the bundle to the task that makes it.
        maker = task.remote(lambda: ray.get(task.options(**first).remote(lambda: where)))
        assert ray.get(task.options(**first).remote(maker)) == "mine"
        child = lambda: ray.get(task.options(num_cpus=0).remote(get_current_placement_group))
        assert ray.get(task.options(**first).remote(child)) != group
        from ray.util.placement_group import PlacementGroup
        by_id = PlacementGroup(group.id)
        assert ray.get(task.options(placement_group=by_id).remote()) == "mine"

        one_gpu = inside(group, 1, num_cpus=0, num_gpus=1, max_restarts=1, max_task_retries=-1)
        named = Actor.options(**one_gpu, name="one", get_if_exists=True)
        actors = [named.remote(), named.remote(), Actor.options(**one_gpu).remote()]
        gpus = lambda: ray.get([actor.run.remote(ray.get_gpu_ids) for actor in actors])
        before = gpus()
        ray.kill(actors[0], no_restart=False)
        assert before == gpus() and before[0] == before[1] != before[2]

        def stay():
            os.mkdir("started")
            time.sleep(600)
        stays = task.options(**first).remote(stay)
        queued = task.options(**first).remote()
        ray.cancel(queued)
        while not os.path.exists("started"):
            ray.wait([stays], timeout=0.05)
        assert group.id.hex() in placement_group_table()
        ray.util.remove_placement_group(group)
        assert error_of(lambda: ray.get(stays)) and not group.wait(1)
        print("=", json.dumps(placement_group([{"CPU": 3, "GPU": 2}], name="mine").wait(240)))
    """
    assert answer(running, "--cpu", 3, "--gpu", 2, *program(running, text))


@pytest.mark.long
def test_a_group_goes_where_other_work_leaves_room_and_any_bundle_means_any_node(running):
    text = """
        node = lambda: ray.get_runtime_context().get_node_id()
        other = Actor.options(num_cpus=2).remote()
        taken = ray.get(other.run.remote(node))
        beside = placement_group([{"CPU": 2}])
        assert ray.get(task.options(**inside(beside)).remote(node)) != taken
        wide = placement_group([{"CPU": 2}] * 2)
        actors = [Actor.options(**inside(wide, num_cpus=2)).remote() for _ in range(2)]
        ray.util.remove_placement_group(beside)
        assert not wide.wait(1)
        ray.kill(other)
        nodes = ray.get([actor.run.remote(node) for actor in actors])
        print("=", json.dumps([nodes, placement_group_table(wide)["bundles_to_node_id"]]))
    """
    nodes, table = answer(running, "--cpu", 2, "--bundles", 2, *program(running, text))
    assert (len(set(nodes)), set(nodes)) == (2, set(table.values()))


@pytest.mark.long
def test_a_killed_program_leaves_nothing_of_its_groups_and_they_are_never_foreign_work(running):
    text = """
        group = placement_group([{"CPU": 1, "GPU": 1}], lifetime="detached")
        actor = Actor.options(**inside(group, num_gpus=1, lifetime="detached")).remote()
        print(os.getpid(), ray.get(actor.run.remote(os.getpid)), file=open("pids", "w"), flush=True)
        time.sleep(600)
    """
    job = running.run("submit", "--gpu", 1, *program(running, text)).stdout.strip()
    driver, actor = eventually(lambda: read(running.folder / "pids").split())
    running.audit()
    assert [node["foreign"] for node in running.get("/nodes")] == [{}, {}]
    os.kill(int(driver), signal.SIGKILL)
    running.wait(job, state="failed")
    eventually(lambda: not alive(actor))
    ours = ("ray::Holder", "ray::Allocator")
    eventually(lambda: not any(line.startswith(ours) for line in running.command_lines()))
    with RayObserver(running) as ray:
        eventually(lambda: ray.groups() == [])
