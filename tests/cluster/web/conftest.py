import pytest

from tests.support import HANG_TIMEOUT


@pytest.fixture
def page(browser, running):
    """A signed-in page. No tab may raise an error, or send a request to another host."""
    with browser.new_context() as context:
        context.set_default_timeout(HANG_TIMEOUT * 1000)
        problems, urls = [], []
        context.on("weberror", lambda error: problems.append(error.error))
        context.on("console", lambda m: m.type == "error" and problems.append(m.text))
        context.on("request", lambda request: urls.append(request.url))
        page, url = context.new_page(), running.state.api_url.read_text()
        page.goto(f"{url}/#token={running.state.token.read_text()}")
        page.get_by_text("Use over time").wait_for()
        yield page
    assert [problem for problem in problems if "with a status of 40" not in str(problem)] == []
    assert all(address.removeprefix("blob:").startswith(url) for address in urls)
