const KINDS = {
  model: ["ONNX file", "for any ONNX Runtime"], session: ["Session", "to go on training later"],
  artifacts: ["Device artifacts", "for ONNX Runtime's on-device training"], history: ["History", "each step's loss and rate"],
};

export default widget("ortlab-save", (tools) => {
  const { get, send, watch } = tools;
  const name = h("input", { type: "text", value: "tuned", spellcheck: "false", oninput: () => (get("state").existing.length && send("cancel"), showNames()) });
  const ticks = Object.fromEntries(Object.keys(KINDS).map((kind) => [kind, h("input", { type: "checkbox", checked: kind === "model" })]));
  const names = Object.fromEntries(Object.keys(KINDS).map((kind) => [kind, h("span", { class: "wraps" })]));
  const [folder, answer] = [h("span", { class: "note wraps" }), h("div", { role: "status" })];
  const save = (overwrite) => send("save", { name: name.value, kinds: Object.keys(ticks).filter((kind) => ticks[kind].checked), overwrite });

  function showNames() {
    for (const [kind, cell] of Object.entries(names)) cell.textContent = name.value.trim().replace(/\.(onnx|ortlab)$/, "") + get("state").endings[kind];
  }
  watch(["state"], () => {
    const { existing, saved, steps } = get("state");
    folder.textContent = `in ${get("state").folder}`;
    showNames();
    answer.replaceChildren(...saved.map((path) => h("p", { class: "wraps" }, `✓ Saved ${path}, at step ${steps.toLocaleString("en")}`)),
      existing.length ? h("div", { class: "callout" }, h("span", {}, `${existing.join(", ")} ${existing.length > 1 ? "exist" : "exists"} already.`),
        h("button", { onclick: once(() => save(existing)) }, "Overwrite"), h("button", { onclick: () => send("cancel") }, "Cancel")) : "");
  });
  return [
    h("header", {}, h("label", {}, "name", name), h("button", { class: "primary", onclick: once(() => save(null)) }, "Save"), folder),
    h("div", { class: "kinds" }, Object.entries(KINDS).map(([kind, [title, use]]) => [h("label", {}, ticks[kind], title), names[kind], h("span", { class: "faint" }, use)])),
    answer, notice(tools),
  ];
});
