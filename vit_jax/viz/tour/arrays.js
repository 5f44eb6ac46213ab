// The page's numbers. page.py wrote them.

class Tensor {
  constructor(values, shape) {
    this.values = values;
    this.shape = shape;
  }

  // As in NumPy: at(2, 5) is tensor[2, 5]. With every index given, it is a number.
  at(...indices) {
    if (!indices.length) return this.shape.length ? this : this.values[0];
    const size = this.values.length / this.shape[0];
    const part = this.values.subarray(indices[0] * size, (indices[0] + 1) * size);
    return new Tensor(part, this.shape.slice(1)).at(...indices.slice(1));
  }
}

async function unpack({ shape, packed }) {
  const text = atob(packed);
  const compressed = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  const stream = new Blob([compressed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const count = planes.length / 4;
  const bytes = planes.map((_, index) => planes[(index % 4) * count + (index >> 2)]);
  return new Tensor(new Float32Array(bytes.buffer), shape);
}

async function unpackAll(tree) {
  if (tree === null || typeof tree !== "object") return tree;
  if (tree.packed !== undefined) return unpack(tree);
  for (const name of Object.keys(tree)) tree[name] = await unpackAll(tree[name]);
  if (tree.plain && !tree.weights) Object.defineProperty(tree, "weights", { get: () => (tree.computed ??= weightsOf(tree)) });
  return tree;
}

// softmax(Q K^T / sqrt(head_dim) + B), for a rounded page, which holds only the queries and keys.
function weightsOf({ query, key, bias, mask }) {
  const [[heads, queries, size], keys] = [query.shape, key.shape[1]];
  const weights = new Float32Array(heads * queries * keys);
  const [q, k, scores] = [query.values, key.values, new Float64Array(keys)];
  for (let row = 0; row < heads * queries; row++) {
    const firstKey = Math.floor(row / queries) * keys;
    for (let column = 0; column < keys; column++) {
      let product = 0;
      for (let n = 0; n < size; n++) product += q[row * size + n] * k[(firstKey + column) * size + n];
      const at = row * keys + column;
      scores[column] = mask?.values[at] === 0 ? -Infinity : product / Math.sqrt(size) + (bias?.values[at % bias.values.length] ?? 0);
    }
    const most = Math.max(...scores);
    const exps = scores.map((score) => Math.exp(score - most));
    const total = sum(exps);
    weights.set(exps.map((x) => x / total), row * keys);
  }
  return new Tensor(weights, [heads, queries, keys]);
}

const { model, cases, colours } = JSON.parse(document.getElementById("data").textContent);

const range = (count) => [...Array(count).keys()];
const sum = (values) => values.reduce((total, value) => total + value, 0);
const largest = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
const number = (value, digits = 4) => String(Number(value.toPrecision(digits))).replace("-", "−");
const percent = (value) => `${(100 * value).toFixed(1)}%`;
