"""A real Prometheus on loopback, and the files of deploy/monitoring."""

import json
import re
import subprocess
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

import yaml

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
