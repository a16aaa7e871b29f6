// Everything from the data reaches the page through these, as text and never as markup.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") node.addEventListener("click", value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child || child === 0) node.append(child);
  return node;
}
const el = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);
const number = (count) => count.toLocaleString("en");

function table(header, rows) {
  const row = (tag, items) => el("tr", {}, items.map((item) => el(tag, {}, item)));
  return el("table", {}, header && row("th", header), rows.map((items) => row("td", items)));
}
