const PIECE = 2 ** 21; // Bytes. Jupyter's server takes messages of up to 10 MB.
const RANGES = { "0..1": "0 to 1", "-1..1": "-1 to 1", "0..255": "0 to 255", imagenet: "ImageNet's mean and deviation" };
const RESIZINGS = { crop: "scale, and keep the middle", stretch: "stretch the whole image" };

export default widget("ortlab-setup", (tools) => {
  const { model, get, watch, onMessage } = tools;
  const [chosen, body, busy] = [h("div"), h("fieldset"), h("span", { class: "note end", role: "status" })];
  const [title, waiting] = [h("h4"), []];
  const back = h("button", { class: "plain", onclick: () => ask("back", { stage: "ready" }) }, "Cancel");
  const header = h("header", {}, title, busy, back);

  // Each message gets one answer. Until then the form takes no second order.
  function ask(action, details, doing = "", buffers = []) {
    busy.textContent = doing;
    body.disabled = Boolean(doing);
    model.send({ action, ...details }, undefined, buffers);
    return new Promise((resolve) => waiting.push(resolve));
  }
  onMessage(({ failed }) => {
    waiting.shift()?.(!failed);
    if (!waiting.length) [body.disabled, busy.textContent] = [false, ""];
  });

  async function upload(file) {
    for (let at = 0; at === 0 || at < file.size; at += PIECE) {
      const details = { name: file.name, first: at === 0, last: at + PIECE >= file.size };
      const piece = await file.slice(at, at + PIECE).arrayBuffer();
      if (!(await ask("upload", details, details.last ? "Opening…" : `Uploading… ${Math.floor((100 * at) / file.size)}%`, [piece]))) return;
    }
  }

  function browser({ stage, folder, variables, accept }) {
    const choose = (path) => ask("choose", { path }, "Opening…");
    const picker = h("input", { type: "file", accept, hidden: true, onchange: () => picker.files[0] && upload(picker.files[0]).then(() => (picker.value = "")) });
    const path = h("input", { type: "text", placeholder: "Or type a path", "aria-label": "Path", spellcheck: "false", onkeydown: ({ key }) => key === "Enter" && open() });
    const open = () => path.value.trim() && choose(path.value);
    const entry = (name, about, onclick, more = []) => h("li", {}, h("button", { class: "entry", onclick: once(onclick) }, name), more, h("span", { class: "faint small" }, about));
    const useFolder = (name, own) => h("button", { "aria-label": `Use the images in ${name}`, onclick: once(() => choose(own)) }, "Use its images");
    return [
      h("p", { class: "faint" }, stage === "model" ? "An ONNX file, or a session file that you saved." : "A CSV, Parquet or .npz file, a folder with a folder of images for each class, or a variable."),
      h("div", { class: "sources" },
        h("div", {}, h("div", { class: "faint small wraps" }, folder.path),
          h("ul", { "aria-label": "Files" }, folder.parent === folder.path ? [] : entry("..", "the folder above", () => ask("browse", { path: folder.parent })),
            folder.rows.map(([name, own, size]) => size ? entry(name, size, () => choose(own))
              : entry(`${name}/`, "", () => ask("browse", { path: own }), stage === "data" ? useFolder(name, own) : [])),
            folder.rows.length ? [] : h("li", { class: "faint empty" }, `No ${stage === "model" ? "model" : "data"} file is in this folder.`),
            folder.more ? h("li", { class: "faint" }, `and ${folder.more} more`) : [])),
        variables.length ? h("div", {}, h("div", { class: "faint small" }, "Variables in the notebook"),
          h("ul", { "aria-label": "Variables" }, variables.map(([name, about]) => entry(name, about, () => ask("variable", { name }, "Opening…"))))) : []),
      h("div", { class: "line" }, h("button", { onclick: () => picker.click() }, "Upload…"), picker, path, h("button", { onclick: open }, "Open"),
        h("button", { class: "plain", onclick: () => ask("browse", { path: folder.path }) }, "Refresh"),
        h("button", { class: stage === "model" && "primary", onclick: once(() => ask("example", {}, "Opening…")) }, stage === "model" ? "Try the digits example" : "Use the digits")),
    ];
  }

  function preview(view) {
    const option = (name, value) => ask("option", { name, value });
    const choice = (label, name, options, value) =>
      h("label", {}, label, fillSelect(h("select", { "aria-label": label, onchange: ({ target }) => option(name, target.value) }), options, value));
    const number = (input) => (input.value.trim() ? Number(input.value.replace(",", ".")) : null);
    const holdout = h("input", { type: "text", inputmode: "decimal", value: Number((100 * view.options.holdout).toFixed(4)), "aria-label": "Held out", onchange: () => option("holdout", number(holdout)) });
    const side = h("input", { type: "text", inputmode: "numeric", value: view.side ?? "", "aria-label": "Side", onchange: () => option("size", number(side)) });
    const used = view.options.columns ?? view.used ?? view.targets?.filter((name) => name !== view.target && !name.startsWith("variable "));
    const toggle = (name) => option("columns", view.targets.filter((each) => (each === name) !== used.includes(each)));
    const column = (name) => h("th", { class: name === view.target && "target" }, name === view.target ? `${name} (target)`
      : h("label", {}, h("input", { type: "checkbox", checked: used.includes(name), onchange: () => toggle(name) }), name));
    return [
      h("p", {}, h("b", {}, view.title), " ", h("span", { class: "faint summary" }, view.kind === "batches" ? "It goes to training as it is, and nothing is held out." : view.summary ?? "")),
      view.cells ? h("div", { class: "scroll" }, h("table", { class: "rows" }, h("tr", {}, view.names.map(column)),
        view.cells[0].map((_, row) => h("tr", {}, view.cells.map((cells, at) => h("td", { class: view.names[at] === view.target && "target" }, cells[row])))))) : [],
      view.samples ? gallery(view.samples) : [],
      h("div", { class: "line" },
        view.targets?.length ? choice("Target", "target", view.targets, view.target) : [],
        view.kind === "batches" ? [] : h("label", {}, "Held out", holdout, "%"),
        view.ask_decimal ? choice("Decimal mark", "decimal", [[".", "point: 1.5"], [",", "comma: 1,5"]], view.options.decimal) : [],
        view.kind !== "images" ? [] : [
          view.size_is_free ? h("label", {}, "Side", side, "pixels") : h("span", { class: "faint" }, view.layout ?? ""),
          choice("Resizing", "resize", Object.entries(RESIZINGS), view.options.resize), choice("Normalizing", "normalize", Object.entries(RANGES), view.options.normalize)]),
      view.kind === "images" ? h("p", { class: "faint small" }, "Normalize as the model was trained. Most pretrained models for photos expect ImageNet's values.") : [],
      view.fault ? h("div", { class: "callout misfit" }, h("span", {}, view.fault)) : [],
      h("div", { class: "line" }, use, h("button", { onclick: () => ask("back", { stage: "data" }) }, "Other data")),
    ];
  }
  // It outlasts a redraw, so that a click right after typing is not lost.
  const use = h("button", { class: "primary", onclick: once(() => {
    const typed = body.querySelector("[aria-label='Held out']")?.value.trim().replace(",", ".");
    ask("use", typed === undefined ? {} : { holdout: typed ? Number(typed) : null }, "Reading…");
  }) }, "Use this data");

  watch(["state"], () => {
    const state = get("state");
    const line = (what, name, about, stage) => h("div", { class: "line chosen" }, h("b", {}, what), h("span", {}, name), h("span", { class: "note" }, about),
      h("button", { "aria-label": `Change the ${stage}`, onclick: () => ask("back", { stage }) }, "Change"));
    chosen.replaceChildren(state.model && state.stage !== "model" ? line("Model", ...state.model, "model") : "", state.stage === "ready" ? line("Data", state.data, "", "data") : "");
    title.textContent = { model: "First, choose a model", data: state.preview ? "Check the data" : "Next, choose the data" }[state.stage] ?? "";
    header.hidden = state.stage === "ready";
    back.hidden = !(state.stage === "model" ? state.model : state.data);
    use.disabled = Boolean(state.preview?.fault);
    body.replaceChildren(...(state.stage === "ready" ? [] : state.preview ? preview(state.preview) : browser(state)).flat());
  });
  return [chosen, header, body, notice(tools)];
});
