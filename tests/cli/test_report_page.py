"""The HTML page, driven in Chromium. Every `opened` block also checks for errors and network requests."""

import pytest
from browser import chromium, drawn, opened
from command_line import call
from synthetic import Writer, data_parallel

from otel_torch import _names as names

pytestmark = pytest.mark.stack


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def page_of(folder):
    assert call("report", folder, "--html", folder / "page.html").returncode == 0
    return folder / "page.html"


def picture(page):
    drawn(page)
    return page.evaluate("document.getElementById('lanes').toDataURL()")


def test_the_timeline_zooms_pans_and_gives_details_on_a_click(browser, tmp_path):
    data_parallel(tmp_path, 2, 10, lambda rank, step: {"input": 0.2 * rank})
    with opened(browser, page_of(tmp_path)) as page:
        assert page.inner_text("#verdict").startswith("1 finding: Rank 1 waits 200 ms a step for input")
        assert page.locator("#histograms b").all_inner_texts() == ["step", "dataloader", "all_reduce (completion)"]
        lanes = page.locator("#lanes")
        box, whole = lanes.bounding_box(), picture(page)
        assert page.inner_text("#range") == "4.3 s from 0 s"

        page.click("#zoom-in")
        assert page.inner_text("#range").startswith("2.15 s from 1.0")
        assert picture(page) != whole
        page.mouse.move(box["x"] + 400, box["y"] + 10)
        page.mouse.down()
        page.mouse.move(box["x"] + 1200, box["y"] + 10)
        page.mouse.up()
        assert page.inner_text("#range") == "2.15 s from 0 s"
        page.click("#reset")
        assert picture(page) == whole
        lanes.hover()
        page.keyboard.down("Control")
        page.mouse.wheel(0, -100)
        page.keyboard.up("Control")
        assert picture(page) != whole

        for _ in range(3):
            lanes.press("n")
        for row, expected in ((0.5, "step\n"), (2.5, "all_reduce\n"), (4.9, "dataloader\n")):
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
