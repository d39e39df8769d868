// Says what each panel would show, by @grafana/data and @grafana/scenes.
// It reads a list of {panel, replies: {refId: Prometheus's result}}, and writes a list of each panel's series.
require("./browser.cjs");
const fs = require("fs");

// @grafana/data accepts any 7.x of this library. The argument names a release to use in place of the newest.
if (process.argv[2]) require("@braintree/sanitize-url").sanitizeUrl = require(process.argv[2]).sanitizeUrl;
const data = require("@grafana/data");
const { EmbeddedScene, SceneCanvasText, SceneTimeRange, sceneGraph } = require("@grafana/scenes");

const theme = data.createTheme();
const scene = new EmbeddedScene({ $timeRange: new SceneTimeRange(), body: new SceneCanvasText({ text: "" }) });
const replaceVariables = (text, variables, format) => sceneGraph.interpolate(scene, text, variables, format);

/** A stand-in for the Prometheus data source, which makes a frame of each series. */
function framesOf({ refId, legendFormat }, reply) {
  return reply.map(({ metric: labels, value, values = [value] }) => {
    const config = { displayNameFromDS: data.renderLegendFormat(legendFormat, labels) };
    const fields = [
      { name: "Time", type: "time", values: values.map(([seconds]) => seconds * 1000) },
      { name: labels.__name__ ?? "Value", type: "number", labels, config, values: values.map(([, text]) => +text) },
    ];
    return data.createDataFrame({ refId, fields });
  });
}

/** A stand-in for the list of a field's options, which is in Grafana's application and in none of its libraries. */
function optionsOf({ defaults, overrides }) {
  const { custom = {}, ...standard } = defaults;
  const ids = new Set([
    ...Object.keys(standard),
    ...Object.keys(custom).map((key) => `custom.${key}`),
    ...overrides.flatMap((override) => override.properties.map((property) => property.id)),
  ]);
  const option = (id) => ({
    id,
    name: id,
    path: id.replace("custom.", ""),
    isCustom: id.startsWith("custom."),
    process: id === "displayName" ? data.displayNameOverrideProcessor : data.identityOverrideProcessor,
    settings: { expandTemplateVars: true },
    shouldApply: (field) => field.type === "number",
  });
  return new data.FieldConfigOptionsRegistry(() => [...ids].map(option));
}

const shown = (name, value, colour, links, more) => ({
  name,
  text: data.formattedValueToString(value),
  colour: data.colorManipulator.asHexString(colour).toLowerCase(),
  links: links.map(({ title, href }) => ({ title, href })),
  ...more,
});

/** The series of a chart, each with its highest point as the tooltip writes it. */
function chart(frames) {
  data.cacheFieldDisplayNames(frames);
  return frames.map((frame) => {
    const field = frame.fields[1];
    const { max } = data.reduceField({ field, reducers: ["max"] });
    const links = field.getLinks({ valueRowIndex: field.values.indexOf(max) });
    const { color } = data.getFieldSeriesColor(field, theme);
    const more = { number: max, labels: field.labels, stacked: field.config.custom?.stacking?.mode === "normal" };
    return shown(data.getFieldDisplayName(field, frame, frames), field.display(max), color, links, more);
  });
}

/** The number of a stat, or the bars of a bar gauge. */
function reduced(frames, { fieldConfig, options: { reduceOptions } }) {
  const values = data.getFieldDisplayValues({ data: frames, fieldConfig, reduceOptions, replaceVariables, theme });
  return values.map(({ display, getLinks, view }) => {
    const more = { number: view ? display.numeric : null, labels: view?.dataFrame.fields[1].labels };
    return shown(display.title, display, display.color, getLinks?.() ?? [], more);
  });
}

function display({ panel, replies }) {
  if (panel.transformations) throw new Error(`${panel.title} has transformations, which this script does not apply.`);
  const { fieldConfig } = panel;
  const frames = data.applyFieldOverrides({
    data: panel.targets.flatMap((target) => framesOf(target, replies[target.refId])),
    fieldConfig,
    fieldConfigRegistry: optionsOf(fieldConfig),
    replaceVariables,
    theme,
  });
  return panel.type === "timeseries" ? chart(frames) : reduced(frames, panel);
}

console.log(JSON.stringify(JSON.parse(fs.readFileSync(0, "utf8")).map(display)));
