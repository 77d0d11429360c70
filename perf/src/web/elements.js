// Elements and numbers. Strings only ever become text nodes, so a client's names cannot be markup.
"use strict";

const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element[name] = value;
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(2).filter(Boolean));
  return element;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Gives `parent` these children by changing only what differs, so that focus, selections and clicks
// under way survive a refresh.
function patch(parent, children) {
  children.forEach((fresh, at) => {
    const old = parent.childNodes[at];
    if (!old) return parent.append(fresh);
    if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
    if (old instanceof Text) return old.data === fresh.data || (old.data = fresh.data);
    old.getAttributeNames().filter((name) => !fresh.hasAttribute(name)).forEach((name) => old.removeAttribute(name));
    for (const { name, value } of fresh.attributes) {
      if (name === "style") old.style.cssText = value;
      else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    }
    old.onclick = fresh.onclick;
    patch(old, [...fresh.childNodes]);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

const put = (parent, ...children) => patch(parent, [...html("div", {}, ...children).childNodes]);
const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? html("code", {}, part) : part));
const sentenceCase = (text) => text[0].toUpperCase() + text.slice(1).replaceAll("_", " ");
const byName = new Intl.Collator("en", { numeric: true }).compare;
const percent = (share) => `${Math.min(share, 1) * 100}%`;
const meter = (share, style = {}) =>
  html("span", { class: "meter" }, html("i", { style: { width: percent(share || 0), ...style } }));
const swatch = (color) => html("i", { class: "swatch", style: { background: color } });

const COLOR_COUNT = 8;
const color = (number) => `var(--line-${number % COLOR_COUNT})`;

const thousands = (...suffixes) => suffixes.map((suffix, power) => [1000 ** power, suffix]);
const SCALES = {
  count: thousands("", "k", "M", "G", "T"),
  per_second: thousands("/s", "k/s", "M/s", "G/s"),
  bytes: thousands(" B", " kB", " MB", " GB", " TB", " PB"),
  bytes_per_second: thousands(" B/s", " kB/s", " MB/s", " GB/s"),
  seconds: [[1e-9, " ns"], [1e-6, " µs"], [1e-3, " ms"], [1, " s"], [60, " min"], [3600, " h"], [172800, " days", 86400]],
};

// Three digits, with the prefix that suits them.
function show(value, unit) {
  if (value == null) return "–";
  if (unit === "share" && value > 0 && value < 0.0005) return "<0.1%";
  if (unit === "share") return `${Number((value * 100).toFixed(value < 0.1 ? 1 : 0))}%`;
  if (value === 0) return "0";
  if (unit === "count" && Number.isInteger(value) && value < 1e5) return value.toLocaleString("en");
  const [least, suffix, size = least] = SCALES[unit].findLast(([least]) => value >= least * 0.9995) ?? SCALES[unit][0];
  return Number((value / size).toPrecision(3)) + suffix;
}

byId("theme").onclick = () => {
  const root = document.documentElement;
  const now = root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  root.dataset.theme = now === "dark" ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme);
};
if (localStorage.getItem("theme")) document.documentElement.dataset.theme = localStorage.getItem("theme");
