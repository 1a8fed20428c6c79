"""Carries out a plan of kills on a cluster of its own."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import psutil

from raykorn.actors.runtime.actor import Failpoint
from raykorn.actors.runtime.lifecycle import STOP
from raykorn.cluster.client.api import Api, Json
from raykorn.cluster.launch import control, processes
from raykorn.cluster.launch.failpoints import set_failpoint
from raykorn.cluster.statedir import StateDir
from raykorn.cluster.tools.chaos import plan, verdict
from raykorn.cluster.tools.chaos.workload import CONFIG, QUEUES, Workload
from raykorn.protocol.errors import RaykornError, Unavailable
from raykorn.protocol.messages import ACTORS

PATIENCE = 120.0


@dataclass
class Outcome:
    kills: list[tuple[plan.Kill, float]] = field(default_factory=list)  # with the pause it caused
    jobs: int = 0
    attempts: int = 0
    faults: list[str] = field(default_factory=list)


class Chaos:
    def __init__(self, folder: Path, seed: int, show: Callable[[str, Json | None], None]) -> None:
        """`show` hears what is going on, with the latest status if there is one."""
        self._state = StateDir(folder / "state")
        self._config = folder / "ray-config.yaml"
        self._config.write_text(CONFIG)
        (folder / "queues.yaml").write_text(QUEUES)
        self._workload = Workload(self._state, folder, seed)
        self._random = Random(seed)
        self._show = show
        self._losses: list[float] = []

    def run(self, kills: list[plan.Kill], survived: Callable[[plan.Kill, float], None]) -> Outcome:
        outcome = Outcome()
        try:
            self._up()
            self._workload.begin()
            for kill in kills:
                time.sleep(self._random.uniform(0.1, 1.0))
                outcome.kills.append((kill, self._survive(kill)))
                survived(*outcome.kills[-1])
            self._judge(outcome)
        except Stuck as stuck:
            outcome.faults.append(str(stuck))
        finally:
            self._workload.end()
            self._down(control.Mode.STOP)
        outcome.faults += [
            f"process {p.pid} ({role}) is left" for p, role in processes.owned(self._state)
        ]
        return outcome

    def _judge(self, outcome: Outcome) -> None:
        self._workload.end()
        self._until("the jobs to finish", lambda api: not any(api.jobs(False, False)))
        with Api.at(self._state) as api:
            jobs = {job["id"]: job for job in api.jobs(finished=True, with_tasks=False)}
            audit = api.call("GET", "/audit")["differences"]
        runs = verdict.read_diary(self._workload.diary.read_text())
        outcome.jobs, outcome.attempts = len(self._workload.jobs), len(runs)
        outcome.faults += verdict.faults(self._workload.jobs, jobs, runs, self._losses)
        outcome.faults += [f"audit: {difference}" for difference in audit]

    def _survive(self, kill: plan.Kill) -> float:
        """Returns the seconds from the last death until a new gang had run."""
        target, node = kill.targets[0], self._random.choice("ab")
        self._until(
            "the nodes", lambda api: len(api.call("GET", "/nodes")) == 2 and self._node_is_up(node)
        )
        if target in ACTORS:
            died = self._kill_actors(kill)
        elif target in (plan.SUPERVISOR, plan.EVERYTHING):
            victims = self._owned(processes.SUPERVISOR if target == plan.SUPERVISOR else "")
            died = self._kill(victims, target)
            while self._state.is_locked():  # its last thread may outlast its first
                time.sleep(0.01)
            self._up()
        elif kill.at == plan.FORK:
            died = self._kill_at_fork(target)
        else:
            victims = {
                plan.AGENT: self._agents(node),
                plan.RUNNER: self._owned(f"{processes.RUNNER}{node}"),
                plan.NODE: self._owned(f"{processes.RAY}node/{node}/"),
            }[target]
            died = self._kill(victims, target)
        probe = self._workload.probe()
        self._until(
            f"work to run after the kill of {kill}",
            lambda api: bool(api.job(probe, wait=0.2)["finished"]),
        )
        return time.monotonic() - died

    def _kill_actors(self, kill: plan.Kill) -> float:
        before = self._actors()
        for name in kill.targets:
            if kill.at != plan.LOAD:
                set_failpoint(self._state.failpoints, name, Failpoint(kill.at, "kill"))
        died = self._kill([psutil.Process(before[name]["pid"]) for name in kill.targets], "")
        if kill.at == STOP:  # the successors carry the trap, which springs as they stop
            self._actors(newer_than={name: before[name]["epoch"] for name in kill.targets})
            self._down(control.Mode.KEEP_TASKS)
            died = time.monotonic()
            self._up()
        elif kill.at != plan.LOAD:
            doomed = {name: before[name]["epoch"] + 1 for name in kill.targets}
            self._actors(newer_than=doomed, running=False)
            died = time.monotonic()
        return died

    def _kill_at_fork(self, target: str) -> float:
        traps = [folder / "trap" for folder in self._state.nodes.glob("*/*")]
        for trap in traps:
            trap.with_suffix(".new").write_text(target)
            trap.with_suffix(".new").rename(trap)
        self._losses += [time.time()] * (target == plan.RUNNER)
        self._until("a task to start", lambda _: not all(trap.exists() for trap in traps))
        for trap in traps:
            trap.unlink(missing_ok=True)
        return self._kill([], target)

    def _kill(self, victims: list[psutil.Process], target: str) -> float:
        if target in plan.TAKE_TASKS_ALONG:
            self._losses.append(time.time())
        processes.send(victims, signal.SIGKILL)
        processes.wait_gone(victims, 10)
        return time.monotonic()

    def _actors(
        self, newer_than: dict[str, int] | None = None, running: bool = True
    ) -> dict[str, Json]:
        actors: dict[str, Json] = {}

        def there(api: Api) -> bool:
            actors.update({actor["name"]: actor for actor in api.call("GET", "/status")["actors"]})
            new = all(actors[name]["epoch"] > epoch for name, epoch in (newer_than or {}).items())
            return new and not (running and any(a["state"] != "running" for a in actors.values()))

        self._until("the actors", there)
        return actors

    def _owned(self, role: str) -> list[psutil.Process]:
        return [process for process, _ in processes.owned(self._state, role)]

    def _agents(self, node: str) -> list[psutil.Process]:
        agents = []
        for process in self._owned(f"{processes.RAY}node/{node}/"):
            with suppress(psutil.Error):
                agents += [process] * process.name().startswith("ray::Agent")
        return agents

    def _node_is_up(self, node: str) -> bool:
        return bool(self._agents(node) and self._owned(f"{processes.RUNNER}{node}"))

    def _until(self, what: str, condition: Callable[[Api], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            with suppress(Unavailable), Api.at(self._state) as api:
                self._show(f"Waiting for {what}", api.call("GET", "/status"))
                if condition(api):
                    return
            time.sleep(0.05)
        raise Stuck(f"waited {PATIENCE:.0f}s in vain for {what}")

    def _up(self) -> None:
        def tell(text: str) -> None:
            self._show(text, None)

        control.up(self._state, self._config, False, tell, tell, ready=lambda status: None)

    def _down(self, mode: control.Mode) -> None:
        control.down(self._state, mode, lambda text: self._show(text, None))


class Stuck(RaykornError):
    """The cluster did not come back."""
