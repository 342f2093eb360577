// A scale maps a value to a pixel, and carries its ticks as pairs of a value and a text.

const LETTER_WIDTH = 6.8;

function formatTick(value, largest) {
  if (largest < 1e4 || Math.abs(value) < 1e3 || Math.abs(value) >= 1e12) return format(value, 6);
  return value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 5 });
}

function linearTicks(low, high, count, whole) {
  const rough = high / count - low / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const round = power * least([1, 2, 5, 10], (f) => Math.abs(Math.log((f * power) / rough)));
  const step = whole ? Math.max(round, 1) : round;
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step + 0);
}

// `low` and `high` are exponents, since a diverged run's padded range may be beyond any number.
function logTicks(low, high, count, whole) {
  if (high - low < 1) return linearTicks(10 ** low, 10 ** high, count, whole);
  const powers = linearTicks(low - 1, high, count + 1, true);
  const factors = high - low < count / 2 ? [1, 2, 5] : [1];
  const ticks = powers.flatMap((power) => factors.map((factor) => Number(`${factor}e${power}`)));
  return ticks.filter((tick) => low <= Math.log10(tick) && Math.log10(tick) <= high);
}

function numberScale(values, from, to, { log = false, padding = 0.05, whole = false, spacing = 85 }) {
  const warp = log ? Math.log10 : (value) => value;
  let [low, high] = extent(values.length ? values : [1]).map(warp);
  const flat = high - low <= Math.abs(high) * 1e-9;
  const margin = flat ? Math.abs(high) * 0.1 || 1 : (high - low) * padding;
  [low, high] = [low - margin, high + margin].map((end) => clamp(end, -8e307, 8e307));
  const scale = (value) => from + ((warp(value) - low) / (high - low)) * (to - from);
  const count = Math.max(3, Math.abs(to - from) / spacing);
  const ticks = (log ? logTicks : linearTicks)(low, high, count, whole);
  const largest = Math.max(...ticks.map(Math.abs));
  return Object.assign(scale, { ticks: ticks.map((tick) => [tick, formatTick(tick, largest)]) });
}

// Where there is no room to name every category, those that are named are evenly spaced.
function categoryScale(names, from, to) {
  const width = (to - from) / names.length;
  const stride = Math.ceil((5.5 * LETTER_WIDTH) / width);
  const room = Math.floor((width * stride) / LETTER_WIDTH);
  const scale = (name) => from + (names.indexOf(name) + 0.5) * width;
  const ticks = names.filter((_, i) => i % stride === 0).map((name) => [name, clip(name, room)]);
  return Object.assign(scale, { width, ticks });
}

function spansDecades(values) {
  const [low, high] = extent(values.length ? values : [0]);
  return low > 0 && high / low > 30;
}
