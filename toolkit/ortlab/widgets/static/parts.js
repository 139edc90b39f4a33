// Small parts that several of the Workbench's views share.

const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

// Warnings, and other words that are no error.
function notice({ get, watch }) {
  const element = h("div", { class: "notice" });
  watch(["_notice"], () => (element.textContent = get("_notice")));
  return element;
}

// The second click of a double click is no second order.
const once = (action) => (event) => event.detail < 2 && action(event);

function fillSelect(select, options, chosen) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  if (select.dataset.options !== (select.dataset.options = JSON.stringify(pairs))) { // An open list stays open.
    select.replaceChildren(...pairs.map(([value, text]) => h("option", { value }, text)));
  }
  select.value = chosen ?? "";
  return select;
}

function gallery(samples) {
  const title = ({ index, loss }) => index !== undefined && `Sample ${index}, loss ${loss}`;
  if (samples.some(({ image }) => image)) {
    return h("div", { class: "gallery" }, samples.map((each) =>
      h("figure", { title: title(each) }, h("img", { src: each.image ?? false, alt: title(each) || "A sample" }), h("figcaption", {}, each.caption))));
  }
  return h("table", { class: "samples" }, samples.map((each) =>
    h("tr", { title: title(each) }, each.index === undefined ? [] : h("td", { class: "faint end" }, `#${each.index}`), h("th", {}, each.caption), h("td", {}, each.text))));
}

// Calls `update` with whether the widget's kernel has gone, now and whenever that changes.
function watchKernel({ model, el, onCleanup }, update) {
  const kernel = model.widget_manager?.kernel;
  const look = () => update(el.classList.contains("jupyter-widgets-disconnected") || Boolean(kernel?.isDisposed) || ["dead", "restarting", "autorestarting"].includes(kernel?.status));
  const observer = new MutationObserver(look);
  observer.observe(el, { attributeFilter: ["class"] });
  for (const signal of [kernel?.statusChanged, kernel?.disposed]) {
    signal?.connect(look);
    onCleanup(() => signal?.disconnect(look));
  }
  onCleanup(() => observer.disconnect());
  look();
}

// Earlier runs keep clear of the two colours of the present one.
const COLOURS = ["var(--accent)", "var(--second)", "#2e9d5b", "#d3445f", "#9c63d6", "#a1786a", "#d96cb5", "#8a8a8a", "#a8a523", "#17a9bb"];
const faintColour = (at) => COLOURS[2 + (at % (COLOURS.length - 2))];
