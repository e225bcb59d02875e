// The comparison of two benchmarks.

const ratio = (a, b) => Number((a / b).toPrecision(3));
const wordsOf = (series) => [series.config, ...series.settings, series.check].filter(Boolean);
const named = (series) => series.title + (series.standIn && ` (${series.standIn})`);

function apart(a, b) {
  const [ours, theirs] = [a, b].map(wordsOf);
  return [ours.filter((word) => !theirs.includes(word)), theirs.filter((word) => !ours.includes(word))];
}

// A setting that only one has counts 1. Two sizes of one setting count less, the nearer they are.
function distance(a, b) {
  const [ours, theirs] = apart(a, b).map((words, side) => words.filter((word) => [a, b][side].settings.includes(word)));
  const sized = (word) => /^(?!fp\d|bf\d)(\D+)(\d+(?:\.\d+)?)$/.exec(word) ?? [];
  let sum = ours.length + theirs.length;
  for (const [, kind, size] of ours.map(sized)) {
    const other = kind && theirs.map(sized).find((own) => own[1] === kind);
    if (other) sum -= 1 + (Math.min(size, other[2]) / Math.max(size, other[2]) || 0);
  }
  return sum + 1.5 * (a.config !== b.config) + 0.001 * (a.check !== b.check);
}

// The nearest in its configuration and settings, on another target if there is one.
function counterpart(series) {
  const far = (other) => distance(series, other) + 100 * (other.target === series.target) + 50 * (other.state === "absent");
  return data.series.filter((other) => other !== series).reduce((best, other) => (far(other) < far(best) ? other : best));
}

// A suspect was not confirmed, so it must not decide which is faster.
function standing(series) {
  const { values, levels } = unpack(series);
  return (series.state === "suspect" ? levels : values).at(-1);
}

function verdictOn(both) {
  const lasts = both.map(standing);
  if (lasts.includes(undefined)) return [`There is no ratio, since ${"AB"[lasts.indexOf(undefined)]} has no valid figure.`];
  const [a, b] = lasts, [first, second] = both.map(named);
  const days = a.x === b.x ? `on ${data.nights[a.x]}` : `by the last valid figures, of ${data.nights[a.x]} and ${data.nights[b.x]}`;
  return [`A, ${first}, is `, make("b", {}, `${ratio(a.y, b.y)} times`), ` as fast as B, ${second}: ${figure(a.y)} against ${figure(b.y)} samples/s ${days}.`];
}

function caveatsOf(both) {
  const differences = apart(...both).map((words, side) => words.length && `only ${"AB"[side]} has ${words.join(", ")}`).filter(Boolean);
  const suspect = (series, side) => `${"AB"[side]} is a suspect, since it once measured ${figure(series.first)} that night, so the ratio uses its level of ${figure(standing(series).y)}.`;
  return [
    differences.length && `Their settings differ: ${differences.join("; ")}.`,
    ...both.map((series, side) => series.state === "suspect" && suspect(series, side)),
    ...both.map((series, side) => Object.values(series.levels).at(-1) === null && `The newest figure of ${"AB"[side]} is invalid.`),
    both.some((series) => series.standIn) && "A figure that is not from hardware says nothing of the hardware's speed.",
  ].filter(Boolean);
}

function compare(a, b) {
  const both = [a, b], keys = both.map((series) => data.series.indexOf(series));
  apart(a, b).forEach((differing, side) => {
    const select = byId(["first", "second"][side]);
    select.value = keys[side];
    const said = wordsOf(both[side]).filter((text) => differing.includes(text) || both[side].name.includes(text));
    const word = (text) => [" ", make(differing.includes(text) ? "mark" : "span", {}, text)];
    select.nextElementSibling.replaceChildren(both[side].target, ...said.flatMap(word));
  });
  byId("ratio").replaceChildren(...verdictOn(both));
  byId("caveats").textContent = caveatsOf(both).join(" ");
  byId("comparison").href = linkTo({ compare: a.name, with: b.name });
  byId("pair").dataset.key = keys.join(" ");
  byId("pair").parentElement.classList.toggle("bars", both.every((series) => unpack(series).values.length < 2));
  redraw(byId("pair"));
  if (byId("paired").open) listPair();
}

function listPair() {
  const both = byId("pair").dataset.key.split(" ").map((key) => data.series[key]);
  const [a, b] = both.map((series) => {
    const { values, invalid } = unpack(series);
    return new Map([...values.map(({ x, y }) => [x, y]), ...invalid.map(({ x }) => [x, "invalid"])]);
  });
  const row = (night) => {
    const [x, y] = [a.get(night), b.get(night)];
    const doubts = both.flatMap((series, side) => (isSuspect(series, night) ? `${"AB"[side]} is a suspect` : []));
    return [x, y, doubts.join(", ") || (typeof x === "number" && typeof y === "number" ? ratio(x, y) : "")];
  };
  const titles = both.map((series, side) => `${"AB"[side]}: samples/s of ${named(series)}`);
  fillTable(byId("paired"), [...titles, "A ÷ B"], [...new Set([...a.keys(), ...b.keys()])].map((night) => [night, row(night)]));
}

// A phone cuts off an option's end, so its rarest settings come first, and those that all share are left out.
function optionsOf(all) {
  const uses = new Map();
  for (const word of all.flatMap((series) => [...new Set(wordsOf(series))])) uses.set(word, (uses.get(word) ?? 0) + 1);
  return all.map((series) => {
    const own = [...series.settings, series.check].filter((word) => uses.get(word) < all.length).sort((a, b) => uses.get(a) - uses.get(b));
    return make("option", { value: data.series.indexOf(series) }, [scoped(series), ...own].join(" "));
  });
}

function offerComparison() {
  const all = [...data.series].sort((a, b) => naturally(a.title, b.title) || naturally(a.name, b.name));
  for (const select of [byId("first"), byId("second")]) {
    const groups = new Map();
    optionsOf(all).forEach((option, index) => {
      const label = `${all[index].target}: ${all[index].place}`;
      if (!groups.has(label)) groups.set(label, select.appendChild(make("optgroup", { label })));
      groups.get(label).append(option);
    });
    select.addEventListener("change", () => {
      const [a, b] = ["first", "second"].map((id) => data.series[byId(id).value]);
      compare(a, select.id === "first" ? counterpart(a) : b);
      history.replaceState(null, "", byId("comparison").hash);
    });
  }
  routes.compare = (parts) => {
    const [a, b] = [parts.compare, parts.with ?? ""].map(seriesOf);
    if (!a) return false;
    compare(a, b ?? counterpart(a));
    reveal(byId("compare"), parts.with && !b ? `${caseOf(parts.with)} is not in this report, so B is the nearest benchmark.` : "");
    return true;
  };
  byId("paired").addEventListener("toggle", () => byId("paired").open && listPair());
  const first = data.series.find((series) => series.state !== "absent") ?? data.series[0];
  compare(first, counterpart(first));
}

if (byId("compare")) offerComparison();
