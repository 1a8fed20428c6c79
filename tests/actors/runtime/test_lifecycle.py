import asyncio
from contextlib import suppress

import pytest

from raykorn.actors.runtime.lifecycle import Interrupted, Lifecycle
from raykorn.protocol.actor_calls import LifecycleState


def steps(life, released, *names, then=None):
    async def acquire(name):
        life.own(name, lambda: released.append(name))
        if then and name == names[-1]:
            await then()

    return [(name, lambda name=name: acquire(name)) for name in names]


def test_stop_releases_in_reverse_and_only_once():
    async def scenario():
        life, released = Lifecycle(), []
        await life.start(steps(life, released, "a", "b", "c"))
        first, second = await asyncio.gather(life.stop(), life.stop())
        assert released == first.released == ["c", "b", "a"]
        assert first is second is await life.stop()
        assert life.state is LifecycleState.STOPPED

    asyncio.run(scenario())


def test_stop_before_start_is_valid_and_final():
    async def scenario():
        life, released = Lifecycle(), []
        assert (await life.stop()).released == []
        with pytest.raises(Interrupted):
            await life.start(steps(life, released, "a"))

    asyncio.run(scenario())


@pytest.mark.parametrize("how", ["stop", "cancel"])
def test_a_start_that_is_cut_short_releases_what_it_had(how):
    async def scenario():
        life, released, inside = Lifecycle(), [], asyncio.Event()

        async def hang():
            inside.set()
            await asyncio.Future()

        start = asyncio.create_task(life.start(steps(life, released, "a", "b", then=hang)))
        await inside.wait()
        await life.stop() if how == "stop" else start.cancel()
        with pytest.raises(Interrupted if how == "stop" else asyncio.CancelledError):
            await start
        assert (released, life.state) == (["b", "a"], LifecycleState.STOPPED)

    asyncio.run(scenario())


def test_a_release_that_fails_or_hangs_does_not_skip_the_rest():
    async def scenario():
        life, released = Lifecycle(), []
        life.own("first", lambda: released.append("first"))
        life.own("hangs", asyncio.Future)
        life.own("fails", lambda: 1 / 0)
        report = await life.stop(timeout=0.4)
        assert report.released == released == ["first"]
        assert report.failed == {
            "fails": "ZeroDivisionError: division by zero",
            "hangs": "it did not finish in time",
        }

    asyncio.run(scenario())


def test_what_a_step_acquires_after_the_stop_is_released_too():
    async def scenario():
        life, inside, stopped, released = Lifecycle(), *(asyncio.Event() for _ in range(3))

        async def deaf():
            inside.set()
            while not stopped.is_set():
                with suppress(asyncio.CancelledError):
                    await stopped.wait()
            life.own("late", released.set)

        start = asyncio.create_task(life.start([("deaf", deaf)]))
        await inside.wait()
        assert list((await life.stop(timeout=0.1)).failed) == ["the step 'deaf'"]
        stopped.set()
        await released.wait()
        await asyncio.gather(start, return_exceptions=True)

    asyncio.run(scenario())
