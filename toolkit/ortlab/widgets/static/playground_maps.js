// Paints the Playground's maps. They are translucent, so that they suit either theme.

const rgb = (colour) => [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
const typed = (Kind, view) => new Kind(view.buffer.slice(view.byteOffset, view.byteOffset + view.byteLength));

// `pixel(at)` gives a colour and its strength from 0 to 1.
function paint(canvas, side, pixel) {
  canvas.width = canvas.height = side;
  const image = new ImageData(side, side);
  for (let at = 0; at < side * side; at++) {
    const [colour, strength] = pixel(at);
    image.data.set(colour, 4 * at);
    image.data[4 * at + 3] = 255 * strength;
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function paintSurface(canvas, { sides: [side], widths, chances: bytes }, colours) {
  const [chances, classes] = [typed(Uint8Array, bytes), widths.at(-1)];
  paint(canvas, side, (at) => {
    const own = chances.subarray(at * classes, (at + 1) * classes);
    const best = Math.max(...own);
    return [colours[own.indexOf(best)], (0.5 * ((best / 255) * classes - 1)) / (classes - 1)];
  });
}

function paintNeuron(canvas, side, values, colours) {
  paint(canvas, side, (at) => [colours[Number(values[at] > 0)], (0.85 * Math.abs(values[at])) / 127]);
}

// The two inputs, as maps of their own.
function inputMaps(side) {
  const ramp = (at) => Math.round(127 * ((2 * at) / (side - 1) - 1));
  return [(at) => ramp(at % side), (at) => -ramp(Math.floor(at / side))].map((value) => Int8Array.from({ length: side * side }, (_, at) => value(at)));
}

// Where each neuron lies in a box of this size. The outputs share one place at the right edge.
function neuronPlaces(widths, width, height) {
  const size = Math.min(38, height / Math.max(...widths.slice(0, -1)) - 4, width / widths.length - 10);
  const gap = Math.min(size + 14, height / Math.max(...widths.slice(0, -1)));
  const columns = widths.slice(0, -1).map((count, layer) =>
    Array.from({ length: count }, (_, at) => [(layer * (width - 4)) / (widths.length - 1) + 1, height / 2 + (at - (count - 1) / 2) * gap]));
  return { size, columns: [...columns, [[width, height / 2]]] };
}

// For two classes, the last weights are drawn as their difference, which is what decides.
function paintWeights(canvas, { size, columns }, widths, weights, colours) {
  const pen = canvas.getContext("2d");
  let start = 0;
  widths.slice(1).forEach((count, layer) => {
    const weight = (to, from) => weights[start + to * widths[layer] + from];
    const last = layer === widths.length - 2;
    columns[layer + 1].forEach(([x2, y2], to) => columns[layer].forEach(([x1, y1], from) => {
      const all = Array.from({ length: count }, (_, each) => weight(each, from));
      const value = !last ? all[to] : count === 2 ? all[1] - all[0] : Math.max(...all) - Math.min(...all);
      pen.strokeStyle = `rgb(${last && count > 2 ? "128 128 128" : colours[Number(value > 0)].join(" ")} / 55%)`;
      pen.lineWidth = Math.min(0.2 + Math.abs(value) * 0.9, 4) * Math.min(1, size / 30);
      const middle = (x1 + size + x2) / 2;
      pen.beginPath();
      pen.moveTo(x1 + size, y1);
      pen.bezierCurveTo(middle, y1, middle, y2, x2, y2);
      pen.stroke();
    }));
    start += count * widths[layer];
  });
}
