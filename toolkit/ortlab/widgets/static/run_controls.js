function duration(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export default widget("ortlab-controls", ({ get, send, watch }) => {
  const button = (action, label) => h("button", { class: action, onclick: () => send(action) }, label);
  const buttons = {
    start: button("start", "Start"), pause: button("pause", "Pause"), step: button("step", "Step"),
    stop: button("stop", "Stop"), reset: button("reset", "Reset"),
  };
  const setting = (name) =>
    h("input", { type: "number", min: 1, onchange: (event) => send("setting", { name, value: Number(event.target.value) }) });
  const settings = Object.fromEntries(Object.keys(get("state").settings).map((name) => [name, setting(name)]));
  const text = h("span", { class: "note end", role: "status" });
  const bar = h("progress", { max: 1, "aria-label": "Progress" });

  watch(["state"], () => {
    const { status, steps, epochs, done, speed, left, settings: values } = get("state");
    const [running, stopping] = [status === "running", status === "stopping"];
    const active = running || stopping || status === "paused";
    buttons.start.textContent = status === "paused" ? "Resume" : "Start";
    const enabled = { start: !running, pause: running, step: true, stop: active, reset: active || steps > 0 };
    for (const [name, each] of Object.entries(buttons)) each.disabled = stopping || !enabled[name];
    for (const [name, input] of Object.entries(settings)) {
      input.disabled = active;
      if (input !== document.activeElement) input.value = values[name];
    }
    const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
    const pace = speed && (speed < 1 ? `${short(1 / speed)} s a step` : `${Number(speed.toPrecision(2)).toLocaleString("en")} steps/s`);
    const parts = [status, count(epochs, "epoch"), count(steps, "step"), pace, left !== null && `${duration(left)} left`];
    text.textContent = steps || active ? parts.filter(Boolean).join(" · ") : "ready";
    bar.hidden = done === null;
    bar.value = done ?? 0;
  });

  const labels = Object.entries(settings).map(([name, input]) => h("label", {}, name.replace("_", " "), input));
  return labels.length
    ? [h("header", {}, Object.values(buttons), labels), h("div", { class: "status-line" }, bar, text)]
    : [h("header", {}, Object.values(buttons), text)];
});
