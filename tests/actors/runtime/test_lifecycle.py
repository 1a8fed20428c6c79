import asyncio
from contextlib import suppress

import pytest

from raykorn.actors.runtime.lifecycle import Interrupted, Lifecycle
from raykorn.protocol.actor_calls import LifecycleState


def steps(lifecycle, released, *names, then=None):
    async def acquire(name):
        lifecycle.own(name, lambda: released.append(name))
        if then and name == names[-1]:
            await then()

    return [(name, lambda name=name: acquire(name)) for name in names]


def test_stop_releases_in_reverse_and_only_once():
    async def scenario():
        lifecycle, released = Lifecycle(), []
        await lifecycle.start(steps(lifecycle, released, "a", "b", "c"))
        first, second = await asyncio.gather(lifecycle.stop(), lifecycle.stop())
        assert released == first.released == ["c", "b", "a"]
        assert first is second is await lifecycle.stop()
        assert lifecycle.state is LifecycleState.STOPPED

    asyncio.run(scenario())


def test_stop_before_start_is_valid_and_final():
    async def scenario():
        lifecycle, released = Lifecycle(), []
        assert (await lifecycle.stop()).released == []
        with pytest.raises(Interrupted):
            await lifecycle.start(steps(lifecycle, released, "a"))

    asyncio.run(scenario())


@pytest.mark.parametrize("how", ["stop", "cancel"])
def test_a_start_that_is_cut_short_releases_what_it_had(how):
    async def scenario():
        lifecycle, released, inside = Lifecycle(), [], asyncio.Event()

        async def hang():
            inside.set()
            await asyncio.Future()

        start = asyncio.create_task(
            lifecycle.start(steps(lifecycle, released, "a", "b", then=hang))
        )
        await inside.wait()
        await lifecycle.stop() if how == "stop" else start.cancel()
        with pytest.raises(Interrupted if how == "stop" else asyncio.CancelledError):
            await start
        assert (released, lifecycle.state) == (["b", "a"], LifecycleState.STOPPED)

    asyncio.run(scenario())


def test_a_release_that_fails_or_hangs_does_not_skip_the_rest():
    async def scenario():
        lifecycle, released = Lifecycle(), []
        lifecycle.own("first", lambda: released.append("first"))
        lifecycle.own("hangs", asyncio.Future)
        lifecycle.own("fails", lambda: 1 / 0)
        report = await lifecycle.stop(timeout=0.4)
        assert report.released == released == ["first"]
        assert report.failed == {
            "fails": "ZeroDivisionError: division by zero",
            "hangs": "it did not finish in time",
        }

    asyncio.run(scenario())


def test_what_a_step_acquires_after_the_stop_is_released_too():
    async def scenario():
        lifecycle, inside, stopped, released = Lifecycle(), *(asyncio.Event() for _ in range(3))

        async def ignores_cancel():
            inside.set()
            while not stopped.is_set():
                with suppress(asyncio.CancelledError):
                    await stopped.wait()
            lifecycle.own("late", released.set)

        start = asyncio.create_task(lifecycle.start([("ignores_cancel", ignores_cancel)]))
        await inside.wait()
        assert list((await lifecycle.stop(timeout=0.1)).failed) == ["the step 'ignores_cancel'"]
        stopped.set()
        await released.wait()
        await asyncio.gather(start, return_exceptions=True)

    asyncio.run(scenario())
