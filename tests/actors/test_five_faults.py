"""The five YuniKorn faults that Raykorn exists to rule out, each over every order of its events.

Each has a twin that plants the fault by taking its protection out, and names the invariant that
must then be violated.
"""

import asyncio
from contextlib import contextmanager
from functools import partial
from itertools import permutations

import pytest

from raykorn.actors.core.partition import Partition
from raykorn.actors.core.scheduling.applications import Applications
from raykorn.actors.runtime.actor import Failpoint
from raykorn.actors.runtime.lifecycle import Lifecycle
from raykorn.actors.runtime.link import Link
from raykorn.actors.shim.jobs.attempts import Attempts
from raykorn.actors.shim.jobs.controller import JobController
from raykorn.cluster.tools.simulator.invariants import Invariant, Violation
from raykorn.protocol import messages as m
from raykorn.protocol.actor_calls import LifecycleState, StopReport
from raykorn.protocol.jobs import FINAL
from tests.actors.in_process import KINDS, Four
from tests.actors.rig import Rig, every_order


@contextmanager
def checking(invariant):
    """The assertions in this block are checks of this invariant."""
    try:
        yield
    except AssertionError as error:
        raise Violation(invariant, str(error)) from error


@contextmanager
def caught_by(invariant, match=None):
    """This block must violate this invariant. Any other failure fails the test."""
    with pytest.raises(Violation, match=match) as caught:
        yield
    assert caught.value.invariant is invariant, str(caught.value)


def test_a_release_that_crosses_its_allocation_gives_the_resources_back():
    """YUNIKORN-677"""

    def prepare():
        rig = Rig(nodes=[("n1", 1)])
        rig.submit(count=2)  # the first task keeps the job alive; the second waits
        rig.settle()
        return rig, [partial(rig.boot, "n2", 1), partial(rig.cancel, 1, 1)]

    crossings = 0
    for rig in every_order(prepare):
        with checking(Invariant.NOTHING_LEFT):
            assert rig.core.nodes.by_name["n2"].free["vcore"] == 1000
            assert rig.core.tree.by_path["root.q"].used["vcore"] == 1000
        assert rig.running == ["job-1.0.1"]
        granted = "job-1.1.1" in [grant.key for grant in rig.messages(m.Granted)]
        crossings += granted and not rig.task(1, 1).node
    assert crossings, "no order had the shim release before it heard of the grant"


def test_without_one_record_for_ask_and_allocation_it_leaks(monkeypatch):
    handle = Partition.handle

    def release_asks_only(self, message, now):
        request = isinstance(message, m.Release) and self.state.requests.get(message.key)
        if not (request and request.granted):
            handle(self, message, now)

    monkeypatch.setattr(Partition, "handle", release_asks_only)
    with caught_by(Invariant.NOTHING_LEFT):
        test_a_release_that_crosses_its_allocation_gives_the_resources_back()


@pytest.mark.parametrize("ending", [(0,), (0, 1)], ids=["a survivor", "none left"])
def test_tasks_that_end_before_acceptance_leave_no_application_behind(ending):
    """YUNIKORN-3427 and 3089"""

    def prepare():
        rig = Rig(nodes=[])
        rig.submit(count=2)
        return rig, [partial(rig.cancel, 1, index) for index in ending]

    def check_journalled_results(rig):
        for job in rig.journal.jobs(finished=True):
            tasks = rig.journal.tasks(job.number, range(2))
            ended = sum(task.stage == "done" for task in tasks)
            assert (len(tasks), sum(job.results.values())) == (2, ended)
            assert (job.state in FINAL) == (ended == 2)

    for rig in every_order(prepare, check_journalled_results):
        rig.boot("n1", 2)
        rig.settle()
        if len(ending) == 2:
            with checking(Invariant.NOTHING_LEFT):
                assert (rig.shim.state.jobs, rig.core.apps) == ({}, {})
        else:
            assert rig.running == ["job-1.1.1"]
        assert "request-1" in rig.replies


def test_without_a_removal_before_acceptance_the_core_keeps_it(monkeypatch):
    send, accepted = Link.send, set()

    def remove_only_if_accepted(self, message, *rest):
        if isinstance(message, m.AddApp):
            accepted.clear()
        if not isinstance(message, m.RemoveApp) or accepted:
            send(self, message, *rest)

    monkeypatch.setattr(Link, "send", remove_only_if_accepted)
    monkeypatch.setattr(JobController, "_trace_submission", lambda *_: accepted.add(1))
    with caught_by(Invariant.NOTHING_LEFT):
        test_tasks_that_end_before_acceptance_leave_no_application_behind((0, 1))


ROTATIONS = [m.ACTORS[first:] + m.ACTORS[:first] for first in range(4)]  # each in each position
OTHER_ORDERS = [order for order in permutations(m.ACTORS) if order not in ROTATIONS]


@pytest.mark.parametrize(
    "orders",
    [
        pytest.param(ROTATIONS, id="rotations"),
        pytest.param(OTHER_ORDERS, id="other orders", marks=pytest.mark.long),
    ],
)
@pytest.mark.parametrize(("actor", "step"), [(k.name, step) for k in KINDS for step in k.steps])
def test_stop_releases_all_that_a_failed_start_acquired(tmp_path, actor, step, orders):
    """YUNIKORN-3368: in every order in which the four can begin."""

    async def start_in(order):
        four = Four(tmp_path, {actor: Failpoint(step, "fail")})
        await four.connect()
        starts = {name: asyncio.create_task(four.actors[name].start()) for name in order}
        with pytest.raises(Exception, match="a fault was injected"):
            await starts[actor]
        reports = await asyncio.gather(*(four.actors[name].stop() for name in order))
        await asyncio.gather(*starts.values(), return_exceptions=True)
        assert [report.failed for report in reports] == [{}] * 4
        with checking(Invariant.NOTHING_LEFT):
            assert four.leftovers() == []

    for order in orders:
        asyncio.run(start_in(order))


def test_stop_releases_all_at_every_instant_of_a_start(tmp_path):
    async def stop_after(ticks):
        four = Four(tmp_path, {})
        await four.connect()
        starts = [asyncio.create_task(actor.start()) for actor in four.actors.values()]
        for _ in range(ticks):
            await asyncio.sleep(0)
        states = {actor.lifecycle.state for actor in four.actors.values()}
        await asyncio.gather(*(actor.stop() for actor in four.actors.values()))
        await asyncio.gather(*starts, return_exceptions=True)
        assert four.leftovers() == []
        return states

    assert any(asyncio.run(stop_after(ticks)) == {LifecycleState.RUNNING} for ticks in range(500))


def test_a_stop_that_needs_a_running_loop_leaks(monkeypatch, tmp_path):
    release_all, skipped = Lifecycle._release_all, []

    async def only_if_it_ran(self, timeout):
        if not self.failure:
            return await release_all(self, timeout)
        skipped.append(self)
        return StopReport()

    monkeypatch.setattr(Lifecycle, "_release_all", only_if_it_ran)
    with caught_by(Invariant.NOTHING_LEFT, match="backend of shim"):
        test_stop_releases_all_that_a_failed_start_acquired(tmp_path, "shim", "backend", ROTATIONS)
    skipped[0]._starting = None  # so that what leaked can be released on another event loop
    assert "journal" in asyncio.run(release_all(skipped[0], 5)).released


def test_memory_follows_the_live_tasks_of_a_long_lived_job():
    """YUNIKORN-2467"""

    def finish(rig, key):
        rig.backend.timers.set(rig.backend.nodes["n1"].processes[key], rig.now)
        rig.backend.advance(rig.now)

    def prepare():
        rig = Rig(nodes=[("n1", 4)])
        rig.submit(count=4)
        rig.settle()
        return rig, [partial(finish, rig, f"job-1.{index}.1") for index in (1, 2, 3)]

    for rig in every_order(prepare):
        with checking(Invariant.NOTHING_LEFT):
            assert list(rig.core.requests) == list(rig.core.apps["job-1"].requests) == ["job-1.0.1"]
            assert list(rig.shim.state.attempts) == ["job-1.0.1"]
            assert list(rig.shim.state.tasks[1]) == [0]


def test_keeping_the_ask_of_a_finished_allocation_is_noticed(monkeypatch):
    end = Applications.end

    def keep_the_ask(self, request, *rest):
        end(self, request, *rest)
        request.granted, request.task_group = False, "kept"
        self._state.requests[request.key] = request.app.requests[request.key] = request

    monkeypatch.setattr(Applications, "end", keep_the_ask)
    with caught_by(Invariant.NOTHING_LEFT):
        test_memory_follows_the_live_tasks_of_a_long_lived_job()


def test_an_end_that_is_reported_twice_is_released_once():
    """YUNIKORN-229"""

    def prepare():
        rig = Rig()
        rig.submit(count=2)
        rig.settle()
        node = rig.backend.nodes["n1"]

        def report():
            if process := node.processes.get("job-1.1.1"):
                rig.backend.timers.set(process, rig.now)
                rig.backend.advance(rig.now)
                rig.channels["again", 0].append(rig.channels["backend", "shim"][-1])

        return rig, [report, partial(rig.cancel, 1, 1)]

    for rig in every_order(prepare):
        with checking(Invariant.ENDS_ONCE):
            assert [release.key for release in rig.messages(m.Release)] == ["job-1.1.1"]
        rig.machines["core"].on_message(m.Release("job-1.1.1"), rig.now)
        assert (
            rig.core.tree.root.used["vcore"] == rig.core.nodes.by_name["n1"].free["vcore"] == 1000
        )


def test_a_release_for_each_report_is_noticed(monkeypatch):
    exited = Attempts.exited

    def release_every_time(self, event):
        if event.key not in self._state.attempts:
            self._state.core.send(m.Release(event.key))
        exited(self, event)

    monkeypatch.setattr(Attempts, "exited", release_every_time)
    with caught_by(Invariant.ENDS_ONCE):
        test_an_end_that_is_reported_twice_is_released_once()
