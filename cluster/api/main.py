"""The API's process, which serves HTTP, gRPC and Kubernetes' admission, and sends notifications.

`launch/api_supervisor.py` starts it. It reads jobs from the journal, and reaches the actors through
the supervisor. So it needs no Ray, and no request can make the supervisor late.
"""

from __future__ import annotations

import asyncio
import os
import resource
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from raykorn.actors.runtime.actor import log_to
from raykorn.actors.runtime.gc_tuning import tune_garbage_collector
from raykorn.actors.runtime.lifecycle import Background, Lifecycle, repeat
from raykorn.cluster.api.server import Server
from raykorn.cluster.api.service import SAMPLE_EVERY, Service
from raykorn.cluster.api.si_server import SiServer
from raykorn.cluster.api.webhooks.sender import Webhooks
from raykorn.cluster.launch.channel import Channel
from raykorn.cluster.statedir import StateDir, write_private
from raykorn.protocol.api_calls import ApiCalls, ApiSetup
from raykorn.protocol.errors import BadInput, RaykornError, describe
from raykorn.protocol.tls import own_certificate

if TYPE_CHECKING:  # it needs the extra `kubernetes`
    from raykorn.cluster.backends.kubernetes.admission.webhook import AdmissionWebhook

MAX_OPEN_FILES = 65536  # each connection is one


class ApiMain(ApiCalls):
    def __init__(self, channel: Channel, listener: socket.socket) -> None:
        self._channel = channel
        self._listener = listener
        self._lifecycle = Lifecycle()
        self._admission: AdmissionWebhook | None = None

    async def run(self) -> None:
        await self._channel.serve(self)
        await self._lifecycle.stop()

    async def open(self, setup: ApiSetup) -> str:
        state, fail = StateDir(setup.state_dir), self._lifecycle.fail
        log_to(state.logs / "api.log")
        supervisor = self._channel.other_end
        service = Service(
            setup.config, state, supervisor, setup.started, setup.node_path, setup.database
        )
        sampling = Background(fail)
        self._lifecycle.own("sampling", sampling.cancel)
        sampling.spawn(repeat(SAMPLE_EVERY, service.take_sample))
        webhooks = Webhooks(service, fail)
        self._lifecycle.own("webhooks", webhooks.close)
        webhooks.open()
        server = Server(service, fail)
        self._lifecycle.own("HTTP", server.close)
        if tls := setup.config.api.tls:
            write_private(state.api_cert, own_certificate(Path(tls.cert)))
        si_server = SiServer(service)
        self._lifecycle.own("gRPC", si_server.close)
        grpc_address = await _open_grpc(si_server, setup)
        await server.open(self._listener)
        if setup.config.kubernetes.admission:
            await self._open_admission(setup)
        tune_garbage_collector()
        return grpc_address

    async def _open_admission(self, setup: ApiSetup) -> None:
        from raykorn.cluster.backends.kubernetes.admission.webhook import AdmissionWebhook
        from raykorn.cluster.backends.kubernetes.connection import ConnectionConfig

        settings, partition = setup.config.kubernetes, setup.config.partition
        config = ConnectionConfig(settings, "", partition, setup.queues, dict(os.environ))
        self._admission = AdmissionWebhook(config, self._lifecycle.fail)
        self._lifecycle.own("admission webhook", self._admission.close)
        await self._admission.open(waits=setup.grpc_address is None)  # only `up` waits

    async def health(self, after: float) -> str:
        await asyncio.sleep(after)
        if self._lifecycle.failure:
            raise RaykornError(describe(self._lifecycle.failure))
        return self._admission.problem if self._admission else ""


async def _open_grpc(server: SiServer, setup: ApiSetup) -> str:
    config = setup.config.grpc
    if setup.grpc_address:
        with suppress(BadInput):  # another program has taken the port
            return await server.open(config.host, int(setup.grpc_address.rpartition(":")[2]))
    return await server.open(config.host, config.port or 0)


async def _main(channel_end: socket.socket, listener: socket.socket) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MAX_OPEN_FILES)), hard))
    await ApiMain(await Channel.over(channel_end), listener).run()
    os._exit(0)  # a normal exit would wait for the queries that still run on threads


if __name__ == "__main__":
    asyncio.run(_main(*(socket.socket(fileno=int(number)) for number in sys.argv[1:])))
