"""The console's pages for pods, in headless Chromium."""

import pytest
from playwright.sync_api import expect

from tests.cluster.web.steps import column, expect_buttons, go

pytestmark = [pytest.mark.ray, pytest.mark.long]


def test_a_node_leads_to_its_pod_whose_job_can_only_be_cancelled(kube, browser):
    (node,) = kube.add_nodes(1, cpu=2)
    kube.add("shown")
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(kube.cluster.run("console").stdout.strip())
        page.get_by_role("link", name=kube.namespace, exact=True).click()
        expect(column(page.locator("#users"), "Running jobs")).to_have_text(["1"])
        go(page, f"/nodes/{node}")
        expect(page.locator("h1")).to_have_text(node)
        expect_buttons(page)
        column(page, "Task").get_by_role("link").click()
        expect(page.locator("#log")).to_contain_text(f"kubectl logs -n {kube.namespace} shown")
        expect(page.locator("#trace")).to_contain_text("receive allocation")
        expect_buttons(page, "Cancel job")
        go(page, f"/jobs/{kube.namespace}/shown?state=running&trace=job")
        expect(page.locator("#trace")).to_contain_text("submit job")
        expect(column(page.locator("#tasks"), "Node")).to_have_text([node])
