"""The manual's worked examples, run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import need

pytestmark = pytest.mark.ray

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text())


def run(cluster, script):
    path = os.pathsep.join([str(Path(sys.executable).parent), cluster.env["PATH"]])
    done = subprocess.run(
        ["sh", "-ec", script],
        env=cluster.env | {"PATH": path},
        cwd=cluster.folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_the_tutorial_shows_what_it_says(cluster):
    need("jaeger-all-in-one")
    for name in ("ray-config.yaml", "examples"):
        (cluster.folder / name).unlink(missing_ok=True)
        (cluster.folder / name).symlink_to(ROOT / name)
    # A reader's pause is too short on a busy machine.
    until_replaced = "until raykorn status | grep -q '^core .*running.*died'; do sleep 0.2; done"
    script = "".join(blocks("tutorial.md", "sh")).replace("sleep 3\n", f"{until_replaced}\n")
    # The last spans reach the store a moment after the job has ended.
    until_stored = "until raykorn trace $GANG.0 | grep -q ' release  *core'; do sleep 0.2; done"
    script = script.replace("raykorn trace", f"{until_stored}\nraykorn trace")
    output = run(cluster, script).stdout

    queues, why, _, trace = blocks("tutorial.md", "text")
    assert (queues in output, why in output, output.count("the sum is 6")) == (True, True, 4)
    assert re.search(r"(?m)^job-3.0 +http://127.0.0.1:\d+/trace/", output)
    for line in trace.splitlines():
        indented_name = re.match(r" *\S+( \S+)?", line)[0]
        assert re.search(rf"(?m)^{indented_name} ", output), line


def test_the_worked_set_up_admits_and_refuses_as_the_page_says(cluster):
    files = blocks("three-teams.md", "yaml")
    for name, text in zip(("ray-config.yaml", "queues.yaml"), files, strict=True):
        (cluster.folder / name).write_text(text)
    # `set -e` lets a line with `!` pass whatever its status, so each is given a check.
    script = "".join(blocks("three-teams.md", "sh"))
    done = run(cluster, re.sub(r"(?m)^! (.*?) +#.*", r"\1 && exit 1; test $? = 2", script))
    assert "warning" not in done.stderr
    assert [line.split(" (")[0] for line in re.findall(r"(?m)^error: (.*)", done.stderr)] == [
        "no submitacl lets user omar into queue root.vision",
        "job-1 belongs to ines",
        "priority 100 is above 10, the highest that queue root.vision allows anyone but its admins",
        "no submitacl lets user ines into queue root.speech",
    ]
    assert re.search(r"root.research .* 300\.0 of 300\.0 GPU-hours per 7d", done.stdout)
    assert re.search(r"mei +update +job-1 +ines's job: priority 0 -> 100", done.stdout)
    job = cluster.job("job-1")
    assert (job["queue"], job["priority"], job["time_limit"]) == ("root.vision", 100, 4 * 3600)
    budgets = {queue["name"]: queue["budgets"] for queue in cluster.get("/queues")}
    assert 0 < budgets["root.vision"][0]["used"] < 1
    assert budgets["root.speech"][0]["left"] == 4000
