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
from raykorn.actors.shim.budgets.queues import has_budgets
from raykorn.actors.store.journal import Filter, JournalError
from raykorn.cluster.api.service import Service, core_timeout
from raykorn.protocol.errors import Unavailable
from raykorn.protocol.jobs import FINAL, PENDING, RUNNING
from raykorn.protocol.metrics import Count, Histogram, PartitionMetrics, QueueResources
from raykorn.protocol.queues.config import parent_path, path_and_ancestors
from raykorn.protocol.views import BudgetView, StatusView

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
RANGES = ["[0,10%]", *(f"({n}%,{n + 10}%]" for n in range(10, 100, 10))]
ALLOCATION_STATES = ("allocated", "released", "preempted")

Samples = Iterable[tuple[Iterable[str], float]]


class Scrape(NamedTuple):
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


async def exposition(service: Service) -> bytes:
    status = await service.supervisor.status()
    # A database that is known to be down is not asked, as the scrape could time out meanwhile.
    jobs = None if status.journal_error else await _jobs_by_state(service)
    metrics = [*_of_the_supervisor(status), *_of_the_journal(jobs)]
    with suppress(Unavailable):  # what has been gathered by then is still of use
        async with core_timeout():
            found = await service.reports.metrics(service.partition.name)
        metrics += await in_thread(lambda: [*_of_the_scheduler(found), *_of_the_queues(found)])
        if has_budgets(service.partition):
            paths = [queue.path for queue in found.queues]
            async with core_timeout():
                budgets = await service.actors.shim().budgets(paths)
            metrics += await in_thread(lambda: list(_of_the_budgets(paths, budgets)))
    return await in_thread(lambda: generate_latest(Scrape(metrics)))


async def _jobs_by_state(service: Service) -> dict[str, int] | None:
    """None if the journal cannot be read."""
    try:
        return await service.read(lambda journal: journal.count(Filter(finished=True)))
    except JournalError:
        return None


def _of_the_supervisor(status: StatusView) -> Iterator[Metric]:
    up = (([actor.name], actor.state == "running") for actor in status.actors)
    yield _gauge("raykorn_actor_up", "Whether each actor runs.", "actor", up)
    restarts = (([actor.name], actor.restarts) for actor in status.actors)
    yield _counter("raykorn_actor_restarts", "Replacements since `up`.", "actor", restarts)
    is_applied = not status.config_error
    yield _flag("raykorn_config_applied", "Whether the latest queues are in force.", is_applied)


def _of_the_journal(by_state: dict[str, int] | None) -> Iterator[Metric]:
    yield _flag("raykorn_journal_up", "Whether the journal answers.", by_state is not None)
    if by_state is not None:
        jobs = dict.fromkeys([PENDING, RUNNING, *FINAL], 0) | by_state
        yield _gauge("raykorn_jobs", "The jobs that the journal keeps.", "state", _one_label(jobs))


def _of_the_budgets(paths: list[str], budgets: dict[str, list[BudgetView]]) -> Iterator[Metric]:
    hours = (
        ([queue, state, budget.resource], amount)
        for queue, own in budgets.items()
        for budget in own
        for state, amount in (("max", budget.hours), ("used", budget.used))
    )
    yield _gauge(
        "raykorn_queue_budget_hours", "Each queue's own budgets.", "queue state resource", hours
    )
    # PromQL cannot walk up the tree of queues, so what a parent's budget binds is worked out here.
    spent = {}
    for path in paths:
        binding = [one for queue in path_and_ancestors(path) for one in budgets.get(queue, [])]
        if binding:
            spent[path] = any(budget.left == 0 for budget in binding)
    yield _gauge(
        "raykorn_queue_budget_spent",
        "Whether a budget of each queue, or of one above it, is spent.",
        "queue",
        _one_label(spent),
    )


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
    ended = totals("completed", "failed")
    yield _gauge(
        "yunikorn_queue_resource", "Each queue's resources.", "queue state resource", resources
    )
    yield _gauge("yunikorn_queue_app", "Each queue's applications.", "queue state", apps)
    yield _counter("yunikorn_queue_app", "Applications that ended.", "queue state", ended)
    yield _counter(
        "raykorn_queue_allocations",
        "Allocations made, released and preempted.",
        "queue state",
        _allocations(found),
    )
    paths = [queue.path for queue in found.queues]
    states = [*apps, *totals("completed", "failed")]
    yield from _named_for_each_queue(paths, resources, states, totals("allocated", "released"))


def _allocations(found: PartitionMetrics) -> Samples:
    # A leaf's counters start at zero, as Prometheus sees no increase in a series' first sample.
    parents = {parent_path(queue.path) for queue in found.queues}
    leaves = (queue.path for queue in found.queues if queue.path not in parents)
    counts = {(leaf, state): 0 for leaf in leaves for state in ALLOCATION_STATES}
    for count in found.totals:
        if count.queue and count.state in ALLOCATION_STATES:
            counts[count.queue, count.state] = count.value
    return counts.items()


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


def _flag(name: str, help: str, is_set: bool) -> Metric:
    return GaugeMetricFamily(name, help, value=is_set)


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
