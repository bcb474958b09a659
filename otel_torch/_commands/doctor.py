"""`otel-torch doctor`."""

from __future__ import annotations

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from rich.text import Text

from otel_torch import __version__
from otel_torch._base.text import describe_error
from otel_torch._base.wording import duration, first_line, plain
from otel_torch._commands import FAILED
from otel_torch._native import backend
from otel_torch._otlp.refusal import Refused
from otel_torch._report.show import terminal
from otel_torch._schema import names, probes
from otel_torch._settings import config as _config
from otel_torch._settings.values import shown_setting

OLDEST_TORCH = (2, 8)
TEST_SERVICE = "otel-torch-doctor"
_TRIAL_SECONDS = 300
_REINSTALL = "pip install --force-reinstall --no-deps otel-torch"
_STYLES = {"ok": "green", "note": "yellow", "fail": "bold red"}


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "note", "fail"]
    detail: str
    fix: str | None = None


def doctor(environ: Mapping[str, str], as_json: bool) -> int:
    """Run it in the job's Python environment, with the job's variables. Each check that fails comes with a fix.

    It trains a tiny compiled model in one process without a GPU, so it shows that the probes for collectives and
    devices attach, and not that they record. It sends one span, of the service `otel-torch-doctor`, and an empty
    request of metrics. Header values and passwords are hidden.
    """
    config = _config.load(environ)
    settings = _settings(config)
    out = terminal.console(sys.stdout)
    checks = []
    for check in _checks(config, environ):
        checks.append(check)
        if not as_json:
            label = (f"{check.status:5}", _STYLES[check.status])
            out.print(Text.assemble(label, (f"{check.name}: ", "bold"), plain(check.detail)), soft_wrap=True)
            if check.fix:
                out.print(Text(f"     Fix: {plain(check.fix)}"), soft_wrap=True)
    passed = all(check.status != "fail" for check in checks)
    if as_json:
        print(json.dumps({"ok": passed, "checks": list(map(asdict, checks)), "settings": settings}, indent=2))
    else:
        out.print(Text("\nSettings", "bold"))
        for name, value in settings.items():
            out.print(Text(f"     {name:28}{plain(value)}"), soft_wrap=True)
    return 0 if passed else FAILED


def _checks(config: _config.Config, environ: Mapping[str, str]) -> Iterator[Check]:
    yield Check("otel-torch", "ok", f"{__version__} on Python {platform.python_version()} ({sys.executable})")
    yield _library()
    yield from _torch(_run_trial(environ, config.device), config)
    yield from _switches(config, environ)
    if config.directory:
        yield _directory(Path(config.directory))
    for route in (config.traces, config.metrics):
        if route.otlp:
            yield _endpoint(route.otlp)


def _library() -> Check:
    try:
        backend.load()
    except (OSError, AttributeError) as error:
        fix = f"wait counters need it: install a C compiler, then run `{_REINSTALL}`"
        return Check("C library", "fail", str(error), fix)
    return Check("C library", "ok", backend.PATH)


def _run_trial(environ: Mapping[str, str], device: bool) -> dict[str, Any]:
    """In its own process, with files as its only destination, and not posing as a rank of the user's job."""
    foreign = re.compile(r"OTEL_|TORCHELASTIC_|SLURM_|(LOCAL_)?(RANK|WORLD_SIZE)$")
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        clean = {name: value for name, value in environ.items() if not foreign.match(name)}
        try:
            ended = subprocess.run(
                [sys.executable, "-m", "otel_torch._commands.trial", str(result)],
                env={**clean, "OTEL_TORCH_ENABLED": "1", "OTEL_TORCH_DIR": folder, "OTEL_TORCH_DEVICE": str(device)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TRIAL_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return {"error": f"a two-step training loop did not finish in {_TRIAL_SECONDS} s"}
        if not result.exists():
            last_words = ended.stderr.strip().rpartition("\n")[2]
            return {"error": f"a two-step training loop ended with code {ended.returncode}. {last_words}"}
        said = [line for line in ended.stderr.splitlines() if line.startswith("otel_torch:")]
        wrote = any(Path(folder).glob("*.jsonl"))
        return {**json.loads(result.read_text()), "said": said, "wrote": wrote}


def _torch(trial: dict[str, Any], config: _config.Config) -> Iterator[Check]:
    if trial.get("pth"):
        yield Check(".pth file", "ok", "OTEL_TORCH_ENABLED=1 starts the plugin")
    elif "pth" in trial:
        fix = f"run `{_REINSTALL}` (--target and PYTHONPATH do not load .pth files), or call otel_torch.instrument()"
        yield Check(".pth file", "fail", "Python does not load otel_torch.pth, so OTEL_TORCH_ENABLED does nothing", fix)
    if "torch" not in trial:
        fix = "run doctor in the job's own Python environment, where `import torch` works"
        yield Check("torch", "fail", first_line(trial["error"], 300), fix)
        return
    oldest = ".".join(map(str, OLDEST_TORCH))
    if tuple(map(int, re.findall(r"\d+", trial["torch"])[:2])) < OLDEST_TORCH:
        yield Check("torch", "fail", f"{trial['torch']} is older than {oldest}", f"upgrade torch to {oldest} or later")
    else:
        yield Check("torch", "ok", trial["torch"])
    if "probes" in trial:
        yield from _probes(trial["probes"], config)
    if "error" in trial or not trial["wrote"]:
        cause = first_line(trial.get("error") or " ".join(trial["said"]) or "it wrote no telemetry", 400)
        yield Check("trial run", "fail", cause, "run `pip check` to look for packages whose versions clash")
    else:
        yield Check("trial run", "ok", "a compiled two-step training loop wrote telemetry")


def _probes(in_trial: Mapping[str, str], config: _config.Config) -> Iterator[Check]:
    """The trial ran with every probe that is on by default or was asked for. The job's settings may switch some off."""
    faults = {name: s.removeprefix(probes.FAILED) for name, s in in_trial.items() if s.startswith(probes.FAILED)}
    states = probes.states(config.disabled_probes, faults, opted_in=config.device)
    for probe in probes.PROBES:
        name, state = f"probe {probe.name}", states[probe.name]
        if state == probes.ON:
            yield Check(name, "ok", state)
        elif state.startswith(probes.FAILED):
            fix = "mend any failure above, or upgrade otel-torch for this torch. OTEL_TORCH_DEBUG=1 shows the traceback"
            yield Check(name, "fail", f"{faults[probe.name]}, so {probe.cost}", fix)
        else:
            yield Check(name, "note", state)


def _switches(config: _config.Config, environ: Mapping[str, str]) -> Iterator[Check]:
    for problem in config.problems:
        yield Check("settings", "fail", problem, "correct or unset the variable")
    if config.sdk_disabled:
        yield Check("settings", "fail", "OTEL_SDK_DISABLED switches all telemetry off", "unset OTEL_SDK_DISABLED")
    if config.sdk_config_file:
        fix = "start the job with opentelemetry-instrument, or set the OTEL_EXPORTER_OTLP_* variables"
        yield Check("settings", "note", "the plugin's own exporter does not use OTEL_CONFIG_FILE", fix)
    value = _config.unquote(environ.get("OTEL_TORCH_ENABLED", ""))
    try:
        if not _config.parse_switch(value):
            fix = "set OTEL_TORCH_ENABLED=1 for the job, unless it uses `otel-torch run` or otel_torch.instrument()"
            yield Check("switch", "note", "OTEL_TORCH_ENABLED is not on in this shell", fix)
    except ValueError as expected:
        shown = shown_setting("OTEL_TORCH_ENABLED", value)
        yield Check("switch", "fail", f"{shown} is not {expected}", "set OTEL_TORCH_ENABLED=1")


def _directory(folder: Path) -> Check:
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        return Check("folder", "fail", f"cannot write to {folder}: {error.strerror}", "change OTEL_TORCH_DIR")
    return Check("folder", "ok", f"{folder} can be written")


def _endpoint(otlp: _config.Otlp) -> Check:
    signal, name = otlp.signal, f"{otlp.signal} endpoint"
    try:
        from otel_torch._otlp.client import Client
        from otel_torch._otlp.messages import REQUESTS

        client = Client(otlp)
    except Exception as error:  # A protobuf that does not suit the generated code can raise anything.
        return Check(name, "fail", describe_error(error), "run `pip check`, and mend protobuf's version")
    request = REQUESTS[signal]()
    if signal == "traces":
        resource = request.resource_spans.add()
        resource.resource.attributes.add(key=names.SERVICE_NAME).value.string_value = TEST_SERVICE
        now = time.time_ns()
        span = resource.scope_spans.add().spans.add(name="doctor", start_time_unix_nano=now, end_time_unix_nano=now)
        span.trace_id, span.span_id = os.urandom(16), os.urandom(8)
    try:
        with closing(client):
            receipt = client.export(request)
    except Refused as refusal:
        if refusal.unsupported and signal == "metrics":
            fix = "Jaeger takes only traces: put a Collector in front of it, or set OTEL_METRICS_EXPORTER=none"
            return Check(name, "fail", f"{otlp.shown} takes no metrics ({refusal})", fix)
        return Check(name, "fail", f"{otlp.shown}: {refusal}", refusal.fix)
    if receipt.rejected:
        return Check(name, "fail", f"{otlp.shown} rejected the test data: {receipt.reason}", "see the server's log")
    what = f"a span of the service {TEST_SERVICE}" if signal == "traces" else "an empty request"
    return Check(name, "ok", f"{otlp.shown} accepted {what}")


def _settings(config: _config.Config) -> dict[str, str]:
    return {
        "traces": _destinations(config.traces, config),
        "metrics": _destinations(config.metrics, config),
        "OTEL_SERVICE_NAME": config.service_name or "(the script's name)",
        "OTEL_METRIC_EXPORT_INTERVAL": duration(config.metric_interval),
        "OTEL_TORCH_DETAIL": config.detail,
        "OTEL_TORCH_DISABLED_PROBES": ", ".join(sorted(config.disabled_probes)) or "none",
        "OTEL_TORCH_REDACT": "on" if config.redact else "off",
        "OTEL_TORCH_JOB_ID": config.job_id or "(from the launcher)",
        "OTEL_TORCH_FILE_LIMIT": f"{config.file_limit / 1e6:g} MB",
        "OTEL_TORCH_STEP_INTERVAL": str(config.step_interval),
        "OTEL_TORCH_SLOW_WAIT": f"{config.slow_wait:g} s",
        "OTEL_TORCH_STALL_TIMEOUT": f"{config.stall_timeout:g} s",
        "OTEL_TORCH_COMPILE_LEASE": f"{config.compile_lease:g} s",
        "OTEL_TORCH_STALL_ACTION": config.stall_action,
        "OTEL_TORCH_BUSY_TIMEOUTS": str(config.busy_timeouts),
        "OTEL_TORCH_DEVICE": "on" if config.device else "off",
        "OTEL_TORCH_DEBUG": "on" if config.debug else "off",
    }


def _destinations(route: _config.Route, config: _config.Config) -> str:
    places = [f"files in {config.directory}"] if config.directory else []
    if route.otlp:
        headers = "".join(f", {name}=***" for name in route.otlp.headers)
        places.append(f"{route.otlp.shown} ({route.otlp.protocol}, timeout {route.otlp.timeout:g} s{headers})")
    places += ("the console" if name == "console" else f"the exporter {name}" for name in route.exporters)
    return " and ".join(places) or "nowhere"
