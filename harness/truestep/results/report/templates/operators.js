// The operator tables. They have thousands of cells, so only the lines in view are made.
const GRID_PAGE = 15;
// The types of training have a column each. The others share one, or they would push the reasons out of sight.
const OWN_COLUMNS = 3;
const wordsIn = (text) => text.toLowerCase().replaceAll("::", ".").split(/\s+/).filter(Boolean);

function linesOf({ types, lines }) {
  const { texts, states } = data.operators;
  return lines.map(([operator, way, whole, ...own]) => ({
    operator, way, state: states[whole][0],
    cells: own.map((cell, place) => {
      const [index, calls, worst, layouts, reason] = cell || [states.length - 1, 0, null, 0, 0];
      const [state, said] = states[index];
      const facts = { type: types[place], state, said, calls, worst, layouts: texts[layouts], reason: texts[reason] };
      return { ...facts, text: [operator, way, said, facts.layouts, facts.reason].join(" ").toLowerCase() };
    }),
  }));
}

// The words must meet in one cell, and a type's name is matched whole: float16 is not bfloat16.
// A word such as is:refused asks for the state of the operator as a whole.
function matching(table, words) {
  const fits = (cell, word) => (table.types.includes(word) ? cell.type === word : cell.text.includes(word));
  return (table.all ??= linesOf(table)).filter((line) => line.cells.some((cell) => words.every((word) => word === `is:${line.state}` || fits(cell, word))));
}

function gridLine({ operator, way, cells }) {
  const layouts = [...new Set(cells.flatMap((cell) => wordsIn(cell.layouts)))].sort().join(", ");
  const reasons = [...new Set(cells.map((cell) => cell.reason).filter(Boolean))];
  const box = ({ state, said, calls, worst, layouts, reason }) => make(
    "td", { className: state, title: [calls && count(calls, "call"), layouts, reason].filter(Boolean).join("; ") },
    worst === null ? said : `${said} ${worst}`,
  );
  const others = data.operators.states.slice(0, -1).map(([state]) => cells.slice(OWN_COLUMNS).filter((cell) => cell.state === state));
  const shared = others.filter((own) => own.length).map((own) => make(
    "p", { className: own[0].state, title: own.map((cell) => `${cell.type} ${cell.worst ?? ""}`.trim()).join(", ") },
    `${own[0].said} in ${own.map((cell) => cell.type).join(", ")}`,
  ));
  return make("tbody", {}, make(
    "tr", {},
    make("th", { scope: "row" }, make("code", {}, operator), ...(way === "eager" ? [] : [make("small", {}, way)])),
    ...cells.slice(0, OWN_COLUMNS).map(box),
    ...(cells.length > OWN_COLUMNS ? [make("td", { className: "shared" }, ...shared)] : []),
    make("td", {}, layouts, ...reasons.map((reason) => make("small", {}, reason))),
  ));
}

function showGrid(card, most = GRID_PAGE) {
  const table = data.operators.tables[card.dataset.table];
  const found = matching(table, wordsIn(card.querySelector("input").value));
  const types = table.types.slice(0, OWN_COLUMNS + 1).map((type, place) => (place < OWN_COLUMNS ? type : "Other types"));
  const titles = ["Operator", ...types, "Layouts, and why calls were left"].map((title) => make("th", { scope: "col" }, title));
  card.querySelector("table").replaceChildren(make("thead", {}, make("tr", {}, ...titles)), ...found.slice(0, most).map(gridLine));
  card.querySelector("[role=status]").textContent = count(new Set(found.map((line) => line.operator)).size, "operator");
  const more = card.querySelector("button");
  more.parentElement.hidden = found.length <= most;
  more.textContent = `Show all ${count(found.length, "line")}`;
  more.onclick = () => showGrid(card, Infinity);
}

for (const card of document.querySelectorAll(".operators")) {
  card.querySelector("input").addEventListener("input", () => showGrid(card));
  showGrid(card);
}

routes.operators = ({ operators: target, having = "" }) => {
  const entry = byId(`operators=${target}`);
  if (!entry) return false;
  entry.querySelector("input").value = having;
  showGrid(entry.parentElement);
  reveal(entry);
  return true;
};

// The page's own search leads here too.
searchers.push((words) => {
  const links = data.operators.tables.flatMap((table) => {
    const found = words.length ? new Set(matching(table, wordsIn(words.join(" "))).map((line) => line.operator)).size : 0;
    const href = linkTo({ operators: table.target, having: words.join(" ") });
    return found ? [make("a", { href }, `${count(found, "operator")} of ${table.target}`), " "] : [];
  });
  byId("operators-found").replaceChildren(...links);
  byId("operators-found").hidden = !links.length;
});
