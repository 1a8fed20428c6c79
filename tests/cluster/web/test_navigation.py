"""Signing in, paging, going back, wrong addresses and restarts, in headless Chromium."""

import shlex

import pytest
from playwright.sync_api import expect

from tests.cluster.web.steps import column, go, sign_in
from tests.support import HANG_TIMEOUT

pytestmark = pytest.mark.ray


def test_a_new_tab_is_signed_in_and_signing_out_holds_for_every_tab(page, running):
    job = running.submit("true")
    go(page, "/jobs")
    with page.context.expect_page() as opened:
        page.get_by_role("link", name=job, exact=True).click(button="middle")
    tab = opened.value
    expect(tab.locator("h1")).to_contain_text(job)
    expect(tab.locator(".me span").first).to_have_text(f"{running.job(job)['user']} admin")
    go(tab, "token=stale")
    expect(tab.get_by_role("alert")).to_contain_text("not valid")
    expect(tab.get_by_text("Use over time")).to_be_visible()
    sign_in(tab, "wrong")
    expect(tab.get_by_role("alert")).to_contain_text("not valid")
    expect(page.get_by_label("Token")).to_be_visible()


@pytest.mark.parametrize(
    ("paths", "heading"),
    [
        (["/jobs/100%", "/jobs/job-99999", "/jobs/%zz?from=x", "/jobs/.."], "No such job"),
        (["/nodes/100%", "/nodes/a/b"], "No such node"),
        (["/queues/root.%"], "No such queue"),
        (["/constructor", "/usage/1"], "No such page"),
    ],
    ids=["job", "node", "queue", "page"],
)
def test_a_wrong_address_says_what_does_not_exist(page, paths, heading):
    for path in paths:
        go(page, path)
        expect(page.locator("h1")).to_have_text(heading)
        expect(page.get_by_role("alert")).to_have_count(0)
        go(page, "/nodes")
        expect(page.locator(".nodes")).to_be_visible()


def test_a_wrong_parameter_still_gives_the_page(page, running):
    running.wait(job := running.submit("echo 'a b'"))
    go(page, f"/jobs?sort=x&state=x&from=x&search=+{job}.0+")
    expect(column(page, "Job")).to_have_text([job])
    go(page, f"/jobs/{job}?sort=x&state=x&stream=x")
    expect(page.locator("pre")).to_have_text("a b")
    assert shlex.split(page.locator(".heading code").text_content()) == running.job(job)["command"]
    go(page, f"/jobs/{job}?task=9")
    expect(page.locator("#log")).to_contain_text(f"There is no task {job}.9.")


def test_jobs_are_searched_sorted_and_paged_and_back_returns_to_the_place(page, running):
    ids = [
        running.submit_command(["echo", "paged", f"{n * 7 % 60:02}"], hold=True) for n in range(60)
    ]
    newest_first, position = ids[::-1], page.locator(".pager span")
    go(page, "/jobs")
    page.get_by_label("Name or id").fill("paged")  # a word of the command, and not its program
    expect(position).to_have_text("1 to 50 of 60")

    def enter(link):
        link.focus()
        top = page.evaluate("scrollY")
        assert top > 500
        page.keyboard.press("Enter")
        return top

    far_down = page.get_by_role("link", name=newest_first[40], exact=True)
    next_page = page.get_by_role("link", name="Next")
    for link, arrival, text in (
        (far_down, page.locator("h1"), newest_first[40]),
        (next_page, position, "51 to 60 of 60"),
    ):
        top = enter(link)
        expect(arrival).to_contain_text(text)
        assert page.evaluate("[scrollY, document.activeElement.closest('main') != null]") == [
            0,
            True,
        ]
        page.go_back()
        expect(link).to_be_focused()
        assert page.evaluate("scrollY") == top

    far_down.focus()
    running.submit_command(["echo", "paged", "99"], hold=True)  # it moves every row down
    expect(position).to_have_text("1 to 50 of 61")
    expect(far_down).to_be_focused()

    page.get_by_role("link", name="Name", exact=True).click()
    expect(column(page, "Name")).to_have_text([f"echo paged {n:02}" for n in range(50)])
    next_page.click()
    expect(column(page, "Name").last).to_have_text("echo paged 99")
    page.get_by_role("link", name="Previous").click()
    expect(position).to_have_text("1 to 50 of 61")


@pytest.mark.long
def test_a_tab_recovers_after_down_and_up_with_a_free_port(browser, cluster):
    cluster.configure(extra="backend: simulated", port=0)
    cluster.up()
    with browser.new_context() as context:
        context.set_default_timeout(HANG_TIMEOUT * 1000)
        page = context.new_page()
        page.goto(cluster.run("console").stdout.strip())
        page.get_by_role("link", name="Jobs", exact=True).click()
        cluster.run("down")
        expect(page.get_by_role("alert")).to_have_text("The scheduler cannot be reached.")
        cluster.up()
        expect(column(page, "Job")).to_have_text([cluster.submit("true")])
        expect(page.get_by_role("alert")).to_have_count(0)
