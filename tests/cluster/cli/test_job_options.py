"""Every option reaches the stored `Spec`, however it is given. A new option needs a sample here."""

import hashlib
import json
import shlex
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import msgspec
import pytest
from msgspec.structs import asdict
from pydantic import ValidationError

from raykorn.cluster import BadInput, Client
from raykorn.cluster.api.routes.jobs import Submission
from raykorn.cluster.client.packing import pack
from raykorn.protocol.jobfile import JobFile, json_schema
from raykorn.protocol.jobs import Group, Spec
from raykorn.protocol.options import OPTIONS
from raykorn.protocol.schema import dotted, problems
from raykorn.protocol.views import DefaultsView, JobView
from tests.cluster.cli.in_process import Cli

DEFAULT_MEMORY = 2**27
DEFAULT_RESOURCES = {"vcore": 1000, "memory": DEFAULT_MEMORY}
IGNORED = {"submitted_from": "", "call": "", "window": None}  # fields of the body, not options


class Sample(NamedTuple):
    flags: str  # as typed after `raykorn submit`
    value: object  # the same, as a keyword argument or in a job file
    stored: dict  # exactly the fields of the Spec that it changes
    needs: str = ""  # another option without which this one is refused


SAMPLES = {
    "name": Sample("--name tidy", "tidy", {"name": "tidy"}),
    "queue": Sample("--queue root.ml", "root.ml", {"queue": "root.ml"}),
    "count": Sample("--count 3", 3, {"count": 3}),
    "gang": Sample("--gang", True, {"gang": True}),
    "torch": Sample("--torch", True, {"torch": True, "gang": True}),
    "export": Sample("--export", True, {"environment": "the digest of the environment"}),
    "pty": Sample("--pty", True, {"pty": (24, 80)}),
    "same": Sample("--same rack", "rack", {"same": "rack"}, needs="ray"),
    "prefer_same": Sample("--prefer-same rack", "rack", {"prefer_same": "rack"}, needs="ray"),
    "priority": Sample("--priority -5", -5, {"priority": -5}),
    "after": Sample("--after 7 --after job-8", ["7", "job-8"], {"after": ["job-7", "job-8"]}),
    "after_any": Sample("--after-any 7", ["7"], {"after_any": ["job-7"]}),
    "after_failure": Sample("--after-failure 7", ["7"], {"after_failure": ["job-7"]}),
    "hold": Sample("--hold", True, {"hold": True}),
    "max_running": Sample("--max-running 4", 4, {"max_running": 4}),
    "exclude": Sample("--exclude a --exclude b", ["a", "b"], {"exclude": ["a", "b"]}),
    "retries": Sample("--retries 2", 2, {"retries": 2}),
    "time_limit": Sample("--time-limit 1h30m", "1h30m", {"time_limit": 5400}),
    "grace": Sample("--grace 0", 0, {"grace": 0}),
    "env": Sample("--env A=b=c --env D=", {"A": "b=c", "D": ""}, {"env": {"A": "b=c", "D": ""}}),
    "cwd": Sample("--cwd /data", "/data", {"cwd": "/data"}),
    "working_dir": Sample("--working-dir src", "src", {"working_dir": "the digest of src"}),
    "ray": Sample("--ray", True, {"bundles": 1}),
    "bundles": Sample("--bundles 4", 4, {"bundles": 4}, needs="ray"),
    "tags": Sample("--tag team=ml", {"team": "ml"}, {"tags": {"team": "ml"}}),
    "cpu": Sample("--cpu 500m", 0.5, {"resources": DEFAULT_RESOURCES | {"vcore": 500}}),
    "memory": Sample(
        "--memory 4Gi",
        "4Gi",
        {"resources": DEFAULT_RESOURCES | {"memory": 2**32}, "limit_memory": True},
    ),
    "gpu": Sample("--gpu 2", 2, {"resources": DEFAULT_RESOURCES | {"nvidia.com/gpu": 2000}}),
    "resources": Sample(
        "--resource licence=3", {"licence": 3}, {"resources": DEFAULT_RESOURCES | {"licence": 3}}
    ),
    "selector": Sample("--selector rack=r1", {"rack": "r1"}, {"selector": {"rack": "r1"}}),
}

SUCCEEDED_JOB = JobView(
    id="job-1",
    name="",
    state="succeeded",
    reason="",
    queue="root.default",
    user="ines",
    command=["true"],
    resources={},
    count=0,
    gang=False,
    priority=0,
    submitted=1,
    started=2,
    finished=3,
    counts={},
)


class SpecRecorder(BaseHTTPRequestHandler):
    """Stands in for the API. It turns a submission into a Spec as the API does, and keeps it."""

    def do_POST(self):
        if "/keep-alive" in self.path:
            return self._reply(200, {"alive": False})
        body = json.loads(self._body())
        if self.path == "/v1/states":  # an executor's poll; this answer ends its futures
            return self._reply(200, dict.fromkeys(body["ids"]))
        try:
            self.server.specs.append(Submission.model_validate(body | IGNORED).spec(DEFAULT_MEMORY))
        except ValidationError as error:
            lines = (f"{dotted(at)}: {cause}" for at, cause in problems(error, Submission))
            return self._reply(400, {"error": "\n".join(lines)})
        return self._reply(201, {"id": "job-1", "queue": "root.default", "warnings": []})

    def do_PUT(self):
        self.server.uploads[self.path.rpartition("/")[2]] = self._body()
        self._reply(200, {"present": True})

    def do_GET(self):
        if self.path == "/v1/defaults":
            return self._reply(200, self.server.defaults)
        return self._reply(200, {"present": True} if "/uploads/" in self.path else SUCCEEDED_JOB)

    def log_message(self, *_):
        pass

    def _body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def _reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(msgspec.json.encode(body))


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), SpecRecorder) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def specs(server):
    """Those of the jobs that the test has submitted."""
    server.specs, server.uploads = [], {}
    server.defaults = DefaultsView(export=False, python="/usr/bin/python3")
    return server.specs


@pytest.fixture
def cli(server, tmp_path, monkeypatch):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "main.py").write_text("print()")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TERM", raising=False)  # `--pty` would pass it on
    cli = Cli(tmp_path)
    cli.env |= {"RAYKORN_URL": f"http://127.0.0.1:{server.server_port}", "RAYKORN_TOKEN": "t"}
    return cli


@pytest.fixture
def client(cli):
    with Client(cli.env["RAYKORN_URL"], "t") as client:
        yield client


def changes(before, after):
    """The fields of `after` that differ from those of `before`."""
    return {
        field: value for field, value in asdict(after).items() if value != getattr(before, field)
    }


def test_every_option_has_a_sample_that_changes_the_spec():
    assert SAMPLES.keys() == OPTIONS.keys()
    assert [name for name, sample in SAMPLES.items() if not sample.stored] == []


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_reaches_the_spec_however_it_is_given(cli, client, server, specs, name):
    sample = SAMPLES[name]
    flags, options = shlex.split(sample.flags), {name: sample.value}
    needed_options = {}
    if sample.needs:
        flags += shlex.split(SAMPLES[sample.needs].flags)
        needed_options[sample.needs] = SAMPLES[sample.needs].value
    options |= needed_options
    expected = sample.stored
    if name == "working_dir":
        expected = {name: hashlib.sha256(pack(cli.folder / "src")).hexdigest()}
    (cli.folder / "job.yaml").write_text(json.dumps({"command": ["print()"], **options}))
    (cli.folder / "plain.yaml").write_text("command: [print()]")

    def call_in_executor():
        with client.executor(**options) as executor:
            executor.submit(print)  # its job has the command `print()`

    ways = {
        "submit": lambda: cli.run("submit", *flags, "--", "print()"),
        "run": lambda: cli.run("run", *flags, "--", "print()"),
        "job file": lambda: cli.run("submit", "-f", "job.yaml"),
        "flag beside a job file": lambda: cli.run("submit", "-f", "plain.yaml", *flags),
        "Client.submit": lambda: client.submit(["print()"], **options),
        "Client.submit_spec": lambda: client.submit_spec("job.yaml"),
    }
    if OPTIONS[name].for_executor:
        ways["Client.executor"] = call_in_executor
    if name == "pty":  # `submit` refuses it
        ways = {way: submit for way, submit in ways.items() if way.startswith(("run", "Client"))}
    client.submit(["print()"], **needed_options)
    without = specs.pop()
    for way, submit in ways.items():
        submit()
        if name == "export":
            expected = {"environment": specs[-1].environment}
            assert b"\0PATH=" in server.uploads[specs[-1].environment]
        assert changes(without, specs.pop()) == expected, way


@pytest.mark.parametrize("name", [name for name, option in OPTIONS.items() if option.per_group])
def test_a_groups_option_reaches_that_group_and_a_jobs_is_inherited(name):
    def groups(own, of_job):
        job = {"command": ["true"], "groups": [{"name": "a", **own}, {"name": "b"}], **of_job}
        return JobFile.model_validate(job).spec(DEFAULT_MEMORY).groups

    given, stored = {name: SAMPLES[name].value}, SAMPLES[name].stored
    assert list(map(changes, groups({}, {}), groups(given, {}))) == [stored, {}]
    if name != "count":  # a job with groups has no count of its own
        assert list(map(changes, groups({}, {}), groups({}, given))) == [stored, stored]


def test_the_options_defaults_are_those_of_the_stored_spec(cli, specs):
    cli.run("submit", "true")
    assert specs == [Spec(["true"], DEFAULT_RESOURCES)]


def test_every_field_of_the_spec_is_set_by_an_option_or_by_the_api():
    set_by_options = {field for sample in SAMPLES.values() for field in sample.stored}
    others = {"command", "groups", "leader", "submitted_from", "call", "caller", "input", "ray_job"}
    others |= {"rerun_of", "only_failed", "first_run", "subset"}
    assert set(Spec.__struct_fields__) == set_by_options | others


def test_the_schema_has_every_option_with_its_description():
    schema = json_schema()
    assert schema["properties"].keys() == OPTIONS.keys() | {"command", "groups"}
    assert all(field["description"] for field in schema["properties"].values())
    of_groups = schema["$defs"]["GroupEntry"]["properties"].keys()
    assert of_groups - {"cpu", "memory", "gpu"} <= set(Group.__struct_fields__)


@pytest.mark.parametrize("options", [{"count": 2}, {"gang": True}, {"cpus": 1}])
def test_an_executor_refuses_what_one_call_cannot_use(client, options):
    with pytest.raises(BadInput, match=f"an executor takes no option {next(iter(options))}"):
        client.executor(**options)


def test_a_variable_without_a_value_is_the_submitters(cli, specs):
    cli.env["WORD"] = "hello"
    cli.run("submit", "--env", "WORD", "true")
    assert specs[0].env == {"WORD": "hello"}


def test_flags_after_the_program_are_the_programs(cli, specs):
    cli.run("submit", "--name", "ours", "train", "--name", "its")
    assert (specs[0].name, specs[0].command) == ("ours", ["train", "--name", "its"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--time-limit soon", "--time-limit: 'soon' is not a duration"),
        ("--resource cpu=1", "--resource: 'cpu' has its own option, cpu"),
        ("--after 7.0", "--after: '7.0' is a task"),
        ("--count ''", "--count: must be a whole number"),
        ("--tag team", "--tag: 'team' is not NAME=VALUE"),
        ("--env NO_SUCH_VARIABLE", "--env: 'NO_SUCH_VARIABLE' is not NAME=VALUE"),
        ("--bundles 2", "bundles are for a Ray program"),
    ],
)
def test_a_wrong_value_is_refused_under_the_name_of_its_flag(cli, specs, flags, message):
    for command, status in (("submit", 2), ("run", 125)):
        refusal = cli.refuses(command, *shlex.split(flags), "true", status=status)
        assert refusal.startswith(f"error: {message}")
    assert specs == []
