const PIECE = 2 ** 21; // Bytes. Jupyter's server takes messages of up to 10 MB.
const STAGES = {
  start: ["Start with your data, or with a model", "A table (CSV, Excel, Parquet), a file of sentences, or a zip or folder with a folder of photos for each class. Or an ONNX file."],
  model: ["Choose a model", "An ONNX file, a model's folder, a session that you saved, or hf://org/name on the Hugging Face Hub."],
  data: ["Choose the data", "A table (CSV, Excel, Parquet), an .npz file, or a zip or folder with a folder of photos for each class."],
  check: ["Check the data"],
};

export default widget("ortlab-setup", (tools) => {
  const { model, get, watch, onMessage } = tools;
  const [chosen, shown, next, title, waiting] = [h("div"), h("div"), h("div"), h("h4"), []];
  const body = h("fieldset", {}, shown, next);
  const [activity, bar] = [h("span"), h("progress", { "aria-label": "Progress of the download" })];
  const busy = h("div", { class: "line busy", role: "status", hidden: true }, bar, activity);
  const back = h("button", { class: "plain", onclick: () => ask("back", { stage: "ready" }) }, "Cancel");
  const header = h("header", {}, title, h("span", { class: "note" }), back);

  function showBusy(text, share) {
    [busy.hidden, body.disabled, activity.textContent] = [!text, Boolean(text), text];
    if (share === undefined) bar.removeAttribute("value");
    else bar.value = share;
  }
  // Each message gets one answer. Until then the form takes no second order.
  function ask(action, details, doing = "", buffers = [], share = undefined) {
    showBusy(doing, share);
    model.send({ action, ...details }, undefined, buffers);
    return new Promise((resolve) => waiting.push(resolve));
  }
  onMessage(({ failed, activity: doing, done, total }) => {
    if (doing) return showBusy(total ? `${doing}: ${Math.round(done / 1e6)} of ${Math.round(total / 1e6)} MB` : `${doing}…`, total ? done / total : undefined);
    waiting.shift()?.(!failed);
    if (!waiting.length) showBusy("");
  });

  async function upload(file) {
    for (let at = 0; at === 0 || at < file.size; at += PIECE) {
      const details = { name: file.name, first: at === 0, last: at + PIECE >= file.size };
      const piece = await file.slice(at, at + PIECE).arrayBuffer();
      if (!(await ask("upload", details, details.last ? "Opening…" : "Uploading…", [piece], details.last ? undefined : at / file.size))) return;
    }
  }

  const entry = (name, about, onclick, more = []) => h("li", {}, h("button", { class: "entry", onclick: once(onclick) }, name), more, h("span", { class: "faint small" }, about));

  function browser({ stage, folder, variables, accept }) {
    const choose = (path) => ask("choose", { path }, "Opening…");
    const picker = h("input", { type: "file", accept, hidden: true, onchange: () => picker.files[0] && upload(picker.files[0]).then(() => (picker.value = "")) });
    const path = h("input", { type: "text", placeholder: "Or type a path", "aria-label": "Path", spellcheck: "false", onkeydown: ({ key }) => key === "Enter" && open() });
    const open = () => path.value.trim() && choose(path.value);
    const useFolder = (name, own, content) => (!content || stage === (content === "model" ? "data" : "model") ? []
      : h("button", { "aria-label": `Use the ${content} in ${name}`, onclick: once(() => choose(`./${own}`)) }, `Use its ${content}`));
    return [
      h("p", { class: "faint" }, STAGES[stage][1]),
      h("div", { class: "line" }, h("button", { class: "primary", onclick: () => picker.click() }, "Upload…"), picker,
        stage === "model" ? [] : h("button", { onclick: once(() => ask("example", {}, "Opening…")) }, stage === "start" ? "Try the digits example" : "Use the digits")),
      h("div", { class: "sources" },
        h("div", {}, h("div", { class: "faint small wraps" }, folder.path),
          h("ul", { "aria-label": "Files" }, folder.has_parent ? entry("..", "the folder above", () => ask("browse", { path: ".." })) : [],
            folder.rows.map(([name, own, size, content]) => size ? entry(name, size, () => choose(`./${own}`))
              : entry(`${name}/`, "", () => ask("browse", { path: `./${own}` }), useFolder(name, own, content))),
            folder.rows.length ? [] : h("li", { class: "faint empty" }, "No such file is in this folder."),
            folder.more ? h("li", { class: "faint" }, `and ${folder.more} more`) : [])),
        variables.length ? h("div", {}, h("div", { class: "faint small" }, "Variables in the notebook"),
          h("ul", { "aria-label": "Variables" }, variables.map(([name, about]) => entry(name, about, () => ask("variable", { name }, "Opening…"))))) : []),
      h("div", { class: "line" }, path, h("button", { onclick: open }, "Open"), h("button", { class: "plain", onclick: () => ask("browse", { path: "." }) }, "Refresh")),
    ];
  }

  function use(pretrained) {
    const holdout = body.querySelector("[aria-label='Held out']");
    ask("use", { ...(holdout && { holdout: typedNumber(holdout) }), pretrained }, pretrained ? "Opening the model…" : "Reading…");
  }
  function nextSteps({ hasModel, network, pretrained }) {
    const other = h("button", { onclick: () => ask("back", { stage: "data" }) }, "Other data");
    const go = (label, isPrimary = true) => h("button", { class: `go ${isPrimary ? "primary" : ""}`, onclick: once(() => use(null)) }, label);
    if (hasModel) return [h("div", { class: "line" }, go("Use this data"), other)];
    const name = h("input", { type: "text", placeholder: "Or a name on the Hub, or a folder", "aria-label": "Pretrained model", spellcheck: "false", onkeydown: ({ key }) => key === "Enter" && open() });
    const open = () => (name.value.trim() ? use(name.value) : name.focus());
    return [
      !pretrained.length ? [] : [h("h4", {}, "Next, choose a pretrained model"),
        h("ul", { "aria-label": "Pretrained models" }, pretrained.map(([address, label, megabytes, about], at) => h("li", {},
          h("button", { class: `go ${at ? "" : "primary"}`, title: address, onclick: once(() => use(address)) }, label), h("span", { class: "faint" }, `${megabytes} MB · ${about}`)))),
        h("div", { class: "line" }, name, h("button", { class: "go", onclick: once(open) }, "Use it"))],
      h("div", { class: "line" }, network ? go(pretrained.length ? "Make a model for the other columns" : "Make a model for this table", !pretrained.length) : [],
        h("button", { onclick: () => ask("back", { stage: "model" }) }, "Use a model file"), other),
    ];
  }

  let steps = "";
  watch(["state"], () => {
    const state = get("state");
    const line = (what, name, about, stage) => h("div", { class: "line chosen" }, h("b", {}, what), h("span", { class: "wraps" }, name, " ", h("span", { class: "faint" }, about)),
      h("button", { "aria-label": `Change the ${what.toLowerCase()}`, onclick: () => ask("back", { stage }, "Reading…") }, "Change"));
    chosen.replaceChildren(state.data && ["ready", "model"].includes(state.stage) ? line("Data", state.data, "", "check") : "",
      state.model && state.stage !== "model" ? line("Model", ...state.model, "new model") : "");
    title.textContent = STAGES[state.stage]?.[0] ?? "";
    [header.hidden, back.hidden] = [state.stage === "ready", !state.can_cancel];
    shown.replaceChildren(...(state.preview ? dataPreview(state.preview, Boolean(state.model), ask) : state.folder ? browser(state) : []).flat(2));
    // These buttons outlast a redraw, so that a click right after typing is not lost.
    const now = state.preview && { hasModel: Boolean(state.model), network: state.preview.makes_a_network, pretrained: state.pretrained };
    if (steps !== (steps = JSON.stringify(now))) next.replaceChildren(...(now ? nextSteps(now).flat(2) : []));
    for (const button of next.querySelectorAll(".go")) button.disabled = Boolean(state.preview.fault);
  });
  return [chosen, header, body, busy, notice(tools)];
});
