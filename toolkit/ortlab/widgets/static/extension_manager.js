export default widget("ortlab-extensions", ({ get, send, watch, onMessage }) => {
  const [needs, libraries, offers] = [h("div"), h("div"), h("div", { class: "line" })];
  const note = h("span", { class: "note end", role: "status" });
  const path = h("input", { type: "text", placeholder: "Path of a shared library", "aria-label": "Library", spellcheck: "false",
    onkeydown: ({ key }) => key === "Enter" && register(path.value) });
  const adding = h("div", { class: "line" }, path, h("button", { onclick: () => register(path.value) }, "Register"));
  const form = h("fieldset", {},
    needs, libraries, offers,
    adding,
  );

  function register(library) {
    if (!library.trim()) return path.focus();
    form.disabled = true;
    note.textContent = "Trying it in a child process…";
    send("register", { library });
  }

  onMessage(() => {
    form.disabled = false;
    note.textContent = "";
  });

  watch(["state"], () => {
    const state = get("state");
    needs.replaceChildren(...state.missing.map(({ domain, op, advice }) =>
      h("div", { class: "missing" }, h("b", {}, `Missing: ${op}`), ` in ${domain || "ai.onnx"}`, h("div", { class: "reason" }, advice))));
    if (state.satisfied) needs.append(h("div", { class: "line" }, "✓ The model has every operator that it needs."));
    libraries.replaceChildren(...state.libraries.map(({ name, path, domains }) =>
      h("div", { class: "line library" },
        h("div", { title: path }, name, h("div", { class: "reason" }, domains.map(([domain, count]) => `${domain} (${count})`).join(", "))),
        h("button", { hidden: state.is_locked, "aria-label": `Remove ${name}`, onclick: () => send("remove", { path }) }, "Remove"),
      )));
    if (state.python.length) libraries.append(h("div", { class: "line library" }, `Python ops: ${state.python.join(", ")}`));
    offers.replaceChildren(...state.offered.map((name) => h("button", { onclick: () => register(name) }, `Register ${name}`)));
    adding.hidden = offers.hidden = state.is_locked;
    path.value = "";
  });

  return [h("header", {}, h("h4", {}, "Op libraries"), note), form];
});
