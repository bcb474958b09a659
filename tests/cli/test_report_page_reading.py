"""That the page can be read and moved: by key and by finger, in a narrow window, and in plain words."""

import re

import pytest
from browser import axis_labels, labels, legend, opened, page_of, texts, touch
from command_line import call
from synthetic import Writer, data_parallel
from windowed import restarted, train

from otel_torch._schema import names

pytestmark = pytest.mark.stack

PHONE = {"width": 390, "height": 800}
# The text that does not fit its box, or that lies outside the window.
CUT_OFF = """(selector) => [...document.querySelectorAll(selector)].filter((node) => {
  const text = document.createRange();
  text.selectNodeContents(node);
  const [inner, box] = [text.getBoundingClientRect(), node.getBoundingClientRect()];
  return inner.width && (inner.left < box.left - 1 || inner.right > Math.min(box.right + 1, innerWidth - 12));
}).map((node) => node.textContent)"""


def test_the_arrow_keys_pan_after_another_job_was_chosen_and_each_job_keeps_its_zoom(browser, tmp_path):
    data_parallel(tmp_path, 9, 40, job="one")
    data_parallel(tmp_path, 9, 40, job="two", skew=lambda rank: 60)
    with opened(browser, page_of(tmp_path)) as page:
        page.focus("#job")
        for key, job, shown in (
            ("ArrowUp", "one", "4 s from 0 s"),
            ("+", "one", "2 s from 1 s"),
            ("ArrowRight", "one", "2 s from 1.4 s"),
            ("ArrowDown", "two", "4 s from 0 s"),
            ("ArrowLeft", "two", "4 s from 0 s"),
            ("ArrowUp", "one", "2 s from 1.4 s"),
        ):
            page.keyboard.press(key)
            assert (page.inner_text("#heading").split(", ")[1], page.inner_text("#range")) == (f"job {job}", shown)
        page.fill("#rank", "3")
        page.keyboard.press("Enter")
        page.keyboard.press("ArrowLeft")
        assert page.inner_text("#range") == "2 s from 1 s"


@pytest.mark.parametrize("ranks", [1, 12])
def test_each_phase_of_a_compile_has_a_row_and_a_name_however_deep_it_lies(browser, tmp_path, ranks):
    phases = [f"phase_{depth}" for depth in range(9)]
    for rank in range(ranks):
        with Writer(tmp_path, rank, ranks) as writer:
            writer.step(1, 0, 100)
            parent = writer.compile("forward", "0/1", 10, 20, "0/0: n == 1")
            writer.compile("kernel", "1/0", 12, 10, parent=parent)
            writer.wait("filelock.enter", 11, 18)
            for depth, phase in enumerate(phases):
                parent = writer.span(phase, 10 + depth / 2, 20 - depth, {names.COMPILE_PHASE: phase}, parent=parent)
    with opened(browser, page_of(tmp_path), "#job=0&from=8&to=32") as page:
        rows = {}
        for text, at in labels(page):
            rows.setdefault(text, at["y"])
        expected = ["step 1", "dynamo forward", "dynamo kernel", *phases, "wait filelock.enter"]
        assert [rows[name] - rows["step 1"] for name in expected] == [18 * row for row in range(len(expected))]
        page.locator("#lanes").click(position={"x": 500, "y": rows["phase_7"]})
        assert page.inner_text("#details h3") == "phase_7"
        page.keyboard.press("0")
        assert ("phase_7" in texts(page)) == (ranks == 1)  # With many ranks they fold again.


def test_wait_counters_come_in_groups_with_headings_and_slowest_first(browser, tmp_path):
    totals = {"filelock.exit": 0.0064, "dynamo_compile": 34, "filelock.enter": 0.081, "compile_inductor": 20}
    with Writer(tmp_path) as writer:
        for name, seconds in totals.items():
            writer.observe(names.WAIT_DURATION, seconds, {names.WAIT_NAME: f"pytorch.wait_counter.{name}"})
    expected = ["Wait counters", "filelock.enter", "filelock.exit"]
    expected += ["Counters that time a compile or stay open", "dynamo_compile", "compile_inductor"]
    with opened(browser, page_of(tmp_path)) as page:
        assert page.locator("#histograms :is(h3, b)").all_inner_texts() == expected
        assert page.locator("#tables :is(h2, td:first-child)").all_inner_texts() == expected


def test_a_pinch_zooms_around_the_fingers_and_one_finger_pans(browser, tmp_path):
    with Writer(tmp_path) as writer:
        train(writer, 60, kept=range(61))
    with opened(browser, page_of(tmp_path), viewport=PHONE, has_touch=True, is_mobile=True) as page:

        def pinch(selector, *distances, slope=0.0):
            page.locator(selector).scroll_into_view_if_needed()
            box = page.locator(selector).bounding_box()
            x, y = box["x"] + (box["width"] + 76) / 2, box["y"] + box["height"] / 2
            touch(page, *([(x - each, y - slope * each), (x + each, y + slope * each)] for each in distances))
            return page.inner_text("#range"), page.evaluate("visualViewport.scale")

        assert pinch("#lanes", 20, 40, 60, 80) == ("2 s from 3 s", 1)
        assert pinch("#lanes", 80, 60, 40, slope=0.1) == ("4 s from 2 s", 1)
        assert pinch("#charts", 30, 45, 60, slope=1) == ("2 s from 3 s", 1)
        assert page.locator("#details h3").count() == 0
        page.locator("#lanes").scroll_into_view_if_needed()
        box = page.locator("#lanes").bounding_box()
        touch(
            page,
            *([(box["x"] + box["width"] - 5 - (box["width"] - 76) * share, box["y"] + 9)] for share in (0, 0.2, 0.5)),
        )
        assert page.inner_text("#range") == "2 s from 4 s"


def test_a_narrow_window_cuts_nothing_off_without_a_sign(browser, tmp_path):
    restarted(tmp_path, job="a-job-with-an-id-that-is-as-long-as-a-schedulers")
    data_parallel(tmp_path, 40, 12, lambda rank, step: {"input": 0.2, "gc": 0.1}, job="wide", attempt=7)
    with opened(browser, page_of(tmp_path), viewport=PHONE) as page:
        everything = "th, td, #heading, #facts, #attempts button, #attempt-bands b, .ticks span, .scale span, .key"
        for words in ("2 attempts", "attempt 7"):
            page.select_option("#job", label=page.locator("option", has_text=words).inner_text())
            assert words in page.inner_text("#heading")
            assert page.evaluate(CUT_OFF, everything) == []
            assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        table = page.locator("section", has=page.get_by_role("heading", name="Ranks"))
        heads, cells = (table.locator(each).all()[1:7] for each in ("th", "td"))
        assert [each.bounding_box()["x"] for each in heads] == [each.bounding_box()["x"] for each in cells]
        assert table.locator("tbody tr").count() == 16
        table.get_by_role("button", name="Show all 40 rows").click()
        assert table.locator("tbody tr").count() == 40
        assert re.fullmatch(r"Lanes 1-\d+ of 40\. Scroll for more\.", page.inner_text("#lanes-in-view"))


def test_no_label_of_the_axis_is_clipped_wherever_the_view_is(browser, tmp_path):
    data_parallel(tmp_path, 1, 40)
    with opened(browser, page_of(tmp_path)) as page:
        width = page.locator("#axis").bounding_box()["width"]
        for key in ("0", "+", "ArrowRight", "ArrowRight", "+", "ArrowLeft", "+", "ArrowLeft"):
            page.keyboard.press(key)
            ends = [right for _, right in axis_labels(page)]
            assert len(ends) >= 8 and max(ends) <= width


def test_each_colour_on_the_timeline_is_in_the_legend_and_has_one_meaning(browser, tmp_path):
    restarted(tmp_path)
    with Writer(tmp_path, 2, 2) as writer:
        writer.compile("forward", "0/0", 0, 1, outcome="eager_fallback", status={"code": 2})
        writer.span("stall", 2, 2, {names.STALL_CULPRIT_RANKS: [1], names.STALL_WAITING_RANKS: [0]}, status={"code": 2})
        writer.span("stall", 0, 1, {names.STALL_KIND: "busy", names.STALL_CULPRIT_RANKS: [1]})
    with opened(browser, page_of(tmp_path), "#job=0") as page:
        entries = legend(page)
        assert len(set(entries.values())) == len(entries)
        fills = page.evaluate("""async () => {
          const pen = document.getElementById("lanes").getContext("2d"), fills = new Set();
          pen.fillRect = (x) => x > 0 && fills.add(pen.fillStyle);
          document.getElementById("reset").click();
          await new Promise((done) => requestAnimationFrame(done));
          return [...fills];
        }""")
        assert sorted(fills) == sorted(entries.values())
        assert {"failed or stuck", "taken down by another rank", "waits in a stall"} <= set(entries)
        uses = legend(page, ".uses")
        assert (uses["productive"], uses["startup"]) == (entries["step"], entries["startup"])


def test_the_page_of_a_comparison_is_in_plain_words(browser, tmp_path):
    for name, slow in (("before", {}), ("after", dict.fromkeys(range(15, 60, 10), 2.0))):
        (tmp_path / name).mkdir()
        with Writer(tmp_path / name) as writer:
            train(writer, 60, kept=(1, 2), slow=slow)
            writer.step(0, 0.001 * bool(slow), 2 - 0.001 * bool(slow))
    assert call("compare", tmp_path / "before", tmp_path / "after", "--html", tmp_path / "page.html").returncode == 0
    with opened(browser, tmp_path / "page.html", viewport=PHONE) as page:
        assert re.findall(r"[-+]0\b(?!\.)|`|\w_\w", page.inner_text("body")) == []
        assert page.locator("tr", has_text="time to the first step").locator("td").last.inner_text() == "same"
        assert page.locator(".findings :is(.small, code)").all_inner_texts() == ["slow steps", "log"]
        assert page.evaluate(CUT_OFF, "th, td") == []
