"""Passes the API's requests for interactive sessions on to the nodes' runners."""

import asyncio

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.actors.runtime.timeouts import async_timeout
from raykorn.cluster.backends.ray.agents import AgentClient, Agents
from raykorn.cluster.backends.ray.nodes import live_nodes
from raykorn.cluster.node.runner.session_requests import MAX_WAIT
from raykorn.protocol import runner as wire
from raykorn.protocol.errors import BadInput, Unavailable

TIMEOUT = MAX_WAIT + 20
MAX_CLIENTS = 1000  # the nodes whose agents are remembered


class SessionRelay:
    def __init__(self, agents: Agents) -> None:
        self._agents = agents
        self._clients: dict[tuple[str, str], AgentClient] = {}  # by node's name and generation

    async def ask(
        self, node: str, generation: str, request: wire.SessionRequest
    ) -> wire.SessionState | None:
        """None means that the session does not exist, or has gone with its node."""
        if (client := await self._client(node, generation)) is None:
            return None
        try:
            async with async_timeout(TIMEOUT):
                reply = await client.ask_session(request)
        except (asyncio.TimeoutError, OSError):
            self._clients.pop((node, generation), None)  # so that the next request looks again
            raise Unavailable(f"node {node} does not answer") from None
        if "protocol" in reply:
            raise BadInput(
                f"node {node} has no sessions until its tasks from before the upgrade end"
            )
        return reply["state"]

    async def _client(self, name: str, generation: str) -> AgentClient | None:
        if (name, generation) not in self._clients:
            node = (await in_thread(live_nodes)).get(name)
            if node is None or generation not in ("", node.generation):
                return None
            if len(self._clients) >= MAX_CLIENTS:
                self._clients.clear()
            self._clients[name, generation] = self._agents.client(node)
        return self._clients[name, generation]
