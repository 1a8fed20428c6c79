"""A job's page in headless Chromium: its tasks, their logs, and its controls."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.cluster.web.steps import column, expect_buttons, fact, go, press, sign_in
from tests.support import eventually

pytestmark = pytest.mark.ray

DISTANCE_TO_END = "log => log.scrollHeight - log.scrollTop - log.clientHeight"


def test_the_one_failure_of_a_running_job_is_one_click_away_and_is_rerun(page, running):
    script = """case $RAYKORN_TASK_INDEX in
        41) echo fine; echo bad row >&2; [ -e over ];;
        59) until [ -e over ]; do sleep 0.1; done;; esac"""
    job = running.submit(script, count=60, queue="root.two", cpu=0.25)
    eventually(lambda: running.job(job)["counts"]["succeeded"] == 58)
    go(page, f"/jobs?search={job}")
    expect(column(page, "State")).to_have_text(["running 1 failed"])
    page.get_by_role("link", name=job, exact=True).click()
    counts = ["0 pending", "1 running", "58 succeeded", "1 failed", "0 cancelled"]
    expect(page.locator(".counts a")).to_have_text(counts)
    expect(column(page.locator("#history"), "Event")).to_have_text(["failed", "submitted"])

    tasks = page.locator("#tasks")
    expect(tasks.locator(".pager span")).to_have_text("1 to 20 of 60")
    for _ in range(2):
        expect(tasks.locator("[aria-sort=descending]")).to_have_count(0)
        before = tasks.get_by_role("link", name="Exit").get_attribute("href")
        tasks.get_by_role("link", name="Exit").click()
        expect(tasks.get_by_role("link", name="Exit")).not_to_have_attribute("href", before)
    expect(column(tasks, "Task").first).to_have_text(f"{job}.41")

    page.get_by_label("Search this log").fill("absent")  # it is not to hide the failure's log
    expect(page.get_by_text("No line matches")).to_be_visible()
    page.get_by_role("link", name="1 failed").click()
    expect(column(tasks, "Task")).to_have_text([f"{job}.41"])
    expect(page.locator("pre")).to_have_text("bad row")
    expect(page.locator(".span[data-error]", has_text="attempt 1")).to_contain_text("exit status 1")
    page.locator("#trace").get_by_role("link", name="Job", exact=True).click()
    expect(page.locator(".span[data-error] .label")).to_have_text([f"{job}.41"])

    (running.folder / "over").touch()
    press(page, "Rerun failed")
    page.get_by_role("status").get_by_role("link").click()
    expect(fact(page, "Rerun of")).to_have_text(job)
    expect(page.locator(".counts [href]")).to_have_text(["1 succeeded"])


def test_a_job_is_held_given_a_priority_released_and_requeued(page, running):
    job, _ = running.hold("controlled")
    go(page, f"/jobs/{job}")
    press(page, "Hold")
    expect_buttons(page, "Release", "Priority", "Requeue", "Rerun", "Cancel job")
    expect(page.get_by_role("button", name="Release")).to_be_focused()
    press(page, "Priority", "high")
    expect(page.get_by_role("alert")).to_contain_text("A priority is a whole number")
    press(page, "Priority", " -7 ")
    expect(fact(page, "Priority")).to_have_text("-7")
    press(page, "Requeue")
    expect(page.locator("[data-kind=held]")).to_be_visible()
    press(page, "Release")
    expect(column(page.locator("#tasks"), "State")).to_have_text(["running"])
    view = running.job(job)
    assert (view["priority"], view["held_by"], view["tasks"][0]["attempt"]) == (-7, "", 2)


def test_others_see_a_public_summary_and_only_the_controls_that_they_may_use(page, running):
    holder, _ = running.hold("secret", queue="root.two", cpu=2)
    omar = running.create_token("omar")
    body = json.dumps({"job": {"command": ["true"], "queue": "root.two"}})
    own = json.loads(running.http("POST", "/v1/jobs", body, omar)[2])["id"]
    sign_in(page, omar)
    expect(page.locator(".me span").first).to_have_text("omar user")
    go(page, f"/jobs/{own}")
    page.locator("[data-kind=quota]").get_by_role("link", name=holder).click()
    expect(page.locator("h1")).to_have_text(f"{holder}running")
    expect(fact(page, "Queue")).to_have_text("root.two")
    expect_buttons(page)
    assert "secret" not in page.content()

    running.call("POST", f"/jobs/{own}/hold")  # only an admin can release this
    go(page, f"/jobs/{own}")
    expect_buttons(page, "Priority", "Rerun", "Cancel job")
    sign_in(page, running.create_token("mei", groups=["leads"]))
    expect_buttons(page, "Release", "Priority", "Rerun", "Cancel job")
    sign_in(page, running.create_token("omar", role="reader"))
    expect(page.locator("#history")).to_be_visible()
    expect_buttons(page)


def test_a_log_opens_at_its_end_follows_and_is_searched_and_downloaded_whole(page, running):
    steps = "for n in one two; do until [ -e $n ]; do sleep 0.1; done; seq 40; echo $n; done"
    job = running.submit(f"echo 'A needle, é'; seq 200000; {steps}; sleep 600")
    eventually(lambda: running.http("GET", f"/v1/jobs/{job}/log?tail=9")[2].endswith(b"200000\n"))
    go(page, f"/jobs/{job}")
    log, status = page.locator("pre"), page.locator("#log .pager span")
    expect(status).to_contain_text("earlier bytes are not shown. Following.")
    assert log.evaluate(DISTANCE_TO_END) < 2
    (running.folder / "one").touch()
    expect(log).to_contain_text("one")
    assert log.evaluate(DISTANCE_TO_END) < 2

    log.evaluate("log => log.scrollTop = 500")
    expect(status).to_contain_text("Scroll to the end to follow it.")
    (running.folder / "two").touch()
    eventually(lambda: running.http("GET", f"/v1/jobs/{job}/log?tail=9")[2].endswith(b"two\n"))
    with page.expect_download() as download:
        press(page, "Download")
    expect(page.get_by_role("status")).to_contain_text(f"{job}.0.1.stdout.log")
    assert (log.evaluate("log => log.scrollTop"), "two" in log.text_content()) == (500, False)
    lines = download.value.path().read_text().splitlines()
    assert (lines[0], lines[-1], len(lines)) == ("A needle, é", "two", 200_083)

    page.get_by_label("Search this log").fill("NEEDLE, É")
    expect(log.locator("mark")).to_have_text("needle, é")
    page.get_by_label("Search this log").fill("123456")
    log.get_by_role("link", name="123456").click()
    expect(log.locator(".anchor")).to_have_text("123456")
    log.scroll_into_view_if_needed()
    expect(log.locator(".anchor")).to_be_in_viewport()
    assert "123455\n123456\n123457" in log.text_content()
    page.get_by_role("link", name="End", exact=True).click()
    expect(log).to_contain_text("two")


@pytest.mark.long
def test_every_attempts_log_can_be_chosen_and_a_gap_is_marked(page, running):
    big = "[ $RAYKORN_ATTEMPT = 1 ] && yes | head -c 10000000"
    job = running.submit(f"{big}; echo attempt $RAYKORN_ATTEMPT | tee -a runs; sleep 600")
    for attempt in range(1, 23):
        eventually(lambda attempt=attempt: str(attempt) in running.words("runs"))
        eventually(lambda: running.call("POST", f"/jobs/{job}/requeue")["changed"])
    go(page, f"/jobs/{job}")
    expect(page.locator("pre")).to_have_text("attempt 23")
    page.get_by_label("Attempt").select_option("2")
    expect(page.locator("pre")).to_have_text("attempt 2")
    page.get_by_label("Attempt").select_option("1")
    expect(page.locator("pre")).to_contain_text("attempt 1")
    with page.expect_download() as download:
        press(page, "Download")
    head, dropped, tail = re.split(
        r"\n\[([\d,]+) bytes were dropped]\n", download.value.path().read_text()
    )
    assert len(head) + int(dropped.replace(",", "")) + len(tail) == 10_000_000 + len("attempt 1\n")
