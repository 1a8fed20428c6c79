"""An actor that hosts a state machine: it gives the turn loop a clock, a backend and Ray calls."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from raykorn.actors.runtime.actor import Actor, ActorUnavailable, Setup
from raykorn.actors.runtime.remote import proxy_for
from raykorn.actors.runtime.state_machine import StateMachine
from raykorn.actors.runtime.turn_loop import TurnHost, TurnLoop
from raykorn.actors.store.records import Changes
from raykorn.protocol.actor_calls import ActorHandle, DispatcherCalls, LifecycleState, ReceiverCalls
from raykorn.protocol.backend import Connection
from raykorn.protocol.errors import describe
from raykorn.protocol.messages import DISPATCHER, Batch
from raykorn.tracing.spans import SpanRecord

log = logging.getLogger(__name__)

M = TypeVar("M", bound=StateMachine)


class StateMachineActor(Actor, ReceiverCalls, TurnHost, Generic[M]):
    """No `await` falls within a change to the machine, so it needs no lock."""

    machine: M  # made by one of the start steps before `links`

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.loop = TurnLoop(self)
        self._backend: Connection | None = None
        self._dispatcher: DispatcherCalls | None = None
        self._dispatcher_epoch = 0
        self._outbox: list[Batch] = []  # not yet handed to the dispatcher
        self._posting = False  # whether a call to the dispatcher is under way
        self._alarm: asyncio.Handle | None = None
        self._waiters: list[tuple[Callable[[], bool], asyncio.Future[None]]] = []  # see `until`

    # Start steps

    async def open_backend(self) -> list[Any]:
        """Returns what exists on the backend. Later events go to the turn loop."""
        self._backend = self.setup.backend.connect(
            self.name, self.setup.epoch, self.loop.on_events, self.fail
        )
        self.lifecycle.own("backend", self._backend.close)
        return await self._backend.open()

    async def start_links(self) -> None:
        self.lifecycle.own("links", self._close_links)
        self.loop.start(self.machine)

    async def start_snapshot(self) -> None:
        await self.until(lambda: self.machine.synced)

    async def _close_links(self) -> None:
        self.set_alarm(None)
        for _, waiter in self._waiters:
            if not waiter.done():
                waiter.set_exception(self._unavailable())
        await self.background.cancel()

    # Calls from the supervisor and the dispatcher

    async def connect(self, name: str, epoch: int, handle: ActorHandle) -> None:
        if name == DISPATCHER and epoch > self._dispatcher_epoch:
            self._dispatcher, self._dispatcher_epoch = proxy_for(handle), epoch
            self.loop.on_new_dispatcher()

    async def deliver(self, batches: list[Batch]) -> list[Batch]:
        self.loop.on_batches(batches)
        self.loop.take_turn()
        replies, self._outbox = self._outbox, []
        return replies

    # For the calls that a subclass answers

    def require_serving(self) -> None:
        """The machine takes input, though its snapshot may not be whole yet."""
        if not self.loop.is_running:
            raise self._unavailable()

    def require_running(self) -> None:
        """Every start step has finished."""
        if self.lifecycle.state is not LifecycleState.RUNNING:
            raise self._unavailable()

    async def until(self, condition: Callable[[], bool]) -> None:
        """Wait until the condition holds after a turn."""
        self.require_serving()
        if not condition():
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append((condition, waiter))
            await waiter

    def _unavailable(self) -> ActorUnavailable:
        if self.lifecycle.failure:
            return ActorUnavailable(f"the {self.name} failed: {describe(self.lifecycle.failure)}")
        return ActorUnavailable(f"the {self.name} is {self.lifecycle.state}")

    # The turn loop's host

    def now(self) -> float:
        return time.time()

    def is_alive(self) -> bool:
        return self.lifecycle.state in (LifecycleState.STARTING, LifecycleState.RUNNING)

    def set_alarm(self, when: float | None) -> None:
        if self._alarm:
            self._alarm.cancel()
        if when is None:
            self._alarm = None
        elif (delay := when - time.time()) > 0:
            self._alarm = asyncio.get_running_loop().call_later(delay, self.loop.take_turn)
        else:
            self._alarm = asyncio.get_running_loop().call_soon(self.loop.take_turn)

    def record(self, spans: list[SpanRecord]) -> None:
        self.tracer.record(spans)

    def commit(self, changes: Changes) -> None:
        raise NotImplementedError(f"the {self.name} keeps no journal")

    def reply(self, ticket: str, answer: object) -> None:
        raise NotImplementedError(f"the {self.name} takes no requests")

    def perform(self, commands: list[Any]) -> None:
        if self._backend:
            self._backend.perform(commands)

    def send(self, batches: list[Batch]) -> None:
        if self._dispatcher is not None:
            self._outbox += batches
            if not self._posting:
                self._posting = True
                self.background.spawn(self._post())

    def finish_turn(self) -> None:
        for condition, waiter in self._waiters:
            if not waiter.done() and condition():
                waiter.set_result(None)
        self._waiters = [entry for entry in self._waiters if not entry[1].done()]

    async def _post(self) -> None:
        while self._outbox and self._dispatcher is not None:
            batches, self._outbox = self._outbox, []
            try:
                await self._dispatcher.post(batches)
            except Exception as error:  # the links send again what was not acknowledged
                log.debug("the dispatcher took no batch: %s", error)
        self._posting = False
