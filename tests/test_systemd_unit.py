"""deploy/raykorn.service is a valid unit, and runs commands that exist."""

import re
import shlex
import subprocess
from pathlib import Path

from tests.cluster.cli.in_process import Cli
from tests.cluster.live import RAYKORN
from tests.support import need

UNIT = (Path(__file__).parents[1] / "deploy" / "raykorn.service").read_text()
INSTALLED = "/opt/raykorn/bin/raykorn"


def test_each_command_is_understood_and_gets_as_far_as_reading_its_file(tmp_path):
    lines = re.findall(r"^Exec\w+=(.*)", UNIT, re.MULTILINE)
    assert len(lines) == 2
    for line in lines:
        program, *arguments = shlex.split(line.replace("/etc/raykorn", str(tmp_path)))
        assert program == INSTALLED
        assert f"{arguments[-1]}: cannot read it" in Cli(tmp_path).refuses(*arguments)


def test_systemd_finds_nothing_wrong(tmp_path):
    need("systemd-analyze")
    (file := tmp_path / "raykorn.service").write_text(UNIT.replace(INSTALLED, RAYKORN))
    done = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True)
    assert (done.returncode, "raykorn" in done.stdout + done.stderr) == (0, False), done.stderr
