// The panel that explains the request that the address names.
const panel = document.getElementById("explanation"), closeButton = panel.querySelector("button");
const reportTitle = document.title;
let openRow = null, opener = null, lastPressed = null;

function explain(row) {
  const focused = document.activeElement;
  if (!panel.contains(focused)) opener = focused === document.body ? lastPressed : focused;
  choose(addressOf(row));
}

const closePanel = () => choose({ request: "", nth: "" });

function bar(label, left, width, kind, seconds) {
  const fill = element("i", `part ${kind.split(".")[0]}`);
  Object.assign(fill.style, { left: `${100 * left}%`, width: `${100 * Math.min(width, 1 - left)}%` });
  return element("div", "span", element("span", "label", label), element("span", "track", fill), element("span", "number", duration(seconds)));
}

function partBar({ name, words, seconds }, whole) {
  const line = bar(words, 0, seconds / whole, name, seconds);
  line.classList.add("with-share");
  line.firstChild.append(" ", element("code", "muted", name));
  line.append(element("span", "number", `${Math.max(1, Math.round((100 * seconds) / whole))}%`));
  return line;
}

function sentence(entry) {
  if (!Array.isArray(entry)) return element("li", "", phrase(entry));
  const [who, rest] = entry;
  return element("li", "", typeof who === "number" ? linkToRow(who) : linkToId(who), phrase(rest));
}

function explanationOf(row) {
  const whole = rows.seconds[row] || 1e-9, flat = rows.parts[row], parts = [], advice = rows.advice[row];
  for (let at = 0; at < flat.length; at += 3) parts.push({ name: book.parts[flat[at]], words: phrase(flat[at + 1]), seconds: flat[at + 2] });
  parts.sort((a, b) => b.seconds - a.seconds);
  const estimated = phrase(rows.estimated[row]), laterPhases = rows.timeline[row].length - book.max_phases;
  const facts = [`arrived ${clock(book.origin + rows.start[row], 3)} UTC`, ...rows.facts[row].map(phrase), `trace ${rows.trace_id[row]}`];
  const { request: id, nth } = addressOf(row);
  return [
    element("h2", "", element("code", "", id), " ", phrase(rows.took[row]), " ", ...badges(row)),
    element("p", "muted", facts.join(" \u00b7 ")),
    nth && element("p", "muted", `This is number ${count(nth)} of `, linkToTable("", `${count(rowsById.get(id).length)} requests with this id`, { search: id }), "."),
    element("ul", "why", ...rows.why[row].map(sentence)),
    estimated && element("p", "estimated muted", element("b", "", "Estimated: "), estimated),
    advice === null ? "" : element("p", "advice", element("b", "", "Fix: "), phrase(advice)),
    rows.timeline[row].length ? element("h4", "", "Timeline") : "",
    ...rows.timeline[row].slice(0, book.max_phases).map(([name, start, seconds]) => bar(name, start / whole, seconds / whole, name, seconds)),
    laterPhases > 0 ? element("p", "muted", `and ${count(laterPhases)} more`) : "",
    parts.length ? element("h4", "", "Where its time went") : "",
    ...parts.map((part) => partBar(part, whole)),
  ];
}

// An address can be typed by hand, or be meant for another page.
function whyNoRequest(id, found) {
  const all = linkToTable("", `${count(found)} request${found > 1 ? "s" : ""}`, { search: id });
  const words = found ? ["This id is that of ", all, ", and the address does not pick one."] : ["No request on this page has this id."];
  return [element("h2", "", element("code", "", id.slice(0, 256))), element("p", "", ...words)];
}

function showPanel() {
  const id = chosen("request"), found = id ? rowsAskedFor(id) : [], lastRow = openRow;
  openRow = found[(chosen("nth") || (found.length === 1 ? 1 : 0)) - 1] ?? null;
  document.title = openRow === null ? reportTitle : `${id} \u00b7 ${reportTitle}`;
  markOpenRow();
  if (!id) return hidePanel(lastRow);
  panel.querySelector("div").replaceChildren(...(openRow === null ? whyNoRequest(id, found.length) : explanationOf(openRow)));
  if (!panel.open) panel.show();
  panel.scrollTop = 0;
  closeButton.focus({ preventScroll: true });
}

// The focus goes back to what opened the panel. After a reload, or once the table is redrawn, that is gone.
function hidePanel(lastRow) {
  if (!panel.open) return;
  const focused = document.activeElement, wasElsewhere = focused !== document.body && !panel.contains(focused);
  panel.close();
  const target = wasElsewhere ? focused : opener?.isConnected ? opener : linkInTable(lastRow) ?? search;
  if (target?.tabIndex < 0) target.tabIndex = -1;  // a chart can then take the focus
  target?.focus({ preventScroll: true });
}

function startPanel() {
  addEventListener("pointerdown", (event) => { lastPressed = event.target.closest(".chart, section"); }, true);
  addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || !panel.open) return;
    event.preventDefault();  // or it would also empty the search box
    closePanel();
  });
  closeButton.addEventListener("click", closePanel);
  watchAddress(["request", "nth"], showPanel);
}
