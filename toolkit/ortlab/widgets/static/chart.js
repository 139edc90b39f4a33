// One panel of curves. A curve has `rows` of [step, lowest, mean, highest], a `colour` and a `kind`.

const HEIGHT = 176;
const MARGIN = { left: 48, right: 14, top: 14, bottom: 22 };

function linearTicks(low, high, wanted) {
  const rough = (high - low) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / gap - 1e-9);
  return Array.from({ length: Math.min(Math.floor(high / gap + 1e-9) - first + 1, 20) || 0 }, (_, at) => (first + at) * gap);
}

// An exponential mean, corrected for starting at zero.
function smoothed(values, keep) {
  let [sum, weight] = [0, 0];
  return values.map((value) => (sum = keep * sum + value) / (weight = keep * weight + 1));
}

function stepText(step, span) {
  const [size, unit] = [[1e6, "M"], [1e3, "k"]].find(([each]) => step >= each && span >= Math.max(each, 1e4) / 2) ?? [1, ""];
  return (step / size).toLocaleString("en") + unit;
}

// An earlier run that diverged must not flatten the present one.
function nearby(values, curves) {
  const highest = Math.max(...curves.filter(({ faint }) => !faint).flatMap(({ rows }) => rows.map(([, , , high]) => Math.abs(high))));
  return values.filter((value) => Math.abs(value) <= 10 * highest || Math.abs(value) <= 1);
}

function chart({ width, range: [first, last], curves, marks, log }) {
  const values = curves.flatMap(({ rows, line, faint }) => (faint && curves.some((each) => !each.faint && each.rows.length) ? nearby(line, curves) : faint ? line : rows.flatMap(([, low, , high]) => [low, high])));
  const usable = values.filter((value) => !log || value > 0).map((value) => (log ? Math.log10(value) : value));
  let [low, high] = usable.length ? [Math.min(...usable), Math.max(...usable)] : [0, 1];
  const room = (high - low > Math.abs(high) * 1e-6 && (high - low) * 0.06) || Math.abs(high) * 0.1 || 0.5;
  const above = !log && high === 1 ? Math.min(room, 0.005 + (high - low) * 0.06) : room; // An accuracy has no 1.1.
  [low, high] = [!log && low >= 0 ? Math.max(low - room, 0) : low - room, high + above];
  const [right, bottom] = [width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const x = (step) => MARGIN.left + ((right - MARGIN.left) * (step - first)) / (last - first);
  const level = (scaled) => bottom - ((bottom - MARGIN.top) * (scaled - low)) / (high - low);
  const y = (value) => (log && value <= 0 ? bottom : level(log ? Math.log10(value) : value));
  const path = (points) => points.map(([step, value], at) => `${at ? "L" : "M"}${x(step).toFixed(1)} ${y(value).toFixed(1)}`).join("");
  const levels = !log ? linearTicks(low, high, 5)
    : high - low >= 2 ? linearTicks(low, high, Math.min(4, high - low)).map((power) => 10 ** power)
    : linearTicks(low, high, 4).map((power) => Number((10 ** power).toPrecision(2)));

  const drawn = ({ rows, line, colour, kind, dashed, faint }) => h("g", { style: `color: ${colour}`, class: faint && "earlier" },
    faint ? [] : h("path", { class: "raw", d: path([...rows.map(([step, least]) => [step, least]), ...rows.map(([step, , , most]) => [step, most]).reverse()]) }),
    h("path", { class: kind === "validation" ? kind : "training", "stroke-dasharray": dashed && "5 3", d: path(rows.map(([step], at) => [step, line[at]])) + (rows.length ? "h0" : "") }),
    kind !== "validation" || rows.length > 40 || faint ? [] : rows.map(([step, , mean]) => h("circle", { cx: x(step), cy: y(mean), r: 2.8 })));
  // A mark has its number above the plot, where no line reaches. Those too close for that share a label.
  const groups = [];
  for (const [at, [step]] of marks.entries()) {
    const group = groups.at(-1);
    if (group && x(step) - group.x < (group.last > group.first ? 34 : 16)) group.last = at + 1;
    else groups.push({ x: x(step), first: at + 1, last: at + 1 });
  }
  const marked = [
    marks.map(([step]) => h("line", { class: "mark", x1: x(step), x2: x(step), y1: MARGIN.top, y2: bottom })),
    groups.map(({ x, first, last }) => h("text", { class: "mark-number", x: Math.min(x - 3, width - (last > first ? 32 : 14)), y: MARGIN.top - 3 }, last > first ? `${first}\u2013${last}` : String(first))),
  ];
  const svg = h("svg", { width, height: HEIGHT },
    levels.map((value) => h("g", {},
      h("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }),
      h("text", { x: MARGIN.left - 6, y: y(value) + 3, "text-anchor": "end" }, short(value)))),
    linearTicks(first, last, Math.max(2, width / 75)).filter(Number.isInteger)
      .map((step) => h("text", { x: x(step), y: HEIGHT - 6, "text-anchor": "middle" }, stepText(step, last - first))),
    marked,
    // A nested picture clips what lies outside the window.
    h("svg", { x: MARGIN.left - 3, width: right - MARGIN.left + 7, y: MARGIN.top, height: HEIGHT - MARGIN.top, viewBox: `${MARGIN.left - 3} ${MARGIN.top} ${right - MARGIN.left + 7} ${HEIGHT - MARGIN.top}` },
      [...curves.filter(({ faint }) => faint), ...curves.filter(({ faint }) => !faint)].map(drawn)),
    values.length ? [] : h("text", { class: "empty", x: width / 2, y: HEIGHT / 2 - 10, "text-anchor": "middle" }, "No steps yet"));
  const stepAt = (across) => first + (last - first) * Math.min(Math.max((across - MARGIN.left) / (right - MARGIN.left), 0), 1);
  return { svg, x, stepAt, curves };
}
