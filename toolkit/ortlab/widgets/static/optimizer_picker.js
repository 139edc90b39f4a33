export default widget("ortlab-picker", ({ get, send, watch }) => {
  const choice = (name, label) =>
    h("select", { "aria-label": label, onchange: (event) => send(name, { [name]: event.target.value }) });
  const [kind, schedule] = [choice("kind", "Optimizer"), choice("schedule", "Schedule")];
  const [fields, patterns, faults, preview, code] = [
    h("div", { class: "fields" }), h("div"), h("div", { class: "error" }), h("div", { class: "preview" }), h("code"),
  ];
  const more = h("button", { class: "plain", title: "Another rate or decay for some of the weights", onclick: () => ((opened = !opened), showPatterns()) }, "By pattern…");
  let [inputs, opened, patternsShown] = [new Map(), false, ""];

  function field(name, isSwitch) {
    const onchange = ({ target }) => {
      target.dataset.sent = target.value;
      send("field", { name, text: isSwitch ? (target.checked ? "on" : "off") : target.value });
    };
    return h("input", { type: isSwitch ? "checkbox" : "text", spellcheck: "false", placeholder: name === "clip_norm" && "off", onchange });
  }

  // A row for each pattern, and an empty one first, since the first match wins.
  function patternTable(name, given) {
    const what = name === "lr" ? "Rate" : "Decay";
    const rows = given.length ? given : [["*", get("form").fields.find(([own]) => own === name)[1]]];
    const typed = () => lines.map((line) => [...line.querySelectorAll("input")].map(({ value }) => value));
    const submit = (all) => send("patterns", { name, rows: all });
    const input = (value, label, placeholder, isNew) => h("input", { type: "text", value, "aria-label": label, placeholder, spellcheck: "false", onchange() {
      const [fresh, ...others] = typed();
      if (fresh.every((text) => text.trim())) submit([fresh, ...others]);
      else if (!isNew) submit(others);
    } });
    const lines = [
      h("div", { class: "pattern" }, input("", `New pattern for the ${what.toLowerCase()}`, `a new pattern, such as ${name === "lr" ? "head.*" : "*.bias"}`, true), input("", `${what} for the new pattern`, what.toLowerCase(), true), h("span")),
      ...rows.map(([pattern, text], at) => h("div", { class: "pattern" }, input(pattern, `${what} pattern ${at + 1}`, false), input(text, `${what} for ${pattern}`, false),
        rows.length > 1 && pattern !== "*" ? h("button", { class: "plain", "aria-label": `Remove the ${what.toLowerCase()} for ${pattern}`, onclick: () => submit(rows.filter((_, own) => own !== at)) }, "✕") : h("span"))),
    ];
    return h("div", { class: "patterns" }, h("span", { class: "faint small" }, `${name} by pattern. The first match wins.`), lines);
  }

  function showPatterns() {
    const form = get("form");
    const shown = Object.entries(form.patterns).filter(([, rows]) => opened || rows.length);
    more.hidden = !Object.values(form.patterns).some((rows) => !rows.length);
    more.setAttribute("aria-expanded", opened);
    // Otherwise what was typed stays, also if it was refused.
    if (patternsShown !== (patternsShown = JSON.stringify([shown, form.fields.filter(([name]) => name in form.patterns)]))) {
      patterns.replaceChildren(...shown.map(([name, rows]) => patternTable(name, rows)));
    }
  }

  watch(["form", "faults"], () => {
    const form = get("form");
    fillSelect(kind, form.kinds, form.kind);
    fillSelect(schedule, form.schedules, form.schedule);
    const names = form.fields.map(([name]) => name);
    if (names.join() !== [...inputs.keys()].join()) { // Otherwise the inputs stay, and with them the focus.
      inputs = new Map(names.map((name) => [name, field(name, form.switches.includes(name))]));
      fields.replaceChildren(...names.map((name) => h("label", {}, h("span", {}, name), inputs.get(name))));
    }
    for (const [name, text] of form.fields) {
      const [input, faulty] = [inputs.get(name), name in get("faults")];
      const unsent = input.value !== input.dataset.sent; // The answer to an earlier value must not replace it.
      const typing = input === focused() && (unsent || (input.dataset.shown === text && input.ariaInvalid !== "true"));
      if (input.type === "checkbox") input.checked = text === "on";
      else if (!faulty && !typing) input.value = input.dataset.sent = text;
      input.dataset.shown = text;
      input.setAttribute("aria-invalid", faulty);
    }
    faults.textContent = Object.values(get("faults")).join("\n");
    showPatterns();
  });
  watch(["error"], () => (fillSelect(kind, get("form").kinds, get("form").kind), fillSelect(schedule, get("form").schedules, get("form").schedule)));

  watch(["preview", "_present"], () => {
    const curves = get("preview").map(([, points]) => points).filter((points) => points.length > 1);
    if (!curves.length) return preview.replaceChildren();
    const [last, peak, present] = [Math.max(...curves.map((points) => points.at(-1)[0])), Math.max(...curves.flat().map(([, rate]) => rate)), get("_present")];
    const line = (points) => "M" + points.map(([step, rate]) => `${(100 * step) / last} ${38 - (36 * rate) / (peak || 1)}`).join("L");
    const final = Math.max(...curves.map((points) => points.at(-1)[1]));
    preview.replaceChildren(
      h("svg", { viewBox: "0 0 100 40", preserveAspectRatio: "none", role: "img", "aria-label": "Schedule preview" },
        curves.map((points, at) => h("path", { d: line(points), style: curves.length > 1 && `stroke: ${COLOURS[at % COLOURS.length]}` })),
        h("path", { class: "present", d: `M${Math.min(Math.max((100 * present) / last, 0.3), 99.7)} 0V40` })),
      h("span", { class: "note wraps" }, `Now at update ${present.toLocaleString("en")}. Peak ${short(peak)}, and ${short(final)} at ${last.toLocaleString("en")}`),
    );
  });
  watch(["code"], () => (code.textContent = get("code")));

  return [
    h("header", {}, h("h4", {}, "Optimizer"), kind, h("span", { class: "note end" }, "rate"), schedule),
    fields, more, patterns, faults, preview, code,
  ];
});
