// Small parts that several of the Workbench's views share.

const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

// Warnings, and other words that are no error.
function notice({ get, watch }) {
  const element = h("div", { class: "notice" });
  watch(["_notice"], () => (element.textContent = get("_notice")));
  return element;
}

// Says why a view that measures is still empty. A click on its tab reaches Python only when no cell runs.
function measuring({ get, watch }, hasResult) {
  const element = h("span", { class: "faint" });
  watch(["measuring", "state", "error"], () => (element.textContent = get("measuring") ? "Measuring…"
    : hasResult() || get("error") ? "" : "Waiting for the kernel. This shows once no cell is running."));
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

// `pages` has an element for each title. `choose(title)` reports a click, and `.select(title)` makes one from outside.
function tabs(label, pages, choose) {
  const titles = Object.keys(pages);
  const buttons = titles.map((title, at) => h("button", { role: "tab", onclick: () => pick(at), onkeydown(event) {
    const next = { ArrowRight: at + 1, ArrowLeft: at - 1, Home: 0, End: -1 }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    pick((next + titles.length) % titles.length);
  } }, title));
  const panels = titles.map((title) => h("div", { role: "tabpanel", "aria-label": `${title} tab` }, pages[title]));
  const select = (chosen) => titles.forEach((title, at) => {
    buttons[at].setAttribute("aria-selected", title === chosen);
    [buttons[at].tabIndex, panels[at].hidden] = [title === chosen ? 0 : -1, title !== chosen];
  });
  const pick = (at) => (select(titles[at]), buttons[at].focus(), choose(titles[at]));
  return Object.assign(h("div", { class: "ortlab-tabs" }, h("div", { role: "tablist", "aria-label": label }, buttons), panels), { select });
}

// Calls `update` with whether the widget's kernel has gone, now and whenever that changes.
function watchKernel({ model, el, onCleanup }, update) {
  const kernel = model.widget_manager?.kernel;
  const outermost = () => el.closest(".ortlab-host")?.parentElement ?? el;
  const look = () => update(outermost().classList.contains("jupyter-widgets-disconnected") || Boolean(kernel?.isDisposed) || ["dead", "restarting", "autorestarting"].includes(kernel?.status));
  const observer = new MutationObserver(look);
  queueMicrotask(() => observer.observe(outermost(), { attributeFilter: ["class"] })); // A part is not in its host yet.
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
