const [MOST_AT_FIRST, MOST_DRAWN] = [24, 400];

// A tree of the graph's modules; or, for a weight that lies in none, of its dotted name. A tied weight is in
// each of its modules. A scope with one child is that child, under a longer title.
function treeOf(rows) {
  const root = { path: "", children: new Map() };
  rows.forEach((given, at) => {
    const row = { ...given, at, words: [given.name, given.file_name] };
    const dotted = row.name.includes("/") ? [] : row.name.split(".").slice(0, -1).slice(0, 24);
    for (const parts of row.modules.length ? row.modules : [dotted]) {
      let scope = root;
      for (const part of parts) {
        if (!scope.children.has(part)) scope.children.set(part, { path: `${scope.path}${part}.`, children: new Map() });
        scope = scope.children.get(part);
      }
      // A name that does not begin with its module's is shown after it.
      const own = row.name.startsWith(scope.path) ? row.name.slice(scope.path.length) : row.name.split(";")[0].split("/").slice(-2).join("/");
      row.words.push(scope.path + own);
      scope.children.set(at, { path: row.name, shown: scope.path + own, row });
    }
  });
  const tidy = (entry, above) => {
    if (entry.row) return { ...entry, title: entry.shown.slice(above.length), rows: [entry.row] };
    if (entry !== root && entry.children.size === 1) return tidy([...entry.children.values()][0], above);
    const children = [...entry.children.values()].map((child) => tidy(child, entry.path));
    return { path: entry.path, title: entry.path.slice(above.length, -1), children, rows: [...new Set(children.flatMap((child) => child.rows))] };
  };
  return tidy(root, "");
}

// Whether `name` fits a glob of `*`, `?` and `[...]`. A regular expression could backtrack for ever.
function fitsGlob(tokens, name) {
  let [at, next, star, resume] = [0, 0, -1, 0];
  while (at < name.length) {
    if (tokens[next] === "*") [star, resume] = [next++, at];
    else if (tokens[next]?.(name[at])) [at, next] = [at + 1, next + 1];
    else if (star >= 0) [at, next] = [++resume, star + 1];
    else return false;
  }
  return tokens.slice(next).every((token) => token === "*");
}

function globToken(token) {
  if (token.length === 1) return token === "*" ? token : (letter) => token === "?" || letter === token;
  const ranges = [...token.slice(token[1] === "!" ? 2 : 1, -1).matchAll(/(.)(?:-(.))?/g)];
  return (letter) => ranges.some(([, low, high]) => letter >= low && letter <= (high ?? low)) !== (token[1] === "!");
}

// As in the graph's search: a name matches if it holds the query, fits it as a glob, or holds its words.
function matcher(typed) {
  const query = typed.trim().toLowerCase();
  if (/[*?[]/.test(query)) {
    const tokens = query.match(/\[[^\]]+\]|[^]/g).map(globToken);
    return (name) => name.includes(query) || fitsGlob(tokens, name);
  }
  const words = query.split(/\s+/);
  return (name) => words.every((word) => (/^\d+$/.test(word) ? name.split(/\D+/).includes(word) : name.includes(word)));
}

export default widget("ortlab-table", ({ get, send, watch }) => {
  let [root, lines, trainable, atFirst] = [null, [], new Set(), new Set()];
  let [matches, chosen] = [null, new Map()];
  const unfiltered = chosen;
  const [body, totals] = [h("tbody"), h("div", { class: "note end totals" })];
  const filter = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", title: "Words, or a glob such as *.bias", spellcheck: "false", oninput() {
    // Each query starts with all its matches in view, whatever was closed before.
    [matches, chosen] = filter.value.trim() ? [matcher(filter.value), new Map()] : [null, unfiltered];
    draw();
  } });
  const matching = (entry) => (matches ? entry.rows.filter(({ words }) => words.some((word) => matches(word.toLowerCase()))) : entry.rows);
  const set = (rows, learn) => send("set", { names: rows.filter(({ locked }) => !locked).map(({ name }) => name), learn });
  const sum = (rows) => rows.reduce((total, { size, buffer }) => total + (buffer ? 0 : size), 0);

  function line(entry, rows, depth, isOpen) {
    const name = entry.row ? entry.path : `${entry.path}*`;
    const free = rows.filter(({ locked }) => !locked);
    const tick = h("input", { type: "checkbox", "aria-label": name, disabled: !free.length, onchange: () => set(rows, !free.every(({ name }) => trainable.has(name))) });
    const flip = () => (chosen.set(entry.path, !isOpen), draw(), lines.find((other) => other.path === entry.path)?.door.focus());
    const door = entry.row ? h("span", { class: "door" })
      : h("button", { class: "door plain", "aria-label": `${isOpen ? "Close" : "Open"} ${name}`, "aria-expanded": String(isOpen), onclick: flip }, isOpen ? "▾" : "▸");
    const [count, norm, ratio] = ["", "live", "live"].map((kind) => h("td", { class: `number ${kind}` }));
    const remark = entry.row?.locked || (entry.row?.modules.length > 1 && `tied: one weight in ${entry.row.modules.length} modules`);
    const element = h("tr", {},
      h("td", { style: `padding-left: ${depth * 14}px` },
        h("div", { class: "entry" }, door, h("label", { title: entry.row && entry.row.file_name !== name ? `${name}\nIn the file: ${entry.row.file_name}` : name }, tick, h("span", { "aria-hidden": "true" }, breakable(entry.title)))),
        remark ? h("div", { class: "reason" }, remark) : ""),
      h("td", { class: "number shape" }, entry.row?.shape ?? ""), count, norm, ratio);
    return { path: entry.path, row: entry.row, rows, free, tick, door, count, norm, ratio, element };
  }

  function draw() {
    let hidden = 0;
    const visit = (scope, depth) => scope.children.forEach((entry) => {
      const rows = matching(entry);
      const isOpen = !entry.row && (chosen.get(entry.path) ?? (Boolean(matches) || atFirst.has(entry.path)));
      if (!rows.length) return;
      if (lines.length >= MOST_DRAWN) return void (hidden += rows.length);
      lines.push(line(entry, rows, depth, isOpen));
      if (isOpen) visit(entry, depth + 1);
    });
    lines = [];
    visit(root, 0);
    const remark = hidden ? `and ${hidden.toLocaleString("en")} more, which the filter finds` : matches && !lines.length && `No weight matches “${filter.value.trim()}”.`;
    body.replaceChildren(...lines.map(({ element }) => element), remark ? h("tr", {}, h("td", { class: "faint", colspan: 5 }, remark)) : "");
    showTicks();
  }

  function showTicks() {
    trainable = new Set(get("trainable"));
    for (const { row, rows, free, tick, count } of lines) {
      const learning = free.filter(({ name }) => trainable.has(name));
      tick.checked = learning.length > 0 && learning.length === rows.filter(({ buffer }) => !buffer).length; // A locked weight leaves it a dash.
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
  // Buttons, and no list: a closed list takes an arrow key for a choice.
  const showPresets = (shown) => ((presets.hidden = !shown), (menu.ariaExpanded = String(shown)));
  const menu = h("button", { "aria-expanded": "false", onclick: once(() => showPresets(presets.hidden)) }, "Preset…");
  const blocks = h("input", { type: "number", min: 1, value: 1, "aria-label": "Number of blocks" });
  const preset = (name, text) => h("button", { onclick: once(() => send("preset", { name, blocks: Number(blocks.value) })) }, text);
  const presets = h("div", { class: "presets", role: "group", "aria-label": "Presets", hidden: true },
    h("span", { class: "faint" }, "Train only"), preset("head", "Head"), preset("biases", "Biases"), preset("norms", "Norms"),
    h("span", {}, preset("blocks", "Last blocks"), " ", blocks));
  const undo = h("button", { title: "Take back the last change of what learns", onclick: () => send("undo") }, "Undo");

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
  watch(["_can_undo"], () => (undo.disabled = !get("_can_undo")));
  watch(["_norms"], showReadings);

  return [
    h("header", {},
      h("h4", {}, "Parameters"), h("span", { class: "note" }), filter,
      h("button", { onclick: () => set(matching(root), true) }, "All"),
      h("button", { onclick: () => set(matching(root), false) }, "None"),
      menu, undo,
    ),
    presets,
    h("div", { class: "rows" }, table),
    totals,
  ];
});
