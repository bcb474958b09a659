"""The page against the declaration of the telemetry. These need no browser."""

import re

from harness import ROOT
from synthetic import data_parallel

from otel_torch._base import wording
from otel_torch._diagnosis.catalog import KINDS
from otel_torch._diagnosis.model import ledger
from otel_torch._diagnosis.model.process import BOOKKEEPING
from otel_torch._report.read import recording
from otel_torch._report.result import diagnose
from otel_torch._report.show import html, tables
from otel_torch._report.show.page import data, palette
from otel_torch._report.show.timeline import bars, facts
from otel_torch._schema import names

SCRIPTS = {path.name: path.read_text() for path in (ROOT / "otel_torch/_report/show/page/scripts").glob("*.js")}
CATEGORIES = {declared.category for declared in names.SPANS}


def test_each_kind_of_bar_that_is_drawn_has_a_style_and_each_colour_one_meaning():
    besides = {bars.SLOW_STEP, bars.SUMMED_STEPS, bars.SOME_SLOW, bars.VICTIM}
    assert set(palette.KINDS) == CATEGORIES - set(BOOKKEEPING) | besides
    of_bars = [style.colour for style in (*palette.KINDS.values(), palette.DEFAULT, palette.NOTICE, palette.WAITING)]
    same_as = {"productive": "step", "input": "dataloader", "slow_steps": bars.SLOW_STEP}
    of_uses = {use: colour for use, colour in palette.USES.items() if same_as.get(use, use) not in palette.KINDS}
    assert len({*of_bars, *of_uses.values()}) == len(of_bars) + len(of_uses)
    assert all(palette.USES[use] == palette.of(same_as.get(use, use)).colour for use in palette.USES.keys() - of_uses)
    assert set(palette.USES) >= set(ledger.USES)


def test_each_list_of_numbers_on_a_span_that_is_drawn_has_names():
    drawn = {key for declared in names.SPANS if declared.category not in BOOKKEEPING for key in declared.attributes}
    samples = {"int[]": (1, 2), "double[]": (1.0, 2.0), "string[]": ("a", "b")}
    attributes = {key: samples[kind] for key in drawn if (kind := names.ATTRIBUTES[key].type) in samples}
    assert [key for key, text in facts.facts(attributes) if text[0].isdigit()] == []
    assert dict(facts.facts(attributes))[names.STEP_LINE_SECONDS] == "a: 1 s\nb: 2 s"


def test_the_scripts_spell_out_no_attribute_category_kind_or_unit():
    spelt = {text for source in SCRIPTS.values() for text in re.findall(r'(?<!\$\()"([^"\s]+)"', source)}
    assert "ArrowLeft" in spelt
    assert spelt & {*names.ATTRIBUTES, *CATEGORIES, *KINDS, *(unit for unit, _, _ in wording.UNITS)} == set()


def test_each_script_is_in_the_page_once_and_each_measure_has_its_column(tmp_path):
    data_parallel(tmp_path, 2, 3)
    recorded = recording.read(sorted(tmp_path.glob("*.jsonl")))
    diagnosis = diagnose(recorded)
    page = html.render(recorded, diagnosis)
    assert {page.count(source.partition("\n")[0]) for source in SCRIPTS.values()} == {1}
    assert set(data.MEASURES) <= {column for table in tables.tables(diagnosis.jobs[0]) for column in table.header}
