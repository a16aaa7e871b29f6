// The totals, the filters and the grid. Rows are drawn a page at a time, so size costs little.
const PAGE = 500;
const STATUSES = { failed: "failed", incomplete: "incomplete", passed: "passed", expected: "expected to fail", skipped: "skipped" };
const CHANGES = { newly_failing: "newly failing", newly_passing: "newly passing" };
const backends = [...new Set(data.cells.map((cell) => cell.backend))].sort();
const changed = new Map(Object.keys(CHANGES).flatMap((kind) =>
  (data.changes?.[kind] ?? []).map((key) => [JSON.stringify(key), kind])));

const rows = [];
for (const cell of data.cells) {
  if (rows.at(-1)?.file !== cell.file || rows.at(-1).test !== cell.test) {
    rows.push({ file: cell.file, test: cell.test, cells: [] });
  }
  cell.change = changed.get(JSON.stringify([cell.file, cell.test, cell.backend]));
  cell.words = [cell.file, cell.test, cell.backend, cell.stage, cell.message].join("\n").toLowerCase();
  rows.at(-1).cells.push(cell);
}
// Failures come first, in their file and among the files.
const isRed = (row) => row.cells.some((cell) => cell.status === "failed");
const redFiles = new Set(rows.filter(isRed).map((row) => row.file));
rows.sort((a, b) => redFiles.has(b.file) - redFiles.has(a.file)
  || (a.file > b.file) - (a.file < b.file) || isRed(b) - isRed(a));

const countsOf = (cells) => Object.keys(STATUSES)
  .map((status) => [status, cells.filter((cell) => cell.status === status).length])
  .filter(([, count]) => count);
const tally = (cells) => countsOf(cells).map(([status, n]) => `${number(n)} ${STATUSES[status]}`).join(", ");

function drawHeader() {
  document.title = `Lockstep: ${data.gate?.headline ?? (tally(data.cells) || "no test ran")}`;
  $("headline").textContent = document.title;
  $("headline").className = redFiles.size || data.gate.exit_status ? "bad" : "";
  $("about").textContent = `${data.command} · ${data.started}`;
  $("unfinished").hidden = data.complete;
  for (const name of backends) {
    const own = data.cells.filter((cell) => cell.backend === name);
    $("totals").append(el("div", { class: "card" }, el("b", {}, name),
      el("div", { class: "bar" }, countsOf(own).map(([status, n]) => el("i", { class: status, style: `flex: ${n}` }))),
      tally(own), el("small", {}, data.backends[name])));
  }
  $("versions").append(table(null, Object.entries(data.versions)));
  $("left-out").hidden = !data.left_out.length;
  $("left-out").firstChild.textContent = `Left out (${number(data.left_out.length)})`;
  $("left-out").append(table(null, data.left_out.map((item) => [item.name, item.backend, item.reason])));
  if (data.changes) drawChanges(data.changes);
}

function drawChanges(changes) {
  const lost = changes.no_longer_run;
  $("changes").hidden = false;
  fill($("changes"), {}, [
    el("h2", {}, "Against the baseline"),
    Object.entries(CHANGES).map(([kind, words]) => el("button", {
      type: "button", class: `plain ${changes[kind].length ? (kind === "newly_failing" ? "bad" : "good") : ""}`,
      onclick: () => { $("status").value = kind; filter(); },
    }, `${number(changes[kind].length)} ${words}`)),
    lost.length > 0 && el("details", {}, el("summary", {}, `No longer run (${number(lost.length)})`), table(null, lost)),
  ]);
}

let matching = [], columns = [], drawn = 0, chosen = null;

function choose(cell, button) {
  chosen?.setAttribute("aria-pressed", "false");
  $("detail").hidden = !cell;
  if (!cell) return chosen?.focus();
  (chosen = button).setAttribute("aria-pressed", "true");
  $("detail").replaceChildren(...detailOf(cell, () => choose(null)));
  $("detail").scrollTop = 0;
  $("detail").focus({ preventScroll: true });
}

function buttonFor(cell) {
  const text = (cell.stage || cell.status) + (cell.change ? " (new)" : "") + (cell.warnings ? " ⚠" : "");
  return el("button", { type: "button", class: `cell ${cell.status}`, onclick: (event) => choose(cell, event.target) }, text);
}

function drawMore() {
  for (const end = Math.min(drawn + PAGE, matching.length); drawn < end; drawn++) {
    const row = matching[drawn], body = $("grid").tBodies[0];
    if (matching[drawn - 1]?.file !== row.file) {
      body.append(el("tr", { class: "file" }, el("th", { colspan: columns.length + 1 }, row.file)));
    }
    const cells = columns.map((name) => row.cells.find((cell) => cell.backend === name));
    body.append(el("tr", { class: "test" }, el("th", { scope: "row" }, row.test),
      cells.map((cell) => el("td", {}, cell && buttonFor(cell)))));
  }
  $("more").hidden = drawn === matching.length;
  $("more").textContent = `Show more (${number(matching.length - drawn)} left)`;
}

function filter() {
  const words = $("search").value.toLowerCase().split(/\s+/), status = $("status").value;
  columns = $("backend").value ? [$("backend").value] : backends;
  matching = rows.filter((row) => row.cells.some((cell) => columns.includes(cell.backend)
    && (!status || status === cell.status || status === cell.change || (status === "warned" && cell.warnings))
    && words.every((word) => cell.words.includes(word))));
  $("count").textContent = `${number(matching.length)} of ${number(rows.length)} tests`;
  $("grid").tHead.replaceChildren(el("tr", {}, ["Test", ...columns].map((name) => el("th", { scope: "col" }, name))));
  $("grid").tBodies[0].replaceChildren();
  drawn = 0;
  drawMore();
}

const choices = { "": "Any result", ...STATUSES, warned: "with a warning", ...(data.changes ? CHANGES : {}) };
$("status").append(...Object.entries(choices).map(([value, text]) => el("option", { value }, text)));
$("backend").append(el("option", { value: "" }, "Every backend"), ...backends.map((name) => el("option", { value: name }, name)));
$("filters").addEventListener("input", filter);
$("filters").addEventListener("submit", (event) => event.preventDefault());
$("more").addEventListener("click", drawMore);
new IntersectionObserver(([entry]) => entry.isIntersecting && drawMore(), { rootMargin: "600px" }).observe($("more"));
addEventListener("keydown", (event) => event.key === "Escape" && choose(null));
drawHeader();
filter();
