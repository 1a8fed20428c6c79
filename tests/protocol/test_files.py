"""ray-config.yaml and job files."""

from pathlib import Path

import pytest

from raykorn.cluster.api.listener import url_of
from raykorn.protocol.errors import BadInput
from raykorn.protocol.jobfile import JobFile, read_job_file
from raykorn.protocol.launch import read_launch_config
from tests.certificates import issue, make_ca, openssl

ROOT = Path(__file__).parents[2]


def test_paths_in_the_config_are_relative_to_its_file():
    config, warnings = read_launch_config(ROOT / "ray-config.yaml")
    assert (Path(config.queues), warnings) == (ROOT / "examples" / "queues.yaml", [])
    assert config.ray.nodes[0].capacity == {
        "vcore": 4000,
        "memory": 8 * 2**30,
        "nvidia.com/gpu": 2000,
    }


def test_an_empty_config_is_the_default(tmp_path):
    (tmp_path / "c.yaml").write_text("# nothing yet\nray:\n")
    assert read_launch_config(tmp_path / "c.yaml")[0].backend == "ray"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("backed: ray", "c.yaml:1: backed: unknown key; did you mean backend"),
        (
            "ray:\n  nodes:\n  - {name: a, resources: {cpu: 1.5}}",
            r"c.yaml:3: ray.nodes\[0\].*whole number",
        ),
        ("ray: {nodes: [{name: a, resources: {memory: 8}}]}", "add a unit"),
        ("ray: {nodes: [{name: a}, {name: a}]}", "'a' is used twice"),
        ("ray: {nodes: [{name: ../x}]}", "letters or digits"),
        ("api: {host: 0.0.0.0}", r"c.yaml:1: api.host: .* api\.tls .* api\.allow_plaintext"),
        ("grpc: {host: '::'}", r"grpc.host: .* grpc\.tls .* grpc\.allow_plaintext"),
        ("api: {host: head.example}", "is not an IP address"),
        ("api: {tls: {cert: c.yaml}}", "api.tls.key: is required"),
        ("api: {port: 99999}", "api.port: must be less than"),
        ("queues: none.yaml", "there is no file"),
        ("partitions: []", "this is a queues.yaml"),
        ("- a\n- b", "must be a mapping"),
    ],
)
def test_a_broken_config_names_its_line_and_cause(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(BadInput, match=message):
        read_launch_config(tmp_path / "c.yaml")


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    make_ca(folder := tmp_path_factory.mktemp("keys"))
    issue(folder, "good")
    issue(folder, "old", days=0)
    openssl(folder, "pkey -in good.key -aes128 -passout pass:secret -out locked.key")
    return folder


@pytest.mark.parametrize(
    ("keys_of_api", "url"),
    [
        ("host: 0.0.0.0, allow_plaintext: true", "http://127.0.0.1:1"),
        ("host: '::', tls: {cert: good.pem, key: good.key}", "https://[::1]:1"),
        ("host: 192.0.2.1, tls: {cert: good.pem, key: good.key}", "https://192.0.2.1:1"),
    ],
)
def test_an_address_beyond_loopback_is_accepted_with_tls_or_the_opt_out(keys, keys_of_api, url):
    (keys / "c.yaml").write_text(f"api: {{{keys_of_api}}}")
    assert url_of(read_launch_config(keys / "c.yaml")[0].api, 1) == url


@pytest.mark.parametrize(
    ("cert", "key", "message"),
    [
        ("none.pem", "good.key", "cert: cannot read .*none.pem: No such file"),
        ("good.pem", ".", "key: cannot read .*: Is a directory"),
        ("good.key", "good.pem", "cert: .*good.key holds no PEM certificate"),
        ("good.pem", "good.pem", "key: .*good.pem holds no PEM private key"),
        ("good.pem", "ca.key", "key: .*ca.key is not the key of .*good.pem"),
        ("good.pem", "locked.key", "key: .*locked.key has a passphrase"),
        ("old.pem", "old.key", "cert: .*old.pem: certificate has expired"),
    ],
)
def test_a_certificate_that_cannot_be_served_is_refused_with_the_config(keys, cert, key, message):
    (keys / "c.yaml").write_text(f"grpc:\n  tls: {{cert: {cert}, key: {key}}}")
    with pytest.raises(BadInput, match=f"c.yaml:2: grpc.tls.{message}"):
        read_launch_config(keys / "c.yaml")


def test_options_override_a_job_file():
    fields = read_job_file(ROOT / "examples" / "job.yaml", {"count": "5", "env": {"A": "b"}})
    spec = JobFile.model_validate(fields).spec(default_memory=1)
    assert (spec.count, spec.env) == (5, {"PYTHONUNBUFFERED": "1", "A": "b"})
    assert (spec.resources, spec.time_limit) == ({"vcore": 500, "memory": 2**28}, 60)
    assert Path(spec.cwd) == ROOT / "examples"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a command is required"),
        ("command: python train.py", "job.yaml:1: command: must be a list"),
        ("command: [x]\ngpu: 1.5", "job.yaml:2: gpu: ask for whole GPUs"),
        ("command: [x]\nmemory: 4", "add a unit"),
        ("command: [x]\ncount: 0", "count: must be greater"),
        ("command: [x]\ncount: 5000\ngang: true", "at most 4096 members"),
        ("command: [x]\nresources: {cpu: 1}", "has its own option"),
        ('command: ["a\\0b"]', "NUL"),
        ("command: [x]\ntime-limit: 5s", "did you mean time_limit"),
    ],
)
def test_a_broken_job_file_names_its_line_and_cause(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(BadInput, match=message):
        read_job_file(tmp_path / "job.yaml", {})
