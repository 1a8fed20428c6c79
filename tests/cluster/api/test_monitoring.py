"""A real Prometheus scrapes a real cluster, and answers the dashboard and the alert rules."""

import asyncio
import math
import re
import time
from contextlib import closing
from itertools import combinations, product
from urllib.parse import urlsplit

import pytest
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
from raykorn.protocol.resources import GPU
from raykorn.protocol.views import ActorView, StatusView
from tests.actors.core.harness import partition_config
from tests.cluster.api.alert_histories import CASES
from tests.cluster.api.prometheus import DASHBOARD, GI, PANELS, ROOT, RULES, started_prometheus
from tests.cluster.live import QUEUES
from tests.support import eventually, reserved_port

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
