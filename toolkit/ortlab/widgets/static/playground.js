const SIZE = 320;

export default widget("ortlab-playground", ({ get, send, watch, onMessage, onCleanup }) => {
  const shows = (name) => !get("form").hidden.includes(name);
  const colours = get("form").colours.map(rgb);
  const inputs = {};

  function control(name, label, kind, attributes = {}) {
    const onchange = ({ target }) => {
      const value = kind === "select" ? target.value : target.value.trim() === "" ? "" : Number(target.value);
      if (value !== get("form").values[name]) send("set", { name, value: Number.isNaN(value) ? target.value : value });
    };
    inputs[name] = h(kind === "select" ? kind : "input", { ...(kind === "select" ? {} : { type: kind }), "aria-label": label, onchange, ...attributes });
    return shows(name) ? [h("label", {}, h("span", {}, label), inputs[name])] : [];
  }

  const { limits } = get("form");
  const groups = [
    [control("data", "data", "select"), control("noise", "noise", "number", { min: 0, max: 1, step: 0.05 }), control("seed", "seed", "number", { min: 0 })],
    [control("layers", "layers", "number", { min: 0, max: limits.layers }), control("width", "width", "number", { min: 1, max: limits.width }), control("activation", "activation", "select")],
    [control("optimizer", "optimizer", "select"), control("lr", "rate", "text"), control("batch_size", "batch", "number", { min: 1 }), control("speed", "epochs/s", "number", { min: 1 })],
  ].map((group) => group.flat()).filter((group) => group.length).map((group) => h("div", { class: "group" }, group));

  watch(["form", "error"], () => {
    const { values, choices } = get("form");
    for (const [name, input] of Object.entries(inputs)) {
      if (choices[name]) input.replaceChildren(...new Set([...choices[name], values[name]]).values().map((text) => h("option", {}, text)));
      if (choices[name] || input !== document.activeElement) input.value = values[name];
    }
    inputs.noise.disabled = values.data === "own";
  });

  const [surface, lines, neurons] = [h("canvas"), h("canvas", { class: "lines" }), h("div")];
  const dots = h("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, role: "img", "aria-label": "Decision surface" });
  const network = h("div", { class: "network", hidden: !shows("neurons") }, lines, neurons);
  const [score, hint] = [h("span", { class: "score" }), h("span", { class: "note" })];
  let [enlarged, stroke, asked, waiting] = [null, null, false, false];

  function draw() {
    waiting = false;
    const frame = get("frame");
    const side = frame.sides[1];
    const all = typed(Int8Array, frame.neurons);
    const maps = [...inputMaps(side), ...Array.from({ length: all.length / side ** 2 }, (_, at) => all.subarray(at * side ** 2, (at + 1) * side ** 2))];
    if (maps[enlarged]) paintNeuron(surface, side, maps[enlarged], colours);
    else paintSurface(surface, frame, colours);
    score.textContent = frame.accuracy === null ? "" : `held-out accuracy ${Math.round(100 * frame.accuracy)}%`;
    score.dataset.accuracy = frame.accuracy ?? "";
    if (!network.clientWidth) return;
    const places = neuronPlaces(frame.widths, network.clientWidth, SIZE);
    [lines.width, lines.height] = [network.clientWidth * devicePixelRatio, SIZE * devicePixelRatio];
    lines.getContext("2d").scale(devicePixelRatio, devicePixelRatio);
    paintWeights(lines, places, frame.widths, typed(Float32Array, frame.weights), colours);
    if (neurons.childElementCount !== maps.length) {
      neurons.replaceChildren(...maps.map((_, at) => h("canvas", { class: "neuron", title: ["x₁", "x₂"][at] ?? false,
        onpointerenter: () => ((enlarged = at), redraw()), onpointerleave: () => ((enlarged = null), redraw()) })));
    }
    places.columns.slice(0, -1).flat().forEach(([x, y], at) => {
      neurons.children[at].style.cssText = `left: ${x}px; top: ${y - places.size / 2}px; width: ${places.size}px; height: ${places.size}px`;
      paintNeuron(neurons.children[at], side, maps[at], colours);
    });
  }
  const redraw = () => waiting || ((waiting = true), requestAnimationFrame(draw));

  const dot = (x, y, label, heldOut) => h("circle", { cx: x * SIZE, cy: (1 - y) * SIZE, r: 3, fill: get("form").colours[label], class: heldOut ? "held-out" : false });
  watch(["points"], () => {
    const rows = typed(Float32Array, get("points").rows);
    dots.replaceChildren(...Array.from({ length: rows.length / 4 }, (_, at) => dot(...rows.subarray(4 * at, 4 * at + 4))));
  });
  watch(["frame"], redraw);

  const pen = h("select", { "aria-label": "Draw points", hidden: !shows("draw"), onchange: () => dots.classList.toggle("drawing", pen.value !== "") },
    h("option", { value: "" }, "Draw points…"), ["orange", "blue", "green"].map((name, value) => h("option", { value }, `Draw ${name}`)));
  function extend(event) {
    const { left, bottom, width } = dots.getBoundingClientRect();
    const place = [(event.clientX - left) / width, (bottom - event.clientY) / width];
    const far = !stroke.length || Math.hypot(...place.map((each, axis) => each - stroke.at(-1)[axis])) > 0.03;
    if (far && place.every((each) => each >= 0 && each <= 1)) stroke.push(place), dots.append(dot(...place, pen.value, false));
  }
  dots.onpointerdown = (event) => pen.value && ((stroke = []), dots.setPointerCapture(event.pointerId), extend(event));
  dots.onpointermove = (event) => stroke && extend(event);
  dots.onpointerup = () => (stroke?.length && send("draw", { places: stroke, label: Number(pen.value) }), (stroke = null));

  onMessage(({ export: name }, [content]) => (asked && download(name, content, "application/octet-stream"), (asked = false)));
  const observer = new ResizeObserver(redraw);
  observer.observe(network);
  onCleanup(() => observer.disconnect());
  hint.textContent = shows("neurons") ? "Blue is positive, orange negative. Point at a neuron to enlarge it." : "";
  return [
    h("div", { class: "settings" }, groups),
    h("div", { class: "scene" }, network, h("div", { class: "surface" }, surface, dots)),
    h("header", {}, hint, score, pen, shows("export") ? h("button", { onclick: () => ((asked = true), send("export")) }, "Download ONNX") : []),
  ];
});
