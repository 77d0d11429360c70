// The benchmark report. It knows no workload: every section is drawn from the metrics that it has.

const report = JSON.parse(byId("data").textContent);
const subjectNames = [...new Set(report.sections.flatMap((section) => Object.keys(section.subjects)))];
// A published figure to compare with, rather than a server that ran.
const isMark = (subject) => subject.endsWith(" mark");
const colorOf = (subject) => (isMark(subject) ? "var(--faint)" : color(subjectNames.filter((name) => !isMark(name)).indexOf(subject)));
const heading = (metric) => (/^p\d/.test(metric) ? metric : sentenceCase(metric).replace("cpu", "CPU"));
const times = (ratio) => `${Number(ratio.toPrecision(3))}×`;

// The first result of the first subject.
function headline(section) {
  const metrics = Object.entries(Object.values(section.subjects)[0] ?? {});
  return (metrics.find(([, series]) => series.better) ?? metrics[0])?.[0];
}

// The parameters in which a section differs from others of its workload.
function distinction(section) {
  const siblings = report.sections.filter((other) => other.workload === section.workload);
  const differs = ([name, value]) => name === "shape" || siblings.some((other) => other.parameters[name] !== value);
  return Object.entries(section.parameters).filter(differs).map(([name, value]) => `${name.replaceAll("_", " ")} ${value}`).join(", ");
}

// How the first subject stands to the one that this series belongs to.
function standing({ ratio, better }) {
  if (!ratio) return null;
  const gain = better === "higher" ? ratio : 1 / ratio;
  return html("span", { class: `ratio ${gain >= 1 ? "good" : "warning"}` }, gain >= 1 ? `${times(gain)} ahead` : `${times(1 / gain)} behind`);
}

function sideBySide(section, number) {
  const metric = headline(section);
  const all = Object.entries(section.subjects).filter(([, metrics]) => metrics[metric]).map(([name, metrics]) => [name, metrics[metric]]);
  const whole = Math.max(...all.flatMap(([, series]) => series.samples));
  const bar = ([name, series]) => {
    const [least, most] = [Math.min(...series.samples), Math.max(...series.samples)];
    const track = meter(series.median / whole, { background: colorOf(name) });
    if (most > least) track.append(html("u", { style: { left: percent(least / whole), width: percent((most - least) / whole) } }));
    return html("li", { title: `From ${show(least, series.unit)} to ${show(most, series.unit)}` },
      html("span", {}, name), track, html("b", {}, show(series.median, series.unit)), standing(series) ?? html("span"));
  };
  const direction = all[0]?.[1].better ? `, ${all[0][1].better} is better` : "";
  return html("a", { class: "card bars", href: `#section-${number}` },
    html("h3", {}, section.workload, html("small", {}, distinction(section))),
    metric && html("p", { class: "help" }, heading(metric) + direction,
      all.some(([, series]) => series.ratio) && html("span", {}, `${all[0][0]} is`)),
    html("ul", {}, all.map(bar)));
}

function chart(title, help, content) {
  if (!content.lines.some((line) => line.points.length)) return null;
  const made = new Chart(title, help);
  made.update(content);
  return made.element;
}

function throughputChart(section) {
  // Runs are laid end to end, each starting at the same place for all subjects.
  const runs = Object.values(section.traces).flatMap((trace) => trace.rates).filter((run) => run.length);
  const length = Math.max(0, ...runs.map((run) => run.at(-1)[0] + 2 * run[0][0]));
  const lines = Object.entries(section.traces).map(([name, { rates }]) => ({
    name, color: colorOf(name),
    points: rates.flatMap((run, at) => [...run.map(([time, rate]) => [at * length + time, rate]), [(at + 1) * length, null]]),
  }));
  if (!runs.length) return null;
  const end = Math.max(...lines.map((line) => line.points.at(-1)?.[0] ?? 0));
  for (const [name, { rate }] of Object.entries(section.subjects).filter(([name, { rate }]) => isMark(name) && rate)) {
    lines.push({ name, color: colorOf(name), isDashed: true, isLevel: true, points: [[0, rate.median], [end, rate.median]] });
  }
  const axis = linearAxis(end, "seconds");
  const describe = (time) => `run ${Math.floor(time / length) + 1}, at ${show(time % length, "seconds")}`;
  const x = { ...axis, max: end, ticks: axis.ticks.filter((tick) => tick <= end), describe };
  return chart("Throughput over time", "The runs, laid end to end", { lines, x, unit: "per_second" });
}

function percentileChart(section) {
  const lines = Object.entries(section.traces).map(([name, { percentiles }]) => ({
    name, color: colorOf(name), points: percentiles.map(([share, time]) => [1 / (1 - share), time]),
  }));
  const max = Math.max(10, ...lines.map((line) => line.points.at(-1)?.[0] ?? 0));
  const label = (oneIn) => `p${(100 - 100 / oneIn).toFixed(Math.max(Math.ceil(Math.log10(oneIn) - 2.001), 0))}`;
  const ticks = logAxis(1, max).ticks.filter((tick) => tick <= max * 1.001);
  const x = { min: 1, max, isLog: true, ticks, label, describe: label };
  return chart("Latency by percentile", "Every request of every run; the scale is logarithmic", { lines, x, unit: "seconds", isLog: true });
}

function loadChart(section) {
  const lines = Object.entries(section.traces).filter(([, trace]) => trace.under_load.length).flatMap(([name, trace]) =>
    ["p99", "p50"].map((share) => ({
      color: colorOf(name), ...(share === "p99" ? { name, hasDots: true } : { name: `${name}, p50`, partOf: name, isDashed: true }),
      points: trace.under_load.map((point) => [point.offered, point[share]]),
    })));
  const axis = linearAxis(Math.max(0, ...lines.map((line) => line.points.at(-1)[0])), "per_second");
  const x = { ...axis, describe: (rate) => `near ${show(rate, "per_second")} offered` };
  return chart("Latency against offered load", "p99, and p50 dashed, at fixed rates up to each peak", { lines, x, unit: "seconds", isLog: true });
}

function figuresTable(section) {
  const subjects = Object.entries(section.subjects);
  const metrics = [...new Set(subjects.flatMap(([, own]) => Object.keys(own)))];
  const cell = (series) => html("td", { class: series?.better ? null : "faint" }, show(series?.median, series?.unit));
  return html("div", { class: "card rows" }, html("table", {},
    html("thead", {}, html("tr", {}, html("th"), metrics.map((metric) => html("th", { scope: "col" }, heading(metric))))),
    html("tbody", {}, subjects.map(([name, own]) =>
      html("tr", {}, html("th", { scope: "row" }, swatch(colorOf(name)), name), metrics.map((metric) => cell(own[metric])))))),
    section.notes.map((note) => html("p", { class: "help note" }, note)));
}

function details(section, number) {
  const chip = ([name, value]) => html("span", { class: "chip" }, `${name.replaceAll("_", " ")} `, html("b", {}, value));
  return html("section", { id: `section-${number}`, class: "workload" },
    html("div", { class: "title" }, html("h2", {}, section.workload), Object.entries(section.parameters).map(chip)),
    html("div", { class: "panels" }, throughputChart(section), percentileChart(section), loadChart(section)),
    figuresTable(section));
}

const hasPeers = report.sections.some((section) => Object.keys(section.subjects).length > 1);
byId("report").replaceChildren(
  html("dl", { id: "setting", class: "card setting" }, Object.entries(report.setting).map(([name, value]) =>
    html("div", { class: name === "command" ? "wide" : null },
      html("dt", {}, sentenceCase(name)), html("dd", {}, name === "command" ? html("code", {}, value) : value)))),
  html("div", { class: "title" }, html("h2", {}, hasPeers ? "Side by side" : "Summary"), html("span", { class: "help" },
    "A bar is the median, and its thin line spans the runs.")),
  html("div", { id: "summary", class: "summary" }, report.sections.map((section, at) => sideBySide(section, at + 1))),
  ...report.sections.map((section, at) => details(section, at + 1)));
