export default widget("ortlab-host ortlab-workbench", ({ get, send, watch, part }) => {
  const group = (name, label, pages) => {
    const element = tabs(label, pages, (title) => send("tab", { group: name, title }));
    watch(["_tabs"], () => element.select(get("_tabs")[name]));
    return element;
  };
  const body = h("div", { class: "ortlab-column" }, part("controls"), part("loss"),
    group("results", "Results", { Curves: [part("plot"), part("runs")], Results: part("results"), Try: part("try"), Save: part("save"), Health: part("health") }),
    h("div", { class: "ortlab-columns" },
      group("tools", "Tools", { Graph: part("graph"), "Fine-tune": part("tuner"), Extensions: part("extensions"), Code: part("code") }),
      h("div", { class: "ortlab-column" }, part("table"), h("div", { class: "ortlab-joined" }, part("picker"), part("finder")))));
  // While other data or another model is being chosen, only that shows, and the buttons of a run that goes on.
  watch(["_serials", "setup/state"], () => {
    body.hidden = !("controls" in get("_serials"));
    body.classList.toggle("set-aside", "setup" in get("_serials") && get("setup/state").stage !== "ready");
  });
  return [part("setup"), body];
});
