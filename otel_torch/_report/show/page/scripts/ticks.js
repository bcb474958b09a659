// The marks on an axis of time.
const CLOCK_TICKS = [15, 30, 60, 120, 300, 600, 900, 1800, 3600];

// The round number of seconds between ticks, which is at least `least`.
export function tickSize(least) {
  const decimal = (value) => {
    const power = 10 ** Math.floor(Math.log10(value));
    return [1, 2, 5, 10].map((multiple) => multiple * power).find((size) => size >= value);
  };
  if (least <= 10) return decimal(least);
  return CLOCK_TICKS.find((size) => size >= least) ?? 3600 * decimal(least / 3600);
}

export function ticksBetween(from, to, tick) {
  const first = Math.ceil(from / tick);
  return Array.from({ length: Math.floor(to / tick) - first + 1 }, (_, index) => (first + index) * tick);
}

// Neighbouring ticks must differ, so this keeps more digits than a duration does.
export function tickLabel(seconds, tick) {
  if (tick >= 3600) return `${seconds / 3600} h`;
  if (tick >= 60) return `${seconds / 60} min`;
  return `${seconds.toFixed(Math.max(0, -Math.floor(Math.log10(tick))))} s`;
}
