"""The strip, the steps that have no spans, and a job's attempts on the HTML page, in Chromium."""

import itertools

import pytest
from browser import axis_labels, colour_at, labels, legend, opened, page_of, texts
from synthetic import Writer
from windowed import restarted, train

from otel_torch._report.show.timeline import attempt

pytestmark = pytest.mark.stack


def seconds_of(page, selector, length):
    """From when to when each such element reaches on the strip's axis."""
    axis = page.locator("#strip-axis").bounding_box()
    boxes = page.locator(selector).evaluate_all("(nodes) => nodes.map((node) => node.getBoundingClientRect())")
    return [[(box[side] - axis["x"]) / axis["width"] * length for side in ("left", "right")] for box in boxes]


def point_at(page, seconds, length):
    page.locator("#charts").scroll_into_view_if_needed()
    axis, charts = page.locator("#strip-axis").bounding_box(), page.locator("#charts").bounding_box()
    page.mouse.move(axis["x"] + axis["width"] * seconds / length, charts["y"] + 40)
    return page.locator(".readout output").all_inner_texts()


def by_lane(page):
    lanes = []
    for text, at in labels(page):
        if text.removeprefix("▸ ").startswith("rank "):
            lanes.append([])
        else:
            lanes[-1].append((at["x"], text))
    return [[text for _, text in sorted(lane)] for lane in lanes]


@pytest.mark.warm
def test_a_real_job_has_all_its_slow_steps_although_it_kept_only_ten(browser, run, tmp_path):
    script = """
    import time, torch
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(1, 81):
        model(torch.ones(2, 4)).sum().backward(), optimizer.step(), optimizer.zero_grad()
        if step % 5 == 0 and step > 5:
            time.sleep(0.3)
    """
    with opened(browser, page_of(run(script, messages=None).directory)) as page:
        assert page.locator(".mark", has_text="Every 5th step").locator(".track i").count() == 15
        colours, slow = legend(page), []
        while page.is_enabled("#next"):
            page.keyboard.press("n")
            name = page.inner_text("#step")
            at = dict(labels(page)).get(name)
            if at and colour_at(page, at["x"] - 2, at["y"]) == colours["slow step"]:
                slow.append(name)
        # A busy machine may add some.
        assert {*(f"step {number}" for number in range(11, 80, 5)), "after the last step"} <= set(slow)
        assert "step 1" not in slow and colours["slow step"] != colours["step"]


def test_the_strip_has_steps_uses_memory_and_loss_on_one_axis_and_leads_to_the_timeline(browser, tmp_path):
    with Writer(tmp_path) as writer:
        train(writer, 60, kept=(1, 2, 15), slow=dict.fromkeys(range(15, 60, 10), 2.0))
    with opened(browser, page_of(tmp_path)) as page:
        assert page.locator(".chart b").all_inner_texts() == ["Step duration", "Uses of time", "Memory", "Loss"]
        expected = [(3.4 + 3 * index, 5.5 + 3 * index) for index in range(5)]
        assert seconds_of(page, ".track i", 18) == [pytest.approx(each, abs=0.03) for each in expected]
        dots = [sum(each) / 2 for each in seconds_of(page, ".chart circle", 18)]
        assert dots == pytest.approx([sum(each) / 2 for each in expected], abs=0.03)
        assert point_at(page, 1, 18)[:2] == ["", "startup 100%"]
        assert point_at(page, 2.97, 18) == [
            "steps 1-10: usually 100 ms",
            "productive 95%, input 5%",
            "1 GB",
            "10 at step 10",
        ]
        assert point_at(page, 13.5, 18)[:2] == [
            "step 45 took 2.1 s, at /src/train.py:30",
            "slow steps 67%, productive 32%, input 2%",
        ]

        page.mouse.down()
        page.mouse.up()
        assert page.inner_text("#step") == "step 45"
        page.locator("#lanes").click(position=dict(labels(page))["step 45"])
        assert "Its start is estimated" in page.inner_text("#details") and "train.py:30" in page.inner_text("#details")
        point_at(page, 6, 18)
        page.mouse.down()
        point_at(page, 12, 18)
        page.mouse.up()
        assert page.inner_text("#range") == "6 s from 6 s"
        assert seconds_of(page, "#in-view", 18) == [pytest.approx([6, 12], abs=0.03)]
        assert {"step 25", "steps 26-34", "step 35"} <= set(texts(page))


def test_slow_steps_that_find_no_room_in_a_lane_do_not_seem_to_have_stopped(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(attempt, "MAX_SLOW_STEPS", 2)
    for rank in (0, 1):
        with Writer(tmp_path, rank, 2) as writer:
            train(writer, 60, kept=(1, 2), slow=dict.fromkeys(range(15, 60, 10), 2.0))
    with opened(browser, page_of(tmp_path)) as page:
        assert "step 55" in by_lane(page)[0]
        assert by_lane(page)[1][-2:] == ["step 15", "steps 16-60, 4 slow"]
        at = dict(labels(page))["steps 16-60, 4 slow"]
        assert colour_at(page, at["x"] - 2, at["y"]) == legend(page)["steps without spans, some slow"]


def test_a_crash_is_shown_with_the_last_steps_of_each_rank_and_its_victims(browser, tmp_path):
    restarted(tmp_path)
    with opened(browser, page_of(tmp_path)) as page:
        page.locator("#fatal").get_by_text("Show on timeline").click()
        last = [f"step {number}" for number in range(36, 41)]
        assert [set(lane) - {"steps 3-35"} for lane in by_lane(page)] == [
            {*last, "taken down: RuntimeError"},
            {*last, "OSError"},
        ]
        details = dict(zip(*(page.locator(f"#details {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))
        assert details == {
            "step": "40",
            "its time went into": "productive: 4 s\nstartup: 2 s",
            "ended by": "exception",
            "error": "OSError",
        }
        assert "rank 1 on host-0, attempt 0" in page.inner_text("#details")


def test_a_killed_rank_has_its_last_steps_and_its_end_without_a_span_of_either(browser, tmp_path):
    restarted(tmp_path, killed=True)
    with opened(browser, page_of(tmp_path)) as page:
        page.locator("#fatal").get_by_text("Show on timeline").click()
        assert set(by_lane(page)[1]) == {"steps 3-35", *(f"step {n}" for n in range(36, 41)), "died without a word"}
        assert page.inner_text("#details").startswith("died without a word\nCopy\n\n0 s at 6 s, rank 1")
        assert point_at(page, 5.5, 17.2)[1].startswith("productive")


@pytest.mark.parametrize(("skew", "gap"), [(0, 3), (-8, 0)], ids=["one clock", "on a host whose clock is behind"])
def test_the_attempts_of_a_job_lie_on_one_axis_and_have_one_goodput(browser, tmp_path, skew, gap):
    restarted(tmp_path, skew=skew)
    length = 6.2 + gap + 8
    with opened(browser, page_of(tmp_path)) as page:
        assert not page.is_visible("#job")
        assert page.locator("#facts b").all_inner_texts() == ["finished", f"{10 / length:.0%}"]
        assert page.locator("#attempt-bands div").all_inner_texts() == ["attempt 0 failed", "attempt 1 finished"]
        bands = seconds_of(page, "#attempt-bands div", length)
        assert list(itertools.chain(*bands)) == pytest.approx([0, 6.2, 6.2 + gap, length], abs=0.03)
        assert seconds_of(page, ".mark:has-text('restart') i", length) == [pytest.approx([6, 8.2 + gap], abs=0.03)]
        assert ("between attempts 3 s (17%)" in legend(page, "#ledger")) == bool(gap)
        assert [lane.count("startup") for lane in by_lane(page)] == [2, 2]
        assert [text for text, _ in axis_labels(page) if "attempt" in text] == ["attempt 0", "attempt 1"]
        for number, steps in ((0, "40"), (1, "60")):
            page.get_by_role("button", name=f"attempt {number}: {steps} steps").click()
            assert page.locator("tr", has_text="0 on host-0").locator("td").nth(1).inner_text() == steps
