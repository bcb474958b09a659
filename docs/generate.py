"""Writes the reference pages from what the code declares: `make docs`."""

import argparse
import inspect
import json
import re
from importlib import import_module
from pathlib import Path

import otel_torch
from otel_torch import cli
from otel_torch._base import text
from otel_torch._diagnosis.catalog import RULES
from otel_torch._diagnosis.model import estimate
from otel_torch._native.backend import MAX_KEYS
from otel_torch._schema import names, probes
from otel_torch._settings import variables
from otel_torch._signals.metrics import MAX_SERIES
from otel_torch._signals.timeline import MAX_COMPILES_PER_TRACE

DOCS = Path(__file__).parent
DEPLOY = DOCS.parent / "deploy"
NOTICE = "<!-- `make docs` writes this page from the code. Do not edit it. -->"
METRIC_KINDS = {"updown": "up-down counter"}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def code(items):
    return ", ".join(f"`{item}`" for item in items)


def meanings(header, values):
    return table(header, ((f"`{value}`", meaning) for value, meaning in values.meanings.items()))


def attribute_table(keys):
    def row(declared):
        meaning = declared.meaning + (f". One of {code(declared.values.meanings)}" if declared.values else "")
        return f"`{declared.key}`", declared.type + (f", in {declared.unit}" if declared.unit else ""), meaning

    return table(("attribute", "type", "meaning"), (row(names.ATTRIBUTES[key]) for key in keys))


def users_text():
    def keys(how_much):
        return code(sorted(key for key, each in names.ATTRIBUTES.items() if each.users_text == how_much))

    rows = (("is left out, or is `[redacted]`", keys("all")), ("loses your part of it", keys("part")))
    return table(("under `OTEL_TORCH_REDACT` it", "attribute"), rows)


def limits():
    rows = (
        ("wait counters", MAX_KEYS, "one series named `(overflow)`, with `otel.metric.overflow`"),
        ("series of any other metric", MAX_SERIES, "one series with `otel.metric.overflow`"),
        ("characters in a name", text.MAX_NAME, "cut"),
        ("characters in an attribute", text.MAX_TEXT, "cut"),
        ("characters in a stack", text.MAX_STACK, "cut"),
        ("strings in a list", text.MAX_TEXT_ITEMS, "cut"),
        ("numbers in a list", text.MAX_NUMBER_ITEMS, "cut"),
        ("compiles in a step's trace", MAX_COMPILES_PER_TRACE, "traces of their own, linked to the step"),
    )
    return table(("what", "limit", "beyond it"), ((what, f"{limit:,}", beyond) for what, limit, beyond in rows))


def telemetry():
    yield "# Telemetry"
    yield "These names are a contract: later releases add to them and rename none. Durations are in seconds."
    yield "## Resource"
    yield attribute_table(names.RESOURCE)
    yield "Job and rank are also on each span and point if your own provider owns the resource, or they are known late."
    yield "## Spans"
    yield table(
        ("span", "what it covers", "attributes"),
        ((f"`{span.name}`", span.meaning, code(span.attributes)) for span in names.SPANS),
    )
    yield "## Metrics"
    yield "Histograms have an exact count and sum, and buckets at 1, 2, 5, 10 … µs up to an hour."
    yield table(
        ("metric", "kind", "unit", "what it counts", "attributes"),
        (
            (f"`{m.name}`", METRIC_KINDS.get(m.kind, m.kind), f"`{m.unit}`", m.description, code(m.attributes))
            for m in names.METRICS
        ),
    )
    yield "## Attributes"
    yield attribute_table(key for key in sorted(names.ATTRIBUTES) if key not in names.RESOURCE)
    yield "## The table of time"
    yield "Each row of `pytorch.profile.rows` has a stage of the job, and a part of a step."
    yield meanings(("stage", "the thread was"), names.Stage)
    yield meanings(("part", "the thread was"), names.Part)
    yield "## Your text"
    yield "Only these, and a span's status, can hold text of yours. It is [masked](support.md#what-leaves-the-process)."
    yield users_text()
    yield "## Values"
    for key, attribute in sorted(names.ATTRIBUTES.items()):
        if attribute.values:
            yield f"### `{key}`"
            yield meanings(("value", "meaning"), attribute.values)
    yield "## Limits"
    yield "Where a queue is full, the loss is counted in `pytorch.telemetry.dropped`, with a [`reason`](#reason)."
    yield limits()


def findings():
    bars = (
        ("needless", estimate.NEEDLESS, "time that nobody plans on"),
        ("excessive", estimate.EXCESSIVE, "time beyond what another rank, an earlier step or a free core would take"),
        ("large", estimate.LARGE, "what every job spends some time on"),
    )
    yield "# Findings"
    yield "Each kind of trouble, and how its cost is counted. A cost is worth a finding from one of three bars."
    yield table(
        ("a cost is", "from", "it is the bar for"),
        ((f"*{name}*", f"{bar.seconds:g} s, and {bar.share:.0%} of the run", use) for name, bar, use in bars),
    )
    yield "A cost that comes from samples must also reach half of that share beyond doubt, so a short run needs more."
    for rule in RULES:
        yield f"## `{rule.kind}`"
        yield inspect.getdoc(rule.find)
        yield f"Probes needed: {code(rule.probes)}."


def function_row(name):
    function = getattr(otel_torch, name)
    parameters = (each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values())
    return f"`{name}({', '.join(map(str, parameters))})`", " ".join(function.__doc__.split())


def probe_row(probe):
    name = f"`{probe.name}`" + (f", only with `{probe.opt_in}=1`" if probe.opt_in else "")
    return name, probe.watches, probe.cost, code(probe.needs), code(probe.serves)


def configuration():
    yield "# Configuration"
    yield "## Variables"
    yield (
        "A duration is a number of seconds, or has a unit, as in `500ms`, `90s`, `5m` or `1h`. A bad value or a "
        "misspelt name gets one warning, and the default is used."
    )
    yield table(("variable", "default", "meaning"), ((f"`{name}`", *rest) for name, rest in variables.OWN.items()))
    yield "## OpenTelemetry's variables"
    yield "Those of the exporter also work for one signal, as in `OTEL_EXPORTER_OTLP_TRACES_ENDPOINT`."
    yield table(("variable", "notes"), ((code(group), notes) for group, notes in variables.STANDARD.items()))
    yield "## Functions"
    yield table(
        ("in `otel_torch`", "what it does"),
        (function_row(name) for name in otel_torch.__all__ if name != "TorchInstrumentor"),
    )
    yield "## Probes"
    yield "A probe is one source of telemetry. One that fails stops alone, and the report says what was not watched."
    yield table(
        ("probe", "what it watches", "without it", "needs", "also off when all of these are"),
        map(probe_row, probes.PROBES),
    )


def argument_row(action):
    value = action.metavar or " or ".join(action.choices or ())
    value += "..." if action.nargs == "+" else ""
    return f"`{' '.join((*action.option_strings, value)).strip()}`", action.help.replace("%%", "%")


def command():
    (commands,) = (action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction))
    yield "# The otel-torch command"
    yield (
        "`python -m otel_torch` is the same command. Only `doctor` needs torch. The exit code is 0 on success, 1 if a "
        "gate or a check failed or a server refused data, and 2 for bad arguments or unusable input. Colour follows "
        "`NO_COLOR`, and a pipe gets plain, unwrapped lines."
    )
    for name, parser in commands.choices.items():
        yield f"## {name}"
        yield parser.description
        yield table(("argument", "meaning"), (argument_row(each) for each in parser._actions if each.dest != "help"))
        if details := inspect.getdoc(getattr(import_module(f"otel_torch._commands.{name}"), name)):
            yield details


def alert_rows():
    """The comment above a rule says when it fires."""
    rules = re.findall(r"((?:^ +#.*\n)*) +- alert: (\w+)\n((?:.+\n)+)", (DEPLOY / "alerts.yaml").read_text(), re.M)
    for comment, name, body in rules:
        if not comment:
            raise ValueError(f"deploy/alerts.yaml needs a comment above {name} that says when it fires")
        fields = dict(re.findall(r"^ +(for|severity|signal): (\w+)$", body, re.M))
        signal = f', `signal="{fields["signal"]}"`' if "signal" in fields else ""
        when = " ".join(line.strip(" #") for line in comment.splitlines())
        yield f"`{name}`{signal}", fields["severity"], fields.get("for", ""), when


def alerts():
    yield "# Alerts and the dashboard"
    yield "[Collector, Jaeger and Prometheus](collector.md#alerts) says how to load them."
    yield "## Alerts"
    yield table(("alert", "severity", "must hold for", "fires when"), alert_rows())
    yield "## Dashboard"
    row, rows = "Top", []
    for panel in json.loads((DEPLOY / "grafana/dashboards/otel-torch.json").read_text())["panels"]:
        if panel["type"] == "row":
            row = panel["title"]
        else:
            rows.append((row, panel["title"], panel["description"]))
    yield table(("row", "panel", "notes"), rows)


PAGES = {f"{page.__name__}.md": page for page in (alerts, command, configuration, findings, telemetry)}


def written(name):
    return "\n\n".join((NOTICE, *PAGES[name]())) + "\n"


if __name__ == "__main__":
    for name in PAGES:
        (DOCS / name).write_text(written(name))
