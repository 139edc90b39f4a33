export default widget("ortlab-controls", ({ get, send, watch }) => {
  const button = (action, label) => h("button", { class: action, onclick: () => send(action) }, label);
  const buttons = {
    start: button("start", "Start"), pause: button("pause", "Pause"), step: button("step", "Step"),
    stop: button("stop", "Stop"), reset: button("reset", "Reset"),
  };
  const setting = (name) =>
    h("input", { type: "number", min: 1, onchange: (event) => send("setting", { name, value: Number(event.target.value) }) });
  const settings = { epochs: setting("epochs"), batch_size: setting("batch_size") };
  const text = h("span", { class: "note end", role: "status" });
  const bar = h("progress", { max: 1, "aria-label": "Progress" });

  watch(["state"], () => {
    const { status, steps, epochs, done, settings: values } = get("state");
    const [running, active] = [status === "running", ["running", "paused"].includes(status)];
    buttons.start.textContent = status === "paused" ? "Resume" : "Start";
    const enabled = { start: !running, pause: running, step: !running, stop: active, reset: active || steps > 0 };
    for (const [name, each] of Object.entries(buttons)) each.disabled = !enabled[name];
    for (const [name, input] of Object.entries(settings)) {
      input.disabled = active;
      if (input !== document.activeElement) input.value = values[name];
    }
    const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
    text.textContent = steps || active ? `${status} · ${count(epochs, "epoch")} · ${count(steps, "step")}` : "ready";
    bar.value = done;
  });

  return [
    h("header", {},
      Object.values(buttons),
      h("label", {}, "epochs", settings.epochs), h("label", {}, "batch size", settings.batch_size),
    ),
    h("div", { class: "status-line" }, bar, text),
  ];
});
