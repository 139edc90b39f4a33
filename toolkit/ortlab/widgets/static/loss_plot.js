function rowsOf(view) {
  const flat = new Float64Array(view.buffer.slice(view.byteOffset, view.byteOffset + view.byteLength));
  return Array.from({ length: flat.length / 4 }, (_, at) => [...flat.subarray(4 * at, 4 * at + 4)]);
}

export default widget("ortlab-plot", (tools) => {
  const { get, set, send, watch, onCleanup } = tools;
  const log = h("input", { type: "checkbox", onchange: () => set("log_scale", log.checked) });
  const smoothing = h("input", { type: "range", min: 0, max: 0.99, step: 0.01, oninput: () => set("smoothing", Number(smoothing.value)) });
  const whole = h("button", { onclick: () => send("zoom", { first: null, last: null }) }, "Show all");
  const [legend, progress, changes] = [h("span", { class: "legend" }), h("span", { class: "note end" }), h("div", { class: "changes" })];
  const [panels, cursor, tip] = [h("div", { class: "panels" }), h("div", { class: "cursor", hidden: true }), h("div", { class: "tip", role: "tooltip", hidden: true })];
  const key = (colour, text, dashed) => h("span", { class: "key", style: `--colour: ${colour}; --style: ${dashed ? "dotted" : "solid"}` }, text);
  let [charts, drawnAt, pointer, dragFrom, waiting, gone] = [[], 0, null, null, false, false];

  function measures(runs) {
    const [found, present] = [new Map([["loss", []]]), runs.filter(({ faint }) => !faint).length];
    runs.forEach(({ name: run, curves, faint }, at) => curves.forEach(([measure, kind, bytes], place) => {
      const rows = rowsOf(bytes);
      const means = rows.map(([, , mean]) => mean);
      const noisy = kind === "training" && measure !== "lr";
      const line = noisy ? smoothed(means, Math.min(get("smoothing"), means.length / 20)) : means;
      const pattern = kind.startsWith("pattern ") ? kind.slice(8) : "";
      const colour = faint ? faintColour(at - present) : present > 1 ? COLOURS[at % COLOURS.length]
        : pattern ? COLOURS[(place - curves.findIndex(([own]) => own === "lr")) % COLOURS.length] : COLOURS[Number(kind === "validation")];
      if (!found.has(measure)) found.set(measure, []);
      found.get(measure).push({ run, kind, pattern, rows, line, colour, faint, dashed: (faint || present > 1) && kind === "validation" });
    }));
    // The rate comes last, and gets a panel only once it has changed, or if there are several.
    const rates = found.get("lr") ?? [];
    found.delete("lr");
    const varies = ({ rows, pattern }) => pattern || rows.some(([, low, , high]) => low !== rows[0][1] || high !== rows[0][1]);
    if (rates.some((curve) => !curve.faint && varies(curve))) found.set("lr", rates);
    return [found, rates.filter(({ faint }) => !faint)];
  }

  function draw() {
    waiting = false;
    drawnAt = panels.clientWidth;
    const { runs, steps, reach, marks, until, window: zoomed } = get("data");
    const [[found, rates], alone, longest] = [measures(runs), runs.filter(({ faint }) => !faint).length === 1, Math.max(steps, reach)];
    const most = Math.max(1, Math.min(found.size, Math.floor(drawnAt / 270)));
    const across = Math.ceil(found.size / Math.ceil(found.size / most));
    const width = Math.max(Math.floor(drawnAt / across), 240);
    const range = zoomed ? [zoomed[0], Math.max(Math.min(zoomed[1], longest), zoomed[0] + 1)] : [0, Math.max(longest, 10)];
    charts = [...found].map(([name, curves]) => ({ name, ...chart({ width, range, curves, marks, log: get("log_scale") && ["loss", "lr"].includes(name) }) }));
    panels.dataset.steps = steps;
    panels.replaceChildren(...charts.map(({ name, curves, svg }) => h("figure", { style: `width: ${width}px` },
      h("figcaption", {}, name === "lr" ? "learning rate" : name,
        alone ? curves.filter(({ rows, faint }) => rows.length && !faint).map(({ colour, line, pattern }) => key(colour, `${pattern} ${short(line.at(-1))}`.trim())) : []),
      svg)));
    changes.replaceChildren(...marks.map(([step, what], at) => h("span", {}, h("b", {}, String(at + 1)), ` ${what} (step ${step.toLocaleString("en")})`)));
    const rate = alone && !found.has("lr") && rates[0]?.rows.length ? `lr ${short(rates[0].rows[0][1])}` : "";
    progress.textContent = [rate, until && !gone && `step ${steps.toLocaleString("en")} of ${until.toLocaleString("en")}`].filter(Boolean).join(" · ");
    const validated = runs.some(({ curves }) => curves.some(([, kind]) => kind === "validation"));
    legend.replaceChildren(...(alone ? [key(COLOURS[0], "training")] : runs.map(({ name }, at) => key(COLOURS[at % COLOURS.length], name))),
      validated ? key(alone ? COLOURS[1] : "var(--faint)", "validation", !alone) : "",
      ...runs.filter(({ faint }) => faint).map(({ name }, at) => key(faintColour(at), name)).slice(-5));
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
    tip.replaceChildren(...curves.slice(0, 12).map(({ run, kind, pattern, rows, colour, dashed }) => {
      const [at, low, mean, high] = rows[nearest(rows)];
      const label = get("data").runs.length > 1 ? `${run}${kind === "training" ? "" : `, ${pattern || kind}`}` : pattern || kind;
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
  watchKernel(tools, (isGone) => isGone && ((gone = true), redraw()));
  return [
    h("header", {}, h("h4", { title: "Drag across a panel to zoom" }, "Curves by step"), legend, progress, whole,
      h("label", {}, "smoothing", smoothing), h("label", {}, log, "log scale")),
    area, changes,
  ];
});
