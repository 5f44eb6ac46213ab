// One query and one key, as numbers.

const layerIn = (state) => current().layers[model.layers.indexOf(state.layer)];

function layerMenu(parent) {
  menu(parent, "Layer", "layer", () => model.layers.map((layer) => [layer, layer]));
}

function headMenu(parent) {
  menu(parent, "Head", "head", () => range(model.heads).map((head) => [head, head]));
}

// It spells out the product of the recorded vectors, and the weight that came of it.
function pairPanel(parent) {
  const panel = element("div", { class: "pair" });
  parent.append(panel);
  const caption = element("figcaption");
  const body = element("tbody");
  const titles = ["channel", "query", "key", "product"].map((title) => element("th", {}, title));
  const table = element("table", {}, element("thead", {}, element("tr", {}, ...titles)), body);
  const scroller = element("div", { class: "scroll", tabindex: 0, role: "group", "aria-label": "Query and key" }, table);
  const steps = element("dl", { "aria-live": "polite" });
  const remark = element("p");
  panel.append(caption, scroller, steps, remark);

  return (title, layer, head, query, key) => {
    const weight = layer.weights.at(head, query, key);
    const lines = [];
    caption.textContent = title;
    scroller.hidden = !layer.query;
    remark.textContent = layer.plain ? "" : "This layer has been changed, so its weights do not follow from such a product alone.";
    if (layer.query) {
      const [q, k] = [layer.query.at(head, query).values, layer.key.at(head, key).values];
      const rows = range(q.length).map((channel) => [channel, q[channel], k[channel], q[channel] * k[channel]]);
      body.replaceChildren(...rows.map((row) => element("tr", {}, ...row.map((x) => element("td", {}, number(x))))));
      const product = sum(rows.map((row) => row[3]));
      const bias = layer.bias?.at(head, query, key);
      lines.push(["product", "Sum of the products", product]);
      if (layer.bias) lines.push(["bias", "Bias for their offset", bias]);
      const how = `sum / √${q.length}${layer.bias ? " + bias" : ""}`;
      lines.push(["score", `Score: ${how}`, product / Math.sqrt(q.length) + (bias ?? 0)]);
    }
    lines.push(["weight", weight ? "Weight, after the softmax" : "Weight: masked, or too small", weight]);
    const digits = (value) => 4 + Math.max(0, Math.floor(Math.log10(Math.abs(value)))); // The softmax needs a score's decimals.
    steps.replaceChildren(
      ...lines.flatMap(([name, text, value]) => [element("dt", {}, text), element("dd", { class: name }, number(value, digits(value)))]),
    );
  };
}
