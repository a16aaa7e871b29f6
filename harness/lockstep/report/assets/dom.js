// Everything from the data reaches the page through these, as text and never as markup.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}
const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);
const button = (attributes, ...children) =>
  el("button", { type: "button", class: "plain", ...attributes }, children);
// A long name wraps after a dot or a slash, where it can.
const wrappable = (name) => name.split(/(?<=[./])/).map((part) => [part, el("wbr")]);
const number = (count) => count.toLocaleString("en");
const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const sum = (counts) => counts.reduce((total, count) => total + count, 0);

// Calls `fit` with the node's width once the node is on the page, and whenever that width changes.
function onWidth(node, fit) {
  let known = 0;
  new ResizeObserver(() => requestAnimationFrame(() => {
    if (node.clientWidth && node.clientWidth !== known) fit(known = node.clientWidth);
  })).observe(node);
  return node;
}

// A plot is drawn at its real width, so that its text has the same size on every screen.
function plot(draw) {
  const node = el("div", { class: "plot" }, draw(760));
  return onWidth(node, (width) => node.replaceChildren(draw(width)));
}

// In a table that is wider than its place, each row wraps, and each value gets its column's name.
function table(header, rows) {
  const row = (tag, items) =>
    el("tr", {}, items.map((item, column) => el(tag, header ? { "data-column": header[column] } : {}, item)));
  const node = el("div", { class: "table" },
    el("table", {}, header && row("th", header), rows.map((items) => row("td", items))));
  return onWidth(node, (width) => {
    node.classList.remove("wraps");
    node.classList.toggle("wraps", node.scrollWidth > width);
  });
}

const isCampaign = Boolean(data.campaign.table);

const STATUSES = {
  failed: isCampaign ? "new" : "failed",
  undecided: "undecided",
  incomplete: "incomplete",
  passed: "passed",
  expected: isCampaign ? "known" : "expected to fail",
  skipped: "skipped",
};
const CHANGES = {
  newly_failing: "newly failing",
  failing_not_in_baseline: "failing, not run in the baseline",
  newly_undecided: "newly undecided",
  newly_passing: "newly passing",
};

// A cell's result in words, such as "failed: mismatch".
const resultOf = (cell) => STATUSES[cell.status] + (cell.stage ? `: ${cell.stage}` : "");
