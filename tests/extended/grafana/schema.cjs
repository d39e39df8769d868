// Checks dashboards against the types of @grafana/schema. It reads {name: dashboard}, and writes a list of faults.
const fs = require("fs");
const path = require("path");
const ts = require("typescript");

const panelTypes = (folder, name) =>
  `"@grafana/schema/dist/esm/raw/composable/${folder}/panelcfg/x/${name}PanelCfg_types.gen"`;

const HEADER = `
import type * as schema from "@grafana/schema";
import type { DataLink } from "@grafana/data";
import type * as timeseries from ${panelTypes("timeseries", "TimeSeries")};
import type * as stat from ${panelTypes("stat", "Stat")};
import type * as bargauge from ${panelTypes("bargauge", "BarGauge")};
// JSON holds an enum's value, and TypeScript would ask for its name.
type Json<T> = T extends string ? \`\${T}\` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;
type Field<Custom> = Omit<schema.FieldConfig, "custom" | "links"> & { custom?: Custom; links?: DataLink[] };
type Fields = { timeseries: Field<timeseries.FieldConfig>; stat: Field<never>; bargauge: Field<never> };
// The Prometheus data source adds these to an annotation, and the schema has no types for that data source.
type Annotation = Omit<schema.AnnotationQuery, "target"> & { target: object; titleFormat: string; textFormat: string };
`;

/** An override's property, such as `custom.lineWidth`, as the part of a field's configuration that it sets. */
const asField = ({ id, value }) => id.split(".").reduceRight((inner, key) => ({ [key]: inner }), value);

/** Each part of a dashboard, as [where it is, its type, its value]. */
function* parts(name, { panels, annotations, ...rest }) {
  yield [name, "schema.Dashboard", rest];
  for (const annotation of annotations.list) yield [`${name}: ${annotation.name}`, "Annotation", annotation];
  for (const panel of panels) {
    const where = `${name}: ${panel.title}`;
    yield [where, panel.type === "row" ? "schema.RowPanel" : "schema.Panel", panel];
    if (panel.type === "row") continue;
    yield [where, `${panel.type}.Options`, panel.options];
    const { defaults, overrides } = panel.fieldConfig;
    for (const field of [defaults, ...overrides.flatMap((each) => each.properties.map(asField))]) {
      yield [where, `Fields["${panel.type}"]`, field];
    }
  }
}

const all = Object.entries(JSON.parse(fs.readFileSync(0, "utf8"))).flatMap((entry) => [...parts(...entry)]);
const lines = all.map(([, type, value], index) => `const part${index}: Json<${type}> = ${JSON.stringify(value)};`);
// The file is never written. Its place beside node_modules is what lets TypeScript find the packages.
const file = path.join(process.env.NODE_PATH, "..", "dashboards.ts");
const options = {
  strict: true,
  skipLibCheck: true,
  types: [],
  target: ts.ScriptTarget.ES2022,
  module: ts.ModuleKind.ESNext,
  moduleResolution: ts.ModuleResolutionKind.Bundler,
};
const host = ts.createCompilerHost(options);
host.readFile = (name) => (name === file ? lines.join("\n") + HEADER : ts.sys.readFile(name));
const faults = ts.getPreEmitDiagnostics(ts.createProgram([file], options, host)).map((fault) => {
  const [where] = all[fault.file?.getLineAndCharacterOfPosition(fault.start).line] ?? ["the checker"];
  return `${where}: ${ts.flattenDiagnosticMessageText(fault.messageText, " ")}`;
});
console.log(JSON.stringify(faults));
