"""Prometheus metrics, made at each scrape. They have YuniKorn's names where it has one."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.actors.store.journal import Filter
from raykorn.cluster.api.service import Service, core_timeout
from raykorn.protocol.errors import Unavailable
from raykorn.protocol.jobs import FINAL, PENDING, RUNNING
from raykorn.protocol.metrics import Count, Histogram, PartitionMetrics, QueueResources
from raykorn.protocol.views import ActorView

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
RANGES = ["[0,10%]", *(f"({n}%,{n + 10}%]" for n in range(10, 100, 10))]

Samples = Iterable[tuple[Iterable[str], float]]


class Scrape(NamedTuple):
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


async def exposition(service: Service) -> bytes:
    jobs = await service.read(lambda journal: journal.count(Filter(finished=True)))
    metrics = list(_of_the_supervisor((await service.supervisor.status()).actors, jobs))
    with suppress(Unavailable):  # the supervisor's own metrics are still of use
        async with core_timeout():
            found = await service.reports.metrics(service.partition.name)
        metrics += await in_thread(lambda: [*_of_the_scheduler(found), *_of_the_queues(found)])
    return await in_thread(lambda: generate_latest(Scrape(metrics)))


def _of_the_supervisor(actors: list[ActorView], by_state: dict[str, int]) -> Iterator[Metric]:
    up = (([actor.name], actor.state == "running") for actor in actors)
    yield _gauge("raykorn_actor_up", "Whether each actor runs.", "actor", up)
    restarts = (([actor.name], actor.restarts) for actor in actors)
    yield _counter("raykorn_actor_restarts", "Replacements since `up`.", "actor", restarts)
    jobs = dict.fromkeys([PENDING, RUNNING, *FINAL], 0) | by_state
    yield _gauge("raykorn_jobs", "The jobs that the journal keeps.", "state", _one_label(jobs))


def _of_the_scheduler(found: PartitionMetrics) -> Iterator[Metric]:
    totals = _by_state(found.totals)
    yield _counter(
        "yunikorn_scheduler_container_allocation_attempt",
        "Allocations made and released.",
        "state",
        _one_label({state: totals[state] for state in ("allocated", "released")}),
    )
    yield _counter(
        "yunikorn_scheduler_application_submission",
        "Applications accepted and rejected.",
        "result",
        _one_label({result: totals[result] for result in ("accepted", "rejected")}),
    )
    ended = {state: totals[state] for state in ("completed", "failed")}
    apps = _one_label({"running": 0, **_by_state(found.applications), **ended})
    yield _gauge("yunikorn_scheduler_application_total", "Applications by state.", "state", apps)
    nodes = {
        "active": found.active_nodes,
        "draining": found.draining_nodes,
        "decommissioned": totals["decommissioned"],
    }
    yield _gauge("yunikorn_scheduler_node", "Nodes by state.", "state", _one_label(nodes))
    # Two resources may have one name as a metric, which must not be reported twice.
    usage = {_as_metric_name(name): n for name, n in found.node_usage.items()}
    for resource, counts in usage.items():
        yield _gauge(
            f"yunikorn_scheduler_{resource}_node_usage_total",
            "Nodes by how full they are.",
            "range",
            _one_label(dict(zip(RANGES, counts, strict=True))),
        )
    yield _histogram("raykorn_wait_seconds", "From ask to allocation.", found.waits)
    for step, latency in found.latencies.items():
        name = f"yunikorn_scheduler_{step}_latency_milliseconds"
        yield _histogram(name, "In seconds, as in YuniKorn, despite the name.", latency)


def _of_the_queues(found: PartitionMetrics) -> Iterator[Metric]:
    def totals(*states: str) -> Samples:
        return _by_queue(count for count in found.totals if count.queue and count.state in states)

    resources, apps = list(_queue_resources(found.queues)), list(_by_queue(found.applications))
    ended, allocations = totals("completed", "failed"), totals("allocated", "released", "preempted")
    yield _gauge(
        "yunikorn_queue_resource", "Each queue's resources.", "queue state resource", resources
    )
    yield _gauge("yunikorn_queue_app", "Each queue's applications.", "queue state", apps)
    yield _counter("yunikorn_queue_app", "Applications that ended.", "queue state", ended)
    yield _counter(
        "raykorn_queue_allocations",
        "Allocations made, released and preempted.",
        "queue state",
        allocations,
    )
    paths = [queue.path for queue in found.queues]
    states = [*apps, *totals("completed", "failed")]
    yield from _named_for_each_queue(paths, resources, states, totals("allocated", "released"))


def _named_for_each_queue(
    paths: list[str], resources: Samples, apps: Samples, allocations: Samples
) -> Iterator[Metric]:
    """The same figures with the queue in the name, which YuniKorn's Grafana dashboard queries."""
    resources_in, apps_in, allocations_in = map(_grouped_by_queue, (resources, apps, allocations))
    # Of two queues that have one name as a metric, the first is reported.
    for name, path in {_as_metric_name(path): path for path in reversed(paths)}.items():
        prefix, own_apps = f"yunikorn_{name}_queue", {("running",): 0.0} | apps_in[path]
        yield _gauge(
            f"{prefix}_resource", "Resources.", "state resource", resources_in[path].items()
        )
        yield _gauge(f"{prefix}_app", "Applications.", "state", own_apps.items())
        yield _counter(f"{prefix}_container", "Allocations.", "state", allocations_in[path].items())


def _grouped_by_queue(samples: Samples) -> dict[str, dict[tuple[str, ...], float]]:
    found: dict[str, dict[tuple[str, ...], float]] = defaultdict(dict)
    for (queue, *labels), value in samples:
        found[queue][tuple(labels)] = value
    return found


def _as_metric_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", text)


def _queue_resources(queues: list[QueueResources]) -> Samples:
    # Usage is reported for every resource of the cluster, so that a graph drops to zero.
    zeros = dict.fromkeys(queues[0].max, 0)
    for queue in queues:
        by_state = {
            "guaranteed": queue.guaranteed,
            "max": queue.max,
            "allocated": zeros | queue.allocated,
            "pending": zeros | queue.pending,
            "preempting": zeros | queue.preempting,
            "maxRunningApps": {"apps": queue.max_apps} if queue.max_apps else {},
        }
        for state, resources in by_state.items():
            for resource, amount in resources.items():
                yield [queue.path, state, resource], amount


def _by_state(counts: Iterable[Count]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for count in counts:
        totals[count.state] += count.value
    return totals


def _by_queue(counts: Iterable[Count]) -> Samples:
    return (([count.queue, count.state], count.value) for count in counts)


def _one_label(values: Mapping[str, float]) -> Samples:
    return (([label], value) for label, value in values.items())


def _gauge(name: str, help: str, labels: str, samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(name, help, labels=labels.split()), samples)


def _counter(name: str, help: str, labels: str, samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(name, help, labels=labels.split()), samples)


def _histogram(name: str, help: str, found: Histogram) -> Metric:
    bounds = [*(str(float(bound)) for bound in found.bounds), "+Inf"]
    buckets = list(zip(bounds, accumulate(found.counts), strict=True))
    return HistogramMetricFamily(name, help, buckets, found.total)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: Samples) -> Metric:
    for labels, value in samples:
        family.add_metric([str(label) for label in labels], value)
    return family
