const HEIGHT = 180;
const MARGIN = { left: 46, right: 14, top: 8, bottom: 22 };

function linearTicks(low, high, wanted) {
  const rough = (high - low) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / gap - 1e-9);
  return Array.from({ length: Math.floor(high / gap + 1e-9) - first + 1 }, (_, at) => (first + at) * gap);
}

// An exponential mean, corrected for starting at zero.
function smoothed(points, keep) {
  let [sum, weight] = [0, 0];
  return points.map(([step, value]) => [step, (sum = keep * sum + value) / (weight = keep * weight + 1)]);
}

function chart({ width, lastStep, buckets = [], validation = [], marks, log }) {
  const values = [...buckets.flatMap(([, low, , high]) => [low, high]), ...validation.map(([, value]) => value)];
  const usable = values.filter((value) => !log || value > 0).map(log ? Math.log10 : Number);
  let [low, high] = usable.length ? [Math.min(...usable), Math.max(...usable)] : [0, 1];
  const room = (high - low) * 0.06 || Math.abs(high) * 0.05 || 0.5;
  [low, high] = [!log && low >= 0 ? Math.max(low - room, 0) : low - room, high + room];
  const [right, bottom] = [width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const x = (step) => MARGIN.left + ((right - MARGIN.left) * step) / lastStep;
  const level = (scaled) => bottom - ((bottom - MARGIN.top) * (scaled - low)) / (high - low);
  const y = (value) => (log && value <= 0 ? bottom : level(log ? Math.log10(value) : value));
  const path = (points) => points.map(([step, value], at) => `${at ? "L" : "M"}${x(step).toFixed(1)} ${y(value).toFixed(1)}`).join("");

  const decades = linearTicks(low, high, Math.min(4, high - low));
  const levels = !log ? linearTicks(low, high, 5)
    : high - low >= 2 ? decades.map((power) => 10 ** power)
    : linearTicks(low, high, 4).map((power) => Number((10 ** power).toPrecision(2)));
  const means = buckets.map(([step, , mean]) => [step, mean]);
  const band = [...buckets.map(([step, least]) => [step, least]), ...buckets.map(([step, , , most]) => [step, most]).reverse()];
  return h("svg", { width, height: HEIGHT },
    levels.map((value) => h("g", {},
      h("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }),
      h("text", { x: MARGIN.left - 6, y: y(value) + 3, "text-anchor": "end" }, short(value)),
    )),
    linearTicks(0, lastStep, Math.max(2, width / 70)).filter(Number.isInteger)
      .map((step) => h("text", { x: x(step), y: HEIGHT - 6, "text-anchor": "middle" }, step.toLocaleString("en"))),
    marks.map(([step, what]) => h("line", { class: "mark", x1: x(step), x2: x(step), y1: MARGIN.top, y2: bottom }, h("title", {}, what))),
    h("path", { class: "raw", d: path(band) }),
    h("path", { class: "training", d: path(smoothed(means, Math.min(0.85, means.length / 100))) + (means.length ? "h0" : "") }),
    h("path", { class: "validation", d: path(validation) }),
    validation.length > 40 ? [] : validation.map(([step, value]) =>
      h("circle", { cx: x(step), cy: y(value), r: 3 }, h("title", {}, `${short(value)} at step ${step}`))),
    values.length ? [] : h("text", { class: "empty", x: width / 2, y: HEIGHT / 2 - 10, "text-anchor": "middle" }, "No steps yet"),
  );
}

export default widget("ortlab-plot", ({ get, watch, onCleanup }) => {
  const log = h("input", { type: "checkbox", onchange: draw });
  const [legend, panels] = [h("span", { class: "note" }), h("div", { class: "panels" })];
  const progress = h("span", { class: "note end" });
  const key = (kind, text) => h("span", { class: `key ${kind}` }, text);

  let drawnAt = 0;

  function draw() {
    drawnAt = panels.clientWidth;
    const { loss, validation, marks, until } = get("data");
    const series = new Map([["loss", []], ...validation]);
    const lastStep = loss.at(-1)?.[0] ?? 0;
    const across = Math.max(1, Math.min(series.size, Math.floor(panels.clientWidth / 280)));
    const width = Math.max(Math.floor(panels.clientWidth / across), 240);
    panels.dataset.steps = lastStep;
    panels.replaceChildren(...[...series].map(([name, points]) => {
      const buckets = name === "loss" ? loss : [];
      return h("figure", {},
        h("figcaption", {}, name,
          buckets.length ? key("training", short(buckets.at(-1)[2])) : "",
          points.length ? key("validation", short(points.at(-1)[1])) : ""),
        chart({ width, lastStep: Math.max(lastStep, 10), buckets, validation: points, marks, log: log.checked && name === "loss" }),
      );
    }));
    const [done, all] = [lastStep, until].map((count) => count?.toLocaleString("en"));
    progress.textContent = until ? `step ${done} of ${all}` : "";
    legend.replaceChildren(key("training", "training"), validation.length ? key("validation", "validation") : "");
  }

  const observer = new ResizeObserver(() => drawnAt !== panels.clientWidth && requestAnimationFrame(draw));
  observer.observe(panels);
  onCleanup(() => observer.disconnect());
  watch(["data"], draw);
  return [h("header", {}, h("h4", {}, "Curves by step"), legend, progress, h("label", {}, log, "log scale")), panels];
});
