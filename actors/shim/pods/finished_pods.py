"""Rebuilds, from the finished pods that the API server still has, the past that the journal lacks.

That is all of it if the state folder was lost, and some of it if another instance led meanwhile.
"""

from collections.abc import Iterable

from raykorn.actors.shim.pods.applications import COMPLETING_FOR
from raykorn.actors.shim.pods.state import State, Steps
from raykorn.protocol.kubernetes import contract
from raykorn.protocol.kubernetes.app_record import AppRecord, merged, read_record
from raykorn.protocol.kubernetes.objects import Pod


def recover(state: State, pods: Iterable[Pod]) -> Steps:
    """The pods are the first listing's, oldest first. Call it before any is reconciled."""
    runs: dict[tuple[str, float], list[Pod]] = {}  # by application id and time of submission
    records: dict[tuple[str, float], AppRecord | None] = {}  # of the same runs
    oldest_live: dict[str, Pod] = {}  # by application id, as is the next
    live_records: dict[str, AppRecord | None] = {}
    for pod in pods:
        yield
        if not state.is_ours(pod) or contract.is_placeholder(pod):
            continue
        id, record = contract.app_id(pod, state.options), read_record(pod)
        if not pod.is_terminated:
            oldest_live.setdefault(id, pod)
            live_records[id] = merged([live_records.get(id), record])
        elif record and not state.recorder.has_seen(pod):
            runs.setdefault(key := (id, record.submitted), []).append(pod)
            records[key] = merged([records.get(key), record])

    for (id, submitted), finished in runs.items():
        record = records[id, submitted]
        assert record
        if live := live_records.get(id):
            goes_on = live.submitted == submitted
        else:  # its live pods have not been bound, so go by how soon they came
            goes_on = id in oldest_live and _follows(oldest_live[id], finished)
        if goes_on and id not in state.finished_pods:
            state.finished_pods[id] = (record, finished)
        else:
            yield from state.recorder.add_finished_job(id, record, finished)


def _follows(pod: Pod, finished: list[Pod]) -> bool:
    """Whether the pod came while their application would still have been waiting for more."""
    if contract.TASK_GROUPS in pod.metadata.annotations:  # a gang's next run begins at once
        return False
    return pod.created <= finished[-1].last_change + COMPLETING_FOR
