"""Bugs to plant in the scheduler, each with the invariant that must catch it.

Each bug also has a seed that finds it, which saves a search in every test run. A change to the
scheduler can change what a seed does. The test then searches, and warns of the new seed to pin.
"""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from raykorn.actors.core.machine import Core
from raykorn.actors.core.model.ledger import Ledger
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.policies.queue_limits import QueueLimits
from raykorn.actors.placeholders.machine import PlaceholderManager
from raykorn.actors.runtime import link
from raykorn.actors.runtime.link import Link
from raykorn.actors.runtime.placement_groups import PlacementGroups
from raykorn.actors.runtime.turn_loop import TurnLoop
from raykorn.actors.shim.jobs import bad_nodes
from raykorn.actors.shim.jobs.asks import Asks
from raykorn.actors.shim.jobs.attempts import Attempts
from raykorn.actors.shim.jobs.blocks import NodeBlocks
from raykorn.actors.shim.jobs.controller import JobController
from raykorn.actors.shim.jobs.drains import Drains
from raykorn.actors.shim.jobs.fencing import Fencing
from raykorn.actors.shim.jobs.recovery import Recovery
from raykorn.actors.shim.jobs.reserving import Reserving
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.journal import Journal, JournalError
from raykorn.actors.store.records import Job, Outcome, Stage
from raykorn.cluster.backends.simulated.cluster import SimulatedCluster
from raykorn.cluster.tools.simulator.invariants import Invariant
from raykorn.protocol import backend as b
from raykorn.protocol import messages as m


class Bug(NamedTuple):
    plant: Callable  # takes pytest's `monkeypatch.setattr`
    invariant: Invariant
    seed: int
    may_raise: str  # an error that the bug itself causes under some seeds; any other is a mistake


BUGS = {}


def caught_by(invariant, seed, may_raise=""):
    def register(plant):
        BUGS[plant.__name__] = Bug(plant, invariant, seed, may_raise)

    return register


def never_send(patch, kind):
    send = Link.send

    def send_all_others(self, message, *rest):
        if not isinstance(message, kind):
            send(self, message, *rest)

    patch(Link, "send", send_all_others)


# Links


@caught_by(Invariant.WORK_FINISHES, seed=0)
def drop_a_release(patch):
    never_send(patch, m.Release)


@caught_by(Invariant.WORK_FINISHES, seed=3)
def forget_a_placeholder(patch):
    never_send(patch, m.RemovePlaceholder)


@caught_by(Invariant.ACTORS_AGREE, seed=0)
def keep_a_finished_application(patch):
    never_send(patch, m.RemoveApp)


@caught_by(Invariant.WORK_FINISHES, seed=0)
def never_resend(patch):
    patch(link, "RESEND_AFTER", 1e9)


@caught_by(Invariant.ENDS_ONCE, seed=41, may_raise="KeyError")
def skip_the_epoch_check(patch):
    receive = Link.receive

    def receive_from_any_epoch(self, batch, now):
        current = replace(batch, sender_epoch=self.peer_epoch, receiver_epoch=self._epoch)
        return receive(self, current, now)

    patch(Link, "receive", receive_from_any_epoch)


@caught_by(Invariant.ENDS_ONCE, seed=4, may_raise="KeyError")
def apply_a_repeated_batch(patch):
    receive = Link.receive

    def receive_again(self, batch, now):
        if batch.seq and batch.seq == self._applied:
            self._applied -= 1
        return receive(self, batch, now)

    patch(Link, "receive", receive_again)


# The core


@caught_by(Invariant.WITHIN_LIMITS, seed=8)
def ignore_quotas(patch):
    patch(Quota, "lacks", lambda self, shape: None)


@caught_by(Invariant.WORK_FINISHES, seed=4)
def wake_nothing_when_capacity_frees(patch):
    patch(Ledger, "capacity_freed", lambda self, node: self._nodes.changed(node))


@caught_by(Invariant.USAGE_ADDS_UP, seed=0)
def charge_a_queue_for_each_release(patch):
    on_message = Core.on_message

    def charge_too(self, message, now):
        on_message(self, message, now)
        if isinstance(message, m.Release):
            used = self.partition.state.tree.root.used
            used["vcore"] = used.get("vcore", 0) + 1

    patch(Core, "on_message", charge_too)


# The shim and its journal


@caught_by(Invariant.WORK_FINISHES, seed=7)
def resend_no_start_after_a_restart(patch):
    resend = Recovery._resend

    def resend_all_others(self, task):
        if task.stage is not Stage.STARTING:
            resend(self, task)

    patch(Recovery, "_resend", resend_all_others)


@caught_by(Invariant.ONE_JOB_PER_SUBMISSION, seed=2)
def forget_earlier_submissions(patch):
    patch(Journal, "job_for", lambda self, request: None)


@caught_by(Invariant.JOURNAL_IS_CURRENT, seed=1)
def let_a_replaced_shim_commit(patch):
    commit = Journal.commit
    patch(Journal, "commit", lambda self, _, changes: commit(self, self.epoch(m.SHIM), changes))


@caught_by(Invariant.COMMIT_BEFORE_COMMAND, seed=6)
def let_a_replaced_shim_send_commands(patch):
    perform = SimulatedCluster.perform

    def perform_for_any_epoch(self, client, command, now):
        for node in self.nodes.values():
            node.epoch = 0
        perform(self, client, command, now)

    patch(SimulatedCluster, "perform", perform_for_any_epoch)


@caught_by(Invariant.RETRIES_ONLY_FOR_FAILURES, seed=0)
def charge_a_retry_for_an_interruption(patch):
    retry = JobController._retry

    def retry_and_charge(self, tasks, cause, delay):
        for task in (following := retry(self, tasks, cause, delay)):
            task.failures += cause is Outcome.INTERRUPTED
        return following

    patch(JobController, "_retry", retry_and_charge)


@caught_by(Invariant.JOURNAL_IS_CURRENT, seed=0)
def leave_a_running_job_out_of_the_commit(patch):
    save = State.save

    def save_all_others(self, record):
        if not (isinstance(record, Job) and record.running):
            save(self, record)

    patch(State, "save", save_all_others)


@caught_by(Invariant.JOB_NEVER_LOST, seed=0)
def answer_before_the_commit(patch):
    turn = TurnLoop._turn

    def answer_first(self, machine, now):
        for ticket, answer in machine.take_replies():
            self._host.reply(ticket, answer)
        turn(self, machine, now)

    patch(TurnLoop, "_turn", answer_first)


@caught_by(Invariant.ACTORS_RECOVER, seed=0)
def fail_to_journal_any_usage(patch):
    commit = Journal.commit

    def commit_all_others(self, epoch, changes):
        if changes.uses:
            raise JournalError
        commit(self, epoch, changes)

    patch(Journal, "commit", commit_all_others)


@caught_by(Invariant.RIGHT_RESULTS, seed=0)
def ignore_the_exit_code(patch):
    exited = Attempts.exited
    patch(Attempts, "exited", lambda self, event: exited(self, replace(event, code=0)))


@caught_by(Invariant.ONE_ATTEMPT_AT_A_TIME, seed=1)
def take_a_running_task_for_lost(patch):
    started = Attempts.started

    def lose_at_once(self, key, node, at):
        started(self, key, node, at)
        if task := self._state.attempts.get(key):
            self.lose(task, "it was slow to start")

    patch(Attempts, "started", lose_at_once)


# Nodes


@caught_by(Invariant.STARTS_ONCE, seed=4)
def ignore_the_start_record(patch):
    on_node = SimulatedCluster._on_node

    def start_again(self, node, command, now):
        if isinstance(command, b.Start):
            node.disk.pop(command.key, None)
            node.slots.pop(command.key, None)
        on_node(self, node, command, now)

    patch(SimulatedCluster, "_on_node", start_again)


@caught_by(Invariant.NOTHING_LEFT, seed=0)
def keep_the_records_of_ended_attempts(patch):
    on_node = SimulatedCluster._on_node

    def ignore_forget(self, node, command, now):
        if not isinstance(command, b.Forget):
            on_node(self, node, command, now)

    patch(SimulatedCluster, "_on_node", ignore_forget)


# Placement groups and gangs


def reconcile_with_last_id(patch, last_id):
    reconcile = PlacementGroups.reconcile

    def reconcile_wrongly(self, listed):
        self.last_id = last_id
        return reconcile(self, listed)

    patch(PlacementGroups, "reconcile", reconcile_wrongly)


@caught_by(Invariant.HELD_IN_RAY, seed=81)
def take_a_newer_shims_placement_groups_for_orphans(patch):
    reconcile_with_last_id(patch, 10**9)


@caught_by(Invariant.ACTORS_AGREE, seed=1)
def never_remove_orphans(patch):
    reconcile_with_last_id(patch, 0)


@caught_by(Invariant.HELD_IN_RAY, seed=9)
def hand_over_half_a_gang(patch):
    on_event = PlaceholderManager.on_event

    def take_one_placeholder_for_all(self, event, now):
        if gang := self._reserving.get(getattr(event, "id", None)):
            gang.ready = len(gang.members_in) - 1
        on_event(self, event, now)

    patch(PlaceholderManager, "on_event", take_one_placeholder_for_all)


@caught_by(Invariant.GANG_STARTS_WHOLE, seed=1)
def start_only_a_gangs_first_member(patch):
    gang_placed = Reserving.gang_placed

    def place_the_first(self, message):
        gang_placed(self, replace(message, keys=message.keys[:1]))

    patch(Reserving, "gang_placed", place_the_first)


@caught_by(Invariant.NO_NEEDLESS_STOP, seed=2)
def take_every_placement_group_for_lost(patch):
    reconcile = PlacementGroups.reconcile

    def see_none_ready(self, listed):
        none_ready = dict.fromkeys(listed.placement_groups, False)
        return reconcile(self, b.PlacementGroupsListed(none_ready))

    patch(PlacementGroups, "reconcile", see_none_ready)


# Blocks


@caught_by(Invariant.HELD_IN_RAY, seed=0)
def share_out_more_than_the_blocks_hold(patch):
    find = NodeBlocks.find

    def find_by_gpus_alone(self, need, preferred):
        gpus = {name: amount for name, amount in need.items() if "gpu" in name}
        return find(self, gpus if self.blocks else need, preferred)

    patch(NodeBlocks, "find", find_by_gpus_alone)


@caught_by(Invariant.NOTHING_LEFT, seed=1)
def keep_idle_gpus(patch):
    patch(NodeBlocks, "idle_gpu_blocks", lambda self, recent=(): [])


# Successors


@caught_by(Invariant.WITHIN_LIMITS, seed=13)
def start_a_successor_beside_its_predecessor(patch):
    on_node = SimulatedCluster._on_node

    def ignore_the_slot(self, node, command, now):
        is_start = isinstance(command, b.Start) and command.slot not in node.closed_slots
        on_node(self, node, replace(command, slot="") if is_start else command, now)

    patch(SimulatedCluster, "_on_node", ignore_the_slot)


@caught_by(Invariant.COMMIT_BEFORE_COMMAND, seed=33)
def give_a_successor_back_before_its_node_has_dropped_it(patch):
    def answer_and_do_nothing(self, node, recall):
        self._broadcast(b.Recalled(recall.slot, recall.node, recall.keys))

    patch(SimulatedCluster, "_recall", answer_and_do_nothing)


@caught_by(Invariant.WORK_FINISHES, seed=7)
def keep_a_recalled_successor_from_the_core(patch):
    never_send(patch, m.GiveBack)


# Controls


@caught_by(Invariant.HOLDS_HOLD, seed=17)
def leave_the_asks_of_a_held_job_with_the_core(patch):
    patch(Attempts, "hold_excess", lambda self, job: None)


@caught_by(Invariant.HOLDS_HOLD, seed=1)
def forget_how_many_tasks_ran_before_a_restart(patch):
    slices = Recovery.slices

    def recover_and_forget(self, spans_were_lost):
        yield from slices(self, spans_were_lost)
        self._attempts.asks._active.clear()

    patch(Recovery, "slices", recover_and_forget)


@caught_by(Invariant.WORK_FINISHES, seed=194)
def wait_for_a_dead_cores_answer_to_a_withdrawal(patch):
    patch(Asks, "core_restarted", lambda self: [])


@caught_by(Invariant.WITHIN_QUEUE_LIMITS, seed=11)
def check_only_submissions_against_a_queues_limits(patch):
    refuses = QueueLimits.refuses

    def refuses_if_new(self, app, leaf):
        return "" if app.id in self.state.apps else refuses(self, app, leaf)

    patch(QueueLimits, "refuses", refuses_if_new)


@caught_by(Invariant.WITHIN_BUDGET, seed=26)
def forget_the_use_before_a_restart(patch):
    patch(Journal, "usage_from", lambda self, minute: [])


@caught_by(Invariant.OFF_RULED_OUT_NODES, seed=3)
def keep_a_drains_time_from_the_asks(patch):
    patch(Drains, "_list_times", lambda self: None)


@caught_by(Invariant.NO_NEEDLESS_DRAIN, seed=0)
def blame_a_node_for_any_failure(patch):
    suspect = bad_nodes.BadNodes._suspect

    def suspect_and_convict(self, job, task):
        suspect(self, job, task)
        self._by_node[task.node][job.number].is_confirmed = True
        self._judge(task.node)

    patch(bad_nodes, "MIN_JOBS", 1)
    patch(bad_nodes.BadNodes, "_suspect", suspect_and_convict)


@caught_by(Invariant.CHANGE_NEVER_LOST, seed=0)
def leave_an_update_out_of_the_history(patch):
    patch(State, "record_change", lambda self, *change: None)


# Fencing


@caught_by(Invariant.ONE_ATTEMPT_AT_A_TIME, seed=15)
def take_a_lost_node_for_dead(patch):
    patch(Fencing, "note_end", lambda self, task: None)


@caught_by(Invariant.ONE_ATTEMPT_AT_A_TIME, seed=3)
def leave_fence_after_out_of_an_attempts_record(patch):
    note_end = Fencing.note_end

    def with_no_time(self, task):
        task.fence_after = 0.0
        note_end(self, task)

    patch(Fencing, "note_end", with_no_time)


# Traces


@caught_by(Invariant.TRACES_ARE_WHOLE, seed=0)
def end_no_wait_span(patch):
    patch(State, "trace_wait", lambda *_, **__: None)
