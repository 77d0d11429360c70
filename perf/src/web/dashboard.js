// The live dashboard. The server says what each page holds; this only draws it.
"use strict";

const RANGES = ["5m", "1h", "6h"];
const TICK_SECONDS = { 300: 60, 3600: 600, 21600: 3600 };
const ROWS_AT_FIRST = 8;
const REFRESH_MS = 1000;
const PATIENCE_MS = 5000;

const state = { pages: ["overview"], charts: [], colors: new Map(), order: null, isPaused: false, asked: 0 };

function wanted() {
  const [page, range] = location.hash.slice(1).split("/");
  return { page: state.pages.includes(page) ? page : "overview", range: RANGES.includes(range) ? range : RANGES[0] };
}

const isPastLimit = ({ value, limit }) => value != null && value > limit;
const placed = ({ title, place }) => (place ? `${title} (${place})` : title);

function health({ server, checks }) {
  const failing = checks.filter(isPastLimit);
  if (server.starting) return { level: "warning", title: "Starting", text: `${sentenceCase(server.starting)}.` };
  if (!failing.length) return { level: "good", title: "Healthy", text: `All ${checks.length} checks pass.` };
  const isCritical = failing.some((check) => check.severity === "critical");
  return {
    level: isCritical ? "critical" : "warning",
    title: isCritical ? "Unhealthy" : "Needs attention",
    text: failing.map((check) => `${check.summary} See \`${check.alert}\` in the runbook.`).join(" "),
  };
}

function showState({ level, title }) {
  byId("state").className = `state ${level}`;
  put(byId("state"), title);
}

function verdictCard(id, question, { level, title, text }, list) {
  return html("section", { id, class: `card verdict ${level}` },
    html("p", { class: "question" }, question), html("h2", {}, title), html("p", { class: "help" }, withCode(text)), list);
}

function healthCard(view) {
  const row = (check) => html("li", { class: isPastLimit(check) ? check.severity : "good", title: `Limit: ${show(check.limit, check.unit)}` },
    html("i", { "aria-label": isPastLimit(check) ? "failing" : "passing", role: "img" }, isPastLimit(check) ? "!" : "✓"),
    html("span", {}, isPastLimit(check) ? placed(check) : check.title), html("b", {}, show(check.value, check.unit)));
  return verdictCard("health", "Is it healthy?", health(view), html("ul", { class: "checks" }, view.checks.map(row)));
}

function bottleneckCard({ resources }) {
  const tight = resources.find(isPastLimit);
  const verdict = tight
    ? { level: "warning", title: placed(tight), text: tight.advice }
    : { level: "calm", title: "None in the server", text: "Nothing is near its limit, so the clients set the pace." };
  const row = (resource) => html("li", { class: isPastLimit(resource) ? "warning" : null },
    html("span", {}, resource.title, resource.value >= 0.005 && resource.place && html("small", {}, resource.place)),
    meter(resource.value), html("b", {}, show(resource.value && Math.min(resource.value, 1), "share")));
  const known = resources.filter((resource) => resource.value != null);
  return verdictCard("bottleneck", "What is the bottleneck?", verdict, html("ul", { class: "resources" }, known.map(row)));
}

// A name keeps its color from chart to chart, unless another line of the same chart has that one.
function colorsFor(panel) {
  const group = panel.by ?? panel.title;
  if (!state.colors.has(group)) state.colors.set(group, new Map());
  const [known, taken] = [state.colors.get(group), new Set()];
  return panel.lines.map(({ name }) => {
    if (!known.has(name)) known.set(name, group === "core" ? Number(name.split(" ")[1]) : known.size);
    let number = known.get(name) % COLOR_COUNT;
    while (taken.has(number) && taken.size < COLOR_COUNT) number = (number + 1) % COLOR_COUNT;
    taken.add(number);
    return color(number);
  });
}

// A young server's history fills the chart, which widens until it spans the range.
function timeAxis(view, now) {
  const span = Math.min(view.range_seconds, Math.max(view.ages[0] ?? 0, view.range_seconds / 5));
  const step = TICK_SECONDS[view.range_seconds] / (span < view.range_seconds / 2.5 ? 3 : 1);
  const ticks = [];
  for (let tick = Math.ceil((now - span) / step) * step; tick <= now; tick += step) ticks.push(tick);
  const clock = (time) => new Date(time * 1000).toLocaleTimeString("en-GB");
  return { min: now - span, max: now, ticks, label: (time) => clock(time).slice(0, step < 60 ? 8 : 5), describe: clock };
}

function drawPanels(view) {
  if (state.charts.page !== view.title) {
    state.charts = Object.assign(view.panels.map((panel) => new Chart(panel.title, panel.help)), { page: view.title });
    Object.assign(state, { order: null, showsAllRows: false });
    byId("panels").replaceChildren(...state.charts.map((chart) => chart.element));
  }
  const x = timeAxis(view, state.received);
  view.panels.forEach((panel, at) => {
    const colors = colorsFor(panel);
    const lines = panel.lines.map(({ name, values }, line) => ({
      name, color: colors[line], note: values.at(-1) != null && show(values.at(-1), panel.unit),
      points: values.map((value, point) => [state.received - view.ages[point], value]),
    }));
    if (panel.by) lines.sort((a, b) => byName(a.name, b.name));
    const whenEmpty = view.ages.length ? "None in this period" : "No history yet";
    state.charts[at].update({ lines, x, unit: panel.unit, more: panel.hidden, whenEmpty });
  });
}

function tableCard({ by, columns }, rows) {
  // -1 is the column of names.
  const { column, sign } = state.order ?? (by === "core" ? { column: -1, sign: 1 } : { column: 0, sign: -1 });
  const difference = (a, b) => (column < 0 ? byName(a.name, b.name) : (a.values[column] ?? -1) - (b.values[column] ?? -1));
  rows.sort((a, b) => sign * difference(a, b) || byName(a.name, b.name));
  const heading = (title, at) => html("th", {
    scope: "col", "aria-sort": at === column ? (sign > 0 ? "ascending" : "descending") : null,
  }, html("button", {
    type: "button",
    onclick: () => {
      state.order = { column: at, sign: at === column ? -sign : at < 0 ? 1 : -1 };
      draw(state.view);
    },
  }, title));
  const whole = columns[0].unit === "share" ? 1 : Math.max(...rows.map((row) => row.values[0] ?? 0));
  const line = ({ name, values }) => html("tr", {},
    html("th", { scope: "row", title: name }, name),
    values.map((value, at) => html("td", { class: value ? null : "faint" },
      at === 0 && meter(value / whole), html("span", {}, show(value, columns[at].unit)))));
  return html("section", { class: "card rows" }, html("table", {},
    html("thead", {}, html("tr", {}, heading(sentenceCase(by), -1), columns.map(({ title }, at) => heading(title, at)))),
    html("tbody", {}, rows.slice(0, state.showsAllRows ? undefined : ROWS_AT_FIRST).map(line))),
  rows.length > ROWS_AT_FIRST && html("button", {
    type: "button", class: "more",
    onclick: () => {
      state.showsAllRows = !state.showsAllRows;
      draw(state.view);
    },
  }, state.showsAllRows ? "Show fewer" : `Show all ${rows.length}`));
}

function draw(view) {
  const { page, range } = wanted();
  const link = (target, isCurrent, text) => html("a", { href: `#${target}`, "aria-current": isCurrent ? "page" : null }, text);
  put(byId("pages"), view.pages.map((title) => link(`${title.toLowerCase()}/${range}`, title === view.title, title)),
    html("a", { href: "search.html" }, "Search"));
  put(byId("ranges"), RANGES.map((own) => link(`${page}/${own}`, own === range, own)));
  showState(health(view));
  document.title = `${view.title} · Roundhouse at ${location.host}`;
  const { version, cores, uptime } = view.server;
  put(byId("server"), `Roundhouse ${version} · ${cores} ${cores === 1 ? "core" : "cores"} · up ${show(Math.ceil(uptime), "seconds")}`);

  const isOverview = view.title === view.pages[0];
  // The overview lists every operation that there is, used or not.
  const rows = view.table.rows.filter((row) => !isOverview || row.values.some(Boolean));
  const isUnused = !isOverview && !rows.length;
  put(byId("verdicts"), isOverview && [healthCard(view), bottleneckCard(view)]);
  put(byId("figures"), !isUnused && view.figures.map(({ title, unit, value }) =>
    html("div", { class: "card figure" }, html("span", {}, title), html("b", {}, show(value, unit)))));
  byId("table").classList.toggle("last", isOverview);
  byId("panels").hidden = isUnused;
  drawPanels(view);
  put(byId("table"), rows.length
    ? tableCard(view.table, rows)
    : html("section", { class: "card nothing" }, html("p", {}, withCode(view.table.when_empty))));
}

async function refresh() {
  const asked = ++state.asked;
  clearTimeout(state.timer);
  const { page, range } = wanted();
  const view = await fetch(`dashboard/${page}/${range}`, { signal: AbortSignal.timeout(PATIENCE_MS) })
    .then((response) => (response.ok ? response.json() : null))
    .catch(() => null);
  if (asked !== state.asked) return;
  if (!state.isPaused && !document.hidden) state.timer = setTimeout(refresh, REFRESH_MS);
  byId("offline").hidden = Boolean(view);
  document.body.classList.toggle("stale", !view);
  if (!view) {
    const since = state.view ? ` These figures are from ${new Date(state.received * 1000).toLocaleTimeString("en-GB")}.` : "";
    put(byId("offline"), `The server does not answer.${since} Trying again…`);
    return showState({ level: "critical", title: "Unreachable" });
  }
  Object.assign(state, { view, received: Date.now() / 1000, pages: view.pages.map((title) => title.toLowerCase()) });
  if (wanted().page === page) draw(view);
  else refresh();
}

byId("pause").onclick = ({ target }) => {
  state.isPaused = !state.isPaused;
  target.setAttribute("aria-pressed", state.isPaused);
  target.textContent = state.isPaused ? "Resume" : "Pause";
  refresh();
};
addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", () => document.hidden || state.isPaused || refresh());
refresh();
