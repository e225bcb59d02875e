// Draws each chart when it first comes into view. The page reads well without it.

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const faint = (name, alpha = "70") => colour(name) + alpha;
const figure = (value) => value.toLocaleString("en", { maximumSignificantDigits: 4 });
const share = (value) => (value < 1e-6 && value > 0 ? (100 * value).toExponential(0) : figure(100 * value)) + "%";
const scoped = (series) => series.target + (series.config && `:${series.config}`);
const placed = (series) => scoped(series) + (series.standIn && ` (${series.standIn})`);
const SPARK_NIGHTS = 60;
const MARK_WIDTH = 19;

function unpack(series) {
  const rows = { values: [], levels: [], invalid: [] };
  let level = null;
  const nights = series.nights.flatMap(([first, length]) => Array.from({ length }, (_, index) => first + index));
  nights.forEach((x, index) => {
    if (index in series.levels) level = series.levels[index];
    const point = { x, y: series.values[index] };
    if (level === null) return rows.invalid.push(point);
    rows.values.push(point);
    rows.levels.push({ x, y: level });
  });
  return rows;
}

// At least a tenth either way, so that noise does not look like news.
function calmRange(points) {
  const last = points.length ? points.at(-1).y : 1;
  return { suggestedMin: 0.9 * last, suggestedMax: 1.1 * last };
}

function nightAxis() {
  const ticks = { precision: 0, maxTicksLimit: 7, maxRotation: 0, autoSkipPadding: 20, callback: (night) => data.nights[night] };
  // The last night always has a label, which the one before may be too near to.
  const afterBuildTicks = ({ ticks: own }) => own.length > 2 && own.at(-1).value - own.at(-2).value < own.at(-2).value - own.at(-3).value && own.splice(-2, 1);
  return { type: "linear", bounds: "data", grid: { display: false }, ticks, afterBuildTicks };
}

function spark(key) {
  const series = data.series[key];
  const { values, levels } = unpack(series);
  const tone = { slower: "warn", faster: "good" }[series.state] ?? "accent";
  const line = (points, borderColor, borderWidth) => ({ data: points.slice(-SPARK_NIGHTS), borderColor, borderWidth, pointRadius: 0 });
  return {
    type: "line",
    data: { datasets: [{ ...line(levels, colour(tone), 1.75), stepped: "middle" }, line(values, faint("quiet"), 1)] },
    options: {
      events: [],
      layout: { padding: 2 },
      plugins: { legend: { display: false } },
      scales: { x: { type: "linear", display: false, bounds: "data" }, y: { display: false, bounds: "data", ...calmRange(levels) } },
    },
  };
}

function trend(key) {
  const series = data.series[key];
  const { values, levels, invalid } = unpack(series);
  const shifts = new Map(series.shifts.map((shift) => [shift.night, shift.lines]));
  const dots = (label, points, tone, more) => ({ label, data: points, showLine: false, borderColor: tone, backgroundColor: tone, ...more });
  const datasets = [
    dots("change", levels.filter((point) => shifts.has(point.x)), colour("warn"), { pointStyle: "rectRot", pointRadius: 6 }),
    { label: "level", data: levels, stepped: "middle", borderColor: colour("accent"), backgroundColor: colour("accent"), borderWidth: 2, pointRadius: 0 },
    dots("night", values, faint("quiet", "a0"), { pointRadius: values.length > 100 ? 1.5 : 3, borderWidth: 0 }),
    dots("invalid", invalid, colour("bad"), { pointStyle: "crossRot", pointRadius: 4, borderWidth: 1.5 }),
  ];
  const callbacks = {
    title: (items) => data.nights[items[0].parsed.x],
    label: ({ dataset, parsed }) => (dataset.label === "change" ? shifts.get(parsed.x) : `${dataset.label}: ${figure(parsed.y)} samples/s`),
  };
  return {
    type: "line",
    data: { datasets: datasets.filter((dataset) => dataset.data.length) },
    options: {
      plugins: { tooltip: { callbacks } },
      datasets: { line: { clip: 8 } },
      scales: { x: nightAxis(), y: { ...calmRange(levels), ticks: { maxTicksLimit: 6 } } },
    },
  };
}

// Two series from zero up, so that their heights are as their ratio. One night makes two bars.
function pair(key) {
  const both = key.split(" ").map((index, side) => {
    const series = data.series[index], tone = colour(["accent", "warn"][side]);
    return { label: `${"AB"[side]}: ${placed(series)}`, data: unpack(series).values, borderColor: tone, backgroundColor: tone, borderDash: side ? [5, 3] : [] };
  });
  const y = { beginAtZero: true, ticks: { maxTicksLimit: 6 } };
  if (both.every((line) => line.data.length < 2)) {
    const datasets = both.map((line) => ({ ...line, data: line.data.map((point) => point.y), maxBarThickness: 36 }));
    return { type: "bar", data: { labels: [""], datasets }, options: { indexAxis: "y", interaction: { axis: "y" }, scales: { x: y, y: { display: false } } } };
  }
  const callbacks = { title: (items) => data.nights[items[0].parsed.x], label: ({ dataset, parsed }) => `${dataset.label}: ${parsed.y} samples/s` };
  return {
    type: "line",
    data: { datasets: both.map((line) => ({ ...line, borderWidth: 1.75, pointRadius: line.data.length > 40 ? 0 : 2.5 })) },
    options: { plugins: { tooltip: { callbacks } }, datasets: { line: { clip: 8 } }, scales: { x: nightAxis(), y } },
  };
}

function layers(key) {
  const rows = data.layers[key];
  // A logarithmic axis has no place for an error of zero, or for one without a measure.
  const sizes = rows.flatMap((row) => [row.error, row.limit]).filter((size) => size > 0);
  const least = 10 ** Math.floor(Math.log10(Math.min(...sizes)) - 0.3);
  const most = 10 ** Math.ceil(Math.log10(Math.max(...sizes)) + 0.3);
  const kind = (row) => (row.error === null ? "no measure" : row.error > row.limit ? "over its limit" : "within it");
  const bars = (label, tone) => ({
    type: "bar", label, backgroundColor: tone, grouped: false, maxBarThickness: 18, minBarLength: 2,
    data: rows.map((row) => (kind(row) === label ? Math.max(row.error ?? most, least) : null)),
  });
  const limit = { type: "line", label: "limit", data: rows.map((row) => row.limit), stepped: "middle", borderColor: colour("text"), backgroundColor: colour("text"), borderWidth: 1.5, pointStyle: "line", pointRadius: rows.length > 1 ? 0 : 30 };
  const label = ({ dataset, dataIndex }) => {
    const size = rows[dataIndex][dataset.label === "limit" ? "limit" : "error"];
    return size === null ? "no measure: see the findings" : `${dataset.label}: ${share(size)}`;
  };
  // Names do not fit side by side, so a red bar has a number, and its name is below the chart.
  const marks = {
    id: "marks",
    afterDatasetsDraw({ ctx, scales, chartArea }) {
      const named = rows.flatMap((row, index) => (row.mark ? { mark: row.mark, bar: scales.x.getPixelForValue(index) } : []));
      // Numbers that would overlap move apart, and a line leads to each one's bar.
      named.forEach((own, index) => (own.x = Math.max(own.bar, index ? named[index - 1].x + MARK_WIDTH : 0)));
      named.reduceRight((right, own) => (own.x = Math.min(own.x, right)) - MARK_WIDTH, chartArea.right - MARK_WIDTH / 2);
      ctx.save();
      Object.assign(ctx, { font: `600 12px ${Chart.defaults.font.family}`, textAlign: "center", fillStyle: colour("bad"), strokeStyle: colour("bad"), lineWidth: 1 });
      for (const { mark, bar, x } of named) {
        ctx.stroke(new Path2D(`M${bar} ${chartArea.bottom}v3L${x} ${chartArea.bottom + 12}`));
        ctx.fillText(mark, x, chartArea.bottom + 24);
      }
      ctx.restore();
    },
  };
  const decades = (axis) => {
    const step = Math.ceil(Math.log10(most / least) / 6);
    axis.ticks = [];
    for (let value = most; value >= least * 0.99; value /= 10 ** step) axis.ticks.unshift({ value });
  };
  const kinds = [bars("over its limit", faint("bad", "d0")), bars("within it", faint("quiet")), bars("no measure", faint("bad", "40"))];
  return {
    data: { labels: rows.map((row) => row.tensor), datasets: [limit, ...kinds.filter((bar) => bar.data.some(Boolean))] },
    plugins: [marks],
    options: {
      plugins: { tooltip: { filter: (item) => item.raw !== null, callbacks: { label } } },
      scales: {
        x: { grid: { display: false }, ticks: { display: false }, afterFit: (axis) => (axis.height = 28) },
        y: { type: "logarithmic", min: least, max: most, afterBuildTicks: decades, ticks: { callback: share } },
      },
    },
  };
}

function curves(key) {
  const entries = Object.entries(data.curves[key]);
  const tones = ["accent", "warn", "other", "good", "bad"];
  let used = 0;
  const datasets = entries.map(([label, points]) => {
    const low = entries.findIndex(([other]) => other !== label && other === label.replace(/, high$/, ", low"));
    const isBand = /, (low|high)$/.test(label);
    const isCpu = label.startsWith("CPU");
    const tone = isCpu ? colour("quiet") : colour(tones[used++ % tones.length]);
    const line = { label, data: points, borderColor: tone, backgroundColor: tone, borderWidth: 1.75, pointRadius: points.length > 30 ? 0 : 2.5 };
    if (!isBand) return { ...line, borderDash: isCpu ? [5, 4] : [] };
    return { ...line, order: 1, borderWidth: 0, pointRadius: 0, fill: low >= 0 && low, backgroundColor: faint("quiet", "38") };
  });
  const labels = { filter: (item) => !item.text.endsWith(", low") && (item.text = item.text.replace(/, high$/, ", band")) };
  const callbacks = { title: (items) => `step ${items[0].parsed.x}`, label: ({ dataset, parsed }) => `${dataset.label}: ${parsed.y}` };
  return {
    type: "line",
    data: { datasets },
    options: {
      plugins: { legend: { labels }, tooltip: { callbacks } },
      datasets: { line: { clip: 8 } },
      scales: { x: { type: "linear", bounds: "data", grid: { display: false }, ticks: { precision: 0, maxTicksLimit: 8 } }, y: { ticks: { maxTicksLimit: 6 } } },
    },
  };
}

const chartOf = ({ dataset }) => ({ spark, trend, pair, layers, curves })[dataset.chart](dataset.key);

const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!isIntersecting || Chart.getChart(target)) continue;
    watcher.unobserve(target);
    new Chart(target, chartOf(target));
  }
}, { rootMargin: "300px" });

// Paper has no view to wait for, and a resize after the pages are laid out would wipe the chart.
function drawForPaper(canvas) {
  Chart.getChart(canvas)?.destroy();
  if (!canvas.checkVisibility()) return;
  const chart = chartOf(canvas);
  [canvas.width, canvas.height] = [canvas.parentElement.clientWidth, canvas.parentElement.clientHeight];
  new Chart(canvas, { ...chart, options: { ...chart.options, responsive: false, devicePixelRatio: 2 } });
}

function redraw(canvas) {
  Chart.getChart(canvas)?.destroy();
  watcher.unobserve(canvas);
  watcher.observe(canvas);
}

function drawInTheme() {
  Object.assign(Chart.defaults, { animation: false, maintainAspectRatio: false, color: colour("quiet"), borderColor: colour("line") });
  Object.assign(Chart.defaults.interaction, { mode: "nearest", axis: "x", intersect: false });
  Object.assign(Chart.defaults.plugins.legend, { position: "bottom" });
  Object.assign(Chart.defaults.plugins.legend.labels, { usePointStyle: true, boxHeight: 7 });
  Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
  document.querySelectorAll("canvas").forEach(document.documentElement.matches(".printing") ? drawForPaper : redraw);
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => document.documentElement.matches(".printing") || drawInTheme());
for (const kind of ["beforeprint", "afterprint"]) addEventListener(kind, drawInTheme);
drawInTheme();

