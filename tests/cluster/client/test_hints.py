"""The usual slips get a warning, and correct commands get none."""

import shlex
from types import SimpleNamespace

import pytest

from raykorn.cluster.client import sbatch
from raykorn.cluster.client.hints import bare_time_limit, hints
from raykorn.protocol.views import DefaultsView

SCRIPT = """\ufeff#!/bin/bash\r
#SBATCH --job-name="fit"\r
#SBATCH -p gpu\r
#SBATCH --gres=gpu:a100:2\r
#SBATCH -c 8\r
#SBATCH --mem=32G   # plenty\r
#SBATCH --time 90\r
python train.py\r
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name in ("my script.sh", "venv/bin/python", "venv/bin/torchrun"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "fit.sh").write_bytes(SCRIPT.encode())
    monkeypatch.chdir(tmp_path)
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)


def hints_for(*command, export=False, python="/usr/bin/python3", **job):
    api = SimpleNamespace(defaults=lambda: DefaultsView(export, python))
    return hints(api, {"command": list(command), **job})


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        (["python train.py --lr 1"], "leave out the quotes"),
        (["FOO=1 python train.py"], "leave out the quotes"),
        (["FOO=1", "python", "train.py"], "write --env FOO=..."),
        (["FOO=a b", "python"], "write --env FOO=..."),
        (["python", "a.py", ">", "out"], "for a pipe or a redirection"),
        (["./fit.sh"], "--name fit --gpu 2 --cpu 8 --memory 32Gi --time-limit 90m"),
        (["bash", "-o", "pipefail", "fit.sh", "arg"], "'fit.sh' has #SBATCH lines"),
    ],
)
def test_a_slip_in_the_command_is_named_with_its_remedy(command, advice):
    (hint,) = hints_for(*command)
    assert advice in hint
    assert hints_for("true", groups=[{"name": "a", "command": command}]) == [hint]


@pytest.mark.parametrize(
    "command",
    [["./my script.sh"], ["sh", "-c", "FOO=1 python a.py > out"], ["env", "FOO=1", "true"],
     ["cat", "fit.sh"], ["find", "-exec", "true", ";"], ["python", "-c", "x" * 5000], ["a\0b"]],
)  # fmt: skip
def test_a_correct_command_gets_no_hint(command):
    assert hints_for(*command) == []


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ("--gres=gpu:4 --output=gpu_%j.out --qos gpu -C gpu80", "--gpu 4"),
        ("--gres=tmp:1,gpu:a100", "--gpu 1"),
        ("--exclusive -N 2 -c8 --mem=4G", "--cpu 8 --memory 4Gi --gang --count 2"),
        ("--array=1-10%2 -J 'a b'", "--name 'a b' --count 10"),
        ("-N 2 --array=1-10 --gpus 8", ""),
    ],
)
def test_only_options_with_a_plain_counterpart_are_suggested(options, flags):
    assert shlex.join(sbatch.as_flags(sbatch.directives_in(f"#SBATCH {options}"))) == flags


def test_a_torchrun_that_would_hang_or_be_doubled_is_warned_of(tmp_path):
    (tmp_path / "alone.sh").write_text("torchrun --standalone train.py")
    assert (len(hints_for("./alone.sh", gang=True)), hints_for("./alone.sh")) == (1, [])
    assert (len(hints_for("torchrun", torch=True)), hints_for("torchrun", gang=True)) == (1, [])


def test_only_a_time_limit_with_no_unit_is_questioned():
    limits = ("60", "60s", "01:00:00")
    assert [len(bare_time_limit({"time_limit": limit})) for limit in limits] == [1, 0, 0]


@pytest.mark.parametrize("variable", ["VIRTUAL_ENV", "CONDA_PREFIX"])
def test_an_active_environment_that_will_not_run_is_warned_of(tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, str(tmp_path / "venv"))
    for command in (["python", "-m", "x"], ["sh", "-c", "cd x;torchrun y"], ["./my script.sh"]):
        (hint,) = hints_for(*command)
        assert "and so /usr/bin/python3; add --export" in hint
    assert hints(SimpleNamespace(), {"command": ["python"], "export": "true"}) == []
    assert hints_for("python", export=True) == hints_for("python", env={"PATH": "/x"}) == []
    assert hints_for("python", python=f"{tmp_path}/venv/bin/python") == []
    assert hints_for("venv/bin/python", "a.py") == hints_for("sleep", "1") == []
