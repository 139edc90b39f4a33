const MOST_BYTES = 2 ** 23; // Of one message. A larger picture is scaled down in the page.
const PAUSE = 350; // Milliseconds after the last key.
const percentOf = (share) => `${(100 * share).toFixed(1)}%`;

async function smallEnough(file) {
  if (file.size <= MOST_BYTES) return file;
  const bitmap = await createImageBitmap(file, { resizeWidth: 1600, resizeQuality: "high" });
  const canvas = new OffscreenCanvas(bitmap.width, bitmap.height);
  canvas.getContext("2d").drawImage(bitmap, 0, 0);
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.95 });
}

export default widget("ortlab-try", (tools) => {
  const { model, get, send, watch, onCleanup } = tools;
  const [form, truth, answers, why] = [h("div", { class: "form" }), h("span", { class: "note wraps" }), h("div", { class: "sides", role: "status" }), h("div", { class: "why" })];
  const another = h("button", { onclick: () => (clearTimeout(timer), (hasTyped = false), send("another")) }, "Another sample from the data");
  const [seen, inputs, list] = [h("div", { class: "seen" }), new Map(), `ortlab-${Math.random().toString(36).slice(2)}`];
  let [timer, hasTyped] = [undefined, false];
  const soon = (action) => () => (clearTimeout(timer), (hasTyped = true), (timer = setTimeout(action, PAUSE)));
  onCleanup(() => clearTimeout(timer));

  const text = h("textarea", { rows: 2, maxlength: 5000, oninput: soon(() => send("text", { text: text.value })) });
  const sendRow = soon(() => send("row", { row: Object.fromEntries([...inputs].map(([name, input]) => [name, input.value])) }));
  const sendPicture = async (file) => file && model.send({ action: "picture" }, undefined, [await (await smallEnough(file).catch(() => file.slice(0, 0))).arrayBuffer()]);
  const picker = h("input", { type: "file", accept: "image/*", hidden: true, onchange: () => sendPicture(picker.files[0]).then(() => (picker.value = "")) });
  // JupyterLab would take a dropped file for the notebook.
  const own = (action) => (event) => (event.preventDefault(), event.stopPropagation(), action?.(event));
  const drop = h("div", { class: "drop", ondragenter: own(), ondragover: own(), ondrop: own(({ dataTransfer }) => sendPicture(dataTransfer.files[0])) },
    h("span", { class: "faint" }, "Drop a picture here, or"), h("button", { onclick: () => picker.click() }, "Choose a picture…"), picker);

  watch(["form"], () => {
    const { kind, fields, has_samples } = get("form");
    another.hidden = !has_samples;
    text.ariaLabel = kind === "prompt" ? "Prompt" : "Your text";
    text.placeholder = kind === "prompt" ? "Type the beginning of a text" : "Type a sentence";
    inputs.clear();
    const field = ({ name, options, usual }, at) => {
      inputs.set(name, h("input", { type: "text", value: usual, placeholder: "missing", list: options.length > 0 && `${list}-${at}`, spellcheck: "false", oninput: sendRow }));
      return h("label", {}, h("span", {}, name), inputs.get(name), options.length ? h("datalist", { id: `${list}-${at}` }, options.map((value) => h("option", { value }))) : []);
    };
    form.replaceChildren(seen, { text, prompt: text, picture: drop, row: h("div", { class: "fields" }, fields.map(field)) }[kind] ?? "");
  });
  watch(["sample"], () => {
    const sample = hasTyped ? {} : get("sample"); // The first sample may arrive after the user has begun.
    const isTyped = ["text", "prompt"].includes(get("form").kind);
    if (isTyped && "text" in sample) text.value = sample.text;
    if (sample.row) for (const [name, input] of inputs) input.value = sample.row[name] ?? "";
    seen.replaceChildren(sample.image ? h("img", { src: sample.image, alt: "The sample" }) : isTyped ? "" : sample.text ?? "");
    truth.textContent = "truth" in sample ? `The data says: ${sample.truth}` : "";
  });
  const bar = ([label, score]) => h("div", { class: "score" }, h("span", { title: label }, label), h("span", { class: "bar" }, h("span", { style: `width: ${100 * score}%` })), h("span", { class: "end" }, percentOf(score)));
  watch(["state"], () => answers.replaceChildren(...(get("state").answers ?? []).map(({ title, classes, value, text: more }) =>
    h("section", { "data-side": title.startsWith("Before") ? "before" : "now" }, h("b", {}, title),
      classes ? classes.map(bar) : h("p", { class: value ? "value" : "continued" }, value ?? more)))));
  watch(["explanation"], () => {
    const { html, why_not } = get("explanation");
    why.replaceChildren(html ? h("b", {}, "What mattered") : h("span", { class: "faint small" }, why_not ?? ""));
    if (html) why.insertAdjacentHTML("beforeend", html); // The kernel has escaped all text in it.
  });
  return [form, h("header", {}, another, truth, measuring(tools, () => get("state").answers)), answers, why];
});
