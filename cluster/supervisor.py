"""The process that `up` starts: it launches Ray, and keeps the four actors and the API running.

It reports to `up` in lines of JSON on standard output, until it is ready or has failed. The API has
a process of its own, whose calls to the actors this one passes on.
"""

from __future__ import annotations

import asyncio
import importlib
import logging
import os
import signal
import sys
import time
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from raykorn.actors.runtime.actor import Failpoint, Setup, log_to
from raykorn.actors.runtime.lifecycle import Background, Interrupted, Lifecycle, in_thread, repeat
from raykorn.cluster.api.listener import listen, url_of
from raykorn.cluster.launch import abandoned, jaeger, processes
from raykorn.cluster.launch.actor_proxies import ActorProxies
from raykorn.cluster.launch.api_supervisor import ApiSupervisor
from raykorn.cluster.launch.control import STOP_SIGNALS, Mode
from raykorn.cluster.launch.joined_ray import JoinedRay
from raykorn.cluster.launch.journal_keeper import JournalKeeper
from raykorn.cluster.launch.local_ray import LocalRay
from raykorn.cluster.launch.settings import read_queues
from raykorn.cluster.launch.watchdog import Stalled, Watchdog, machine_share
from raykorn.cluster.statedir import StateDir, ensure_secret, write_private
from raykorn.protocol.actor_calls import Call, LifecycleState
from raykorn.protocol.api_calls import ApiSetup, SupervisorCalls
from raykorn.protocol.backend import Inventory
from raykorn.protocol.errors import BadInput, RaykornError, Unavailable, describe
from raykorn.protocol.journal_url import EXAMPLE
from raykorn.protocol.launch import LaunchConfig, read_launch_config
from raykorn.protocol.runner import SessionRequest, SessionState
from raykorn.protocol.tls import own_certificate
from raykorn.protocol.views import StatusView
from raykorn.tracing.export import chosen_export, proxy_exceptions
from raykorn.tracing.tracer import Tracer

if TYPE_CHECKING:
    from raykorn.cluster.backends.ray.session_relay import SessionRelay
    from raykorn.cluster.launch.actor_supervisor import ActorSupervisor

START_TIMEOUT = 180.0  # for each step of the start, as a `Watchdog` counts time
STOP_TIMEOUT = 120.0

log = logging.getLogger("raykorn.supervisor")


class Supervisor(SupervisorCalls):
    def __init__(self, state: StateDir, config_path: Path | None, flags: list[str]) -> None:
        self._report_fd = os.dup(1)
        os.dup2(2, 1)  # so that `up` does not take what Ray prints for a report
        self._state = state
        self._config_path = config_path
        self._foreground = "foreground" in flags
        self._wants_jaeger = "jaeger" in flags
        self._is_standby = "standby" in flags
        self._standby_reports = 0  # how often it has found that it must go on waiting
        self._lifecycle = Lifecycle()
        self._background = Background(self._fail)
        self._ray: LocalRay | JoinedRay  # set by its start step, as are the other parts
        self._stop_requested = asyncio.Event()  # by a signal or by a failure
        self._mode = Mode.STOP  # what the stop does with running tasks
        self._proxies = ActorProxies(self.call_actor)
        self._sessions: SessionRelay | None = None  # only the Ray backend has them
        self._step = ""  # of the start, as it was last reported to `up`
        self._adopted = False  # whether Ray was running already, perhaps with tasks
        self._was_ready = False  # whether the start finished
        self._ray_has_died = False
        self._error: BaseException | None = None  # the first failure

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        for mode, number in (*STOP_SIGNALS.items(), (Mode.STOP, signal.SIGINT)):
            loop.add_signal_handler(number, self._request_stop, mode)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # `up` blocked them until they had handlers
        loop.add_reader(sys.stdin, self._on_up_exited)
        starting = asyncio.create_task(self._start())
        watching = asyncio.create_task(self._watch_start(starting))
        await self._stop_requested.wait()
        if self._was_ready and not self._error:
            await self._end_tasks()
        report = await self._lifecycle.stop(STOP_TIMEOUT)
        await asyncio.gather(starting, watching)
        log.info(
            "stopped; released %s; could not release %s",
            report.released,
            report.failed or "nothing",
        )
        for name, cause in report.failed.items():
            self._report(warning=f"could not release {name}: {cause}")
        if self._error is None:
            return 0
        ours = isinstance(self._error, RaykornError)
        log.error("%s", describe(self._error), exc_info=None if ours else self._error)
        self._report(error=describe(self._error))
        return BadInput.exit_status if isinstance(self._error, BadInput) else 1

    # Calls from the API

    async def status(self) -> StatusView:
        problem = self._actors.config_problem()
        admission_url = self._config.kubernetes.admission_url
        return StatusView(
            actors=self._actors.status(),
            api_url=self._url,
            grpc_address=self._api.grpc_address,
            ray_address=self._ray.address,
            supervisor_pid=os.getpid(),
            cluster=self._cluster,
            backend=self._config.backend,
            state_dir=str(self._state.path),
            stopping=self._stop_requested.is_set(),
            jaeger_url=os.environ.get(jaeger.UI_VARIABLE, "").rstrip("/") or None,
            api_pid=self._api.pid,
            api_restarts=self._api.restarts,
            journal=str(self._journal.address),
            journal_error=self._journal.problem,
            standbys=self._journal.standbys,
            config_error=problem.text if problem else "",
            scheduling=not (problem and problem.stops_scheduling),
            admission_url=admission_url,
            admission_error=admission_url and self._api.admission_error,
        )

    async def call_actor(self, name: str, call: Call, restart_timeout: float) -> bytes:
        return await self._actors.call(name, call, restart_timeout)

    async def inventory(self) -> Inventory:
        return await self._backend.inventory()

    async def ask_session(
        self, node: str, generation: str, request: SessionRequest
    ) -> SessionState | None:
        if self._sessions is None:
            raise BadInput(f"the {self._config.backend} backend has no interactive sessions")
        return await self._sessions.ask(node, generation, request)

    # Starting

    async def _start(self) -> None:
        steps = {
            "Reading the configuration": self._read_config,
            "Opening the journal": self._open_journal,
            **({"Starting Jaeger": self._start_jaeger} if self._wants_jaeger else {}),
            "Starting Ray": self._start_ray,
            "Connecting to Ray": self._connect,
            "Starting the four actors": self._start_actors,
            "Opening the API": self._serve,
        }

        async def announce(step: str) -> None:
            self._report_step(step)
            await steps[step]()

        try:
            await self._lifecycle.start((step, partial(announce, step)) for step in steps)
        except Interrupted:
            return
        except Exception as error:
            self._fail(error)
            return
        self._was_ready = True
        self._report(ready=await self.status())

    async def _watch_start(self, starting: asyncio.Task[None]) -> None:
        def progress() -> object:
            actors = self._actors.status() if hasattr(self, "_actors") else None
            # A standby waits for as long as it takes, for its lease and for its database.
            waits = self._standby_reports, self._is_standby and self._has_outage() and time.time()
            return self._step, waits, actors

        try:
            await Watchdog(START_TIMEOUT, machine_share, progress).wait(asyncio.shield(starting))
        except Stalled:
            cause = f"{self._step} made no progress for {START_TIMEOUT:.0f}s"
            self._fail(RaykornError(f"{cause}; see {self._state.logs}"))

    def _has_outage(self) -> bool:
        return hasattr(self, "_journal") and bool(self._journal.problem)

    async def _read_config(self) -> None:
        path = self._config_path
        self._config, warnings = read_launch_config(path) if path else (LaunchConfig(), [])
        self._queues, more = read_queues(self._config)
        self._journal = JournalKeeper(self._state, self._config, path, self._fail)
        if self._is_standby and not self._config.journal:
            raise BadInput(f"a standby needs its leader's journal; set `journal: {EXAMPLE}`")
        extra = [
            "kubernetes_asyncio",
            *(["cryptography"] if self._config.kubernetes.admission else []),
        ]
        if self._config.backend == "kubernetes" and not all(map(find_spec, extra)):
            raise BadInput(
                'the kubernetes backend is an extra; add it with: pip install ".[kubernetes]"'
            )
        # The API of a supervisor that was killed may not have let go of the port yet.
        await in_thread(partial(processes.kill_all, self._state, processes.API))
        self._listener, notes = listen(self._config.api, self._state.api_port)
        self._lifecycle.own("API port", self._listener.close)
        self._url = url_of(self._config.api, self._listener.getsockname()[1])
        # A Jaeger of our own replaces the collector that the variables name.
        tracing = [] if self._wants_jaeger else chosen_export(os.environ).warnings
        self._warn(warnings + more + notes + tracing)
        if files := os.environ.get("KUBECONFIG"):  # its paths may be relative to the user's folder
            named = filter(None, files.split(os.pathsep))
            os.environ["KUBECONFIG"] = os.pathsep.join(map(os.path.abspath, named))
        os.chdir(self._state.logs)  # Ray would put the user's folder on its workers' import path
        self._api = ApiSupervisor(self._state, self._listener, self._fail)
        self._lifecycle.own("API process", self._api.stop)

    async def _open_journal(self) -> None:
        self._lifecycle.own("journal", self._journal.close)
        self._warn(await self._journal.prepare())
        if self._is_standby:
            self._lifecycle.own("API address", partial(self._state.api_url.unlink, missing_ok=True))
            self._warn(await self._journal.standby_warnings())
            await self._journal.stand_by(self._listener, self._report_standby)
        else:
            await self._journal.lead(self._report_step)
        self._warn(await self._journal.open(self._queues))
        if self._config.isolation.run_as_submitter:
            self._state.path.chmod(0o700)  # a folder that was there before `up` may be open to all
        self._cluster = self._journal.cluster

    def _report_standby(self, obstacle: str) -> None:
        self._standby_reports += 1
        if self._standby_reports == 1:
            self._warn([f"it cannot take over for now: {obstacle}"] if obstacle else [])
            if tls := self._config.api.tls:
                write_private(self._state.api_cert, own_certificate(Path(tls.cert)))
            ensure_secret(self._state.token)
            write_private(self._state.api_url, self._url)
            self._report(ready={"standby": True, "api_url": self._url})

    async def _start_jaeger(self) -> None:
        """Before Ray, so that tasks inherit the variables and can send spans of their own."""
        self._lifecycle.own("Jaeger", self._stop_jaeger)
        os.environ.update((await jaeger.adopt_or_start(self._state)).environment)

    async def _start_ray(self) -> None:
        os.environ.update(proxy_exceptions(os.environ))  # for the spans that tasks send themselves
        state, address = self._state, self._config.ray.address
        local = address == "local"
        self._ray = LocalRay(state, self._config) if local else JoinedRay(state, address)
        self._adopted = self._ray.adopt() or (not local and self._journal.has_tasks_on_ray)
        self._lifecycle.own("Ray", self._stop_ray)
        self._warn(await self._ray.start(self._report_step))
        if local:  # now, so that a daemon's death ends the wait for a connection
            self._lifecycle.own("early watchers", self._background.cancel)
            self._background.spawn(self._watch_ray())

    async def _connect(self) -> None:
        def load() -> None:
            # These take seconds to import, and a stop must work meanwhile.
            for module in ("launch.backends", "launch.actor_supervisor"):
                importlib.import_module(f"raykorn.cluster.{module}")
            self._ray.connect(self._journal.namespace)

        await in_thread(load)
        from raykorn.cluster.launch.backends import agents_of, make_backend, make_session_relay

        parts = (self._config, self._state, self._cluster)
        self._backend = make_backend(*parts, self._queues.text, self._journal.database)
        self._sessions = make_session_relay(*parts)
        self._lifecycle.own("agents and placement groups", self._dismantle)
        if self._config.backend == "ray":
            await self._journal.note_ray(self._ray.address, agents_of(*parts).owner)
        if isinstance(self._ray, JoinedRay):
            self._warn(await in_thread(partial(abandoned.warnings, self._cluster)))

    async def _start_actors(self) -> None:
        from raykorn.cluster.launch.actor_supervisor import ActorSupervisor
        from raykorn.cluster.launch.backends import FOR_JOBS, FOR_PODS

        if on_kubernetes := self._config.backend == "kubernetes":
            self._warn(await self._backend.prepare())
        kinds = FOR_PODS if on_kubernetes else FOR_JOBS
        hang_timeout, env = self._config.supervisor.hang_timeout, self._ray.actor_environment()
        tracer = Tracer(self._cluster, "supervisor", self._state.spans)
        self._lifecycle.own("tracer", partial(in_thread, tracer.close))
        outage = self._journal.outage
        self._actors: ActorSupervisor = ActorSupervisor(
            kinds,
            self._setup,
            outage,
            self._state,
            self._cluster,
            hang_timeout,
            env,
            tracer,
            self._fail,
        )
        self._lifecycle.own("actors", self._stop_actors)
        self._lifecycle.own("watchers", self._background.cancel)
        if isinstance(self._ray, JoinedRay):
            self._background.spawn(self._watch_ray())
        starting = self._actors.start(may_fail=not self._is_standby)
        if on_kubernetes:
            await starting
            self._warn([problem.text] if (problem := self._actors.config_problem()) else [])
        else:
            shortfalls, _ = await asyncio.gather(self._backend.prepare(), starting)
            self._warn(shortfalls)

    async def _serve(self) -> None:
        self._lifecycle.own("API", self._api.stop)  # again, so that it stops before the actors
        self._lifecycle.own("API address", partial(self._state.api_url.unlink, missing_ok=True))
        path = (await in_thread(self._ray.node_environment)).get("PATH", "")
        setup = ApiSetup(self._config, self._state.path, time.time(), self._journal.database, path)
        setup = setup._replace(queues=self._queues.text)
        await self._journal.patiently(partial(self._api.open, setup, self))
        admission = self._config.kubernetes.admission
        if admission and admission.url and self._api.admission_error:
            self._warn([f"the admission webhook: {self._api.admission_error}"])
        write_private(self._state.api_url, self._url)
        self._start_maintenance()

    def _start_maintenance(self) -> None:
        from raykorn.cluster.backends.ray.autoscaler import Autoscaler
        from raykorn.cluster.launch import log_retention, maintenance

        periodic = Background(self._fail)
        self._lifecycle.own("maintenance", periodic.cancel)
        retention, journal = self._config.retention, self._journal.address
        expire = partial(maintenance.expire_uploads, self._state, journal, retention.failed_uploads)
        periodic.spawn(repeat(600, partial(in_thread, expire)))
        logs = log_retention.LogRetention(self._state, journal, self._cluster, retention)
        periodic.spawn(repeat(log_retention.CHECK_INTERVAL, partial(in_thread, logs.check)))
        if isinstance(self._ray, JoinedRay):
            autoscaler = Autoscaler(self._cluster, self._config.defaults.memory)
            show_demand = partial(maintenance.tell_the_autoscaler, self._proxies, autoscaler)
            periodic.spawn(repeat(2, show_demand))

    def _setup(self, actor: str, failpoint: Failpoint | None) -> Setup:
        return Setup(
            cluster=self._cluster,
            epoch=self._journal.next_epoch(actor),
            journal=self._journal.address,
            spans=self._state.spans,
            logs=self._state.logs,
            backend=self._backend,
            kept_jobs=self._config.retention.jobs,
            drains_bad_nodes=self._config.ray.drain_bad_nodes,
            failpoint=failpoint,
            scheduler_name=self._config.kubernetes.scheduler_name,
            otel={name: value for name, value in os.environ.items() if name.startswith("OTEL_")},
        )

    # Stopping

    @property
    def _keeps_tasks(self) -> bool:
        """Whether tasks outlive this process. A failed start leaves adopted tasks running."""
        wanted = self._mode is Mode.KEEP_TASKS if self._was_ready else self._adopted
        # Tasks die with a local cluster's head, but not with our node of a joined one.
        return isinstance(self._ray, JoinedRay) if self._ray_has_died else wanted

    def _request_stop(self, mode: Mode) -> None:
        log.info("asked to stop: %s", mode)
        # Only a drain can change its mode. The other modes have begun what cannot be undone.
        draining = self._mode is Mode.DRAIN and self._lifecycle.state is LifecycleState.RUNNING
        if draining or not self._stop_requested.is_set():
            self._mode = mode
        self._stop_requested.set()

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._stop_requested.set()

    def _on_up_exited(self) -> None:
        asyncio.get_running_loop().remove_reader(sys.stdin)
        if self._foreground or not (self._was_ready or self._standby_reports):
            self._request_stop(Mode.STOP)

    async def _watch_ray(self) -> None:
        try:
            await self._ray.keep()
        except RaykornError:
            self._ray_has_died = True
            raise

    async def _end_tasks(self) -> None:
        """Stop or drain tasks through the shim, so that each end is journalled and traced.

        Any that outlast their grace are killed when Ray is stopped.
        """
        clock, deadline = asyncio.get_running_loop().time, None
        while self._mode is not Mode.KEEP_TASKS and not self._error:
            stopping = self._mode is Mode.STOP
            try:
                running, grace = await self._proxies.shim(restart_timeout=5).close(stopping)
            except Unavailable:
                # A drain waits for the shim to return, and a stop goes on without it.
                running, grace = (0 if stopping else 1), 0
            if stopping:
                deadline = deadline or clock() + grace + 10
            if not running or (deadline and clock() > deadline):
                return
            with suppress(OSError):
                self._state.busy.write_text(str(running))
            await asyncio.sleep(0.05 if stopping else 0.2)

    async def _stop_actors(self) -> None:
        for name, report in (await self._actors.stop()).items():
            log.info("the %s stopped: %s", name, report or "it gave no report")

    async def _dismantle(self) -> None:
        """On a joined cluster, what runs may by now be another leader's."""
        is_ours = await self._journal.still_leads() or isinstance(self._ray, LocalRay)
        if is_ours and not self._ray_has_died:
            await self._backend.tear_down(self._keeps_tasks)
            if not self._keeps_tasks and isinstance(self._ray, JoinedRay):
                self._state.joined.unlink(missing_ok=True)
                await self._journal.note_no_tasks()
        if self._journal.is_deposed:
            self._state.joined.unlink(missing_ok=True)

    async def _stop_jaeger(self) -> None:
        if not self._keeps_tasks:
            await in_thread(partial(processes.kill_all, self._state, processes.JAEGER))

    async def _stop_ray(self) -> None:
        if self._keeps_tasks:
            return
        if left := await in_thread(partial(processes.sweep, self._state)):
            raise RaykornError(f"{len(left)} processes would not die")
        if isinstance(self._ray, LocalRay):
            await self._journal.note_no_tasks()

    def _report_step(self, step: str) -> None:
        self._step = step
        self._report(progress=step)

    def _warn(self, warnings: list[str]) -> None:
        for warning in warnings:
            log.warning("%s", warning)  # a standby takes over long after its `up` has returned
            self._report(warning=warning)

    def _report(self, **fields: object) -> None:
        with suppress(OSError):  # `up` has returned
            os.write(self._report_fd, msgspec.json.encode(fields) + b"\n")


if __name__ == "__main__":
    folder, config_file, *given_flags = sys.argv[1:]
    state_dir = StateDir(Path(folder))
    log_to(state_dir.logs / "supervisor.log")
    supervisor = Supervisor(state_dir, Path(config_file) if config_file else None, given_flags)
    # Not asyncio.run or sys.exit: they would wait for Ray's threads, and Ray may be gone.
    os._exit(asyncio.new_event_loop().run_until_complete(supervisor.run()))
