// The search field and its list of results. `choose` gets a box's key.

function searchField({ send, onMessage }, choose) {
  let [answered, entered] = [null, false];
  const results = h("div", { class: "results", role: "listbox", "aria-label": "Results", hidden: true });
  const options = () => [...results.querySelectorAll("[role=option]")];
  const ask = () => send("search", { text: input.value });
  const pick = (option) => option && choose(Number(option.dataset.found));
  const input = h("input", {
    type: "search", placeholder: "Search", "aria-label": "Search the graph", title: "Words, or a glob such as *.query", spellcheck: "false",
    oninput: () => ((entered = false), ask()),
    onfocus: () => input.value && ((answered = null), ask()), // The graph may have changed its form since.
    onblur: () => (results.hidden = true),
    onkeydown(event) {
      const at = options().findIndex((option) => option.ariaSelected === "true");
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      const next = step && options()[at + step];
      if (step) event.preventDefault();
      if (next) options().forEach((option) => (option.ariaSelected = option === next));
      if (next) next.scrollIntoView({ block: "nearest" });
      // The list may still be that of an earlier query. Then Enter waits for the answer.
      if (event.key === "Enter") answered === input.value ? pick(options()[at]) : (entered = true);
    },
  });

  onMessage(({ found, count, text }) => {
    if (!found || text !== input.value) return;
    answered = text;
    const onmousedown = (event) => (event.preventDefault(), pick(event.currentTarget));
    results.replaceChildren(
      ...found.map(({ key, name, kind }, at) =>
        h("div", { role: "option", class: "pair", "data-found": key, "aria-selected": String(!at), onmousedown }, h("span", {}, name), h("span", { class: "faint" }, kind))),
      h("div", { class: "faint small" }, count ? `${count.toLocaleString("en")} found` : "Nothing found"));
    results.hidden = !text.trim() || focused() !== input;
    if (entered) pick(options()[0]);
    entered = false;
  });
  return { input, element: h("div", { class: "search" }, input, results) };
}
