// The panel that shows one cell.
const section = (title, ...children) => el("section", {}, el("h3", {}, title), children);

function located(location) {
  if (location.why_not || !location.ops?.length) return el("p", {}, location.why_not);
  const sources = location.ops.map((op) =>
    `${op.type} "${op.name}"` + (op.source ? ` at ${op.source}` : "") + (op.code ? `\n    ${op.code}` : ""));
  return el("div", { id: "located" },
    location.ops.length > 1 && el("p", {}, "These are each right alone, and fail only together."),
    el("pre", {}, sources.join("\n")),
    el("p", {}, `Whose bug: ${location.whose_bug}`),
    location.flaky && el("p", {}, location.flaky));
}

// Returns whether it worked. The clipboard API exists only on secure pages, which CI pages often are not.
async function copyText(text) {
  if (await navigator.clipboard?.writeText(text).then(() => true, () => false)) return true;
  const supply = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", supply);
  const done = document.execCommand("copy");
  document.removeEventListener("copy", supply);
  return done;
}

function copyButton(words, name, getText) {
  const copy = async ({ target }) => {
    target.textContent = (await copyText(getText())) ? "Copied" : "Cannot copy";
    setTimeout(() => (target.textContent = words), 3000);
  };
  return button({ "aria-label": name, onclick: copy }, words);
}

const shellWord = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);
const shellPath = (path) => (path.startsWith("~/") ? `~/${shellWord(path.slice(2))}` : shellWord(path));

// Where the reader says the failures folder is. It applies to every cell.
let typedFolder = "";

function commandRows(cell) {
  const commands = [];
  if (cell.bundle) {
    const name = cell.bundle.split("/").at(-1);
    const path = typedFolder ? `${typedFolder.replace(/\/+$/, "")}/${name}` : cell.bundle;
    const rest = `${shellPath(path)} --target_backends=${shellWord(cell.backend)}`;
    const isFile = cell.layers || cell.location?.layers || cell.backend === "candidate";
    const run = (file) => `${file.endsWith(".sh") ? "sh" : "python"} ${shellPath(`${path}/reduced/${file}`)}`;
    if (cell.reduced) {
      commands.push(["Run the reduced case", run("reduced_test.py")],
        ...cell.reduced.scripts.map((file) => ["Run it without Lockstep", run(file)]));
    } else if (!cell.program && cell.status !== "undecided") {
      if (!cell.location?.ops?.length && !cell.layers) commands.push(["Find the op", `lockstep locate ${rest}`]);
      if (!isFile) commands.push(["Write a bug report", `lockstep reduce ${rest}`]);
    }
    if (cell.status !== "undecided" && !cell.bisected && /^(iree_|tflite)/.test(cell.backend)) {
      commands.push(["Find the first bad release", `lockstep bisect ${rest} --releases`]);
    }
    commands.push(["Run the call again", `lockstep replay ${rest}`]);
  }
  if (cell.rerun) commands.push(["Run the test again", cell.rerun]);
  return commands.map(([purpose, text]) => el("div", { class: "command" },
    el("span", {}, purpose), el("pre", {}, text), copyButton("Copy", `Copy: ${purpose}`, () => text)));
}

function startFolder() {
  if (!data.run_from) return "the folder of your checkout in which the tests were started";
  if (data.run_from === ".") return "the top folder of your checkout";
  return ["the folder ", el("code", {}, data.run_from), " of your checkout"];
}

function folderField(cell, redraw) {
  const folder = cell.bundle.split("/").slice(0, -1).join("/") || ".";
  const oninput = (event) => {
    typedFolder = event.target.value.trim();
    redraw();
  };
  const value = typedFolder || folder;
  return el("label", { class: "folder muted" }, `The run's ${isCampaign ? "findings" : "failures"} folder must be at`,
    el("input", { id: "failures-folder", value, placeholder: folder, spellcheck: false, oninput }));
}

function commandSection(cell) {
  const list = el("div", {}, commandRows(cell));
  return section("Commands",
    el("p", { id: "run-from", class: "muted" }, "Run these from ", startFolder(), "."),
    cell.bundle && folderField(cell, () => list.replaceChildren(...commandRows(cell))),
    cell.bundle_outside && el("p", { class: "muted" },
      `Where this page was made, that folder is outside the checkout, at ${cell.bundle_outside}.`),
    list,
    Object.entries(cell.placeholders ?? {}).map(([placeholder, path]) => el("p", { class: "banner" },
      `Replace ${placeholder} with the path of your copy. The run used ${path}, outside its checkout.`)));
}

function detailOf(cell, close) {
  const { picture, location: found, signature } = cell;
  const layers = [cell.layers, found].find((facts) => facts?.layers);
  const facts = [cell.file, cell.backend, resultOf(cell), CHANGES[cell.change],
    cell.compared && `${plural(cell.compared, "call")} compared`,
    cell.seconds && `${cell.seconds.toFixed(cell.seconds < 0.01 ? 3 : 2)} s`];
  // The message may give a figure for all of a check's samples, where the bundle holds the worst one.
  const ofOneCall = cell.bundle && cell.compared > 1 ? ", in the one call that the bundle holds" : "";
  const errorTitle = cell.status === "undecided" ? "Why it could not be judged" : `Error${ofOneCall}`;
  const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const messageTitle = cell.status === "expected" && cell.error ? "Why it is expected to fail" : "Message";
  return [
    el("header", {}, el("h2", {}, wrappable(cell.test)),
      copyButton("Copy link", "Copy link", () => location.href),
      button({ id: "close", onclick: close }, "Close")),
    el("p", { id: "facts", class: "muted" }, facts.filter(Boolean).join(" · ")),
    ...(cell.warnings ?? []).map((text) => el("p", { class: "banner" }, `Warning: ${text}`)),
    cell.error && section(errorTitle, el("pre", { id: "error" }, cell.error)),
    found?.backend && !found.layers && section("At fault", located(found)),
    cell.bisected && section("What brought it", el("pre", { id: "bisected" }, cell.bisected)),
    layers && section("Error along the network", layerFindings(layers)),
    (cell.bundle || cell.rerun) && commandSection(cell),
    cell.reduced && section("The reduced case", el("pre", { id: "reduced" }, cell.reduced.code),
      el("p", { class: "muted" }, "A bug report is beside it, in reduced/report.md.")),
    cell.program && section("The whole program, which could not be reduced", el("pre", { id: "program" }, cell.program)),
    picture && section(`Errors in ${picture.output} ${picture.type}${ofOneCall}`,
      el("div", { class: "charts" }, histogram(picture), heatMap(picture))),
    cell.message && section(messageTitle, el("pre", { id: "message" }, cell.message)),
    cell.sharpness && section("Smallest relative fault that would have been caught", el("pre", { id: "sharpness" },
      Object.entries(cell.sharpness).map(([output, size]) => `${Number(size).toExponential(1)}  ${output}`).join("\n"))),
    signature && section("Failure signature",
      table(null, Object.entries(signature).map(([name, value]) => [name, asText(value)]))),
  ].filter(Boolean);
}
