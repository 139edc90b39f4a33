// Shared by every widget. Text only ever enters the page as text nodes and attribute values.

const SVG_TAGS = new Set(["svg", "g", "path", "line", "rect", "circle", "text", "title"]);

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

// `build` gets { get, set, send, watch, onMessage, onCleanup } and returns the widget's elements.
function widget(className, build) {
  return {
    render({ model, el }) {
      const cleanups = [];
      const tools = {
        get: (name) => model.get(name),
        set: (name, value) => (model.set(name, value), model.save_changes()),
        send: (action, details = {}) => model.send({ action, ...details }),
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
      // The attribute keeps typed keys from reaching JupyterLab's own shortcuts.
      el.append(h("div", { class: `ortlab ${className}`, "data-lm-suppress-shortcuts": "true" }, build(tools), error));
      // JupyterLab takes Enter from the browser, which then does not commit the field.
      el.addEventListener("keydown", ({ key, target }) => {
        if (key === "Enter" && target.matches("input")) target.dispatchEvent(new Event("change"));
      });
      return () => cleanups.forEach((cleanup) => cleanup());
    },
  };
}
