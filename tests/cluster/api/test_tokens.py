"""Tokens that expire, and the admin log. The HTTP server and the journal are real; no shim runs."""

import json
import time
from types import SimpleNamespace

import pytest

from raykorn.actors.store.journal import Journal, JournalError
from raykorn.actors.store.records import AdminEntry, Changes
from raykorn.cluster import BadInput, Client, Forbidden, Unavailable
from raykorn.cluster.api import tokens
from raykorn.cluster.api.routes import admin_log
from raykorn.cluster.api.tokens import Tokens
from raykorn.cluster.client.api import Api
from raykorn.cluster.launch.settings import read_queues, store_queues
from raykorn.cluster.statedir import own_name
from raykorn.protocol.errors import Unauthorized
from raykorn.protocol.launch import LaunchConfig
from tests.cluster.api import test_bounded_work
from tests.cluster.cli.in_process import Cli

DAY = 86400

served = test_bounded_work.served


@pytest.fixture
def cli(served, tmp_path):
    cli = Cli(tmp_path)
    cli.env["RAYKORN_URL"] = served.address
    return cli


@pytest.fixture
def move_clock(monkeypatch):
    def move(seconds):
        clock = SimpleNamespace(**vars(time) | {"time": lambda: time.time() + seconds})
        monkeypatch.setattr(tokens, "time", clock)

    return move


def create(cli, *arguments):
    return json.loads(cli.run("token", "create", "--json", *arguments).stdout)


def test_a_token_works_until_it_expires_and_then_says_so(served, cli, move_clock):
    made = create(cli, "ines", "--expires", "30d")
    assert made["expires"] == pytest.approx(made["created"] + 30 * DAY, abs=600)
    with Api(served.address, made["token"]) as api:
        move_clock(29 * DAY)
        assert api.call("GET", "/whoami")["expires"] == made["expires"]
        move_clock(31 * DAY)
        with pytest.raises(Unauthorized, match=r"has expired, at \d{4}-.* UTC"):
            api.call("GET", "/whoami")
    assert Tokens(served.state).for_header(f"Bearer {made['token']}") is None


def test_the_list_shows_when_a_token_expires_or_that_it_has(served, cli):
    assert "EXPIRES" not in cli.run("token", "list").stdout
    assert create(cli, "ines", "--expires", "2090-03-01T00:00Z")["expires"] == 3792009600
    served.service.tokens.create("omar", [], "user", expires=1.0)
    header, _, ines, omar = cli.run("token", "list").stdout.splitlines()
    assert header.endswith("EXPIRES")
    assert ("2090-0" in ines, "expired" in ines, omar.endswith("(expired)")) == (True, False, True)


@pytest.mark.parametrize("text", ["30", "soon", "0d", "2027-03", "12:30", "", "-1d"])
def test_an_unclear_expiry_is_refused(tmp_path, text):
    assert "is not like 30d" in Cli(tmp_path).refuses("token", "create", f"--expires={text}")


def test_the_api_refuses_an_expiry_that_cannot_be_meant(served):
    refusals = {
        "has passed": {"expires": 3600},
        "more than 100 years": {"expires": time.time() * 1000},
        "either expires or expires_in": {"expires": time.time() + DAY, "expires_in": "1d"},
        "not a duration": {"expires_in": "never"},
        "greater than 0": {"expires_in": 0},
    }
    with served.api() as api:
        for cause, fields in refusals.items():
            with pytest.raises(BadInput, match=cause):
                api.call("POST", "/tokens", {"user": "ines", **fields})


def test_a_release_without_expiry_finds_only_the_tokens_that_never_expire(served, cli):
    create(cli, "ines")
    assert json.loads(served.state.tokens.read_text()).keys() == {"format", "tokens"}
    create(cli, "omar", "--expires", "1h")
    create(cli, "mei")
    stored = json.loads(served.state.tokens.read_text())
    assert (stored["format"], [t["user"] for t in stored["tokens"].values()]) == (
        1,
        ["ines", "mei"],
    )
    assert [token.user for token in Tokens(served.state).listed()[1:]] == ["ines", "omar", "mei"]


def test_expired_tokens_go_after_a_month_or_when_their_room_is_needed(
    served, move_clock, monkeypatch
):
    monkeypatch.setattr(tokens, "MAX_TOKENS", 3)
    kept = Tokens(served.state)

    def users_after_adding(user, days=None):
        kept.create(user, [], "user", days and time.time() + days * DAY)
        return [token.user for token in kept.listed()[1:]]

    users_after_adding("a", days=1)
    users_after_adding("b", days=20)
    move_clock(40 * DAY)
    assert users_after_adding("c") == ["b", "c"]
    assert users_after_adding("d") == ["b", "c", "d"]
    assert users_after_adding("e") == ["c", "d", "e"]
    with pytest.raises(BadInput, match="3 tokens already"):
        users_after_adding("f")


def test_the_admin_log_says_who_made_and_revoked_a_token_and_has_no_secret(served, cli):
    assert "is empty" in cli.run("admin-log").stderr
    admin = create(cli, "mei", "--role", "admin")
    cli.env["RAYKORN_TOKEN"] = admin["token"]
    made = create(cli, "ines", "--group", "ml", "--expires", "2090-03-01T00:00Z")
    cli.run("token", "revoke", made["id"])
    details = "user ines in ml, until 2090-03-01 00:00:00 UTC"
    assert [(e["user"], e["action"], e["subject"], e["text"]) for e in cli.json("admin-log")] == [
        (own_name(), "token create", admin["id"], "admin mei"),
        ("mei", "token create", made["id"], details),
        ("mei", "token revoke", made["id"], details),
    ]
    assert f"token revoke  {made['id']}  {details}" in cli.run("admin-log", "--since", "1h").stdout
    assert "is not like 7d" in cli.refuses("admin-log", "--since", "yesterday")
    assert served.supervisor.calls == []


@pytest.mark.parametrize("role", ["user", "reader"])
def test_only_an_admin_reads_the_log(served, cli, role):
    token = create(cli, "ines", "--role", role)["token"]
    with Client(served.address, token) as client, pytest.raises(Forbidden, match="an admin's"):
        client.admin_log()


def test_the_log_comes_in_pages_of_bounded_size(served, monkeypatch):
    entries = [AdminEntry(float(at), "mei", "drain", "a", "x" * 10) for at in range(2500)]
    served.journal.commit(0, Changes(admin_log=entries))
    with Client(served.address, served.token) as client:
        assert [entry.at for entry in client.admin_log(since=7)] == list(range(7, 2500))
    monkeypatch.setattr(admin_log, "PAGE_TEXT", 25)
    for query, count, link in (
        ("limit=2", 2, '<?limit=2&after=2>; rel="next"'),
        ("since=5", 3, '<?since=5&after=8>; rel="next"'),
        ("after=2498&limit=2", 2, None),
    ):
        with served.send(f"/admin-log?{query}") as connection:
            response = connection.getresponse()
            assert (len(json.load(response)), response.getheader("Link")) == (count, link)


def test_with_a_full_disk_no_token_is_made_but_one_can_be_revoked(served, cli, monkeypatch):
    def fail(*_):
        raise JournalError("cannot write the journal")

    made = create(cli, "ines")
    monkeypatch.setattr(Journal, "add_to_admin_log", fail)
    with served.api() as api:
        with pytest.raises(Unavailable, match="cannot write"):
            api.call("POST", "/tokens", {"user": "omar"})
        api.call("DELETE", f"/tokens/{made['id']}")
        assert [token["id"] for token in api.call("GET", "/tokens")] == ["owner"]


def test_up_logs_a_queues_file_only_when_it_was_edited(tmp_path):
    journal, file = Journal.in_memory(), tmp_path / "queues.yaml"
    for cpus in (2, 2, 4, 4):
        queue = f"{{name: q, resources: {{max: {{vcore: {cpus}}}}}}}"
        file.write_text(f"partitions: [{{queues: [{queue}]}}]")
        store_queues(journal, read_queues(LaunchConfig(queues=str(file)))[0])
    ((_, entry),) = journal.events.admin_log(0, 0, 10)
    assert (entry.user, entry.action) == (own_name(), "config apply")
    assert entry.text.endswith("root.q: max 2 CPU -> 4 CPU")
