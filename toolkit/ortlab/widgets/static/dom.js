// Shared by every widget. Text only ever enters the page as text nodes and attribute values.

const SVG_TAGS = new Set(["svg", "g", "path", "line", "rect", "circle", "polyline", "text", "tspan", "title"]);

function h(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(3));
  return element;
}

function short(number) {
  const size = Math.abs(number);
  if (size && (size < 1e-3 || size >= 1e6)) return Number(number.toPrecision(3)).toExponential();
  return String(Number(number.toPrecision(size >= 1000 ? 6 : 3)));
}

const breakable = (name) => name.split(/(?<=[./])/).flatMap((part) => [part, h("wbr")]);

function download(name, content, type) {
  const href = URL.createObjectURL(new Blob([content], { type }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10_000);
}

// Chords such as Ctrl+S and Shift+Enter stay JupyterLab's, and an Escape that no control uses hands all keys back.
const isOwnKey = ({ key, ctrlKey, metaKey, shiftKey, altKey, defaultPrevented }) =>
  defaultPrevented || !(ctrlKey || metaKey || key === "Escape" || (key === "Enter" && (shiftKey || altKey)));

const OWN_PARTS = ".ortlab";

// JupyterLab heeds this attribute only on the focused element itself.
function shieldKeys(event) {
  if (event.target.closest?.(OWN_PARTS)) event.target.toggleAttribute("data-lm-suppress-shortcuts", isOwnKey(event));
}

// A click between the controls would leave the focus on the cell.
function takeFocus({ target }) {
  const part = target.closest?.(OWN_PARTS);
  if (!part || document.activeElement?.closest(OWN_PARTS) || !document.activeElement?.contains(part)) return;
  part.focus({ preventScroll: true, focusVisible: false });
}

// Every widget runs this file, and one listener of each kind serves them all.
for (const [name, listener] of Object.entries({ keydown: shieldKeys, pointerup: takeFocus })) {
  window.ortlabListeners ??= {};
  window.removeEventListener(name, window.ortlabListeners[name], true);
  window.addEventListener(name, (window.ortlabListeners[name] = listener), true);
}

// When a redraw removes or disables the focused control, its successor gets the focus, or else the widget.
// A control whose label changes names its successor by `data-focus`.
function keepFocus(root) {
  const identity = (element) => element.dataset.focus ?? element.getAttribute("aria-label") ?? element.textContent;
  const usable = (element) => root.contains(element) && !element.matches(":disabled") && element.getClientRects().length > 0;
  let last = null;
  root.addEventListener("focusin", ({ target }) => (last = target.closest(".ortlab") === root ? target : null));
  root.addEventListener("focusout", ({ target }) => queueMicrotask(() => last === target && usable(target) && (last = null)));
  const observer = new MutationObserver(() => {
    if (!last || last === root || usable(last)) return;
    const [lost, active] = [last, focused()];
    last = null;
    if (active !== lost && !active?.contains(root)) return; // The user has moved on.
    const successor = [...root.querySelectorAll(lost.localName)].find((each) => usable(each) && identity(each) === identity(lost));
    (successor ?? root).focus({ preventScroll: true });
  });
  observer.observe(root, { subtree: true, childList: true, attributeFilter: ["disabled", "hidden"] });
  return () => observer.disconnect();
}

// marimo draws a widget inside a shadow root, which hides the focused element from the document.
function focused() {
  let element = document.activeElement;
  while (element?.shadowRoot?.activeElement) element = element.shadowRoot.activeElement;
  return element;
}

// Puts a widget's latest picture into its output in the notebook, which the kernel cannot reach after a reload.
function storePicture(model) {
  const [key, bundle] = model.get("_stored_picture") ?? [];
  for (const { outputs } of (key && model.widget_manager?.context?.model?.cells) || []) {
    for (let at = 0; at < (outputs?.length ?? 0); at++) {
      const html = String(outputs.get(at).data["text/html"]);
      if (html.includes(`data-key="${key}"`) && html !== bundle["text/html"]) outputs.set(at, { output_type: "display_data", data: bundle, metadata: {} });
    }
  }
}

const PARTS = {}; // A host's views, by name. See host.py.

// What a part takes for a model of its own.
function modelOfPart(host, name) {
  const [key, wrappers] = [(trait) => `${name}/${trait}`, new Map()];
  const event = (own) => own.replace(/^change:/, `change:${name}/`);
  return {
    get: (trait) => host.get(key(trait)),
    set: (trait, value) => host.set(key(trait), value),
    save_changes: () => host.save_changes(),
    send: (content, callbacks, buffers) => host.send({ ...content, part: name }, callbacks, buffers),
    on(own, listener) {
      if (own === "msg:custom") wrappers.set(listener, (message, buffers) => message?.part === name && listener(message.content, buffers));
      host.on(event(own), wrappers.get(listener) ?? listener);
    },
    off: (own, listener) => host.off(event(own), wrappers.get(listener) ?? listener),
    get widget_manager() { return host.widget_manager; },
  };
}

// The element that shows a host's part. It is hidden while there is none.
function partOf({ model, watch, onCleanup }, name) {
  const el = h("div", { class: "part", "data-part": name });
  let [serial, cleanup] = [];
  function draw() {
    const now = model.get("_serials")[name];
    el.hidden = now === undefined;
    if (serial === (serial = now)) return;
    cleanup?.();
    el.replaceChildren();
    cleanup = el.hidden ? undefined : PARTS[name].render({ model: modelOfPart(model, name), el });
  }
  draw();
  // marimo announces each trait of an update as it sets it, so the part's own may not be there yet.
  watch(["_serials"], () => queueMicrotask(draw));
  onCleanup(() => cleanup?.());
  return el;
}

// `build` gets { model, el, get, set, send, watch, onMessage, onCleanup, part } and returns the widget's elements.
function widget(className, build) {
  return {
    render({ model, el }) {
      const cleanups = [];
      const tools = {
        model,
        el,
        get: (name) => model.get(name),
        set: (name, value) => (model.set(name, value), model.save_changes()),
        send: (action, details = {}) => model.send({ action, ...details }),
        part: (name) => partOf(tools, name),
        onCleanup: (cleanup) => cleanups.push(cleanup),
        onMessage(listener) {
          model.on("msg:custom", listener);
          cleanups.push(() => model.off("msg:custom", listener));
        },
        watch(names, update) {
          for (const name of names) {
            model.on(`change:${name}`, update);
            cleanups.push(() => model.off(`change:${name}`, update));
          }
          update();
        },
      };
      const error = h("div", { class: "error", role: "alert" });
      tools.watch(["error"], () => (error.textContent = model.get("error")));
      tools.watch(["_stored_picture"], () => storePicture(model));
      const question = h("div", { class: "callout", role: "alertdialog", "aria-label": "Question" });
      tools.watch(["_question"], () => {
        question.hidden = !model.get("_question");
        question.replaceChildren(...(question.hidden ? [] : [h("span", {}, model.get("_question")),
          h("button", { onclick: () => tools.send("agree") }, "Go on"), h("button", { onclick: () => tools.send("decline") }, "Cancel")]));
      });
      // It can hold the focus, so that keys after a click on any part of it do not act on the notebook.
      const root = h("div", { class: `ortlab ${className}`, tabindex: -1, style: "outline: none" }, build(tools), question, error);
      root.addEventListener("keydown", (event) => {
        if (event.target.closest(".ortlab") !== root) return; // A part has dealt with it.
        if (event.key === "Enter" && event.target.matches("input")) event.target.dispatchEvent(new Event("change"));
        if (isOwnKey(event)) event.stopPropagation();
        else if (event.key === "Escape" && !event.target.matches("[type=search]:not(:placeholder-shown)")) root.closest(".jp-Cell")?.focus();
      });
      cleanups.push(keepFocus(root));
      el.append(root);
      return () => cleanups.forEach((cleanup) => cleanup());
    },
  };
}
