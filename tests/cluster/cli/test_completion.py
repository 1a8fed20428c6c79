"""Shell completion, against a real API."""

import os
import pty
import socket
import subprocess
from pathlib import Path

import pytest

from raykorn.cluster.cli import completion
from raykorn.protocol.views import NodeView
from tests.cluster.api import test_bounded_work
from tests.cluster.cli.in_process import Cli
from tests.cluster.live import RAYKORN
from tests.support import HANG_TIMEOUT, need

served = test_bounded_work.served


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


def offered(cli, line):
    """What bash is told when the cursor is at the end of the line."""
    words = ["raykorn", *line.split(" ")]
    cli.env |= {"COMP_WORDS": "\n".join(words), "COMP_CWORD": str(len(words) - 1)}
    cli.env[completion.VARIABLE] = "complete_bash"
    result = cli.run()
    assert result.stderr == ""
    return result.stdout.split()


def test_commands_flags_and_choices_need_no_scheduler(cli):
    assert offered(cli, "adm") == ["admin-log"]
    assert offered(cli, "token create --ex") == ["--expires"]
    assert offered(cli, "token create --role r") == ["reader"]
    assert offered(cli, "completion ") == ["bash", "zsh", "fish"]
    assert offered(cli, "cancel ") == offered(cli, "config check qu") == []


def test_jobs_queues_nodes_and_tokens_come_from_the_scheduler(served, cli):
    class Core:
        async def queues(self):
            return [{"name": name} for name in ("root", "root.ml", "root.web")]

        async def nodes(self, offset, limit):
            return [NodeView(name, False, {}, {}, {}, {}, [], 0, None) for name in ("a", "$(b)")], 2

        async def reasons(self, *_):
            return {}

    served.supervisor.core = Core()
    served.add([1, 12])
    served.add([2, 13], done=True)
    made = served.service.tokens.create("ines", [], "user")
    cli.env["RAYKORN_URL"] = served.address
    assert offered(cli, "cancel ") == ["job-12", "job-1"]
    assert offered(cli, "logs job-1") == ["job-13", "job-12", "job-1"]
    assert offered(cli, "submit --after job-2") == ["job-2"]
    assert offered(cli, "submit --queue root.m") == ["root.ml"]
    assert offered(cli, "drain ") == ["a"]
    assert offered(cli, "token revoke ") == [made.id]


def test_a_scheduler_that_hangs_gives_nothing(cli, monkeypatch):
    monkeypatch.setattr(completion, "TIMEOUT", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        cli.env |= {"RAYKORN_URL": f"127.0.0.1:{silent.getsockname()[1]}", "RAYKORN_TOKEN": "t"}
        assert offered(cli, "cancel ") == []


@pytest.mark.parametrize(
    ("shell", "flags", "setup"),
    [
        ("bash", "--norc", "source ./script"),
        ("zsh", "-f", "autoload compinit; compinit -uD; . ./script"),
        ("fish", "--no-config", "source ./script"),
    ],
)
def test_tab_completes_a_command_and_a_file_in_a_real_shell(cli, tmp_path, shell, flags, setup):
    need(shell)
    (tmp_path / "script").write_text(cli.run("completion", shell).stdout)
    (tmp_path / "queues.yaml").write_text("partitions: [{queues: [{name: q}]}]")
    env = cli.env | {"HOME": str(tmp_path), "TERM": "dumb"}
    env["PATH"] = f"{Path(RAYKORN).parent}:{os.environ['PATH']}"
    master, slave = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
    command = ["setsid", "--ctty", "--wait", shell, flags, "-i"]
    with subprocess.Popen(command, env=env, cwd=tmp_path, **streams) as process:
        try:
            os.write(master, f"{setup}\nraykorn conf\tcheck qu\t >result; exit\n".encode())
            process.wait(HANG_TIMEOUT)
        finally:
            process.kill()
            os.close(slave)
            os.close(master)
    assert (tmp_path / "result").read_text().startswith("queues.yaml is valid")
