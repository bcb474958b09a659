"""The form that every finding has."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from otel_torch.report import wording
from otel_torch.report.process import Process
from otel_torch.report.recording import Job

# Where two findings cost the same, as when one compile is both a stall and a recompile, the earlier kind goes first.
KINDS = ("stall", "recompile_limit", "straggler", "recompile", "slow_wait", "graph_break", "eager_fallback")

NO_SPANS = "Only the metrics show this. For the line and the reason, keep the traces too, at normal detail."

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Finding:
    kind: str
    summary: str
    seconds: float
    advice: str
    rank: int | None = None
    ranks: tuple[int, ...] | None = None
    cause: str | None = None
    function: str | None = None
    file: str | None = None
    line: int | None = None
    count: int | None = None
    after_warmup: int | None = None
    evidence: str | None = None
    job: str | None = None
    attempt: int | None = None

    @property
    def order(self) -> tuple[float, int]:
        return -round(self.seconds, 6), KINDS.index(self.kind)

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self) | {"seconds": round(self.seconds, 6)}
        return {key: value for key, value in fields.items() if value is not None}


def once_per_job(job: Job, find: Callable[[Process], Iterable[tuple[K, Finding]]]) -> Iterator[Finding]:
    """Ranks work side by side, so a trouble that several share costs what it cost the worst of them."""
    shared: dict[K, list[tuple[Finding, int | None]]] = {}
    for process in job.processes:
        for key, finding in find(process):
            shared.setdefault(key, []).append((finding, process.rank))
    for group in shared.values():
        worst, rank = max(group, key=lambda pair: pair[0].seconds)
        ranks = tuple(sorted({rank for _, rank in group if rank is not None}))
        if 0 < len(ranks) < len(job.ranks):
            worst = replace(worst, summary=f"On {wording.ranks(ranks)}: {worst.summary}", rank=rank)
        yield replace(worst, ranks=ranks or None)
