// Gives Node the browser's globals that Grafana's libraries read as they load.
const { JSDOM } = require("jsdom");

const { window } = new JSDOM("", { url: "http://localhost:3000" });
window.matchMedia = () => ({ matches: false, addEventListener() {}, addListener() {} });
window.IntersectionObserver = class {};
for (const name of Object.getOwnPropertyNames(window)) {
  if (!(name in globalThis) || name === "CustomEvent") globalThis[name] = window[name];
}
require.extensions[".css"] = () => {};
