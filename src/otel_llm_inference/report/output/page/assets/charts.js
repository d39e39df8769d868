// The charts, which share one axis of time.
const data = readJson("chart-data");
const tooltip = document.getElementById("tooltip");
const STEP_KINDS = ["decode", "prefill", "compile"];
const FONT = `11px ${getComputedStyle(document.body).fontFamily}`;
const WHOLE_NUMBERS = { incrs: [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power)) };
const TIME_STEPS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400];
const CLICK_PIXELS = 5; // a hand that moves less than this has clicked, and not dragged
const DOUBLE_CLICK_MS = 500;
const plots = [];
const resetButton = document.getElementById("reset-zoom");
let pendingClick;

// A canvas cannot read light-dark(), so an element is asked what the variable comes to.
function colour(variable) {
  tooltip.style.outlineColor = `var(--${variable})`;
  return getComputedStyle(tooltip).outlineColor;
}

const moment = (seconds) => clock(data.origin + seconds, 3);
// A new chart has no scale until it is first drawn.
const isZoomed = ({ scales: { x } }) => x.max !== null && (x.min > 0 || x.max < data.length);

// Bands go under the data, so that they do not tint it. Lines and flags go over it.
function drawMarks(plot, isUnderData) {
  const { ctx, bbox } = plot, pixel = devicePixelRatio;
  ctx.save();
  ctx.beginPath();
  ctx.rect(bbox.left - 5 * pixel, 0, bbox.width + 10 * pixel, bbox.top + bbox.height);
  ctx.clip();
  for (const kind of ["slowdown", "compile", "stall", "preemption", "crash"]) {
    const marks = data.marks.filter((mark) => mark.kind === kind);
    const isCrowded = marks.length > 40;
    ctx.fillStyle = colour(kind);
    for (const mark of marks) {
      const left = plot.valToPos(mark.start, "x", true);
      if (kind === "crash") {
        ctx.globalAlpha = 1;
        if (!isUnderData) ctx.fillRect(plot.valToPos(mark.end, "x", true) - 2 * pixel, 0, 3 * pixel, bbox.top + bbox.height);
        continue;
      }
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
  const lines = [...describe(time, plot), ...marks.slice(0, 4).map((mark) => [mark.label, mark.kind])];
  tooltip.replaceChildren(...lines.map(([text, variable, isPointedAt]) => {
    const line = element("div", "", isPointedAt ? element("b", "", text) : text);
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

// Ticks fall on round clock times, not on round times since the start.
function clockTicks(plot, _, min, max) {
  const step = TIME_STEPS.find((each) => (max - min) / each <= plot.bbox.width / devicePixelRatio / 95) ?? max - min;
  const first = Math.ceil((data.origin + min) / step) * step - data.origin;
  return Array.from({ length: Math.max(0, Math.floor((max - first) / step) + 1) }, (_, at) => first + at * step);
}

function addPlot(target, columns, { height, series, scale, axis, describe, afterDraw = () => {}, rowAt }) {
  const look = { stroke: colour("muted"), font: FONT, grid: { stroke: colour("line"), width: 1 }, ticks: { show: false } };
  const labels = (_, ticks) => ticks.map((tick) => clock(data.origin + tick + 5e-4, ticks[1] - ticks[0] < 0.09 ? 3 : ticks[1] - ticks[0] < 0.9 ? 1 : 0));
  const plot = new uPlot({
    width: target.clientWidth,
    height,
    padding: [12, 36, 0, 0],
    legend: { show: false },
    cursor: {
      y: false,
      points: { show: false },
      sync: { key: "time" },
      drag: { dist: CLICK_PIXELS, click: () => {} },
      bind: { dblclick: () => resetZoom },
    },
    scales: { x: { time: false, min: 0, max: data.length, range: (_, min, max) => [min, max] }, y: scale },
    axes: [
      { ...look, size: 24, gap: 4, splits: clockTicks, values: labels },
      { ...look, size: 56, space: 24, ...axis },
    ],
    series: [{}, ...series],
    hooks: {
      drawAxes: [(self) => drawMarks(self, true)],
      draw: [afterDraw, (self) => drawMarks(self, false)],
      setCursor: [(self) => showTooltip(self, describe)],
      setScale: [(self) => { resetButton.disabled = !isZoomed(self); }],
    },
  }, columns, target);
  plot.over.addEventListener("mouseleave", () => { tooltip.hidden = true; });
  if (rowAt) openOnClick(plot, rowAt);
  plots.push(plot);
}

// A click may be the first of a double-click, so it waits to see.
function openOnClick(plot, rowAt) {
  let pressedAt = 0;
  plot.over.style.cursor = "pointer";
  plot.over.addEventListener("mousedown", (event) => {
    pressedAt = event.clientX;
    clearTimeout(pendingClick);
  });
  plot.over.addEventListener("click", (event) => {
    const row = rowAt(plot);
    if (row < 0 || event.detail > 1 || Math.abs(event.clientX - pressedAt) >= CLICK_PIXELS) return;
    pendingClick = setTimeout(() => explain(row), DOUBLE_CLICK_MS);
  });
}

function zoomTo(min, max) {
  for (const plot of plots) plot.setScale("x", { min, max });
}

function resetZoom() {
  zoomTo(0, data.length);
}

// The place of the point that is nearest to the mouse on the screen, or -1 if none is within reach.
function nearestPoint(plot, eachPoint) {
  let [best, nearest] = [-1, 12 ** 2];
  eachPoint((x, y, place) => {
    const distance = (x - plot.cursor.left) ** 2 + (y - plot.cursor.top) ** 2;
    if (distance < nearest) [best, nearest] = [place, distance];
  });
  return best;
}

function logScale(values) {
  let [least, most] = [Infinity, 1e-4];
  for (const value of values) if (value > 0) [least, most] = [Math.min(least, value), Math.max(most, value)];
  const range = [10 ** Math.floor(Math.log10(Math.min(least, most)) - 0.05), 10 ** Math.ceil(Math.log10(most) + 0.05)];
  const powers = (_, ticks) => ticks.map((tick) => (Math.abs(Math.log10(tick) - Math.round(Math.log10(tick))) < 1e-6 ? tick : null));
  return {
    scale: { distr: 3, range: () => range },
    axis: {
      filter: powers,
      values: (_, ticks) => ticks.map((tick) => (tick === null ? null : duration(tick))),
      grid: { stroke: colour("line"), width: 1, filter: powers },
    },
  };
}

function addLatency(target) {
  const shift = book.origin - data.origin, kinds = [["time_to_first_token", "prefill"], ["seconds", "decode"]];
  const size = rows.id.length > 20000 ? 1.5 : rows.id.length > 500 ? 3 : 6;
  function eachPoint(plot, inCanvas, visit) {
    const { min, max } = plot.scales.x;
    for (const [field, variable] of kinds) {
      rows[field].forEach((value, row) => {
        const time = rows.start[row] + shift;
        if (value && time >= min - 1e-3 && time <= max) visit(plot.valToPos(time, "x", inCanvas), plot.valToPos(value, "y", inCanvas), row, variable);
      });
    }
  }
  const rowAt = (plot) => nearestPoint(plot, (visit) => eachPoint(plot, false, visit));
  addPlot(target, [[0, data.length], [null, null]], {
    height: 190,
    series: [{}],
    ...logScale([...rows.seconds, ...rows.time_to_first_token]),
    rowAt,
    afterDraw(plot) {
      const side = size * devicePixelRatio, fills = { prefill: colour("prefill"), decode: colour("decode"), error: colour("error") };
      eachPoint(plot, true, (x, y, row, variable) => {
        plot.ctx.fillStyle = fills[rows.outcome[row] && variable === "decode" ? "error" : variable];
        plot.ctx.fillRect(x - side / 2, y - side / 2, side, side);
      });
    },
    describe(time, plot) {
      const row = rowAt(plot), first = rows.time_to_first_token[row];
      if (row < 0) return [[moment(time)]];
      return [[rows.id[row]], [`took ${duration(rows.seconds[row])}`, "decode"], ...(first === null ? [] : [[`TTFT ${duration(first)}`, "prefill"]])];
    },
  });
}

function addLoad(target) {
  const { load } = data, lines = JSON.parse(target.dataset.lines).filter(([field]) => load[field]);
  const limit = lines[0][0] === "active" ? load.limit : null;
  const paths = uPlot.paths.stepped({ align: 1 });
  addPlot(target, [[...load.times, data.length], ...lines.map(([field]) => [...load[field], load[field].at(-1)])], {
    height: 110,
    series: lines.map(([, , variable]) => ({
      stroke: colour(variable), fill: colour(variable).replace("rgb(", "rgba(").replace(")", ", 0.15)"), width: 1.5, paths, points: { show: false },
    })),
    scale: { range: (_, least, peak) => [0, 1.06 * Math.max(1, peak, limit < 5 * peak ? limit : 0)] },
    axis: WHOLE_NUMBERS,
    afterDraw: (plot) => drawLimit(plot, limit),
    describe(time) {
      const at = Math.max(0, load.times.findLastIndex((each) => each <= time));
      return [[moment(time)], ...lines.map(([field, words, variable]) => [`${count(load[field][at])} ${words}`, variable])];
    },
  });
}

function addSteps(target) {
  const steps = data.steps.map(([time, seconds, kind, number, batch]) => ({ time, seconds, kind, number, batch }));
  const columns = STEP_KINDS.map((kind) => steps.map((step) => (step.kind === kind ? step.seconds : null)));
  const size = steps.length > 300 ? 3 : 6;
  addPlot(target, [steps.map((step) => step.time), ...columns], {
    height: 120,
    series: STEP_KINDS.map((kind) => ({
      paths: () => null,
      points: { show: true, size, width: 0, space: 0, fill: colour(kind) },
    })),
    ...logScale(steps.map((step) => step.seconds)),
    describe(time, plot) {
      const step = steps[nearestPoint(plot, (visit) => steps.forEach((each, at) => visit(plot.valToPos(each.time, "x"), plot.valToPos(each.seconds, "y"), at)))];
      if (!step) return [[moment(time)]];
      const batch = step.batch === null ? "" : `, batch of ${step.batch}`;
      return [[`Step ${step.number ?? ""} at ${moment(step.time)}: ${duration(step.seconds)}${batch}`, step.kind]];
    },
  });
}

function drawCharts() {
  const zoom = plots.length && isZoomed(plots[0]) ? [plots[0].scales.x.min, plots[0].scales.x.max] : null;
  for (const plot of plots.splice(0)) plot.destroy();
  for (const target of document.querySelectorAll(".chart")) {
    const { tier, lines } = target.dataset;
    if (tier) addCache(target, data.tiers[tier], tier === "0" ? 190 : 110);
    else (lines ? addLoad : target.id === "steps" ? addSteps : addLatency)(target);
  }
  if (zoom) zoomTo(...zoom);
}

// Paper is white, and a canvas keeps the colours that it was drawn in.
addEventListener("beforeprint", () => {
  const root = document.documentElement.dataset, { theme } = root;
  root.theme = "light";
  drawCharts();
  addEventListener("afterprint", () => {
    if (theme) root.theme = theme;
    else delete root.theme;
    drawCharts();
  }, { once: true });
});

if (resetButton) {
  resetButton.hidden = false;
  resetButton.addEventListener("click", resetZoom);
}
