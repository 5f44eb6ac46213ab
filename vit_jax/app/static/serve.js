// The page of `serve`: one image at a time, with the answer, and its evidence or its mask.

import { byId, count, element, request, showProblem } from "./shared.js";

const model = await request("health");
const canvas = byId("canvas");
const MAX_SIDE = 1024;
let latest = new AbortController(); // A new image stops the work on the one before it.

const percent = (value) => `${(100 * value).toFixed(1)}%`;
const caption = (text) => (byId("caption").textContent = text);
const decoded = (png) => createImageBitmap(new Blob([Uint8Array.from(atob(png), (x) => x.charCodeAt(0))]));

function draw(image, filter = "none") {
  const scale = MAX_SIDE / Math.max(image.width, image.height);
  [canvas.width, canvas.height] = [image.width * scale, image.height * scale];
  Object.assign(canvas.getContext("2d"), { filter }).drawImage(image, 0, 0, canvas.width, canvas.height);
}

// Lays a grid of colours over what is drawn. `colourAt(index)` gives red, green, blue and alpha.
function cover(columns, rows, colourAt) {
  const [layer, pixels] = [new OffscreenCanvas(columns, rows), new ImageData(columns, rows)];
  for (let index = 0; index < rows * columns; index++) pixels.data.set(colourAt(index), 4 * index);
  layer.getContext("2d").putImageData(pixels, 0, 0);
  const context = Object.assign(canvas.getContext("2d"), { filter: "none", imageSmoothingEnabled: false });
  context.drawImage(layer, 0, 0, canvas.width, canvas.height);
}

function row(name, text, fraction, colour = "#a8cdf0") {
  const cell = element("td", {}, text);
  cell.style.background = `linear-gradient(90deg, ${colour} ${percent(fraction)}, #f6f6f8 0) content-box`;
  return element("tr", {}, element("td", {}, name), cell);
}

async function showMask({ labels, fractions, mask }, photo, signal) {
  const indices = await decoded(mask);
  signal.throwIfAborted();
  draw(photo ?? indices);
  const context = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
  Object.assign(context, { imageSmoothingEnabled: false }).drawImage(indices, 0, 0, canvas.width, canvas.height);
  const { data } = context.getImageData(0, 0, canvas.width, canvas.height);
  const colours = model.colours.map((colour) => [...colour, photo ? 150 : 255]);
  cover(canvas.width, canvas.height, (index) => colours[data[4 * index]] ?? [0, 0, 0, 0]); // 255 has no data.
  caption("The mask. The table has the part of the image that each class covers.");
  const rows = labels.map((name, n) => {
    const swatch = element("span", { ariaHidden: "true" }, "■ ");
    swatch.style.color = `rgb(${model.colours[model.classes.indexOf(name)]})`;
    return row(element("span", {}, swatch, name), percent(fractions[n]), fractions[n]);
  });
  byId("table").replaceChildren(...rows);
}

async function showClasses(found, file, signal) {
  const names = found.labels ?? model.classes.filter((name) => name in found).slice(0, 5);
  const buttons = names.map((name) => element("button", { disabled: true }, name));
  const rows = found.labels
    ? buttons.map((button, n) => row(button, percent(found.probabilities[n]), found.probabilities[n]))
    : Object.entries(found).map(([name, value]) => row(buttons[names.indexOf(name)] ?? name, JSON.stringify(value), 0));
  byId("table").replaceChildren(...rows);
  if (!names.length) return;

  caption("Measuring which parts of the image gave this answer…");
  const query = new URLSearchParams(names.map((name) => ["label", name]));
  const { image, evidence, error } = await request(`evidence?${query}`, { method: "POST", body: file, signal }).catch((error) => ({ error }));
  signal.throwIfAborted();
  if (error) return caption(`There is no evidence for this image. ${error.message}`);
  const seen = await decoded(image);
  signal.throwIfAborted();
  const show = (chosen) => {
    const values = evidence[chosen].flat();
    const most = Math.max(...values.map(Math.abs)) || 1;
    draw(seen, "grayscale(1)");
    cover(evidence[0][0].length, evidence[0].length, (n) => [...(values[n] > 0 ? [240, 120, 0] : [90, 50, 170]), (200 * Math.abs(values[n])) / most]);
    caption(`What the model saw. Orange speaks for ${names[chosen]}, and purple against. Choose another in the table.`);
    buttons.forEach((button, n) => (button.ariaPressed = String(n === chosen)));
  };
  buttons.forEach((button, n) => Object.assign(button, { disabled: false, onclick: () => show(n) }));
  show(0);
}

async function ask(file) {
  if (!file) return;
  latest.abort();
  latest = new AbortController();
  const { signal } = latest;
  showProblem();
  byId("shown").textContent = file.name;
  byId("shown").hidden = false;
  byId("table").replaceChildren();
  byId("answer").hidden = byId("unfamiliar").hidden = true;
  try {
    if (file.size > model.max_bytes) throw new Error(`The file is over the limit of ${model.max_bytes / 2 ** 20} MiB.`);
    const found = await request("predict", { method: "POST", body: file, signal });
    const photo = await createImageBitmap(file).catch(() => null); // A browser cannot show every format.
    signal.throwIfAborted();
    photo ? draw(photo) : (canvas.height = 0);
    caption("");
    byId("answer").hidden = false;
    byId("unfamiliar").hidden = found.familiar !== false;
    await (model.segmenter ? showMask(found, photo, signal) : showClasses(found, file, signal));
  } catch (error) {
    if (!signal.aborted) showProblem(`${file.name}: ${error.message}`);
  }
}

document.title = byId("name").textContent = model.model;
const more = model.classes.length > 12 ? `, and ${count(model.classes.length - 12)} more` : "";
byId("about").textContent = `It knows ${model.classes.slice(0, 12).join(", ")}${more}.`;
byId("command").textContent = `curl -F file=@image.jpg ${new URL("predict", location)}`;
byId("file").onchange = ({ target }) => {
  ask(target.files[0]);
  target.value = ""; // So that the same file can be chosen again.
};
addEventListener("paste", (event) => ask(event.clipboardData.files[0]));
for (const kind of ["dragover", "dragleave", "drop"]) {
  addEventListener(kind, (event) => {
    event.preventDefault();
    byId("drop").classList.toggle("over", kind === "dragover");
    if (kind === "drop") ask(event.dataTransfer.files[0]);
  });
}
document.body.dataset.ready = "true";
