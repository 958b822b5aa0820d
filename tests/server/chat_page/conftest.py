import shutil

import pytest

from tests.support.chat_page import ChatPage

OFFLINE = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-breakpad",
]


@pytest.fixture(scope="package")  # no longer, since Playwright holds the thread's event loop
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "these tests need Chromium: apt-get install chromium"
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def context(browser, request):
    """A browser profile, in which any uncaught error or breach of the page's policy fails."""
    with browser.new_context(**getattr(request, "param", {})) as context:
        context.set_default_timeout(60_000)
        problems = []
        context.on("weberror", lambda error: problems.append(error.error))
        context.on("console", lambda line: "Security Policy" in line.text and problems.append(line))
        yield context
        assert problems == []


@pytest.fixture
def open_tab(context, api):
    """`open_tab()` -> the page in a new tab, connected to the shared server."""
    return lambda url=api.url: ChatPage(context.new_page()).open(url)


@pytest.fixture
def tab(open_tab):
    return open_tab()
