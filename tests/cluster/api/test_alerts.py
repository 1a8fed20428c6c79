"""A real Prometheus evaluates the alert rules on made-up histories, as alerts need hours of them.

`test_monitoring.py` checks that their series are all in a real scrape.
"""

import re
import struct
import time
from collections import defaultdict

import pytest

from tests.cluster.api.alert_histories import CASES, MINUTES, at_minute
from tests.cluster.api.prometheus import RULES, started_prometheus
from tests.support import eventually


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
