"""The four real actors on one event loop, with no Ray between them."""

import asyncio
import os
import threading
from types import SimpleNamespace

from raykorn.actors.core.actor import CoreActor
from raykorn.actors.dispatcher.actor import DispatcherActor
from raykorn.actors.placeholders.actor import PlaceholderActor
from raykorn.actors.runtime.actor import Setup
from raykorn.actors.shim.jobs.actor import ShimActor
from raykorn.actors.store.journal import Journal
from raykorn.actors.store.prepare import prepare_journal
from raykorn.actors.store.records import Changes, Settings
from raykorn.protocol.messages import DISPATCHER
from tests.actors.core.harness import partition_config

KINDS = (ShimActor, CoreActor, DispatcherActor, PlaceholderActor)


class Handle:
    def __init__(self, actor):
        self._actor = actor

    def __getattr__(self, method):
        return SimpleNamespace(remote=getattr(self._actor, method))


class EmptyBackend:
    """No nodes. It counts its open connections."""

    def __init__(self):
        self.open = set()

    def connect(self, owner, *_):
        async def open():
            self.open.add(owner)
            await asyncio.sleep(0)
            return []

        async def close():
            self.open.discard(owner)

        return SimpleNamespace(open=open, close=close, perform=lambda commands: None)


class Four:
    def __init__(self, folder, failpoints):
        self.backend, self._journal = EmptyBackend(), folder / "journal.db"
        prepare_journal(self._journal)
        journal = Journal.open(self._journal)
        journal.commit(
            journal.epoch("shim"), Changes(settings=Settings(partition_config("[{name: q}]"), ""))
        )
        self.actors = {
            kind.name: kind(
                Setup(
                    "test",
                    journal.next_epoch(kind.name),
                    self._journal,
                    folder / "spans",
                    folder,
                    self.backend,
                    failpoint=failpoints.get(kind.name),
                )
            )
            for kind in KINDS
        }
        journal.close()

    async def connect(self):
        dispatcher = self.actors[DISPATCHER]
        for name, actor in self.actors.items():
            if actor is not dispatcher:
                await actor.connect(DISPATCHER, 1, Handle(dispatcher))
                await dispatcher.connect(name, 1, Handle(actor))

    def leftovers(self):
        files = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        return [
            *(f"backend of {owner}" for owner in self.backend.open),
            *(file for file in files if file.startswith(str(self._journal))),
            *(thread.name for thread in threading.enumerate() if thread.name == "raykorn-spans"),
            *(task for task in asyncio.all_tasks() if task is not asyncio.current_task()),
        ]
