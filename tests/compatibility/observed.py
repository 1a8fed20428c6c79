"""The part of the interface that only a running cluster shows: real replies and real calls.

`observe` runs this module in a process of its own, so that the command and the client can be those
of another installation. The cluster runs on a recorded state folder, and has no unfinished job.

A subject's name is what ties it to the recordings, so steps may be added here but not renamed.
"""

import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import Executor, Future
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from raykorn.cluster import Client, RaykornError
from tests.compatibility import observed_since_0_2
from tests.compatibility.declared import describe_methods
from tests.compatibility.driver import Driver, wait_for
from tests.compatibility.interface import REQUIRED, fields_of_schema, fields_of_value
from tests.compatibility.observer import Observer, describe_object

PARTS = ("routes", "replies", "outputs", "metrics", "options", "calls")
QUEUES = """\
partitions:
  - name: default
    nodesortpolicy: {type: fair, resourceweights: {vcore: 1.5, memory: 1.5}}
    preemption: {enabled: true, quotapreemptionenabled: false}
    placementrules:
      - name: tag
        value: team
        create: true
        parent: {name: fixed, value: root.teams}
        filter: {type: deny, users: [nobody-else], groups: ["guests.*"]}
      - {name: provided, filter: {type: deny, users: ["guest.*"], groups: [visitors]}}
    queues:
      - name: root
        submitacl: "*"
        queues:
          - name: default
          - name: ml
            adminacl: " leads"
            maxapplications: 20
            resources: {guaranteed: {vcore: 2}, max: {vcore: 7}}
            properties: {priority.offset: "1"}
            limits:
              - {limit: omar, users: [omar], maxresources: {vcore: 7}, maxapplications: 10}
              - {limit: ml, groups: [ml], maxresources: {vcore: 7}, maxapplications: 10}
          - name: teams
            parent: true
            childtemplate:
              maxapplications: 10
              properties: {application.sort.policy: fair}
              resources: {guaranteed: {vcore: 1}, max: {vcore: 4}}
"""
SCENARIO = {
    "config": QUEUES,
    "steps": [{"op": "expect", "allocations": {"a": 1}}],
}
P = "/ws/v1/partition/{partition}"
YUNIKORN_ROUTES = [
    "/ws/v1/clusters",
    "/ws/v1/partitions",
    f"{P}/placementrules",
    f"{P}/queues",
    f"{P}/queue/{{queue}}",
    f"{P}/queue/root.teams?subtree",
    f"{P}/applications/active",
    f"{P}/applications/active?status=accepted",
    f"{P}/applications/completed",
    f"{P}/applications/rejected",
    f"{P}/queue/{{queue}}/applications",
    f"{P}/queue/{{queue}}/applications/active",
    f"{P}/application/{{id}}",
    f"{P}/queue/{{queue}}/application/{{id}}",
    f"{P}/nodes",
    f"{P}/node/{{node}}",
    f"{P}/usage/users",
    f"{P}/usage/groups",
    f"{P}/usage/user/omar",
    f"{P}/usage/group/ml",
    "/ws/v1/scheduler/node-utilizations",
    "/ws/v1/scheduler/healthcheck",
    "/ws/v1/history/apps",
    "/ws/v1/history/containers",
    "/ws/v1/config",
    "/ws/v1/events/batch",
    "/ws/v1/fullstatedump",
    "/debug/fullstatedump",
    # No schema lists these routes' parameters. Refusing a bad value shows that one is read.
    f"{P}/applications/active?status=unknown",
    f"{P}/queue/{{queue}}/applications?status=unknown",
    "/ws/v1/events/batch?start=1&count=1",
    "/ws/v1/events/batch?start=first",
    "/ws/v1/events/batch?count=many",
    "/ws/v1/events/stream?count=many",
    f"{P}/node/unknown",
]
OUR_ROUTES = [
    "/",
    "/console/app.js",
    "/healthz",
    "/v1/status",
    "/v1/whoami",
    "/v1/tokens",
    "/v1/queues",
    "/v1/nodes?limit=1",
    "/v1/usage",
    "/v1/history",
    "/v1/config",
    "/v1/audit",
    "/v1/counts",
    "/v1/ids?name={id}",
    "/v1/jobs?limit=1",
    "/v1/jobs/{id}",
    "/v1/jobs/{id}/why",
    "/v1/jobs/{id}/log",
    "/v1/jobs/job-999999",
    "/v1/jobs?limit=many",
]

# Between them, these jobs use every key of 0.1's job file. Each prints what no reply shows.
OPTIONS = {
    "plain": {},
    "task": {
        "name": "named",
        "queue": "root.ml",
        "cpu": "500m",
        "memory": "256Mi",
        "gpu": 0.25,
        "selector": {"rack": "r1"},
        "priority": 3,
        "time_limit": "1h",
        "grace": "5s",
        "env": {"GREETING": "hello"},
        "cwd": "project",
    },
    "gang": {"gang": True, "count": 2, "cpu": 0.25, "same": "rack", "working_dir": "project"},
    "ray": {"ray": True, "bundles": 2, "cpu": 0.25, "prefer_same": "rack"},
    "retried": {"retries": 1, "env": {"STATUS": "5"}, "tags": {"team": "vision"}},
    "dependent": {"after": ["job-1"], "resources": {"licence": 1}},
    "dependent on no job": {"after": ["job-999999"]},
}
SCRIPT = 'echo "$GREETING" "$(cat data.txt 2>/dev/null)"; exit "${STATUS:-0}"'
FLAGS = {"tags": "--tag", "resources": "--resource"}
SHOWN = (
    *("state", "name", "queue", "resources", "count", "gang", "priority", "bundles"),
    *("time_limit", "selector", "same", "prefer_same"),
)


def observe(raykorn, python=sys.executable):
    """The interface, by the name of the file that records it, as that Python's Raykorn sees it."""
    command = [python, "-m", "tests.compatibility.observed", raykorn.folder]
    checkout = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=checkout, env=raykorn.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def _observe(raykorn):
    (raykorn.folder / "project").mkdir(exist_ok=True)
    (raykorn.folder / "project" / "data.txt").write_text("data")
    (raykorn.folder / "observed.yaml").write_text(QUEUES)
    observer = Observer(raykorn)
    observer.run("config apply observed.yaml --json")
    is_since_0_2 = hasattr(Client, "hold")  # the command and the client may be those of 0.1
    jobs = OPTIONS | observed_since_0_2.OPTIONS if is_since_0_2 else OPTIONS
    with Client() as client:
        options = observe_options(raykorn, client, jobs)
        calls = observe_client(client, raykorn.url)
    observe_finished_jobs(observer)
    metrics = observe_a_busy_cluster(observer)
    observe_administration(observer)
    if is_since_0_2:
        with Client() as client:
            calls |= observed_since_0_2.observe(observer, client)
    return {
        "routes": describe_openapi(raykorn.call("GET", "/v1/openapi.json")),
        "replies": observer.replies,
        "outputs": observer.commands,
        "metrics": metrics,
        "options": options,
        "calls": calls,
    }


# Routes and commands


def describe_openapi(document):
    subjects = {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            items = subjects[f"{method.upper()} {path}"] = {}
            for parameter in operation.get("parameters", ()):
                name = f"{parameter['in']} {parameter['name']}"
                items |= fields_of_schema(parameter["schema"], document, True, name)
                if parameter.get("required"):
                    items[name].append(REQUIRED)
            if body := operation.get("requestBody"):
                schema = body["content"]["application/json"]["schema"]
                items |= fields_of_schema(schema, document, True, "body")
                if body.get("required"):
                    items["body"].append(REQUIRED)
            for status, response in operation["responses"].items():
                if status.startswith("2"):
                    schema = response["content"].get("application/json", {}).get("schema", {})
                    items |= fields_of_schema(schema, document, False, status)
    return subjects


def observe_finished_jobs(observer):
    raykorn = observer.raykorn
    groups = [{"name": "driver", "selector": {"rack": "r1"}}, {"name": "worker"}]
    job = {"command": ["true"], "groups": groups}
    observer.names["id"] = id = observer.request("POST", "/v1/jobs", {"job": job})["id"]
    observer.run("wait {id} --timeout 180 --json")
    observer.run("run --json --gpu 1 -- false")
    observer.run("submit --json -- true")
    observer.run("job {id} --json")
    observer.run("job job-999999")
    observer.run("logs {id} -f")

    def has_its_last_spans():
        spans = raykorn.call("GET", f"/v1/jobs/{id}/trace")
        names, services = ({span[key] for span in spans} for key in ("name", "service"))
        return {"run", "release"} <= names and len(services) == 4

    wait_for(has_its_last_spans, "the spans of a gang")
    observer.request("GET", "/v1/jobs/{id}/trace")
    observer.request("GET", "/v1/actors/core/trace")
    observer.run("trace {id} --json")
    wait_for(lambda: not raykorn.call("GET", "/v1/jobs"), "all jobs to end")


def observe_a_busy_cluster(observer):
    """YuniKorn's JSON leaves out what is empty, so one job runs and another waits for its node."""
    raykorn = observer.raykorn
    new_token = {"user": "omar", "groups": ["ml"], "role": "user"}
    token = observer.request("POST", "/v1/tokens", new_token)
    job = {"command": ["sleep", "3000"], "queue": "root.ml", "selector": {"rack": "r1"}}
    job |= {"time_limit": "1h", "cpu": 3, "gpu": 1}
    running = raykorn.submit(job, token["token"])
    wait_for(lambda: raykorn.job(running)["state"] == "running", "a job to run")
    observer.names["id"] = waiting = raykorn.submit(job, token["token"])
    observer.request("POST", "/v1/jobs", {"job": job | {"cpu": 8}}, note="(above the maximum)")
    node = "/ws/v1/partition/default/node/a"
    wait_for(lambda: raykorn.call("GET", node).get("isReserved"), "a node reservation")
    wait_for(lambda: raykorn.call("GET", "/v1/history"), "the first sample of use")

    for path in OUR_ROUTES + YUNIKORN_ROUTES:
        observer.request("GET", path)
    observer.request("HEAD", "/healthz")
    observer.request("GET", "/ws/v1/config", headers={"Accept": "application/json"}, note="(JSON)")
    observer.request("POST", "/ws/v1/validate-conf", QUEUES.encode())
    observer.request("POST", "/ws/v1/validate-conf", b"partitions: 1", note="(invalid)")
    observer.request("POST", "/v1/dry-runs", {"job": job})
    observer.request("POST", "/v1/states", {"ids": [running]})
    observer.request("GET", "/v1/audit", token=token["token"], note="(not an admin)")
    observer.request("GET", "/v1/status", token="wrong", note="(wrong token)")
    observer.request("GET", "/ws/v1/partitions", token="wrong", note="(wrong token)")
    with raykorn.open("GET", "/ws/v1/events/stream?count=1") as stream:
        header, event = (json.loads(stream.readline()) for _ in range(2))
    # Which event is the latest varies, and `batch` shows the fields that only some have.
    event = {key: event[key] for key in ("type", "objectID", "timestampNano") if key in event}
    fields = fields_of_value(header | event, whole_numbers=True)
    observer.replies["GET /ws/v1/events/stream?count=1"] = fields
    metrics = describe_metrics(observer.request("GET", "/ws/v1/metrics").decode())

    for line in ("jobs", "why {id}", "queues", "nodes"):
        observer.run(f"{line} --json")
    observer.run("submit --dry-run --json -- true")
    observer.run("wait {id} --timeout 0")
    observer.run("cancel {id} --json")
    observer.names["id"] = running
    observer.request("POST", "/v1/jobs/{id}/cancel")
    for id in (running, waiting):
        raykorn.wait(id)
    observer.names["id"] = token["id"]
    observer.request("DELETE", "/v1/tokens/{id}")
    return metrics


def describe_metrics(text):
    subjects = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            items = subjects.setdefault(sample.name, {"type": [family.type]})
            for label, value in sample.labels.items():
                values = items.setdefault(f"label {label}", [])
                if label not in ("queue", "le") and f"value {value}" not in values:
                    values.append(f"value {value}")
    return {
        name: {item: sorted(traits) for item, traits in items.items()}
        for name, items in sorted(subjects.items())
    }


def observe_administration(observer):
    folder = observer.raykorn.folder
    observer.names["digest"] = hashlib.sha256(b"data").hexdigest()
    observer.request("PUT", "/v1/uploads/{digest}", b"data")
    observer.request("GET", "/v1/uploads/{digest}")
    observer.request("PUT", "/v1/config", {"text": QUEUES, "source": "observed.yaml"})
    observer.request("POST", "/v1/nodes/{node}/drain")
    observer.request("POST", "/v1/nodes/{node}/undrain")

    observer.names["id"] = observer.run("token create ines --group ml --json")["id"]
    (folder / "scenario.json").write_text(json.dumps(SCENARIO))
    (folder / "invalid.yaml").write_text("partitions: 1")
    for line in (
        *("token", "token list", "token revoke {id}", "console", "status", "usage", "audit"),
        *("drain {node}", "undrain {node}", "config show", "config check invalid.yaml"),
        "replay scenario.json",
    ):
        observer.run(f"{line} --json")
    lines = [json.loads(line) for line in observer.run("export").splitlines()]
    observer.commands["raykorn export"] |= fields_of_value(lines)


# A job's options


def observe_options(raykorn, client, jobs):
    """What comes of each job's options as flags, as keywords, and as a job file."""
    command = ["sh", "-c", SCRIPT]

    def with_flags(options):
        done = raykorn.run_in_process("submit", *as_flags(options), "--", *command)
        return done.stdout.decode().strip()

    def with_keywords(options):
        return client.submit(command, **options)

    def with_a_file(options):
        (file := raykorn.folder / "job.yaml").write_text(
            json.dumps({"command": command, **options})
        )
        return client.submit_spec(file)

    ways = {"flags": with_flags, "keywords": with_keywords, "job file": with_a_file}
    ids = {}
    for way, submit in ways.items():
        for name, options in jobs.items():
            try:
                ids[f"{name}, as {way}"] = submit(options)
            except RaykornError:
                ids[f"{name}, as {way}"] = None
    subjects = {
        subject: describe_outcome(raykorn, raykorn.wait(id)) if id else {"refused": []}
        for subject, id in ids.items()
    }

    keywords = subjects["Client.executor()"] = {}
    for options in jobs.values():
        for keyword, value in options.items():
            try:
                client.executor(**{keyword: value}).shutdown()
            except (RaykornError, TypeError):
                continue
            keywords[keyword] = []
    return subjects


def as_flags(options):
    for key, value in options.items():
        flag = FLAGS.get(key, "--" + key.replace("_", "-"))
        if value is True:
            yield flag
            continue
        if isinstance(value, dict):
            value = [f"{name}={inner}" for name, inner in value.items()]
        for one in value if isinstance(value, list) else [value]:
            yield from (flag, one)


def describe_outcome(raykorn, job):
    task = job["tasks"][0]
    facts = {key: job[key] for key in SHOWN}
    facts |= {"exit_code": task["exit_code"], "runs": len(task["runs"])}
    facts["stdout"] = raykorn.stdout(task["id"]).strip()
    items = {}
    for key, value in facts.items():
        if isinstance(value, dict):
            items[key] = [f"has {name}={inner}" for name, inner in sorted(value.items())]
        else:
            items[key] = [f"equals {value}"]
    return {key: traits for key, traits in items.items() if facts[key]}


# The Python client


def observe_client(client, url):
    groups = [{"name": "driver"}, {"name": "worker"}]
    id = client.submit_spec({"command": ["echo", "hello"], "groups": groups, "time_limit": 600})
    results = {
        "Client.submit_spec()": id,
        "Client.wait()": client.wait(id, timeout=180),
        "Client.job()": client.job(id),
        "Client.jobs()": client.jobs(finished=True)[-1:],
        "Client.logs()": client.logs(id, follow=False, attempt=1),
        "Client.cancel()": client.cancel(id),
        "Client.submit()": client.submit(["true"]),
    }
    subjects = {f"what {call} returns": describe_object(value) for call, value in results.items()}

    with client.executor(cpu=0.5) as executor:
        returning, raising = executor.submit(int, "11", base=2), executor.submit(int, "eleven")
        killed = executor.submit(os._exit, 9)
        mapped = list(executor.map(abs, [-1]))
    with client.executor(selector={"rack": "none"}) as nowhere:
        waiting = nowhere.submit(abs, 1)
        errors = {"wait(timeout=0)": _raised(lambda: client.wait(waiting.job, timeout=0))}
        was_cancelled = waiting.cancel()
    subjects |= describe_methods(type(executor), "executor")
    subjects["executor"] = {
        "class": ["subclass of Executor"] if isinstance(executor, Executor) else [],
        "map": [f"gives {mapped}"],
    }
    subjects["future"] = {
        "class": ["subclass of Future"] if isinstance(returning, Future) else [],
        "job": [f"names a job that has {client.job(returning.job).state}"],
        "result": [f"gives {returning.result()}"],
        "cancel": [f"gives {was_cancelled}", f"leaves the job {client.wait(waiting.job).state}"],
    }
    with Client(url=url, token="wrong") as stranger:
        errors["a wrong token"] = _raised(stranger.jobs)
    errors["an unknown job"] = _raised(lambda: client.job("job-999999"))
    errors["a bad amount"] = _raised(lambda: client.submit(["true"], cpu="many"))
    errors["a call that raises"] = _raised(raising.result)
    errors["a call that is killed"] = _raised(killed.result)
    return subjects | {"errors": errors}


def _raised(call):
    """The names by which the error can be caught."""
    try:
        call()
    except Exception as error:
        return [f"raises {kind.__name__}" for kind in type(error).__mro__[:-3]]
    return []


def observe_chaos(raykorn):
    """`chaos` starts a cluster of its own."""
    arguments = ("chaos", "--seed", "1", "--actor", "core")
    return {f"raykorn {' '.join(arguments)} --json": fields_of_value(raykorn.json(*arguments))}


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    print(json.dumps(_observe(Driver(Path.cwd(), dict(os.environ)))))
