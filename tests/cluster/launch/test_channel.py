"""Calls between the supervisor and the API's process."""

import asyncio
import socket

import pytest

from raykorn.cluster.launch.channel import Channel, ChannelClosed
from raykorn.protocol.errors import NotFound


class Target:
    def __init__(self):
        self.began, self.ended = asyncio.Event(), asyncio.Event()

    async def echo(self, value):
        return value

    async def fail(self, error):
        raise error

    async def unpicklable(self):
        return lambda: None

    async def hang(self):
        self.began.set()
        try:
            await asyncio.Future()
        finally:
            self.ended.set()


def run(scenario):
    async def main():
        ours, theirs = [await Channel.over(end) for end in socket.socketpair()]
        target = Target()
        serving = asyncio.gather(ours.serve(Target()), theirs.serve(target))
        await scenario(ours.other_end, theirs, target)
        ours.close()
        await serving

    asyncio.run(main())


def test_results_and_errors_come_back_in_both_directions():
    async def scenario(calls, theirs, _):
        large = b"x" * 2**22
        both = asyncio.gather(calls.echo(large), theirs.other_end.echo(value=large))
        assert await both == [large, large]
        with pytest.raises(NotFound, match="no job"):
            await calls.fail(NotFound("no job"))
        with pytest.raises(RuntimeError, match="KeyError: 7"):
            await calls.fail(KeyError(7))
        with pytest.raises(RuntimeError, match="local object"):
            await calls.unpicklable()

    run(scenario)


def test_a_waiting_call_holds_up_no_other_and_is_cancelled_at_both_ends():
    async def scenario(calls, _, target):
        hanging = asyncio.create_task(calls.hang())
        await target.began.wait()
        assert await calls.echo(1) == 1
        hanging.cancel()
        await target.ended.wait()

    run(scenario)


def test_a_close_fails_the_calls_that_wait_and_those_that_follow():
    async def scenario(calls, theirs, target):
        hanging = asyncio.create_task(calls.hang())
        await target.began.wait()
        theirs.close()
        for call in (hanging, calls.echo(1)):
            with pytest.raises(ChannelClosed):
                await call
        await target.ended.wait()

    run(scenario)
