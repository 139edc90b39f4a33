// The data before it is used: its columns or some samples, and the options for reading it.

const RANGES = { "": "as the model says", "0..1": "0 to 1", "-1..1": "-1 to 1", "0..255": "0 to 255", imagenet: "ImageNet's mean and deviation" };
const RESIZINGS = { "": "as the model says", crop: "scale, and keep the middle", stretch: "stretch the whole image" };
const AUGMENTATIONS = { crop: "crop", flip: "flip", rotate: "rotate", color: "colour" };

const typedNumber = (input) => (input.value.trim() ? Number(input.value.replace(",", ".")) : null);

function dataPreview(view, hasModel, ask) {
  const option = (name, value) => ask("option", { name, value }, "Reading…");
  const select = (label, options, value, change) => fillSelect(h("select", { "aria-label": label, onchange: ({ target }) => change(target.value) }), options, value);
  const choice = (label, name, options, value = view.options[name]) => h("label", {}, label, select(label, options, value, (chosen) => option(name, chosen)));
  // Typing does not disable the form, so that the click that follows it is not lost.
  const field = (label, name, value) => h("input", { type: "text", inputmode: "decimal", value, "aria-label": label, onchange: ({ target }) => ask("option", { name, value: typedNumber(target) }) });
  const toggled = (all, chosen, name) => all.filter((each) => (each === name) !== chosen.includes(each));
  const used = view.options.columns ?? view.used ?? view.names?.filter((name) => name !== view.target);
  const text = view.options.text ?? (view.reads_text ? view.used?.[0] : view.texts?.[0]);

  function role({ name, kind }) {
    if (name === view.target) {
      const kinds = [["category", "target: classes"], ["number", "target: a number"]];
      const now = { classes: "category", numbers: "number" }[view.predicts];
      return now ? select(`Kind of ${name}`, kinds, now, (chosen) => ask("kind", { column: name, kind: chosen }, "Reading…")) : "target";
    }
    if (kind || view.kinds?.[name]) return select(`Kind of ${name}`, view.choices, view.kinds[name] ?? kind, (chosen) => ask("kind", { column: name, kind: chosen }, "Reading…"));
    if (view.kind === "images") return "";
    if (view.reads_text || !hasModel) return name === text ? "text" : "";
    return h("label", {}, h("input", { type: "checkbox", "aria-label": name, checked: used.includes(name), disabled: Boolean(view.has_record),
      onchange: () => option("columns", toggled(view.names, used, name)) }), "input");
  }
  const column = (each) => h("div", { role: "row", class: each.name === view.target ? "target" : each.kind === "unused" && "unused" },
    h("b", { role: "cell" }, each.name), h("span", { role: "cell" }, role(each)),
    h("span", { role: "cell", class: "cells" }, each.cells.map((cell) => cell || "(gap)").join(" · ")), each.how ? h("span", { role: "cell", class: "how faint small" }, each.how) : []);
  const augment = view.options.augment ?? [];

  return [
    h("p", {}, h("b", {}, view.title), " ", h("span", { class: "faint summary" }, view.kind === "batches" ? "It goes to training as it is, and nothing is held out." : view.summary ?? "")),
    h("div", { class: "line" },
      view.sheets.length > 1 ? choice("Sheet", "sheet", view.sheets, view.options.sheet ?? view.sheets[0]) : [],
      view.targets?.length ? [choice("Target", "target", view.targets, view.target),
        view.is_a_guess ? h("span", { class: "guess" }, "A guess. Is this what the model should predict?") : []] : [],
      view.reads_text || (!hasModel && view.texts?.length > 1) ? choice("Text", "text", view.names.filter((name) => name !== view.target), text) : [],
      view.kind === "batches" ? [] : h("label", { title: "These samples are not trained on, and give the scores" }, "Held out", field("Held out", "holdout", Number((100 * view.options.holdout).toFixed(4))), "%"),
      view.ask_decimal ? choice("Decimal mark", "decimal", [[".", "point: 1.5"], [",", "comma: 1,5"]]) : [],
      view.kind === "images" ? h("span", { class: "group", title: "Each epoch sees the training pictures a little changed" }, "Augment:", Object.entries(AUGMENTATIONS).map(([name, label]) =>
        h("label", {}, h("input", { type: "checkbox", checked: augment.includes(name), onchange: () => option("augment", toggled(Object.keys(AUGMENTATIONS), augment, name)) }), label))) : []),
    view.columns ? h("div", { class: "columns tall", role: "table", "aria-label": "Columns" }, view.columns.map(column)) : [],
    view.samples ? gallery(view.samples) : [],
    view.kind !== "images" || !hasModel ? [] : [
      h("div", { class: "line" }, view.side ? h("label", {}, "Side", field("Side", "size", view.side), "pixels") : [],
        choice("Resizing", "resize", Object.entries(RESIZINGS)), choice("Normalizing", "normalize", Object.entries(RANGES))),
      h("p", { class: "faint small" }, view.layout ? `Now: ${view.layout}. ` : "", "Most pretrained models for photos expect ImageNet's values.")],
    view.notes.length ? h("div", { class: "notice" }, view.notes.join("\n")) : [],
    view.fault ? h("div", { class: "callout misfit" }, h("span", {}, view.fault)) : [],
  ];
}
