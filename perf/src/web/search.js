// The search page: counts over time as they come, and then the newest matches.
"use strict";

const SHOWN = 200;
const MESSAGE_CHARS_MAX = 2000;
const PERIODS = [1, 5, 15, 60, 300, 900, 3600, 10800, 43200, 86400, 604800];
const AGE_UNITS = { s: 1, m: 60, h: 3600, d: 86400, w: 604800 };
const LISTS = ["category", "word", "field"];

const form = byId("form");
const chart = new Chart("Matches over time", "");
let running = null;

// Spaces part the items, but not within double quotes.
const items = (text) => (text.match(/(?:[^\s"]|"[^"]*"?)+/g) ?? []).map((item) => item.replaceAll('"', ""));
const quoted = (list) => list.map((item) => (/\s/.test(item) ? `"${item}"` : item)).join(" ");
const stamp = (seconds) => new Date(seconds * 1000).toLocaleString("sv");

function secondsOf(text) {
  const [, count, unit] = text.trim().match(/^(\d+)\s*([smhdw])$/) ?? [];
  const seconds = unit ? Date.now() / 1000 - count * AGE_UNITS[unit] : Date.parse(text) / 1000;
  if (Number.isNaN(seconds)) throw new Error(`${text} is not an age such as 15m or 7d, or a time such as 2026-03-09T14:05Z`);
  return seconds;
}

function drawCounts({ counts }, since, until, every) {
  const known = new Map(counts.map(([time, count]) => [Date.parse(time) / 1000, count]));
  const points = [];
  for (let time = Math.floor(since / every) * every; time < until; time += every) {
    points.push([Math.max(time, since), known.get(time) ?? 0]);
  }
  const ticks = [0, 1, 2, 3, 4].map((part) => since + ((until - since) * part) / 4);
  const label = (time) => stamp(time).slice(...(until - since > 86400 ? [5, 16] : [11]));
  byId("chart").hidden = false;
  chart.update({
    lines: [{ name: `matches in ${show(every, "seconds")}`, color: color(0), points }],
    x: { min: since, max: until, ticks, label, describe: stamp },
    unit: "count",
  });
}

function marked(text, words) {
  const pattern = words.filter(Boolean).map((word) => word.replace(/[^\w\s]/g, (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`));
  const parts = pattern.length ? text.split(new RegExp(`(${pattern.join("|")})`, "i")) : [text];
  return parts.map((part, at) => (at % 2 ? html("mark", {}, part) : part));
}

function drawMatches(hits, total, words) {
  const text = ({ message, base64 }) => (message ?? `(not UTF-8) ${base64}`).slice(0, MESSAGE_CHARS_MAX).trimEnd();
  const row = (hit) => html("tr", {},
    html("td", { title: `Offset ${hit.offset}` }, stamp(Date.parse(hit.time) / 1000) + hit.time.slice(19, 23)),
    html("td", { title: hit.category }, hit.category), html("td", {}, marked(text(hit), words)));
  const heading = hits.length < total ? `The newest ${hits.length} of ${show(total, "count")} matches` : `${total} ${total === 1 ? "match" : "matches"}, newest first`;
  byId("matches").className = hits.length ? "card matches" : "card nothing";
  byId("matches").replaceChildren(...(hits.length
    ? [html("p", { class: "help" }, heading), html("table", {}, html("tbody", {}, hits.reverse().map(row)))]
    : [html("p", {}, "No message matches.")]));
}

async function* objectsOf(response) {
  let rest = "";
  for await (const text of response.body.pipeThrough(new TextDecoderStream())) {
    const lines = (rest + text).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

async function search(signal) {
  const [since, until] = [secondsOf(form.since.value), secondsOf(form.until.value || "0s")];
  const every = PERIODS.find((period) => period * 150 >= until - since) ?? PERIODS.at(-1);
  const query = new URLSearchParams({ since: form.since.value, every: `${every}s`, last: SHOWN, json: true, progress: true });
  for (const name of ["until", "regex"]) if (form[name].value) query.append(name, form[name].value);
  for (const name of LISTS) items(form[name].value).forEach((item) => query.append(name, item));
  const response = await fetch(new URL(`search?${query}`, location.origin + location.pathname), { signal });
  if (!response.ok) throw new Error(await response.text());
  const hits = [];
  let total = 0;
  for await (const object of objectsOf(response)) {
    if (!object.counts) {
      hits.push(object);
      continue;
    }
    total = object.matches;
    drawCounts(object, since, until, every);
    const [read, downloaded] = [object.scanned_bytes, object.downloaded_bytes].map((bytes) => show(bytes, "bytes"));
    put(byId("progress"), `Read ${read} · skipped ${show(object.skipped_blocks, "count")} blocks · downloaded ${downloaded}`);
  }
  drawMatches(hits, total, query.getAll("word"));
}

async function drawSaved() {
  const response = await fetch(new URL("search/saved", location.origin + location.pathname));
  const chip = (saved) => html("button", {
    type: "button", class: saved.problem ? "chip warning" : "chip", title: saved.problem ?? `Alerts above ${saved.above}`,
    onclick: () => {
      for (const name of LISTS) form[name].value = quoted(saved[name]);
      [form.regex.value, form.since.value, form.until.value] = [saved.regex[0] ?? "", `${saved.period_seconds}s`, ""];
      start();
    },
  }, `${saved.name} `, html("b", {}, show(saved.matches, "count")));
  if (response.ok) put(byId("saved"), (await response.json()).map(chip));
}

async function start() {
  running?.abort();
  const own = (running = new AbortController());
  history.replaceState(null, "", `#${new URLSearchParams([...new FormData(form)].filter(([, value]) => value))}`);
  [byId("problem").hidden, byId("go").textContent] = [true, "Stop"];
  document.body.classList.add("busy");
  const failure = await search(own.signal).then(drawSaved).catch((error) => error);
  if (running !== own) return;
  [running, byId("go").textContent] = [null, "Search"];
  document.body.classList.remove("busy");
  if (!failure) return;
  byId("problem").hidden = false;
  byId("matches").replaceChildren();
  put(byId("problem"), own.signal.aborted ? "Stopped. The counts cover only what was searched." : `The search failed: ${failure.message}`);
}

form.onsubmit = (event) => {
  event.preventDefault();
  if (running) running.abort();
  else start();
};
byId("chart").append(chart.element);
fetch(new URL("dashboard/overview/5m", location.origin + location.pathname)).then((response) => response.json()).then(({ pages }) => {
  const link = (title) => html("a", { href: `.#${title.toLowerCase()}` }, title);
  put(byId("pages"), pages.map(link), html("a", { href: "search.html", "aria-current": "page" }, "Search"));
});
for (const [name, value] of new URLSearchParams(location.hash.slice(1))) if (form[name] instanceof HTMLInputElement) form[name].value = value;
if (location.hash) start();
