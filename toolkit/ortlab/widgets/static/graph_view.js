const KEYS = "Arrows move and open, Space ticks, + and − zoom, 0 fits, Shift and arrows pan, / searches";

export default widget("ortlab-graph-view", ({ get, send, watch, onMessage, onCleanup }) => {
  const parse = (text) => new DOMParser().parseFromString(text, "image/svg+xml").documentElement;
  const box = (key) => stage.querySelector(`[data-key="${key}"]`);
  const stage = h("div", { class: "stage", tabindex: 0, role: "application", "aria-label": `Graph. ${KEYS}`, onclick: click, ondblclick: click, onkeydown: press });
  const [view, panel, legend] = [viewport(stage), h("aside", { "aria-label": "Details", "aria-live": "polite" }), h("div", { class: "legend" })];
  let [anchor, shownKey, form] = [null, null, null];

  function open(key) {
    anchor = { key, ...box(key).getBoundingClientRect().toJSON() };
    send("open", { key });
  }

  function click(event) {
    if (view.dragged()) return;
    const [control, own] = [event.target.closest(".tick, .door"), event.target.closest("[data-key]")];
    const key = own ? Number(own.dataset.key) : null;
    if (event.type === "dblclick") return !control && own?.querySelector(".door") && open(key);
    if (control?.matches(".tick")) send("toggle", { key });
    else if (control) open(key);
    else send("select", { key });
  }

  function press(event) {
    const current = box(get("_details").key);
    const key = Number(current?.dataset.key);
    const step = (by) => {
      const place = (element) => element.getBoundingClientRect();
      const all = [...stage.querySelectorAll("[data-key]")].sort((a, b) => place(a).top - place(b).top || place(a).left - place(b).left);
      const next = all[current ? all.indexOf(current) + by : 0];
      if (next) send("select", { key: Number(next.dataset.key) });
    };
    const actions = event.shiftKey && event.key.startsWith("Arrow")
      ? { ArrowUp: () => view.pan(0, 60), ArrowDown: () => view.pan(0, -60), ArrowLeft: () => view.pan(60, 0), ArrowRight: () => view.pan(-60, 0) }
      : {
        ArrowDown: () => step(1), ArrowUp: () => step(-1),
        ArrowRight: () => current?.matches(".scope") && open(key),
        ArrowLeft: () => current?.matches(".frame") && open(key),
        Enter: () => current?.matches(".scope, .frame") && open(key),
        " ": () => current?.querySelector(".tick") && send("toggle", { key }),
        "+": () => view.zoom(1.25), "=": () => view.zoom(1.25), "-": () => view.zoom(0.8), 0: () => view.fit(),
        "/": () => search.focus(), Escape: () => send("select", { key: null }),
      };
    if (event.ctrlKey || event.metaKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    event.stopPropagation();
    actions[event.key]();
  }

  const results = h("div", { class: "results", role: "listbox", hidden: true });
  const search = h("input", { type: "search", placeholder: "Search", "aria-label": "Search the graph", spellcheck: "false",
    oninput: () => send("search", { text: search.value }), onfocus: () => (results.hidden = !search.value), onblur: () => (results.hidden = true),
    onkeydown({ key }) {
      const options = [...results.querySelectorAll("[role=option]")];
      const at = options.findIndex((option) => option.ariaSelected === "true");
      const next = options[{ ArrowDown: at + 1, ArrowUp: at - 1 }[key]];
      if (next) options.forEach((option) => (option.ariaSelected = option === next));
      next?.scrollIntoView({ block: "nearest" });
      if (key === "Enter") options[at]?.dispatchEvent(new Event("mousedown"));
    } });

  onMessage(({ found, count, text, export: picture }) => {
    if (picture) return asked && download("graph.svg", picture, "image/svg+xml"), (asked = false);
    if (text !== search.value) return;
    const choose = (key) => (event) => (event.preventDefault(), send("select", { key }), stage.focus({ preventScroll: true }));
    results.replaceChildren(
      ...found.map(([key, name, kind], at) =>
        h("div", { role: "option", class: "pair", "aria-selected": String(!at), onmousedown: choose(key) }, h("span", {}, name), h("span", { class: "faint" }, kind))),
      h("div", { class: "faint small" }, count ? `${count.toLocaleString("en")} found` : "Nothing found"));
    results.hidden = !text || document.activeElement !== search;
  });

  let asked = false; // Every page that shows this view gets the answer.
  const set = (name) => (event) => send("switch", { name, value: event.target.type === "checkbox" ? event.target.checked : event.target.value });
  const overlays = { "": "No overlay", parameters: "Weights", gradients: "Gradient norm", time: "Time", own: "Own numbers" };
  const overlay = h("select", { "aria-label": "Overlay", onchange: set("overlay") }, Object.entries(overlays).map(([value, text]) => h("option", { value }, text)));
  const [training, shapes] = ["training", "shape_nodes"].map((name) => h("input", { type: "checkbox", onchange: set(name) }));

  function drawTags() {
    stage.querySelector(".overlay")?.remove();
    if (get("_tags")) stage.firstElementChild.append(parse(get("_tags")).firstElementChild);
    const waiting = get("_switches").overlay === "gradients" && !stage.querySelector(".overlay > g");
    const keys = get("_switches").training
      ? [["kept", "kept for the backward pass"], ["backward", "gradients"]] : [["flow", "a gradient flows back"]];
    legend.replaceChildren(...keys.map(([kind, text]) => h("span", { class: `key ${kind}` }, text)),
      h("span", { class: "end" }, waiting ? "Norms show after the next step" : "☑ learns  ⊟ partly  ☐ frozen  ☒ blocked"));
  }

  function drawSelection() {
    const details = get("_details");
    const moved = details.key !== shownKey;
    shownKey = box(details.key) ? details.key : null; // Its box may come with the next picture.
    panel.hidden = details.key === undefined;
    panel.replaceChildren(...(panel.hidden ? [] : detailsOf(details, send)));
    if (moved) panel.scrollTop = 0;
    stage.querySelector(".selected")?.classList.remove("selected");
    box(details.key)?.classList.add("selected");
    if (moved && box(details.key)) requestAnimationFrame(() => box(shownKey) && view.reveal(box(shownKey)));
  }

  watch(["svg"], () => {
    stage.replaceChildren(parse(get("svg")));
    const height = Number(stage.firstElementChild.getAttribute("height"));
    if (height > Number(stage.dataset.tallest ?? 0)) {
      stage.dataset.tallest = height;
      stage.parentElement?.style.setProperty("--height", `${height + 16}px`);
    }
    const now = JSON.stringify([get("_switches").training, get("_switches").shape_nodes]);
    if (now !== form) view.forget();
    form = now;
    view.settle();
    const opened = anchor && box(anchor.key);
    if (opened && view.touched()) { // The scope stays under the pointer.
      const { top, left, width } = opened.getBoundingClientRect();
      view.pan(anchor.left + anchor.width / 2 - left - width / 2, anchor.top - top);
    }
    if (opened) view.reveal(opened);
    anchor = null;
    drawTags();
    drawSelection();
  });
  watch(["_tags"], drawTags);
  watch(["_details"], drawSelection);
  watch(["_switches", "error"], () => {
    const switches = get("_switches");
    overlay.lastChild.hidden = switches.overlay !== "own";
    [overlay.value, training.checked, shapes.checked] = [switches.overlay, switches.training, switches.shape_nodes];
    drawTags();
  });

  const observer = new ResizeObserver(() => view.settle());
  observer.observe(stage);
  onCleanup(() => observer.disconnect());
  const button = (label, text, onclick) => h("button", { "aria-label": label, title: label, onclick }, text);
  return [
    h("header", {},
      h("div", { class: "search" }, search, results), overlay,
      h("label", {}, training, "training graph"), h("label", {}, shapes, "shape nodes"), h("span", { class: "note" }),
      h("div", { class: "buttons" },
        button("Zoom out", "−", () => view.zoom(0.8)), button("Zoom in", "+", () => view.zoom(1.25)), button("Fit", "Fit", () => view.fit()),
        button("Export SVG", "SVG", () => ((asked = true), send("export")))),
    ),
    h("div", { class: "main", style: `--height: ${Number(stage.dataset.tallest) + 16}px` }, stage, panel),
    legend,
  ];
});
