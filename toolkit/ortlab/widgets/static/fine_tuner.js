export default widget("ortlab-tuner", (tools) => {
  const { get, send, watch } = tools;
  const field = (label, type, value) => h("input", { type, value, min: 1, "aria-label": label, spellcheck: "false" });
  const [classes, rank, patterns] = [field("Classes", "number", get("state").classes), field("Rank", "number", 8), field("Weights to adapt", "text", get("state").patterns)];
  const [about, adapted, done] = [h("p", { class: "faint" }), h("p", { class: "faint" }), h("div", { role: "status" })];
  const head = h("button", { onclick: once(() => send("head", { classes: Number(classes.value) })) });

  watch(["state"], () => {
    const state = get("state");
    head.textContent = state.has_head ? "Replace the head" : "Add a head";
    about.textContent = state.has_head ? "The last layer gives way to a new one, for your classes."
      : "This model has no last layer for classes. It gets pooling and a new one.";
    adapted.textContent = "Each matrix that matches gets a thin adapter. Then only adapters and a new head learn, and saving merges them.";
    done.replaceChildren(...state.done.map((text) => h("div", {}, `✓ ${text}`)));
  });

  return [
    h("b", {}, "A new head"), about, h("div", { class: "line" }, h("label", {}, "classes", classes), head),
    h("b", {}, "LoRA"), adapted,
    h("div", { class: "line" }, patterns, h("label", {}, "rank", rank),
      h("button", { onclick: once(() => send("lora", { patterns: patterns.value, rank: Number(rank.value) })) }, "Add adapters")),
    done, notice(tools),
  ];
});
