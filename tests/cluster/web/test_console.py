"""Headless Chromium walks the console of a real cluster: the pages about all of it."""

import re
import signal

import pytest
from playwright.sync_api import expect

from raykorn.cluster.launch import processes
from tests.cluster.live import QUEUES
from tests.cluster.web.steps import column, expect_buttons, fact, go, press, sign_in
from tests.support import eventually

pytestmark = pytest.mark.ray

MARKUP = "<script>window.pwned = 1</script><img src=x onerror='window.pwned = 1'>"


def test_from_the_queue_tree_to_a_waiting_job_which_is_cancelled(page, running):
    page.goto(running.run("console").stdout.strip())
    page.wait_for_url("**/#/")
    # The page also lists finished jobs, so this needs a queue that no other test has used.
    running.apply_queues(QUEUES + "          - {name: unused, resources: {max: {vcore: 2}}}\n")
    holder, _ = running.hold("holder", queue="root.unused", cpu=2)
    job = running.submit("true", queue="root.unused", name="needle")
    row = page.locator("tr", has=page.get_by_role("link", name="unused"))
    expect(row.locator(".figures").first).to_have_text("2 +1max 2")
    expect(page.locator(".chart svg")).to_be_visible()

    row.get_by_role("link", name="unused").click()
    page.get_by_role("link", name="Its jobs").click()
    expect(page.locator("tbody tr")).to_have_count(2)
    page.get_by_label("Name or id").press_sequentially("needle", delay=30)
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.get_by_label("Name or id")).to_be_focused()

    page.get_by_role("link", name=job).click()
    quota = page.locator("[data-kind=quota]")
    expect(quota).to_contain_text("queue root.unused is at 2 of 2 CPU")
    expect(quota.get_by_role("link")).to_have_text(holder)
    expect(page.locator(".waterfall")).to_contain_text("so far")
    press(page, "Cancel job")
    expect(page.locator("h1 .pill")).to_have_text("cancelled")
    assert running.job(job)["state"] == "cancelled"


def test_trouble_with_a_config_map_or_the_webhook_is_shown_as_text(page, running):
    status = running.get("/status") | {"config_error": MARKUP, "admission_error": "not called"}
    page.route("**/v1/status*", lambda route: route.fulfill(json=status))
    wanted = [f"The configuration: {MARKUP}", "The admission webhook: not called"]
    expect(page.get_by_role("alert")).to_have_text(wanted)


def test_names_and_logs_stay_text_and_the_log_is_live(page, running):
    script = r'printf "\033[31mred\033[0m \033]0;title\007%s\n10%%\r100%%\n" "$TEXT"'
    script += "; until [ -e go ]; do sleep 0.1; done; echo later"
    job = running.submit(script, name=MARKUP, env={"TEXT": MARKUP})
    page.get_by_role("link", name="Jobs", exact=True).click()
    expect(page.locator(".name").first).to_have_text(MARKUP)
    page.get_by_role("link", name=job, exact=True).click()
    expect(page.locator("h1")).to_contain_text(MARKUP)
    expect(page.locator("pre")).to_have_js_property("textContent", f"red {MARKUP}\n100%\n")
    (running.folder / "go").touch()
    expect(page.locator("pre")).to_contain_text("later")
    assert (page.evaluate("window.pwned"), page.locator("main :is(img, script)").count()) == (
        None,
        0,
    )


def test_a_node_says_who_holds_each_gpu_and_an_admin_drains_it(page, running):
    whole, _ = running.hold("whole", gpu=1, cpu=0.5)
    halves = [running.hold(name, gpu=0.5, cpu=0.5)[0] for name in ("one", "other")]
    holders = {running.job(whole)["tasks"][0]["gpus"][0]: [whole]}
    holders[running.job(halves[0])["tasks"][0]["gpus"][0]] = halves
    go(page, "/nodes")
    tile = page.locator(".node", has_text="rack=r1")
    expect(tile.get_by_role("link", name=whole, exact=True)).to_be_visible()
    tile.get_by_role("link", name="a", exact=True).click()
    for index, jobs in holders.items():
        expect(page.locator("#gpus li").nth(index).get_by_role("link")).to_have_text(jobs)
    expect(column(page, "User")).to_have_text([running.job(whole)["user"]] * 3)
    try:
        press(page, "Drain", MARKUP)
        expect(page.locator(".heading")).to_contain_text(MARKUP)
        assert running.get("/nodes/a")["node"]["drained"]
        press(page, "Undrain")
        expect_buttons(page, "Drain")
    finally:
        running.call("POST", "/nodes/a/undrain")
    sign_in(page, running.create_token("omar"))
    expect(page.locator("h1")).to_have_text("a")
    expect_buttons(page)
    page.locator("#gpus").get_by_role("link", name=whole, exact=True).click()
    expect(page.locator("h1")).to_contain_text(whole)


TEAM = """\
          - name: team
            resources: {max: {vcore: 3}}
            adminacl: " leads"
            properties: {raykorn.budget.cpu: 90h, raykorn.timelimit.max: 2h}
            limits: [{limit: x, users: [ines], maxresources: {vcore: 2}}]
            queues:
              - {name: "a/b", resources: {guaranteed: {vcore: 1}}, maxapplications: 4}
"""


def test_a_queue_shows_what_binds_it_from_above_and_its_users_and_their_usage(page, running):
    running.apply_queues(QUEUES + TEAM)
    burn = "timeout 0.3 sh -c 'while :; do :; done'; true"
    running.wait(running.submit(burn, queue="root.team.a/b"))
    job, _ = running.hold("team", queue="root.team.a/b", cpu=2)
    running.submit("true", queue="root.team.a/b", cpu=2)
    user = running.job(job)["user"]
    page.get_by_role("link", name="a/b").click()
    expect(page.locator("#limits tbody").first.locator("tr").first.locator("td")).to_have_text(
        ["CPU", "2", "1", "3", "root.team"]
    )
    expect(page.locator("#limits")).to_contain_text("user ines2 CPUroot.team")
    expect(page.locator("#budgets")).to_contain_text("of 90 h")
    expect(fact(page, "Longest time limit")).to_have_text("2 h 0 min")
    expect(column(page.locator("#policies"), "Property")).to_have_text(["raykorn.timelimit.max"])
    expect(fact(page, "May manage its jobs")).to_have_text("group leads")
    users = page.locator("#users")
    for title, text in {"User": user, "CPU": "2", "Running jobs": "1", "Pending jobs": "1"}.items():
        expect(column(users, title)).to_have_text([text])

    page.get_by_role("link", name="Its usage").click()
    expect(column(page, "User")).to_have_text([user])
    expect(column(page, "CPU-hours")).to_have_text(re.compile(r"granted.* used · \d+%"))
    page.get_by_label("To this day").fill("2020-01-01")
    expect(page.get_by_text("Nothing ran in this period")).to_be_visible()


def test_the_tiles_and_the_root_row_agree_while_a_granted_task_has_not_started(page, running):
    running.hold("runs")
    runners = [process for process, _ in processes.owned(running.state, processes.RUNNER)]
    processes.send(runners, signal.SIGSTOP)
    try:
        running.submit("true")
        eventually(lambda: running.get("/queues")[0]["running_jobs"] == 2)
        expect(page.locator("a.tile p")).to_have_text(["1", "1"])
        expect(page.locator("tbody tr").first.locator("[data-label$=jobs]")).to_have_text(["1"] * 2)
    finally:
        processes.send(runners, signal.SIGCONT)


@pytest.mark.long
def test_the_actors_and_a_tasks_trace_follow_a_kill(page, running):
    job, _ = running.hold("through")
    epoch = running.actor("core")["epoch"]
    page.get_by_role("link", name="Actors").click()
    page.get_by_role("link", name="core", exact=True).click()
    expect(page.locator("h2", has_text=f"start core, epoch {epoch}")).to_be_visible()
    running.kill("core")
    expect(page.locator("tr", has_text="core")).to_contain_text("its process died")
    go(page, f"/jobs/{job}")
    page.locator(".span", has_text="restart core").get_by_role("link").click()
    for title in (f"stop core, epoch {epoch}", f"start core, epoch {epoch + 1}"):
        expect(page.locator("h2", has_text=title)).to_be_visible()


TOO_WIDE = """[...document.querySelectorAll("html, .scroll")]
    .filter((part) => part.scrollWidth > part.clientWidth + 1).map((part) => part.innerText)"""
BRIGHTNESS = """(name) => getComputedStyle(document.body)[name].match(/\\d+/g)
    .reduce((sum, part) => sum + part / 3, 0)"""


@pytest.mark.parametrize(
    ("width", "scheme"),
    [
        (360, "dark"),
        (1280, "light"),
        pytest.param(360, "light", marks=pytest.mark.long),
        pytest.param(1280, "dark", marks=pytest.mark.long),
    ],
)
def test_no_page_needs_sideways_scrolling(page, running, width, scheme):
    page.set_viewport_size({"width": width, "height": 740})
    page.emulate_media(color_scheme=scheme)
    running.apply_queues(QUEUES + TEAM)
    holder, _ = running.hold("wide", queue="root.two", cpu=1, gpu=1, count=2)
    job = running.submit("true", queue="root.two")
    pages = {
        "/jobs?queue=two": ".jobs",
        f"/jobs/{job}": ".obstacles",
        "/nodes": ".nodes",
        f"/jobs/{holder}": ".waterfall",
        "/nodes/a": "#gpus",
        "/queues/root.team": "#budgets",
        "/usage?queue=two": "#usage table",
        "/actors": ".waterfall",
        "/": ".chart",
    }
    for path, last in pages.items():
        go(page, path)
        expect(page.locator(last).first).to_be_visible()
        assert (path, page.evaluate(TOO_WIDE)) == (path, [])
    ink, paper = (page.evaluate(BRIGHTNESS, name) for name in ("color", "backgroundColor"))
    assert (ink - paper) * (1 if scheme == "dark" else -1) > 150


@pytest.mark.long
def test_a_request_that_is_never_answered_is_given_up(page):
    expect(page.get_by_text("Use over time")).to_be_visible()
    page.route("**/v1/status*", lambda route: None)
    sooner = "{ const real = AbortSignal.timeout; AbortSignal.timeout = () => real(200) }"
    page.evaluate(f"() => {sooner}")
    expect(page.get_by_role("alert")).to_have_text("The scheduler did not answer in time.")
