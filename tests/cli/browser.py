"""Opens a page in headless Chromium, and notes every error and request."""

import re
import shutil
from contextlib import contextmanager

from command_line import call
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
def opened(browser, path, fragment="", **options):
    """The page. On leaving, it must have logged nothing and asked for nothing but itself."""
    defaults = {"viewport": {"width": 1280, "height": 900}, "offline": True, "timezone_id": "UTC"}
    page = browser.new_page(**defaults | options)
    complaints, requests = [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))
    try:
        page.goto(path.as_uri() + fragment)
        drawn(page)
        yield page
        drawn(page)
        assert (complaints, requests) == ([], [path.as_uri()])
    finally:
        page.close()


def drawn(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


# Notes each text that a canvas is given, while the page redraws as it does after a scroll.
_WATCH_A_REDRAW = """async (id) => {
  const pen = document.getElementById(id).getContext("2d"), texts = [];
  pen.fillText = (text, x, y, ...rest) => {
    const right = x + pen.measureText(text).width;
    texts.push({ text, x, right, y: y - document.getElementById("scroller").scrollTop });
    CanvasRenderingContext2D.prototype.fillText.call(pen, text, x, y, ...rest);
  };
  document.getElementById("scroller").dispatchEvent(new Event("scroll"));
  await new Promise((done) => requestAnimationFrame(done));
  delete pen.fillText;
  return texts;
}"""


def labels(page):
    """Each text on the timeline, from the top lane down, with where it begins."""
    drawn(page)
    return [(each["text"], {"x": each["x"], "y": each["y"]}) for each in page.evaluate(_WATCH_A_REDRAW, "lanes")]


def axis_labels(page):
    """Each text on the timeline's axis, with where it ends."""
    drawn(page)
    return [(each["text"], each["right"]) for each in page.evaluate(_WATCH_A_REDRAW, "axis")]


def texts(page):
    return [text for text, _ in labels(page)]


def picture(page):
    drawn(page)
    return page.evaluate("document.getElementById('lanes').toDataURL()")


def pasted(page):
    page.context.grant_permissions(["clipboard-read"])
    return page.evaluate("navigator.clipboard.readText()")


def legend(page, selector="#legend"):
    """The colour of each entry."""
    read = "(keys) => keys.map((key) => [key.textContent, key.firstChild.style.background])"
    pairs = page.locator(f"{selector} .key").evaluate_all(read)
    return {name: "#" + bytes(map(int, re.findall(r"\d+", colour))).hex() for name, colour in pairs if colour}


def touch(page, *moments):
    """One gesture. Each moment has the x and y of each finger."""
    session = page.context.new_cdp_session(page)
    for index, fingers in enumerate((*moments, ())):
        kind = "touchEnd" if not fingers else "touchMove" if index else "touchStart"
        points = [{"id": number, "x": x, "y": y} for number, (x, y) in enumerate(fingers)]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        drawn(page)


def colour_at(page, x, y):
    # From a copy, because Chromium logs a warning when the page's own canvas is read twice.
    read = """([x, y]) => {
      const pen = new OffscreenCanvas(1, 1).getContext("2d");
      pen.drawImage(document.getElementById("lanes"), -Math.round(x), -Math.round(y));
      return [...pen.getImageData(0, 0, 1, 1).data];
    }"""
    drawn(page)
    return "#" + bytes(page.evaluate(read, [x, y])[:3]).hex()


def page_of(folder):
    assert call("report", folder, "--html", folder / "page.html").returncode == 0
    return folder / "page.html"
