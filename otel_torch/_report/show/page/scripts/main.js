// Puts the page together, and moves between jobs and their attempts.
import { listen } from "./controls.js";
import { data } from "./data.js";
import { scrollToDetails } from "./details.js";
import { $, button, copyButton, element } from "./dom.js";
import { showFindings } from "./findings.js";
import { showHistograms } from "./histograms.js";
import { showLedger } from "./ledger.js";
import { linkTo, linkedView } from "./link.js";
import { Strip } from "./strip.js";
import { showTables } from "./tables.js";
import { Timeline } from "./timeline.js";

// Browsers refuse to change the address as often as a drag changes the view.
const ADDRESS_DELAY_MILLIS = 300;
let addressTimer = null;
let shownJob = null;
// The part of each job that was last in view, for when the reader comes back to it.
const lastViews = new Map();

const timeline = new Timeline(() => {
  wholeRun.showView(timeline.view);
  lastViews.set(shownJob, timeline.view);
  clearTimeout(addressTimer);
  addressTimer = setTimeout(() => history.replaceState(null, "", currentLink()), ADDRESS_DELAY_MILLIS);
});
const wholeRun = new Strip(timeline, followFinding);

function currentLink() {
  return linkTo(shownJob, timeline.view);
}

function showJob(index) {
  const job = data.jobs[index];
  shownJob = $("job").selectedIndex = index;
  document.title = job.title;
  $("heading").textContent = job.heading;
  showLedger(job);
  wholeRun.load(index);
  $("attempts").hidden = job.attempts.length < 2;
  $("attempt-buttons").replaceChildren(...job.attempts.map(({ name, summary, outcome }, at) => (
    button(`${name}: ${summary}, ${outcome}`, () => showAttempt(at))
  )));
  showAttempt(job.attempts.length - 1);
  timeline.load(job);
}

function chooseJob() {
  const last = lastViews.get($("job").selectedIndex);
  showJob($("job").selectedIndex);
  if (last) timeline.view.show(last.from, last.to);
}

function showAttempt(index) {
  const attempt = data.jobs[shownJob].attempts[index];
  [...$("attempt-buttons").children].forEach((each, at) => each.setAttribute("aria-pressed", at === index));
  showHistograms(attempt.histograms);
  showTables(attempt.tables);
}

function followFinding(finding) {
  if (shownJob !== finding.jobIndex) showJob(finding.jobIndex);
  showAttempt(finding.attemptIndex);
  timeline.revealFinding(finding);
  $("timeline").scrollIntoView({ block: "nearest" });
  scrollToDetails();
}

function followLink() {
  const linked = linkedView();
  if (!linked) return;
  showJob(linked.job);
  const { layout, view } = timeline;
  const span = layout.spanAt(...linked.span);
  const lane = layout.lanes[linked.lane];
  if (Number.isFinite(linked.to - linked.from)) view.show(linked.from, linked.to);
  timeline.goToLane(lane ?? span?.lane);
  timeline.select(span, lane);
  if (span || !view.showsAll) $("timeline").scrollIntoView({ block: "nearest" });
}

// A hang is a sliver at the end of a long job, so a page that leads with one opens on it.
function showFirstView() {
  showJob(data.firstJob);
  const span = timeline.layout.spanAt(...data.findings[0]?.span ?? []);
  if (timeline.layout.hangOf(span)) timeline.reveal(span);
}

showFindings(followFinding);
data.jobs.forEach((job, index) => $("job").append(element("option", "", `${index + 1}. ${job.heading}`)));
$("job").hidden = data.jobs.length < 2;
$("job").addEventListener("change", chooseJob);
$("share").append(copyButton("Copy a link to this view", currentLink));
window.addEventListener("hashchange", followLink);
listen(timeline);
if (linkedView()) followLink();
else showFirstView();
// The address stays as it came until the reader moves.
clearTimeout(addressTimer);
