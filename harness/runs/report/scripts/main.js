// Runs last, when the other scripts have defined their parts.

function redrawAll() {
  for (const redraw of redraws) redraw();
}

data.charts.forEach(addChart);
data.scatters.forEach(addScatter);
data.media.forEach(addMedia);
if (!data.single) setUpTable(redrawAll);
addEventListener("resize", redrawAll);
redrawAll();
