"""Each backend, with the kinds of actor that go with it. Only the one in use is imported."""

import os
import socket
from dataclasses import replace
from functools import partial

from raykorn.actors.core.actor import CoreActor
from raykorn.actors.dispatcher.actor import DispatcherActor
from raykorn.actors.placeholders.actor import PlaceholderActor, PlaceholderPodsActor
from raykorn.actors.runtime.actor import Actor
from raykorn.actors.shim.jobs.actor import ShimActor
from raykorn.actors.shim.pods.actor import PodShimActor
from raykorn.cluster.backends.ray.agents import Agents
from raykorn.cluster.backends.ray.session_relay import SessionRelay
from raykorn.cluster.launch.local_ray import THIS_MACHINE
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.backend import Backend
from raykorn.protocol.journal_url import PostgresAddress
from raykorn.protocol.launch import LaunchConfig
from raykorn.protocol.resources import CPU, MEMORY, MILLI
from raykorn.protocol.runner import IsolationSettings

FOR_JOBS: tuple[type[Actor], ...] = (ShimActor, CoreActor, DispatcherActor, PlaceholderActor)
FOR_PODS: tuple[type[Actor], ...] = (PodShimActor, CoreActor, DispatcherActor, PlaceholderPodsActor)


def make_backend(
    config: LaunchConfig,
    state: StateDir,
    cluster: str,
    queues: str,
    database: PostgresAddress | None,
) -> Backend:
    if config.backend == "kubernetes":
        from raykorn.cluster.backends.kubernetes.backend import KubernetesBackend
        from raykorn.cluster.backends.kubernetes.connection import ConnectionConfig

        identity = f"{socket.gethostname()}-{state.owner}"
        return KubernetesBackend(
            ConnectionConfig(
                config.kubernetes, identity, config.partition, queues, dict(os.environ)
            )
        )
    if config.backend == "simulated":
        from raykorn.cluster.backends.simulated.backend import SimulatedBackend

        usual = {CPU: (os.cpu_count() or 1) * MILLI, MEMORY: 64 * 2**30}
        nodes = config.ray.nodes or [THIS_MACHINE]
        return SimulatedBackend(cluster, [(n.name, usual | n.capacity, n.labels) for n in nodes])
    from raykorn.cluster.backends.ray.backend import RayBackend
    from raykorn.cluster.backends.ray.runner_link import Files, NodeSettings

    files = Files(state.uploads, state.output / cluster, config.retention.log_size)
    refuses_unconfined = config.ray.unconfined == "refuse"
    settings = NodeSettings(refuses_unconfined, config.fence_after, config.withheld_variables)
    if (wanted := config.isolation).cgroups or wanted.run_as_submitter:
        isolation = IsolationSettings(
            cgroups=wanted.cgroups, run_as_submitter=wanted.run_as_submitter
        )
        settings = replace(settings, isolation=isolation)
    if database:
        from raykorn.actors.store.postgres import uploads

        files = replace(files, log_store=state.id, restore=partial(uploads.restore, database))
    return RayBackend(agents_of(config, state, cluster), files, settings)


def make_session_relay(config: LaunchConfig, state: StateDir, cluster: str) -> SessionRelay | None:
    return SessionRelay(agents_of(config, state, cluster)) if config.backend == "ray" else None


def agents_of(config: LaunchConfig, state: StateDir, cluster: str) -> Agents:
    is_local = config.ray.address == "local"
    return (
        Agents(cluster, state.owner, state.nodes / cluster) if is_local else Agents.joined(cluster)
    )
