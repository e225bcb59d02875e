// Links and the search. Text only ever enters the page through `make`, so it is never markup.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const count = (number, word) => `${number.toLocaleString("en")} ${word}${number === 1 ? "" : "s"}`;
const linkTo = (parts) => `#${new URLSearchParams(parts)}`.replaceAll("%3A", ":").replaceAll("%40", "@");
const caseOf = (benchmark) => benchmark.replace(/@[0-9a-f]{8}$/, "");
const naturally = new Intl.Collator("en", { numeric: true }).compare;
const FILTERS = ["case", "job", "suite", "target", "outcome", "state"];
const WORST_FIRST = ["failed", "error", "dropped", "slower", "heavier", "invalid", "known", "unsupported", "passed", "not run"];
const PAGE = 25;
// What a link of each kind does, besides those that name an element. compare.js adds to it.
const routes = {};
// What else is searched for the words in the box. operators.js adds to it.
const searchers = [];

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

let rows;
function everyRow() {
  return (rows ??= data.search.groups
    .flatMap(({ start, rows, ...kind }) => rows.map(([end, note, names, benchmark]) => {
      const row = { ...kind, case: start + end, suite: (start + end).split("::")[0], note: data.search.notes[note], names: data.search.notes[names] ?? "", benchmark };
      if (!row.tags.length) row.tags = [...new Set([row.outcome, row.state])].map((state) => [state, state === "not run" ? "absent" : state]);
      const shown = [row.case, row.job, row.target, row.outcome, ...row.tags.map(([state]) => state), row.note].join(" ").toLowerCase();
      return { ...row, shown, text: `${shown} ${row.names.toLowerCase()}` };
    }))
    .sort((a, b) => WORST_FIRST.indexOf(a.state) - WORST_FIRST.indexOf(b.state) || naturally(a.case, b.case)));
}

function result(row, words) {
  const tag = (text, tone) => [" ", make("span", { className: `tag ${tone}` }, text)];
  const href = linkTo(row.benchmark ? { benchmark: row.benchmark } : { case: row.case, ...(row.job && { job: row.job }) });
  const standIn = data.search.standIns[row.job]?.[row.target];
  const unseen = words.filter((word) => !row.shown.includes(word));
  const names = row.names.split("\n").filter((name) => unseen.some((word) => name.toLowerCase().includes(word)));
  // Such a row is all that the page has of its case.
  const isAlone = !row.benchmark && (row.job || !entryOf("case", row.case));
  return make(
    "li", { className: "row" },
    make("a", { href }, make("code", {}, row.case)),
    ...row.tags.flatMap(([state, tone]) => tag(state, tone)),
    ...(standIn && !row.benchmark ? tag(standIn, "stand-in") : []),
    ...(row.job ? tag(`job ${row.job}`, "absent") : []),
    make("p", { className: "quiet" }, row.note),
    ...(names.length ? [make("p", { className: "quiet" }, `names ${names.slice(0, 3).join(", ")}${names.length > 3 ? ` and ${names.length - 3} more` : ""}`)] : []),
    ...(isAlone ? [make("p", { className: "links" }, make("a", { href }, "Link to this"))] : []),
  );
}

let filters = {};
function search(most = PAGE) {
  const words = byId("find").value.toLowerCase().split(/\s+/).filter(Boolean);
  const among = Object.entries(filters).map(([key, value]) => (key === "outcome" || key === "state" ? value : `${key} ${value}`)).join(", ");
  byId("filter").hidden = !among;
  byId("filter").firstChild.textContent = `Only ${among} ✕`;
  byId("results").hidden = !words.length && !among;
  if (byId("results").hidden) return;
  searchers.forEach((searcher) => searcher(words));
  // A count is of one job, and names none if that is the job that the page shows.
  const exact = Object.entries(filters.outcome || filters.state ? { job: "", ...filters } : filters);
  const anywhere = everyRow().filter((row) => words.every((word) => row.text.includes(word)));
  const within = anywhere.filter((row) => exact.every(([key, value]) => row[key] === value));
  // A filter must not hide the one case that the reader has typed.
  const found = within.length || !words.length ? within : anywhere;
  const others = words.length && anywhere.length - within.length;
  byId("found").textContent = "case" in filters && !found.length && !words.length
    ? `${filters.case} is not in this report. It was not run, or it has another name now.`
    : found.length > within.length ? `${count(found.length, "case")} outside the filter, and none in it`
    : (found.length ? count(found.length, "case") : "No case matches") + (among && `: ${among}`) + (others ? `; ${others} more outside the filter` : "");
  byId("rows").replaceChildren(...found.slice(0, most).map((row) => result(row, words)));
  const more = byId("more");
  more.parentElement.hidden = found.length <= most;
  more.textContent = `Show ${Math.min(found.length - most, 10 * PAGE)} more`;
  more.onclick = () => {
    search(most + 10 * PAGE);
    byId("rows").children[most].firstChild.focus();
  };
}

// So that the address can be passed on, and Back returns to the search.
function searchAndRemember() {
  const words = byId("find").value;
  search();
  history.replaceState(null, "", linkTo({ ...filters, ...(words && { find: words }) }));
}

function reveal(target, remark) {
  for (let element = target; element; element = element.parentElement) {
    if (element.tagName === "DETAILS") element.open = true;
  }
  const said = remark && make("p", { id: "remark", className: "notice", role: "status" }, remark);
  if (said) target.before(said);
  const focused = target.querySelector(":scope > summary") ?? Object.assign(target, { tabIndex: -1 });
  focused.focus({ preventScroll: true });
  target.classList.add("linked");
  (said || target).scrollIntoView();
}

// The series that a link names, or else that case's series on the machine that it has now.
function seriesOf(name) {
  const own = data.series.filter((series) => caseOf(series.name) === caseOf(name));
  return own.find((series) => series.name === name) ?? own.find((series) => series.state !== "absent") ?? own[0];
}

function entryOf(kind, name) {
  const series = (kind === "benchmark" || kind === "case") && seriesOf(name);
  // An old series says nothing of how its case ended tonight.
  const fits = series && (kind === "benchmark" || series.state !== "absent");
  return byId(`${kind}=${name}`) ?? (fits ? byId(`benchmark=${series.name}`) : null);
}

// The released report numbered its entries, and had sections where there now may be none.
function followOlder(name) {
  const section = { failure: "failures", changes: "failures", series: "throughput", unsupported: "not-judged" }[name.split("-")[0]];
  const entry = /^(failure|series)-\d+$/.test(name) && document.querySelector(`[data-was="${name}"]`);
  if (entry) return reveal(entry, "This link names a place in a list, so on another night it may have meant another case.");
  reveal(byId(section) ?? byId("search"), byId(section) && !name.includes("-") ? "" : "What this link led to is not in this report.");
}

function follow() {
  byId("remark")?.remove();
  document.querySelector(".linked")?.classList.remove("linked");
  const parts = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const [kind, ...others] = Object.keys(parts), name = parts[kind];
  if (!kind) return;
  if (!location.hash.includes("=")) return byId(kind) ? reveal(byId(kind)) : followOlder(kind);
  if (Object.hasOwn(routes, kind) && routes[kind](parts)) return;
  const entry = !others.length && entryOf(kind, name);
  if (entry) return reveal(entry);
  const asked = kind === "benchmark" || kind === "compare" ? { case: caseOf(name) } : parts;
  filters = Object.fromEntries(Object.entries(asked).filter(([key]) => FILTERS.includes(key)));
  byId("find").value = parts.find ?? "";
  search();
  if (byId("results").hidden) return reveal(byId("search"), kind === "cause" ? "No case fails for this cause in this report." : "What this link led to is not in this report.");
  reveal(byId("search"));
}

byId("search").hidden = false;
byId("find").addEventListener("input", () => {
  if ("case" in filters) filters = {};
  searchAndRemember();
});
byId("filter").firstChild.addEventListener("click", () => {
  filters = {};
  searchAndRemember();
  byId("find").focus();
});
byId("clear").addEventListener("click", () => {
  [filters, byId("find").value] = [{}, ""];
  searchAndRemember();
  byId("find").focus();
});
// A second click on a link changes no address.
document.addEventListener("click", ({ target }) => target.closest("a")?.hash === location.hash && setTimeout(follow));
addEventListener("hashchange", follow);
addEventListener("DOMContentLoaded", follow);

// Nothing can be opened on paper, so the news and the first case of each cause are opened for it.
const opened = [];
addEventListener("beforeprint", () => {
  document.documentElement.classList.add("printing");
  opened.push(...document.querySelectorAll(":is(.group:not(.missing), .cause, .cause > summary + .failure, .brief .more, .more.cure, .rest):not([open])"));
  opened.forEach((entry) => (entry.open = true));
});
addEventListener("afterprint", () => {
  document.documentElement.classList.remove("printing");
  opened.splice(0).forEach((entry) => (entry.open = false));
});

