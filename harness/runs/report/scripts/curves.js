// Metrics over training. Those that were recorded only once make no curve, and are shown otherwise.

function addChart(chart) {
  const isMetric = chart.group === "training" || chart.group === "validation";
  const section = isMetric ? "#metrics" : "#optimization";
  if (chart.curves.some((curve) => curve.x.length > 1)) addCurves(`${section} .charts`, chart);
  else if (data.single) addReading(`${section} .readings`, chart);
  else addByRun(`${section} .charts`, chart);
}

// A lone curve needs no name, unless it is of a named validation set.
const needsLegend = (curves) =>
  curves.length > 1 || !["training", "validation"].includes(data.names[curves[0].series]);
const firstValue = (curve) => curve.y[0] ?? curve.broken[0][1];
const valueText = (value, digits) => (typeof value === "number" ? format(value, digits) : value);

function addReading(grid, { eyebrow, name, curves }) {
  const { figure } = addCard(grid, name, eyebrow);
  for (const curve of curves) {
    const series = needsLegend(curves) ? `${data.names[curve.series]}, ` : "";
    add(figure, "strong", {}, valueText(firstValue(curve), 4));
    add(figure, "small", {}, `${series}at batch ${format(curve.x[0])}`);
  }
}

function addByRun(grid, { eyebrow, name, curves, limits }) {
  const dots = curves.map((curve) => ({ series: curve.series, x: data.names[curve.series], y: curve.y[0] }));
  const drawn = new Set(dots.map((dot) => dot.series));
  const categories = data.order.filter((series) => drawn.has(series)).map((series) => data.names[series]);
  const x = { label: data.metric ? `${data.noun}, best first` : data.noun, categories };
  addDots(grid, { eyebrow, name, x, y: { label: name, limits } }, dots, () => []);
}

function addCurves(grid, { group, eyebrow, name, curves, limits }) {
  const heights = curves.map((curve) => curve.y.filter((value) => value !== null));
  const values = curves.flatMap((c) => [c.y, c.low ?? [], c.high ?? []].flat()).filter((v) => v !== null);
  // Schedules are read best on a linear scale, unless their peaks are far apart.
  const typical = group === "schedule" ? heights.map((ys) => Math.max(...ys)) : limits ?? heights.flat();
  const ends = curves.flatMap((curve) => [curve.x[0], curve.x.at(-1)]);
  const x = { label: "batches", values: ends, fromZero: true, whole: true, padding: 0 };
  const y = { label: name, values, limits, log: spansDecades(typical), fromZero: group === "throughput" };
  const figure = addPlot(grid, { eyebrow, name, x, y }, (svg, xScale, yScale) => {
    // Grey ones go underneath, and the best (or a lone run's validation) on top.
    const depth = ({ series }) => (data.single ? -series : coloured.get(series) ?? data.names.length);
    for (const curve of [...curves].sort((a, b) => depth(b) - depth(a))) drawCurve(svg, curve, xScale, yScale);
    return (left, top, marks) => describeCurves(curves, xScale, yScale, left, top, marks);
  });
  if (data.single && needsLegend(curves)) {
    const legend = add(figure, "div", { class: "legend" });
    for (const curve of curves) addSeriesName(legend, curve.series);
  }
}

function drawCurve(svg, curve, x, y) {
  const isColoured = coloured.has(curve.series);
  const group = add(svg, "g", { class: isColoured ? "coloured" : "plain", style: paint(curve.series) });
  // An inner svg cuts off what leaves the scale. Browsers draw no line to a point that is too far.
  const [width, height] = [svg.clientWidth, BOTTOM - TOP];
  const inside = add(group, "svg", { y: TOP, width, height, viewBox: `0 ${TOP} ${width} ${height}` });
  const at = (values) => (i) => `${x(curve.x[i]).toFixed(1)},${clamp(y(values[i]), -1e5, 1e5).toFixed(1)}`;
  const finite = [...curve.x.keys()].filter((i) => curve.y[i] !== null);
  if (curve.low && isColoured) {
    const outline = [...finite.map(at(curve.high)), ...finite.map(at(curve.low)).reverse()];
    add(inside, "polygon", { class: "band", points: outline.join(" ") });
  }
  const path = finite.map((i) => (curve.y[i - 1] == null ? "M" : "L") + at(curve.y)(i));
  add(inside, "path", { class: "line", d: path.join("") });

  const isOff = (i) => isOffScale(y(curve.y[i]));
  const hasDots = finite.length === 1 || (finite.length <= 30 && isColoured);
  for (const i of hasDots ? finite.filter((index) => !isOff(index)) : []) {
    drawDot(group, x(curve.x[i]), y(curve.y[i]), 3);
  }
  const tops = (curve.high ?? curve.y).map(y);
  const leaves = finite.find((i) => isOff(i) || isOffScale(tops[i]));
  if (leaves !== undefined) {
    const left = x(curve.x[leaves]);
    // Runs often leave at the same batch, and one arrowhead would hide the others.
    const before = svg.querySelectorAll(`[data-leaves="${Math.round(left / 8)}"]`).length;
    group.dataset.leaves = Math.round(left / 8);
    drawDot(group, left + 5 * Math.min(before, 4), isOff(leaves) ? y(curve.y[leaves]) : tops[leaves]);
  }
  for (const [batch] of curve.broken.slice(0, isColoured ? undefined : 1)) drawCross(group, x(batch));
}

function describeCurves(curves, x, y, left, top, marks) {
  const points = curves.map((curve) => {
    const i = least([...curve.x.keys()], (index) => Math.abs(x(curve.x[index]) - left));
    return { curve, i, cx: x(curve.x[i]), cy: curve.y[i] === null ? TOP : y(curve.y[i]) };
  });
  const nearest = least(points, ({ cx, cy }) => Math.hypot(3 * (cx - left), clamp(cy, TOP, BOTTOM) - top));
  const listed = points.filter((point) => point === nearest || coloured.has(point.curve.series));
  add(marks, "line", { class: "cursor", x1: nearest.cx, x2: nearest.cx, y1: TOP, y2: BOTTOM });
  for (const { curve, cx, cy } of listed) drawDot(marks, cx, cy, 4.5, paint(curve.series));
  const batch = nearest.curve.x[nearest.i];
  const rows = listed.sort((a, b) => a.cy - b.cy).map((point) => describePoint(point, batch));
  return { title: `batch ${format(batch)}`, rows };
}

function describePoint({ curve, i }, batch) {
  const broken = curve.broken.find(([at]) => at <= curve.x[i] && at > (curve.x[i - 1] ?? -1));
  const value = curve.y[i];
  const notes = [
    curve.low && value !== null && `${format(curve.low[i], 3)} to ${format(curve.high[i], 3)}`,
    broken && value !== null && `and ${broken[1]}`,
    curve.x[i] !== batch && `at ${format(curve.x[i])}`,
  ];
  const text = valueText(value ?? broken?.[1] ?? "inf");
  return { series: curve.series, text, note: notes.filter(Boolean).join(", ") };
}
