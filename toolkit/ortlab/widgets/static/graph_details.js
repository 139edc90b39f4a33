// The panel that describes what is selected: a box, a tensor, or the model.

const section = (title, ...content) => (content.flat(2).length ? [h("h5", {}, title), ...content.flat(2)] : []);
const pair = (...parts) => h("div", { class: "pair" }, ...parts);
const pairs = (rows = []) => rows.map(([name, value]) => pair(h("span", {}, breakable(name)), h("span", { class: "faint" }, value)));
const aside = (text) => (text ? h("div", { class: "faint small wraps" }, text) : []);
const link = (text, label, onclick) => h("button", { class: "link", "aria-label": label, onclick }, breakable(text));
// A row that opens to show ONNX's own words about it.
const explained = (about, ...row) => (about ? h("details", {}, h("summary", { title: about }, pair(...row)), aside(about)) : pair(...row));

function histogram({ histogram: counts, numbers }) {
  if (!counts) return [];
  const peak = Math.max(...counts);
  const bars = counts.map((count, at) => (count ? `M${at} 30v${-Math.max((29 * count) / peak, 1)}h0.85V30z` : ""));
  return [
    h("svg", { class: "histogram", viewBox: `0 0 ${counts.length} 30`, preserveAspectRatio: "none", role: "img", "aria-label": "Histogram" }, h("path", { d: bars.join("") })),
    h("div", { class: "pair faint small" },
      h("span", {}, short(numbers.min)), h("span", {}, `mean ${short(numbers.mean)}, std ${short(numbers.std)}`), h("span", {}, short(numbers.max))),
  ];
}

function detailsOf(details, send, exportFile) {
  const { key, state } = details;
  const toBox = ({ key, name, kind }) => link(name, `Go to ${name}`, () => send("select", { key }));
  const boxes = (listed = []) => listed.map((box) => pair(toBox(box), h("span", { class: "faint" }, box.kind)));
  const toTensor = ({ tensor, name }) => link(name, `Tensor ${name}`, () => send("select_tensor", { keys: [tensor] }));

  const weight = (each) => h("div", { class: "entry" },
    pair(
      h("span", { class: "ticked" },
        h("input", { type: "checkbox", checked: each.trainable, disabled: Boolean(each.locked), "aria-label": `Learn ${each.name}`,
          onchange: (event) => send("set", { names: [each.name], learn: event.target.checked }) }),
        toTensor(each)),
      h("span", { class: "faint size" }, each.shape)),
    aside(each.file_name && `In the file: ${each.file_name}`), histogram(each), aside(each.locked || each.note));

  const tensor = (word) => (each) => h("div", { class: "entry" },
    each.role ? explained(each.about, h("b", {}, each.role), h("span", { class: "faint" }, each.type)) : [],
    h("div", {}, toTensor(each)), each.role ? [] : aside(each.type),
    each.value ? h("div", { class: "wraps" }, `= ${each.value}`) : [],
    details.model ? [] : each.ends.map((box) => h("div", { class: "faint small" }, `${word} `, toBox(box))));

  const values = (each) => (!each ? [] : [
    each.picture ? [h("img", { class: "heat", src: each.picture, alt: each.caption, style: `aspect-ratio: ${each.aspect}` }), aside(each.caption)] : [],
    histogram(each), aside([each.shape, each.zeros && `${short(100 * each.zeros)}% zeros`].filter(Boolean).join(" · ")), aside(each.note),
    each.text ? [h("pre", { tabindex: 0, "aria-label": "Values" }, each.text), h("div", { class: "actions" }, h("button", { onclick: () => exportFile("npy", each.tensor) }, "Export .npy"))] : [],
  ].flat());

  const ports = [...section("Inputs", (details.inputs ?? []).map(tensor("from"))), ...section("Outputs", (details.outputs ?? []).map(tensor("to")))];
  return [
    h("div", { class: "pair top" },
      h("span", {}, h("b", {}, breakable(details.title)), details.kind === details.title ? "" : h("span", { class: "faint" }, ` · ${details.kind}`)),
      h("button", { class: "plain", "aria-label": "Close details", onclick: () => send("select", { key: null }) }, "✕")),
    aside(details.name !== details.title && details.name), aside(details.file_name && `In the file: ${details.file_name}`), aside(details.type), aside(details.reason),
    key === undefined ? [] : h("div", { class: "actions" },
      state && state !== "blocked" ? h("button", { "data-focus": "toggle", onclick: () => send("toggle", { key }) }, state === "trainable" ? "Freeze" : "Unfreeze") : [],
      details.starts_training ? h("button", { onclick: () => send("from_here", { key }) }, "Train from here") : []),
    (details.marks ?? []).map(({ text, at }) => h("div", { class: "error" }, at ? [toBox(at), ": "] : [], text)),
    section("The gradient ends at", boxes(details.causes)),
    pairs(details.properties),
    section("Metadata", pairs(details.metadata)),
    details.model ? ports : [],
    section("Values", values(details.values)),
    section("Made by", boxes(details.made_by)),
    section("Read by", boxes(details.read_by)),
    section("On the same edge", (details.beside ?? []).map((each) => h("div", {}, toTensor(each)))),
    section("Attributes", (details.attributes ?? []).map((each) =>
      explained(each.about, h("span", { class: each.default ? "faint" : false }, each.name), h("span", { class: "faint" }, each.value, each.default ? " (default)" : "")))),
    section("Weights", (details.weights ?? []).map(weight),
      details.more ? h("button", { onclick: () => send("all_weights") }, `Show ${details.more.toLocaleString("en")} more`) : []),
    section("Makes the gradient of", (details.gradients ?? []).map((name) => h("div", {}, breakable(name)))),
    details.model ? [] : ports,
    section("Holds", details.holds ? h("div", {}, details.holds) : []),
    section(`About ${details.kind}`, aside(details.version), details.documentation ? h("div", { class: "documentation faint" }, details.documentation) : []),
    section("From the exporter", pairs(details.about_node)),
  ].flat();
}
