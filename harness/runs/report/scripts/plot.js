// A plot's frame: its two labelled axes, and the buttons that change their scales.

const HEIGHT = 240;
const TOP = 12;
const BOTTOM = HEIGHT - 42;

// An axis has a `label`, and either `categories` or the `values` that it must hold. It may have
// `log` and `numberScale`'s other options. `y.limits`, if given, leaves the outliers off the scale.
// `draw(svg, x, y)` gets the two scales, and returns what `explainOnHover` takes.
function addPlot(grid, { eyebrow, name, x, y }, draw) {
  const { figure, caption } = addCard(grid, name, eyebrow);
  const buttons = add(caption, "div", { class: "buttons" });
  const svg = add(figure, "svg", { role: "img", height: HEIGHT, "aria-label": `${y.label} by ${x.label}` });

  function addToggle(text, title, axis, option) {
    const button = add(buttons, "button", { title, "aria-pressed": Boolean(axis[option]) }, text);
    button.onclick = () => {
      axis[option] = !axis[option];
      button.setAttribute("aria-pressed", axis[option]);
      redraw();
    };
  }
  if (y.limits) addToggle("outliers", "Widen the scale to hold every value", y, "holdsOutliers");
  for (const [letter, axis] of Object.entries({ x, y })) {
    const canBeLog = axis.values?.length && axis.values.every((value) => value > 0);
    axis.log &&= canBeLog;
    if (canBeLog) addToggle(`log ${letter}`, `A logarithmic scale for ${axis.label}`, axis, "log");
  }

  function redraw() {
    svg.replaceChildren();
    const held = (axis) => {
      const values = axis.limits && !axis.holdsOutliers ? axis.limits : axis.values;
      return axis.fromZero && !axis.log ? [0, ...values] : values;
    };
    const yScale = numberScale(held(y), BOTTOM, TOP, { ...y, spacing: 40 });
    const left = 26 + LETTER_WIDTH * Math.max(2, ...yScale.ticks.map(([, text]) => text.length));
    const right = svg.clientWidth - 10;
    const xScale = x.categories ? categoryScale(x.categories, left, right) : numberScale(held(x), left, right, x);
    drawAxes(svg, [x, xScale], [y, yScale], left, right);
    explainOnHover(svg, draw(svg, xScale, yScale));
  }
  redraws.push(redraw);
  return figure;
}

function drawAxes(svg, [xAxis, x], [yAxis, y], left, right) {
  for (const [tick, text] of y.ticks) {
    add(svg, "line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) });
    add(svg, "text", { class: "y-tick", x: left - 7, y: y(tick) + 4 }, text);
  }
  add(svg, "line", { class: "axis", x1: left, x2: right, y1: BOTTOM, y2: BOTTOM });
  for (const [tick, text] of x.ticks) {
    add(svg, "line", { class: "axis", x1: x(tick), x2: x(tick), y1: BOTTOM, y2: BOTTOM + 4 });
    add(svg, "text", { class: "x-tick", x: x(tick), y: BOTTOM + 18 }, text);
  }
  const label = (axis, length) => {
    const suffix = axis.log ? " (log scale)" : "";
    return clip(axis.label, Math.floor(length / LETTER_WIDTH) + 4 - suffix.length) + suffix;
  };
  add(svg, "text", { class: "label", x: (left + right) / 2, y: HEIGHT - 3 }, label(xAxis, right - left));
  const upright = `translate(9,${(TOP + BOTTOM) / 2}) rotate(-90)`;
  add(svg, "text", { class: "label", transform: upright }, label(yAxis, BOTTOM - TOP));
}

const isOffScale = (top) => top < TOP - 0.5 || top > BOTTOM + 0.5;

// A value that is off the scale is an arrowhead at the edge that it has passed.
function drawDot(parent, left, top, r, style = "") {
  if (!isOffScale(top)) return add(parent, "circle", { class: "dot", cx: left, cy: top, r, style });
  const [edge, tip] = top < TOP ? [TOP, -8] : [BOTTOM, 8];
  return add(parent, "path", { class: "dot outlier", d: `M${left - 5},${edge}h10l-5,${tip}z`, style });
}

function drawCross(parent, left) {
  add(parent, "path", { class: "broken", d: `M${left - 3},${TOP - 7}l6,6m0,-6l-6,6` });
}
