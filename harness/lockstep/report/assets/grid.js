// The grid of tests by backends. Rows are drawn a page at a time, so that a large run opens quickly.
const PAGE = 500;
// In pixels: a backend's column, and the least that is left for the tests' names.
const COLUMN_WIDTH = 116, NAME_WIDTH = 180;

// In a campaign, a backend that has no finding has no cell.
const backends = [...new Set([...data.cells.map((cell) => cell.backend), ...Object.keys(isCampaign ? data.backends : {})])]
  .sort();
const changeByKey = new Map(Object.keys(CHANGES).flatMap((kind) =>
  (data.changes?.[kind] ?? []).map((key) => [JSON.stringify(key), kind])));

// The cells come sorted by file and test.
const rows = [];
for (const cell of data.cells) {
  if (rows.at(-1)?.file !== cell.file || rows.at(-1).test !== cell.test) {
    rows.push({ file: cell.file, test: cell.test, cells: [] });
  }
  cell.change = changeByKey.get(JSON.stringify([cell.file, cell.test, cell.backend]));
  const parts = [cell.layers?.layers, cell.location?.layers, cell.location?.ops].flatMap((list) => list ?? []);
  cell.words = [cell.file, cell.test, cell.backend, cell.stage, cell.error, cell.message, cell.warnings,
    parts.map((part) => [part.name, part.op, part.type, part.source, part.causes])].flat(Infinity).join("\n").toLowerCase();
  rows.at(-1).cells.push(cell);
}
const kinds = data.campaign.kinds ?? [];
rows.sort((a, b) => kinds.indexOf(a.file) - kinds.indexOf(b.file));

const GROUPS = isCampaign
  ? ["New findings", "Programs that could not be judged", "", "Known findings"]
  : ["Tests that failed", "Tests that could not be judged", "Tests that are incomplete", "Other tests"];
const groupOf = (cells) => ["failed", "undecided", "incomplete", ""]
  .findIndex((status) => !status || cells.some((cell) => cell.status === status));

// The rows and columns that pass the filters, how many of the rows are drawn, and each drawn cell's button.
let matching = [], columns = [], drawn = 0;
const buttons = new Map();

function buttonFor(cell) {
  let text = cell.stage || cell.status;
  if (cell.status === "expected" && cell.stage) text = `${isCampaign ? "known" : "expected"}: ${cell.stage}`;
  if (cell.change) text += cell.change === "failing_not_in_baseline" ? " (no baseline)" : " (new)";
  if (cell.warnings) text += " ⚠";
  const facts = [resultOf(cell), CHANGES[cell.change], cell.warnings && "with a warning"].filter(Boolean);
  buttons.set(cell, button({
    class: `cell ${cell.status}`,
    "aria-label": `${cell.test} in ${cell.file} on ${cell.backend}, ${facts.join(", ")}`,
    "aria-controls": "detail",
    "aria-expanded": false,
    onclick: () => openCell(cell),
  }, text));
  return buttons.get(cell);
}

function drawMore() {
  const body = $("grid").tBodies[0], hasGroups = matching[0]?.group !== matching.at(-1)?.group;
  const heading = (kind, text) => el("tr", { class: kind }, el("th", { colspan: columns.length + 1 }, text));
  for (const end = Math.min(drawn + PAGE, matching.length); drawn < end; drawn++) {
    const row = matching[drawn], previous = matching[drawn - 1], startsGroup = previous?.group !== row.group;
    if (startsGroup && hasGroups) body.append(heading("group", GROUPS[row.group]));
    if (startsGroup || previous.file !== row.file) body.append(heading("file", row.file));
    const cells = columns.map((name) => {
      const cell = row.cells.find((other) => other.backend === name);
      return el("td", { "data-backend": name }, cell && buttonFor(cell));
    });
    body.append(el("tr", { class: "test" }, el("th", { scope: "row" }, wrappable(row.test)), cells));
  }
  $("more").hidden = drawn === matching.length;
  $("more").textContent = `Show more (${number(matching.length - drawn)} left)`;
}

// Draws as far as the cell's row. Returns its button, or nothing if the filters hide it.
function drawUpTo(cell) {
  const index = matching.findIndex((row) => row.cells.includes(cell));
  while (drawn <= index) drawMore();
  return buttons.get(cell);
}

function drawGrid({ search, status, backend }) {
  const words = search.toLowerCase().split(/\s+/);
  const hasStatus = (cell) =>
    !status || status === cell.status || status === cell.change || (status === "warned" && cell.warnings);
  const matches = (cell) => hasStatus(cell) && words.every((word) => cell.words.includes(word));
  columns = backend ? [backend] : backends;
  matching = rows.map((row) => {
    const cells = row.cells.filter((cell) => columns.includes(cell.backend));
    return { ...row, cells, group: groupOf(cells), found: cells.filter(matches).length };
  }).filter((row) => row.found).sort((a, b) => a.group - b.group);
  const found = sum(matching.map((row) => row.found));
  const inRows = `${number(matching.length)} of ${plural(rows.length, isCampaign ? "row" : "test")}`;
  $("count").textContent = isCampaign ? inRows : `${number(found)} of ${plural(data.cells.length, "result")}, in ${inRows}`;
  $("nothing").hidden = matching.length > 0 || !rows.length;
  $("grid").tHead.replaceChildren(el("tr", {}, el("th", { scope: "col" }, isCampaign ? "Ops" : "Test"),
    columns.map((name) => el("th", { scope: "col", style: `width: ${COLUMN_WIDTH}px` }, name))));
  $("grid").tBodies[0].replaceChildren();
  buttons.clear();
  drawn = 0;
  fitGrid();
  drawMore();
}

// Where the columns do not fit beside the names, each test's cells wrap below its name.
function fitGrid() {
  const needed = NAME_WIDTH + columns.length * COLUMN_WIDTH;
  $("grid").classList.toggle("stacked", $("filters").clientWidth < needed);
}
