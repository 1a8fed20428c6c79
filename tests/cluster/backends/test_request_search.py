"""`RequestSearch`, judged by the scheduler of Ray's own autoscaler."""

from collections import Counter
from unittest.mock import Mock, patch

import pytest
from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.utils import ResourceRequestUtil
from ray.core.generated.autoscaler_pb2 import ClusterResourceConstraint

from raykorn.cluster.backends.ray import autoscaler
from raykorn.cluster.backends.ray.nodes import to_ray
from raykorn.cluster.backends.ray.request_search import HOLD, RequestSearch
from raykorn.protocol.messages import Demand
from raykorn.protocol.resources import CPU, GPU, MEMORY

DEFAULT_MEMORY, GIB = 128 * 2**20, 2**30
CPU_NODES = NodeTypeConfig("cpu", 0, 10, resources={"CPU": 8, "memory": 32 * GIB})
GPU_NODES = NodeTypeConfig("gpu", 0, 2, resources={"GPU": 4, "memory": 32 * GIB})


def tasks(count, cpus=1, gpus=0, memory=DEFAULT_MEMORY, **fields):
    resources = {CPU: 1000 * cpus, GPU: 1000 * gpus, MEMORY: memory}
    return Demand({name: n for name, n in resources.items() if n}, count, {}, **fields)


class Rounds:
    """Shows demand to an autoscaler whose cluster stays empty."""

    def __init__(self, *node_types):
        self.node_types = {node_type.name: node_type for node_type in node_types}
        self.search, self.accepted, self.now = RequestSearch(DEFAULT_MEMORY), None, 0.0
        self.refusals = 0

    def run(self, rounds, *demands):
        """Returns the nodes that the last round would launch."""
        for _ in range(rounds):
            request = self.search.next_request(list(demands), self.accepted, self.now)
            assert self.search.next_request(list(demands), None, self.now) == request
            bundles = [to_ray(dict(bundle.resources)) for bundle in request.elements()]
            counted = ResourceRequestUtil.group_by_count(map(ResourceRequestUtil.make, bundles))
            constraints = [ClusterResourceConstraint(resource_requests=counted)]
            reply = ResourceDemandScheduler().schedule(
                SchedulingRequest(True, self.node_types, cluster_resource_constraints=constraints)
            )
            self.accepted = not reply.infeasible_cluster_resource_constraints
            self.refusals += not self.accepted
        return Counter({launch.instance_type: launch.count for launch in reply.to_launch})


def test_a_backlog_that_fits_is_asked_for_at_once():
    assert Rounds(CPU_NODES).run(1, tasks(17)) == {"cpu": 3}


def test_a_backlog_above_the_maximum_scales_to_the_maximum():
    assert Rounds(CPU_NODES).run(15, tasks(1000)) == {"cpu": 10}


def test_a_node_type_that_declares_no_memory_scales_from_zero():
    assert Rounds(NodeTypeConfig("cpu", 0, 10, resources={"CPU": 8})).run(2, tasks(9)) == {"cpu": 2}


def test_oversized_jobs_and_a_full_node_type_hold_up_no_other_work():
    oversized = [tasks(3, cpus=cpus) for cpus in range(64, 100)]
    assert Rounds(CPU_NODES).run(12, *oversized, tasks(9)) == {"cpu": 2}
    both = Rounds(CPU_NODES, GPU_NODES).run(15, tasks(200), tasks(5, cpus=0, gpus=1))
    assert both == {"cpu": 10, "gpu": 2}


def test_no_node_starts_for_a_gang_that_can_never_have_them_all():
    gangs = tasks(81, gang="large"), tasks(9, gang="small")
    assert Rounds(CPU_NODES).run(6, *gangs) == {"cpu": 2}


def test_a_cluster_at_its_maximum_is_asked_again_only_after_a_while_or_for_other_work():
    rounds, full = Rounds(CPU_NODES, GPU_NODES), (tasks(10, cpus=8, running=True), tasks(200))
    rounds.run(10, *full)
    assert rounds.refusals == 3
    rounds.now += HOLD
    rounds.run(10, *full)
    assert rounds.refusals == 6
    assert rounds.run(4, *full, tasks(1, cpus=0, gpus=1))["gpu"] == 1


def test_work_on_a_node_that_the_autoscaler_does_not_manage_holds_up_no_other():
    on_a_node_joined_by_hand = tasks(1, gpus=1, running=True)
    assert Rounds(CPU_NODES).run(4, tasks(40), on_a_node_joined_by_hand) == {"cpu": 5}


def test_a_search_ends_when_its_work_is_cancelled():
    rounds = Rounds(CPU_NODES)
    rounds.run(4, tasks(1000))
    assert rounds.run(1, tasks(3)) == {"cpu": 1}
    assert rounds.run(1) == {}


def test_a_failed_write_does_not_make_our_request_someone_elses(monkeypatch):
    stored, theirs = {}, ({"CPU": 7}, {})
    requested = [theirs]

    def write(request):
        requested[:] = map(tuple, request)

    ray = Mock(kv_get=stored.get, kv_put=stored.__setitem__, requested_resources=requested.copy)
    ray.request_resources = write
    monkeypatch.setattr(autoscaler, "private", ray)
    ours = autoscaler.Autoscaler("cluster", DEFAULT_MEMORY)
    ours.show([tasks(4)])
    assert len(requested) == 5
    failing = patch.object(ray, "request_resources", side_effect=TimeoutError)
    with failing, pytest.raises(TimeoutError):
        ours.show([tasks(5)])
    autoscaler.withdraw_request("cluster")
    assert requested == [theirs]
