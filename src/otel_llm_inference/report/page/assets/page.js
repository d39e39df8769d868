"use strict";
// Text from the recording reaches the page only through textContent.
const data = JSON.parse(document.getElementById("chart-data").textContent);
const tooltip = document.getElementById("tooltip");
const STEP_KINDS = ["decode", "prefill", "compile"];
const FONT = `11px ${getComputedStyle(document.body).fontFamily}`;
let plots = [];

// A canvas cannot read light-dark(), so an element is asked what the variable comes to.
function colour(variable) {
  tooltip.style.outlineColor = `var(--${variable})`;
  return getComputedStyle(tooltip).outlineColor;
}

function duration(seconds) {
  const [value, unit] = seconds >= 1 || seconds === 0 ? [seconds, "s"] : [seconds * 1000, "ms"];
  return `${Number(value.toPrecision(3)).toLocaleString("en")} ${unit}`;
}

const moment = (seconds) => `${seconds.toLocaleString("en", { maximumFractionDigits: 3 })} s`;
const seriesVariable = (index) => (data.hasRest && index === 0 ? "rest" : `series-${index % 10}`);

// Bands go under the data, so that they do not tint it. Lines and flags go over it.
function drawMarks(plot, isUnderData) {
  const { ctx, bbox } = plot, pixel = devicePixelRatio;
  ctx.save();
  ctx.beginPath();
  ctx.rect(bbox.left - 5 * pixel, 0, bbox.width + 10 * pixel, bbox.top + bbox.height);
  ctx.clip();
  for (const kind of ["slowdown", "compile", "stall", "preemption"]) {
    const marks = data.marks.filter((mark) => mark.kind === kind);
    const isCrowded = marks.length > 40;
    ctx.fillStyle = colour(kind);
    for (const mark of marks) {
      const left = plot.valToPos(mark.start, "x", true);
      const width = Math.max(pixel, plot.valToPos(mark.end, "x", true) - left);
      ctx.globalAlpha = isCrowded ? 0.12 : kind === "preemption" ? 0.8 : 0.2;
      if (isUnderData !== (kind === "preemption")) ctx.fillRect(left, bbox.top, width, bbox.height);
      ctx.globalAlpha = 1;
      if (isUnderData) continue;
      if (kind === "preemption") {
        const half = (isCrowded ? 2 : 4.5) * pixel, tip = left + pixel / 2;
        ctx.fill(new Path2D(`M${tip} ${bbox.top} l${-half} ${-1.7 * half} h${2 * half} z`));
      } else {
        ctx.fillRect(left, bbox.top - 3 * pixel, Math.max(width, 2 * pixel), 3 * pixel);
      }
    }
  }
  ctx.restore();
}

function drawLimit(plot, limit) {
  if (!limit || limit > plot.scales.y.max) return;
  const { ctx, bbox } = plot, y = Math.round(plot.valToPos(limit, "y", true));
  ctx.save();
  ctx.strokeStyle = colour("muted");
  ctx.lineWidth = devicePixelRatio;
  ctx.setLineDash([4 * devicePixelRatio, 4 * devicePixelRatio]);
  ctx.stroke(new Path2D(`M${bbox.left} ${y} h${bbox.width}`));
  ctx.restore();
}

function showTooltip(plot, describe) {
  if (!plot.over.matches(":hover")) return;
  const { left, top } = plot.cursor;
  tooltip.hidden = left < 0;
  if (tooltip.hidden) return;
  const time = plot.posToVal(left, "x"), reach = plot.posToVal(left + 4, "x") - time;
  const marks = data.marks.filter((mark) => mark.start - reach <= time && time <= mark.end + reach);
  const lines = [...describe(time), ...marks.slice(0, 4).map((mark) => [mark.label, mark.kind])];
  tooltip.replaceChildren(...lines.map(([text, variable]) => {
    const line = document.createElement("div");
    line.textContent = text;
    if (variable) {
      line.prepend(document.createElement("i"));
      line.firstChild.style.background = `var(--${variable})`;
    }
    return line;
  }));
  const box = plot.over.getBoundingClientRect(), x = box.left + left;
  const fits = x + 14 + tooltip.offsetWidth < innerWidth;
  tooltip.style.left = `${Math.max(0, fits ? x + 14 : x - 14 - tooltip.offsetWidth)}px`;
  tooltip.style.top = `${Math.max(0, Math.min(box.top + top + 14, innerHeight - tooltip.offsetHeight - 4))}px`;
}

function addPlot(element, columns, { height, series, scale, axis, describe, afterDraw = () => {} }) {
  const look = { stroke: colour("muted"), font: FONT, grid: { stroke: colour("line"), width: 1 }, ticks: { show: false } };
  const plot = new uPlot({
    width: element.clientWidth,
    height,
    padding: [12, 26, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false }, sync: { key: "time" }, bind: { dblclick: () => resetZoom } },
    scales: { x: { time: false, min: 0, max: data.length, range: (_, min, max) => [min, max] }, y: scale },
    axes: [
      { ...look, size: 24, gap: 4, space: 80, values: (_, ticks) => ticks.map(moment) },
      { ...look, size: 56, space: 24, ...axis },
    ],
    series: [{}, ...series],
    hooks: {
      drawAxes: [(self) => drawMarks(self, true)],
      draw: [(self) => drawMarks(self, false), afterDraw],
      setCursor: [(self) => showTooltip(self, describe)],
    },
  }, columns, element);
  plot.over.addEventListener("mouseleave", () => { tooltip.hidden = true; });
  plots.push(plot);
}

function resetZoom() {
  for (const plot of plots) plot.setScale("x", { min: 0, max: data.length });
}

function addCache(element, tier, height) {
  // Each request is drawn from zero up to its running total, the tallest first, so that the lower ones cover it.
  let total = data.times.map(() => 0);
  const stacked = tier.blocks.map((blocks) => (total = total.map((sum, at) => sum + blocks[at])));
  const peak = Math.max(1, ...total);
  const top = tier.limit && tier.limit < 2.5 * peak ? Math.max(peak, tier.limit) : peak;
  const paths = uPlot.paths.stepped({ align: 1 });
  const series = stacked.map((_, index) => ({ fill: colour(seriesVariable(index)), width: 0, paths, points: { show: false } }));
  addPlot(element, [data.times, ...stacked.reverse()], {
    height,
    series: series.reverse(),
    scale: { range: () => [0, top * 1.04] },
    axis: { incrs: [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power)) },
    afterDraw: (plot) => drawLimit(plot, tier.limit),
    describe(time) {
      const at = Math.max(0, data.times.findLastIndex((each) => each <= time));
      const holders = tier.blocks.map((blocks, index) => [blocks[at], index]).filter(([blocks]) => blocks);
      holders.sort((a, b) => b[0] - a[0]);
      return [
        [`${moment(time)}: ${total[at].toLocaleString("en")} ${tier.name} blocks`],
        ...holders.slice(0, 10).map(([blocks, index]) => [`${data.names[index]}: ${blocks.toLocaleString("en")}`, seriesVariable(index)]),
      ];
    },
  });
}

function addSteps(element) {
  const steps = data.steps.map(([time, seconds, kind, number, batch]) => ({ time, seconds, kind, number, batch }));
  const powers = steps.map((step) => Math.log10(step.seconds));
  const range = [10 ** Math.floor(Math.min(...powers) - 0.05), 10 ** Math.ceil(Math.max(...powers) + 0.05)];
  const columns = STEP_KINDS.map((kind) => steps.map((step) => (step.kind === kind ? step.seconds : null)));
  const isPowerOfTen = (value) => Math.abs(Math.log10(value) - Math.round(Math.log10(value))) < 1e-6;
  const size = steps.length > 300 ? 3 : 6;
  addPlot(element, [steps.map((step) => step.time), ...columns], {
    height: 130,
    series: STEP_KINDS.map((kind) => ({
      paths: () => null,
      points: { show: true, size, width: 0, space: 0, fill: colour(kind) },
    })),
    scale: { distr: 3, range: () => range },
    axis: {
      filter: (_, ticks) => ticks.map((tick) => (isPowerOfTen(tick) ? tick : null)),
      values: (_, ticks) => ticks.map((tick) => (tick === null ? null : duration(tick))),
      grid: { stroke: colour("line"), width: 1, filter: (_, ticks) => ticks.map((tick) => (isPowerOfTen(tick) ? tick : null)) },
    },
    describe(time) {
      const step = steps.reduce((best, each) => (Math.abs(each.time - time) < Math.abs(best.time - time) ? each : best));
      const batch = step.batch === null ? "" : `, batch of ${step.batch}`;
      return [[`Step ${step.number ?? ""} at ${moment(step.time)}: ${duration(step.seconds)}${batch}`, step.kind]];
    },
  });
}

function drawCharts() {
  for (const plot of plots.splice(0)) plot.destroy();
  if (!data) return;
  for (const element of document.querySelectorAll("[data-tier]")) {
    addCache(element, data.tiers[element.dataset.tier], element.dataset.tier === "0" ? 210 : 120);
  }
  if (data.steps.length) addSteps(document.getElementById("steps"));
}

function sortBy(heading) {
  const column = heading.cellIndex, body = heading.closest("table").tBodies[0];
  const wasSorted = heading.getAttribute("aria-sort");
  const descending = wasSorted ? wasSorted === "ascending" : column > 0;
  for (const each of heading.parentElement.cells) each.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const compare = column
    ? (a, b) => a.dataset.value - b.dataset.value
    : (a, b) => a.textContent.localeCompare(b.textContent, "en", { numeric: true });
  body.append(...[...body.rows].sort((a, b) => compare(a.cells[column], b.cells[column]) * (descending ? -1 : 1)));
}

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
for (const heading of document.querySelectorAll("#requests th")) heading.addEventListener("click", () => sortBy(heading));
document.addEventListener("toggle", showInnermostFrames, true);
showInnermostFrames();
drawCharts();
