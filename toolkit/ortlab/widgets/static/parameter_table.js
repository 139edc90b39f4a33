export default widget("ortlab-table", ({ get, send, watch }) => {
  let entries = [];
  const body = h("tbody");
  const totals = h("div", { class: "note end totals" });
  const breakable = (name) => name.split(/(?<=\.)/).flatMap((part) => [part, h("wbr")]);
  const filter = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", oninput: applyFilter });

  function applyFilter() {
    const wanted = filter.value.toLowerCase();
    for (const { name, row } of entries) row.hidden = !name.toLowerCase().includes(wanted);
  }

  function setShown(learn) {
    const names = entries.filter(({ row, locked }) => !row.hidden && !locked).map(({ name }) => name);
    send("set", { names, learn });
  }

  function showTicks() {
    const trainable = new Set(get("trainable"));
    for (const { name, tick } of entries) tick.checked = trainable.has(name);
    totals.textContent = get("totals");
  }

  watch(["rows"], () => {
    entries = get("rows").map(({ name, shape, size, locked }) => {
      const onchange = () => send("set", { names: [name], learn: tick.checked });
      const tick = h("input", { type: "checkbox", "aria-label": name, disabled: Boolean(locked), onchange });
      const row = h("tr", {},
        h("td", {}, h("label", {}, tick, h("span", { "aria-hidden": "true" }, breakable(name))), locked ? h("div", { class: "reason" }, locked) : ""),
        h("td", { class: "number" }, shape),
        h("td", { class: "number" }, size.toLocaleString("en")),
      );
      return { name, locked, tick, row };
    });
    body.replaceChildren(...entries.map(({ row }) => row));
    filter.hidden = entries.length <= 8;
    applyFilter();
    showTicks();
  });
  watch(["trainable", "totals", "error"], showTicks);

  return [
    h("header", {},
      h("h4", {}, "Parameters"), h("span", { class: "note" }), filter,
      h("button", { onclick: () => setShown(true) }, "All"),
      h("button", { onclick: () => setShown(false) }, "None"),
    ),
    h("div", { class: "rows" }, h("table", {}, body)),
    totals,
  ];
});
