// A histogram of durations, with the typical and the worst one marked. Each bucket is as wide as the next.
import { data } from "./data.js";
import { $, element, fill, styled } from "./dom.js";
import { duration } from "./wording.js";

const SHOWN_HISTOGRAMS = 8;
const MOST_TICKS = 4;

// The edges of the buckets to draw: those in use, and an empty one or two on each side.
function edgesOf(used) {
  const all = [...new Set([0, ...data.bounds, ...used])].sort((a, b) => a - b);
  return all.slice(Math.max(0, all.indexOf(used[0]) - 2), all.indexOf(used.at(-1)) + 2);
}

// How far along the axis a time lies, from 0 to 1. The first and the last bucket can be open-ended.
function shareOf(seconds, edges) {
  const above = edges.findIndex((edge, index) => index > 0 && edge >= seconds);
  if (above < 0) return 1;
  const [low, high] = [edges[above - 1], edges[above]];
  const within = low > 0 && high < Infinity ? Math.log(seconds / low) / Math.log(high / low) : 0.5;
  return Math.max(0, above - 1 + within) / (edges.length - 1);
}

// Shifted by its own share, a label always covers its point and never leaves the figure.
function marker(name, seconds, edges) {
  const left = `${100 * shareOf(seconds, edges)}%`;
  const label = styled(element("span", "", `${name} ${duration(seconds)}`), { transform: `translateX(-${left})` });
  return styled(element("div", `marker ${name}`, label), { left });
}

function ticksOf(edges) {
  const inner = edges.slice(1, -1);
  // Where there are enough of them, the ticks are powers of ten: every third edge is one.
  const least = Math.ceil(inner.length / MOST_TICKS);
  const stride = inner.length < 6 ? least : 3 * Math.ceil(least / 3);
  const firstRound = Math.max(0, inner.findIndex((edge) => edge.toExponential(0).startsWith("1")));
  return inner.filter((_, index) => (index - firstRound) % stride === 0).map((edge) => {
    const left = `${(100 * edges.indexOf(edge)) / (edges.length - 1)}%`;
    return styled(element("div", "", element("span", "", duration(edge))), { left });
  });
}

function histogram({ name, count, total, p50, max, buckets }) {
  const counts = new Map(buckets.map(([bound, n]) => [bound ?? Infinity, n]));
  const edges = edgesOf([...counts.keys()]);
  const tallest = Math.max(...counts.values());
  const bars = edges.slice(1).map((edge, index) => {
    const n = counts.get(edge) ?? 0;
    const bar = styled(element("div"), { height: n ? `${Math.max(4, (100 * n) / tallest)}%` : "0" });
    const upTo = edge < Infinity ? `to ${duration(edge)}` : "up";
    bar.title = `${n.toLocaleString("en")} from ${duration(edges[index])} ${upTo}`;
    return bar;
  });
  const times = `${count === 1 ? "once" : `${count.toLocaleString("en")} times`}, ${duration(total)} in all`;
  const markers = [marker("typical", p50, edges), marker("worst", max, edges)];
  return element("figure", "",
    element("figcaption", "", element("b", "", name), element("p", "", times)),
    element("div", "",
      element("div", "plot", element("div", "bars", ...bars), ...markers),
      element("div", "ticks small", ...ticksOf(edges))));
}

function group({ title, rows }) {
  const grid = element("div", "histograms");
  const node = element("div", "", element("h3", "", title), grid);
  fill(grid, rows, SHOWN_HISTOGRAMS, histogram, "histograms", node);
  return node;
}

export function showHistograms(groups) {
  $("histograms").replaceChildren(...groups.map(group));
  $("distributions").hidden = !groups.length;
}
