"""Serves si.v1 over gRPC. It checks tokens and carries bytes; the core's `si` does the rest."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import grpc
from google.protobuf.message import DecodeError

from raykorn.cluster.api.service import Service
from raykorn.cluster.api.tokens import ADMIN, READER, Caller
from raykorn.protocol import si
from raykorn.protocol.actor_calls import ResourceManagerCalls
from raykorn.protocol.errors import BadInput, Forbidden, NotFound, Unavailable, quote

MAX_MESSAGE = 16 * 2**20
_CODES = {
    Forbidden: grpc.StatusCode.PERMISSION_DENIED,
    NotFound: grpc.StatusCode.FAILED_PRECONDITION,
    BadInput: grpc.StatusCode.INVALID_ARGUMENT,
    DecodeError: grpc.StatusCode.INVALID_ARGUMENT,
    Unavailable: grpc.StatusCode.UNAVAILABLE,
}

Context: TypeAlias = Any  # grpc.aio.ServicerContext, which has no stubs


class Registration(NamedTuple):
    id: str
    user: str
    epoch: int  # of the core that has it


class SiServer:
    def __init__(self, service: Service) -> None:
        self._service = service
        # A new core knows no resource manager, so a stream's calls do not wait for one.
        self._core: ResourceManagerCalls = service.actors.core(restart_timeout=0)
        self._registered: dict[str, Registration] = {}
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_MESSAGE)]
        self._server = grpc.aio.server(options=options)
        handlers = {
            f"Update{name}": grpc.stream_stream_rpc_method_handler(partial(self._serve, name))
            for name in si.STREAMS
        }
        handlers["RegisterResourceManager"] = grpc.unary_unary_rpc_method_handler(self._register)
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(si.SERVICE, handlers)]
        )

    async def open(self, host: str, port: int) -> str:
        host = f"[{host}]" if ":" in host else host
        try:
            if tls := self._service.config.grpc.tls:
                pair = Path(tls.key).read_bytes(), Path(tls.cert).read_bytes()
                credentials = grpc.ssl_server_credentials([pair])
                port = self._server.add_secure_port(f"{host}:{port}", credentials)
            else:
                port = self._server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            raise BadInput(f"gRPC cannot listen on port {port} of {host}") from None
        await self._server.start()
        return f"{host}:{port}"

    async def close(self) -> None:
        await self._server.stop(None)

    async def _register(self, data: bytes, context: Context) -> bytes:
        async with _errors_as_status(context):
            caller, service = await self._caller(context), self._service
            request = si.message("RegisterResourceManagerRequest").FromString(data)
            if not request.rmID:
                raise BadInput("rmID is required")
            if earlier := self._registered.get(request.rmID):
                _check_owner(earlier, caller)
            queues = await service.read_queues(request.config or service.settings().text, "config")
            epoch = await service.actors.core().register_resource_manager(
                request.rmID, service.other_partitions(queues)
            )
            self._registered[request.rmID] = Registration(request.rmID, caller.user, epoch)
        return b""

    async def _serve(self, stream: str, _: object, context: Context) -> None:
        """A stream belongs to the resource manager that its first request names."""
        async with _errors_as_status(context):
            caller = await self._caller(context)
            if (first := await context.read()) is grpc.aio.EOF:
                return
            if (manager := self._registered.get(id := _sender(stream, first))) is None:
                raise NotFound(f"{quote(id)} has not registered")
            _check_owner(manager, caller)
            reader = await self._core.open_si_stream(manager.epoch, manager.id, stream)
            reading = asyncio.create_task(self._read(manager, stream, first, context))
            try:
                # A write waits for the reader, and the core holds the rest meanwhile.
                while True:
                    responses = await self._core.si_responses(
                        manager.epoch, manager.id, stream, reader
                    )
                    if responses is None:
                        return
                    await self._caller(context)  # the token may have been revoked, or have expired
                    for response in responses:
                        await context.write(response)
                    if reading.done():
                        reading.result()
            finally:
                reading.cancel()
                with suppress(asyncio.CancelledError, Exception):
                    await reading

    async def _read(self, manager: Registration, stream: str, data: Any, context: Context) -> None:
        while data is not grpc.aio.EOF:
            if _sender(stream, data) != manager.id:
                raise BadInput(f"this stream belongs to {quote(manager.id)}")
            await self._core.si_request(manager.epoch, manager.id, stream, data)
            data = await context.read()

    async def _caller(self, context: Context) -> Caller:
        header = dict(context.invocation_metadata() or ()).get("authorization", "")
        caller = self._service.tokens.for_header(header)
        if caller is None:
            cause = self._service.tokens.why_refused(header)
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, cause)
        assert caller
        if caller.role == READER:
            raise Forbidden("this token may only read")
        return caller


def _sender(stream: str, data: bytes) -> str:
    return str(si.message(f"{stream}Request").FromString(data).rmID)


def _check_owner(manager: Registration, caller: Caller) -> None:
    if caller.user != manager.user and caller.role != ADMIN:
        raise Forbidden(f"{quote(manager.id)} was registered by {manager.user}")


@asynccontextmanager
async def _errors_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except (BadInput, DecodeError, Unavailable) as error:
        code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
        await context.abort(code, str(error)[:4000])
