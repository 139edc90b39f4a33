export default widget("ortlab-graph-view", ({ get, send, watch }) => {
  let zoom = null; // null fits the width.

  function act(event) {
    const target = event.target.closest("[data-toggle], [data-open]");
    if (!target || (event.type === "keydown" && ![" ", "Enter"].includes(event.key))) return;
    event.preventDefault();
    const { toggle, open } = target.dataset;
    send(toggle ? "toggle" : "open", { key: Number(toggle ?? open) });
  }

  const canvas = h("div", { class: "canvas", onclick: act, onkeydown: act });

  function resize() {
    const svg = canvas.firstElementChild;
    const width = Number(svg.getAttribute("width"));
    svg.style.width = zoom ? `${width * zoom}px` : `clamp(${width * 0.6}px, 100%, ${width}px)`;
  }

  function zoomBy(factor) {
    const svg = canvas.firstElementChild;
    const now = svg.getBoundingClientRect().width / Number(svg.getAttribute("width"));
    zoom = Math.min(Math.max(now * factor, 0.1), 3);
    resize();
  }

  watch(["svg"], () => {
    const focused = canvas.contains(document.activeElement) ? document.activeElement.dataset : {};
    canvas.replaceChildren(new DOMParser().parseFromString(get("svg"), "image/svg+xml").documentElement);
    resize();
    for (const [name, key] of Object.entries(focused)) {
      canvas.querySelector(`[data-${name}="${key}"]`)?.focus({ preventScroll: true });
    }
  });

  return [
    h("header", {},
      h("h4", {}, "Graph"),
      h("span", { class: "note" }, "Ticked layers learn"),
      h("button", { "aria-label": "Zoom out", onclick: () => zoomBy(0.8) }, "−"),
      h("button", { "aria-label": "Zoom in", onclick: () => zoomBy(1.25) }, "+"),
    ),
    canvas,
  ];
});
