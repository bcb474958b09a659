"""The `otel-torch` command: its arguments, and which module does the work."""

from __future__ import annotations

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from otel_torch import __version__
from otel_torch._commands import CANNOT_START, CommandError
from otel_torch._diagnosis.catalog import KINDS
from otel_torch._report.read.errors import InputError
from otel_torch._report.show.terminal import say
from otel_torch._settings import config as _config
from otel_torch._settings.values import parse_size


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    arguments = _parser().parse_args(argv)
    try:
        status = _dispatch(arguments)
        sys.stdout.flush()
        return status
    except (InputError, CommandError) as error:
        say(str(error), style="bold red")
        return error.status if isinstance(error, CommandError) else CANNOT_START
    except MemoryError:  # Python's own exit code would be 1, which a gate reads as a finding.
        say("there is not enough memory for this input", style="bold red")
        return CANNOT_START
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _dispatch(arguments: argparse.Namespace) -> int:
    # Imported here, so that `report` and `run` work where protobuf or the SDK is broken.
    if arguments.name == "send":
        from otel_torch._commands.send import send

        return send(arguments.paths, _environment(arguments), arguments.only)
    if arguments.name == "watch":
        from otel_torch._commands.watch import watch

        return watch(arguments.folder, _environment(arguments), arguments.once, arguments.state, arguments.max_size)
    if arguments.name == "doctor":
        from otel_torch._commands.doctor import doctor

        return doctor(_environment(arguments), arguments.json)

    if arguments.name == "status":
        from otel_torch._commands.status import status

        return status(arguments.folder, arguments.json, arguments.watch)
    if arguments.name == "retry":
        from otel_torch._commands.retry import retry

        return retry(arguments.paths, arguments.job)
    if arguments.name == "compare":
        from otel_torch._commands.compare import compare

        return compare(arguments.before, arguments.after, arguments.json, arguments.html, arguments.max_slowdown)

    from otel_torch._commands.report import Output, report

    output = Output(
        json=getattr(arguments, "json", False),
        html=arguments.html,
        everything=arguments.all,
        fail_on=frozenset(arguments.fail_on),
        accept=arguments.accept,
        stacks=arguments.stacks,
        perfetto=arguments.perfetto,
    )
    if arguments.name == "report":
        return report(arguments.paths, output, job_id=arguments.job)
    from otel_torch._commands.run import run

    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    return run(command, arguments.dir, output)


def _environment(arguments: argparse.Namespace) -> dict[str, str]:
    """The environment, in which each flag replaces the general variable and those of single signals."""
    environ = dict(os.environ)
    for setting, value in (("ENDPOINT", arguments.endpoint), ("PROTOCOL", arguments.protocol)):
        if value is not None:
            environ[f"OTEL_EXPORTER_OTLP_{setting}"] = value
            for signal in ("TRACES", "METRICS"):
                environ.pop(f"OTEL_EXPORTER_OTLP_{signal}_{setting}", None)
    return environ


def _url(text: str) -> str:
    """An unset shell variable must not send the data to the default address instead."""
    route = _config.load({"OTEL_EXPORTER_OTLP_ENDPOINT": text}).traces
    if not _config.unquote(text) or route.otlp is None:
        raise argparse.ArgumentTypeError("not a URL such as http://host:4318")
    return text


def _kinds(text: str) -> list[str]:
    kinds = text.lower().replace(",", " ").replace("-", "_").split()
    if not kinds or any(kind not in (*KINDS, "any") for kind in kinds):
        raise argparse.ArgumentTypeError(f"{text!r} is not `any` or a comma list of {', '.join(KINDS)}")
    return kinds


def _size(text: str) -> int:
    try:
        return parse_size(text.strip())
    except ValueError as expected:
        raise argparse.ArgumentTypeError(f"{text!r} is not {expected}") from None


def _percentage(text: str) -> float:
    """The sign is required, since a bare 0.05 could mean 5% or 0.05%."""
    if not (match := re.fullmatch(r"(\d+(?:[.,]\d+)?)\s*%", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage such as 5%")
    return float(match[1].replace(",", ".")) / 100


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="otel-torch", description="What PyTorch compiles and why, what it waits for, and which rank is late."
    )
    parser.add_argument("--version", action="version", version=f"otel-torch {__version__}")
    commands = parser.add_subparsers(
        dest="name", required=True, metavar="{run,report,retry,status,compare,watch,send,doctor}"
    )

    def command(name: str, purpose: str, usage: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", usage=usage)

    run = command("run", "run a command with the plugin on, then print its report", "%(prog)s [options] -- COMMAND ...")
    report = command("report", "print the diagnosis of a recorded run")
    retry = command("retry", "exit with 0 if a failed job is worth starting again, and print the hosts to leave out")
    status = command("status", "show what each rank of a running job is doing now")
    compare = command("compare", "show what changed between two recorded runs")
    watch = command("watch", "follow a folder, and send the findings that need all ranks or a dead one")
    send = command("send", "replay a recorded run to an OTLP endpoint")
    doctor = command("doctor", "check the installation, the settings and the endpoint")

    run.add_argument(
        "--dir", type=Path, help="where to write (default: OTEL_TORCH_DIR, else a new folder in ./otel-torch-runs)"
    )
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: python train.py")
    for each in (report, retry, send):
        each.add_argument("paths", nargs="+", type=Path, metavar="DIR", help="a folder of telemetry, or files")
    for each in (report, status, compare, doctor):
        each.add_argument("--json", action="store_true", help="print JSON, for programs")
    for each in (run, report):
        each.add_argument("--html", type=Path, metavar="FILE", help="also write a self-contained page with a timeline")
        each.add_argument("--all", action="store_true", help="print every finding and table row")
        each.add_argument(
            "--fail-on",
            type=_kinds,
            action="extend",
            default=[],
            metavar="KINDS",
            help=f"exit with 1 on a finding of these kinds: any, or a comma list of {', '.join(KINDS)}",
        )
        each.add_argument("--accept", type=Path, metavar="FILE", help="a list of known findings, which fail no gate")
        each.add_argument("--stacks", type=Path, metavar="FILE", help="also write the sampled stacks, for speedscope")
        each.add_argument(
            "--perfetto",
            type=Path,
            metavar="FILE",
            help="also write the timeline as a JSON trace that Perfetto opens: each rank's spans, the findings, and "
            "counters for step duration, memory and loss",
        )
    status.add_argument("folder", type=Path, metavar="DIR", help="the job's OTEL_TORCH_DIR")
    status.add_argument("--watch", action="store_true", help="show it again each second, until Ctrl-C")
    for name in ("before", "after"):
        compare.add_argument(name, type=Path, metavar=name.upper(), help="a folder of telemetry")
    compare.add_argument("--html", type=Path, metavar="FILE", help="also write a self-contained page")
    compare.add_argument(
        "--max-slowdown",
        type=_percentage,
        metavar="PERCENT",
        help="exit with 1 if a step takes more than so much longer, as in 5%%",
    )
    for each in (report, retry):
        each.add_argument("--job", metavar="ID", help="only this job, from a folder of many")
    watch.add_argument(
        "folder", type=Path, metavar="DIR", help="the Collector's FILES_DIR, or the jobs' OTEL_TORCH_DIR"
    )
    watch.add_argument("--once", action="store_true", help="send what there is now, and exit")
    watch.add_argument("--state", type=Path, metavar="FILE", help="where to note what was sent (default: in DIR)")
    watch.add_argument("--max-size", type=_size, metavar="SIZE", help="delete the Collector's oldest files beyond this")
    for each in (watch, send, doctor):
        each.add_argument("--endpoint", type=_url, metavar="URL", help="default: OTEL_EXPORTER_OTLP_ENDPOINT")
        each.add_argument(
            "--protocol", choices=(_config.HTTP, _config.GRPC), help="default: OTEL_EXPORTER_OTLP_PROTOCOL"
        )
    send.add_argument("--only", choices=("traces", "metrics"), help="send one signal")
    return parser
