"""The HTTP API of a real cluster: tokens, paging, YuniKorn's routes and metrics."""

import http.client
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random
from urllib.parse import quote, urlsplit

import jsonschema
import pytest
import yaml

from raykorn.cluster.api.routes import admin_log, cluster, events, jobs, tokens, yunikorn
from tests.cluster.live import QUEUES
from tests.support import HANG_TIMEOUT, eventually

pytestmark = pytest.mark.ray

DEFAULT = "/ws/v1/partition/default"
APP_COMPLETED = 208  # YuniKorn's code for that event


def get(cluster, path, **options):
    status, _, body = cluster.http("GET", path, **options)
    assert status == 200, body
    return json.loads(body)


def token_from_cli(cluster, *arguments):
    return cluster.run("token", "create", *arguments).stdout.strip()


def submit(cluster, token, key="", **job):
    body = json.dumps({"job": {"command": ["sleep", "600"], **job}})
    _, _, answer = cluster.http("POST", "/v1/jobs", body, token, **{"Idempotency-Key": key})
    return json.loads(answer)["id"]


def test_only_its_owner_its_queues_admins_and_the_clusters_admins_may_touch_a_job(running):
    ines, omar = running.create_token("ines"), running.create_token("omar")
    lead = token_from_cli(running, "mei", "--group", "leads")
    job = submit(running, ines, "same key", queue="root.two")
    assert submit(running, omar, "same key") != job
    for method, tail in [
        ("POST", "/cancel"),
        *(("GET", t) for t in ("", ".0/log", "/why", "/trace", "/trace?own=1", "/tasks")),
        ("GET", "/log/matches?text=a"),
    ]:
        status, _, body = running.http(method, f"/v1/jobs/{job}{tail}", token=omar)
        assert (status, json.loads(body)) == (403, {"error": f"{job} belongs to ines"})
    listed = {j["user"]: j["command"] for j in get(running, "/v1/jobs?tasks=5", token=omar)}
    assert listed == {"ines": [], "omar": ["sleep", "600"]}
    for method, path in [
        ("PUT", "/v1/config"),
        ("POST", "/v1/tokens"),
        ("POST", "/v1/nodes/a/drain"),
    ]:
        assert running.http(method, path, "{}", lead)[0] == 403
    assert running.http("POST", f"/v1/jobs/{job}/cancel", token=lead)[0] == 200
    assert "cancelled by mei" in get(running, f"/v1/jobs/{job}?wait=60", token=ines)["reason"]


def test_another_users_command_shows_in_no_reason_and_no_search(running):
    ines, omar = running.create_token("ines"), running.create_token("omar")
    failed = submit(running, ines, command=["/secret/plan"])
    retrying = submit(running, ines, command=["/secret/plan"], retries=9)
    named = submit(running, ines, name="no secret")
    running.wait(failed, state="failed")
    eventually(lambda: "/secret" in get(running, f"/v1/jobs/{retrying}")["reason"])
    assert "/secret" not in str(get(running, "/v1/jobs?all=1&tasks=1", token=omar))

    def search(text, token):
        return [job["id"] for job in get(running, f"/v1/jobs?all=1&search={text}", token=token)]

    assert search("secret", ines) == search("secret", None) == [failed, retrying, named]
    assert (search("secret", omar), search(failed, omar)[0]) == ([named], failed)
    assert get(running, "/v1/counts?search=plan", token=omar) == {}


def test_a_token_is_stored_as_a_digest_and_can_be_revoked(running):
    made = json.loads(token_from_cli(running, "--json", "viewer", "--role", "reader"))
    assert (
        made["token"] not in running.state.tokens.read_text() + running.run("token", "list").stdout
    )
    assert running.http("GET", "/ws/v1/metrics", token=made["token"])[0] == 200
    assert running.http("POST", "/v1/jobs", "{}", made["token"])[0] == 403
    assert [running.http("HEAD", "/healthz", token=t)[0] for t in ("", made["token"])] == [200, 200]
    running.run("token", "revoke", made["id"])
    for wrong in (made["token"], "", "é".encode().decode("latin-1")):
        for path in ("/v1/jobs", "/ws/v1/metrics", "/debug/fullstatedump", "/v1/openapi.json"):
            assert running.http("GET", path, token=wrong)[0] == 401
    assert "no token" in running.refuses("token", "revoke", made["id"])


def test_a_task_inherits_no_token_and_only_the_cluster_owners_tasks_get_the_owners(running):
    owners = running.state.token.read_text()
    assert running.run("run", running.program, "token").stdout.strip() == owners
    ines = running.env["RAYKORN_TOKEN"] = running.create_token("ines")
    assert "RAYKORN_TOKEN" not in running.run("run", "env").stdout
    refusal = running.run("run", running.program, "jobs", status=2).stderr
    assert "is not the cluster owner's job" in refusal
    passed = running.run("run", "--env", "RAYKORN_TOKEN", running.program, "token")
    assert passed.stdout.strip() == ines


def test_an_oversized_body_is_refused_before_it_is_sent(running):
    for path, size in (("/ws/v1/validate-conf", 2**21), (f"/v1/uploads/{'0' * 64}", 2**28)):
        assert running.http("POST", path, **{"Content-Length": str(size + 1)})[0] == 413


@pytest.mark.parametrize("rounds", [3, pytest.param(25, marks=pytest.mark.long)])
def test_no_malformed_request_gets_500(running, rounds):
    job, random = running.submit("true"), Random(6)
    words = [
        "",
        "0",
        "-1",
        "9" * 30,
        "1e999",
        "nan",
        "\0",
        "'; DROP TABLE jobs; --",
        "../..",
        "%",
        "é" * 300,
    ]
    words += ["\udcff", "default", "root", "active", "shim", "users", job, f"{job}.7", "0" * 64]
    values = [*words, None, True, 2**70, -0.5, [], [[]], {}, {"": None}, ["x"], [{"name": 1}]]
    keys = [
        "command",
        "cpu",
        "memory",
        "count",
        "groups",
        "after",
        "env",
        "time_limit",
        "resources",
        "queue",
    ]
    bodies = [
        b"",
        b"\xff\xfe",
        b"[" * 100_000,
        b"null",
        b'{"job": {"command": ["\\ud800"]}}',
        b"a: &a [*a]",
    ]
    routes = [
        r
        for module in (admin_log, cluster, events, jobs, tokens, yunikorn)
        for r in module.router.routes
    ]

    def word(*_):
        return quote(random.choice(words), safe="", errors="surrogateescape")

    seen = set()
    for route in [route for route in routes if route.name not in ("stream", "audit")] * rounds:
        names = [p.name for p in route.dependant.query_params if p.name != "wait"]
        query = "&".join(f"{name}={word()}" for name in names if random.random() < 0.4)
        odd = {random.choice(keys): random.choice(values)}
        loose = {random.choice(["ids", "text", "user", "call"]): random.choice(values)}
        body = random.choice(
            [*bodies, *[json.dumps({"job": {"command": ["true"], **odd}}), json.dumps(loose)] * 6]
        )
        (method,), path = route.methods, re.sub(r"{[\w:]+}", word, route.path)
        status, _, answer = running.http(
            method, f"{path}?{query}", body if method != "GET" else None
        )
        assert status < 500, (method, path, query, body[:200], answer)
        seen.add(status)
    assert seen >= {200, 400, 404}


def test_pages_follow_each_other_and_filters_narrow_them(running):
    ids = [submit(running, None, name=f"50%_{n}", cpu=2, queue="root.two") for n in range(5)]
    found, query = [], f"?search={quote('0%_')}&queue=root.TWO&order=newest&limit=2"
    while query:
        _, headers, body = running.http("GET", f"/v1/jobs{query}")
        found += [job["id"] for job in json.loads(body)]
        query = headers["Link"] and headers["Link"][1:].partition(">")[0]
    assert (found, headers["Total-Count"]) == (ids[::-1], "5")
    assert [job["id"] for job in get(running, "/v1/jobs?queue=two")] == ids
    assert get(running, "/v1/jobs?queue=root.tw") == get(running, "/v1/jobs?search=5_") == []
    assert [node["name"] for node in get(running, "/v1/nodes?offset=1&limit=1")] == ["b"]


def test_replies_are_as_the_openapi_document_says(running):
    document = get(running, "/v1/openapi.json")
    job, _ = running.hold("described", queue="root.two", count=3)
    checked = 0
    for path, operations in document["paths"].items():
        content = operations.get("get", {}).get("responses", {}).get("200", {}).get("content", {})
        if schema := content.get("application/json", {}).get("schema"):
            name = {"queues": "root.two", "nodes": "a"}.get(path.split("/")[-2], "shim")
            url = path.format(id=job, name=name, by="user", digest="0" * 64)
            body = get(running, f"{url}?name={job}&text=a")
            jsonschema.validate(body, schema | {"components": document["components"]})
            checked += 1
    assert checked >= 15


def test_why_jobs_and_the_trace_give_the_same_reason(running):
    holder, _ = running.hold("first", queue="root.two", cpu=2)
    job = running.submit("true", queue="root.two")
    after = running.submit("true", "--after", job)
    reason = "queue root.two is at 2 of 2 CPU, and this needs 1"
    assert f"* {reason}\n      {holder} holds 2 CPU" in running.run("why", job).stdout
    assert reason in running.run("jobs").stdout
    assert [o["kind"] for o in running.json("why", after)["obstacles"]] == ["dependency"]
    assert f"so far, waited: {reason}" in running.run("trace", job).stdout
    assert f"so far, waited: {job} had to succeed first" in running.run("trace", after).stdout
    dropped = running.submit("true", queue="root.two")
    running.cancel(dropped)
    eventually(lambda: f"waited: {reason}" in running.run("trace", dropped).stdout)
    running.finish("first", job)
    assert f"waited: {reason}" in running.run("trace", job).stdout
    assert running.run("why", job).stdout == f"{job} is succeeded\n"


def test_a_running_job_says_why_its_other_tasks_wait(running):
    job = running.submit('[ "$RAYKORN_TASK_INDEX" = 0 ] && sleep 600', "--count", 2, "--retries", 9)
    eventually(lambda: f"* {job}.1 is backing off" in running.run("why", job).stdout)
    eventually(lambda: "more tasks wait: backing off" in running.run("jobs").stdout)


def test_why_health_and_metrics_answer_while_the_core_hangs_and_why_invents_nothing(running):
    holder, _ = running.hold("hung", queue="root.two", cpu=2)
    job, core = running.submit("true", queue="root.two"), running.actor("core")
    os.kill(core["pid"], signal.SIGSTOP)
    try:
        with ThreadPoolExecutor() as pool:
            whys = pool.map(lambda id: running.run("why", id).stdout, (holder, job))
            health = pool.submit(get, running, "/ws/v1/scheduler/healthcheck")
            metrics = running.http("GET", "/ws/v1/metrics")[2].decode()
        assert running.actor("core") == core  # so none of them waited for its successor
    finally:
        os.kill(core["pid"], signal.SIGCONT)
    assert next(whys) == f"{holder} is running, and none of its tasks wait\n"
    assert "* the core cannot be asked" in next(whys)
    assert "did not answer" in health.result()["HealthChecks"][1]["DiagnosisMessage"]
    assert ("raykorn_jobs" in metrics, "yunikorn_" in metrics) == (True, False)


def test_yunikorns_routes_answer_with_its_json(running):
    job, _ = running.hold("listed", queue="root.two", selector={"rack": "r1"})
    user = get(running, "/v1/whoami")["user"]
    assert get(running, "/ws/v1/clusters")[0]["partition"] == "default"
    assert get(running, "/ws/v1/partitions")[0]["capacity"]["usedCapacity"]["vcore"] == 1000
    assert "root.two" in get(running, f"{DEFAULT}/queues")["childNames"]
    assert "children" in get(running, f"{DEFAULT}/queue/root?subtree")
    for path in (
        "applications/active?status=Running",
        "queue/root.two/applications",
        "queue/root.two/applications/active",
    ):
        assert [app["applicationID"] for app in get(running, f"{DEFAULT}/{path}")] == [job]
    assert get(running, f"{DEFAULT}/queue/root.two/application/{job}") == get(
        running, f"{DEFAULT}/application/{job}"
    )
    assert get(running, f"{DEFAULT}/node/a") == get(running, f"{DEFAULT}/nodes")[0]
    assert [get(running, f"{DEFAULT}/usage/user/{user}")] == get(running, f"{DEFAULT}/usage/users")
    assert [rule["name"] for rule in get(running, f"{DEFAULT}/placementrules")] == [
        "provided",
        "recovery",
    ]
    assert get(running, "/ws/v1/history/apps")[0]["totalApplications"].isdecimal()
    assert len(get(running, "/ws/v1/scheduler/node-utilizations")[0]["utilizations"]) == 4
    assert get(running, "/ws/v1/scheduler/healthcheck")["Healthy"]
    assert job in [
        app["applicationID"] for app in get(running, "/ws/v1/fullstatedump")["applications"]
    ]
    for path, wanted in (
        ("/ws/v1/partition/other/nodes", 404),
        (f"{DEFAULT}/applications/asleep", 400),
    ):
        status, _, body = running.http("GET", path)
        assert status == json.loads(body)["status_code"] == wanted


def test_the_configuration_is_given_and_validated(running):
    config = get(running, "/ws/v1/config", Accept="application/json")
    assert config["Partitions"][0]["Queues"][0]["SubmitACL"] == "*"
    given = yaml.safe_load(running.http("GET", "/ws/v1/config")[2])
    assert given == yaml.safe_load(QUEUES) | {"checksum": config["Checksum"]}
    verdicts = [
        json.loads(running.http("POST", "/ws/v1/validate-conf", text)[2])
        for text in (f"{QUEUES}checksum: {config['Checksum']}\n", QUEUES.replace("max:", "most:"))
    ]
    assert (verdicts[0]["allowed"], verdicts[0]["checksumMatch"]) == (True, True)
    assert (verdicts[1]["allowed"], "queue root.two" in verdicts[1]["reason"]) == (False, True)


def test_the_stream_brings_events_as_they_happen_and_the_batch_has_the_same(running):
    address = urlsplit(running.state.api_url.read_text()).netloc
    with closing(http.client.HTTPConnection(address, timeout=HANG_TIMEOUT)) as connection:
        bearer = {"Authorization": f"Bearer {running.state.token.read_text()}"}
        connection.request("GET", "/ws/v1/events/stream?count=2", headers=bearer)
        lines = map(json.loads, connection.getresponse())
        head = next(lines)
        job = running.submit("true")
        streamed = [next(lines)]
        while (streamed[-1]["objectID"], streamed[-1].get("eventChangeDetail")) != (
            job,
            APP_COMPLETED,
        ):
            streamed.append(next(lines))
    batch = get(running, "/ws/v1/events/batch")
    start = batch["EventRecords"].index(streamed[0])
    assert batch["EventRecords"][start : start + len(streamed)] == streamed
    assert batch["InstanceUUID"] == head["InstanceUUID"]


def test_a_stream_ends_when_its_token_is_revoked(running):
    made = running.call("POST", "/tokens", {"user": "watcher", "role": "reader"})
    address = urlsplit(running.state.api_url.read_text()).netloc
    with closing(http.client.HTTPConnection(address, timeout=HANG_TIMEOUT)) as connection:
        bearer = {"Authorization": f"Bearer {made['token']}"}
        connection.request("GET", "/ws/v1/events/stream", headers=bearer)
        assert b"InstanceUUID" in (stream := connection.getresponse()).readline()
        running.call("DELETE", f"/tokens/{made['id']}")
        job = running.submit("true")
        assert f'"{job}"' not in stream.read().decode()


def test_a_stream_ends_when_its_token_expires(running):
    address = urlsplit(running.state.api_url.read_text()).netloc

    def read_to_its_end(seconds):
        token = running.create_token("watcher", role="reader", expires_in=seconds)
        with closing(http.client.HTTPConnection(address, timeout=HANG_TIMEOUT)) as connection:
            bearer = {"Authorization": f"Bearer {token}"}
            connection.request("GET", "/ws/v1/events/stream", headers=bearer)
            return connection.getresponse().read()

    # On a loaded machine, a short-lived token may expire before its stream opens.
    assert any(b"InstanceUUID" in read_to_its_end(seconds) for seconds in (0.5, 5, 50))
