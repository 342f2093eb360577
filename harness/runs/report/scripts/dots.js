// Plots with one dot for each run.

function addScatter({ name, numeric, dots, limits }) {
  const values = dots.map((dot) => dot.x);
  const categories = () => [...new Set(values)].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const x = numeric
    ? { label: name, values, log: spansDecades(values), whole: values.every(Number.isInteger) }
    : { label: name, categories: categories() };
  const about = { eyebrow: `best ${data.metric} by`, name, x, y: { label: `best ${data.metric}`, limits } };
  addDots("#hyperparameters .charts", about, dots, (dot) => [{ label: name, text: valueText(dot.x) }]);
}

// A dot whose `y` is null is a run with no finite value. `moreRows(dot)` adds to its tooltip.
function addDots(grid, about, dots, moreRows) {
  const values = dots.map((dot) => dot.y).filter((value) => value !== null);
  Object.assign(about.y, { values, log: spansDecades(about.y.limits ?? values) });
  const sharesColumns = about.x.categories?.length < dots.length;
  addPlot(grid, about, (svg, x, y) => {
    // The golden ratio spreads a category's dots evenly, and the same way each time.
    const spread = (series) => (sharesColumns ? (((series * 0.618) % 1) - 0.5) * Math.min(x.width / 2, 44) : 0);
    const points = dots.map((dot) => ({ dot, cx: x(dot.x) + spread(dot.series), cy: dot.y === null ? TOP : y(dot.y) }));
    const mark = (parent, { dot, cx, cy }, r) =>
      dot.y === null ? drawCross(parent, cx) : drawDot(parent, cx, cy, r, paint(dot.series));
    points.sort((a, b) => coloured.has(a.dot.series) - coloured.has(b.dot.series));
    for (const point of points) mark(svg, point, coloured.has(point.dot.series) ? 5.5 : 4);

    return (left, top, marks) => {
      const nearest = least(points, ({ cx, cy }) => Math.hypot(cx - left, clamp(cy, TOP, BOTTOM) - top));
      const { dot } = nearest;
      mark(marks, nearest, 7.5);
      const result = { label: about.y.label, text: valueText(dot.y ?? "no result") };
      return { title: data.names[dot.series], rows: [...moreRows(dot), result] };
    };
  });
}
