// How a job ended, and where its time went.
import { $, element, legendEntry, styled } from "./dom.js";
import { duration, percent, timeOfDay, words } from "./wording.js";

export function showLedger({ outcome, goodput, ledger, startMillis, attempts }) {
  const ofAll = attempts.length > 1 ? `, over ${attempts.length} attempts` : "";
  const facts = [
    outcome && element("span", "", "Outcome ", element("b", `outcome ${outcome}`, outcome)),
    goodput !== null && element("span", "", "Goodput ", element("b", "", percent(goodput)),
      element("span", "small", ` of the time was productive${ofAll}`)),
    element("span", "", `Began ${timeOfDay.dated(startMillis)}`),
  ];
  $("facts").replaceChildren(...facts.filter(Boolean));

  const total = ledger.reduce((sum, part) => sum + part.seconds, 0);
  const describe = ({ use, seconds }) => `${words(use)} ${duration(seconds)} (${percent(seconds / total)})`;
  const segments = ledger.map((part) => {
    const segment = element("div", "", element("span", "", words(part.use)));
    segment.title = describe(part);
    return styled(segment, { width: `${(100 * part.seconds) / total}%`, background: part.colour });
  });
  $("ledger").hidden = !ledger.length;
  $("ledger").replaceChildren(
    element("div", "segments", ...segments),
    element("p", "legend small", ...ledger.map((part) => legendEntry(part.colour, describe(part)))),
  );
}
