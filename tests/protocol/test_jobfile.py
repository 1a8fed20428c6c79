import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from raykorn.protocol.errors import BadInput
from raykorn.protocol.jobfile import JobFile, json_schema, read_job_file

ROOT = Path(__file__).parents[2]


def read(tmp_path, text, **overrides):
    (path := tmp_path / "job.yaml").write_text(text)
    return JobFile.model_validate(read_job_file(path, overrides)).spec(default_memory=7)


def test_a_group_inherits_what_it_does_not_set(tmp_path):
    text = """{command: [a], gpu: 1, env: {A: 1, B: 1}, groups: [
        {name: driver, gpu: 0, memory: 1Gi},
        {name: worker, count: 3, command: [b], env: {B: 2}}]}"""
    spec = read(tmp_path, text)
    driver, worker = spec.groups
    assert (spec.count, spec.gang, spec.locate(3)) == (4, True, (worker, 2))
    assert (driver.resources, driver.limit_memory) == ({"vcore": 1000, "memory": 2**30}, True)
    assert (worker.resources["nvidia.com/gpu"], worker.limit_memory) == (1000, False)
    assert (driver.command, worker.command, worker.env) == (["a"], ["b"], {"A": "1", "B": "2"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cpu: 1", "job.yaml:1: a command is required"),
        ("groups: [{name: a}]", "a command is required for each group"),
        ("command: [x]\ngroups: [{name: a}, {name: a}]", "two groups have the same name"),
        ("command: [x]\ngroups:\n- name: a\n  cpus: 2", "job.yaml:4: groups[0].cpus: unknown key"),
        ("command: [x]\ngroups: [{name: a b}]", "groups[0].name: 'a b' does not match"),
        ("command: [x]\ngang: false\ngroups: [{name: a, leader: true}]", "only a gang"),
        ("command: [x]\ngroups: [{name: a, count: 4000}, {name: b, count: 97}]", "at most 4096"),
        ("command: [x]\nbundles: 2", "set ray too"),
        ("command: [x]\nray: true\ngang: true", "a Ray program cannot be a gang"),
        ("command: [x]\ncwd: .\nworking_dir: .", "choose one"),
    ],
)
def test_a_job_with_conflicting_options_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(BadInput) as refusal:
        read(tmp_path, text)
    assert cause in str(refusal.value)


def test_a_folder_given_beside_the_file_replaces_the_files(tmp_path):
    assert read(tmp_path, "command: [x]\nworking_dir: src").working_dir == f"{tmp_path}/src"
    spec = read(tmp_path, "command: [x]\nworking_dir: src", cwd="/data")
    assert (spec.cwd, spec.working_dir) == ("/data", "")


def test_the_published_schema_is_current_and_agrees_with_our_validation():
    schema = json.loads((ROOT / "docs" / "job.schema.json").read_text())
    assert schema == json_schema(), "run: raykorn schema > docs/job.schema.json"
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    for name in ("job.yaml", "groups.yaml"):
        validator.validate(yaml.safe_load((ROOT / "examples" / name).read_text()))
    assert validator.is_valid({"command": ["x"], "memory": "4Gi", "time_limit": "1h", "cpu": 0.5})
    for wrong in ({}, {"command": "x"}, {"command": ["x"], "cpus": 1}, {"groups": [{"count": 2}]}):
        assert not validator.is_valid(wrong)
