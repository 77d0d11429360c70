// A line chart in SVG, with a legend that isolates a line and a tooltip that reads all of them.
"use strict";

const CHART_HEIGHT = 172;
const MARGIN = { top: 10, right: 14, bottom: 22, left: 62 };

function linearAxis(highest, unit) {
  const top = highest > 0 ? highest : 1;
  const power = 10 ** Math.floor(Math.log10(top / 4));
  const fitting = [1, 2, 5, 10].map((factor) => factor * power).find((step) => step * 4 >= top * 0.995);
  const step = unit === "count" || unit === "bytes" ? Math.max(fitting, 1) : fitting;
  const ticks = Array.from({ length: Math.ceil((top * 0.995) / step) + 1 }, (_, at) => at * step);
  return { min: 0, max: ticks.at(-1), ticks, label: (value) => show(value, unit) };
}

function logAxis(lowest, highest, unit) {
  const first = Math.floor(Math.log10(lowest));
  const last = Math.max(Math.ceil(Math.log10(highest)), first + 1);
  const ticks = Array.from({ length: last - first + 1 }, (_, at) => 10 ** (first + at));
  return { min: ticks[0], max: ticks.at(-1), ticks, label: (value) => show(value, unit), isLog: true };
}

function scale({ min, max, isLog }, from, to) {
  const warp = isLog ? Math.log : (value) => value;
  return (value) => from + ((to - from) * (warp(value) - warp(min))) / (warp(max) - warp(min));
}

// A point whose value is null breaks the line.
function stretches(points) {
  const all = [[]];
  for (const point of points) {
    if (point[1] == null) all.push([]);
    else all.at(-1).push(point);
  }
  return all.filter((stretch) => stretch.length);
}

class Chart {
  constructor(title, help) {
    this.plot = html("div", { class: "plot" });
    this.legend = html("div", { class: "legend" });
    this.cursor = html("div", { class: "cursor", hidden: "" });
    this.tooltip = html("div", { class: "tooltip", hidden: "" });
    this.frame = html("div", { class: "frame" }, this.plot, this.cursor, this.tooltip);
    this.title = title;
    this.element = html("section", { class: "card chart" },
      html("h3", {}, title), html("p", { class: "help" }, help), this.frame, this.legend);
    this.frame.onpointermove = (event) => this.point(event.clientX - this.frame.getBoundingClientRect().left);
    this.frame.onpointerleave = () => this.point(null);
    new ResizeObserver(() => this.draw()).observe(this.plot);
  }

  // `lines` have a name, a color, points, and maybe a note for the legend, dashes, dots, or the
  // name of the line that they are part of.
  // `x` is an axis, with `describe` for the tooltip.
  update(content) {
    this.content = content;
    const { lines, more } = content;
    if (!lines.some((line) => line.name === this.isolated)) this.isolated = null;
    const entry = (line) => html("button", {
      type: "button", title: line.name, class: this.isolated && this.isolated !== line.name ? "off" : null,
      onclick: () => {
        this.isolated = this.isolated === line.name ? null : line.name;
        this.update(this.content);
      },
    }, swatch(line.color), html("span", {}, line.name), line.note && html("b", {}, line.note));
    put(this.legend, lines.filter((line) => !line.partOf).map(entry), more && html("span", {}, `and ${more} more`));
    this.draw();
  }

  get shown() {
    return this.content.lines.filter((line) => !this.isolated || (line.partOf ?? line.name) === this.isolated);
  }

  draw() {
    const width = this.plot.clientWidth;
    if (!this.content || !width) return;
    const { x, unit, isLog, whenEmpty } = this.content;
    const values = this.shown.flatMap((line) => line.points.map(([, value]) => value)).filter((value) => value != null);
    const highest = values.reduce((a, b) => Math.max(a, b), 0);
    const y = isLog && highest > 0
      ? logAxis(values.reduce((a, b) => (b > 0 ? Math.min(a, b) : a), highest), highest, unit)
      : linearAxis(unit === "share" ? 1 : highest, unit);
    const [right, bottom] = [width - MARGIN.right, CHART_HEIGHT - MARGIN.bottom];
    const toY = (value) => scale(y, bottom, MARGIN.top)(Math.min(Math.max(value, y.min), y.max));
    const toX = (this.toX = scale(x, MARGIN.left, right));

    const grid = (values.length ? y.ticks : [y.min]).map((tick) => [
      svg("line", { class: "grid", x1: MARGIN.left, x2: right, y1: toY(tick), y2: toY(tick) }),
      values.length > 0 && svg("text", { x: MARGIN.left - 8, y: toY(tick) + 4, "text-anchor": "end" }, y.label(tick)),
    ]);
    const every = Math.ceil((x.ticks.length * 52) / Math.max(right - MARGIN.left + 52, 1));
    const labels = x.ticks.filter((_, at) => at % every === 0).map((tick) => svg("text", {
      x: toX(tick), y: CHART_HEIGHT - 4, "text-anchor": toX(tick) > width - 28 ? "end" : "middle",
      dx: toX(tick) > width - 28 ? 10 : 0,
    }, x.label(tick)));
    const marks = this.shown.map((line) => stretches(line.points).flatMap((stretch) => {
      const places = stretch.map(([at, value]) => [toX(at).toFixed(1), toY(value).toFixed(1)]);
      const isFilled = !isLog && !line.isDashed && this.shown.length <= 3;
      const dot = ([cx, cy]) => svg("circle", { cx, cy, r: line.hasDots ? 3 : 1.5, style: { fill: line.color } });
      return [
        isFilled && svg("path", {
          class: "area", d: `M${places[0][0]},${bottom}L${places.join("L")}V${bottom}`, style: { fill: line.color },
        }),
        svg("path", { class: line.isDashed ? "line dashed" : "line", d: `M${places.join("L")}`, style: { stroke: line.color } }),
        ...(line.hasDots || places.length === 1 ? places.map(dot) : []),
      ];
    }));
    const empty = !values.length && svg("text", {
      class: "empty", x: (MARGIN.left + right) / 2, y: bottom / 2 + 8, "text-anchor": "middle",
    }, whenEmpty);
    this.plot.replaceChildren(
      svg("svg", { width, height: CHART_HEIGHT, role: "img", "aria-label": this.title }, grid, labels, marks, empty));
    this.point(this.pointer);
  }

  // Shows the values nearest to this many pixels from the left edge.
  point(left) {
    const NEAR_PIXELS = 30;
    this.pointer = left;
    const distance = ([at]) => Math.abs(this.toX(at) - left);
    const nearest = (points) => points.reduce((a, b) => (a && distance(a) <= distance(b) ? a : b), null);
    const found = (left == null || !this.toX ? [] : this.shown)
      .map((line) => ({ line, point: line.isLevel ? [null, line.points[0][1]] : nearest(line.points) }))
      .filter(({ line, point }) => line.isLevel || (point?.[1] != null && distance(point) < NEAR_PIXELS));
    const at = nearest(found.filter(({ line }) => !line.isLevel).map(({ point }) => point))?.[0];
    this.cursor.hidden = this.tooltip.hidden = at == null;
    if (at == null) return;
    found.sort((a, b) => b.point[1] - a.point[1]);
    const row = ({ line, point }) => html("div", {},
      swatch(line.color), html("span", {}, line.name), html("b", {}, show(point[1], this.content.unit)));
    this.tooltip.replaceChildren(html("p", {}, this.content.x.describe(at)), ...found.map(row));
    const place = this.toX(at);
    const fitsRight = place + this.tooltip.offsetWidth + 12 < this.frame.clientWidth;
    this.cursor.style.left = `${place}px`;
    this.tooltip.style.left = `${fitsRight ? place + 12 : Math.max(place - this.tooltip.offsetWidth - 12, 0)}px`;
  }
}
