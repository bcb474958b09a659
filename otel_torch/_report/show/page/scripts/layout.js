// One job's timeline, unpacked: its lanes, and the bars in them. Times are seconds since the job began.
import { data } from "./data.js";

const FIRST_ATTRIBUTE = 8;
const MOST_ROOMY_LANES = 8;
const FULL_ROW = 18;
// The phases of a compile unfold when one of them takes this share of the view.
const UNFOLDS_AT = 0.05;

export function attributesOf(span) {
  const texts = span.packed.slice(FIRST_ATTRIBUTE).map((number) => data.strings[number]);
  return texts.flatMap((key, index) => (index % 2 ? [] : [[key, texts[index + 1]]]));
}

export const inSeconds = (item) => ({ ...item, start: item.start / 1e6, end: item.end / 1e6 });

export class Layout {
  constructor(job) {
    const { lanes, steps, hangs, length, phaseRow, endingRow } = job.timeline;
    Object.assign(this, { phaseRow, endingRow });
    this.attempts = job.attempts.map(inSeconds);
    this.total = Math.max(length / 1e6, 1e-3);
    this.steps = steps.map(([start, end, name]) => inSeconds({ start, end, name }));
    this.lanes = lanes.map((lane, index) => ({ ...lane, index }));
    this.byRank = new Map(this.lanes.filter((lane) => lane.rank !== null).map((lane) => [lane.rank, lane]));
    this.levels = [];  // How many each row has.
    this.outerPhases = [];
    for (const lane of this.lanes) {
      lane.spans = lane.spans.map((packed, index) => unpack(packed, lane, index));
      for (const span of lane.spans) {
        this.levels[span.row] = Math.max(this.levels[span.row] ?? 0, span.level + 1);
        if (span.row === phaseRow && span.level === 0) this.outerPhases.push(span);
      }
    }
    this.hangs = hangs.map((hang) => ({ ...inSeconds(hang), span: this.spanAt(...hang.span) }));
    this.placeBars();
    this.measure(false);
  }

  // Many lanes are drawn thinner, and on one level, until the reader zooms into a compile.
  measure(isUnfolded) {
    const isRoomy = isUnfolded || this.lanes.length <= MOST_ROOMY_LANES;
    this.isUnfolded = isUnfolded;
    this.shownLevels = this.levels.map((count, row) => ((row === this.phaseRow ? isUnfolded : isRoomy) ? count : 1));
    let lines = 0;
    this.firstLines = this.shownLevels.map((count) => (lines += count) - count);
    this.rowHeight = isRoomy ? FULL_ROW : this.lanes.length > 64 ? 5 : 10;
    this.padding = this.rowHeight > 5 ? 4 : 1;
    this.laneHeight = Math.max(14, lines * this.rowHeight + 2 * this.padding);
  }

  shouldUnfold({ from, to, showsAll }) {
    if (showsAll && this.lanes.length > 2) return false;
    return this.outerPhases.some(({ start, end }) => (
      Math.min(end, to) - Math.max(start, from) >= UNFOLDS_AT * (to - from)
    ));
  }

  // From the top of its lane. A folded phase has none.
  topOf({ row, level }) {
    const isShown = level < this.shownLevels[row];
    if (!isShown && row === this.phaseRow) return null;
    return this.padding + (this.firstLines[row] + (isShown ? level : 0)) * this.rowHeight;
  }

  // A span is its own bar. But one rank writes a stall's span, and its bars go to every rank that it names.
  placeBars() {
    const stalls = new Set(this.hangs.map((hang) => hang.span));
    for (const lane of this.lanes) lane.bars = lane.spans.filter((span) => !stalls.has(span));
    for (const { waiters, culprits, start, end, span } of this.hangs) {
      for (const party of [waiters, culprits].filter(Boolean)) {
        const { label, colour } = party;
        const bar = { start, end, row: span.row, level: span.level, label, colour, standsFor: span };
        for (const lane of party.ranks.length ? this.lanesOf(party) : [span.lane]) lane.bars.push(bar);
      }
    }
  }

  lanesOf(party) {
    return party.ranks.map((rank) => this.byRank.get(rank));
  }

  spanAt(laneIndex, index) {
    return this.lanes[laneIndex]?.spans[index];
  }

  hangOf(span) {
    return this.hangs.find((hang) => hang.span === span);
  }

  // What to have in view with a span: the whole of its stall, or the smallest longer span above it, such as its step.
  surroundings(span) {
    const encloses = (other) => other.row < span.row && other.start <= span.start && other.end >= span.end;
    const above = span.lane.spans.findLast((other) => encloses(other) && !this.hangOf(other));
    return this.hangOf(span) ?? above ?? span;
  }

  attemptIndexAt(seconds) {
    return Math.max(0, this.attempts.findLastIndex((attempt) => attempt.start <= seconds));
  }

  millisAt(seconds) {
    const attempt = this.attempts[this.attemptIndexAt(seconds)];
    return attempt.startMillis + (seconds - attempt.start) * 1000;
  }
}

function unpack(packed, lane, index) {
  const [start, length, row, level, error, colour, name, label] = packed;
  return {
    start: start / 1e6,
    end: (start + length) / 1e6,
    name: data.strings[name],
    label: data.strings[label],
    colour: data.strings[colour],
    row, level, error, packed, lane, index,
  };
}
