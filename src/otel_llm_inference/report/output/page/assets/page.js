// A compile's innermost frame is the last, and the one that matters.
function showInnermostFrames() {
  for (const stack of document.querySelectorAll("details pre.stack")) stack.scrollTop ||= stack.scrollHeight;
}

// The address has the zoom as two times, in seconds from the charts' left edge.
function keepZoomInAddress() {
  const zoom = () => (isZoomed(plots[0]) ? ["min", "max"].map((edge) => Number(plots[0].scales.x[edge].toFixed(6))).join("_") : "");
  watchAddress(["zoom"], () => {
    const [from, to] = chosen("zoom").split("_").map(Number), [min, max] = [Math.max(from, 0), Math.min(to, data.length)];
    if (min < max) zoomTo(min, max);
    else resetZoom();
  });
  // A chart takes its new scale only after the event that set it.
  for (const gesture of ["mouseup", "click", "dblclick"]) {
    addEventListener(gesture, () => {
      const before = zoom();
      setTimeout(() => { if (zoom() !== before) choose({ zoom: zoom() }); });
    }, true);
  }
}

// The theme is the reader's own, so it is kept in the browser and not in an address that may be shared.
const THEME_KEY = "otel-llm-inference.theme";

// A sandboxed frame, or a browser that blocks cookies, refuses storage. The theme then lasts until a reload.
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

const keptTheme = withStorage((storage) => storage.getItem(THEME_KEY));
if (["light", "dark"].includes(keptTheme)) document.documentElement.dataset.theme = keptTheme;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const themeButton = document.getElementById("theme");
themeButton.hidden = false;
themeButton.addEventListener("click", () => {
  const root = document.documentElement.dataset;
  root.theme = (root.theme ? root.theme === "dark" : prefersDark.matches) ? "light" : "dark";
  withStorage((storage) => storage.setItem(THEME_KEY, root.theme));
  drawCharts();
});
prefersDark.addEventListener("change", drawCharts);
addEventListener("resize", () => {
  for (const plot of plots) plot.setSize({ width: plot.root.parentElement.clientWidth, height: plot.height });
});
for (const line of document.querySelectorAll(".finding h3, .finding li")) linkIds(line);
for (const details of document.querySelectorAll("#compiles details")) details.addEventListener("toggle", () => linkVictims(details));
document.querySelectorAll("#compiles details[open]").forEach(linkVictims);
if (requestsCard) startTable();
startPanel();
document.addEventListener("toggle", showInnermostFrames, true);
showInnermostFrames();
drawCharts();
if (plots.length) keepZoomInAddress();
addEventListener("popstate", followAddress);
followAddress();
