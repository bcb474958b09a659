"""No hang is missed, and no innocent rank is named."""

import pytest
from hangs import SCENARIOS as HANGS
from scenario import run_all
from waits import STUCK

from otel_torch._report.read import files, recording
from otel_torch._report.result import diagnose
from otel_torch._report.show.page.data import page_data

pytestmark = pytest.mark.scenario

SCENARIOS = HANGS + STUCK


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_all(tmp_path_factory.mktemp("hangs"), SCENARIOS)


@pytest.mark.parametrize("name", [scenario.name for scenario in SCENARIOS])
def test_it_gets_its_verdict(results, name):
    result = results[name]
    assert (result.missed, result.accused) == ([], []), result.explanation()


@pytest.mark.parametrize("name", [scenario.name for scenario in SCENARIOS])
def test_the_page_draws_each_of_its_stalls(results, name):
    recorded = recording.read(files.find_files([results[name].directory]))
    diagnosis = diagnose(recorded)
    timelines = [job["timeline"] for job in page_data(recorded, diagnosis)["jobs"]]
    drawn = [hang for each in timelines for hang in each["hangs"] if each["lanes"][hang["span"][0]]["spans"]]
    assert len(drawn) == sum(len(figures["stalls"]) for figures in diagnosis.jobs)


def test_a_hang_that_never_recovers_is_costed_and_booked_to_the_jobs_end(results):
    result = results["a hang that ends in the group's timeout"]
    stall, (job,) = result.finding("stall"), result.report["jobs"]
    assert "went on" not in stall["summary"]
    assert job["time"]["stall"] == pytest.approx(stall["seconds"], abs=1.5)


def test_the_live_findings_agree_with_the_reports(results):
    assert {name: wrong for name, result in results.items() if (wrong := result.disagreements)} == {}
