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
for (const line of document.querySelectorAll(".finding h3, .finding li")) linkIds(line);
for (const details of document.querySelectorAll("#compiles details")) details.addEventListener("toggle", () => linkVictims(details));
document.querySelectorAll("#compiles details[open]").forEach(linkVictims);
if (requestsCard) startTable();
startPanel();
document.addEventListener("toggle", showInnermostFrames, true);
showInnermostFrames();
drawCharts();
addEventListener("hashchange", followAddress);
followAddress();
