// The panel beside the timeline, which describes the selected span.
import { data } from "./data.js";
import { $, copyButton, element, prose } from "./dom.js";
import { attributesOf } from "./layout.js";
import { duration, timeOfDay } from "./wording.js";

export function showHint(text = "Click a span for its details, and double-click to zoom to it.") {
  $("details").replaceChildren(element("p", "small", text));
}

function attributeRow([key, value]) {
  const { label = key, meaning = "", isProse } = Object.hasOwn(data.attributes, key) ? data.attributes[key] : {};
  const name = element("dt", "", label);
  name.title = meaning;
  const text = element("dd", "", ...(isProse ? prose(value) : [value]));
  return element("div", value.includes("\n") ? "lines" : "", name, text);
}

export function showDetails(span, layout) {
  const attempt = layout.attemptIndexAt(span.start);
  const host = span.lane.hosts[attempt];
  const where = span.lane.label + (host ? ` on ${host}` : "")
    + (layout.attempts.length > 1 ? `, ${layout.attempts[attempt].name}` : "");
  const length = duration(span.end - span.start);
  // A stall's span ends with the verdict, and is written by whichever rank gave it.
  const summary = layout.hangOf(span)
    ? `From ${duration(span.start)}, reported after ${length} by ${where}`
    : `${length} at ${duration(span.start)}, ${where}`;
  const began = `Began ${timeOfDay.datedExact(layout.millisAt(span.start))}`;
  const attributes = attributesOf(span);
  const asText = () => [span.name, summary, began, ...attributes.map(([key, value]) => `${key}: ${value}`)].join("\n");
  $("details").replaceChildren(
    element("header", "", element("h3", span.error ? "trouble" : "", span.name), copyButton("Copy", asText)),
    element("p", "", summary),
    element("p", "small", began),
    element("dl", "", ...attributes.map(attributeRow)),
  );
  $("details").scrollTop = 0;
}

export function scrollToDetails() {
  $("details").scrollIntoView({ block: "nearest" });
}
