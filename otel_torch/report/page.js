"use strict";
// Text from the job reaches the page only as text nodes and canvas text, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);

const COLOURS = {
  startup: "#b9c2d0", step: "#a5b4cb", setup: "#7fcfc0", dataloader: "#7cc98a", compile: "#f5a951", phase: "#f8d3a0",
  graph_break: "#d6409f", collective: "#78b0f2", wait: "#bfa0f0", gc: "#d9c84f", stall: "#f27a72", recovered: "#f7c1bd",
  other: "#cccccc",
};
const GUTTER = 76;
const SHOWN_FINDINGS = 5;
const SHOWN_HISTOGRAMS = 10;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

function button(label, action) {
  const node = element("button", "", label);
  node.addEventListener("click", action);
  return node;
}

function prose(text) {
  return text.split("`").map((part, index) => (index % 2 ? element("code", "", part) : part));
}

function fill(parent, items, limit, make, noun) {
  parent.replaceChildren(...items.slice(0, limit).map(make));
  if (items.length <= limit) return;
  const more = button(`Show all ${items.length} ${noun}`, () => {
    parent.replaceChildren();
    for (const item of items) parent.append(make(item));
  });
  parent.append(element("p", "", more));
}

function duration(seconds) {
  const [size, unit] = [[3600, "h"], [60, "min"], [1, "s"], [1e-3, "ms"]].find(([s]) => seconds >= s) ?? [1e-6, "µs"];
  return seconds ? `${Number((seconds / size).toPrecision(3))} ${unit}` : "0 s";
}

class Timeline {
  constructor() {
    this.canvas = $("lanes");
    this.scroller = $("scroller");
    this.listen();
  }

  load(job) {
    this.lanes = job.lanes.map((lane) => ({ ...lane, spans: lane.spans.map((packed) => this.unpack(packed, lane)) }));
    this.spans = this.lanes.flatMap((lane) => lane.spans);
    this.total = this.spans.reduce((end, span) => Math.max(end, span.end), 1e-3);
    const usedRows = [...new Set(this.spans.map((span) => span.row))].sort();
    for (const span of this.spans) span.row = usedRows.indexOf(span.row);
    this.rowHeight = this.lanes.length > 64 ? 5 : this.lanes.length > 8 ? 10 : 18;
    this.laneHeight = Math.max(14, usedRows.length * this.rowHeight + (this.rowHeight > 5 ? 8 : 2));
    const steps = new Map();
    for (const span of this.spans.filter((span) => span.category === "step")) {
      const number = Number(this.attributes(span).get("pytorch.step.number") ?? Infinity);
      const [start, end] = steps.get(number) ?? [Infinity, 0];
      steps.set(number, [Math.min(start, span.start), Math.max(end, span.end)]);
    }
    this.steps = [...steps.values()].sort((a, b) => a[0] - b[0]);
    this.stepIndex = -1;
    $("previous").hidden = $("next").hidden = !this.steps.length;
    $("rank").hidden = this.lanes.length <= 8;
    $("spacer").style.height = `${this.lanes.length * this.laneHeight}px`;
    const present = new Set(this.spans.map((span) => span.category));
    $("legend").replaceChildren(...Object.keys(COLOURS).filter((name) => present.has(name)).map((name) => {
      const swatch = element("i");
      swatch.style.background = COLOURS[name];
      return element("span", "", swatch, name.replace("_", " "), " ");
    }));
    $("sampled").textContent = [
      this.spans.length < job.spans &&
        `Showing ${this.spans.length.toLocaleString()} of ${job.spans.toLocaleString()} spans: the longest, and a sample of whole steps.`,
      this.steps.length && "Gaps are steps that were not kept as traces.",
      new Set(this.lanes.map((lane) => lane.host)).size > 1 && "Each lane is drawn by its own host's clock.",
    ].filter(Boolean).join(" ");
    this.scroller.scrollTop = 0;
    this.select(null);
    this.show(0, this.total);
  }

  unpack(packed, lane) {
    const [start, length, row, error, category, name] = packed;
    return {
      start: start / 1e6, end: (start + length) / 1e6, row, error, packed, lane,
      category: data.strings[category], name: data.strings[name],
    };
  }

  attributes(span) {
    const pairs = new Map();
    for (let i = 6; i < span.packed.length; i += 2) pairs.set(data.strings[span.packed[i]], data.strings[span.packed[i + 1]]);
    return pairs;
  }

  show(from, to) {
    const width = Math.min(Math.max(to - from, 2e-5), this.total);
    this.from = Math.min(Math.max(from, 0), this.total - width);
    this.to = this.from + width;
    $("range").textContent = `${duration(width)} from ${duration(this.from)}`;
    this.redraw();
  }

  frame(start, end) {
    const margin = Math.max((end - start) * 0.15, 2e-4);
    this.show(start - margin, end + margin);
  }

  zoom(factor, around = (this.from + this.to) / 2) {
    this.show(around - (around - this.from) * factor, around + (this.to - around) * factor);
  }

  pan(share) {
    const shift = (this.to - this.from) * share;
    this.show(this.from + shift, this.to + shift);
  }

  step(direction) {
    if (!this.steps.length) return;
    this.stepIndex = Math.min(Math.max(this.stepIndex + direction, 0), this.steps.length - 1);
    this.frame(...this.steps[this.stepIndex]);
  }

  goToRank(rank) {
    const index = this.lanes.findIndex((lane) => lane.rank === rank);
    if (index >= 0) this.scroller.scrollTop = (index + 0.5) * this.laneHeight - this.scroller.clientHeight / 2;
    this.markedRank = rank;
    this.redraw();
  }

  // Goes to the longest span that can stand for a finding; for a straggler, to one of its steps.
  reveal(finding) {
    const category = {
      stall: "stall", graph_break: "graph_break", slow_wait: finding.cause === "input" ? "dataloader" : "wait",
      straggler: { input: "dataloader", compute: "step" }[finding.cause] ?? finding.cause,
    }[finding.kind] ?? "compile";
    const wanted = {
      "code.file.path": finding.file,
      "code.line.number": finding.line,
      "pytorch.compile.outcome": finding.kind === "recompile_limit" ? "recompile_limit" : undefined,
    };
    const fits = this.spans.filter((span) => {
      const otherRank = finding.kind !== "stall" && finding.rank !== undefined && span.lane.rank !== finding.rank;
      if (span.category !== category || otherRank) return false;
      const attributes = this.attributes(span);
      if (finding.kind === "recompile" && !attributes.has("pytorch.compile.recompile_reason")) return false;
      return Object.entries(wanted).every(([key, value]) => value === undefined || attributes.get(key) === String(value));
    }).sort((a, b) => (b.end - b.start) - (a.end - a.start));
    const span = fits[finding.kind === "straggler" && category !== "compile" ? fits.length >> 1 : 0];
    if (span) {
      const around = this.lanes.find((lane) => lane.label === span.lane.label).spans
        .findLast((s) => s !== span && ["step", "compile"].includes(s.category) && s.start <= span.start && s.end >= span.end);
      this.select(span);
      this.frame((around ?? span).start, (around ?? span).end);
    }
    this.goToRank(finding.rank ?? span?.lane.rank);
  }

  select(span) {
    this.selected = span;
    if (span) {
      const list = element("dl");
      for (const [key, value] of this.attributes(span)) list.append(element("dt", "", key), element("dd", "", value));
      const where = span.lane.host ? `${span.lane.label} on ${span.lane.host}` : span.lane.label;
      $("details").replaceChildren(
        element("h3", span.error ? "trouble" : "", span.name),
        element("p", "", `${duration(span.end - span.start)} at ${duration(span.start)}, ${where}`),
        list,
      );
    } else {
      $("details").replaceChildren(element("p", "small",
        "Click a span for its details, and double-click to zoom to it. Drag to pan. Ctrl and the wheel, a pinch, " +
        "or + and − zoom; n and p go from step to step."));
    }
    this.redraw();
  }

  get scale() { return (this.scroller.clientWidth - GUTTER) / (this.to - this.from); }
  timeAt(x) { return this.from + (x - GUTTER) / this.scale; }

  // A span too short to see is drawn two pixels wide.
  box(span, scale) {
    const left = Math.max(GUTTER, GUTTER + (span.start - this.from) * scale);
    return [left, Math.max(2, GUTTER + (Math.min(span.end, this.to) - this.from) * scale - left)];
  }

  spanAt(event) {
    const y = event.offsetY + this.scroller.scrollTop, scale = this.scale;
    const row = Math.floor((y % this.laneHeight - this.padding) / this.rowHeight);
    return this.lanes[Math.floor(y / this.laneHeight)]?.spans.findLast((span) => {
      if (span.row !== row || span.end < this.from || span.start > this.to) return false;
      const [left, width] = this.box(span, scale);
      return event.offsetX >= left - 2 && event.offsetX <= left + width + 2;
    });
  }

  get padding() { return this.rowHeight > 5 ? 4 : 1; }

  redraw() {
    this.pending ??= requestAnimationFrame(() => {
      this.pending = null;
      this.drawAxis();
      this.drawLanes();
    });
  }

  surface(canvas, height) {
    const width = this.scroller.clientWidth, ratio = window.devicePixelRatio;
    Object.assign(canvas, { width: width * ratio, height: height * ratio });
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
    const pen = canvas.getContext("2d"), style = getComputedStyle(document.body);
    pen.scale(ratio, ratio);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "middle";
    return [pen, (name) => style.getPropertyValue(name)];
  }

  drawAxis() {
    const [pen, colour] = this.surface($("axis"), 20), scale = this.scale;
    const power = 10 ** Math.floor(Math.log10(100 / scale));
    const tick = [1, 2, 5, 10].map((m) => m * power).find((size) => size * scale >= 100);
    const digits = Math.min(7, Math.max(0, -Math.floor(Math.log10(tick))));
    pen.fillStyle = colour("--faint");
    for (let n = Math.ceil(this.from / tick), left = 100; n * tick < this.to && left--; n++) {
      const x = GUTTER + (n * tick - this.from) * scale;
      pen.fillRect(x, 6, 1, 14);
      pen.fillText(`${(n * tick).toFixed(digits)} s`, x + 4, 11);
    }
  }

  // Only the lanes in view are drawn, so the cost does not grow with the number of ranks.
  drawLanes() {
    const height = this.scroller.clientHeight, top = this.scroller.scrollTop, scale = this.scale;
    const [pen, colour] = this.surface(this.canvas, height);
    const last = Math.min(this.lanes.length, Math.ceil((top + height) / this.laneHeight));
    for (let index = Math.floor(top / this.laneHeight); index < last; index++) {
      const lane = this.lanes[index], y = index * this.laneHeight - top, marked = lane.rank === this.markedRank;
      pen.fillStyle = colour(index % 2 ? "--stripe" : "--card");
      pen.fillRect(0, y, this.scroller.clientWidth, this.laneHeight);
      pen.fillStyle = colour(marked ? "--trouble" : "--ink");
      pen.fillText(marked ? `▸ ${lane.label}` : lane.label, 4, y + this.padding + Math.max(6, this.rowHeight / 2), GUTTER - 8);
      for (const span of lane.spans) {
        if (span.end >= this.from && span.start <= this.to) this.drawSpan(pen, span, y + this.padding, scale, colour);
      }
    }
  }

  drawSpan(pen, span, laneTop, scale, colour) {
    const [left, width] = this.box(span, scale), y = laneTop + span.row * this.rowHeight, height = this.rowHeight - 1;
    pen.fillStyle = span.error ? COLOURS.stall : COLOURS[span.category];
    pen.fillRect(left, y, width > 4 ? width - 1 : width, height);
    if (width > 36 && height > 12) {
      pen.fillStyle = "#1b2230";
      const room = Math.floor((width - 8) / 6.2);
      pen.fillText(span.name.length > room ? `${span.name.slice(0, room - 1)}…` : span.name, left + 4, y + height / 2 + 1);
    }
    if (span === this.selected) {
      pen.strokeStyle = colour("--ink");
      pen.lineWidth = 1.5;
      pen.strokeRect(left, y, width, height);
    }
  }

  listen() {
    const on = (name, handler, options) => this.canvas.addEventListener(name, handler, options);
    let drag = null;
    on("pointerdown", (event) => {
      drag = { x: event.clientX, from: this.from, to: this.to, moved: false };
      this.canvas.setPointerCapture(event.pointerId);
    });
    on("pointermove", (event) => {
      if (!drag) {
        const span = this.spanAt(event);
        this.canvas.title = span ? `${span.name}, ${duration(span.end - span.start)}` : "";
      } else if ((drag.moved ||= Math.abs(event.clientX - drag.x) > 3)) {
        const shift = (drag.x - event.clientX) / this.scale;
        this.show(drag.from + shift, drag.to + shift);
      }
    });
    on("pointerup", (event) => {
      if (drag && !drag.moved) this.select(this.spanAt(event));
      drag = null;
    });
    on("pointercancel", () => { drag = null; });
    on("dblclick", () => this.selected && this.frame(this.selected.start, this.selected.end));
    on("wheel", (event) => {
      if (event.ctrlKey || event.metaKey) this.zoom(Math.exp(Math.sign(event.deltaY) * Math.min(Math.abs(event.deltaY), 50) / 100), this.timeAt(event.offsetX));
      else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.pan(event.deltaX / 1000);
      else return;
      event.preventDefault();
    }, { passive: false });
    const actions = {
      "zoom-in": () => this.zoom(0.5), "zoom-out": () => this.zoom(2), reset: () => this.show(0, this.total),
      next: () => this.step(1), previous: () => this.step(-1),
    };
    for (const [id, action] of Object.entries(actions)) $(id).addEventListener("click", action);
    const keys = {
      "+": actions["zoom-in"], "=": actions["zoom-in"], "-": actions["zoom-out"], 0: actions.reset,
      n: actions.next, p: actions.previous, ArrowLeft: () => this.pan(-0.2), ArrowRight: () => this.pan(0.2),
    };
    on("keydown", (event) => event.ctrlKey || event.metaKey || keys[event.key]?.());
    $("rank").addEventListener("input", () => this.goToRank($("rank").valueAsNumber));
    this.scroller.addEventListener("scroll", () => this.redraw());
    window.addEventListener("resize", () => this.redraw());
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.redraw());
  }
}

function histogram({ name, count, p50, p99, max, buckets }) {
  const counts = new Map(buckets.map(([bound, n]) => [bound ?? Infinity, n]));
  const used = [...counts.keys()];
  const all = [...new Set([0, ...data.bounds, ...used])].sort((a, b) => a - b);
  const first = Math.max(1, all.indexOf(used[0]) - 2), last = all.indexOf(used.at(-1)) + 2;
  const bounds = all.slice(first, last + 1), tallest = Math.max(...counts.values());
  const label = (bound) => (bound === Infinity ? "longer" : duration(bound));
  const bars = bounds.map((bound, index) => {
    const bar = element("div"), n = counts.get(bound) ?? 0;
    bar.style.height = n ? `${Math.max(4, (100 * n) / tallest)}%` : "0";
    bar.title = `${n.toLocaleString()} from ${duration(all[first + index - 1])} to ${label(bound)}`;
    return bar;
  });
  const figures = `${count.toLocaleString()} · p50 ${duration(p50)} · p99 ${duration(p99)} · max ${duration(max)}`;
  return element("figure", "",
    element("figcaption", "", element("b", "", name), element("p", "", figures)),
    element("div", "", element("div", "bars", ...bars),
      element("div", "bar small", duration(all[first - 1]), element("span", "grow"), label(bounds.at(-1)))));
}

function table({ title, header, rows }) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const node = element("table", header.length ? "figures" : "", header.length ? row("th", header) : "");
  for (const cells of rows) node.append(row("td", cells));
  return element("section", "", element("h2", "", title), element("div", "rows", node));
}

const timeline = new Timeline();

function showJob(index) {
  const job = data.jobs[index];
  $("job").selectedIndex = index;
  fill($("histograms"), job.histograms, SHOWN_HISTOGRAMS, histogram, "histograms");
  $("histograms").parentElement.hidden = !job.histograms.length;
  $("tables").replaceChildren(...job.tables.map(table));
  timeline.load(job);
}

function jobOf(finding) {
  return data.jobs.findLastIndex((job) => job.id === (finding.job ?? null) && job.attempt === finding.attempt);
}

function findingCard(finding) {
  const reveal = button("Show on timeline", () => {
    if ($("job").selectedIndex !== jobOf(finding)) showJob(jobOf(finding));
    timeline.reveal(finding);
    $("timeline").scrollIntoView({ block: "nearest" });
  });
  return element("li", "",
    element("div", "", element("div", "cost", finding.cost), element("div", "small", finding.kind.replace("_", " "))),
    element("div", "",
      element("h3", "", ...prose(finding.summary)),
      data.jobs.length > 1 && element("p", "small", data.jobs[jobOf(finding)].heading),
      finding.place && element("p", "place", finding.place),
      element("p", "", ...prose(finding.advice)),
      finding.evidence && element("details", "", element("summary", "small", "Evidence"), element("pre", "", finding.evidence))),
    reveal);
}

$("verdict").append(...prose(data.verdict));
$("verdict").className = data.state;
fill($("warnings"), data.warnings, SHOWN_FINDINGS, (text) => element("li", "", `Warning: ${text}`), "warnings");
fill($("findings"), data.findings, SHOWN_FINDINGS, findingCard, "findings");
for (const job of data.jobs) $("job").append(element("option", "", job.heading));
$("job").addEventListener("change", () => showJob($("job").selectedIndex));
showJob(data.findings.length ? jobOf(data.findings[0]) : data.jobs.length - 1);
