// The panel that describes what is selected.

function histogram(counts) {
  const peak = Math.max(...counts);
  const bars = counts.map((count, at) => (count ? `M${at} 30v${-Math.max((29 * count) / peak, 1)}h0.85V30z` : ""));
  return h("svg", { class: "histogram", viewBox: `0 0 ${counts.length} 30`, preserveAspectRatio: "none", role: "img", "aria-label": "Histogram" },
    h("path", { d: bars.join("") }));
}

function weightEntry({ name, shape, trainable, locked, numbers, histogram: counts, note }, send) {
  const onchange = (event) => send("set", { names: [name], learn: event.target.checked });
  return h("div", { class: "weight" },
    h("div", { class: "pair" },
      h("label", {}, h("input", { type: "checkbox", checked: trainable, disabled: Boolean(locked), "aria-label": `Learn ${name}`, onchange }), h("span", {}, breakable(name))),
      h("span", { class: "faint" }, shape)),
    counts ? [histogram(counts), h("div", { class: "pair faint small" },
      h("span", {}, short(numbers.min)), h("span", {}, `mean ${short(numbers.mean)}, std ${short(numbers.std)}`), h("span", {}, short(numbers.max)))] : [],
    locked || note ? h("div", { class: "faint small" }, locked || note) : [],
  );
}

function detailsOf(details, send) {
  const { key, state } = details;
  const section = (title, ...content) => (content.flat().length ? [h("h5", {}, title), ...content.flat()] : []);
  const pairs = (rows) => rows.map(([name, value]) => h("div", { class: "pair" }, h("span", {}, breakable(name)), h("span", { class: "faint" }, value)));
  return [
    h("div", { class: "pair" },
      h("span", {}, h("b", {}, details.title), details.kind === details.title ? "" : h("span", { class: "faint" }, ` ${details.kind}`)),
      h("button", { class: "plain", "aria-label": "Close details", onclick: () => send("select", { key: null }) }, "✕")),
    details.name === details.title ? [] : h("div", { class: "faint small" }, breakable(details.name)),
    h("div", { class: "actions" },
      state && state !== "blocked" ? h("button", { onclick: () => send("toggle", { key }) }, state === "trainable" ? "Freeze" : "Unfreeze") : [],
      details.backward ? [] : h("button", { onclick: () => send("from_here", { key }) }, "Train from here")),
    details.blocked.map((text) => h("div", { class: "error" }, text)),
    section("Weights", details.weights.map((weight) => weightEntry(weight, send)), details.more ? h("div", { class: "faint" }, `and ${details.more} more`) : []),
    section("Makes the gradient of", details.gradients.map((name) => h("div", {}, breakable(name)))),
    section("Attributes", pairs(details.attributes)),
    section("Holds", details.holds ? h("div", {}, details.holds) : []),
    section("Inputs", pairs(details.inputs)),
    section("Outputs", pairs(details.outputs)),
    section(`About ${details.kind}`, details.documentation ? h("div", { class: "documentation faint" }, details.documentation) : []),
  ].flat();
}
