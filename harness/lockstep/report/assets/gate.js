// The gate's section: each benchmark's change in time, with its interval, against the threshold.
function gatePlot(gate) {
  const timed = gate.benchmarks.filter((row) => row.ratio).sort((a, b) => b.ratio - a.ratio);
  if (!timed.length) return null;
  const limit = 1 + gate.threshold, left = 190, width = 540, step = 20, bottom = 22 + timed.length * step;
  const logs = [limit ** 2, 1 / limit, 0.98, 1.02, ...timed.flatMap((row) => [...row.interval, ...row.attempts])].map(Math.log);
  const low = Math.min(...logs), span = Math.max(...logs) - low;
  const x = (ratio) => left + width * (0.03 + 0.94 * (Math.log(ratio) - low) / span);
  const percent = (ratio, digits = 0) => `${ratio > 1 ? "+" : ""}${(100 * (ratio - 1)).toFixed(digits)}%`;
  const rule = (ratio, stroke, dash = "") =>
    svg("line", { x1: x(ratio), x2: x(ratio), y1: 16, y2: bottom, stroke, "stroke-dasharray": dash });
  const ticks = [1];
  for (const tick of [1.05, 0.95, 1.1, 0.9, 1.2, 0.8, 1.5, 2, 0.5, 5, 0.2, 10, 0.1, 100, 0.01]) {
    const fits = x(tick) >= left && x(tick) <= left + width;
    if (fits && ticks.every((other) => Math.abs(x(other) - x(tick)) > 44)) ticks.push(tick);
  }
  const colors = { ok: "var(--good)", slower: "var(--bad)" };
  return svg("svg", { id: "gate-plot", viewBox: `0 0 760 ${bottom + 34}`, role: "img", "aria-label": "Change in time for each benchmark" },
    ticks.flatMap((tick) => [rule(tick, tick === 1 ? "var(--muted)" : "var(--line)"), label(x(tick), bottom + 13, "middle", percent(tick))]),
    rule(limit, "var(--bad)", "4 3"), label(x(limit), 11, "middle", "threshold"),
    label(left + width / 2, bottom + 30, "middle", "The candidate's time against the baseline's: median and 99% interval. Rings are single tries."),
    timed.map((row, index) => {
      const y = 30 + index * step, color = colors[row.verdict] ?? "var(--warn)";
      return svg("g", {}, svg("title", {}, `${row.op}: ${percent(row.ratio, 1)}, ${row.verdict}`),
        label(left - 8, y + 4, "end", row.op),
        svg("line", { x1: x(row.interval[0]), x2: x(row.interval[1]), y1: y, y2: y, stroke: color, "stroke-width": 2 }),
        row.attempts.map((ratio) => svg("circle", { cx: x(ratio), cy: y, r: 3, fill: "none", stroke: color })),
        svg("circle", { cx: x(row.ratio), cy: y, r: 4, fill: color }));
    }));
}

if (data.gate.benchmarks) {
  const { gate } = data, [header, ...body] = data.gate_table;
  $("gate").hidden = false;
  fill($("gate"), {}, [
    el("h2", {}, "Gate"), el("p", {}, `Baseline: ${gate.baseline}. Candidate: ${gate.candidate}.`),
    gate.picked.map((line) => el("p", { class: line.startsWith("Warning") ? "banner" : "muted" }, line)),
    gatePlot(gate), table(header, body),
  ]);
}
