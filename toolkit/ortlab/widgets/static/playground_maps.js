// Paints the Playground's maps, and holds what its parts share. Maps are translucent, to suit either theme.

const SIZE = 320;
const rgb = (colour) => [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
const typed = (Kind, view) => new Kind(view.buffer.slice(view.byteOffset, view.byteOffset + view.byteLength));
const helped = (text) => ({ "data-help": text, "aria-description": text });
const featureLabel = (name) => name.replaceAll("x1", "x₁").replaceAll("x2", "x₂").replace("^2", "²").replace("*", "").replace(/\((.*)\)/, " $1");

// A value from 0 to 1 along the colour scale.
const shade = (share, colours) => `color-mix(in srgb, ${colours[Number(share > 0.5)]} ${Math.round(200 * Math.abs(share - 0.5))}%, var(--paper))`;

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

function paintAnswers(canvas, { sides: [side], widths, chances: bytes }, colours) {
  const [chances, outputs] = [typed(Uint8Array, bytes), widths.at(-1)];
  paint(canvas, side, (at) => {
    if (outputs === 1) return [colours[Number(chances[at] > 127)], Math.abs(chances[at] / 127.5 - 1)];
    const own = chances.subarray(at * outputs, (at + 1) * outputs);
    const best = Math.max(...own);
    return [colours[own.indexOf(best)], (0.5 * ((best / 255) * outputs - 1)) / (outputs - 1)];
  });
}

// The maps of all features come first, and then those of the hidden neurons.
function paintNeuron(canvas, { sides: [, side], neurons }, index, colours) {
  const values = new Int8Array(neurons.buffer, neurons.byteOffset + index * side ** 2, side ** 2);
  paint(canvas, side, (at) => [colours[Number(values[at] > 0)], (0.85 * Math.abs(values[at])) / 127]);
}
