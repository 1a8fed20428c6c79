"""What the commands that change jobs and nodes refuse, before they reach a scheduler."""

from datetime import datetime

import pytest

from raykorn.cluster.cli.nodes import parse_start
from raykorn.protocol.errors import BadInput
from tests.cluster.cli.in_process import Cli

NOON = datetime(2027, 3, 1, 12)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("18:00", datetime(2027, 3, 1, 18)),
        ("9:30", datetime(2027, 3, 2, 9, 30)),
        ("2027-03-06T08:00", datetime(2027, 3, 6, 8)),
        ("2027-03-06", datetime(2027, 3, 6)),
        ("2h", datetime(2027, 3, 1, 14)),
        (" +1h30m", datetime(2027, 3, 1, 13, 30)),
        ("now", NOON),
        (f"{NOON.timestamp() + 60:.0f}", datetime(2027, 3, 1, 12, 1)),
    ],
)
def test_a_drains_time_is_a_time_of_day_a_date_or_a_time_from_now(text, expected):
    assert parse_start(text, NOON) == expected.timestamp()


@pytest.mark.parametrize("text", ["18", "25:00", "2027-13-01", "tomorrow", ""])
def test_a_drains_time_that_is_unclear_is_refused(text):
    with pytest.raises(BadInput, match="is not like 18:00"):
        parse_start(text, NOON)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["cancel"], "takes either ids, or filters"),
        (["hold", "7", "--mine"], "takes either ids, or filters"),
        (["cancel", "--user", "", "--yes"], "the filter user is empty"),
        (["jobs", "--mine", "--user", "omar"], "choose one of the filters"),
        (["update", "7"], "give at least one of --priority"),
    ],
)
def test_a_command_that_could_mean_every_job_or_none_is_refused(tmp_path, arguments, cause):
    cli = Cli(tmp_path)
    cli.env |= {"RAYKORN_URL": "http://127.0.0.1:1", "RAYKORN_TOKEN": "never sent"}
    assert cause in cli.refuses(*arguments)
