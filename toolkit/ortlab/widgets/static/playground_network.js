// The Playground's network: a tile for each feature and neuron, and a line for each weight.

const [LABELS, ABOVE] = [40, 30]; // Pixels left of the features, and above the neurons.

// Each column's tiles, as their left edge and the height of their middle.
function networkLayout(counts, width) {
  const step = (width - LABELS - 14) / (counts.length - 1);
  return counts.map((count, column) => {
    const size = column === counts.length - 1 ? 12 : Math.max(Math.min(36, SIZE / count - 4, step * 0.6), 6);
    const [x, gap] = [LABELS + (column && column * step), Math.min(46, SIZE / count)];
    return { size, step, x, ys: Array.from({ length: count }, (_, at) => ABOVE + SIZE / 2 + (at - (count - 1) / 2) * gap) };
  });
}

// Every weight with the two ends of its line, and every bias. `rows` are the tiles of the features in use.
function weightsOf({ widths, layers, weights }, columns, rows) {
  const [values, links, biases] = [typed(Float32Array, weights), [], []];
  let at = 0;
  layers.forEach((layer, index) => {
    const [left, right] = [columns[index], columns[index + 1]];
    right.ys.forEach((y2, to) => {
      for (let from = 0; from < widths[index]; from++) {
        links.push({ name: `${layer}.weight[${to}, ${from}]`, value: values[at++], x1: left.x + left.size, y1: left.ys[index ? from : rows[from]], x2: right.x, y2 });
      }
    });
    right.ys.forEach((_, to) => biases.push(`${layer}.bias[${to}] = ${short(values[at++])}`));
  });
  return { links, biases };
}

// A line is an S whose height follows the smoothstep of the way across.
const heightAt = ({ y1, y2 }, share) => y1 + (y2 - y1) * share * share * (3 - 2 * share);

function linkNear(links, x, y) {
  let [nearest, least] = [null, 5];
  for (const link of links.filter(({ x1, x2 }) => x1 < x && x < x2)) {
    const share = (x - link.x1) / (link.x2 - link.x1);
    const slope = ((link.y2 - link.y1) * 6 * share * (1 - share)) / (link.x2 - link.x1);
    const distance = Math.abs(heightAt(link, share) - y) / Math.hypot(1, slope);
    if (distance < least) [nearest, least] = [link, distance];
  }
  return nearest;
}

function paintLinks(canvas, width, links, chosen, colours) {
  [canvas.width, canvas.height] = [width * devicePixelRatio, (ABOVE + SIZE) * devicePixelRatio];
  const [pen, thinning] = [canvas.getContext("2d"), links.length > 250 ? 0.6 : 1];
  pen.scale(devicePixelRatio, devicePixelRatio);
  for (const link of chosen ? [...links, chosen] : links) {
    const { value, x1, y1, x2, y2 } = link;
    const opacity = link === chosen ? 100 : (chosen ? 20 : 55) * Math.min(1, 0.15 + 8 * Math.abs(value));
    pen.strokeStyle = `rgb(${colours[Number(value > 0)].join(" ")} / ${opacity}%)`;
    pen.lineWidth = Math.min(0.3 + Math.abs(value) * 0.9, 4) * thinning + Number(link === chosen);
    pen.beginPath();
    pen.moveTo(x1, y1);
    pen.bezierCurveTo((2 * x1 + x2) / 3, y1, (x1 + 2 * x2) / 3, y2, x2, y2);
    pen.stroke();
  }
}

// `enlarge` gets the index of the map under the pointer, or null.
function networkView({ get, send, shows, colours }, enlarge) {
  const { features: names, limits, colours: hues } = get("form");
  const [lines, tip] = [h("canvas", { class: "lines" }), h("div", { class: "tip", role: "tooltip", hidden: true })];
  const [neurons, outputs, steppers] = [h("div"), h("div"), h("div")];
  let [pointer, pointedBias] = [null, null];
  const pointing = (map, bias) => ({
    onpointerenter: () => ((pointedBias = bias), enlarge(map)),
    onpointerleave: () => ((pointedBias = null), enlarge(null)),
  });

  const features = names.map((name, at) => h("button", { class: "feature", "aria-label": `Feature ${name}`, disabled: !shows("features"), ...pointing(at, null),
    ...helped(`The input ${featureLabel(name)}, computed from a point's place. Click to switch it on or off.`), onclick: once(() => send("feature", { name })) },
    h("span", {}, featureLabel(name)), h("canvas")));
  const neuron = (at) => h("canvas", { class: "neuron", ...pointing(names.length + at, at),
    ...helped("A neuron. Its picture shows what it answers at each place: blue is positive, and orange negative.") });
  const output = () => h("div", { class: "output", ...helped("An output: the predicted value, or one class's score. The highest score wins.") });
  const stepper = (layer) => h("div", { class: "stepper" }, [[-1, "−", "Remove a neuron from"], [1, "+", "Add a neuron to"]].map(([by, sign, verb]) =>
    h("button", { "aria-label": `${verb} layer ${layer + 1}`, ...helped(`${verb} this layer.`), onclick: () => send("widen", { layer, by }) }, sign)));

  // Elements that are still wanted stay, so that a button keeps the focus.
  function resize(parent, count, make) {
    while (parent.childElementCount > count) parent.lastChild.remove();
    while (parent.childElementCount < count) parent.append(make(parent.childElementCount));
    return [...parent.children];
  }
  const place = (element, { x, size }, y) => Object.assign(element.style, { left: `${x}px`, top: `${y - size / 2}px`, width: `${size}px`, height: `${size}px` });

  function draw() {
    const [frame, width] = [get("frame"), element.clientWidth];
    if (!width) return;
    const listed = names.filter((name) => shows("features") || frame.features.includes(name));
    const columns = networkLayout([listed.length, ...frame.widths.slice(1)], shows("neurons") ? width : Infinity);
    const [first, hidden, last] = [columns[0], columns.slice(1, -1), columns.at(-1)];
    features.forEach((tile, at) => {
      tile.hidden = !listed.includes(names[at]);
      tile.setAttribute("aria-pressed", frame.features.includes(names[at]));
      if (!tile.hidden) place(tile, first, first.ys[listed.indexOf(names[at])]), paintNeuron(tile.lastChild, frame, at, colours);
    });
    if (!shows("neurons")) return;
    const spots = hidden.flatMap((column) => column.ys.map((y) => [column, y]));
    resize(neurons, spots.length, neuron).forEach((tile, at) => (place(tile, ...spots[at]), paintNeuron(tile, frame, names.length + at, colours)));
    resize(outputs, last.ys.length, output).forEach((dot, at) => {
      place(dot, last, last.ys[at]);
      dot.style.background = last.ys.length > 1 ? hues[at] : "var(--faint)";
      [dot.onpointerenter, dot.onpointerleave] = [() => (pointedBias = spots.length + at), () => (pointedBias = null)];
    });
    resize(steppers, shows("width") ? hidden.length : 0, stepper).forEach((pair, at) => {
      const { x, size, step, ys } = hidden[at];
      Object.assign(pair.style, { left: `${x + size / 2}px`, width: `${Math.min(44, step - 3)}px` });
      [pair.firstChild.disabled, pair.lastChild.disabled] = [ys.length <= 1, ys.length >= limits.width];
    });

    const { links, biases } = weightsOf(frame, columns, frame.features.map((name) => listed.indexOf(name)));
    const chosen = pointer?.onLines ? linkNear(links, pointer.x, pointer.y) : null;
    paintLinks(lines, width, links, chosen, colours);
    tip.textContent = chosen ? `${chosen.name} = ${short(chosen.value)}` : (pointer && biases[pointedBias]) ?? "";
    tip.hidden = !tip.textContent;
    if (!tip.hidden) tip.style.cssText = `top: ${pointer.y - 34}px; left: ${Math.max(0, Math.min(pointer.x + 12, width - tip.offsetWidth))}px`;
  }

  function point(event) {
    const { left, top } = element.getBoundingClientRect();
    pointer = event.type === "pointerleave" ? null : { x: event.clientX - left, y: event.clientY - top, onLines: event.target === lines };
    draw();
  }
  const element = h("div", { class: `network ${shows("neurons") ? "" : "features-only"}`, hidden: !shows("neurons") && !shows("features"), onpointermove: point, onpointerleave: point,
    ...(shows("neurons") && helped("Each line is a weight: blue is positive, orange negative, and thick is large. Point at one for its value.")) },
    lines, h("span", { class: "caption" }, "features"), features, steppers, neurons, outputs, tip);
  return { element, draw };
}
