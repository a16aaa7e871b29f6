// The error of each layer of a file, in execution order. diagnose/layers.py makes the data.
const EXACT_DB = 200;
function decibels(value) {
  if (value === null) return "";
  if (Math.abs(value) >= EXACT_DB) return value > 0 ? "exact" : "NaN or infinite";
  return `${value.toFixed(1)} dB`;
}

function layerChart({ layers, at_fault_places: atFault }) {
  const figures = layers.flatMap((layer) => [layer.snr_db, layer.local_snr_db]);
  const real = figures.filter((value) => Math.abs(value) < EXACT_DB);
  const low = Math.max(-40, 10 * Math.floor(Math.min(20, ...real) / 10));
  const high = Math.min(160, 10 * Math.ceil(Math.max(low + 20, ...real) / 10));
  const left = 44, right = 592, top = 10, bottom = 190;
  const x = (place) => left + (place + 0.5) * (right - left) / layers.length;
  const y = (value) => bottom - (Math.min(Math.max(value, low), high) - low) / (high - low) * (bottom - top);
  const step = high - low > 80 ? 20 : 10, ticks = [];
  for (let value = step * Math.ceil(low / step); value <= high; value += step) ticks.push(value);
  const dot = (layer, place) => {
    const isWrong = atFault.includes(place), size = layers.length > 80 ? 1.8 : 3;
    const look = { r: isWrong ? 4 : size, class: isWrong ? "wrong" : "own", fill: isWrong ? COLORS.wrong : COLORS.allowed };
    return svg("circle", { cx: x(place), cy: y(layer.local_snr_db), ...look },
      svg("title", {}, `${layer.name}: own ${decibels(layer.local_snr_db)}, built up ${decibels(layer.snr_db)}`));
  };
  const points = layers.map((layer, place) => `${x(place)},${y(layer.snr_db)}`).join(" ");
  const description = { role: "img", "aria-label": "Signal-to-noise ratio of each layer" };
  return el("div", {},
    svg("svg", { id: "layer-chart", viewBox: "0 0 600 224", ...description },
      ticks.map((value) => [
        svg("line", { x1: left, x2: right, y1: y(value), y2: y(value), stroke: COLORS.equal }),
        label(left - 5, y(value) + 3, "end", String(value)),
      ]),
      svg("polyline", { points, fill: "none", stroke: "currentColor", "stroke-width": 1.5 }),
      layers.map((layer, place) => !atFault.includes(place) && dot(layer, place)),
      atFault.map((place) => dot(layers[place], place)),
      spread(layers.length, 6).map((place) => label(x(place), bottom + 15, "middle", String(place + 1))),
      label((left + right) / 2, bottom + 30, "middle", "layer, in execution order"),
      svg("g", { transform: "rotate(-90)" }, label(-(top + bottom) / 2, 11, "middle", "SNR in dB (lower is worse)"))),
    legend([
      ["currentColor", "built up"],
      [COLORS.allowed, "the layer's own"],
      atFault.length && [COLORS.wrong, "at fault"],
    ]));
}

function layerFindings(facts) {
  const { layers, at_fault_places: atFault, unmatched } = facts;
  const fault = (place) => {
    const layer = layers[place];
    const lines = [`${place + 1}. ${layer.name} (${layer.op})${layer.source ? ` at ${layer.source}` : ""}`,
      `Its own SNR is ${decibels(layer.local_snr_db)}. That alone leaves the output ${decibels(layer.effect_db)}.`,
      ...layer.causes.map((cause) => `Cause: ${cause}.`)];
    return el("pre", { class: "layer-at-fault" }, lines.join("\n"));
  };
  const rows = layers.map((layer, place) => [`${place + 1}${atFault.includes(place) ? " *" : ""}`, wrappable(layer.name),
    layer.op, ...[layer.snr_db, layer.local_snr_db, layer.effect_db].map(decibels)]);
  return el("div", { id: "layers" },
    layers.length > 0 && layerChart(facts),
    atFault.slice(0, 5).map(fault),
    facts.layer_remarks.map((text) => el("p", {}, text)),
    layers.length > 0 && el("details", {},
      el("summary", {}, `All ${plural(layers.length, "layer")}. ${plural(unmatched, "tensor")} could not be matched.`),
      table(["#", "layer", "op", "built up", "own", "effect"], rows)));
}
