"""Headless Chromium walks the console of a real cluster."""

import pytest
from playwright.sync_api import expect

from tests.cluster.live import QUEUES
from tests.support import HANG_TIMEOUT, eventually

pytestmark = pytest.mark.ray

MARKUP = "<script>window.pwned = 1</script><img src=x onerror='window.pwned = 1'>"


@pytest.fixture
def page(browser, running):
    """A signed-in page. It must raise no error, and send requests only to the scheduler."""
    with browser.new_context() as context:
        context.set_default_timeout(HANG_TIMEOUT * 1000)
        page, problems, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda m: m.type == "error" and problems.append(m.text))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(running.run("console").stdout.strip())
        yield page
    assert [problem for problem in problems if "with a status of 40" not in str(problem)] == []
    assert all(url.startswith(running.state.api_url.read_text()) for url in urls)


def test_from_the_queue_tree_to_a_waiting_job_which_is_cancelled(page, running):
    assert "token" not in eventually(lambda: page.url.endswith("#/") and page.url)
    # The page also lists finished jobs, so this needs a queue that no other test has used.
    running.apply_queues(QUEUES + "          - {name: unused, resources: {max: {vcore: 2}}}\n")
    holder, _ = running.hold("holder", queue="root.unused", cpu=2)
    job = running.submit("true", queue="root.unused", name="needle")
    row = page.locator("tr", has=page.get_by_role("link", name="unused"))
    expect(row.locator(".figures").first).to_have_text("2 +1max 2")
    expect(page.locator(".chart svg")).to_be_visible()

    row.get_by_role("link").click()
    expect(page.locator("tbody tr")).to_have_count(2)
    page.get_by_label("Name or id").press_sequentially("needle", delay=30)
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.get_by_label("Name or id")).to_be_focused()

    page.get_by_role("link", name=job).click()
    quota = page.locator("[data-kind=quota]")
    expect(quota).to_contain_text("queue root.unused is at 2 of 2 CPU")
    expect(quota.get_by_role("link")).to_have_text(holder)
    expect(page.locator(".waterfall")).to_contain_text("so far")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Cancel job").click()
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


@pytest.mark.long
def test_the_node_map_and_the_actors_follow_the_cluster(page, running):
    page.get_by_role("link", name="Nodes").click()
    running.hold("gpu", gpu=0.5)
    expect(page.locator(".node", has_text="rack=r1")).to_contain_text("0.5 of 2")
    epoch = running.actor("core")["epoch"]
    page.get_by_role("link", name="Actors").click()
    page.get_by_role("link", name="core", exact=True).click()
    expect(page.locator("h2", has_text=f"start core, epoch {epoch}")).to_be_visible()
    running.kill("core")
    expect(page.locator("tr", has_text="core")).to_contain_text("its process died")
    expect(page.locator("h2", has_text=f"start core, epoch {epoch + 1}")).to_be_visible()


@pytest.mark.long
def test_a_phone_needs_no_sideways_scrolling(page, running):
    page.set_viewport_size({"width": 360, "height": 740})
    running.hold("phone", queue="root.two", cpu=2)
    job = running.submit("true", queue="root.two")
    too_wide = """[...document.querySelectorAll("html, .scroll")]
        .filter((part) => part.scrollWidth > part.clientWidth + 1).map((part) => part.innerText)"""
    pages = {"/": ".tree", "/jobs": ".jobs", f"/jobs/{job}": ".waterfall", "/nodes": ".nodes"}
    for path, last in (pages | {"/actors": ".waterfall"}).items():
        page.evaluate("path => location.hash = path", path)
        expect(page.locator(last).first).to_be_visible()
        assert page.evaluate(too_wide) == []


@pytest.mark.long
def test_a_request_that_is_never_answered_is_given_up(page):
    expect(page.get_by_text("Use over time")).to_be_visible()
    page.route("**/v1/status*", lambda route: None)
    sooner = "{ const real = AbortSignal.timeout; AbortSignal.timeout = () => real(200) }"
    page.evaluate(f"() => {sooner}")
    expect(page.get_by_role("alert")).to_have_text("The scheduler did not answer in time.")


@pytest.mark.long
def test_a_wrong_token_and_another_users_job_are_explained(page, running):
    job = running.submit("true")
    page.get_by_role("button", name="Sign out").click()
    for token, text in (("wrong", "not valid"), (running.create_token("omar"), "Use over time")):
        page.get_by_label("Token").fill(token)
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_text(text)).to_be_visible()
    page.evaluate("id => location.hash = `/jobs/${id}`", job)
    expect(page.get_by_role("alert")).to_contain_text(f"{job} belongs to")
