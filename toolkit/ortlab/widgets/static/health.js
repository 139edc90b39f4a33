// On a log scale, which spans at least a factor of 10, so that a steady size looks steady.
function sparkline(steps, values) {
  const points = steps.map((step, at) => [step, Math.log10(values[at])]).filter(([, level]) => Number.isFinite(level));
  const levels = points.map(([, level]) => level);
  const [middle, reach] = [(Math.min(...levels) + Math.max(...levels)) / 2, Math.max(Math.max(...levels) - Math.min(...levels), 1)];
  const places = points.map(([step, level]) => [3 + 64 * (steps.length > 1 ? (step - steps[0]) / (steps.at(-1) - steps[0]) : 1), 10 - (16 * (level - middle)) / reach]);
  return h("svg", { width: 70, height: 20, "aria-hidden": "true" },
    h("polyline", { points: places.join(" ") }), places.slice(-1).map(([cx, cy]) => h("circle", { cx, cy, r: 2 })));
}

export default widget("ortlab-health", (tools) => {
  const { get, send, watch } = tools;
  const [about, problems, layers] = [h("span", { class: "note" }), h("div"), h("div", { class: "scroll tall" })];
  const columns = [
    ["Activations", "The root mean square of the layer's output"], ["Gradient", "The root mean square of its weights' gradient"],
    ["Update", "The next update, as a share of the weights' size. About 0.001 is usual."], ["Idle", "Units that are always 0, or values where the function is flat"],
  ];
  watch(["state"], () => {
    const state = get("state");
    if (!state.layers) return [about, problems, layers].forEach((each) => each.replaceChildren());
    const [first, last] = [state.steps[0], state.steps.at(-1)].map((step) => step.toLocaleString("en"));
    about.textContent = `${state.steps.length > 1 ? `Steps ${first} to ${last}` : `At step ${last}`}, on one batch. Keep this tab open during a run for a finer course.`;
    problems.replaceChildren(...(state.problems.length ? state.problems.map(([node, kind, text]) =>
      h("div", { class: `callout problem ${kind}` }, h("span", {}, text), h("button", { onclick: () => send("select", { node }) }, "Show in the graph")))
      : [h("p", {}, "✓ No layer is dead, saturated or exploding.")]));
    const idle = ({ dead, saturated }) => (saturated !== null && !(dead > saturated) ? `${Math.round(100 * saturated)}% saturated` : dead !== null ? `${Math.round(100 * dead)}% dead` : "");
    layers.replaceChildren(h("table", { class: "rows" },
      h("tr", {}, h("th", {}, "Layer"), columns.map(([name, title]) => h("th", { title }, name))),
      state.layers.map((layer) => h("tr", { class: layer.kind && "ill" }, h("td", { title: layer.node }, layer.name),
        layer.series.map((values) => h("td", {}, values.some((each) => each !== null)
          ? h("span", { class: "spark" }, sparkline(state.steps, values), values.at(-1) === null ? "" : short(values.at(-1))) : "")),
        h("td", {}, idle(layer))))),
      state.left_out ? h("p", { class: "faint small" }, `${counted(state.left_out, "sound layer")} between these are left out. session.health has all.`) : "");
  });
  return [h("header", {}, about, measuring(tools, () => get("state").layers)), problems, layers];
});
