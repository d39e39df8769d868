// The table of requests, and the explanation of one. A request is its place in each of the columns.
const book = readJson("request-data"), rows = book.columns;
const SHOWN_ROWS = 100;
const rowOf = new Map([rows.response_id, rows.id].flatMap((ids) => ids.map((id, row) => [id, row])));
const panel = document.getElementById("explanation"), search = document.getElementById("search");
const headings = [...document.querySelectorAll("#requests th")];
let sorted = null;

function linkTo(id, text = id, row = rowOf.get(id)) {
  if (row === undefined) return element("code", "", text);
  const link = element("a", "request", text);
  link.href = "#";
  link.addEventListener("click", (event) => { event.preventDefault(); explain(row); });
  return link;
}

function bar(label, left, width, kind, seconds, title = "") {
  const fill = element("i", `part ${kind.split(".")[0]}`);
  Object.assign(fill.style, { left: `${100 * left}%`, width: `${100 * Math.min(width, 1 - left)}%` });
  const line = element("div", "span", element("span", "label", label), element("span", "track", fill), element("span", "number", duration(seconds)));
  line.title = title;
  return line;
}

// Every sentence comes whole from book.phrases, so that the page says what `explain` says.
const phrase = (number) => book.phrases[number];

function sentence(entry) {
  if (!Array.isArray(entry)) return element("li", "", phrase(entry));
  const [who, rest] = entry;
  return element("li", "", typeof who === "number" ? linkTo(rows.id[who], rows.id[who], who) : linkTo(who), phrase(rest));
}

function explain(row) {
  const whole = rows.seconds[row] || 1e-9, flat = rows.parts[row], parts = [], advice = rows.advice[row];
  for (let at = 0; at < flat.length; at += 2) parts.push([...book.parts[flat[at]], flat[at + 1]]);
  parts.sort((a, b) => b[2] - a[2]);
  const facts = [`arrived ${clock(book.origin + rows.start[row], 3)} UTC`, ...rows.facts[row].map(phrase), `trace ${rows.trace_id[row]}`];
  panel.querySelector("div").replaceChildren(
    element("h2", "", element("code", "", rows.id[row]), " ", phrase(rows.took[row]), " ", ...badges(row)),
    element("p", "muted", facts.join(" \u00b7 ")),
    element("ul", "why", ...rows.why[row].map(sentence)),
    advice === null ? "" : element("p", "advice", element("b", "", "Fix: "), phrase(advice)),
    rows.timeline[row].length ? element("h4", "", "Timeline") : "",
    ...rows.timeline[row].slice(0, 24).map(([name, start, seconds]) => bar(name, start / whole, seconds / whole, name, seconds)),
    parts.length ? element("h4", "", "Where its time went") : "",
    ...parts.filter((part) => part[2] >= whole / 200).map(([name, words, seconds]) => bar(name, 0, seconds / whole, name, seconds, words)),
  );
  if (!panel.open) panel.show();
}

function badges(row) {
  const words = [[rows.outcome[row]?.replace(/^\d+$/, "HTTP $&"), "error"], [rows.incomplete[row] && "incomplete", "note"]];
  return words.filter(([text]) => text).flatMap(([text, tone]) => [" ", element("span", `badge ${tone}`, text.slice(0, 40))]);
}

function showRows() {
  const heading = headings.find((each) => each.hasAttribute("aria-sort")), values = rows[heading.dataset.field];
  const sign = heading.getAttribute("aria-sort") === "descending" ? -1 : 1;
  const compare = heading.cellIndex ? (a, b) => (a ?? -1) - (b ?? -1) : new Intl.Collator("en", { numeric: true }).compare;
  sorted ??= [...values.keys()].sort((a, b) => sign * compare(values[a], values[b]));
  const wanted = search.value.trim(), texts = [rows.id, rows.response_id, rows.trace_id, rows.tenant, rows.outcome];
  const found = wanted ? sorted.filter((row) => texts.some((column) => column[row]?.includes(wanted))) : sorted;
  heading.closest("table").tBodies[0].replaceChildren(...found.slice(0, SHOWN_ROWS).map((row) => {
    const cells = headings.slice(1).map(({ dataset: { field, unit } }) => {
      const value = rows[field][row];
      return element("td", value ? "" : "muted", value === null ? "-" : unit && value ? duration(value) : count(value));
    });
    const line = element("tr", "", element("td", "", linkTo(rows.id[row], rows.id[row], row), ...badges(row)), ...cells);
    line.addEventListener("click", () => explain(row));
    return line;
  }));
  const tally = document.getElementById("found"), [matching, shown] = tally.children;
  [matching.textContent, shown.textContent] = [count(found.length), count(Math.min(found.length, SHOWN_ROWS))];
  tally.hidden = false;
}

function sortBy(heading) {
  const wasSorted = heading.getAttribute("aria-sort");
  const descending = wasSorted ? wasSorted === "ascending" : heading.cellIndex > 0;
  for (const each of headings) each.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  sorted = null;
  showRows();
}

// A finding cuts a long id short. An id of digits alone could be any figure, and is left as text.
function linkIds(line) {
  line.replaceChildren(...line.textContent.split(/(\s+)/).flatMap((word) => {
    const [, id, end] = word.match(/^(.*?)((?:\.\.\.)?[.,:;]?)$/s);
    const row = end.startsWith("...") && id.length > 20 ? rows.id.findIndex((each) => each.startsWith(id)) : rowOf.get(id);
    return row >= 0 && !/^[\d.,]*$/.test(id) ? [linkTo(id, id, row), end] : [word];
  }));
}
