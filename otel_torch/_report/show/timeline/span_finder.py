"""The span that each finding leads to."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from otel_torch._diagnosis.finding import Finding
from otel_torch._diagnosis.model.process import ROUTINE, STEP, Process, category
from otel_torch._diagnosis.model.telemetry import Span
from otel_torch._schema import names

# The causes and kinds that go by another name than the category of their spans.
_CATEGORY_OF = {"input": names.DATALOADER_SPAN.category, "compute": STEP, "crash": names.EXIT_SPAN.category}


class _Candidate(NamedTuple):
    span: Span
    rank: int | None
    category: str


class SpanFinder:
    """One job's spans, searched for those that stand for its findings."""

    def __init__(self, spans: dict[Process, dict[str, Span]]) -> None:
        self._spans = spans

    @cached_property
    def _by_id(self) -> dict[str, _Candidate]:
        return {
            span_id: _Candidate(span, process.rank, category(span))
            for process, spans in self._spans.items()
            for span_id, span in spans.items()
        }

    @cached_property
    def _by_place(self) -> dict[tuple[str | None, int | None], list[_Candidate]]:
        places: dict[tuple[str | None, int | None], list[_Candidate]] = {}
        for candidate in self._by_id.values():
            get = candidate.span.attributes.get
            places.setdefault((get(names.CODE_FILE), get(names.CODE_LINE)), []).append(candidate)
        return places

    def span_of(self, finding: Finding) -> Span | None:
        """The span that the rule named, or else the one that agrees best with what the finding says."""
        if finding.span_id in self._by_id:
            return self._by_id[finding.span_id].span
        candidates = self._candidates(finding)
        if not candidates:
            return None
        scores = [_agreement(finding, candidate.span) for candidate in candidates]
        top = max(scores)
        best = [candidate for candidate, score in zip(candidates, scores, strict=True) if score == top]
        best.sort(key=lambda candidate: -candidate.span.seconds)
        # A rank that is late step after step is shown by a usual one of its spans.
        usual = finding.rank is not None and best[0].category in ROUTINE
        return best[len(best) // 2 if usual else 0].span

    def _candidates(self, finding: Finding) -> list[_Candidate]:
        """Spans at the finding's line, or else spans of its category that are not known to be at another line."""
        if finding.file and (here := _on_its_ranks(finding, self._by_place.get((finding.file, finding.line), ()))):
            return _of_its_category(finding, here) or here
        elsewhere = self._by_place.get((None, None), ()) if finding.file else self._by_id.values()
        candidates = _of_its_category(finding, _on_its_ranks(finding, elsewhere))
        # With no line to go by, a finding that names a function or a counter needs a span that says the same.
        if "`" in finding.summary and finding.kind not in _CATEGORY_OF:
            return [each for each in candidates if any(_agreement(finding, each.span))]
        return candidates


def _on_its_ranks(finding: Finding, candidates: Iterable[_Candidate]) -> list[_Candidate]:
    ranks = {finding.rank} if finding.rank is not None else set(finding.ranks or ())
    return [each for each in candidates if not ranks or each.rank in ranks]


def _of_its_category(finding: Finding, candidates: list[_Candidate]) -> list[_Candidate]:
    """A cause is the name of a category, as `gc` is, or a kind holds one, as `recompile` and `slow_wait` do."""
    cause, kind = (_CATEGORY_OF.get(name, name) for name in (finding.cause or "", finding.kind))
    by_cause = [each for each in candidates if each.category == cause]
    return by_cause or [each for each in candidates if each.category in kind]


def _agreement(finding: Finding, span: Span) -> tuple[bool, int, int]:
    """What tells apart findings at one line: an outcome such as `recompile_limit`, torch's reason, and names."""
    texts = [value for value in span.attributes.values() if isinstance(value, str) and value]
    evidence = [line.strip() for line in (finding.evidence or "").splitlines() if line.strip()]
    return (
        finding.kind in texts,
        sum(any(line in text for text in texts) for line in evidence),
        sum(text in finding.summary for text in (f"`{span.name.rpartition(' ')[2]}`", *texts) if len(text) > 3),
    )
