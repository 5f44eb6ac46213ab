// The stages of a page about images. `query` and `key` count tokens, and `patch` counts patches.

const [ROWS, COLUMNS] = model.grid;
const tokenOf = (patch) => model.patches?.[patch] ?? patch;
const patchOf = (token) => model.patches?.indexOf(token) ?? token; // -1 for a token that is no patch.
const onGrid = (values) => model.patches.map((token) => values[token]);
const nameOf = (patch) => `row ${Math.floor(patch / COLUMNS)}, column ${patch % COLUMNS}`;

const asQuery = (patch) => ({ patch, query: tokenOf(patch) });
const asKey = (patch) => ({ key: tokenOf(patch) });

// The image, with a map over it if one is drawn. `marks(state)` gives the patches to outline.
// With `pick`, the last of those can be moved.
function imageGrid(parent, { marks = (state) => [state.patch], pick = asQuery, over = true } = {}) {
  const [image, canvas] = [element("img", { alt: "", draggable: "false" }), element("canvas")];
  const lines = element("div", { class: "lines", style: `background-size: ${100 / COLUMNS}% ${100 / ROWS}%` });
  const markers = ["marker", "marker key"].map((kind) => element("div", { class: kind }));
  const grid = element("div", { class: over ? "grid over" : "grid" }, image, over ? canvas : lines, ...markers);
  grid.style.maxWidth = `${(400 * model.size[1]) / model.size[0]}px`;
  onChange((state) => {
    if (image.src !== current().image) image.src = current().image;
    markers.forEach((marker, index) => {
      const patch = marks(state)[index] ?? -1;
      const [top, left] = [(100 * Math.floor(patch / COLUMNS)) / ROWS, (100 * (patch % COLUMNS)) / COLUMNS];
      marker.hidden = patch < 0;
      marker.style = `top: ${top}%; left: ${left}%; height: ${100 / ROWS}%; width: ${100 / COLUMNS}%`;
    });
  });
  const cellAt = (event) => {
    const box = grid.getBoundingClientRect();
    const shares = [(event.clientY - box.top) / box.height, (event.clientX - box.left) / box.width];
    return shares.map((share, axis) => Math.min(Math.max(Math.floor(share * model.grid[axis]), 0), model.grid[axis] - 1));
  };
  const place = () => {
    const patch = Math.max(marks(chosen).at(-1), 0);
    return { cell: [Math.floor(patch / COLUMNS), patch % COLUMNS], size: model.grid };
  };
  pickable(grid, "Choose a patch", (row, column) => pick(row * COLUMNS + column), cellAt, place);
  const draw = heatFigure(parent, grid, canvas);
  return (title, values = [], scale = "amount", most = undefined) => draw(title, values, COLUMNS, scale, most);
}

function showPatches(row) {
  const whole = imageGrid(row, { over: false });
  const [image, canvas, caption] = [new Image(), element("canvas"), element("figcaption")];
  row.append(element("figure", { class: "crop" }, caption, canvas));
  const crop = () => {
    const { patch } = now();
    [canvas.height, canvas.width] = [model.size[0] / ROWS, model.size[1] / COLUMNS];
    canvas.getContext("2d").drawImage(image, -(patch % COLUMNS) * canvas.width, -Math.floor(patch / COLUMNS) * canvas.height);
  };
  image.addEventListener("load", crop);
  onChange(({ patch }) => {
    whole("The image, as the model gets it");
    caption.textContent = `The patch at ${nameOf(patch)}`;
    if (image.src !== current().image) image.src = current().image;
    crop();
  });
}

function showVector(draw, title, values) {
  const first = [...values.slice(0, 3)].map((x) => number(x)).join(", ");
  draw(`${title} begins ${first}. Its first ${values.length} numbers:`, values, values.length, "signed");
}

function showTokens(row) {
  const [whole, token] = [imageGrid(row, { over: false }), strip(row)];
  onChange(({ patch }) => {
    whole(`The patch at ${nameOf(patch)}`);
    showVector(token, "Its token", current().embedded.at(patch).values);
  });
}

function showPositions(row) {
  if (!cases[0].positionLikeness) return;
  const [likeness, vector] = [imageGrid(row), strip(row)];
  onChange(({ patch }) => {
    const { positions, positionLikeness } = current();
    likeness(`How like each position is to that of ${nameOf(patch)}`, positionLikeness.at(patch).values, "signed", 1);
    showVector(vector, "That position", positions.at(patch).values);
  });
}

function showAttention(controls, row) {
  layerMenu(controls);
  headMenu(controls);
  menu(controls, "Query", "query", () => [...model.tokens.entries()]);
  menu(controls, "Key", "key", () => [...model.tokens.entries()]);
  const queries = imageGrid(row, { over: false, marks: (state) => [patchOf(state.query)] });
  const keys = imageGrid(row, { pick: asKey, marks: (state) => [patchOf(state.query), patchOf(state.key)] });
  const pair = pairPanel(row);
  const buttons = range(model.heads).map((head) => {
    const button = element("button", {}, element("canvas"), `head ${head}`);
    button.addEventListener("click", () => choose({ head }));
    return button;
  });
  row.append(element("div", { class: "heads" }, ...buttons));

  onChange((state) => {
    const { head, query, key } = state;
    const layer = layerIn(state);
    const weightsOf = (each) => onGrid(layer.weights.at(each, query).values);
    const rest = model.tokens.length > model.patches.length ? `. The patches get ${percent(sum(weightsOf(head)))} in all` : "";
    queries(`Query: the ${model.tokens[query]}`);
    keys(`Where it attends${rest}. Choose a key here.`, weightsOf(head));
    pair(`That query, and the key of the ${model.tokens[key]}`, layer, head, query, key);
    buttons.forEach((button, each) => {
      paint(button.firstChild, weightsOf(each), COLUMNS, "amount");
      button.ariaPressed = String(each === head);
    });
  });
}

function showLikeness(controls, row) {
  layerMenu(controls);
  const [whole, likeness] = [imageGrid(row, { over: false }), imageGrid(row)];
  onChange((state) => {
    whole(`The patch at ${nameOf(state.patch)}`);
    const values = layerIn(state).likeness.at(state.patch).values;
    likeness(`Each token's cosine with it, after layer ${state.layer}`, values, "signed", 1);
  });
}

function showReadout(controls, row) {
  layerMenu(controls);
  headMenu(controls);
  const [gathered, rollout, vector] = [imageGrid(row), imageGrid(row), strip(row, "")];
  const readers = [...model.readout.entries()].filter(([, share]) => share > 0);
  onChange((state) => {
    const weights = layerIn(state).weights.at(state.head);
    const rows = readers.map(([token, share]) => onGrid(weights.at(token).values).map((x) => share * x));
    const values = range(model.patches.length).map((patch) => sum(rows.map((each) => each[patch])));
    const here = (all) => `${number(all[state.patch])} at ${nameOf(state.patch)}`;
    gathered(`What it takes from each patch in this head: ${here(values)}`, values);
    rollout(`The rollout of all layers: ${here(current().rollout.values)}`, current().rollout.values);
    const { values: read, shape } = current().read;
    vector(`Its first ${shape[1]} numbers: a row at the start, and one after each block`, read, shape[1], "signed");
  });
}

const shownValue = model.has_probabilities ? percent : number;

function showAnswer(table) {
  onChange(() => {
    const { classes, values } = current();
    const first = model.tokens ? model.depth + 1 - values.shape[0] : 0;
    const stages = range(values.shape[0]).map((stage) => (first + stage ? String(first + stage - 1) : "start"));
    stages[stages.length - 1] = "answer";
    const most = model.has_probabilities ? 1 : largest(values.values);
    const cell = (value) => {
      const share = percent(Math.abs(value) / most);
      return element("td", { style: `background: linear-gradient(90deg, #a8cdf0 ${share}, #f6f6f8 0) content-box, white` }, shownValue(value));
    };
    const rows = classes.map((name, index) => [
      element("th", { scope: "row" }, name),
      ...stages.map((_, stage) => cell(values.at(stage, index))),
    ]);
    const titles = [model.tokens ? "after layer" : "", ...stages].map((title) => element("th", { scope: "col" }, title));
    table.replaceChildren(...[titles, ...rows].map((cells) => element("tr", {}, ...cells)));
  });
}

function showEvidence(fieldset, row) {
  const [whole, map] = [imageGrid(row, { over: false }), imageGrid(row)];
  const total = element("p", { class: "pair" });
  row.append(total);
  let shown;
  onChange(({ label, patch, case: index }) => {
    const { classes, values, evidence, blank } = current();
    const labels = classes.map((name, each) => [`${name} (${shownValue(values.at(values.shape[0] - 1, each))})`]);
    if (shown !== index) radios(fieldset, "label", labels, label, (each) => choose({ label: each }));
    shown = index;
    const shares = evidence.at(label).values;
    whole("The image");
    map(`For ${classes[label]}: ${number(shares[patch])} at ${nameOf(patch)}`, shares, "signed");
    const ends = `${number(blank.at(label))} when masked, and ${number(current().whole.at(label))} when whole`;
    total.textContent = `The score is ${ends}. The parts add up to the difference, ${number(sum(shares))}.`;
  });
}

function build(part) {
  if (model.tokens) {
    showPatches(part("patches", ".row"));
    showTokens(part("tokens", ".row"));
    showPositions(part("positions", ".row"));
    showAttention(part("attention", ".controls"), part("attention", ".row"));
    showLikeness(part("likeness", ".controls"), part("likeness", ".row"));
    showReadout(part("readout", ".controls"), part("readout", ".row"));
  }
  if (model.outputs) {
    showAnswer(part("answer", "table"));
    showEvidence(part("evidence", "fieldset"), part("evidence", ".row"));
  }
}

const middle = Math.floor(ROWS / 2) * COLUMNS + Math.floor(COLUMNS / 2);
Object.assign(chosen, asQuery(middle), asKey(Math.max(middle - 1, 0)));
start(
  build,
  ({ image, name }) => [element("img", { src: image, alt: "" }), name],
  ({ label }) => ({ label }),
);
