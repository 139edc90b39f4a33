export default widget("ortlab-finder", ({ get, send, watch }) => {
  const find = h("button", { title: "Trains a copy at a growing rate. The model stays as it is.", onclick: () => send("find") }, "Find a rate");
  const [use, words, curve] = [h("button", { class: "primary", onclick: () => send("use") }), h("span", { class: "note" }), h("div")];
  watch(["state", "measuring"], () => {
    const { rates, losses, suggestion } = get("state");
    [find.disabled, use.hidden, use.textContent] = [get("measuring"), !suggestion || get("measuring"), `Use ${suggestion}`];
    words.textContent = get("measuring") ? "Training a copy…" : !rates ? "" : suggestion ? "The loss by rate" : "The loss fell at no rate";
    if (!rates) return curve.replaceChildren();
    const [first, last, low] = [Math.log10(rates[0]), Math.log10(rates.at(-1)), Math.min(...losses)];
    const reach = 1.5 * (Math.max(...losses.slice(0, 5)) - low) || 1;
    const across = (rate) => (100 * (Math.log10(rate) - first)) / (last - first);
    const powers = Array.from({ length: Math.floor(last) - Math.ceil(first) + 1 }, (_, at) => 10 ** (Math.ceil(first) + at));
    curve.replaceChildren(h("svg", { width: "100%", height: 84, role: "img", "aria-label": "Loss by learning rate" },
      h("svg", { height: 68, viewBox: "0 0 100 40", preserveAspectRatio: "none" },
        h("polyline", { points: rates.map((rate, at) => [across(rate), Math.max(38 - (38 * (losses[at] - low)) / reach, -40)]).join(" ") }),
        suggestion ? h("path", { class: "present", d: `M${across(suggestion)} 0V40` }) : []),
      powers.filter((rate) => across(rate) > 4 && across(rate) < 96).map((rate) => h("text", { x: `${across(rate)}%`, y: 80, "text-anchor": "middle" }, short(rate)))));
  });
  return [h("header", {}, find, words, use), curve];
});
