// The histogram and the heat map of one wrong output. compare/picture.py makes their data.
// A picture without `allowed` does not say which errors are wrong, so it has no red.
const COLORS = {
  equal: "var(--line)",
  allowed: "var(--allowed)",
  wrong: "var(--wrong)",
  unknown: "var(--unknown)",
  misplaced: "var(--odd)",
};

const legend = (entries) => el("p", { class: "legend" }, entries.filter(Boolean).map(([color, text]) =>
  el("span", {}, el("i", { style: `background: ${color}` }), text)));

// Each bar has a name and parts from the bottom up. A part is [kind, count, meaning].
function histogramBars(picture) {
  const powers = picture.decades.map(([power]) => power);
  const low = Math.min(...powers), high = Math.max(...powers);
  const step = Math.max(1, Math.ceil((high - low + 1) / 7));
  const bars = [{ name: "equal", parts: [["equal", picture.equal, "equal"]] }];
  for (let start = low; start <= high; start += step) {
    const inBar = (decades) =>
      sum(decades.filter(([power]) => power >= start && power < start + step).map(([, count]) => count));
    const all = inBar(picture.decades), allowed = inBar(picture.allowed ?? []);
    const range = `off by 1e${start} to 1e${start + step}`;
    const parts = !picture.allowed ? [["unknown", all, range]] : [
      ["allowed", allowed, `${range}, which is allowed`],
      ["wrong", all - allowed, `${range}, which is too much`],
    ];
    bars.push({ name: `1e${start}`, parts });
  }
  if (picture.misplaced) {
    bars.push({ name: "NaN/inf", parts: [["misplaced", picture.misplaced, "NaN or infinite on one side"]] });
  }
  return bars;
}

function histogram(picture) {
  const bars = histogramBars(picture), totals = bars.map(({ parts }) => sum(parts.map(([, count]) => count)));
  const width = Math.min(300 / bars.length, 60), baseline = 142, tallest = Math.log1p(Math.max(...totals));
  const short = new Intl.NumberFormat("en", { notation: "compact" });
  const drawn = bars.map(({ name, parts }, index) => {
    const total = totals[index], middle = (index + 0.5) * width;
    let top = baseline;
    const rectangles = parts.filter(([, count]) => count).map(([kind, count, meaning]) => {
      // One wrong value among a million allowed ones must still be visible.
      const height = Math.max(3, (122 * Math.log1p(total) / tallest) * (count / total));
      top -= height;
      const place = { x: index * width + 2, y: top, width: width - 4, height };
      return svg("rect", { ...place, class: kind, fill: COLORS[kind] },
        svg("title", {}, `${number(count)} ${count === 1 ? "is" : "are"} ${meaning}`));
    });
    const count = label(middle, top - 4, "middle", short.format(total));
    return [rectangles, count, label(middle, baseline + 13, "middle", name)];
  });
  const allowed = sum((picture.allowed ?? []).map(([, count]) => count));
  const others = sum(picture.decades.map(([, count]) => count)) - allowed;
  const description = { role: "img", "aria-label": "Histogram of the errors" };
  return el("div", {}, el("h3", {}, "Number of values (log scale)"),
    svg("svg", { id: "histogram", viewBox: "0 0 300 174", ...description },
      drawn, label(bars.length * width / 2, 170, "middle", "absolute error")),
    legend([
      allowed && [COLORS.allowed, `${number(allowed)} allowed`],
      others && (picture.allowed
        ? [COLORS.wrong, `${number(others)} too large`]
        : [COLORS.unknown, `${number(others)} differ. Which are allowed was not recorded.`]),
    ]));
}

// The titles of the heat map's axes, and a function that names a row by the tensor's own index.
function heatMapAxes({ shape, extent }) {
  const axes = (shape ?? []).flatMap((size, axis) => (size > 1 ? [axis] : []));
  if (!axes.length) return { rows: "row", columns: "column", rowName: String };
  const columns = `axis ${axes.at(-1)}`;
  if (axes.length === 1) {
    if (extent[0] === 1) return { rows: "", columns, rowName: () => "" };
    const rowName = (row) => String(row * extent[1]);
    return { rows: "start of the row", columns: `${columns}, in rows of ${extent[1]}`, rowName };
  }
  const outer = axes.slice(0, -1);
  const rowName = (row) => outer.map((axis, position) => {
    const stride = outer.slice(position + 1).reduce((size, inner) => size * shape[inner], 1);
    return Math.floor(row / stride) % shape[axis];
  }).join(",");
  return { rows: `${outer.length > 1 ? "axes" : "axis"} ${outer.join(",")}`, columns, rowName };
}

// At most `most` evenly spread indices below `count`, with the first and the last among them.
function spread(count, most) {
  const length = Math.min(count, most);
  return Array.from({ length }, (_, index) => Math.round(index * (count - 1) / Math.max(1, length - 1)));
}

function heatMap(picture) {
  const { heat, block, extent, wrong_blocks: wrongBlocks } = picture, axes = heatMapAxes(picture);
  const size = picture.equal + picture.misplaced + sum(picture.decades.map(([, count]) => count));
  const kindAt = (y, x) => {
    if (!heat[y][x]) return heat[y][x] === null ? "misplaced" : "equal";
    if (!wrongBlocks) return "unknown";
    return wrongBlocks[y][x] === "1" ? "wrong" : "allowed";
  };
  // The last row of a wrapped vector may end early.
  const blocks = heat.flatMap((row, y) => row.map((error, x) => ({ y, x, error, kind: kindAt(y, x) })))
    .filter(({ y, x }) => y * block[0] * extent[1] + x * block[1] < size);
  const shadedKind = wrongBlocks ? "wrong" : "unknown";
  const errors = blocks.filter(({ kind }) => kind === shadedKind).map(({ error }) => error);
  const low = Math.min(...errors), high = Math.max(...errors);
  const color = (kind, error) => {
    if (kind !== shadedKind) return COLORS[kind];
    const share = high > low ? (Math.log(error) - Math.log(low)) / (Math.log(high) - Math.log(low)) : 1;
    return `color-mix(in srgb, ${COLORS[kind]} ${45 + 55 * share}%, var(--paper))`;
  };

  const rowTicks = spread(extent[0], 4), columnTicks = spread(extent[1], extent[1] > 999 ? 4 : 5);
  const left = 22 + 5.5 * Math.max(...rowTicks.map((row) => axes.rowName(row).length)), top = 6;
  const width = Math.min((288 - left) / heat[0].length, 40), height = Math.min(136 / heat.length, 40);
  const right = left + width * heat[0].length, bottom = top + height * heat.length;
  const gap = Math.min(width, height) > 6 ? 1 : 0;
  const span = (index, axis, name) => {
    const first = index * block[axis], last = Math.min(first + block[axis], extent[axis]) - 1;
    return last > first ? `${name(first)} to ${name(last)}` : name(first);
  };
  const rectangles = blocks.map(({ y, x, error, kind }) => {
    const place = { x: left + x * width, y: top + y * height, width: width - gap, height: height - gap };
    const where = `row ${span(y, 0, axes.rowName) || 0}, column ${span(x, 1, String)}`;
    return svg("rect", { ...place, class: kind, fill: color(kind, error) },
      svg("title", {}, `${where}: ${error ?? "NaN or infinity"}`));
  });
  const rowsMiddle = Math.max((top + bottom) / 2, 2.8 * axes.rows.length);
  const rowY = (row) => top + (row + 0.5) / block[0] * height + 3;
  const scales = svg("g", { class: "axes" },
    rowTicks.map((row) => label(left - 4, rowY(row), "end", axes.rowName(row))),
    columnTicks.map((x) => label(left + (x + 0.5) / block[1] * width, bottom + 13, "middle", String(x))),
    label((left + right) / 2, bottom + 28, "middle", axes.columns),
    svg("g", { transform: "rotate(-90)" }, label(-rowsMiddle, 10, "middle", axes.rows)));
  const extremes = errors.length ? [...new Set([low, high])] : [];
  const has = (kind) => blocks.some((other) => other.kind === kind);
  const description = { role: "img", "aria-label": "Heat map of the errors" };
  return el("div", {}, el("h3", {}, "Largest error at each position"),
    svg("svg", { id: "heat-map", viewBox: `0 0 300 ${bottom + 32}`, ...description }, rectangles, scales),
    legend([
      has("equal") && [COLORS.equal, "equal"],
      has("allowed") && [COLORS.allowed, "allowed"],
      ...extremes.map((error) => [color(shadedKind, error), error.toExponential(1)]),
      has("misplaced") && [COLORS.misplaced, "NaN or infinity"],
    ]));
}
