"""Fills a state folder with every kind of thing that users store, and asks about it afterwards."""

import json
import shlex
import time
from datetime import datetime, timezone

from tests.compatibility.driver import Driver, wait_for

# Logs are kept, and past use fades, over 90 years, so that the tests hold at any later date.
RAY_CONFIG = """\
ray:
  nodes:
    - {name: a, resources: {cpu: 4, memory: 8Gi, gpu: 2}, labels: {rack: r1}}
    - {name: b, resources: {cpu: 4, memory: 8Gi, licence: 1}, labels: {rack: r2}}
queues: queues.yaml
api: {port: 0}
retention: {logs: 800000h, log_size: 4Ki}
"""
QUEUES_AT_START = """\
partitions:
  - name: default
    queues:
      - {name: root, submitacl: "*", queues: [{name: default}]}
"""
QUEUES_APPLIED = """\
partitions:
  - name: default
    placementrules:
      - {name: provided, create: true}
    queues:
      - name: root
        submitacl: "*"
        queues:
          - name: default
          - name: ml
            adminacl: " leads"
            maxapplications: 20
            resources: {guaranteed: {vcore: 2}, max: {vcore: 6, nvidia.com/gpu: 2}}
            properties: {raykorn.reservation: backfill, raykorn.packing: gpu, priority.offset: "1"}
            limits: [{users: [omar], maxresources: {vcore: 3}}]
          - name: fair
            properties: {raykorn.fairshare.halflife: 800000h}
            queues: [{name: heavy}, {name: light}]
          - name: learning
            maxapplications: 1
            properties:
              {raykorn.runtime: learned, raykorn.order: smallest-first, raykorn.order.age: 800000h}
          - name: teams
            parent: true
            childtemplate: {resources: {max: {vcore: 1}}}
"""
TOKENS = {
    "ada": {"role": "admin"},
    "ines": {"role": "user", "groups": ["ml", "leads"]},
    "omar": {"role": "user", "groups": ["ml"]},
    "rita": {"role": "reader", "expires_in": "800000h"},
    "revoked": {"role": "admin"},
}
REPEATED_JOB = {"name": "plain", "command": ["sh", "-c", "echo hello; echo trouble >&2"]}
IDEMPOTENCY_KEY = {"Idempotency-Key": "the-first-job"}
THE_PAST_IS_SAVED_WITHIN = 10  # seconds, for past use and learned run times; no reply shows it
# In each pair, the first job was submitted later. Only the saved past makes it go first.
ORDER_BY_THE_PAST = [("waiting-light", "waiting-heavy"), ("waiting-short", "waiting-unknown")]
SIMULATIONS = [
    "raykorn simulate history.jsonl --queues applied.yaml --json",
    "raykorn simulate history.jsonl --policy fifo --policy easy --policy smallest-first --json",
    "raykorn simulate history.jsonl --policy learned --json",
]


def sh(script):
    return ["sh", "-c", script]


def write_state(raykorn):
    """Runs a cluster in the driver's folder, and stops it. Returns the tokens, by user."""
    (raykorn.folder / "ray-config.yaml").write_text(RAY_CONFIG)
    (raykorn.folder / "queues.yaml").write_text(QUEUES_AT_START)
    (raykorn.folder / "applied.yaml").write_text(QUEUES_APPLIED)
    try:
        raykorn.up()
        raykorn.run("config", "apply", "applied.yaml")
        made = {
            user: raykorn.call("POST", "/v1/tokens", {"user": user, **fields})
            for user, fields in TOKENS.items()
        }
        raykorn.run("token", "revoke", made["revoked"]["id"])
        tokens = {user: token["token"] for user, token in made.items()}
        # The owner submits nothing, since the owner's name is that of whoever records.
        _run_jobs_to_their_end(raykorn, tokens)
        (raykorn.folder / "history.jsonl").write_bytes(raykorn.run("export").stdout)
        _leave_jobs_waiting(raykorn, tokens)
        time.sleep(THE_PAST_IS_SAVED_WITHIN)
        return tokens | {"owner": raykorn.token}
    finally:
        raykorn.run("down")


def _run_jobs_to_their_end(raykorn, tokens):
    def submit(name, script, user="ines", **options):
        return raykorn.submit({"name": name, "command": sh(script), **options}, tokens[user])

    first = raykorn.submit(REPEATED_JOB, tokens["ines"], IDEMPOTENCY_KEY)
    retried = submit("retried", "echo attempt $RAYKORN_ATTEMPT; exit 3", "omar", retries=1)
    submit("array", "sleep 1; echo $RAYKORN_TASK_INDEX", count=2, gpu=0.5, queue="root.ml")
    submit("gang", "sleep 1; echo rank $RANK", gang=True, count=2, cpu=2, same="rack")
    groups = [{"name": "driver", "leader": True}, {"name": "worker", "command": ["sleep", "600"]}]
    submit("groups", "sleep 1; echo $RAYKORN_GROUP", groups=groups, queue="root.ml")
    submit("dependent", r"printf 'caf\303\251 \377\n'", "omar", after=[first], priority=5)
    submit("ray-program", "echo driver", ray=True, bundles=2, memory="256Mi", time_limit="1h")
    submit("capped-log", "seq 2000", "omar", queue="root.teams.vision")
    submit("past-use", "sleep 2", queue="root.fair.heavy", cpu=4, resources={"licence": 1})
    submit("after-failure", "echo cleaning up", "omar", after_failure=[retried])
    submit("torch", "echo $LOCAL_WORLD_SIZE", torch=True, count=2, exclude=["b"])
    submit("learned-from", "true", queue="root.learning", time_limit="2h")
    cancelled = submit("cancelled", "echo started; exec sleep 600")
    submit("never-started", "true", after=[cancelled])
    wait_for(lambda: raykorn.stdout(cancelled), "the job that is to be cancelled")
    raykorn.call("POST", f"/v1/jobs/{cancelled}/cancel", token=tokens["ines"])
    wait_for(lambda: not raykorn.call("GET", "/v1/jobs"), "all jobs to end")


def _leave_jobs_waiting(raykorn, tokens):
    """They all need node b, which is drained, so a test decides when they start."""

    def submit(name, script, user="ines", **options):
        job = {"name": name, "command": sh(script), "cpu": "250m", "selector": {"rack": "r2"}}
        return raykorn.submit(job | options, tokens[user])

    script = "if [ $RAYKORN_ATTEMPT = 1 ]; then echo first; exec sleep 600; fi; echo again"
    interrupted = submit("interrupted-by-down", script)
    wait_for(lambda: raykorn.stdout(interrupted), "the job that `down` is to interrupt")
    raykorn.call("POST", "/v1/nodes/b/drain", {"reason": "repairs"}, tokens["ada"])

    waiting = submit("waiting", "echo $GREETING", "omar", env={"GREETING": "still here"}, count=2)
    gang = submit("waiting-gang", "echo $RANK of $WORLD_SIZE", gang=True, count=2, queue="root.ml")
    submit("waiting-dependent", "echo after both", after=[waiting, gang])
    groups = [{"name": "driver"}, {"name": "worker", "env": {"PART": "x"}}]
    submit("waiting-groups", "echo $RAYKORN_GROUP $PART", groups=groups)
    submit("waiting-retried", "pwd; exit 4", retries=1, cwd="/")
    submit("waiting-ray-program", "echo driver", ray=True, bundles=2, queue="root.teams.speech")
    held = submit("waiting-held", "echo $RAYKORN_TASK_INDEX", "omar", count=2, max_running=1)
    raykorn.call("POST", f"/v1/jobs/{held}/hold", token=tokens["ada"])
    raykorn.call("POST", f"/v1/jobs/{held}/update", {"time_limit": "1h"}, tokens["omar"])
    # Only one job of each pair runs at a time. See ORDER_BY_THE_PAST.
    submit("waiting-unknown", "true", queue="root.learning", time_limit="1h")
    submit("waiting-short", "true", queue="root.learning", time_limit="2h")
    for queue in ("heavy", "light"):
        submit(f"waiting-{queue}", "true", queue=f"root.fair.{queue}", resources={"licence": 1})

    (upload := raykorn.folder / "project").mkdir()
    (upload / "data.txt").write_text("from the uploaded folder\n")
    options = ["--name", "waiting-upload", "--working-dir", "project", "--selector", "rack=r2"]
    as_ines = Driver(raykorn.folder, raykorn.env | {"RAYKORN_TOKEN": tokens["ines"]})
    as_ines.run("submit", *options, "--cpu", "250m", "--", "cat", "data.txt")
    as_ines.env |= {"GREETING": "exported"}
    options = ["--name", "waiting-export", "--export", "--selector", "rack=r2"]
    as_ines.run("submit", *options, "--cpu", "250m", "--", "printenv", "GREETING")


def questions(raykorn, stopped):
    """What to ask about the state folder, by topic. `ask` takes each of them."""
    jobs = raykorn.call("GET", "/v1/jobs?all=1&tasks=1000")
    ids = {job["name"]: job["id"] for job in jobs}
    since, until = int(jobs[0]["submitted"]) - 60, int(stopped) + 1
    period = " ".join(
        f"{flag} {datetime.fromtimestamp(moment, timezone.utc).isoformat()}"
        for flag, moment in (("--since", since), ("--until", until))
    )
    logs = [
        f"GET /v1/jobs/{task['id']}/log?attempt={attempt}"
        for job in jobs
        for task in job["tasks"]
        for attempt, _ in task["runs"]
    ]
    traced = ["retried", "gang", "dependent", "cancelled", "interrupted-by-down", "waiting-gang"]
    probes = ["GET /v1/whoami", "GET /v1/tokens", f"POST /v1/jobs/{ids['array']}/cancel"]
    return {
        "jobs": [
            "raykorn jobs --all --json",
            f"raykorn job {ids['groups']} --json",
            f"raykorn job {ids['waiting-held']} --json",
            "GET /v1/admin-log",
            "GET /v1/counts",
            "GET /v1/counts?user=omar",
            "GET /v1/counts?queue=ml",
            "GET /v1/counts?search=gang",
        ],
        "logs": [
            f"raykorn logs {ids['capped-log']}",
            f"GET /v1/jobs/{ids['plain']}/log?stream=stderr",
            *logs,
        ],
        "traces": [
            f"raykorn trace {ids['plain']} --json",
            *(f"GET /v1/jobs/{ids[name]}/trace" for name in traced),
            "GET /v1/actors/shim/trace",
        ],
        "usage": [
            f"raykorn usage {period} --json",
            f"GET /v1/usage?since={since}&until={until}&by=user",
        ],
        "queues": ["raykorn queues --json", "GET /v1/config", "GET /v1/nodes"],
        "tokens": [
            "raykorn token list --json",
            *(f"as {user} {probe}" for user in TOKENS for probe in probes),
        ],
    }


def ask(raykorn, question, tokens, stopped):
    """The status and the answer of a command or a request, which may begin with `as USER`."""
    words, token = shlex.split(question), None
    if words[0] == "as":
        token, words = tokens[words[1]], words[2:]
    if words[0] == "raykorn":
        done = raykorn.run_in_process(*words[1:])
        status, output, is_json = done.returncode, done.stdout, "--json" in words
    else:
        status, headers, output = raykorn.request(*words, token=token)
        is_json = headers.get_content_type() == "application/json"
    if status not in (0, 200):
        return {"status": status}
    answer = json.loads(output) if is_json else output.decode(errors="backslashreplace")
    if "trace" in question:
        answer = _stored_spans(answer, stopped)
    elif question.endswith(("/v1/tokens", "token list --json")):
        # The owner's bears the name of whoever runs this.
        answer = [token for token in answer if token["id"] != "owner"]
    return {"status": status, "answer": answer}


def _stored_spans(spans, stopped):
    """Without those that are still open, or that a later start added."""
    stored = [s for s in spans if s["end"] <= stopped and "raykorn.open" not in s["attributes"]]
    return sorted(stored, key=lambda span: (span["trace_id"], span["start"], span["span_id"]))


def resume(raykorn):
    """Lets the waiting jobs run to their end. Returns them, by name."""
    waiting = raykorn.call("GET", "/v1/jobs")
    raykorn.call("POST", "/v1/controls", {"action": "release", "ids": [j["id"] for j in waiting]})
    raykorn.call("POST", "/v1/nodes/b/undrain")
    return {job["name"]: raykorn.wait(job["id"]) for job in waiting}


def outcome(raykorn, job):
    tasks = [
        {key: task[key] for key in ("state", "exit_code", "node")}
        | {"runs": len(task["runs"]), "stdout": raykorn.stdout(task["id"])}
        for task in job["tasks"]
    ]
    return {"state": job["state"], "tasks": tasks}


def changed_answers(raykorn, recording, answers):
    """Asks these recorded questions again, and lists how today's answers differ."""
    tokens, stopped = recording.answers["tokens"], recording.answers["stopped"]
    return [
        f"{question}: {difference}"
        for question, answer in answers.items()
        for difference in differences(answer, ask(raykorn, question, tokens, stopped))
    ]


def differences(recorded, current, path=""):
    """Where an answer differs from the recorded one. New fields and new wording do not count."""
    if path.endswith(".reason") and isinstance(current, str):
        same = bool(recorded) == bool(current)
    elif isinstance(recorded, dict) and isinstance(current, dict) and recorded:
        found = [f"{path}.{key} is gone" for key in recorded if key not in current]
        for key in (key for key in recorded if key in current):
            found += differences(recorded[key], current[key], f"{path}.{key}")
        return found
    elif isinstance(recorded, list) and isinstance(current, list):
        if len(recorded) != len(current):
            return [f"{path} had {len(recorded)} entries, and has {len(current)}"]
        return [
            difference
            for index, pair in enumerate(zip(recorded, current, strict=True))
            for difference in differences(*pair, f"{path}[{index}]")
        ]
    elif isinstance(recorded, float) and isinstance(current, int | float):
        # Usage is rounded to 7 places, and a sum in another order may round the other way.
        same = abs(recorded - current) < 2e-7
    else:
        same = recorded == current
    return [] if same else [f"{path} was {recorded!r}, and is {current!r}"]
