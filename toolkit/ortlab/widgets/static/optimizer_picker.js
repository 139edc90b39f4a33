export default widget("ortlab-picker", ({ get, send, watch }) => {
  const choice = (name, label) =>
    h("select", { "aria-label": label, onchange: (event) => send(name, { [name]: event.target.value }) });
  const [kind, schedule] = [choice("kind", "Optimizer"), choice("schedule", "Schedule")];
  const [fields, faults, preview, code] = [
    h("div", { class: "fields" }), h("div", { class: "error" }), h("div", { class: "preview" }), h("code"),
  ];
  let inputs = new Map();

  function field(name) {
    const onchange = (event) => send("field", { name, text: event.target.value });
    return h("input", { type: "text", spellcheck: "false", placeholder: name === "clip_norm" && "off", onchange });
  }

  watch(["form", "faults"], () => {
    const form = get("form");
    for (const [select, options, chosen] of [[kind, form.kinds, form.kind], [schedule, form.schedules, form.schedule]]) {
      select.replaceChildren(...options.map((option) => h("option", { selected: option === chosen }, option)));
    }
    const names = form.fields.map(([name]) => name);
    if (names.join() !== [...inputs.keys()].join()) { // Otherwise the inputs stay, and with them the focus.
      inputs = new Map(names.map((name) => [name, field(name)]));
      fields.replaceChildren(...names.map((name) => h("label", {}, h("span", {}, name), inputs.get(name))));
    }
    for (const [name, text] of form.fields) {
      const [input, faulty] = [inputs.get(name), name in get("faults")];
      const typing = input === document.activeElement && input.dataset.shown === text && input.ariaInvalid !== "true";
      if (!faulty && !typing) input.value = text;
      input.dataset.shown = text;
      input.setAttribute("aria-invalid", faulty);
    }
    faults.textContent = Object.values(get("faults")).join("\n");
  });

  watch(["preview"], () => {
    const points = get("preview");
    if (points.length < 2) return preview.replaceChildren();
    const [last, peak] = [points.at(-1)[0], Math.max(...points.map(([, rate]) => rate))];
    const d = "M" + points.map(([step, rate]) => `${(100 * step) / last} ${38 - (36 * rate) / (peak || 1)}`).join("L");
    preview.replaceChildren(
      h("svg", { viewBox: "0 0 100 40", preserveAspectRatio: "none", role: "img", "aria-label": "Schedule preview" }, h("path", { d })),
      h("span", { class: "note" }, `Peak ${short(peak)}, and ${short(points.at(-1)[1])} at update ${last.toLocaleString("en")}`),
    );
  });
  watch(["code"], () => (code.textContent = get("code")));

  return [
    h("header", {}, h("h4", {}, "Optimizer"), kind, h("span", { class: "note end" }, "rate"), schedule),
    fields, faults, preview, code,
  ];
});
