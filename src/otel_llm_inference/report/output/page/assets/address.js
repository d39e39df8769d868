// What the reader has chosen lives in the address, after the "#". So Back, a reload and a shared link all restore it.
const chosen = (name) => new URLSearchParams(location.hash.slice(1)).get(name) ?? "";
const addressWatchers = [];

// An empty value takes its name out of the address.
function fragment(changes, base = "") {
  const values = new URLSearchParams(base.slice(1));
  for (const [name, value] of Object.entries(changes)) value ? values.set(name, value) : values.delete(name);
  return `#${values}`;
}

function choose(changes, { isCorrection = false } = {}) {
  const next = fragment(changes, location.hash);
  if (next === fragment({}, location.hash)) return;
  history[isCorrection ? "replaceState" : "pushState"](null, "", next);
  followAddress();
}

// It is called at the start, and whenever one of these names has a new value.
function watchAddress(names, show) {
  addressWatchers.push({ names, show, shown: null });
}

function followAddress() {
  for (const watcher of addressWatchers) {
    const values = JSON.stringify(watcher.names.map(chosen));
    if (values === watcher.shown) continue;
    watcher.shown = values;
    watcher.show();
  }
}

// The link's own address has only its subject, for a copy or a new tab. A plain click keeps the other choices.
function addressLink(className, text, changes, follow = () => choose(changes)) {
  const link = element("a", className, text);
  link.href = fragment(changes);
  link.addEventListener("click", (event) => {
    event.stopPropagation();
    if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    follow();
  });
  return link;
}
