"""docs/three-teams.md, run as it is written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.ray

PAGE = (Path(__file__).parents[1] / "docs" / "three-teams.md").read_text()


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGE)


def test_the_worked_set_up_admits_and_refuses_as_the_page_says(cluster):
    for name, text in zip(("ray-config.yaml", "queues.yaml"), blocks("yaml"), strict=True):
        (cluster.folder / name).write_text(text)
    # `set -e` lets a line with `!` pass whatever its status, so each is given a check.
    script = re.sub(r"(?m)^! (.*?) +#.*", r"\1 && exit 1; test $? = 2", "".join(blocks("sh")))
    path = os.pathsep.join([str(Path(sys.executable).parent), cluster.env["PATH"]])
    done = subprocess.run(
        ["sh", "-ec", script],
        env=cluster.env | {"PATH": path},
        cwd=cluster.folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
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
