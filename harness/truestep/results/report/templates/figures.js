// Tables of past figures, each made when it is opened, and the comparison of two benchmarks.

const ratio = (a, b) => Number((a / b).toPrecision(3));

// With tabs between the cells, which a spreadsheet takes as columns.
function copy(table, button) {
  const text = [...table.rows].map((row) => [...row.cells].map((cell) => cell.textContent.replace(/\s+/g, " ")).join("\t")).join("\n");
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  // navigator.clipboard is missing on a page that is served over plain HTTP.
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  if (!isCopied) getSelection().selectAllChildren(table);
  button.textContent = isCopied ? "Copied" : "Selected: copy it with your keyboard";
}

// `cells` has a row for each night, by its number. The newest is shown first.
function fillTable(holder, titles, cells) {
  const line = ([night, own]) => make("tr", {}, make("th", { scope: "row" }, data.nights[night]), ...own.map((cell) => make("td", {}, cell ?? "")));
  const table = make(
    "table", {},
    make("thead", {}, make("tr", {}, ...["Night", ...titles].map((title) => make("th", { scope: "col" }, title)))),
    make("tbody", {}, ...[...cells].sort(([a], [b]) => b - a).map(line)),
  );
  const button = make("button", { type: "button", onclick: () => copy(table, button) }, "Copy the table");
  holder.replaceChildren(holder.firstElementChild, button, make("div", { className: "scroll", tabIndex: 0, role: "region", ariaLabel: "Figures by night" }, table));
}

function listFigures(holder) {
  const series = data.series[holder.dataset.key];
  const { values, levels, invalid } = unpack(series);
  const shifts = new Map(series.shifts.map((shift) => [shift.night, shift.lines.join(", ")]));
  fillTable(holder, [`samples/s on ${placed(series)}`, "Level", "Note"], [
    ...values.map(({ x, y }, index) => [x, [y, levels[index].y, shifts.get(x)]]),
    ...invalid.map(({ x, y }) => [x, [y, "", "invalid"]]),
  ]);
}

// An id is SUITE::CHECK[TARGET:CONFIGURATION-SETTING-SETTING...].
function settingsOf(series) {
  const [check, inside = ""] = caseOf(series.name).replace(/]$/, "").split(/\[(.*)/s);
  return [check, ...inside.replace(series.target, "").split("-").slice(1)];
}

function apart(a, b) {
  const [ours, theirs] = [a, b].map(settingsOf);
  return [ours.filter((word) => !theirs.includes(word)), theirs.filter((word) => !ours.includes(word))];
}

// The nearest in its settings, on another target if there is one.
function counterpart(series) {
  const distance = (other) => apart(series, other).flat().length + 100 * (other.target === series.target) + 50 * (other.state === "absent");
  return data.series.filter((other) => other !== series).reduce((best, other) => (distance(other) < distance(best) ? other : best));
}

function verdictOn(both) {
  const lasts = both.map((series) => unpack(series).values.at(-1));
  if (lasts.includes(undefined)) return [`There is no ratio, since ${"AB"[lasts.indexOf(undefined)]} has no valid figure.`];
  const [a, b] = lasts, [first, second] = both.map(placed);
  const days = a.x === b.x ? `on ${data.nights[a.x]}` : `by the last valid figures, of ${data.nights[a.x]} and ${data.nights[b.x]}`;
  return [`A, on ${first}, is `, make("b", {}, `${ratio(a.y, b.y)} times`), ` as fast as B, on ${second}: ${figure(a.y)} against ${figure(b.y)} samples/s ${days}.`];
}

function caveatsOf(both) {
  const differences = apart(...both).map((words, side) => words.length && `only ${"AB"[side]} has ${words.join(", ")}`).filter(Boolean);
  return [
    differences.length && `Their settings differ: ${differences.join("; ")}.`,
    ...both.map((series, side) => Object.values(series.levels).at(-1) === null && `The newest figure of ${"AB"[side]} is invalid.`),
    both.some((series) => series.standIn) && "A figure that is not from hardware says nothing of the hardware's speed.",
  ].filter(Boolean);
}

function compare(a, b) {
  const both = [a, b], keys = both.map((series) => data.series.indexOf(series));
  [byId("first").value, byId("second").value] = keys;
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
  const row = (x, y) => [x, y, typeof x === "number" && typeof y === "number" ? ratio(x, y) : ""];
  const titles = both.map((series, side) => `${"AB"[side]}: samples/s on ${placed(series)}`);
  fillTable(byId("paired"), [...titles, "A ÷ B"], [...new Set([...a.keys(), ...b.keys()])].map((night) => [night, row(a.get(night), b.get(night))]));
}

function offerComparison() {
  for (const select of [byId("first"), byId("second")]) {
    const groups = new Map();
    data.series.forEach((series, value) => {
      const label = `${series.target}: ${series.place}`;
      if (!groups.has(label)) groups.set(label, select.appendChild(make("optgroup", { label })));
      // The settings come first, since a phone cuts off the end.
      groups.get(label).append(make("option", { value }, caseOf(series.name).replace(/^(?:throughput::)?([^[]*)\[(.*)]$/s, "$2 ($1)")));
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
  const first = data.series.find((series) => series.state !== "absent") ?? data.series[0];
  compare(first, counterpart(first));
}

document.addEventListener("toggle", ({ target }) => {
  if (target.open && target.matches(".figures")) (target.id === "paired" ? listPair : listFigures)(target);
}, true);
if (byId("compare")) offerComparison();
