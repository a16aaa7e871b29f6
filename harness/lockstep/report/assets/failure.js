// The panel for one cell.
function histogram(picture) {
  const powers = picture.decades.map(([power]) => power);
  const low = Math.min(...powers), high = Math.max(...powers);
  const step = Math.max(1, Math.ceil((high - low + 1) / 7));
  const bars = [["equal", picture.equal, "var(--good)", "are equal"]];
  for (let start = low; start <= high; start += step) {
    const inside = picture.decades.filter(([power]) => power >= start && power < start + step);
    const count = inside.reduce((sum, [, own]) => sum + own, 0);
    bars.push([`1e${start}`, count, "var(--bad)", `are off by 1e${start} to 1e${start + step}`]);
  }
  if (picture.misplaced) bars.push(["NaN, inf", picture.misplaced, "var(--odd)", "are NaN or infinite on one side"]);
  const width = Math.min(300 / bars.length, 60), most = Math.log1p(Math.max(...bars.map((bar) => bar[1])));
  const short = new Intl.NumberFormat("en", { notation: "compact" });
  return svg("svg", { id: "histogram", viewBox: "0 0 300 150", role: "img", "aria-label": "Histogram of the errors" },
    bars.flatMap(([name, count, color, meaning], index) => {
      const height = 115 * Math.log1p(count) / most, middle = (index + 0.5) * width;
      return [
        svg("rect", { x: index * width + 2, y: 132 - height, width: width - 4, height, rx: 2, fill: color },
          svg("title", {}, `${number(count)} ${meaning}`)),
        label(middle, 128 - height, "middle", short.format(count)),
        label(middle, 146, "middle", name),
      ];
    }));
}

function heatMap(picture) {
  const { heat, block, extent } = picture;
  const errors = heat.flat().filter(Boolean), low = Math.min(...errors), high = Math.max(...errors);
  const shade = (share) => `hsl(${48 - 50 * share} 88% ${72 - 32 * share}%)`;
  const color = (error) => error === null ? "var(--odd)" : !error ? "var(--line)"
    : shade(high > low ? Math.log(error / low) / Math.log(high / low) : 1);
  const width = Math.min(300 / heat[0].length, 40), height = Math.min(128 / heat.length, 40);
  const gap = Math.min(width, height) > 6 ? 1 : 0;
  const span = (index, axis) => {
    const first = index * block[axis], last = Math.min(first + block[axis], extent[axis]) - 1;
    return last > first ? `${first} to ${last}` : first;
  };
  const blocks = heat.flatMap((row, y) => row.map((error, x) =>
    svg("rect", { x: x * width, y: y * height, width: width - gap, height: height - gap, fill: color(error) },
      svg("title", {}, `row ${span(y, 0)}, column ${span(x, 1)}: ${error ?? "NaN or infinity"}`))));
  const keys = [[0, "equal"], ...[...new Set(errors.length ? [low, high] : [])].map((e) => [e, e.toExponential(1)])];
  if (picture.misplaced) keys.push([null, "NaN, inf"]);
  const legend = keys.flatMap(([error, name], index) => [
    svg("rect", { x: index * 72, y: 137, width: 10, height: 10, fill: color(error) }),
    label(index * 72 + 14, 146, "start", name),
  ]);
  return svg("svg", { id: "heat-map", viewBox: "0 0 300 150", role: "img", "aria-label": "Heat map of the errors", "shape-rendering": "crispEdges" }, blocks, legend);
}

function located(location) {
  if (!location.ops?.length) return el("p", {}, location.why_not);
  const sources = location.ops.map((op) =>
    `${op.type} "${op.name}"` + (op.source ? ` at ${op.source}` : "") + (op.code ? `\n    ${op.code}` : ""));
  return el("div", { id: "located" },
    location.ops.length > 1 && el("p", {}, "These are each right alone, and fail only together."),
    el("pre", {}, sources.join("\n")),
    el("p", {}, `Whose bug: ${location.whose_bug}`), location.flaky && el("p", {}, location.flaky));
}

function command([purpose, text]) {
  const shown = el("pre", {}, text);
  const copy = async (event) => {
    getSelection().selectAllChildren(shown);
    // The clipboard exists only on secure pages, and CI servers' often are not.
    const done = await navigator.clipboard?.writeText(text).then(() => true, () => false);
    event.target.textContent = done || document.execCommand("copy") ? "Copied" : "Selected";
  };
  return el("div", { class: "command" }, el("span", {}, purpose), shown,
    el("button", { class: "plain", type: "button", onclick: copy }, "Copy"));
}

function detailOf(cell, close) {
  const facts = [cell.file, cell.backend, cell.stage ? `${cell.status}: ${cell.stage}` : cell.status,
    `${cell.compared ?? 0} compared`, `${(cell.seconds ?? 0).toFixed(2)} s`];
  const commands = Object.entries(cell.commands ?? {}), { picture, location } = cell;
  return [
    el("button", { id: "close", class: "plain", type: "button", onclick: close }, "Close"),
    el("h2", {}, cell.test), el("p", { class: "muted" }, facts.join(" · ")),
    ...(cell.warnings ?? []).map((text) => el("p", { class: "banner" }, `Warning: ${text}`)),
    cell.error && el("div", {}, el("h3", {}, "Error"), el("pre", { id: "error" }, cell.error)),
    cell.signature && table(null, Object.entries(cell.signature).map(([name, value]) =>
      [name, typeof value === "string" ? value : JSON.stringify(value)])),
    location?.backend && el("div", {}, el("h3", {}, "At fault"), located(location)),
    picture && el("div", { class: "charts" },
      el("div", {}, el("h3", {}, "Values by absolute error (log scale)"), histogram(picture)),
      el("div", {}, el("h3", {}, `Where, in ${picture.output} ${picture.type}`), heatMap(picture))),
    cell.message && el("div", {}, el("h3", {}, "Message"), el("pre", { id: "message" }, cell.message)),
    commands.length > 0 && el("div", {}, el("h3", {}, "Commands"), commands.map(command)),
  ].filter(Boolean);
}
