// The page of `label`. The server holds every label, and the page shows only what it has confirmed.

import { Grid } from "./grid.js";
import { byId, count, element, request, showProblem } from "./shared.js";

let state = await request("api/state");
const { start } = state;
let view = { kind: "next" }; // It is also the address's fragment, for Back and reload.
let finding = null;
const finished = new Set(); // The images of this batch that have had a label.
let queue = Promise.resolve(); // Actions run one after another, in the order of the keys.

const post = (path, body) =>
  request(path, { method: "POST", body: JSON.stringify(body), headers: { "Content-Type": "application/json", "X-Start": start } });
const imageUrl = (id, side = 256) => `image/${start}/${id}?side=${side}`;
const percent = (value) => `${Math.floor(100 * value)}%`;
const named = (label) => label.replaceAll(";", ", ") || "none of these";
const undos = () => JSON.parse(sessionStorage.getItem(start) ?? "[]");
const setUndos = (list) => sessionStorage.setItem(start, JSON.stringify(list.slice(-200)));

// The grid.

let fillTimer;
const grid = new Grid(byId("grid"), () => (fillTimer ??= setTimeout(() => fillCells(false).catch(report), 40)), showTools);

// It runs a moment after cells appear, so those that are only scrolled past ask for nothing.
async function fillCells(all) {
  fillTimer = undefined;
  const cells = grid.shown.filter(([, cell]) => all || !cell.title);
  for (const [id, { firstChild }] of cells) if (!firstChild.src) firstChild.src = imageUrl(id);
  const found = cells.length ? await post("api/images", cells.map(([id]) => id)) : [];
  found.forEach(({ name, label, status, suggestion, error }, n) => {
    const [id, cell] = cells[n];
    if (status) finished.add(id);
    const guess = suggestion === null || view.kind === "next" ? "" : `${named(suggestion)}?`;
    const text = { labelled: named(label), accepted: `${named(label)} (accepted)`, none: "none of these", removed: "removed" }[status];
    Object.assign(cell.lastChild, { className: status, textContent: text ?? (error ? "cannot be read" : guess) });
    cell.title = [name, error ?? cell.lastChild.textContent].filter(Boolean).join(": ");
  });
  return found;
}

const VIEWS = {
  next: () => ["Worth labelling next", `Select images, and press a ${state.tags ? "tag or its key. N brings the next ones." : "class or its key. The next ones come when these are done."}`],
  all: () => ["All images", ""],
  status: ({ name }) => [{ "": "Unlabelled", none: "None of these", removed: "Removed", accepted: "Accepted suggestions" }[name], name === "removed" ? "Training leaves these out. Their files are untouched." : ""],
  class: ({ name }) => [name, "To correct an image, select it and press its right class."],
  suggested: ({ name }) => [`Suggested: ${named(name)}`, name ? "The surest come first. Select all, or shift-click the last right one. Deselect the wrong ones, and accept." : "Label those that do have a class. The others may stay blank."],
  like: () => ["Similar images", "The most alike come first."],
  text: ({ name }) => [`Like “${name}”`, "The most alike come first."],
  unreadable: () => ["Cannot be read", "Point at one for the cause."],
  audit: () => ["The audit's findings", "These are suspicions, so look before you agree. No file is changed."],
};

function go(to) {
  const fragment = `#${new URLSearchParams(to)}`;
  if (location.hash !== fragment) history.pushState(null, "", fragment);
  later(load);
}

async function load() {
  view = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  if (!Object.hasOwn(VIEWS, view.kind ?? "")) view = { kind: state.statuses[""] ? "next" : "all" };
  view.name ??= "";
  [byId("title").textContent, byId("hint").textContent] = VIEWS[view.kind](view);
  const isAudit = view.kind === "audit";
  [byId("finding").hidden, byId("grid").hidden, byId("tools").hidden] = [!isAudit, isAudit, isAudit];
  grid.show([]);
  finished.clear();
  if (isAudit) await showFinding();
  else grid.show(await request(`api/view?${new URLSearchParams(view)}`));
  const isWaiting = view.kind === "next" && state.doing === "features";
  byId("empty").hidden = isAudit || grid.ids.length > 0;
  byId("empty").textContent = isWaiting ? "The first features are on their way. All the other views work meanwhile." : "There are no such images.";
  if (document.activeElement.tagName !== "INPUT") byId("grid").focus();
  showState();
}

// The audit's queue.

async function showFinding() {
  [finding] = await request("api/findings");
  const again = element("button", { onclick: () => later(() => post("api/audit").then(refresh)) }, "Audit the labels as they are now");
  if (!finding) {
    const text = state.doing ? "The audit is on its way." : state.findings === null ? "" : "Nothing is left to settle.";
    return byId("finding").replaceChildren(element("p", {}, text), state.doing ? "" : again);
  }
  const { kind, id, other_id: other, label, suggestion, sure } = finding;
  const [question, yes, no] = {
    label: [`This is labelled ${label}, but ${sure ? "looks" : "perhaps looks more"} like ${suggestion}.`, `It is ${suggestion}`, `Keep ${label}`],
    duplicate: ["The first image is a copy of the second.", "Remove the copy", "Keep both"],
    outlier: ["This is like no other image.", "Remove it", "Keep it"],
  }[kind];
  const figures = (await post("api/images", other === null ? [id] : [id, other])).map((image) =>
    element("figure", {}, element("img", { src: imageUrl(image.id, 768), alt: "" }), element("figcaption", {}, [image.name, image.label].filter(Boolean).join(": "))),
  );
  const button = (text, key, agree) => element("button", { onclick: ({ detail }) => detail < 2 && settle(agree) }, `${text} `, element("kbd", {}, key));
  const buttons = element("div", { className: "tools" }, button(yes, "Y", true), button(no, "K", false), kind === "label" ? "or press another class" : "");
  byId("finding").replaceChildren(element("p", {}, question), buttons, ...figures);
}

const settle = (agree) => act({ do: "settle", name: finding?.kind, ids: taken(), agree }, "Settled");

// The side bar, and the tools.

function entry(to, text, number, key = "") {
  const button = element("button", { onclick: () => go(to) }, element("span", { title: text }, text), key && element("kbd", {}, key), number === null ? "" : element("small", {}, count(number)));
  button.ariaCurrent = String(view.kind === to.kind && view.name === (to.name ?? ""));
  return element("div", { className: "entry" }, button);
}

// A list is rebuilt only when it has changed, which keeps the keyboard's focus and a click under way.
function setList(id, entries) {
  const list = element("div", {}, ...entries);
  if (list.innerHTML !== byId(id).innerHTML) byId(id).replaceChildren(...list.childNodes);
}

function showState() {
  const { statuses, classes, suggestions, accuracy, images, features, doing } = state;
  const own = (statuses.labelled ?? 0) + (statuses.none ?? 0);
  byId("totals").textContent = `${count(own)} of ${count(images)} labelled by you, and ${count(statuses.accepted ?? 0)} accepted, in ${state.out}`;
  byId("working").hidden = !doing && !state.problem;
  Object.assign(byId("progress"), { max: images, value: features });
  byId("doing").textContent = state.problem || (doing === "audit" ? "Auditing the labels…" : `Features of ${count(features)} of ${count(images)} images`);
  byId("search").hidden = !state.reads_text;
  byId("kind").textContent = state.tags ? "Tags" : "Classes";

  const byStatus = ["", "accepted", "none", "removed"].filter((name) => statuses[name]).map((name) => ({ kind: "status", name }));
  setList("views", [
    entry({ kind: "next" }, "Label next", null, "N"),
    entry({ kind: "all" }, "All images", images),
    ...byStatus.map((to) => entry(to, VIEWS.status(to)[0], statuses[to.name])),
    entry({ kind: "audit" }, "Audit", state.findings),
    ...(state.unreadable ? [entry({ kind: "unreadable" }, "Cannot be read", state.unreadable)] : []),
  ]);
  setList("classes", classes.map(([name, size], n) => {
    const apply = element("button", { onclick: () => labelOrShow(name), title: `Label the selection: ${name}` }, element("kbd", {}, n < 9 ? n + 1 : ""), element("span", {}, name));
    const show = element("button", { className: "count", onclick: () => go({ kind: "class", name }), title: `Show or rename: ${name}` }, count(size));
    show.ariaCurrent = String(view.kind === "class" && view.name === name);
    return element("div", { className: "entry" }, apply, show);
  }));
  setList("names", classes.map(([value]) => element("option", { value })));
  setList("suggestions", suggestions.map(([name, size]) => entry({ kind: "suggested", name }, named(name), size)));
  byId("accuracy").textContent = accuracy
    ? `About ${percent(accuracy)} of these are right, if you have found every class. Such an estimate is often a few points too low.`
    : suggestions.length ? "How good they are can be told from 100 labels on." : statuses[""] ? "They come once two classes have a label." : "No image is left.";
  showTools();
}

function showTools() {
  const { size } = grid.selected;
  byId("all").textContent = size ? `Deselect ${count(size)}` : "Select all";
  byId("accept").hidden = view.kind !== "suggested" || !view.name;
  byId("rename").hidden = view.kind !== "class";
  byId("delete").hidden = view.kind !== "class" || grid.ids.length > 0;
  for (const id of ["accept", "none", "clear", "similar"]) byId(id).disabled = !size;
  byId("undo").disabled = !undos().length;
}

// Actions.

const report = (error) => showProblem(error.message);

function later(work) {
  queue = queue.then(work).catch(report);
}

async function refresh() {
  const [before, now] = [state, await request("api/state")];
  if (now.start !== start) return location.reload();
  state = now;
  showState();
  if (now.version === before.version && now.doing === before.doing) return;
  if (view.kind === "audit") await showFinding();
  else if (view.kind === "next" && !grid.ids.length) await load();
  else await fillCells(true);
}

// Nothing is shown as done before it is saved.
function act(action, done, then = () => {}) {
  if (action.ids?.length === 0) return;
  later(async () => {
    byId("status").textContent = "Saving…";
    const { ticket } = await post("api/do", action).catch(async (error) => {
      byId("status").textContent = "";
      if (view.kind === "audit") await showFinding().catch(() => {});
      throw new Error(`Not saved. ${error.message}`);
    });
    showProblem();
    const text = action.ids ? `${done}: ${count(action.ids.length)}` : done;
    setUndos([...undos(), [ticket, text]]);
    byId("status").textContent = `Saved. ${text}`;
    await refresh();
    await then();
  });
}

const targets = () => (view.kind === "audit" ? [finding?.id ?? []].flat() : grid.targets);

// Gives the images that a press means. It moves on at once, since the next press may come before the save.
function taken({ stays = false } = {}) {
  const [ids, hadSelection] = [targets(), grid.selected.size > 0];
  finding = null;
  grid.isSpent = stays;
  if (view.kind === "audit" || stays) return ids;
  grid.selectAll(false);
  if (view.kind === "next") {
    ids.forEach((id) => finished.add(id));
    const blank = grid.ids.flatMap((id, index) => (finished.has(id) ? [] : [index]));
    if (blank.length) grid.moveTo(blank.find((index) => index > grid.cursor) ?? blank[0]);
    else grid.cursor = grid.ids.length; // No key means any image until the next batch is there.
  } else if (!hadSelection) grid.moveTo(grid.cursor + 1);
  return ids;
}

// A finished batch gives way to the next.
const nextBatch = () => view.kind === "next" && grid.cursor === grid.ids.length && load();
const mark = (name, done) => act({ do: "mark", ids: taken({ stays: !name }), name }, done, nextBatch);

function label(name) {
  act({ do: "label", ids: taken({ stays: state.tags }), name }, name, nextBatch);
  byId("grid").focus();
}

// With nothing selected, a click on a class must not change an image that may be out of sight.
const labelOrShow = (name) => (grid.selected.size || view.kind === "audit" ? label(name) : go({ kind: "class", name }));

function undo() {
  later(async () => {
    const [ticket, text] = undos().at(-1) ?? [];
    if (!ticket) return;
    await post(`api/undo/${ticket}`);
    setUndos(undos().slice(0, -1));
    byId("status").textContent = `Undone. ${text}`;
    finished.clear();
    await refresh();
    if (view.kind === "suggested") await load();
  });
}

async function enlarge(id) {
  if (id === undefined) return;
  const [{ name }] = await post("api/images", [id]);
  [byId("large").firstChild.src, byId("large").lastChild.textContent] = [imageUrl(id, 1600), name];
  byId("large").showModal();
}

const commands = {
  all: () => grid.selectAll(!grid.selected.size),
  accept: () => view.kind === "suggested" && view.name && act({ do: "accept", ids: taken(), name: view.name }, "Accepted", () => grid.selected.size || load()),
  none: () => mark("none", "None of these"),
  clear: () => mark("", "Cleared"),
  similar: () => targets().length && go({ kind: "like", like: targets()[0] }),
  rename: () => {
    const [{ name }, to] = [view, prompt("A new name. That of another class merges the two.", view.name)?.trim()];
    if (to && to !== name) act({ do: "rename_class", name, to }, `Renamed ${name}`, () => go({ kind: "class", name: to }));
  },
  delete: () => act({ do: "delete_class", name: view.name }, `Deleted ${view.name}`, () => go({ kind: "all" })),
  undo,
};
for (const [id, command] of Object.entries(commands)) {
  byId(id).onclick = () => {
    command();
    byId("grid").focus();
  };
}

byId("new").onsubmit = (event) => {
  event.preventDefault();
  const [name, hasSelection] = [byId("name").value.trim(), grid.selected.size > 0];
  byId("name").value = "";
  if (state.classes.some(([known]) => known === name)) labelOrShow(name);
  else if (name) act({ do: "add_class", name }, `Added ${name}`, () => hasSelection && label(state.classes.at(-1)[0]));
};
byId("search").onsubmit = (event) => {
  event.preventDefault();
  if (byId("words").value.trim()) go({ kind: "text", name: byId("words").value });
};
byId("large").onclick = () => byId("large").close();
byId("grid").oncontextmenu = (event) => {
  if (grid.indexAt(event) < 0) return;
  event.preventDefault();
  enlarge(grid.ids[grid.indexAt(event)]).catch(report);
};

addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (byId("large").open || event.altKey) return;
  if (target.tagName === "INPUT") return key === "Escape" && byId("grid").focus();
  if (["BUTTON", "SUMMARY"].includes(target.tagName) && [" ", "Enter"].includes(key)) return;
  const plain = {
    ...Object.fromEntries(state.classes.slice(0, 9).map(([name], n) => [n + 1, () => label(name)])),
    0: commands.none,
    delete: commands.clear,
    backspace: commands.clear,
    enter: commands.accept,
    escape: () => grid.selectAll(false),
    "/": () => byId("name").focus(),
    n: () => go({ kind: "next" }),
    s: commands.similar,
    v: () => enlarge(targets()[0]).catch(report),
    ...(view.kind === "audit" && { y: () => settle(true), k: () => settle(false) }),
  };
  const command = (event.ctrlKey || event.metaKey ? { a: () => grid.selectAll(true), z: undo } : plain)[key.toLowerCase()];
  if (command) event.repeat || command();
  else if (/^(Arrow|Page|Home$|End$| $)/.test(key) && view.kind !== "audit") byId("grid").focus(), grid.key(event);
  else return;
  event.preventDefault();
});
addEventListener("popstate", () => later(load));

// Another tab, a spreadsheet or the features may have changed something.
function poll() {
  later(refresh);
  queue.then(() => setTimeout(poll, state.doing ? 700 : 2000));
}

later(load);
later(() => (document.body.dataset.ready = "true"));
poll();
