// Tables of past figures, each made when it is opened.

const isSuspect = (series, night) => series.state === "suspect" && night === series.nights.at(-1)[0] + series.nights.at(-1)[1] - 1;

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
    ...values.map(({ x, y }, index) => [x, [y, levels[index].y, isSuspect(series, x) ? "suspect" : shifts.get(x)]]),
    ...invalid.map(({ x, y }) => [x, [y, "", "invalid"]]),
  ]);
}

document.addEventListener("toggle", ({ target }) => {
  if (target.open && target.matches(".series .figures")) listFigures(target);
}, true);

