const [MOST_AT_FIRST, MOST_DRAWN] = [24, 400];

// A tree of the dotted names. A scope with one child is that child, under a longer title.
function treeOf(rows) {
  const root = { path: "", children: new Map() };
  rows.forEach((row, at) => {
    let scope = root;
    const parts = row.name.split(".");
    for (const part of parts.slice(0, Math.min(parts.length - 1, 24))) {
      if (!scope.children.has(part)) scope.children.set(part, { path: `${scope.path}${part}.`, children: new Map() });
      scope = scope.children.get(part);
    }
    scope.children.set(at, { path: row.name, row: { ...row, at } });
  });
  const tidy = (entry, above) => {
    if (entry.row) return { ...entry, title: entry.path.slice(above.length), rows: [entry.row] };
    if (entry !== root && entry.children.size === 1) return tidy([...entry.children.values()][0], above);
    const children = [...entry.children.values()].map((child) => tidy(child, entry.path));
    return { path: entry.path, title: entry.path.slice(above.length, -1), children, rows: children.flatMap((child) => child.rows) };
  };
  return tidy(root, "");
}

export default widget("ortlab-table", ({ get, send, watch }) => {
  let [root, lines, trainable, atFirst] = [null, [], new Set(), new Set()];
  const chosen = new Map();
  const [body, totals] = [h("tbody"), h("div", { class: "note end totals" })];
  const filter = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", oninput: draw });
  const matching = (entry) => entry.rows.filter(({ name }) => name.toLowerCase().includes(filter.value.toLowerCase()));
  const set = (rows, learn) => send("set", { names: rows.filter(({ locked }) => !locked).map(({ name }) => name), learn });
  const sum = (rows) => rows.reduce((total, { size, buffer }) => total + (buffer ? 0 : size), 0);

  function line(entry, rows, depth, isOpen) {
    const name = entry.row ? entry.path : `${entry.path}*`;
    const free = rows.filter(({ locked }) => !locked);
    const tick = h("input", { type: "checkbox", "aria-label": name, disabled: !free.length, onchange: () => set(rows, tick.checked) });
    const flip = () => (chosen.set(entry.path, !isOpen), draw(), lines.find((other) => other.path === entry.path)?.door.focus());
    const door = entry.row ? h("span", { class: "door" })
      : h("button", { class: "door plain", "aria-label": `${isOpen ? "Close" : "Open"} ${name}`, "aria-expanded": String(isOpen), onclick: flip }, isOpen ? "▾" : "▸");
    const [count, norm, ratio] = ["", "live", "live"].map((kind) => h("td", { class: `number ${kind}` }));
    const element = h("tr", {},
      h("td", { style: `padding-left: ${depth * 14}px` },
        h("div", { class: "entry" }, door, h("label", { title: name }, tick, h("span", { "aria-hidden": "true" }, breakable(entry.title)))),
        entry.row?.locked ? h("div", { class: "reason" }, entry.row.locked) : ""),
      h("td", { class: "number shape" }, entry.row?.shape ?? ""), count, norm, ratio);
    return { path: entry.path, row: entry.row, rows, free, tick, door, count, norm, ratio, element };
  }

  function draw() {
    let hidden = 0;
    const visit = (scope, depth) => scope.children.forEach((entry) => {
      const rows = filter.value ? matching(entry) : entry.rows;
      const isOpen = !entry.row && (chosen.get(entry.path) ?? (Boolean(filter.value) || atFirst.has(entry.path)));
      if (!rows.length) return;
      if (lines.length >= MOST_DRAWN) return void (hidden += rows.length);
      lines.push(line(entry, rows, depth, isOpen));
      if (isOpen) visit(entry, depth + 1);
    });
    lines = [];
    visit(root, 0);
    body.replaceChildren(...lines.map(({ element }) => element),
      hidden ? h("tr", {}, h("td", { class: "faint", colspan: 5 }, `and ${hidden.toLocaleString("en")} more, which the filter finds`)) : "");
    showTicks();
  }

  function showTicks() {
    trainable = new Set(get("trainable"));
    for (const { row, rows, free, tick, count } of lines) {
      const learning = free.filter(({ name }) => trainable.has(name));
      tick.checked = learning.length > 0 && learning.length === free.length;
      tick.indeterminate = learning.length > 0 && !tick.checked;
      const whole = (row?.size ?? sum(rows)).toLocaleString("en");
      count.textContent = tick.indeterminate ? `${sum(learning).toLocaleString("en")} of ${whole}` : whole;
    }
    totals.textContent = get("totals");
    showReadings();
  }

  function showReadings() {
    const readings = get("_norms");
    table.classList.toggle("measured", readings.length > 0);
    for (const { free, norm, ratio } of lines) {
      const own = free.filter(({ name, at }) => trainable.has(name) && readings[at]).map(({ at }) => readings[at]);
      const [gradient, update, weight] = [0, 1, 2].map((at) => Math.sqrt(own.reduce((total, each) => total + each[at] ** 2, 0)));
      norm.textContent = own.length ? short(Number(gradient.toPrecision(2))) : "";
      ratio.textContent = weight ? (update / weight).toExponential(1) : "";
    }
  }

  const heading = (text, kind, title = false) => h("th", { class: kind, title }, text);
  const table = h("table", {},
    h("thead", {}, h("tr", {}, heading("Name", ""), heading("Shape", "number shape"), heading("Size", "number"),
      heading("Gradient", "number live", "The norm of the gradient"), heading("Update", "number live", "The norm of an update over that of the weight. About 1e-3 is usual."))),
    body);
  const presets = { "": "Preset…", head: "Head", biases: "Biases", norms: "Norms", blocks: "Last blocks" };
  const applyPreset = () => preset.value && send("preset", { name: preset.value, blocks: Number(blocks.value) });
  const blocks = h("input", { type: "number", min: 1, value: 1, hidden: true, "aria-label": "Number of blocks", onchange: applyPreset });
  const preset = h("select", { "aria-label": "Preset", onchange() {
    applyPreset();
    blocks.hidden = preset.value !== "blocks";
    if (blocks.hidden) preset.value = "";
  } }, Object.entries(presets).map(([value, text]) => h("option", { value }, text)));

  watch(["rows"], () => {
    root = treeOf(get("rows"));
    atFirst = new Set();
    for (let [level, shown] = [root.children, root.children.length]; level.length; ) {
      const scopes = level.filter((entry) => !entry.row);
      level = scopes.flatMap((scope) => scope.children);
      if ((shown += level.length) > MOST_AT_FIRST) break;
      scopes.forEach(({ path }) => atFirst.add(path));
    }
    filter.hidden = root.rows.length <= 8;
    draw();
  });
  watch(["trainable", "totals", "error"], showTicks);
  watch(["_norms"], showReadings);

  return [
    h("header", {},
      h("h4", {}, "Parameters"), h("span", { class: "note" }), filter,
      h("button", { onclick: () => set(matching(root), true) }, "All"),
      h("button", { onclick: () => set(matching(root), false) }, "None"),
      preset, blocks,
    ),
    h("div", { class: "rows" }, table),
    totals,
  ];
});
