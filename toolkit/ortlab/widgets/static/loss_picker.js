export default widget("ortlab-loss", (tools) => {
  const { get, send, watch } = tools;
  const loss = h("select", { "aria-label": "Loss", onchange: () => send("loss", { name: loss.value }) });
  const [counts, words] = [h("span", { class: "note end" }), h("span")];
  const head = h("button", { class: "primary", onclick: once(() => send("head")) });
  const balanced = h("input", { type: "checkbox", onchange: () => send("balance", { wanted: balanced.checked }) });
  const balance = h("label", { title: "A rare class counts as much as a frequent one" }, balanced, "balance classes");
  const misfit = h("div", { class: "callout misfit" }, words, head);
  watch(["state"], () => {
    const state = get("state");
    fillSelect(loss, state.choices, state.loss).disabled = state.running;
    [balance.hidden, balanced.checked, balanced.disabled] = [state.balanced === null, state.balanced, state.running];
    const [trained, held] = state.counts;
    counts.textContent = trained ? `${counted(trained, "sample")}${held ? `, and ${held.toLocaleString("en")} held out` : ""}` : "";
    [misfit.hidden, head.hidden, words.textContent] = [!state.misfit, !state.offer, state.misfit];
    head.textContent = `Give it a new head for ${state.offer}`;
  });
  return [h("header", {}, h("h4", {}, "Loss"), loss, balance, counts), misfit, notice(tools)];
});
