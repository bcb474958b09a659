// The timeline section: keeps its canvases, labels and panels in step with the view of one job.
import { showDetails, showHint } from "./details.js";
import { $, legendEntry, prose } from "./dom.js";
import { showHangs } from "./hangs.js";
import { Layout, inSeconds } from "./layout.js";
import { paint } from "./painter.js";
import { View } from "./view.js";
import { duration, timeOfDay } from "./wording.js";

export class Timeline {
  constructor(changed) {
    this.changed = changed;
    this.nextFrame = null;
  }

  // All that is marked or in view belongs to the View, so nothing of one job is left for the next.
  load(job) {
    const { legend, note, whyEmpty } = job.timeline;
    this.layout = new Layout(job);
    this.view = new View(this.layout, () => this.update());
    this.isEmpty = Boolean(whyEmpty);
    $("no-spans").replaceChildren(...prose(whyEmpty ?? ""));
    $("drawing").hidden = $("controls").hidden = this.isEmpty;
    $("previous").hidden = $("next").hidden = !this.layout.steps.length;
    $("rank").hidden = this.layout.lanes.length <= 8;
    $("rank").value = "";
    this.resize();
    $("scroller").scrollTop = 0;
    $("legend").replaceChildren(...legend.map(([name, colour]) => legendEntry(colour, name)));
    $("sampled").textContent = note;
    showHangs(this.layout, (span) => this.reveal(span));
    this.select(null);
  }

  resize() {
    $("spacer").style.height = `${this.layout.lanes.length * this.layout.laneHeight}px`;
  }

  // The lane that the reader looks at stays in view when all of them grow or shrink.
  foldOrUnfold() {
    const { layout, view } = this;
    const isUnfolded = layout.shouldUnfold(view);
    if (isUnfolded === layout.isUnfolded) return;
    const lane = (view.selected?.lane ?? view.markedLane)?.index ?? $("scroller").scrollTop / layout.laneHeight;
    layout.measure(isUnfolded);
    this.resize();
    $("scroller").scrollTop = lane * layout.laneHeight;
  }

  select(span, lane = null) {
    if (span) showDetails(span, this.layout);
    else showHint();
    this.view.mark(span, lane);
  }

  goToLane(lane) {
    const { laneHeight } = this.layout;
    const above = Math.max($("scroller").clientHeight - laneHeight, 0) / 2;
    if (lane) $("scroller").scrollTop = lane.index * laneHeight - above;
    this.view.mark(this.view.selected, lane);
  }

  revealFinding({ span, rank, view, marks }) {
    const extent = ([start, end]) => inSeconds({ start, end });
    const found = this.layout.spanAt(...span ?? []);
    this.reveal(found, rank, view ? extent(view) : found ? undefined : extent([marks[0][0], marks.at(-1)[1]]));
    if (!found) showHint("No span was kept that shows this finding.");
  }

  reveal(span, rank = this.layout.hangOf(span)?.culprits?.ranks[0], extent = this.layout.surroundings(span)) {
    this.select(span);
    this.view.frame(extent);
    this.goToLane(this.layout.byRank.get(rank) ?? span?.lane);
  }

  update() {
    const { view } = this;
    this.foldOrUnfold();
    $("range").textContent = `${duration(view.to - view.from)} from ${duration(view.from)}`;
    $("clock").textContent = timeOfDay.exact(this.layout.millisAt(view.from));
    $("step").textContent = view.stepInView?.name ?? "";
    $("previous").disabled = !view.neighbour(-1);
    $("next").disabled = !view.neighbour(1);
    this.redraw();
    this.changed();
  }

  // A scroll bar may be hidden until it is used.
  sayWhichLanes() {
    const { scrollTop, clientHeight, scrollHeight } = $("scroller");
    const { lanes, laneHeight } = this.layout;
    const last = Math.min(Math.ceil((scrollTop + clientHeight) / laneHeight), lanes.length);
    const text = `Lanes ${Math.floor(scrollTop / laneHeight) + 1}-${last} of ${lanes.length}. Scroll for more.`;
    $("lanes-in-view").textContent = scrollHeight > clientHeight + 1 ? text : "";
  }

  redraw() {
    this.nextFrame ??= requestAnimationFrame(() => {
      this.nextFrame = null;
      paint(this.view);
      this.sayWhichLanes();
    });
  }
}
