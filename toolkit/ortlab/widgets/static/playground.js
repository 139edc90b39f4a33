export default widget("ortlab-playground", (given) => {
  const { get, send, watch, onMessage, onCleanup } = given;
  const tools = { ...given, ...tickets(given), shows: (name) => !get("form").hidden.includes(name), colours: get("form").colours.map(rgb) };

  let [enlarged, waiting, downloading] = [null, false, false];
  const [network, plane] = [networkView(tools, (map) => ((enlarged = map), redraw())), planeView(tools)];
  const score = h("span", { class: "score" });

  function draw() {
    waiting = false;
    network.draw();
    plane.draw(enlarged);
    const [{ scores, diverged }, { range, count, rows }] = [get("frame"), get("points")];
    // Rounded down, so that 100% means every point.
    const parts = Object.entries(scores).map(([name, value]) => `${name} ${range ? `error ${short(Number(value.toPrecision(3)))}` : `accuracy ${Math.floor(100 * value + 1e-9)}%`}`);
    const shown = rows.byteLength / 16 < count ? `${(rows.byteLength / 16).toLocaleString("en")} shown of ` : "";
    score.replaceChildren(...[shown + counted(count, "point"), ...(diverged ? ["diverged"] : parts)].map((text) => h("span", {}, text)));
    score.dataset.accuracy = (range ? "" : scores["held-out"]) ?? "";
    score.dataset.help = range ? "The error is the root of the mean squared difference between a point's value and the network's."
      : "The share of points that get the right class. Held-out points show how the network does on new ones.";
  }
  const redraw = () => waiting || ((waiting = true), requestAnimationFrame(draw));
  watch(["frame", "points"], redraw);
  const observer = new ResizeObserver(redraw);
  observer.observe(network.element);
  onCleanup(() => observer.disconnect());

  const help = h("div", { class: "help" });
  const explain = ({ target }) => (help.textContent = target?.closest("[data-help]")?.dataset.help ?? "Point at anything for a line of help.");
  for (const name of ["pointerover", "focusin"]) given.el.addEventListener(name, explain);
  explain({});

  onMessage(({ export: name }, [content]) => (downloading && download(name, content, "application/octet-stream"), (downloading = false)));
  const save = h("button", { hidden: !tools.shows("export"), onclick: once(() => ((downloading = true), send("export"))),
    ...helped("Save the network as it is now. The file takes points in the units of the axes.") }, "Download ONNX");
  const lesson = h("div", { class: "lesson" });
  watch(["form"], () => (lesson.textContent = get("form").lesson));
  const form = h("div", {}, settingsForm(tools), lesson);
  watchKernel(tools, (isGone) => [form, network.element, plane.element, save].forEach((part) => (part.inert ||= isGone)));
  return [form, help, h("div", { class: "scene" }, network.element, plane.element), h("header", {}, score, tools.busy, save)];
});
