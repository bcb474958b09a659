// The verdict, the warnings, and a card for each finding.
import { data } from "./data.js";
import { $, button, copyButton, element, fill, prose } from "./dom.js";
import { duration, words } from "./wording.js";

const SHOWN_FINDINGS = 5;

// What a crash costs is the job, whatever its seconds say.
function costOf(finding) {
  const { fatal, kind, cause, seconds, excuse } = finding;
  const [large, small] = fatal ? [kind, cause ?? ""] : [duration(seconds), kind];
  return element("div", "side",
    element("span", "number", `${data.findings.indexOf(finding) + 1}`),
    element("div", "cost", words(large)),
    element("div", "small", words(small)),
    excuse && element("div", "small tag", excuse));
}

function evidenceOf({ evidence, fatal }) {
  // A traceback is the job's own text, to the letter.
  const text = element("pre", "", ...(/^ *File "/m.test(evidence) ? [evidence] : prose(evidence)));
  const node = element("details", "", element("summary", "small", "Evidence"), text);
  node.open = fatal;
  return node;
}

function findingCard(finding, follow) {
  const { summary, place, blame, advice, command, evidence, excuse } = finding;
  const job = data.jobs[finding.jobIndex];
  const leadsSomewhere = !job.timeline.whyEmpty && (finding.span || finding.view || finding.rank !== undefined);
  const attempt = job.attempts.length > 1 && job.attempts[finding.attemptIndex].name;
  const whose = [data.jobs.length > 1 && job.name, attempt].filter(Boolean).join(", ");
  return element("li", excuse ? "excused" : "",
    costOf(finding),
    element("div", "",
      element("h3", "", ...prose(summary)),
      whose && element("p", "small", whose),
      place && element("p", "place", place),
      blame && element("p", "", element("strong", "", blame)),
      element("p", "", ...prose(advice)),
      command && element("div", "command", element("pre", "", command), copyButton("Copy", () => command)),
      evidence && evidenceOf(finding)),
    leadsSomewhere && button("Show on timeline", () => follow(finding)));
}

export function showFindings(follow) {
  const card = (finding) => findingCard(finding, follow);
  const warning = (text) => element("li", "", "Warning: ", ...prose(text));
  $("verdict").append(...prose(data.verdict));
  $("verdict").className = data.state;
  fill($("fatal"), data.findings.filter((finding) => finding.fatal), SHOWN_FINDINGS, card, "crashes");
  fill($("warnings"), data.warnings, SHOWN_FINDINGS, warning, "warnings");
  fill($("findings"), data.findings.filter((finding) => !finding.fatal), SHOWN_FINDINGS, card, "findings");
}
