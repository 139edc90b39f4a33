const KINDS = {
  model: ["ONNX file", "for any ONNX Runtime"], int8: ["int8 copy", "about a quarter of the size; compared with the full one"],
  hub: ["Hub folder", "for Hugging Face and transformers.js"], session: ["Session", "to go on training later"],
  artifacts: ["Device artifacts", "for ONNX Runtime's on-device training"], history: ["History", "each step's loss and rate"],
};

export default widget("ortlab-save", (tools) => {
  const { get, send, watch, onMessage } = tools;
  const name = h("input", { type: "text", value: "tuned", spellcheck: "false", oninput: () => (get("state").existing.length && send("cancel"), showNames()) });
  const ticks = Object.fromEntries(Object.keys(KINDS).map((kind) => [kind, h("input", { type: "checkbox", checked: kind === "model" })]));
  const names = Object.fromEntries(Object.keys(KINDS).map((kind) => [kind, h("span", { class: "wraps" })]));
  const [folder, answer, results] = [h("span", { class: "note wraps" }), h("div", { role: "status" }), h("div")];
  const button = h("button", { class: "primary", onclick: once(() => save(null, false)) }, "Save");
  let anyway = false;

  function save(overwrite, ruined) {
    [anyway, button.disabled] = [ruined, true];
    answer.replaceChildren(h("p", { class: "faint" }, ticks.int8.checked ? "Saving, and comparing…" : "Saving…"));
    send("save", { name: name.value, kinds: Object.keys(ticks).filter((kind) => ticks[kind].checked), overwrite, ruined });
  }
  function showNames() {
    for (const [kind, cell] of Object.entries(names)) cell.textContent = name.value.trim().replace(/\.(onnx|ortlab)$/, "") + (get("state").endings[kind] || "/");
  }
  function update() {
    const { existing, saved, ruined, good, comparison, code } = get("state");
    const cancel = h("button", { onclick: () => send("cancel") }, "Cancel");
    folder.textContent = `in ${get("state").folder}`;
    showNames();
    if (button.disabled) return;
    answer.replaceChildren(...saved.map(([path, when]) => h("p", { class: "wraps" }, `✓ Saved ${path}, ${when}`)),
      ruined ? h("div", { class: "callout" }, h("span", {}, `These weights are from a run that diverged, and the file would be of no use. ${good ? `The last good run is ${good}.` : "Press Reset, and lower the learning rate."}`),
        good ? h("button", { class: "primary", onclick: once(() => send("return", { name: good })) }, `Go back to ${good}`) : [],
        h("button", { onclick: once(() => save(null, true)) }, "Save anyway"), cancel) : "",
      existing.length ? h("div", { class: "callout" }, h("span", {}, `${existing.join(", ")} ${existing.length > 1 ? "exist" : "exists"} already.`),
        h("button", { onclick: once(() => save(existing, anyway)) }, "Overwrite"), cancel) : "");
    results.replaceChildren(
      comparison ? h("div", { class: "scroll" }, h("table", { class: "rows", "aria-label": "Comparison" },
        comparison.map((row, at) => h("tr", {}, row.map((text, column) => h(at ? "td" : "th", { class: column > 0 && "end" }, text)))))) : "",
      h("div", { class: "snippets" }, Object.entries(code ?? {}).map(([language, text]) =>
        h("section", {}, h("b", {}, `Run it in ${language}`), h("pre", { "aria-label": `${language} that runs it` }, text)))));
  }
  watch(["state"], update);
  onMessage(() => ((button.disabled = false), update()));
  return [
    h("header", {}, h("label", {}, "name", name), button, folder),
    h("div", { class: "kinds" }, Object.entries(KINDS).map(([kind, [title, use]]) => [h("label", {}, ticks[kind], title), names[kind], h("span", { class: "faint" }, use)])),
    answer, notice(tools), results,
  ];
});
