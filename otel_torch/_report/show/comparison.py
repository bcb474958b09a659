"""What changed between two runs, in a terminal and as a page."""

from __future__ import annotations

import re
from collections.abc import Iterator
from html import escape

from rich.console import Console
from rich.text import Text

from otel_torch._base import wording
from otel_torch._base.wording import duration, plain
from otel_torch._report.compare import Json
from otel_torch._report.show import html, terminal
from otel_torch._report.show.tables import OF_TRAINING, TextTable, place

_MEASURES = {
    "first_step": ("time to the first step", duration),
    "usual_step": ("usual step", duration),
    "mean_step": ("mean step", duration),
    "p99_step": ("99th percentile of steps", duration),
    "longest_step": ("longest step", duration),
    "goodput": ("goodput", "{:.0%}".format),
    "memory": ("peak memory", wording.size),
    **OF_TRAINING,
}
_COLUMNS = ("before", "after", "change")
_FINDINGS = {"came": "New findings", "went": "Findings that went"}
_SAME = "same"
_CODE = re.compile(r"`([^`\n]+)`")


def crashed(result: Json) -> bool:
    return result["after"]["outcome"] in ("failed", "killed")


def verdict(result: Json) -> str:
    ended = "was killed" if result["after"]["outcome"] == "killed" else "failed"
    return f"The second run {ended}. " * crashed(result) + _of_the_steps(result)


def _is_noise(result: Json) -> bool:
    return bool(abs(result["slowdown"]) <= max(result["noise"], 0.005))


def _of_the_steps(result: Json) -> str:
    slowdown, step = result["slowdown"], result["measures"]["mean_step"]
    if slowdown is None:
        return "The steps cannot be compared: each run needs at least two."
    times = f"{duration(step['before'])} before, and {duration(step['after'])} after"
    if _is_noise(result):
        return f"A step takes the same time, within the noise of {result['noise']:.1%}: {times}."
    text = f"A step takes {abs(slowdown):.0%} {'more' if slowdown > 0 else 'less'} time: {times}."
    line = next((row for row in result["lines"] if (row["after"] > row["before"]) == (slowdown > 0)), None)
    return text + (f" The largest change is at {place(line['file'], line['line'])}." if line else "")


def _change(before: float | None, after: float | None) -> str:
    if after is None:
        return "-"
    if not before:
        return "new" if after else "-" if before is None else _SAME
    percent = round(100 * (after - before) / abs(before))
    return "gone" if not after else f"{percent:+,}%" if percent else _SAME


def _difference(before: float | None, after: float | None) -> str:
    """A loss can be near zero, or below it, where a percentage says nothing."""
    if before is None or after is None:
        return "-"
    return _SAME if f"{before:.4g}" == f"{after:.4g}" else f"{after - before:+.3g}"


def _points(before: float, after: float) -> str:
    """Of the percentages as they are shown."""
    points = round(100 * after) - round(100 * before)
    return f"{'+' if points > 0 else '-'}{wording.counted(abs(points), 'point')}" if points else _SAME


def _tables(result: Json) -> Iterator[TextTable]:
    rows = []
    for key, (label, show) in _MEASURES.items():
        before, after = result["measures"][key].values()
        if before is not None or after is not None:
            change = (_points if key == "goodput" else _difference if key == "loss" else _change)(before, after)
            rows.append((label, *("-" if value is None else show(value) for value in (before, after)), change))
    yield TextTable("Figures", ("", *_COLUMNS), rows)
    if result["lines"]:
        labelled = ((f"{place(row['file'], row['line'])} in {row['function']}", row) for row in result["lines"])
        yield TextTable(
            "Lines that gained or lost time, in each step", ("line", *_COLUMNS), [_times(*pair) for pair in labelled]
        )
    uses = [_times(use.replace("_", " "), row) for use, row in result["time"].items() if max(row.values()) >= 0.001]
    steps = f"{result['before']['steps']:,} steps before, {result['after']['steps']:,} after"
    yield TextTable(f"Where the time went ({steps})", ("use", *_COLUMNS), uses)


def _times(label: str, row: Json) -> tuple[str, ...]:
    return label, duration(row["before"]), duration(row["after"]), _change(row["before"], row["after"])


def _place_of(finding: Json) -> str:
    return place(finding.get("file"), finding.get("line"))


def show(result: Json, out: Console) -> None:
    out.print(Text(plain(result["verdict"]), "bold"))
    for warning in result["warnings"]:
        out.print(Text.assemble(("warning: ", "yellow"), plain(warning)))
    for table in _tables(result):
        terminal.show_table(out, table, limit=None)
    for key, title in _FINDINGS.items():
        # Here a kind is spelt as `--fail-on` takes it.
        if rows := [(each["kind"], f"{each['summary']} {_place_of(each)}") for each in result["findings"][key]]:
            terminal.show_table(out, TextTable(title, (), list(rows)), limit=None)


def page(result: Json) -> str:
    parts = [
        '<p class="brand">otel-torch compare</p>',
        f'<h1 class="{_state(result)}">{_prose(result["verdict"])}</h1>',
        '<ul id="warnings">',
        *(f"<li>Warning: {_prose(each)}</li>" for each in result["warnings"]),
        "</ul>",
    ]
    for key, title in _FINDINGS.items():
        if findings := result["findings"][key]:
            cards = "".join(_card(finding, is_new=key == "came") for finding in findings)
            parts.append(f'<h2 class="above">{title}</h2><ol class="findings">{cards}</ol>')
    parts += ['<div id="tables">', *map(_section, _tables(result)), "</div>"]
    return html.document(f"{result['after']['service']}: before and after", "\n".join(parts))


def _state(result: Json) -> str:
    """As on the page of a report, red is trouble and green is health."""
    if crashed(result):
        return "trouble"
    if result["slowdown"] is None:
        return "incomplete"
    return "" if _is_noise(result) else "trouble" if result["slowdown"] > 0 else "healthy"


def _card(finding: Json, is_new: bool) -> str:
    cost = f'<div class="cost{"" if is_new else " healthy"}">{duration(finding["seconds"])}</div>'
    kind = f'<div class="small">{_text(finding["kind"].replace("_", " "))}</div>'
    text = f'<h3>{_prose(finding["summary"])}</h3><p class="place">{_text(_place_of(finding))}</p>'
    advice = f"<p>{_prose(finding['advice'])}</p>" if is_new else ""
    return f"<li><div>{cost}{kind}</div><div>{text}{advice}</div></li>"


def _section(table: TextTable) -> str:
    def row(tag: str, cells: tuple[str, ...]) -> str:
        return f"<tr>{''.join(f'<{tag}>{_text(cell)}</{tag}>' for cell in cells)}</tr>"

    rows = row("th", table.header) + "".join(row("td", cells) for cells in table.rows)
    return f'<section><h2>{_text(table.title)}</h2><table class="figures">{rows}</table></section>'


def _text(text: str) -> str:
    return escape(plain(text))


def _prose(text: str) -> str:
    return _CODE.sub(r"<code>\1</code>", _text(text))
