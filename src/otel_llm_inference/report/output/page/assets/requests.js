// The requests, and the links to them. A request is a row: its place in each of the columns.
const book = readJson("request-data"), rows = book.columns;
// Every sentence comes whole from book.phrases, so that the page says what `explain` says.
const phrase = (number) => book.phrases[number];

// Clients choose ids, so one id can be that of many requests.
const rowsById = new Map();
rows.id.forEach((id, row) => { rowsById.get(id)?.push(row) ?? rowsById.set(id, [row]); });
const rowsWhere = (test) => [...rows.id.keys()].filter(test);
let otherIds = null;

function rowsNamed(id) {
  if (rowsById.has(id)) return rowsById.get(id);
  otherIds ??= new Set(rows.response_id.concat(rows.trace_id));
  return id && otherIds.has(id) ? rowsWhere((row) => rows.response_id[row] === id || rows.trace_id[row] === id) : [];
}

// A server puts a prefix before a client's X-Request-Id, but the client knows only what it sent.
const spellings = (id) => book.response_prefixes.map((prefix) => prefix + id);
const rowsAskedFor = (id) => spellings(id).map(rowsNamed).find((found) => found.length) ?? [];

function addressOf(row) {
  const namesakes = rowsById.get(rows.id[row]);
  return { request: rows.id[row], nth: namesakes.length > 1 ? namesakes.indexOf(row) + 1 : "" };
}

function linkToRow(row, text = rows.id[row]) {
  const link = addressLink("request", text, addressOf(row), () => explain(row));
  if (text !== rows.id[row]) link.title = rows.id[row];
  return link;
}

// Where an id can mean several requests, the link lists them all and does not guess.
function linkToId(id, found = rowsNamed(id)) {
  if (found.length < 2) return found.length ? linkToRow(found[0], id) : element("code", "", id);
  const link = linkToTable("request", id, { search: id });
  link.title = `List the ${count(found.length)} requests that this id can mean`;
  return link;
}

// A finding cuts a long id short. An id of digits alone could be any figure, and is left as text.
// One of letters alone could be any word, so it is a link only in a line that is about its request.
function linkIds(line) {
  const known = JSON.parse(line.dataset.rows ?? "[]");
  line.replaceChildren(...line.textContent.split(/(\s+)/).flatMap((word) => {
    const [, id, end] = word.match(/^(.*?)((?:\.\.\.)?[.,:;]?)$/s);
    if (/^[\s\d.,]*$/.test(id)) return [word];
    const found = end.startsWith("...") && id.length > 20 ? rowsWhere((row) => rows.id[row].startsWith(id)) : rowsNamed(id);
    const at = known.findIndex((row) => found.includes(row));
    if (at < 0 && /^[a-z]+$/i.test(id)) return [word];
    return found.length ? [linkToId(id, at < 0 ? found : known.splice(at, 1)), end] : [word];
  }));
}

// A step can have hundreds of requests, so the links are made only once its compile is opened.
function linkVictims(details) {
  for (const id of details.querySelectorAll(".victims code:not(:has(a))")) {
    if (id.dataset.row) id.replaceChildren(linkToRow(Number(id.dataset.row), id.textContent));
    else if (rowsNamed(id.textContent).length > 1) id.replaceChildren(linkToId(id.textContent));
  }
  const all = details.querySelector(".all-victims:empty"), waited = all ? rowsWhere(waitedFor(details.dataset.number)).length : 0;
  if (waited) all.append(linkToTable("", `List all that waited for it, in its step or behind it (${count(waited)})`, { compile: details.dataset.number }));
}

function waitedFor(number) {
  const details = [...document.querySelectorAll("#compiles details")].find((each) => each.dataset.number === number);
  if (!details) return () => false;
  const [start, end, engine] = JSON.parse(details.dataset.when);
  const inStep = new Set([...details.querySelectorAll(".victims [data-row]")].map((id) => Number(id.dataset.row)));
  return (row) => inStep.has(row) || (
    rows.compile_seconds[row] > 0 && (rows.engine?.[row] ?? 0) === engine && rows.start[row] < end && rows.start[row] + rows.seconds[row] > start
  );
}

const outcomeInWords = (outcome) => outcome.replace(/^\d+$/, "HTTP $&").slice(0, 40);

function badges(row) {
  const words = [[rows.outcome[row] && outcomeInWords(rows.outcome[row]), "error"], [rows.incomplete[row] && "incomplete", "note"]];
  return words.filter(([text]) => text).flatMap(([text, tone]) => [" ", element("span", `badge ${tone}`, text)]);
}
