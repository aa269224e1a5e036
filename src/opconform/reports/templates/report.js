"use strict";
// The case list. Only one page of it is in the document, and text enters it through textContent alone.
const PAGE = 25;
const CASE = 0, CELL = 1, STATE = 2, DETAIL = 3, FINDING = 4;
const AXES = ["op", "dtype", "layout"];
const FILTERS = ["search", "state", ...AXES, "finding"];
const byId = (id) => document.getElementById(id);
const legend = JSON.parse(byId("legend").textContent);
const toneOf = (row) => legend.tones[legend.states[row[STATE]]];

const byTone = { fail: [], known: [], unchecked: [], pass: [] };
for (const block of document.querySelectorAll("script.rows")) {
  for (const row of JSON.parse(block.textContent)) byTone[toneOf(row)].push(row);
  block.remove();
}
const rows = [].concat(...Object.values(byTone));
let matching = rows, page = 0, searchable = null;

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function shellQuoted(text) {
  return /["$`\\!]/.test(text) ? `'${text.replaceAll("'", `'"'"'`)}'` : `"${text}"`;
}

function describe(row) {
  const detail = row[DETAIL];
  return typeof detail === "number" ? `${detail} of its bound` : (detail ?? "");
}

function entry(row) {
  const summary = element("summary", ""), body = element("div", ""), details = element("details", "");
  summary.append(
    element("span", `chip ${toneOf(row)}`, legend.states[row[STATE]]),
    element("code", "", row[CASE]),
    element("span", "muted", describe(row)),
  );
  body.append(
    element("p", "text", describe(row)),
    element("code", "command", `opconform run ${shellQuoted(row[CASE])} ${legend.options}`),
  );
  if (row[FINDING]) {
    const link = element("a", "", `Explained by finding ${row[FINDING]}`);
    link.href = `#finding-${row[FINDING]}`;
    link.onclick = () => { byId(`finding-${row[FINDING]}`).open = true; };
    body.append(link);
  }
  details.append(summary, body);
  return details;
}

function show(number) {
  page = number;
  const start = page * PAGE, end = Math.min(start + PAGE, matching.length);
  const [first, last, total] = [start + 1, end, matching.length].map((n) => n.toLocaleString("en"));
  byId("list").replaceChildren(...matching.slice(start, end).map(entry));
  byId("count").textContent = matching.length ? `${first} to ${last} of ${total}` : "No case matches.";
  byId("previous").disabled = page === 0;
  byId("next").disabled = end === matching.length;
}

function filter() {
  const wanted = Object.fromEntries(FILTERS.map((name) => [name, byId(name).value]));
  const cells = legend.cells.map((cell) => AXES.every((axis, at) => !wanted[axis] || wanted[axis] === cell[at]));
  const states = legend.states.map(
    (state) => !wanted.state || wanted.state === state || (wanted.state === "failing" && legend.tones[state] === "fail"),
  );
  const words = wanted.search.toLowerCase().split(/\s+/).filter(Boolean), finding = Number(wanted.finding);
  if (words.length) {
    searchable ??= rows.map((row) => (typeof row[DETAIL] === "string" ? `${row[CASE]} ${row[DETAIL]}` : row[CASE]).toLowerCase());
  }
  matching = rows.filter(
    (row, at) =>
      cells[row[CELL]] && states[row[STATE]] && (!finding || row[FINDING] === finding) &&
      words.every((word) => searchable[at].includes(word)),
  );
  document.querySelector(".chosen")?.classList.remove("chosen");
  show(0);
}

function choose(wanted) {
  for (const name of FILTERS) byId(name).value = wanted[name] ?? "";
  filter();
}

AXES.forEach((axis, at) => {
  const names = new Set(legend.cells.map((cell) => cell[at]).filter(Boolean));
  byId(axis).append(...[...names].sort().map((name) => new Option(name, name)));
});
for (const name of FILTERS) byId(name).addEventListener("input", filter);
byId("clear").onclick = () => choose({});
byId("previous").onclick = () => show(page - 1);
byId("next").onclick = () => show(page + 1);
document.addEventListener("click", ({ target }) => {
  if (target.matches("button") && Object.keys(target.dataset).length) {
    choose(target.dataset);
    target.classList.add("chosen");
    byId("cases").scrollIntoView();
  }
});
filter();
