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

// A table that is wider than its place scrolls by itself, so that the page never does.
function table(header, rows) {
  const row = (tag, items) => el("tr", {}, items.map((item) => el(tag, {}, item)));
  return el("div", { class: "scrolls" },
    el("table", {}, header && row("th", header), rows.map((items) => row("td", items))));
}

const STATUSES = {
  failed: "failed",
  incomplete: "incomplete",
  passed: "passed",
  expected: "expected to fail",
  skipped: "skipped",
};
const CHANGES = {
  newly_failing: "newly failing",
  failing_not_in_baseline: "failing, not run in the baseline",
  newly_passing: "newly passing",
};

// A cell's result in words, such as "failed: mismatch".
const resultOf = (cell) => STATUSES[cell.status] + (cell.stage ? `: ${cell.stage}` : "");
