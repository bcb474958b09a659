"""Findings, stalls and the ledger on the HTML page, in Chromium."""

import random
import re
import subprocess
from dataclasses import replace

import pytest
from browser import colour_at, labels, opened, pasted, texts
from harness import ROOT
from playwright.sync_api import expect
from synthetic import Writer, data_parallel

from otel_torch._base import wording
from otel_torch._diagnosis.finding import Finding
from otel_torch._diagnosis.model import limits
from otel_torch._report.read import recording
from otel_torch._report.result import diagnose
from otel_torch._report.show import html
from otel_torch._report.show.page import palette
from otel_torch._schema import names

pytestmark = pytest.mark.stack

ERROR = {"code": 2}
AT_ONE_LINE = {names.CODE_FILE: "/src/model.py", names.CODE_LINE: 10}


@pytest.fixture
def declare(monkeypatch):
    """Declares a span of a category for one test."""

    def declare(name, category):
        declared = names.SpanType(name, category, "", (), None, False)
        monkeypatch.setattr(names, "SPANS", [*names.SPANS, declared])
        monkeypatch.setitem(names._BY_NAME, name, declared)

    return declare


def read(folder):
    return recording.read(sorted(folder.glob("*.jsonl*")))


def page_of(folder, recorded=None, findings=None, **figures):
    """The page, with other findings or with more figures for each job."""
    recorded = recorded or read(folder)
    diagnosis = diagnose(recorded)
    diagnosis = replace(diagnosis, jobs=tuple(job | figures for job in diagnosis.jobs))
    if findings is not None:
        diagnosis = replace(diagnosis, findings=tuple(findings))
    (folder / "page.html").write_text(html.render(recorded, diagnosis))
    return folder / "page.html"


def finding(kind, summary, seconds=1.0, of=Finding, **fields):
    return of(kind, summary, seconds, "Some advice.", job="job-a", attempt=0, **fields)


def follow(page, words):
    page.locator(".findings li", has=page.locator("h3", has_text=words)).get_by_text("Show on timeline").click()
    return page.inner_text("#details")


def test_findings_that_share_a_line_each_lead_to_their_own_span(browser, tmp_path):
    shape = "0/0: tensor 'x' size mismatch at index 0. expected 4, actual 8"
    with Writer(tmp_path) as writer:
        first = writer.compile("forward", "0/0", 0, 9)
        writer.compile("forward", "0/1", 10, 3, shape)
        writer.compile("forward", "0/2", 20, 2, "0/1: tensor 'y' dtype mismatch. expected Float, actual Double")
        writer.compile("forward", "0/3", 30, 0.1, shape, outcome="recompile_limit")
        writer.compile("forward", "0/4", 40, 0.2, outcome="eager_fallback")
        for at, what in ((1, "Tensor.item"), (2, "builtin print")):
            writer.span("graph_break", at, 0, AT_ONE_LINE | {names.BREAK_TYPE: what}, parent=first)
        for at, counter in ((50, "filelock.enter"), (60, "TCPStore__get")):
            writer.span(f"wait {counter}", at, at / 10, AT_ONE_LINE | {names.WAIT_NAME: counter})
    found = [each for each in diagnose(read(tmp_path)).findings if (each.file, each.line) == ("/src/model.py", 10)]
    expected = {
        "shape change": "3 s at 10 s",
        "dtype": "2 s at 20 s",
        "recompile limit": "100 ms at 30 s",
        "fell back": "200 ms at 40 s",
        "Tensor.item": "0 s at 1 s",
        "builtin print": "0 s at 2 s",
        "filelock.enter": "5 s at 50 s",
        "TCPStore__get": "6 s at 60 s",
    }
    with opened(browser, page_of(tmp_path, findings=[replace(each, span_id=None) for each in found])) as page:
        page.get_by_role("button", name="Show all 8 findings").click()
        for words, span in expected.items():
            assert span in follow(page, words), words


def test_the_findings_of_real_runs_lead_to_their_spans(browser, tmp_path):
    with opened(browser, page_of(tmp_path, read(ROOT / "tests/stored/0.1"))) as page:
        assert re.match(r"dataloader\n.*rank 1 on", follow(page, "for input"), re.DOTALL)
        assert "size mismatch" in follow(page, "shape change")
        assert page.inner_text("#step") == "step 16"
        assert follow(page, "graph break").startswith("graph_break\n")


def test_a_job_whose_spans_found_no_room_says_so(browser, tmp_path, monkeypatch):
    with Writer(tmp_path) as writer:
        writer.span("dataloader", 0, 1)
    monkeypatch.setattr(limits, "OF_A_REPORT", limits.OF_A_REPORT._replace(sampled_spans=0))
    with opened(browser, page_of(tmp_path)) as page:
        assert page.inner_text("#no-spans").startswith("This job recorded 1 span, but")


def test_the_span_that_a_finding_names_is_drawn_even_if_it_was_not_sampled(browser, tmp_path, monkeypatch, declare):
    declare("a save", "checkpoint")
    with Writer(tmp_path, 0, 1) as writer:
        writer.span("dataloader", 0, 20)
        writer.span("a save", 1, 5, AT_ONE_LINE)
        _, short = writer.span("a save", 10, 0.5, AT_ONE_LINE)
    monkeypatch.setattr(limits, "OF_A_REPORT", limits.OF_A_REPORT._replace(sampled_spans=0, landmarks=1))
    place = {"file": "/src/model.py", "line": 10}
    findings = [
        finding("some_new_kind", "Named.", span_id=short, **place),
        finding("some_new_kind", "Lost.", span_id="f" * 16, **place),
        finding("some_new_kind", "On a rank.", rank=0),
        finding("slow_wait", "A wait in `another` was still open."),
    ]
    with opened(browser, page_of(tmp_path, findings=findings)) as page:
        assert "500 ms at 10 s" in follow(page, "Named")
        assert "5 s at 1 s" in follow(page, "Lost")
        assert follow(page, "On a rank") == "No span was kept that shows this finding."
        assert "▸ rank 0" in texts(page)
        assert page.get_by_role("button", name="Show on timeline").count() == 3
        assert page.inner_text("#sampled").startswith("Showing 2 of 3 spans")


def test_a_finding_leads_to_its_own_run_when_runs_share_an_id(browser, tmp_path):
    data_parallel(tmp_path, 2, 10, lambda rank, step: {"input": 0.2 * rank})
    data_parallel(tmp_path, 2, 12, skew=lambda rank: 600)
    with opened(browser, page_of(tmp_path), "#job=1") as page:
        assert "200 ms at" in follow(page, "Rank 1")
        assert "10 steps" in page.locator("#job option:checked").inner_text()


def stalled(folder, ranks, attributes, status=ERROR, recovered=False, written=None):
    """From 100 s on. The verdict comes from rank 0 after 10 s, and the files end at 130 s."""
    for rank in range(ranks) if written is None else written:
        with Writer(folder, rank, ranks) as writer:
            writer.step(1, 0, 100)
            if rank == 0:
                _, span_id = writer.span("stall", 100, 10, attributes, status=status)
                if recovered:
                    writer.span("recovered", 100, 25, links=[{"spanId": span_id}])
            writer.point(names.PROGRESS_AGE, 30.0, time=130)
    return page_of(folder)


def by_lane(page):
    """What the timeline says of the stall in each lane."""
    lanes = {}
    for text in texts(page):
        if text.removeprefix("▸ ").startswith("rank "):
            lanes[text] = []
        elif not text.startswith("step"):
            lanes[next(reversed(lanes))].append(text)
    return lanes


def hang(page):
    return " ".join(page.inner_text("#hangs").split()).removesuffix(" Zoom to it")


def test_a_hang_opens_on_who_waits_for_whom_and_since_when(browser, tmp_path):
    attributes = AT_ONE_LINE | {
        names.STALL_KIND: "missing_ranks",
        names.STALL_CULPRIT_RANKS: [2],
        names.STALL_WAITING_RANKS: [0, 1],
        names.STALL_ACTIVITY: "dataloader",
        names.STALL_WAITING_AT: "/src/train.py:7",
        names.COLLECTIVE_OP: "all_reduce",
    }
    with opened(browser, stalled(tmp_path, 4, attributes)) as page:
        assert hang(page) == (
            "ranks 0-1 in all_reduce at /src/train.py:7 wait for rank 2 waiting for a batch at /src/model.py:10 "
            "since 08:01:40 UTC (100 s into the job), with no recovery in the 30 s recorded"
        )
        assert by_lane(page) == {
            "rank 0": ["waits for rank 2"],
            "rank 1": ["waits for rank 2"],
            "▸ rank 2": ["holds up ranks 0-1"],
            "rank 3": [],
        }
        assert page.inner_text("#range") == "39 s from 91 s"
        # The arrow runs down the right end of the bars, as far as the culprit.
        at, x = dict(labels(page)), page.locator("#lanes").bounding_box()["width"] - 12
        inked = [colour_at(page, x, at[lane]["y"] + 22) == "#1b2230" for lane in ("rank 1", "▸ rank 2")]
        assert inked == [True, False]
        page.keyboard.press("0")
        page.locator("#lanes").click(position=at["rank 3"] | {"x": 200})
        assert page.locator("#details h3").count() == 0
        page.locator("#lanes").click(position=dict(labels(page))["holds up ranks 0-1"])
        assert "From 100 s, reported after 10 s by rank 0" in page.inner_text("#details")
        assert "ranks 0-1" in page.locator("#details dd").all_inner_texts()


def test_a_hang_that_only_the_status_tells_of_is_drawn_like_any_other(browser, tmp_path):
    with Writer(tmp_path, 0, 1) as writer:
        writer.step(1, 0, 100)
        held = {names.STATUS_STUCK: True, names.STATUS_GIL_HELD: 30.0}
        writer.span(names.STATUS_SPAN.name, 130, 0, AT_ONE_LINE | held)
    with opened(browser, page_of(tmp_path)) as page:
        assert hang(page) == (
            "rank 0 at /src/model.py:10 is stuck "
            "since 08:01:40 UTC (100 s into the job), with no recovery in the 30 s recorded"
        )
        assert by_lane(page) == {"▸ rank 0": ["stuck"]}
        assert "From 100 s, reported after 30 s by rank 0" in follow(page, "keeps the GIL")


@pytest.mark.parametrize(
    ("attributes", "options", "words", "lanes"),
    [
        pytest.param(
            {names.STALL_SILENT_RANKS: [1], names.STALL_WAITING_RANKS: [0]},
            {"written": [0]},
            "rank 0 waits for rank 1 silent since",
            [["waits for rank 1"], ["no spans from this process", "holds up rank 0"]],
            id="a silent rank that wrote nothing",
        ),
        pytest.param(
            {names.STALL_WAITING_RANKS: [0, 1], names.COLLECTIVE_OP: "barrier"},
            {},
            "ranks 0-1 in barrier wait since",
            [["waits in barrier"], ["waits in barrier"]],
            id="nobody to blame",
        ),
        pytest.param(
            {names.STALL_KIND: "device", names.STALL_CULPRIT_RANKS: [0, 1], names.STALL_ACTIVITY: "new"} | AT_ONE_LINE,
            {"recovered": True},
            "ranks 0-1 rank 0 is new at /src/model.py:10 are stuck since 08:01:40 UTC (100 s into the job), for 25 s",
            [["stalled, then recovered", "stuck"], ["stuck"]],
            id="nobody waits",
        ),
        pytest.param({}, {}, "the process is stuck since", [["stuck"], []], id="no rank is named"),
        pytest.param(
            {names.STALL_KIND: "busy", names.STALL_CULPRIT_RANKS: [1], names.STALL_WAITING_RANKS: [0]},
            {"status": {}},
            "rank 0 waits for rank 1 since 08:01:40 UTC (100 s into the job), for 10 s",
            [["waits for rank 1"], ["holds up rank 0"]],
            id="a notice",
        ),
    ],
)
def test_other_stalls_are_drawn_with_no_more_blame_than_the_verdict_gave(
    browser, tmp_path, attributes, options, words, lanes
):
    with opened(browser, stalled(tmp_path, 2, attributes, **options)) as page:
        page.keyboard.press("0")
        page.get_by_role("button", name="Zoom to it").click()
        assert hang(page).startswith(words)
        assert list(by_lane(page).values()) == lanes


def test_a_crash_leads_the_page_and_goes_to_the_failed_exit(browser, tmp_path, declare):
    declare("an ending", "exit")
    for writer in data_parallel(tmp_path, 2, 10):
        writer.span("an ending", 2.5, 0, status=ERROR if writer.rank else {})
        writer.flush()
    recorded = replace(read(tmp_path), warnings=("Something is missing.",))
    crash = finding("crash", "Rank 1 raised `KeyError`.", 0, rank=1, cause="out_of_memory", evidence="A traceback")
    with opened(browser, page_of(tmp_path, recorded, [crash, finding("slowdown", "Slower.", 900)])) as page:
        card = page.locator("#fatal li")
        assert card.locator(".cost").inner_text() == "Crash"
        assert "out of memory" in card.inner_text() and "0 s" not in card.inner_text()
        assert card.get_by_text("A traceback").is_visible()
        tops = [page.locator(f"#{part} li").bounding_box()["y"] for part in ("fatal", "warnings", "findings")]
        assert tops == sorted(tops)
        assert "0 s at 2.5 s, rank 1" in follow(page, "KeyError")
        assert page.inner_text("#details h3.trouble") == "an ending"


def test_a_fix_is_copied_as_a_command_that_a_shell_reads_back(browser, tmp_path):
    data_parallel(tmp_path, 1, 3)
    variables = {"FIRST": "L['x'], $HOME `a` <b>", "SECOND": "1"}
    with opened(browser, page_of(tmp_path, findings=[finding("new", "Fixable.", fix={"env": variables})])) as page:
        page.click(".command button")
        command = pasted(page)
        assert command == page.inner_text(".command pre")
    echoed = subprocess.run(["sh", "-c", f"{command}; printenv FIRST SECOND"], capture_output=True, text=True)
    assert echoed.stdout.splitlines() == list(variables.values())


def test_findings_that_fail_no_gate_are_marked(browser, tmp_path):
    class Accepted(Finding):
        def as_json(self):
            return super().as_json() | {"accepted": True}

    data_parallel(tmp_path, 1, 3)
    findings = [finding("a", "A."), finding("b", "B.", of=Accepted), finding("c", "C.", actionable=False)]
    with opened(browser, page_of(tmp_path, findings=findings)) as page:
        cards = page.locator("#findings li").all()
        assert [card.locator(".tag").all_inner_texts() for card in cards] == [[], ["accepted"], ["unavoidable"]]
        loud, *quiet = (card.locator(".cost").evaluate("(cost) => getComputedStyle(cost).color") for card in cards)
        assert loud not in quiet


def test_the_ledger_is_one_bar_with_the_goodput_and_the_outcome(browser, tmp_path):
    data_parallel(tmp_path, 1, 3)
    time = {"productive": 600, "startup": 299, "compile": 0, "slow_steps": 100, "a_new_use": 1}
    with opened(browser, page_of(tmp_path, time=time, goodput=0.6, outcome="killed")) as page:
        assert page.locator("#facts b").all_inner_texts() == ["killed", "60%"]
        assert page.locator("#ledger .legend span").all_inner_texts() == [
            "productive 10 min (60%)",
            "startup 5 min (30%)",
            "slow steps 100 s (10%)",
            "a new use 1 s (<1%)",
        ]
        whole = page.locator(".segments").bounding_box()["width"]
        shares = [part.bounding_box()["width"] / whole for part in page.locator(".segments div").all()]
        assert shares == pytest.approx([0.6, 0.3, 0.1, 0], abs=0.005)
        assert page.inner_text(".segments").split("\n") == ["productive", "startup", "slow steps"]
    with opened(browser, page_of(tmp_path, time={"productive": 0}, goodput=0.0, outcome="unknown")) as page:
        assert page.locator("#facts b").all_inner_texts() == ["unknown", "0%"]
        assert not page.is_visible("#ledger")


def test_bookkeeping_is_not_drawn_and_any_other_category_is(browser, tmp_path, declare):
    declare("samples", "profile")
    declare("a novelty", "brand_new")
    with Writer(tmp_path) as writer:
        writer.step(1, 0, 9)
        _, samples = writer.span("samples", 0, 9)
        writer.span("a novelty", 0, 4)
        writer.span("undeclared", 5, 4)
    with opened(browser, page_of(tmp_path, findings=[finding("slowdown", "Slower.", span_id=samples)])) as page:
        at = dict(labels(page))
        assert list(at) == ["pid ?", "step 1", "a novelty", "undeclared"]
        assert at["step 1"]["y"] < at["a novelty"]["y"] == at["undeclared"]["y"]
        assert page.locator("#legend span").all_inner_texts() == ["step", "brand new", "other"]
        assert page.inner_text("#sampled") == ""
        assert colour_at(page, at["a novelty"]["x"] + 150, at["a novelty"]["y"]) == palette.DEFAULT.colour


def test_lanes_are_aligned_by_their_clocks_offset(browser, tmp_path):
    data_parallel(tmp_path, 9, 5, skew=lambda rank: 40 * (rank == 8))
    recorded = read(tmp_path)
    for offset, length, note in (
        (0, "42 s", "Each lane is drawn by its own host's clock."),
        (40 * 10**9, "2.2 s", "The lanes were aligned: their hosts' clocks were off by up to 40 s."),
    ):
        for process in recorded.jobs[0].processes:
            process.clock_offset = offset * (process.rank == 8)
        with opened(browser, page_of(tmp_path, recorded)) as page:
            assert (page.inner_text("#range"), page.inner_text("#sampled")) == (f"{length} from 0 s", note)
            page.keyboard.press("n")
            assert page.inner_text("#range").startswith("65 ms" if offset else "42 s")


def test_the_unfinished_step_of_all_ranks_is_one_stop(browser, tmp_path):
    for writer in data_parallel(tmp_path, 2, 3):
        writer.span(f"unfinished step rank {writer.rank}", 3, 1, {names.STEP_NUMBER: 4})
        writer.flush()
    with opened(browser, page_of(tmp_path)) as page:
        for expected in ("unfinished step", "step 3"):
            page.keyboard.press("p")
            assert page.inner_text("#step") == expected


def test_the_page_words_a_duration_as_the_terminal_does(browser, tmp_path):
    data_parallel(tmp_path, 1, 3)
    chance = random.Random(0)
    times = [10 ** chance.uniform(-7, 6) for _ in range(300)] + [0, 2.15, 2.25, 2.75, 9.95, 12.5, 13.5]
    times += [size * limit * nudge for _, size, limit in wording.UNITS for nudge in (0.9999, 1, 1.0001)]
    with opened(browser, page_of(tmp_path, findings=[finding("new", "Any.", seconds) for seconds in times])) as page:
        page.get_by_role("button", name="Show all").first.click()
        assert page.locator(".cost").all_inner_texts() == [wording.duration(round(seconds, 6)) for seconds in times]


def test_a_document_has_the_reports_style_and_runs_no_script(browser, tmp_path):
    title = "</title><b>{body}\udc80"
    (tmp_path / "page.html").write_text(html.document(title, '<h1 class="trouble">Slower {by} 5%</h1>'))
    with opened(browser, tmp_path / "page.html") as page:
        assert page.title() == wording.plain(title)
        assert page.inner_text("body") == "Slower {by} 5%"
        expect(page.locator("h1")).to_have_css("color", "rgb(180, 35, 24)")
        assert page.locator("script").count() == 0
        policy = page.locator("meta[http-equiv]").get_attribute("content")
        assert policy.startswith("default-src 'none'") and policy.endswith("script-src 'none'")


def test_the_loss_is_drawn_up_to_a_nan_which_is_marked(browser, run, tmp_path):
    script = """
    import torch
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.01)
    for step in range(80):
        optimizer.zero_grad(), (weight.square().sum() / (step != 39)).backward(), optimizer.step()
    """
    recorded = read(run(script, messages=1).directory)
    (tmp_path / "page.html").write_text(html.render(recorded, diagnose(recorded)))
    with opened(browser, tmp_path / "page.html") as page:
        expect(page.locator(".mark .what")).to_contain_text(["non finite The loss became NaN or infinite in step 40"])
        line = page.locator(".chart", has_text="Loss").locator(".line")
        points = [tuple(map(float, each.split(","))) for each in line.get_attribute("d")[1:].split("L")]
        assert (len(points), sorted(points, key=lambda point: point[1])) == (39, points)  # It falls.
        curve, mark = (
            line.evaluate("(line) => line.getBoundingClientRect().right"),
            page.locator(".track i").bounding_box(),
        )
        assert curve == pytest.approx(mark["x"], abs=8)
