"""A program that was written against the report of 0.1 keeps working."""

import pytest
from harness import ROOT

from otel_torch.report import guards, wording
from otel_torch.report.diagnosis import diagnose
from otel_torch.report.files import find_files
from otel_torch.report.findings import compiles, stalls, stragglers, waits
from otel_torch.report.recording import read


@pytest.fixture(scope="module")
def recording():
    return read(find_files([ROOT / "tests/stored/0.1"]))


def test_the_rules_can_be_called_one_by_one_and_their_findings_sorted(recording):
    found = [
        finding
        for job in recording.jobs
        for finding in (*compiles.find(job), *stragglers.find(job, stalls=list(stalls.find(job))), *waits.find(job))
    ]
    summaries = [finding.summary for finding in sorted(found, key=lambda finding: finding.order)]
    assert len(summaries) >= 3
    assert summaries == [finding.summary for finding in diagnose(recording).findings]


def test_the_words_of_a_finding_can_be_had_without_one():
    assert (wording.duration(90), wording.ranks([0, 1, 2, 5])) == ("90 s", "ranks 0-2, 5")
    assert waits.short_name("pytorch.wait_counter.my.wait") == "my.wait"
    assert "maybe_mark_dynamic(x, 1)" in guards.Change("shape", "x", 1).advice


def test_the_kinds_can_be_imported_beside_the_finding():
    from otel_torch.report.findings.finding import KINDS

    assert {"stall", "recompile", "crash"} <= set(KINDS)
