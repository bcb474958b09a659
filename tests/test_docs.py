"""The docs against the code."""

import re
import runpy

import pytest
from harness import ROOT

from otel_torch._schema import names as _names
from otel_torch._settings import config as _config

SOURCES = sorted((ROOT / "otel_torch").rglob("*.py"))
DOCS = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOR_DEVELOPERS = ("architecture.md", "testing.md")


@pytest.fixture(scope="module")
def generated():
    generate = runpy.run_path(str(ROOT / "docs/generate.py"))
    return {name: generate["written"](name) for name in generate["PAGES"]}


def test_the_generated_pages_are_current(generated):
    assert [name for name, text in generated.items() if (ROOT / "docs" / name).read_text() != text] == [], "`make docs`"


def test_the_pages_for_users_have_under_12000_words(generated):
    words = {
        page.name: len(page.read_text().split()) for page in DOCS if page.name not in (*generated, *FOR_DEVELOPERS)
    }
    assert sum(words.values()) < 12_000, words


def test_the_reference_lists_exactly_the_codes_variables():
    table = (ROOT / "docs/configuration.md").read_text()
    assert re.findall(r"^\| `(OTEL_TORCH_\w+)` \|", table, re.M) == list(_config.VARIABLES)
    mentioned = {name for path in (*DOCS, *SOURCES) for name in re.findall(r"OTEL_TORCH_[A-Z_]+", path.read_text())}
    assert mentioned == set(_config.VARIABLES)


def test_the_documented_defaults_are_the_real_ones():
    rows = re.findall(r"^\| `(OTEL_TORCH_\w+)` \| `(\w+)` \|", (ROOT / "docs/configuration.md").read_text(), re.M)
    assert len(rows) >= 7
    assert _config.load(dict(rows)) == _config.load({})


def test_the_reference_lists_exactly_the_codes_telemetry():
    documented = set(
        re.findall(
            r"`((?:pytorch|code|error|otel|service|host|process|exception|hw|cpu)\.[a-z_.]+)`",
            (ROOT / "docs/telemetry.md").read_text(),
        )
    )
    values = _names.ATTRIBUTES
    assert documented == {value for value in values if "." in value} | {metric.name for metric in _names.METRICS}


def test_the_reference_lists_every_reason_for_a_drop():
    reasons = set(_names.Drop.meanings)
    assert len(reasons) > 8
    assert reasons <= set(re.findall(r"`(\w+)`", (ROOT / "docs/telemetry.md").read_text()))


def test_the_reference_lists_every_alert(generated):
    alerts = re.findall(r"- alert: (\w+)", (ROOT / "deploy/alerts.yaml").read_text())
    assert len(alerts) > 20
    assert re.findall(r"^\| `(Torch\w+)`", generated["alerts.md"], re.M) == alerts


def test_the_demos_lines_in_the_docs_are_those_of_the_script():
    script = (ROOT / "examples/train.py").read_text().splitlines()
    shown = re.findall(r"at examples/train\.py:(\d+)", (ROOT / "docs/first-run.md").read_text())
    assert [script[int(number) - 1].strip().partition("(")[0] for number in shown] == ["def forward", "time.sleep"]


def test_the_readme_leads_to_every_page_and_every_picture_is_shown():
    readme, everything = (ROOT / "README.md").read_text(), "".join(page.read_text() for page in DOCS)
    assert [page.name for page in DOCS[1:] if f"docs/{page.name}" not in readme] == []
    assert [image.name for image in (ROOT / "docs/images").iterdir() if f"images/{image.name}" not in everything] == []


@pytest.mark.parametrize("page", [*DOCS, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    for target, anchor in links:
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
