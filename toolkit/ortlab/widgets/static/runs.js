const MARKS = {
  diverged: "The loss exploded, and these weights are of no use",
  "other split": "Other samples were held out for this run, so its scores do not compare",
  "on training data": "These weights have trained on the samples that score them",
};

export default widget("ortlab-runs", ({ get, send, watch }) => {
  const [about, list, undo] = [h("span", { class: "note" }), h("div", { role: "table", "aria-label": "Runs" }), h("div", { class: "callout", role: "status" })];
  const cell = (name, ...content) => h("div", { role: "cell", class: name }, content);
  const row = ({ name, model, settings, steps, scores, marks, kept, current }, at) => h("div", { role: "row", "aria-label": name },
    cell("name", h("span", { class: "swatch", style: `color: ${current ? "var(--accent)" : at < 0 ? "transparent" : faintColour(at)}` }),
      current ? h("span", {}, name) : h("input", { type: "text", value: name, "aria-label": `Name of ${name}`, spellcheck: "false", onchange: ({ target }) => send("rename", { name, new: target.value }) })),
    cell("scores", scores, marks.map((mark) => [" ", h("span", { class: `mark ${mark === "diverged" ? "bad" : ""}`, title: MARKS[mark] }, mark)])),
    cell("settings faint", [model, `${steps} steps`, settings].filter(Boolean).join(" · ")),
    cell("actions", current ? [] : [
      kept ? h("button", { "aria-label": `Return to ${name}`, title: "Go back to this run's weights", onclick: once(() => send("restore", { name })) }, "Return")
        : h("span", { class: "faint small" }, "weights not kept"),
      h("button", { class: "plain", "aria-label": `Forget ${name}`, title: "Forget this run", onclick: once(() => send("forget", { name })) }, "✕")]));
  let drawn = "";
  watch(["state"], () => {
    const { rows, memory, first_drawn, forgotten } = get("state");
    about.textContent = rows.some(({ current }) => !current) ? `Scores on held-out data · ${memory}` : rows.length ? "Scores on held-out data. Reset keeps the run, to compare" : "";
    undo.hidden = !forgotten;
    undo.replaceChildren(h("span", {}, `${forgotten} is forgotten.`), h("button", { onclick: once(() => send("recall")) }, "Undo"));
    if (drawn !== (drawn = JSON.stringify(rows))) list.replaceChildren(...rows.map((each, at) => row(each, at - first_drawn)));
  });
  return [
    h("header", {}, h("b", {}, "Runs"), about,
      h("button", { title: "Its first graph and weights, without a new head or adapters", onclick: once(() => send("restore", { name: null })) }, "Bring back the original model")),
    list, undo,
  ];
});
