import pytest

from tests.cluster.live import RayObserver

pytestmark = pytest.mark.ray

FIRST_CALL = """
import asyncio
from raykorn.cluster.backends.ray.agents import Agents
from raykorn.cluster.backends.ray.nodes import live_nodes
door = Agents("slow", "slow", None).of(live_nodes()["a"])
address = asyncio.run(asyncio.wait_for(door.call("free_address", timeout=0.001), 90))
"""


def test_an_agent_that_is_still_loading_is_not_taken_for_hung(cluster):
    """No agent loads within that timeout, so each would be killed in turn."""
    cluster.up()
    with RayObserver(cluster) as ray:
        assert ray(f"exec({FIRST_CALL!r}, names := {{}}) or names['address'][0]") == "127.0.0.1"
