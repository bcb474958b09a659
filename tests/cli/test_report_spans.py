"""What the report makes of single spans: their ids, their attributes and their kind."""

import pytest
from synthetic import Writer, encode

from otel_torch._diagnosis.model.process import category
from otel_torch._report.read import files, otlp, recording
from otel_torch._schema import names


def read(folder):
    """The spans that were kept, in order of time, and the warnings."""
    recorded = recording.read(files.find_files([folder]))
    (process,) = recorded.jobs[0].processes
    spans = [span for trace in process.traces for span in trace.spans.values()]
    return sorted(spans, key=lambda span: span.start), recorded.warnings


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        (names.CODE_FILE, encode("a.py"), "a.py"),
        (names.CODE_FILE, encode(""), ""),
        (names.CODE_FILE, encode("x" * (otlp.MAX_TEXT + 1)), "x" * otlp.MAX_TEXT),
        (names.CODE_FILE, encode(7), "7"),
        (names.CODE_LINE, encode(0), 0),
        (names.CODE_LINE, encode("7"), 7),
        (names.CODE_LINE, encode(7.0), 7),
        (names.CODE_LINE, encode(True), 1),
        (names.CODE_LINE, encode("7") | encode(8), 7),
        (names.CODE_LINE, {}, None),
        (names.CODE_LINE, None, None),
        (names.COMPILE_TIME_BEFORE_RESTART, encode(2), 2.0),
        ("not.declared", encode("7"), "7"),
        ("not.declared", encode([1, False]), (1, False)),
    ],
    ids=lambda each: repr(each)[:40],
)
def test_an_attribute_gets_its_declared_type(tmp_path, key, value, expected):
    writer = Writer(tmp_path)
    writer.span("gc", 0, 1)
    writer._spans[0]["attributes"] = [{"key": key, "value": value}]
    writer.flush()
    (span,), warnings = read(tmp_path)
    assert repr(span.attributes) == repr({} if expected is None else {key: expected})
    assert warnings == ()


def test_an_attribute_that_cannot_have_its_type_costs_only_its_span(tmp_path):
    with Writer(tmp_path) as writer:
        writer.span("gc", 0, 1, {names.CODE_LINE: "seven"})
        writer.span("gc", 1, 1, {names.CODE_LINE: 7})
    (span,), (warning,) = read(tmp_path)
    assert span.attributes == {names.CODE_LINE: 7}
    assert "skipped 1 malformed item" in warning


def test_ids_match_in_either_case(tmp_path):
    with Writer(tmp_path) as writer:
        writer.step(1, 0, 3, ids=("ab" * 16, "cd" * 8))
        writer.span("gc", 1, 1, parent=("AB" * 16, "CD" * 8))
    (step, child), _ = read(tmp_path)
    assert (child.trace_id, child.parent_id) == (step.trace_id, step.span_id) == ("ab" * 16, "cd" * 8)


def test_spans_of_one_name_are_told_apart_by_their_attributes(tmp_path):
    with Writer(tmp_path) as writer:
        writer.span("all_reduce", 0, 1, {names.COLLECTIVE_OP: "all_reduce"})
        writer.span("all_reduce", 1, 1)
        writer.span("all_reduce", 2, 1, {names.COMPILE_PHASE: "all_reduce"})
    spans, _ = read(tmp_path)
    assert list(map(category, spans)) == ["collective", "other", "phase"]
