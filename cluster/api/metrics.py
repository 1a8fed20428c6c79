"""Prometheus metrics, made at each scrape. They bear YuniKorn's names where it has one."""

import re
from collections import Counter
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

from raykorn.actors.core.queries.reports.common import Json
from raykorn.actors.store.journal import Filter
from raykorn.cluster.api.service import Service, promptly
from raykorn.protocol.errors import Unavailable
from raykorn.protocol.jobs import FINAL, PENDING, RUNNING

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
RANGES = ["[0,10%]", *(f"({n}%,{n + 10}%]" for n in range(10, 100, 10))]
QUEUE_RESOURCES = ("guaranteed", "max", "allocated", "pending", "preempting")

Samples = Iterable[tuple[Iterable[str], float]]


class Scrape(NamedTuple):
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


async def exposition(service: Service) -> bytes:
    metrics = list(_of_the_supervisor(service))
    with suppress(Unavailable):  # the supervisor's own metrics are still of use
        async with promptly():
            found = await service.report(service.partition.name, "metrics")
        metrics += [*_of_the_scheduler(found), *_of_the_queues(found)]
    return generate_latest(Scrape(metrics))


def _of_the_supervisor(service: Service) -> Iterator[Metric]:
    actors = service.status().actors
    up = (([actor.name], actor.state == "running") for actor in actors)
    yield _gauge("raykorn_actor_up", "Whether each actor runs.", "actor", up)
    restarts = (([actor.name], actor.restarts) for actor in actors)
    yield _counter("raykorn_actor_restarts", "Replacements since `up`.", "actor", restarts)
    jobs = dict.fromkeys([PENDING, RUNNING, *FINAL], 0) | service.journal.count(Filter(True))
    yield _gauge("raykorn_jobs", "The jobs that the journal keeps.", "state", _singly(jobs))


def _of_the_scheduler(found: Json) -> Iterator[Metric]:
    counts, apps = _totals(found["counts"]), _totals(found["apps"])
    name = "yunikorn_scheduler_{}".format
    yield _counter(
        name("container_allocation_attempt"), "Allocations made and released.", "state",
        _singly({state: counts[state] for state in ("allocated", "released")}),
    )  # fmt: skip
    yield _counter(
        name("application_submission"), "Applications accepted and rejected.", "result",
        _singly({result: counts[result] for result in ("accepted", "rejected")}),
    )  # fmt: skip
    states = {"running": 0, **apps, "completed": counts["completed"], "failed": counts["failed"]}
    yield _gauge(name("application_total"), "Applications by state.", "state", _singly(states))
    nodes = {
        "active": 0,
        "draining": 0,
        **found["nodes"],
        "decommissioned": counts["decommissioned"],
    }
    yield _gauge(name("node"), "Nodes by state.", "state", _singly(nodes))
    by_name = {re.sub(r"[^A-Za-z0-9_]", "_", n): d for n, d in found["deciles"].items()}
    for resource, deciles in by_name.items():
        ranges = _singly(dict(zip(RANGES, deciles, strict=True)))
        yield _gauge(
            name(f"{resource}_node_usage_total"), "Nodes by how full they are.", "range", ranges
        )
    bounds, waits, waited = found["waits"]
    buckets = list(zip([*(str(float(b)) for b in bounds), "+Inf"], accumulate(waits), strict=True))
    yield HistogramMetricFamily("raykorn_wait_seconds", "From ask to allocation.", buckets, waited)


def _of_the_queues(found: Json) -> Iterator[Metric]:
    queues = [found["queues"]]
    for queue in queues:
        queues += queue.get("children", ())
    everything = queues[0].get("maxResource", {})
    amounts = (
        ([queue["queuename"], state, resource], amount)
        for queue in queues
        for state in QUEUE_RESOURCES
        for resource, amount in (
            dict.fromkeys(everything if state in QUEUE_RESOURCES[2:] else (), 0)
            | queue.get(f"{state}Resource", {})
        ).items()
    )
    yield _gauge(
        "yunikorn_queue_resource", "Each queue's resources.", "queue state resource", amounts
    )
    apps = (([queue, state], n) for (state, queue), n in found["apps"].items())
    yield _gauge("yunikorn_queue_app", "Each queue's applications.", "queue state", apps)

    def counted(*states: str) -> Samples:
        return (
            ([queue, s], n) for (s, queue), n in found["counts"].items() if queue and s in states
        )

    yield _counter(
        "yunikorn_queue_app",
        "Applications that ended.",
        "queue state",
        counted("completed", "failed"),
    )
    events = counted("allocated", "released", "preempted")
    yield _counter(
        "raykorn_queue_allocations", "Allocations by what befell them.", "queue state", events
    )


def _totals(by_queue: Mapping[tuple[str, str], int]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for (what, _), count in by_queue.items():
        totals[what] += count
    return totals


def _singly(values: Mapping[str, float]) -> Samples:
    return (([label], value) for label, value in values.items())


def _gauge(name: str, help: str, labels: str, samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(name, help, labels=labels.split()), samples)


def _counter(name: str, help: str, labels: str, samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(name, help, labels=labels.split()), samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: Samples) -> Metric:
    for labels, value in samples:
        family.add_metric([str(label) for label in labels], value)
    return family
