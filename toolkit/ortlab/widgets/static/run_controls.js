function duration(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

const HELP = {
  start: "Train, and go on training", pause: "Hold the training", step: "Learn from one batch",
  stop: "End this run, and keep the weights", reset: "Go back to the first weights",
};
let views = 0; // Of this widget, on this page.

export default widget("ortlab-controls", (tools) => {
  const { get, send, watch } = tools;
  const typed = () => Object.fromEntries(Object.entries(settings).filter(([, input]) => !input.disabled).map(([name, input]) => [name, input.value]));
  const begin = (action) => () => {
    if (focused()?.matches("input")) focused().blur(); // What is typed there is sent first.
    send(action, { settings: typed() });
  };
  const button = (action, label, onclick = () => send(action)) => h("button", { class: action, "data-focus": action, title: HELP[action], onclick }, label);
  const buttons = {
    start: button("start", "Start", once(begin("start"))), pause: button("pause", "Pause"), step: button("step", "Step", begin("step")),
    stop: button("stop", "Stop"), reset: button("reset", "Reset", () => send("reset", { runs: get("state").runs })),
  };
  const setting = (name) => h("input", { type: "text", inputmode: "numeric", onchange: ({ target }) => {
    target.setAttribute("aria-invalid", !/^\s*0*[1-9]\d*\s*$/.test(target.value));
    send("setting", { name, value: target.value });
  } });
  const settings = Object.fromEntries(Object.keys(get("state").settings).map((name) => [name, setting(name)]));
  const labels = Object.fromEntries(Object.entries(settings).map(([name, input]) => [name, h("label", {}, name.replace("_", " "), input)]));
  const [text, why] = [h("span", { class: "note end", role: "status" }), h("div", { class: "notice" })];
  const bar = h("progress", { max: 1, "aria-label": "Progress" });
  const early = h("input", { type: "checkbox", onchange: () => send("stop_early", { wanted: early.checked }) });
  const stopEarly = h("label", { title: "End the run when the held-out loss has not fallen for 3 epochs, and keep the best weights" }, early, "stop early");
  const warning = h("div", { class: "callout warning" });
  let gone = false;

  function update() {
    const { status, steps, epochs, done, speed, left, in_a_cell, waiting, can_reset, has_data, ready_batches, stops_early, note, settings: values } = get("state");
    const [running, stopping] = [status === "running", status === "stopping"];
    const active = running || stopping || status === "paused";
    buttons.start.textContent = status === "paused" ? "Resume" : "Start";
    const enabled = { start: has_data && !running && !waiting, pause: running, step: has_data && !waiting, stop: active, reset: can_reset };
    for (const [name, each] of Object.entries(buttons)) each.disabled = gone || in_a_cell || stopping || !enabled[name];
    for (const [name, input] of Object.entries(settings)) {
      input.disabled = gone || active || (name === "batch_size" && ready_batches);
      // What is being typed stays, and so does what was refused.
      if (input.dataset.shown !== String(values[name]) || active) input.value = input.dataset.shown = values[name];
      if (active) input.removeAttribute("aria-invalid");
    }
    if (ready_batches && settings.batch_size) {
      settings.batch_size.value = "as given";
      labels.batch_size.title = "The data comes in ready batches";
    }
    // An endless run's pace is a setting. Here it would wrap the line, and move the canvas under the pen.
    const pace = speed && !get("state").endless && (speed < 1 ? `${short(1 / speed)} s a step` : `${Number(speed.toPrecision(2)).toLocaleString("en")} steps/s`);
    const parts = [gone ? "no kernel" : status, counted(epochs, "epoch"), counted(steps, "step"), !gone && pace, !gone && left !== null && `${duration(left)} left`];
    text.textContent = steps || active || gone ? parts.filter(Boolean).join(" · ") : has_data ? "ready" : "no points yet";
    why.textContent = gone ? "The kernel has restarted or stopped, and this is how things last stood. Run the cell again."
      : in_a_cell ? "A cell is training, and no click reaches Python until it ends. To stop it, interrupt the kernel." : waiting ?? note ?? "";
    [stopEarly.hidden, early.disabled] = [typeof stops_early !== "boolean", gone || active];
    if (early.dataset.shown !== (early.dataset.shown = String(stops_early)) || active) early.checked = stops_early; // A click on its way stays.
    warning.hidden = !(warning.textContent = get("state").warning ?? "");
    bar.hidden = done === null;
    bar.value = done ?? 0;
  }
  watch(["state"], update);
  watchKernel(tools, (isGone) => ((gone ||= isGone), update()));
  if (get("state").endless) {
    views += 1;
    send("presence", { is_shown: true });
    tools.onCleanup(() => (views -= 1) || gone || send("presence", { is_shown: false }));
  }

  return [
    Object.keys(labels).length
      ? [h("header", {}, Object.values(buttons), Object.values(labels), stopEarly), h("div", { class: "status-line" }, bar, text)]
      : h("header", {}, Object.values(buttons), text),
    why, warning, notice(tools),
  ];
});
