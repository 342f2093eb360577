// Images, texts and matrices, each with a slider that steps through training.

function addMedia({ type, name, eyebrow, frames, total }) {
  const { figure } = addCard("#media .charts", name, eyebrow);
  const stage = add(figure, "div", { class: `stage ${type}` });
  const controls = add(figure, "div", { class: "steps" });
  const last = frames.length - 1;
  const slider = add(controls, "input", { type: "range", max: last, value: last, "aria-label": `Step of ${name}` });
  slider.hidden = !last;
  const position = add(controls, "output");
  if (frames.length < total) {
    add(figure, "p", { class: "hint" }, `${format(frames.length)} of ${format(total)} are shown; the run's folder has them all.`);
  }
  const show = { image: showImage, text: showText, matrix: matrixPainter(frames) }[type];

  function redraw() {
    const { batches, content, note } = frames[slider.value];
    stage.replaceChildren();
    if (content !== null) show(stage, content, name);
    if (note) add(stage, "p", { class: "hint" }, note);
    position.value = slider.ariaValueText = `batch ${format(batches)}`;
  }
  slider.oninput = redraw;
  redraws.push(redraw);
}

function showImage(stage, { source, width }, name) {
  // A small image is enlarged to sharp squares, since its pixels are what was logged.
  add(stage, "img", { src: source, alt: name, class: width < 200 ? "small" : "" });
}

function showText(stage, text) {
  add(stage, "pre", { tabindex: 0 }, text);
}

// One scale of colour serves all steps, so that they can be compared.
function matrixPainter(frames) {
  let largest;
  return (stage, rows, name) => {
    const cells = () => frames.flatMap((frame) => frame.content ?? []).flat().filter(Number.isFinite);
    largest ??= cells().reduce((most, cell) => Math.max(most, Math.abs(cell)), 0) || 1;
    showMatrix(stage, rows, name, largest);
  };
}

function showMatrix(stage, rows, name, largest) {
  const [left, top, columns] = [40, 34, rows[0].length];
  const width = clamp((stage.clientWidth - left) / columns, 1, 64);
  const height = Math.min(266 / rows.length, width);
  const size = { width: left + width * columns, height: top + height * rows.length };
  const svg = add(stage, "svg", { role: "img", "aria-label": name, ...size });
  const [x, y] = [(column) => left + column * width, (row) => top + row * height];
  const named = (count, room) => [...Array(count).keys()].filter((i) => i % Math.ceil(room) === 0);
  for (const i of named(columns, 24 / width)) add(svg, "text", { class: "x-tick", x: x(i + 0.5), y: top - 6 }, i);
  for (const i of named(rows.length, 14 / height)) add(svg, "text", { class: "y-tick", x: left - 6, y: y(i + 0.5) + 4 }, i);
  add(svg, "text", { class: "label", x: x(columns / 2), y: 10 }, "column");
  add(svg, "text", { class: "label", transform: `translate(9,${y(rows.length / 2)}) rotate(-90)` }, "row");

  const cellText = (cell) => (Number.isInteger(cell) ? String(cell) : valueText(cell, 2));
  const hasRoom = height >= 14 && rows.flat().every((cell) => cellText(cell).length * LETTER_WIDTH < width);
  rows.forEach((row, r) => row.forEach((cell, c) => {
    const [sign, strength] = Number.isFinite(cell)
      ? [cell < 0 ? "negative" : "positive", 0.05 + (0.95 * Math.abs(cell)) / largest]
      : ["not-finite", 1];
    add(svg, "rect", { class: `cell ${sign}`, x: x(c), y: y(r), width, height, "fill-opacity": strength });
    const ink = strength > 0.65 ? "value on-colour" : "value";
    if (hasRoom) add(svg, "text", { class: ink, x: x(c + 0.5), y: y(r + 0.5) + 4 }, cellText(cell));
  }));
  explainOnHover(svg, (across, down) => {
    const r = clamp(Math.floor((down - top) / height), 0, rows.length - 1);
    const c = clamp(Math.floor((across - left) / width), 0, columns - 1);
    return { title: `row ${r}, column ${c}`, rows: [{ label: name, text: valueText(rows[r][c]) }] };
  });
}
