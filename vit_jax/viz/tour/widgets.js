// What both kinds of page are made of. Text is only ever set as text, never as HTML.

// What the reader has chosen. `pointed` overrides it for as long as the pointer stays.
const chosen = { case: 0, ...model.start };
let pointed = {};
const views = [];

const now = () => ({ ...chosen, ...pointed });
const current = () => cases[chosen.case];
const onChange = (view) => views.push(view);

function choose(changes, preview = {}) {
  Object.assign(chosen, changes);
  pointed = preview;
  for (const view of views) view(now());
}

function point(preview) {
  if (JSON.stringify(preview) !== JSON.stringify(pointed)) choose({}, preview);
}

function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// A signed scale runs from -most to most, and one of amounts from 0 to most.
function colourOf(value, scale, most) {
  const share = value / (most || 1);
  const place = scale === "signed" ? 0.5 + 0.4 * share : share;
  return colours[scale][Math.round(255 * Math.min(Math.max(place, 0), 1))] ?? [128, 128, 128];
}

function paint(canvas, values, columns, scale, most = largest(values)) {
  [canvas.width, canvas.height] = [columns, values.length / columns];
  const image = new ImageData(canvas.width, canvas.height);
  values.forEach((value, index) => image.data.set([...colourOf(value, scale, most), 255], 4 * index));
  canvas.getContext("2d").putImageData(image, 0, 0);
}

// A figure with a caption and a colour bar. `inner` holds the canvas.
function heatFigure(parent, inner, canvas, kind = "") {
  const caption = element("figcaption");
  const [low, bar, high] = [element("span"), element("canvas"), element("span")];
  const legend = element("div", { class: "scale" }, low, bar, high);
  parent.append(element("figure", { class: kind }, caption, inner, legend));
  return (title, values, columns, scale, most = largest(values)) => {
    caption.textContent = title;
    legend.style.display = values.length ? "" : "none";
    if (!values.length) return;
    paint(canvas, values, columns, scale, most);
    const least = scale === "signed" ? -most : 0;
    paint(bar, range(64).map((step) => least + ((most - least) * step) / 63), 64, scale, most);
    [low.textContent, high.textContent] = [number(least), number(most)];
  };
}

function strip(parent, kind = "strip") {
  const canvas = element("canvas", { "aria-hidden": "true" });
  return heatFigure(parent, canvas, canvas, kind);
}

// A menu for one entry of `chosen`. `options()` gives its [value, text] pairs.
function menu(parent, title, name, options) {
  const select = element("select", { name });
  select.addEventListener("change", () => choose({ [name]: Number(select.value) }));
  parent.append(element("label", {}, title, select));
  let shown;
  onChange((state) => {
    if (shown !== state.case) select.replaceChildren(...options().map(([value, text]) => new Option(text, value)));
    shown = state.case;
    select.value = state[name];
  });
}

function radios(fieldset, name, labels, selected, onChoice) {
  fieldset.querySelectorAll("label").forEach((label) => label.remove());
  labels.forEach((content, index) => {
    const input = element("input", { type: "radio", name });
    input.checked = index === selected;
    input.addEventListener("change", () => onChoice(index));
    fieldset.append(element("label", {}, input, ...content));
  });
}

// Lets the pointer and the arrow keys choose a cell. `meaning(row, column)` gives the choice,
// `cellAt(event)` the pointer's [row, column] or null, and `place()` the chosen one and the size.
function pickable(target, title, meaning, cellAt, place) {
  target.tabIndex = 0;
  target.setAttribute("role", "application");
  target.setAttribute("aria-label", `${title}. Use the arrow keys.`);
  const under = (event) => (cellAt(event) ? meaning(...cellAt(event)) : {});
  target.addEventListener("pointermove", (event) => point(under(event)));
  target.addEventListener("pointerleave", () => point({}));
  target.addEventListener("click", (event) => choose(under(event)));
  target.addEventListener("keydown", (event) => {
    const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!move) return;
    event.preventDefault();
    const { cell, size } = place();
    choose(meaning(...cell.map((at, axis) => Math.min(Math.max(at + move[axis], 0), size[axis] - 1))));
  });
}

// Numbers the sections, and links each to the next and to the bar at the top.
function guideTour() {
  const sections = [...document.querySelectorAll("section")];
  const links = sections.map((section, index) => {
    const title = `${index + 1}. ${section.dataset.title}`;
    section.prepend(element("h2", {}, title));
    sections[index - 1]?.append(element("a", { href: `#${section.id}` }, `Next: ${section.dataset.title}`));
    return element("a", { href: `#${section.id}` }, title);
  });
  document.querySelector("nav").append(...links);
  const mark = () => {
    const reached = sections.findLastIndex((section) => section.getBoundingClientRect().top < innerHeight / 2);
    links.forEach((link, index) => (link.ariaCurrent = index === Math.max(reached, 0) ? "step" : null));
    links[0].parentNode.scrollLeft = links[Math.max(reached, 0)].offsetLeft - innerWidth / 3;
  };
  addEventListener("scroll", mark);
  mark();
}

// `opening(case)` gives what is chosen when the reader turns to that image or sentence.
async function start(build, labelOf, opening) {
  await unpackAll(cases);
  const open = (index) => choose({ case: index, ...opening(cases[index]) });
  radios(document.getElementById("cases"), "case", cases.map(labelOf), 0, open);
  build((id, part) => document.querySelector(`#${id} ${part}`));
  guideTour();
  open(0);
  document.body.dataset.ready = "true";
}
