const percent = (share) => `${(100 * share).toFixed(share === 1 ? 0 : 1)}%`;

function scatter(points, [low, high]) {
  const [size, left, below] = [210, 52, 32];
  const place = (value) => (size * (value - low)) / (high - low);
  return h("svg", { class: "scatter", width: size + left + 14, height: size + below + 8, role: "img", "aria-label": "Predicted against true" },
    h("g", { transform: `translate(${left} 6)` },
      linearTicks(low, high, 5).map((tick) => [
        h("path", { class: "grid", d: `M${place(tick)} 0V${size}M0 ${size - place(tick)}H${size}` }),
        h("text", { x: place(tick), y: size + 13, "text-anchor": "middle" }, short(tick)),
        h("text", { x: -5, y: size - place(tick) + 3, "text-anchor": "end" }, short(tick))]),
      h("path", { class: "diagonal", d: `M0 ${size}L${size} 0` }),
      points.map(([truth, found]) => h("circle", { cx: place(truth), cy: size - place(found), r: 2.2 })),
      h("text", { x: size / 2, y: size + 28, "text-anchor": "middle" }, "true"),
      h("text", { transform: `translate(-42 ${size / 2}) rotate(-90)`, "text-anchor": "middle" }, "predicted")));
}

export default widget("ortlab-results", (tools) => {
  const { get, send, watch } = tools;
  const [about, sides] = [h("span", { class: "note" }), h("div", { class: "sides" })];

  // A row for each true class: where its samples went, and its precision and recall.
  function byClass({ key, classes, counts, left_out }, open) {
    const cell = (row, column) => {
      const [[truth, trueName, , , support], [predicted, name], count] = [classes[row], classes[column], counts[row][column]];
      const pressed = open?.join() === [key, truth, predicted].join();
      return h("td", { class: "count" }, count ? h("button", {
        class: row === column ? "right" : "wrong", style: `--share: ${Math.round(12 + 50 * Math.sqrt(count / support))}%`, "aria-pressed": String(pressed),
        "aria-label": `${key === "before" ? "Before, true" : "True"} ${trueName}, predicted ${name}`, title: `True ${trueName}, predicted ${name}`,
        onclick: () => send("cell", pressed ? { side: null } : { side: key, true: truth, predicted }),
      }, String(count)) : "");
    };
    const upright = classes.length > 4 && classes.some(([, name]) => name.length > 3);
    return h("div", { class: "scroll" }, h("table", { class: "confusion" },
      counts ? h("tr", {}, h("td"), h("td", { class: "faint small", colspan: classes.length }, "predicted")) : [],
      h("tr", {}, h("th", { class: "faint small" }, counts ? "true" : "label"), counts ? classes.map(([, name]) => h("th", { class: upright ? "upright" : "across" }, h("span", {}, name))) : [],
        h("th", { class: "measure faint small" }, "precision"), h("th", { class: "measure faint small" }, "recall")),
      classes.map(([, name, precision, recall, support], row) => h("tr", {}, h("th", {}, name), counts ? classes.map((_, column) => cell(row, column)) : [],
        h("td", { class: "measure" }, precision.toFixed(2)), h("td", { class: "measure" }, support ? recall.toFixed(2) : "none")))),
      left_out ? h("p", { class: "faint small" }, `${left_out.toLocaleString("en")} more are left out. session.report has all.`) : []);
  }

  watch(["state", "cell"], () => {
    const [state, cell] = [get("state"), get("cell")];
    const values = (state.sides ?? []).flatMap(({ points }) => points?.flat() ?? []);
    const [low, high] = [Math.min(...values), Math.max(...values)];
    const room = (high - low) * 0.04 || 1;
    about.textContent = state.about ? `On ${state.about}.${state.sides[0].counts ? " Click a count to see its samples." : ""}` : "";
    sides.style.setProperty("--least", `${Math.max(280, 150 + 25 * (state.sides?.[0].counts?.length ?? 0))}px`);
    sides.replaceChildren(...(state.sides ?? []).map((side) => {
      const open = cell.at?.[0] === side.key;
      return h("section", { "data-side": side.key },
        h("header", {}, h("b", {}, side.title), h("span", { class: "note scores" },
          side.scores.map(([name, value]) => `${name} ${value === null ? "not finite" : name === "accuracy" ? percent(value) : short(value)}`).join(" · "))),
        side.classes ? byClass(side, cell.at) : [], side.points ? scatter(side.points, [low - room, high + room]) : [],
        h("header", {}, h("b", {}, open ? cell.title : "The worst samples"), h("span", { class: "note" }, "true → predicted"),
          open ? h("button", { onclick: () => send("cell", { side: null }) }, "Show the worst") : []),
        gallery(open ? cell.samples : side.worst));
    }));
  });
  return [h("header", {}, about, measuring(tools, () => get("state").sides)), sides];
});
