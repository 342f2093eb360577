"use strict";
// Users' names and values reach the page through textContent only.

const data = JSON.parse(document.getElementById("data").textContent);
const tooltip = document.getElementById("tooltip");
const COLOURS = 8;
const HEIGHT = 220;
const MARGIN = { top: 10, right: 10, bottom: 22, left: 48 };
const single = data.names.length === 1;

// The coloured runs, each with its place in the palette. The others are drawn grey.
const firstShown = data.ranking.slice(0, data.ranking.length > COLOURS ? 5 : COLOURS);
const shown = new Map(firstShown.map((run, place) => [run, place]));
const redraws = [];

function add(parent, tag, attributes = {}, text = "") {
  const node = tag === "svg" || parent instanceof SVGElement
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return parent.appendChild(node);
}

const paint = (place) => (place === undefined ? "" : `--colour: var(--c${place % COLOURS})`);
const placeOf = (curve) => (single ? Number(curve.kind === "validation") : shown.get(curve.run));
const labelOf = (curve) => (single ? curve.kind : data.names[curve.run]);
const least = (items, cost) => items.reduce((a, b) => (cost(b) < cost(a) ? b : a));
const extent = (values) => [least(values, (v) => v), least(values, (v) => -v)];

function format(value, digits = 5) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) {
    return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  }
  return value.toLocaleString("en-US", { maximumSignificantDigits: size < 1e4 ? digits : 9 });
}

function formatTick(value, largest) {
  if (largest < 1e4 || Math.abs(value) < 1e3 || Math.abs(value) >= 1e12) return format(value, 6);
  return value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 5 });
}

// Scales map a value to a pixel, and carry their ticks.

function linearTicks(low, high, count, whole) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const round = power * least([1, 2, 5, 10], (f) => Math.abs(Math.log((f * power) / rough)));
  const step = whole ? Math.max(round, 1) : round;
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step + 0);
}

function logTicks(low, high, count) {
  const decades = Math.log10(high / low);
  if (decades < 1) return linearTicks(low, high, count);
  const powers = linearTicks(Math.log10(low) - 1, Math.log10(high), count + 1, true);
  const factors = decades < count / 2 ? [1, 2, 5] : [1];
  return powers.flatMap((p) => factors.map((f) => f * 10 ** p)).filter((t) => low <= t && t <= high);
}

function numberScale(values, from, to, { log = false, padding = 0.05, whole = false } = {}) {
  const [warp, unwarp] = log ? [Math.log10, (v) => 10 ** v] : [(v) => v, (v) => v];
  let [low, high] = extent(values.length ? values : [1]).map(warp);
  const flat = high - low <= Math.abs(high) * 1e-9;
  const margin = flat ? Math.abs(high) * 0.1 || 1 : (high - low) * padding;
  [low, high] = [low - margin, high + margin];
  const scale = (value) => from + ((warp(value) - low) / (high - low)) * (to - from);
  const count = Math.max(4, Math.abs(to - from) / 90);
  const ticks = (log ? logTicks : linearTicks)(unwarp(low), unwarp(high), count, whole);
  const largest = Math.max(...ticks.map(Math.abs));
  return Object.assign(scale, { ticks: ticks.map((tick) => [tick, formatTick(tick, largest)]) });
}

function categoryScale(values, from, to) {
  const names = [...new Set(values)].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const width = (to - from) / names.length;
  const room = Math.max(2, Math.floor(width / 6.5));
  const clip = (name) => (name.length > room ? `${name.slice(0, room - 1)}…` : name);
  const scale = (value) => from + (names.indexOf(value) + 0.5) * width;
  return Object.assign(scale, { width, ticks: names.map((name) => [name, clip(name)]) });
}

function spansDecades(values, ratio) {
  const [low, high] = extent(values.length ? values : [0]);
  return low > 0 && high / low > ratio;
}

// A figure's `draw(svg, right, log)` draws it, and returns what to show for a pointer's position.

function addFigure(section, { eyebrow, name, values, startInLog }, draw) {
  const charts = document.querySelector(`#${section} .charts`);
  const figure = add(charts, "figure", { class: "card", "data-name": name, "data-group": eyebrow });
  charts.parentElement.hidden = false;
  charts.dataset.count = charts.children.length;
  const caption = add(figure, "figcaption");
  add(caption, "span", { class: "eyebrow" }, eyebrow);
  add(caption, "h3", {}, name);
  const toggle = add(figure, "button", { title: "Logarithmic scale" }, "log");
  toggle.hidden = !values.length || values.some((value) => value <= 0);
  const svg = add(figure, "svg", { role: "img", "aria-label": `${eyebrow}: ${name}` });
  let log = startInLog;

  function redraw() {
    svg.replaceChildren();
    toggle.setAttribute("aria-pressed", log);
    const describe = draw(svg, svg.clientWidth - MARGIN.right, log);
    const marks = add(svg, "g");
    svg.onpointerleave = () => {
      marks.replaceChildren();
      tooltip.hidden = true;
    };
    svg.onpointermove = (event) => {
      const box = svg.getBoundingClientRect();
      marks.replaceChildren();
      showTooltip(event, describe(event.clientX - box.left, event.clientY - box.top, marks));
    };
  }
  toggle.onclick = () => {
    log = !log;
    redraw();
  };
  redraws.push(redraw);
}

function drawAxes(svg, x, y, right) {
  for (const [tick, text] of y.ticks) {
    add(svg, "line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(tick), y2: y(tick) });
    add(svg, "text", { x: MARGIN.left - 8, y: y(tick) + 4, "text-anchor": "end" }, text);
  }
  for (const [tick, text] of x.ticks) {
    add(svg, "text", { x: x(tick), y: HEIGHT - 3, "text-anchor": "middle" }, text);
  }
}

function showTooltip(event, { title, rows }) {
  tooltip.replaceChildren();
  add(tooltip, "strong", {}, title);
  for (const { place, label, text, note } of rows) {
    const row = add(tooltip, "div");
    add(row, "span", { class: "swatch", style: paint(place) });
    add(row, "span", {}, label);
    add(row, "b", {}, text);
    if (note) add(row, "small", {}, note);
  }
  tooltip.hidden = false;
  const beside = (at, size, room) => Math.max(4, at + size + 24 > room ? at - size - 14 : at + 14);
  tooltip.style.left = `${beside(event.clientX, tooltip.offsetWidth, innerWidth)}px`;
  tooltip.style.top = `${beside(event.clientY, tooltip.offsetHeight, innerHeight)}px`;
}

// Curves

function drawCurve(svg, curve, x, y) {
  const place = placeOf(curve);
  const group = add(svg, "g", { class: place === undefined ? "plain" : "coloured", style: paint(place) });
  const finite = [...curve.x.keys()].filter((i) => curve.y[i] !== null);
  const at = (values) => (i) => `${x(curve.x[i]).toFixed(1)},${y(values[i]).toFixed(1)}`;
  if (curve.low && place !== undefined) {
    const outline = [...finite.map(at(curve.high)), ...finite.map(at(curve.low)).reverse()];
    add(group, "polygon", { class: "band", points: outline.join(" ") });
  }
  const path = finite.map((i) => (curve.y[i - 1] == null ? "M" : "L") + at(curve.y)(i));
  add(group, "path", { class: "line", d: path.join("") });
  if (finite.length === 1 || (finite.length <= 30 && place !== undefined)) {
    for (const i of finite) add(group, "circle", { class: "dot", cx: x(curve.x[i]), cy: y(curve.y[i]), r: 3 });
  }
  const crosses = curve.broken.slice(0, place === undefined ? 1 : undefined);
  const cross = ([batch]) => `M${x(batch) - 3},${MARGIN.top - 3}l6,6m0,-6l-6,6`;
  if (crosses.length) add(group, "path", { class: "broken", d: crosses.map(cross).join("") });
}

function describePoint({ curve, i }, batch) {
  const broken = curve.broken.find(([at]) => at <= curve.x[i] && at > (curve.x[i - 1] ?? -1));
  const value = curve.y[i];
  const notes = [
    curve.low && value !== null && `${format(curve.low[i], 3)} to ${format(curve.high[i], 3)}`,
    broken && value !== null && `and ${broken[1]}`,
    curve.x[i] !== batch && `at ${format(curve.x[i])}`,
  ];
  const text = value === null ? broken?.[1] ?? "inf" : format(value);
  return { place: placeOf(curve), label: labelOf(curve), text, note: notes.filter(Boolean).join(", ") };
}

function addCurves({ group, name, curves }) {
  const values = curves.flatMap((c) => [c.y, c.low ?? [], c.high ?? []].flat()).filter((v) => v !== null);
  const isMetric = group === "training" || group === "validation";
  const eyebrow = [...new Set(isMetric ? curves.map((curve) => curve.kind) : [group])].sort().join(" and ");
  // Schedules are read best on a linear scale, unless their peaks are far apart.
  const heights = curves.map((curve) => curve.y.filter((v) => v !== null));
  const typical = group === "schedule" ? heights.map((ys) => Math.max(...ys)) : heights.flat();
  const startInLog = values.every((v) => v > 0) && spansDecades(typical, 100);
  addFigure(isMetric ? "metrics" : "optimization", { eyebrow, name, values, startInLog }, (svg, right, log) => {
    const x = numberScale([0, ...curves.map((c) => c.x.at(-1))], MARGIN.left, right, { padding: 0, whole: true });
    const fromZero = group === "throughput" && !log ? [0] : [];
    const y = numberScale(values.concat(fromZero), HEIGHT - MARGIN.bottom, MARGIN.top, { log });
    drawAxes(svg, x, y, right);
    // Grey ones go underneath, and the best (or a lone run's validation) on top.
    const depth = (curve) => (single ? -placeOf(curve) : placeOf(curve) ?? COLOURS ** 3);
    for (const curve of [...curves].sort((a, b) => depth(b) - depth(a))) drawCurve(svg, curve, x, y);

    return (left, top, marks) => {
      const points = curves.map((curve) => {
        const i = least([...curve.x.keys()], (index) => Math.abs(x(curve.x[index]) - left));
        return { curve, i, cx: x(curve.x[i]), cy: curve.y[i] === null ? MARGIN.top : y(curve.y[i]) };
      });
      const nearest = least(points, ({ cx, cy }) => Math.hypot(3 * (cx - left), cy - top));
      const listed = points.filter((point) => point === nearest || placeOf(point.curve) !== undefined);
      add(marks, "line", { class: "cursor", x1: nearest.cx, x2: nearest.cx, y1: MARGIN.top, y2: HEIGHT - MARGIN.bottom });
      for (const { curve, cx, cy } of listed) {
        add(marks, "circle", { class: "dot", cx, cy, r: 4.5, style: paint(placeOf(curve)) });
      }
      const batch = nearest.curve.x[nearest.i];
      const rows = listed.sort((a, b) => a.cy - b.cy).map((point) => describePoint(point, batch));
      return { title: `batch ${format(batch)}`, rows };
    };
  });
}

// Hyperparameters

function addScatter({ name, numeric, dots }) {
  const [xs, values] = [dots.map((dot) => dot.x), dots.map((dot) => dot.y)];
  const about = { eyebrow: `${data.metric} by`, name, values, startInLog: spansDecades(values, 30) };
  addFigure("hyperparameters", about, (svg, right, log) => {
    const x = numeric
      ? numberScale(xs, MARGIN.left, right, { log: spansDecades(xs, 30), whole: xs.every(Number.isInteger) })
      : categoryScale(xs, MARGIN.left, right);
    const y = numberScale(values, HEIGHT - MARGIN.bottom, MARGIN.top, { log });
    drawAxes(svg, x, y, right);
    // The golden ratio spreads a category's dots evenly, and the same way each time.
    const spread = (run) => (numeric ? 0 : (((run * 0.618) % 1) - 0.5) * Math.min(x.width / 2, 44));
    const points = dots.map((dot) => ({ dot, cx: x(dot.x) + spread(dot.run), cy: y(dot.y) }));
    const mark = (parent, { dot, cx, cy }, r) =>
      add(parent, "circle", { class: "dot", cx, cy, r, style: paint(shown.get(dot.run)) });
    points.sort((a, b) => shown.has(a.dot.run) - shown.has(b.dot.run));
    for (const point of points) mark(svg, point, shown.has(point.dot.run) ? 5.5 : 4);

    return (left, top, marks) => {
      const nearest = least(points, ({ cx, cy }) => Math.hypot(cx - left, cy - top));
      const { run, x: value, y: score } = nearest.dot;
      mark(marks, nearest, 7.5);
      const rows = [[name, numeric ? format(value) : value], [data.metric, format(score)]];
      return { title: data.names[run], rows: rows.map(([label, text]) => ({ place: shown.get(run), label, text })) };
    };
  });
}

// The table

function sortBy(heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const collator = new Intl.Collator("en", { numeric: true });
  // Numbers, then text, then what is missing, in either direction.
  const tier = (cell) => ("number" in cell.dataset ? 0 : cell.textContent === "-" ? 2 : 1);
  const order = (a, b) =>
    tier(a) ? collator.compare(a.textContent, b.textContent) : a.dataset.number - b.dataset.number;
  const body = heading.closest("table").tBodies[0];
  const cells = [...body.rows].map((row) => row.cells[heading.cellIndex]);
  cells.sort((a, b) => tier(a) - tier(b) || sign * order(a, b));
  body.append(...cells.map((cell) => cell.parentElement));
}

function toggleRun(run) {
  const taken = new Set(shown.values());
  let free = 0;
  while (taken.has(free)) free += 1;
  if (!shown.delete(run)) shown.set(run, free);
  render();
}

function render() {
  const legend = document.getElementById("legend");
  const entries = single
    ? [["training", 0], ["validation", 1]]
    : [...shown].map(([run, place]) => [data.names[run], place]);
  if (shown.size < data.names.length) entries.push([`${data.names.length - shown.size} more`]);
  legend.replaceChildren();
  for (const [label, place] of entries) {
    const entry = add(legend, "span");
    add(entry, "span", { class: "swatch", style: paint(place) });
    add(entry, "span", {}, label);
  }
  for (const row of document.querySelectorAll("#runs tbody tr")) {
    row.setAttribute("style", paint(shown.get(Number(row.dataset.run))));
  }
  for (const redraw of redraws) redraw();
}

data.charts.forEach(addCurves);
data.scatters.forEach(addScatter);
for (const heading of document.querySelectorAll("#runs th")) heading.onclick = () => sortBy(heading);
for (const row of document.querySelectorAll("#runs tbody tr")) {
  row.onclick = () => toggleRun(Number(row.dataset.run));
  row.onkeydown = (event) => event.key === "Enter" && row.click();
}
addEventListener("resize", render);
render();
