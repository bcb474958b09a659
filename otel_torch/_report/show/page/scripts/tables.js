// The tables of show/tables.py.
import { $, element, fill, prose } from "./dom.js";

const SHOWN_ROWS = 16;

function table({ title, header, measures, rows }) {
  const heads = header.map((name, index) => element("th", "", name, element("small", "", measures[index])));
  // The first cell is a name from the job, and any other may be a sentence of ours.
  const row = (cells) => element("tr", "", ...cells.map((cell, index) => (
    element("td", "", ...(index ? prose(cell) : [cell]))
  )));
  const body = element("tbody");
  const node = element("table", header.length ? "figures" : "",
    header.length > 0 && element("thead", "", element("tr", "", ...heads)), body);
  const section = element("section", "", element("h2", "", title), node);
  fill(body, rows, SHOWN_ROWS, row, "rows", section);
  return section;
}

export function showTables(tables) {
  $("tables").replaceChildren(...tables.map(table));
}
