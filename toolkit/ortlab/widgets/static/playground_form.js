// The Playground's fields. They are made once, so that they keep the focus and what is being typed.

const NUMBER_FIELDS = {
  noise: { min: 0, step: 0.05 }, holdout: { min: 0, max: 0.9, step: 0.1 }, seed: { min: 0 },
  layers: { min: 0 }, batch_size: { min: 1 }, speed: { min: 1 },
};

function settingsForm({ get, watch, ask, shows }) {
  const { groups, choices, limits } = get("form");
  const inputs = {};
  const waiting = new Set(); // Fields whose answer has not come yet.

  function field([name, label, help]) {
    const onchange = () => {
      if (input.value === input.dataset.sent) return; // Enter, and then leaving the field.
      const text = (input.dataset.sent = input.value);
      waiting.add(name);
      ask("set", { name, text }, () => {
        if (input.dataset.sent === text) waiting.delete(name);
        if (input.value !== text) return;
        if (get("error") && !choices[name]) input.setAttribute("aria-invalid", "true");
        else show(name);
      });
    };
    const kind = choices[name] ? {} : NUMBER_FIELDS[name] ? { type: "number", max: limits[name] ?? false, ...NUMBER_FIELDS[name] } : { type: "text", spellcheck: "false" };
    const input = (inputs[name] = h(choices[name] ? "select" : "input", { ...kind, name, "aria-label": label, "aria-description": help,
      onchange, onblur: onchange }));
    return h("label", { "data-help": help }, h("span", {}, label), input);
  }

  function show(name) {
    const [{ values, choices: options, has_noise }, input] = [get("form"), inputs[name]];
    input.disabled = name === "noise" && !has_noise;
    const isTypedIn = input === focused() && input.value !== input.dataset.sent;
    if (waiting.has(name) || isTypedIn || (input.hasAttribute("aria-invalid") && get("error"))) return;
    input.removeAttribute("aria-invalid");
    if (options[name]) fillSelect(input, [...new Set([...options[name], values[name]])].map((each) => [each, each || "your own"]), values[name]);
    else if (input.value !== String(values[name])) input.value = values[name];
    input.dataset.sent = input.value;
  }

  const parts = groups.map((group) => group.filter(([name]) => shows(name)).map(field)).filter((group) => group.length);
  watch(["form", "error"], () => Object.keys(inputs).forEach(show));
  return h("div", { class: "settings" }, parts.map((group) => h("div", { class: "group" }, group)));
}
