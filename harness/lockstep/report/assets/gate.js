// The gate's section: each benchmark's change in time, with its interval, against the threshold.
// The benchmarks come with the largest slowdown first, in the same order as the table's rows.
function tickText(ratio) {
  if (ratio <= 0.5 || ratio >= 2) return `${ratio.toLocaleString("en", { maximumSignificantDigits: 3 })}×`;
  return `${ratio > 1 ? "+" : ""}${Math.round(100 * (ratio - 1))}%`;
}

// The axis is logarithmic near no change and compressed further out, so that a threshold of 5% and a
// slowdown of 1,000× can both be read. It ends at the first round factor beyond the data.
function gateAxis(ratios, left, right) {
  const compress = (ratio) => Math.asinh(Math.log(ratio) / 0.1);
  const powers = Array.from({ length: 12 }, (_, power) => 10 ** (power + 1));
  const above = [1.05, 1.1, 1.2, 1.5, 2, 5, ...powers];
  const below = [0.95, 0.9, 0.8, 0.5, 0.2, ...powers.map((power) => 1 / power)];
  const least = Math.min(...ratios), most = Math.max(...ratios);
  const low = below.find((tick) => tick <= least) ?? least, high = above.find((tick) => tick >= most) ?? most;
  const share = (ratio) => (compress(ratio) - compress(low)) / (compress(high) - compress(low));
  const x = (ratio) => left + (right - left) * share(ratio);
  const ticks = [];
  for (const tick of [1, high, low, 2, 10, ...above, ...below]) {
    const room = (other) => 8 + 3.5 * (tickText(tick).length + tickText(other).length);
    const isClear = ticks.every((other) => Math.abs(x(other) - x(tick)) > room(other));
    if (tick >= low && tick <= high && isClear) ticks.push(tick);
  }
  return { x, ticks };
}

function gatePlot(gate, width) {
  const timed = gate.benchmarks.filter((row) => row.ratio), limit = 1 + gate.threshold;
  // On a narrow page each name goes above its row, and not beside it.
  const beside = width > 560, step = beside ? 24 : 38, bottom = 24 + timed.length * step;
  const longestName = Math.max(...timed.map((row) => row.op.length));
  const left = beside ? Math.min(24 + 7 * longestName, width / 2) : 30;
  const ratios = timed.flatMap((row) => [row.ratio, ...row.interval, ...row.attempts]);
  const { x, ticks } = gateAxis([limit, 1 / limit, ...ratios], left, width - 36);
  const rule = (ratio, stroke, dash = "") =>
    svg("line", { x1: x(ratio), x2: x(ratio), y1: 16, y2: bottom, stroke, "stroke-dasharray": dash });
  const [header, ...tableRows] = data.gate_table;
  const marks = timed.map((row, index) => {
    const y = 12 + (index + 1) * step, change = tableRows[index][header.indexOf("change")];
    const color = { ok: "var(--good)", slower: "var(--bad)" }[row.verdict] ?? "var(--warn)";
    const [x1, x2] = row.interval.map(x);
    return svg("g", {}, svg("title", {}, `${row.op}: ${change}, ${row.verdict}`),
      beside ? label(left - 12, y + 4, "end", row.op) : label(0, y - 12, "start", `${row.op}: ${change}, ${row.verdict}`),
      // Its ends are taller than the dot, which would hide a short interval.
      svg("path", { class: "interval", d: `M${x1},${y - 8}v16m0,-8H${x2}m0,-8v16`, stroke: color, "stroke-width": 1.5 }),
      row.attempts.map((ratio) => svg("circle", { cx: x(ratio), cy: y, r: 3, fill: "none", stroke: color })),
      svg("circle", { cx: x(row.ratio), cy: y, r: 3, fill: color }));
  });
  const description = { role: "img", "aria-label": "Change in time for each benchmark" };
  return svg("svg", { id: "gate-plot", viewBox: `0 0 ${width} ${bottom + 18}`, ...description },
    ticks.map((tick) => [
      rule(tick, tick === 1 ? "var(--muted)" : "var(--line)"),
      fill(label(x(tick), bottom + 13, "middle", tickText(tick)), { class: "tick" }, []),
    ]),
    rule(limit, "var(--bad)", "4 3"), label(x(limit), 11, "middle", "threshold"), marks);
}

function drawGate(gate) {
  const [header, ...rows] = data.gate_table;
  const isTimed = gate.benchmarks.some((row) => row.ratio);
  $("gate").hidden = false;
  fill($("gate"), {}, [
    el("h2", {}, "Gate"),
    el("p", {}, `Baseline: ${gate.baseline}. Candidate: ${gate.candidate}.`),
    (gate.warnings ?? []).map((text) => el("p", { class: "banner" }, `Warning: ${text}`)),
    isTimed && [plot((width) => gatePlot(gate, width)), el("p", { class: "muted" },
      "The candidate's time against the baseline's. A dot is the median, its bars end the 99% interval, ",
      "and rings are single tries. The axis is compressed far from 0%.")],
    table(header, rows),
    (gate.picked ?? []).map((line) => el("p", { class: "muted" }, line)),
  ]);
}
