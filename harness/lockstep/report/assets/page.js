// The page's header and its state. The state is the filters and the open cell. It is kept in the part of
// the address after the #, so that a link, a reload and the Back button all restore it.
const NO_FILTERS = { search: "", status: "", backend: "" };
const NO_CELL = { file: "", test: "", on: "" };
const CHOICES = { "": "Any result", ...STATUSES, warned: "with a warning", ...(data.changes && CHANGES) };
const coversPage = matchMedia("(max-width: 900px)");

let state = {}, openedCell = null;
const filterButtons = [];

const encode = (values) => String(new URLSearchParams(Object.entries(values).filter(([, value]) => value)));
const addressOf = (cell) => ({ file: cell.file, test: cell.test, on: cell.backend });

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const names = Object.keys({ ...NO_FILTERS, ...NO_CELL });
  const read = Object.fromEntries(names.map((name) => [name, given.get(name) ?? ""]));
  // A link may have been made for another run.
  if (!Object.hasOwn(CHOICES, read.status)) read.status = "";
  if (!backends.includes(read.backend)) read.backend = "";
  return read;
}

function go(changes, replace = false) {
  const next = { ...state, ...changes };
  if (encode(next) === encode(state)) return;
  show(next);
  history[replace ? "replaceState" : "pushState"](null, "", `#${encode(next)}`);
}

function openCell(cell) {
  go(addressOf(cell));
  $("detail").focus({ preventScroll: true });
}

function show(next) {
  const differs = (names) => Object.keys(names).some((name) => next[name] !== state[name]);
  const filtersChanged = differs(NO_FILTERS), cellChanged = differs(NO_CELL), previous = openedCell;
  const focused = document.activeElement;
  state = next;
  if (filtersChanged) {
    for (const name of Object.keys(NO_FILTERS)) {
      if ($(name).value !== state[name]) $(name).value = state[name];
    }
    for (const [node, filters] of filterButtons) node.setAttribute("aria-pressed", isFilteredBy(filters));
    drawGrid(state);
  }
  if (cellChanged) drawPanel();
  buttons.get(previous)?.setAttribute("aria-expanded", false);
  if (openedCell) drawUpTo(openedCell)?.setAttribute("aria-expanded", true);
  if (cellChanged && openedCell) {
    buttons.get(openedCell)?.scrollIntoView({ block: "nearest" });
    $("detail").focus({ preventScroll: true });
  } else if (cellChanged && previous && !$("filters").contains(focused)) {
    moveFocus(drawUpTo(previous) ?? $("search"));
  } else if (focused !== document.body && !focused.getClientRects().length) {
    moveFocus($("search"));
  }
}

function moveFocus(node) {
  node.scrollIntoView({ block: "nearest" });
  node.focus({ preventScroll: true, focusVisible: true });
}

function drawPanel() {
  // Names are compared as the address spells them, which is lossy for text that is not valid Unicode.
  const wanted = encode({ file: state.file, test: state.test, on: state.on });
  openedCell = wanted ? data.cells.find((cell) => encode(addressOf(cell)) === wanted) : null;
  $("missing").hidden = !wanted || Boolean(openedCell);
  $("missing").textContent = `This run has no result for ${state.test} in ${state.file} on ${state.on}.`;
  $("detail").hidden = !openedCell;
  $("detail").replaceChildren(...(openedCell ? detailOf(openedCell, () => go(NO_CELL)) : []));
  $("detail").scrollTop = 0;
  fitPage();
}

function fitPage() {
  // What the panel covers must not take the focus.
  $("main").inert = Boolean(openedCell) && coversPage.matches;
  fitGrid();
}

const isFilteredBy = (filters) =>
  Object.entries({ ...NO_FILTERS, ...filters }).every(([name, value]) => state[name] === value);

// A button that shows exactly what it counts, so it clears the other filters. A second press clears all.
function filterButton(filters, attributes, text) {
  const onclick = () => go({ ...NO_FILTERS, ...(isFilteredBy(filters) ? {} : filters) });
  const node = button({ ...attributes, onclick }, text);
  filterButtons.push([node, filters]);
  return node;
}

const countsOf = (cells) => Object.keys(STATUSES)
  .map((status) => [status, cells.filter((cell) => cell.status === status).length])
  .filter(([, count]) => count);
const countText = ([status, count]) => (isCampaign && status !== "undecided"
  ? plural(count, `${STATUSES[status]} finding`) : `${number(count)} ${STATUSES[status]}`);

function card(backend) {
  const counts = countsOf(data.cells.filter((cell) => cell.backend === backend));
  return el("div", { class: "card" },
    filterButton({ backend }, { class: "name", "aria-label": `Show only ${backend}` }, backend),
    el("div", { class: "bar" },
      counts.map(([status, count]) => el("i", { class: status, style: `flex: ${count}` }))),
    counts.map((entry) => {
      const attributes = { class: "count", "aria-label": `${countText(entry)} on ${backend}` };
      return filterButton({ backend, status: entry[0] }, attributes, countText(entry));
    }),
    !counts.length && el("span", { class: "muted" }, "no findings"),
    el("small", {}, Object.hasOwn(data.backends, backend) && data.backends[backend]));
}

function drawHeader() {
  const outcome = data.gate.headline ?? data.campaign.headline
    ?? (countsOf(data.cells).map(countText).join(", ") || "no test ran");
  document.title = `Lockstep${data.complete ? "" : " (did not finish)"}: ${outcome}`;
  $("headline").textContent = document.title;
  const isBad = !data.complete || data.gate.exit_status || groupOf(data.cells) < GROUPS.length - 1;
  $("headline").className = isBad ? "bad" : "";
  $("units").textContent = `${plural(data.cells.length, "result")} from ${plural(rows.length, "test")} and `
    + `${plural(backends.length, "backend")}. A result is one test on one backend.`;
  if (isCampaign) drawCampaign(data.campaign);
  $("about").append(data.command, data.started && " · ", el("time", {}, data.started));
  $("unfinished").hidden = data.complete;
  if (data.earlier_results) $("unfinished").append(` The earlier results are kept in ${data.earlier_results}.`);
  $("totals").append(...backends.map(card));
  $("versions").append(table(null, [data.backends, data.versions].flatMap(Object.entries)));
  $("left-out").hidden = !data.left_out.length;
  $("left-out").firstChild.textContent = `Left out (${number(data.left_out.length)})`;
  $("left-out").append(table(null, data.left_out.map((item) => [item.name, item.backend, item.reason])));
}

function drawCampaign({ table: [header, ...programs] }) {
  $("units").textContent = "A finding is one distinct failure, which several programs may show. It is named after "
    + "the ops that are left once it is reduced.";
  const undecided = sum(programs.map((row) => Number(row[header.indexOf("undecided")] ?? 0)));
  const listed = data.cells.filter((cell) => cell.status === "undecided").length;
  $("campaign").hidden = false;
  fill($("campaign"), {}, [el("h2", {}, "Programs"), table(header, programs),
    el("p", { class: "muted" }, "A program failed if it gave a wrong result, crashed or hung. ",
      "It was refused if the backend gave an error, and that finding is listed as unsupported. ",
      undecided > listed && `The cards and the list have only the first ${listed} undecided programs.`)]);
}

function drawChanges(changes) {
  const lost = changes.no_longer_run;
  $("changes").hidden = false;
  fill($("changes"), {}, [
    el("h2", {}, "Against the baseline"),
    el("p", { id: "baseline", class: "muted" }, changes.baseline),
    Object.entries(CHANGES).map(([status, words]) => {
      const count = changes[status].length, color = status === "newly_passing" ? "good" : "bad";
      const attributes = count ? { class: `plain ${color}` } : { disabled: "" };
      return filterButton({ status }, attributes, `${number(count)} ${words}`);
    }),
    lost.length > 0 && el("details", {},
      el("summary", {}, `No longer run (${number(lost.length)})`), table(null, lost)),
  ]);
}

function connectControls() {
  const option = ([value, text]) => el("option", { value }, text);
  $("status").append(...Object.entries(CHOICES).map(option));
  $("backend").append(option(["", "Every backend"]), ...backends.map((name) => option([name, name])));
  // One search is one step in the history, however many keys it took.
  let typing = false;
  $("search").addEventListener("blur", () => (typing = false));
  $("filters").addEventListener("input", ({ target }) => {
    go({ [target.id]: target.value }, typing && target.id === "search");
    typing = target.id === "search";
  });
  $("filters").addEventListener("submit", (event) => event.preventDefault());
  $("clear").addEventListener("click", () => go(NO_FILTERS));
  $("more").addEventListener("click", () => {
    const first = matching[drawn];
    if (first) moveFocus(drawUpTo(first.cells[0]));
  });
  const nearTheEnd = ([entry]) => entry.isIntersecting && document.activeElement !== $("more") && drawMore();
  new IntersectionObserver(nearTheEnd, { rootMargin: "600px" }).observe($("more"));
  addEventListener("keydown", (event) => event.key === "Escape" && go(NO_CELL));
  addEventListener("resize", fitPage);
  addEventListener("popstate", () => {
    typing = false;
    show(readAddress());
  });
  // The browser would otherwise scroll away from the cell that Back gives the focus to.
  history.scrollRestoration = "manual";
}

drawHeader();
if (data.changes) drawChanges(data.changes);
if (data.gate.benchmarks) drawGate(data.gate);
connectControls();
show(readAddress());
