"""Opens a page in headless Chromium, and notes every error and request."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield browser
        browser.close()


@contextmanager
def opened(browser, path, **options):
    """The page. On leaving, it must have logged nothing and asked for nothing but itself."""
    page = browser.new_page(**{"viewport": {"width": 1280, "height": 900}, "offline": True, **options})
    complaints, requests = [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))
    try:
        page.goto(path.as_uri())
        drawn(page)
        yield page
        drawn(page)
        assert (complaints, requests) == ([], [path.as_uri()])
    finally:
        page.close()


def drawn(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
