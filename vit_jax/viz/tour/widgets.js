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

// The address says where the reader is, as in #evidence or #evidence/2 for the second case.
const addressOf = (id, index = chosen.case) => `#${id}${index ? `/${index + 1}` : ""}`;

// Numbers the sections, links each to the next and to the bar at the top, and follows the address.
function guideTour(open) {
  const sections = [...document.querySelectorAll("section")];
  const linkTo = (section, text) => {
    const link = element("a", {}, text);
    onChange(() => (link.href = addressOf(section.id)));
    return link;
  };
  const links = sections.map((section, index) => {
    const title = `${index + 1}. ${section.dataset.title}`;
    section.tabIndex = -1;
    section.prepend(element("h2", {}, title));
    sections[index - 1]?.append(linkTo(section, `Next: ${section.dataset.title}`));
    return linkTo(section, title);
  });
  const stages = element("div", { class: "stages" }, ...links);
  const select = element("select", { "aria-label": document.querySelector("#cases legend").textContent }, ...cases.map(({ name }) => new Option(name)));
  document.querySelector("nav").append(cases.length > 1 ? select : "", stages);

  let stage = "";
  const turnTo = (index) => {
    history.pushState(null, "", addressOf(stage, index));
    open(index);
  };
  select.addEventListener("change", () => turnTo(select.selectedIndex));
  onChange((state) => {
    select.selectedIndex = state.case;
    document.querySelectorAll("#cases input")[state.case].checked = true;
  });

  let settling;
  const mark = () => {
    const reached = scrollY ? sections.findLastIndex((section) => section.getBoundingClientRect().top < innerHeight / 3) : -1;
    links.forEach((link, index) => (link.ariaCurrent = index === Math.max(reached, 0) ? "step" : null));
    stages.scrollLeft = links[Math.max(reached, 0)].offsetLeft - stages.offsetLeft - stages.clientWidth / 3;
    stage = sections[reached]?.id ?? "";
    clearTimeout(settling);
    const { hash } = location; // If it changes meanwhile, the reader has gone elsewhere.
    settling = setTimeout(() => hash === location.hash && history.replaceState(null, "", addressOf(stage)), 150);
  };
  const follow = () => {
    const [id, which] = location.hash.slice(1).split("/");
    const index = cases[which - 1] ? which - 1 : 0;
    if (index !== chosen.case || !document.body.dataset.ready) open(index);
    const section = sections.find((each) => each.id === id);
    section ? section.scrollIntoView() : scrollTo(0, 0);
    section?.focus({ preventScroll: true }); // The browser does so for #evidence, but not for #evidence/2.
    mark();
  };
  history.scrollRestoration = "manual"; // The sections are empty until the numbers are unpacked.
  addEventListener("scroll", mark);
  addEventListener("hashchange", follow);
  stages.addEventListener("click", ({ target }) => target.hash === location.hash && follow());
  return { turnTo, follow };
}

// `opening(case)` gives what is chosen when the reader turns to that image or sentence.
async function start(build, labelOf, opening) {
  await unpackAll(cases);
  const open = (index) => choose({ case: index, ...opening(cases[index]) });
  build((id, part) => document.querySelector(`#${id} ${part}`));
  const { turnTo, follow } = guideTour(open);
  radios(document.getElementById("cases"), "case", cases.map(labelOf), 0, turnTo);
  follow();
  await Promise.allSettled([...document.images].map((image) => image.decode()));
  follow(); // The images have given the sections their heights.
  document.body.dataset.ready = "true";
}
