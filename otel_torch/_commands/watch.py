"""`otel-torch watch`."""

from __future__ import annotations

import gc
import re
import signal
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from otel_torch._base import masking, wording
from otel_torch._base.text import Attributes, clean, clean_attributes
from otel_torch._commands import FAILED, CommandError
from otel_torch._commands.send import clients_for
from otel_torch._diagnosis import live
from otel_torch._diagnosis.finding import Finding
from otel_torch._diagnosis.model.job import Job
from otel_torch._otlp import messages
from otel_torch._otlp.build import PROTOBUF, Ids, Message
from otel_torch._otlp.client import Client
from otel_torch._otlp.refusal import Refused
from otel_torch._report.read.errors import InputError
from otel_torch._report.show import terminal
from otel_torch._report.watch import disk, journal
from otel_torch._report.watch.watcher import News, Watcher, run_of
from otel_torch._schema import names
from otel_torch._settings import endpoint

MAX_WARNINGS = 1000


def watch(folder: Path, environ: Mapping[str, str], once: bool, state: Path | None, max_size: int | None) -> int:
    """For a job that only writes files, it sends all other findings too. It prints each, and listens on no port.

    A process counts as killed when it has missed three exports of its metrics and 5 s more, which is 35 s by
    default. One that is cut off, suspended or keeps the GIL that long looks the same. While the endpoint is down,
    findings wait and no process counts as killed. A job is forgotten an hour after its last telemetry.

    The state file, `.otel-torch-watch.json` by default, keeps a restart from sending anything twice. `--max-size`,
    such as `10GB`, spares a job's own files, and those that the Collector may still be writing to.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the Collector's FILES_DIR, or the jobs' OTEL_TORCH_DIR.")
    masking.read_environment()
    gc.set_threshold(200_000)  # The model is large and lasts, and frequent collections would only walk it.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # As a container's first process, it would ignore that.
    sent, warnings = journal.Journal(state or folder / journal.NAME), _Warnings()
    watcher, sender = Watcher(folder, sent, warnings.say, once), _Sender(clients_for(environ, endpoint.SIGNALS, ()))
    failing = False
    while True:
        began = time.time()
        try:
            sender.check()
            for news in watcher.look():
                _deliver(news, sender, watcher, sent)
        except Refused as refusal:
            text = f"cannot send to {sender.address} ({refusal}); {refusal.fix}"
            if once:
                raise CommandError(text, FAILED) from None
            if not failing:
                terminal.say(f"{text}. The findings wait until it works.", "warning:", "yellow")
            failing = True
            watcher.was_cut_off()
        else:
            failing = False
            sent.caught_up(began)
            if max_size is not None:
                disk.trim(folder, max_size)
        if once:
            return 0
        time.sleep(watcher.pause)


def _deliver(news: News, sender: _Sender, watcher: Watcher, sent: journal.Journal) -> None:
    job = news.job
    if news.findings:
        sender.send_findings(job, news.findings)
        for finding in news.findings:
            watcher.delivered(job, finding)
        sent.save()
    for finding in news.findings:
        print(wording.plain_line(f"{job.service}, job {job.id}: {finding.kind}: {finding.summary}"), flush=True)
    if news.gauges:
        sender.send_gauges(job, news.gauges)


class _Warnings:
    """One for each sort of problem in a file, however often it comes."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def say(self, message: str) -> None:
        sort = re.sub(r"(line|skipped) [\d,]+", "", message)
        if sort not in self._said and len(self._said) < MAX_WARNINGS:
            self._said.add(sort)
            terminal.say(message, "warning:", "yellow")


class _Sender:
    def __init__(self, clients: dict[str, Client]) -> None:
        self._clients = clients
        self.address = next(iter(clients.values())).otlp.shown

    def check(self) -> None:
        """An empty request shows whether the jobs can be heard at all."""
        signal_name, client = next(iter(self._clients.items()))
        client.export(messages.REQUESTS[signal_name]())

    def send_findings(self, job: Job, findings: list[Finding]) -> None:
        self._send("traces", PROTOBUF.request("spans", _resource(job), (_span(each, job) for each in findings)))

    def send_gauges(self, job: Job, gauges: dict[tuple[str, str], float]) -> None:
        now = time.time_ns()
        points = (
            PROTOBUF.point({names.FINDING_KIND: kind, names.FINDING_PLACE: clean(place)}, now, now, float(seconds))
            for (kind, place), seconds in gauges.items()
        )
        metric = PROTOBUF.metric(names.FINDING_TIME, "gauge", 0, points)
        try:
            self._send("metrics", PROTOBUF.request("metrics", _resource(job), [metric]))
        except Refused as refusal:
            if not refusal.unsupported:  # Jaeger takes no metrics.
                raise

    def _send(self, signal_name: str, request: Message) -> None:
        if client := self._clients.get(signal_name):
            for piece in messages.pieces(signal_name, messages.REQUESTS[signal_name](**request)):
                if (receipt := client.export(piece)).rejected:
                    terminal.say(f"the endpoint rejected findings: {receipt.reason or 'no reason given'}")


def _resource(job: Job) -> Attributes:
    return clean_attributes(
        {
            names.SERVICE_NAME: job.service,
            names.INSTANCE_ID: f"watch-{run_of(job)}",
            names.PROCESS_ROLE: names.Role.WATCH,
            names.JOB_ID: job.id,
            names.JOB_ATTEMPT: job.attempt,
        }
    )


def _span(finding: Finding, job: Job) -> Message:
    shown, now = live.showing_span(finding, job), time.time_ns()
    has_ids = shown and re.fullmatch(r"[0-9a-f]{32}/[0-9a-f]{16}", f"{shown.trace_id}/{shown.span_id}")
    links = [Ids(int(shown.trace_id, 16), int(shown.span_id, 16))] if shown and has_ids else []
    attributes = clean_attributes(live.attributes(finding, job))
    return PROTOBUF.span(names.FINDING_SPAN.name, Ids.new(), now, now, attributes, links=links)
