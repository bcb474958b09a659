// The pointer, the buttons and the keys that move the timeline.
import { scrollToDetails } from "./details.js";
import { $ } from "./dom.js";
import { barAt, pixelsPerSecond, timeAt } from "./painter.js";
import { listenToPinch } from "./pinch.js";
import { duration } from "./wording.js";

const DOUBLE_CLICK_MILLIS = 300;

export function listen(timeline) {
  const actions = {
    "zoom-in": () => timeline.view.zoom(0.5),
    "zoom-out": () => timeline.view.zoom(2),
    reset: () => timeline.view.showAll(),
    next: () => timeline.view.step(1),
    previous: () => timeline.view.step(-1),
  };
  for (const [id, action] of Object.entries(actions)) $(id).addEventListener("click", action);
  $("rank").addEventListener("input", () => timeline.goToLane(timeline.layout.byRank.get($("rank").valueAsNumber)));
  listenToKeys(timeline, new Map([
    ["+", actions["zoom-in"]],
    ["=", actions["zoom-in"]],
    ["-", actions["zoom-out"]],
    ["0", actions.reset],
    ["n", actions.next],
    ["p", actions.previous],
    ["ArrowLeft", () => timeline.view.pan(-0.2)],
    ["ArrowRight", () => timeline.view.pan(0.2)],
  ]));
  $("rank").addEventListener("keydown", ({ key }) => key === "Enter" && $("lanes").focus());
  listenToPointer(timeline);
  listenToPinch($("canvases"), (spread, before, now) => {
    const { view } = timeline;
    const { left } = $("lanes").getBoundingClientRect();
    view.zoom(1 / spread, timeAt(view, before - left));
    view.pan((before - now) / pixelsPerSecond(view) / (view.to - view.from));
  });
  listenToPinch($("strip"), (spread) => timeline.view.zoom(1 / spread));
  $("scroller").addEventListener("scroll", () => timeline.redraw());
  new ResizeObserver(() => timeline.redraw()).observe($("scroller"));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => timeline.redraw());
}

// Keys work wherever the focus is, but for the browser's and those that edit a number. The list of jobs keeps ↑ and ↓.
function isTaken({ key, target, ctrlKey, metaKey, altKey }) {
  if (ctrlKey || metaKey || altKey) return true;
  return target.matches("input") && !/^[a-z]$/.test(key);
}

function listenToKeys(timeline, keys) {
  document.addEventListener("keydown", (event) => {
    if (!keys.has(event.key) || isTaken(event)) return;
    event.preventDefault();
    if (timeline.isEmpty) return;
    keys.get(event.key)();
    $("scroller").scrollIntoView({ block: "nearest" });
  });
}

function listenToPointer(timeline) {
  const canvas = $("lanes");
  const barUnder = (event) => barAt(timeline.view, event.offsetX, event.offsetY);
  let drag = null;
  let scrolling = null;
  canvas.addEventListener("pointerdown", (event) => {
    clearTimeout(scrolling);
    drag = null;
    if (event.button !== 0 || !event.isPrimary) return;  // A second finger makes it a pinch.
    drag = { x: event.clientX, from: timeline.view.from, to: timeline.view.to, moved: false };
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (!drag) {
      const bar = barUnder(event);
      canvas.title = bar ? `${bar.label}, ${duration(bar.end - bar.start)}` : "";
      return;
    }
    drag.moved ||= Math.abs(event.clientX - drag.x) > 3;
    if (!drag.moved) return;
    const shift = (drag.x - event.clientX) / pixelsPerSecond(timeline.view);
    timeline.view.show(drag.from + shift, drag.to + shift);
  });
  canvas.addEventListener("pointerup", (event) => {
    if (drag && !drag.moved) {
      const bar = barUnder(event);
      timeline.select(bar?.standsFor ?? bar);
      // Scrolling at once would move the span from under the second half of a double click.
      if (bar) scrolling = setTimeout(scrollToDetails, DOUBLE_CLICK_MILLIS);
    }
    drag = null;
  });
  canvas.addEventListener("pointercancel", () => { drag = null; });
  canvas.addEventListener("dblclick", (event) => {
    const bar = barUnder(event);
    if (bar) timeline.view.frame(bar);
  });
  canvas.addEventListener("wheel", (event) => {
    const { view } = timeline;
    if (event.ctrlKey || event.metaKey) {
      view.zoom(Math.exp(Math.min(Math.max(event.deltaY, -50), 50) / 100), timeAt(view, event.offsetX));
    } else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      view.pan(event.deltaX / 1000);
    } else {
      return;
    }
    event.preventDefault();
  }, { passive: false });
}
