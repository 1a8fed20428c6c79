"""One pod, from its ask to its release.

    held > asked > binding > bound

`sync` is the only place that asks, and `_release` the only one that releases.
"""

import math

from msgspec.structs import replace

from raykorn.actors.runtime.timers import Timers
from raykorn.actors.shim.pods import asks, volumes
from raykorn.actors.shim.pods.neighbours import Neighbours
from raykorn.actors.shim.pods.state import Member, State
from raykorn.actors.store.records import Job, Stage, Task
from raykorn.protocol import messages as m
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes.objects import Pod
from raykorn.protocol.kubernetes.size import pod_size

PAUSE_AFTER_FAILED_BIND = 10.0
EXPLAIN_AFTER, EXPLAIN_EVERY = 1.0, 10.0
UNSCHEDULABLE, SKIPPED = "Unschedulable", "SchedulingSkipped"  # autoscalers act on the first


class Members:
    def __init__(self, state: State) -> None:
        self._state = state
        self.neighbours = Neighbours(state)
        self.timers: Timers[Member] = Timers()

    def sync(self, member: Member) -> None:
        state, app = self._state, member.app
        if app.job is None:  # the core has not been told of it yet
            self.count_as_foreign(member.pod)
            return
        if member.task is None:
            self._take_on(member, app.job)
        hold = "" if member.node else self._hold(member)
        if hold or app.failure or (member.node and member.node not in state.nodes):
            self.count_as_foreign(member.pod)  # if it is bound, its room is taken all the same
            self._release(member)
        else:
            self._ask(member, asks.for_member(state, self.neighbours, member))
            self.uncount(member.pod.metadata.uid)
        self._show(member, hold)

    def remove(self, member: Member, last_seen: Pod) -> None:
        self._release(member)
        if member.task:
            self._state.mirror.end(*_records(member), last_seen)

    def count_as_foreign(self, pod: Pod) -> None:
        state, uid = self._state, pod.metadata.uid
        if pod.spec.node_name in state.nodes:
            message = m.SetForeign(
                uid, pod.spec.node_name, pod_size(pod), self.neighbours.tags(pod)
            )
            if state.foreign.get(uid) != message:
                state.foreign[uid] = message
                state.core.send(message)
        else:
            self.uncount(uid)

    def uncount(self, uid: str) -> None:
        if self._state.foreign.pop(uid, None):
            self._state.core.send(m.RemoveForeign(uid))

    # From the core and the backend

    def granted(self, member: Member, grant: m.Granted) -> None:
        state, ask, node = self._state, member.ask, self._state.nodes.get(grant.node)
        assert ask
        ask.node, ask.devices, ask.nominated_node, ask.since = (
            grant.node,
            grant.devices,
            "",
            state.now,
        )
        self.timers.cancel(member)
        uid = member.pod.metadata.uid
        # What we have heard since the core decided may rule the node out.
        if (
            uid in state.stale
            or node is None
            or node.generation != grant.generation
            or _shuts_out(node, ask)
        ):
            state.stale[uid] = None
            self._release(member)
            return
        member.binding = grant.node
        state.mirror.move(
            *_records(member), Stage.STARTING, grant.node, waited_for=grant.waited_for
        )
        state.commands.append(k.Bind(member.pod, grant.node))

    def bind_failed(self, member: Member, cause: str) -> None:
        state = self._state
        state.commands.append(k.Announce(member.pod, "PodBindFailure", cause, warns=True))
        member.binding, member.pause_until = "", state.now + PAUSE_AFTER_FAILED_BIND
        self._release(member)
        state.stale[member.pod.metadata.uid] = None

    def dropped(self, member: Member) -> None:
        assert member.ask
        del self._state.by_key[member.ask.key]
        member.ask = None
        self._state.stale[member.pod.metadata.uid] = None
        self._state.mirror.renew(*_records(member))

    def claimed(self, member: Member, node: str) -> None:
        assert member.ask
        member.ask.nominated_node = node
        self._state.mirror.claim(*_records(member), node)

    def explained(self, member: Member, answer: m.Explained) -> None:
        if not member.node:
            self._tell_why(
                member.pod, SKIPPED if answer.over_quota else UNSCHEDULABLE, answer.reason
            )

    def fire_timers(self) -> None:
        state, waiting = self._state, []
        for member in self.timers.due(state.now):
            if member.ask:
                waiting.append(member.ask.key)
                self.timers.set(member, math.ceil(state.now + EXPLAIN_EVERY))
            else:
                state.stale[member.pod.metadata.uid] = None
        if waiting:
            state.core.send(m.Explain(waiting))

    # Steps

    def _take_on(self, member: Member, job: Job) -> None:
        state = self._state
        task = member.task = state.mirror.task_for(job, member.pod)
        if task.stage is Stage.STARTING and not member.node and task.node in state.nodes:
            member.binding = task.node  # the last shim's bind may yet land
            state.commands.append(k.Bind(member.pod, task.node))

    def _hold(self, member: Member) -> str:
        """Why an unbound pod is not to be asked for now."""
        state, app, pod = self._state, member.app, member.pod
        if app.failure:
            state.commands.append(k.SetUnscheduled(pod, *app.failure, fails=True))
            return app.failure[1]
        if not app.accepted:
            return "its application is being placed"
        if member.is_placeholder and pod.path not in app.placeholders:
            return "it is no longer needed"
        if member.pause_until > state.now:
            return "its last bind failed"
        if hold := volumes.beyond_us(state, pod):
            self._tell_why(pod, SKIPPED, hold)
        elif app.reserving and not member.is_placeholder:
            self._tell_why(
                pod, SKIPPED, hold := "it waits for its gang's placeholders", quietly=True
            )
        return hold

    def _ask(self, member: Member, wanted: m.Ask) -> None:
        state, old = self._state, member.ask
        if old and wanted.node and (old.node, old.resources) == (wanted.node, wanted.resources):
            if old.tags != wanted.tags:
                state.core.send(m.SetTags(old.key, wanted.tags))
            old.tags, old.leaving = wanted.tags, wanted.leaving
        elif (
            old is None
            or replace(wanted, key=old.key, nominated_node=old.nominated_node, since=old.since)
            != old
        ):
            job, task = _records(member)
            if old:
                state.mirror.renew(job, task)
            wanted.key, wanted.nominated_node = (
                task.key,
                task.nominated_node * (not old and not wanted.node),
            )
            member.ask, state.by_key[task.key] = wanted, member
            state.core.send(wanted, [task.key], "ask")
            if old:  # only now, so that a bound pod's room is never free in between
                del state.by_key[old.key]
                state.core.send(m.Release(old.key))
            if wanted.node:
                self.timers.cancel(member)
            else:
                self.timers.set(member, math.ceil(state.now + EXPLAIN_AFTER))

    def _release(self, member: Member) -> None:
        state = self._state
        self.timers.cancel(member)
        if ask := member.ask:
            member.ask = None
            del state.by_key[ask.key]
            state.core.send(m.Release(ask.key), [ask.key], "release")
            if member.pod.metadata.uid in state.members:  # it will ask again
                state.mirror.renew(*_records(member))

    def _show(self, member: Member, hold: str) -> None:
        state, pod = self._state, member.pod
        if member.pause_until > state.now and not member.node:
            self.timers.set(member, member.pause_until)
        if member.evicted_by:
            stage, reason = Stage.STOPPING, member.evicted_by
        elif pod.spec.node_name:
            stage, reason = Stage.STOPPING if pod.metadata.deletion_timestamp else Stage.RUNNING, ""
        elif member.binding:
            stage, reason = Stage.STARTING, ""
        else:
            stage, reason = Stage.DELAYED if hold else Stage.WAITING, hold
        state.mirror.move(*_records(member), stage, member.node, reason)

    def _tell_why(self, pod: Pod, reason: str, message: str, quietly: bool = False) -> None:
        shown = pod.condition("PodScheduled")
        if (shown.reason, shown.message) != (reason, message):
            self._state.commands.append(k.SetUnscheduled(pod, reason, message))
            if not quietly and (shown.reason != reason or reason == SKIPPED):
                self._state.commands.append(
                    k.Announce(pod, "FailedScheduling", message, warns=True)
                )


def _shuts_out(node: m.SetNode, ask: m.Ask) -> bool:
    tolerations = ask.filter.tolerations if ask.filter else ()
    return not all(any(one.covers(taint) for one in tolerations) for taint in node.taints)


def _records(member: Member) -> tuple[Job, Task]:
    assert member.app.job
    assert member.task
    return member.app.job, member.task
