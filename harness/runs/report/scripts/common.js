// What all the scripts use. Users' names and values reach the page through textContent only.

const data = JSON.parse(document.getElementById("data").textContent);
const COLOURS = 8;

// A series is a run or, in the report of one run, its training or a validation set.
// The coloured ones are here, each with its place in the palette. The others are drawn grey.
const colouredAtFirst = data.single || data.order.length <= COLOURS ? data.order : data.order.slice(0, 5);
const coloured = new Map(colouredAtFirst.map((series, place) => [series, place]));

const paint = (series) => (coloured.has(series) ? `--colour: var(--c${coloured.get(series) % COLOURS})` : "");
const least = (items, cost) => items.reduce((a, b) => (cost(b) < cost(a) ? b : a));
const extent = (values) => [least(values, (v) => v), least(values, (v) => -v)];
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const clip = (text, room) => (text.length > room ? `${text.slice(0, Math.max(room - 1, 1))}…` : text);

function add(parent, tag, attributes = {}, text = "") {
  const node = tag === "svg" || parent instanceof SVGElement
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return parent.appendChild(node);
}

function addSeriesName(parent, series, name = data.names[series]) {
  const entry = add(parent, "span", { class: "series" });
  add(entry, "span", { class: "swatch", style: paint(series) });
  add(entry, "span", {}, name);
}

// Adds a card to a grid, and shows the section that holds the grid.
function addCard(grid, name, eyebrow) {
  const parent = document.querySelector(grid);
  const figure = add(parent, "figure", { class: "card", "data-name": name });
  parent.hidden = parent.closest("section").hidden = false;
  parent.dataset.count = parent.children.length;
  const caption = add(figure, "figcaption");
  const title = add(caption, "div");
  add(title, "span", { class: "eyebrow" }, eyebrow);
  add(title, "h3", {}, name);
  return { figure, caption };
}

function format(value, digits = 5) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) {
    return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  }
  return value.toLocaleString("en-US", { maximumSignificantDigits: size < 1e4 ? digits : 9 });
}

// `describe(left, top, marks)` gives the tooltip for a place in `svg`, and may draw in `marks`.
function explainOnHover(svg, describe) {
  const tooltip = document.getElementById("tooltip");
  const marks = add(svg, "g");
  svg.onpointerleave = () => {
    marks.replaceChildren();
    tooltip.hidden = true;
  };
  svg.onpointermove = (event) => {
    const box = svg.getBoundingClientRect();
    marks.replaceChildren();
    const { title, rows } = describe(event.clientX - box.left, event.clientY - box.top, marks);
    tooltip.replaceChildren();
    add(tooltip, "strong", {}, title);
    for (const { series, label, text, note } of rows) {
      const row = add(tooltip, "div");
      if (series === undefined) add(row, "span", {}, label);
      else addSeriesName(row, series);
      add(row, "b", {}, text);
      if (note) add(row, "small", {}, note);
    }
    tooltip.hidden = false;
    const beside = (at, size, room) => Math.max(4, at + size + 24 > room ? at - size - 14 : at + 14);
    tooltip.style.left = `${beside(event.clientX, tooltip.offsetWidth, innerWidth)}px`;
    tooltip.style.top = `${beside(event.clientY, tooltip.offsetHeight, innerHeight)}px`;
  };
}

// What must be drawn again when the window's width or the coloured runs change.
const redraws = [];
