"""Carries out a plan of kills on a cluster of its own."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import psutil

from raykorn.actors.runtime.actor import Failpoint
from raykorn.actors.runtime.lifecycle import STOP
from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import Stage
from raykorn.cluster.client.api import Api, Json
from raykorn.cluster.launch import control, processes
from raykorn.cluster.launch.failpoints import set_failpoint
from raykorn.cluster.node.runner.folder import FAILPOINT
from raykorn.cluster.statedir import StateDir
from raykorn.cluster.tools.chaos import plan, verdict
from raykorn.cluster.tools.chaos.kill_trace import SERVICE, KillTrace
from raykorn.cluster.tools.chaos.workload import CONFIG, FENCE_AFTER, QUEUES, Workload
from raykorn.protocol.errors import RaykornError, Unavailable
from raykorn.protocol.messages import ACTORS
from raykorn.tracing.export import chosen_export
from raykorn.tracing.spans import Span, Step, job_key
from raykorn.tracing.tracer import Tracer

NODES = ["a", "b"]
WAIT_TIMEOUT = 120.0
SHORT_PARTITION, LONG_PARTITION = 3.0, FENCE_AFTER + 3.0
FREEZE_EVERY = 0.05  # well within the time that a heartbeat takes to import Ray
SUCCESSORS_TIMEOUT = 3.0  # on a very slow machine no task is short, so a kill goes ahead anyway
EXPORT_TIMEOUT = 10.0


@dataclass
class Outcome:
    """`raykorn chaos --json` prints these fields under these names."""

    # Each kill that was survived, with the seconds until work ran again.
    kills: list[tuple[plan.Kill, float]] = field(default_factory=list)
    # With a collector, the id of each kill's trace, also of a last one that was not survived.
    kill_traces: list[str] = field(default_factory=list)
    canary_trace: str = ""  # the trace id of a task that lived through every kill
    jobs: int = 0  # how many were submitted
    attempts: int = 0  # how many began
    kills_with_successors: int = 0  # how many came while successors were queued on a node
    faults: list[str] = field(default_factory=list)  # none if the run passed


class Chaos:
    def __init__(self, folder: Path, seed: int, show: Callable[[str, Json | None], None]) -> None:
        """`show` is called with a line of progress, and the cluster's status if there is one."""
        self._state = StateDir(folder / "state")
        self._config = folder / "ray-config.yaml"
        self._config.write_text(CONFIG)
        (folder / "queues.yaml").write_text(QUEUES)
        self._workload = Workload(self._state, folder, seed)
        self._random = Random(seed)
        self._show = show
        self._losses: list[float] = []  # the time of each kill that lost tasks
        self._exports = bool(chosen_export(os.environ).collectors)
        self._trace: KillTrace  # of the kill that is under way

    def run(self, kills: list[plan.Kill], survived: Callable[[plan.Kill, float], None]) -> Outcome:
        outcome = Outcome()
        try:
            self._up()
            self._workload.begin()
            with Api.at(self._state) as api:
                outcome.canary_trace = api.job(self._workload.canary)["tasks"][0]["trace_id"]
            for number, kill in enumerate(kills, 1):
                time.sleep(self._random.uniform(0.1, 1.0))
                node = self._choose_node(with_canary=kill.targets[0] in plan.PARTITIONS)
                outcome.kills_with_successors += self._wait_for_successors()
                outcome.kills.append((kill, self._traced_kill(number, kill, node, outcome)))
                survived(*outcome.kills[-1])
            self._check(outcome)
        except RecoveryTimeout as timeout:
            outcome.faults.append(str(timeout))
        finally:
            self._workload.end()
            self._down(control.Mode.STOP)
        outcome.faults += [
            f"process {p.pid} ({role}) is left" for p, role in processes.owned(self._state)
        ]
        return outcome

    def _check(self, outcome: Outcome) -> None:
        self._workload.end()
        self._wait_for(
            "the jobs to finish", lambda api: not any(api.jobs(finished=False, with_tasks=False))
        )
        with Api.at(self._state) as api:
            jobs = {job["id"]: job for job in api.jobs(finished=True, with_tasks=False)}
            audit = api.call("GET", "/audit")["differences"]
        # Once the journal has no block, a clean audit means that Ray has none either.
        self._wait_for("the idle blocks to be given back", lambda _: not self._has_blocks())
        with Api.at(self._state) as api:
            audit = dict.fromkeys(audit + api.call("GET", "/audit")["differences"])
        runs = verdict.read_task_log(self._workload.task_log.read_text())
        outcome.jobs, outcome.attempts = len(self._workload.jobs), len(runs)
        outcome.faults += verdict.faults(self._workload.jobs, jobs, runs, self._losses)
        outcome.faults += [f"audit: {difference}" for difference in audit]
        outcome.faults += verdict.broken_traces(self._state, self._workload.jobs)

    def _traced_kill(self, number: int, kill: plan.Kill, node: str, outcome: Outcome) -> float:
        """As `_kill_and_recover`. With a collector, even a kill that is not survived is traced."""
        trace = self._trace = KillTrace(self._state, number, kill)
        if not self._exports:
            return self._kill_and_recover(kill, node)
        outcome.kill_traces.append(trace.id)
        try:
            pause = self._kill_and_recover(kill, node)
            self._wait_for_actors()
        except RecoveryTimeout as timeout:
            trace.add_stops_and_starts()
            self._export(trace.finish(str(timeout)))
            raise
        trace.add_stops_and_starts()
        self._wait_for("a grant", lambda _: trace.add_first_grant())
        self._export(trace.finish())
        return pause

    def _export(self, spans: list[Span]) -> None:
        tracer = Tracer(self._trace.cluster, SERVICE, self._state.spans)
        tracer.record_whole(spans)
        tracer.close(EXPORT_TIMEOUT)

    def _choose_node(self, with_canary: bool) -> str:
        """Returns once that node is ready to be killed.

        A partition needs a canary, since other tasks end by themselves before it does.
        """
        nodes = self._nodes_with_canaries() if with_canary else NODES
        node = self._random.choice(nodes)
        self._wait_for(
            "the nodes", lambda api: len(api.call("GET", "/nodes")) == 2 and self._node_is_up(node)
        )
        return node

    def _nodes_with_canaries(self) -> list[str]:
        nodes: set[str] = set()

        def has_some(api: Api) -> bool:
            tasks = api.job(self._workload.canary)["tasks"]
            nodes.update(task["node"] for task in tasks if task["state"] == "running")
            return bool(nodes)

        self._wait_for("a canary to run", has_some)
        return sorted(nodes)

    def _kill_and_recover(self, kill: plan.Kill, node: str) -> float:
        """Returns the seconds from the last process's death until a new gang has run."""
        target = kill.targets[0]
        if target in ACTORS:
            died = self._kill_actors(kill)
        elif target in (plan.SUPERVISOR, plan.EVERYTHING):
            victims = self._owned(processes.SUPERVISOR if target == plan.SUPERVISOR else "")
            died = self._kill(victims, target)
            while self._state.is_locked():  # the lock goes only with the last of its threads
                time.sleep(0.01)
            self._up()
        elif target in plan.PARTITIONS:
            died = self._cut_off(node, is_long=target == plan.LONG_PARTITION)
        elif kill.at == plan.FORK:
            died = self._kill_at_fork(target)
        else:
            victims = {
                plan.AGENT: self._agents(node),
                plan.RUNNER: self._owned(f"{processes.RUNNER}{node}"),
                plan.NODE: self._owned(f"{processes.RAY}node/{node}/"),
            }[target]
            died = self._kill(victims, target)
        since, probe = time.time(), self._workload.probe()
        self._wait_for(
            f"work to run after the kill of {kill}",
            lambda api: bool(api.job(probe, wait=0.2)["finished"]),
        )
        pause = time.monotonic() - died
        self._trace.add(Step("probe gang", since, time.time()), {"job": probe}, [job_key(probe)])
        if self._exports and target in (plan.AGENT, plan.RUNNER, plan.NODE, plan.LONG_PARTITION):
            self._wait_for("the nodes", lambda _: all(map(self._node_is_up, NODES)))
            self._trace.add_start(plan.NODE if target in plan.PARTITIONS else target, since)
        return pause

    def _kill_actors(self, kill: plan.Kill) -> float:
        before = self._wait_for_actors()
        for name in kill.targets:
            if kill.at != plan.LOAD:
                set_failpoint(self._state.failpoints, name, Failpoint(kill.at, "kill"))
        died = self._kill([psutil.Process(before[name]["pid"]) for name in kill.targets], "")
        if kill.at == STOP:  # their replacements have the failpoint, which a stop triggers
            self._wait_for_actors(newer_than={name: before[name]["epoch"] for name in kill.targets})
            self._down(control.Mode.KEEP_TASKS)
            died = time.monotonic()
            self._up()
        elif kill.at != plan.LOAD:
            # Their replacements die at the failpoint, and are replaced in turn.
            failing = {name: before[name]["epoch"] + 1 for name in kill.targets}
            self._wait_for_actors(newer_than=failing, running=False)
            died = time.monotonic()
        return died

    def _kill_at_fork(self, target: str) -> float:
        """Set a failpoint on every node, and wait for a runner to trigger one."""
        failpoints = [folder / FAILPOINT for folder in self._state.nodes.glob("*/*")]
        for path in failpoints:
            draft = path.with_suffix(".new")  # so that a runner never reads it half written
            draft.write_text(target)
            draft.rename(path)
        if target == plan.RUNNER:
            self._losses.append(time.time())
        since = time.time()
        self._wait_for("a task to start", lambda _: not all(path.exists() for path in failpoints))
        self._trace.add(Step("SIGKILL at a failpoint", since, time.time()))
        for path in failpoints:
            path.unlink(missing_ok=True)
        return self._kill([], target)

    def _cut_off(self, node: str, is_long: bool) -> float:
        """Freeze all through which a node talks to its cluster. Its runner and its tasks go on.

        To both sides that is a partition, and unlike one in the network it needs no root.
        """
        frozen = set(self._owned(f"{processes.RAY}node/{node}/"))
        since = time.time()
        heals_at = time.monotonic() + (LONG_PARTITION if is_long else SHORT_PARTITION)
        try:
            # The runner replaces a silent heartbeat, and the new one must not get through either.
            while time.monotonic() < heals_at:
                frozen.update(self._owned(f"{processes.HEARTBEAT}{node}"))
                processes.send(frozen, signal.SIGSTOP)
                time.sleep(FREEZE_EVERY)
            if is_long:
                self._losses.append(time.time())
                if left := self._owned(f"{processes.TASK}{node}/"):
                    raise RecoveryTimeout(
                        f"node {node} was cut off, yet runs {len(left)} processes"
                    )
        finally:
            processes.send(frozen, signal.SIGCONT)
            self._trace.add(Step("SIGSTOP", since, time.time()), {"node": node})
        return time.monotonic()

    def _kill(self, victims: list[psutil.Process], target: str) -> float:
        """Returns the monotonic time at which they were all gone."""
        if target in plan.LOSES_TASKS:
            self._losses.append(time.time())
        since = time.time()
        processes.send(victims, signal.SIGKILL)
        processes.wait_gone(victims, 10)
        if victims:
            pids = ",".join(str(victim.pid) for victim in victims)
            self._trace.add(Step("SIGKILL", since, time.time()), {"pids": pids})
        return time.monotonic()

    def _wait_for_actors(
        self, newer_than: dict[str, int] | None = None, running: bool = True
    ) -> dict[str, Json]:
        """Wait until the actors have passed these epochs, and return each one's status."""
        actors: dict[str, Json] = {}

        def have_arrived(api: Api) -> bool:
            actors.update({actor["name"]: actor for actor in api.call("GET", "/status")["actors"]})
            if any(actors[name]["epoch"] <= epoch for name, epoch in (newer_than or {}).items()):
                return False
            return not running or all(actor["state"] == "running" for actor in actors.values())

        self._wait_for("the actors", have_arrived)
        return actors

    def _wait_for_successors(self) -> bool:
        """Returns whether some are queued."""
        deadline = time.monotonic() + SUCCESSORS_TIMEOUT
        with closing(Journal.open(self._state.journal, writable=False)) as journal:
            while not any(task.stage is Stage.QUEUED for task in journal.live_tasks()):
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.05)
        return True

    def _has_blocks(self) -> bool:
        with closing(Journal.open(self._state.journal, writable=False)) as journal:
            return bool(journal.blocks())

    def _owned(self, role: str) -> list[psutil.Process]:
        return [process for process, _ in processes.owned(self._state, role)]

    def _agents(self, node: str) -> list[psutil.Process]:
        agents = []
        for process in self._owned(f"{processes.RAY}node/{node}/"):
            with suppress(psutil.Error):
                if process.name().startswith("ray::Agent"):
                    agents.append(process)
        return agents

    def _node_is_up(self, node: str) -> bool:
        roles = (processes.RUNNER, processes.HEARTBEAT)
        return bool(self._agents(node)) and all(self._owned(f"{role}{node}") for role in roles)

    def _wait_for(self, what: str, condition: Callable[[Api], bool]) -> None:
        deadline = time.monotonic() + WAIT_TIMEOUT
        while time.monotonic() < deadline:
            with suppress(Unavailable), Api.at(self._state) as api:
                self._show(f"Waiting for {what}", api.call("GET", "/status"))
                if condition(api):
                    return
            time.sleep(0.05)
        raise RecoveryTimeout(f"timed out after {WAIT_TIMEOUT:.0f}s waiting for {what}")

    def _up(self) -> None:
        def progress(text: str) -> None:
            self._show(text, None)

        control.up(self._state, self._config, False, progress, progress, ready=lambda status: None)

    def _down(self, mode: control.Mode) -> None:
        control.down(self._state, mode, lambda text: self._show(text, None))


class RecoveryTimeout(RaykornError):
    """The cluster did not recover from a kill in time."""
