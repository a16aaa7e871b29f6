// The error of each layer of a file, in execution order. diagnose/layers.py makes the data.
const EXACT_DB = 200;
function decibels(value) {
  if (value === null) return "";
  if (Math.abs(value) >= EXACT_DB) return value > 0 ? "exact" : "NaN or infinite";
  return `${value.toFixed(1)} dB`;
}

const FAULTS_NAMED = 5;

// The figure by which a layer is blamed: the output's SNR if this layer made the only error. A layer
// whose wide range is given to another has no error of its own, so it takes that other layer's figure.
// The list of faults has it straight after that layer, and its cause ends with that layer's name.
function blame({ layers, at_fault_places: atFault }, place) {
  const before = layers[atFault[atFault.indexOf(place) - 1]], own = layers[place];
  const spoilt = before && own.causes.some((cause) => cause.endsWith(` to ${before.name}`)) ? before : null;
  return { spoilt, figure: (spoilt ?? own).effect_db ?? (spoilt ?? own).local_snr_db };
}

function layerChart(facts, width) {
  const { layers, at_fault_places: atFault } = facts, named = atFault.slice(0, FAULTS_NAMED);
  const figures = layers.map((_, place) => blame(facts, place).figure);
  const real = [...figures, ...layers.map((layer) => layer.snr_db)].filter((value) => Math.abs(value) < EXACT_DB);
  const low = Math.max(-40, 10 * Math.floor(Math.min(20, ...real) / 10));
  const high = Math.min(160, 10 * Math.ceil(Math.max(low + 20, ...real) / 10));
  const left = 46, right = width - 8, top = 10, bottom = 190, rowHeight = 17;
  const x = (place) => left + (place + 0.5) * (right - left) / layers.length;
  const y = (value) => bottom - (Math.min(Math.max(value, low), high) - low) / (high - low) * (bottom - top);
  const step = high - low > 80 ? 20 : 10, ticks = [];
  for (let value = step * Math.ceil(low / step); value <= high; value += step) ticks.push(value);
  const dot = (layer, place) => {
    const isWrong = atFault.includes(place), size = layers.length > 80 ? 1.8 : 3;
    const look = { r: isWrong ? 4 : size, class: isWrong ? "wrong" : "own", fill: isWrong ? COLORS.wrong : COLORS.allowed };
    return svg("circle", { cx: x(place), cy: y(figures[place]), ...look },
      svg("title", {}, `${layer.name}: effect ${decibels(figures[place])}, built up ${decibels(layer.snr_db)}`));
  };
  // Each dot at fault has its number above it, and a line with that number and its name below the axis.
  const names = named.map((place, row) => {
    const { name } = layers[place], room = Math.floor(width / 7) - 16;
    const text = `${place + 1}. ${name.length > room ? `…${name.slice(1 - room)}` : name}: ${decibels(figures[place])}`;
    return svg("g", { fill: COLORS.wrong }, label(x(place), Math.max(10, y(figures[place]) - 8), "middle", String(place + 1)),
      fill(label(0, bottom + 50 + row * rowHeight, "start", text), { class: "name" }, []));
  });
  const points = layers.map((layer, place) => `${x(place)},${y(layer.snr_db)}`).join(" ");
  const description = { role: "img", "aria-label": "Signal-to-noise ratio of each layer" };
  return svg("svg", { id: "layer-chart", viewBox: `0 0 ${width} ${bottom + 38 + named.length * rowHeight}`, ...description },
    ticks.map((value) => [
      svg("line", { x1: left, x2: right, y1: y(value), y2: y(value), stroke: COLORS.equal }),
      label(left - 5, y(value) + 3, "end", String(value)),
    ]),
    svg("polyline", { points, fill: "none", stroke: "var(--muted)" }),
    layers.map((layer, place) => !atFault.includes(place) && dot(layer, place)),
    atFault.map((place) => dot(layers[place], place)),
    names,
    spread(layers.length, 6).map((place) => label(x(place), bottom + 15, "middle", String(place + 1))),
    label((left + right) / 2, bottom + 30, "middle", "layer, in execution order"),
    svg("g", { transform: "rotate(-90)" }, label(-(top + bottom) / 2, 11, "middle", "SNR in dB (lower is worse)")));
}

function layerFindings(facts) {
  const { layers, at_fault_places: atFault, unmatched } = facts;
  const fault = (place) => {
    const layer = layers[place], { spoilt, figure } = blame(facts, place);
    const lines = [`${place + 1}. ${layer.name} (${layer.op})${layer.source ? ` at ${layer.source}` : ""}`,
      spoilt ? `Through ${spoilt.name}, it leaves the output ${decibels(figure)}.`
        : `Its own SNR is ${decibels(layer.local_snr_db)}. That alone leaves the output ${decibels(figure)}.`,
      ...layer.causes.map((cause) => `Cause: ${cause}.`)];
    return el("pre", { class: "layer-at-fault" }, lines.join("\n"));
  };
  const rows = layers.map((layer, place) => [`${place + 1}${atFault.includes(place) ? " *" : ""}`, wrappable(layer.name),
    layer.op, ...[layer.snr_db, layer.local_snr_db, layer.effect_db].map(decibels)]);
  return el("div", { id: "layers" },
    layers.length > 0 && [
      el("p", { class: "muted" }, "These figures are from a few samples, the worst first, so they may differ from those above and below."),
      plot((width) => layerChart(facts, width)),
      legend([
        [COLORS.allowed, "effect: the output's SNR if this layer made the only error"],
        atFault.length && [COLORS.wrong, "the effect of a layer at fault"],
        ["var(--muted)", "built up: the SNR at this layer, with all errors so far"],
      ]),
    ],
    atFault.slice(0, FAULTS_NAMED).map(fault),
    atFault.length > FAULTS_NAMED && el("p", {}, `${atFault.length - FAULTS_NAMED} more are at fault. The table marks them with *.`),
    facts.layer_remarks.map((text) => el("p", {}, text)),
    layers.length > 0 && el("details", {},
      el("summary", {}, `All ${plural(layers.length, "layer")}. ${plural(unmatched, "tensor")} could not be matched.`),
      table(["#", "layer", "op", "built up", "own", "effect"], rows)));
}
