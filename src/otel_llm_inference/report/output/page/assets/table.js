// The table of requests. The address says which rows it has, in which order, and which page of them shows.
const PAGE_ROWS = 100, MAX_OPTIONS = 500;
const NO_FILTER = { search: "", outcome: "", tenant: "", compile: "", page: "" };
const requestsCard = document.getElementById("requests"), search = document.getElementById("search");
const headings = [...document.querySelectorAll("#requests th")];
const byText = new Intl.Collator("en", { numeric: true }).compare;
const OUTCOMES = new Map([
  ["completed", (row) => !rows.outcome[row]],
  ["failed", (row) => rows.outcome[row] && !["aborted", "unread"].includes(rows.outcome[row])],
  ["preempted", (row) => rows.preemptions[row] > 0],
  ["incomplete", (row) => rows.incomplete[row]],
]);
let sortedRows = [], matchingRows = [], lowerCaseIds = null;

function linkToTable(className, text, filter) {
  return addressLink(className, text, filter, () => {
    choose({ ...NO_FILTER, request: "", nth: "", ...filter });
    requestsCard.scrollIntoView();
    search.focus({ preventScroll: true });
  });
}

const linkInTable = (row) => document.querySelector(`#requests tr[data-row="${row}"] a`);

function markOpenRow() {
  document.querySelector("#requests tr[aria-current]")?.removeAttribute("aria-current");
  linkInTable(openRow)?.closest("tr").setAttribute("aria-current", "true");
}

function sortRows() {
  const heading = [chosen("sort"), "seconds"].map((field) => headings.find((each) => each.dataset.field === field)).find(Boolean);
  const isAscending = chosen("order") === "ascending", sign = isAscending ? 1 : -1;
  for (const each of headings) each.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", isAscending ? "ascending" : "descending");
  const values = rows[heading.dataset.field], compare = "unit" in heading.dataset ? (a, b) => a - b : byText;
  // Those with no value come last in either order.
  const known = rowsWhere((row) => values[row] !== null).sort((a, b) => sign * compare(values[a], values[b]));
  sortedRows = known.concat(rowsWhere((row) => values[row] === null));
}

function sortBy(heading) {
  const was = heading.getAttribute("aria-sort"), isAscending = was ? was === "descending" : !("unit" in heading.dataset);
  choose({ sort: heading.dataset.field, order: isAscending ? "ascending" : "", page: "" });
}

// Part of an id is enough, but a tenant or an outcome must be whole: team-1 is not team-10. Whole ids come first.
function searched(some, text) {
  lowerCaseIds ??= [rows.id, rows.response_id, rows.trace_id].map((ids) => ids.map((id) => id?.toLowerCase()));
  const wanted = text.toLowerCase(), names = spellings(wanted), exact = [], whole = [], others = [];
  for (const row of some) {
    if (rows.id[row] === text) exact.push(row);
    else if (lowerCaseIds.some((ids) => names.includes(ids[row]))) whole.push(row);
    else if (lowerCaseIds.some((ids) => ids[row]?.includes(wanted))) others.push(row);
    else if (rows.tenant[row]?.toLowerCase() === wanted || rows.outcome[row]?.toLowerCase() === wanted) others.push(row);
  }
  return exact.concat(whole, others);
}

const hasOutcome = (name) => OUTCOMES.get(name) ?? ((row) => rows.outcome[row] === name);

function filterRows() {
  const [text, outcome, tenant, compile] = ["search", "outcome", "tenant", "compile"].map(chosen);
  const tests = [outcome && hasOutcome(outcome), tenant && ((row) => rows.tenant[row] === tenant), compile && waitedFor(compile)];
  matchingRows = tests.filter(Boolean).reduce((some, test) => some.filter(test), sortedRows);
  if (text.trim()) matchingRows = searched(matchingRows, text.trim());
  if (search.value !== text) search.value = text;
  for (const menu of requestsCard.querySelectorAll("select")) {
    const value = chosen(menu.name);
    if (![...menu.options].some((option) => option.value === value)) menu.add(new Option(value.slice(0, 60), value));
    menu.value = value;
  }
  document.getElementById("compile-filter").hidden = !compile;
  document.getElementById("clear-filters").hidden = !(text || outcome || tenant || compile);
}

function cellOf(row, { field, unit }) {
  const value = rows[field][row];
  if (field === "id") return element("td", "", linkToRow(row));
  if (field === "outcome") return element("td", "text muted", value ? "" : "completed", ...badges(row));
  if (field === "tenant") return element("td", value ? "text tenant" : "text muted", value || "-");
  return element("td", value ? "" : "muted", value === null ? "-" : unit && value ? duration(value) : count(value));
}

function lineOf(row) {
  const line = element("tr", "", ...headings.map((heading) => cellOf(row, heading.dataset)));
  line.dataset.row = row;
  line.addEventListener("click", () => { line.querySelector("a").focus({ preventScroll: true }); explain(row); });
  return line;
}

const lastPage = () => Math.max(1, Math.ceil(matchingRows.length / PAGE_ROWS));
const nearestPage = (number) => Math.min(Math.max(Math.trunc(number) || 1, 1), lastPage());

function showPage() {
  const page = nearestPage(chosen("page")), first = (page - 1) * PAGE_ROWS, shown = matchingRows.slice(first, first + PAGE_ROWS);
  requestsCard.querySelector("tbody").replaceChildren(...shown.map(lineOf));
  requestsCard.querySelector(".scroll").scrollTop = 0;
  markOpenRow();
  const range = `Requests ${count(first + 1)} to ${count(first + shown.length)} of ${count(matchingRows.length)}.`;
  document.getElementById("found").textContent = shown.length ? range : "No request matches.";
  const pager = document.getElementById("pager");
  pager.hidden = lastPage() === 1;
  Object.assign(pager.querySelector("input"), { value: page, max: lastPage() });
  pager.querySelector("span").textContent = count(lastPage());
  // A button that is really disabled would drop the focus.
  for (const button of pager.querySelectorAll("button")) button.ariaDisabled = nearestPage(page + Number(button.value)) === page;
}

function turnTo(number) {
  const page = nearestPage(number);
  document.querySelector("#pager input").value = page;
  choose({ page: page > 1 ? page : "" });
}

function commonest(values) {
  const counts = new Map();
  for (const value of values) if (value) counts.set(value, (counts.get(value) ?? 0) + 1);
  return [...counts].sort((a, b) => b[1] - a[1]).slice(0, MAX_OPTIONS);
}

function fillMenus() {
  const [outcomes, tenants] = ["outcome", "tenant"].map((name) => requestsCard.querySelector(`select[name="${name}"]`));
  const kinds = [...OUTCOMES].map(([name, test]) => [name, rowsWhere(test).length]).filter(([name, total]) => total || name !== "incomplete");
  for (const [name, total] of [...kinds, ...commonest(rows.outcome).filter(([name]) => !OUTCOMES.has(name))]) {
    outcomes.add(new Option(`${outcomeInWords(name)} (${count(total)})`, name));
  }
  for (const [name, total] of commonest(rows.tenant).sort((a, b) => byText(a[0], b[0]))) {
    tenants.add(new Option(`${name.slice(0, 60)} (${count(total)})`, name));
  }
}

function startTable() {
  fillMenus();
  requestsCard.querySelector(".filters").hidden = false;
  // Back undoes a whole search, and not one letter of it.
  let typed = null;
  search.addEventListener("input", () => {
    choose({ search: search.value, page: "" }, { isCorrection: typed === location.hash });
    typed = search.value ? location.hash : null;
  });
  search.addEventListener("blur", () => { typed = null; });
  for (const menu of requestsCard.querySelectorAll("select")) menu.addEventListener("change", () => choose({ [menu.name]: menu.value, page: "" }));
  for (const heading of headings) heading.addEventListener("click", () => sortBy(heading));
  for (const button of document.querySelectorAll("#pager button")) {
    button.addEventListener("click", () => turnTo(nearestPage(chosen("page")) + Number(button.value)));
  }
  document.querySelector("#pager input").addEventListener("change", (event) => turnTo(event.target.value));
  document.getElementById("clear-filters").addEventListener("click", () => { choose(NO_FILTER); search.focus(); });
  const traced = new Set(rows.tenant);
  for (const name of document.querySelectorAll("#tenants td:first-child code")) {
    if (traced.has(name.textContent)) name.replaceChildren(linkToTable("", name.textContent, { tenant: name.textContent }));
  }
  watchAddress(["sort", "order"], sortRows);
  watchAddress(["sort", "order", "search", "outcome", "tenant", "compile"], filterRows);
  watchAddress(["sort", "order", ...Object.keys(NO_FILTER)], showPage);
}
