// The charts of the strip. Each is a title, a plot over the whole job, and a way to put one moment into words.
import { data } from "./data.js";
import { element, legendEntry, shape, styled } from "./dom.js";
import { counted, duration, percent, words } from "./wording.js";

// A plot's paths are drawn this wide, and stretched to fit.
const PLOT_WIDTH = 1000;
// With steps that differ more than so many times, the scale is logarithmic, or the usual step would lie on the axis.
const LINEAR_UP_TO = 8;

class Plot {
  // `length` is the job's, in microseconds. `share` gives a value's height, from 0 to 1.
  constructor(length, height, share = (value) => value, margin = 5) {
    Object.assign(this, { length, height, share, margin });
    const viewBox = `0 0 ${PLOT_WIDTH} ${height}`;
    this.stretched = shape("svg", { viewBox, preserveAspectRatio: "none", overflow: "visible" });
    this.node = shape("svg", { height, width: "100%", role: "img" }, this.stretched);
    this.scale = element("div", "scale small");
  }

  x(micros) {
    return (PLOT_WIDTH * micros) / this.length;
  }

  y(value) {
    return this.height - this.margin - (this.height - 2 * this.margin) * this.share(value);
  }

  path(className, points) {
    const d = `M${points.map(([micros, value]) => `${this.x(micros)},${this.y(value)}`).join("L")}`;
    if (points.length) this.stretched.append(shape("path", { class: className, d }));
  }

  level(value, text) {
    this.path("grid", [[0, value], [this.length, value]]);
    this.scale.append(styled(element("span", "", text), { top: `${this.y(value)}px` }));
  }
}

function chart(name, title, plot, summary, describe) {
  const pointed = element("output");
  const readout = element("span", "readout small", element("span", "", ...summary), pointed);
  plot.node.setAttribute("aria-label", `${title} over the whole job`);
  const node = element("div", `chart ${name}`, element("p", "", element("b", "", title), readout),
    plot.scale, plot.node);
  // With no moment it shows its summary again. `near` is how many microseconds a few pixels are.
  const point = (micros, near) => {
    pointed.textContent = micros === null ? "" : describe(micros, near) ?? "";
  };
  return { node, point };
}

const middleOf = ([start, end]) => (start + end) / 2;
const secondsOf = ([start, end]) => (end - start) / 1e6;
const holding = (items, micros) => items.find(([start, end]) => start <= micros && micros < end);

function nearest(items, timeOf, micros, near) {
  const distance = (item) => Math.abs(timeOf(item) - micros);
  const best = items.reduce((a, b) => (a && distance(a) <= distance(b) ? a : b), null);
  return best && distance(best) <= near ? best : null;
}

export function slowStepNear({ slowSteps }, micros, near) {
  return holding(slowSteps, micros) ?? nearest(slowSteps, middleOf, micros, near);
}

function durationPlot(length, lowest, highest) {
  if (highest <= LINEAR_UP_TO * lowest) {
    const plot = new Plot(length, 64, (value) => value / highest);
    for (const value of [0, highest]) plot.level(value, duration(value));
    return plot;
  }
  const floor = lowest / 2;
  const plot = new Plot(length, 84, (value) => Math.log(Math.max(value, floor) / floor) / Math.log(highest / floor));
  const between = data.bounds.find((value) => plot.share(value) >= 0.5);
  const isApart = between && Math.min(plot.y(lowest) - plot.y(between), plot.y(between) - plot.y(highest)) > 14;
  for (const value of [lowest, highest, ...(isApart ? [between] : [])]) plot.level(value, duration(value));
  return plot;
}

export function durationChart(strip, length) {
  const attempts = strip.stretches.map((each) => each.map(([start, end, first, last, usual, longest]) => (
    { start, end, first, last, usual, longest }
  )));
  const stretches = attempts.flat();
  const slow = strip.slowSteps.map(secondsOf);
  const times = [...stretches.flatMap(({ usual, longest }) => [usual, longest]), ...slow].filter(Boolean);
  if (!times.length) return null;
  const plot = durationPlot(length, Math.min(...times), Math.max(...times));
  for (const each of attempts) {
    const edge = (key) => each.flatMap((stretch) => [[stretch.start, stretch[key]], [stretch.end, stretch[key]]]);
    plot.path("spread", [...edge("longest"), ...edge("usual").toReversed()]);
    plot.path("usual", edge("usual"));
  }
  for (const step of strip.slowSteps) {
    const [x, y] = [`${(100 * middleOf(step)) / length}%`, plot.y(secondsOf(step))];
    plot.node.append(
      shape("line", { x1: x, x2: x, y1: plot.height, y2: y, stroke: strip.slowStepColour }),
      shape("circle", { cx: x, cy: y, r: slow.length > 100 ? 2 : 3.5, fill: strip.slowStepColour }));
  }
  const summary = [
    stretches.length && element("span", "key", element("i", "usual"), "usual"),
    stretches.some(({ usual, longest }) => longest > usual)
      && element("span", "key", element("i", "spread"), "up to the longest ordinary step"),
    slow.length && legendEntry(strip.slowStepColour, counted(strip.slowStepCount, "slow step")),
  ];
  return chart("durations", "Step duration", plot, summary.filter(Boolean), (micros, near) => {
    const step = slowStepNear(strip, micros, near);
    const stretch = stretches.find(({ start, end }) => start <= micros && micros < end);
    if (step || !stretch) return step?.[2];
    const [first, last] = [stretch.first, stretch.last].map((number) => number.toLocaleString("en"));
    return `${first === last ? `step ${first}` : `steps ${first}-${last}`}: usually ${duration(stretch.usual)}`;
  });
}

export function usesChart({ uses }, length) {
  if (!uses.length) return null;
  const plot = new Plot(length, 44, undefined, 0);
  const colours = new Map();
  for (const [start, end, parts] of uses) {
    let below = 0;
    for (const [use, share, fill] of parts) {
      below += share;
      colours.set(use, fill);
      const box = { x: plot.x(start), width: plot.x(end - start), y: plot.y(below), height: share * plot.height };
      plot.stretched.append(shape("rect", { ...box, fill }));
    }
  }
  const summary = [...colours].map(([use, colour]) => legendEntry(colour, words(use)));
  return chart("uses", "Uses of time", plot, summary, (micros) => (
    holding(uses, micros)?.[2].toSorted((a, b) => b[1] - a[1]).slice(0, 3)
      .map(([use, share]) => `${words(use)} ${percent(share)}`).join(", ")
  ));
}

export function curveChart({ title, summary, bottom, top, lines }, length) {
  const range = top[0] - bottom[0];
  const plot = new Plot(length, 52, (value) => (range ? (value - bottom[0]) / range : 0.5));
  for (const [value, text] of range ? [bottom, top] : [top]) plot.level(value, text);
  for (const line of lines.filter((each) => each.length)) {
    // An area says "from zero".
    if (bottom[0] === 0) plot.path("area", [[line[0][0], 0], ...line, [line.at(-1)[0], 0]]);
    plot.path("line", line);
  }
  const covered = (micros, near) => lines.find((line) => (
    line.length && line[0][0] - near <= micros && micros <= line.at(-1)[0] + near
  ));
  return chart("curve", title, plot, [summary], (micros, near) => (
    nearest(covered(micros, near) ?? [], ([time]) => time, micros, Infinity)?.[2]
  ));
}
