// The case list. Only one page of it is in the document, and text enters it through textContent alone.
const PAGE = 25;
const CASE = 0, CELL = 1, STATE = 2, DETAIL = 3, GROUP = 4, ERROR = 5;
const AXES = ["family", "op", "dtype", "layout", "direction"];
const byId = (id) => document.getElementById(id);
const legend = JSON.parse(byId("legend").textContent);
const stateOf = (row) => legend.states[row[STATE]];
const closeness = (row) => (typeof row[DETAIL] === "number" ? row[DETAIL] : -1);
const findingOf = (row) => (legend.failing.includes(stateOf(row)) ? row[GROUP] : 0);

const byState = legend.states.map(() => []);
for (const block of document.querySelectorAll("script.rows")) {
  for (const row of JSON.parse(block.textContent)) byState[row[STATE]].push(row);
  block.remove();
}
const rows = byState.flat();
let searchable = null;

// Failures with an error come before those without, and then the passes by how close they came.
const errorRank = (row) => (row[ERROR] ? 3 + row[ERROR] : stateOf(row) === "pass" ? closeness(row) : findingOf(row) ? 2 : -2);
const ORDERS = {
  error: (one, other) => errorRank(other) - errorRank(one),
  short: (one, other) => one[CASE].length - other[CASE].length,
};

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function shellQuoted(text) {
  return /["$`\\!]/.test(text) ? `'${text.replaceAll("'", `'"'"'`)}'` : `"${text}"`;
}

// A test of lower-case text for all the words of a search. A dtype goes by any of its names, and f16 is not bf16.
function searchFor(search) {
  const tests = search.toLowerCase().split(/\s+/).filter(Boolean).map((word) => {
    const name = word.replace(/^torch\./, "");
    if (!Object.hasOwn(legend.dtypes, name)) {
      const underscored = word.replaceAll("-", "_");
      return (text) => text.includes(word) || text.includes(underscored);
    }
    const whole = new RegExp(`\\b${legend.dtypes[name]}\\b`);
    return (text) => whole.test(text);
  });
  return tests.length ? (text) => tests.every((test) => test(text)) : null;
}

function entry(row) {
  const summary = element("summary", ""), body = element("div", ""), details = element("details", "");
  const detail = typeof row[DETAIL] === "number" ? `${row[DETAIL]} of its bound` : (row[DETAIL] ?? "");
  summary.append(
    element("span", `chip ${legend.tones[stateOf(row)]}`, stateOf(row)),
    element("code", "", row[CASE]),
    element("span", "muted text", detail),
  );
  const command = element("code", "command", `opconform run ${shellQuoted(row[CASE])} ${legend.options}`);
  command.tabIndex = 0;
  body.appendChild(element("span", "copyable")).append(command, element("button", "plain copy", "Copy"));
  if (findingOf(row)) {
    const words = legend.unexplained.includes(row[GROUP]) ? "Not explained; listed under" : "Explained by";
    body.appendChild(element("a", "", `${words} finding ${row[GROUP]}`)).href = `#finding-${row[GROUP]}`;
  }
  details.append(summary, body);
  return details;
}

function matchingCases(view) {
  const cells = legend.cells.map((cell) => AXES.every((axis, at) => !view[axis] || view[axis] === cell[at]));
  const states = legend.states.map(
    (state) => !view.state || view.state === state || (view.state === "failing" && legend.failing.includes(state)),
  );
  const matches = searchFor(view.search ?? "");
  const text = (row) => [row[CASE], stateOf(row), legend.cells[row[CELL]].at(-1), closeness(row) < 0 ? row[DETAIL] : ""];
  if (matches) searchable ??= rows.map((row) => text(row).join(" ").toLowerCase());
  const matching = rows.filter(
    (row, at) =>
      cells[row[CELL]] && states[row[STATE]] &&
      (!view.finding || findingOf(row) === Number(view.finding)) &&
      (!view.why || row[GROUP] === -Number(view.why)) &&
      (!view.near || closeness(row) >= Number(view.near)) &&
      (!matches || matches(searchable[at])),
  );
  return Object.hasOwn(ORDERS, view.order) ? matching.sort(ORDERS[view.order]) : matching;
}

function showCases(view) {
  const matching = matchingCases(view), pages = Math.ceil(matching.length / PAGE);
  const page = Math.max(Math.min(Math.floor(Number(view.page)) || 1, pages), 1);
  const start = (page - 1) * PAGE, end = Math.min(start + PAGE, matching.length);
  const [first, last, total] = [start + 1, end, matching.length].map((n) => n.toLocaleString("en"));
  byId("list").replaceChildren(...matching.slice(start, end).map(entry));
  byId("count").textContent = matching.length ? `${first} to ${last} of ${total}` : "No case matches.";
  const reason = view.why && document.querySelector(`[data-why="${Number(view.why)}"] + span`)?.textContent;
  const near = view.near && `Only passes at ${view.near} of their bound or more.`;
  byId("narrowed").textContent = near || (reason ? `Only cases that were not checked because of this: ${reason}` : "");
  Object.assign(byId("previous"), { disabled: page === 1, value: page - 1 });
  Object.assign(byId("next"), { disabled: page >= pages, value: page + 1 });
}
