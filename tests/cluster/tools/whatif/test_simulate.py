import gzip
import json

import pytest

from raykorn.protocol.queues.load import RECOMMENDED
from tests.cluster.cli.in_process import Cli

HEADER = "; Computer: none\n; MaxProcs: 4\n"


def line(submit, run, size, limit, user=1, queue=-1):
    return f"1 {submit} -1 {run} {size} -1 -1 {size} {limit} -1 1 {user} 1 -1 {queue} -1 -1 -1\n"


# The second job must wait for the first. By its time limit, the third can end before the first.
TRACE = HEADER + line(0, 100, 2, 100) + line(1, 100, 4, 100) + line(2, 10, 2, 50)


@pytest.fixture
def cli(tmp_path):
    (tmp_path / "trace.swf").write_text(TRACE)
    return Cli(tmp_path)


def test_the_figures_are_those_that_follow_from_the_definitions(cli):
    fifo, easy = cli.json("simulate", "trace.swf", "--policy", "fifo", "--policy", "easy")
    keys = ("jobs", "mean_wait", "max_wait", "mean_bounded_slowdown", "utilization")
    assert [fifo[k] for k in keys] == pytest.approx([3, 99, 198, (1 + 1.99 + 20.8) / 3, 620 / 840])
    assert [easy[k] for k in keys] == pytest.approx([3, 33, 99, (1 + 1.99 + 1) / 3, 620 / 800])


def test_a_policy_sees_the_time_limit_and_not_the_run_time(cli):
    (cli.folder / "trace.swf").write_text(TRACE.replace(" 2 50 ", " 2 500 "))
    assert cli.json("simulate", "trace.swf", "--policy", "easy")["max_wait"] == 198


def test_a_run_time_is_learnt_only_once_its_job_has_ended(cli):
    def waits(first_ends_at):
        """The last job is short enough to pass the wide one, if that is known of its user."""
        first = line(0, first_ends_at, 1, -1, user=2)
        rest = line(1, 900, 2, 900) + line(2, 10, 4, 10) + line(50, 20, 1, -1, user=2)
        (cli.folder / "trace.swf").write_text(HEADER + first + rest)
        return 4 * cli.json("simulate", "trace.swf", "--policy", "learned")["mean_wait"]

    assert waits(20) == 899
    assert waits(55) == 899 + 5


@pytest.mark.parametrize("ending", ["\r", "\r\n", "\n"])
def test_any_line_ending_works_and_lines_are_counted_by_it(cli, ending):
    (cli.folder / "good").write_bytes(TRACE.replace("\n", ending).encode())
    assert cli.json("simulate", "good")["mean_wait"] == 33
    (cli.folder / "bad").write_bytes((TRACE + "1 2 3\n").replace("\n", ending).encode())
    assert "bad:6: " in cli.refuses("simulate", "bad")


def test_a_file_as_people_save_it_works_and_skipped_jobs_are_reported(cli):
    text = "\ufeff" + TRACE + "\n" + line(3, -1, 1, 9) * 2 + line(3, 5, 9, 9)
    (cli.folder / "odd").write_bytes(
        gzip.compress(text.replace("\n", " \r\n").replace(" ", "\t ").encode())
    )
    result = cli.run("simulate", "odd", "--json")
    assert json.loads(result.stdout)["mean_wait"] == 33
    assert "2 jobs with no run time" in result.stderr
    assert "1 job with more processors" in result.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TRACE + "1 2 3\n", "bad:6: a job has 18 fields, and this line has 3"),
        (TRACE + line("nan", 1, 1, 1), "bad:6: field 2, 'nan', is not a number"),
        (line(0, 1, 1, 1), "has no MaxProcs"),
        (HEADER, "has no job to run"),
        ("", "bad: it is empty"),
        ('{"raykorn_history": 2}', "bad:1: it has format 2"),
        ('{"raykorn_history": 1, "nodes": [{"name": "a", "capacity": {}}]}\n{"id": 3}', "bad:2: "),
        (gzip.compress(TRACE.encode(), mtime=0)[:-9], "ended before"),
    ],
)
def test_a_malformed_file_is_named(cli, content, message):
    (cli.folder / "bad").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert message in cli.refuses("simulate", "bad")


def test_configurations_are_compared_by_queue_in_a_table_and_a_report(cli):
    (cli.folder / "trace.swf").write_text(
        HEADER + line(0, 100, 2, 100, queue=1) * 2 + line(0, 50, 1, 50)
    )
    capped = "          - {name: q1, resources: {max: {vcore: 2}}}\n"
    (cli.folder / "<b>.yaml").write_text(RECOMMENDED.read_text() + capped)
    options = ("trace.swf", "--queues", RECOMMENDED, "--queues", "<b>.yaml")
    waits = [
        {q: f["max_wait"] for q, f in one["queues"].items()}
        for one in cli.json("simulate", *options)
    ]
    assert waits == [{"root.default": 0, "root.q1": 50}, {"root.default": 0, "root.q1": 100}]
    assert cli.run("simulate", *options, "--report", "out.html").stdout.count("root.q1") == 2
    page = (cli.folder / "out.html").read_text()
    assert (page.count("<polyline"), "&lt;b&gt;.yaml" in page, "<b>." in page) == (6, True, False)
