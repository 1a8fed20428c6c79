"""Calls in both directions between the supervisor and the API's process, over a socket pair.

Each message is a length, and then a pickle of its kind, its call's number and its content. Only
those two processes hold the sockets. Calls overlap, and a call that is cancelled at one end is
cancelled at the other too.
"""

import asyncio
import itertools
import logging
import pickle
import socket
import struct
from contextlib import suppress
from enum import Enum, auto
from typing import Any

from typing_extensions import Self

from raykorn.actors.runtime.remote import Proxy
from raykorn.protocol.actor_calls import Call
from raykorn.protocol.errors import RaykornError, Unavailable, describe

_LENGTH = struct.Struct("!Q")

log = logging.getLogger(__name__)


class Kind(Enum):
    CALL = auto()
    CANCEL = auto()
    RESULT = auto()
    ERROR = auto()


class ChannelClosed(Unavailable):
    """The other process has closed its end, or has died."""


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._numbers = itertools.count()
        self._awaited: dict[int, asyncio.Future[Any]] = {}  # the answers to our calls
        self._answering: dict[int, asyncio.Task[None]] = {}  # the other end's calls
        self.other_end = Proxy(self._call)

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    async def serve(self, target: object) -> None:
        """Answer calls with the target's methods, and receive answers, until either end closes."""
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
                    self._receive(target, *pickle.loads(await self._reader.readexactly(length)))
        finally:
            self.close()

    def close(self) -> None:
        self._writer.transport.abort()
        for task in self._answering.values():
            task.cancel()
        for answer in self._awaited.values():
            if not answer.done():
                answer.set_exception(_closed())

    async def _call(self, method: str, /, *args: object, **kwargs: object) -> Any:
        if self._writer.is_closing():
            raise _closed()
        number = next(self._numbers)
        self._send(Kind.CALL, number, Call(method, args, kwargs))
        answer = self._awaited[number] = asyncio.get_running_loop().create_future()
        try:
            return await answer
        except asyncio.CancelledError:
            self._send(Kind.CANCEL, number, None)
            raise
        finally:
            del self._awaited[number]

    def _receive(self, target: object, kind: Kind, number: int, content: Any) -> None:
        if kind is Kind.CALL:
            self._answering[number] = asyncio.create_task(self._answer(target, number, content))
            self._answering[number].add_done_callback(lambda _: self._answering.pop(number))
        elif kind is Kind.CANCEL:
            if task := self._answering.get(number):
                task.cancel()
        elif (answer := self._awaited.get(number)) and not answer.done():
            (answer.set_result if kind is Kind.RESULT else answer.set_exception)(content)

    async def _answer(self, target: object, number: int, call: Call) -> None:
        try:
            self._send(Kind.RESULT, number, await call.apply(target))
        except RaykornError as error:
            self._send(Kind.ERROR, number, error)
        except Exception as error:  # a bug, whose class the other end may not be able to load
            log.exception("the call %s failed", call.method)
            self._send(Kind.ERROR, number, RuntimeError(describe(error)))

    def _send(self, kind: Kind, number: int, content: object) -> None:
        if not self._writer.is_closing():
            message = pickle.dumps((kind, number, content))
            self._writer.write(_LENGTH.pack(len(message)) + message)


def _closed() -> ChannelClosed:
    return ChannelClosed("the scheduler is stopping")
