// Trains a step that ortlab exported, on onnxruntime-web. See README.md.

const TYPES = { F32: ["float32", Float32Array], I64: ["int64", BigInt64Array] };

async function download(folder, name) {
  const response = await fetch(`${String(folder).replace(/\/?$/, "/")}${name}`);
  if (!response.ok) throw new Error(`Cannot fetch ${response.url}: ${response.status}`);
  return new Uint8Array(await response.arrayBuffer());
}

export class Trainer {
  #ort;
  #step;
  #openPrediction;
  #prediction;
  #queue = Promise.resolve();

  /** `folder` is the address of the exported files. `options` go to `InferenceSession.create`. */
  static async open(ort, folder = "./", options = {}) {
    // The runtime's rewrites are outside what ortlab tests.
    const session = async (name) =>
      ort.InferenceSession.create(await download(folder, name), { graphOptimizationLevel: "disabled", ...options });
    const trainer = new Trainer();
    [trainer.#ort, trainer.#step] = [ort, await session("step.onnx")];
    trainer.#openPrediction = () => session("predict.onnx");
    trainer.load(await download(folder, "state.safetensors"));
    return trainer;
  }

  /** One update from `batch`, which has the model's inputs and `target`. Resolves to the loss before it. */
  step(batch, lr = this.lr) {
    return this.#inTurn(async () => {
      const rate = new this.#ort.Tensor("float32", [lr], []);
      const results = await this.#run(this.#step, { ...batch, ...this.state, lr: rate });
      for (const key of Object.keys(this.state)) this.state[key] = results[key.replace("state/", "next/")];
      return results.loss.data[0];
    });
  }

  /** The model's outputs by name, with the present weights. */
  predict(inputs) {
    return this.#inTurn(async () => {
      this.#prediction ??= await this.#openPrediction();
      const weights = this.#prediction.inputNames.filter((name) => name in this.state);
      const state = Object.fromEntries(weights.map((name) => [name, this.state[name]]));
      return this.#run(this.#prediction, { ...inputs, ...state });
    });
  }

  /** Take the state, and the rate, from the bytes of a state file. */
  load(bytes) {
    const start = 8 + Number(new DataView(bytes.buffer, bytes.byteOffset).getBigUint64(0, true));
    const { __metadata__: notes, ...entries } = JSON.parse(new TextDecoder().decode(bytes.subarray(8, start)));
    this.lr = Number(notes?.lr ?? this.lr);
    this.state = {};
    for (const [key, { dtype, shape, data_offsets: [from, to] }] of Object.entries(entries)) {
      const [type, Values] = TYPES[dtype];
      const copy = new Uint8Array(bytes.subarray(start + from, start + to));
      this.state[key] = new this.#ort.Tensor(type, new Values(copy.buffer), shape);
    }
  }

  /** The bytes of a state file, for `load` or for `session.import_step`. */
  save() {
    const header = { __metadata__: { lr: String(this.lr) } };
    let size = 0;
    for (const [key, { type, dims, data }] of Object.entries(this.state)) {
      header[key] = { dtype: type === "int64" ? "I64" : "F32", shape: dims, data_offsets: [size, (size += data.byteLength)] };
    }
    const text = new TextEncoder().encode(JSON.stringify(header));
    const bytes = new Uint8Array(8 + text.length + size);
    new DataView(bytes.buffer).setBigUint64(0, BigInt(text.length), true);
    bytes.set(text, 8);
    for (const [key, { data }] of Object.entries(this.state)) {
      bytes.set(new Uint8Array(data.buffer, data.byteOffset, data.byteLength), 8 + text.length + header[key].data_offsets[0]);
    }
    return bytes;
  }

  // With `env.wasm.proxy`, a run hands each input's memory over to the worker, and leaves the tensor empty.
  #run(session, feeds) {
    if (!this.#ort.env.wasm.proxy) return session.run(feeds);
    const copy = ({ type, data, dims }) => new this.#ort.Tensor(type, data.slice(), dims);
    return session.run(Object.fromEntries(Object.entries(feeds).map(([name, tensor]) => [name, copy(tensor)])));
  }

  // Two steps that overlapped would start from the same state, and one would be lost.
  #inTurn(work) {
    const result = this.#queue.then(work);
    this.#queue = result.catch(() => {});
    return result;
  }
}
