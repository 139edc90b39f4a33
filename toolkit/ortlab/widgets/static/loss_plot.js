const COLOURS = ["var(--accent)", "var(--second)", "#2e9d5b", "#d3445f", "#9c63d6", "#a1786a", "#d96cb5", "#8a8a8a", "#a8a523", "#17a9bb"];

function rowsOf(view) {
  const flat = new Float64Array(view.buffer.slice(view.byteOffset, view.byteOffset + view.byteLength));
  return Array.from({ length: flat.length / 4 }, (_, at) => [...flat.subarray(4 * at, 4 * at + 4)]);
}

export default widget("ortlab-plot", ({ get, set, send, watch, onCleanup }) => {
  const log = h("input", { type: "checkbox", onchange: () => set("log_scale", log.checked) });
  const smoothing = h("input", { type: "range", min: 0, max: 0.99, step: 0.01, oninput: () => set("smoothing", Number(smoothing.value)) });
  const whole = h("button", { onclick: () => send("zoom", { first: null, last: null }) }, "Show all");
  const [legend, progress] = [h("span", { class: "legend" }), h("span", { class: "note end" })];
  const [panels, cursor, tip] = [h("div", { class: "panels" }), h("div", { class: "cursor", hidden: true }), h("div", { class: "tip", role: "tooltip", hidden: true })];
  const key = (colour, text, dashed) => h("span", { class: "key", style: `--colour: ${colour}; --style: ${dashed ? "dotted" : "solid"}` }, text);
  let [charts, drawnAt, pointer, dragFrom, waiting] = [[], 0, null, null, false];

  function measures(runs) {
    const found = new Map([["loss", []]]);
    runs.forEach(({ name: run, curves }, at) => curves.forEach(([measure, kind, bytes]) => {
      const rows = rowsOf(bytes);
      const means = rows.map(([, , mean]) => mean);
      const noisy = kind === "training" && measure !== "lr";
      const line = noisy ? smoothed(means, Math.min(get("smoothing"), means.length / 20)) : means;
      const colour = COLOURS[runs.length > 1 ? at % COLOURS.length : Number(kind === "validation")];
      if (!found.has(measure)) found.set(measure, []);
      found.get(measure).push({ run, kind, rows, line, colour, dashed: runs.length > 1 && kind === "validation" });
    }));
    // The rate comes last, and gets a panel only once it has changed.
    const rates = found.get("lr") ?? [];
    found.delete("lr");
    if (rates.some(({ rows }) => rows.some(([, low, , high]) => low !== rows[0][1] || high !== rows[0][1]))) found.set("lr", rates);
    return [found, rates];
  }

  function draw() {
    waiting = false;
    drawnAt = panels.clientWidth;
    const { runs, steps, marks, until, window: zoomed } = get("data");
    const [found, rates] = measures(runs);
    const most = Math.max(1, Math.min(found.size, Math.floor(drawnAt / 270)));
    const across = Math.ceil(found.size / Math.ceil(found.size / most));
    const width = Math.max(Math.floor(drawnAt / across), 240);
    const range = zoomed ? [zoomed[0], Math.max(Math.min(zoomed[1], steps), zoomed[0] + 1)] : [0, Math.max(steps, 10)];
    charts = [...found].map(([name, curves]) => ({ name, ...chart({ width, range, curves, marks, labelled: name === "loss", log: get("log_scale") && ["loss", "lr"].includes(name) }) }));
    panels.dataset.steps = steps;
    panels.replaceChildren(...charts.map(({ name, curves, svg }) => h("figure", {},
      h("figcaption", {}, name === "lr" ? "learning rate" : name,
        runs.length > 1 ? [] : curves.filter(({ rows }) => rows.length).map(({ colour, line }) => key(colour, short(line.at(-1))))),
      svg)));
    const rate = runs.length === 1 && !found.has("lr") && rates[0]?.rows.length ? `lr ${short(rates[0].rows[0][1])}` : "";
    progress.textContent = [rate, until && `step ${steps.toLocaleString("en")} of ${until.toLocaleString("en")}`].filter(Boolean).join(" · ");
    const validated = runs.some(({ curves }) => curves.some(([, kind]) => kind === "validation"));
    legend.replaceChildren(...(runs.length > 1 ? runs.map(({ name }, at) => key(COLOURS[at % COLOURS.length], name)) : [key(COLOURS[0], "training")]),
      validated ? key(runs.length > 1 ? "var(--faint)" : COLOURS[1], "validation", runs.length > 1) : "");
    [log.checked, smoothing.value, whole.hidden] = [get("log_scale"), get("smoothing"), !zoomed];
    hover();
  }

  const under = ({ clientX, clientY }) => charts.find(({ svg }) => {
    const { left, right, top, bottom } = svg.getBoundingClientRect();
    return clientX >= left && clientX <= right && clientY >= top && clientY <= bottom;
  });

  function hover() {
    const own = pointer && (dragFrom ? charts.find(({ name }) => name === dragFrom.name) : under(pointer));
    const curves = own?.curves.filter(({ rows }) => rows.length) ?? [];
    cursor.hidden = tip.hidden = !curves.length;
    if (!curves.length) return;
    const [box, frame] = [own.svg.getBoundingClientRect(), area.getBoundingClientRect()];
    const step = own.stepAt(pointer.clientX - box.left);
    const nearest = (rows) => rows.reduce((best, row, at) => (Math.abs(row[0] - step) < Math.abs(rows[best][0] - step) ? at : best), 0);
    const ends = [step, dragFrom?.step ?? step].map((each) => own.x(each) + box.left - frame.left).sort((a, b) => a - b);
    cursor.style.cssText = `left: ${ends[0]}px; width: ${ends[1] - ends[0]}px; top: ${box.top - frame.top + MARGIN.top}px; height: ${HEIGHT - MARGIN.top - MARGIN.bottom}px`;
    const near = get("data").marks.filter(([at]) => Math.abs(own.x(at) - own.x(step)) < 5);
    tip.replaceChildren(...curves.slice(0, 12).map(({ run, kind, rows, colour, dashed }) => {
      const [at, low, mean, high] = rows[nearest(rows)];
      const label = get("data").runs.length > 1 ? `${run}${kind === "validation" ? ", validation" : ""}` : kind;
      return h("div", {}, key(colour, `${label} `, dashed), h("b", {}, short(mean)), low < high ? ` (${short(low)} to ${short(high)})` : "", ` at step ${at.toLocaleString("en")}`);
    }), ...near.map(([at, what]) => h("div", {}, `${what} from step ${at.toLocaleString("en")}`)));
    const left = pointer.clientX - frame.left;
    tip.style.cssText = `top: ${box.top - frame.top}px; ${left < frame.width / 2 ? `left: ${left + 12}px` : `right: ${frame.width - left + 12}px`}`;
  }

  const area = h("div", { class: "area",
    onpointermove: (event) => ((pointer = event), hover()),
    onpointerleave: () => ((pointer = null), hover()),
    onpointerdown(event) {
      const own = !event.button && under(event);
      if (!own) return;
      dragFrom = { name: own.name, clientX: event.clientX, step: own.stepAt(event.clientX - own.svg.getBoundingClientRect().left) };
      area.setPointerCapture(event.pointerId);
    },
    onpointerup(event) {
      const own = dragFrom && Math.abs(event.clientX - dragFrom.clientX) > 6 && charts.find(({ name }) => name === dragFrom.name);
      if (own) {
        const ends = [dragFrom.step, own.stepAt(event.clientX - own.svg.getBoundingClientRect().left)];
        send("zoom", { first: Math.floor(Math.min(...ends)), last: Math.floor(Math.max(...ends)) + 1 });
      }
      dragFrom = null;
      hover();
    },
    ondblclick: () => whole.click(),
  }, panels, cursor, tip);

  // One drawing for each frame at most, and none while the page is hidden.
  const redraw = () => waiting || ((waiting = true), requestAnimationFrame(draw));
  const observer = new ResizeObserver(() => drawnAt !== panels.clientWidth && redraw());
  observer.observe(panels);
  onCleanup(() => observer.disconnect());
  watch(["data", "smoothing", "log_scale"], redraw);
  return [
    h("header", {}, h("h4", { title: "Drag across a panel to zoom" }, "Curves by step"), legend, progress, whole,
      h("label", {}, "smoothing", smoothing), h("label", {}, log, "log scale")),
    area,
  ];
});
