// A compile's innermost frame is the last, and the one that matters.
function showInnermostFrames() {
  for (const stack of document.querySelectorAll("details pre.stack")) stack.scrollTop ||= stack.scrollHeight;
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const themeButton = document.getElementById("theme");
themeButton.hidden = false;
themeButton.addEventListener("click", () => {
  const root = document.documentElement.dataset;
  root.theme = (root.theme ? root.theme === "dark" : prefersDark.matches) ? "light" : "dark";
  drawCharts();
});
prefersDark.addEventListener("change", drawCharts);
addEventListener("resize", () => {
  for (const plot of plots) plot.setSize({ width: plot.root.parentElement.clientWidth, height: plot.height });
});
addEventListener("keydown", (event) => { if (event.key === "Escape") panel.close(); });
panel.querySelector("button").addEventListener("click", () => panel.close());
for (const heading of headings) heading.addEventListener("click", () => sortBy(heading));
for (const line of document.querySelectorAll(".finding h3, .finding li")) linkIds(line);
if (search) {
  search.hidden = false;
  search.addEventListener("input", showRows);
  showRows();
}
document.addEventListener("toggle", showInnermostFrames, true);
showInnermostFrames();
drawCharts();
