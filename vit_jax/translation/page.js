// The stages of a page about translations: a table of weights for each kind of attention.

// Which of a sentence's lists of word pieces name the queries and the keys.
const KINDS = { encoder: ["source", "source"], decoder: ["inputs", "inputs"], cross: ["target", "source"] };

function showKind(kind, controls, row) {
  const [query, key] = [`${kind}Query`, `${kind}Key`];
  const words = () => KINDS[kind].map((list) => current()[list]);
  layerMenu(controls);
  headMenu(controls);
  menu(controls, "Query", query, () => [...words()[0].entries()]);
  menu(controls, "Key", key, () => [...words()[1].entries()]);

  const table = element("table", { class: "words" });
  const scroller = element("div", { class: "scroll weights" }, table);
  row.append(scroller);
  const pair = pairPanel(row);
  pickable(
    scroller,
    "Weights, with a row for each query and a column for each key",
    (down, across) => ({ [query]: down, [key]: across }),
    ({ target }) => (target.tagName === "TD" ? [target.parentNode.sectionRowIndex, target.cellIndex - 1] : null),
    () => ({ cell: [chosen[query], chosen[key]], size: words().map((list) => list.length) }),
  );

  const follow = () => table.querySelector(".chosen").scrollIntoView({ block: "nearest", inline: "nearest" });
  scroller.addEventListener("keydown", ({ key }) => key.startsWith("Arrow") && follow());

  let shown;
  onChange((state) => {
    const [queries, keys] = words();
    if (shown !== state.case) {
      const titles = ["", ...keys].map((word) => element("th", { scope: "col" }, word));
      const rows = queries.map((word) => element("tr", {}, element("th", { scope: "row" }, word), ...keys.map(() => element("td"))));
      table.replaceChildren(element("thead", {}, element("tr", {}, ...titles)), element("tbody", {}, ...rows));
    }
    shown = state.case;
    const layer = layerIn(state)[kind];
    const weights = layer.weights.at(state.head).values;
    // In a long sentence every weight is small, so each row has a scale of its own.
    const most = queries.map((_, row) => largest(layer.weights.at(state.head, row).values));
    table.querySelectorAll("td").forEach((cell, index) => {
      cell.style.background = weights[index] ? `rgb(${colourOf(weights[index], "amount", most[Math.floor(index / keys.length)])})` : "";
      cell.classList.toggle("chosen", index === state[query] * keys.length + state[key]);
    });
    const title = `The query of “${queries[state[query]]}”, and the key of “${keys[state[key]]}”. Yellow is each row's largest weight, here ${number(most[state[query]])}.`;
    pair(title, layer, state.head, state[query], state[key]);
  });
}

function build(part) {
  for (const kind of Object.keys(KINDS)) showKind(kind, part(kind, ".controls"), part(kind, ".row"));
  onChange(() => (document.getElementById("translation").textContent = current().translation));
}

start(
  build,
  ({ name }) => [name],
  () => Object.fromEntries(Object.keys(KINDS).flatMap((kind) => [[`${kind}Query`, 0], [`${kind}Key`, 0]])),
);
