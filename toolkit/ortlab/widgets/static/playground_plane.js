// The Playground's picture: the points over the network's answer, with axes, a colour scale and the pens.

const [ERASER, PEN_GAP] = [0.05, 0.03]; // Shares of the picture's side.
const COLOUR_NAMES = ["orange", "blue", "green", "purple", "red", "brown"];
const VALUE_PENS = 5;

// As few digits as tell the ticks apart.
function tickTexts(ticks) {
  const largest = Math.max(...ticks.map(Math.abs));
  const digits = Math.floor(Math.log10(largest)) - Math.floor(Math.log10(Math.abs(ticks[1] - ticks[0])) + 1e-9) + 1;
  const form = { maximumSignificantDigits: Math.min(Math.max(digits || 3, 1), 9), useGrouping: false,
    notation: largest >= 1e15 || largest < 1e-3 ? "scientific" : largest >= 1e5 ? "compact" : "standard" };
  return ticks.map((tick) => (tick + 0).toLocaleString("en", form).replace(/^-?0E0$/, "0"));
}

function axisTicks([low, high]) {
  return [0, 1].flatMap((axis) => {
    const ticks = linearTicks(low[axis], high[axis], 7);
    return tickTexts(ticks).map((text, at) => {
      const place = (100 * (ticks[at] - low[axis])) / (high[axis] - low[axis]);
      return h("span", { class: axis ? "tick up" : "tick across", style: `${axis ? "bottom" : "left"}: ${place}%` }, text);
    });
  });
}

function colourScale(scale, colours) {
  const bar = (...stops) => h("span", { class: "bar", style: `background: linear-gradient(90deg, ${stops.join(", ")})` });
  const part = (colour, percent) => `color-mix(in srgb, ${colour} ${percent}%, transparent)`;
  const both = (percent) => bar(part(colours[0], percent), "transparent", part(colours[1], percent));
  if (scale.range) return [short(scale.range[0]), both(scale.strength), short(scale.range[1])];
  if (scale.classes === 2) return ["surely class 0", both(50), "surely class 1"];
  return ["class", ...colours.slice(0, scale.classes).flatMap((colour, label) => [h("b", {}, String(label)), bar("transparent", part(colour, 50))])];
}

function planeView({ get, send, ask, watch, shows, colours }) {
  const hues = get("form").colours;
  const [canvas, ticks, scale] = [h("canvas"), h("div"), h("div", { class: "scale", ...helped("What the colours mean. For classes, the paler a place, the less sure the network is.") })];
  const [dots, fresh, ring] = [h("g", { class: "points" }), h("g", { class: "fresh" }), h("circle", { class: "ring", r: ERASER * SIZE, visibility: "hidden" })];
  const sheet = h("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, role: "img", "aria-label": "Decision surface" }, dots, fresh, ring);
  const invitation = h("div", { class: "invitation" }, shows("draw") ? "Click or drag to draw points, in two colours or more" : "No points yet");
  let [tool, stroke] = [null, null]; // The tool is a pen's number, "eraser" or null.

  const penCount = () => (get("points").range ? VALUE_PENS : hues.length);
  const penShade = (pen) => (get("points").range ? pen / (VALUE_PENS - 1) : pen);
  const penLabel = (pen, range = get("points").range) => (range ? range[0] * (1 - penShade(pen)) + range[1] * penShade(pen) : pen);
  const fill = (value) => (get("points").range ? shade(value, hues) : hues[value]);
  const dot = (x, y, value, heldOut) => h("circle", { cx: x * SIZE, cy: (1 - y) * SIZE, r: 3, style: `fill: ${fill(value)}`, class: heldOut ? "held-out" : false });

  let clicked = null; // A second click puts a tool away. A pen that came by itself has had no first one.
  const take = (own) => ((tool = clicked = tool === own && clicked === own && get("points").count ? null : own), showTools());
  const toolButton = (own, attributes, ...children) => h("button", { ...attributes, onclick: once(() => take(own)) }, children);
  const pens = hues.map((_, pen) => toolButton(pen, { class: "pen" }, h("span")));
  const eraser = toolButton("eraser", helped("Click or drag in the picture to remove points."), "Eraser");
  const undo = h("button", { onclick: () => send("undo"), ...helped("Take back the last stroke, or Clear. Ctrl+Z in the picture does the same.") }, "Undo");
  const clear = h("button", { onclick: once(() => send("clear")), ...helped("Remove all points, to draw from nothing. Undo brings them back.") }, "Clear");

  function showTools() {
    const { range, count } = get("points");
    if (typeof tool === "number" && tool >= penCount()) tool = 0;
    pens.forEach((button, pen) => {
      button.hidden = pen >= penCount();
      if (button.hidden) return;
      const [name, what] = range ? [short(penLabel(pen)), "with the value"] : [COLOUR_NAMES[pen], `of class ${pen}, in`];
      const attributes = { "aria-label": `Draw ${name}`, "aria-pressed": tool === pen, ...helped(`A pen for points ${what} ${name}. Click or drag in the picture.`) };
      for (const pair of Object.entries(attributes)) button.setAttribute(...pair);
      button.firstChild.style.background = fill(penShade(pen));
    });
    eraser.setAttribute("aria-pressed", tool === "eraser");
    [undo.disabled, clear.disabled, invitation.hidden] = [!get("form").can_undo, !count, count > 0 || fresh.childElementCount > 0];
    sheet.classList.toggle("drawing", tool !== null);
    sheet.classList.toggle("valued", Boolean(range));
  }

  function placeOf({ clientX, clientY }) {
    const { left, bottom, width } = sheet.getBoundingClientRect();
    return [(clientX - left) / width, (bottom - clientY) / width];
  }

  // A quick hand skips pixels, so the stroke is filled in at even gaps.
  function extend(event) {
    const [goal, from] = [placeOf(event), stroke.last];
    const gaps = from ? Math.hypot(goal[0] - from[0], goal[1] - from[1]) / PEN_GAP : 1;
    for (let at = 1; at <= gaps; at++) {
      const place = (stroke.last = from ? from.map((each, axis) => each + ((goal[axis] - each) * at) / gaps) : goal);
      if (place.some((each) => each < 0 || each > 1)) continue;
      stroke.places.push(place);
      stroke.marks.append(stroke.tool === "eraser" ? h("circle", { cx: place[0] * SIZE, cy: (1 - place[1]) * SIZE, r: ERASER * SIZE }) : dot(...place, penShade(stroke.tool), false));
    }
  }

  sheet.onpointerdown = (event) => {
    if (tool === null || event.button || stroke) return;
    stroke = { tool, places: [], marks: h("g", { class: tool === "eraser" && "erased" }), pointer: event.pointerId };
    fresh.append(stroke.marks);
    sheet.setPointerCapture(event.pointerId);
    extend(event);
    showTools();
  };
  sheet.onpointermove = (event) => {
    const [x, y] = placeOf(event);
    for (const pair of Object.entries({ cx: x * SIZE, cy: (1 - y) * SIZE, visibility: tool === "eraser" ? "visible" : "hidden" })) ring.setAttribute(...pair);
    if (stroke?.pointer === event.pointerId) extend(event);
  };
  sheet.onpointerleave = () => ring.setAttribute("visibility", "hidden");
  sheet.onpointerup = sheet.onpointercancel = (event) => {
    if (stroke?.pointer !== event.pointerId) return;
    const { places, marks, tool: used } = stroke;
    const done = () => (marks.remove(), showTools());
    stroke = null;
    if (!places.length) done();
    else if (used === "eraser") ask("erase", { places, radius: ERASER }, done);
    else ask("draw", { places, label: penLabel(used) }, done);
  };

  function undoByKey(event) {
    if (!shows("draw") || !(event.ctrlKey || event.metaKey) || event.key !== "z") return;
    event.preventDefault();
    send("undo");
  }

  watch(["points"], () => {
    const { rows: bytes, corners, count } = get("points");
    const rows = typed(Float32Array, bytes);
    dots.replaceChildren(...Array.from({ length: rows.length / 4 }, (_, at) => dot(...rows.subarray(4 * at, 4 * at + 4))));
    ticks.replaceChildren(...axisTicks(corners));
    if (!count && shows("draw") && typeof tool !== "number") tool = 0;
  });
  watch(["points", "form"], showTools);

  // `enlarged` is the index of a feature's or a neuron's map, to show in place of the answer.
  function draw(enlarged) {
    const [frame, { range, count }] = [get("frame"), get("points")];
    const reach = frame.reaches[enlarged];
    canvas.hidden = !count && !reach;
    if (reach) paintNeuron(canvas, frame, enlarged, colours);
    else paintAnswers(canvas, frame, colours);
    const meaning = reach ? { range: [-reach, reach], strength: 85 } : { range, strength: 100, classes: frame.widths.at(-1) };
    if (scale.dataset.shown !== (scale.dataset.shown = JSON.stringify(meaning))) scale.replaceChildren(...colourScale(meaning, hues));
  }

  const element = h("div", { class: "plane", tabindex: -1, onkeydown: undoByKey },
    h("div", { class: "tools" }, shows("draw") ? [h("span", { class: "pens" }, pens), eraser, undo, clear] : []),
    h("div", { class: "axes" }, ticks, h("span", { class: "tick name across" }, "x₁"), h("span", { class: "tick name up" }, "x₂"),
      h("div", { class: "surface", ...helped("The background is the network's answer at each place. Points with a ring are held out.") }, canvas, invitation, sheet)),
    scale);
  return { element, draw };
}
