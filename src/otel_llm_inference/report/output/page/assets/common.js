"use strict";
// Text from the recording reaches the page only through textContent.
const readJson = (id) => JSON.parse(document.getElementById(id).textContent);
const count = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });

function duration(seconds) {
  const [value, unit] = seconds >= 1 || seconds === 0 ? [seconds, "s"] : [seconds * 1000, "ms"];
  return `${Number(value.toPrecision(3)).toLocaleString("en")} ${unit}`;
}

function clock(seconds, decimals = 0) {
  return new Date(seconds * 1000).toISOString().slice(11, decimals ? 20 + decimals : 19);
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}
