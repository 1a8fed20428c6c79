"""Webhooks, from a real journal to a real HTTP server. The test commits what the shim would."""

import asyncio
import json
import logging
import os
import signal
import ssl
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from raykorn.actors.store.journal import Journal
from raykorn.actors.store.prepare import prepare_journal
from raykorn.actors.store.records import Changes, Event, Job, Settings
from raykorn.cluster.api.service import Service
from raykorn.cluster.api.webhooks import backlog, post, sender
from raykorn.cluster.api.webhooks.backlog import Backlog
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.jobs import Spec
from raykorn.protocol.launch import LaunchConfig
from tests.actors.core.harness import partition_config
from tests.certificates import issue, make_ca
from tests.support import HANG_TIMEOUT, eventually

SECRET = "s3cret"


class Receiver(ThreadingHTTPServer):
    """It gives the `replies` in turn, and then 200. Each is a status or a function."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/{SECRET}?key={SECRET}"
        self.bodies, self.requests, self.replies = [], [], []
        self.may_answer = threading.Event()
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.may_answer.set()
        self.shutdown()
        self.server_close()

    def hang(self, handler):
        self.may_answer.wait(HANG_TIMEOUT)
        with suppress(OSError):
            handler.answer(200)

    def first(self, count, field="job"):
        eventually(lambda: len(self.bodies) >= count)
        return [body[field] for body in self.bodies]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        reply = self.server.replies.pop(0) if self.server.replies else 200
        self.server.requests.append(self)
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        reply(self) if callable(reply) else self.answer(reply)

    def do_GET(self):
        self.server.requests.append(self)
        self.answer(200)

    def answer(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


class Scheduler:
    def __init__(self, folder):
        self.state = StateDir(folder / "state")
        self.state.create()
        prepare_journal(self.state.journal)
        self.journal = Journal.open(self.state.journal)
        self.journal.commit(0, Changes(settings=Settings(partition_config("[{name: q}]"), "")))

    def configure(self, *entries):
        """What `up` does before the actors start."""
        self.config = LaunchConfig(notifications=list(entries))
        self.journal.set_webhooks(entry.key for entry in self.config.notifications)

    @contextmanager
    def sending(self, *entries):
        if entries:
            self.configure(*entries)
        is_over = threading.Event()

        async def run():
            service = Service(self.config, self.state, self, 0.0)
            webhooks = sender.Webhooks(service, pytest.fail)
            webhooks.open()
            await asyncio.to_thread(is_over.wait)
            await webhooks.close()
            service.journal.close()

        thread = threading.Thread(target=asyncio.run, args=[run()])
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()

    async def call_actor(self, *_):
        pytest.fail("webhooks need no actor")

    def add(self, *events, jobs=()):
        self.journal.commit(0, Changes(list(jobs), events=list(events)))

    def cursor(self):
        return self.journal.notified(self.config.notifications[0].key)


def ended(job, kind="failed", queue="root.ml", text="exit status 1"):
    return Event(100.0, kind, text, job, queue=queue)


def preempted(job, task, at=100.0):
    return Event(at, "preempted", "to make room for job-9", job, task, 1, "root.ml", "a")


@pytest.fixture(autouse=True)
def short_pauses_and_no_proxy(monkeypatch):
    for name in ("READ_EVERY", "SAVE_EVERY", "FIRST_BACKOFF"):
        monkeypatch.setattr(sender, name, 0.005)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def scheduler(tmp_path):
    scheduler = Scheduler(tmp_path)
    yield scheduler
    scheduler.journal.close()


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


def post_to(url):
    return asyncio.run(post.post(url, b"{}"))


def test_the_body_has_text_that_slack_shows_as_it_is_and_no_command(scheduler, receiver):
    name = "<!channel> & <http://x|y>\njob-2 failed"
    spec = Spec(["./private", "--key"], {}, name=name, env={"KEY": "private"})
    with scheduler.sending({"url": receiver.url}):
        jobs = [Job(1, "1", spec, "ines", [], 0.0), Job(2, "2", Spec(["private"], {}), "al", [], 0)]
        scheduler.add(ended(1, text="<@U1>"), ended(2, "succeeded", text=""), jobs=jobs)
        assert receiver.first(2, "text") == [
            "job-1 (&lt;!channel&gt; &amp; &lt;http://x|y&gt; job-2 failed) of ines in root.ml"
            " failed: &lt;@U1&gt;",
            "job-2 of al in root.ml succeeded",
        ]
    cluster = scheduler.journal.cluster()
    fields = {"id": f"{cluster}-1", "event": "failed", "at": 100.0, "cluster": cluster}
    fields |= {"job": "job-1", "name": name, "user": "ines", "queue": "root.ml", "node": None}
    assert receiver.bodies[0].items() >= (fields | {"reason": "<@U1>", "mrkdwn": False}).items()
    assert "private" not in str(receiver.bodies)
    request = receiver.requests[0]
    assert request.path == f"/{SECRET}?key={SECRET}"
    assert request.headers["Content-Type"] == "application/json"


@pytest.mark.parametrize(
    ("filters", "ids"),
    [
        ([{}], [3, 4, 5, 6, 7, 8, 9]),
        ([{"events": ["failed", "budget"]}], [3, 7, 9]),
        ([{"queues": ["ML"]}], [3, 4, 6, 8, 9]),
        ([{"queues": ["root.mlops"]}, {"events": ["cancelled", "failed"]}], [3, 5, 8, 9]),
    ],
)
def test_each_wanted_event_is_sent_once_and_in_order(scheduler, receiver, filters, ids):
    with scheduler.sending(*({"url": receiver.url, **each} for each in filters)):
        scheduler.add(
            ended(1, "submitted"),
            ended(1)._replace(task=0),
            ended(1),
            ended(2, "succeeded", "root.ml.vision"),
            ended(3, "cancelled", "root.mlops"),
            preempted(4, 0),
            Event(100.0, "budget", "root has spent its GPU budget", queue="root"),
            Event(100.0, "drained", "node a was drained", node="a"),
            ended(5),
        )
        assert [int(id.partition("-")[2]) for id in receiver.first(len(ids), "id")] == ids


def test_a_gangs_preemptions_are_one_message(scheduler, receiver, monkeypatch):
    monkeypatch.setattr(sender, "READ_AT_ONCE", 700)
    with scheduler.sending({"url": receiver.url}):
        together = [preempted(job, task) for task in range(1000) for job in (1, 2)]
        scheduler.add(*together, preempted(1, 0, at=200.0))
        assert receiver.first(3, "tasks") == [1000, 1000, 1]
    assert receiver.bodies[0]["text"] == (
        "job-1 in root.ml had 1,000 tasks preempted: to make room for job-9"
    )


def test_a_preemption_waits_for_those_that_follow_it_and_the_cursor_never_splits_them():
    queue = Backlog(0)
    for id, job in enumerate((1, 2, 1), start=1):
        queue.add(id, preempted(job, id), now=100.0, monotonic=0.0)
        assert queue.take(read_at=backlog.MERGE_WITHIN / 2) is None
    queue.add(4, ended(3), now=100.0, monotonic=0.0)
    queue.read_to, steps = 5, []
    while message := queue.take(read_at=backlog.MERGE_WITHIN):
        queue.finish()
        steps.append((message.id, message.count, queue.cursor))
    assert steps == [(1, 2, 0), (2, 1, 3), (4, 1, 5)]


def test_a_new_webhook_begins_at_up_and_an_old_one_where_it_stopped(scheduler, receiver):
    scheduler.add(ended(1))
    scheduler.configure({"url": receiver.url})
    scheduler.add(ended(2), ended(3))
    receiver.replies = [200, receiver.hang]
    with scheduler.sending():
        assert receiver.first(2) == ["job-2", "job-3"]
        eventually(lambda: scheduler.cursor() == 2)  # so a kill would repeat only the last
    scheduler.add(ended(4))
    with scheduler.sending({"url": receiver.url, "events": ["failed"]}):
        assert receiver.first(4) == ["job-2", "job-3", "job-3", "job-4"]
        eventually(lambda: scheduler.cursor() == 4)
    assert receiver.bodies[1] == receiver.bodies[2]
    assert SECRET not in "".join(scheduler.journal._db.connection.iterdump())

    scheduler.configure()
    scheduler.add(ended(5))
    with scheduler.sending({"url": receiver.url}):
        scheduler.add(ended(6))
        assert receiver.first(5)[4:] == ["job-6"]


def test_events_of_no_interest_move_the_cursor_only_now_and_then(scheduler, receiver, monkeypatch):
    reads, wanted_among = [], sender.Webhook._wanted_among
    monkeypatch.setattr(sender, "IDLE_SAVE_EVERY", 10 * HANG_TIMEOUT)
    monkeypatch.setattr(
        sender.Webhook, "_wanted_among", lambda *given: reads.append(1) or wanted_among(*given)
    )
    with scheduler.sending({"url": receiver.url}):
        for count in range(1, 6):
            scheduler.add(ended(1, "started"))
            eventually(lambda count=count: len(reads) == count)
        assert scheduler.cursor() == 0
    assert (scheduler.cursor() >= 4, receiver.bodies) == (True, [])


def test_a_passing_failure_is_tried_again(scheduler, receiver):
    receiver.replies = [500, 408, 429, lambda handler: None, 503]
    with scheduler.sending({"url": receiver.url}):
        scheduler.add(ended(1), ended(2))
        assert receiver.first(7) == ["job-1"] * 6 + ["job-2"]
    assert {body["skipped"] for body in receiver.bodies} == {0}


def test_it_waits_as_long_as_it_is_asked_to_within_a_bound(scheduler, receiver, caplog):
    caplog.set_level(logging.INFO, "raykorn")
    for asked, waited in (("120", "120s"), (formatdate(time.time() + 9999, usegmt=True), "600s")):
        receiver.replies = [lambda handler, s=asked: handler.answer(429, **{"Retry-After": s})]
        with scheduler.sending({"url": receiver.url}):
            scheduler.add(ended(1))
            eventually(lambda waited=waited: f"429; trying again in {waited}" in caplog.text)


def test_what_is_given_up_is_counted_and_the_log_shows_only_the_host(
    scheduler, receiver, monkeypatch, caplog
):
    def echo(handler):
        handler.wfile.write(handler.raw_requestline)

    def redirect(handler):
        handler.answer(302, Location="/elsewhere")

    caplog.set_level(logging.INFO, "raykorn")
    monkeypatch.setattr(sender, "MAX_ATTEMPTS", 2)
    receiver.replies = [404, redirect, 500, echo]
    with scheduler.sending({"url": receiver.url}):
        scheduler.add(*map(ended, range(1, 6)))
        assert receiver.first(6) == [f"job-{number}" for number in (1, 2, 3, 3, 4, 5)]
    assert [body["skipped"] for body in receiver.bodies[-2:]] == [3, 0]
    assert receiver.bodies[-2]["text"].endswith("(3 earlier notifications were skipped)")
    assert len(receiver.requests) == 6
    assert "the webhook at 127.0.0.1 did not take" in caplog.text
    assert SECRET not in caplog.text


def test_an_address_that_hangs_delays_no_other_and_skips_the_oldest(
    scheduler, receiver, monkeypatch
):
    monkeypatch.setattr(backlog, "MAX_WAITING", 3)
    monkeypatch.setattr(post, "DEADLINE", 10 * HANG_TIMEOUT)
    with ExitStack() as stack:
        slow = stack.enter_context(Receiver())
        slow.replies = [slow.hang]
        stack.enter_context(scheduler.sending({"url": slow.url}, {"url": receiver.url}))
        for number in range(1, 9):
            scheduler.add(ended(number))
            assert (receiver.first(number)[-1], slow.first(1)) == (f"job-{number}", ["job-1"])
        slow.may_answer.set()
        eventually(lambda: slow.bodies[-1]["job"] == "job-8")
    skipped = sum(body["skipped"] for body in slow.bodies)
    assert (len(slow.bodies) + skipped, skipped >= 3) == (8, True)
    assert [body["job"] for body in slow.bodies[-3:]] == ["job-6", "job-7", "job-8"]


def test_a_reply_that_never_ends_is_cut_off(receiver, monkeypatch):
    cut_off = threading.Semaphore(0)

    def endless(start):
        def reply(handler):
            with suppress(OSError):
                handler.wfile.write(start)
                while not receiver.may_answer.wait(0.01):
                    handler.wfile.write(b"x")
            cut_off.release()

        return reply

    receiver.replies = [endless(b"HTTP/1.1 200 OK\r\n\r\n"), endless(b"HTTP/1.1 200 OK\r\nA: ")]
    assert post_to(receiver.url) is None
    monkeypatch.setattr(post, "DEADLINE", 0.3)
    assert post_to(receiver.url) == post.Failure("no answer within 0.3s")
    assert all(cut_off.acquire(timeout=HANG_TIMEOUT) for _ in receiver.requests)


def test_a_login_in_the_url_and_a_proxy_in_the_environment_are_used(receiver, monkeypatch):
    with Receiver() as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.server_port}")
        assert post_to(receiver.url.replace("//", "//ines:a%40b@")) is None
    (request,) = proxy.requests
    assert (request.path, request.headers["Authorization"]) == (receiver.url, "Basic aW5lczphQGI=")


def test_https_needs_a_trusted_certificate(tmp_path, monkeypatch):
    make_ca(tmp_path)
    issue(tmp_path, "hook")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "hook.pem", tmp_path / "hook.key")
    monkeypatch.setattr(post, "_tls", post._tls.__wrapped__)  # so that it reads the variable anew
    with Receiver(tls) as receiver:
        url = f"https://localhost:{receiver.server_port}/{SECRET}"
        assert "certificate verify failed" in post_to(url).cause
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert (post_to(url), receiver.bodies) == (None, [{}])


@pytest.mark.ray
@pytest.mark.long
def test_a_real_jobs_end_is_delivered_across_a_kill_of_the_api(cluster, receiver):
    cluster.env = {k: v for k, v in cluster.env.items() if not k.lower().endswith("_proxy")}
    cluster.configure(extra=f'notifications: [{{url: "{receiver.url}", events: [failed]}}]')
    cluster.up()
    receiver.replies = [receiver.hang]
    cluster.wait(cluster.submit("true"))
    job = cluster.submit("exit 3", name="train")
    assert receiver.first(1) == [job]
    os.kill(cluster.get("/status")["api_pid"], signal.SIGKILL)
    first, second = receiver.first(2, "id")
    assert (first, receiver.bodies[1]["name"]) == (second, "train")
