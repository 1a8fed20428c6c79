"""What the console's tests do to a page."""

from playwright.sync_api import expect


def go(page, path):
    page.evaluate("path => location.hash = path", path)


def sign_in(page, token):
    page.get_by_role("button", name="Sign out").click()
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()


def press(page, button, answer=""):
    """Click a button, and accept the question that it may ask."""

    def accept(dialog):
        dialog.accept(answer)

    page.on("dialog", accept)
    page.get_by_role("button", name=button, exact=True).click()
    page.remove_listener("dialog", accept)


def column(part, title):
    return part.locator(f"td[data-label='{title}']")


def fact(page, name):
    return page.locator("dl > div", has=page.get_by_text(name, exact=True)).locator("dd")


def expect_buttons(page, *names):
    expect(page.locator(".heading button")).to_have_text(list(names))
