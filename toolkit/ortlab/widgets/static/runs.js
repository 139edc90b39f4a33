export default widget("ortlab-runs", ({ get, send, watch }) => {
  const [about, table] = [h("span", { class: "note" }), h("div", { class: "scroll" })];
  const row = ({ name, settings, steps, loss, validation, kept, current }, at) => h("tr", {},
    h("td", {}, h("span", { class: "swatch", style: `color: ${current ? "var(--accent)" : faintColour(at)}` }),
      current ? name : h("input", { type: "text", value: name, "aria-label": `Name of ${name}`, spellcheck: "false", onchange: ({ target }) => send("rename", { name, new: target.value }) })),
    h("td", { class: "wraps" }, settings), h("td", { class: "end" }, steps), h("td", { class: "end" }, loss), h("td", { class: "wraps" }, validation),
    h("td", { class: "end" }, current ? [] : [
      kept ? h("button", { "aria-label": `Return to ${name}`, title: "Go back to this run's weights", onclick: once(() => send("restore", { name })) }, "Return")
        : h("span", { class: "faint small" }, "weights not kept"),
      h("button", { class: "plain", "aria-label": `Forget ${name}`, title: "Forget this run", onclick: once(() => send("forget", { name })) }, "✕")]));
  let drawn = "";
  watch(["state"], () => {
    const { rows, memory } = get("state");
    about.textContent = rows.length ? `Their weights take ${memory}` : "Reset keeps the finished run here, to compare";
    if (drawn === (drawn = JSON.stringify(rows))) return;
    table.replaceChildren(rows.length ? h("table", { class: "rows" },
      h("tr", {}, ["Run", "Settings", "Steps", "Loss", "Held out", ""].map((name) => h("th", { class: ["Steps", "Loss"].includes(name) && "end" }, name))), rows.map(row)) : "");
  });
  return [
    h("header", {}, h("b", {}, "Runs"), about,
      h("button", { title: "Its first graph and weights, without a new head or adapters", onclick: once(() => send("restore", { name: null })) }, "Bring back the original model")),
    table,
  ];
});
