"""The pod shim's work, counted in lines of Python run, on a small cluster and on a larger one."""

import sys
from contextlib import closing, contextmanager

import pytest

from raykorn.actors.placeholders import pods as placeholder_pods
from raykorn.actors.runtime import link
from raykorn.actors.shim.pods import machine
from tests.actors.shim import pod_workloads
from tests.actors.shim.pod_rig import PodRig
from tests.actors.shim.pod_workloads import BURSTS, PER_EVENT

SMALL, LARGE = 20, 120


def lines_in_each_turn(workload, pods):
    turns = []

    def count(frame, event, argument):
        turns[-1] += 1
        return count

    @contextmanager
    def counted():
        turns.append(0)
        before = sys.gettrace()
        sys.settrace(count)
        try:
            yield
        finally:
            sys.settrace(before)

    rig = PodRig()
    with closing(rig.journal):
        run = workload(rig, pods)
        rig.meter = counted
        run()
    return turns


@pytest.mark.parametrize("workload", PER_EVENT)
def test_an_event_costs_the_same_in_a_larger_cluster(workload, monkeypatch):
    monkeypatch.setattr(pod_workloads, "EVENTS", 4)
    small, large = (sum(lines_in_each_turn(workload, pods)) for pods in (SMALL, LARGE))
    assert large - small < LARGE - SMALL  # less than one line for each further pod


@pytest.mark.parametrize("workload", BURSTS)
def test_a_larger_burst_takes_more_turns_and_no_longer_ones(workload, monkeypatch):
    monkeypatch.setattr(machine, "STEPS_PER_TURN", 10)
    monkeypatch.setattr(placeholder_pods, "PODS_PER_TURN", 10)
    monkeypatch.setattr(link, "BATCH_SIZE", 5)  # these two bound what a turn can receive
    monkeypatch.setattr(link, "WINDOW", 4)
    small, large = (lines_in_each_turn(workload, pods) for pods in (SMALL, LARGE))
    assert len(large) > 2 * len(small)
    assert max(large) < 2 * max(small)
    assert sum(large) < 1.1 * sum(small) * LARGE / SMALL
