"""The dashboard and the alert rules in deploy/monitoring, as a real Prometheus answers them.

One Prometheus scrapes a real cluster. Alerts need hours of history, so another is sent made-up
histories, whose series must all be in the real scrape.
"""

import asyncio
import json
import math
import re
import struct
import subprocess
import time
import urllib.request
from collections import defaultdict
from contextlib import closing, contextmanager
from itertools import combinations, product
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from raykorn.actors.store.journal import Journal
from raykorn.actors.store.prepare import prepare_journal
from raykorn.actors.store.records import Changes, Settings
from raykorn.cluster.api.metrics import exposition
from raykorn.cluster.api.service import Service
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.errors import Unavailable
from raykorn.protocol.launch import LaunchConfig
from raykorn.protocol.messages import PLACEHOLDERS
from raykorn.protocol.resources import GPU, MEMORY
from raykorn.protocol.views import ActorView, StatusView
from tests.actors.core.harness import partition_config
from tests.cluster.live import QUEUES
from tests.support import HANG_TIMEOUT, eventually, fetch, need, reserved_port

ROOT = Path(__file__).parents[3]
ALERTS = ROOT / "deploy" / "monitoring" / "alerts.yaml"
DASHBOARD = json.loads(ALERTS.with_name("dashboard.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
RULES = {
    rule["alert"]: rule
    for group in yaml.safe_load(ALERTS.read_text())["groups"]
    for rule in group["rules"]
}
GI = 2**30


class Prometheus:
    def __init__(self):
        self.address = f"127.0.0.1:{reserved_port()}"

    def get(self, path, **parameters):
        reply = fetch(f"http://{self.address}/api/v1/{path}?{urlencode(parameters)}")
        assert reply, f"Prometheus refused {path} with {parameters}"
        return reply["data"]

    def query(self, query, **when):
        """The labels and the value of each series."""
        found = self.get("query", query=query, **when)["result"]
        return [(one["metric"], float(one["value"][1])) for one in found]

    def rules(self):
        return [rule for group in self.get("rules")["groups"] for rule in group["rules"]]

    def rules_after(self, moment):
        """Each rule, once it has been evaluated after that time."""
        pattern = r"(?m)^prometheus_rule_group_last_evaluation_timestamp_seconds\{.* (\S+)$"

        def evaluated():
            times = re.findall(pattern, self.send("/metrics").decode())
            return times and min(map(float, times)) > moment

        eventually(evaluated)
        return self.rules()

    def send(self, path, body=None, headers=()):
        request = urllib.request.Request(f"http://{self.address}{path}", body, dict(headers))
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(request, timeout=HANG_TIMEOUT) as reply:
            return reply.read()


@contextmanager
def started_prometheus(folder, *flags, scrapes=()):
    need("prometheus")
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": scrapes,
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    prometheus, log = Prometheus(), folder / "prometheus.log"
    # Debian's build defaults to the system's own config and data.
    paths = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command = ["prometheus", f"--web.listen-address={prometheus.address}", *paths, *flags]

    def is_ready():
        assert process.poll() is None, log.read_text()
        return fetch(f"http://{prometheus.address}/api/v1/query?query=1")

    with log.open("w") as errors, subprocess.Popen(command, cwd=folder, stderr=errors) as process:
        try:
            eventually(is_ready)
            yield prometheus
        finally:
            process.kill()


# The files themselves


def test_the_panels_are_described_and_do_not_overlap():
    def cells(x, y, w, h):
        return set(product(range(x, x + w), range(y, y + h)))

    everything = DASHBOARD["panels"]
    areas = [cells(**panel["gridPos"]) for panel in everything]
    assert all(one.isdisjoint(other) for one, other in combinations(areas, 2))
    assert {x for area in areas for x, _ in area} == set(range(24))
    assert len({panel["id"] for panel in everything}) == len(everything)
    assert len({panel["title"] for panel in PANELS}) == len(PANELS)
    for panel in PANELS:
        assert panel["description"]
        assert panel["fieldConfig"]["defaults"]["unit"]
        assert panel["datasource"]["uid"] == "${datasource}"
        assert len({target["refId"] for target in panel["targets"]}) == len(panel["targets"])
        # A selector without the job would mix the figures of two clusters.
        for target in panel["targets"]:
            selectors = re.findall(r"\b(?:up|raykorn_\w+|yunikorn_\w+)\b(.{0,11})", target["expr"])
            assert set(selectors) == {'{job="$job"'}, target


def test_each_alert_says_what_to_run_and_is_in_the_manual():
    manual = (ROOT / "docs" / "monitoring.md").read_text()
    listed = dict(re.findall(r"^\| `(Raykorn\w+)` \| (\w+) \|", manual, re.MULTILINE))
    assert listed == {name: rule["labels"]["severity"] for name, rule in RULES.items()}
    for rule in RULES.values():
        assert "Run `raykorn " in rule["annotations"]["description"]


# A real cluster

WITH_A_TEAM = f"""{QUEUES}\
          - name: ml
            resources:
              guaranteed: {{vcore: 2, memory: 2Gi, {GPU}: 1}}
              max: {{vcore: 4, memory: 4Gi, {GPU}: 2}}
            properties: {{raykorn.budget.gpu: 100h}}
            queues: [{{name: train, properties: {{preemption.delay: 1ms}}}}]
"""


@pytest.mark.ray
def test_prometheus_answers_the_dashboard_and_the_rules_from_a_real_cluster(running, tmp_path):
    running.apply_queues(WITH_A_TEAM)
    api = [urlsplit(running.state.api_url.read_text()).netloc]
    scrape = {
        "job_name": "raykorn",
        "metrics_path": "/ws/v1/metrics",
        "authorization": {"credentials": running.create_token("prometheus", role="reader")},
        # A second instance must not double any gauge, and one that is down must raise no alert.
        "static_configs": [
            {"targets": api},
            {"targets": api, "labels": {"instance": "twin"}},
            {"targets": [f"127.0.0.1:{reserved_port()}"]},
        ],
    }
    with started_prometheus(tmp_path, scrapes=[scrape]) as prometheus:
        next_good_scrape(prometheus)  # an increase needs a sample from before it
        running.kill(PLACEHOLDERS)
        running.hold("borrower", queue="root.default", count=2, gpu=1, memory="1Gi")
        eventually(lambda: len(running.words("borrower")) == 2)
        running.hold("owner", queue="root.ml.train", cpu=1.5, gpu=1, memory="2Gi")
        running.hold("limited", queue="root.two", count=3, memory="1Gi", selector={"rack": "r2"})
        eventually(lambda: len(running.words("limited")) == 2)
        eventually(lambda: queue_view(running, "root.default")["pending"].get(GPU) == 1)
        running.call("POST", "/nodes/b/drain")
        try:
            eventually(lambda: any(node["drained"] for node in running.get("/nodes")))
            least_used = queue_view(running, "root.ml")["budgets"][0]["used"]
            moment = next_good_scrape(prometheus)
            most_used = queue_view(running, "root.ml")["budgets"][0]["used"]
        finally:
            running.call("POST", "/nodes/b/undrain")

        shown = check_every_query_is_answered(prometheus, moment)
        check_the_figures(shown)
        check_the_budgets(shown, least_used, most_used)
        check_yunikorns_metrics(prometheus, moment)
        check_the_rules_are_healthy_and_quiet(prometheus, moment)
        check_the_made_up_series_exist(prometheus, moment)


@pytest.mark.ray
def test_a_spent_budget_is_reported_for_each_queue_that_it_binds(running):
    def spent():
        text = running.http("GET", "/ws/v1/metrics")[2].decode()
        return dict(re.findall(r'raykorn_queue_budget_spent{queue="(.+)"} (.+)', text))

    for hours, wanted in (("100h", "0.0"), ("0s", "1.0")):
        running.apply_queues(WITH_A_TEAM.replace("100h", hours))
        eventually(lambda wanted=wanted: spent() == {"root.ml": wanted, "root.ml.train": wanted})


def queue_view(cluster, name):
    return next(queue for queue in cluster.get("/queues") if queue["name"] == name)


def next_good_scrape(prometheus):
    """A scrape may time out on a busy machine, so all queries read the time of one that did not."""
    since = time.time()

    def of_both_instances():
        found = prometheus.query('timestamp(raykorn_queue_budget_hours{state="max"})')
        times = [moment for _, moment in found if moment > since]
        return len(times) == 2 and max(times)

    return eventually(of_both_instances)


def interpolated(query, queue):
    variables = {"job": "raykorn", "queue": queue, "__range": "21600s", "__rate_interval": "300s"}
    return re.sub(r"\$(\w+)", lambda match: variables[match[1]], query)


def options_of(prometheus, variable):
    selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
    found = prometheus.get("series", **{"match[]": interpolated(selector, queue=None)})
    return {labels[label] for labels in found}


def shown_by(prometheus, panel, moment, queue):
    """Its values, by their legends. In a table, that is the row's labels and the column's name."""
    shown = {}
    for target in panel["targets"]:
        found = prometheus.query(interpolated(target["expr"], queue), time=moment)
        assert found, f"{panel['title']} has no data for {target['expr']}"
        legend = target.get("legendFormat")
        if panel["type"] == "table":
            columns = panel["transformations"][-1]["options"]["renameByName"]
            row = "".join("{{" + name + "}} " for name in columns if not name.startswith("Value"))
            legend = row + columns[f"Value #{target['refId']}"]
        for labels, value in found:
            name = legend.replace("{{", "{").replace("}}", "}").format(**labels)
            assert name not in shown, f"{panel['title']} has two series named {name}"
            assert math.isfinite(value), f"{panel['title']} has {value} for {name}"
            shown[name] = value
    return shown


def check_every_query_is_answered(prometheus, moment):
    """Returns what each panel shows with all queues chosen."""
    _, job, queue = DASHBOARD["templating"]["list"]
    assert options_of(prometheus, job) == {"raykorn"}
    assert options_of(prometheus, queue) >= {"root", "root.two", "root.ml", "root.ml.train"}
    shown = {one["title"]: shown_by(prometheus, one, moment, queue["allValue"]) for one in PANELS}

    # Grafana joins the chosen values into a pattern, and escapes that for a PromQL string.
    chosen = r"(root\\.ml|root\\.ml\\.train)"
    for panel in PANELS:
        names = shown_by(prometheus, panel, moment, chosen)
        wanted = [name for name in shown[panel["title"]] if not re.match(r"root(?!\.ml\b)", name)]
        assert sorted(names) == sorted(wanted), panel["title"]
    return shown


def check_the_figures(shown):
    def above_zero(title):
        return {name for name, value in shown[title].items() if value > 0}

    def row(title, queue):
        columns = ("Allocated", "Guaranteed", "Max", "Pending")
        return [shown[title].get(f"{queue} {column}") for column in columns]

    assert list(shown["Actors"].values()) == [1, 1, 1, 1]
    assert above_zero("Restarts") == {PLACEHOLDERS}
    assert shown["Answering"] == {"API": 1, "journal": 1, "core": 1}
    shares = pytest.approx({"GPU": 2 / 2, "CPU": 4.5 / 6, "memory": 5 / 16})
    assert shown["Allocated now"] == shown["Allocated"] == shares
    assert shown["GPUs"] == {"allocated": 2, "pending": 1, "capacity": 2}
    assert shown["Nodes now"] == shown["Nodes"] == {"active": 1, "draining": 1}
    assert shown["Jobs"] == {"pending": 0, "running": 3}
    assert shown["Jobs now"].items() > shown["Jobs"].items()

    for resource, pending, of_ml, of_root in [
        ("GPUs", "Pending GPUs", [1, 1, 2, 0], [2, None, 2, 1]),
        ("CPUs", "Pending CPUs", [1.5, 2, 4, 0], [4.5, None, 6, 2]),
        ("Memory", "Pending memory", [2 * GI, 2 * GI, 4 * GI, 0], [5 * GI, None, 16 * GI, 2 * GI]),
    ]:
        for queue, wanted in (("root.ml", of_ml), ("root", of_root)):
            assert row(f"{resource} by queue now", queue) == wanted
            graph = shown[f"{resource} by queue"]
            lines = [graph.get(queue + suffix) for suffix in ("", " guaranteed", " max")]
            assert [*lines, shown[pending][queue]] == wanted

    assert above_zero("Preemptions in the hour before") == {"root.default"}
    assert above_zero("Allocations per minute") == {"root.default", "root.ml.train", "root.two"}
    waits = shown["Wait for an allocation"]
    assert 0 < waits["median"] < waits["95th percentile"]
    assert waits["mean"] > 0
    assert above_zero("Scheduling latency") == shown["Scheduling latency"].keys()


def check_the_budgets(shown, least_used, most_used):
    budgets, budget = shown["Budgets now"], f"root.ml {GPU}"
    used = budgets[f"{budget} Hours used"]
    assert 0 < least_used <= used <= most_used
    assert budgets[f"{budget} Hours in budget"] == 100
    assert budgets[f"{budget} Spent"] == pytest.approx(used / 100)
    assert shown["Budgets spent"] == {budget: budgets[f"{budget} Spent"]}


def check_yunikorns_metrics(prometheus, moment):
    def value(query):
        """Both instances scrape the same scheduler, so either will do."""
        ((_, found),) = prometheus.query(f"max({query})", time=moment)
        return found

    assert value("sum by (instance) (yunikorn_scheduler_vcore_node_usage_total)") == 2
    grants = 'yunikorn_scheduler_container_allocation_attempt_total{state="allocated"}'
    assert value(grants) == value("raykorn_wait_seconds_count") != 0
    # YuniKorn's Grafana dashboard finds a queue's figures by the metric's name.
    of_two = '{__name__=~"yunikorn_root_two_queue_%s", %s}'
    assert value(of_two % ("resource", 'resource="vcore", state="allocated"')) == 2000
    assert value(of_two % ("app", 'state="running"')) == 1
    assert value(of_two % ("container_total", 'state="allocated"')) >= 2
    for step in ("scheduling", "trynode", "trypreemption"):
        buckets = f"sum by(le) (yunikorn_scheduler_{step}_latency_milliseconds_bucket)"
        assert 0 < value(f"histogram_quantile(0.95, {buckets})") < math.inf


def check_the_rules_are_healthy_and_quiet(prometheus, moment):
    health = {rule["name"]: rule["health"] for rule in prometheus.rules_after(moment)}
    assert health == dict.fromkeys(RULES, "ok")
    for name, rule in RULES.items():
        assert prometheus.query(rule["expr"], time=moment) == [], name


def check_the_made_up_series_exist(prometheus, moment):
    # An alert that was pending before the first good scrape is a series too, with no instance.
    real = [labels for labels, _ in prometheus.query('{job="raykorn", instance!=""}', time=moment)]
    made_up = {name for case in CASES.values() for one in case.instances for name in one}
    for name in made_up:
        wanted = dict(name) | {"job": "raykorn"}
        assert any(wanted | {"instance": one["instance"]} == one for one in real), wanted


# Made-up histories. A value is a number, None for no sample, or a function of the minute.

MINUTES = 180
ONSET = 100  # the minute at which a fault begins


def series(name, **labels):
    return tuple(sorted({"__name__": name, **labels}.items()))


def amount(queue, state, resource=GPU):
    return series("yunikorn_queue_resource", queue=queue, state=state, resource=resource)


def of_the_team(state, value, resource=GPU):
    """A parent includes its child."""
    return {amount(queue, state, resource): value for queue in ("root.ml", "root.ml.train")}


def budget(state):
    return series("raykorn_queue_budget_hours", queue="root.ml", state=state, resource=GPU)


def allocations(state):
    return series("raykorn_queue_allocations_total", queue="root.ml.train", state=state)


def waits(bound):
    return series("raykorn_wait_seconds_bucket", le=bound)


def nodes(state):
    return series("yunikorn_scheduler_node", state=state)


def turns(before, after, at=ONSET, until=math.inf):
    return lambda minute: after if at <= minute < until else before


def rises(per_minute):
    return lambda minute: per_minute * minute


def at_minute(value, minute):
    return value(minute) if callable(value) else value


UP, JOURNAL, CONFIG = map(series, ("up", "raykorn_journal_up", "raykorn_config_applied"))
CORE = series("raykorn_actor_up", actor="core")
SPENT = [series("raykorn_queue_budget_spent", queue=path) for path in ("root.ml", "root.ml.train")]
RESTARTS = series("raykorn_actor_restarts_total", actor="core")
OF_THE_CORE = {
    nodes("active"): 120,
    nodes("draining"): 5,
    nodes("decommissioned"): 40,
    amount("root.ml", "guaranteed"): 400,
    amount("root.ml", "guaranteed", MEMORY): 4000 * GI,
    **of_the_team("allocated", 400),
    **of_the_team("pending", 64),
    **of_the_team("allocated", 1000 * GI, MEMORY),  # far below its guarantee, but it has its GPUs
    **of_the_team("pending", 100 * GI, MEMORY),
    allocations("allocated"): rises(20),
    allocations("preempted"): rises(1),
    waits("21600.0"): rises(19),
    waits("+Inf"): rises(20),
    budget("max"): 1000,
    budget("used"): 890,
    **dict.fromkeys(SPENT, 0),
}
HEALTHY = {UP: 1, JOURNAL: 1, CONFIG: 1, CORE: 1, RESTARTS: 7, **OF_THE_CORE}
IDLE = {name: 0 for name in HEALTHY if name not in (UP, JOURNAL, CONFIG, CORE)}
HOLDS_NOTHING = of_the_team("allocated", turns(400, 0)) | of_the_team("allocated", 0, MEMORY)
STARVED = HOLDS_NOTHING | {allocations("allocated"): 5}
OUT_OF_BUDGET = STARVED | dict.fromkeys(SPENT, 1)


def missing(names, at=ONSET, until=math.inf):
    def of(name):
        return lambda minute: None if at <= minute < until else at_minute(HEALTHY[name], minute)

    return {name: of(name) for name in names}


def unscraped(at=ONSET, until=math.inf):
    return missing(HEALTHY, at, until) | {UP: turns(1, 0, at, until)}


def restarted_core():
    def of(counter):
        return lambda minute: None if minute == ONSET else counter(minute % ONSET)

    counters = {name: of(value) for name, value in OF_THE_CORE.items() if callable(value)}
    actor = {CORE: turns(1, 0, until=ONSET + 1), RESTARTS: turns(7, 8)}
    return missing(OF_THE_CORE, until=ONSET + 1) | counters | actor


class Case:
    """The alerts that must fire, and how each instance differs from a healthy one."""

    def __init__(self, alerts, *changes):
        self.alerts = {f"Raykorn{name}" for name in alerts.split()}
        self.instances = [HEALTHY | change for change in changes]


CASES = {
    "a busy cluster": Case("", {}),
    "an idle cluster": Case("", IDLE),
    "a standby that refuses scrapes": Case("", {}, unscraped(at=0)),
    "an idle standby that answers them": Case("", {}, IDLE | {budget("max"): 1000}),
    "a takeover": Case("", unscraped(), unscraped(at=0, until=ONSET + 1)),
    "no scheduler answers": Case("NotScraped", unscraped(), unscraped(at=0)),
    "the database is down": Case(
        "JournalUnreachable", {JOURNAL: turns(1, 0), CORE: turns(1, 0)} | missing(OF_THE_CORE)
    ),
    "the database fails over": Case("", {JOURNAL: turns(1, 0, until=ONSET + 1)}),
    "the core stays down": Case("ActorDown", {CORE: turns(1, 0)} | missing(OF_THE_CORE)),
    "the core restarts, and its counters with it": Case("", restarted_core()),
    "an actor restarts twice": Case("", {RESTARTS: turns(7, 9)}),
    "an actor keeps restarting": Case("ActorRestarting", {RESTARTS: lambda minute: minute // 4}),
    "the core does not answer": Case("CoreNotAnswering", missing(OF_THE_CORE)),
    "the leader's core does not answer": Case("CoreNotAnswering", missing(OF_THE_CORE), IDLE),
    "the core is briefly busy": Case("", missing(OF_THE_CORE, until=ONSET + 3)),
    "the ConfigMap is invalid": Case("ConfigNotApplied", {CONFIG: turns(1, 0)}),
    "a rack is lost": Case("NodesLost", {nodes("active"): turns(120, 112, at=MINUTES - 30)}),
    "one node is lost": Case("", {nodes("active"): turns(120, 119)}),
    "a rack is drained": Case(
        "", {nodes("active"): turns(120, 100), nodes("draining"): turns(5, 25)}
    ),
    "a queue is kept below its guarantee": Case(
        "QueueBelowGuarantee", of_the_team("allocated", turns(400, 300))
    ),
    "a queue soon gets its guarantee back": Case(
        "", of_the_team("allocated", turns(400, 300, until=ONSET + 20))
    ),
    "a queue wants no more": Case(
        "", STARVED | of_the_team("pending", 0) | of_the_team("pending", 0, MEMORY)
    ),
    "a queue gets nothing": Case("QueueBelowGuarantee QueueStarved", STARVED),
    "a queue's tasks all end between scrapes": Case("QueueBelowGuarantee", HOLDS_NOTHING),
    "a queue starts nothing while its tasks run on": Case("", {allocations("allocated"): 5}),
    "many waits are long": Case("LongWaits", {waits("21600.0"): rises(17)}),
    "many tasks are preempted": Case("ManyPreemptions", {allocations("preempted"): rises(2)}),
    "a budget is nearly spent": Case("BudgetNearlySpent", {budget("used"): turns(890, 910)}),
    "a budget is spent": Case("BudgetNearlySpent", OUT_OF_BUDGET | {budget("used"): 1001}),
    "a budget is zero": Case("", OUT_OF_BUDGET | {budget("max"): 0}),
}


def remote_write(samples_by_labels):
    """Prometheus's WriteRequest, in one uncompressed Snappy literal, which needs no library."""

    def varint(number):
        rest = number >> 7
        return bytes([number & 127 | 128]) + varint(rest) if rest else bytes([number])

    def field(number, content):
        return varint(number << 3 | 2) + varint(len(content)) + content

    def sample(moment, value):
        stale = struct.pack("<Q", 0x7FF0000000000002)  # the NaN with which a series ends
        double = stale if value is None else struct.pack("<d", value)
        return b"\x09" + double + b"\x10" + varint(moment * 1000)

    def one_series(labels, samples):
        names = (
            field(1, field(1, name.encode()) + field(2, text.encode())) for name, text in labels
        )
        return field(1, b"".join([*names, *(field(2, sample(*one)) for one in samples)]))

    message = b"".join(one_series(*one) for one in samples_by_labels.items())
    return varint(len(message)) + b"\xfc" + struct.pack("<I", len(message) - 1) + message


@pytest.fixture(scope="module")
def with_histories(tmp_path_factory):
    """A Prometheus that has each case as a job, up to the present, and the time of minute zero."""
    start = (int(time.time()) // 60 - MINUTES) * 60
    histories = {
        tuple(sorted([*name, ("job", f"raykorn: {title}"), ("instance", f"head-{number}")])): [
            (start + 60 * minute, at_minute(value, minute)) for minute in range(MINUTES + 1)
        ]
        for title, case in CASES.items()
        for number, instance in enumerate(case.instances)
        for name, value in instance.items()
    }
    # It takes no sample that is more than half a block older than its newest.
    flags = ("--web.enable-remote-write-receiver", "--storage.tsdb.min-block-duration=1d")
    headers = {"Content-Type": "application/x-protobuf", "Content-Encoding": "snappy"}
    with started_prometheus(tmp_path_factory.mktemp("histories"), *flags) as prometheus:
        prometheus.send("/api/v1/write", remote_write(histories), headers)
        yield prometheus, start


@pytest.fixture(scope="module")
def fired(with_histories):
    """By job, the alerts whose condition has at some time held for as long as their `for`."""
    prometheus, start = with_histories
    period = {"start": start, "end": start + 60 * MINUTES, "step": 60}
    alerts = defaultdict(list)
    for rule in eventually(prometheus.rules):
        for found in prometheus.get("query_range", query=rule["query"], **period)["result"]:
            times = {moment for moment, _ in found["values"]}
            spans = (range(first, first + rule["duration"] + 1, 60) for first in times)
            if any(map(times.issuperset, spans)):
                alerts[found["metric"].get("job")].append(rule["name"])
    return alerts


@pytest.mark.parametrize("title", CASES)
def test_an_alert_fires_once_for_its_fault_and_for_nothing_else(fired, title):
    assert sorted(fired[f"raykorn: {title}"]) == sorted(CASES[title].alerts)


def test_a_missing_scrape_job_raises_an_alert(with_histories, fired):
    prometheus, start = with_histories
    assert prometheus.query(RULES["RaykornNotScraped"]["expr"], time=start - 60) == [({}, 1)]
    assert fired[None] == []


def test_prometheus_raises_every_alert_and_fills_in_its_text(with_histories):
    prometheus, _ = with_histories
    rules = prometheus.rules_after(time.time())
    assert {rule["name"] for rule in rules if rule["alerts"]} == RULES.keys()
    for rule in rules:
        named = re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))
        for alert in rule["alerts"]:
            assert alert["labels"].keys() >= set(named)
            for key in ("summary", "description"):
                assert not re.search("{{|<error|<no value>", alert["annotations"][key])


# What a scrape says of faults that the shared cluster cannot have


class SupervisorWithNoCore:
    def __init__(self, **problems):
        self.problems = problems

    async def status(self):
        actors = [ActorView("core", "restarting", None, 1, "", 1, "")]
        return StatusView(actors, "", None, "", 0, "", "ray", "", False, **self.problems)

    async def call_actor(self, name, call, restart_timeout):
        raise Unavailable(f"the {name} is not running")


@pytest.mark.parametrize(
    ("problems", "is_journal_lost", "journal_up", "config_applied"),
    [
        ({}, False, 1, 1),
        ({}, True, 0, 1),
        ({"journal_error": "cannot reach the journal"}, False, 0, 1),
        ({"config_error": "queues.yaml is invalid"}, False, 1, 0),
    ],
)
def test_a_scrape_reports_faults_of_the_journal_and_the_config(
    tmp_path, problems, is_journal_lost, journal_up, config_applied
):
    state = StateDir(tmp_path / "state")
    state.create()
    prepare_journal(state.journal)
    with closing(Journal.open(state.journal)) as journal:
        journal.commit(0, Changes(settings=Settings(partition_config("[{name: q}]"), "")))
    service = Service(LaunchConfig(), state, SupervisorWithNoCore(**problems), 0.0)
    with closing(service.journal):
        if is_journal_lost:
            state.journal.unlink()
        families = text_string_to_metric_families(asyncio.run(exposition(service)).decode())
    found = {sample.name: sample.value for family in families for sample in family.samples}
    assert found["raykorn_journal_up"] == journal_up
    assert found["raykorn_config_applied"] == config_applied
    assert (found["raykorn_actor_up"], "raykorn_jobs" in found) == (0, bool(journal_up))
