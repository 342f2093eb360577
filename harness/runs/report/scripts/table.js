// The table of runs, and the legend. Together they choose and show which runs are coloured.

const runRows = [...document.querySelectorAll("#runs tbody tr")];

function sortBy(heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const collator = new Intl.Collator("en", { numeric: true });
  // Numbers, then text, then what is missing, in either direction.
  const tier = (cell) => ("number" in cell.dataset ? 0 : ["-", ""].includes(cell.textContent) ? 2 : 1);
  const order = (a, b) =>
    tier(a) ? collator.compare(a.textContent, b.textContent) : a.dataset.number - b.dataset.number;
  const body = heading.closest("table").tBodies[0];
  const cells = [...body.rows].map((row) => row.cells[heading.cellIndex]);
  cells.sort((a, b) => tier(a) - tier(b) || sign * order(a, b));
  body.append(...cells.map((cell) => cell.parentElement));
}

function toggleColour(run) {
  const taken = new Set(coloured.values());
  let free = 0;
  while (taken.has(free)) free += 1;
  if (!coloured.delete(run)) coloured.set(run, free);
}

function showColours() {
  const legend = document.getElementById("legend");
  legend.replaceChildren();
  for (const run of coloured.keys()) addSeriesName(legend, run);
  const others = data.names.length - coloured.size;
  if (others) addSeriesName(legend, null, `${format(others)} more`);
  for (const row of runRows) row.setAttribute("style", paint(Number(row.dataset.run)));
}

function setUpTable(onColours) {
  for (const heading of document.querySelectorAll("#runs th")) heading.onclick = () => sortBy(heading);
  for (const row of runRows) {
    row.onclick = () => {
      toggleColour(Number(row.dataset.run));
      onColours();
    };
    row.onkeydown = (event) => event.key === "Enter" && row.click();
  }
  redraws.push(showColours);
}
