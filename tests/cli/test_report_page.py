"""The HTML page, driven in Chromium. Every `opened` block also checks for errors and network requests."""

import itertools
import re

import pytest
from browser import drawn, labels, opened, page_of, pasted, picture, texts
from playwright.sync_api import expect
from synthetic import Writer, data_parallel

from otel_torch._schema import names

pytestmark = pytest.mark.stack


def click_on(page, label):
    page.locator("#lanes").click(position=dict(labels(page))[label])


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_the_timeline_zooms_pans_and_gives_details_on_a_click(browser, tmp_path):
    data_parallel(tmp_path, 2, 10, lambda rank, step: {"input": 0.2 * rank})
    with opened(browser, page_of(tmp_path)) as page:
        assert page.inner_text("#verdict").startswith("1 finding: Rank 1 waits 200 ms a step for input")
        assert page.locator("#histograms b").all_inner_texts() == ["all_reduce (completion)", "step", "dataloader"]
        lanes = page.locator("#lanes")
        box, whole = lanes.bounding_box(), picture(page)
        assert page.inner_text("#range") == "4.3 s from 0 s"

        page.click("#zoom-in")
        assert page.inner_text("#range").startswith("2.1 s from 1.1 s")
        assert picture(page) != whole
        page.mouse.move(box["x"] + 400, box["y"] + 10)
        page.mouse.down()
        page.mouse.move(box["x"] + 1200, box["y"] + 10)
        page.mouse.up()
        assert page.inner_text("#range") == "2.1 s from 0 s"
        page.click("#reset")
        assert picture(page) == whole
        lanes.hover()
        page.keyboard.down("Control")
        page.mouse.wheel(0, -100)
        page.keyboard.up("Control")
        assert picture(page) != whole

        for key in "0nnn":
            lanes.press(key)
        # The three reductions of rank 0 overlap, and have a level each.
        for row, expected in ((0.5, "step\n"), (2.5, "all_reduce\n"), (4.5, "all_reduce\n"), (6.9, "dataloader\n")):
            lanes.click(position={"x": box["width"] / 2, "y": 4 + 18 * row})
            assert page.inner_text("#details").startswith(expected)
        assert "200 ms at 2.3 s, rank 1 on host-0" in page.inner_text("#details")


def test_a_finding_leads_to_its_rank_among_512(browser, tmp_path):
    data_parallel(tmp_path, 512, 5, lambda rank, step: {"gc": 0.3} if rank == 400 else {})
    with opened(browser, page_of(tmp_path)) as page:
        page.get_by_role("button", name="Show on timeline").click()
        assert page.inner_text("#details h3") == "gc"
        assert "rank 400 on host-50" in page.inner_text("#details")
        for rank in (400, 77):
            drawn(page)
            box = page.locator("#lanes").bounding_box()
            page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2 - 5)
            assert f"rank {rank} on" in page.inner_text("#details")
            page.fill("#rank", "77")


def test_text_from_the_job_stays_text(browser, tmp_path):
    hostile = '</script><img src="x" onerror="console.log(1)"><!--<script>{style}`<b>`'
    with Writer(tmp_path, job=hostile) as writer:
        writer.compile(hostile, "0/1", 0, 1, f"0/0: {hostile}", extra={names.CODE_FILE: hostile, hostile: hostile})
        writer.wait(hostile, 0, 2)
        writer.span("stall", 0, 9, {names.STALL_SUMMARY: hostile, names.CODE_STACKTRACE: hostile})
    with opened(browser, page_of(tmp_path)) as page:
        for button in page.get_by_role("button", name="Show on timeline").all():
            button.click()
            assert hostile in page.inner_text("#details")
        assert hostile in page.inner_text("#tables")
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_each_job_has_its_own_timeline_on_a_narrow_dark_screen_too(browser, tmp_path):
    data_parallel(tmp_path, 2, 5)
    data_parallel(tmp_path, 3, 7, job="no-spans", keep=lambda step: False, skew=lambda rank: 60)
    with opened(browser, page_of(tmp_path), viewport={"width": 390, "height": 800}, color_scheme="dark") as page:
        assert page.inner_text("#verdict").startswith("Healthy: 2 jobs")
        assert "2 on host-0" in page.inner_text("#tables")
        without_spans = picture(page)
        page.select_option("#job", index=0)
        assert "2 on host-0" not in page.inner_text("#tables")
        assert picture(page) != without_spans
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_the_step_buttons_go_on_from_the_step_in_view(browser, tmp_path):
    # After 2 s of startup each step takes 50 ms, so the middle of the job lies in step 81.
    data_parallel(tmp_path, 2, 201, keep=lambda step: step <= 100 or step >= 200)
    with opened(browser, page_of(tmp_path)) as page:

        def step_after(*buttons):
            for button in buttons:
                page.click(f"#{button}")
            return page.inner_text("#step")

        assert step_after() == ""
        assert step_after(*["zoom-in"] * 6) == "step 81"
        assert step_after("next") == "step 82"
        assert texts(page).count("step 82") == 2
        assert step_after("previous", "previous") == "step 80"
        press(page, *["ArrowRight"] * 8)
        assert step_after() == "step 82"
        assert step_after("next") == "step 83"

        for button, expected in (("next", "step 200"), ("previous", "step 100")):
            page.evaluate("location.hash = '#job=0&from=9&to=9.5'")
            expect(page.locator("#range")).to_have_text("500 ms from 9 s")
            assert step_after() == ""
            assert step_after(button) == expected
            page.evaluate("location.hash = ''")

        assert step_after("reset", "previous") == "step 201"
        assert page.is_disabled("#next")
        assert step_after("previous") == "step 200"
        assert step_after("reset", "next") == "step 1"
        assert page.is_disabled("#previous")


def test_every_listed_key_works_wherever_the_focus_is(browser, tmp_path):
    data_parallel(tmp_path, 9, 40, job="one")
    data_parallel(tmp_path, 9, 40, job="two", skew=lambda rank: 60)
    with opened(browser, page_of(tmp_path), viewport={"width": 1280, "height": 250}) as page:

        def moves(key):
            before = page.inner_text("#range"), page.inner_text("#clock")
            press(page, {"←": "ArrowLeft", "→": "ArrowRight"}.get(key, key))
            return before != (page.inner_text("#range"), page.inner_text("#clock"))

        keys = ["+", "←", "→", "n", "p", "-", "0"]
        assert sorted(page.locator("#keys kbd").all_inner_texts()) == sorted(keys)
        expect(page.locator("#lanes")).not_to_be_in_viewport()
        assert [key for key in keys if not moves(key)] == []
        expect(page.locator("#lanes")).to_be_in_viewport()

        page.click("#zoom-in")
        assert moves("n")
        assert not moves("Alt+n")
        page.select_option("#job", index=0)
        page.focus("#job")
        assert moves("+")
        page.focus("#rank")
        assert not moves("0")
        assert page.input_value("#rank") == "0"
        assert moves("n")


def test_nothing_stays_marked_in_another_job(browser, tmp_path):
    data_parallel(tmp_path, 9, 10, lambda rank, step: {"input": 0.2 * (rank == 1)}, job="late")
    data_parallel(tmp_path, 9, 10, job="fine", skew=lambda rank: 60)
    path = page_of(tmp_path)
    with opened(browser, path, "#job=1") as page:
        untouched = picture(page), page.inner_text("#timeline")
    with opened(browser, path) as page:
        for mark in (page.get_by_role("button", name="Show on timeline").first.click, lambda: page.fill("#rank", "1")):
            page.select_option("#job", index=0)
            mark()
            assert "▸ rank 1" in texts(page)
            page.select_option("#job", index=1)
            assert (picture(page), page.inner_text("#timeline")) == untouched
            assert page.input_value("#rank") == ""


@pytest.mark.parametrize("width", [1280, 390])
def test_a_histogram_marks_the_typical_and_the_worst_wait_on_a_labelled_axis(browser, tmp_path, width):
    waits = {"spread": [0.003] * 99 + [0.7], "once": [0.03], "pair": [0.04, 0.4], "extreme": [1e-7] * 3 + [9000]}
    with Writer(tmp_path) as writer:
        for name, times in waits.items():
            for seconds in times:
                writer.observe(names.WAIT_DURATION, seconds, {names.WAIT_NAME: f"pytorch.wait_counter.{name}"})
    with opened(browser, page_of(tmp_path), viewport={"width": width, "height": 900}) as page:
        figures = {name: page.locator("figure", has_text=name) for name in waits}
        assert figures["spread"].locator(".marker").all_inner_texts() == ["typical 4 ms", "worst 700 ms"]
        assert figures["spread"].locator(".ticks span").all_inner_texts() == ["10 ms", "100 ms", "1 s"]
        assert figures["once"].locator(".marker").all_inner_texts() == ["typical 30 ms", "worst 30 ms"]
        assert figures["extreme"].locator(".worst").inner_text() == "worst 2.5 h"
        for marker, bucket in ((".typical", "99 from 2 ms to 5 ms"), (".worst", "1 from 500 ms to 1 s")):
            bar = figures["spread"].get_by_title(bucket).bounding_box()
            assert bar["x"] < figures["spread"].locator(marker).bounding_box()["x"] < bar["x"] + bar["width"]
        second = figures["spread"].locator(".ticks div").last.bounding_box()
        assert second["x"] == pytest.approx(bar["x"] + bar["width"], abs=1)
        for figure in figures.values():
            ticks = [tick.bounding_box() for tick in figure.locator(".ticks span").all()]
            assert len(ticks) >= 2
            assert all(left["x"] + left["width"] < right["x"] for left, right in itertools.pairwise(ticks))
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_job_or_a_rank_with_no_spans_says_so(browser, tmp_path):
    data_parallel(tmp_path, 2, 5)[1].traces.unlink()
    data_parallel(tmp_path, 2, 5, job="no-spans", keep=lambda step: False, skew=lambda rank: 60)
    with opened(browser, page_of(tmp_path)) as page:
        assert "metrics but no spans" in page.inner_text("#no-spans")
        assert "OTEL_TORCH_DETAIL=basic" in page.inner_text("#no-spans")
        assert not page.is_visible("#lanes") and not page.is_visible("#zoom-in")
        press(page, "n", "+")
        page.select_option("#job", index=0)
        assert not page.is_visible("#no-spans")
        assert texts(page)[-2:] == ["rank 1", "no spans from this process"]


def test_figures_say_what_they_measure(browser, tmp_path):
    data_parallel(tmp_path, 2, 10, lambda rank, step: {"input": 0.2 * rank})
    with opened(browser, page_of(tmp_path)) as page:
        table = page.locator("#tables section", has=page.get_by_role("heading", name="Ranks"))
        heads, cells = table.locator("th").all_inner_texts(), table.locator("tr").last.locator("td").all_inner_texts()
        row = dict(zip(heads, cells, strict=True))
        assert row["steps\ncount"] == "10"
        assert row["mean step\ntime a step"] == "230 ms"
        assert row["input\ntotal time"] == "1.8 s"
        bare = [head for head, cell in row.items() if re.fullmatch(r"[\d.,]+", cell) and "count" not in head]
        assert bare == []
        press(page, "n", "n")
        click_on(page, "all_reduce")
        assert "1 MB (1,048,576 bytes)" in page.inner_text("#details")


@pytest.mark.parametrize("viewport", [{"width": 1280, "height": 560}, {"width": 390, "height": 700}])
def test_a_clicked_span_has_its_details_in_view_and_ready_to_copy(browser, tmp_path, viewport):
    reason = "0/0: " + "a long reason\n" * 60 + "its end"
    with Writer(tmp_path) as writer:
        writer.compile("forward", "0/1", 1, 2, reason)
    with opened(browser, page_of(tmp_path), viewport=viewport) as page:
        page.evaluate("document.getElementById('lanes').scrollIntoView({block: 'end'})")
        box, at = page.locator("#lanes").bounding_box(), dict(labels(page))["dynamo forward"]
        page.mouse.click(box["x"] + at["x"], box["y"] + at["y"])
        expect(page.locator("#details")).to_be_in_viewport(ratio=1)
        expect(page.locator("#lanes")).to_be_in_viewport()
        page.locator("#details").evaluate("(panel) => { panel.scrollTop = panel.scrollHeight; }")
        copy = page.locator("#details").get_by_role("button")
        expect(copy).to_be_in_viewport(ratio=0.9)
        copy.click()
        text = pasted(page)
        assert text.startswith("dynamo forward\n2 s at 0 s, pid ? on host-0\nBegan 15 Jan 2027, 08:00:01.000 UTC\n")
        assert f"\n{names.COMPILE_RECOMPILE_REASON}: {reason}\n" in text


def test_a_double_click_zooms_to_a_span_at_the_edge_of_the_window(browser, tmp_path):
    data_parallel(tmp_path, 1, 40)
    with opened(browser, page_of(tmp_path), viewport={"width": 390, "height": 400}) as page:
        page.evaluate("document.getElementById('lanes').scrollIntoView({block: 'end'})")
        box, at = page.locator("#lanes").bounding_box(), dict(labels(page))["startup"]
        page.mouse.move(box["x"] + at["x"], box["y"] + at["y"])
        # The page's timers are stopped, so that the clicks are 150 ms apart however busy the machine is.
        page.clock.install(time=0)
        page.clock.pause_at(3600)
        for count in (1, 2):
            page.mouse.down(click_count=count)
            page.mouse.up(click_count=count)
            page.clock.run_for(150)
        page.clock.resume()
        assert page.inner_text("#range") == "2.6 s from 0 s"


def test_a_link_opens_the_same_view_with_the_jobs_name_and_the_time_of_day(browser, tmp_path):
    data_parallel(tmp_path, 40, 5, job="first")
    data_parallel(tmp_path, 2, 5, job="second", attempt=1, skew=lambda rank: 3600)
    path = page_of(tmp_path)
    assert "<title>train, job second, attempt 1 · otel-torch report</title>" in path.read_text()
    with opened(browser, path) as page:
        assert "Began 15 Jan 2027, 09:00:00 UTC" in page.inner_text("#facts")
        page.select_option("#job", index=0)
        press(page, "n", "n", "n")
        page.fill("#rank", "33")
        page.locator("#lanes").click(position={"x": 400, "y": dict(labels(page))["▸ rank 33"]["y"] - 2})
        assert "rank 33" in page.inner_text("#details")
        page.get_by_role("button", name="Copy a link").click()
        link, sent = pasted(page), (page.inner_text("#timeline"), texts(page))
        assert page.inner_text("#clock") == "08:00:02.092 UTC"
        expect(page).to_have_url(link)
    with opened(browser, path, link.removeprefix(path.as_uri())) as page:
        assert page.title() == "train, job first · otel-torch report"
        assert (page.inner_text("#timeline"), texts(page)) == sent
    with opened(browser, path, link.removeprefix(path.as_uri()), timezone_id="Asia/Kolkata") as page:
        assert page.inner_text("#clock") == "13:30:02.092 GMT+5:30"


def test_a_damaged_link_opens_as_much_as_it_can(browser, tmp_path):
    data_parallel(tmp_path, 2, 10)
    with opened(browser, page_of(tmp_path), "#job=7&from=1&to=2") as page:
        whole = page.inner_text("#timeline")
        assert page.inner_text("#range") == "2.5 s from 0 s"
        for fragment in ("job=0&from=x&to=2", "job=0&span=9.9&lane=-1", "job=0&from=-9&to=1e99", "job=0&span=0", "%"):
            press(page, "+")
            page.evaluate("(fragment) => { location.hash = fragment; }", fragment)
            if fragment == "%":
                press(page, "0")
            expect(page.locator("#range")).to_have_text("2.5 s from 0 s")
            assert page.inner_text("#timeline") == whole
