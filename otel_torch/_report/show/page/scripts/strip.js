// The strip above the timeline. It always shows the whole job, and chooses the part that the timeline shows.
import { curveChart, durationChart, slowStepNear, usesChart } from "./charts.js";
import { data } from "./data.js";
import { $, element, fill, prose, styled } from "./dom.js";
import { tickLabel, tickSize, ticksBetween } from "./ticks.js";
import { duration, words } from "./wording.js";

const SHOWN_MARKS = 8;
const STRIP_TICK_SPACING = 80;
const NEAR_PIXELS = 6;

export class Strip {
  constructor(timeline, follow) {
    this.timeline = timeline;
    this.follow = follow;
    this.listen();
    new ResizeObserver(() => this.showAxis()).observe($("strip-axis"));
  }

  load(jobIndex) {
    const { strip, attempts, timeline } = data.jobs[jobIndex];
    this.strip = strip;
    this.length = Math.max(timeline.length, 1000);
    this.charts = [
      durationChart(strip, this.length),
      usesChart(strip, this.length),
      ...strip.curves.map((curve) => curveChart(curve, this.length)),
    ].filter(Boolean);
    const findings = data.findings.filter((finding) => finding.jobIndex === jobIndex);
    $("run").hidden = !this.charts.length && !findings.length && attempts.length < 2;
    $("charts").replaceChildren(...this.charts.map((each) => each.node));
    fill($("marks"), findings, SHOWN_MARKS, (finding) => this.markRow(finding), "findings' marks");
    this.showAttempts(attempts);
    this.showAxis();
  }

  // Stretches a node over a time, in microseconds. One that is widened to be seen stays inside its track.
  placed(node, start, end) {
    const [left, right] = [start, end].map((micros) => Math.min(Math.max((100 * micros) / this.length, 0), 100));
    const side = left < 50 ? { left: `${left}%` } : { right: `${100 - right}%` };
    return styled(node, { left: "auto", right: "auto", ...side, width: `${right - left}%` });
  }

  markRow(finding) {
    const marks = finding.marks.map(([start, end]) => this.placed(element("i"), start, end));
    const node = element("button", finding.excuse ? "mark excused" : "mark",
      element("span", "number", `${data.findings.indexOf(finding) + 1}`),
      element("span", "what", element("b", "", words(finding.kind)), " ", ...prose(finding.summary)),
      element("span", "track", ...marks));
    node.addEventListener("click", () => this.follow(finding));
    return node;
  }

  showAttempts(attempts) {
    const isRestarted = attempts.length > 1;
    $("attempt-bands").hidden = !isRestarted;
    $("attempt-bands").replaceChildren(...attempts.map(({ name, outcome, summary, start, end }) => {
      const band = element("div", "", element("b", "", name), " ", element("span", outcome, outcome));
      band.title = `${name}: ${summary}, ${outcome}`;
      return this.placed(band, start, end);
    }));
    $("restarts").replaceChildren(...attempts.slice(1).map((attempt, index) => (
      this.placed(element("i"), attempts[index].end, attempt.start)
    )));
  }

  showAxis() {
    const [seconds, width] = [this.length / 1e6, $("strip-axis").clientWidth];
    if (!width) return;
    const tick = tickSize((seconds * STRIP_TICK_SPACING) / width);
    $("strip-axis").replaceChildren(...ticksBetween(0, seconds, tick).map((at) => {
      // Near the end, a label is shifted to stay inside.
      const isLast = (1 - at / seconds) * width < STRIP_TICK_SPACING / 3;
      const label = element("span", isLast ? "last" : "", tickLabel(at, tick));
      return styled(element("div", "", label), { left: `${(100 * at) / seconds}%` });
    }));
  }

  showView({ from, to, showsAll }) {
    $("in-view").hidden = showsAll;
    this.placed($("in-view"), from * 1e6, to * 1e6);
  }

  microsAt(clientX) {
    const { left, width } = $("overlay").getBoundingClientRect();
    return Math.min(Math.max((clientX - left) / width, 0), 1) * this.length;
  }

  get near() {
    return (NEAR_PIXELS * this.length) / $("overlay").clientWidth;
  }

  point(micros) {
    $("cursor").hidden = micros === null;
    if (micros !== null) this.placed($("cursor"), micros, micros);
    $("moment").textContent = micros === null ? "" : `at ${duration(micros / 1e6)}`;
    for (const each of this.charts) each.point(micros, this.near);
  }

  // A click goes to the slow step under it, or else to what is around that moment.
  goTo(micros) {
    const { view } = this.timeline;
    const step = slowStepNear(this.strip, micros, this.near);
    const half = (view.showsAll ? this.length / 1e7 : view.to - view.from) / 2;
    if (step) view.frame({ start: step[0] / 1e6, end: step[1] / 1e6 });
    else view.show(micros / 1e6 - half, micros / 1e6 + half);
  }

  listen() {
    const area = $("charts");
    let drag = null;
    area.addEventListener("pointerdown", (event) => {
      // A second finger makes it a pinch.
      drag = event.isPrimary && event.button === 0 ? { x: event.clientX, moved: false } : null;
      if (drag) area.setPointerCapture(event.pointerId);
    });
    area.addEventListener("pointermove", (event) => {
      this.point(this.microsAt(event.clientX));
      if (!drag) return;
      drag.moved ||= Math.abs(event.clientX - drag.x) > 3;
      const [from, to] = [drag.x, event.clientX].map((x) => this.microsAt(x) / 1e6).sort((a, b) => a - b);
      if (drag.moved) this.timeline.view.show(from, to);
    });
    area.addEventListener("pointerup", (event) => {
      if (drag && !drag.moved) this.goTo(this.microsAt(event.clientX));
      if (drag) $("scroller").scrollIntoView({ block: "nearest", behavior: "smooth" });
      drag = null;
    });
    area.addEventListener("pointercancel", () => { drag = null; });
    area.addEventListener("pointerleave", () => this.point(null));
  }
}
