// Times as a person would write them.
import { data } from "./data.js";

// Python rounds a tie to the even digit. Given all the digits of a number, so do these.
const [WHOLE, TENTHS] = [0, 1].map((maximumFractionDigits) => (
  new Intl.NumberFormat("en", { maximumFractionDigits, roundingMode: "halfEven", useGrouping: false })
));

// In the units of _base/wording.py, so that a time reads the same here as in a finding's sentence.
export function duration(seconds) {
  if (seconds <= 0) return "0 s";
  const [unit, size] = data.units.find(([, each, limit]) => limit === null || seconds / each < limit);
  const value = seconds / size;
  return `${(value >= 9.95 ? WHOLE : TENTHS).format(value.toFixed(30))} ${unit}`;
}

export function percent(share) {
  return share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`;
}

export function counted(count, noun) {
  return count === 1 ? `1 ${noun}` : `${count.toLocaleString("en")} ${noun}s`;
}

export function words(name) {
  return name.replaceAll("_", " ");
}

// Times of day are in the reader's time zone, and name it, so that they can be pasted to someone elsewhere.
const CLOCK = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const MILLIS = { fractionalSecondDigits: 3 };
const ZONE = { timeZoneName: "short" };
const DAY = { day: "numeric", month: "short", year: "numeric" };
const clockFormat = (options) => new Intl.DateTimeFormat("en-GB", { ...CLOCK, ...options }).format;

export const timeOfDay = {
  tick: clockFormat({}),
  fineTick: clockFormat(MILLIS),
  short: clockFormat(ZONE),
  exact: clockFormat({ ...MILLIS, ...ZONE }),
  dated: clockFormat({ ...DAY, ...ZONE }),
  datedExact: clockFormat({ ...DAY, ...MILLIS, ...ZONE }),
};
