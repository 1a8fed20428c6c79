import os
import subprocess
import sys
from collections import Counter

import pytest

from raykorn.actors.core.model.ledger import Ledger
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.placeholders.machine import PlaceholderManager
from raykorn.actors.runtime import link
from raykorn.actors.runtime.link import Link
from raykorn.actors.runtime.placement_groups import PlacementGroups
from raykorn.actors.shim.jobs.attempts import Attempts
from raykorn.actors.shim.jobs.jobs import Jobs
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import Job, Outcome
from raykorn.cluster.backends.simulated.world import World
from raykorn.cluster.tools.simulator.run import simulate
from raykorn.protocol import messages as m


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_no_seed_loses_or_leaks_anything(first):
    results = [simulate(seed) for seed in range(first, first + 100)]
    failures = [f"--replay {r.seed}: {r.failure}" for r in results if r.failure]
    assert failures == []
    assert len(sum((result.faults for result in results), Counter())) == 15, (
        "a kind of fault is unused"
    )


def test_a_seed_replays_exactly_in_any_process():
    command = [sys.executable, "-m", "raykorn.cluster.simulator", "--replay", "7"]
    first, second = (
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": n}) for n in "12"
    )
    assert first == second
    assert first.count(b"\n") > 50


def never_sending(kind):
    send = Link.send
    return (
        Link,
        "send",
        lambda self, message, *rest: isinstance(message, kind) or send(self, message, *rest),
    )


def skip_the_epoch_check():
    receive = Link.receive

    def gullible(self, batch, now):
        batch = type(batch)(*(getattr(batch, field) for field in batch.__struct_fields__))
        batch.sender_epoch, batch.receiver_epoch = self.peer_epoch, self._epoch
        return receive(self, batch, now)

    return Link, "receive", gullible


def apply_a_repeated_batch():
    receive = Link.receive

    def forgetful(self, batch, now):
        if batch.seq and batch.seq == self._applied:
            self._applied -= 1
        return receive(self, batch, now)

    return Link, "receive", forgetful


def let_a_stale_shim_commit():
    commit = Journal.commit
    return Journal, "commit", lambda self, _, changes: commit(self, self.epoch("shim"), changes)


def let_a_stale_shim_give_orders():
    perform = World.perform

    def unfenced(self, client, command, now):
        for node in self.nodes.values():
            node.epoch = 0
        perform(self, client, command, now)

    return World, "perform", unfenced


def judge_orphans_beyond_the_horizon():
    reconcile = PlacementGroups.reconcile

    def eager(self, listed):
        self.horizon = 10**9
        return reconcile(self, listed)

    return PlacementGroups, "reconcile", eager


def never_remove_orphans():
    reconcile = PlacementGroups.reconcile

    def lax(self, listed):
        self.horizon = 0
        return reconcile(self, listed)

    return PlacementGroups, "reconcile", lax


def hand_over_half_a_gang():
    on_event = PlaceholderManager.on_event

    def hasty(self, event, now):
        if forming := self._forming.get(getattr(event, "id", None)):
            forming.ready |= {member.placement_group: event for member in forming.order.members}
        on_event(self, event, now)

    return PlaceholderManager, "on_event", hasty


def charge_a_retry_for_an_interruption():
    again = Jobs._again
    return (
        Jobs,
        "_again",
        lambda self, unit, cause, failures, delay: again(
            self, unit, cause, failures + (cause is Outcome.INTERRUPTED), delay
        ),
    )


def leave_a_job_out_of_the_commit():
    save = State.save
    return State, "save", lambda self, r: (isinstance(r, Job) and r.running) or save(self, r)


PLANTED = {
    "drop a release": lambda: never_sending(m.Release),
    "forget a placeholder": lambda: never_sending(m.RemovePlaceholder),
    "keep a finished application": lambda: never_sending(m.RemoveApp),
    "never resend": lambda: (link, "RESEND_AFTER", 1e9),
    "ignore quotas": lambda: (Quota, "lacks", lambda self, shape: None),
    "wake nothing when room frees": lambda: (
        Ledger,
        "room_on",
        lambda self, node: self._nodes.changed(node),
    ),
    "resume nothing after a restart": lambda: (Attempts, "_order_start", start_only_once()),
    "forget earlier submissions": lambda: (Journal, "job_for", lambda self, request: None),
    **{
        bug.__name__.replace("_", " "): bug
        for bug in (
            skip_the_epoch_check,
            apply_a_repeated_batch,
            let_a_stale_shim_commit,
            let_a_stale_shim_give_orders,
            judge_orphans_beyond_the_horizon,
            never_remove_orphans,
            hand_over_half_a_gang,
            charge_a_retry_for_an_interruption,
            leave_a_job_out_of_the_commit,
        )
    },
}


def start_only_once():
    order_start = Attempts._order_start
    return lambda self, task: task.since == self._state.now and order_start(self, task)


@pytest.mark.parametrize("bug", PLANTED)
def test_the_simulator_finds_a_planted_bug(monkeypatch, bug):
    monkeypatch.setattr(*PLANTED[bug]())
    found = next((result for seed in range(300) if (result := simulate(seed)).failure), None)
    assert found, "300 seeds passed"
    print(found.seed, found.failure)
    assert not any(slip in found.failure for slip in ("TypeError", "NameError")), (
        "the bug is misplanted"
    )
