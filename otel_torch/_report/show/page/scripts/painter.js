// Draws a view on the two canvases, and says what lies under the pointer.
import { $ } from "./dom.js";
import { tickLabel, tickSize, ticksBetween } from "./ticks.js";
import { timeOfDay } from "./wording.js";

const GUTTER = 76;
const TICK_SPACING = 100;
const NARROW = 500;
const NARROW_TICK_SPACING = 60;
const INK_ON_BARS = "#1b2230";

export function pixelsPerSecond(view) {
  return Math.max(1, $("scroller").clientWidth - GUTTER) / (view.to - view.from);
}

export function timeAt(view, x) {
  return view.from + (x - GUTTER) / pixelsPerSecond(view);
}

export function barAt(view, x, canvasY) {
  const { lanes, laneHeight, rowHeight } = view.layout;
  const y = canvasY + $("scroller").scrollTop;
  const scale = pixelsPerSecond(view);
  return lanes[Math.floor(y / laneHeight)]?.bars.findLast((bar) => {
    const below = (y % laneHeight) - (view.layout.topOf(bar) ?? Infinity);
    if (below < 0 || below >= rowHeight || !isVisible(view, bar)) return false;
    const [left, width] = extent(view, bar, scale);
    return x >= left - 2 && x <= left + width + 2;
  });
}

export function paint(view) {
  paintAxis(view);
  paintLanes(view);
}

function isVisible(view, bar) {
  return bar.end >= view.from && bar.start <= view.to;
}

// A bar too short to see is widened, and kept inside the canvas: the last thing in a job may be its error.
function extent(view, bar, scale) {
  const x = (time) => GUTTER + (Math.min(Math.max(time, view.from), view.to) - view.from) * scale;
  const width = Math.max(bar.error ? 6 : 2, x(bar.end) - x(bar.start));
  return [Math.min(x(bar.start), x(view.to) - width), width];
}

function surface(canvas, height) {
  const width = $("scroller").clientWidth;
  const ratio = window.devicePixelRatio;
  Object.assign(canvas, { width: width * ratio, height: height * ratio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  const style = getComputedStyle(document.body);
  const names = ["ink", "faint", "card", "stripe", "line", "accent"];
  return [pen, Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`)]))];
}

function paintAxis(view) {
  const { attempts } = view.layout;
  const top = attempts.length > 1 ? 18 : 0;
  const [pen, theme] = surface($("axis"), top + 30);
  const scale = pixelsPerSecond(view);
  // In a narrow window the ticks are closer, as long as their labels are the short ones of whole seconds.
  const close = tickSize(NARROW_TICK_SPACING / scale);
  const tick = $("scroller").clientWidth < NARROW && close >= 1 ? close : tickSize(TICK_SPACING / scale);
  const clock = tick < 1 ? timeOfDay.fineTick : timeOfDay.tick;
  pen.fillStyle = theme.faint;
  pen.fillText("elapsed", 4, top + 9);
  pen.fillText("time of day", 4, top + 22);
  for (const seconds of ticksBetween(view.from, view.to, tick)) {
    const x = GUTTER + (seconds - view.from) * scale;
    const lines = [tickLabel(seconds, tick), clock(view.layout.millisAt(seconds))];
    // A tick whose label would be cut off is left out.
    if (lines.some((text) => x + 4 + pen.measureText(text).width > $("scroller").clientWidth)) continue;
    pen.fillRect(x, top + 3, 1, 27);
    lines.forEach((text, index) => pen.fillText(text, x + 4, top + 9 + 13 * index));
  }
  for (const attempt of attempts.filter((each) => top && isVisible(view, each))) {
    const [left, width] = extent(view, attempt, scale);
    pen.fillStyle = theme.line;
    pen.fillRect(left + 1, 0, width - 2, top - 2);
    pen.fillStyle = theme.ink;
    pen.fillText(fitted(pen, attempt.name, width - 8), left + 5, top / 2);
  }
}

// As much of a text as fits.
function fitted(pen, text, room) {
  const { width } = pen.measureText(text);
  if (width <= room) return text;
  const letters = Math.floor((text.length * room) / width) - 2;
  return letters >= 3 ? `${text.slice(0, letters)}…` : "";
}

// Only the lanes in view are drawn, so the cost does not grow with the number of ranks.
function paintLanes(view) {
  const { lanes, hangs, laneHeight, rowHeight, padding } = view.layout;
  const { clientWidth, clientHeight, scrollTop } = $("scroller");
  const [pen, theme] = surface($("lanes"), clientHeight);
  const scale = pixelsPerSecond(view);
  pen.translate(0, -scrollTop);
  const inView = lanes.slice(Math.floor(scrollTop / laneHeight), Math.ceil((scrollTop + clientHeight) / laneHeight));
  for (const lane of inView) {
    const top = lane.index * laneHeight;
    const textY = top + padding + Math.max(6, rowHeight / 2);
    const marked = lane === view.markedLane;
    pen.fillStyle = lane.index % 2 ? theme.stripe : theme.card;
    pen.fillRect(0, top, clientWidth, laneHeight);
    pen.fillStyle = marked ? theme.accent : theme.ink;
    pen.fillText(marked ? `▸ ${lane.label}` : lane.label, 4, textY, GUTTER - 8);
    if (!lane.spans.length) {
      pen.fillStyle = theme.faint;
      pen.fillText("no spans from this process", GUTTER + 4, Math.max(textY, top + laneHeight - padding - 8));
    }
    for (const bar of lane.bars) {
      const y = isVisible(view, bar) ? view.layout.topOf(bar) : null;
      if (y !== null) paintBar(pen, theme, view, bar, top + y, scale);
    }
  }
  paintRestarts(pen, theme, view, scale);
  for (const hang of hangs) {
    if (hang.waiters && hang.culprits && isVisible(view, hang)) paintArrow(pen, theme, view, hang, scale);
  }
}

// A dashed line where each attempt ended, and where the next began.
function paintRestarts(pen, theme, view, scale) {
  const { attempts, lanes, laneHeight } = view.layout;
  Object.assign(pen, { strokeStyle: theme.faint, lineWidth: 1 });
  pen.setLineDash([4, 3]);
  attempts.slice(1).forEach((attempt, index) => {
    for (const time of [attempts[index].end, attempt.start].filter((each) => each >= view.from && each <= view.to)) {
      const x = Math.round(GUTTER + (time - view.from) * scale) + 0.5;
      pen.beginPath();
      pen.moveTo(x, 0);
      pen.lineTo(x, lanes.length * laneHeight);
      pen.stroke();
    }
  });
  pen.setLineDash([]);
}

// A failure takes no time to speak of, and has a row to itself. So its label can stand beside it.
function paintLabel(pen, theme, view, bar, left, width, y) {
  const needed = bar.error && bar.row === view.layout.endingRow ? pen.measureText(bar.label).width : 0;
  const isBeside = needed > width - 8 && needed > 0;
  if (isBeside) {
    const [before, after] = [left - GUTTER - 8, $("scroller").clientWidth - left - width - 8];
    const isBefore = before >= needed || before > after;
    const text = fitted(pen, bar.label, isBefore ? before : after);
    pen.fillStyle = theme.ink;
    pen.fillText(text, isBefore ? left - 5 - pen.measureText(text).width : left + width + 5, y);
  } else if (width > 18) {
    // Of a step's name, the number says most.
    const number = /^\w+ ([\d-]+)$/.exec(bar.label)?.[1];
    const fits = (each) => each && pen.measureText(each).width <= width - 6;
    const text = [bar.label, number].find(fits) ?? (number ? "" : fitted(pen, bar.label, width - 8));
    pen.fillStyle = INK_ON_BARS;
    if (text) pen.fillText(text, left + 4, y);
  }
}

function paintBar(pen, theme, view, bar, y, scale) {
  const [left, width] = extent(view, bar, scale);
  const height = view.layout.rowHeight - 1;
  pen.fillStyle = bar.colour;
  pen.fillRect(left, y, width > 4 ? width - 1 : width, height);
  if (height > 12) paintLabel(pen, theme, view, bar, left, width, y + height / 2 + 1);
  // An outline would hide the colours of a stall's thin bars, which are all that tells the ranks apart.
  if (bar === view.selected || (bar.standsFor === view.selected && height > 12)) {
    pen.strokeStyle = theme.ink;
    pen.lineWidth = 1.5;
    pen.strokeRect(left, y, width, height);
  }
}

// A line through a dot on each rank that waits, to an arrowhead on each that is waited for.
function paintArrow(pen, theme, view, hang, scale) {
  const { layout } = view;
  const [left, width] = extent(view, hang, scale);
  if (width < 24) return;
  const x = left + width - 12;
  const middle = (lane) => lane.index * layout.laneHeight + layout.topOf(hang.span) + layout.rowHeight / 2;
  const [waiters, culprits] = [hang.waiters, hang.culprits].map((party) => layout.lanesOf(party).map(middle));
  const top = [...waiters, ...culprits].reduce((a, b) => Math.min(a, b));
  const bottom = [...waiters, ...culprits].reduce((a, b) => Math.max(a, b));
  const size = Math.min(6, layout.rowHeight);
  pen.beginPath();
  pen.rect(x - 1, top, 2, bottom - top);
  for (const y of waiters) {
    pen.moveTo(x, y);
    pen.arc(x, y, size * 0.6, 0, 2 * Math.PI);
  }
  for (const y of culprits) {
    const towards = y > waiters[0] ? 1 : -1;
    pen.moveTo(x, y + towards * size * 0.7);
    pen.lineTo(x - towards * size, y - towards * size);
    pen.lineTo(x + towards * size, y - towards * size);
    pen.closePath();
  }
  // The outline sets it off from the bars, which are light in both colour schemes.
  Object.assign(pen, { strokeStyle: theme.card, lineWidth: 2, fillStyle: theme.ink });
  pen.stroke();
  pen.fill();
}
