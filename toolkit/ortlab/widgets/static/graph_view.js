const KEYS = [
  ["↑ ↓", "select"], ["→ ← Enter", "open, close"], ["Space", "freeze, unfreeze"], ["Ctrl + Z", "undo that"], ["/", "search"],
  ["+ − 0", "zoom, fit"], ["Shift + arrows", "pan"], ["Ctrl + wheel", "zoom"], ["Esc", "deselect, then leave"],
];
const OVERLAYS = {
  "": "No overlay", kinds: "Kind of operator", parameters: "Weights", gradients: "Gradient norm", moved: "Moved by training", time: "Time", own: "Own numbers",
};
// Milliseconds after a click: for which a scope's details wait, and in which a second click may still come.
const [QUICK_DOUBLE_CLICK, SLOW_DOUBLE_CLICK] = [280, 600];

export default widget("ortlab-graph-view", (tools) => {
  const { get, watch, onMessage, onCleanup } = tools;
  const { ask, busy } = tickets(tools);
  // The selection is the page's own until the kernel has caught up, so that the next key acts on what is seen.
  let [wish, asked] = [null, null];
  const selectedKey = () => (wish ? wish.details.key : get("_details").key);
  function sendWish() {
    if (asked || !wish) return;
    asked = wish;
    ask(wish.action, wish.details, () => {
      [wish, asked] = [wish === asked ? null : wish, null];
      wish ? sendWish() : drawSelection();
    });
  }
  function send(action, details = {}) {
    if (!action.startsWith("select")) return ask(action, details);
    wish = { action, details };
    highlight([box(details.key)]);
    sendWish();
  }
  const parse = (text) => new DOMParser().parseFromString(text, "image/svg+xml").documentElement;
  const box = (key) => stage.querySelector(`[data-key="${key}"]`);
  const label = `Graph. ${KEYS.map((each) => each.join(": ")).join(". ")}`;
  const stage = h("div", { class: "stage", tabindex: 0, role: "application", "aria-label": label, onclick: click, onkeydown: press });
  const [view, legend] = [viewport(stage), h("div", { class: "legend" })];
  const panel = h("aside", { "aria-label": "Details", "aria-live": "polite", hidden: true });
  const main = h("div", { class: "main" }, stage, panel);
  let [anchor, shown, form, firstClick, waiting, tallest] = [null, null, null, null, null, 0];

  function open(key) {
    anchor = { key, ...box(key).getBoundingClientRect().toJSON() };
    send("open", { key });
  }

  function highlight(elements) {
    stage.querySelectorAll(".selected").forEach((element) => element.classList.remove("selected"));
    elements.forEach((element) => element?.classList.add("selected"));
  }

  const stopWaiting = () => (clearTimeout(waiting), (waiting = null));

  function click({ target, detail }) {
    if (view.dragged()) return;
    stopWaiting();
    const [control, own, edge, badge] = [".tick, .door", "[data-key]", "[data-tensors]", "[data-leads-to]"].map((each) => target.closest(each));
    const key = own ? Number(own.dataset.key) : null;
    const ticks = control?.matches(".tick");
    // A second click means what the first one hit, even if the picture has changed under it.
    if (detail > 1 && firstClick && !(ticks && firstClick.ticks && firstClick.key === key)) {
      if (detail === 2 && firstClick.opens && box(firstClick.key)) open(firstClick.key), drawSelection();
      return;
    }
    firstClick = { key, ticks, until: performance.now() + SLOW_DOUBLE_CLICK, opens: !control && Boolean(own?.querySelector(".door")) };
    if (ticks) send("toggle", { key });
    else if (control) open(key);
    else if (badge) send("select", { key: Number(badge.dataset.leadsTo) });
    else if (edge) view.hold(), send("select_tensor", { keys: edge.dataset.tensors.split(" ").map(Number) });
    else if (firstClick.opens) highlight([own]), (waiting = setTimeout(() => (stopWaiting(), view.hold(), send("select", { key })), QUICK_DOUBLE_CLICK));
    else own && view.hold(), send("select", { key });
  }

  const secondClickDue = () => Math.max((firstClick?.opens ? firstClick.until : 0) - performance.now(), 0);
  panel.addEventListener("click", (event) => { // The details may have opened between the two clicks.
    if (event.detail !== 2 || !secondClickDue()) return;
    event.preventDefault();
    event.stopPropagation();
    click(event);
  }, true);

  function press(event) {
    const current = box(waiting ? firstClick.key : selectedKey());
    const key = Number(current?.dataset.key);
    const step = (by) => {
      const place = (element) => element.getBoundingClientRect();
      const all = [...stage.querySelectorAll("[data-key]")].sort((a, b) => place(a).top - place(b).top || place(a).left - place(b).left);
      const next = all[current ? all.indexOf(current) + by : 0];
      if (!next) return;
      stopWaiting();
      send("select", { key: Number(next.dataset.key) });
      view.reveal(next);
    };
    const actions = event.shiftKey && event.key.startsWith("Arrow")
      ? { ArrowUp: () => view.pan(0, 60), ArrowDown: () => view.pan(0, -60), ArrowLeft: () => view.pan(60, 0), ArrowRight: () => view.pan(-60, 0) }
      : {
        ArrowDown: () => step(1), ArrowUp: () => step(-1),
        ArrowRight: () => current?.matches(".scope") && open(key),
        ArrowLeft: () => current?.matches(".frame") && open(key),
        " ": () => current?.querySelector(".tick") && send("toggle", { key }),
        "+": () => view.zoom(1.25), "=": () => view.zoom(1.25), "-": () => view.zoom(0.8), 0: () => view.fit(),
        "/": () => search.input.focus(), "?": toggleKeys,
        ...(event.shiftKey ? {} : { Enter: () => current?.matches(".scope, .frame") && open(key) }),
        ...(panel.hidden && !current ? {} : { Escape: () => send("select", { key: null }) }),
      };
    if ((event.ctrlKey || event.metaKey) && event.key === "z") return event.preventDefault(), send("undo");
    if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  }

  const search = searchField(tools, (key) => (send("select", { key }), stage.focus({ preventScroll: true })));
  const requests = new Set();
  function exportFile(form, tensor = null) {
    const request = Math.random();
    requests.add(request);
    send("export", { form, request, tensor });
  }
  onMessage(({ file, request }, buffers) => requests.delete(request) && download(file, buffers[0], "application/octet-stream"));

  const set = (name) => (event) => send("switch", { name, value: event.target.type === "checkbox" ? event.target.checked : event.target.value });
  const overlay = h("select", { "aria-label": "Overlay", onchange: set("overlay") }, Object.entries(OVERLAYS).map(([value, text]) => h("option", { value }, text)));
  const [training, shapes, flat] = ["training", "shape_nodes", "flat"].map((name) => h("input", { type: "checkbox", onchange: set(name) }));
  const keys = h("div", { class: "keys faint small", hidden: true }, KEYS.map(([key, action]) => h("span", {}, h("kbd", {}, key), ` ${action}`)));
  const toggleKeys = () => (keysButton.ariaExpanded = String(!(keys.hidden = !keys.hidden)));

  function drawTags() {
    stage.querySelector(".overlay")?.remove();
    if (get("_tags")) stage.firstElementChild.append(parse(get("_tags")));
  }

  function drawSelection() {
    if (wish) return highlight([box(wish.details.key)]);
    const details = get("_details");
    const subject = JSON.stringify([details.key, details.tensor, details.model]);
    const chosen = details.keys?.map(box) ?? [...stage.querySelectorAll(`[data-tensors~="${details.tensor}"]`)];
    const moved = subject !== shown;
    const expanded = moved ? [] : [...panel.querySelectorAll("details")].map((each) => each.open);
    shown = details.keys && !chosen[0] ? null : subject; // Its box may come with the next picture.
    panel.hidden = details.title === undefined;
    panel.replaceChildren(...(panel.hidden ? [] : detailsOf(details, send, exportFile)));
    panel.querySelectorAll("details").forEach((each, at) => (each.open = Boolean(expanded[at])));
    highlight(chosen);
    if (!moved) return;
    panel.scrollTop = 0;
    setTimeout(() => {
      if (subject !== shown) return;
      const element = stage.querySelector(".selected");
      if (element) view.reveal(element);
      // On a narrow page the details lie below the picture.
      const below = !panel.hidden && panel.offsetTop > stage.offsetTop;
      if (below && main.parentElement.contains(focused())) main.scrollIntoView({ block: "nearest" });
    }, secondClickDue() + 20);
  }

  watch(["svg"], () => {
    stage.replaceChildren(parse(get("svg")));
    tallest = Math.max(tallest, Number(stage.firstElementChild.getAttribute("height")));
    main.style.setProperty("--height", `${tallest + 16}px`);
    const now = JSON.stringify(["training", "shape_nodes", "flat"].map((name) => get("_switches")[name]));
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
  watch(["_legend"], () => legend.replaceChildren(
    ...get("_legend").map(([swatch, meaning]) => h("span", { class: swatch ? false : "whole" }, swatch ? parse(swatch) : "", meaning))));
  watch(["_switches", "error"], () => {
    const switches = get("_switches");
    overlay.lastChild.hidden = !switches.has_own;
    [overlay.value, training.checked, shapes.checked, flat.checked] = [switches.overlay, switches.training, switches.shape_nodes, switches.flat];
  });

  const observer = new ResizeObserver(() => view.settle());
  observer.observe(stage);
  onCleanup(() => (observer.disconnect(), clearTimeout(waiting)));
  const button = (label, text, onclick) => h("button", { "aria-label": label, title: label, onclick }, text);
  const openAll = (opened) => () => (view.forget(), send("open_all", { opened }));
  const keysButton = button("Keys", "Keys", toggleKeys);
  return [
    h("header", {},
      search.element, overlay, h("label", {}, training, "training graph"), h("label", { title: "The nodes that only compute shapes, prepare weights or quantize" }, shapes, "shape nodes"), h("label", {}, flat, "flat"),
      h("span", { class: "note" }), button("The model's properties", "Model", () => send("properties"))),
    main,
    h("div", { class: "tools" },
      h("div", { class: "buttons" }, button("Zoom out", "−", () => view.zoom(0.8)), button("Zoom in", "+", () => view.zoom(1.25)), button("Fit", "Fit", () => view.fit())),
      h("div", { class: "buttons" }, button("Expand all", "Expand all", openAll(true)), button("Collapse all", "Collapse all", openAll(false))),
      busy,
      h("div", { class: "buttons last" }, button("Export SVG", "SVG", () => exportFile("svg")), button("Export PNG", "PNG", () => exportFile("png")), keysButton)),
    keys,
    legend,
  ];
});
